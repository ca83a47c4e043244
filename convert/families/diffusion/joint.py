"""SD3, Flux and Qwen-Image, whose blocks have a stream for the picture and one for the text, and attend over both."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from weightcast.families.diffusion.layers import (
    DiffusionFamily,
    Layer,
    Module,
    Stored,
    dense,
    exact_count,
    fused,
    linear,
    parameter,
    rms_norm,
    shift_and_scale,
    within,
)

_TIME, _POOLED, _GUIDANCE = (f"time_text_embed.{name}_embedder" for name in ("timestep", "text", "guidance"))
_HEAD_WIDTH, _SD3_HEAD_WIDTH = 128, 64
_ROPE_AXES = [16, 56, 56]
# A patch of 2 by 2 latents, with 16 channels.
_PATCH_VALUES = 64


class _Stream(NamedTuple):
    """diffusers' names for the layers of one stream."""

    projections: tuple[str, ...]
    norms: tuple[str, ...]
    output: str
    modulation: str = ""
    mlp: str = ""


def _picture_stream(attention: str) -> _Stream:
    projections, norms = (f"{attention}.to_{each}" for each in "qkv"), (f"{attention}.norm_{each}" for each in "qk")
    return _Stream(tuple(projections), tuple(norms), f"{attention}.to_out.0", "norm1.linear", "ff")


_PICTURE = _picture_stream("attn")
_TEXT = _Stream(
    ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
    ("attn.norm_added_q", "attn.norm_added_k"),
    "attn.to_add_out",
    "norm1_context.linear",
    "ff_context",
)


def _final_layer(width: int) -> Iterator[Layer]:
    yield shift_and_scale("final_layer.adaLN_modulation.1", "norm_out.linear", width)
    yield dense("final_layer.linear", "proj_out")


def _flux_width(stored: Stored) -> int:
    return stored.length(0, "img_in.bias", "x_embedder.bias")


def _has_guidance(stored: Stored) -> bool:
    return stored.has("guidance_in.in_layer.weight", f"{_GUIDANCE}.linear_1.weight")


def _flux_norms(module: str, stream: _Stream) -> Iterator[Layer]:
    for own, name in zip(("query_norm", "key_norm"), stream.norms, strict=True):
        yield rms_norm(f"{module}.{own}", name)._replace(weight_name="scale")


def _flux_stream(own: str, stream: _Stream, width: int) -> Iterator[Layer]:
    yield dense(f"{own}_mod.lin", stream.modulation)
    yield fused(f"{own}_attn.qkv", dict.fromkeys(stream.projections, width))
    yield from _flux_norms(f"{own}_attn.norm", stream)
    yield linear(f"{own}_attn.proj", stream.output)
    yield linear(f"{own}_mlp.0", f"{stream.mlp}.net.0.proj")
    yield linear(f"{own}_mlp.2", f"{stream.mlp}.net.2")


def _flux_layers(stored: Stored) -> Iterator[Layer]:
    width = _flux_width(stored)
    yield dense("time_in.out_layer", f"{_TIME}.linear_2")
    for own, name in {"vector_in": _POOLED, **({"guidance_in": _GUIDANCE} if _has_guidance(stored) else {})}.items():
        yield dense(f"{own}.in_layer", f"{name}.linear_1")
        yield dense(f"{own}.out_layer", f"{name}.linear_2")
    yield dense("img_in", "x_embedder")
    yield dense("txt_in", "context_embedder")
    for block in stored.blocks("double_blocks", "transformer_blocks"):
        yield from within(block, [*_flux_stream("img", _PICTURE, width), *_flux_stream("txt", _TEXT, width)])
    single = [
        dense("modulation.lin", "norm.linear"),
        fused("linear1", dict.fromkeys(_PICTURE.projections, width) | {"proj_mlp": 4 * width}),
        *_flux_norms("norm", _PICTURE),
        linear("linear2", "proj_out"),
    ]
    for block in stored.blocks("single_blocks", "single_transformer_blocks"):
        yield from within(block, single)
    yield from _final_layer(width)


def _heads(width: int, head_width: int) -> dict[str, Any]:
    return {"attention_head_dim": head_width, "num_attention_heads": exact_count(width, head_width)}


def _flux_config(stored: Stored) -> dict[str, Any]:
    norm, name = "single_blocks.0.norm.key_norm", "single_transformer_blocks.0.attn.norm_k.weight"
    return {
        **_heads(_flux_width(stored), stored.length(0, f"{norm}.scale", name) or stored.length(0, f"{norm}.weight")),
        "in_channels": stored.length(1, "img_in.weight", "x_embedder.weight"),
        "out_channels": stored.length(0, "final_layer.linear.bias", "proj_out.bias"),
        "num_layers": stored.count("double_blocks", "transformer_blocks"),
        "num_single_layers": stored.count("single_blocks", "single_transformer_blocks"),
        "joint_attention_dim": stored.length(1, "txt_in.weight", "context_embedder.weight"),
        "pooled_projection_dim": stored.length(1, "vector_in.in_layer.weight", f"{_POOLED}.linear_1.weight"),
        "guidance_embeds": _has_guidance(stored),
    }


def _sd3_width(stored: Stored) -> int:
    return stored.length(0, "context_embedder.bias")


def _sd3_norm_width(stored: Stored) -> int:
    return stored.length(0, "joint_blocks.0.x_block.attn.ln_q.weight", "transformer_blocks.0.attn.norm_q.weight")


def _sd3_dual_blocks(stored: Stored) -> list[int]:
    blocks = enumerate(stored.blocks("joint_blocks", "transformer_blocks"))
    return [
        at for at, (own, name) in blocks if stored.has(f"{own}x_block.attn2.qkv.weight", f"{name}attn2.to_q.weight")
    ]


def _sd3_attention(own: str, stream: _Stream, stored: Stored) -> Iterator[Layer]:
    yield fused(f"{own}.qkv", dict.fromkeys(stream.projections, _sd3_width(stored)))
    if _sd3_norm_width(stored):
        yield from (rms_norm(f"{own}.ln_{each}", name) for each, name in zip("qk", stream.norms, strict=True))


def _sd3_stream(own: str, stream: _Stream, stored: Stored) -> Iterator[Layer]:
    yield dense(f"{own}.adaLN_modulation.1", stream.modulation)
    yield from _sd3_attention(f"{own}.attn", stream, stored)
    yield linear(f"{own}.attn.proj", stream.output)
    yield linear(f"{own}.mlp.fc1", f"{stream.mlp}.net.0.proj")
    yield linear(f"{own}.mlp.fc2", f"{stream.mlp}.net.2")


def _sd3_layers(stored: Stored) -> Iterator[Layer]:
    width, duals = _sd3_width(stored), _sd3_dual_blocks(stored)
    yield dense("t_embedder.mlp.2", f"{_TIME}.linear_2")
    yield dense("y_embedder.mlp.0", f"{_POOLED}.linear_1")
    yield dense("y_embedder.mlp.2", f"{_POOLED}.linear_2")
    yield dense("x_embedder.proj", "pos_embed.proj", Module.CONV2D)
    yield parameter("pos_embed", "pos_embed.pos_embed")
    yield dense("context_embedder")
    blocks = list(stored.blocks("joint_blocks", "transformer_blocks"))
    for number, block in enumerate(blocks):
        layers = list(_sd3_stream("x_block", _PICTURE, stored))
        if number in duals:
            second = _picture_stream("attn2")
            layers += [*_sd3_attention("x_block.attn2", second, stored), linear("x_block.attn2.proj", second.output)]
        if block != blocks[-1]:
            layers += _sd3_stream("context_block", _TEXT, stored)
        else:
            # Nothing reads the text after the last block, so there it is only attended to.
            layers.append(shift_and_scale("context_block.adaLN_modulation.1", _TEXT.modulation, width))
            layers += _sd3_attention("context_block.attn", _TEXT, stored)
        yield from within(block, layers)
    yield from _final_layer(width)


def _sd3_config(stored: Stored) -> dict[str, Any]:
    patches = "x_embedder.proj.weight", "pos_embed.proj.weight"
    patch, norm_width = stored.length(2, *patches), _sd3_norm_width(stored)
    return {
        **(_heads(_sd3_width(stored), norm_width) if norm_width else {}),
        "patch_size": patch,
        "in_channels": stored.length(1, *patches),
        "out_channels": stored.length(0, "final_layer.linear.bias", "proj_out.bias") // (patch**2 or 1),
        "num_layers": stored.count("joint_blocks", "transformer_blocks"),
        "joint_attention_dim": stored.length(1, "context_embedder.weight"),
        "caption_projection_dim": _sd3_width(stored),
        "pooled_projection_dim": stored.length(1, "y_embedder.mlp.0.weight", f"{_POOLED}.linear_1.weight"),
        "pos_embed_max_size": math.isqrt(stored.length(1, "pos_embed", "pos_embed.pos_embed")),
        "dual_attention_layers": _sd3_dual_blocks(stored),
        "qk_norm": "rms_norm" if norm_width else None,
    }


# Only Qwen-Image-Layered has this.
_LAYER_EMBEDDING = "time_text_embed.addition_t_embedding"


def _qwen_layers(stored: Stored) -> Iterator[Layer]:
    """Its makers publish diffusers' layout, so the two are the same."""
    yield from map(dense, (f"{_TIME}.linear_2", "img_in", "txt_in"))
    yield rms_norm("txt_norm")
    if stored.has(f"{_LAYER_EMBEDDING}.weight"):
        yield dense(_LAYER_EMBEDDING, module=Module.EMBEDDING)
    layers: list[Layer] = []
    for own, stream in (("img", _PICTURE), ("txt", _TEXT)):
        layers += [dense(f"{own}_mod.1"), *map(rms_norm, stream.norms)]
        layers += map(linear, (*stream.projections, stream.output, f"{own}_mlp.net.0.proj", f"{own}_mlp.net.2"))
    for block in stored.blocks("transformer_blocks", "transformer_blocks"):
        yield from within(block, layers)
    yield from map(dense, ("norm_out.linear", "proj_out"))


def _qwen_config(stored: Stored) -> dict[str, Any]:
    return {
        **_heads(stored.length(0, "img_in.bias"), stored.length(0, "transformer_blocks.0.attn.norm_q.weight")),
        "in_channels": stored.length(1, "img_in.weight"),
        "num_layers": stored.count("transformer_blocks"),
        "joint_attention_dim": stored.length(0, "txt_norm.weight"),
        "use_additional_t_cond": stored.has(f"{_LAYER_EMBEDDING}.weight"),
    }


SD3 = DiffusionFamily(
    "sd3",
    "SD3",
    gguf_architecture="sd3",
    diffusers_class="SD3Transformer2DModel",
    time_embedder=dense("t_embedder.mlp.0", f"{_TIME}.linear_1"),
    layers=_sd3_layers,
    measured=_sd3_config,
    assumed=lambda stored: _heads(_sd3_width(stored), _SD3_HEAD_WIDTH),
    advisory={"sample_size": 128},
)
FLUX = DiffusionFamily(
    "flux",
    "Flux",
    gguf_architecture="flux",
    diffusers_class="FluxTransformer2DModel",
    time_embedder=dense("time_in.in_layer", f"{_TIME}.linear_1"),
    layers=_flux_layers,
    measured=_flux_config,
    assumed=lambda stored: {**_heads(_flux_width(stored), _HEAD_WIDTH), "axes_dims_rope": _ROPE_AXES, "patch_size": 1},
)
QWEN_IMAGE = DiffusionFamily(
    "qwen_image",
    "Qwen-Image",
    gguf_architecture="qwen_image",
    diffusers_class="QwenImageTransformer2DModel",
    time_embedder=dense(f"{_TIME}.linear_1"),
    layers=_qwen_layers,
    measured=_qwen_config,
    assumed=lambda stored: {
        **_heads(stored.length(0, "img_in.bias"), _HEAD_WIDTH),
        "axes_dims_rope": _ROPE_AXES,
        "patch_size": 2,
        "out_channels": 16,
        "use_layer3d_rope": stored.has(f"{_LAYER_EMBEDDING}.weight"),
    },
    # Mage-Flow has the same names, and larger patches.
    has_own_shapes=lambda stored: stored.length(0, "proj_out.bias") <= _PATCH_VALUES,
    flags={"__index_timestep_zero__": "zero_cond_t"},
)
