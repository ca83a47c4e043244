"""The nodes of a searched matrix whose codes, scales and offsets are tensors of their own."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops.blockwise import Blocks
from weightcast.formats.ops.parts import PartsKernel, parts_of
from weightcast.formats.ops.quantization.findings import Distortion
from weightcast.formats.ops.quantization.grid import TOO_LARGE, ZERO_POINTS_PER_WORD, Grid, Method, QuantizedPart
from weightcast.formats.ops.quantization.search import recipes
from weightcast.formats.ops.quantization.search.nodes import Search, Weights
from weightcast.formats.streaming.values import Values

if TYPE_CHECKING:
    from weightcast.formats.ops.quantization.search.groups import Floats, Found

# NVFP4's largest weight gets this scale, and not the largest that there is, so that larger ones can be tried too.
NVFP4_TOP_SCALE = 256
_BAND_ROWS = ZERO_POINTS_PER_WORD


class _Storing(NamedTuple):
    """How the parts are stored. Codes are a stream of bits, the lowest first."""

    bits: int
    scale_dtype: DType
    # Whether the codes are in two's complement, and don't count from the lowest level.
    is_signed: bool = False


def searched_grid(weights: Weights, grid: Grid, layer: str, global_scale: Values | None = None) -> list[Values]:
    """Each `QuantizedPart` that a scheme of compressed-tensors has. Rows must not share their scales."""
    storing = _Storing(grid.method.bits, grid.scale_dtype, grid.method is Method.INT8)
    return _parts(weights, recipes.for_grid(grid), storing, layer, global_scale)


def searched_affine(weights: Weights, bits: int, width: int, layer: str) -> list[Values]:
    """The codes, scales and biases of MLX's affine layout."""
    return _parts(weights, recipes.affine(bits, width, weights.dtype), _Storing(bits, weights.dtype), layer, None)


def _parts(
    weights: Weights, recipe: recipes.Recipe, storing: _Storing, layer: str, global_scale: Values | None
) -> list[Values]:
    """The codes report the `Distortion`."""
    rows, columns = prod(weights.shape[:-1]), weights.shape[-1]
    recipe = recipe._replace(largest=min(recipe.largest, TOO_LARGE[weights.dtype] - 1))
    search, across = Search.of(weights, recipe, _BAND_ROWS * columns), columns // recipe.form.width
    row_sizes = [columns * storing.bits // 8, storing.scale_dtype.nbytes(across)]
    if recipe.form.offset_kind == recipes.FREE_OFFSET:
        row_sizes.append(row_sizes[-1])
    sizes = [(_BAND_ROWS * size, rows * size) for size in row_sizes]
    if recipe.form.offset_kind == recipes.ZERO_POINT:
        sizes.append((DType.I32.nbytes(across), DType.I32.nbytes(-(-rows // _BAND_ROWS) * across)))
    tables = (*weights.tables, *([global_scale] if global_scale else []))
    kernel = _SearchParts(search, storing, global_scale is not None)
    return parts_of((weights.values,), (weights.dtype.nbytes(search.span),), tuple(sizes), kernel, layer, tables)


@dataclass(frozen=True, slots=True)
class _SearchParts(PartsKernel):
    search: Search
    storing: _Storing
    # Whether the last table has the number by which all scales are divided.
    has_global_scale: bool

    makes_all = True

    def apply(self, outs: Mapping[int, memoryview], blocks: Blocks) -> Distortion:
        if fault := self.search.fault(blocks):
            for out in outs.values():
                out[:] = bytes(len(out))
            return fault
        unit = 1 / struct.unpack("<f", blocks.tables[-1].read_all(blocks.work))[0] if self.has_global_scale else 1
        found, band_groups = self.search.run(blocks, unit), self.search.span // self.search.recipe.form.width
        self._write_codes(outs[QuantizedPart.CODES], found)
        for part, numbers in ((QuantizedPart.SCALES, found.scales), (QuantizedPart.ZERO_POINTS, found.offsets)):
            if part in outs:
                outs[part][:] = self._stored(part, numbers, band_groups)
        return found.distortion(band_groups)

    def _write_codes(self, out: memoryview, found: "Found") -> None:
        from weightcast.formats.ops.quantization.affine_any_width import pack_bits

        if self.storing.bits < 8:
            pack_bits(out, found.codes, self.storing.bits, spare=found.codes.copy())
        else:
            out[:] = (found.codes ^ 0x80 if self.storing.is_signed else found.codes).data

    def _stored(self, part: QuantizedPart, numbers: "Floats", band_groups: int) -> bytes:
        import numpy as np

        if part is QuantizedPart.ZERO_POINTS and self.search.recipe.form.offset_kind == recipes.ZERO_POINT:
            bands = np.pad(numbers.astype("<u4"), (0, -len(numbers) % band_groups))
            shifts = np.arange(0, 32, 4, dtype="<u4")[:, None]
            return bytes(np.bitwise_or.reduce(bands.reshape(-1, _BAND_ROWS, band_groups // _BAND_ROWS) << shifts, 1))
        if self.storing.scale_dtype is DType.U8:
            return (numbers.view(np.uint32) >> 23).astype(np.uint8).tobytes()
        return DTypeConverter().convert(numbers.data, DType.F32, self.storing.scale_dtype)
