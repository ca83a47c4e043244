"""The values of a matrix in MLX's affine layout: a weight is `code * scale + bias`, with one of each for a group.

A row of codes is a stream of bits, the lowest first. Scales and biases have the weights' type.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.ops.blockwise import Blocks
from weightcast.formats.ops.parts import PartsKernel, parts_of
from weightcast.formats.ops.quantization.affine_grid import BAND_ROWS, AffineGrid, AffineParts
from weightcast.formats.ops.quantization.affine_nibbles import round_to_nibbles
from weightcast.formats.ops.quantization.findings import Distortion
from weightcast.formats.streaming.values import Values


def affine(weights: Values, grid: AffineGrid, layer: str, converter: DTypeConverter) -> list[Values]:
    """The codes, scales and biases of rows that are not empty. The codes report the `Distortion`."""
    row_bytes = grid.dtype.nbytes(grid.columns)
    sizes = tuple(zip(grid.sizes(BAND_ROWS), grid.sizes(weights.size // row_bytes), strict=True))
    return parts_of((weights,), (BAND_ROWS * row_bytes,), sizes, _Round(grid, converter.kernel), layer)


@dataclass(frozen=True, slots=True)
class _Round(PartsKernel):
    grid: AffineGrid
    implementation: str

    makes_all = True

    def apply(self, outs: Mapping[int, memoryview], blocks: Blocks) -> Distortion:
        grid, data, parts = self.grid, blocks.inputs[0], AffineParts(outs[0], outs[1], outs[2])
        # In larger groups, a level at zero and none at an extreme would be a little worse than MLX's own rounding.
        if grid.bits == 4 and grid.width <= 64:
            return round_to_nibbles(parts, data, grid, self.implementation, blocks.work)
        from weightcast.formats.ops.quantization.affine_any_width import round_to_any_width

        return round_to_any_width(parts, data, grid, self.implementation, blocks.work)
