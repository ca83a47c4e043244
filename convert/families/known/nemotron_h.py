"""Nemotron-H. Each layer has only one part: a Mamba 2 mixer, attention, an ungated network, or experts."""

from collections.abc import Iterator
from typing import Any

from weightcast.families import parts
from weightcast.families.attention import FULL, LINEAR, listed_kind
from weightcast.families.family import EXPERT, SPECULATIVE, Fields, Folding, Spec
from weightcast.families.known.common import mamba2, routing
from weightcast.families.roles import Kind, Role
from weightcast.families.rules import Rule
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.gguf.metadata import F32, U32
from weightcast.models.config import CONFIG_NAME
from weightcast.runtimes.llama_cpp.keys import (
    NOT_IN_GGUF_REMEDY,
    USUAL_COUNTS,
    Architecture,
    Description,
    Keys,
    ReadVector,
)
from weightcast.runtimes.llama_cpp.settings import recurrent
from weightcast.runtimes.llama_cpp.settings.recurrent import KEY_HEADS_KEY
from weightcast.runtimes.mlx.record import Draft, MlxLayout, mlx_differs
from weightcast.runtimes.mlx.steps import ensure_has_layers

_MIXER = mamba2.Mamba2(
    lambda config: config.count("mamba_num_heads") * config.count("mamba_head_dim"),
    module="mixer",
    heads="mamba_num_heads",
    head="mamba_head_dim",
    groups="n_groups",
    state="ssm_state_size",
    kernel="conv_kernel",
    convolution_bias="use_conv_bias",
    inward_bias="use_bias",
    outward_bias="use_bias",
)
_DENSE, _EXPERTS = "mlp", "moe"
# The published configs have a letter for each layer, and transformers 5 writes a list.
_PATTERN, _LIST = "hybrid_override_pattern", "layers_block_type"
_KINDS = {"M": LINEAR, "*": FULL, "-": _DENSE, "E": _EXPERTS}
_USUAL_PATTERN = "ME*-"
_BIAS = "mixer.gate.e_score_correction_bias"
_WIDTH_KEY = "feed_forward_length"
# Older releases of llama.cpp need the first, and newer ones the second. All prefer the first.
_EPSILON_KEYS = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"


def _layer_count(config: Fields) -> int | None:
    layers = config.get(_LIST) or config.get(_PATTERN)
    return len(layers) if isinstance(layers, list | str) else None


def _kind_of_layer(config: Fields, number: int) -> str:
    if kind := listed_kind(config, number, _LIST):
        return kind
    letters = config.get(_PATTERN, _USUAL_PATTERN)
    if not isinstance(letters, str) or len(letters) != config.count("num_hidden_layers"):
        raise config.invalid(_PATTERN, "a text with a letter for each layer")
    return _KINDS.get(letters[number], letters[number])


def _has_experts(config: Fields) -> bool:
    kinds, letters = config.get(_LIST), config.get(_PATTERN)
    return _EXPERTS in kinds if isinstance(kinds, list) else isinstance(letters, str) and "E" in letters


def _network(module: str, inner: int, width: int) -> list[Spec]:
    inward = parts.linear(f"{module}.up_proj", inner, width, fused=("gate_proj", "up_proj"))
    return [inward, parts.linear(f"{module}.down_proj", width, inner)]


def _experts(config: Fields) -> Iterator[Spec]:
    """The routed experts may work on narrower vectors than the model's."""
    count, hidden, inner = config.counts("n_routed_experts", "hidden_size", "moe_intermediate_size")
    latent = config.count_or_zero("moe_latent_size")
    yield parts.linear("mixer.gate", count, hidden, Kind.ROUTER)
    yield Spec(_BIAS, (count,), Role(Kind.ROUTER))
    for spec in _network(f"mixer.experts.{EXPERT}", inner, latent or hidden):
        yield Spec(spec.name, (count, *spec.shape), spec.role._replace(kind=Kind.EXPERT))
    shared = config.count_or_zero("moe_shared_expert_intermediate_size") or config.count("intermediate_size")
    matrices = _network("mixer.shared_experts", shared, hidden)
    if latent:
        matrices.append(parts.linear("mixer.fc1_latent_proj", latent, hidden, Kind.OTHER))
        matrices.append(parts.linear("mixer.fc2_latent_proj", hidden, latent, Kind.OTHER))
    yield from (*matrices, *map(parts.bias, matrices if config.get("mlp_bias") else ()))


def _layer(config: Fields, number: int) -> Iterator[Spec]:
    hidden, kind = config.count("hidden_size"), _kind_of_layer(config, number)
    yield parts.norm("norm", hidden)
    if kind == LINEAR:
        yield from _MIXER.tensors(config)
    elif kind == FULL:
        for spec in (*parts.queries_keys_values(config), parts.frame(config)[1]):
            yield spec._replace(name=spec.name.replace("self_attn", "mixer"))
    elif kind == _EXPERTS:
        yield from _experts(config)
    elif kind == _DENSE:
        matrices = _network("mixer", config.count("intermediate_size"), hidden)
        yield from (*matrices, *map(parts.bias, matrices if config.get("mlp_bias") else ()))


def _outer(config: Fields) -> Iterator[Spec]:
    modules = "backbone.embeddings", "backbone.norm_f", "lm_head"
    for module, spec in zip(modules, parts.embedding_and_head(config), strict=True):
        yield spec._replace(name=f"{module}.weight")


def _rules(config: Fields, number: int | None) -> Iterator[Rule]:
    yield from _MIXER.rules(config)
    # Nothing is rotated here, but llama.cpp's script has its rows in this order, and adapters must fit either's files.
    yield from parts.paired_rows(config, "mixer")


class _Layers:
    """llama.cpp tells a layer's kind by whether it has key heads, a width for a network, or neither."""

    def to_keys(self, fields: Fields, description: Description) -> None:
        kinds = recurrent.kinds_of_layers(
            fields, _kind_of_layer, _KINDS.values(), _LIST if fields.get(_LIST) else _PATTERN
        )
        if _DENSE in kinds and _EXPERTS in kinds:
            cause = f"by its {CONFIG_NAME}, the model has both plain networks and experts, which llama.cpp can't load"
            raise UnsupportedError(cause, NOT_IN_GGUF_REMEDY)
        recurrent.ensure_both_kinds(kinds, LINEAR)
        recurrent.limit_to_layers(description, KEY_HEADS_KEY, kinds, FULL)
        description.keys[_WIDTH_KEY] = fields.count(
            "moe_intermediate_size" if _EXPERTS in kinds else "intermediate_size"
        )
        recurrent.limit_to_layers(description, _WIDTH_KEY, kinds, _DENSE, _EXPERTS)
        description.keys |= dict.fromkeys(_EPSILON_KEYS, F32(fields.real("layer_norm_epsilon")))

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        has_heads, has_width = (recurrent.layers_having(keys, key) for key in (KEY_HEADS_KEY, _WIDTH_KEY))
        network = "E" if "n_routed_experts" in config else "-"
        layers = zip(has_heads, has_width, strict=True)
        config[_PATTERN] = "".join(network if width else "*" if heads else "M" for heads, width in layers)
        if any(has_width):
            config["intermediate_size"] = keys.count(_WIDTH_KEY)
        config["layer_norm_epsilon"] = keys.real(next(filter(keys.get, _EPSILON_KEYS), _EPSILON_KEYS[0]))
        # llama.cpp's script writes these too, though llama.cpp has no use for them here.
        for key in (*_EPSILON_KEYS, "rope.dimension_count", "rope.freq_base", "rope.scaling.finetuned"):
            keys.get(key)


class _Experts:
    def to_keys(self, fields: Fields, description: Description) -> None:
        # However many shared experts the config counts, there is one network for them.
        description.keys["expert_shared_count"] = U32(1)
        if latent := fields.count_or_zero("moe_latent_size"):
            description.keys["moe_latent_size"] = U32(latent)

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        config["n_shared_experts"] = keys.count("expert_shared_count", 1)
        config["moe_latent_size"] = keys.count_or_zero("moe_latent_size") or None


def _layers_for_mlx(fields: Fields, draft: Draft) -> None:
    kinds = [_kind_of_layer(fields, number) for number in range(fields.count("num_hidden_layers"))]
    letters = {kind: letter for letter, kind in _KINDS.items()}
    if not set(kinds) <= letters.keys():
        raise mlx_differs(fields, _LIST if fields.get(_LIST) else _PATTERN, f"knows only {', '.join(letters)}")
    ensure_has_layers(kinds, FULL, LINEAR)
    draft.config.update({_PATTERN: "".join(letters[kind] for kind in kinds), "n_shared_experts": 1})
    if _EXPERTS in kinds:
        routing.groups_for_mlx(fields, draft)


_MLX = MlxLayout(
    [_layers_for_mlx, _MIXER.for_mlx],
    reads={"mlp_bias": False, "use_bias": False},
    spellings={"mamba_proj_bias": "use_bias"},
    names={r"switch_mlp\.up_proj": "switch_mlp.fc1", r"switch_mlp\.down_proj": "switch_mlp.fc2"},
    needs_head=True,
    dense=("mixer.gate",),
    uncast=(_BIAS, "A_log"),
)
_EXPERT_COUNTS = {"expert_count": "n_routed_experts", "expert_used_count": "num_experts_per_tok"}
_EXPERT_COUNTS |= {"expert_feed_forward_length": "moe_intermediate_size"}
_EXPERT_COUNTS |= {"expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size"}
_ARCHITECTURE = Architecture(
    "nemotron_h",
    [_Layers(), _MIXER],
    counts={key: name for key, name in USUAL_COUNTS.items() if key != _WIDTH_KEY} | _MIXER.counts,
    reals={},
    # transformers takes the last two for granted, and NVIDIA's own code reads them.
    assumed={"mlp_hidden_act": ["relu2"], "mamba_hidden_act": ["silu", "swish"]}
    | {"attention_bias": [False, None], "sliding_window": [None]},
    unused=[
        # How the model is run, and how its training began.
        *("chunk_size", "use_mamba_kernels", "mamba_ssm_cache_dtype", "residual_in_fp32", "moe_shared_expert_overlap"),
        *("rescale_prenorm_residual", "time_step_min", "time_step_max", "time_step_floor"),
        # Neither transformers nor NVIDIA's own code reads these.
        *("expand", "mamba_proj_bias", "mamba_num_groups", "mamba_state_dim", "time_step_rank", "num_query_groups"),
        *("rms_norm_eps", "norm_eps", "rope_theta", "partial_rotary_factor", "n_shared_experts"),
        # These describe parts that the file may lack.
        *(_PATTERN, "intermediate_size", *_EXPERT_COUNTS.values(), "moe_latent_size", "routed_scaling_factor"),
        *("n_group", "topk_group", "norm_topk_prob", "num_nextn_predict_layers", f"mtp_{_PATTERN}", f"mtp_{_LIST}"),
    ],
    switches={"mlp_bias": ["ffn_up.bias", "ffn_down.bias"]},
    names={"backbone.embeddings": "token_embd", "backbone.norm_f": "output_norm", "norm": "attn_norm", **_MIXER.names}
    | {f"mixer.{name}_proj": f"attn_{name}" for name in "qkv"}
    | {"mixer.o_proj": "attn_output", "mixer.gate": "ffn_gate_inp", _BIAS: "exp_probs_b.bias"}
    | {"mixer.fc1_latent_proj": "ffn_latent_down", "mixer.fc2_latent_proj": "ffn_latent_up"}
    | {
        f"mixer.{module}{name}_proj": f"ffn_{name}{ending}"
        for module, ending in (("", ""), (f"experts.{EXPERT}.", "_exps"), ("shared_experts.", "_shexp"))
        for name in ("up", "down")
    },
    rules=_rules,
    suits=lambda config: not _has_experts(config),
)
_WITH_EXPERTS = _ARCHITECTURE._replace(
    name="nemotron_h_moe",
    steps=[*_ARCHITECTURE.steps, routing.Groups(), _Experts()],
    counts={**_ARCHITECTURE.counts, **_EXPERT_COUNTS},
    reals={"expert_weights_scale": "routed_scaling_factor"},
    assumed={**_ARCHITECTURE.assumed, "mlp_bias": [False, None]},
    suits=_has_experts,
)

FAMILIES = (
    parts.DECODER._replace(
        model_type="nemotron_h",
        model_class="NemotronHForCausalLM",
        layer=_layer,
        outer=_outer,
        defaults={"vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 21504, "layer_norm_epsilon": 1e-5}
        | {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096}
        | {"mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128, "conv_kernel": 4}
        | {"use_conv_bias": True, "n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
        | {"moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688}
        | {"tie_word_embeddings": False, "norm_topk_prob": True, "routed_scaling_factor": 1.0},
        fallbacks={**parts.DECODER.fallbacks, "num_hidden_layers": _layer_count},
        aliases={"layer_types": _LIST, "num_local_experts": "n_routed_experts", "attention_head_dim": "head_dim"}
        | {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_conv_bias": "use_conv_bias"}
        | {"mamba_expand": "expand", "mamba_chunk_size": "chunk_size", "mamba_dt_init_floor": "time_step_floor"}
        | {f"mamba_dt_{name}": f"time_step_{name}" for name in ("min", "max", "limit")},
        layer_prefix="backbone.layers.",
        # transformers 5 calls the trunk `model` in memory, and some of its releases save the embedding without the s.
        spellings={r"^(model\.)?(?=(embeddings?|layers|norm_f)\.)": "backbone.", r"\.embedding\.": ".embeddings."},
        ignored={r"^mtp\.": SPECULATIVE},
        in_memory=lambda config: [
            Rule(f"mixer.experts.{name}_proj", f"mixer.experts.{EXPERT}.{name}_proj.weight") for name in ("up", "down")
        ],
        adopted_code="modeling_nemotron_h.NemotronHForCausalLM",
        folding=Folding({"norm": ["mixer"]}),
        layouts=[_ARCHITECTURE, _WITH_EXPERTS, _MLX],
    ),
)
