"""The UNets of SD 1.5 and SDXL, with those for inpainting and SDXL's refiner.

The original layout numbers the steps on the way down and on the way up, and diffusers numbers them within each level.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from weightcast.families.diffusion.layers import (
    UNTOLD,
    DiffusionFamily,
    Layer,
    Module,
    Stored,
    dense,
    exact_count,
    linear,
    within,
)
from weightcast.models.config import Config

_FIRST_CONVOLUTION = "input_blocks.0.0", "conv_in"
_MIDDLE_ATTENTION = "middle_block.1.", "mid_block.attentions.0."
_SIZE_EMBEDDER = "label_emb.0.0.weight", "add_embedding.linear_1.weight"
# SD 2 and its unCLIP models have the names of these families, and a text encoder of this width.
_SD2_TEXT_WIDTH = 1024
_SDXL_HEAD_WIDTH, _NORM_GROUPS = 64, 32
# For both the levels and the steps of each, whose product a damaged file could make huge.
_MOST_STEPS = 16
_DEPTHS = "transformer_layers_per_block"


class _Step(NamedTuple):
    """Where a residual block and any attention after it lie, in both layouts."""

    original: str
    level: str
    number: int

    @property
    def residual(self) -> tuple[str, str]:
        return f"{self.original}.0.", f"{self.level}.resnets.{self.number}."

    @property
    def attention(self) -> tuple[str, str]:
        return f"{self.original}.1.", f"{self.level}.attentions.{self.number}."


def _levels(stored: Stored) -> tuple[list[list[_Step]], list[list[_Step]]]:
    """The steps of each level, down and up."""
    count = stored.count("input_blocks", "down_blocks")
    if stored.has("conv_in.weight"):
        levels, steps = count, stored.count("down_blocks.0.resnets")
    else:
        levels = 1 + sum(stored.has(f"input_blocks.{each}.0.op.weight") for each in range(count))
        steps = max(count // levels - 1, 1)
    levels, steps = min(levels, _MOST_STEPS), min(steps, _MOST_STEPS)

    def level(original: str, diffusers: str, number: int, first: int, length: int) -> list[_Step]:
        start = first + number * (steps + 1)
        return [_Step(f"{original}.{start + each}", f"{diffusers}.{number}", each) for each in range(length)]

    return (
        [level("input_blocks", "down_blocks", each, 1, steps) for each in range(levels)],
        [level("output_blocks", "up_blocks", each, 0, steps + 1) for each in range(levels)],
    )


def _at(starts: tuple[str, str], original: str, diffusers: str | None = None) -> tuple[str, str]:
    return starts[0] + original, starts[1] + (diffusers or original)


def _depth(stored: Stored, attention: tuple[str, str]) -> int:
    """The number of transformer blocks there, which may be 0."""
    return stored.count(*_at(attention, "transformer_blocks")) if stored.has(*_at(attention, "proj_in.weight")) else 0


def _convolution(original: str, diffusers: str) -> Layer:
    return Layer(original, (diffusers,), Module.CONV2D)


def _residual(stored: Stored, starts: tuple[str, str]) -> Iterator[Layer]:
    layers = [
        dense("in_layers.0", "norm1", Module.NORM),
        _convolution("in_layers.2", "conv1"),
        dense("emb_layers.1", "time_emb_proj"),
        dense("out_layers.0", "norm2", Module.NORM),
        _convolution("out_layers.3", "conv2"),
    ]
    inputs = stored.length(0, *_at(starts, "in_layers.0.bias", "norm1.bias"))
    if inputs != stored.length(0, *_at(starts, "out_layers.0.bias", "norm2.bias")):
        layers.append(_convolution("skip_connection", "conv_shortcut"))
    return within(starts, layers)


_TRANSFORMER_BLOCK = [
    *(dense(f"norm{each}", module=Module.NORM) for each in "123"),
    *(linear(f"attn{number}.to_{each}", has_bias=False) for number in "12" for each in "qkv"),
    *map(linear, ("attn1.to_out.0", "attn2.to_out.0", "ff.net.0.proj", "ff.net.2")),
]


def _attention(stored: Stored, starts: tuple[str, str], projection: Module) -> Iterator[Layer]:
    ends = [Layer(name, (name,), projection) for name in ("proj_in", "proj_out")]
    yield from within(starts, [dense("norm", module=Module.NORM), *ends])
    for block in stored.blocks(*_at(starts, "transformer_blocks")):
        yield from within(block, _TRANSFORMER_BLOCK)


def _layers(stored: Stored, *, is_xl: bool) -> Iterator[Layer]:
    projection = Module.LINEAR if is_xl else Module.CONV2D

    def steps(level: list[_Step]) -> Iterator[Layer]:
        for step in level:
            yield from _residual(stored, step.residual)
            if _depth(stored, level[0].attention):
                yield from _attention(stored, step.attention, projection)

    yield dense("time_embed.2", "time_embedding.linear_2")
    if is_xl:
        yield dense("label_emb.0.0", "add_embedding.linear_1")
        yield dense("label_emb.0.2", "add_embedding.linear_2")
    yield dense(*_FIRST_CONVOLUTION, Module.CONV2D)
    down, up = _levels(stored)
    for number, level in enumerate(down, start=1):
        yield from steps(level)
        if level is not down[-1]:
            yield _convolution(
                f"input_blocks.{number * (len(level) + 1)}.0.op", f"{level[0].level}.downsamplers.0.conv"
            )
    yield from _residual(stored, ("middle_block.0.", "mid_block.resnets.0."))
    yield from _attention(stored, _MIDDLE_ATTENTION, projection)
    yield from _residual(stored, ("middle_block.2.", "mid_block.resnets.1."))
    for level in up:
        yield from steps(level)
        if level is not up[-1]:
            place = 2 if _depth(stored, level[0].attention) else 1
            yield _convolution(f"{level[-1].original}.{place}.conv", f"{level[-1].level}.upsamplers.0.conv")
    yield dense("out.0", "conv_norm_out", Module.NORM)
    yield dense("out.2", "conv_out", Module.CONV2D)


def _text_width(stored: Stored) -> int:
    return stored.length(1, *_at(_MIDDLE_ATTENTION, "transformer_blocks.0.attn2.to_k.weight"))


def _has_linear_projections(stored: Stored) -> bool:
    weight = _at(_MIDDLE_ATTENTION, "proj_in.weight")
    return stored.length(0, *weight) == stored.length(1, *weight) and not stored.length(2, *weight)


def _widths(stored: Stored) -> list[int]:
    return [stored.length(0, *_at(level[0].residual, "in_layers.2.bias", "conv1.bias")) for level in _levels(stored)[0]]


def _config(stored: Stored, *, is_xl: bool) -> dict[str, Any]:
    down, up = _levels(stored)
    depths, up_depths = ([_depth(stored, level[0].attention) for level in levels] for levels in (down, up))
    return {
        "in_channels": stored.length(1, *(f"{name}.weight" for name in _FIRST_CONVOLUTION)),
        "out_channels": stored.length(0, "out.2.bias", "conv_out.bias"),
        "block_out_channels": _widths(stored),
        "layers_per_block": len(down[0]),
        "down_block_types": ["CrossAttnDownBlock2D" if depth else "DownBlock2D" for depth in depths],
        "up_block_types": ["CrossAttnUpBlock2D" if depth else "UpBlock2D" for depth in up_depths],
        _DEPTHS: [*(each or 1 for each in depths[:-1]), _depth(stored, _MIDDLE_ATTENTION)],
        "cross_attention_dim": _text_width(stored),
        "use_linear_projection": is_xl,
        "addition_embed_type": "text_time" if is_xl else None,
        "projection_class_embeddings_input_dim": stored.length(1, *_SIZE_EMBEDDER) or None,
    }


def _comparable(config: Config) -> Config:
    """A level without attention may have any depth in a config, except the last, whose depth the middle takes."""
    depths, kinds = config.get(_DEPTHS), config.get("down_block_types")
    if not (isinstance(depths, list) and isinstance(kinds, list)):
        return config
    used = [depth for depth, kind in zip(depths[:-1], kinds, strict=False) if kind != "DownBlock2D"]
    return {**config, _DEPTHS: used + depths[-1:]}


def _assumed(stored: Stored, *, is_xl: bool) -> dict[str, Any]:
    return {
        # In spite of its name, this field counts the heads.
        "attention_head_dim": [exact_count(width, _SDXL_HEAD_WIDTH) for width in _widths(stored)] if is_xl else 8,
        **({"addition_time_embed_dim": 256} if is_xl else {}),
        "norm_num_groups": _NORM_GROUPS if all(exact_count(each, _NORM_GROUPS) for each in _widths(stored)) else UNTOLD,
        "norm_eps": 1e-5,
        "act_fn": "silu",
        "flip_sin_to_cos": True,
        "freq_shift": 0,
        "downsample_padding": 1,
        "center_input_sample": False,
        "mid_block_scale_factor": 1,
        "resnet_out_scale_factor": 1.0,
        "resnet_time_scale_shift": "default",
        "resnet_skip_time_act": False,
        "time_embedding_act_fn": None,
        "timestep_post_act": None,
        "only_cross_attention": False,
    }


def _family(name: str, title: str, *, is_xl: bool) -> DiffusionFamily:
    return DiffusionFamily(
        name,
        title,
        gguf_architecture=name,
        gguf_prefix="model.diffusion_model.",
        diffusers_class="UNet2DConditionModel",
        time_embedder=dense("time_embed.0", "time_embedding.linear_1"),
        layers=partial(_layers, is_xl=is_xl),
        measured=partial(_config, is_xl=is_xl),
        assumed=partial(_assumed, is_xl=is_xl),
        advisory={"sample_size": 128 if is_xl else 64},
        comparable=_comparable,
        has_own_shapes=lambda stored: (
            _text_width(stored) != _SD2_TEXT_WIDTH if is_xl else not _has_linear_projections(stored)
        ),
    )


SD1 = _family("sd1", "SD 1.5", is_xl=False)
SDXL = _family("sdxl", "SDXL", is_xl=True)
