"""vLLM loads some models only as their makers publish them, and in some types it has no place for a head."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from weightcast.families.check import described_by
from weightcast.families.family import Fields
from weightcast.families.model_types import is_tied, types_in
from weightcast.families.vllm_types import LACKING, vllm_facts
from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import listed, quoted
from weightcast.models.config import CONFIG_NAME
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext
from weightcast.transforms.rename import with_names
from weightcast.transforms.runtime import runtime_for


def as_vllm_loads(model: Model, context: PlanContext) -> Model:
    """transformers loads the result too. Quantized layers stay, since the config lists them by name."""
    fields = described_by(model.config or {}, model.tensors)
    if fields is None:
        return model
    model = _with_published_fields(model, fields, context)
    if model.has_pinned:
        return model
    names = {name: name for name in model.tensors}
    for pattern, replacement in fields.family.published_spellings.items():
        names = {old: re.sub(pattern, replacement, new) for old, new in names.items()}
    turned = fields.family.published_tensors(dict(model.tensors), fields)
    changed = [name for name, tensor in model.tensors.items() if names[name] != name or turned[name] is not tensor]
    # transformers tells which way round a matrix lies by its shape, and would misread a square one.
    is_ambiguous = any(turned[name].shape == model.tensors[name].shape for name in changed if names[name] == name)
    if is_ambiguous and runtime_for(context).name != "vllm":
        text = "vLLM needs these experts transposed, which transformers would misread. For vLLM, add --runtime vllm."
        context.warn("not-for-vllm", text)
    elif changed:
        text = f"Turned what transformers saves into the published layout, which vLLM needs: {listed(changed, 2)}."
        context.note("layout-changed", text, tensors=changed)
        return with_names(replace(model, tensors=turned), names, context)
    return model


def _with_published_fields(model: Model, fields: Fields, context: PlanContext) -> Model:
    config, section, facts = model.config or {}, fields.family.section, vllm_facts(model.config)
    needed: dict[str, Any] = {}
    # A damaged config may claim any number of layers, but each real one has a tensor.
    with suppress(DamagedError):
        if fields.count(fields.family.layers_field) <= len(model.tensors):
            needed |= fields.family.published_fields(fields)
    if section and facts.language_class:
        needed["architectures"] = [facts.language_class]
    inner = config.get(section) if section else config
    if not isinstance(inner, dict):
        return model
    added = {name: value for name, value in needed.items() if inner.get(name) in (None, [])}
    changes: dict[str, Any] = {section: inner | added} if section else dict(added)
    for saved, published in facts.class_names.items():
        if config.get("architectures") == [saved]:
            changes["architectures"] = added["architectures"] = [published]
    if not added:
        return model
    context.note("config-changed", f"Wrote {listed(list(added), 4)} into {CONFIG_NAME}, as vLLM needs.")
    return model.with_config({**config, **changes})


def _is_made_to_serve(model: Model, context: PlanContext) -> bool:
    return runtime_for(context).name == "vllm" or any(tensor.marks.scheme for tensor in model.tensors.values())


def ensure_vllm_has(model: Model, context: PlanContext) -> None:
    """A plain copy or cast is left alone, since that makes it no worse."""
    if (name := (model.config or {}).get("model_type")) in LACKING and _is_made_to_serve(model, context):
        raise UnsupportedError(
            f"vLLM has no class for {quoted(name)} models",
            "Pass --runtime transformers. For vLLM, start from the model with its vision tower.",
        )


def ensure_head_is_used(model: Model, context: PlanContext) -> None:
    """A source that is untied already may be copied and cast, since that makes it no worse."""
    is_untied = vllm_facts(model.config).is_always_tied and is_tied(model.config or {}) is False
    if not (is_untied and any(name.endswith("lm_head.weight") for name in model.tensors)):
        return
    model_type = quoted(types_in(model.config)[0])
    cause = f"the model has a head of its own, but vLLM always takes the embedding of a {model_type} model"
    if _is_made_to_serve(model, context) or context.remarks.has("untied"):
        remedy = "Pass --runtime transformers. For vLLM, train the model with its head and embedding tied."
        raise UnsupportedError(f"{cause} for that", remedy)
    context.warn("not-for-vllm", f"As in the source, {cause} for that. Only transformers runs it rightly.")
