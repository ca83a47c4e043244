"""The table of the quantization schemes that can be read, and the quick look for signs of them.

Every conversion imports this module. A scheme's own module in dequantize/ is imported only if a checkpoint shows signs
of that scheme. dequantize/survey.py describes what it does.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from weightcast.formats.core.tensor import Tensor
from weightcast.formats.dtypes.dtype import CASTABLE, DType

Tensors = Mapping[str, Tensor]

FP8 = frozenset(dtype for dtype in CASTABLE if dtype.bits == 8)
# What follows `X.` in the name of the scale of `X.weight`: in transformers' fine-grained FP8, in compressed-tensors,
# ModelOpt and ComfyUI, in old ComfyUI, and in Mistral's own files.
WEIGHT_SCALES = ("weight_scale_inv", "weight_scale", "scale_weight", "qscale_weight")
# DeepSeek's own files use this name. So do norms, so it counts only beside a matrix.
_PLAIN_SCALE = "scale"
# Fused experts have no `.weight`, and append these to their own name.
_APPENDED_SCALES = ("_scale_inv", "_scale")
_PLAIN_FLOATS = frozenset(CASTABLE) - FP8


def scale_of(name: str, tensors: Tensors) -> str | None:
    """The name of this weight's scale, if it has one."""
    if name == "weight" or name.endswith(".weight"):
        stem = name.removesuffix("weight")
        for ending in WEIGHT_SCALES:
            if stem + ending in tensors:
                return stem + ending
        plain = tensors.get(stem + _PLAIN_SCALE)
        return stem + _PLAIN_SCALE if plain is not None and plain.dtype not in FP8 and tensors[name].ndim >= 2 else None
    return next((name + ending for ending in _APPENDED_SCALES if name + ending in tensors), None)


def is_scaled_integer(tensor: Tensor, tensors: Tensors) -> bool:
    is_weight = tensor.name.endswith("weight") or len(tensor.shape) > 2
    return is_weight and tensor.dtype not in CASTABLE and scale_of(tensor.name, tensors) is not None


def _is_mlx_weight(tensor: Tensor, tensors: Tensors) -> bool:
    return tensor.dtype is DType.U32 and tensor.name.removesuffix("weight") + "scales" in tensors


def _is_mxfp4_blocks(tensor: Tensor, tensors: Tensors) -> bool:
    return tensor.dtype is DType.U8 and tensor.name.endswith(("_blocks", ".blocks")) and tensor.shape[2:][-1:] == (16,)


class Scheme(NamedTuple):
    name: str
    # The function that finds its layers, as `module:function` within dequantize/.
    finder: str
    # What settings call it. dequantize/survey.py also derives these from settings that name no method.
    # None stands for a checkpoint without settings.
    methods: tuple[str | None, ...]
    # A tensor whose name ends so is a sign of the scheme.
    endings: tuple[str, ...] = ()
    # So is one for which this holds. It is not asked about floats of 16 bits or more, and of FP8 sees only the type.
    holds_codes: Callable[[Tensor, Tensors], bool] = lambda tensor, tensors: False
    # Whether other layouts have the same names and shapes, so that it is read only where settings name it.
    needs_settings: bool = True
    # Whether its library quantizes a Conv1D as the linear layer that it stands for, and so transposes its weight.
    transposes_conv1d: bool = False

    def is_shown_by(self, tensor: Tensor, tensors: Tensors) -> bool:
        return tensor.name.endswith(self.endings) or (
            tensor.dtype not in _PLAIN_FLOATS and self.holds_codes(tensor, tensors)
        )


# One checkpoint may mix schemes. Each takes its layers from what the schemes above it have left.
SCHEMES = (
    Scheme("ComfyUI", "comfyui:find_comfyui", (None,)),
    Scheme("ModelOpt NVFP4", "four_bit_floats:find_modelopt", ("modelopt", "modelopt_fp4"), ("weight_scale_2",)),
    Scheme(
        "compressed-tensors",
        "compressed_tensors:find_compressed_tensors",
        ("compressed-tensors", "compressed_tensors"),
        (".weight_packed", ".weight_global_scale", ".weight_codebook"),
        is_scaled_integer,
    ),
    Scheme("GPTQ", "gptq:find_gptq", ("gptq",), (".qweight", ".qzeros", ".g_idx"), transposes_conv1d=True),
    Scheme("AWQ", "gptq:find_awq", ("awq",), (".qweight", ".qzeros"), transposes_conv1d=True),
    Scheme("MLX", "mlx:find_mlx", ("mlx",), holds_codes=_is_mlx_weight),
    Scheme(
        "bitsandbytes",
        "bitsandbytes:find_bitsandbytes",
        ("bitsandbytes",),
        (".absmax", ".nested_absmax", ".quant_map", ".SCB", ".bitsandbytes__nf4", ".bitsandbytes__fp4"),
        needs_settings=False,
        transposes_conv1d=True,
    ),
    Scheme("MXFP4", "four_bit_floats:find_gpt_oss", ("mxfp4",), holds_codes=_is_mxfp4_blocks, needs_settings=False),
    Scheme(
        "FP8",
        "fp8:find_fp8",
        ("fp8", "fbgemm_fp8", "mxfp8"),
        WEIGHT_SCALES,
        lambda tensor, _: tensor.dtype in FP8,
        needs_settings=False,
    ),
)

# Ordinary models have such tensors too. But so may a shard with a part of a layer, which only the settings can tell.
_DOUBTFUL_ENDINGS = (".scales", "_scales", ".biases", ".weight_shape", ".weight_zero_point")
_DOUBTFUL_WEIGHTS = (DType.I8, DType.U8, DType.U32)
_ENDINGS = (*(ending for scheme in SCHEMES for ending in scheme.endings), *_DOUBTFUL_ENDINGS)


def signs_in(tensors: Tensors) -> tuple[list[Scheme], bool]:
    """The schemes that show, and whether some tensor could be a part of a quantized layer although it shows none.

    An ordinary checkpoint costs one look at each tensor.
    """
    # Floats of one type whose names end alike show the same signs, so one of them stands for all.
    unusual = {
        (each.dtype, name.rpartition(".")[1:]) if each.dtype in CASTABLE else name: each
        for name, each in tensors.items()
        if each.dtype not in _PLAIN_FLOATS or name.endswith(_ENDINGS)
    }.values()
    shown = [scheme for scheme in SCHEMES if any(scheme.is_shown_by(tensor, tensors) for tensor in unusual)]
    has_codes = any(each.dtype in _DOUBTFUL_WEIGHTS and each.name.endswith("weight") for each in unusual)
    return shown, has_codes or any(each.name.endswith(_DOUBTFUL_ENDINGS) for each in unusual)
