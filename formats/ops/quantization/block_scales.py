"""An FP8 weight times its scales, in F32. One scale serves each block of a matrix; edge blocks may be partial."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from weightcast.formats import native
from weightcast.formats.dtypes.converter import cast_into, native_codes
from weightcast.formats.dtypes.dtype import F32_BYTES, DType
from weightcast.formats.io.strides import row_major_boxes
from weightcast.formats.ops.blockwise import Blocks, Kernel
from weightcast.formats.ops.cast import Losses
from weightcast.formats.ops.quantization.findings import ScaleNotFinite, are_finite
from weightcast.formats.streaming.cursor import Work

# The length of a row, a block's height and width, and the first value's row and column within its block.
_Grid = tuple[int, int, int, int, int]


class _Box(NamedTuple):
    """The same range of one or more matrices. It is part of one row or is whole rows, so its scales lie together."""

    values: int
    grid: _Grid
    # In bytes of the table, with a start for each matrix.
    scale_starts: range
    scale_bytes: int


# Weights of one shape are cut into the same pieces.
@lru_cache(maxsize=256)
def _boxes(shape: tuple[int, ...], block: tuple[int, int], start: int, count: int) -> list[_Box]:
    (height, width), boxes = block, []
    across = -(-shape[2] // width)
    matrix_bytes = -(-shape[1] // height) * across * F32_BYTES
    for _, (matrix, row, column), (matrices, rows, columns) in row_major_boxes(shape, start, start + count):
        first = row // height * across + column // width
        last = (row + rows - 1) // height * across + (column + columns - 1) // width
        begins = matrix * matrix_bytes + first * F32_BYTES
        starts = range(begins, begins + matrices * matrix_bytes, matrix_bytes)
        grid = columns, height, width, row % height, column % width
        boxes.append(_Box(rows * columns, grid, starts, (last - first + 1) * F32_BYTES))
    return boxes


@dataclass(frozen=True, slots=True)
class BlockScale(Kernel):
    dtype: DType
    # The number of matrices, and their rows and columns.
    shape: tuple[int, ...]
    block: tuple[int, int]
    implementation: str
    saturate: bool
    target: DType = DType.F32

    can_round = True
    reports = True

    def apply(self, out: memoryview, blocks: Blocks) -> Losses | ScaleNotFinite | None:
        data, work, overflowed, flushed, is_finite = blocks.inputs[0], blocks.work, 0, 0, True
        for box in _boxes(self.shape, self.block, blocks.first, len(data) // self.dtype.itemsize):
            out_bytes, in_bytes = box.values * self.target.itemsize, box.values * self.dtype.itemsize
            for start in box.scale_starts:
                scales = blocks.tables[0].read(start, box.scale_bytes, work)
                is_finite = is_finite and are_finite(scales)
                lost = self._scale(out[:out_bytes], data[:in_bytes], scales, box.grid, work)
                overflowed, flushed = overflowed + lost[0], flushed + lost[1]
                out, data = out[out_bytes:], data[in_bytes:]
        if not is_finite:
            return ScaleNotFinite()
        return Losses(overflowed, flushed) if overflowed or flushed else None

    def _scale(self, out: memoryview, data: memoryview, scales: memoryview, grid: _Grid, work: Work) -> tuple[int, int]:
        if self.implementation != native.PORTABLE:
            kernel, source, target = native_codes(self.implementation, self.dtype, self.target)
            return native.kernels.scale_blocks(kernel, out, data, source, target, self.saturate, scales, grid)
        rounds = self.target is not DType.F32
        wide = work.borrow(len(data) // self.dtype.itemsize * F32_BYTES) if rounds else out
        cast_into(wide, data, self.dtype, DType.F32, native.PORTABLE)
        # A product that overflows before it is rounded stays finite, so that the rounding counts it, and only once.
        overflowed, vanished = _scale_portably(wide, scales, *grid, self.saturate or rounds)
        if not rounds:
            return overflowed, vanished
        overflowed, flushed = cast_into(out, wide, DType.F32, self.target, native.PORTABLE, self.saturate)
        return overflowed, vanished + flushed


def _scale_portably(
    box: memoryview, scales: memoryview, columns: int, height: int, width: int, row: int, column: int, saturate: bool
) -> tuple[int, int]:
    import numpy as np

    values = np.frombuffer(box, np.float32).reshape(-1, columns)
    across = (np.arange(columns) + column) // width
    grid = np.frombuffer(scales, np.float32).reshape(-1, across[-1] + 1)
    factors = grid[(np.arange(len(values)) + row) // height][:, across]
    with np.errstate(all="ignore"):
        products = values * factors
    overflowed = np.isinf(products) & np.isfinite(values) & np.isfinite(factors)
    flushed = (products == 0) & (values != 0) & (factors != 0)
    if saturate:
        products[overflowed] = np.copysign(np.finfo(np.float32).max, products[overflowed])
    values[:] = np.where(np.isnan(products), np.float32("nan"), products)
    return int(overflowed.sum()), int(flushed.sum())
