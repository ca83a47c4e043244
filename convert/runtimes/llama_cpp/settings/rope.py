"""The step for rotary position embeddings, and for the ways of scaling them to longer contexts.

transformers 5 has all of these settings in `rope_parameters`. Version 4 has the base at the top of the config and the
rest in `rope_scaling`. Both versions read that older spelling, so it is the one that the way back writes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from weightcast.families.attention import ensure_base_not_lost, longrope_attention, yarn_attention
from weightcast.families.family import Fields
from weightcast.families.settings import Settings, is_positive_real
from weightcast.formats.common.remarks import note, warning
from weightcast.formats.gguf.metadata import F32, U32
from weightcast.models.config import CONFIG_NAME
from weightcast.runtimes.llama_cpp.keys import (
    Description,
    Keys,
    ReadVector,
    computes_otherwise,
    not_in_transformers,
    shortest_decimal,
)

_BASE, _LOCAL_BASE, _DIMENSIONS = "rope.freq_base", "rope.freq_base_swa", "rope.dimension_count"
_TYPE, FACTOR = "rope.scaling.type", "rope.scaling.factor"
_ORIGINAL_CONTEXT, ATTENTION_FACTOR = "rope.scaling.original_context_length", "rope.scaling.attn_factor"
TRUNCATE_KEY = "rope.scaling.yarn_truncate"
DIVISORS = "rope_freqs.weight"
_LONG_AND_SHORT = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}
_ORIGINAL_FIELD = "original_max_position_embeddings"
# What llama.cpp takes where a file has no key for it.
_USUAL_BASE = 10_000.0
_LARGEST_HEAD = 1 << 16
_YARN_ASSUMED = {"beta_fast": 32, "beta_slow": 1, "extrapolation_factor": 1}
# llama.cpp's script copies these fields of yarn to keys, which llama.cpp ignores in most architectures.
_YARN_KEYS = {
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_ext_factor": "extrapolation_factor",
}
_YARN_ATTENTION_KEY = "rope.scaling.yarn_attn_factor"


@dataclass(frozen=True)
class Rope:
    """A family with rope settings of its own overrides `further_keys` and `further_fields`."""

    # The kinds of scaling that llama.cpp computes rightly in this architecture.
    types: Sequence[str]
    # Older names for them.
    spellings: Mapping[str, str] = field(default_factory=dict)
    # Whether only a part of each head may be rotated.
    may_be_partial: bool = False
    # Whether the layers with a sliding window have a base of their own, and no scaling.
    has_local_base: bool = False
    # The field that has the size of a head, or of its part for rope where that lies apart.
    head_field: str = "head_dim"
    # The further fields of yarn for which llama.cpp reads a key in this architecture.
    yarn_fields: Sequence[str] = ()

    def to_keys(self, fields: Fields, description: Description) -> None:
        newer, older = fields.section("rope_parameters"), fields.section("rope_scaling")
        if self.has_local_base:
            both = Settings(newer, CONFIG_NAME, "rope_parameters.")
            _describe_local_base(both.section("sliding_attention"), fields, description)
            older = {**both.section("full_attention"), **older}
            refuse_unread(both)
        prefix = "rope_scaling." if fields.get("rope_scaling") else "rope_parameters."
        rope = Settings(older if self.has_local_base else older or newer, CONFIG_NAME, prefix)
        description.keys[_BASE] = F32(rope.real("rope_theta", fields.real("rope_theta")))
        if older and not self.has_local_base:
            ensure_base_not_lost(Settings(newer, CONFIG_NAME, "rope_parameters."), description.keys[_BASE])
        description.keys[_DIMENSIONS] = U32(self._dimensions(rope, fields))
        kind, name = _type_of(rope)
        kind = self.spellings.get(kind, kind)
        # A value at the top of the config wins, as it does in transformers.
        own_original = rope.count(_ORIGINAL_FIELD, fields.count("max_position_embeddings"))
        original = fields.count(_ORIGINAL_FIELD, own_original)
        if kind != "default":
            if kind not in self.types:
                raise computes_otherwise(rope, name, f"scales this architecture only by {', '.join(self.types)}")
            _SCALINGS[kind](rope, original, description)
        if kind == "yarn":
            self._further_yarn_keys(rope, description)
        self.further_keys(rope, description)
        refuse_unread(rope)

    def further_keys(self, rope: Settings, description: Description) -> None:
        """`rope` is the config's section for rope, and the description already has the usual keys."""
        if is_yarn(description.keys) and rope.get("truncate") not in (None, True):
            raise computes_otherwise(rope, "truncate", "always takes true")

    def further_fields(self, keys: Keys, config: dict[str, Any]) -> None:
        if keys.get(TRUNCATE_KEY) not in (None, True):
            raise not_in_transformers(keys, TRUNCATE_KEY)

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        config["rope_theta"] = keys.real(_BASE, _USUAL_BASE)
        if self.has_local_base:
            config["rope_local_base_freq"] = keys.real(_LOCAL_BASE, _USUAL_BASE)
        dimensions = keys.count(_DIMENSIONS, config[self.head_field])
        if dimensions != config[self.head_field]:
            if not self.may_be_partial or dimensions > config[self.head_field]:
                raise not_in_transformers(keys, _DIMENSIONS)
            config["partial_rotary_factor"] = dimensions / config[self.head_field]
        scaling = _scaling_in(keys, read_vector, dimensions, config)
        if scaling and scaling.get("rope_type") == "yarn":
            scaling |= self._further_yarn_fields(keys)
        config["rope_scaling"] = scaling
        if self.may_be_partial or (scaling and "long_factor" in scaling):
            # transformers 4 heeds only the value at the top, and its Phi-3 refuses one among the scaling's fields.
            config[_ORIGINAL_FIELD] = keys.count(_ORIGINAL_CONTEXT, config["max_position_embeddings"])
        self.further_fields(keys, config)

    def _further_yarn_keys(self, rope: Settings, description: Description) -> None:
        for key, name in _YARN_KEYS.items():
            if rope.get(name) not in (None, _YARN_ASSUMED[name]):
                if name not in self.yarn_fields:
                    raise computes_otherwise(rope, name, f"always takes {_YARN_ASSUMED[name]}")
                description.keys[key] = F32(rope.real(name))

    def _further_yarn_fields(self, keys: Keys) -> dict[str, Any]:
        # Under this name, transformers ignores the factor just as llama.cpp does.
        found = {"attn_factor": keys.real(_YARN_ATTENTION_KEY)} if keys.get(_YARN_ATTENTION_KEY) else {}
        for key, name in _YARN_KEYS.items():
            if keys.get(key) not in (None, _YARN_ASSUMED[name]):
                if name not in self.yarn_fields:
                    raise not_in_transformers(keys, key)
                found[name] = keys.real(key)
        return found

    def _dimensions(self, rope: Settings, fields: Fields) -> int:
        name = "partial_rotary_factor"
        fraction = rope.real(name, fields.real(name, 1.0))
        if fraction != 1 and not (self.may_be_partial and fraction < 1):
            raise computes_otherwise(rope if rope.get(name) else fields, name, "rotates the whole of each head")
        if fields.count(self.head_field) > _LARGEST_HEAD:
            raise fields.invalid(self.head_field, f"at most {_LARGEST_HEAD:,}")
        dimensions = int(fields.count(self.head_field) * fraction)
        if dimensions % 2 or not dimensions:
            raise computes_otherwise(fields, self.head_field, "rotates an even number of each head's values")
        return dimensions


class PartialRope(Rope):
    """For the families that rotate only a part of each head unless their config says otherwise."""

    def __init__(self, types: Sequence[str]) -> None:
        super().__init__(types, may_be_partial=True)

    def further_fields(self, keys: Keys, config: dict[str, Any]) -> None:
        super().further_fields(keys, config)
        config.setdefault("partial_rotary_factor", 1.0)
        del config[_ORIGINAL_FIELD]


def is_yarn(keys: Mapping[str, Any]) -> bool:
    return keys.get(_TYPE) == "yarn"


def _type_of(rope: Settings) -> tuple[str, str]:
    """Also gives the name of the field that says so."""
    older, newer = rope.get("type"), rope.get("rope_type")
    return str(newer or older or "default"), "rope_type" if newer else "type"


def refuse_unread(rope: Settings) -> None:
    for name, value in rope.unread().items():
        if value is not None:
            raise computes_otherwise(rope, name, "has no such setting")


def _describe_local_base(section: Mapping[str, Any], fields: Fields, description: Description) -> None:
    rope = Settings(section, CONFIG_NAME, "rope_parameters.sliding_attention.")
    description.keys[_LOCAL_BASE] = F32(rope.real("rope_theta", fields.real("rope_local_base_freq")))
    kind, name = _type_of(rope)
    if kind != "default":
        raise computes_otherwise(rope, name, "never scales the layers with a sliding window")
    refuse_unread(rope)


def _linear(rope: Settings, original: int, description: Description) -> None:
    description.keys |= {_TYPE: "linear", FACTOR: F32(rope.real("factor"))}


def _dynamic(rope: Settings, original: int, description: Description) -> None:
    rope.real("factor")
    description.remarks.append(
        warning(
            "dynamic-rope-ignored",
            f"llama.cpp has no 'dynamic' rope scaling, so its results differ from those of transformers beyond "
            f"{description.keys['context_length']:,} tokens.",
        )
    )


def _yarn(rope: Settings, original: int, description: Description) -> None:
    factor = rope.real("factor", description.keys["context_length"] / original)
    if factor < 1:
        raise rope.invalid("factor", "at least 1")
    description.keys |= {_TYPE: "yarn", FACTOR: F32(factor), _ORIGINAL_CONTEXT: U32(original)}
    usual = implied = yarn_attention(factor)
    # This only marks a model that was trained with the scaling.
    rope.get("finetuned")
    if rope.real("attn_factor", 1.0) != 1:
        description.remarks.append(
            warning(
                "rope-factor-ignored",
                f"{rope.describe('attn_factor')}. transformers ignores that, and so will llama.cpp, though vLLM heeds "
                "it.",
            )
        )
    if all([rope.get("mscale"), rope.get("mscale_all_dim")]):
        implied = yarn_attention(factor, rope.real("mscale")) / yarn_attention(factor, rope.real("mscale_all_dim"))
    if (wanted := rope.real("attention_factor", implied)) != usual:
        # llama.cpp multiplies its own factor by this one.
        description.keys[ATTENTION_FACTOR] = F32(wanted / usual)


def _llama3(rope: Settings, original: int, description: Description) -> None:
    low, high = rope.real("low_freq_factor"), rope.real("high_freq_factor")
    if high < low:
        raise rope.invalid("high_freq_factor", "at least the low_freq_factor")
    base, dimensions = description.keys[_BASE], description.keys[_DIMENSIONS]
    description.vectors[DIVISORS] = _llama3_divisors(base, dimensions, rope.real("factor"), original, low, high)


def _llama3_divisors(
    base: float, dimensions: int, factor: float, original: int, low: float = 1.0, high: float = 4.0
) -> list[float]:
    """A frequency that turns fewer than `low` times in the original context is divided by the whole factor."""
    divisors = []
    for index in range(0, dimensions, 2):
        turns = original / (2 * math.pi * base ** (index / dimensions))
        kept = 0.0 if turns <= low else 1.0 if turns >= high else (turns - low) / (high - low)
        divisors.append(1 / ((1 - kept) / factor + kept))
    return divisors


def _longrope(rope: Settings, original: int, description: Description) -> None:
    length, context = description.keys[_DIMENSIONS] // 2, description.keys["context_length"]
    for name, tensor in _LONG_AND_SHORT.items():
        divisors = rope.get(name)
        if not (isinstance(divisors, list) and len(divisors) == length and all(map(is_positive_real, divisors))):
            raise rope.invalid(name, f"a list of {length} positive numbers")
        description.vectors[tensor] = divisors
    implied = longrope_attention(rope.real("factor", context / original), original)
    attention = F32(rope.real("attention_factor", implied))
    description.keys |= {_TYPE: "longrope", _ORIGINAL_CONTEXT: U32(original), ATTENTION_FACTOR: attention}
    if rope.get("long_factor") != rope.get("short_factor") and context > original:
        description.remarks.append(
            note(
                "longrope-by-context",
                f"With 'longrope' scaling, llama.cpp takes the long factors whenever it is run with a context over "
                f"{original:,} tokens, and transformers only once a text is that long. For short texts, run llama.cpp "
                f"with -c {original}.",
            )
        )


_SCALINGS: Mapping[str, Callable[[Settings, int, Description], None]] = {
    "linear": _linear,
    "dynamic": _dynamic,
    "yarn": _yarn,
    "llama3": _llama3,
    "longrope": _longrope,
}


def _scaling_in(keys: Keys, read_vector: ReadVector, dimensions: int, config: dict[str, Any]) -> dict[str, Any] | None:
    context = config["max_position_embeddings"]
    original, attention = keys.count(_ORIGINAL_CONTEXT, context), keys.real(ATTENTION_FACTOR, 1.0)
    # llama.cpp takes a factor of zero for none, and scales linearly unless the file says otherwise.
    factor = next((keys.real(name) for name in (FACTOR, "rope.scale_linear") if keys.get(name)), 1.0)
    kind = keys.get(_TYPE, "linear")
    keys.get("rope.scaling.finetuned")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise not_in_transformers(keys, _TYPE)
    is_scaled = kind != "none" and factor != 1
    lists = {name: read_vector(tensor, dimensions // 2) for name, tensor in _LONG_AND_SHORT.items()}
    divisors = read_vector(DIVISORS, dimensions // 2)
    if is_scaled and (divisors or any(lists.values())):
        raise not_in_transformers(keys, FACTOR)
    if divisors:
        if attention == 1 and (llama3 := _as_llama3(divisors, config["rope_theta"])):
            return llama3
        # With equal lists, longrope divides each frequency by its own number, whatever those are.
        lists = dict.fromkeys(lists, divisors)
    if any(lists.values()):
        factors = {name: [*map(shortest_decimal, each or [1.0] * (dimensions // 2))] for name, each in lists.items()}
        scaling: dict[str, Any] = {"type": "longrope", **factors}
        is_implied = math.isclose(attention, longrope_attention(context / original, original), rel_tol=1e-6)
        return scaling if is_implied else scaling | {"attention_factor": attention}
    if is_scaled and kind == "yarn":
        scaling = {"rope_type": kind, "factor": factor, _ORIGINAL_FIELD: original}
        return scaling if attention == 1 else scaling | {"attention_factor": attention * yarn_attention(factor)}
    if attention != 1:
        raise not_in_transformers(keys, ATTENTION_FACTOR)
    return {"rope_type": "linear", "factor": factor} if is_scaled else None


def _as_llama3(divisors: Sequence[float], base: float) -> dict[str, Any] | None:
    """The file has only the result of this scaling, so the usual settings are tried until one gives it again."""
    factor = shortest_decimal(max(divisors))
    # Llama 4 has no gradual change between the two kinds of frequency.
    for high, original in product((4.0, 1.0), (8192, *(2**power for power in range(4, 21)))):
        expected = _llama3_divisors(base, 2 * len(divisors), factor, original, high=high)
        if all(math.isclose(*pair, rel_tol=1e-5) for pair in zip(divisors, expected, strict=True)):
            frequencies = {"low_freq_factor": 1.0, "high_freq_factor": high}
            return {"rope_type": "llama3", "factor": factor, **frequencies, _ORIGINAL_FIELD: original}
    return None
