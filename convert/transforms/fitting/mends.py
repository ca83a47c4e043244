"""The changes that make what training saved fit its config. Each leaves an ordinary model as it is."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice

from weightcast.families.check import described_by, has_own_code, vocabulary_size, vocabulary_tensors
from weightcast.families.experts import with_experts_stacked
from weightcast.families.family import Fields
from weightcast.families.inventory import in_published_layout
from weightcast.families.model_types import Spellings, is_tied
from weightcast.formats.common.wording import counted, listed
from weightcast.formats.core.roles import is_in_a_tower
from weightcast.formats.core.tensor import Tensor, origin_of, renamed
from weightcast.models.config import CONFIG_NAME, editable_copy
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext
from weightcast.transforms.fitting.compare_with_base import base_shapes, prefixes_before
from weightcast.transforms.rename import with_names
from weightcast.transforms.ties import recorded_ties, with_ties_restored
from weightcast.transforms.training_layout import optimizer_roots, weights_keys
from weightcast.transforms.wrappers import PARALLEL_PREFIX, WRAPPER_PARTS, containers_under

_WRAPPER_PART = re.compile(rf"(?<![^.])(?:{'|'.join(map(re.escape, WRAPPER_PARTS))})")
# TRL keeps the model under this name, beside its value head.
_BESIDE_VALUE_HEAD = "pretrained_model."


def family_in(model: Model) -> Fields | None:
    """A model with code of its own, or one that MLX saved, may have other tensors than its family has."""
    config = model.config or {}
    return (
        None if has_own_code(config) or model.metadata.get("format") == "mlx" else described_by(config, model.tensors)
    )


def unwrapped(model: Model, context: PlanContext) -> Model:
    """The Model without the names that training put around its own, and without the state that lay beside them."""
    prefixes = wrappers_of(model, context)
    parts = [part for part in WRAPPER_PARTS if any(part in name for name in model.tensors)]
    if len(prefixes) > 1 or not (prefixes or parts):
        return model
    prefix, roots = "".join(prefixes), optimizer_roots(model.tensors) if prefixes else []
    # What lies beside a key is the state of a run. What lies beside an attribute, such as a value head, is weights.
    is_key = bool(roots) or prefix.partition(".")[0] in containers_under(context.remarks.key, model)
    state = tuple(root + "." for root in roots)
    plain = {name: _WRAPPER_PART.sub("", name) for name in (*model.tensors, *recorded_ties(model))}
    names = {
        old: name.removeprefix(prefix)
        for old, name in plain.items()
        if (name.startswith(prefix) or not is_key) and not old.startswith(state)
    }
    if len(set(names.values())) < len(names) or all(names.get(old) == old for old in plain):
        return model
    left_out = [origin_of(tensor).name for name, tensor in model.tensors.items() if name not in names]
    context.remarks.left_out += left_out
    text = f"Removed {listed([*prefixes, *parts])} from the names, so that they fit {model.folder}{CONFIG_NAME}."
    text += f" Left out {counted(len(left_out), 'tensor')} beside the model: {listed(left_out)}." * bool(left_out)
    context.note("wrapper-removed", text, wrappers=[*prefixes, *parts], tensors=left_out)
    excluded = (
        renamed(each, _WRAPPER_PART.sub("", name).removeprefix(prefix)) for name, each in model.unselected.items()
    )
    return replace(with_names(model, names, context), unselected={each.name: each for each in excluded})


def wrappers_of(model: Model, context: PlanContext) -> list[str]:
    """Each prefix under which the model's own names lie. One that the user's rules have added is no wrapper."""
    tensors = {
        _WRAPPER_PART.sub("", name) if "_orig_mod." in name or "_wrapped_" in name else name: each
        for name, each in model.tensors.items()
    }
    fields = family_in(model)
    found = _prefixes_in_family(tensors, fields) if fields else _usual_prefixes(tensors, model, context)
    # If the user has left the model itself out, what is left is another part, such as a speculative head.
    if "" in found or (found and fields and "" in _prefixes_in_family(model.unselected, fields)):
        return []
    return [
        prefix
        for prefix in found
        if any(prefix in _WRAPPER_PART.sub("", origin_of(each).name) for each in tensors.values())
    ]


def _prefixes_in_family(tensors: Mapping[str, Tensor], config: Fields) -> list[str]:
    """The modules of the first layer show where a model begins."""
    modules = {
        (block.prefix + spec.name).rpartition(".")[0] for block in islice(config.blocks(), 1, 2) for spec in block.specs
    }
    found: dict[str, None] = {}
    for name in (name for name in tensors if ".0." in name):
        starts = (0, *(dot.end() for dot in re.finditer(r"\.", name)))
        fitting = (at for at in starts if config.family.usual_name(name[at:]).rpartition(".")[0] in modules)
        if (start := next(fitting, None)) is not None:
            found[name[:start]] = None
    # A vision tower and a speculative head have some of the same modules.
    return [prefix for prefix in found if not is_in_a_tower(prefix) and not prefix.endswith("mtp.")]


def _usual_prefixes(tensors: Mapping[str, Tensor], model: Model, context: PlanContext) -> list[str]:
    """Without a family, only what is known to be a wrapper counts as one."""
    config = model.config or {}
    if not {"model_type", "_class_name", "architecture"} & config.keys():
        return []
    state = tuple(root + "." for root in optimizer_roots(tensors))
    weights = {name: each for name, each in tensors.items() if not name.startswith(state)}
    taken = context.remarks.key
    keys = weights_keys(weights, containers_under(taken, model), has_optimizer=bool(state), is_part=taken is not None)
    if len(keys) > 1:
        return [key + "." for key in keys]
    prefix = "".join(key + "." for key in keys)
    names = [name for name, each in weights.items() if name.startswith(prefix) and ("." in name or each.size > 1)]
    usual = [PARALLEL_PREFIX] if has_own_code(config) else [PARALLEL_PREFIX, _BESIDE_VALUE_HEAD]
    while inner := next((each for each in usual if _holds_all(prefix, each, names)), None):
        prefix += inner
    is_state_dict = _is_state_dict(context)
    return [prefix] if prefix else prefixes_before(base_shapes(model), weights, config, is_state_dict=is_state_dict)


def _is_state_dict(context: PlanContext) -> bool:
    return context.source.is_training_checkpoint or not context.source.is_model_folder


def _holds_all(outer: str, inner: str, names: list[str]) -> bool:
    others = [name for name in names if not name.startswith(outer + inner)]
    return len(others) < len(names) and all(inner == _BESIDE_VALUE_HEAD and "v_head." in name for name in others)


def as_published(model: Model, context: PlanContext) -> Model:
    """Stacks of quantized experts stay, since their scales can't be taken apart in the same way."""
    if model.has_pinned:
        return model
    fields = described_by(model.config or {}, model.tensors)
    if fields and not fields.is_tied and (recorded := list(recorded_ties(model))):
        model = with_ties_restored(model)
        text = f"Wrote {listed(recorded)}, which the source records only in its metadata, since the config has no tie."
        context.note("ties-restored", text, tensors=recorded)
    tensors = with_experts_stacked(in_published_layout(model.tensors, fields), fields) if fields else model.tensors
    # The table tells what save_pretrained writes, but some makers publish the other layout. So a folder keeps its own.
    if _is_state_dict(context) and not (fields and fields.family.publishes_stacks):
        tensors = _as_transformers_saves(replace(model, tensors=tensors))
    if not (changed := [name for name in model.tensors if name not in tensors]):
        return model
    text = f"Turned the layout that transformers holds in memory into the published one: {listed(changed, 2)}."
    context.note("layout-changed", text, tensors=changed)
    return replace(model, tensors=tensors)


def _as_transformers_saves(model: Model) -> Mapping[str, Tensor]:
    """A loader takes one layout or the other. So where some tensor can't be turned, all stay as they are."""
    config = model.config or {}
    spellings = Spellings(config)
    tensors: dict[str, Tensor] = {}
    if has_own_code(config) or recorded_ties(model):
        return model.tensors
    for name, tensor in model.tensors.items():
        if tensor.ndim == 3 and (parts := spellings.parts_of_stack(name)) and tensor.shape[1] % len(parts) == 0:
            tensors |= {each.name: each for each in spellings.unstacked(tensor)}
        elif spellings.in_memory(name) == name and spellings.is_only_renamed(name):
            published = spellings.published(name)
            tensors[published] = renamed(tensor, published)
        else:
            return model.tensors
    changed = model.tensors.keys() - tensors.keys()
    is_as_base = bool(changed) and not changed.isdisjoint(base_shapes(model).keys() - {"lm_head.weight"})
    return model.tensors if is_as_base or len(tensors) < len(model.tensors) else tensors


def with_vocabulary_size(model: Model, context: PlanContext) -> Model:
    """Training may add tokens, or cut off the rows that have none."""
    config, fields = model.config or {}, family_in(model)
    old, tensors = vocabulary_size(config, fields), vocabulary_tensors(model.tensors, config, fields)
    sizes = {tensor.shape[0] if tensor.ndim == 2 else 0 for tensor in tensors}
    if type(old) is not int or len(sizes) != 1 or (new := sizes.pop()) in (0, old):
        return model
    # A lone embedding of an unknown model may be meant to have rows that its head lacks.
    is_doubtful = not fields and len(tensors) == 1 and not is_tied(config)
    if (is_doubtful and new > old) or (new < old and _has_lost_rows(model, new)):
        return model
    edited, sections = editable_copy(config)
    inner = edited.get(fields.family.section or "") if fields else None
    for section in sections:
        if section.get("vocab_size") == old or section is (inner or (edited if fields else None)):
            section["vocab_size"] = new
    text = f"Set vocab_size in {model.folder}{CONFIG_NAME} to {new:,}, as the weights have it. It was {old:,}."
    context.note("vocabulary-resized", text, old=old, new=new)
    return model.with_config(edited)


def _has_lost_rows(model: Model, rows: int) -> bool:
    """Distributed safetensors don't show that their last ranks are missing, except by being short."""
    from weightcast.models.tokenizers.vocabularies import read_tokens

    tokens = read_tokens(model.readable_files())
    ids = [*tokens.ordinary.values(), *tokens.added.values()] if tokens else []
    return model.index.format == "safetensors-ranks" or max(ids, default=0) >= rows
