"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL, dense and with experts.

For text they compute what Qwen2 and Qwen3 do. transformers has no class for their language models alone, so a GGUF file
comes back as one of those.
"""

from typing import Any, NamedTuple

from weightcast.families.family import Family, Fields
from weightcast.families.known import qwen
from weightcast.families.known.common.epsilon import ensure_small_epsilon
from weightcast.families.known.common.qwen_rope import InterleavedRope, SectionedRope
from weightcast.families.known.common.qwen_towers import (
    FEATURE_LAYERS,
    SPELLINGS,
    TOWER_2,
    TOWER_2_5,
    TOWER_3,
    TOWER_NAMES,
    USUAL_FEATURE_LAYERS,
)
from weightcast.families.settings import Settings
from weightcast.formats.core.roles import TIE_KEY
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.gguf.metadata import U32
from weightcast.models.config import CONFIG_NAME, Config
from weightcast.runtimes.llama_cpp.keys import Description, Keys, ReadVector, Step
from weightcast.runtimes.llama_cpp.layout import layout_of
from weightcast.runtimes.llama_cpp.settings.attention import HeadsFillWidth, IgnoredWindow
from weightcast.runtimes.llama_cpp.towers import VISION, Tower
from weightcast.runtimes.mlx.record import MlxLayout

_TEXT, _FEATURES_KEY = "text_config", "n_deepstack_layers"
_SCALINGS = ["linear", "dynamic", "yarn"]


def _nested(config: Config) -> Config:
    """transformers 4 has the language model's fields at the top, as does the config of the way back."""
    if config.get(_TEXT) is not None:
        return config
    return {**config, _TEXT: {name: value for name, value in config.items() if name != "vision_config"}}


def _nested_and_tied_by_either(config: Config) -> Config:
    config = _nested(config)
    return {**config, TIE_KEY: True} if isinstance(config[_TEXT], dict) and config[_TEXT].get(TIE_KEY) else config


def _with_outputs_first(tensors: dict[str, Tensor], config: Fields) -> dict[str, Tensor]:
    """The makers publish each expert's matrices transposed, and transformers 5 saves them as it holds them."""
    hidden, inner = config.counts("hidden_size", "moe_intermediate_size")
    usual = {"gate_up_proj": (2 * inner, hidden), "down_proj": (hidden, inner)}
    shapes = {name: usual.get(name.rpartition(".experts.")[2]) for name, each in tensors.items() if each.ndim == 3}
    stacks = {name: shape[::-1] for name, shape in shapes.items() if shape}
    # One of the two stacks may be square, and then the other tells.
    is_transposed = all(tensors[name].shape[1:] == shape for name, shape in stacks.items())
    return tensors | {name: tensors[name].swapaxes(1, 2) for name in stacks if is_transposed}


def _with_inputs_first(tensors: dict[str, Tensor], config: Fields) -> dict[str, Tensor]:
    stacks = {name: each for name, each in tensors.items() if each.ndim == 3 and ".mlp.experts." in name}
    usual = _with_outputs_first(stacks, config)
    return tensors | {name: each.swapaxes(1, 2) for name, each in stacks.items() if usual[name] is each}


class _ComesBackAs(NamedTuple):
    model_type: str

    def to_keys(self, fields: Fields, description: Description) -> None:
        return

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        config["model_type"] = self.model_type


class _IgnoredEpsilon(Step):
    def to_keys(self, fields: Fields, description: Description) -> None:
        ensure_small_epsilon(fields, "takes zero in this architecture")


class _FurtherFeatures:
    """The tower also gives features from some of its inner layers, which are added after the model's first layers."""

    def to_keys(self, fields: Fields, description: Description) -> None:
        tower = Settings(fields.whole, CONFIG_NAME).within("vision_config")
        if not isinstance(layers := tower.get(FEATURE_LAYERS, USUAL_FEATURE_LAYERS), list):
            raise tower.invalid(FEATURE_LAYERS, "a list of the numbers of layers")
        # llama.cpp aborts if it has to add some after the last layer. Text has none to add.
        description.keys[_FEATURES_KEY] = U32(min(len(layers), fields.count("num_hidden_layers") - 1))

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        keys.get(_FEATURES_KEY)


def _for_mlx(text: Family) -> MlxLayout:
    layout = text.layout(MlxLayout)
    assert layout
    if text is not qwen.QWEN3_MOE:
        return layout
    # transformers always normalises the weights of these experts, and mlx-lm looks for a head even where it is tied.
    return layout._replace(assumed={**layout.assumed, "norm_topk_prob": [True]}, needs_head=True)


def _with_vision(
    text: Family, tower: Tower, model_type: str, defaults: dict[str, Any], name: str, *steps: Step
) -> Family:
    layout = layout_of(text)._replace(name=name, steps=[*steps, _ComesBackAs(text.model_type)])
    return text._replace(
        model_type=model_type,
        defaults={**text.defaults, **defaults},
        section=_TEXT,
        usual_config=_nested,
        spellings={**text.spellings, **SPELLINGS},
        ignored={**text.ignored, TOWER_NAMES: VISION},
        layouts=[layout, tower, _for_mlx(text)],
    )


_QWEN2_VL = _with_vision(
    qwen.QWEN2,
    TOWER_2,
    "qwen2_vl",
    {"vocab_size": 152064, "hidden_size": 8192, "intermediate_size": 29568, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
    | {"num_hidden_layers": 80, "max_window_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8},
    "qwen2vl",
    SectionedRope(_SCALINGS, {"mrope": "default"}),
    qwen.WINDOW,
    HeadsFillWidth(),
    _IgnoredEpsilon(),
)._replace(usual_config=_nested_and_tied_by_either)
_DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 5e5}
_STEPS = InterleavedRope(_SCALINGS), IgnoredWindow(switch="use_sliding_window"), _FurtherFeatures()

FAMILIES = (
    _QWEN2_VL,
    _QWEN2_VL._replace(model_type="qwen2_5_vl", layouts=[layout_of(_QWEN2_VL), TOWER_2_5, _for_mlx(qwen.QWEN2)]),
    _with_vision(qwen.QWEN3, TOWER_3, "qwen3_vl", _DEFAULTS, "qwen3vl", *_STEPS),
    _with_vision(
        qwen.QWEN3_MOE,
        TOWER_3,
        "qwen3_vl_moe",
        _DEFAULTS
        | {"intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 16, "norm_topk_prob": True}
        | {"num_local_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408},
        "qwen3vlmoe",
        *_STEPS,
    )._replace(usual_tensors=_with_outputs_first, published_tensors=_with_inputs_first, publishes_stacks=True),
)
