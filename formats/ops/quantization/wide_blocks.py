"""Quantizes a matrix in blocks of many rows, where the rows are too wide to hold a block's height of them.

A first pass finds each block's largest magnitude, from which its scale follows. The codes are then made a strip of rows
at a time. Each strip gets a further row with those magnitudes, so the usual kernel finds the whole blocks' scales.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from weightcast.formats.ops.blockwise import Blocks, Blockwise, Kernel
from weightcast.formats.ops.parts import PartsKernel, leading, parts_of
from weightcast.formats.ops.quantization.findings import Distortion
from weightcast.formats.ops.quantization.grid import Grid, QuantizedPart
from weightcast.formats.ops.quantization.quantize import quantize_into
from weightcast.formats.ops.reduced import Fold, Reduced
from weightcast.formats.streaming.cursor import Work, pieces
from weightcast.formats.streaming.values import Values

_MOST_BAND_BYTES = 4 << 20
_STRIP_ROWS = 8


def is_wide(grid: Grid) -> bool:
    return grid.height % _STRIP_ROWS == 0 and grid.dtype.nbytes(grid.height * grid.columns) > _MOST_BAND_BYTES


def quantized_in_strips(weights: Values, grid: Grid, layer: str) -> list[Values]:
    """The codes and scales that `quantized` gives, for a symmetric method with codes of one byte."""
    row_bytes = grid.dtype.nbytes(grid.columns)
    rows, strip_bytes = weights.size // row_bytes, _STRIP_ROWS * row_bytes
    size = grid.dtype.nbytes(-(-rows // grid.height) * grid.across)
    largest = Reduced(weights, strip_bytes, _LargestInBlocks(grid), size, keeps_input=True)
    sizes = ((_STRIP_ROWS * grid.columns, rows * grid.columns),)
    (codes,) = parts_of((largest.input_again(),), (strip_bytes,), sizes, _QuantizeStrips(grid), layer, (largest,))
    scale_bytes, kernel_of_scales = grid.scale_dtype.nbytes(grid.across), _Scales(_each_alone(grid), layer)
    scales = Blockwise((largest,), (grid.dtype.nbytes(grid.across),), scale_bytes, kernel_of_scales)
    return [codes, leading(scales, codes)]


def _each_alone(grid: Grid) -> Grid:
    """The grid for the blocks' largest magnitudes, in which each has the scale of its block."""
    return grid._replace(columns=grid.across, height=1, width=1)


@dataclass(frozen=True, slots=True)
class _Scales(Kernel):
    grid: Grid
    layer: str

    def apply(self, out: memoryview, blocks: Blocks) -> None:
        quantize_into(out, blocks.inputs[0], self.grid, QuantizedPart.SCALES, blocks.work)


@dataclass(frozen=True, slots=True)
class _LargestInBlocks(Fold):
    """A result is a list with an array of magnitudes for each strip. Their bits order them, with NaN above all."""

    grid: Grid

    def measure(self, data: memoryview, work: Work) -> list[Any]:
        import numpy as np

        grid = self.grid
        rows = np.frombuffer(data, f"i{grid.dtype.itemsize}").reshape(-1, grid.columns)
        strips = (rows[start : start + count] for start, count in pieces(len(rows), _STRIP_ROWS))
        all_but_sign = np.iinfo(rows.dtype).max
        return [(strip & all_but_sign).max(axis=0).reshape(-1, grid.width).max(axis=1) for strip in strips]

    def combine(self, earlier: list[Any], later: list[Any]) -> list[Any]:
        earlier += later
        return earlier

    def finish(self, total: list[Any]) -> bytes:
        import numpy as np

        starts = range(0, len(total), self.grid.height // _STRIP_ROWS)
        return bytes(np.maximum.reduceat(np.stack(total), starts).data)


@dataclass(frozen=True, slots=True)
class _QuantizeStrips(PartsKernel):
    """A block of this kernel is one strip."""

    grid: Grid

    def apply(self, outs: Mapping[int, memoryview], blocks: Blocks) -> Distortion:
        import numpy as np

        grid, work, data, out = self.grid, blocks.work, blocks.inputs[0], outs[QuantizedPart.CODES]
        columns, size, total = grid.columns, grid.dtype.itemsize, Distortion()
        strip, codes = work.borrow((1 + _STRIP_ROWS) * columns * size), work.borrow((1 + _STRIP_ROWS) * columns)
        further_row = np.frombuffer(strip, f"i{size}", columns).reshape(-1, grid.width)
        further_row[:] = 0
        taller, largest_bytes = grid._replace(height=1 + _STRIP_ROWS), grid.across * size
        for number, (start, count) in enumerate(pieces(len(out), _STRIP_ROWS * columns), blocks.first):
            largest = blocks.tables[0].read(number * _STRIP_ROWS // grid.height * largest_bytes, largest_bytes, work)
            further_row[:, 0], end = np.frombuffer(largest, further_row.dtype), columns + count
            strip[columns * size : end * size] = data[start * size : (start + count) * size]
            found = quantize_into(codes[:end], strip[: end * size], taller, QuantizedPart.CODES, work)
            out[start : start + count] = codes[columns:end]
            # The further row is no part of the matrix, so its sums are taken off again.
            further = quantize_into(codes[: grid.across], largest, _each_alone(grid), QuantizedPart.CODES, work)
            error = max(0, found.squared_error - further.squared_error)
            squares = max(0, found.squared_weights - further.squared_weights)
            total = total.plus(found._replace(squared_error=error, squared_weights=squares))
        return total
