"""--quantize: the tensors, config and report that it writes, alone and with other options."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

import weightcast
from support import GOLDEN, SAMPLES, described, expected_hashes, hashes
from support.adapters import arrays_in, lora, save_adapter
from support.plain_files import save_safetensors
from support.quantizing import (
    BF16,
    SCHEMES,
    SCHEMES_FOR_EXPERTS,
    expected_tensors,
    llama,
    reference,
    save_model,
    scheme_in,
    stacked,
    tensors_in,
    weights,
)
from support.remedies import flags_in, succeed, warning

FROZEN = GOLDEN / "frozen" / "quantized"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model", llama())


def ignores(folder, module):
    """As compressed-tensors and vLLM match a module's name."""
    entries = scheme_in(folder)["ignore"]
    return any(re.match(each[3:], module) if each.startswith("re:") else each == module for each in entries)


@pytest.mark.parametrize(("dtype", "shards"), [(BF16, 1), (np.float16, 3), (np.float32, 2)])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_writes_the_references_tensors(tmp_path, output, scheme, dtype, shards):
    arrays = llama(dtype, blocks=2)
    report = weightcast.convert(save_model(tmp_path / "model", arrays, shards), output, quantize=scheme.upper())
    assert tensors_in(output) == described(expected_tensors(scheme, arrays))
    assert report.warnings == ()
    assert [tensor.name for tensor in report.tensors if tensor.tied_to] == []


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample files are not beside the checkout")
@pytest.mark.parametrize("scheme", [scheme for scheme in SCHEMES if scheme != "fp8_deepseek"])
def test_the_samples_come_out_as_llmcompressor_wrote_them(output, scheme):
    sample = SAMPLES / "quantised" / f"ct-{scheme.replace('_', '-')}"
    weightcast.convert(SAMPLES / "quantised" / "source", output, quantize=scheme, runtime="transformers")
    assert tensors_in(output) == tensors_in(sample)
    [ours], [theirs] = (scheme_in(folder)["config_groups"].values() for folder in (output, sample))
    for key in ("weights", "input_activations"):
        theirs[key] = theirs[key] and {name: value for name, value in theirs[key].items() if value is not None}
    assert ours == theirs


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_frozen_folders_are_still_written_and_still_open(tmp_path, output, scheme):
    expected = expected_hashes(FROZEN)
    assert hashes(FROZEN / scheme) == expected[FROZEN / scheme]
    # Its few rows fill no block, so vLLM could not fuse them.
    weightcast.convert(
        FROZEN / "source", output, quantize=scheme, runtime="transformers" if "block" in scheme else None
    )
    assert hashes(output) == expected[FROZEN / scheme]
    weightcast.convert(FROZEN / scheme, tmp_path / "dense", dequantize=True)
    assert hashes(tmp_path / "dense") == expected[FROZEN / f"{scheme} dequantised"]


@pytest.mark.parametrize("scheme", ["w8a16", "w4a16", "w4a16_asym"])
def test_group_size_reaches_the_tensors_and_the_config(tmp_path, output, scheme):
    arrays = llama(hidden=96, inner=160, key_rows=13)
    weightcast.convert(save_model(tmp_path / "model", arrays), output, quantize=scheme, group_size=32)
    assert tensors_in(output) == described(expected_tensors(scheme, arrays, group_size=32))
    assert scheme_in(output)["config_groups"]["group_0"]["weights"]["group_size"] == 32


def test_a_group_size_that_vllm_lacks_is_a_warning(model, output):
    assert "only 32, 64 or 128" in warning("convert", model, output, "--quantize", "w4a16", "--group-size", 16)


def test_fp8_block_leaves_a_set_dense_whose_blocks_vllm_could_not_fuse(tmp_path, output):
    model = save_model(tmp_path / "model", arrays := llama(key_rows=160))
    report = weightcast.convert(model, output, quantize="fp8_block", strict=True)
    assert tensors_in(output) == described(expected_tensors("fp8_block", arrays, ["q_proj", "k_proj", "v_proj"]))
    assert "1 ragged layer ('model.layers.0.self_attn.k_proj'), 2 partner layers" in " ".join(report.notes)
    weightcast.convert(model, output, quantize="fp8_block", runtime="transformers", overwrite=True)
    assert tensors_in(output) == described(expected_tensors("fp8_block", arrays))


def test_the_frozen_folder_for_vllm_is_still_written_and_still_opens(tmp_path, output):
    arrays = llama(hidden=16, inner=16, key_rows=16, experts=2)
    weightcast.convert(save_model(tmp_path / "model", arrays), output, quantize="nvfp4a16", runtime="vllm")
    frozen = GOLDEN / "frozen" / "experts-nvfp4a16"
    assert tensors_in(output) == tensors_in(frozen) == described(expected_tensors("nvfp4a16", arrays))
    weightcast.convert(frozen, tmp_path / "dense", dequantize=True)
    assert tensors_in(tmp_path / "dense").keys() == arrays.keys()


def test_fp8_deepseek_leaves_a_fused_set_dense_if_one_of_its_layers_has_a_partial_block(tmp_path, output):
    arrays = llama(key_rows=192)
    report = weightcast.convert(save_model(tmp_path / "model", arrays), output, quantize="fp8_deepseek")
    assert tensors_in(output) == described(expected_tensors("fp8_deepseek", arrays, ["q_proj", "k_proj", "v_proj"]))
    assert "model.layers.0.self_attn.q_proj" in scheme_in(output)["modules_to_not_convert"]
    assert "2 ragged layers" in " ".join(report.notes)


def test_fp8_deepseek_lists_no_name_that_ends_a_quantized_one(tmp_path, output):
    source = save_model(tmp_path / "model", llama() | {"proj.weight": weights(8, 128, seed=99)})
    weightcast.convert(source, output, quantize="fp8_deepseek")
    entries = scheme_in(output)["modules_to_not_convert"]
    assert [entry for entry in entries if "model.layers.0.mlp.up_proj".endswith(entry)] == []
    assert any(re.match(entry, "proj") for entry in entries)


DENSE = {
    "model.embed_tokens": "embedding",
    "transformer.wte": "embedding",
    "lm_head.dense": "head",
    "score": "head",
    "model.layers.0.mlp.gate": "router",
    "model.layers.0.mlp.shared_expert_gate": "router",
    "model.layers.0.mlp.router.dense": "router",
    "transformer.h.0.attn.c_attn": "unrecognised layer",
    "vision_tower.encoder.layers.0.self_attn.q_proj": "vision or audio layer",
    "model.visual.blocks.0.mlp.down_proj": "vision or audio layer",
    "multi_modal_projector.0.fc1": "vision or audio layer",
    "mtp.layers.0.mlp.down_proj": "unrecognised layer",
    "model.layers.0.linear_attn.out_proj": "mixer",
    "model.layers.0.mixer.in_proj": "unrecognised layer",
    "model.out_proj": "unrecognised layer",
}


@pytest.mark.parametrize("module", DENSE)
def test_whatever_is_not_a_known_linear_layer_stays_dense_is_ignored_and_is_reported(tmp_path, output, module):
    linear = "model.layers.0.self_attn.o_proj"
    arrays = {f"{module}.weight": weights(16, 128), f"{linear}.weight": weights(16, 128, seed=1)}
    report = weightcast.convert(save_model(tmp_path / "model", arrays), output, quantize="fp8")
    assert tensors_in(output)[f"{module}.weight"] == described(arrays)[f"{module}.weight"]
    assert module in scheme_in(output)["ignore"]
    assert ignores(output, f"model.{module}")
    assert not ignores(output, linear)
    assert f"Left dense: 1 {DENSE[module]} ('{module}')." in report.notes


def test_the_ignore_list_holds_under_the_names_that_loaders_give_a_multimodal_model(tmp_path, output):
    arrays = {f"language_model.{name}": array for name, array in llama(blocks=11).items() if "lm_head" not in name}
    arrays["vision_tower.vision_model.encoder.layers.0.attention.query.weight"] = weights(8, 128, seed=99)
    weightcast.convert(save_model(tmp_path / "model", arrays), output, quantize="fp8", keep="*.0.mlp.down_proj.weight")
    for module in ("lm_head", "model.vision_tower.layers.0.q_proj", "model.language_model.layers.0.mlp.down_proj"):
        assert ignores(output, module)
    for module in ("model.language_model.layers.10.mlp.down_proj", "model.language_model.layers.0.self_attn.q_proj"):
        assert not ignores(output, module)


@pytest.mark.parametrize(("model_type", "dtype"), [("starcoder2", "F8_E4M3"), ("gpt2", "BF16")])
def test_the_models_type_tells_conv1d_from_linear(tmp_path, output, model_type, dtype):
    arrays = llama() | {"model.layers.0.mlp.c_fc.weight": weights(16, 128, seed=99)}
    weightcast.convert(save_model(tmp_path / "model", arrays, model_type=model_type), output, quantize="fp8")
    assert tensors_in(output)["model.layers.0.mlp.c_fc.weight"][0] == dtype


def test_keep_leaves_layers_dense_and_ignored(model, output):
    weightcast.convert(model, output, quantize="w4a16", keep=["*self_attn*"])
    assert tensors_in(output) == described(expected_tensors("w4a16", llama(), ["self_attn"]))
    assert ignores(output, "model.layers.0.self_attn.o_proj")
    assert not ignores(output, "model.layers.0.mlp.down_proj")


def test_kept_stacks_are_ignored_under_the_names_of_single_experts(tmp_path, output):
    arrays = stacked(llama(experts=2), 2) | {"model.layers.0.mlp.shared_experts.up_proj.weight": weights(8, 128)}
    weightcast.convert(save_model(tmp_path / "model", arrays), output, quantize="w4a16", keep="*.experts.*")
    assert ignores(output, "model.layers.0.mlp.experts.0.gate_proj")
    assert ignores(output, "model.layers.0.mlp.experts.0.up_proj")
    assert not ignores(output, "model.layers.0.mlp.shared_experts.up_proj")


@pytest.mark.parametrize("is_stacked", [False, True])
def test_deepseeks_layout_lists_the_module_that_holds_kept_experts(tmp_path, output, is_stacked):
    arrays = llama(experts=2, blocks=2)
    source = save_model(tmp_path / "model", stacked(arrays, 2) if is_stacked else arrays, model_type="qwen3_moe")
    weightcast.convert(source, output, quantize="fp8_deepseek", keep="*.0.mlp.experts.*")
    listed = scheme_in(output)["modules_to_not_convert"]
    assert "model.layers.0.mlp.experts" in listed
    assert any(re.match(each, "model.language_model.layers.0.mlp.experts") for each in listed)
    assert not any(re.match(each, "model.layers.1.mlp.experts") for each in listed)


@pytest.mark.parametrize("is_stacked", [False, True])
@pytest.mark.parametrize("scheme", SCHEMES_FOR_EXPERTS)
def test_experts_are_quantized_one_by_one(tmp_path, output, scheme, is_stacked):
    arrays = llama(experts=3)
    source = save_model(tmp_path / "model", stacked(arrays, 3) if is_stacked else arrays, model_type="qwen3_moe")
    weightcast.convert(source, output, quantize=scheme)
    assert tensors_in(output) == described(expected_tensors(scheme, arrays))


@pytest.mark.parametrize(("scheme", "experts"), [("nvfp4a16", 0), ("w4a16_asym", 0), ("w4a16", 3)])
def test_a_cast_comes_first_and_its_losses_count_once(tmp_path, output, scheme, experts):
    arrays = llama(np.float32, experts=experts)
    source = save_model(tmp_path / "model", stacked(arrays, experts) if experts else arrays, model_type="qwen3_moe")
    report = weightcast.convert(source, output, quantize=scheme, dtype="f16")
    halves = {name: array.astype(np.float16) for name, array in arrays.items()}
    assert tensors_in(output) == described(expected_tensors(scheme, halves))
    assert report.flushed == sum(((halves[name] == 0) & (array != 0)).sum() for name, array in arrays.items()) > 0
    assert json.loads((output / "config.json").read_text())["dtype"] == "float16"


def test_weights_wider_than_the_configs_type_get_scales_that_a_loader_will_not_round(tmp_path, output):
    arrays = llama(np.float32)
    weightcast.convert(save_model(tmp_path / "model", arrays, dtype="bfloat16"), output, quantize="w8a8")
    loaded = {name: array.astype(BF16) if "_proj" in name else array for name, array in arrays.items()}
    assert tensors_in(output) == described(expected_tensors("w8a8", loaded))


@pytest.mark.parametrize(
    ("first", "second"), [("fp8_block", "nvfp4a16"), ("w4a16_asym", "fp8_deepseek"), ("nvfp4a16", "w4a16_asym")]
)
def test_dequantizing_and_quantizing_at_once_equals_two_runs(tmp_path, model, output, first, second):
    weightcast.convert(model, tmp_path / "first", quantize=first)
    weightcast.convert(tmp_path / "first", tmp_path / "dense", dequantize=True)
    weightcast.convert(tmp_path / "dense", tmp_path / "second", quantize=second, keep="*.o_proj.*")
    weightcast.convert(tmp_path / "first", output, dequantize=True, quantize=second, keep="*.o_proj.*")
    assert tensors_in(output) == tensors_in(tmp_path / "second")
    assert (output / "config.json").read_text() == (tmp_path / "second" / "config.json").read_text()


@pytest.mark.parametrize("scheme", ["fp8_block", "w4a16_asym", "nvfp4a16"])
def test_a_quantized_base_with_an_adapter_is_quantized_as_their_merged_folder_would_be(tmp_path, model, output, scheme):
    weightcast.convert(model, base := tmp_path / "base", quantize="w4a16")
    keys = lora("model.layers.0.self_attn.k_proj", 128, 128)[0] | lora("model.layers.0.mlp.down_proj", 128, 256)[0]
    merging = {"dequantize": True, "adapter": save_adapter(tmp_path / "adapter", keys)}
    weightcast.convert(base, tmp_path / "merged", **merging)
    weightcast.convert(base, output, quantize=scheme, threads=3, chunk_bytes=3000, **merging)
    assert tensors_in(output) == described(expected_tensors(scheme, arrays_in(tmp_path / "merged")))


def test_layers_are_chosen_and_ignored_by_their_new_names_but_kept_by_their_old(tmp_path, output):
    arrays = {f"_orig_mod.{name}".replace("q_proj", "wq"): array for name, array in llama().items()}
    options = {"strip_prefix": "_orig_mod.", "rename": {"wq": "q_proj"}, "keep": "_orig_mod.*.o_proj.weight"}
    weightcast.convert(save_model(tmp_path / "model", arrays), output, quantize="nvfp4a16", **options)
    assert tensors_in(output) == described(expected_tensors("nvfp4a16", llama(), ["o_proj"]))
    assert "model.layers.0.self_attn.o_proj" in scheme_in(output)["ignore"]


@pytest.mark.parametrize("scheme", ["nvfp4a16", "w4a16_asym"])
def test_shards_verification_and_dropping_ties_change_no_tensor(model, output, scheme):
    options = {"max_shard_size": "9kB", "verify": True, "tied": "first", "threads": 3, "chunk_bytes": 5000}
    report = weightcast.convert(model, output, quantize=scheme, **options)
    assert len(report.files) > 8
    assert tensors_in(output) == described(expected_tensors(scheme, llama()))


def test_a_compressed_source_with_checksums_gives_the_same_tensors(tmp_path, model, output):
    weightcast.convert(model, tmp_path / "packed", to="ztensor", compress="zstd")
    report = weightcast.convert(tmp_path / "packed", output, to="safetensors", quantize="w4a16_asym")
    assert tensors_in(output) == described(expected_tensors("w4a16_asym", llama()))
    assert report.unchecked_bytes == 0


def test_a_lone_file_takes_its_config_from_files_from(tmp_path, model, output):
    source = save_safetensors(tmp_path / "trained.safetensors", llama())
    weightcast.convert(source, output, quantize="fp8", files_from=model)
    assert tensors_in(output) == described(expected_tensors("fp8_dynamic", llama()))
    assert scheme_in(output)["format"] == "float-quantized"


def test_a_component_without_a_transformers_config_stays_dense_with_a_warning(tmp_path, output):
    save_model(tmp_path / "pipeline" / "text_encoder", llama())
    save_model(tmp_path / "pipeline" / "unet", llama(), model_type=None)
    (tmp_path / "pipeline" / "model_index.json").write_text("{}")
    assert "Left 'unet/' dense" in warning("convert", tmp_path / "pipeline", output, "--quantize", "fp8")
    assert tensors_in(output / "unet") == described(llama())
    assert tensors_in(output / "text_encoder") == described(expected_tensors("fp8_dynamic", llama()))


def test_a_dry_run_plans_the_same_tensors_and_knows_no_error(model, output):
    planned = weightcast.convert(model, output, quantize="w4a16", dry_run=True)
    assert not output.exists()
    assert {tensor.relative_error for tensor in planned.tensors} == {None}
    assert planned.files == weightcast.convert(model, output, quantize="w4a16").files


def test_the_report_has_each_layers_error_and_the_summary_names_the_worst(model, output):
    errors = {}
    for name, array in llama().items():
        if "_proj" in name:
            exact = array.astype("f8")
            errors[f"{name}_packed"] = np.linalg.norm(reference("w4a16", array).restored - exact) / np.linalg.norm(
                exact
            )
    tensors = json.loads(succeed("convert", model, output, "--quantize", "w4a16", "--json"))["tensors"]
    found = {each["name"]: each["relative_error"] for each in tensors if each["relative_error"] is not None}
    assert found == pytest.approx(errors, rel=1e-5)
    assert all(each["quantized"] == ("w4a16" if "_proj" in each["name"] else None) for each in tensors)
    summary = " ".join(succeed("convert", model, output, "--quantize", "w4a16", "--overwrite").split())
    assert f"{max(errors.values()):.2%} at worst, in '{max(errors, key=errors.get)}'" in summary
    assert "cast to" not in summary


def test_the_warning_about_an_unscaled_cast_leads_to_scaled_fp8(model, output):
    message = warning("convert", model, output, "--dtype", "f8_e4m3")
    succeed("convert", model, output, "--overwrite", *flags_in(message, "--quantize"))
    assert tensors_in(output) == described(expected_tensors("fp8_dynamic", llama()))


def modules_loaded_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "weightcast", "convert", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip() for line in log.splitlines()}


@pytest.mark.skipif("c" not in weightcast.DTypeConverter.kernels(), reason="the portable kernel needs numpy")
def test_quantizing_loads_no_numpy_and_an_ordinary_conversion_no_scheme(tmp_path, model, output):
    quantizing = modules_loaded_by(model, output, "--quantize", "nvfp4a16")
    assert not quantizing & {"numpy", "ml_dtypes"}
    schemes = {name for name in quantizing if ".quantizing" in name or name.endswith(".quantizer")}
    assert schemes
    assert not schemes & modules_loaded_by(model, tmp_path / "plain")
