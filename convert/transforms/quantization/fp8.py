"""Checkpoints whose weights mean nothing without their scales. A plain cast of those would load, and be wrong."""

import re
from collections.abc import Container, Iterator, Mapping
from typing import Any

from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.core.values import Values
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import CASTABLE

FP8 = frozenset(dtype for dtype in CASTABLE if dtype.bits == 8)
COMFY_METADATA = "_quantization_metadata"

# What follows `X.` in the name of the scale of `X.weight`: DeepSeek, compressed-tensors and ComfyUI, old ComfyUI.
_WEIGHT_SCALES = ("weight_scale_inv", "weight_scale", "scale_weight")
# Fused experts have no `.weight`, and append these to their own name.
_APPENDED_SCALES = ("_scale_inv", "_scale")
# These serve quantised inference alone, and go when the weight is dequantised.
_COMPANIONS = ("input_scale", "scale_input", "output_scale", "activation_scale", "comfy_quant")
_CACHE_SCALE = re.compile(r"\.(k|v|kv)_scale$")
_MARKER = re.compile(r"(^|\.)scaled_fp8$")
_FP8_METHODS = ("fp8", "fbgemm_fp8")
_DEFAULT_BLOCK = (128, 128)

_PACKED_ENDINGS = {
    "GPTQ or AWQ": (".qweight", ".qzeros"),
    "bitsandbytes": (".absmax", ".SCB", ".bitsandbytes__nf4", ".bitsandbytes__fp4"),
    "compressed-tensors": (".weight_packed",),
    "a 4-bit float scheme": (".weight_scale_2", ".weight_global_scale"),
}


class Quantisation:
    """Judged from all of a component's tensors, so that leaving the scales out can't hide them."""

    def __init__(self, tensors: Mapping[str, Tensor], config: Mapping[str, Any] | None) -> None:
        self._tensors = tensors
        self._config = config or {}
        self._scale_names: dict[str, str] = {}
        # Whether a block size was assumed that the shapes alone don't settle.
        self.guessed_blocks = False
        self._packed_by = self._packing_method()
        for name, tensor in tensors.items():
            if tensor.dtype in CASTABLE and tensor.dtype not in FP8:
                continue
            scale = next((each for each in _scale_candidates(name) if each in tensors), None)
            if scale is not None and tensor.dtype in FP8:
                self._scale_names[name] = scale
            elif scale is not None and name.endswith("weight"):
                self._packed_by = self._packed_by or "integer weights and their scales"
        self._auxiliaries = set(self._find_auxiliaries()) if self._scale_names else set()

    @property
    def is_scaled(self) -> bool:
        return bool(self._scale_names)

    def has_scale(self, name: str) -> bool:
        return name in self._scale_names

    def without_their_scales(self, names: Container[str]) -> list[str]:
        return [weight for weight, scale in self._scale_names.items() if weight in names and scale not in names]

    def is_auxiliary(self, name: str) -> bool:
        return name in self._auxiliaries

    def ensure_castable(self, name: str, *, dequantising: bool) -> None:
        self.ensure_not_packed()
        if not dequantising and (name in self._scale_names or name in self._auxiliaries):
            raise UnsupportedError(
                f"it is {'a scaled FP8 weight' if name in self._scale_names else 'a scale of an FP8 weight'}, "
                "and a plain cast would give wrong values",
                "Pass --dequantize to apply the scales, or drop the cast to keep weights and scales as they are.",
            )
        self.ensure_not_orphaned(name)

    def ensure_not_packed(self) -> None:
        if self._packed_by:
            raise UnsupportedError(
                f"the checkpoint is quantised with {self._packed_by}: its weights are packed, and their scales must "
                "keep their type, so it can't be cast or dequantised",
                "Change only its format, or start from the model that it was quantised from.",
            )

    def ensure_not_orphaned(self, name: str) -> None:
        if self._config and name.endswith(_WEIGHT_SCALES) and name not in self._auxiliaries:
            raise UnsupportedError(
                "the config says that it is a scale, but its FP8 weight is not here",
                "The weight may lie in another shard: convert the whole folder, with --dequantize.",
            )
        if self._config and self._tensors[name].dtype in FP8 and name not in self._scale_names:
            raise UnsupportedError(
                "the config says that it is a scaled FP8 weight, but its scale is not here",
                "The scale may lie in another shard: convert the whole folder, with --dequantize.",
            )

    def dequantised(self, name: str, converter: DTypeConverter) -> Values:
        """The weight times its scale, as F32."""
        from weightcast.formats.ops.block_scales import scaled

        weight, scale = self._tensors[name], self._tensors[self._scale_names[name]]
        if f"{name}_zero_point" in self._tensors and not self._is_symmetric():
            raise UnsupportedError("its scheme has zero points, which --dequantize doesn't apply")
        return scaled(weight, scale, self._block(weight, scale), converter)

    def _block(self, weight: Tensor, scale: Tensor) -> tuple[int, int] | None:
        """The rows and columns that share a scale, or None if the whole tensor does."""
        if scale.size == 1:
            return None
        if len(weight.shape) >= 2:
            *batch, rows, columns = weight.shape
            if scale.shape == weight.shape[:-1]:
                return 1, columns or 1
            for height, width in (*self._declared_blocks(), (1, columns or 1), (rows or 1, columns or 1)):
                if scale.shape == (*batch, -(-rows // height), -(-columns // width)):
                    if not self._config and (height, width) == _DEFAULT_BLOCK and (rows % height or columns % width):
                        self.guessed_blocks = True
                    return height, width
        raise DamagedError(
            f"its scale has the shape {list(scale.shape)}, which doesn't fit its own, {list(weight.shape)}",
            "The block size comes from config.json, so convert the whole folder, with that file as it was saved.",
        )

    def _declared_blocks(self) -> list[tuple[int, int]]:
        sizes = [self._config.get("weight_block_size")]
        for weights in self._weight_schemes():
            sizes += [weights.get("block_structure"), [1, weights.get("group_size")]]
        sizes = [
            [int(n) for n in size.split("x") if n.isdecimal()] if isinstance(size, str) else size for size in sizes
        ]
        valid = [size for size in sizes if isinstance(size, list) and [type(n) for n in size] == [int, int]]
        return [(size[0], size[1]) for size in valid if 0 < min(size) <= max(size) < 1 << 62] or [_DEFAULT_BLOCK]

    def _weight_schemes(self) -> list[dict[str, Any]]:
        groups = self._config.get("config_groups")
        schemes = (
            [group.get("weights") for group in groups.values() if isinstance(group, dict)]
            if isinstance(groups, dict)
            else []
        )
        return [scheme for scheme in schemes if isinstance(scheme, dict)]

    def _is_symmetric(self) -> bool:
        return all(scheme.get("symmetric", True) for scheme in self._weight_schemes())

    def _packing_method(self) -> str | None:
        method = self._config.get("quant_method")
        if method == "compressed-tensors":
            if self._config.get("format") not in ("float-quantized", "naive-quantized", "dense", None):
                return f"compressed-tensors ({quoted(self._config['format'])})"
        elif self._config and method not in _FP8_METHODS and self._config.get("quant_algo") != "FP8":
            is_bitsandbytes = "load_in_4bit" in self._config or "load_in_8bit" in self._config
            return quoted(method) if method else "bitsandbytes" if is_bitsandbytes else "an unnamed method"
        names = self._tensors
        return next((kind for kind, ends in _PACKED_ENDINGS.items() if any(n.endswith(ends) for n in names)), None)

    def _find_auxiliaries(self) -> Iterator[str]:
        for weight, scale in self._scale_names.items():
            yield scale
            yield f"{weight}_zero_point"
            owner, dot, _ = weight.rpartition(".")
            yield from (owner + dot + companion for companion in _COMPANIONS)
        yield from (
            name
            for name, tensor in self._tensors.items()
            if _MARKER.search(name) or (_CACHE_SCALE.search(name) and tensor.size == 1)
        )


def may_need_config(tensors: Mapping[str, Tensor]) -> bool:
    """Beside a lone shard, the config is the only sign that its weights or scales have partners elsewhere."""
    return any(tensor.dtype in FP8 or name.endswith(_WEIGHT_SCALES) for name, tensor in tensors.items())


def _scale_candidates(name: str) -> list[str]:
    if name == "weight" or name.endswith(".weight"):
        return [name.removesuffix("weight") + scale for scale in _WEIGHT_SCALES]
    return [name + ending for ending in _APPENDED_SCALES]
