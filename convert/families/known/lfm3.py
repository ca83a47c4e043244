"""LFM3. It has LFM2's convolutions, and attention that is gated and by turns full and sliding."""

from collections.abc import Iterator
from typing import Any

from weightcast.families import parts
from weightcast.families.attention import FULL, SLIDING, listed_kind
from weightcast.families.family import Fields, Spec
from weightcast.families.known import lfm2
from weightcast.families.known.lfm2 import CONVOLUTION
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.gguf.metadata import U32, Array
from weightcast.models.config import CONFIG_NAME
from weightcast.runtimes.llama_cpp.keys import Description, Keys, ReadVector, computes_otherwise, not_in_transformers
from weightcast.runtimes.llama_cpp.settings import recurrent
from weightcast.runtimes.llama_cpp.settings.attention import PERIOD_KEY, WINDOW_KEY
from weightcast.runtimes.llama_cpp.settings.proportional_rope import ProportionalRope
from weightcast.runtimes.llama_cpp.settings.recurrent import KEY_HEADS_KEY

_USUAL_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
}
_LATER_NORMS = {"post_operator_norm": "post_attention_norm", "post_ffn_norm": "post_ffw_norm"}
# transformers 5 has this name in memory.
_IN_MEMORY = {r"\.self_attn\.g_proj\.": ".self_attn.gate_proj."}


def _kind_of_layer(config: Fields, number: int) -> str:
    return listed_kind(config, number) or (CONVOLUTION if number % 2 or not number else FULL if number % 4 else SLIDING)


def _layer(config: Fields, number: int) -> Iterator[Spec]:
    hidden, heads = config.counts("hidden_size", "num_attention_heads")
    norms = ["operator_norm", "ffn_norm", *(_LATER_NORMS if config.get("use_sandwich_norm") else ())]
    yield from (*(parts.norm(name, hidden) for name in norms), *parts.mlp(config, None, *lfm2.NETWORK))
    if _kind_of_layer(config, number) == CONVOLUTION:
        yield from lfm2.convolution(config)
        return
    matrices = [*parts.queries_keys_values(config), parts.frame(config)[1]]
    yield from (
        *matrices,
        *parts.head_norms(config),
        *map(parts.bias, matrices if config.get("attention_bias") else ()),
    )
    if config.get("use_attention_gate"):
        yield parts.linear("self_attn.gate_proj", heads, hidden, fused=("gate_proj", "up_proj"))


class _Layers:
    def to_keys(self, fields: Fields, description: Description) -> None:
        _ensure_rope_is_clear(fields.section("rope_parameters").get(FULL))
        recurrent.ensure_convolves(fields, "conv_L_cache")
        kinds = recurrent.kinds_of_layers(fields, _kind_of_layer, [CONVOLUTION, FULL, SLIDING])
        if len(set(kinds)) < 3:
            raise computes_otherwise(fields, "layer_types", "needs layers of all three kinds in this architecture")
        recurrent.limit_to_layers(description, KEY_HEADS_KEY, kinds, FULL, SLIDING)
        description.keys[PERIOD_KEY] = Array(bool, [kind == SLIDING for kind in kinds])
        description.keys["rope.dimension_count"] = U32(fields.count("head_dim"))

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        if keys.count("rope.dimension_count", config["head_dim"]) != config["head_dim"]:
            raise not_in_transformers(keys, "rope.dimension_count")
        layers = zip(*(recurrent.layers_having(keys, key) for key in (KEY_HEADS_KEY, PERIOD_KEY)), strict=True)
        config["layer_types"] = [(SLIDING if slides else FULL) if heads else CONVOLUTION for heads, slides in layers]


def _ensure_rope_is_clear(rope: object) -> None:
    """Liquid's own code heeds a fraction under the default kind of rope, and transformers ignores it."""
    if isinstance(rope, dict) and rope.get("rope_type", "default") == "default" and "partial_rotary_factor" in rope:
        raise UnsupportedError(
            f"{CONFIG_NAME} gives full attention a 'partial_rotary_factor' under the default 'rope_type', which "
            "Liquid's models are trained with but transformers ignores",
            "Set that 'rope_type' to \"proportional\". If transformers trained the model with this very config, also "
            "set the factor to 1.",
        )


_ARCHITECTURE = lfm2.ARCHITECTURE._replace(
    name="lfm3",
    steps=[_Layers(), ProportionalRope(_USUAL_ROPE)],
    counts={**lfm2.ARCHITECTURE.counts, WINDOW_KEY: "sliding_window"},
    assumed={"conv_bias": [False, None], "attention_bias": [False, None], "use_attention_gate": [True]},
    unused=[],
    switches={"use_sandwich_norm": [f"{name}.weight" for name in _LATER_NORMS.values()]},
    names={**lfm2.ARCHITECTURE.names, **_LATER_NORMS}
    | {"model.embedding_norm": "output_norm", "self_attn.gate_proj": "attn_gate"},
)

FAMILIES = (
    lfm2.DENSE._replace(
        model_type="lfm3",
        model_class="Lfm3ForCausalLM",
        layer=_layer,
        defaults={"vocab_size": 128000, "hidden_size": 2048, "intermediate_size": 7680, "num_hidden_layers": 24}
        | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 128000}
        | {"norm_eps": 1e-5, "conv_L_cache": 7, "sliding_window": 256, "tie_word_embeddings": True}
        | {"use_sandwich_norm": True, "use_attention_gate": True},
        aliases={"rms_norm_eps": "norm_eps"},
        spellings={**lfm2.DENSE.spellings, **_IN_MEMORY},
        published_fields=parts.DECODER.published_fields,
        published_spellings=_IN_MEMORY,
        adopted_code=None,
        layouts=[_ARCHITECTURE],
    ),
)
