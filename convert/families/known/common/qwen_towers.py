"""The vision towers of Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5. They take pictures of any size."""

from collections.abc import Iterator
from functools import partial
from math import isqrt
from typing import Any

from weightcast.families import parts
from weightcast.families.family import COMPUTED, Fields, Spec
from weightcast.families.known.common.qwen_rope import ensure_sections_suit_pictures
from weightcast.families.roles import Kind, Role
from weightcast.families.rules import Inverse, Rule, Split, Unflatten
from weightcast.families.settings import Settings
from weightcast.formats.common import limits
from weightcast.formats.gguf.metadata import F32, U32, Array
from weightcast.runtimes.llama_cpp.keys import computes_otherwise
from weightcast.runtimes.llama_cpp.towers import (
    CLIP_COLOURS,
    ENCODER,
    ENCODER_LAYOUT,
    EPSILON_KEY,
    TEXT_WIDTH,
    TOWER_COUNTS,
    Tower,
    ensure_plain_rope,
)

SPELLINGS = {r"^(model\.)?language_model\.(model\.)?(?!lm_head)": "model."}
TOWER_NAMES = r"^(model\.)?visual\."
FEATURE_LAYERS, USUAL_FEATURE_LAYERS = "deepstack_visual_indexes", [8, 16, 24]
_TEXT_LAYERS = "text_config.num_hidden_layers"
# transformers fixes the first for a tower's norms. The second is llama.cpp's window, in pixels.
_EPSILON, _WINDOW = 1e-6, 112
# A token stands for a square of two by two patches, in two frames.
_MERGED, _FRAMES = 2, 2


def _width(config: Fields) -> int:
    """Qwen2-VL's `hidden_size` is that of the tower's results."""
    return config.count("embed_dim" if "embed_dim" in config.family.defaults else "hidden_size")


def _with_biases(*weights: Spec) -> list[Spec]:
    return [*weights, *map(parts.bias, weights)]


def _attention(config: Fields) -> list[Spec]:
    width = _width(config)
    return _with_biases(parts.linear("attn.qkv", 3 * width, width), parts.linear("attn.proj", width, width))


def _plain_layer(prefix: str, config: Fields, number: int) -> list[Spec]:
    width, inner = _width(config), config.count("intermediate_size")
    mlp = parts.linear(f"mlp.{prefix}fc1", inner, width), parts.linear(f"mlp.{prefix}fc2", width, inner)
    return [*_attention(config), *_with_biases(parts.norm("norm1", width), parts.norm("norm2", width), *mlp)]


def _gated_layer(config: Fields, number: int) -> list[Spec]:
    norms = (parts.norm(name, _width(config)) for name in ("norm1", "norm2"))
    return [*norms, *_attention(config), *_with_biases(*parts.mlp(config))]


def _patches(config: Fields) -> Spec:
    patch = config.count("patch_size")
    return Spec("patch_embed.proj.weight", (_width(config), 3, _FRAMES, patch, patch), Role(Kind.TOWER))


def _merger(config: Fields, inward: str, outward: str) -> list[Spec]:
    merged = _MERGED**2 * _width(config)
    return _with_biases(parts.linear(inward, merged, merged), parts.linear(outward, config.count(TEXT_WIDTH), merged))


def _outer_2(config: Fields) -> Iterator[Spec]:
    yield _patches(config)
    yield (norm := parts.norm("merger.ln_q", _width(config)))
    yield from [] if config.family.layer is _gated_layer else [parts.bias(norm)]
    yield from _merger(config, "merger.mlp.0", "merger.mlp.2")


def _outer_3(config: Fields) -> Iterator[Spec]:
    width = _width(config)
    yield from _with_biases(_patches(config))
    yield parts.linear("pos_embed", config.count("num_position_embeddings"), width, Kind.POSITIONS)
    norms = {"merger": width} | dict.fromkeys(_feature_mergers(config), _MERGED**2 * width)
    for module, size in norms.items():
        yield from _with_biases(parts.norm(f"{module}.norm", size))
        yield from _merger(config, f"{module}.linear_fc1", f"{module}.linear_fc2")


def _feature_mergers(config: Fields) -> dict[str, int]:
    """The modules that take features from inner layers, each with its layer."""
    layers = config.get(FEATURE_LAYERS) if FEATURE_LAYERS in config.family.defaults else []
    depth = config.count("depth")
    are_layers = isinstance(layers, list) and all(isinstance(each, int) and 0 <= each < depth for each in layers)
    if not are_layers or len(set(layers)) != len(layers):
        raise config.invalid(FEATURE_LAYERS, f"a list of different numbers below the depth of {depth}")
    return {f"deepstack_merger_list.{place}": layer for place, layer in enumerate(layers)}


def _rules(config: Fields, number: int | None) -> Iterator[Rule]:
    # llama.cpp has one convolution for each of the two frames.
    frames = Split(2, [1] * _FRAMES), Inverse(Unflatten(2, 1))
    yield Rule("patch_embed.proj.weight", ["v.patch_embd.weight", "v.patch_embd.weight.1"], frames)
    for leaf in ("weight", "bias"):
        if config.family.outer is _outer_2:
            yield Rule(f"attn.qkv.{leaf}", [f"attn_{name}.{leaf}" for name in "qkv"], [Split(0, [_width(config)] * 3)])
        for module, layer in _feature_mergers(config).items():
            for name in ("norm", "linear_fc1", "linear_fc2"):
                yield Rule(f"{module}.{name}.{leaf}", f"v.deepstack.{layer}.{name.removeprefix('linear_')}.{leaf}")


def _keys(config: Fields) -> dict[str, Any]:
    if _width(config) % (4 * config.count("num_heads")):
        raise computes_otherwise(config, "num_heads", "needs heads whose size is a multiple of 4")
    ensure_plain_rope(config)
    return {EPSILON_KEY: F32(_EPSILON), "spatial_merge_size": U32(_MERGED)}


def _keys_2(config: Fields, preprocessor: Settings) -> dict[str, Any]:
    if config.count("intermediate_size") == _width(config):
        raise computes_otherwise(config, "intermediate_size", "exchanges the two matrices of a square network")
    # Pictures may have any size, but llama.cpp needs this key.
    return _keys(config) | {"image_size": U32(40 * config.count("patch_size"))}


def _keys_2_5(config: Fields, preprocessor: Settings) -> dict[str, Any]:
    """Every `period`-th layer sees the whole picture, and the others see a window."""
    limits.TENSORS.enforce(depth := config.count("depth"))
    if not isinstance(listed := config.get("fullatt_block_indexes"), list):
        raise config.invalid("fullatt_block_indexes", "a list of the numbers of layers")
    full = [layer for layer in range(depth) if layer in listed]
    period = [*full, depth][0] + 1
    if full != list(range(period - 1, depth, period)):
        raise computes_otherwise(config, "fullatt_block_indexes", "spaces the layers with full attention evenly")
    return _keys_2(config, preprocessor) | {"n_wa_pattern": U32(period)}


def _keys_3(config: Fields, preprocessor: Settings) -> dict[str, Any]:
    limits.TENSORS.enforce(depth := config.count("depth"))
    positions, layers = config.count("num_position_embeddings"), _feature_mergers(config).values()
    if isqrt(positions) ** 2 != positions:
        raise config.invalid("num_position_embeddings", "a square number")
    if len(layers) >= config.count(_TEXT_LAYERS):
        raise computes_otherwise(config, FEATURE_LAYERS, "can't add features after the language model's last layer")
    return _keys(config) | {
        "image_size": U32(isqrt(positions) * config.count("patch_size")),
        "is_deepstack_layers": Array(bool, [layer in layers for layer in range(depth)]),
    }


_ENCODER = ENCODER._replace(
    defaults={"depth": 32, "num_heads": 16, "patch_size": 14},
    aliases={"num_hidden_layers": "depth", "num_attention_heads": "num_heads", "in_chans": "in_channels"},
    layer_prefix="blocks.",
    spellings={TOWER_NAMES: ""},
    ignored={r"\.inv_freq$": COMPUTED},
)
_NAMES = {"norm1": "ln1", "norm2": "ln2", "attn.qkv": "attn_qkv", "attn.proj": "attn_out"}
_NAMES |= {"patch_embed.proj": "v.patch_embd", "pos_embed": "v.position_embd"}
_NAMES |= {"mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down", "mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"}
_NAMES |= {"merger.ln_q": "v.post_ln", "merger.mlp.0": "mm.0", "merger.mlp.2": "mm.2"}
_NAMES |= {"merger.norm": "v.post_ln", "merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"}
_LAYOUT = ENCODER_LAYOUT._replace(
    counts={key: name for key, name in TOWER_COUNTS.items() if key != "image_size"},
    reals={},
    assumed={"in_channels": [3], "spatial_merge_size": [_MERGED], "temporal_patch_size": [_FRAMES]},
    # The last two only repeat other sizes, and the first is for videos.
    unused=["tokens_per_second", "spatial_patch_size", "out_hidden_size"],
    names=_NAMES,
    rules=_rules,
)


def _types(*stems: str) -> list[str]:
    return [stem + ending for stem in stems for ending in ("", "_vision")]


TOWER_2 = Tower(
    _ENCODER._replace(
        model_type="qwen2_vl_vision",
        layer=partial(_plain_layer, ""),
        outer=_outer_2,
        defaults={**_ENCODER.defaults, "embed_dim": 1280, "mlp_ratio": 4, "hidden_act": "quick_gelu"},
        fallbacks={"intermediate_size": lambda config: int(_width(config) * config.real("mlp_ratio"))},
    ),
    _LAYOUT._replace(
        name="qwen2vl_merger",
        counts={**_LAYOUT.counts, "embedding_length": "embed_dim"},
        unused=[*_LAYOUT.unused, "hidden_size"],
    ),
    _types("qwen2_vl"),
    preprocessor=CLIP_COLOURS,
    keys=_keys_2,
)
TOWER_2_5 = Tower(
    _ENCODER._replace(
        model_type="qwen2_5_vl_vision",
        layer=_gated_layer,
        outer=_outer_2,
        defaults={**_ENCODER.defaults, "hidden_size": 3584, "intermediate_size": 3420, "hidden_act": "silu"}
        | {"fullatt_block_indexes": [7, 15, 23, 31]},
    ),
    _LAYOUT._replace(name="qwen2.5vl_merger", assumed={**_LAYOUT.assumed, "window_size": [_WINDOW]}),
    _types("qwen2_5_vl"),
    preprocessor=CLIP_COLOURS,
    keys=_keys_2_5,
)
# Qwen3-VL's tower is this one with features from inner layers.
TOWER_3_5 = Tower(
    _ENCODER._replace(
        model_type="qwen3_5_vision",
        layer=partial(_plain_layer, "linear_"),
        outer=_outer_3,
        defaults={**_ENCODER.defaults, "depth": 27, "patch_size": 16, "hidden_size": 1152, "intermediate_size": 4304}
        | {"num_position_embeddings": 2304, "hidden_act": "gelu_pytorch_tanh"},
    ),
    _LAYOUT._replace(name="qwen3vl_merger", unused=[*_LAYOUT.unused, FEATURE_LAYERS]),
    _types("qwen3_5", "qwen3_5_moe", "qwen4_exp", "qwen4_moe"),
    preprocessor=CLIP_COLOURS,
    keys=_keys_3,
    shared={_TEXT_LAYERS: None},
    check_text=partial(ensure_sections_suit_pictures, [11, 11, 10]),
)
TOWER_3 = TOWER_3_5._replace(
    family=TOWER_3_5.family._replace(
        model_type="qwen3_vl_vision", defaults={**TOWER_3_5.family.defaults, FEATURE_LAYERS: USUAL_FEATURE_LAYERS}
    ),
    model_types=_types("qwen3_vl", "qwen3_vl_moe"),
    check_text=partial(ensure_sections_suit_pictures, [24, 20, 20]),
)
