"""Kimi Linear. It has DeepSeek V3's experts and, without rope, its latent attention. Most layers have a delta rule."""

from collections.abc import Iterator
from typing import Any

from weightcast.families import parts
from weightcast.families.attention import FULL, LINEAR, listed_kind
from weightcast.families.family import Fields, Spec
from weightcast.families.known.common import latent_attention, routing
from weightcast.families.roles import Kind, Role
from weightcast.families.rules import NegatedExponential, Rule, Split, Unflatten
from weightcast.families.settings import Settings
from weightcast.formats.gguf.metadata import U32
from weightcast.models.config import CONFIG_NAME
from weightcast.runtimes.llama_cpp.keys import Description, Keys, ReadVector, computes_otherwise
from weightcast.runtimes.llama_cpp.settings import recurrent
from weightcast.runtimes.llama_cpp.settings.recurrent import KEY_HEADS_KEY
from weightcast.runtimes.mlx.record import Draft, MlxLayout
from weightcast.runtimes.mlx.steps import MlxLayers

_SECTION = "linear_attn_config"
# Each size of the mixer in that section, with the field that transformers takes where the section lacks it.
_SIZES = {"num_heads": "linear_num_heads", "head_dim": "linear_head_dim"}
_SIZES |= {"short_conv_kernel_size": "linear_conv_kernel_dim"}
_MOE, _EXPERT_NAMES = "block_sparse_moe", ("w1", "w3", "w2")
_BIAS = f"{_MOE}.gate.e_score_correction_bias"
_CONVOLUTIONS = {name: f"self_attn.{name}_conv1d.weight" for name in "qkv"}
# The spellings of the published config, which Moonshot's own code needs.
_PUBLISHED = {"num_experts": "n_routed_experts", "num_experts_per_token": "num_experts_per_tok"}
_PUBLISHED |= {"num_shared_experts": "n_shared_experts", "num_expert_group": "n_group"}
_PUBLISHED |= {"moe_renormalize": "norm_topk_prob", "moe_router_activation_func": "scoring_func"}
_PUBLISHED |= {"model_max_length": "max_position_embeddings"}
_SPELLINGS = {
    r"\.forget_gate\.": ".",
    r"\.mlp\.(?=gate\.|shared_experts\.|experts\.\d)": f".{_MOE}.",
    rf"\.{_MOE}\.(?=(gate|up|down)_proj\.|experts\.\w+_proj$)": ".mlp.",
}


def _mixer_sizes(config: Fields) -> list[int]:
    section = Settings(config.section(_SECTION), CONFIG_NAME, f"{_SECTION}.")
    return [section.count(name, config.count(field)) for name, field in _SIZES.items()]


def _kind_of_layer(config: Fields, number: int) -> str:
    if kind := listed_kind(config, number):
        return kind
    section = config.section(_SECTION)
    if isinstance(numbers := section.get("kda_layers"), list) and "full_attn_layers" in section:
        # The layers are counted from one there.
        return LINEAR if number + 1 in numbers else FULL
    return FULL if number and not number % 4 else LINEAR


def _mixer(config: Fields) -> Iterator[Spec]:
    hidden, (heads, head, kernel) = config.count("hidden_size"), _mixer_sizes(config)
    inner, role, fused = heads * head, Role(Kind.MIXER), ("q_proj", "k_proj", "v_proj")
    yield from parts.frame(config)[::2]
    yield from (parts.linear(f"self_attn.{name}", inner, hidden, fused=fused) for name in fused)
    yield from (Spec(name, (inner, 1, kernel), role) for name in _CONVOLUTIONS.values())
    # The gates that forget and that let the output through are each a product of two thin matrices.
    for gate in "fg":
        yield parts.linear(f"self_attn.{gate}_a_proj", head, hidden, Kind.MIXER)
        yield parts.linear(f"self_attn.{gate}_b_proj", inner, head, Kind.MIXER)
    yield parts.linear("self_attn.b_proj", heads, hidden, Kind.MIXER)
    yield from (Spec("self_attn.A_log", (1, 1, heads, 1), role), Spec("self_attn.dt_bias", (inner,), role))
    yield from (parts.norm("self_attn.o_norm", head), parts.linear("self_attn.o_proj", hidden, inner))


def _layer(config: Fields, number: int) -> Iterator[Spec]:
    yield from latent_attention.attention(config) if _kind_of_layer(config, number) == FULL else _mixer(config)
    if routing.is_dense(config, number):
        yield from parts.mlp(config)
        return
    inner = config.count("moe_intermediate_size")
    yield from parts.experts(config, inner, _MOE, _EXPERT_NAMES)
    yield Spec(_BIAS, (config.count("n_routed_experts"),), Role(Kind.ROUTER))
    yield from parts.mlp(config, inner * config.count_or_zero("n_shared_experts"), f"{_MOE}.shared_experts")


def _in_memory(config: Fields) -> Iterator[Rule]:
    heads, head, _ = _mixer_sizes(config)
    yield Rule("self_attn.conv1d.weight", list(_CONVOLUTIONS.values()), [Split(0, [heads * head] * 3)])
    yield from parts.stacked_experts(config.count("moe_intermediate_size"), _MOE, _EXPERT_NAMES)


def _rules(config: Fields, number: int | None) -> Iterator[Rule]:
    yield from latent_attention.rules(config, number)
    yield from (Rule(name, f"ssm_conv1d_{part}.weight", [Unflatten(0, 1)]) for part, name in _CONVOLUTIONS.items())
    yield Rule("self_attn.A_log", "ssm_a", [NegatedExponential()])


class _Mixers:
    def to_keys(self, fields: Fields, description: Description) -> None:
        heads, head, kernel = _mixer_sizes(fields)
        section = Settings(fields.section(_SECTION), CONFIG_NAME, f"{_SECTION}.")
        if heads != fields.count("num_attention_heads"):
            raise computes_otherwise(fields, "num_attention_heads", f"also takes that for the mixer's {heads} heads")
        recurrent.ensure_convolves(section, "short_conv_kernel_size")
        recurrent.ensure_convolves(fields, "linear_conv_kernel_dim")
        if unknown := section.unread().keys() - {*_SIZES, "kda_layers", "full_attn_layers"}:
            raise computes_otherwise(section, min(unknown), "has no such setting")
        kinds = recurrent.kinds_of_layers(fields, _kind_of_layer, [LINEAR, FULL])
        recurrent.ensure_both_kinds(kinds, LINEAR)
        recurrent.limit_to_layers(description, KEY_HEADS_KEY, kinds, FULL)
        description.keys |= {"kda.head_dim": U32(head), "ssm.conv_kernel": U32(kernel)}

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        sizes = config["num_attention_heads"], keys.count("kda.head_dim"), keys.count("ssm.conv_kernel")
        layers = list(enumerate(recurrent.layers_having(keys, KEY_HEADS_KEY), 1))
        config[_SECTION] = dict(zip(_SIZES, sizes, strict=True)) | {
            "full_attn_layers": [number for number, has_heads in layers if has_heads],
            "kda_layers": [number for number, has_heads in layers if not has_heads],
        }
        # llama.cpp normalises the experts' weights whatever the file says.
        config["norm_topk_prob"] = True
        config |= {alias: config[name] for alias, name in _PUBLISHED.items()}
        # llama.cpp has no use for these here, and its script takes them from fields that the model does not use.
        keys.get("rope.freq_base")
        keys.replace("attention.value_length", config["kv_lora_rank"])


def _mixer_section(config: Fields) -> dict[str, Any]:
    layers = range(config.count("num_hidden_layers"))
    return dict(zip(_SIZES, _mixer_sizes(config), strict=True)) | {
        name: [number + 1 for number in layers if _kind_of_layer(config, number) == kind]
        for name, kind in (("kda_layers", LINEAR), ("full_attn_layers", FULL))
    }


def _published_fields(config: Fields) -> dict[str, Any]:
    dense = sum(routing.is_dense(config, number) for number in range(config.count("num_hidden_layers")))
    return {_SECTION: _mixer_section(config), "first_k_dense_replace": dense, "mla_use_nope": True}


def _mixers_for_mlx(fields: Fields, draft: Draft) -> None:
    draft.config[_SECTION] = _mixer_section(fields)


_MLX_STEPS = (latent_attention.heads_for_mlx, latent_attention.small_epsilon_for_mlx, routing.routing_for_mlx)
_MLX = MlxLayout(
    [*_MLX_STEPS, MlxLayers(_kind_of_layer, LINEAR), _mixers_for_mlx],
    spellings=_PUBLISHED,
    rules=latent_attention.mlx_rules,
    names={rf"\.{_MOE}(\.gate(?=\.e_score))?\.": ".mlp.", r"_conv1d\.": "_conv.conv."},
    wide=("mlp.gate",),
    uncast=("e_score_correction_bias", "A_log", "dt_bias"),
)
_DEEPSEEK = latent_attention.ARCHITECTURE
_ARCHITECTURE = _DEEPSEEK._replace(
    name="kimi-linear",
    steps=[latent_attention.LatentAttention(), _Mixers(), routing.Routing(), routing.Scoring()],
    assumed={**_DEEPSEEK.assumed, "q_lora_rank": [None], "norm_topk_prob": [True], "rope_interleave": [True]}
    | {"mla_use_nope": [True]},
    unused=[*_DEEPSEEK.unused, "head_dim", "rope_theta", "rope_scaling", "rope_parameters", "use_grouped_topk"],
    names={**_DEEPSEEK.names, _BIAS: "exp_probs_b.bias", "self_attn.dt_bias": "ssm_dt.bias"}
    | {"self_attn.b_proj": "ssm_beta", "self_attn.o_norm": "ssm_norm"}
    | {f"self_attn.{name}_proj": f"ssm_{name}" for name in ("f_a", "f_b", "g_a", "g_b")}
    | {f"{_MOE}.shared_experts.{name}_proj": f"ffn_{name}_shexp" for name in ("gate", "up", "down")},
    rules=_rules,
    ignores_adapters_on=["attn_q", "attn_k", "attn_v", "attn_output", "ssm_beta", "output"],
    needs_head=True,
)

FAMILIES = (
    latent_attention.DECODER._replace(
        model_type="kimi_linear",
        model_class="KimiLinearForCausalLM",
        layer=_layer,
        defaults={**latent_attention.DECODER.defaults, "vocab_size": 163840, "hidden_size": 2304}
        | {"intermediate_size": 9216, "num_hidden_layers": 27, "max_position_embeddings": 1048576}
        | {"qk_nope_head_dim": 128, "v_head_dim": 128, "rms_norm_eps": 1e-5}
        | {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 1024}
        | {"routed_scaling_factor": 2.446, "first_k_dense_replace": 1, "mlp_layer_types": None}
        | dict(zip(_SIZES.values(), (32, 128, 4), strict=True)),
        aliases={**latent_attention.DECODER.aliases, **_PUBLISHED},
        # transformers 5 has other names in memory, and saves a dense layer's network under the name of the experts.
        spellings={**parts.DECODER.spellings, **_SPELLINGS},
        published_spellings=_SPELLINGS,
        published_fields=_published_fields,
        in_memory=_in_memory,
        adopted_code="modeling_kimi.KimiLinearForCausalLM",
        # In its linear attention, the values pass through an activation.
        folding=parts.folding(network=["mlp", _MOE])._replace(has_plain_values=False),
        layouts=[_ARCHITECTURE, _MLX],
    ),
)
