"""The schemes for vLLM and transformers, under llmcompressor's names, and the tensors that each makes of a layer."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from weightcast.formats.core.tensor import Marks, Tensor, computed, readable_dtype
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops.parts import leading
from weightcast.formats.ops.quantization.grid import ZERO_POINTS_PER_WORD, Grid, Method, QuantizedPart
from weightcast.formats.ops.quantization.quantize import largest_in, nvfp4_global_scale, quantized
from weightcast.formats.ops.quantization.search.parts import NVFP4_TOP_SCALE, searched_grid
from weightcast.formats.ops.quantization.wide_blocks import is_wide, quantized_in_strips
from weightcast.formats.streaming.values import Constant
from weightcast.transforms.quantization.scheme import for_search

PACKED_INTEGERS = "pack-quantized"
# The sizes to suggest, best first. vLLM's fast kernels take the first three.
GROUP_SIZES = (128, 64, 32, 16, 8)


class Preset(NamedTuple):
    name: str
    method: Method
    # compressed-tensors' name for the way that the tensors are stored. DeepSeek's layout is not one of its formats.
    format: str | None
    # The columns and rows that share a scale. No width means a whole row.
    width: int | None = None
    height: int = 1
    # Whether the server is to quantize the layers' inputs too, as they arrive.
    quantizes_inputs: bool = False
    # transformers 5.27 restores routed experts with code of its own, which knows only some schemes. It fails on the
    # others, or for NVFP4 drops the global scale and gives garbage.
    serves_experts: bool = True

    @property
    def is_fp8(self) -> bool:
        return self.method in (Method.FP8, Method.FP8_BY_INVERSE)

    @property
    def is_packed(self) -> bool:
        """Whether the codes are called `weight_packed`, and there is no `weight`."""
        return self.format == PACKED_INTEGERS or self.method.bits == 4

    @property
    def extras(self) -> set[str]:
        """What follows `weight` in the names of a layer's tensors, besides those of its codes and scales."""
        has = {
            "_shape": self.format == PACKED_INTEGERS,
            "_zero_point": self.method is Method.UINT4_ASYMMETRIC,
            "_global_scale": self.method is Method.NVFP4,
        }
        return {ending for ending, is_made in has.items() if is_made}

    def fits(self, widths: Iterable[int]) -> bool:
        return not any(columns % (self.width or 1) for columns in widths)

    def grid(self, dtype: DType, columns: int) -> Grid:
        return Grid(self.method, dtype, columns, self.height, self.width or columns)


class _Part(NamedTuple):
    """One of the tensors that a weight becomes."""

    which: QuantizedPart
    # What follows the weight's name.
    suffix: str
    dtype: DType
    shape: tuple[int, int]
    rounds_to: DType | None = None


PRESETS = {
    preset.name: preset
    for preset in (
        Preset("fp8_dynamic", Method.FP8, "float-quantized", quantizes_inputs=True),
        Preset("fp8_block", Method.FP8, "float-quantized", 128, 128, quantizes_inputs=True, serves_experts=False),
        Preset("fp8_deepseek", Method.FP8_BY_INVERSE, None, 128, 128, quantizes_inputs=True),
        Preset("w8a8", Method.INT8, "int-quantized", quantizes_inputs=True, serves_experts=False),
        Preset("w8a16", Method.UINT8, PACKED_INTEGERS, 128),
        Preset("w4a16", Method.UINT4, PACKED_INTEGERS, 128),
        Preset("w4a16_asym", Method.UINT4_ASYMMETRIC, PACKED_INTEGERS, 128, serves_experts=False),
        Preset("nvfp4a16", Method.NVFP4, "nvfp4-pack-quantized", 16, serves_experts=False),
        Preset("mxfp4a16", Method.MXFP4, "mxfp4-pack-quantized", 32),
    )
}


@lru_cache(maxsize=256)
def _parts(preset: Preset, dtype: DType, shape: tuple[int, ...]) -> tuple[Grid, Sequence[_Part]]:
    """How every weight of this type and shape is stored. The codes come first."""
    rows, columns = shape
    grid = preset.grid(dtype, columns)
    if preset.format == PACKED_INTEGERS:
        suffix, stored = "_packed", DType.I32
    elif preset.is_packed:
        suffix, stored = "_packed", DType.U8
    else:
        suffix, stored = "", DType.I8 if preset.method is Method.INT8 else DType.F8_E4M3
    # The codes also report what was lost in rounding the weights to their type.
    parts = [_Part(QuantizedPart.CODES, suffix, stored, (rows, columns * preset.method.bits // stored.bits), dtype)]
    suffix = "_scale_inv" if preset.method is Method.FP8_BY_INVERSE else "_scale"
    parts.append(_Part(QuantizedPart.SCALES, suffix, grid.scale_dtype, (-(-rows // grid.height), grid.across)))
    if preset.method is Method.UINT4_ASYMMETRIC:
        words = -(-rows // ZERO_POINTS_PER_WORD)
        parts.append(_Part(QuantizedPart.ZERO_POINTS, "_zero_point", DType.I32, (words, grid.across)))
    return grid, parts


def quantized_tensors(weight: Tensor, fused: Sequence[Tensor], preset: Preset, marks: Marks) -> Iterator[Tensor]:
    """The codes come first. `fused` has the weights that a server joins into one matrix, this one among them."""
    grid, parts = _parts(preset, weight.dtype or readable_dtype(weight), weight.shape)
    # A scale that whole blocks of rows share has nothing to gain from a search.
    is_searched = preset.height == 1 and any(each.marks.importance for each in fused)
    values, global_scale = weight.values, None
    if preset.method is Method.NVFP4:
        matrices = [(each.values, readable_dtype(each)) for each in fused]
        global_scale = nvfp4_global_scale(matrices, weight.name, NVFP4_TOP_SCALE if is_searched else None)
        values = largest_in(values, grid.dtype).input_again()
    if is_searched:
        made = searched_grid(for_search(weight)._replace(values=values), grid, weight.name, global_scale)
    elif is_wide(grid):
        made = quantized_in_strips(values, grid, weight.name)
    else:
        made = quantized(values, grid, weight.name, global_scale)
    for which, suffix, dtype, shape, rounds_to in parts:
        yield computed(weight, made[which], dtype, shape=shape, rounds_to=rounds_to, suffix=suffix, marks=marks)
    if preset.format == PACKED_INTEGERS:
        sizes = Constant(struct.pack("<2q", *weight.shape), weight.name)
        yield computed(weight, sizes, DType.I64, shape=(2,), suffix="_shape", marks=marks)
    if global_scale is not None:
        global_scale = leading(global_scale, made[QuantizedPart.CODES])
        yield computed(weight, global_scale, DType.F32, shape=(1,), suffix="_global_scale", marks=marks)
