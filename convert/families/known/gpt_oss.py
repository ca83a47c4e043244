"""gpt-oss. Its files hold each layer's experts in stacks of [inputs, outputs], with gates and ways up interleaved."""

from collections.abc import Iterator
from typing import Any

from weightcast.families import parts
from weightcast.families.family import Fields, Spec
from weightcast.families.roles import Kind, Role
from weightcast.families.rules import Inverse, Rule, Split, Swap, Unflatten
from weightcast.families.settings import Settings
from weightcast.formats.common.remarks import warning
from weightcast.runtimes.llama_cpp.keys import EXPERT_COUNTS, USUAL_COUNTS, Architecture, Description, Keys
from weightcast.runtimes.llama_cpp.settings.attention import SlidingLayers
from weightcast.runtimes.llama_cpp.settings.rope import TRUNCATE_KEY, Rope, is_yarn
from weightcast.runtimes.mlx.record import MlxLayout
from weightcast.runtimes.mlx.steps import MlxLayers, MlxRope

_INWARD, _OUTWARD = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}


def _layer(config: Fields, number: int) -> Iterator[Spec]:
    experts, hidden, inner = config.counts("num_local_experts", "hidden_size", "intermediate_size")
    frame, inputs = parts.frame(config), parts.queries_keys_values(config)
    router = parts.linear("mlp.router", experts, hidden, Kind.ROUTER)
    yield from (*frame, *inputs, router, parts.bias(router))
    yield from map(parts.bias, [*inputs, frame[1]] if config.get("attention_bias") else ())
    yield Spec("self_attn.sinks", (config.count("num_attention_heads"),), Role(Kind.OTHER))
    for name, shape in ((_INWARD, (hidden, 2 * inner)), (_OUTWARD, (inner, hidden))):
        yield Spec(name, (experts, *shape), Role(Kind.EXPERT))
        yield Spec(f"{name}_bias", (experts, shape[1]), Role(Kind.EXPERT))


def _rules(config: Fields, number: int | None) -> Iterator[Rule]:
    pairs = Unflatten(1, config.count("intermediate_size"))
    evens_and_odds = pairs, Split(2, [1, 1]), Inverse(pairs)
    yield Rule(_INWARD, ["ffn_gate_exps.weight", "ffn_up_exps.weight"], [Swap(1, 2), *evens_and_odds])
    yield Rule(f"{_INWARD}_bias", ["ffn_gate_exps.bias", "ffn_up_exps.bias"], evens_and_odds)
    yield Rule(_OUTWARD, "ffn_down_exps.weight", [Swap(1, 2)])
    yield Rule(f"{_OUTWARD}_bias", "ffn_down_exps.bias")


class _UnroundedRope(Rope):
    """llama.cpp rounds the ends of yarn's ramp, and no published gpt-oss does. No key can make up for that."""

    def further_keys(self, rope: Settings, description: Description) -> None:
        if is_yarn(description.keys):
            description.keys[TRUNCATE_KEY] = bool(rope.get("truncate", True))
            if not description.keys[TRUNCATE_KEY]:
                text = (
                    f"{rope.describe('truncate')}. llama.cpp rounds yarn's range all the same, as it does for every "
                    "gpt-oss, so its results drift from those of transformers as a text gets longer."
                )
                description.remarks.append(warning("rope-approximated", text))

    def further_fields(self, keys: Keys, config: dict[str, Any]) -> None:
        # Without a section, transformers would take yarn.
        scaling = config["rope_scaling"] = config["rope_scaling"] or {"rope_type": "default"}
        truncates = bool(keys.get(TRUNCATE_KEY))
        scaling |= {"truncate": truncates} if scaling["rope_type"] == "yarn" else {}


def _mlx_rules(config: Fields, number: int | None) -> Iterator[Rule]:
    """mlx-lm has the stacks that llama.cpp has."""
    for rule in _rules(config, number):
        names = [name.replace("ffn_", "mlp.experts.").replace("_exps", "_proj") for name in rule.outputs]
        yield rule._replace(targets=names)


_MLX = MlxLayout(
    [MlxRope(["linear", "yarn"]), MlxLayers(2)],
    reads={"tie_word_embeddings": False},
    rules=_mlx_rules,
    needs_head=True,
    wide=("router",),
)
FAMILIES = (
    parts.DECODER._replace(
        model_type="gpt_oss",
        model_class="GptOssForCausalLM",
        layer=_layer,
        defaults={**parts.DECODER.defaults, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36}
        | {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": True}
        | {"num_local_experts": 128, "num_experts_per_tok": 4, "vocab_size": 201088, "rms_norm_eps": 1e-5}
        | {"max_position_embeddings": 131072, "sliding_window": 128, "rope_theta": 150000.0},
        fallbacks={**parts.DECODER.fallbacks, "rope_parameters": lambda config: _YARN},
        publishes_mxfp4=True,
        folding=parts.folding()._replace(untouched=("mlp.experts.",)),
        layouts=[
            Architecture(
                "gpt-oss",
                [_UnroundedRope(["linear", "yarn"]), SlidingLayers(2, usual_window=128)],
                counts=USUAL_COUNTS | EXPERT_COUNTS | {"expert_feed_forward_length": "intermediate_size"},
                assumed={"swiglu_limit": [7.0], "swiglu_alpha": [1.702]}
                | {"attention_bias": [True], "tie_word_embeddings": [False]},
                # The published configs have these, and transformers reads none of them.
                unused=["hidden_act", "experts_per_token", "initial_context_length"],
                names={"post_attention_layernorm": "post_attention_norm", "mlp.router": "ffn_gate_inp"}
                | {"self_attn.sinks": "attn_sinks.weight"},
                rules=_rules,
            ),
            _MLX,
        ],
    ),
)
