"""Each tensor's range, mean and special values, and what a narrow cast would lose of it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from operator import add
from typing import Any

from weightcast.common.reports import Report
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.core.writer import Consumer
from weightcast.formats.dtypes.dtype import CASTABLE, DType
from weightcast.formats.ops.measuring import default_implementation, summary
from weightcast.formats.ops.measuring.measures import NARROW_TYPES, Run, Summary, has_numbers
from weightcast.formats.streaming.cursor import Work

# Frames have a fixed size, so that the mean's rounding doesn't depend on the chunk size.
_FRAME_BYTES = 1 << 20
# numpy makes several wide copies of what it measures.
_NUMPY_FRAME_BYTES = 256 << 10
# Many models have a few counters or positions. Python measures those in less time than numpy takes to load.
_FEW_INTEGERS = 1 << 14
_INTEGER_CODES: Mapping[DType, Any] = {
    DType.BOOL: "B",
    DType.U8: "B",
    DType.U16: "H",
    DType.U32: "I",
    DType.U64: "Q",
    DType.I8: "b",
    DType.I16: "h",
    DType.I32: "i",
    DType.I64: "q",
}


@dataclass(frozen=True, slots=True)
class Statistics(Report):
    """What `inspect` found in one tensor's values."""

    # Like `max` and `mean`, it covers the finite values, and is None without any. Complex values count by magnitude.
    min: float | int | None
    max: float | int | None
    mean: float | None
    nan: int
    inf: int
    zero: int
    # For each narrower type, how many values a cast would overflow.
    overflow: Mapping[DType, int]
    # For each such type, how many it would flush to zero.
    flush: Mapping[DType, int]


class Measurer(Consumer):
    """Puts the statistics of each tensor that it is given into `results`.

    In its summaries, `sum` is a share of the mean of all the tensor's elements, since a plain sum could overflow.
    """

    def __init__(self, results: dict[str, Statistics]) -> None:
        self._results = results
        self._implementation = default_implementation()

    def frame_bytes(self, tensor: Tensor) -> int:
        if tensor.dtype in CASTABLE:
            return _FRAME_BYTES
        if tensor.dtype is not DType.F4:
            return _NUMPY_FRAME_BYTES
        # An odd count of F4 values ends with half a byte of padding. `prepare` knows the last frame only by its being
        # shorter than the others.
        return next(frame for frame in count(_NUMPY_FRAME_BYTES // 4) if tensor.nbytes % frame or not tensor.nbytes)

    def prepare(self, tensor: Tensor, data: memoryview, work: Work) -> Summary | None:
        dtype, size = tensor.dtype, tensor.size
        if dtype is None or not has_numbers(dtype):
            return None
        if dtype in _INTEGER_CODES and size <= _FEW_INTEGERS:
            integers = data.cast(_INTEGER_CODES[dtype]).tolist()
            return Summary(min(integers), max(integers), sum(integers) / size, (0, 0, integers.count(0)))
        values = len(data) * 8 // dtype.bits
        if dtype is DType.F4 and size % 2 and len(data) < self.frame_bytes(tensor):
            values -= 1
        least, most, total, counts = summary(Run(data, dtype), values, self._implementation)
        if not math.isfinite(total):
            return summary(Run(data, dtype), values, self._implementation, scale=1 / size)
        return Summary(least, most, total / size, counts)

    def begin(self, tensor: Tensor) -> None:
        counts = (0,) * (3 + 2 * len(NARROW_TYPES) * (tensor.dtype in CASTABLE))
        self._total = Summary(math.inf, -math.inf, 0.0, counts)

    def write(self, tensor: Tensor, data: memoryview, prepared: Summary | None) -> None:
        if prepared is not None:
            least, most, share, counts = self._total
            counts = tuple(map(add, counts, prepared.counts))
            self._total = Summary(min(least, prepared.least), max(most, prepared.most), share + prepared.sum, counts)

    def end(self, tensor: Tensor) -> None:
        if not has_numbers(tensor.dtype):
            return
        least, most, share, (nan, inf, zero, *losses) = self._total
        overflow, flush = (dict(zip(NARROW_TYPES, losses[side::2], strict=False)) for side in (0, 1))
        if least > most:
            self._results[tensor.name] = Statistics(None, None, None, nan, inf, zero, overflow, flush)
            return
        mean = min(max(share * (tensor.size / (tensor.size - nan - inf)), least), most)
        self._results[tensor.name] = Statistics(least, most, float(mean), nan, inf, zero, overflow, flush)
