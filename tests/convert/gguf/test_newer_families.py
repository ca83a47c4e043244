"""Qwen3.5, DeepSeek V3 and gpt-oss, to GGUF and back. tests/interop checks their logits; these check their layouts."""

import json

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import gguf_files, normal, random_bits
from support.language_models import (
    HIDDEN,
    arrays_in,
    family_weights,
    metadata_in,
    save_language_model,
    types_in,
)

QWEN = {"model_type": "qwen3_5_moe_text", "full_attention_interval": 2, "num_experts": 3, "num_experts_per_tok": 2}
QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
QWEN |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
DEEPSEEK = {"model_type": "deepseek_v3", "q_lora_rank": 32, "kv_lora_rank": 32, "first_k_dense_replace": 1}
DEEPSEEK |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 16, "v_head_dim": 24, "moe_intermediate_size": 32}
DEEPSEEK |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 96}
FAMILIES = pytest.mark.parametrize("config", [QWEN, DEEPSEEK, GPT_OSS], ids=["Qwen3.5", "DeepSeek", "gpt-oss"])


@FAMILIES
def test_each_tensor_comes_back(config, convert, output, tmp_path):
    convert(config)
    weightcast.convert(output, tmp_path / "back", strict=True)
    found, given = arrays_in(tmp_path / "back"), family_weights(config)
    assert found.keys() == given.keys()
    for name, array in given.items():
        np.testing.assert_allclose(found[name], array, rtol=0, atol=1e-6 * name.endswith(("norm.weight", "A_log")))


@FAMILIES
def test_the_rebuilt_config_gives_the_same_keys(config, convert, output, tmp_path):
    convert(config)
    weightcast.convert(output, tmp_path / "back")
    weightcast.convert(tmp_path / "back", tmp_path / "again.gguf")
    assert metadata_in(tmp_path / "again.gguf") == metadata_in(output)


def test_qwens_value_heads_are_dealt_out_to_its_key_heads(convert, output):
    convert(QWEN)
    found, given, heads = arrays_in(output), family_weights(QWEN), [0, 3, 1, 4, 2, 5]
    mixer = {name.partition("0.linear_attn.")[2]: array for name, array in given.items()}
    values = np.arange(96).reshape(6, 16)[heads].ravel()
    channels = [*range(64), *(64 + values)]
    assert np.array_equal(found["blk.0.attn_qkv.weight"], mixer["in_proj_qkv.weight"][channels])
    assert np.array_equal(found["blk.0.ssm_conv1d.weight"], mixer["conv1d.weight"][channels, 0])
    assert np.array_equal(found["blk.0.ssm_out.weight"], mixer["out_proj.weight"][:, values])
    np.testing.assert_allclose(found["blk.0.ssm_a"], -np.exp(mixer["A_log"][heads]), rtol=1e-6)


def test_deepseeks_keys_and_values_are_parted_by_head(convert, output):
    convert(DEEPSEEK)
    found, heads = (
        arrays_in(output),
        family_weights(DEEPSEEK)["model.layers.1.self_attn.kv_b_proj.weight"].reshape(4, 32, 32),
    )
    assert np.array_equal(found["blk.1.attn_k_b.weight"], heads[:, :8].swapaxes(1, 2))
    assert np.array_equal(found["blk.1.attn_v_b.weight"], heads[:, 8:])


def test_deepseeks_published_yarn_has_the_keys_of_llama_cpps_script_and_comes_back(convert, output, tmp_path):
    yarn = {"factor": 40, "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
    convert(DEEPSEEK | {"rope_scaling": yarn | {"type": "yarn", "beta_fast": 32, "beta_slow": 1}}, strict=True)
    keys = metadata_in(output)
    assert keys["deepseek2.rope.scaling.yarn_log_multiplier"] == np.float32(0.1)
    assert "deepseek2.rope.scaling.attn_factor" not in keys
    weightcast.convert(output, tmp_path / "back")
    assert json.loads((tmp_path / "back/config.json").read_text())["rope_scaling"] == yarn | {"rope_type": "yarn"}


@pytest.mark.parametrize(
    ("config", "name"), [(QWEN, "ssm_conv1d.weight"), (DEEPSEEK, "exp_probs_b.bias"), (GPT_OSS, "ffn_up_exps.bias")]
)
@pytest.mark.parametrize("options", [{"dtype": "bf16"}, {"quantize": "q8_0"}])
def test_what_llama_cpp_needs_in_f32_stays_so(config, name, options, convert, output):
    convert(config, **options)
    assert {kind for each, kind in types_in(output).items() if each.endswith(name)} == {"F32"}


def test_deepseeks_fp8_release_is_dequantized_and_loses_only_its_speculative_layer(convert, output):
    arrays = family_weights(DEEPSEEK | {"num_hidden_layers": 3})
    arrays["model.layers.2.eh_proj.weight"] = normal(HIDDEN, 2 * HIDDEN, dtype=np.float32)
    for name in [name for name in arrays if "_proj" in name and "eh_proj" not in name]:
        arrays[name] = arrays[name].astype(ml_dtypes.float8_e4m3fn)
        arrays[f"{name}_scale_inv"] = np.full([-(-length // 128) for length in arrays[name].shape], 0.5, np.float32)
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    report = convert(DEEPSEEK | {"quantization_config": scheme}, arrays, dequantize=True, dtype="f32", strict=True)
    assert any("speculative decoding" in note for note in report.notes)
    heads = arrays["model.layers.1.self_attn.kv_b_proj.weight"].astype(np.float32).reshape(4, 32, 32) / 2
    assert np.array_equal(arrays_in(output)["blk.1.attn_k_b.weight"], heads[:, :8].swapaxes(1, 2))


@pytest.mark.parametrize(
    ("config", "extra"), [(DEEPSEEK, "model.layers.2.eh_proj.weight"), (QWEN, "mtp.layers.0.input_layernorm.weight")]
)
def test_a_folder_keeps_its_speculative_head(config, extra, tmp_path):
    arrays = family_weights(config) | {extra: normal(HIDDEN, dtype=np.float32)}
    weightcast.convert(save_language_model(tmp_path / "source", arrays, **config), tmp_path / "copy", strict=True)
    assert arrays_in(tmp_path / "copy").keys() == arrays.keys()


def test_a_layer_too_many_does_not_pass_for_a_speculative_one(convert):
    with pytest.raises(weightcast.Error, match=r"model\.layers\.2"):
        convert(DEEPSEEK | {"num_nextn_predict_layers": 1}, family_weights(DEEPSEEK | {"num_hidden_layers": 3}))


def test_a_files_speculative_layer_is_left_out_on_the_way_back(convert, output, tmp_path):
    convert(QWEN)
    tensors = arrays_in(output) | {"blk.2.nextn.eh_proj.weight": normal(HIDDEN, 2 * HIDDEN, dtype=np.float32)}
    keys = gguf_files.keys_in(output) | {"qwen35moe.block_count": ("u32", 3)}
    keys["qwen35moe.nextn_predict_layers"] = ("u32", 1)
    gguf_files.save(output, {name: gguf_files.plain(array) for name, array in tensors.items()}, keys)
    report = weightcast.convert(output, tmp_path / "back", strict=True)
    assert any("speculative decoding" in note for note in report.notes)
    assert arrays_in(tmp_path / "back").keys() == family_weights(QWEN).keys()


def test_gpt_oss_mxfp4_release_is_dequantized_into_gates_and_ways_up(convert, output):
    levels = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    arrays, dense = family_weights(GPT_OSS), {}
    for seed, name in enumerate([name for name in arrays if name.endswith("_proj")]):
        experts, inputs, outputs = arrays.pop(name).shape
        codes = arrays[f"{name}_blocks"] = random_bits((experts, outputs, inputs // 32, 16), np.uint8, seed)
        scales = arrays[f"{name}_scales"] = 120 + random_bits(codes.shape[:-1], np.uint8, seed) % 8
        values = levels[np.stack([codes & 15, codes >> 4], -1)] * 2.0 ** (scales[..., None, None] - 127.0)
        dense[name.removeprefix("model.layers.")] = values.reshape(experts, outputs, inputs)
    convert(GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}}, arrays, dequantize=True, dtype="f32")
    found = arrays_in(output)
    assert np.array_equal(found["blk.1.ffn_gate_exps.weight"], dense["1.mlp.experts.gate_up_proj"][:, ::2])
    assert np.array_equal(found["blk.1.ffn_up_exps.weight"], dense["1.mlp.experts.gate_up_proj"][:, 1::2])
    assert np.array_equal(found["blk.1.ffn_down_exps.weight"], dense["1.mlp.experts.down_proj"])
