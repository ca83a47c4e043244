"""LFM2, dense and with experts. Most of its layers have a short, gated convolution in place of attention."""

from collections.abc import Iterator
from typing import Any

from weightcast.families import parts
from weightcast.families.attention import FULL, listed_kind
from weightcast.families.family import EXPERT, Fields, Folding, Spec
from weightcast.families.known.common import routing
from weightcast.families.roles import Kind, Role
from weightcast.families.rules import Inverse, Multiply, Rule, Unflatten
from weightcast.formats.common import limits
from weightcast.formats.gguf.metadata import U32
from weightcast.runtimes.llama_cpp.keys import (
    USUAL_COUNTS,
    Architecture,
    Description,
    Keys,
    ReadVector,
)
from weightcast.runtimes.llama_cpp.settings import recurrent
from weightcast.runtimes.llama_cpp.settings.attention import HeadsFillWidth
from weightcast.runtimes.llama_cpp.settings.recurrent import KEY_HEADS_KEY
from weightcast.runtimes.llama_cpp.settings.rope import Rope
from weightcast.runtimes.mlx.record import Draft, MlxLayout
from weightcast.runtimes.mlx.steps import MlxLayers, MlxRope, heads_fill_width

CONVOLUTION = "conv"
NETWORK = "feed_forward", ("w1", "w3", "w2")
_EXPERT_BIAS, _EXPERT_BIAS_IN_GGUF = "feed_forward.expert_bias", "exp_probs_b.bias"


def _kind_of_layer(config: Fields, number: int) -> str:
    if kind := listed_kind(config, number):
        return kind
    if not isinstance(numbers := config.get("full_attn_idxs"), list | None):
        raise config.invalid("full_attn_idxs", "a list of layers' numbers")
    return FULL if numbers is None or number in numbers else CONVOLUTION


def convolution(config: Fields) -> list[Spec]:
    hidden = config.count("hidden_size")
    weights = [
        parts.linear("conv.in_proj", 3 * hidden, hidden, Kind.MIXER),
        Spec("conv.conv.weight", (hidden, 1, config.count("conv_L_cache")), Role(Kind.MIXER)),
        parts.linear("conv.out_proj", hidden, hidden, Kind.MIXER),
    ]
    return [*weights, *map(parts.bias, weights if config.get("conv_bias") else ())]


def _operator(config: Fields, number: int) -> Iterator[Spec]:
    """The convolution or the attention of a layer, and the layer's two norms."""
    hidden, heads, head = config.counts("hidden_size", "num_attention_heads", "head_dim")
    yield from (parts.norm(name, hidden) for name in ("operator_norm", "ffn_norm"))
    if _kind_of_layer(config, number) == CONVOLUTION:
        yield from convolution(config)
    else:
        yield from parts.queries_keys_values(config)
        yield from (parts.norm(f"self_attn.{name}_layernorm", head) for name in "qk")
        yield parts.linear("self_attn.out_proj", hidden, heads * head)


def _dense_width(config: Fields) -> int:
    """The config may give the width that an ungated network would have, and say how to work out the true one."""
    width = config.count("block_ff_dim", config.count("intermediate_size"))
    if not config.get("block_auto_adjust_ff_dim"):
        return width
    width = 2 * width // 3
    if config.get("block_ffn_dim_multiplier") is None:
        return width
    width, step = int(config.real("block_ffn_dim_multiplier") * width), config.count("block_multiple_of")
    return -(-width // step) * step


def _dense_layer(config: Fields, number: int) -> list[Spec]:
    return [*_operator(config, number), *parts.mlp(config, _dense_width(config), *NETWORK)]


def _layer_with_experts(config: Fields, number: int) -> Iterator[Spec]:
    yield from _operator(config, number)
    if number < config.count_or_zero("num_dense_layers"):
        yield from parts.mlp(config, None, *NETWORK)
        return
    yield from parts.experts(config, config.count("moe_intermediate_size"), *NETWORK)
    if config.get("use_expert_bias"):
        yield Spec(_EXPERT_BIAS, (config.count("num_experts"),), Role(Kind.ROUTER))


def _outer(config: Fields) -> list[Spec]:
    embedding, _, head = parts.embedding_and_head(config)
    return [embedding, parts.norm("model.embedding_norm", config.count("hidden_size")), head]


def _rules(config: Fields, number: int | None) -> Iterator[Rule]:
    yield Rule("conv.conv.weight", operations=[Inverse(Unflatten(1, 1))])
    # llama.cpp has no key for this factor here.
    factor = config.real("routed_scaling_factor", 1.0)
    yield Rule(f"feed_forward.experts.{EXPERT}.w2.weight", operations=[Multiply(factor)])


class _Convolutions:
    def to_keys(self, fields: Fields, description: Description) -> None:
        recurrent.ensure_convolves(fields, "conv_L_cache")
        # transformers 4 prefers this spelling of the base, and transformers 5 ignores it.
        if fields.real("theta", base := description.keys["rope.freq_base"]) != base:
            raise fields.invalid("theta", "the same as rope_theta")
        kinds = recurrent.kinds_of_layers(fields, _kind_of_layer, [CONVOLUTION, FULL])
        recurrent.ensure_both_kinds(kinds, CONVOLUTION)
        recurrent.limit_to_layers(description, KEY_HEADS_KEY, kinds, FULL)

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        layers = recurrent.layers_having(keys, KEY_HEADS_KEY)
        config["layer_types"] = [FULL if has_heads else CONVOLUTION for has_heads in layers]


class _DenseWidth:
    def to_keys(self, fields: Fields, description: Description) -> None:
        if not 0 < (width := _dense_width(fields)) < 2**32:
            raise fields.invalid("block_ffn_dim_multiplier", "a factor that leaves the network a width")
        description.keys["feed_forward_length"] = U32(width)

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        config["block_auto_adjust_ff_dim"] = False


class _Experts:
    def to_keys(self, fields: Fields, description: Description) -> None:
        fields.real("routed_scaling_factor")
        layers, experts = fields.counts("num_hidden_layers", "num_experts")
        dense = description.keys["leading_dense_block_count"] = U32(fields.count_or_zero("num_dense_layers"))
        if not fields.get("use_expert_bias"):
            # llama.cpp needs these, and zeros leave the choice as it is.
            limits.TENSORS.enforce(experts)
            zeros = [0.0] * experts
            description.vectors |= {f"blk.{number}.{_EXPERT_BIAS_IN_GGUF}": zeros for number in range(dense, layers)}

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        config["num_dense_layers"] = keys.count_or_zero("leading_dense_block_count")
        config |= {"use_expert_bias": True, "routed_scaling_factor": 1.0}


def _published_fields(config: Fields) -> dict[str, Any]:
    return dict.fromkeys(("block_dim", "conv_dim"), config.count("hidden_size"))


def _width_for_mlx(fields: Fields, draft: Draft) -> None:
    width = _dense_width(fields)
    draft.config.update(block_auto_adjust_ff_dim=False, block_ff_dim=width, intermediate_size=width)
    draft.config["block_dim"] = fields.count("hidden_size")


def _attention_for_mlx(fields: Fields, draft: Draft) -> None:
    if fields.real("theta", base := draft.config["rope_theta"]) != base:
        raise fields.invalid("theta", "the same as rope_theta")
    draft.config["full_attn_idxs"] = [number for number, kind in enumerate(draft.config["layer_types"]) if kind == FULL]


_MLX_STEPS = (MlxRope(types=()), heads_fill_width, MlxLayers(_kind_of_layer, CONVOLUTION), _attention_for_mlx)
_MLX = MlxLayout([*_MLX_STEPS, _width_for_mlx], reads={"conv_bias": False}, assumed={"tie_word_embeddings": [True]})
_STEPS = Rope(["linear", "dynamic", "yarn"]), HeadsFillWidth(), _Convolutions()
_PARTS = dict(zip(NETWORK[1], ("gate", "up", "down"), strict=True))
ARCHITECTURE = Architecture(
    "lfm2",
    [*_STEPS, _DenseWidth()],
    counts=USUAL_COUNTS | {"shortconv.l_cache": "conv_L_cache"},
    reals={"attention.layer_norm_rms_epsilon": "norm_eps"},
    # transformers takes the last two for granted.
    assumed={"conv_bias": [False, None], "block_use_swiglu": [True], "use_pos_enc": [True]},
    # The published configs repeat some sizes, and say how training began.
    unused=[
        *("block_dim", "conv_dim", "conv_dim_out", "num_heads", "block_norm_eps", "full_attn_idxs"),
        *("block_ffn_dim_multiplier", "block_multiple_of", "block_mlp_init_scale", "block_out_init_scale"),
        *("block_use_xavier_init", "conv_use_xavier_init"),
    ],
    names={"model.embedding_norm": "token_embd_norm", "operator_norm": "attn_norm", "ffn_norm": "ffn_norm"}
    | {"self_attn.out_proj": "attn_output", "feed_forward.gate": "ffn_gate_inp", _EXPERT_BIAS: _EXPERT_BIAS_IN_GGUF}
    | {f"self_attn.{name}_layernorm": f"attn_{name}_norm" for name in "qk"}
    | {f"conv.{name}": f"shortconv.{name}" for name in ("in_proj", "conv", "out_proj")}
    | {f"feed_forward.{name}": f"ffn_{part}" for name, part in _PARTS.items()}
    | {f"feed_forward.experts.{EXPERT}.{name}": f"ffn_{part}_exps" for name, part in _PARTS.items()},
    rules=_rules,
)
_MLX_WITH_EXPERTS = _MLX._replace(
    steps=_MLX_STEPS,
    reads={**_MLX.reads, "norm_topk_prob": True},
    names={rf"\.{name}\.": f".{part}_proj." for name, part in _PARTS.items()},
    wide=("feed_forward.gate",),
    uncast=(_EXPERT_BIAS,),
)
_DEFAULTS = {"vocab_size": 65536, "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
_DEFAULTS |= {"max_position_embeddings": 128000, "conv_L_cache": 3, "tie_word_embeddings": True}
DENSE = parts.DECODER._replace(
    model_type="lfm2",
    model_class="Lfm2ForCausalLM",
    layer=_dense_layer,
    outer=_outer,
    defaults={**_DEFAULTS, "hidden_size": 2560, "intermediate_size": 12288, "norm_eps": 1e-5, "rope_theta": 1e6}
    | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256},
    aliases={"tie_embedding": "tie_word_embeddings"},
    spellings={r"^(?=(embed_tokens|layers|embedding_norm)\.)": "model."},
    published_fields=_published_fields,
    adopted_code="modeling_lfm2.LFM2ForCausalLM",
    folding=Folding({"operator_norm": ["self_attn", "conv"], "ffn_norm": ["feed_forward"]}),
    layouts=[ARCHITECTURE, _MLX],
)
_WITH_EXPERTS = DENSE._replace(
    model_type="lfm2_moe",
    model_class="Lfm2MoeForCausalLM",
    layer=_layer_with_experts,
    defaults={**_DEFAULTS, "hidden_size": 2048, "intermediate_size": 7168, "norm_eps": 1e-5, "rope_theta": 1e6}
    | {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1792, "num_dense_layers": 2}
    | {"use_expert_bias": True, "routed_scaling_factor": 1.0},
    aliases={**DENSE.aliases, "num_local_experts": "num_experts"},
    in_memory=lambda config: parts.stacked_experts(config.count("moe_intermediate_size"), *NETWORK, "feed_forward"),
    published_fields=parts.DECODER.published_fields,
    adopted_code="modeling_lfm2_moe.Lfm2MoeForCausalLM",
    layouts=[
        ARCHITECTURE._replace(
            name="lfm2moe",
            steps=[*_STEPS, _Experts(), routing.Scoring()],
            counts={**ARCHITECTURE.counts, "expert_count": "num_experts", "expert_used_count": "num_experts_per_tok"}
            | {"expert_feed_forward_length": "moe_intermediate_size"},
            assumed={**ARCHITECTURE.assumed, "norm_topk_prob": [True]},
        ),
        _MLX_WITH_EXPERTS,
    ],
)

FAMILIES = (DENSE, _WITH_EXPERTS)
