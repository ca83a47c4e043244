"""A seeded Wan in the original layout, which needs no torch. Only its feed-forward network has rows of 256."""

import ml_dtypes
import numpy as np

from support.plain_files import save_safetensors

WIDTH = 32
_ATTENTION = [f"blocks.0.{kind}_attn" for kind in ("self", "cross")]
_INNER = {f"{module}.{each}": (WIDTH, WIDTH) for module in _ATTENTION for each in "qkvo"}
_INNER |= {"blocks.0.ffn.0": (256, WIDTH), "blocks.0.ffn.2": (WIDTH, 256)}
_OUTER = {f"{module}_embedding.{number}": (WIDTH, WIDTH) for module in ("time", "text") for number in (0, 2)}
_OUTER |= {"time_projection.1": (6 * WIDTH, WIDTH), "head.head": (16, WIDTH), "patch_embedding": (WIDTH, 4, 1, 2, 2)}
# The weights that may be quantized.
INNER = [f"{name}.weight" for name in _INNER]


def wan_weights(dtype=ml_dtypes.bfloat16, prefix="", width=WIDTH):
    shapes = {"blocks.0.modulation": (1, 6, WIDTH), "head.modulation": (1, 2, WIDTH)}
    shapes |= {f"{module}.norm_{each}.weight": (WIDTH,) for module in _ATTENTION for each in "qk"}
    for name, shape in (_OUTER | _INNER | {"blocks.0.norm3": (WIDTH,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    lengths = {WIDTH: width, 6 * WIDTH: 6 * width}
    shapes = {name: tuple(lengths.get(each, each) for each in shape) for name, shape in shapes.items()}
    random = np.random.RandomState(0)
    return {prefix + name: (0.05 * random.standard_normal(shape)).astype(dtype) for name, shape in shapes.items()}


def save_wan(tmp_path, arrays=None, metadata=None):
    return save_safetensors(tmp_path / "wan.safetensors", arrays or wan_weights(), metadata or {})
