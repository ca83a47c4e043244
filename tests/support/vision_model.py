"""A tiny Qwen2.5-VL, for the tests of writing a vision part beside its model."""

import json

import ml_dtypes

from support import normal
from support.language_models import CONFIG, save_language_model, shapes_of

TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 12, "num_heads": 2, "out_hidden_size": 64}
VISION_CONFIG = CONFIG | {"model_type": "qwen2_5_vl", "num_hidden_layers": 1, "intermediate_size": 32}
VISION_CONFIG |= {"vision_config": TOWER | {"patch_size": 2, "fullatt_block_indexes": [0]}}
VISION_CONFIG |= {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
_BIASED = {"attn.qkv": (24, 8), "attn.proj": (8, 8), "mlp.gate_proj": (12, 8), "mlp.up_proj": (12, 8)}
_BIASED = {f"blocks.0.{name}": shape for name, shape in (_BIASED | {"mlp.down_proj": (8, 12)}).items()}
_BIASED |= {"merger.mlp.0": (32, 32), "merger.mlp.2": (64, 32)}
_PLAIN = {"blocks.0.norm1": (8,), "blocks.0.norm2": (8,), "merger.ln_q": (8,), "patch_embed.proj": (8, 3, 2, 2, 2)}


def save_vision_model(folder, seed=0, **changed_arrays):
    shapes = shapes_of(VISION_CONFIG) | {f"visual.{name}.weight": each for name, each in (_BIASED | _PLAIN).items()}
    shapes |= {f"visual.{name}.bias": shape[:1] for name, shape in _BIASED.items()}
    arrays = {name: normal(*shapes[name], dtype=ml_dtypes.bfloat16, seed=seed + n) for n, name in enumerate(shapes)}
    save_language_model(folder, arrays | changed_arrays, **VISION_CONFIG)
    (folder / "preprocessor_config.json").write_text(json.dumps({"merge_size": 2}))
    return folder
