"""GLM-4, and those with DeepSeek's experts: GLM-4.5 to 4.7, and with its attention too, GLM-4.7-Flash and GLM-5."""

from collections.abc import Iterator
from typing import Any

from weightcast.families import parts
from weightcast.families.family import Block, Fields, Spec
from weightcast.families.known.common import latent_attention, routing
from weightcast.formats.common import limits
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.gguf.metadata import U32, Array
from weightcast.runtimes.llama_cpp.keys import (
    MODEL_TYPE_KEY,
    USUAL_COUNTS,
    USUAL_REALS,
    Architecture,
    Description,
    Fillers,
    Keys,
    ReadVector,
)
from weightcast.runtimes.llama_cpp.settings.attention import FULL_LENGTH_KEY
from weightcast.runtimes.llama_cpp.settings.rope import PartialRope
from weightcast.runtimes.mlx.record import Draft, MlxLayout, mlx_differs
from weightcast.runtimes.mlx.steps import MlxRope

_INDEXERS_KEY = "attention.indexer.types"
# From this length on, llama.cpp takes a file that doesn't list its indexers for GLM-5.2.
_SHARING_CONTEXT = 1 << 20


def _attention(config: Fields) -> Iterator[Spec]:
    yield from (*parts.frame(config), *(inputs := parts.queries_keys_values(config)))
    yield from map(parts.bias, inputs if config.get("attention_bias") else ())


def _dense_layer(config: Fields, number: int) -> Iterator[Spec]:
    hidden, inner = config.counts("hidden_size", "intermediate_size")
    yield from _attention(config)
    yield from (parts.norm(f"post_{name}_layernorm", hidden) for name in ("self_attn", "mlp"))
    yield parts.linear("mlp.gate_up_proj", 2 * inner, hidden)
    yield parts.linear("mlp.down_proj", hidden, inner)


def _normed_attention(config: Fields) -> Iterator[Spec]:
    yield from _attention(config)
    yield from parts.head_norms(config) if config.get("use_qk_norm") else ()


def _indexed_layer(config: Fields, number: int) -> Iterator[Spec]:
    yield from latent_attention.layer(config, number)
    yield from latent_attention.indexer(config) if _has_indexer(config, number) else ()


def _has_indexer(config: Fields, number: int) -> bool:
    """A layer without one attends to the tokens that the last indexer chose. A config can say so in three ways."""
    pattern, period = config.get("index_topk_pattern"), config.count_or_zero("index_topk_freq") or 1
    offset = config.count_or_zero("index_skip_topk_offset")
    if kinds := config.per_layer("indexer_types", is_lenient=True):
        return bool(kinds[number] != "shared")
    if pattern:
        if not isinstance(pattern, str | list) or len(pattern) <= number:
            raise config.invalid("index_topk_pattern", "a text with a letter for each layer")
        return pattern[number] not in ("S", "shared")
    return not max(number - offset + 1, 0) % period


def _idle_indexers(config: Fields) -> Iterator[Block]:
    """Build 9222 of llama.cpp demands an indexer in every layer."""
    for number in range(config.count("num_hidden_layers")):
        if not _has_indexer(config, number):
            yield Block(number, "", list(latent_attention.indexer(config)))


class _IgnoredIndexer:
    """Build 9222 of llama.cpp loads the indexers, and then lets each query attend to the whole text.

    That is right until a text has more tokens than an indexer chooses, so the file offers no longer context.
    """

    def to_keys(self, fields: Fields, description: Description) -> None:
        layers, chosen, length = fields.counts("num_hidden_layers", "index_topk", "max_position_embeddings")
        limits.TENSORS.enforce(layers)
        indexers = [_has_indexer(fields, number) for number in range(layers)]
        if not indexers[0]:
            raise fields.invalid("indexer_types", 'a list that begins with "full"')
        description.keys[_INDEXERS_KEY] = Array(bool, indexers)
        if chosen < length:
            description.recorded |= {"context_length": U32(chosen), FULL_LENGTH_KEY: U32(length)}

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        length, layers = config["max_position_embeddings"], config["num_hidden_layers"]
        usual = [length < _SHARING_CONTEXT or number < 2 or number % 4 == 2 for number in range(layers)]
        indexers = keys.get(_INDEXERS_KEY, usual)
        if not isinstance(indexers, list) or len(indexers) < layers:
            raise keys.invalid(_INDEXERS_KEY, "a list with an entry for each layer")
        config["indexer_types"] = ["full" if each else "shared" for each in indexers[:layers]]
        config["max_position_embeddings"] = max(keys.count(FULL_LENGTH_KEY, length), length)


class _RecordedType:
    """To llama.cpp, GLM-4.7-Flash is DeepSeek V3. A file without this record comes back as that, which is equal."""

    def to_keys(self, fields: Fields, description: Description) -> None:
        description.recorded[MODEL_TYPE_KEY] = fields.family.language_type

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        # transformers heeds only this list here.
        dense, layers = config["first_k_dense_replace"], range(config["num_hidden_layers"])
        config["mlp_layer_types"] = ["dense" if number < dense else "sparse" for number in layers]


def _indexers_for_mlx(fields: Fields, draft: Draft) -> None:
    if not all(_has_indexer(fields, number) for number in range(fields.count("num_hidden_layers"))):
        name = next(each for each in ("indexer_types", "index_topk_pattern", "index_topk_freq") if fields.get(each))
        raise mlx_differs(fields, name, "needs an indexer in every layer")


_MLX_ROPE, _MLX_LATENT = MlxRope(types=(), may_be_partial=True), latent_attention.MLX
_MLX_ROUTED = routing.MLX._replace(
    steps=[_MLX_ROPE, *routing.MLX.steps], reads={"attention_bias": False, "use_qk_norm": False}
)
_ROPE = PartialRope(["linear", "dynamic", "yarn"])
_BIASES = {"attention_bias": [f"attn_{name}.bias" for name in "qkv"]}
# llama.cpp raises the precision of these products, and aborts where an adapter's update has been added to one.
_SUMMED_IN_F32 = ("attn_output", "ffn_down", "ffn_down_shexp")
_ROUTED = Architecture(
    "glm4moe",
    [_ROPE, routing.Routing(), routing.Scoring()],
    ignores_adapters_on=_SUMMED_IN_F32,
    counts=USUAL_COUNTS | routing.COUNTS,
    reals=USUAL_REALS | routing.REALS,
    assumed=routing.ASSUMED,
    unused=routing.UNUSED,
    switches=_BIASES | {"use_qk_norm": ["attn_q_norm.weight", "attn_k_norm.weight"]},
    names={"post_attention_layernorm": "post_attention_norm", **routing.NAMES},
)
_FLASH, _INDEXED = latent_attention.ARCHITECTURE, latent_attention.indexed_architecture("glm-dsa", [], interleaves=True)
_SIZES = {"vocab_size": 151552, "max_position_embeddings": 131072, "partial_rotary_factor": 0.5}
_LATENT_DEFAULTS = {**latent_attention.DECODER.defaults, "vocab_size": 154880, "max_position_embeddings": 202752}
_LATENT_DEFAULTS |= {"qk_nope_head_dim": 192, "v_head_dim": 256, "rms_norm_eps": 1e-5, "mlp_layer_types": None}

FAMILIES = (
    parts.DECODER._replace(
        model_type="glm4",
        model_class="Glm4ForCausalLM",
        layer=_dense_layer,
        defaults={**parts.DECODER.defaults, **_SIZES, "intermediate_size": 13696, "num_hidden_layers": 40}
        | {"num_key_value_heads": 2, "head_dim": 128, "rms_norm_eps": 1.5625e-07, "attention_bias": True},
        folding=parts.folding(),
        layouts=[
            Architecture(
                "glm4",
                [_ROPE],
                switches=_BIASES,
                ignores_adapters_on=_SUMMED_IN_F32,
                names={"post_self_attn_layernorm": "post_attention_norm", "post_mlp_layernorm": "post_ffw_norm"}
                | {"mlp.gate_up_proj": "ffn_up"},
            ),
            MlxLayout([_MLX_ROPE], needs_head=True),
        ],
    ),
    routing.DECODER._replace(
        model_type="glm4_moe",
        model_class="Glm4MoeForCausalLM",
        layer=lambda config, number: [*_normed_attention(config), *routing.feed_forward(config, number)],
        defaults={**routing.DECODER.defaults, **_SIZES, "intermediate_size": 10944, "num_hidden_layers": 46}
        | {"num_attention_heads": 96, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}
        | {"n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408}
        | {"first_k_dense_replace": 1, "routed_scaling_factor": 1.0},
        layouts=[routing.with_speculative_head(_ROUTED, _normed_attention), _MLX_ROUTED],
    ),
    latent_attention.DECODER._replace(
        model_type="glm4_moe_lite",
        model_class="Glm4MoeLiteForCausalLM",
        defaults=_LATENT_DEFAULTS
        | {"hidden_size": 2048, "intermediate_size": 10240, "num_hidden_layers": 47, "num_attention_heads": 20}
        | {"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536, "q_lora_rank": 768}
        | {"first_k_dense_replace": 1, "routed_scaling_factor": 1.8},
        layouts=[
            _FLASH._replace(steps=[_RecordedType(), *_FLASH.steps]),
            _MLX_LATENT._replace(steps=[*_MLX_LATENT.steps, latent_attention.small_epsilon_for_mlx]),
        ],
    ),
    latent_attention.DECODER._replace(
        model_type="glm_moe_dsa",
        published_fields=routing.published_fields,
        model_class="GlmMoeDsaForCausalLM",
        layer=_indexed_layer,
        defaults=_LATENT_DEFAULTS
        | {"hidden_size": 6144, "intermediate_size": 12288, "num_hidden_layers": 78, "num_attention_heads": 64}
        | {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "q_lora_rank": 2048}
        | {"first_k_dense_replace": 3, "routed_scaling_factor": 2.5}
        | {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 32, "index_skip_topk_offset": 2},
        aliases={**routing.DECODER.aliases, "num_experts": "n_routed_experts"},
        layouts=[
            _INDEXED._replace(
                steps=[*_INDEXED.steps, _IgnoredIndexer()],
                unused=[*_INDEXED.unused, "index_share_for_mtp_iteration"],
                fillers=Fillers(_idle_indexers, DType.F16),
            ),
            _MLX_LATENT._replace(steps=[*_MLX_LATENT.steps, _indexers_for_mlx], reads={"attention_bias": False}),
        ],
    ),
)
