"""Runs the schemes over a Model, and then makes its layers dense or pins them against a cast.

What no scheme has claimed is refused, if it looks like a part of a quantized layer.

Different layouts have the same names and shapes, so most schemes need their settings. Only the files of bitsandbytes,
gpt-oss and ComfyUI describe themselves, and FP8's blocks can be guessed.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from importlib import import_module

from weightcast.formats.common.errors import Error, UnsupportedError
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.core.tensor import Tensor, origin_of, renamed
from weightcast.formats.dtypes.converter import OverflowPolicy
from weightcast.formats.dtypes.dtype import CASTABLE, DType
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext
from weightcast.transforms.dequantize.survey import MAY_BE_DENSE, Survey, unreadable_layout
from weightcast.transforms.quantization.comfyui import ensure_layers_whole
from weightcast.transforms.quantization.schemes import FP8, SCHEMES, WEIGHT_SCALES, Scheme, is_scaled_integer
from weightcast.transforms.quantization.settings import START_AGAIN, as_dequantized

# These serve quantized inference alone, and go when the weight is dequantized.
_COMPANIONS = (
    "input_scale",
    "input_scale_ub",
    "input_global_scale",
    "input_zero_point",
    "scale_input",
    "output_scale",
    "output_zero_point",
    "activation_scale",
    "act_scale",
    "qscale_act",
    "comfy_quant",
)
_CACHE_SCALE = re.compile(r"\.(q|k|v|kv|prob)_(scale|zero_point)$")
_REMEDY = "Pass --dequantize to apply the scales, or drop the cast to keep weights and scales as they are."
_LIKE_A_LAYOUT = re.compile(r"idx|perm|rot|hadamard|transform|mask|meta|quant", re.IGNORECASE)

_LIKE_A_SCALE = re.compile(r"scale|scaling|a(bs)?max|(^|[._])(sf|zp|zeros|zero_point)$", re.IGNORECASE)
# Ordinary models have parameters with these names.
_LEARNT = re.compile(r"(logit|layer|up|down|multi|time)_?scale|scale_?(shift|emb)", re.IGNORECASE)
_APPENDED_SCALE = re.compile(r"_(?:[a-z]+_)?q?scal[^.]*$")
_ASK_ITS_LIBRARY = (
    "Drop the cast to keep weights and scales as they are, or dequantize it with the library that wrote it."
)


def protected(model: Model, shown: Sequence[Scheme], context: PlanContext) -> Model:
    """The Model with each tensor pinned that a plain cast would make wrong."""
    if model.unselected and context.output:
        ensure_layers_whole(model)
    try:
        schemes = _run_schemes(survey := Survey(model, context), shown)
    except Error as refusal:
        # A change of format needs no settings, and an unreadable file may have nothing to do with these weights.
        return model.with_marks("pinned", dict.fromkeys(model.tensors, refusal))
    with closing(survey):
        pinned = _reasons_to_pin(model, survey, schemes, context)
    return model.with_marks("pinned", pinned)


def _reasons_to_pin(
    model: Model, survey: Survey, schemes: Mapping[str, Scheme], context: PlanContext
) -> dict[str, Error]:
    if orphans := [
        origin_of(model.tensors[name]).name
        for name, layer in survey.layers.items()
        if name in model.tensors and not model.unselected.keys().isdisjoint(layer.parts)
    ]:
        if survey.settings and context.output and context.output.is_folder:
            raise UnsupportedError(
                f"the scales of {listed(orphans)} are left out, but the folder's settings would still promise them",
                "Change --include or --exclude so that they are selected, or add --dequantize.",
            )
        context.warn(
            "scales-left-out",
            f"The scales of {listed(orphans)} were left out, and the weights mean nothing alone.",
            tensors=orphans,
        )
    if survey.is_packed():
        cause = f"the checkpoint is quantized with {_names(schemes)}, and a plain cast would give wrong values"
        refusals = (error.at(tensor=origin_of(survey.tensors[name]).name) for name, error in survey.refusals.items())
        reason = next(refusals, UnsupportedError(cause, _REMEDY))
        return dict.fromkeys(model.tensors, reason)
    weight, scale = (
        UnsupportedError(f"it is {role}, and a plain cast would give wrong values", _REMEDY)
        for role in ("a scaled FP8 weight", "a scale of an FP8 weight")
    )
    return dict.fromkeys(survey.auxiliaries, scale) | dict.fromkeys(survey.layers, weight) | survey.refusals


def dequantized(model: Model, shown: Sequence[Scheme], on_overflow: OverflowPolicy, context: PlanContext) -> Model:
    with closing(Survey(model, context, on_overflow)) as survey:
        return _decoded(model, survey, _run_schemes(survey, shown), context)


def _decoded(model: Model, survey: Survey, schemes: Mapping[str, Scheme], context: PlanContext) -> Model:
    for name, error in survey.refusals.items():
        if name in model.tensors:
            raise error.at(tensor=origin_of(model.tensors[name]).name)
    if not survey.layers and not survey.auxiliaries:
        return model
    tensors: dict[str, Tensor] = {}
    removed = []
    for name, tensor in model.tensors.items():
        if name in survey.auxiliaries:
            removed.append(origin_of(tensor).name)
        elif layer := survey.layers.get(name):
            try:
                weight = renamed(layer.decode(), layer.name)
            except Error as error:
                error.at(tensor=origin_of(tensor).name)
                raise
            is_transposed = schemes[name].transposes_conv1d and survey.is_conv1d(layer.name) and weight.ndim == 2
            tensors[layer.name] = weight.T if is_transposed else weight
        else:
            tensors[name] = tensor
    weights = counted(len(survey.layers.keys() & model.tensors.keys()), f"{_names(schemes)} weight".lstrip())
    context.note(
        "dequantized", f"Dequantized {weights}, and removed {counted(len(removed), 'tensor')}: {listed(removed)}."
    )
    context.remark(survey.warnings)
    metadata = {key: value for key, value in model.metadata.items() if not key.startswith(survey.metadata_prefixes)}
    return as_dequantized(replace(model, tensors=tensors, metadata=metadata), context)


def _run_schemes(survey: Survey, shown: Sequence[Scheme]) -> dict[str, Scheme]:
    """Let the schemes claim their layers. Return the scheme of each layer, by the name of its codes."""
    found: dict[str, Scheme] = {}
    for scheme in SCHEMES:
        if survey.method in scheme.methods or (scheme in shown and not scheme.needs_settings):
            module, function = scheme.finder.split(":")
            getattr(import_module(f"{__package__}.{module}"), function)(survey)
            found = dict.fromkeys(survey.layers, scheme) | found
    _drop_companions(survey)
    _refuse_leftovers(survey, shown)
    return found


def _names(schemes: Mapping[str, Scheme]) -> str:
    return " and ".join(dict.fromkeys(scheme.name for scheme in schemes.values()))


def _drop_companions(survey: Survey) -> None:
    if not survey.layers and not survey.auxiliaries and not survey.settings.get("kv_cache_scheme"):
        return
    has_companions = any(name.endswith(_COMPANIONS) for name in survey.unclaimed)
    # Fused experts share a module, so each appends the companion to its own name.
    stems = {
        stem
        for name, *_ in (survey.layers.values() if has_companions else ())
        for stem in (name[: name.rfind(".") + 1], name.removesuffix("_weight") + "_")
    }
    for name, tensor in list(survey.unclaimed.items()):
        if name.endswith(_COMPANIONS):
            if any(name.endswith(each) and name.removesuffix(each) in stems for each in _COMPANIONS):
                survey.drop([name])
        elif _CACHE_SCALE.search(name) and (tensor.size == 1 or survey.settings.get("kv_cache_scheme")):
            survey.drop([name])


def _refuse_leftovers(survey: Survey, shown: Sequence[Scheme]) -> None:
    """Raise if nothing in the checkpoint may be cast. Otherwise add to the survey's refusals."""
    packed = [scheme for scheme in shown if scheme.name != "FP8"]
    for tensor in survey.unclaimed.values() if packed else ():
        if schemes := [scheme for scheme in packed if scheme.is_shown_by(tensor, survey.tensors)]:
            raise _unclaimed(survey, tensor, schemes).at(tensor=origin_of(tensor).name)
    if survey.settings:
        _refuse_orphans(survey)
    _refuse_strangers(survey)
    claimed, refused = survey.auxiliaries, survey.refusals
    tensors = {name: each for name, each in survey.tensors.items() if name not in claimed and name not in refused}
    survey.refusals |= _refusals_for_unknown_scales(tensors)
    if not survey.layers and survey.method not in MAY_BE_DENSE and survey.is_whole and not survey.refusals:
        raise UnsupportedError(
            f"the config says that the checkpoint is quantized with {survey.method}, but no tensor is stored that way",
            "If its weights are dense, remove those settings from config.json. Otherwise change only its format.",
        )


def _unclaimed(survey: Survey, tensor: Tensor, schemes: Sequence[Scheme]) -> UnsupportedError:
    if is_scaled_integer(tensor, survey.tensors) and (survey.settings or not tensor.name.endswith("weight")):
        return unreadable_layout("integer weights and their scales, in a layout that weightcast doesn't know")
    if survey.is_from_comfyui(tensor.name):
        return unreadable_layout("one of ComfyUI's packed layouts that weightcast doesn't know")
    names = " or ".join(scheme.name for scheme in schemes)
    if any(survey.method in scheme.methods or not scheme.needs_settings for scheme in schemes):
        cause = f"it belongs to a layer that is quantized with {names}, but the rest of that layer is not here"
        return UnsupportedError(cause, survey.where_to_look("It"))
    return UnsupportedError(
        f"the checkpoint seems to be quantized with {names}, but no config.json says so, and layouts look alike",
        "Put the model's own config.json beside it and pass --dequantize, or change only its format.",
    )


def _refuse_orphans(survey: Survey) -> None:
    """The weights and scales whose partners the config promises, but which are not here."""
    is_fp8 = survey.method in MAY_BE_DENSE
    for name, tensor in list(survey.unclaimed.items()):
        if name.endswith(WEIGHT_SCALES):
            cause, part = "it is a scale, but its FP8 weight is not here", "weight"
        elif tensor.dtype in FP8 and is_fp8:
            cause, part = "it is a scaled FP8 weight, but its scale is not here", "scale"
        elif _is_integer_weight(tensor):
            cause, part = "it is a quantized weight, but its scale is not here", "scale"
        elif name.endswith((".weight_shape", ".weight_zero_point")):
            cause, part = "it describes a quantized weight, which is not here", "weight"
        elif not is_fp8 and _is_lone_scale(survey, tensor):
            cause, part = "it is a scale, but its weight is not here", "weight"
        else:
            continue
        survey.refuse([name], UnsupportedError(f"the config says that {cause}", survey.where_to_look(f"The {part}")))


def _is_integer_weight(tensor: Tensor) -> bool:
    is_numbers = tensor.dtype in CASTABLE or tensor.dtype is DType.BOOL
    return tensor.name.endswith("weight") and tensor.ndim >= 2 and not is_numbers


def _is_lone_scale(survey: Survey, tensor: Tensor) -> bool:
    if survey.method == "mxfp4":
        return tensor.name.endswith(("_scales", ".scales")) and tensor.dtype is DType.U8
    return tensor.name.endswith((".scales", ".biases")) and tensor.ndim >= 2


def _refuse_strangers(survey: Survey) -> None:
    """A packed layer with a further tensor, such as a scale of its inputs, would be wrong without that."""
    modules = {layer.name.rpartition(".")[0]: codes for codes, layer in survey.layers.items() if layer.is_packed}
    for name, tensor in list(survey.unclaimed.items()) if modules else ():
        module, _, last = name.rpartition(".")
        codes = modules.get(module) or modules.get(module.removesuffix(".weight"))
        if codes and (_is_like_a_scale(last) or _LIKE_A_LAYOUT.search(last)):
            stranger = quoted(origin_of(tensor).name)
            cause = f"its layer also has {stranger}, in a scheme that weightcast doesn't know"
            survey.refuse([codes], UnsupportedError(cause, START_AGAIN))


def _refusals_for_unknown_scales(tensors: Mapping[str, Tensor]) -> dict[str, Error]:
    """The FP8 tensors beside something that looks like a scale under a name that we don't know, and those scales.

    Every library names its scales differently, and a weight that is cast without its scale is thousands of times too
    large yet still loads. So the looks of a name are enough to refuse a cast.
    """
    by_module: dict[str, list[str]] = {}
    for name, tensor in tensors.items():
        if tensor.dtype in FP8:
            by_module.setdefault(name.rpartition(".")[0], []).append(name)
    refusals: dict[str, Error] = {}
    for name, tensor in tensors.items() if by_module else ():
        # No scheme scales FP8 by FP8. Such a neighbour is a parameter that was cast along with all the others.
        if tensor.dtype in FP8:
            continue
        for weight in (*_weights_beside(name, by_module), *_weights_named_in(name, tensor, by_module)):
            scale_name, weight_name = quoted(origin_of(tensor).name), quoted(origin_of(tensors[weight]).name)
            cause = f"it is FP8, and {scale_name} looks like its scale, in a scheme that weightcast doesn't know"
            refusals.setdefault(weight, UnsupportedError(cause, _ASK_ITS_LIBRARY))
            cause = f"it looks like a scale of the FP8 tensor {weight_name}, in a scheme that weightcast doesn't know"
            refusals.setdefault(name, UnsupportedError(cause, _ASK_ITS_LIBRARY))
    return refusals


def _is_like_a_scale(last_part: str) -> bool:
    return bool(_LIKE_A_SCALE.search(last_part)) and not _LEARNT.search(last_part)


def _weights_beside(name: str, by_module: Mapping[str, list[str]]) -> Iterator[str]:
    """The FP8 tensors that this name could be the scale of."""
    module, _, last = name.rpartition(".")
    if not _is_like_a_scale(last):
        return
    yield from by_module.get(module, ())
    # As in `X_scale` for `X.weight`.
    yield from by_module.get(_APPENDED_SCALE.sub("", name), ())
    # As in `X.weight.scale` and `X.weight_quantizer._amax`.
    outer, _, inner = module.rpartition(".")
    for weight in by_module.get(outer, ()) if module else ():
        if "quant" in inner or inner.startswith(weight.rpartition(".")[2]):
            yield weight


def _weights_named_in(name: str, tensor: Tensor, by_module: Mapping[str, list[str]]) -> Iterator[str]:
    """The FP8 tensors whose whole name is part of this one, in a way that suggests a scale."""
    # As in `scales.X.weight`, from a dict of scales beside the weights.
    first, _, rest = name.partition(".")
    if _is_like_a_scale(first) and rest in by_module.get(rest.rpartition(".")[0], ()):
        yield rest
    # As in `X.weight_s`. A single number that is named after a weight can hardly be anything else.
    weight = name.rpartition("_")[0]
    if tensor.size == 1 and weight.endswith("weight") and weight in by_module.get(name.rpartition(".")[0], ()):
        yield weight
