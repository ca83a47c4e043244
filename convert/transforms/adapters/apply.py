"""Merges each adapter into its Model, brings the config and side files along, and judges the result."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

from weightcast.formats.common.errors import UnsupportedError, located
from weightcast.formats.common.remarks import Remark, warning
from weightcast.formats.common.wording import counted, listed
from weightcast.formats.core.roles import may_hold_denoiser
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops.merging.low_rank import Update, Updates
from weightcast.models.config import Config, editable_copy
from weightcast.models.model import Model
from weightcast.places import place_at
from weightcast.transforms.adapters.coverage import ensure_complete
from weightcast.transforms.adapters.diffusion_keys import Patch
from weightcast.transforms.adapters.folder import (
    Adapter,
    diffusion_lora,
    further_weights,
    has_peft_name,
    open_adapter,
    with_carried,
    with_modules,
    without_adapter,
    without_file,
)
from weightcast.transforms.adapters.keys import unwrapped
from weightcast.transforms.adapters.mlx_lm import merge_trained
from weightcast.transforms.adapters.replacements import apply_strength, replace_rows, replace_tensors
from weightcast.transforms.adapters.run_files import Embedding, with_run_files
from weightcast.transforms.adapters.settings import HEAD_TASKS
from weightcast.transforms.adapters.ties import Ties, refuse_broken_ties
from weightcast.transforms.adapters.updates import has_target, merge_updates
from weightcast.transforms.adapters.weights import Weights
from weightcast.transforms.base import Outcome, PlanContext
from weightcast.transforms.cast import config_beside
from weightcast.transforms.merge.operands import (
    count_further_names,
    is_fp8_again,
    warn_of_f64,
    with_changed_config,
    without_tie,
)
from weightcast.transforms.runtime import runtime_of_model
from weightcast.transforms.select import Select

# The squared rounding errors, over the squared update.
_MOSTLY_ERASED = 0.5
_LAST_LAYERS = ("score", "classifier", "classifier.out_proj", "classification_head.out_proj")
_CLASS_ENDING = re.compile(r"(For[A-Z]\w*|LMHeadModel|Model)$")
# What transformers assumes where a config lists no labels.
_DEFAULT_LABELS = 2


def with_adapters(
    models: Sequence[Model],
    paths: Sequence[str],
    scales: Sequence[float],
    converter: DTypeConverter,
    context: PlanContext,
) -> Sequence[Model]:
    adapters = [open_adapter(path, context) for path in paths]
    for adapter in adapters:
        if not adapter.patches or has_peft_name(adapter.weights):
            models = without_adapter(models, adapter.folder, context)
        else:
            models = [without_file(model, adapter.weights.place, context) for model in models]
    models = [unwrapped(model, [adapter.contents for adapter in adapters], context) for model in models]
    configs, wants = {model.folder: _config_of(model, context) for model in models}, context.earlier(Select).wants
    base = None if context.source.is_folder else context.source.place.path
    # For each Model, the tensors that earlier adapters have changed.
    changed: dict[str, set[str]] = {folder: set() for folder in configs}
    for number, (adapter, scale) in enumerate(zip(adapters, scales, strict=True)):
        with located(path=adapter.weights.place.path):
            own = (model for model in models if model.folder in configs)
            candidates = [Weights(each, configs[each.folder], wants, converter, number, scale, base) for each in own]
            if patches := adapter.patches or _for_other_layout(adapter, candidates, context):
                patched = _patched(candidates, patches, adapter, context)
                models = [patched.get(model.folder, model) for model in models]
                for each in candidates:
                    changed[each.model.folder] |= each.changed
                continue
            weights = _owner(candidates, adapter)
            folder = weights.model.folder
            merged, configs[folder] = _merged(weights, adapter, changed[folder], context)
            changed[folder] |= weights.changed
            models = [merged if model.folder == folder else model for model in models]
            models = with_modules(models, folder, adapter, context)
    return models


def _for_other_layout(adapter: Adapter, candidates: Sequence[Weights], context: PlanContext) -> Sequence[Patch]:
    """peft's own folder has diffusers' names, and the base may be a denoiser in the original layout."""
    layers, wholes, tokens = adapter.contents
    if wholes or tokens or not layers or not any(may_hold_denoiser(each.tensors) for each in candidates):
        return ()
    if any(all(has_target(layer, adapter.settings, each) for layer in layers) for each in candidates):
        return ()
    return diffusion_lora(adapter.weights, adapter.weights.models[0].tensors, {"": adapter.settings}, context).patches


def _patched(
    candidates: Sequence[Weights], patches: Sequence[Patch], adapter: Adapter, context: PlanContext
) -> dict[str, Model]:
    """The components that a diffusion LoRA changes, by their folders."""
    from weightcast.transforms.adapters.diffusion_updates import merge_patches

    merge_patches(patches, candidates)
    if any(patch.magnitudes and not patch.by_inputs for patch in patches):
        context.note(
            "adapter-dora",
            "DoRA was merged as it was trained, with the lengths of the updated weights. ComfyUI takes those of the "
            "base's, so it gives a different result with the unmerged file.",
        )
    models = {each.model.folder: _with_tensors(each, context) for each in candidates if each.changed}
    for each in (each for each in candidates if each.changed):
        _describe(models[each.model.folder], each, adapter.weights.place.path, [], context)
    return models


def _merged(weights: Weights, adapter: Adapter, earlier: set[str], context: PlanContext) -> tuple[Model, Config]:
    settings, (layers, wholes, tokens) = adapter.settings, adapter.contents
    further, carried = further_weights(adapter, weights, context)
    wholes = [*wholes, *further]
    modules = [layer.module for layer in layers] + [each.module for each in tokens]
    ties = Ties(
        weights,
        settings,
        [*(f"{module}.weight" for module in modules), *(whole.name for whole in wholes), *(adapter.trained or ())],
    )

    before = dict(weights.tensors)
    # First comes what peft loads into the base's own tensors, and then what it keeps beside them.
    replace_tensors([whole for whole in wholes if not whole.is_copy], True, settings, weights, ties)
    replace_rows(tokens, weights, ties)
    replace_tensors([whole for whole in wholes if whole.is_copy], settings.ensure_weight_tying, settings, weights, ties)
    if weights.strength != 1:
        apply_strength(before, weights, ties)
    if adapter.trained:
        merge_trained(adapter.trained, weights, ties)
    if lost := sorted(name for name in earlier & weights.replaced if weights.is_wanted(name)):
        context.warn(
            "adapter-undoes-earlier",
            f"{adapter.folder.path} holds {listed(lost)} whole, which undoes what an earlier adapter did there.",
            tensors=lost,
        )
    before_updates, weights.changed = weights.changed, set()
    merge_updates(layers, settings, weights)
    ties.part(weights.changed)
    weights.changed |= before_updates
    if not adapter.trained:
        _ensure_not_reworked(weights)
    ensure_complete(wholes, ties, settings, weights)

    resized = ties.new_size()
    untied, unties_config = ties.settle()
    config = _config_after(weights, settings.task_type, resized)
    config = without_tie(config) if unties_config else config
    model = _with_tensors(weights, context)
    _describe(model, weights, adapter.folder.path, untied, context)
    model = with_carried(model, carried, adapter, context)
    if context.output:
        name = ties.embedding
        rows = weights.tensors[name].shape[0] if name else None
        embedding = Embedding(rows, resized, bool(resized or tokens) or name in weights.changed)
        model, config = with_run_files(model, config, adapter, embedding, context)
    return with_changed_config(model, weights.config, config, context), config


def _ensure_not_reworked(weights: Weights) -> None:
    runtime = runtime_of_model(weights.model)
    if names := weights.changed.intersection(runtime.reworked(weights.model, weights.config)):
        raise UnsupportedError(
            f"the adapter is for transformers' values, and the base has this tensor as {runtime.name} needs it",
            "Convert the base with --runtime transformers, and merge the adapter into the result.",
            tensor=min(names),
        )


def _config_after(weights: Weights, task_type: str, resized: tuple[int, int] | None) -> Config:
    """The config, true to an adapter that brings a classification head or changes the size of the vocabulary."""
    config = weights.config
    edited, sections = editable_copy(config)
    top, classes = sections[0], config.get("architectures")
    if task_type in HEAD_TASKS and isinstance(classes, list):
        top["architectures"] = [_CLASS_ENDING.sub(HEAD_TASKS[task_type], str(name)) for name in classes]
    for layer in _LAST_LAYERS:
        name, labels = f"{layer}.weight", config.get("id2label")
        if name in weights.changed and len(shape := weights.tensors[name].shape) == 2:
            count = len(labels) if isinstance(labels, dict) else config.get("num_labels", _DEFAULT_LABELS)
            if count != shape[0] and weights.tensors[name].size:
                top["id2label"] = {str(number): f"LABEL_{number}" for number in range(shape[0])}
                top["label2id"] = {f"LABEL_{number}": number for number in range(shape[0])}
                top |= {key: shape[0] for key in ("num_labels", "_num_labels") if key in config}
    if resized:
        for section in [section for section in sections if section.get("vocab_size") == resized[0]] or [top]:
            section["vocab_size"] = resized[1]
    return edited


def _config_of(model: Model, context: PlanContext) -> Config:
    """The config beside a lone file is not converted with it, but it still tells what is tied."""
    if model.config is not None or context.source.is_model_folder:
        return model.config or {}
    return config_beside(model, "what is tied", context) or {}


def _owner(candidates: list[Weights], adapter: Adapter) -> Weights:
    """Of a pipeline's components, the one in which most of the adapter's layers are found."""
    if len(candidates) == 1:
        return candidates[0]
    layers, wholes, _ = adapter.contents
    scores = [
        sum(has_target(layer, adapter.settings, each) for layer in layers)
        + sum(bool(each.names.find(whole.name)) for whole in wholes)
        for each in candidates
    ]
    best = [each for each, score in zip(candidates, scores, strict=True) if score == max(scores)]
    if len(best) > 1 and max(scores):
        raise UnsupportedError(
            f"its names fit several components: {listed([each.model.folder or '.' for each in best])}",
            "Name the folder of its own component as the source.",
        )
    return best[0]


def _with_tensors(weights: Weights, context: PlanContext) -> Model:
    model = weights.model
    wanted = {name: tensor for name, tensor in weights.tensors.items() if weights.is_wanted(name)}
    unselected = {name: tensor for name, tensor in weights.tensors.items() if name not in wanted}
    added = [name for name in weights.tensors if name not in model.tensors and name not in model.unselected]
    context.remarks.left_out += [model.folder + name for name in added if name in unselected]
    count_further_names([model.folder + name for name in added], context)
    metadata = {key: value for key, value in model.metadata.items() if key not in added}
    return replace(model, tensors=wanted, unselected=unselected, metadata=metadata)


def _describe(model: Model, weights: Weights, path: str, untied: list[str], context: PlanContext) -> None:
    changed = [tensor for name, tensor in model.tensors.items() if name in weights.changed]
    where = f" of {model.folder[:-1]}" * bool(model.folder)
    strength = f", at a strength of {weights.strength:g}" * (weights.strength != 1)
    context.note("adapter-merged", f"Merged {path} into {counted(len(changed), 'tensor')}{where}{strength}.")
    if not changed:
        context.warn(
            "adapter-not-selected",
            f"None of the tensors that {path} changes{where and ' in ' + model.folder} is selected.",
        )
    if untied:
        text = f"The adapter changes one side of a tie, so these are no longer tied: {listed(untied, 4)}."
        context.note("untied", text)
    if new := [each.name for each in changed if each.name not in weights.model.tensors and each.name not in untied]:
        context.note("adapter-adds-tensors", f"The adapter adds {listed(new, 4)}.")
    warn_of_f64(changed, context)


def judge_updates(outcome: Outcome, paths: Sequence[str]) -> Iterator[Remark]:
    """Judge each update by what the merge has measured: whether it is there at all, and whether it survives."""
    refuse_broken_ties(outcome)
    found = outcome.found(Updates)
    denoisers = (model for model in outcome.models if may_hold_denoiser(model.tensors))
    if any(each.marks.scheme and is_fp8_again(each) for model in denoisers for each in model.tensors.values()):
        yield warning(
            "adapter-erased",
            "The base was FP8 already, so quantizing rounds most merged weights back to what they were. To keep the "
            "update, leave out --quantize, or merge into the weights from before they were quantized.",
        )
    for number, path in enumerate(place_at(path).path for path in paths):
        updates = {tensor: each.by_adapter[number] for tensor, each in found.items() if number in each.by_adapter}
        total = reduce(Update.plus, updates.values(), Update())
        if updates and not total.is_nonzero:
            text = f"Every low-rank update of {path} is zero, as it is before training, so it changes nothing there."
            yield warning("adapter-zero", text, adapter=path)
        errors = sum(
            {DType.BF16: update.bf16_errors, DType.F16: update.f16_errors}.get(tensor.dtype or DType.F32, 0.0)
            for tensor, update in updates.items()
        )
        if errors > _MOSTLY_ERASED * total.squares > 0:
            yield warning(
                "adapter-erased",
                f"The update of {path} is so small that rounding to 16 bits erases most of it. To keep it, add "
                "--dtype f32 and run the model in that type, or load the adapter unmerged.",
                adapter=path,
            )
