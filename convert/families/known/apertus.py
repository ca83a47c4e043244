"""Apertus. Its feed-forward network has no gate, and its activation, xIELU, has four numbers in each layer."""

from collections.abc import Iterator
from typing import Any

from weightcast.families import parts
from weightcast.families.family import Fields, Folding, Spec
from weightcast.families.roles import Kind, Role
from weightcast.families.rules import Reshape, Rule
from weightcast.formats.dtypes.dtype import DType
from weightcast.runtimes.llama_cpp.keys import XIELU_PREFIX, Architecture, InKey, Keys
from weightcast.runtimes.llama_cpp.settings.rope import Rope
from weightcast.runtimes.mlx.record import NO_BIAS, MlxLayout
from weightcast.runtimes.mlx.steps import MlxRope, heads_fill_width

_NUMBERS = {"alpha_p": (1,), "alpha_n": (1,), "beta": (), "eps": ()}
_IN_KEYS = [
    InKey(XIELU_PREFIX + name, f"mlp.act_fn.{name}", shape, DType.F32, is_in_layers=True)
    for name, shape in _NUMBERS.items()
]
_USUAL_ROPE = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192}
_USUAL_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 12e6}


def _layer(config: Fields, number: int) -> Iterator[Spec]:
    hidden, inner = config.counts("hidden_size", "intermediate_size")
    _, outward, second_norm = parts.frame(config, "feedforward_layernorm")
    inputs = parts.queries_keys_values(config)
    yield from (parts.norm("attention_layernorm", hidden), *inputs, outward, *parts.head_norms(config), second_norm)
    yield from (parts.linear("mlp.up_proj", inner, hidden), parts.linear("mlp.down_proj", hidden, inner))
    yield from map(parts.bias, [*inputs, outward] if config.get("attention_bias") else ())
    if config.get("hidden_act") == "xielu":
        yield from (Spec(f"mlp.act_fn.{name}", shape, Role(Kind.NORM)) for name, shape in _NUMBERS.items())


class _ScaledByDefault(Rope):
    def further_fields(self, keys: Keys, config: dict[str, Any]) -> None:
        super().further_fields(keys, config)
        config["rope_scaling"] = config["rope_scaling"] or {"rope_type": "default"}


_MLX = MlxLayout(
    [MlxRope(), heads_fill_width],
    assumed={**NO_BIAS, "mlp_bias": [False, None]},
    rules=lambda config, number: [Rule(f"mlp.act_fn.alpha_{side}", operations=[Reshape((1,), ())]) for side in "pn"],
)
FAMILIES = (
    parts.DECODER._replace(
        model_type="apertus",
        model_class="ApertusForCausalLM",
        layer=_layer,
        defaults={**parts.DECODER.defaults, "vocab_size": 131072, "intermediate_size": 14336, "hidden_act": "xielu"}
        | {"max_position_embeddings": 65536, "rms_norm_eps": 1e-5, "rope_theta": 12e6},
        fallbacks={**parts.DECODER.fallbacks}
        | {"rope_parameters": lambda config: {} if "rope_scaling" in config.config else _USUAL_ROPE},
        folding=Folding({"attention_layernorm": ["self_attn"], "feedforward_layernorm": ["mlp"]}),
        layouts=[
            Architecture(
                "apertus",
                [_ScaledByDefault(["linear", "yarn", "llama3"])],
                # The makers' configs have the last two, which transformers takes for granted.
                assumed={"hidden_act": ["xielu"], "qk_norm": [True], "post_norm": [False, None]},
                switches={"attention_bias": [f"attn_{name}.bias" for name in ("q", "k", "v", "output")]},
                names={"attention_layernorm": "attn_norm", "feedforward_layernorm": "ffn_norm"},
                in_keys=lambda config: _IN_KEYS,
                needs_head=True,
            ),
            _MLX,
        ],
    ),
)
