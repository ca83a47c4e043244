"""Gives a denoiser the original layout or that of diffusers. Every tensor is placed, or the conversion is refused."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from weightcast.common.globs import shell_pattern
from weightcast.families.diffusion import configs
from weightcast.families.diffusion.components import Component, prediction_mark
from weightcast.families.diffusion.contents import USUAL_PREFIX, VAE_CLASSES, Contents
from weightcast.families.diffusion.denoiser import CLASS_KEY, Denoiser, denoiser_in, why_unknown
from weightcast.families.diffusion.layers import Layer, Naming
from weightcast.families.rules import Rule, Split
from weightcast.formats.common.errors import OptionError, UnsupportedError
from weightcast.formats.common.wording import counted, listed
from weightcast.formats.core.roles import may_hold_denoiser
from weightcast.formats.core.tensor import Tensor, computed, origin_of, renamed
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.streaming.values import Constant
from weightcast.models.config import CONFIG_NAME, Config, config_or_empty
from weightcast.models.file_names import DIFFUSERS_STEM, PIPELINE_ENTRY
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext
from weightcast.transforms.rename import with_names


def diffusers_config(model: Model, context: PlanContext) -> Config | None:
    """A file under diffusers' name belongs with the config of its folder, even when it is converted alone."""
    source = context.source
    if model.config is None and (source.is_model_folder or source.place.split()[1].startswith(DIFFUSERS_STEM)):
        config = config_or_empty(model.place.child(CONFIG_NAME))
        return config if CLASS_KEY in config else None
    return model.config


def is_meant_as_denoiser(model: Model, context: PlanContext) -> bool:
    """Of any family. A text encoder or a VAE is not."""
    kind = (diffusers_config(model, context) or {}).get(CLASS_KEY)
    return may_hold_denoiser(model.tensors) or bool(kind and not str(kind).startswith(VAE_CLASSES))


def _unknown_denoiser(model: Model) -> UnsupportedError:
    remedy = f"{why_unknown(model.tensors, model.config)} To keep its names as they are, leave out --runtime."
    return UnsupportedError("this holds no denoiser of a known family, so it can't be laid out", remedy)


def in_original_layout(model: Model, context: PlanContext, *, alone: bool = False) -> Model:
    """An all-in-one checkpoint stays whole, unless the denoiser is wanted `alone`. It then has no prefix either."""
    contents = Contents.of(model)
    if (denoiser := contents.denoiser) is None:
        raise _unknown_denoiser(model)
    config = diffusers_config(model, context) or {}
    if faults := configs.disagreements(denoiser, config, configs.assumed_fields(denoiser)):
        raise UnsupportedError(
            f"the original layout has no config, and its loaders would compute something else: {'; '.join(faults)}",
            "Run this model with diffusers, from a folder.",
        )
    if alone:
        model = _without_other_components(model, contents, context)
    # If a lone denoiser got a prefix, ComfyUI would no longer see the marks beside it.
    own = {Component.DENOISER} if denoiser.prefix else {Component.DENOISER, Component.SCHEDULE}
    is_all_in_one = any(component not in own for component, _ in contents.components(model.tensors))
    prefix = USUAL_PREFIX if not alone and (is_all_in_one or denoiser.prefix == USUAL_PREFIX) else ""
    model = _laid_out(model, denoiser, Naming.ORIGINAL, prefix, context)
    flags = [prefix + name for name, field in denoiser.family.flags.items() if config.get(field)]
    like = next(iter(denoiser.stored.tensors.values()))
    empty = computed(like, Constant(b""), DType.F32, shape=(0,))
    return replace(model, tensors={name: renamed(empty, name) for name in flags} | dict(model.tensors))


def in_diffusers_layout(model: Model, context: PlanContext) -> Model:
    """The denoiser alone. A folder also gets its config."""
    contents = Contents.of(model)
    if (denoiser := contents.denoiser) is None:
        raise _unknown_denoiser(model)
    flags = [denoiser.prefix + name for name in denoiser.family.flags]
    model = _without_other_components(model, contents, context)
    model = replace(model, tensors={name: each for name, each in model.tensors.items() if name not in flags})
    model = _laid_out(model, denoiser, Naming.DIFFUSERS, "", context)
    if not (context.output and context.output.is_folder):
        return model
    return model.with_config(_config_for(model, denoiser, context))


def _config_for(model: Model, denoiser: Denoiser, context: PlanContext) -> Config:
    if not model.folder and PIPELINE_ENTRY in model.files_there:
        raise OptionError(
            "--files-from names a whole pipeline, and this is only its denoiser",
            "Name the pipeline's folder for that, which is `unet` or `transformer`.",
        )
    if config := diffusers_config(model, context):
        measured = configs.measured_fields(denoiser)
        if faults := configs.disagreements(denoiser, config, measured):
            raise UnsupportedError(
                f"the weights don't fit {CONFIG_NAME}, in which {'; '.join(faults)}",
                "Give --files-from the folder of this very model, or leave it out to get a config from the shapes.",
            )
        # An older config may lack a field, whose default need not suit these weights.
        lacking = {name: each for name, each in measured.items() if each and name not in config}
        return {CLASS_KEY: denoiser.family.diffusers_class, **config, **lacking}
    if untold := configs.untold_fields(denoiser):
        raise UnsupportedError(
            f"its shapes are not those of a published {denoiser.family.title}, and don't tell {listed(untold, 5)}",
            f"Pass --files-from with a folder that has diffusers' {CONFIG_NAME} for this model.",
        )
    context.note(
        "config-rebuilt",
        f"Worked out {CONFIG_NAME} from the shapes. What they don't tell is as in the published "
        f"{denoiser.family.title}. To take another config, pass --files-from.",
    )
    return configs.config_from_shapes(denoiser)


def _without_other_components(model: Model, contents: Contents, context: PlanContext) -> Model:
    groups = {key: names for key, names in contents.components(model.tensors).items() if key[0] != Component.DENOISER}
    if not groups:
        return model
    others = [name for names in groups.values() for name in names]
    second = denoiser_in({name: model.tensors[name] for name in groups.get((Component.OTHER, ""), ())})
    if contents.denoiser and second and not second.is_averaged:
        prefixes = contents.denoiser.prefix, second.prefix
        raise UnsupportedError(
            f"it has a denoiser under each of {listed(prefixes)}, and only one can be written",
            f"Choose one, as with --include {shell_pattern(prefixes[0], '*')}.",
        )
    kinds = ", ".join(dict.fromkeys(component for component, _ in groups))
    text = f"Wrote only the denoiser, and left out {counted(len(others), 'tensor')}: {kinds}."
    if marks := list(filter(prediction_mark, others)):
        text += f" By {listed(marks)}, this model needs other settings in its scheduler than the usual ones."
    (context.warn if marks else context.note)("tensors-left-out", text, tensors=others)
    context.remarks.left_out += others
    left_out = set(others)
    return with_names(model, {name: name for name in model.tensors if name not in left_out}, context)


def _laid_out(model: Model, denoiser: Denoiser, naming: Naming, prefix: str, context: PlanContext) -> Model:
    names = {name: prefix + name.removeprefix(denoiser.prefix) for name in model.tensors if denoiser.holds(name)}
    if naming is denoiser.naming is Naming.ORIGINAL:
        if prefix == denoiser.prefix:
            return model
        return with_names(model, {name: names.get(name, name) for name in model.tensors}, context)
    waiting = {name.removeprefix(denoiser.prefix): model.tensors[name] for name in names}
    tensors = {
        prefix + name: renamed(tensor, prefix + name)
        for layer in denoiser.layers
        for name, tensor in _placed(layer, denoiser, naming, waiting)
    }
    if unplaced := [origin_of(each).name for name, each in waiting.items() if not denoiser.is_unused(name)]:
        raise UnsupportedError(
            f"{naming} has no place for {listed(unplaced)}",
            "If the model is quantized, add --dequantize. Otherwise leave those tensors out with --exclude.",
        )
    if unused := [origin_of(each).name for each in waiting.values()]:
        context.note("tensors-left-out", f"Left out what no loader uses: {listed(unused)}.", tensors=unused)
        context.remarks.left_out += unused
    if any(name.removeprefix(prefix) not in denoiser.stored.tensors for name in tensors):
        context.note("layout-changed", f"Gave the {denoiser.family.title} denoiser {naming}.")
    return replace(model, tensors=tensors | {name: each for name, each in model.tensors.items() if name not in names})


def _placed(
    layer: Layer, denoiser: Denoiser, naming: Naming, waiting: dict[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """This takes the layer's tensors out of `waiting`."""
    is_original = denoiser.naming is Naming.ORIGINAL
    if is_original and f"{layer.original}.weight" in denoiser.stored.tensors:
        layer = layer._replace(weight_name="weight")
    for rule in layer.rules():
        sources = rule.inputs if is_original else rule.outputs
        lacking = [name for name in sources if name not in waiting]
        # The user's patterns may leave out a whole tensor, but not a piece of one.
        if len(lacking) == len(sources) and all(name in denoiser.stored.tensors for name in sources):
            continue
        if lacking:
            raise UnsupportedError(
                f"it is missing, and a {denoiser.family.title} denoiser in {naming} needs it",
                "Convert the whole denoiser.",
                tensor=denoiser.prefix + lacking[0],
            )
        tensors = [waiting.pop(name) for name in sources]
        if naming is denoiser.naming:
            yield from zip(sources, tensors, strict=True)
            continue
        _ensure_rows_fit(rule, tensors)
        names, change = (rule.outputs, rule.apply) if is_original else (rule.inputs, rule.undo)
        yield from zip(names, change(tensors), strict=True)


def _ensure_rows_fit(rule: Rule, tensors: Sequence[Tensor]) -> None:
    if not (rule.operations and isinstance(pieces := rule.operations[0], Split)):
        return
    lengths = pieces.lengths if len(tensors) > 1 else [sum(pieces.lengths)]
    for tensor, rows in zip(tensors, lengths, strict=True):
        if tensor.shape != (wanted := (rows, *tensors[0].shape[1:])):
            raise UnsupportedError(
                f"its shape is {list(tensor.shape)}, but the model's width calls for {list(wanted)}",
                "If the model is quantized, add --dequantize. Otherwise leave out --runtime, which keeps its layout.",
                tensor=origin_of(tensor).name,
            )
