"""Affine codes of 3 to 8 bits, in numpy. Each group gets the better of two sets of levels.

One runs from the group's least weight to its greatest. The other is MLX's own, which has a level at the larger extreme
and one at zero, and so suits a group with an outlier. Codes are chosen for the scales as they are stored.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from weightcast.formats.dtypes.converter import cast_into
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.strides import copy_strided
from weightcast.formats.ops.quantization.affine_grid import AffineGrid, AffineParts
from weightcast.formats.ops.quantization.findings import Distortion, largest_magnitude
from weightcast.formats.ops.quantization.grid import TOO_LARGE

Floats = NDArray[np.float32]

# Working on this many values at a time keeps the temporary arrays in the CPU's cache.
_TILE_VALUES = 1 << 16


class _Levels(NamedTuple):
    """Each has one column for each group."""

    codes: NDArray[np.uint8]
    scales: Floats
    biases: Floats
    squared_errors: NDArray[np.float64]


def round_to_any_width(parts: AffineParts, data: memoryview, grid: AffineGrid, implementation: str) -> Distortion:
    if not (largest := largest_magnitude(data, grid.dtype)) < TOO_LARGE[grid.dtype]:
        for part in parts:
            part[:] = bytes(len(part))
        return Distortion(0, 0, not np.isfinite(largest), True)
    row_bytes, step, found = grid.dtype.nbytes(grid.columns), max(1, _TILE_VALUES // grid.columns), Distortion()
    for row in range(0, len(data) // row_bytes, step):
        ranges = zip(parts, grid.sizes(row), grid.sizes(row + step), strict=True)
        own = AffineParts(*(part[start:stop] for part, start, stop in ranges))
        with np.errstate(all="ignore"):
            found = found.plus(_round_rows(own, data[row * row_bytes :][: step * row_bytes], grid, implementation))
    return found


def _round_rows(parts: AffineParts, data: memoryview, grid: AffineGrid, implementation: str) -> Distortion:
    def widened(values: memoryview) -> Floats:
        out = np.empty(len(values) // grid.dtype.itemsize, np.float32)
        cast_into(out.data.cast("B"), values, grid.dtype, DType.F32, implementation)
        return out

    def store(values: Floats, out: memoryview) -> None:
        cast_into(out, values.data.cast("B"), DType.F32, grid.dtype, implementation)

    def levels(scales: Floats, biases: Floats) -> _Levels:
        store(scales, parts.scales)
        return _nearest_levels(weights, widened(parts.scales), biases, top)

    # With a group in each column, numpy's inner loops are long.
    weights, top = _transposed(widened(data).reshape(-1, grid.width)), 2**grid.bits - 1
    least, most = weights.min(0) + 0, weights.max(0) + 0
    step, edge = (most - least) / top, np.where(-least > most, least, most)
    steps_to_zero = np.rint(np.abs(edge) / step)
    through_zero = np.where(steps_to_zero > 0, np.abs(edge) / steps_to_zero, 0)
    between, outlying = levels(step, least), levels(np.where(edge == most, -through_zero, through_zero), edge)
    is_better = outlying.squared_errors < between.squared_errors
    codes = between.codes ^ ((between.codes ^ outlying.codes) * is_better.view(np.uint8))
    pack_bits(parts.codes, _transposed(codes), grid.bits)
    store(np.where(is_better, outlying.scales, between.scales), parts.scales)
    store(np.where(is_better, outlying.biases, between.biases), parts.biases)
    unit = np.where(edge == 0, 1, edge)
    sums = np.minimum(outlying.squared_errors, between.squared_errors), _sums_of_squares(weights / unit, unit)
    return Distortion.of_sums(*(each.reshape(-1, grid.columns // grid.width).sum(1).tolist() for each in sums))


def _nearest_levels(weights: Floats, scales: Floats, biases: Floats, top: int) -> _Levels:
    # A scale of 0 belongs to equal weights, or to a range that is too small for their type. Every code is then 0.
    unit = np.where(scales == 0, np.maximum(np.abs(biases), 1), scales)
    steps = weights - biases
    steps /= unit
    codes = np.rint(steps)
    np.clip(codes, 0, top, out=codes)
    steps -= codes
    return _Levels(codes.astype(np.uint8), scales, biases, _sums_of_squares(steps, unit))


def _sums_of_squares(values: Floats, unit: Floats) -> NDArray[np.float64]:
    """For each column, of `values * unit`. It overwrites `values`, and adds in the same order for any shape."""
    values *= values
    while len(values) > 1:
        half = len(values) // 2
        values = np.add(values[:half], values[half:], out=values[:half])
    sums: NDArray[np.float64] = values[0] * np.square(unit, dtype=np.float64)
    return sums


def _transposed(matrix: NDArray[Any]) -> NDArray[Any]:
    (rows, columns), size = matrix.shape, matrix.itemsize
    out = np.empty((columns, rows), matrix.dtype)
    axes = [(rows, columns * size, size), (columns, size, rows * size)]
    copy_strided(out.data.cast("B"), matrix.data.cast("B"), axes, size)
    return out


def pack_bits(out: memoryview, codes: NDArray[np.uint8], bits: int) -> None:
    """Eight codes in 64 bits are pushed together in pairs, then in fours and then all, and so fill `bits` bytes."""
    words: NDArray[Any] = codes.ravel()
    for size in (1, 2, 4):
        words, half = words.view(f"<u{2 * size}"), 8 * size
        words = words & ((1 << half) - 1) | words >> half << bits * size
    copy_strided(out, words.data.cast("B"), [(len(words), 8, bits)], bits)
