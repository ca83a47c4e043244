"""Qwen3.5, dense and with experts, alone and with its vision tower. Most of its layers have linear attention."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from weightcast.families import parts
from weightcast.families.attention import FULL, LINEAR, listed_kind, pattern
from weightcast.families.family import SPECULATIVE, Block, Family, Fields, Spec
from weightcast.families.known.common.epsilon import ensure_small_epsilon
from weightcast.families.known.common.qwen_rope import SECTIONS_KEY, InterleavedRope
from weightcast.families.known.common.qwen_towers import SPELLINGS, TOWER_3_5, TOWER_NAMES
from weightcast.families.roles import Kind, Role
from weightcast.families.rules import Add, From, Inverse, NegatedExponential, Regroup, Rule, Unflatten
from weightcast.formats.common import limits
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.gguf.metadata import U32
from weightcast.models.config import CONFIG_NAME
from weightcast.runtimes.llama_cpp.keys import (
    NOT_IN_GGUF_REMEDY,
    SILU,
    USUAL_COUNTS,
    Architecture,
    Description,
    Keys,
    ReadVector,
    SpeculativeHead,
    computes_otherwise,
    not_in_transformers,
)
from weightcast.runtimes.llama_cpp.settings.attention import period_of
from weightcast.runtimes.llama_cpp.towers import VISION
from weightcast.runtimes.mlx.record import MlxLayout
from weightcast.runtimes.mlx.steps import MlxLayers, MlxRope

_PERIOD = "full_attention_interval"
MIXER_SIZES = "linear_num_key_heads", "linear_key_head_dim", "linear_num_value_heads", "linear_value_head_dim"
# The matrices that feed linear attention, each with the parts that its rows hold.
_INPUTS = {f"in_proj_{part}": (part,) for part in ("qkv", "z", "b", "a")}
_HEAD_NORMS = {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}
_NORMS = "model.norm", "input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"
# All norms but the mixer's multiply by one plus their weight, and llama.cpp's by the weight alone.
NORM_RULES = [Rule(f"{name}.weight", operations=[Add(1.0)]) for name in (*_NORMS, *_HEAD_NORMS)]


def kind_of_layer(config: Fields, number: int) -> str:
    if (kind := listed_kind(config, number)) is None:
        return LINEAR if (number + 1) % config.count(_PERIOD) else FULL
    return FULL if kind == "indexed_attention" else kind


def _mixer(config: Fields, inputs: Mapping[str, Sequence[str]]) -> Iterator[Spec]:
    key_heads, key, heads, value = config.counts(*MIXER_SIZES)
    hidden, channels = config.count("hidden_size"), 2 * key_heads * key + heads * value
    rows = {"qkv": channels, "z": heads * value, "b": heads, "a": heads}
    for name, held in inputs.items():
        yield parts.linear(f"linear_attn.{name}", sum(rows[part] for part in held), hidden, Kind.MIXER)
    yield Spec("linear_attn.conv1d.weight", (channels, 1, config.count("linear_conv_kernel_dim")), Role(Kind.MIXER))
    yield from (Spec(f"linear_attn.{name}", (heads,), Role(Kind.MIXER)) for name in ("A_log", "dt_bias"))
    yield parts.norm("linear_attn.norm", value)
    yield parts.linear("linear_attn.out_proj", hidden, heads * value, Kind.MIXER)


def attention(config: Fields, kind: str, inputs: Mapping[str, Sequence[str]] = _INPUTS) -> Iterator[Spec]:
    """A layer of this kind, apart from its feed-forward network."""
    first_norm, outward, second_norm = parts.frame(config)
    yield from (first_norm, second_norm)
    if kind == LINEAR:
        yield from _mixer(config, inputs)
    else:
        queries, *others = parts.queries_keys_values(config)
        # Each head's queries are followed by a gate for its output.
        matrices = [queries._replace(shape=(2 * queries.shape[0], queries.shape[1])), *others, outward]
        yield from (*matrices, *parts.head_norms(config))
        yield from map(parts.bias, matrices if config.get("attention_bias") else ())


def experts(config: Fields) -> Iterator[Spec]:
    yield from parts.experts(config, config.count("moe_intermediate_size"))
    yield from parts.mlp(config, config.count_or_zero("shared_expert_intermediate_size"), "mlp.shared_expert")
    yield parts.linear("mlp.shared_expert_gate", 1, config.count("hidden_size"), Kind.ROUTER)


def _layer_of_kind(config: Fields, kind: str) -> list[Spec]:
    has_experts = "num_experts" in config.family.defaults
    return [*attention(config, kind), *(experts(config) if has_experts else parts.mlp(config))]


def _speculative_head(config: Fields) -> Iterator[Block]:
    """One layer of full attention, which takes a token's embedding beside the model's state before that token."""
    layers, hidden = config.counts("num_hidden_layers", "hidden_size")
    yield Block(layers, "mtp.layers.0.", _layer_of_kind(config, FULL))
    norms = [parts.norm(name, hidden) for name in _HEAD_NORMS]
    yield Block(layers, "mtp.", [parts.linear("fc", hidden, 2 * hidden, Kind.OTHER), *norms])


def _rules(config: Fields, number: int | None) -> Iterator[Rule]:
    yield from NORM_RULES
    # transformers gives each key head a run of value heads, and llama.cpp deals them out to the key heads in turn.
    key_heads, key, heads, value = config.counts(*MIXER_SIZES)
    dealt = Regroup(0, key_heads, heads // key_heads)
    after_keys = From(0, 2 * key_heads * key, dealt._replace(run=value))
    yield Rule("linear_attn.in_proj_qkv.weight", "attn_qkv.weight", [after_keys])
    yield Rule("linear_attn.conv1d.weight", "ssm_conv1d.weight", [Inverse(Unflatten(1, 1)), after_keys])
    yield Rule("linear_attn.in_proj_z.weight", "attn_gate.weight", [dealt._replace(run=value)])
    yield Rule("linear_attn.out_proj.weight", "ssm_out.weight", [dealt._replace(axis=1, run=value)])
    yield Rule("linear_attn.in_proj_a.weight", "ssm_alpha.weight", [dealt])
    yield Rule("linear_attn.in_proj_b.weight", "ssm_beta.weight", [dealt])
    yield Rule("linear_attn.dt_bias", "ssm_dt.bias", [dealt])
    yield Rule("linear_attn.A_log", "ssm_a", [dealt, NegatedExponential()])


class LinearLayers:
    def to_keys(self, fields: Fields, description: Description) -> None:
        key_heads, key, heads, value = fields.counts(*MIXER_SIZES)
        if heads % key_heads:
            raise fields.invalid("linear_num_key_heads", f"a divisor of the {heads} value heads")
        if value != key:
            raise computes_otherwise(fields, "linear_value_head_dim", "gives values the size of the keys")
        ensure_small_epsilon(fields, "also uses that in linear attention, where transformers takes 1e-06")
        limits.TENSORS.enforce(layers := fields.count("num_hidden_layers"))
        kinds = [kind_of_layer(fields, number) for number in range(layers)]
        description.keys[_PERIOD] = U32(period_of(fields, kinds, fields.count(_PERIOD), LINEAR))
        if len(set(kinds)) == 1:
            cause = f"by its {CONFIG_NAME}, every layer of the model has {kinds[0]}, and llama.cpp aborts on that"
            raise UnsupportedError(cause, NOT_IN_GGUF_REMEDY)
        description.keys["ssm.inner_size"] = U32(heads * value)

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        value = config["linear_value_head_dim"] = config["linear_key_head_dim"]
        if keys.count("ssm.inner_size") != config["linear_num_value_heads"] * value:
            raise not_in_transformers(keys, "ssm.inner_size")
        if config["linear_num_value_heads"] % config["linear_num_key_heads"]:
            raise not_in_transformers(keys, "ssm.group_count")
        # Other writers give this to models with experts too, where no layer uses it.
        keys.get("feed_forward_length")
        layers = config["num_hidden_layers"]
        config["layer_types"] = pattern(keys.count(_PERIOD, 4), layers, LINEAR)
        # Newer releases of llama.cpp prefer this list.
        if isinstance(flags := keys.get("attention.recurrent_layers"), list):
            config["layer_types"] = [LINEAR if flag else FULL for flag in flags[:layers]]


class _Rope(InterleavedRope):
    def further_fields(self, keys: Keys, config: dict[str, Any]) -> None:
        super().further_fields(keys, config)
        # Only transformers 5 has this model, so the config gets that release's spelling.
        del config["original_max_position_embeddings"]
        config["rope_parameters"] = (config.pop("rope_scaling") or {"rope_type": "default"}) | {
            "rope_theta": config.pop("rope_theta"),
            "partial_rotary_factor": config.setdefault("partial_rotary_factor", 1.0),
            "mrope_section": keys.get(SECTIONS_KEY)[:3],
            "mrope_interleaved": True,
        }


def with_vision(text: Family) -> Family:
    model_type, layouts = text.model_type.removesuffix("_text"), [*text.layouts, TOWER_3_5]
    return text._replace(model_type=model_type, model_class=None, section="text_config", layouts=layouts)


_COUNTS = USUAL_COUNTS | {"ssm.conv_kernel": "linear_conv_kernel_dim", "ssm.state_size": "linear_key_head_dim"}
_COUNTS |= {"ssm.group_count": "linear_num_key_heads", "ssm.time_step_rank": "linear_num_value_heads"}
_ARCHITECTURE = Architecture(
    "qwen35",
    [_Rope(["linear", "yarn"], may_be_partial=True), LinearLayers()],
    counts=_COUNTS,
    # transformers takes the last two for granted, and vLLM reads them.
    assumed={
        **SILU,
        "attention_bias": [False, None],
        "attn_output_gate": [True],
        "output_gate_type": ["swish", "silu"],
    },
    unused=["mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings", "intermediate_size"],
    names={"post_attention_layernorm": "post_attention_norm", "linear_attn.norm": "ssm_norm"}
    | {"mlp.shared_expert_gate": "ffn_gate_inp_shexp", "fc": "nextn.eh_proj"}
    | {name: f"nextn.{own}" for name, own in _HEAD_NORMS.items()},
    rules=_rules,
    speculative=SpeculativeHead(_speculative_head, is_run=True),
)
_MOE_COUNTS = {key: name for key, name in _COUNTS.items() if name != "intermediate_size"}
_MOE_COUNTS |= {"expert_count": "num_experts", "expert_used_count": "num_experts_per_tok"}
_MOE_COUNTS |= {"expert_feed_forward_length": "moe_intermediate_size"}
_MOE_COUNTS |= {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
MLX = MlxLayout(
    [MlxRope(may_be_partial=True), MlxLayers(kind_of_layer, LINEAR, _PERIOD)],
    reads={"attention_bias": False},
    rules=lambda config, number: NORM_RULES,
    wrappers={"qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text"},
    needs_wrapper=True,
    wide=("mlp.gate", "shared_expert_gate"),
    uncast=("A_log",),
)
_DENSE = parts.DECODER._replace(
    model_type="qwen3_5_text",
    model_class="Qwen3_5ForCausalLM",
    layer=lambda config, number: _layer_of_kind(config, kind_of_layer(config, number)),
    defaults={**parts.DECODER.defaults, "vocab_size": 248320, "intermediate_size": 12288, _PERIOD: 4}
    | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25}
    | {"max_position_embeddings": 32768, "linear_conv_kernel_dim": 4}
    | dict(zip(MIXER_SIZES, (16, 128, 32, 128), strict=True)),
    spellings={**parts.DECODER.spellings, **SPELLINGS},
    # transformers also loads a whole checkpoint as a text model.
    ignored={**parts.DECODER.ignored, r"^mtp\.": SPECULATIVE, TOWER_NAMES: VISION},
    folding=parts.folding(["self_attn", "linear_attn"])._replace(norm_offset=1.0),
    layouts=[_ARCHITECTURE, MLX],
)
MOE = _DENSE._replace(
    model_type="qwen3_5_moe_text",
    model_class="Qwen3_5MoeForCausalLM",
    defaults={**_DENSE.defaults, "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}
    | {"num_experts": 256, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    aliases={"num_local_experts": "num_experts"},
    in_memory=parts.stacks_of_experts,
    publishes_stacks=True,
    layouts=[
        _ARCHITECTURE._replace(
            name="qwen35moe",
            counts=_MOE_COUNTS,
            assumed={**_ARCHITECTURE.assumed, "norm_topk_prob": [True], "decoder_sparse_step": [1]},
        ),
        MLX,
    ],
)

FAMILIES = (_DENSE, MOE, with_vision(_DENSE), with_vision(MOE))
