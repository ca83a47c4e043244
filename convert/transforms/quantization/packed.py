"""Recognises checkpoints whose weights are packed into integers, which can be copied but not cast."""

from collections.abc import Mapping
from typing import Any

from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.dtypes.dtype import CASTABLE
from weightcast.transforms.quantization.fp8 import is_mxfp8, scale_of

_FP8_METHODS = ("fp8", "fbgemm_fp8")
# ModelOpt's names for its schemes.
_FP8_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")
_PACKED_ENDINGS = {
    "GPTQ or AWQ": (".qweight", ".qzeros"),
    "bitsandbytes": (".absmax", ".SCB", ".bitsandbytes__nf4", ".bitsandbytes__fp4"),
    "compressed-tensors": (".weight_packed",),
    "a 4-bit float scheme": (".weight_scale_2", ".weight_global_scale"),
}
_ANY_PACKED_ENDING = sum(_PACKED_ENDINGS.values(), ())


def refusal_if_packed(tensors: Mapping[str, Tensor], scheme: Mapping[str, Any]) -> UnsupportedError | None:
    method = _method_in_config(scheme) or _method_in_names(tensors)
    if method is None:
        return None
    return UnsupportedError(
        f"the checkpoint is quantised with {method}: its weights are packed, and their scales must keep their type, "
        "so it can't be cast or dequantised",
        "Change only its format, or start from the model that it was quantised from.",
    )


def _method_in_config(scheme: Mapping[str, Any]) -> str | None:
    if is_mxfp8(scheme) or scheme.get("qformat_weight") == "fp8_e4m3":
        return None
    method = scheme.get("quant_method")
    if method == "compressed-tensors":
        if scheme.get("format") not in ("float-quantized", "naive-quantized", "dense", None):
            return f"compressed-tensors ({quoted(scheme['format'])})"
    elif scheme and method not in _FP8_METHODS and scheme.get("quant_algo") not in _FP8_ALGORITHMS:
        method = method or scheme.get("quant_algo") or scheme.get("qformat_weight")
        is_bitsandbytes = "load_in_4bit" in scheme or "load_in_8bit" in scheme
        return quoted(method) if method else "bitsandbytes" if is_bitsandbytes else "an unnamed method"
    return None


def _method_in_names(tensors: Mapping[str, Tensor]) -> str | None:
    telling = [name for name in tensors if name.endswith(_ANY_PACKED_ENDING)]
    for method, endings in _PACKED_ENDINGS.items():
        if any(name.endswith(endings) for name in telling):
            return method
    integers = (
        name
        for name, tensor in tensors.items()
        if tensor.dtype not in CASTABLE and (name.endswith("weight") or len(tensor.shape) > 2)
    )
    return "integer weights and their scales" if any(scale_of(name, tensors) for name in integers) else None
