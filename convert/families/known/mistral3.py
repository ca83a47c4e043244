"""Ministral 3, and Mistral 3, which puts Pixtral's vision tower beside that or another language model."""

import math
from collections.abc import Iterator
from typing import Any

from weightcast.families import parts
from weightcast.families.attention import yarn_attention
from weightcast.families.family import Fields, Spec
from weightcast.families.known import llama
from weightcast.families.known.common import temperature
from weightcast.families.known.common.wrappers import LLAVA_SPELLINGS, LLAVA_TOWER, wrapper
from weightcast.families.roles import Kind, Role
from weightcast.families.settings import Settings
from weightcast.formats.gguf.metadata import F32
from weightcast.runtimes.llama_cpp.keys import Architecture, Description, Keys, computes_otherwise, not_in_transformers
from weightcast.runtimes.llama_cpp.settings.attention import IgnoredWindow
from weightcast.runtimes.llama_cpp.settings.description import are_close
from weightcast.runtimes.llama_cpp.settings.rope import ATTENTION_FACTOR, FACTOR, Rope, is_yarn
from weightcast.runtimes.llama_cpp.towers import (
    CLIP_COLOURS,
    ENCODER,
    ENCODER_LAYOUT,
    EPSILON_KEY,
    TEXT_WIDTH,
    TOWER_COUNTS,
    VISION,
    Tower,
    ensure_plain_rope,
)
from weightcast.runtimes.mlx.record import MlxLayout
from weightcast.runtimes.mlx.steps import MlxRope, MlxWindow

_ORIGINAL_KEY = "rope.scaling.original_context_length"
_STRENGTH_KEY = "rope.scaling.yarn_log_multiplier"
# Ollama's own engine has other names for these settings. Unless it finds both scales, it multiplies by yarn's factor.
_OLLAMA_BETA, _OLLAMA_SCALES = "rope.scaling_beta", ("rope.scaling.mscale", "rope.scaling.mscale_all_dim")
_OLLAMA_KEYS = {f"rope.scaling.yarn_{name}": f"rope.scaling.{name}" for name in ("beta_fast", "beta_slow")}
_USUAL_ROPE = {"type": "yarn", "rope_theta": 1e6, "factor": 16.0, temperature.LENGTH: 16384}
_USUAL_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, temperature.SCALE: 0.1}
# transformers fixes this for Pixtral's norms.
_TOWER_EPSILON = 1e-5
_TEXT_EPSILON = "text_config.rms_norm_eps"


class _RopeWithTemperature(Rope):
    def further_keys(self, rope: Settings, description: Description) -> None:
        super().further_keys(rope, description)
        keys = description.keys
        temperature.describe(rope, description, _ORIGINAL_KEY)
        if is_yarn(keys) and rope.get("mscale") and rope.get("mscale_all_dim"):
            # This architecture has a key for the divisor of yarn's factor, which published files use.
            keys[_STRENGTH_KEY] = F32(rope.real("mscale_all_dim"))
            rest = keys.pop(ATTENTION_FACTOR, 1) * yarn_attention(keys[FACTOR], keys[_STRENGTH_KEY])
            keys |= {} if math.isclose(rest, 1, rel_tol=1e-6) else {ATTENTION_FACTOR: F32(rest)}
        if _ORIGINAL_KEY in keys:
            # Ollama takes a temperature of 0.1 unless it is told another.
            description.recorded[_OLLAMA_BETA] = F32(rope.get(temperature.SCALE) or 0)
            description.recorded |= {theirs: keys[ours] for ours, theirs in _OLLAMA_KEYS.items() if ours in keys}
        if keys.get(_STRENGTH_KEY) == 1:
            description.recorded |= dict.fromkeys(_OLLAMA_SCALES, F32(1))

    def further_fields(self, keys: Keys, config: dict[str, Any]) -> None:
        """Only transformers 5 has this family, and it needs both fields of the temperature even where that is off."""
        super().further_fields(keys, config)
        rope = {"rope_type": "default", **(config.pop("rope_scaling") or {}), "rope_theta": config.pop("rope_theta")}
        rope[temperature.SCALE] = temperature.scale_in(keys)
        rope[temperature.LENGTH] = keys.count(_ORIGINAL_KEY, config["max_position_embeddings"])
        if keys.get(_STRENGTH_KEY) and rope["rope_type"] == "yarn":
            rope |= {"mscale": 1.0, "mscale_all_dim": keys.real(_STRENGTH_KEY)}
            if "attention_factor" in rope:
                rope["attention_factor"] /= yarn_attention(rope["factor"], rope["mscale_all_dim"])
        config["rope_parameters"] = rope
        # Ollama's keys must only repeat llama.cpp's.
        repeats = {theirs: keys.get(ours) for ours, theirs in _OLLAMA_KEYS.items()}
        repeats |= {_OLLAMA_BETA: rope[temperature.SCALE], **dict.fromkeys(_OLLAMA_SCALES, keys.get(_STRENGTH_KEY))}
        for key, value in repeats.items():
            if keys.get(key) is not None and not are_close(keys.get(key), value):
                raise not_in_transformers(keys, key)


def _tower_layer(config: Fields, number: int) -> Iterator[Spec]:
    hidden = config.count("hidden_size")
    yield from (parts.norm(f"{name}_norm", hidden) for name in ("attention", "ffn"))
    yield from (parts.linear(f"attention.{name}_proj", hidden, hidden) for name in "qkvo")
    yield from parts.mlp(config, module="feed_forward")


def _tower_outer(config: Fields) -> Iterator[Spec]:
    hidden, patch, merged, width = config.counts("hidden_size", "patch_size", "spatial_merge_size", TEXT_WIDTH)
    yield Spec("patch_conv.weight", (hidden, 3, patch, patch), Role(Kind.TOWER))
    yield from (parts.norm("ln_pre", hidden), parts.norm("norm", hidden))
    yield parts.linear("patch_merger.merging_layer", hidden, hidden * merged**2)
    projector = [parts.linear("linear_1", width, hidden), parts.linear("linear_2", width, width)]
    yield from (*projector, *map(parts.bias, projector if config.get("multimodal_projector_bias") else ()))


def _tower_keys(config: Fields, preprocessor: Settings) -> dict[str, F32]:
    head = config.count("hidden_size") // config.count("num_attention_heads")
    if config.count("head_dim") != head or head % 4:
        raise computes_otherwise(config, "head_dim", "needs the hidden size over the heads, and a multiple of 4")
    ensure_plain_rope(config)
    if config.get("vision_feature_layer") not in (-1, [-1], config.count("num_hidden_layers")):
        raise computes_otherwise(config, "vision_feature_layer", "always takes the last layer")
    # A smaller one makes no difference that could be measured, since the tower's results are far larger.
    if config.real(_TEXT_EPSILON) > _TOWER_EPSILON:
        raise computes_otherwise(config, _TEXT_EPSILON, f"gives {_TOWER_EPSILON:g} to the projector's norm")
    return {EPSILON_KEY: F32(_TOWER_EPSILON)}


_PIXTRAL = Tower(
    ENCODER._replace(
        model_type="pixtral",
        layer=_tower_layer,
        outer=_tower_outer,
        defaults={"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
        | {"image_size": 1024, "patch_size": 16, "hidden_act": "gelu"},
        fallbacks=parts.DECODER.fallbacks,
        layer_prefix="transformer.layers.",
        spellings={LLAVA_TOWER: ""},
    ),
    ENCODER_LAYOUT._replace(
        name="pixtral",
        counts=TOWER_COUNTS | {"spatial_merge_size": "spatial_merge_size"},
        reals={},
        assumed={**ENCODER_LAYOUT.assumed, "projector_hidden_act": ["gelu", "gelu_pytorch_tanh", "gelu_new"]},
        unused=["vocab_size"],
        names={"patch_conv": "v.patch_embd", "ln_pre": "v.pre_ln", "attention_norm": "ln1", "ffn_norm": "ln2"}
        | {"attention.o_proj": "attn_out", **{f"attention.{name}_proj": f"attn_{name}" for name in "qkv"}}
        | {f"feed_forward.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")}
        | {"norm": "mm.input_norm", "patch_merger.merging_layer": "mm.patch_merger"}
        | {"linear_1": "mm.1", "linear_2": "mm.2"},
        rules=lambda config, number: parts.paired_rows(config, "attention"),
    ),
    ["pixtral"],
    shared={"spatial_merge_size": 2, "projector_hidden_act": "gelu", "multimodal_projector_bias": False}
    | {"vision_feature_layer": -1, _TEXT_EPSILON: _TOWER_EPSILON},
    preprocessor=CLIP_COLOURS,
    keys=_tower_keys,
    token_rows={"v.token_embd.img_break": "[IMG_BREAK]"},
)

FAMILIES = (
    parts.DECODER._replace(
        model_type="ministral3",
        model_class="Ministral3ForCausalLM",
        defaults={**llama.MISTRAL.defaults, "vocab_size": 131072, "num_hidden_layers": 34, "head_dim": 128}
        | {"max_position_embeddings": 262144, "rms_norm_eps": 1e-5, "sliding_window": None},
        fallbacks={**parts.DECODER.fallbacks, "rope_parameters": lambda config: _USUAL_ROPE},
        folding=parts.folding(),
        layouts=[
            Architecture(
                "mistral3",
                [_RopeWithTemperature(["linear", "yarn"], yarn_fields=["beta_fast", "beta_slow"]), IgnoredWindow()],
                rules=lambda config, number: parts.paired_rows(config),
            ),
            MlxLayout(
                [MlxRope(reads={temperature.SCALE: 0.0}), MlxWindow(heeds_kinds=True)],
                wrappers={"mistral3": "ministral3"},
            ),
        ],
    ),
    wrapper("mistral3", llama.MISTRAL, LLAVA_SPELLINGS, {LLAVA_TOWER: VISION}, [_PIXTRAL], is_tied=True),
)
