"""Falcon-H1. Each layer has attention and a Mamba 2 mixer side by side.

Its config multiplies what goes into most matrices, or what comes out. llama.cpp has no keys for that, so the
multipliers go into the weights, and a config that is rebuilt from a file has none.
"""

from collections.abc import Iterator
from typing import Any

from weightcast.families import parts
from weightcast.families.family import Fields, Folding, Spec
from weightcast.families.known.common import mamba2
from weightcast.families.rules import Inverse, Multiply, On, Rule, Split
from weightcast.families.settings import is_positive_real
from weightcast.formats.common.remarks import note
from weightcast.runtimes.llama_cpp.keys import (
    SILU,
    USUAL_COUNTS,
    Architecture,
    Description,
    Keys,
    ReadVector,
    computes_otherwise,
)
from weightcast.runtimes.llama_cpp.settings.rope import Rope
from weightcast.runtimes.mlx.record import Draft, MlxLayout, mlx_differs
from weightcast.runtimes.mlx.steps import MlxRope

_MIXER = mamba2.Mamba2(
    lambda config: config.count("mamba_d_ssm"), outward_bias="projectors_bias", norm_switch="mamba_rms_norm"
)


def _layer(config: Fields, number: int) -> Iterator[Spec]:
    frame, inputs = parts.frame(config, "pre_ff_layernorm"), parts.queries_keys_values(config)
    mlp = parts.mlp(config, module="feed_forward")
    yield from (*frame, *inputs, *_MIXER.tensors(config), *mlp)
    yield from map(parts.bias, [*inputs, frame[1]] if config.get("attention_bias") else ())
    yield from map(parts.bias, mlp if config.get("mlp_bias") else ())


def _outer(config: Fields) -> list[Spec]:
    embedding, _, head = parts.embedding_and_head(config)
    return [embedding, parts.norm("model.final_layernorm", config.count("hidden_size")), head]


def _multipliers(config: Fields, name: str, count: int) -> list[float]:
    factors = config.get(name) or [1.0] * count
    if not (isinstance(factors, list) and len(factors) == count and all(map(is_positive_real, factors))):
        raise config.invalid(name, f"a list of {count} positive numbers")
    return factors


def _factors(config: Fields) -> dict[str, float]:
    """What each tensor is multiplied by."""
    names = "embedding", "lm_head", "attention_in", "key", "attention_out", "ssm_out"
    embedding, head, inward, keys, outward, mixer_out = (config.real(f"{name}_multiplier", 1.0) for name in names)
    gate, down = _multipliers(config, "mlp_multipliers", 2)
    factors = {"self_attn.q_proj": inward, "self_attn.k_proj": inward * keys, "self_attn.v_proj": inward}
    factors |= {"self_attn.o_proj": outward, "mamba.out_proj": mixer_out, "model.embed_tokens": embedding}
    factors |= {"feed_forward.gate_proj": gate, "feed_forward.down_proj": down}
    # A tied head gets the embedding's multiplier, so the norm before it makes up the difference.
    factors |= {"model.final_layernorm": head / embedding} if config.is_tied else {"lm_head": head}
    biases = {"feed_forward.gate_proj.bias": gate, "feed_forward.down_proj.bias": down}
    return {f"{module}.weight": factor for module, factor in factors.items()} | biases


def _mixer_factors(config: Fields) -> list[float]:
    """One for each run of rows in the mixer's first matrix."""
    return [config.real("ssm_in_multiplier", 1.0) * each for each in _multipliers(config, "ssm_multipliers", 5)]


def _rules(config: Fields, number: int | None) -> Iterator[Rule]:
    yield from (*_MIXER.rules(config), *_multiplied(config))


def _multiplied(config: Fields) -> Iterator[Rule]:
    yield from (Rule(name, operations=[Multiply(factor)]) for name, factor in _factors(config).items())
    pieces = Split(0, _MIXER.inward_rows(config))
    scaled = (On(position, Multiply(factor)) for position, factor in enumerate(_mixer_factors(config)))
    yield Rule("mamba.in_proj.weight", operations=[pieces, *scaled, Inverse(pieces)])


class _NormAndMultipliers:
    def to_keys(self, fields: Fields, description: Description) -> None:
        if all([fields.get("mamba_norm_before_gate"), fields.get("mamba_rms_norm")]):
            raise computes_otherwise(fields, "mamba_norm_before_gate", "always applies the gate first")
        if {*_factors(fields).values(), *_mixer_factors(fields)} != {1}:
            text = "Multiplied the weights by the config's multipliers, since llama.cpp has no keys for those."
            description.remarks.append(note("layout-changed", text))

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        config["mamba_norm_before_gate"] = False


def _mixer_for_mlx(fields: Fields, draft: Draft) -> None:
    if fields.get("mamba_rms_norm") and fields.count(_MIXER.groups) > 1:
        raise mlx_differs(fields, _MIXER.groups, "normalises all of the mixer's groups as one")
    if mamba2.limits_steps(fields.get("time_step_limit")):
        raise mlx_differs(fields, "time_step_limit", "never limits the time steps")
    draft.config["mlp_multipliers"] = _multipliers(fields, "mlp_multipliers", 2)
    draft.config["ssm_multipliers"] = _multipliers(fields, "ssm_multipliers", 5)


_SCALED = ("embedding", "lm_head", "attention_in", "key", "attention_out", "ssm_in", "ssm_out")
_MLX = MlxLayout(
    [MlxRope(), _MIXER.for_mlx, _mixer_for_mlx],
    reads={f"{name}_multiplier": 1.0 for name in _SCALED},
    assumed={_MIXER.inward_bias: [False, None], _MIXER.outward_bias: [False, None]},
    # mlx-lm wants the multipliers in the weights too, but it scales the logits of a tied head itself.
    rules=lambda config, number: [rule for rule in _multiplied(config) if "final_layernorm" not in rule.inputs[0]],
)
_ARCHITECTURE = Architecture(
    "falcon-h1",
    [Rope(["linear", "dynamic", "yarn"]), _MIXER, _NormAndMultipliers()],
    counts=USUAL_COUNTS | _MIXER.counts | {mamba2.INNER_KEY: "mamba_d_ssm"},
    # llama.cpp never adds the bias of attention's last matrix. transformers takes the last two for granted.
    assumed={**SILU, "attention_bias": [False, None], "mamba_use_mlp": [True], "attn_layer_indices": [None]},
    unused=["mamba_chunk_size", "mamba_expand", "mlp_expansion_factor", "time_step_min", "time_step_max"],
    switches={
        "mamba_rms_norm": ["ssm_norm.weight"],
        "mlp_bias": [f"ffn_{name}.bias" for name in ("gate", "up", "down")],
    },
    # The second norm of a layer has no ending in this architecture.
    names={"model.final_layernorm": "output_norm", "pre_ff_layernorm.weight": "ffn_norm", **_MIXER.names}
    | {f"feed_forward.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
    rules=_rules,
)

FAMILIES = (
    parts.DECODER._replace(
        model_type="falcon_h1",
        model_class="FalconH1ForCausalLM",
        layer=_layer,
        outer=_outer,
        defaults={**parts.DECODER.defaults, **mamba2.DEFAULTS, "vocab_size": 128000, "intermediate_size": 14336}
        | {"num_key_value_heads": 8, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5}
        | {"mamba_d_ssm": 1024, "mamba_norm_before_gate": True},
        fallbacks={**parts.DECODER.fallbacks, "mamba_d_ssm": mamba2.expanded_width},
        spellings={r"^(?=(embed_tokens|layers|final_layernorm)\.)": "model."},
        folding=Folding({"input_layernorm": ["self_attn", "mamba"], "pre_ff_layernorm": ["feed_forward"]}),
        layouts=[_ARCHITECTURE, _MLX],
    ),
)
