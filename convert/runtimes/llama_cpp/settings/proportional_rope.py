"""The step for rope in models whose full and sliding layers each have a section of `rope_parameters`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from weightcast.families.attention import FULL, SLIDING
from weightcast.families.family import Fields
from weightcast.families.settings import Settings
from weightcast.formats.common import limits
from weightcast.formats.gguf.metadata import F32
from weightcast.models.config import CONFIG_NAME
from weightcast.runtimes.llama_cpp.keys import (
    Description,
    Keys,
    ReadVector,
    computes_otherwise,
    not_in_transformers,
    shortest_decimal,
)
from weightcast.runtimes.llama_cpp.settings.rope import DIVISORS, refuse_unread

_BASE_KEYS = {SLIDING: "rope.freq_base_swa", FULL: "rope.freq_base"}
# A frequency that is divided by this no longer rotates anything.
_UNROTATED = 1e30


class ProportionalRope(NamedTuple):
    """Full attention rotates only its highest frequencies. llama.cpp rotates all, each divided by a number."""

    # What transformers takes where a config has no `rope_parameters`.
    usual: Mapping[str, dict[str, Any]]
    # The field that has the size of a head with full attention.
    head_field: str = "head_dim"

    def to_keys(self, fields: Fields, description: Description) -> None:
        if fields.get("rope_scaling"):
            raise computes_otherwise(fields, "rope_scaling", "scales this architecture only by its 'rope_parameters'")
        both = Settings(fields.section("rope_parameters") or self.usual, CONFIG_NAME, "rope_parameters.")
        for kind, key in _BASE_KEYS.items():
            rope = Settings(both.section(kind), CONFIG_NAME, f"rope_parameters.{kind}.")
            description.keys[key] = F32(rope.real("rope_theta"))
            scaling = rope.get("rope_type", "default")
            if scaling not in (known := ("default", "linear", "proportional") if kind == FULL else ("default",)):
                raise computes_otherwise(rope, "rope_type", f"knows only {', '.join(known)} for these layers")
            if kind == FULL:
                description.vectors[DIVISORS] = _divisors(rope, scaling, description.keys["attention.key_length"])
            refuse_unread(rope)
        refuse_unread(both)

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        head = config[self.head_field]
        divisors = read_vector(DIVISORS, head // 2) or ()
        rotated = [each for each in divisors if each < _UNROTATED / 2]
        if len(set(rotated)) != 1 or rotated != list(divisors[: len(rotated)]):
            raise not_in_transformers(keys, "rope.dimension_count")
        ropes = {kind: self.usual[kind] | {"rope_theta": keys.real(key, 1e4)} for kind, key in _BASE_KEYS.items()}
        # transformers rounds down, so a fraction that is a little too small would lose a frequency.
        fractions = ((2 * len(rotated) + spare) / head for spare in (0, 1))
        ropes[FULL]["partial_rotary_factor"] = next(each for each in fractions if each * head // 2 == len(rotated))
        ropes[FULL] |= {"factor": shortest_decimal(rotated[0])} if rotated[0] != 1 else {}
        config["rope_parameters"] = ropes


def _divisors(rope: Settings, scaling: str, head: int) -> list[float]:
    limits.TENSORS.enforce(head)
    fraction = rope.real("partial_rotary_factor", 1.0) if scaling == "proportional" else 1.0
    if not 0 < (rotated := int(fraction * head // 2)) <= head // 2:
        raise rope.invalid("partial_rotary_factor", "a part of the head that has at least two values")
    return [1.0 if scaling == "default" else rope.real("factor", 1.0)] * rotated + [_UNROTATED] * (head // 2 - rotated)
