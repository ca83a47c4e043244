"""Mistral 4: DeepSeek V3's layers with a softmax in the router, and with the experts published in stacks."""

from collections.abc import Iterator
from typing import Any

from weightcast.families import parts
from weightcast.families.family import Fields, Spec
from weightcast.families.known.common import latent_attention, routing, temperature
from weightcast.families.roles import Kind, Role
from weightcast.families.rules import Inverse, Rule, Split
from weightcast.families.settings import Settings
from weightcast.runtimes.llama_cpp.keys import SILU, Description, Keys, not_in_transformers
from weightcast.runtimes.llama_cpp.settings.rope import FACTOR
from weightcast.runtimes.mlx.record import MlxLayout, parted
from weightcast.runtimes.mlx.steps import MlxRope

_INWARD, _OUTWARD = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
_LENGTH_KEY = "attention.temperature_length"
_YARN = {"rope_type": "yarn", "factor": 128.0, temperature.LENGTH: 8192, "mscale": 1.0, "mscale_all_dim": 1.0}
_YARN |= {temperature.SCALE: 0.1}


def _layer(config: Fields, number: int) -> Iterator[Spec]:
    yield from latent_attention.attention(config)
    if number < config.count_or_zero("first_k_dense_replace"):
        yield from parts.mlp(config)
        return
    experts, hidden, inner = config.counts("n_routed_experts", "hidden_size", "moe_intermediate_size")
    yield parts.linear("mlp.gate", experts, hidden, Kind.ROUTER)
    yield Spec(_INWARD, (experts, 2 * inner, hidden), Role(Kind.EXPERT))
    yield Spec(_OUTWARD, (experts, hidden, inner), Role(Kind.EXPERT))
    yield from routing.shared_experts(config)


def _single_experts(config: Fields) -> Iterator[Rule]:
    """To be quantized, the experts are made into ordinary linear layers."""
    for rule in parts.stacks_of_experts(config):
        yield Rule(rule.targets, rule.sources, [Inverse(each) for each in rule.operations])


class _RopeWithTemperature(latent_attention.WholeHeadRope):
    def further_keys(self, rope: Settings, description: Description) -> None:
        super().further_keys(rope, description)
        temperature.describe(rope, description, _LENGTH_KEY)

    def further_fields(self, keys: Keys, config: dict[str, Any]) -> None:
        super().further_fields(keys, config)
        # transformers can run this model only with yarn, and only its release 5 has it.
        if not (scaling := config.pop("rope_scaling")):
            raise not_in_transformers(keys, FACTOR)
        if keys.count(_LENGTH_KEY, scaling[temperature.LENGTH]) != scaling[temperature.LENGTH]:
            raise not_in_transformers(keys, _LENGTH_KEY)
        scaling |= {"rope_theta": config.pop("rope_theta"), temperature.SCALE: temperature.scale_in(keys)}
        config["rope_parameters"] = scaling
        del config["head_dim"], config[temperature.LENGTH]


def _whole_head(config: Fields) -> int:
    return sum(config.counts("qk_nope_head_dim", "qk_rope_head_dim"))


_ROPE = _RopeWithTemperature(may_be_partial=True, multipliers=[0.1])

_MLX = MlxLayout(
    [
        MlxRope(["yarn"], may_be_partial=True, reads={temperature.SCALE: 0.0}),
        latent_attention.heads_for_mlx,
        routing.routing_for_mlx,
    ],
    # mlx-lm heeds rope_interleave here, so the rows of rope stay as they are.
    rules=lambda config, number: [
        next(latent_attention.mlx_rules(config, number)),
        *parted(_INWARD, _OUTWARD, "mlp.switch_mlp", [Split(1, [config.count("moe_intermediate_size")] * 2)]),
    ],
    wrappers={"mistral3": "mistral4"},
)
FAMILIES = (
    latent_attention.DECODER._replace(
        model_type="mistral4",
        model_class="Mistral4ForCausalLM",
        layer=_layer,
        defaults={**latent_attention.DECODER.defaults, "intermediate_size": 12288, "num_hidden_layers": 36}
        | {"vocab_size": 131072, "max_position_embeddings": 1048576}
        | {"q_lora_rank": 1024, "kv_lora_rank": 256, "qk_nope_head_dim": 64, "v_head_dim": 128}
        | {"n_routed_experts": 128, "num_experts_per_tok": 4, "moe_intermediate_size": 2048}
        | {"routed_scaling_factor": 1.0},
        fallbacks={
            "head_dim": _whole_head,
            "partial_rotary_factor": lambda config: config.count("qk_rope_head_dim") / _whole_head(config),
            "rope_parameters": lambda config: _YARN,
        },
        in_memory=_single_experts,
        publishes_stacks=True,
        layouts=[
            latent_attention.ARCHITECTURE._replace(
                name="mistral4",
                steps=[_ROPE, latent_attention.LatentAttention(), routing.Routing(), routing.Scoring("softmax")],
                assumed={**SILU, "attention_bias": [False, None]},
                names={**latent_attention.ARCHITECTURE.names}
                | {_INWARD: "ffn_gate_up_exps.weight", _OUTWARD: "ffn_down_exps.weight"},
            ),
            _MLX,
        ],
    ),
)
