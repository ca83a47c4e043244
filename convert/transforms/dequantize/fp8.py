"""FP8 weights, each with one scale for the tensor, for a row or for a block."""

import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from math import prod
from operator import mod

from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.core.roles import SCALED_FP8_MARK
from weightcast.formats.core.tensor import Tensor, readable_dtype
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import CASTABLE, DType
from weightcast.formats.ops.blockwise import Blockwise
from weightcast.formats.ops.cast import cast
from weightcast.formats.ops.quantization.block_scales import BlockScale
from weightcast.formats.streaming.values import Values
from weightcast.transforms.dequantize.parts import EXPONENTS, FLOATS, powers_of_two
from weightcast.transforms.dequantize.survey import Survey
from weightcast.transforms.quantization.comfyui import LAYERS_KEY
from weightcast.transforms.quantization.schemes import FP8, scale_of
from weightcast.transforms.quantization.settings import START_AGAIN, as_block

_Shape = tuple[int, ...]
_Block = tuple[int, int]

_MARKER = re.compile(r"(^|\.)scaled_fp8$|fake_quantizer\.qscale_act$")
_DEFAULT_BLOCK = (128, 128)
_MX_BLOCK = (1, 32)
_GUESSED_BLOCKS = "No config.json gives the size of the FP8 blocks, so the usual 128 by 128 was assumed."


def find_fp8(survey: Survey) -> None:
    weights = [name for name, tensor in survey.unclaimed.items() if tensor.dtype in FP8]
    if any(name.endswith(SCALED_FP8_MARK) for name in survey.tensors):
        # In such a file, ComfyUI also scales a weight that was left in a wider type.
        layers = (f"{layer}.weight" for layer in survey.with_ending(".scale_weight"))
        weights += [name for name in layers if name in survey.unclaimed and survey.tensors[name].dtype in FLOATS]
    scales = {name: scale for name in weights if (scale := scale_of(name, survey.tensors))}
    # Many layers have the same shapes, and so the same blocks.
    block_of = cache(partial(_block, tuple(_declared_blocks(survey))))
    for name, scale in scales.items():
        decode = partial(_decode, survey, block_of, name, scale)
        survey.claim(name, name, [scale], decode, [f"{name}_zero_point"], is_packed=False)
    if scales:
        survey.drop(list(filter(_MARKER.search, survey.unclaimed)))
        survey.metadata_prefixes += (LAYERS_KEY,)


def _decode(survey: Survey, block_of: Callable[[_Shape, _Shape], _Block | None], name: str, scale_name: str) -> Tensor:
    weight, scale, settings = survey.tensors[name], survey.tensors[scale_name], survey.settings
    if f"{name}_zero_point" in survey.tensors and not _is_symmetric(survey):
        raise UnsupportedError("its scheme has zero points, which --dequantize doesn't apply")
    if f"{name}_g_idx" in survey.tensors:
        raise UnsupportedError("it is FP8 with a g_idx, which --dequantize doesn't apply", START_AGAIN)
    if scale.dtype in EXPONENTS and scale.size > 1 and survey.is_from_comfyui(name):
        cause = "it is marked as ComfyUI's MXFP8, whose scales lie in tiles, but the config names another layout"
        raise UnsupportedError(cause, START_AGAIN)
    block = block_of(weight.shape, scale.shape)
    # Where the blocks leave an edge, the shapes alone would also allow another size.
    if not settings and block == _DEFAULT_BLOCK and any(map(mod, weight.shape[-2:], _DEFAULT_BLOCK)):
        survey.context.warn("scheme-guessed", _GUESSED_BLOCKS)
    return survey.dense(weight, scaled(weight, scale, block, survey.converter), weight.shape, None)


def _is_symmetric(survey: Survey) -> bool:
    return all(each.get("symmetric", True) for each in survey.weight_settings if each.get("type") != "int")


def _block(declared: Sequence[_Block], weight: _Shape, scale: _Shape) -> _Block | None:
    """The rows and columns that share a scale, or None if the whole tensor does."""
    if prod(scale) == 1:
        return None
    if len(weight) >= 2:
        *batch, rows, columns = weight
        if scale == weight[:-1]:
            return 1, columns or 1
        # The last axis is left over from broadcasting, and shows that the one before it counts a row's blocks.
        if prod(scale) and scale == (*batch, rows, scale[-2:][0], 1) and not columns % scale[-2]:
            return 1, columns // scale[-2] or 1
        for height, width in (*declared, (1, columns or 1), (rows or 1, columns or 1)):
            if scale == (*batch, -(-rows // height), -(-columns // width)):
                return height, width
    raise DamagedError(
        f"its scale has the shape {list(scale)}, which doesn't fit its own, {list(weight)}",
        "The block size comes from config.json, so convert the whole folder, with that file as it was saved.",
    )


def _declared_blocks(survey: Survey) -> list[_Block]:
    sizes = [survey.settings.get("weight_block_size")]
    for weights in survey.weight_settings:
        sizes += [weights.get("block_structure"), [1, weights.get("group_size")]]
    names = map(survey.settings.get, ("quant_method", "quant_algo", "format"))
    is_mxfp8 = any(name in ("mxfp8", "MXFP8", "mxfp8-quantized") for name in names)
    return [block for size in sizes if (block := as_block(size))] or [_MX_BLOCK if is_mxfp8 else _DEFAULT_BLOCK]


def scaled(weight: Tensor, scale: Tensor, block: _Block | None, converter: DTypeConverter) -> Values:
    """`block` gives the rows and columns that share a scale, or is None if the whole tensor does."""
    dtype, scale_type = readable_dtype(weight), readable_dtype(scale)
    if scale_type in EXPONENTS:
        factors = powers_of_two(scale)
    elif scale_type in CASTABLE:
        factors = cast(scale.values, scale_type, DType.F32, converter)
    else:
        raise UnsupportedError(f"its scale is {scale_type}, which --dequantize doesn't apply")
    in_bytes, kernel = _arithmetic(dtype, weight.shape, block, converter.kernel, converter.on_overflow == "saturate")
    return Blockwise((weight.values,), in_bytes, DType.F32.itemsize, kernel, (factors,))


@lru_cache(maxsize=256)
def _arithmetic(
    dtype: DType, shape: _Shape, block: _Block | None, implementation: str, saturate: bool
) -> tuple[tuple[int], BlockScale]:
    """The size of an input, and the kernel. All weights of one form share them."""
    matrices = (prod(shape[:-2]), *shape[-2:]) if block else (1, 1, prod(shape))
    return (dtype.itemsize,), BlockScale(dtype, matrices, block or (1, prod(shape) or 1), implementation, saturate)
