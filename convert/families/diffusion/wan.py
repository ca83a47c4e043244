"""Wan 2.1 and 2.2, from text or from a picture to video."""

import math
from collections.abc import Iterator
from typing import Any

from weightcast.families.diffusion.layers import (
    DiffusionFamily,
    Layer,
    Module,
    Stored,
    dense,
    exact_count,
    linear,
    parameter,
    rms_norm,
    within,
)

_TIME, _TEXT, _PICTURE = (f"condition_embedder.{name}_embedder" for name in ("time", "text", "image"))
# Only the model that is given a first and a last frame has these.
_FRAME_POSITIONS = "img_emb.emb_pos", f"{_PICTURE}.pos_embed"
_HEAD_WIDTH = 128


def _width(stored: Stored) -> int:
    return stored.length(0, "patch_embedding.bias")


def _picture_width(stored: Stored) -> int:
    return stored.length(0, "img_emb.proj.0.weight", f"{_PICTURE}.norm1.weight")


def _block(takes_picture: bool) -> Iterator[Layer]:
    yield parameter("modulation", "scale_shift_table")
    for own, name in (("self_attn", "attn1"), ("cross_attn", "attn2")):
        yield from (linear(f"{own}.{each}", f"{name}.to_{each}") for each in "qkv")
        yield linear(f"{own}.o", f"{name}.to_out.0")
        yield from (rms_norm(f"{own}.norm_{each}", f"{name}.norm_{each}") for each in "qk")
    if takes_picture:
        yield from (linear(f"cross_attn.{each}_img", f"attn2.add_{each}_proj") for each in "kv")
        yield rms_norm("cross_attn.norm_k_img", "attn2.norm_added_k")
    yield dense("norm3", "norm2", Module.NORM)
    yield linear("ffn.0", "ffn.net.0.proj")
    yield linear("ffn.2", "ffn.net.2")


def _layers(stored: Stored) -> Iterator[Layer]:
    yield dense("time_embedding.2", f"{_TIME}.linear_2")
    yield dense("time_projection.1", "condition_embedder.time_proj")
    yield dense("text_embedding.0", f"{_TEXT}.linear_1")
    yield dense("text_embedding.2", f"{_TEXT}.linear_2")
    yield dense("patch_embedding", module=Module.CONV3D)
    if takes_picture := bool(_picture_width(stored)):
        yield dense("img_emb.proj.0", f"{_PICTURE}.norm1", Module.NORM)
        yield dense("img_emb.proj.1", f"{_PICTURE}.ff.net.0.proj")
        yield dense("img_emb.proj.3", f"{_PICTURE}.ff.net.2")
        yield dense("img_emb.proj.4", f"{_PICTURE}.norm2", Module.NORM)
    if stored.has(*_FRAME_POSITIONS):
        yield parameter(*_FRAME_POSITIONS)
    for block in stored.blocks("blocks", "blocks"):
        yield from within(block, _block(takes_picture))
    yield parameter("head.modulation", "scale_shift_table")
    yield dense("head.head", "proj_out")


def _config(stored: Stored) -> dict[str, Any]:
    patch = [stored.length(axis, "patch_embedding.weight") for axis in (2, 3, 4)]
    return {
        "patch_size": patch,
        "in_channels": stored.length(1, "patch_embedding.weight"),
        "out_channels": stored.length(0, "head.head.bias", "proj_out.bias") // (math.prod(patch) or 1),
        "text_dim": stored.length(1, "text_embedding.0.weight", f"{_TEXT}.linear_1.weight"),
        "freq_dim": stored.length(1, "time_embedding.0.weight", f"{_TIME}.linear_1.weight"),
        "ffn_dim": stored.length(0, "blocks.0.ffn.0.bias", "blocks.0.ffn.net.0.proj.bias"),
        "num_layers": stored.count("blocks"),
        "cross_attn_norm": True,
        "image_dim": _picture_width(stored) or None,
        "added_kv_proj_dim": _width(stored) if _picture_width(stored) else None,
        "pos_embed_seq_len": stored.length(1, *_FRAME_POSITIONS) or None,
    }


WAN = DiffusionFamily(
    "wan",
    "Wan",
    gguf_architecture="wan",
    diffusers_class="WanTransformer3DModel",
    time_embedder=dense("time_embedding.0", f"{_TIME}.linear_1"),
    layers=_layers,
    measured=_config,
    assumed=lambda stored: {
        "attention_head_dim": _HEAD_WIDTH,
        "num_attention_heads": exact_count(_width(stored), _HEAD_WIDTH),
        "eps": 1e-6,
    },
    advisory={"qk_norm": "rms_norm_across_heads", "rope_max_seq_len": 1024},
    unused=(
        # diffusers once had a norm for the picture's queries, which it never applied, and its files still have that.
        r"blocks\.\d+\.attn2\.norm_added_q\.weight",
        # Repackaged files may have a tensor whose name is a label, such as `model_type.Wan2_1-FLF2V-14B-720P`.
        r"model_type\..+",
    ),
)
