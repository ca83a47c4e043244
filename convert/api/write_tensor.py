"""One tensor to a file object: the work behind `write_tensor`."""

from dataclasses import replace
from typing import Any, Protocol

from weightcast.engine.pipeline import Pipeline
from weightcast.formats.common.errors import OptionError
from weightcast.formats.core.cursor import Work
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.core.values import Values
from weightcast.formats.core.writer import Consumer
from weightcast.formats.dtypes.converter import Converter, DTypeConverter, overflow_error
from weightcast.formats.dtypes.dtype import DType, castable
from weightcast.formats.ops.blockwise import Mapped
from weightcast.formats.ops.cast import Cast


class BinaryOutput(Protocol):
    def write(self, data: bytes, /) -> object: ...


def stream_tensor(
    tensor: Tensor, output: BinaryOutput, target_dtype: str | None, converter: Converter | None, pipeline: Pipeline
) -> int:
    source = tensor._readable_dtype()
    target = source if target_dtype is None else DType(target_dtype)
    converter = DTypeConverter.default() if converter is None else converter
    values = tensor._values
    if target is not source:
        # A subclass may have its own `convert`, which must then be called.
        if type(converter) is DTypeConverter:
            values = Cast(values, castable(source), castable(target), converter)
        else:
            values = _CustomCast(values, castable(source), castable(target), converter, pipeline.chunk_bytes)
    result = replace(tensor, dtype=target, _values=values)
    pipeline.run([result], _FileConsumer(output, max(target.itemsize, pipeline.chunk_bytes)))
    if values is not tensor._values and isinstance(values, Cast) and values.is_refused:
        raise overflow_error(values.overflowed, target)
    return result.nbytes


class _FileConsumer(Consumer):
    def __init__(self, output: BinaryOutput, most_bytes: int) -> None:
        self._output = output
        self._most_bytes = most_bytes

    def write(self, tensor: Tensor, data: memoryview, prepared: Any) -> None:
        while data:
            # A copy, because the output may keep what it is given.
            piece = bytes(data[: self._most_bytes])
            taken = self._output.write(piece)
            if type(taken) is not int:
                taken = len(piece)
            elif taken < 1:
                raise OptionError("the output takes no more bytes")
            data = data[min(taken, len(piece)) :]


class _CustomCast(Mapped):
    def __init__(self, inner: Values, source: DType, target: DType, converter: Converter, chunk_bytes: int) -> None:
        super().__init__(inner, source.itemsize, target.itemsize)
        self._types = source, target
        self._converter = converter
        self._most_values = max(1, chunk_bytes // source.itemsize)

    def apply(self, out: memoryview, data: memoryview, work: Work) -> None:
        for first in range(0, len(data) // self.in_size, self._most_values):
            last = first + self._most_values
            room = out[first * self.out_size : last * self.out_size]
            result = bytes(
                self._converter.convert(bytes(data[first * self.in_size : last * self.in_size]), *self._types)
            )
            if len(result) != len(room):
                raise OptionError(f"the converter returned {len(result):,} bytes where {len(room):,} were due")
            room[:] = result
