"""Affine codes of 3 to 8 bits, in numpy. Each group gets the better of two sets of levels.

One runs from the group's least weight to its greatest. The other is MLX's own, which has a level at the larger extreme
and one at zero, and so suits a group with an outlier. Codes are chosen for the scales as they are stored.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from weightcast.formats import native
from weightcast.formats.dtypes.converter import cast_into
from weightcast.formats.dtypes.dtype import F32_BYTES, DType
from weightcast.formats.io.strides import copy_strided
from weightcast.formats.ops.merging.lengths import sum_squares
from weightcast.formats.ops.quantization.affine_grid import AffineGrid, AffineParts
from weightcast.formats.ops.quantization.findings import Distortion, largest_magnitude
from weightcast.formats.ops.quantization.grid import TOO_LARGE
from weightcast.formats.streaming.cursor import Arena, Work

Floats = NDArray[np.float32]
Codes = NDArray[np.uint8]

# The arrays of this many values stay in the CPU's cache. With fewer, workers would mostly wait for the GIL.
_TILE_VALUES = 1 << 18


class _TileMemory(Arena):
    """Holds a worker's arrays of a tile's size. With new ones, half of the time would go to page faults."""


class _Levels(NamedTuple):
    """Each has one number for each group."""

    scales: Floats
    biases: Floats
    squared_errors: NDArray[np.float64]


def round_to_any_width(
    parts: AffineParts, data: memoryview, grid: AffineGrid, implementation: str, work: Work
) -> Distortion:
    if not (largest := largest_magnitude(data, grid.dtype)) < TOO_LARGE[grid.dtype]:
        for part in parts:
            part[:] = bytes(len(part))
        return Distortion(0, 0, not np.isfinite(largest), True)
    row_bytes, step, found = grid.dtype.nbytes(grid.columns), max(1, _TILE_VALUES // grid.columns), Distortion()
    for row in range(0, len(data) // row_bytes, step):
        ranges = zip(parts, grid.sizes(row), grid.sizes(row + step), strict=True)
        own = AffineParts(*(part[start:stop] for part, start, stop in ranges))
        rows = data[row * row_bytes :][: step * row_bytes]
        with np.errstate(all="ignore"):
            found = found.plus(_round_rows(own, rows, grid, implementation, work))
    return found


def _round_rows(parts: AffineParts, data: memoryview, grid: AffineGrid, implementation: str, work: Work) -> Distortion:
    def widen(values: memoryview, out: Floats) -> Floats:
        cast_into(out.data.cast("B"), values, grid.dtype, DType.F32, implementation)
        return out

    def store(values: Floats, out: memoryview) -> None:
        cast_into(out, values.data.cast("B"), DType.F32, grid.dtype, implementation)

    def levels(scales: Floats, biases: Floats, codes: Codes) -> _Levels:
        store(scales, parts.scales)
        scales = widen(parts.scales, np.empty_like(scales))
        # A scale of 0 belongs to equal weights, or to a range that is too small for their type. Every code is then 0.
        unit = np.where(scales == 0, np.maximum(np.abs(biases), 1), scales)
        np.divide(np.subtract(weights, biases, out=steps), unit, out=steps)
        codes[:] = np.rint(steps, out=nearest).clip(0, top, out=nearest)
        return _Levels(scales, biases, _sums_of_squares(np.subtract(steps, nearest, out=steps), unit))

    count, top = len(data) // grid.dtype.itemsize, 2**grid.bits - 1
    memory = work.tool(_TileMemory).at_least(count * (3 * F32_BYTES + 2))
    # With a group in each column, numpy's inner loops are long.
    weights, steps, nearest = np.frombuffer(memory, np.float32, 3 * count).reshape(3, grid.width, -1)
    codes, others = np.frombuffer(memory, np.uint8, 2 * count, 3 * weights.nbytes).reshape(2, grid.width, -1)
    _transpose(widen(data, steps).reshape(-1, grid.width), weights)
    squared_weights = np.empty(count // grid.columns)
    sum_squares(squared_weights.data, steps.data.cast("B"), grid.columns, False, implementation != native.PORTABLE)
    least, most = weights.min(0) + 0, weights.max(0) + 0
    step, edge = (most - least) / top, np.where(-least > most, least, most)
    steps_to_zero = np.rint(np.abs(edge) / step)
    through_zero = np.where(steps_to_zero > 0, np.abs(edge) / steps_to_zero, 0)
    between = levels(step, least, codes)
    outlying = levels(np.where(edge == most, -through_zero, through_zero), edge, others)
    is_better = outlying.squared_errors < between.squared_errors
    # This takes the other codes where they are better, several times as fast as `where` does.
    others ^= codes
    others *= is_better.view(np.uint8)
    codes ^= others
    pack_bits(parts.codes, _transpose(codes, others), grid.bits, spare=codes)
    store(np.where(is_better, outlying.scales, between.scales), parts.scales)
    store(np.where(is_better, outlying.biases, between.biases), parts.biases)
    squared_errors = np.minimum(outlying.squared_errors, between.squared_errors).reshape(len(squared_weights), -1)
    return Distortion.of_pairs(np.column_stack((squared_errors.sum(1), squared_weights)).data.cast("B"))


def _sums_of_squares(values: Floats, unit: Floats) -> NDArray[np.float64]:
    """For each column, of `values * unit`. It overwrites `values`, and adds in the same order for any shape."""
    values *= values
    while len(values) > 1:
        half = len(values) // 2
        values = np.add(values[:half], values[half:], out=values[:half])
    sums: NDArray[np.float64] = values[0] * np.square(unit, dtype=np.float64)
    return sums


def _transpose(matrix: NDArray[Any], out: NDArray[Any]) -> NDArray[Any]:
    (rows, columns), size = matrix.shape, matrix.itemsize
    axes = [(rows, columns * size, size), (columns, size, rows * size)]
    copy_strided(out.data.cast("B"), matrix.data.cast("B"), axes, size)
    return out


def pack_bits(out: memoryview, codes: Codes, bits: int, spare: Codes) -> None:
    """Eight codes in 64 bits are pushed together in pairs, then in fours and then all, and so fill `bits` bytes.

    It overwrites the codes, and `spare`, which is as large.
    """
    for size in (1, 2, 4) if bits < 8 else ():
        words, surplus = (each.reshape(-1).view(f"<u{2 * size}") for each in (codes, spare))
        # Taking this away moves the upper half down to where the lower one's bits end.
        np.right_shift(words, 8 * size, out=surplus)
        surplus *= (1 << 8 * size) - (1 << bits * size)
        words -= surplus
    copy_strided(out, codes.data.cast("B"), [(codes.size // 8, 8, bits)], bits)
