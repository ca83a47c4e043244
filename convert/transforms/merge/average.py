"""The mean of the source and further checkpoints that have the same names and shapes.

A tie of the source holds in the mean only if it holds in every checkpoint.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from math import fsum, isclose

from weightcast.common.globs import shell_pattern
from weightcast.families.model_types import facts_of, is_tied_by_config
from weightcast.formats.common.errors import UnsupportedError, located
from weightcast.formats.common.remarks import Remark, warning
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.core.algebra import concatenate
from weightcast.formats.core.roles import TIE_KEY, is_in_a_layer, is_latent_input, may_hold_denoiser, tie_flag
from weightcast.formats.core.tensor import Tensor, computed, origin_of, readable_dtype
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import CASTABLE, DType
from weightcast.formats.ops.merging.mean import mean
from weightcast.formats.ops.merging.weighted import weighted_mean
from weightcast.formats.streaming.values import Values, peek
from weightcast.models.config import CONFIG_NAME, config_in
from weightcast.models.config_fields import differences
from weightcast.models.file_names import ADAPTER_STEM
from weightcast.models.model import Model
from weightcast.models.open import Source, variant_in
from weightcast.models.tokenizers.vocabularies import conflicts, is_same_file, read_tokens
from weightcast.places import place_at
from weightcast.places.base import Place
from weightcast.transforms.base import Outcome, PlanContext
from weightcast.transforms.dequantize import Dequantize
from weightcast.transforms.driver import Driver
from weightcast.transforms.ema import averages_in
from weightcast.transforms.merge.operands import (
    compared,
    count_further_names,
    disagreeing,
    ensure_numbers,
    further_tensor,
    warn_of_f64,
    with_changed_config,
    without_tie,
    written_type,
)
from weightcast.transforms.merge.unmerged import PEFT_SETTINGS
from weightcast.transforms.select import Select
from weightcast.transforms.ties import tie_key, ties_in

_TOPIC = "average"
_NO_MEAN = "they can't be averaged"
_ONLY_WEIGHTS = "To average them all the same, name the file of its weights or their index, and not its folder."
_INPAINTING = (
    "To make an inpainting model of another, name the inpainting model as the source, then the other and its base with "
    "--average, and pass --average-weights 1,1,-1."
)
_FACTOR_NAMES = ("lora_A", "lora_B", "lora_down", "lora_up")
_BY_CONFIG = "tie by the config in an average"
_BY_FILE = "tie in an average"
_Combine = Callable[[Sequence[tuple[Values, DType]]], Values]


def averaged(
    models: Sequence[Model],
    paths: Sequence[str],
    weights: Sequence[float],
    converter: DTypeConverter,
    context: PlanContext,
) -> list[Model]:
    """Without `weights`, all checkpoints count alike."""
    is_weighted = len(set(weights)) > 1
    combine = (
        partial(weighted_mean, weights=weights, converter=converter)
        if is_weighted
        else partial(mean, converter=converter)
    )
    for model in models:
        ensure_numbers(model.tensors.values(), _NO_MEAN)
    adds_difference = is_weighted and isclose(weights[0], fsum(weights))
    inputs = [_open_other(path, models, context, adds_difference) for path in paths]
    results = [_mean_model(model, others, combine, context) for model, *others in zip(models, *inputs, strict=True)]
    shares = f", weighted {', '.join(f'{each / fsum(weights):g}' for each in weights)}" if is_weighted else ""
    context.note("averaged", f"Took the mean of {len(paths) + 1:,} checkpoints{shares}.", count=len(paths) + 1)
    warn_of_f64((tensor for model in results for tensor in model.tensors.values()), context)
    if any(part in name for model in results for name in model.tensors for part in _FACTOR_NAMES):
        context.warn(
            "averaged-factors",
            "These are LoRA factors, and the mean of the factors is not the mean of the adapters' effects.",
        )
    return results


def warnings_of_differences(outcome: Outcome) -> Iterator[Remark]:
    if names := disagreeing(outcome, _TOPIC):
        yield warning(
            "averaged-integers-differ",
            f"Only floats are averaged. These differ among the checkpoints, and are the source's: {listed(names)}.",
            tensors=names,
        )
    if names := disagreeing(outcome, _BY_CONFIG):
        raise UnsupportedError(
            f"{CONFIG_NAME} ties {listed(names)} to another tensor, but a checkpoint has other values for the two",
            f"Set {TIE_KEY} to false in that checkpoint's {CONFIG_NAME}.",
        )
    if names := disagreeing(outcome, _BY_FILE):
        yield _means_differ(names)


def _open_other(path: str, models: Sequence[Model], context: PlanContext, adds_difference: bool) -> Sequence[Model]:
    """Another checkpoint's Model for each of the source's."""
    source = context.open(path, variant_in(place_at(path), context.source.variant))
    with located(path=source.place.path):
        others = _prepared(source, context)
        ours, theirs = ([model.folder or "." for model in side] for side in (models, others))
        if ours != theirs and (len(ours), len(theirs)) != (1, 1):
            raise UnsupportedError(
                f"its components are {listed(theirs, 8)}, but the source's are {listed(ours, 8)}",
                "Average one component's folder at a time.",
            )
        if adds_difference:
            others = [_with_input_channels_of(*pair) for pair in zip(models, others, strict=True)]
        for model, other in zip(models, others, strict=True):
            ensure_numbers(other.tensors.values(), _NO_MEAN)
            further = [other.folder + name for name in other.unselected if name not in model.unselected]
            count_further_names(further, context)
            if source.is_folder:
                _ensure_same_model(model, other, source, context)
            _counterparts(_with_implied_names(model, [other]), _with_implied_names(other, [model]))
    return others


def _with_input_channels_of(model: Model, other: Model) -> Model:
    """The channels that only an inpainting model has take no part in the difference, so they stay as they are."""
    widened = {
        name: concatenate([theirs, ours[:, theirs.shape[1] :]], axis=1)
        for name, theirs in other.tensors.items()
        if (ours := model.tensors.get(name)) is not None and _differ_in_input_channels(ours, theirs)
        if theirs.shape[1] < ours.shape[1]
    }
    return replace(other, tensors={**other.tensors, **widened})


def _differ_in_input_channels(ours: Tensor, theirs: Tensor) -> bool:
    rests = {(each.shape[:1], each.shape[2:]) for each in (ours, theirs)}
    return is_latent_input(ours.name, ours.shape) and len(rests) == 1 and ours.shape != theirs.shape


def _ensure_same_model(model: Model, other: Model, source: Source, context: PlanContext) -> None:
    """Weights of equal shapes mean different things under another config, or with other tokens for their rows."""
    theirs = _files_of(other, source)
    has_adapter = PEFT_SETTINGS in theirs and any(each.startswith(ADAPTER_STEM) for each in theirs)
    if has_adapter and other.stem != ADAPTER_STEM:
        raise UnsupportedError(
            "the folder holds a model and an adapter, and the mean would lose the adapter",
            "Merge it first, with --adapter. To do without it, name the file of the model's own weights.",
        )
    for difference in differences(model.config, other.config) if model.config and other.config else ():
        # A longer context alone changes nothing within the shorter one.
        if difference.changes_results and difference.field != "max_position_embeddings":
            raise UnsupportedError(f"its config computes something else: {difference}", _ONLY_WEIGHTS)
        context.warn("configs-differ", f"In {source.place.path}, {difference}, which is kept.", field=difference.field)
    own, labels = _labels(model), _labels(other)
    if own != labels and sorted(own.values()) == sorted(labels.values()):
        raise UnsupportedError("its id2label has the source's labels in another order", _ONLY_WEIGHTS)
    ours = model.readable_files() | (_files_of(model, context.source) if context.source.is_folder else {})
    if is_same_file(ours, theirs) or not (tokens := read_tokens(ours)) or not (other_tokens := read_tokens(theirs)):
        return
    if found := conflicts(tokens, other_tokens):
        raise UnsupportedError(
            f"it has another vocabulary, so rows of different tokens would be mixed: {found[0]}", _ONLY_WEIGHTS
        )
    if unknown := list(other_tokens.missing_from(tokens).values()):
        text = f"{source.place.path} has tokens that the source's tokenizer, which is kept, lacks: {listed(unknown)}."
        context.warn("vocabularies-differ", text, tokens=unknown)


def _labels(model: Model) -> dict[str, str]:
    labels = (model.config or {}).get("id2label")
    return {index: str(label) for index, label in labels.items()} if isinstance(labels, dict) else {}


def _files_of(model: Model, source: Source) -> dict[str, Place]:
    folder = model.folder or source.side_folder()
    return {
        path.removeprefix(folder): source.folder.child(path) for path in source.list_files() if path.startswith(folder)
    }


def _mean_model(model: Model, others: Sequence[Model], combine: _Combine, context: PlanContext) -> Model:
    """Each tie that a checkpoint lacks is undone. An implied name whose tie holds is not written.

    The config must be known before any data is written, so a look at their beginnings tells two tensors from two
    copies. The rest of the copies is compared as it is averaged.
    """
    whole = _with_implied_names(model, others)
    columns = [_counterparts(whole, _with_implied_names(other, [whole])) for other in others]
    terms = {name: [tensor, *(column[name] for column in columns)] for name, tensor in whole.tensors.items()}
    is_untied = any(tie_flag(other.config or {}) is False for other in others)
    broken: dict[str, bool] = {}
    for name, owner, by_config in _ties(whole):
        pairs = list(zip(terms[owner], terms[name], strict=True))
        is_apart = any(one.values != other.values for one, other in pairs)
        if is_apart and ((by_config and is_untied) or any(_begin_differently(*pair) for pair in pairs)):
            broken[name] = by_config
            continue
        terms[owner] = [compared(pair, _BY_CONFIG if by_config else _BY_FILE) for pair in pairs]
        if name not in model.tensors:
            del terms[name]
    model = _untied(model, broken, context) if broken else model
    return replace(model, tensors={name: _mean_of(each, combine, context) for name, each in terms.items()})


def _prepared(source: Source, context: PlanContext) -> Sequence[Model]:
    """Select and dequantize another checkpoint as the source was."""
    own = Driver(source)
    if source.is_model_folder:
        own.models = [replace(model, config=config_in(model.place.child(CONFIG_NAME))) for model in own.models]
    for transform in context.applied:
        if isinstance(transform, Select):
            own.apply([_selection(transform, source, context)])
        elif isinstance(transform, Dequantize):
            stored, own.models = own.models, [transform.apply(model, own.context) for model in own.models]
            if transform.dequantize and list(stored) != own.models:
                context.remarks.withdraw("nothing-to-dequantize")
    if own.remarks.key not in (None, context.remarks.key):
        context.note("key-taken", f"Took {quoted(own.remarks.key)} of {source.place.path}.", key=own.remarks.key)
    context.remark(each.about(source.place.path) for each in own.remarks.records if each.level == "warning")
    return own.models


def _selection(select: Select, source: Source, context: PlanContext) -> Select:
    """Take the part that was taken of the source. A file of bare weights has no parts, and is taken whole."""
    key = context.remarks.key
    if select.ema and not any(averages_in(model.tensors) for model in source.models):
        context.note("ema-taken", f"{source.place.path} has no EMA weights beside raw ones, so it is taken as it is.")
        select = replace(select, ema=False)
    if key and any(f"{tensor.name}.".startswith(f"{key}.") for tensor in source.index.tensors):
        return replace(select, key=key)
    return select if source.index.default_key else replace(select, key=None)


def _counterparts(model: Model, other: Model) -> dict[str, Tensor]:
    """The other's tensor for each of ours. Some formats store only one name of a tie, which then stands for all."""
    shared = [name for name in model.tensors if name in other.tensors]
    stand_ins = {tie_key(model.tensors[name]): other.tensors[name] for name in reversed(shared)}
    covered = {tie_key(other.tensors[name]) for name in shared}
    found = {name: other.tensors.get(name) or stand_ins.get(tie_key(each)) for name, each in model.tensors.items()}
    missing = [origin_of(model.tensors[name]).name for name, tensor in found.items() if tensor is None]
    extra = [origin_of(tensor).name for tensor in other.tensors.values() if tie_key(tensor) not in covered]
    if missing or extra:
        causes = [f"it lacks {counted(len(missing), 'tensor')} of the source ({listed(missing)})"] * bool(missing)
        causes += [f"it has {counted(len(extra), 'tensor')} that the source lacks ({listed(extra)})"] * bool(extra)
        if shared:
            remedy = ", or leave those tensors out with --exclude."
        else:
            remedy = ". If only a prefix differs, convert one with --strip-prefix first."
            if may_hold_denoiser(model.tensors):
                remedy += " If their layouts differ, convert one with --runtime comfyui or --runtime diffusers first."
        raise UnsupportedError(", and ".join(causes), f"Average checkpoints of one model{remedy}")
    counterparts = {name: tensor for name, tensor in found.items() if tensor is not None}
    for name, theirs in counterparts.items():
        ours = model.tensors[name]
        if ours.shape != theirs.shape or (ours.dtype in CASTABLE) != (theirs.dtype in CASTABLE):
            remedy = f"Average checkpoints of one model, or add --exclude {shell_pattern(origin_of(ours).name)}."
            raise UnsupportedError(
                f"it is {theirs.dtype} {list(theirs.shape)} here, but {ours.dtype} {list(ours.shape)} in the source",
                _INPAINTING if _differ_in_input_channels(ours, theirs) else remedy,
                tensor=origin_of(ours).name,
            )
    return counterparts


def _mean_of(terms: list[Tensor], combine: _Combine, context: PlanContext) -> Tensor:
    first = terms[0]
    dtype = readable_dtype(first)
    if dtype in CASTABLE:
        values = combine([(term.values, readable_dtype(term)) for term in terms])
        return computed(first, values, DType.F32, rounds_to=written_type(first))
    if any(term.dtype is not dtype for term in terms):
        context.warn(
            "averaged-types-differ",
            f"{quoted(origin_of(first).name)} has different types among the checkpoints, and is the source's.",
        )
    return compared([term for term in terms if term.dtype is dtype], _TOPIC)


def _with_implied_names(model: Model, others: Sequence[Model]) -> Model:
    """Add the names that only the others store, and that this Model's config ties to one of its own."""
    tensors = dict(model.tensors)
    for other in others:
        for name in other.tensors.keys() - tensors.keys():
            if owner := _owner_by_config(other.tensors[name], model):
                tensors[name] = further_tensor(tensors[owner], name, model)
    return replace(model, tensors=tensors)


def _ties(model: Model) -> Iterator[tuple[str, str, bool]]:
    """Each tied name, with the name that it is tied to, and whether the config says so."""
    by_file = ties_in(model.tensors)
    earlier: dict[str, Tensor] = {}
    for name, tensor in model.tensors.items():
        owner = None
        if not is_in_a_layer(name):
            owner, earlier[name] = _owner_by_config(tensor, replace(model, tensors=earlier)), tensor
        if owner and not _begin_differently(tensor, earlier[owner]):
            yield name, owner, True
        elif name in by_file:
            yield name, by_file[name], False


def _owner_by_config(tensor: Tensor, model: Model) -> str | None:
    alike = (name for name, each in model.tensors.items() if each.shape == tensor.shape and not is_in_a_layer(name))
    return next((name for name in alike if is_tied_by_config(tensor.name, [name], model.config or {})), None)


def _begin_differently(one: Tensor, other: Tensor) -> bool:
    if one.values == other.values or one.dtype is not other.dtype:
        return one.dtype is not other.dtype
    cut = readable_dtype(one).itemsize
    with closing(peek(one.values, cut)) as ours, closing(peek(other.values, cut)) as theirs:
        return any(a != b for a, b in zip(bytes(next(ours, b"")), bytes(next(theirs, b"")), strict=False))


def _untied(model: Model, broken: Mapping[str, bool], context: PlanContext) -> Model:
    names = list(broken)
    if model.config is None:
        context.remark([_means_differ(names)])
        return model
    text = f"An averaged checkpoint does not tie {listed(names)} as the source does, so the mean doesn't either."
    context.note("untied", text, tensors=names)
    if not any(broken.values()):
        return model
    if facts_of(str(model.config.get("model_type"))).is_always_tied:
        raise UnsupportedError(
            f"only some of the checkpoints tie {listed(names)}, and in this type of model they then compute "
            "differently",
            "Average checkpoints of one model.",
        )
    return with_changed_config(model, model.config, without_tie(model.config), context)


def _means_differ(names: Sequence[str]) -> Remark:
    return warning(
        "untied",
        f"The source ties {listed(names)} to another tensor, but an averaged checkpoint does not, so the means "
        f"differ. If the result's {CONFIG_NAME} has {TIE_KEY}, set it to false.",
        tensors=names,
    )
