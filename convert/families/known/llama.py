"""Llama, Mistral and Mixtral, which are one architecture to llama.cpp."""

from collections.abc import Iterator
from typing import Any

from weightcast.families import parts
from weightcast.families.family import Fields, Spec
from weightcast.runtimes.llama_cpp.keys import (
    EXPERT_COUNTS,
    MODEL_TYPE_KEY,
    USUAL_COUNTS,
    Architecture,
    Description,
    Keys,
    ReadVector,
)
from weightcast.runtimes.llama_cpp.settings.attention import IgnoredWindow
from weightcast.runtimes.llama_cpp.settings.rope import Rope
from weightcast.runtimes.mlx.record import BIASES, NO_BIAS, MlxLayout
from weightcast.runtimes.mlx.steps import MlxRope, MlxWindow, heads_fill_width

_MIXTRAL_EXPERTS = "block_sparse_moe", ("w1", "w3", "w2")


def llama_layer(config: Fields, number: int) -> Iterator[Spec]:
    frame, inputs, mlp = parts.frame(config), parts.queries_keys_values(config), parts.mlp(config)
    yield from (*frame, *inputs, *mlp)
    yield from map(parts.bias, [*inputs, frame[1]] if config.get("attention_bias") else ())
    yield from map(parts.bias, mlp if config.get("mlp_bias") else ())


def _mixtral_layer(config: Fields, number: int) -> Iterator[Spec]:
    yield from (*parts.frame(config), *parts.queries_keys_values(config))
    yield from parts.experts(config, config.count("intermediate_size"), *_MIXTRAL_EXPERTS)


class _UnevenWidth:
    """transformers refuses a Llama whose width is no multiple of its heads, so such a model must stay a Mistral."""

    def to_keys(self, fields: Fields, description: Description) -> None:
        if fields.count("hidden_size") % fields.count("num_attention_heads"):
            description.recorded[MODEL_TYPE_KEY] = fields.family.language_type

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        config.setdefault("sliding_window", None)


_ARCHITECTURE = Architecture(
    "llama",
    [Rope(["linear", "dynamic", "yarn", "llama3", "longrope"]), IgnoredWindow()],
    rules=lambda config, number: parts.paired_rows(config),
    causal=[True, False],
)
_BIASES = {
    "attention_bias": [f"attn_{name}.bias" for name in ("q", "k", "v", "output")],
    "mlp_bias": [f"ffn_{name}.bias" for name in ("gate", "up", "down")],
}
_DEFAULTS = {**parts.DECODER.defaults, "hidden_act": "silu", "vocab_size": 32000}
_MISTRAL_DEFAULTS = _DEFAULTS | {
    "intermediate_size": 14336,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
}

_MLX = MlxLayout([MlxRope(), MlxWindow(heeds_kinds=True)], wrappers={"mistral3": "mistral"})
FAMILIES = (
    parts.DECODER._replace(
        model_type="llama",
        model_class="LlamaForCausalLM",
        layer=llama_layer,
        defaults=_DEFAULTS | {"intermediate_size": 11008, "max_position_embeddings": 2048},
        folding=parts.folding(),
        layouts=[_ARCHITECTURE._replace(switches=_BIASES), _MLX._replace(reads=BIASES)],
    ),
    # Without a sliding window it computes what Llama does, and comes back from GGUF as that.
    parts.DECODER._replace(
        model_type="mistral",
        model_class="MistralForCausalLM",
        defaults=_MISTRAL_DEFAULTS | {"sliding_window": 4096},
        folding=parts.folding(),
        layouts=[
            _ARCHITECTURE._replace(steps=[_UnevenWidth(), *_ARCHITECTURE.steps]),
            _MLX._replace(assumed={**NO_BIAS, "mlp_bias": [False, None]}),
        ],
    ),
    parts.DECODER._replace(
        model_type="mixtral",
        model_class="MixtralForCausalLM",
        layer=_mixtral_layer,
        defaults=_MISTRAL_DEFAULTS
        | {"num_local_experts": 8, "num_experts_per_tok": 2, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
        aliases=parts.EXPERT_ALIASES,
        spellings={**parts.DECODER.spellings, r"\.mlp\.gate\.": ".block_sparse_moe.gate."},
        in_memory=lambda config: parts.stacked_experts(config.count("intermediate_size"), *_MIXTRAL_EXPERTS),
        folding=parts.folding(network=["block_sparse_moe"]),
        layouts=[
            _ARCHITECTURE._replace(counts=USUAL_COUNTS | EXPERT_COUNTS),
            MlxLayout([MlxRope(types=()), MlxWindow(), heads_fill_width]),
        ],
    ),
)
LLAMA, MISTRAL, _ = FAMILIES
