"""Z-Image. Lumina 2 has nearly the same names, but no tokens for padding, and other layers for the timestep."""

from collections.abc import Iterator
from typing import Any

from weightcast.families.diffusion.layers import (
    DiffusionFamily,
    Layer,
    Stored,
    dense,
    exact_count,
    fused,
    linear,
    parameter,
    rms_norm,
    within,
)

# diffusers names these after their patches, which are 2 latents wide and 1 frame long.
_INPUT, _OUTPUT = "all_x_embedder.2-1", "all_final_layer.2-1"
_PATCH_LATENTS = 4
_HEAD_WIDTH = 128


def _width(stored: Stored) -> int:
    return stored.length(0, "cap_embedder.1.bias")


def _block(width: int, *, is_modulated: bool) -> Iterator[Layer]:
    yield fused("attention.qkv", {f"attention.to_{each}": width for each in "qkv"}, has_bias=False)
    yield from (rms_norm(f"attention.{each}_norm", f"attention.norm_{each}") for each in "qk")
    yield linear("attention.out", "attention.to_out.0", has_bias=False)
    yield from (linear(f"feed_forward.w{each}", has_bias=False) for each in "123")
    yield from map(rms_norm, ("attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2"))
    if is_modulated:
        yield dense("adaLN_modulation.0")


def _layers(stored: Stored) -> Iterator[Layer]:
    yield from map(dense, ("t_embedder.mlp.2", "cap_embedder.1"))
    yield rms_norm("cap_embedder.0")
    yield dense("x_embedder", _INPUT)
    yield from map(parameter, ("x_pad_token", "cap_pad_token"))
    for stack in ("noise_refiner", "context_refiner", "layers"):
        layers = list(_block(_width(stored), is_modulated=stack != "context_refiner"))
        if stack != "layers":
            # The refiners are its embedders of the picture and of the text.
            layers = [layer._replace(stays_dense=True) for layer in layers]
        for block in stored.blocks(stack, stack):
            yield from within(block, layers)
    yield from (dense(f"final_layer.{name}", f"{_OUTPUT}.{name}") for name in ("adaLN_modulation.1", "linear"))


def _heads(stored: Stored, head_width: int) -> dict[str, Any]:
    return dict.fromkeys(("n_heads", "n_kv_heads"), exact_count(_width(stored), head_width))


def _config(stored: Stored) -> dict[str, Any]:
    return {
        **_heads(stored, stored.length(0, "layers.0.attention.q_norm.weight", "layers.0.attention.norm_q.weight")),
        "all_patch_size": [2],
        "all_f_patch_size": [1],
        "in_channels": stored.length(1, "x_embedder.weight", f"{_INPUT}.weight") // _PATCH_LATENTS,
        "dim": _width(stored),
        "n_layers": stored.count("layers"),
        "n_refiner_layers": stored.count("noise_refiner"),
        "qk_norm": True,
        "cap_feat_dim": stored.length(0, "cap_embedder.0.weight"),
    }


Z_IMAGE = DiffusionFamily(
    "z_image",
    "Z-Image",
    gguf_architecture="lumina2",
    diffusers_class="ZImageTransformer2DModel",
    time_embedder=dense("t_embedder.mlp.0"),
    layers=_layers,
    measured=_config,
    assumed=lambda stored: {
        **_heads(stored, _HEAD_WIDTH),
        "axes_dims": [32, 48, 48],
        "rope_theta": 256.0,
        "t_scale": 1000.0,
        "norm_eps": 1e-5,
    },
    advisory={"axes_lens": [1536, 512, 512]},
    # No field of the config sets the width of its MLPs.
    has_own_shapes=lambda stored: stored.length(0, "layers.0.feed_forward.w1.weight") == 8 * _width(stored) // 3,
    unused=(r"norm_final\.weight",),
)
