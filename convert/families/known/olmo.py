"""OLMo 2 and 3. Their norms come after attention and the feed-forward network, and OLMo 3 adds sliding windows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from weightcast.families import parts
from weightcast.families.attention import FULL
from weightcast.families.family import Fields, Folding, Spec
from weightcast.runtimes.llama_cpp.keys import SILU, Architecture, Description, Keys, computes_otherwise
from weightcast.runtimes.llama_cpp.settings.attention import WINDOW_KEY, HeadsFillWidth, SlidingLayers
from weightcast.runtimes.llama_cpp.settings.rope import Rope
from weightcast.runtimes.mlx.record import Draft, MlxLayout, mlx_differs
from weightcast.runtimes.mlx.steps import MlxLayers, MlxRope

_OLMO3_BASE = 5e5


def _layer(config: Fields, number: int) -> Iterator[Spec]:
    _, outward, second_norm = parts.frame(config)
    inputs = parts.queries_keys_values(config)
    yield from (*inputs, outward, second_norm, *parts.mlp(config))
    # These two norms span all heads together.
    yield from (parts.norm(f"self_attn.{name}_norm", spec.shape[0]) for name, spec in zip("qk", inputs, strict=False))
    yield parts.norm("post_feedforward_layernorm", config.count("hidden_size"))
    yield from map(parts.bias, [*inputs, outward] if config.get("attention_bias") else ())


class _RopeOfFullLayers(Rope):
    """Scaling is only for the layers with full attention. llama.cpp gives the others the same base."""

    def to_keys(self, fields: Fields, description: Description) -> None:
        Rope.to_keys(replace(self, has_local_base=FULL in fields.section("rope_parameters")), fields, description)
        base = description.keys["rope.freq_base"]
        if description.keys.pop("rope.freq_base_swa", base) != base:
            raise computes_otherwise(fields, "rope_parameters", "has one rope_theta for all layers")

    def further_fields(self, keys: Keys, config: dict[str, Any]) -> None:
        super().further_fields(keys, config)
        # transformers 5 gives the older spelling's base only to the layers with full attention.
        if config["rope_theta"] != _OLMO3_BASE:
            plain = {"rope_type": "default", "rope_theta": config["rope_theta"]}
            config["rope_parameters"] = {FULL: plain | (config.pop("rope_scaling") or {}), "sliding_attention": plain}


def _rope_for_mlx(fields: Fields, draft: Draft) -> None:
    MlxRope(has_local_base=FULL in fields.section("rope_parameters"))(fields, draft)
    base = draft.config["rope_theta"]
    if FULL not in (rope := draft.config["rope_parameters"]):
        draft.config["rope_parameters"] = {
            FULL: rope,
            "sliding_attention": {"rope_type": "default", "rope_theta": base},
        }
    elif draft.config["rope_local_base_freq"] != base:
        raise mlx_differs(fields, "rope_parameters", "has one rope_theta for all layers")
    del draft.config["rope_local_base_freq"]


_MLX = MlxLayout([MlxRope()], reads={"attention_bias": False})
_SCALINGS = ["linear", "dynamic", "yarn"]
_ARCHITECTURE = Architecture(
    "olmo2",
    [Rope(_SCALINGS), HeadsFillWidth()],
    assumed={**SILU, "attention_bias": [False, None]},
    names={"post_attention_layernorm": "post_attention_norm", "post_feedforward_layernorm": "post_ffw_norm"},
    needs_head=True,
)
_OLMO2 = parts.DECODER._replace(
    model_type="olmo2",
    model_class="Olmo2ForCausalLM",
    layer=_layer,
    defaults={**parts.DECODER.defaults, "vocab_size": 50304, "intermediate_size": 11008}
    | {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5},
    # Its norms come after its modules.
    folding=Folding(),
    layouts=[_ARCHITECTURE, _MLX],
)
_OLMO3_STEPS = _RopeOfFullLayers(_SCALINGS), SlidingLayers(4), HeadsFillWidth()

FAMILIES = (
    _OLMO2,
    _OLMO2._replace(
        model_type="olmo3",
        model_class="Olmo3ForCausalLM",
        defaults={**_OLMO2.defaults, "sliding_window": 4096}
        | dict.fromkeys(("rope_theta", "rope_local_base_freq"), _OLMO3_BASE),
        layouts=[
            _ARCHITECTURE._replace(steps=_OLMO3_STEPS, telling_keys=[WINDOW_KEY]),
            _MLX._replace(steps=[_rope_for_mlx, MlxLayers(4)]),
        ],
    ),
)
