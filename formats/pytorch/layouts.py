"""torch's sparse and quantized tensors. These need numpy, so they are imported only when a file has one."""

import struct
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.sparse import Compressed, Coordinates, Pattern, Sparse
from weightcast.formats.core.tensor import DENSE, Layout, Tensor, checked_counts, readable_dtype
from weightcast.formats.dtypes.dtype import F32_BYTES, DType
from weightcast.formats.io.byte_source import MemorySource
from weightcast.formats.io.strides import dense_strides, row_major_boxes
from weightcast.formats.ops.blockwise import Blocks, Blockwise, Kernel
from weightcast.formats.pytorch.arguments import Rebuilding, parse_storage_id, size_of
from weightcast.formats.pytorch.unpickler import Call, Name
from weightcast.formats.streaming.storage import Storage
from weightcast.formats.streaming.values import Values

# Working on this many elements at a time keeps numpy's temporary arrays small.
_RUN_ELEMENTS = 1 << 17


def affine(
    codes: Tensor, codes_per_byte: int, shape: tuple[int, ...], scales: Tensor, zero_points: Tensor, axis: int | None
) -> Values:
    """(code - zero point) * scale, along `axis` or for all. A byte may pack several codes, the lowest bits first."""
    code_type, scale_type, zero_type = map(readable_dtype, (codes, scales, zero_points))
    by_channel = (1, 1, prod(shape)) if axis is None else (prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :]))
    working_type = DType.F64 if axis is not None and scale_type is DType.F64 else DType.F32
    return Blockwise(
        (codes.values,),
        (code_type.itemsize,),
        F32_BYTES * codes_per_byte,
        _Affine(code_type, codes_per_byte, by_channel, (scale_type, zero_type), working_type),
        (scales.values, zero_points.values),
        ragged_size=F32_BYTES * prod(shape),
    )


@dataclass(frozen=True, slots=True)
class _Affine(Kernel):
    code_type: DType
    codes_per_byte: int
    # The elements before the channel axis, along it, and after it.
    shape: tuple[int, int, int]
    table_types: tuple[DType, DType]
    # torch's precision for this arithmetic, which decides the last bit.
    working_type: DType

    def apply(self, out: memoryview, blocks: Blocks) -> None:
        results = np.frombuffer(out, np.float32)
        codes = self._unpacked(np.frombuffer(blocks.inputs[0], self.code_type.to_numpy()))[: len(results)]
        for done in range(0, len(results), _RUN_ELEMENTS):
            values = codes[done : done + _RUN_ELEMENTS].astype(self.working_type.to_numpy())
            with np.errstate(all="ignore"):
                self._scale(values, blocks.first * self.codes_per_byte + done, blocks)
                results[done : done + _RUN_ELEMENTS] = values

    def _unpacked(self, stored: NDArray[Any]) -> NDArray[Any]:
        if self.codes_per_byte == 1:
            return stored
        bits = 8 // self.codes_per_byte
        unpacked: NDArray[Any] = stored[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & ((1 << bits) - 1)
        return unpacked.reshape(-1)

    def _scale(self, values: NDArray[Any], start: int, blocks: Blocks) -> None:
        for first, (_, channel, _), shape in row_major_boxes(self.shape, start, start + len(values)):
            scales, zero_points = (
                np.frombuffer(table.read(dtype.nbytes(channel), dtype.nbytes(shape[1]), blocks.work), dtype.to_numpy())
                for table, dtype in zip(blocks.tables, self.table_types, strict=True)
            )
            box = values[first - start : first - start + prod(shape)].reshape(shape)
            box -= zero_points.astype(box.dtype)[:, None]
            box *= scales.astype(box.dtype)[:, None]


# Whether columns are compressed, and whether entries are tiles.
_COMPRESSED_LAYOUTS = {
    "sparse_csr": (False, False),
    "sparse_csc": (True, False),
    "sparse_bsr": (False, True),
    "sparse_bsc": (True, True),
}
_PER_TENSOR = ("per_tensor_affine", "per_tensor_symmetric")
_PER_CHANNEL = ("per_channel_affine", "per_channel_symmetric", "per_channel_affine_float_qparams")


def sparse_tensor(rebuilder: Rebuilding, name: str, arguments: tuple[Any, ...]) -> Tensor:
    layout, parts = _torch_name(arguments[0]), arguments[1]
    if layout != "sparse_coo" and layout not in _COMPRESSED_LAYOUTS:
        raise UnsupportedError(f"its layout {quoted(layout)} is unknown", "Save it again after `.to_dense()`.")
    count = 2 if layout == "sparse_coo" else 3
    if not isinstance(parts, tuple) or len(parts) <= count:
        raise DamagedError("some of its sparse parts are missing")
    *indices, values = (_ensure_dense(rebuilder.tensor(part)) for part in parts[:count])
    shape = size_of(parts[count])
    pattern: Pattern
    if layout == "sparse_coo":
        if len(indices[0].shape) != 2:
            raise DamagedError("its sparse coordinates are not a matrix")
        pattern = Coordinates(shape, indices[0], *indices[0].shape)
    else:
        by_columns, tiled = _COMPRESSED_LAYOUTS[layout]
        tile = values.shape[len(indices[1].shape) :][:2] if tiled else (1, 1)
        pattern = Compressed(shape, indices[0], indices[1], by_columns=by_columns, tile=tile)
    dense = Sparse(pattern, values, duplicates_add_up=True)
    return Tensor(name, values.dtype, shape, dense_strides(shape), dense, Layout(layout, "Densified"))


def quantized_tensor(rebuilder: Rebuilding, name: str, arguments: tuple[Any, ...]) -> Tensor:
    quantizer = arguments[4]
    scheme = _torch_name(quantizer[0]) if isinstance(quantizer, tuple) and quantizer else ""
    shape = size_of(arguments[2])
    axis = None
    if scheme in _PER_TENSOR and len(quantizer) == 3:
        scales, zero_points = (_numbers([number]) for number in quantizer[1:])
    elif scheme in _PER_CHANNEL and len(quantizer) == 4:
        scales, zero_points = (
            _numbers(part) if isinstance(part, list) else _ensure_dense(rebuilder.tensor(part))
            for part in quantizer[1:3]
        )
        [axis] = checked_counts(quantizer[3:], "channel axis")
        if axis >= len(shape) or not scales.size == zero_points.size == shape[axis]:
            raise DamagedError("its scales don't match its channels")
        if not all(readable_dtype(part).numpy_name.startswith(("float", "int")) for part in (scales, zero_points)):
            raise DamagedError("its scales are not real numbers")
    else:
        raise UnsupportedError(f"its quantizer {quoted(scheme)} is unknown", "Save it again after `.dequantize()`.")
    storage_id = parse_storage_id(arguments[0])
    per_byte = storage_id.codes_per_element
    if per_byte > 1:
        if arguments[1] or checked_counts(arguments[3], "strides") != dense_strides(shape):
            raise UnsupportedError("it is a view of packed codes", "Save it again after `.dequantize()`.")
        arguments = (arguments[0], 0, (-(-prod(shape) // per_byte),), (1,))
    codes = rebuilder.view("", arguments)
    if not storage_id.dtype.is_integer:
        raise DamagedError("its quantized codes are not integers")
    values = affine(codes, per_byte, shape, scales, zero_points, axis)
    return Tensor(name, DType.F32, shape, dense_strides(shape), values, Layout(f"quantized_{scheme}", "Dequantized"))


def _ensure_dense(tensor: Tensor) -> Tensor:
    if tensor.layout != DENSE:
        raise DamagedError(f"a part of it is {tensor.layout}, and should be dense")
    return tensor


def _torch_name(node: object) -> str:
    text = (
        node.text if isinstance(node, Name) else node.arguments[0] if isinstance(node, Call) and node.arguments else ""
    )
    return text.removeprefix("torch.") if isinstance(text, str) else ""


def _numbers(numbers: list[object]) -> Tensor:
    try:
        data = struct.pack(f"<{len(numbers)}d", *numbers)
    except (struct.error, OverflowError):
        raise DamagedError("its scales and zero points are not numbers") from None
    return Tensor.contiguous("", DType.F64, (len(numbers),), Storage(MemorySource(data, ""), 0, len(data)))
