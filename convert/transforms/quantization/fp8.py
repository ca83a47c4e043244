"""FP8 weights and their scales: which tensors are which, and how the scales are laid out."""

import re
from collections.abc import Container, Iterator, Mapping
from typing import Any

from weightcast.formats.common.errors import DamagedError, Error, UnsupportedError
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.core.values import Values
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.transforms.quantization.unknown_scales import FP8, refusals_for_unknown_scales

COMFY_METADATA = "_quantization_metadata"

# What follows `X.` in the name of the scale of `X.weight`: in transformers' fine-grained FP8, in compressed-tensors,
# ModelOpt and ComfyUI, in old ComfyUI, and in Mistral's own files.
_WEIGHT_SCALES = ("weight_scale_inv", "weight_scale", "scale_weight", "qscale_weight")
# DeepSeek's own files use this name. So do norms, so it counts only beside a matrix.
_PLAIN_SCALE = "scale"
# Fused experts have no `.weight`, and append these to their own name.
_APPENDED_SCALES = ("_scale_inv", "_scale")
# These serve quantised inference alone, and go when the weight is dequantised.
_COMPANIONS = (
    "input_scale",
    "input_scale_ub",
    "input_zero_point",
    "scale_input",
    "output_scale",
    "output_zero_point",
    "activation_scale",
    "act_scale",
    "qscale_act",
    "comfy_quant",
)
_CACHE_SCALE = re.compile(r"\.(q|k|v|kv|prob)_scale$")
_MARKER = re.compile(r"(^|\.)scaled_fp8$|fake_quantizer\.qscale_act$")
_DEFAULT_BLOCK = (128, 128)
_MX_BLOCK = (1, 32)


class ScaledWeights:
    """The FP8 weights among a Model's tensors, each paired with its scale. `scheme` is what the config says of them."""

    def __init__(self, tensors: Mapping[str, Tensor], scheme: Mapping[str, Any]) -> None:
        self._tensors = tensors
        self._scheme = scheme
        self.scale_names = {
            name: scale
            for name, tensor in tensors.items()
            if tensor.dtype in FP8 and (scale := scale_of(name, tensors))
        }
        # The scales, and the other tensors that mean nothing once the weights are dequantised.
        self.auxiliaries = set(self._find_auxiliaries()) if self.scale_names else set()

    def without_their_scales(self, names: Container[str]) -> list[str]:
        return [weight for weight, scale in self.scale_names.items() if weight in names and scale not in names]

    def refusals_to_cast(self) -> dict[str, Error]:
        """The tensors that a plain cast would make wrong, each with the reason."""
        remedy = "Pass --dequantize to apply the scales, or drop the cast to keep weights and scales as they are."
        weight, scale = (
            UnsupportedError(f"it is {role}, and a plain cast would give wrong values", remedy)
            for role in ("a scaled FP8 weight", "a scale of an FP8 weight")
        )
        return (
            dict.fromkeys(self.auxiliaries, scale)
            | dict.fromkeys(self.scale_names, weight)
            | self.refusals_to_dequantize()
        )

    def refusals_to_dequantize(self) -> dict[str, Error]:
        """The tensors that not even --dequantize would get right, each with the reason."""
        return self._refusals_of_orphans() | refusals_for_unknown_scales(self._tensors, self.auxiliaries)

    def _refusals_of_orphans(self) -> dict[str, Error]:
        """The weights and scales whose partners the config promises, but which are not here."""
        refusals: dict[str, Error] = {}
        for name, tensor in self._tensors.items() if self._scheme else ():
            if name in self.auxiliaries or name in self.scale_names:
                continue
            if name.endswith(_WEIGHT_SCALES):
                refusals[name] = UnsupportedError(
                    "the config says that it is a scale, but its FP8 weight is not here",
                    "The weight may lie in another shard: convert the whole folder, with --dequantize.",
                )
            elif tensor.dtype in FP8:
                refusals[name] = UnsupportedError(
                    "the config says that it is a scaled FP8 weight, but its scale is not here",
                    "The scale may lie in another shard: convert the whole folder, with --dequantize.",
                )
        return refusals

    def dequantized(self, name: str, converter: DTypeConverter) -> Values:
        """The weight times its scale, as F32."""
        from weightcast.formats.ops.block_scales import scaled

        if f"{name}_zero_point" in self._tensors and not self._is_symmetric():
            raise UnsupportedError("its scheme has zero points, which --dequantize doesn't apply")
        return scaled(self._tensors[name], self._tensors[self.scale_names[name]], self._block(name), converter)

    def has_guessed_blocks(self, name: str) -> bool:
        """Whether the size of the blocks was assumed, and the shapes alone would allow another."""
        if self._scheme or self._block(name) != _DEFAULT_BLOCK:
            return False
        return any(count % size for count, size in zip(self._tensors[name].shape[-2:], _DEFAULT_BLOCK, strict=True))

    def _block(self, name: str) -> tuple[int, int] | None:
        """The rows and columns that share a scale, or None if the whole tensor does."""
        weight, scale = self._tensors[name], self._tensors[self.scale_names[name]]
        if scale.size == 1:
            return None
        if len(weight.shape) >= 2:
            *batch, rows, columns = weight.shape
            if scale.shape == weight.shape[:-1]:
                return 1, columns or 1
            for height, width in (*self._declared_blocks(), (1, columns or 1), (rows or 1, columns or 1)):
                if scale.shape == (*batch, -(-rows // height), -(-columns // width)):
                    return height, width
        raise DamagedError(
            f"its scale has the shape {list(scale.shape)}, which doesn't fit its own, {list(weight.shape)}",
            "The block size comes from config.json, so convert the whole folder, with that file as it was saved.",
        )

    def _declared_blocks(self) -> list[tuple[int, int]]:
        sizes = [self._scheme.get("weight_block_size")]
        for weights in self._weight_schemes():
            sizes += [weights.get("block_structure"), [1, weights.get("group_size")]]
        sizes = [
            [int(n) for n in size.split("x") if n.isdecimal()] if isinstance(size, str) else size for size in sizes
        ]
        valid = [size for size in sizes if isinstance(size, list) and [type(n) for n in size] == [int, int]]
        default = _MX_BLOCK if is_mxfp8(self._scheme) else _DEFAULT_BLOCK
        return [(size[0], size[1]) for size in valid if 0 < min(size) <= max(size) < 1 << 62] or [default]

    def _weight_schemes(self) -> list[dict[str, Any]]:
        groups = self._scheme.get("config_groups")
        schemes = (
            [group.get("weights") for group in groups.values() if isinstance(group, dict)]
            if isinstance(groups, dict)
            else []
        )
        return [scheme for scheme in schemes if isinstance(scheme, dict)]

    def _is_symmetric(self) -> bool:
        return all(scheme.get("symmetric", True) for scheme in self._weight_schemes())

    def _find_auxiliaries(self) -> Iterator[str]:
        for weight, scale in self.scale_names.items():
            yield scale
            yield f"{weight}_zero_point"
            owner, dot, _ = weight.rpartition(".")
            yield from (owner + dot + companion for companion in _COMPANIONS)
            # Fused experts share a module, so each appends the companion to its own name.
            yield from (f"{weight.removesuffix('_weight')}_{companion}" for companion in _COMPANIONS)
        yield from (
            name
            for name, tensor in self._tensors.items()
            if _MARKER.search(name) or (_CACHE_SCALE.search(name) and tensor.size == 1)
        )


def may_need_config(tensors: Mapping[str, Tensor]) -> bool:
    """Beside a lone shard, the config is the only sign that its weights or scales have partners elsewhere."""
    return any(tensor.dtype in FP8 or name.endswith(_WEIGHT_SCALES) for name, tensor in tensors.items())


def is_mxfp8(scheme: Mapping[str, Any]) -> bool:
    return any(
        scheme.get(key) in ("mxfp8", "MXFP8", "mxfp8-quantized") for key in ("quant_method", "quant_algo", "format")
    )


def scale_of(name: str, tensors: Mapping[str, Tensor]) -> str | None:
    """The name of this weight's scale, if it has one."""
    if name == "weight" or name.endswith(".weight"):
        candidates = [name.removesuffix("weight") + scale for scale in _WEIGHT_SCALES]
        plain = tensors.get(plain_name := name.removesuffix("weight") + _PLAIN_SCALE)
        if plain is not None and plain.dtype not in FP8 and len(tensors[name].shape) >= 2:
            candidates.append(plain_name)
    else:
        candidates = [name + ending for ending in _APPENDED_SCALES]
    return next((candidate for candidate in candidates if candidate in tensors), None)
