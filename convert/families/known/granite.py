"""Granite: Llama with four multipliers, dense or with experts. In Granite 4, any layer may have a Mamba 2 mixer."""

import math
from collections.abc import Iterator
from typing import Any

from weightcast.families import parts
from weightcast.families.attention import FULL, LINEAR, listed_kind
from weightcast.families.family import EXPERT, Fields, Spec
from weightcast.families.known.common import mamba2
from weightcast.families.roles import Kind, Role
from weightcast.families.rules import Inverse, Rule, Split
from weightcast.runtimes.llama_cpp.keys import (
    EXPERT_COUNTS,
    MODEL_TYPE_KEY,
    SILU,
    USUAL_COUNTS,
    USUAL_REALS,
    Architecture,
    Description,
    Keys,
    ReadVector,
    Step,
    not_in_transformers,
)
from weightcast.runtimes.llama_cpp.settings import recurrent
from weightcast.runtimes.llama_cpp.settings.recurrent import KEY_HEADS_KEY
from weightcast.runtimes.llama_cpp.settings.rope import Rope
from weightcast.runtimes.mlx.record import BIASES, Draft, MlxLayout, mlx_differs, parted
from weightcast.runtimes.mlx.steps import MlxRope, heads_fill_width

_MIXER = mamba2.Mamba2(mamba2.expanded_width)
_MOE, _SHARED = "block_sparse_moe", "shared_mlp"
_SHARED_SIZE, _SHARED_KEY = "shared_intermediate_size", "expert_shared_feed_forward_length"
# llama.cpp takes this key as Granite's switch for rope. It is on unless the file says otherwise.
_HAS_ROPE_KEY = "rope.scaling.finetuned"
# transformers 5 has these names in memory.
_IN_MEMORY = {
    r"(?<=_moe\.)experts\.gate_up_proj$": "input_linear.weight",
    r"(?<=_moe\.)experts\.down_proj$": "output_linear.weight",
    r"(?<=_moe\.)router\.weight$": "router.layer.weight",
}


def _attention(config: Fields) -> Iterator[Spec]:
    frame, inputs = parts.frame(config), parts.queries_keys_values(config)
    yield from (*frame, *inputs)
    yield from map(parts.bias, [*inputs, frame[1]] if config.get("attention_bias") else ())


def _single_experts(config: Fields) -> Iterator[Rule]:
    """To be quantized, the experts are made into ordinary linear layers, which vLLM loads."""
    gate, up, down = (f"{_MOE}.experts.{EXPERT}.{name}_proj.weight" for name in ("gate", "up", "down"))
    yield Rule([gate, up], f"{_MOE}.input_linear.weight", [Inverse(Split(1, [config.count("intermediate_size")] * 2))])
    yield Rule(down, f"{_MOE}.output_linear.weight")


def _experts(config: Fields) -> Iterator[Spec]:
    """They are published as two stacks, the first with each gate above its way up."""
    count, hidden, inner = config.counts("num_local_experts", "hidden_size", "intermediate_size")
    yield parts.linear(f"{_MOE}.router.layer", count, hidden, Kind.ROUTER)
    yield Spec(f"{_MOE}.input_linear.weight", (count, 2 * inner, hidden), Role(Kind.EXPERT))
    yield Spec(f"{_MOE}.output_linear.weight", (count, hidden, inner), Role(Kind.EXPERT))


def _dense_layer(config: Fields, number: int) -> list[Spec]:
    mlp = parts.mlp(config)
    return [*_attention(config), *mlp, *map(parts.bias, mlp if config.get("mlp_bias") else ())]


def _kind_of_layer(config: Fields, number: int) -> str:
    return listed_kind(config, number) or LINEAR


def _hybrid_layer(config: Fields, number: int) -> Iterator[Spec]:
    hidden, shared = config.count("hidden_size"), config.count_or_zero(_SHARED_SIZE)
    if _kind_of_layer(config, number) == LINEAR:
        first_norm, _, second_norm = parts.frame(config)
        yield from (first_norm, *_MIXER.tensors(config), second_norm)
    else:
        yield from _attention(config)
    yield from _experts(config) if _has_experts(config) else ()
    yield parts.linear(f"{_SHARED}.input_linear", 2 * shared, hidden, Kind.OTHER)
    yield parts.linear(f"{_SHARED}.output_linear", hidden, shared, Kind.OTHER)


def _has_experts(config: Fields) -> bool:
    return bool(config.get("num_local_experts"))


def _has_only_attention(config: Fields) -> bool:
    kinds = config.get("layer_types")
    return isinstance(kinds, list) and all(kind in (FULL, "attention") for kind in kinds)


def _parted(module: str, ending: str, axis: int, inner: int) -> Iterator[Rule]:
    inward = [f"ffn_{name}{ending}.weight" for name in ("gate", "up")]
    yield Rule(f"{module}.input_linear.weight", inward, [Split(axis, [inner, inner])])
    yield Rule(f"{module}.output_linear.weight", f"ffn_down{ending}.weight")


def _rules(config: Fields, number: int | None) -> Iterator[Rule]:
    yield from parts.paired_rows(config)
    yield from _parted(_MOE, "_exps", 1, config.count("intermediate_size"))


def _hybrid_rules(config: Fields, number: int | None) -> Iterator[Rule]:
    yield from _rules(config, number)
    yield from _MIXER.rules(config)
    # Without routed experts, the shared one is the layer's plain feed-forward network.
    yield from _parted(_SHARED, "_shexp" if _has_experts(config) else "", 0, config.count(_SHARED_SIZE))


class _AlwaysRope(Rope):
    def further_fields(self, keys: Keys, config: dict[str, Any]) -> None:
        super().further_fields(keys, config)
        if keys.get(_HAS_ROPE_KEY) is False:
            raise not_in_transformers(keys, _HAS_ROPE_KEY)


class _OptionalRope(Rope):
    def to_keys(self, fields: Fields, description: Description) -> None:
        if fields.get("position_embedding_type") == "rope":
            super().to_keys(fields, description)
            return
        description.keys[_HAS_ROPE_KEY] = False
        for name in ("rope_theta", "rope_scaling", "rope_parameters"):
            fields.get(name)

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        super().to_fields(keys, read_vector, config)
        config["position_embedding_type"] = "nope" if keys.get(_HAS_ROPE_KEY) is False else "rope"


class _SpareKeys(Step):
    """For Granite 4, llama.cpp's script also writes the sizes of the parts that a model lacks."""

    def to_keys(self, fields: Fields, description: Description) -> None:
        return

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        for key in (*_MIXER.counts, mamba2.INNER_KEY, _SHARED_KEY):
            keys.get(key)


class _HybridLayers:
    def to_keys(self, fields: Fields, description: Description) -> None:
        kinds = recurrent.kinds_of_layers(fields, _kind_of_layer, [LINEAR, FULL])
        if LINEAR in kinds:
            recurrent.ensure_both_kinds(kinds, LINEAR)
            recurrent.limit_to_layers(description, KEY_HEADS_KEY, kinds, FULL)
        else:
            # The file is that of an earlier Granite, whose tensors have other names.
            description.recorded[MODEL_TYPE_KEY] = fields.family.language_type

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        # transformers 4 knows only these spellings.
        layers = recurrent.layers_having(keys, KEY_HEADS_KEY)
        config["layer_types"] = ["attention" if has_heads else "mamba" for has_heads in layers]
        config.setdefault("intermediate_size", config[_SHARED_SIZE])
        config.setdefault("num_experts_per_tok", 0)
        # transformers checks this even where no layer has a mixer.
        config.setdefault(_MIXER.heads, math.gcd(mamba2.DEFAULTS[_MIXER.heads], 2 * config["hidden_size"]))


def _mlx_rules(config: Fields, number: int | None) -> Iterator[Rule]:
    if _has_experts(config):
        module, target, parting = _MOE, f"{_MOE}.switch_mlp", Split(1, [config.count("intermediate_size")] * 2)
    else:
        module, target, parting = _SHARED, "mlp", Split(0, [config.count(_SHARED_SIZE)] * 2)
    return parted(f"{module}.input_linear.weight", f"{module}.output_linear.weight", target, [parting])


def _hybrid_for_mlx(fields: Fields, draft: Draft) -> None:
    kinds = [_kind_of_layer(fields, number) for number in range(fields.count("num_hidden_layers"))]
    if not set(kinds) <= {LINEAR, FULL}:
        raise mlx_differs(fields, "layer_types", "knows only mamba and attention in this family")
    draft.config["layer_types"] = ["mamba" if kind == LINEAR else "attention" for kind in kinds]
    if LINEAR in kinds and fields.count(_MIXER.groups) > 1:
        raise mlx_differs(fields, _MIXER.groups, "normalises all of the mixer's groups as one")
    if not _has_experts(fields):
        draft.config["intermediate_size"] = fields.count(_SHARED_SIZE)
    if fields.get("position_embedding_type") == "rope":
        MlxRope(types=())(fields, draft)
    else:
        draft.config["position_embedding_type"] = "nope"
        for name in ("rope_scaling", "rope_parameters"):
            fields.get(name)


_MLX = MlxLayout([MlxRope(), heads_fill_width], reads=BIASES, wide=("self_attn.o_proj", "mlp.down_proj", "lm_head"))
_MLX_HYBRID = MlxLayout(
    [_hybrid_for_mlx, _MIXER.for_mlx, heads_fill_width],
    reads={"attention_bias": False, _MIXER.inward_bias: False, "mamba_expand": 2},
    assumed={"mlp_bias": [False, None]},
    rules=_mlx_rules,
    wide=("router.layer",),
)
_MULTIPLIERS = {"embedding_scale": "embedding_multiplier", "residual_scale": "residual_multiplier"}
_MULTIPLIERS |= {"logit_scale": "logits_scaling", "attention.scale": "attention_multiplier"}
_SCALINGS = ["linear", "dynamic", "yarn"]
_ATTENTION_BIAS = {"attention_bias": [f"attn_{name}.bias" for name in ("q", "k", "v", "output")]}
_ARCHITECTURE = Architecture(
    "granite",
    [_AlwaysRope([*_SCALINGS, "llama3", "longrope"]), _SpareKeys()],
    reals=USUAL_REALS | _MULTIPLIERS,
    assumed={**SILU, "normalization_function": ["rmsnorm"]},
    unused=["init_method"],
    switches=_ATTENTION_BIAS,
    names={f"{_MOE}.router.layer": "ffn_gate_inp"},
    rules=_rules,
)


def _hybrid_layout(*, has_mixers: bool, has_experts: bool) -> Architecture:
    counts = EXPERT_COUNTS | {_SHARED_KEY: _SHARED_SIZE} if has_experts else {"feed_forward_length": _SHARED_SIZE}
    assumed = {**_ARCHITECTURE.assumed, **({} if has_experts else {"num_local_experts": [0]})}
    unused = [*_ARCHITECTURE.unused, "mamba_chunk_size", "intermediate_size", "num_experts_per_tok"]
    # These only set the first values for training.
    unused += ["time_step_min", "time_step_max"]
    layout = _ARCHITECTURE._replace(
        name="granitemoe" if has_experts else "granite",
        steps=[_OptionalRope(_SCALINGS), _HybridLayers(), _SpareKeys()],
        counts=USUAL_COUNTS | counts,
        assumed=assumed,
        unused=[*unused, *mamba2.DEFAULTS, _MIXER.head, _MIXER.inward_bias, "time_step_limit"],
        rules=_hybrid_rules,
        suits=lambda config: _has_only_attention(config) != has_mixers and _has_experts(config) == has_experts,
    )
    if not has_mixers:
        return layout
    return layout._replace(
        name="granitehybrid",
        steps=[*layout.steps, _MIXER],
        counts={**layout.counts, **_MIXER.counts},
        assumed=assumed | {"mamba_expand": [2]},
        names={**layout.names, **_MIXER.names},
    )


_DENSE = parts.DECODER._replace(
    model_type="granite",
    model_class="GraniteForCausalLM",
    layer=_dense_layer,
    defaults={**parts.DECODER.defaults, "vocab_size": 32000, "intermediate_size": 11008}
    | {"max_position_embeddings": 2048, **dict.fromkeys(_MULTIPLIERS.values(), 1.0)},
    folding=parts.folding(["self_attn", "mamba"], ["mlp", _MOE, _SHARED]),
    layouts=[
        _ARCHITECTURE._replace(
            switches=_ATTENTION_BIAS | {"mlp_bias": [f"ffn_{name}.bias" for name in ("gate", "up", "down")]}
        ),
        _MLX,
    ],
)
_WITH_EXPERTS = _DENSE._replace(
    model_type="granitemoe",
    model_class="GraniteMoeForCausalLM",
    layer=lambda config, number: [*_attention(config), *_experts(config)],
    defaults={**_DENSE.defaults, "num_local_experts": 8, "num_experts_per_tok": 2},
    in_memory=_single_experts,
    spellings={**parts.DECODER.spellings, **_IN_MEMORY},
    published_spellings=_IN_MEMORY,
    layouts=[
        _ARCHITECTURE._replace(name="granitemoe", counts=USUAL_COUNTS | EXPERT_COUNTS),
        _MLX._replace(rules=_mlx_rules, wide=(*_MLX.wide, "router.layer")),
    ],
)
_HYBRID = _WITH_EXPERTS._replace(
    model_type="granitemoehybrid",
    model_class="GraniteMoeHybridForCausalLM",
    layer=_hybrid_layer,
    defaults={**_WITH_EXPERTS.defaults, **mamba2.DEFAULTS, _SHARED_SIZE: 1024},
    aliases={"layers_block_type": "layer_types"},
    layouts=[
        *(_hybrid_layout(has_mixers=one, has_experts=other) for one in (True, False) for other in (True, False)),
        _MLX_HYBRID,
    ],
)

FAMILIES = (_DENSE, _WITH_EXPERTS, _HYBRID)
