"""How transformers reads the kinds of layer and the scaling of rope, whichever runtime the model is for."""

import math

from weightcast.families.family import Fields
from weightcast.families.settings import Settings
from weightcast.formats.common.errors import DamagedError

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_OTHER_SPELLINGS = {"mamba": LINEAR, "attention": FULL}


def pattern(period: int, layers: int, other: str = SLIDING) -> list[str]:
    """`layer_types` with full attention in every `period`-th layer."""
    return [other if (layer + 1) % period else FULL for layer in range(layers)]


def listed_kind(config: Fields, number: int, field: str = "layer_types") -> str | None:
    """The kind of this layer, as transformers 5 spells it. It is None if the config has no such list."""
    if (kinds := config.per_layer(field)) is None:
        return None
    return _OTHER_SPELLINGS.get(kind := str(kinds[number]), kind)


def yarn_attention(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(factor)


def longrope_attention(factor: float, original: int) -> float:
    return math.sqrt(1 + math.log(factor) / math.log(original)) if factor > 1 and original > 1 else 1.0


def ensure_base_not_lost(newer: Settings, base: float) -> None:
    """Model cards say to add `rope_scaling`. In a config of version 5, transformers then forgets the model's base."""
    if not math.isclose(newer.real("rope_theta", base), base, rel_tol=1e-6):
        raise DamagedError(
            f"{newer.describe('rope_theta')}, but its 'rope_scaling' replaces that section and gives {base:g}",
            "Move the fields of 'rope_scaling' into 'rope_parameters', and remove it.",
        )
