"""Refuses weights that don't fit their config, unless it is the user's own options that have made them so."""

from collections.abc import Mapping, Sequence
from itertools import chain, islice

from weightcast.common.globs import shell_pattern, shell_word
from weightcast.families.check import (
    MOST_MISFITS,
    Misfit,
    has_own_code,
    lost_scales,
    misfits_in_any_model,
    misfits_in_family,
)
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.core.roles import may_hold_denoiser
from weightcast.formats.core.tensor import Tensor, origin_of
from weightcast.formats.dtypes.dtype import WIDE_FLOATS
from weightcast.models.config import CONFIG_NAME, sections
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext
from weightcast.transforms.fitting.compare_with_base import compare_with_base
from weightcast.transforms.fitting.mends import family_in, wrappers_of
from weightcast.transforms.quantization.schemes import scale_of
from weightcast.transforms.quantization.settings import has_settings
from weightcast.transforms.rename import Rename
from weightcast.transforms.wrappers import WRAPPER_PARTS

_AS_IT_IS = "--allow-partial converts the weights as they are."
# Files that are made for embedding models alone.
_EMBEDDER_FILES = ("modules.json", "sentence_bert_config.json")


def judge(model: Model, context: PlanContext, *, keeps_names: bool) -> None:
    _refuse_unannounced_scales(model)
    is_quantized = model.has_pinned or has_settings(model)
    misfits = _misfits(model, model.tensors, is_quantized)
    if not misfits:
        if model.files_from and family_in(model) is None and not _has_known_denoiser(model):
            compare_with_base(model, model.files_from, context)
        return
    # --all asks for the names of training, as load_state_dict needs them.
    if keeps_names and _has_training_names(model, context):
        return
    config = model.folder + CONFIG_NAME
    if faults := _own_faults(model, misfits, is_quantized, context):
        cause = f"the weights don't fit {config}: {_describe(faults)}"
        raise UnsupportedError(cause, f"{_remedy(model, faults, context)} {_AS_IT_IS}")
    context.warn(
        "config-not-fitted",
        f"With these options the weights don't fit {config}, so a loader may use random values: {_describe(misfits)}.",
        tensors=[each.name for each in misfits],
    )


def _has_known_denoiser(model: Model) -> bool:
    """That is compared with its config when it is laid out, under names that it may not have yet."""
    if not may_hold_denoiser(model.tensors):
        return False
    from weightcast.families.diffusion.contents import Contents

    return Contents.of(model).denoiser is not None


def _own_faults(model: Model, misfits: Sequence[Misfit], is_quantized: bool, context: PlanContext) -> list[Misfit]:
    """The misfits that the checkpoint also has without the user's patterns and rules."""
    whole = {**model.unselected, **model.tensors}
    if any(isinstance(each, Rename) and (each.rename or each.strip_prefix) for each in context.applied):
        original = {origin_of(each).name.removeprefix(model.folder): each for each in whole.values()}
        if not _misfits(model, original, is_quantized or context.remarks.has("dequantized")):
            return []
    shared = set(_misfits(model, whole, is_quantized) if model.unselected else misfits)
    return [each for each in misfits if each in shared]


def _misfits(model: Model, tensors: Mapping[str, Tensor], is_quantized: bool) -> list[Misfit]:
    if fields := family_in(model):
        # A pipeline takes only the hidden states of its text encoder.
        needs_head = not model.folder and not any(name in model.files for name in _EMBEDDER_FILES)
        is_lent = model.files_from is not None
        found = misfits_in_family(tensors, fields, is_quantized=is_quantized, is_lent=is_lent, needs_head=needs_head)
    else:
        found = misfits_in_any_model(tensors, model.config or {}, is_quantized=is_quantized)
    return list(islice(chain(found, lost_scales(tensors) if has_settings(model) else ()), MOST_MISFITS))


def _has_training_names(model: Model, context: PlanContext) -> bool:
    marks = (".base_layer.", *WRAPPER_PARTS)
    return bool(wrappers_of(model, context)) or any(mark in name for name in model.tensors for mark in marks)


def _describe(misfits: Sequence[Misfit]) -> str:
    clauses = []
    if shapes := [each for each in misfits if each.fault == "shape"]:
        others = f", and the shapes of {counted(len(shapes) - 1, 'other tensor')} differ too" * (len(shapes) > 1)
        clauses.append(f"{quoted(shapes[0].name)} {shapes[0].detail}{others}")
    if missing := [each.name for each in misfits if each.fault == "missing"]:
        clauses.append(f"they lack {listed(missing)}")
    if surplus := [each.name for each in misfits if each.fault == "surplus"]:
        clauses.append(f"the config has no place for {listed(surplus)}")
    return "; ".join(clauses)


def _remedy(model: Model, faults: Sequence[Misfit], context: PlanContext) -> str:
    if len(prefixes := wrappers_of(model, context)) > 1:
        key = ".".join(filter(None, (context.remarks.key, prefixes[0].removesuffix("."))))
        return f"There is a model under each of {listed(prefixes)}. Choose one, as with --key {shell_word(key)}."
    if context.remarks.has("frozen-not-saved"):
        return "The run did not save its frozen parameters. Save it again without exclude_frozen_parameters."
    if context.remarks.has("rank-count-unknown"):
        return "The files of the last ranks may be missing. Put those of all ranks into the folder."
    if [each.name for each in faults] == ["lm_head.weight"] and faults[0].fault == "missing":
        tie = f"If the model uses its embedding as its head, set tie_word_embeddings to true in {CONFIG_NAME}."
        return f"{tie} If it is a trunk or a classifier, name its class in architectures there."
    if all(each.fault == "surplus" and each.name.endswith("*") for each in faults):
        pattern = shell_pattern(model.folder + faults[0].name.removesuffix("*"), "*")
        return f"Use the config of the model that was trained, or add --exclude {pattern} for each such layer."
    return "Use the config of the model that was trained, and a save that has all of its tensors in full."


def _refuse_unannounced_scales(model: Model) -> None:
    """A loader would take the codes for the weights themselves."""
    config = model.config or {}
    is_announced = any(value and "quant" in key for each in sections(config) for key, value in each.items())
    if not model.has_pinned or is_announced or has_settings(model) or has_own_code(config):
        return
    for name, tensor in model.tensors.items():
        is_packed = name.endswith((".qweight", ".weight_packed", ".absmax", ".SCB"))
        if is_packed or (tensor.dtype not in WIDE_FLOATS and scale_of(name, model.tensors)):
            raise UnsupportedError(
                f"it is quantized, but {model.folder}{CONFIG_NAME} names no scheme, so a loader would miss its scales",
                f"Use the config that was saved with it, or add --dequantize to apply them. {_AS_IT_IS}",
                tensor=origin_of(tensor).name,
            )
