"""Opens the two sides of a comparison. A goes through the transforms of a conversion whose destination is B."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

from weightcast.api.selected import SELECTING
from weightcast.common.arguments import SourceLike
from weightcast.common.options import Option, declared, from_keywords
from weightcast.formats.common.errors import Error, OptionError
from weightcast.formats.common.wording import listed
from weightcast.formats.core.roles import may_hold_denoiser
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.dtypes.blocks import BlockType
from weightcast.formats.ops.passthrough import unreported
from weightcast.formats.registry import formats
from weightcast.models import file_names
from weightcast.models.config import CONFIG_NAME, config_or_empty
from weightcast.models.model import Model
from weightcast.models.open import Source
from weightcast.places import place_at
from weightcast.transforms.base import Output, PlanContext, Transform
from weightcast.transforms.cast import Cast
from weightcast.transforms.dequantize import Dequantize
from weightcast.transforms.driver import Driver, configured
from weightcast.transforms.fitting import FitToConfig
from weightcast.transforms.merge import Merge
from weightcast.transforms.metadata import EditMetadata
from weightcast.transforms.order import TRANSFORMS
from weightcast.transforms.quantization.quantize import Quantize
from weightcast.transforms.quantization.schemes import signs_in
from weightcast.transforms.rename import Rename
from weightcast.transforms.runtime import (
    LayOut,
    RestoreLayout,
    Runtime,
    RuntimeOption,
    runtime_named,
    runtime_of,
    runtime_of_model,
    with_implied_runtime,
)
from weightcast.transforms.select import ListMetaTensors
from weightcast.transforms.side_files import SideFiles
from weightcast.transforms.ties import possible_ties, recorded_ties
from weightcast.transforms.tuning import BY_WEIGHTS, FOLDED_KEY, FoldAgain, Tune

# The attributes of a restored tensor. No Reader can give these very objects.
_SURELY_TIED = {"restored": "surely"}
_PERHAPS_TIED = {"restored": "perhaps"}


def conversion_options() -> dict[str, Option]:
    """The options of `convert` that decide what values, config and tokenizer its result has."""
    return declared([RuntimeOption, SideFiles, Dequantize, Merge, Cast, Quantize, Tune, EditMetadata])


class Conversion:
    """The conversion that is said to have made B from A. Its options are checked before any file is opened."""

    def __init__(self, keywords: Mapping[str, Any]) -> None:
        self.keywords = keywords = with_implied_runtime(keywords)
        self.selecting = configured((ListMetaTensors, *SELECTING), keywords)
        self.rename = from_keywords(Rename, keywords)
        cast, merge = from_keywords(Cast, keywords), from_keywords(Merge, keywords)
        quantize = from_keywords(Quantize, keywords)
        scheme, self.budget = quantize.quantize, quantize.fit
        self.loader = from_keywords(RuntimeOption, keywords)
        self.dequantizes = from_keywords(Dequantize, keywords).dequantize
        is_quantized = bool(scheme or self.budget)
        in_blocks = not self.loader.runtime or runtime_named(self.loader.runtime).holds_blocks
        is_mix = scheme.makes_blocks if scheme else is_quantized and in_blocks
        self.makes_blocks = is_mix or any(isinstance(each, BlockType) for each in cast.cast.targets)
        self.makes_scales = is_quantized and not is_mix
        self.needs_folder = self.makes_scales and not (scheme and scheme.suits_denoisers)
        is_changed = cast.dtype or cast.keep or cast.cast.globs or merge.average or merge.adapter or is_quantized
        tuning = from_keywords(Tune, keywords)
        self.tunes = tuning.is_tuning
        is_weighed = tuning.imatrix or self.tunes
        # Whether an option says what B's values and types must be.
        self.is_stated = bool(is_changed or is_weighed or self.loader.runtime) or cast.on_overflow != "error"
        self.changes_files = any(keywords[name] for name in declared([SideFiles, EditMetadata]))
        self.is_proof = self.is_stated and all(keywords[name] is None for name in ("atol", "rtol", "tolerances"))


class Side(Driver):
    """One of the two checkpoints."""

    # Whether the Models have the side files that a conversion would write.
    has_files = False
    # Whether B's codes and scales were made dense to be compared.
    is_dequantized = False
    # The side as a conversion would write it, before any step that only serves the comparison.
    converted: Driver | None = None
    # Whether B's layers have been scaled in a way that these options don't repeat.
    has_unknown_scales = False

    @property
    def runtime(self) -> Runtime:
        return runtime_of(self.source.index.format)

    def apply(self, transforms: Iterable[Transform]) -> None:
        for transform in transforms:
            records, known = list(self.remarks.records), len(self.remarks.left_out)
            super().apply([transform])
            if transform.remarks_on_files:
                self.remarks.records = records
                if left_out := self.remarks.left_out[known:]:
                    text = f"Left out, as a conversion does: {listed(left_out)}."
                    self.context.note("tensors-left-out", text, tensors=left_out)

    def convert(self, kinds: Iterable[type[Transform]], keywords: Mapping[str, Any], output: Output) -> None:
        self.context.output = output
        self.apply(configured(kinds, keywords))
        self.has_files = output.is_folder and (self.source.is_model_folder or any(each.files for each in self.models))
        self.converted = copy(self)


def prepare(left: Side, right: Side, conversion: Conversion) -> None:
    keywords = conversion.keywords
    selecting_b = configured((ListMetaTensors, *SELECTING), {"all": keywords["all"]})
    step = _step_between(left.source, right.source, keywords) or _step_by_mark(left.source, right.source)
    for_denoiser = None if step or conversion.is_stated else _runtime_of_other_layout(left.source, right.source)
    step = LayOut if for_denoiser else step
    folds_again = _must_fold_again(left, right, conversion)
    if not (conversion.is_stated or conversion.dequantizes or step or folds_again or conversion.changes_files):
        left.apply([RestoreTies(), *conversion.selecting, conversion.rename])
        right.apply([RestoreTies(), *selecting_b])
        _fit_names(left, right, conversion)
        return
    output = _output_like(right.source, conversion)
    output = output._replace(runtime=output.runtime or for_denoiser)
    of_a, of_b = left.runtime, right.runtime
    if step is LayOut and not output.runtime and (marked := _marked_runtime(right.source)):
        output = output._replace(runtime=marked.name)
    if not of_b.embeds_side_files:
        # The metadata then has no settings, and B's format may hold values that the stand-in for its Writer refuses.
        keywords = {**keywords, "metadata": None}
    elif step is not LayOut and of_a is not of_b and left.source.is_model_folder and not keywords["exclude_files"]:
        # B has the weights alone, under their own names, which is what a conversion writes without the config.
        keywords = {**keywords, "exclude_files": f"*{CONFIG_NAME}"}
    if step is RestoreLayout and not conversion.is_stated and _has_blocks(left) and not signs_in(right.tensors())[0]:
        # A comparison by value decodes blocks anyway, and transformers' layout needs that done first, unless B has
        # kept them in a scheme of its own.
        keywords = {**keywords, "dequantize": True}
    if conversion.budget and (menu := (runtime_named(output.runtime) if output.runtime else of_b).type_menu()):
        # The choice depends on how B was split into files, which B alone can tell.
        types = {model.folder + name: kind for model in right.models for name, kind in menu.types_in(model).items()}
        keywords = {**keywords, "fit": replace(conversion.budget, types=types)}
    kinds = [kind for kind in TRANSFORMS if not (kind in SELECTING or kind.leaves_tensors_alone)]
    kinds = [FoldAgain if folds_again and kind is Tune else kind for kind in kinds]
    left.apply(conversion.selecting)
    restores = step is RestoreLayout or (_marked_runtime(left.source) and (step or output.runtime))
    left.convert([kind for kind in kinds if kind is not RestoreLayout or restores], keywords, output)
    if output.takes_projector:
        left.models = [model for model in left.models if model.is_projector] or left.models
    if step:
        left.context.note(
            "compared-in-layout", f"Compared under the names and in the layout of {output.runtime or of_b.name}."
        )
    right.apply(selecting_b)
    # Where a conversion ends by quantizing, its proof is in the codes and scales themselves.
    if conversion.dequantizes and not (conversion.is_proof and conversion.makes_scales):
        _dequantize_results(left, right, conversion)
    # A conversion doesn't restore ties, so here that comes last.
    for side in (left, right):
        side.apply([RestoreTies()])


def _must_fold_again(left: Side, right: Side, conversion: Conversion) -> bool:
    """Where only B was tuned and the options don't say so, its layers are compared with A's folded, or not at all."""
    in_a, in_b = ({each.metadata.get(FOLDED_KEY) for each in side.models} - {None} for side in (left, right))
    if in_a == in_b or conversion.tunes:
        return False
    if in_b and conversion.is_proof:
        right.context.warn("tuned", "It was tuned, so these options did not make it. Add --tune, and any --imatrix.")
    elif not in_a and in_b == {BY_WEIGHTS} and left.source.is_model_folder and not left.runtime.embeds_side_files:
        right.context.note("tuned", "It was tuned, so A's columns were scaled in the same way to compare them.")
        return True
    else:
        right.has_unknown_scales = True
        (right if in_b else left).context.warn(
            "tuned",
            "It was tuned, which scales the columns of its layers, so only the other tensors were compared. "
            "To prove the conversion, name the original's folder first, and pass the options that made this model.",
        )
    return False


def _fit_names(left: Side, right: Side, conversion: Conversion) -> None:
    """Even a conversion with no options makes a folder's names fit its config. A gets those names if B has them."""
    theirs, ours = _shapes(right), _shapes(left)
    if not (left.source.is_model_folder and right.source.is_model_folder) or theirs <= ours:
        return
    trial = Side(left.source)
    trial.models, trial.remarks.key = left.models, left.remarks.key
    with suppress(Error):
        trial.convert([SideFiles, FitToConfig], conversion.keywords, _output_like(right.source, conversion))
        if len(theirs & _shapes(trial)) > len(theirs & ours):
            left.models = [
                replace(each, tensors=new.tensors) for each, new in zip(left.models, trial.models, strict=True)
            ]
            left.context.remark(trial.remarks.records)


def _shapes(side: Side) -> set[tuple[str, tuple[int, ...]]]:
    return {(name, tensor.shape) for name, tensor in side.tensors().items()}


def _step_between(a: Source, b: Source, keywords: Mapping[str, Any]) -> type[Transform] | None:
    """The transform that changes A's names to B's, if only one of them has those of its runtime's own layout."""
    of_a, of_b = runtime_of(a.index.format), runtime_of(b.index.format)

    def is_only_one(runtime: Runtime, one: Source, other: Source) -> bool:
        in_one, in_other = (any(map(runtime.has_own_names, side.models)) for side in (one, other))
        return of_a is not of_b and in_one and not in_other and bool(runtime.layout_in(one.models[0].index))

    # A denoiser's layout needs no config.
    needs_no_files = may_hold_denoiser(tensor.name for tensor in a.index.tensors)
    if is_only_one(of_b, b, a) and (a.is_model_folder or keywords["files_from"] or needs_no_files):
        return LayOut
    return RestoreLayout if is_only_one(of_a, a, b) and b.is_model_folder else None


def _runtime_of_other_layout(a: Source, b: Source) -> str | None:
    """The runtime whose layout B has, if both sides are one family's denoiser and A has the other layout."""
    if not all(len(side.models) == 1 and may_hold_denoiser(side.models[0].tensors) for side in (a, b)):
        return None
    from weightcast.families.diffusion.denoiser import denoiser_in
    from weightcast.families.diffusion.layers import Naming

    in_a, in_b = (denoiser_in(side.models[0].tensors) for side in (a, b))
    if not (in_a and in_b and in_a.family is in_b.family and in_a.naming is not in_b.naming):
        return None
    if runtime_of(b.index.format).embeds_side_files:
        return None
    return "diffusers" if in_b.naming is Naming.DIFFUSERS else None if b.is_model_folder else "comfyui"


def _marked_runtime(source: Source) -> Runtime | None:
    """The runtime that a model folder is marked for, where its format does not tell."""
    runtime = runtime_of_model(source.models[0])
    return runtime if source.is_model_folder and runtime is not runtime_of(source.index.format) else None


def _step_by_mark(a: Source, b: Source) -> type[Transform] | None:
    """As `_step_between`, if only one side has such a mark. Many families look the same in both layouts."""
    of_a, of_b = _marked_runtime(a), _marked_runtime(b)
    if (runtime := of_b or of_a) is None or of_a is of_b or not (a.is_model_folder and b.is_model_folder):
        return None
    in_a, in_b = ({(each.name, each.shape) for each in side.index.tensors} for side in (a, b))
    if in_b == in_a or not runtime.takes(str(config_or_empty(a.place.child(CONFIG_NAME)).get("model_type"))):
        return None
    return LayOut if of_b else RestoreLayout


def _output_like(b: Source, conversion: Conversion) -> Output:
    """Transforms tell formats apart only by their runtime. Some can be read but not written, and need a stand-in."""
    runtime = runtime_of(b.index.format)
    if conversion.makes_blocks and not runtime.holds_blocks:
        raise OptionError(
            "these options make blocks that only GGUF can hold, and B is not GGUF",
            "Name the .gguf file as B, or pass the options that this one was converted with.",
            path=b.place.path,
        )
    # Most scales are written only into a folder, but B may be named by its weights file.
    is_folder = b.is_model_folder or (conversion.needs_folder and not runtime.embeds_side_files)
    writer = formats.named(b.index.format if runtime.embeds_side_files else "safetensors").load_writer()
    chosen = conversion.loader.for_format(b.index.format)
    return Output(writer, is_folder, takes_projector=runtime.is_projector(b.index), runtime=chosen)


def _dequantize_results(left: Side, right: Side, conversion: Conversion) -> None:
    """A's source has been dequantized. This does the same for B, and for what --quantize has made of A.

    Blocks stay as they are, because the comparison decodes them, and reports their types.
    """
    keywords = {name: conversion.keywords[name] for name in ("dequantize", "on_overflow", "include_files", "all")}
    has_blocks = _has_blocks(right)
    if conversion.makes_scales:
        left.apply(configured((Dequantize, Cast), keywords))
    if not has_blocks:
        output = Output(formats.named("safetensors").load_writer(), right.source.is_model_folder)
        right.convert((SideFiles, Dequantize, FitToConfig, Cast), keywords, output)
        right.is_dequantized = not right.remarks.has("nothing-to-dequantize")
        # Findings are recorded by a pair's name, where B's would be taken for A's.
        right.models = [_unreported(model) for model in right.models]
    if has_blocks or conversion.makes_scales or right.is_dequantized:
        left.remarks.withdraw("nothing-to-dequantize")
    right.remarks.withdraw("nothing-to-dequantize")


def _has_blocks(side: Side) -> bool:
    return any(tensor.block_type for model in side.models for tensor in model.tensors.values())


def _unreported(model: Model) -> Model:
    tensors = {name: replace(tensor, values=unreported(tensor.values)) for name, tensor in model.tensors.items()}
    return replace(model, tensors=tensors)


class _Offer(NamedTuple):
    variants: frozenset[str] = frozenset()
    # Whether every component also has weights that are no variant.
    has_plain: bool = True

    def default(self) -> str | None:
        """A folder that has nothing but one variant leaves no choice to make."""
        return min(self.variants) if not self.has_plain and len(self.variants) == 1 else None


def choose_variants(a: SourceLike, b: SourceLike, variant: str | None) -> tuple[str | None, str | None]:
    """`variant` is meant for A if A has it, since a conversion writes plain names. Otherwise it is meant for B."""
    left, right = _offer(a), _offer(b)
    if variant is None:
        return left.default(), right.default()
    if variant in right.variants and variant not in left.variants:
        return left.default(), variant
    return variant, variant if variant in right.variants and not right.has_plain else right.default()


def _offer(path: SourceLike) -> _Offer:
    place = place_at(path)
    by_folder: dict[str, set[str | None]] = {}
    for file in place.files() if place.is_folder() else ():
        folder, _, name = file.rpartition("/")
        if (entry := file_names.parse_entry(name)) and not file_names.is_training_state(file):
            by_folder.setdefault(folder, set()).add(entry.variant)
    variants = frozenset(variant for found in by_folder.values() for variant in found if variant)
    return _Offer(variants, all(None in found for found in by_folder.values()))


class RestoreTies(Transform):
    """Brings back the names that `--tied first` left out. The metadata has each as a key, with the name that stayed."""

    def apply(self, model: Model, context: PlanContext) -> Model:
        sure, restored = recorded_ties(model), {}
        for name, owner in possible_ties(model).items():
            mark = _SURELY_TIED if name in sure else _PERHAPS_TIED
            tensor = replace(model.tensors[owner], name=name, attributes=mark, origins=())
            origins = (replace(tensor, name=model.folder + name),) if model.folder else ()
            restored[name] = replace(tensor, origins=origins)
        return replace(model, tensors={**model.tensors, **restored}) if restored else model


def is_restored(tensor: Tensor) -> bool:
    return is_surely_tied(tensor) or tensor.attributes is _PERHAPS_TIED


def is_surely_tied(tensor: Tensor) -> bool:
    """Whether every conversion keeps this restored name, as a record or as a tensor."""
    return tensor.attributes is _SURELY_TIED


def without_unmatched(tensors: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Other metadata may look like a tie by chance, so a restored name counts only if the other side disagrees.

    It does where it stores that name itself, or ties it to another tensor.
    """

    def counts(tensor: Tensor, other: Tensor | None) -> bool:
        return other is not None and (not is_restored(other) or other.owner != tensor.owner)

    return {name: each for name, each in tensors.items() if not is_restored(each) or counts(each, others.get(name))}
