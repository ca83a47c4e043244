"""Translates between a config and the keys of a GGUF file, and refuses what the other side would compute otherwise."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from weightcast.families.family import Family, Fields
from weightcast.families.settings import shown
from weightcast.formats.common.errors import DamagedError
from weightcast.formats.gguf.metadata import F32, U32
from weightcast.runtimes.llama_cpp.keys import (
    CAUSAL_KEY,
    MODEL_TYPE_KEY,
    Description,
    Keys,
    ReadVector,
    computes_otherwise,
    not_in_transformers,
)
from weightcast.runtimes.llama_cpp.layout import LLAMA_CPP, layout_of
from weightcast.runtimes.llama_cpp.settings.attention import LAYER_TYPES_KEY, WINDOW_KEY
from weightcast.runtimes.strictness import judge_unread


def describe(fields: Fields) -> Description:
    """Whatever has been read of the fields counts as understood, so nothing else may have read them."""
    layout, description = layout_of(fields.family), Description()
    ensure_assumed(fields, {"is_causal": layout.causal, **layout.assumed})
    if not fields.get("is_causal", layout.causal[0]):
        description.keys[CAUSAL_KEY] = False
    for key, name in layout.counts.items():
        if key.startswith("expert_shared") and fields.get(name) == 0:
            raise computes_otherwise(fields, name, "needs a shared expert")
        if key == "expert_count" and fields.get(name) == 0:
            raise computes_otherwise(fields, name, "needs experts in this architecture")
        description.keys[key] = U32(fields.count(name))
    for key, name in layout.reals.items():
        if fields.get(name) is not None or name not in layout.optional:
            description.keys[key] = F32(fields.real(name))
        elif name in fields.family.defaults:
            raise computes_otherwise(fields, name, f"then takes {fields.family.defaults[name]}")
    _ensure_consistent(fields, description.keys)
    for step in layout.steps:
        step.to_keys(fields, description)
    description.remarks += judge_unread(fields, {*layout.unused, *layout.switches}, LLAMA_CPP, computes_otherwise)
    return description


def ensure_assumed(fields: Fields, assumed: Mapping[str, Sequence[Any]]) -> None:
    for name, values in assumed.items():
        if fields.get(name, values[0]) not in values:
            raise computes_otherwise(fields, name, f"always takes {shown(values[0])}")


def config_from(keys: Keys, read_vector: ReadVector, family: Family) -> dict[str, Any]:
    """The fields that the keys decide. `keys` must have the size of the vocabulary, which files may leave out."""
    layout = layout_of(family)
    config: dict[str, Any] = {"architectures": [family.model_class], "model_type": family.model_type}
    config |= {name: values[0] for name, values in layout.assumed.items()}
    if (is_causal := keys.get(CAUSAL_KEY, layout.causal[0])) not in layout.causal:
        raise not_in_transformers(keys, CAUSAL_KEY)
    if is_causal != layout.causal[0]:
        config["is_causal"] = is_causal
    for key, name in layout.counts.items():
        fallback = family.fallbacks.get(name)
        value = keys.count(key, fallback(Fields(config, family)) if fallback else None)
        if config.setdefault(name, value) != value:
            raise not_in_transformers(keys, key)
    for key, name in layout.reals.items():
        is_absent = name in layout.optional and not keys.get(key)
        config[name] = family.defaults.get(name) if is_absent else keys.real(key)
    # This has chosen the family.
    keys.get(MODEL_TYPE_KEY)
    # The steps are undone from the last, so that rope sees the length from before a window limited it.
    for step in reversed(layout.steps):
        step.to_fields(keys, read_vector, config)
    if unknown := [key for key, value in keys.unread().items() if not _says_nothing(key, value, keys)]:
        raise not_in_transformers(keys, unknown[0])
    return config | {alias: config[name] for alias, name in family.aliases.items() if alias == "num_experts"}


def first_difference(one: Description, other: Description) -> str | None:
    """The key or tensor in which two descriptions would make llama.cpp compute differently, if there is one.

    An ignored window counts only if `other` has it, since many files don't record theirs.
    """
    window = (WINDOW_KEY, LAYER_TYPES_KEY) if WINDOW_KEY in other.recorded else ()
    ours, theirs = (
        {**each.keys, **each.vectors, **{key: each.recorded.get(key) for key in window}} for each in (one, other)
    )
    names = [name for name in {**ours, **theirs} if name != "context_length"]
    return next((name for name in names if not are_close(ours.get(name), theirs.get(name))), None)


def are_close(one: Any, other: Any) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(are_close, one, other))
    are_numbers = isinstance(one, float) and isinstance(other, int | float)
    return math.isclose(one, other, rel_tol=1e-5) if are_numbers else one == other


def _ensure_consistent(fields: Fields, keys: Mapping[str, int]) -> None:
    """llama.cpp aborts on these, and transformers can't run them either."""
    heads, counts = keys["attention.head_count"], layout_of(fields.family).counts
    if heads % keys.get("attention.head_count_kv", 1):
        raise fields.invalid(counts["attention.head_count_kv"], f"a divisor of the {heads} heads")
    if keys.keys().isdisjoint(("attention.key_length", "attention.kv_lora_rank")) and keys["embedding_length"] % heads:
        raise fields.invalid(counts["attention.head_count"], "a divisor of the model's width")
    if keys.get("expert_used_count", 0) > keys.get("expert_count", 0):
        raise DamagedError(f"{fields.describe(counts['expert_used_count'])}, which is more than the number of experts")


def _says_nothing(key: str, value: object, keys: Keys) -> bool:
    """Other writers spell out some of what llama.cpp would take anyway."""
    if key == "attention.head_count_kv":
        return bool(value == keys.get("attention.head_count"))
    return key in ("expert_count", "expert_used_count", "expert_shared_feed_forward_length", WINDOW_KEY) and not value
