"""Dequantizing a model of 1 GB, beside copying its dense result with weightcast.

The codes and scales are random, since the time does not depend on their values.
"""

import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from case import Case, Target, ours
from inputs import input_path

GROUP = 128


def words(*shape: int):
    import torch

    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def octets(*shape: int, low: int = 0, high: int = 256):
    import torch

    return torch.randint(low, high, shape, dtype=torch.uint8)


def scales(*shape: int, dtype: str = "bfloat16"):
    import torch

    return (torch.rand(shape) / 100 + 0.001).to(getattr(torch, dtype))


def int4(rows: int, columns: int) -> dict:
    import torch

    return {
        "weight_packed": words(rows, columns // 8),
        "weight_scale": scales(rows, columns // GROUP),
        "weight_shape": torch.tensor([rows, columns]),
    }


def mxfp4(rows: int, columns: int) -> dict:
    return {"weight_packed": octets(rows, columns // 2), "weight_scale": octets(rows, columns // 32, low=115, high=125)}


def nvfp4(rows: int, columns: int) -> dict:
    import torch

    return {
        "weight_packed": octets(rows, columns // 2),
        "weight_scale": octets(rows, columns // 16, low=90, high=126).view(torch.float8_e4m3fn),
        "weight_global_scale": torch.tensor([20_000.0]),
    }


def gptq(rows: int, columns: int, act_order: bool = False) -> dict:
    import torch

    return {
        "qweight": words(columns // 8, rows),
        "qzeros": words(columns // GROUP, rows // 8) & 0x77777777,
        "scales": scales(columns // GROUP, rows, dtype="float16"),
        "g_idx": (torch.randperm(columns) if act_order else torch.arange(columns)).int() // GROUP,
    }


def awq(rows: int, columns: int) -> dict:
    return {
        "qweight": words(columns, rows // 8),
        "qzeros": words(columns // GROUP, rows // 8),
        "scales": scales(columns // GROUP, rows, dtype="float16"),
    }


def nf4(rows: int, columns: int) -> dict:
    import torch

    state = json.dumps({"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": [rows, columns]})
    return {
        "weight": octets(rows * columns // 2, 1),
        "weight.absmax": scales(rows * columns // 64, dtype="float32"),
        "weight.quant_map": torch.linspace(-1, 1, 16),
        "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(state.encode()), dtype=torch.uint8),
    }


def mlx(rows: int, columns: int) -> dict:
    import torch

    groups = rows, columns // 64
    return {
        "weight": words(rows, columns // 8).view(torch.uint32),
        "scales": scales(*groups),
        "biases": -scales(*groups),
    }


def save(path: Path, tensors: dict, config: dict) -> None:
    from safetensors.torch import save_file

    path.mkdir()
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    (path / "config.json").write_text(json.dumps(config))


def packed_llama(pack: Callable[[int, int], dict], settings: dict, path: Path, dense: str = "llama") -> None:
    """Its embedding and head stay dense, as is usual."""
    from safetensors.torch import load_file

    source, tensors = input_path(dense), {}
    for name, weight in load_file(source / "model.safetensors").items():
        parts = pack(*weight.shape) if name.endswith("_proj.weight") else {"weight": weight}
        tensors |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    save(path, tensors, json.loads((source / "config.json").read_text()) | {"quantization_config": settings})


def gpt_oss(path: Path) -> None:
    """Twenty experts of gpt-oss's size, and nothing else."""
    tensors = {}
    for name, rows in (("experts.gate_up_proj", 5760), ("experts.down_proj", 2880)):
        tensors[f"{name}_blocks"] = octets(20, rows, 90, 16)
        tensors[f"{name}_scales"] = octets(20, rows, 90, low=115, high=125)
    save(path, tensors, {"quantization_config": {"quant_method": "mxfp4"}})


def dense_gpt_oss(path: Path) -> None:
    command = [sys.executable, "-m", "weightcast", "convert", input_path("gpt-oss"), path, "--dequantize"]
    subprocess.run(command, check=True)


def compressed(layout: str, kind: str, group: int) -> dict:
    weights = {"num_bits": 4, "type": kind, "symmetric": True, "strategy": "group", "group_size": group}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"all": {"weights": weights}}}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
LLAMAS = {
    "INT4": (int4, compressed("pack-quantized", "int", GROUP)),
    "MXFP4": (mxfp4, compressed("mxfp4-pack-quantized", "float", 32)),
    "NVFP4": (nvfp4, compressed("nvfp4-pack-quantized", "float", 16)),
    "GPTQ": (gptq, GPTQ),
    "GPTQ-act-order": (partial(gptq, act_order=True), GPTQ | {"desc_act": True}),
    "AWQ": (awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP}),
    "NF4": (nf4, {"quant_method": "bitsandbytes", "load_in_4bit": True}),
    "MLX": (mlx, {"bits": 4, "group_size": 64}),
}

INPUTS = {
    **{f"packed-llama-{name}": partial(packed_llama, *recipe) for name, recipe in LLAMAS.items()},
    "gpt-oss": gpt_oss,
    "gpt-oss-dense": dense_gpt_oss,
}


def beside_a_copy(title: str, dense: str, sources: dict[str, str]) -> Case:
    commands = {label: ours(source, "--dequantize", "out") for label, source in sources.items()}
    targets = tuple(Target("a copy", 1 / 2, label) for label in sources)
    return Case(title, commands | {"a copy": ours(dense, "", "out")}, targets, 96)


def llamas(*names: str) -> dict[str, str]:
    return {f"weightcast, {name}": f"packed-llama-{name}" for name in names}


CASES = {
    "dequantize-4": beside_a_copy("compressed-tensors to 1 GB of BF16", "llama", llamas("INT4", "MXFP4", "NVFP4")),
    "dequantize-gpt-oss": beside_a_copy("gpt-oss MXFP4 to 1 GB of BF16", "gpt-oss-dense", {"weightcast": "gpt-oss"}),
    "dequantize-others": beside_a_copy(
        "Other 4-bit schemes to 1 GB of BF16", "llama", llamas("GPTQ", "GPTQ-act-order", "AWQ", "NF4", "MLX")
    ),
}
