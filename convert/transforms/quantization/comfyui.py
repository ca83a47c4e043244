"""What ComfyUI's files say of their layers, in the header or in a tensor beside each weight."""

import json
from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any

from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.core.roles import SCALED_FP8_MARK
from weightcast.formats.core.tensor import origin_of
from weightcast.formats.io.strides import dense_strides
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext

# ComfyUI applies a layer's scale only if this key of the metadata lists the layer, or the layer has this tensor.
LAYERS_KEY = "_quantization_metadata"
LAYER_TENSOR = "comfy_quant"
# Followed by a tensor's name, this key of a GGUF file has the true shape of a tensor that is stored in rows of 256.
SHAPE_PREFIX = "comfy.gguf.orig_shape."

_NEEDED_PARTS = ("weight_scale", "weight_scale_2", "scale_weight", LAYER_TENSOR)


def listed_layers(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    """The settings of each layer that the header lists. Other tools use the same key for texts of their own."""
    try:
        layers = json.loads(metadata[LAYERS_KEY])["layers"]
    except (KeyError, TypeError, ValueError, RecursionError):
        return {}
    return layers if isinstance(layers, dict) else {}


def unmarked_layers(model: Model) -> dict[str, Any]:
    """The settings of the layers that ComfyUI scales only because the header lists them."""
    return {
        layer: settings
        for layer, settings in listed_layers(model.metadata).items()
        if f"{layer}.weight" in model.tensors and f"{layer}.{LAYER_TENSOR}" not in model.tensors
    }


def with_layers(metadata: Mapping[str, Any], layers: Mapping[str, Any]) -> dict[str, Any]:
    if not layers:
        return {key: value for key, value in metadata.items() if key != LAYERS_KEY}
    return {**metadata, LAYERS_KEY: json.dumps(json.loads(metadata[LAYERS_KEY]) | {"layers": layers})}


def ensure_layers_whole(model: Model) -> None:
    """ComfyUI loads a weight without its scale or its mark, and computes garbage."""
    names = {*model.tensors, *model.unselected}
    in_header, is_old = listed_layers(model.metadata), any(name.endswith(SCALED_FP8_MARK) for name in names)
    for name, tensor in model.unselected.items():
        layer, _, part = name.rpartition(".")
        if part == SCALED_FP8_MARK:
            is_needed = any(each.startswith(layer) and each.endswith(".scale_weight") for each in model.tensors)
        elif layer in in_header:
            is_needed = part in _NEEDED_PARTS and part != LAYER_TENSOR and f"{layer}.weight" in model.tensors
        else:
            is_marked = is_old or f"{layer}.{LAYER_TENSOR}" in names
            is_needed = is_marked and part in _NEEDED_PARTS and f"{layer}.weight" in model.tensors
        if is_needed:
            raise UnsupportedError(
                "it is left out, but ComfyUI needs it to scale a weight that is selected",
                "Change --include or --exclude so that it is selected, or add --dequantize.",
                tensor=origin_of(tensor).name,
            )


def with_true_shapes(model: Model, context: PlanContext) -> Model:
    """Only ComfyUI's loader of GGUF knows these keys, so on the way to anything else they are applied and removed."""
    shapes = {name: model.metadata[key] for name in model.tensors if (key := SHAPE_PREFIX + name) in model.metadata}
    if not shapes:
        return model
    tensors = dict(model.tensors)
    for name, shape in shapes.items():
        tensor = tensors[name]
        is_shape = isinstance(shape, list) and all(isinstance(size, int) and size > 0 for size in shape)
        if not is_shape or prod(shape) != tensor.size:
            raise DamagedError(
                f"it has {counted(tensor.size, 'value')}, but its comfy.gguf.orig_shape is {quoted(shape)}",
                tensor=origin_of(tensor).name,
            )
        shape = tuple(map(int, shape))
        tensors[name] = replace(tensor, shape=shape, strides=dense_strides(shape), origins=(origin_of(tensor),))
    context.note(
        "shapes-restored",
        f"Gave {counted(len(shapes), 'tensor')} the shape that ComfyUI recorded: {listed(list(shapes))}.",
        tensors=list(shapes),
    )
    spent = {SHAPE_PREFIX + name for name in shapes}
    metadata = {key: value for key, value in model.metadata.items() if key not in spent}
    return replace(model, tensors=tensors, metadata=metadata)
