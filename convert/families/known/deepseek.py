"""DeepSeek V3 and R1. Their attention goes through latent vectors, and their routers choose among groups of experts."""

import math
from collections.abc import Iterator
from typing import Any

from weightcast.families import parts
from weightcast.families.family import Fields, Spec
from weightcast.families.roles import Kind, Role
from weightcast.families.rules import From, Inverse, On, Regroup, Rule, Split, Swap, Unflatten
from weightcast.families.settings import Settings
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.gguf.metadata import F32, U32
from weightcast.runtimes.llama_cpp.keys import (
    SILU,
    SINGLE_FILE_REMEDY,
    USUAL_COUNTS,
    USUAL_REALS,
    Architecture,
    Description,
    Keys,
    ReadVector,
    computes_otherwise,
    not_in_transformers,
)
from weightcast.runtimes.llama_cpp.rope import ATTENTION_FACTOR, FACTOR, Rope, is_yarn, yarn_attention

_LATENT, _BIAS = "self_attn.kv_a_proj_with_mqa", "mlp.gate.e_score_correction_bias"
_HEAD_SIZES = "num_attention_heads", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "kv_lora_rank"
_MULTIPLIER_KEY = "rope.scaling.yarn_log_multiplier"
# llama.cpp's number for this gating function.
_SIGMOID = 2
# transformers gives the two latent norms an epsilon of 1e-6, and llama.cpp the config's. Up to here that is far less
# than the rounding of BF16.
_LARGEST_EPSILON = 1e-5


def _attention(config: Fields) -> Iterator[Spec]:
    heads, plain, rotated, value, latent = config.counts(*_HEAD_SIZES)
    hidden, rank = config.count("hidden_size"), config.count_or_zero("q_lora_rank")
    inward = [parts.linear(_LATENT, latent + rotated, hidden)]
    if rank:
        inward.append(parts.linear("self_attn.q_a_proj", rank, hidden))
        inward = [spec._replace(role=Role(Kind.LINEAR, ("q_a_proj", "kv_a_proj_with_mqa"))) for spec in inward]
        yield parts.norm("self_attn.q_a_layernorm", rank)
    yield parts.linear(_queries(config), heads * (plain + rotated), rank or hidden)
    yield parts.norm("self_attn.kv_a_layernorm", latent)
    yield parts.linear("self_attn.kv_b_proj", heads * (plain + value), latent)
    yield from (outer := [*inward, parts.linear("self_attn.o_proj", hidden, heads * value)])
    yield from map(parts.bias, outer if config.get("attention_bias") else ())


def _queries(config: Fields) -> str:
    return "self_attn.q_b_proj" if config.get("q_lora_rank") else "self_attn.q_proj"


def _layer(config: Fields, number: int) -> Iterator[Spec]:
    yield from (parts.norm(f"{name}_layernorm", config.count("hidden_size")) for name in ("input", "post_attention"))
    yield from _attention(config)
    if number < config.count_or_zero("first_k_dense_replace"):
        yield from parts.mlp(config)
        return
    inner = config.count("moe_intermediate_size")
    yield from parts.experts(config, inner)
    yield Spec(_BIAS, (config.count("n_routed_experts"),), Role(Kind.ROUTER))
    yield from parts.mlp(config, inner * config.count_or_zero("n_shared_experts"), "mlp.shared_experts")


def _rules(config: Fields, number: int | None) -> Iterator[Rule]:
    """llama.cpp attends to the latent vector itself, so it applies each head's key matrix to the queries."""
    heads, plain, rotated, value, latent = config.counts(*_HEAD_SIZES)
    by_head = Unflatten(0, heads)
    operations = by_head, Split(1, [plain, value]), On(0, Swap(1, 2))
    yield Rule("self_attn.kv_b_proj.weight", ["attn_k_b.weight", "attn_v_b.weight"], operations)
    if not config.get("rope_interleave"):
        yield Rule(f"{_LATENT}.weight", operations=[From(0, latent, Regroup(0, 2, rotated // 2))])
        interleaved = From(1, plain, Regroup(1, 2, rotated // 2))
        yield Rule(f"{_queries(config)}.weight", operations=[by_head, interleaved, Inverse(by_head)])


class _LatentAttention:
    """To llama.cpp, the latent vector with the rotated part of the key is one head of keys, which all queries share."""

    def to_keys(self, fields: Fields, description: Description) -> None:
        _, plain, rotated, value, latent = fields.counts(*_HEAD_SIZES)
        rank, (layers, tokens) = fields.count_or_zero("q_lora_rank"), fields.counts("num_hidden_layers", "vocab_size")
        if rank and (layers in (26, 27) or (layers, tokens) == (48, 128256)):
            raise computes_otherwise(fields, "q_lora_rank", f"takes a model of {layers} layers for one without that")
        if fields.count("head_dim") != rotated:
            raise fields.invalid("head_dim", "the same as qk_rope_head_dim")
        if fields.real("rms_norm_eps") > _LARGEST_EPSILON:
            raise computes_otherwise(fields, "rms_norm_eps", "also uses that where transformers takes 1e-06")
        # The rules make up for either value.
        fields.get("rope_interleave")
        sizes = {"head_count_kv": 1, "q_lora_rank": rank, "key_length": latent + rotated, "value_length": latent}
        sizes |= {"key_length_mla": plain + rotated, "value_length_mla": value}
        description.keys |= {f"attention.{key}": U32(size) for key, size in sizes.items()}

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        if keys.get("attention.key_length_mla") is None:
            raise UnsupportedError("the file has llama.cpp's older layout of latent attention", SINGLE_FILE_REMEDY)
        rotated, latent = config["qk_rope_head_dim"], config["kv_lora_rank"]
        for key, size in {"head_count_kv": 1, "key_length": latent + rotated, "value_length": latent}.items():
            if keys.count(f"attention.{key}") != size:
                raise not_in_transformers(keys, f"attention.{key}")
        config |= {"head_dim": rotated, "num_key_value_heads": config["num_attention_heads"], "rope_interleave": True}
        config["qk_nope_head_dim"] = keys.count("attention.key_length_mla") - rotated
        config["v_head_dim"] = keys.count("attention.value_length_mla")
        config["q_lora_rank"] = keys.count_or_zero("attention.q_lora_rank") or None


class _Routing:
    def to_keys(self, fields: Fields, description: Description) -> None:
        experts, used, groups, chosen = fields.counts(
            "n_routed_experts", "num_experts_per_tok", "n_group", "topk_group"
        )
        if experts % groups or experts < 2 * groups:
            raise fields.invalid("n_group", "a divisor of the number of experts that leaves two or more in each group")
        if chosen > groups or used > chosen * experts // groups:
            raise fields.invalid("topk_group", f"at most n_group, and enough groups to hold {used} experts")
        if chosen == groups:
            # This is the same choice, and llama.cpp aborts on the other way to say it.
            groups = chosen = 1
        description.keys |= {"expert_group_count": U32(groups), "expert_group_used_count": U32(chosen)}
        description.keys["expert_gating_func"] = U32(_SIGMOID)
        description.keys["expert_weights_norm"] = bool(fields.get("norm_topk_prob"))
        description.keys["leading_dense_block_count"] = U32(fields.count_or_zero("first_k_dense_replace"))

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        if keys.get("expert_gating_func") != _SIGMOID:
            raise UnsupportedError("the file's routers don't use the sigmoid, as V3's do", SINGLE_FILE_REMEDY)
        config["n_group"] = keys.count_or_zero("expert_group_count") or 1
        config["topk_group"] = keys.count_or_zero("expert_group_used_count") or 1
        config["norm_topk_prob"] = bool(keys.get("expert_weights_norm"))
        config["first_k_dense_replace"] = keys.count_or_zero("leading_dense_block_count")
        config["num_nextn_predict_layers"] = 0


class _WholeHeadRope(Rope):
    """Yarn scales the rotated part of each head by one factor, and by mscale_all_dim the whole head by another.

    llama.cpp's factor for the whole head is that for the rotated part, times 1 + multiplier * ln(yarn's factor). With
    a multiplier, the factor for the rotated part is the file's alone, without the usual one of yarn.
    """

    def further_keys(self, rope: Settings, description: Description) -> None:
        super().further_keys(rope, description)
        if not is_yarn(keys := description.keys):
            return
        factor = keys[FACTOR]
        rotated = keys.get(ATTENTION_FACTOR, 1.0) * yarn_attention(factor)
        whole = yarn_attention(factor, rope.real("mscale_all_dim")) if rope.get("mscale_all_dim") else 1.0
        if math.isclose(rotated, whole, rel_tol=1e-6):
            return
        if factor == 1:
            raise computes_otherwise(rope, "attention_factor", "would scale the whole of each head by that")
        keys[_MULTIPLIER_KEY], keys[ATTENTION_FACTOR] = F32((whole / rotated - 1) / math.log(factor)), F32(rotated)
        if math.isclose(rotated, 1, rel_tol=1e-6):
            del keys[ATTENTION_FACTOR]

    def further_fields(self, keys: Keys, config: dict[str, Any]) -> None:
        super().further_fields(keys, config)
        if not (scaling := config["rope_scaling"]):
            return
        multiplier, factor = keys.get(_MULTIPLIER_KEY) or 0.0, scaling.get("factor", 1)
        if scaling.get("rope_type") != "yarn" or factor < 1 or not isinstance(multiplier, float):
            raise not_in_transformers(keys, FACTOR)
        rotated = keys.real(ATTENTION_FACTOR, 1.0) * (1 if multiplier else yarn_attention(factor))
        whole = rotated * (1 + multiplier * math.log(factor))
        strength = round((whole - 1) / (yarn_attention(factor) - 1), 5) or 0
        scaling |= {"mscale": strength, "mscale_all_dim": strength} if strength else {}
        scaling |= {} if strength and rotated == 1 else {"attention_factor": rotated}


_COUNTS = {key: name for key, name in USUAL_COUNTS.items() if name not in ("head_dim", "num_key_value_heads")}
_COUNTS |= {"expert_count": "n_routed_experts", "expert_used_count": "num_experts_per_tok"}
_COUNTS |= {"expert_feed_forward_length": "moe_intermediate_size", "expert_shared_count": "n_shared_experts"}
_COUNTS |= {"attention.kv_lora_rank": "kv_lora_rank", "rope.dimension_count": "qk_rope_head_dim"}
_ARCHITECTURE = Architecture(
    "deepseek2",
    [_WholeHeadRope(["yarn"]), _LatentAttention(), _Routing()],
    counts=_COUNTS,
    reals=USUAL_REALS | {"expert_weights_scale": "routed_scaling_factor"},
    # transformers takes the last three for granted, and DeepSeek's own code reads them.
    assumed={
        **SILU,
        "attention_bias": [False, None],
        "scoring_func": ["sigmoid"],
        "topk_method": ["noaux_tc"],
        "moe_layer_freq": [1],
    },
    unused=["num_key_value_heads", "qk_head_dim", "num_nextn_predict_layers", "ep_size", "aux_loss_alpha", "seq_aux"],
    ignores_adapters_on=["attn_q", "output"],
    names={_LATENT: "attn_kv_a_mqa", _BIAS: "exp_probs_b.bias"}
    | {"self_attn.q_a_proj": "attn_q_a", "self_attn.q_b_proj": "attn_q_b"}
    | {"self_attn.q_a_layernorm": "attn_q_a_norm", "self_attn.kv_a_layernorm": "attn_kv_a_norm"},
    rules=_rules,
)

FAMILIES = (
    parts.DECODER._replace(
        model_type="deepseek_v3",
        model_class="DeepseekV3ForCausalLM",
        layer=_layer,
        defaults={**parts.DECODER.defaults, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61}
        | {"vocab_size": 129280, "max_position_embeddings": 4096, "num_attention_heads": 128, "rope_interleave": True}
        | {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
        | {"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
        | {"moe_intermediate_size": 2048, "first_k_dense_replace": 3}
        | {"norm_topk_prob": True, "routed_scaling_factor": 2.5},
        fallbacks={"head_dim": lambda config: config.count("qk_rope_head_dim")},
        aliases={"num_local_experts": "n_routed_experts", "num_mtp_layers": "num_nextn_predict_layers"},
        speculative_mark="eh_proj.weight",
        in_memory=parts.stacks_of_experts,
        adopted_code="modeling_deepseek.DeepseekV3ForCausalLM",
        layouts=[_ARCHITECTURE],
    ),
)
