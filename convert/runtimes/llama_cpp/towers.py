"""What a family tells llama.cpp's runtime of its vision tower, which becomes a file of its own.

A tower is described as a language model is, by a `Family` and an `Architecture`. Its fields are those of the
`vision_config`, with `TEXT_WIDTH` and the tower's `shared` fields beside them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from weightcast.families.family import COMPUTED, Family, Fields
from weightcast.families.settings import Settings
from weightcast.runtimes.llama_cpp.keys import Architecture, computes_otherwise

# The purposes, in a family's `ignored`, of the tensors that its towers describe.
VISION, AUDIO = "vision", "audio"
# The field that has the language model's hidden size.
TEXT_WIDTH = "text_config.hidden_size"

TOWER_COUNTS = {
    "projection_dim": TEXT_WIDTH,
    "image_size": "image_size",
    "patch_size": "patch_size",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
}
EPSILON_KEY = "attention.layer_norm_epsilon"
_ROPE_BASE = 10_000.0
# The statistics of CLIP's training pictures, which many preprocessors have by default.
CLIP_COLOURS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}

# A tower starts from these two, with its own fields replaced.
ENCODER = Family("", None, lambda config, number: (), lambda config: (), {}, ignored={r"\.position_ids$": COMPUTED})
ENCODER_LAYOUT = Architecture(
    "", [], counts=TOWER_COUNTS, reals={EPSILON_KEY: "layer_norm_eps"}, assumed={"num_channels": [3]}
)


class Tower(NamedTuple):
    """A record in a family's `layouts`."""

    # Its `model_type` is a name for messages. `spellings` see the checkpoint's whole names.
    family: Family
    # Its `name` is llama.cpp's projector type. Names in a layer get `v.blk.N.` before them, and the others are whole.
    layout: Architecture
    # The model types in the `vision_config` that mean this tower. A config that names none always does.
    model_types: Sequence[str]
    # The fields at the top of the config that belong to the tower, or of `text_config.`, with their defaults.
    shared: Mapping[str, Any] = {}
    # The field that names the layers' activation, where llama.cpp takes that from the file.
    activation: str | None = "hidden_act"
    # The defaults of transformers' image processor.
    preprocessor: Mapping[str, Any] = {"image_mean": 0.5, "image_std": 0.5}
    # Further keys, without `clip.vision.`, from the fields and the preprocessor's settings. It may also refuse those.
    keys: Callable[[Fields, Settings], Mapping[str, Any]] = lambda config, preprocessor: {}
    # Refuses the fields of a language model that llama.cpp would compute rightly for text alone.
    check_text: Callable[[Fields], None] = lambda config: None
    # The tensors that are rows of the language model's embedding, each with its token.
    token_rows: Mapping[str, str] = {}
    # A tower for sound that goes into the same file. It has `audio_config`, `a.blk.N.` and `clip.audio.` instead.
    audio: "Tower | None" = None


def ensure_plain_rope(config: Fields, base: float = _ROPE_BASE) -> None:
    """llama.cpp has no keys for the rope of a tower."""
    rope = config.within("rope_parameters")
    for settings in (config, rope):
        if settings.real("rope_theta", base) != base:
            raise computes_otherwise(settings, "rope_theta", f"always takes {base:g}")
    if rope.get("rope_type") not in (None, "default", "axial"):
        raise computes_otherwise(rope, "rope_type", "never scales a tower's rope")
