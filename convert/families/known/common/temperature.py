"""In Mistral's newer models, a query grows with the number of original contexts that lie before it."""

from weightcast.families.settings import Settings
from weightcast.formats.gguf.metadata import F32, U32
from weightcast.runtimes.llama_cpp.keys import Description, Keys

SCALE, LENGTH = "llama_4_scaling_beta", "original_max_position_embeddings"
_SCALE_KEY = "attention.temperature_scale"


def describe(rope: Settings, description: Description, length_key: str) -> None:
    """`rope` is the config's section for rope. Each architecture has its own key for the original context."""
    # transformers writes this field here too, and reads it only at the top of the config.
    rope.get("max_position_embeddings")
    if rope.get(SCALE):
        description.keys |= {_SCALE_KEY: F32(rope.real(SCALE)), length_key: U32(rope.count(LENGTH))}


def scale_in(keys: Keys) -> float:
    return keys.real(_SCALE_KEY) if keys.get(_SCALE_KEY) else 0.0
