"""Small floats in groups along each row: the MX formats and NVFP4, and how gpt-oss and ModelOpt store them."""

from functools import partial
from math import prod

from weightcast.formats.common.wording import quoted
from weightcast.formats.core.tensor import Tensor, computed
from weightcast.formats.dtypes import levels
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops.quantization.codes import Codes, Formula, Grids, Packing, byte_codes, unpacked
from weightcast.transforms.dequantize.parts import (
    ALL,
    EXPONENTS,
    FLOATS,
    as_f32,
    ceil_div,
    checked,
    checked_scalar,
    powers_of_two,
)
from weightcast.transforms.dequantize.survey import Survey, sections_in, unreadable_layout
from weightcast.transforms.runtime import runtime_for

MX_GROUP = 32
NV_GROUP = 16
# Libraries that lack this type store the same bytes as U8.
E4M3_BYTES = (DType.F8_E4M3, DType.U8)
_LEVELS = {4: levels.E2M1, 6: levels.E2M3, 8: levels.E4M3}
_BLOCK_BYTES = 16

# None stands for a checkpoint that quantizes only its cache.
_MODELOPT_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8", "MIXED_PRECISION", None)


def microscaled(survey: Survey, packed: Tensor, shape: tuple[int, ...], scales: Tensor, bits: int = 4) -> Tensor:
    """MXFP4, MXFP6 or MXFP8."""
    checked(scales, EXPONENTS, (*shape[:-1], ceil_div(shape[-1], MX_GROUP)))
    return _scaled(survey, packed, shape, bits, Grids(powers_of_two(scales), 1, MX_GROUP))


def nvfp4(
    survey: Survey, codes: Tensor, shape: tuple[int, ...], scales: Tensor, overall: Tensor | None, divides: bool = False
) -> Tensor:
    """Each scale is first multiplied, or divided, by the tensor's `overall` scale."""
    checked(scales, E4M3_BYTES, (*shape[:-1], ceil_div(shape[-1], NV_GROUP)))
    grids = Grids(as_f32(checked_scalar(overall, FLOATS)), ALL, ALL) if overall else None
    factors = unpacked(scales.values, byte_codes(scales.size, levels.E4M3), grids, survey.converter, Formula(divides))
    return _scaled(survey, codes, shape, 4, Grids(factors, 1, NV_GROUP))


def shape_of_pairs(packed: Tensor) -> tuple[int, ...]:
    """The dense shape of a tensor of bytes that hold two codes each."""
    *leading, width = checked(packed, (DType.U8,), (None,) * max(2, packed.ndim)).shape
    return (*leading, 2 * width)


def _scaled(survey: Survey, packed: Tensor, shape: tuple[int, ...], bits: int, grids: Grids) -> Tensor:
    codes = Codes(prod(shape), shape[-1], bits, levels=_LEVELS[bits])
    return survey.dense(packed, unpacked(packed.values, codes, grids, survey.converter), shape, DType.BF16)


def find_gpt_oss(survey: Survey) -> None:
    """`X_blocks` holds 32 codes in each 16 bytes, and `X_scales` an exponent for each block."""
    # transformers stores the dense experts transposed. OpenAI's own files, which have a dot here, do not.
    for joint, transposes in (("_", True), (".", False)):
        for name in survey.with_ending(f"{joint}blocks"):
            blocks, scales = f"{name}{joint}blocks", f"{name}{joint}scales"
            if survey.tensors[blocks].dtype is DType.U8:
                survey.claim(name, blocks, [scales], partial(decode_gpt_oss, survey, blocks, scales, transposes))


def decode_gpt_oss(survey: Survey, blocks_name: str, scales_name: str, transposes: bool) -> Tensor:
    blocks, scales = survey.tensors[blocks_name], survey.tensors[scales_name]
    checked(blocks, (DType.U8,), (*(None,) * max(2, blocks.ndim - 1), _BLOCK_BYTES))
    *experts, outputs, groups, _ = blocks.shape
    dense = microscaled(survey, blocks, (*experts, outputs, groups * MX_GROUP), scales)
    if not transposes:
        return dense
    if runtime_for(survey.context).puts_outputs_first:
        # The runtime's transpose cancels this one, so nothing is spilled.
        return dense.swapaxes(-1, -2)
    # Transposing the codes spares a scratch file for the values.
    words = computed(blocks, blocks.values, DType.U32, shape=(*experts, outputs, groups * _BLOCK_BYTES // 4))
    grids = Grids(powers_of_two(scales.swapaxes(-1, -2)), MX_GROUP, 1)
    codes = Codes(dense.size, outputs, 4, Packing.DOWN, levels.E2M1)
    values = unpacked(words.swapaxes(-1, -2).values, codes, grids, survey.converter)
    return survey.dense(blocks, values, (*experts, groups * MX_GROUP, outputs), DType.BF16)


def find_modelopt(survey: Survey) -> None:
    """Its FP8 layers are left to fp8.py."""
    for settings in (survey.settings, *sections_in(survey.settings.get("quantized_layers"))):
        if settings.get("quant_algo") not in _MODELOPT_ALGORITHMS:
            raise unreadable_layout(f"ModelOpt's {quoted(settings['quant_algo'])}")
    for module in survey.with_ending(".weight_scale_2"):
        name = f"{module}.weight"
        if survey.is_from_comfyui(name):
            raise unreadable_layout("ComfyUI's NVFP4 by its marks but ModelOpt's by its config")
        survey.claim(name, name, [f"{name}_scale", f"{name}_scale_2"], partial(_decode_modelopt, survey, name))


def _decode_modelopt(survey: Survey, name: str) -> Tensor:
    packed, scales, overall = (survey.tensors[name + ending] for ending in ("", "_scale", "_scale_2"))
    return nvfp4(survey, packed, shape_of_pairs(packed), scales, overall)
