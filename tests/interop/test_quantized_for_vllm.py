"""What test_vllm.py's matrix leaves out: types without a family, and what --runtime vllm adds and takes away."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import weightcast
from support.catalogue import loaded, tiny_folder
from support.quantizing import scheme_in
from support.remedies import flags_in, follow, refusal, succeed
from support.tiny_models import logits, saved, tiny_model
from weightcast.transforms.quantization.presets import PRESETS

WIDE = {"hidden_size": 128, "intermediate_size": 256}
WITHOUT_FAMILY = {
    "bloom": WIDE,
    "falcon": WIDE | {"multi_query": False},
    "gpt_bigcode": WIDE,
    "phimoe": WIDE | {"num_local_experts": 4},
}


def types_in(folder):
    return {name: tensor.dtype for name, tensor in load_file(folder / "model.safetensors").items()}


def assert_close_in_transformers(name, folder):
    found, expected = (loaded(name, each).state_dict() for each in (folder, None))
    assert [key for key, each in expected.items() if (found[key] - each).norm() > 0.02 * each.norm()] == []


@pytest.mark.parametrize("model_type", WITHOUT_FAMILY)
def test_a_type_without_a_family_loads_in_every_scheme(model_type, vllm_faults, tmp_path):
    source = saved(tiny_model(model_type, WITHOUT_FAMILY[model_type]).bfloat16(), tmp_path / "source")
    for scheme in PRESETS:
        weightcast.convert(source, tmp_path / scheme, quantize=scheme, runtime="vllm")
    assert not any((faults := vllm_faults(*(tmp_path / scheme for scheme in PRESETS), like=source)).values()), faults


def test_bloom_in_four_bits_suits_both_with_its_reordered_layers_dense(vllm_faults, tmp_path):
    source = saved(tiny_model("bloom", WIDE).bfloat16(), tmp_path / "source")
    assert "2 reordered layers" in succeed("convert", source, output := tmp_path / "out", "--quantize", "w4a16")
    assert vllm_faults(output, like=source) == {output: []}
    assert logits(output, [1, 2, 3]).std() > 0


@pytest.mark.parametrize("name", ["llama4", "gemma4-moe", "granite-moe", "mistral4", "qwen3-vl-moe"])
def test_stacks_are_split_for_vllm_and_stacked_again_for_transformers(name, vllm_faults, tmp_path):
    source, dense, output = tiny_folder(name), tmp_path / "dense", tmp_path / "out"
    follow("--runtime", "convert", source, output, "--quantize", "w8a16")
    assert any(key.endswith("experts.3.up_proj.weight_packed") for key in types_in(output))
    succeed("diff", source, output, "--quantize", "w8a16", "--runtime", "vllm")
    succeed("convert", output, tmp_path / "copy", "--max-shard-size", "1MB")
    succeed("convert", output, dense, "--dequantize")
    assert_close_in_transformers(name, dense)
    assert vllm_faults(output, like=dense) == {output: []}


def test_kimi_linear_is_packed_only_for_vllm_and_only_with_experts(vllm_faults, tmp_path):
    arguments = "convert", tiny_folder("kimi-linear"), (output := tmp_path / "out"), "--quantize", "w4a16"
    for_vllm = flags_in(refusal(*arguments), "--runtime")
    follow("--quantize", *arguments, *for_vllm, "--keep", "*.experts.*")
    assert vllm_faults(output) == {output: []}
    succeed(*arguments[:-1], "fp8", "--overwrite")
    assert loaded("kimi-linear", output, "auto")(input_ids=torch.tensor([[1, 2]])).logits.isfinite().all()


def test_the_scheme_that_vllm_misreads_in_mistral_3_has_two_remedies(vllm_faults, tmp_path):
    source, blocks, other = tiny_folder("ministral3"), tmp_path / "blocks", tmp_path / "other"
    follow("--quantize", "convert", source, blocks, "--quantize", "fp8_deepseek")
    follow("--runtime", "convert", source, other, "--quantize", "fp8_deepseek")
    assert [bool(faults) for faults in vllm_faults(blocks, other).values()] == [False, True]
    assert loaded("ministral3", other, "auto")(input_ids=torch.tensor([[1, 2]])).logits.isfinite().all()


@pytest.mark.parametrize("scheme", ["w4a16", "fp8_deepseek"])
@pytest.mark.parametrize(
    ("name", "module", "layers"),
    [
        ("qwen3.5-text", "linear_attn", {"in_proj_qkv", "in_proj_z", "out_proj"}),
        ("qwen3-next", "linear_attn", {"in_proj_qkvz", "out_proj"}),
        ("granite4-h", "shared_mlp", {"input_linear", "output_linear"}),
    ],
)
def test_the_layers_that_publishers_quantize_run_in_transformers(name, module, layers, scheme, tmp_path):
    succeed("convert", tiny_folder(name), output := tmp_path / "out", "--quantize", scheme)
    assert {key.split(".")[-2] for key in types_in(output) if module in key and "scale" in key} == layers
    succeed("convert", output, dense := tmp_path / "dense", "--dequantize")
    found, wanted = (loaded(name, each, "auto")(input_ids=torch.tensor([[1, 2, 3]])).logits for each in (output, dense))
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("scheme", ["w4a16", "fp8_deepseek"])
def test_a_speculative_head_is_kept_and_listed_as_dense(scheme, tmp_path):
    source = shutil.copytree(tiny_folder("qwen3-next"), tmp_path / "source")
    tensors = load_file(file := source / "model.safetensors")
    last = {name: each for name, each in tensors.items() if name.startswith("model.layers.3.")}
    head = {name.replace("model.layers.3.", "mtp.layers.0."): each.clone() for name, each in last.items()}
    save_file({name: each.clone() for name, each in (tensors | head).items()}, file, {"format": "pt"})
    succeed("convert", source, output := tmp_path / "out", "--quantize", scheme)
    written = load_file(output / "model.safetensors")
    assert all(torch.equal(written[name], each) for name, each in head.items())
    listed = scheme_in(output).get("ignore") or scheme_in(output)["modules_to_not_convert"]
    assert {"mtp.layers.0.self_attn.qkv_proj", "mtp.layers.0.mlp.experts"} <= set(listed)
    assert loaded("qwen3-next", output, "auto")(input_ids=torch.tensor([[1, 2]])).logits.isfinite().all()


def test_a_family_that_vllm_lacks_is_refused_and_not_listed(vllm_faults, tmp_path):
    from transformers import Qwen4MoeForCausalLM

    config = loaded("qwen4-moe").config.text_config
    Qwen4MoeForCausalLM(config).save_pretrained(source := tmp_path / "source")
    assert vllm_faults(source)[source]
    assert "vllm" not in weightcast.inspect(source).runtimes
    assert "has no class" in refusal("convert", source, tmp_path / "out", "--runtime", "vllm")
    follow("--runtime", "convert", source, tmp_path / "out", "--quantize", "fp8")
