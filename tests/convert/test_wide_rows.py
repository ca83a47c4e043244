"""Memory does not grow with the width of a row, or with the rank of an adapter."""

import json

import ml_dtypes
import numpy as np

import weightcast
from support import peak_mib

LAYER, COLUMNS = "model.layers.0.mlp.down_proj", 53_248


def ones(*shape):
    return np.ones(shape, ml_dtypes.bfloat16)


def folder(path, config_name, config, weights_name, arrays):
    path.mkdir()
    (path / config_name).write_text(json.dumps(config))
    with weightcast.create(path / weights_name) as writer:
        for name, array in arrays.items():
            writer.add_tensor(name, array)
    return path


def model(path, rows, columns):
    return folder(
        path, "config.json", {"model_type": "wide"}, "model.safetensors", {f"{LAYER}.weight": ones(rows, columns)}
    )


def test_quantizing_in_blocks(tmp_path):
    def peak(columns):
        source = model(tmp_path / str(columns), 256, columns)
        return peak_mib(
            "convert", source, tmp_path / f"out{columns}", "--quantize", "fp8_block", "--threads", "2", "--no-fsync"
        )

    assert peak(COLUMNS) < peak(COLUMNS // 2) + 10


def test_merging_an_adapter(tmp_path):
    source = model(tmp_path / "model", 16, COLUMNS)

    def peak(rank):
        sides = {"A": ones(rank, COLUMNS), "B": ones(16, rank)}
        arrays = {f"base_model.model.{LAYER}.lora_{side}.weight": array for side, array in sides.items()}
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": 1}
        adapter = folder(tmp_path / str(rank), "adapter_config.json", config, "adapter_model.safetensors", arrays)
        return peak_mib(
            "convert", source, tmp_path / f"out{rank}", "--adapter", adapter, "--threads", "2", "--no-fsync"
        )

    assert peak(256) < peak(16) + 16
