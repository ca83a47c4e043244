"""Base models and adapters, laid out as transformers and peft save them."""

import ctypes.util
import json

import numpy as np

from support import NUMPY_TYPES, normal
from support.plain_files import load_safetensors, save_safetensors

RANK = 2
# lora_alpha divided by the rank.
SCALE = 1.5

_fmaf = ctypes.CDLL(ctypes.util.find_library("m")).fmaf
_fmaf.argtypes, _fmaf.restype = [ctypes.c_float] * 3, ctypes.c_float


def ordered_product(left, right, scale=SCALE):
    """Summed with the C library's fmaf, from the first term to the last."""
    total = np.float32(0)
    for term in range(left.shape[-1]):
        total = np.vectorize(_fmaf, [np.float32])(left[..., term, None], right[..., term, None, :], total)
    return total * np.float32(scale)


def save_model(folder, arrays, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_safetensors(folder / "model.safetensors", arrays)
    return folder


def save_adapter(folder, arrays, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": 3} | config))
    save_safetensors(folder / "adapter_model.safetensors", with_prefix(arrays))
    return folder


def with_prefix(arrays):
    return {f"base_model.model.{name}": array for name, array in arrays.items()}


def lora(module, outputs, inputs, rank=RANK, seed=0, scale=SCALE):
    """The keys of one layer, and its update."""
    a, b = normal(rank, inputs, seed=seed + 100), normal(outputs, rank, seed=seed + 200)
    return {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}, ordered_product(b, a, scale)


def embedding_lora(module, tokens, width):
    a, b = normal(RANK, tokens, seed=300), normal(width, RANK, seed=301)
    return {f"{module}.lora_embedding_A": a, f"{module}.lora_embedding_B": b}, ordered_product(b, a).T


def arrays_in(path):
    tensors, _ = load_safetensors(path / "model.safetensors" if path.is_dir() else path)
    return {
        name: np.frombuffer(data, NUMPY_TYPES[dtype]).reshape(shape) for name, (dtype, shape, data) in tensors.items()
    }


def config_in(folder):
    return json.loads((folder / "config.json").read_text())
