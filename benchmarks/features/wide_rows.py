"""Rows of 53,248 columns, as in the MLP of Llama 3.1 405B."""

import json
from pathlib import Path

from case import Case, ours

ROWS, COLUMNS, RANK = 1024, 53_248, 256
LAYERS = [f"model.layers.{number}.mlp.down_proj" for number in range(2)]


def _save(path: Path, shapes: dict[str, tuple[int, int]]) -> None:
    import torch
    from safetensors.torch import save_file

    save_file({name: (torch.randn(shape) * 0.02).bfloat16() for name, shape in shapes.items()}, path)


def model(path: Path) -> None:
    path.mkdir()
    (path / "config.json").write_text(json.dumps({"model_type": "wide", "dtype": "bfloat16"}))
    _save(path / "model.safetensors", {f"{layer}.weight": (ROWS, COLUMNS) for layer in LAYERS})


def lora(path: Path) -> None:
    path.mkdir()
    (path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))
    sides = {"A": (RANK, COLUMNS), "B": (ROWS, RANK)}
    shapes = {f"base_model.model.{layer}.lora_{side}.weight": sides[side] for layer in LAYERS for side in sides}
    _save(path / "adapter_model.safetensors", shapes)


INPUTS = {"wide": model, "wide-lora": lora}
CASES = {
    "wide-fp8": Case(
        "Rows of 53,248 columns to fp8_block",
        {
            "weightcast": ours("wide", "--quantize fp8_block", "out"),
            "fp8_dynamic": ours("wide", "--quantize fp8_dynamic", "out"),
        },
        most_mib=56,
    ),
    "wide-lora": Case(
        "Rank-256 LoRA into rows of 53,248 columns",
        {"weightcast": ours("wide", "--adapter <wide-lora", "out")},
        most_mib=80,
        runs=3,
    ),
}
