"""What like layers and experts have in common is worked out once, and what sets one apart still counts."""

import cProfile
import json
import pstats
import re
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support.plain_files import save_safetensors
from support.quantizing import scheme_in

WIDTH = 32
REQUANTIZE = {"dequantize": True, "quantize": "fp8", "threads": 1, "fsync": False}


def experts_model(folder, layers, experts, changed=None):
    """Only the experts of a model in block FP8, under a type that no family describes."""
    arrays = {}
    for layer, expert, name in np.ndindex(layers, experts, 3):
        weight = f"model.layers.{layer}.mlp.experts.{expert}.{('gate', 'up', 'down')[name]}_proj.weight"
        arrays[weight] = np.ones((WIDTH, WIDTH), ml_dtypes.float8_e4m3fn)
        arrays[f"{weight}_scale_inv"] = np.full((1, 1), expert + 1, np.float32)
    folder.mkdir()
    save_safetensors(folder / "model.safetensors", arrays | (changed or {}))
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config = {"model_type": "some_moe", "torch_dtype": "bfloat16", "quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def calls_and_memory(source, output):
    profile = cProfile.Profile()
    tracemalloc.start()
    try:
        profile.runcall(weightcast.convert, source, output, max_shard_size="50kB", overwrite=True, **REQUANTIZE)
        return np.array([pstats.Stats(profile).total_calls, tracemalloc.get_traced_memory()[1]])
    finally:
        tracemalloc.stop()


def test_a_further_expert_costs_few_calls_and_little_memory(tmp_path):
    few, many = (experts_model(tmp_path / str(count), 2, count) for count in (20, 120))
    weightcast.convert(few, tmp_path / "few", **REQUANTIZE, max_shard_size="50kB")
    calls, memory = (calls_and_memory(many, tmp_path / "many") - calls_and_memory(few, tmp_path / "few")) / 600
    assert calls < 1000
    assert memory < 4000


def test_a_pattern_may_name_one_expert(tmp_path):
    source = experts_model(tmp_path / "model", 2, 4)
    report = weightcast.convert(source, tmp_path / "out", dequantize=True, cast={"*.1.mlp.experts.2.up*": "f16"})
    in_f16 = [each.name for each in report.tensors if each.dtype == "F16"]
    assert in_f16 == ["model.layers.1.mlp.experts.2.up_proj.weight"]


def test_the_config_lists_exactly_the_experts_of_a_kept_layer_as_dense(tmp_path):
    source = experts_model(tmp_path / "model", 3, 12)
    report = weightcast.convert(source, tmp_path / "out", keep="*.layers.1.*", **REQUANTIZE)
    entries = scheme_in(tmp_path / "out")["ignore"]
    patterns = [each[3:] if each.startswith("re:") else re.escape(each) + "$" for each in entries]
    modules = [each.name.removesuffix(".weight") for each in report.tensors if each.name.endswith(".weight")]
    dense = [module for module in modules if any(re.match(pattern, module) for pattern in patterns)]
    assert dense == [module for module in modules if ".layers.1." in module]


def test_one_expert_whose_scales_misfit_is_refused_by_name(tmp_path):
    weight = "model.layers.1.mlp.experts.3.up_proj.weight"
    source = experts_model(tmp_path / "model", 2, 4, {f"{weight}_scale_inv": np.ones((3, 5), np.float32)})
    with pytest.raises(weightcast.DamagedError, match="doesn't fit") as refusal:
        weightcast.convert(source, tmp_path / "out", **REQUANTIZE)
    assert refusal.value.tensor == weight


@pytest.mark.parametrize("shape", [[1.0], [True], [[1]], [{}], "1", None])
def test_a_shape_that_only_resembles_an_earlier_one_is_refused(tmp_path, shape):
    entries = {"a": [1], "b": shape}.items()
    header = {name: {"dtype": "U8", "shape": s, "data_offsets": [at, at + 1]} for at, (name, s) in enumerate(entries)}
    text = json.dumps(header).encode()
    (tmp_path / "a.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + b"ab")
    with pytest.raises(weightcast.DamagedError, match="its shape must be"):
        weightcast.inspect(tmp_path / "a.safetensors")


def test_a_long_index_is_what_json_writes_and_has_the_planned_size(tmp_path):
    names = [f'w{number}.é"\\{{}}' for number in range(1100)]
    (tmp_path / "model").mkdir()
    save_safetensors(tmp_path / "model" / "model.safetensors", dict.fromkeys(names, np.zeros(1, np.float32)))
    planned = weightcast.convert(tmp_path / "model", tmp_path / "out", max_shard_size=1000, dry_run=True)
    weightcast.convert(tmp_path / "model", tmp_path / "out", max_shard_size=1000)
    text = (tmp_path / "out" / "model.safetensors.index.json").read_text()
    assert text == json.dumps(json.loads(text), indent=2, ensure_ascii=False) + "\n"
    assert list(json.loads(text)["weight_map"]) == sorted(names)
    assert {each.name: each.size for each in planned.files} == {
        each.name: each.stat().st_size for each in (tmp_path / "out").iterdir()
    }
