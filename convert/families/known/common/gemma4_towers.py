"""Gemma 4's towers for pictures and for sound. The unified model has only a few matrices in their place."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from weightcast.families import parts
from weightcast.families.family import Fields, Spec
from weightcast.families.known.gemma import GELU
from weightcast.families.roles import Kind, Role
from weightcast.families.rules import Inverse, Regroup, Rule, Softplus, Swap, Unflatten
from weightcast.families.settings import Settings, shown
from weightcast.formats.gguf.metadata import U32
from weightcast.runtimes.llama_cpp.keys import computes_otherwise
from weightcast.runtimes.llama_cpp.towers import (
    ENCODER,
    ENCODER_LAYOUT,
    EPSILON_KEY,
    TEXT_WIDTH,
    TOWER_COUNTS,
    Tower,
    ensure_plain_rope,
)

VISION_MODULES = r"^(model\.)?(vision_tower|vision_embedder|embed_vision)\."
AUDIO_MODULES = r"^(model\.)?(audio_tower|embed_audio)\."

_SEES_AHEAD = "use_bidirectional_attention"
# llama.cpp tells the E models by these widths. In all others, each token of a picture sees the whole picture.
_CAUSAL_WIDTHS = (1536, 2560)
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_COLOURS, _ROPE_BASE, _SUBSAMPLING = 3, 100, "subsample_conv_projection"
_TO_VECTOR = Inverse(Unflatten(0, 1))
# How llama.cpp turns a sound into the tower's input.
_SAMPLING = {"sampling_rate": 16000}
_SPECTRUM = _SAMPLING | {"feature_size": 128, "frame_length": 320, "hop_length": 160, "fft_length": 512}
_SPECTRUM |= {"frame_length_ms": 20, "hop_length_ms": 10, "min_frequency": 0, "max_frequency": 8000}
_SPECTRUM |= {"preemphasis": 0, "fft_overdrive": False, "input_scale_factor": 1}
_MEL_SCALING = {"mel_floor": 0.001, "per_bin_mean": None, "per_bin_stddev": None}


def _tensor(name: str, *shape: int) -> Spec:
    return Spec(name, shape, Role(Kind.TOWER))


def _clipped(config: Fields, matrices: Mapping[str, tuple[int, int]]) -> Iterator[Spec]:
    """Linear layers, which may have bounds for their inputs and their outputs."""
    for module, shape in matrices.items():
        yield _tensor(f"{module}.weight", *shape)
        yield from (_tensor(f"{module}.{bound}") for bound in _BOUNDS if config.get("use_clipped_linears"))


def _bounds_as_vectors(config: Fields, number: int) -> Iterator[Rule]:
    names = (spec.name for spec in config.family.layer(config, number) if not spec.shape)
    return (Rule(name, operations=[_TO_VECTOR]) for name in names)


def _projection(config: Fields, width: str) -> Spec:
    return _tensor("embedding_projection.weight", *config.counts(TEXT_WIDTH, width))


def _ensure_built_in(settings: Settings, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if settings.get(name, value) != value:
            raise computes_otherwise(settings, name, f"always takes {shown(value)}")


def _vision_layer(config: Fields, number: int) -> Iterator[Spec]:
    hidden, inner = config.counts("hidden_size", "intermediate_size")
    matrices = {f"self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"}
    matrices |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner)}
    yield from (*_clipped(config, matrices), *parts.head_norms(config))
    yield from (parts.norm(name, hidden) for name in _VISION_NORMS)


def _vision_outer(config: Fields) -> Iterator[Spec]:
    hidden, patch, positions = config.counts("hidden_size", "patch_size", "position_embedding_size")
    yield _tensor("patch_embedder.input_proj.weight", hidden, patch * patch * _COLOURS)
    yield _tensor("patch_embedder.position_embedding_table", 2, positions, hidden)
    yield from (_tensor(name, hidden) for name in ("std_bias", "std_scale") if config.get("standardize"))
    yield _projection(config, "hidden_size")


def _vision_rules(config: Fields, number: int | None) -> Iterator[Rule]:
    # transformers has the colours of each pixel together, and llama.cpp a plane for each colour.
    patch = config.count("patch_size")
    as_kernel = Regroup(1, patch * patch, _COLOURS), Unflatten(1, _COLOURS), Unflatten(2, patch)
    yield Rule("patch_embedder.input_proj.weight", "v.patch_embd.weight", as_kernel)
    yield from _bounds_as_vectors(config, number or 0)


def _vision_keys(config: Fields, preprocessor: Settings) -> dict[str, Any]:
    hidden, heads, head = config.counts("hidden_size", "num_attention_heads", "head_dim")
    _ensure_built_in(config, {"num_key_value_heads": heads, "head_dim": hidden // heads})
    if head % 4:
        raise config.invalid("head_dim", "a multiple of 4")
    ensure_plain_rope(config, _ROPE_BASE)
    return {}


def _ensure_sees_whole_picture(text: Fields, expected: bool = True) -> None:
    if (text.get(_SEES_AHEAD) == "vision") != expected:
        instead = f"{'always' if expected else 'never'} lets a picture's tokens see ahead in a model of this size"
        raise computes_otherwise(text, _SEES_AHEAD, instead)


_VISION_NORMS = {"input_layernorm": "ln1", "post_attention_layernorm": "attn_post_norm"}
_VISION_NORMS |= {"pre_feedforward_layernorm": "ln2", "post_feedforward_layernorm": "ffn_post_norm"}


def _audio_layer(config: Fields, number: int) -> Iterator[Spec]:
    hidden, inner, heads = config.counts("hidden_size", "intermediate_size", "num_attention_heads")
    matrices = {f"self_attn.{name}": (hidden, hidden) for name in ("q_proj", "k_proj", "v_proj", "post")}
    matrices |= {"lconv1d.linear_start": (2 * hidden, hidden), "lconv1d.linear_end": (hidden, hidden)}
    for module in ("feed_forward1", "feed_forward2"):
        matrices |= {f"{module}.ffw_layer_1": (inner, hidden), f"{module}.ffw_layer_2": (hidden, inner)}
    yield from _clipped(config, matrices)
    yield _tensor("self_attn.relative_k_proj.weight", hidden, hidden)
    yield _tensor("self_attn.per_dim_scale", hidden // heads)
    yield _tensor("lconv1d.depthwise_conv1d.weight", hidden, 1, config.count("conv_kernel_size"))
    yield from (parts.norm(name, hidden) for name in _AUDIO_NAMES if "norm" in name)


def _audio_outer(config: Fields) -> Iterator[Spec]:
    # transformers takes the first number for that of the spectrum's bins too.
    bins, channels = _SPECTRUM["feature_size"], config.get("subsampling_conv_channels")
    if not (isinstance(channels, Sequence) and len(channels) == 2 and channels[0] == bins and type(channels[1]) is int):
        raise config.invalid("subsampling_conv_channels", f"a list of {bins} and another number")
    for number, (outputs, inputs) in enumerate(zip(channels, (1, bins), strict=True)):
        yield _tensor(f"{_SUBSAMPLING}.layer{number}.conv.weight", outputs, inputs, 3, 3)
        yield parts.norm(f"{_SUBSAMPLING}.layer{number}.norm", outputs)
    yield _tensor(f"{_SUBSAMPLING}.input_proj_linear.weight", config.count("hidden_size"), bins // 4 * channels[1])
    outward = _tensor("output_proj.weight", *config.counts("output_proj_dims", "hidden_size"))
    yield from (outward, parts.bias(outward), _projection(config, "output_proj_dims"))


def _audio_rules(config: Fields, number: int | None) -> Iterator[Rule]:
    yield Rule("self_attn.per_dim_scale", "per_dim_scale.weight", [Softplus()])
    yield Rule("lconv1d.depthwise_conv1d.weight", "conv_dw.weight", [Inverse(Unflatten(1, 1))])
    yield from _bounds_as_vectors(config, number or 0)


def _audio_keys(config: Fields, extractor: Settings) -> dict[str, Any]:
    _ensure_built_in(extractor, _SPECTRUM | _MEL_SCALING)
    return {"num_mel_bins": U32(_SPECTRUM["feature_size"])}


_AUDIO_NAMES = {"norm_pre_attn": "attn_pre_norm", "norm_post_attn": "attn_post_norm", "norm_out": "ln2"}
_AUDIO_NAMES |= {"self_attn.post": "attn_out", "self_attn.relative_k_proj": "attn_k_rel"}
_AUDIO_NAMES |= {"lconv1d.linear_start": "conv_pw1", "lconv1d.linear_end": "conv_pw2"}
# llama.cpp's names for these two are the wrong way round.
_AUDIO_NAMES |= {"lconv1d.pre_layer_norm": "conv_norm", "lconv1d.conv_norm": "norm_conv"}
_HALF_STEP = {"pre_layer_norm": "norm", "ffw_layer_1": "up", "ffw_layer_2": "down", "post_layer_norm": "post_norm"}
_AUDIO_NAMES |= {f"feed_forward1.{module}": f"ffn_{name}" for module, name in _HALF_STEP.items()}
_AUDIO_NAMES |= {f"feed_forward2.{module}": f"ffn_{name}_1" for module, name in _HALF_STEP.items()}
_AUDIO_BUILT_IN = {"hidden_act": "silu", "conv_kernel_size": 5, "residual_weight": 0.5, "rms_norm_eps": 1e-6}
_AUDIO_BUILT_IN |= {"attention_chunk_size": 12, "attention_context_left": 13, "attention_context_right": 0}
_AUDIO_BUILT_IN |= {"attention_logit_cap": 50, "gradient_clipping": 1e10}
_LAYOUT = ENCODER_LAYOUT._replace(reals={EPSILON_KEY: "rms_norm_eps"})
_AUDIO = Tower(
    ENCODER._replace(
        model_type="gemma4_audio",
        layer=_audio_layer,
        outer=_audio_outer,
        defaults={**_AUDIO_BUILT_IN, "hidden_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 8}
        | {"subsampling_conv_channels": [128, 32], "output_proj_dims": 1536, "use_clipped_linears": True},
        fallbacks={"intermediate_size": lambda config: 4 * config.count("hidden_size")},
        layer_prefix="layers.",
        spellings={AUDIO_MODULES: "", r"\.linear\.weight$": ".weight"},
    ),
    _LAYOUT._replace(
        name="gemma4a",
        counts={key: name for key, name in TOWER_COUNTS.items() if key not in ("image_size", "patch_size")},
        assumed={name: [value] for name, value in _AUDIO_BUILT_IN.items()},
        unused=["attention_invalid_logits_value", "use_clipped_linears"],
        names=_AUDIO_NAMES
        | {f"{_SUBSAMPLING}.layer{number}.conv": f"a.conv1d.{number}" for number in (0, 1)}
        | {f"{_SUBSAMPLING}.layer{number}.norm": f"a.conv1d.{number}.norm" for number in (0, 1)}
        | {f"{_SUBSAMPLING}.input_proj_linear": "a.input_projection", "output_proj": "a.pre_encode.out"}
        | {"embedding_projection": "mm.a.input_projection"},
        rules=_audio_rules,
    ),
    ["gemma4_audio"],
    preprocessor={},
    keys=_audio_keys,
)
# llama.cpp insists on a size for pictures, though this model takes any.
_VISION_DEFAULTS = {"image_size": 224, "patch_size": 16, "pooling_kernel_size": 3, "rms_norm_eps": 1e-6}
_VISION_COUNTS = TOWER_COUNTS | {"projector.scale_factor": "pooling_kernel_size"}
TOWER = Tower(
    ENCODER._replace(
        model_type="gemma4_vision",
        layer=_vision_layer,
        outer=_vision_outer,
        defaults={**_VISION_DEFAULTS, "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16}
        | {"num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 64, "position_embedding_size": 10240}
        | {"hidden_activation": GELU["hidden_activation"][0]},
        layer_prefix="encoder.layers.",
        spellings={VISION_MODULES: "", r"\.linear\.weight$": ".weight"},
    ),
    _LAYOUT._replace(
        name="gemma4v",
        counts=_VISION_COUNTS,
        # Newer releases of llama.cpp ignore the key for the activation.
        assumed=GELU,
        unused=[
            *("use_clipped_linears", "attention_bias", "global_head_dim"),
            *("default_output_length", "max_position_embeddings"),
        ],
        names=_VISION_NORMS
        | {"self_attn.o_proj": "attn_out", "patch_embedder.position_embedding_table": "v.position_embd.weight"}
        | {"std_bias": "v.std_bias", "std_scale": "v.std_scale", "embedding_projection": "mm.input_projection"},
        rules=_vision_rules,
    ),
    ["gemma4_vision"],
    check_text=lambda text: _ensure_sees_whole_picture(text, text.count("hidden_size") not in _CAUSAL_WIDTHS),
    activation="hidden_activation",
    preprocessor={"do_normalize": False, "image_mean": 0.0, "image_std": 1.0},
    keys=_vision_keys,
    audio=_AUDIO,
)


def _unified_patch(config: Fields) -> int:
    """The number of pixels that become one token."""
    return (config.count("patch_size") * config.count("pooling_kernel_size")) ** 2


def _unified_outer(config: Fields) -> Iterator[Spec]:
    hidden, values = config.count("mm_embed_dim"), _unified_patch(config) * _COLOURS
    norms = map(parts.norm, ("patch_ln1", "patch_ln2", "pos_norm"), (values, hidden, hidden))
    for weight in (_tensor("patch_dense.weight", hidden, values), *norms):
        yield from (weight, parts.bias(weight))
    yield _tensor("pos_embedding", config.count("mm_posemb_size"), 2, hidden)
    yield _projection(config, "output_proj_dims")


def _unified_rules(config: Fields, number: int | None) -> Iterator[Rule]:
    for name, axis in {"patch_dense.weight": 1, "patch_ln1.weight": 0, "patch_ln1.bias": 0}.items():
        yield Rule(name, operations=[Regroup(axis, _unified_patch(config), _COLOURS)])
    yield Rule("pos_embedding", "v.position_embd.weight", [Swap(0, 1)])


def _unified_audio_keys(config: Fields, extractor: Settings) -> dict[str, Any]:
    _ensure_built_in(extractor, _SAMPLING | {"audio_samples_per_token": _SAMPLES})
    return _NO_LAYERS | {"num_mel_bins": U32(_SAMPLES)}


_SAMPLES = 640
# A family has at least one layer and one head. These towers have an empty layer, of which the file says nothing.
_EMPTY_LAYER = {"num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 1}
_NO_LAYERS = dict.fromkeys(("block_count", "attention.head_count", "feed_forward_length"), U32(0))
_UNIFIED_AUDIO = Tower(
    ENCODER._replace(
        model_type="gemma4_unified_audio",
        outer=lambda config: [_projection(config, "hidden_size")],
        defaults={**_EMPTY_LAYER, "hidden_size": _SAMPLES, "rms_norm_eps": 1e-6},
        spellings={AUDIO_MODULES: ""},
    ),
    _AUDIO.layout._replace(
        name="gemma4ua",
        assumed={name: [_SAMPLES] for name in ("audio_embed_dim", "audio_samples_per_token", "output_proj_dims")}
        | {"rms_norm_eps": [1e-6]},
        rules=ENCODER_LAYOUT.rules,
    ),
    ["gemma4_unified_audio"],
    preprocessor={},
    keys=_unified_audio_keys,
)
UNIFIED_TOWER = TOWER._replace(
    family=ENCODER._replace(
        model_type="gemma4_unified_vision",
        outer=_unified_outer,
        defaults={**_VISION_DEFAULTS, **_EMPTY_LAYER, "mm_posemb_size": 1120}
        | {"mm_embed_dim": 3840, "output_proj_dims": 3840},
        spellings={VISION_MODULES: "", r"^multimodal_embedder\.": ""},
    ),
    layout=_LAYOUT._replace(
        name="gemma4uv",
        counts=_VISION_COUNTS | {"embedding_length": "mm_embed_dim"},
        unused=["model_patch_size", "num_soft_tokens"],
        names={"patch_dense": "v.patch_embd", "embedding_projection": "mm.input_projection"}
        | {"patch_ln1": "v.patch_norm.1", "patch_ln2": "v.patch_norm.2", "pos_norm": "v.patch_norm.3"},
        rules=_unified_rules,
    ),
    model_types=["gemma4_unified_vision"],
    check_text=_ensure_sees_whole_picture,
    activation=None,
    keys=lambda config, preprocessor: _NO_LAYERS,
    audio=_UNIFIED_AUDIO,
)
