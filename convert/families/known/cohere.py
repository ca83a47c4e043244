"""Cohere 2. Attention and the feed-forward network share one norm, and only the layers with a window have rope."""

from collections.abc import Iterator, Sequence

from weightcast.families import parts
from weightcast.families.family import Fields, Folding, Spec
from weightcast.runtimes.llama_cpp.keys import SILU, Architecture
from weightcast.runtimes.llama_cpp.settings.attention import HeadsFillWidth, SlidingLayers
from weightcast.runtimes.llama_cpp.settings.rope import Rope
from weightcast.runtimes.mlx.record import MlxLayout
from weightcast.runtimes.mlx.steps import MlxLayers, MlxRope, heads_fill_width


def _layer(config: Fields, number: int) -> Iterator[Spec]:
    norm, outward, _ = parts.frame(config)
    inputs = parts.queries_keys_values(config)
    yield from (norm, *inputs, outward, *parts.mlp(config))
    yield from map(parts.bias, [*inputs, outward] if config.get("attention_bias") else ())


_ASSUMED: dict[str, Sequence[object]] = {**SILU, "attention_bias": [False, None], "tie_word_embeddings": [True]}
# Cohere's configs spell out what transformers takes for granted.
_ASSUMED |= {"position_embedding_type": ["rope_gptj"], "order_of_interleaved_layers": ["local_attn_first"]}
_ASSUMED |= {"rotary_pct": [1], "use_gated_activation": [True], "use_parallel_block": [True]}
_ARCHITECTURE = Architecture(
    "cohere2",
    [Rope(["linear"]), SlidingLayers(4, field="sliding_window_pattern", usual_window=4096), HeadsFillWidth()],
    reals={"attention.layer_norm_epsilon": "layer_norm_eps", "logit_scale": "logit_scale"},
    assumed=_ASSUMED,
    unused=["layer_switch", "use_embedding_sharing", "use_parallel_embedding"],
)

_MLX_STEPS = (MlxRope(types=()), MlxLayers(4, period_field="sliding_window_pattern"), heads_fill_width)
FAMILIES = (
    parts.DECODER._replace(
        model_type="cohere2",
        model_class="Cohere2ForCausalLM",
        layer=_layer,
        defaults={"vocab_size": 256000, "hidden_size": 8192, "intermediate_size": 22528, "num_hidden_layers": 40}
        | {"num_attention_heads": 64, "max_position_embeddings": 8192, "sliding_window": 4096, "rope_theta": 1e4}
        | {"layer_norm_eps": 1e-5, "logit_scale": 0.0625, "tie_word_embeddings": True},
        folding=Folding({"input_layernorm": ["self_attn", "mlp"]}),
        layouts=[_ARCHITECTURE, MlxLayout(_MLX_STEPS, reads={"attention_bias": False})],
    ),
)
