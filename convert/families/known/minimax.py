"""MiniMax-M2. Its experts have Mixtral's names and a biased router, and one norm spans all heads of a layer."""

from collections.abc import Iterator
from typing import Any

from weightcast.families import parts
from weightcast.families.family import Fields, Spec
from weightcast.families.known.common import routing
from weightcast.families.roles import Kind, Role
from weightcast.runtimes.llama_cpp.keys import (
    EXPERT_COUNTS,
    SILU,
    USUAL_COUNTS,
    Architecture,
    Description,
    Keys,
    ReadVector,
    computes_otherwise,
)
from weightcast.runtimes.llama_cpp.settings.rope import PartialRope
from weightcast.runtimes.mlx.record import Draft, MlxLayout, mlx_differs
from weightcast.runtimes.mlx.steps import MlxRope

_EXPERTS, _BIAS = ("block_sparse_moe", ("w1", "w3", "w2")), "block_sparse_moe.e_score_correction_bias"


def _layer(config: Fields, number: int) -> Iterator[Spec]:
    yield from (*parts.frame(config), *(inputs := parts.queries_keys_values(config)))
    yield from (parts.norm(f"self_attn.{name}_norm", spec.shape[0]) for name, spec in zip("qk", inputs, strict=False))
    yield from parts.experts(config, config.count("intermediate_size"), *_EXPERTS)
    yield Spec(_BIAS, (config.count("num_local_experts"),), Role(Kind.ROUTER))


def _rotated_share(config: Fields) -> float:
    return config.count("rotary_dim", head := config.count("head_dim")) / head


class _MakersFields:
    """The fields that MiniMax's own code and vLLM read."""

    def to_keys(self, fields: Fields, description: Description) -> None:
        # transformers prefers partial_rotary_factor.
        fields.get("rotary_dim")
        if any(kind != 1 for kind in fields.per_layer("attn_type_list", is_lenient=True) or ()):
            raise computes_otherwise(fields, "attn_type_list", "gives every layer full attention")

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        config["rotary_dim"] = keys.count("rope.dimension_count", config["head_dim"])


def _published_fields(config: Fields) -> dict[str, Any]:
    share = config.within("rope_parameters").real("partial_rotary_factor", config.real("partial_rotary_factor"))
    granted = {name: _GRANTED[name][0] for name in ("scoring_func", "use_routing_bias")}
    return {"rotary_dim": int(config.count("head_dim") * share), **granted}


def _rotated_for_mlx(fields: Fields, draft: Draft) -> None:
    fields.get("rotary_dim")
    if any(kind != 1 for kind in fields.per_layer("attn_type_list", is_lenient=True) or ()):
        raise mlx_differs(fields, "attn_type_list", "gives every layer full attention")
    draft.config["rotary_dim"] = int(fields.count("head_dim") * draft.config["partial_rotary_factor"])


_MLX = MlxLayout(
    [MlxRope(types=(), may_be_partial=True), _rotated_for_mlx], wide=("block_sparse_moe.gate",), uncast=(_BIAS,)
)
_SCORING = routing.Scoring(is_implied=lambda keys: False)
# transformers takes these for granted, as llama.cpp does.
_GRANTED: dict[str, list[Any]] = {"scoring_func": ["sigmoid"], "use_routing_bias": [True], "sliding_window": [None]}
_GRANTED |= {"use_qk_norm": [True], "qk_norm_type": ["per_layer"], "shared_intermediate_size": [0, None]}
_GRANTED |= {f"layernorm_{name}_beta": [1.0] for name in ("full_attention", "linear_attention", "mlp")}

FAMILIES = (
    parts.DECODER._replace(
        model_type="minimax_m2",
        model_class="MiniMaxM2ForCausalLM",
        layer=_layer,
        defaults={**parts.DECODER.defaults, "hidden_size": 3072, "intermediate_size": 1536, "num_hidden_layers": 62}
        | {"num_attention_heads": 48, "num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5e6}
        | {"num_local_experts": 256, "num_experts_per_tok": 8, "vocab_size": 200064, "max_position_embeddings": 196608},
        fallbacks={**parts.DECODER.fallbacks, "partial_rotary_factor": _rotated_share},
        aliases=parts.EXPERT_ALIASES,
        spellings={**parts.DECODER.spellings, r"\.mlp\.(?=gate\.|e_score_)": ".block_sparse_moe."},
        in_memory=lambda config: parts.stacked_experts(config.count("intermediate_size"), *_EXPERTS),
        published_fields=_published_fields,
        adopted_code="modeling_minimax_m2.MiniMaxM2ForCausalLM",
        folding=parts.folding(network=["block_sparse_moe"]),
        layouts=[
            Architecture(
                "minimax-m2",
                [PartialRope(["linear", "dynamic", "yarn"]), _MakersFields(), _SCORING],
                counts=USUAL_COUNTS | EXPERT_COUNTS | {"expert_feed_forward_length": "intermediate_size"},
                assumed={**SILU, **_GRANTED},
                unused=["use_mtp", "num_mtp_modules", "mtp_transformer_layers", "mlp_intermediate_size"],
                names={_BIAS: "exp_probs_b.bias"},
                needs_head=True,
            ),
            _MLX,
        ],
    ),
)
