"""A tiny gpt-oss with random MXFP4 experts, in its published layout."""

import numpy as np

from support import normal, random_bits
from support.language_models import CONFIG, HIDDEN, shapes_of

# With these sizes, the last matrix of an expert is square, and only its values show which way round it is.
GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": HIDDEN}
GPT_OSS |= {"quantization_config": {"quant_method": "mxfp4"}}
LEVELS = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
EXPERTS = "model.layers.1.mlp.experts"


def published():
    arrays = {}
    for seed, (name, shape) in enumerate(shapes_of(CONFIG | GPT_OSS).items()):
        if len(shape) == 3:
            codes = arrays[f"{name}_blocks"] = random_bits((shape[0], shape[2], shape[1] // 32, 16), np.uint8, seed)
            arrays[f"{name}_scales"] = 120 + random_bits(codes.shape[:-1], np.uint8, seed) % 8
        else:
            arrays[name] = normal(*shape, dtype=np.float32, seed=seed)
    return arrays


def decoded(arrays, name):
    """A stack as [experts, outputs, inputs]."""
    codes, scales = (arrays[f"{name}_{part}"] for part in ("blocks", "scales"))
    values = LEVELS[np.stack([codes & 15, codes >> 4], -1)] * 2.0 ** (scales[..., None, None] - 127.0)
    return values.reshape(*scales.shape[:2], -1)
