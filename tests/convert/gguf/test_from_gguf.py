"""GGUF files on their way back to a model folder."""

import json

import numpy as np
import pytest

import weightcast
from support import GOLDEN, described, listing
from support.adapters import lora, save_adapter
from support.language_models import (
    GEMMA,
    HIDDEN,
    MIXTRAL,
    arrays_in,
    decoded_arrays_in,
    edit_config,
    metadata_in,
    save_language_model,
    weights,
)
from support.remedies import follow, refusal, succeed
from support.tokenizer_files import CHAT_TEMPLATE
from weightcast.formats.gguf.metadata import F32, U32, Array

LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 128}


def gguf_of(tmp_path, options=None, **changes):
    weightcast.convert(save_language_model(tmp_path / "source", **changes), tmp_path / "model.gguf", **options or {})
    return tmp_path / "model.gguf"


def with_keys(path, keys):
    """A copy of the file, which lacks each key that is given as None."""
    metadata = {key: value for key, value in (metadata_in(path) | keys).items() if value is not None}
    with weightcast.create(edited := path.with_name("edited.gguf"), metadata=metadata) as file:
        for name, array in arrays_in(path).items():
            file.add_tensor(name, array)
    return edited


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("changes", [{}, {"tie_word_embeddings": True}, MIXTRAL, GEMMA], ids=str)
def test_the_weights_come_back_bit_for_bit(changes, tmp_path):
    succeed("convert", gguf_of(tmp_path, **changes), tmp_path / "back", "--dtype", "bf16")
    assert described(arrays_in(tmp_path / "back")) == described(weights(**changes))
    assert config_in(tmp_path / "back")["model_type"] == changes.get("model_type", "llama")


def test_the_config_has_the_numbers_as_they_were_written(tmp_path):
    given = {"rms_norm_eps": 1e-05, "rope_theta": 500000.0, "rope_scaling": LLAMA3, "tie_word_embeddings": True}
    weightcast.convert(gguf_of(tmp_path, **given), tmp_path / "back")
    config = config_in(tmp_path / "back")
    assert {name: config[name] for name in given} == given
    assert (config["dtype"], config["eos_token_id"]) == ("bfloat16", 2)
    assert {"config.json", "model.safetensors", "tokenizer.json"} <= set(listing(tmp_path / "back"))


def test_each_expert_is_cut_from_the_decoded_stack(tmp_path):
    path = gguf_of(tmp_path, {"quantize": "q4_k_m"}, **MIXTRAL)
    follow("--dequantize", "convert", path, tmp_path / "back")
    stack, found = decoded_arrays_in(path)["blk.1.ffn_down_exps.weight"], arrays_in(tmp_path / "back")
    experts = [found[f"model.layers.1.block_sparse_moe.experts.{number}.w2.weight"] for number in range(11)]
    assert np.stack(experts).tobytes() == stack.tobytes()


def test_a_single_file_keeps_the_names_of_gguf(tmp_path):
    weightcast.convert(path := gguf_of(tmp_path), tmp_path / "flat.safetensors")
    assert described(arrays_in(tmp_path / "flat.safetensors")) == described(arrays_in(path))


def test_files_from_gives_the_tokenizer_and_a_config_that_fits(tmp_path):
    path = gguf_of(tmp_path, model_type="mistral", sliding_window=512)
    weightcast.convert(path, tmp_path / "back", files_from=tmp_path / "source", strict=True)
    assert config_in(tmp_path / "back")["model_type"] == "mistral"
    assert (tmp_path / "back/tokenizer.json").read_bytes() == (tmp_path / "source/tokenizer.json").read_bytes()


def test_files_from_may_have_only_a_tokenizer(tmp_path):
    path = gguf_of(tmp_path)
    (tmp_path / "source/config.json").unlink()
    succeed("convert", path, tmp_path / "back", "--files-from", tmp_path / "source")
    assert config_in(tmp_path / "back")["model_type"] == "llama"
    assert (tmp_path / "back/tokenizer.json").read_bytes() == (tmp_path / "source/tokenizer.json").read_bytes()


def test_a_lent_tokenizer_json_gets_its_settings_from_the_keys(tmp_path):
    path = with_keys(gguf_of(tmp_path), {"tokenizer.ggml.pre": "a-new-rule"})
    for name in ("config.json", "tokenizer_config.json"):
        (tmp_path / "source" / name).unlink()
    follow("--files-from", "convert", path, back := tmp_path / "back", value=tmp_path / "source")
    settings = json.loads((back / "tokenizer_config.json").read_text())
    assert (settings["tokenizer_class"], settings["eos_token"]) == ("PreTrainedTokenizerFast", "</s>")
    assert (back / "chat_template.jinja").read_text() == CHAT_TEMPLATE
    assert (back / "tokenizer.json").read_bytes() == (tmp_path / "source/tokenizer.json").read_bytes()


@pytest.mark.parametrize("options", [{}, {"quantize": "q8_0"}])
def test_an_adapter_is_merged_by_way_of_a_folder(options, tmp_path):
    path, name = gguf_of(tmp_path, options), "model.layers.0.self_attn.q_proj"
    adapter = save_adapter(tmp_path / "adapter", lora(name, HIDDEN, HIDDEN)[0])
    message = refusal("convert", path, tmp_path / "tuned.gguf", "--adapter", adapter)
    assert "convert it to a folder" in message
    assert ("--dequantize" in message) == bool(options)
    succeed("convert", path, tmp_path / "back", *["--dequantize"] * bool(options))
    succeed("convert", tmp_path / "back", tmp_path / "tuned.gguf", "--adapter", adapter)
    succeed("convert", tmp_path / "source", tmp_path / "direct.gguf", "--adapter", adapter)
    found, expected = (arrays_in(tmp_path / file)["blk.0.attn_q.weight"] for file in ("tuned.gguf", "direct.gguf"))
    assert np.linalg.norm((found - expected).astype("f4")) <= 0.01 * np.linalg.norm(expected.astype("f4"))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rope_theta": 5.0}, "rope.freq_base"),
        ({"rope_scaling": LLAMA3}, "rope_freqs.weight"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
        ({"model_type": "qwen2"}, "model_type"),
        ({"hidden_act": "relu"}, "hidden_act"),
    ],
)
def test_a_lent_config_of_another_model_is_not_used(changes, words, tmp_path):
    path = gguf_of(tmp_path)
    weightcast.convert(path, tmp_path / "plain")
    report = weightcast.convert(path, tmp_path / "back", files_from=edit_config(tmp_path / "source", **changes))
    assert any(words in warning for warning in report.warnings)
    assert config_in(tmp_path / "back") == config_in(tmp_path / "plain")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"general.architecture": "mamba"}, "'mamba'"),
        ({"general.type": "adapter"}, "'adapter'"),
        ({"llama.logit_scale": F32(0.5)}, "'llama.logit_scale'"),
        ({"llama.attention.value_length": U32(8)}, "'llama.attention.value_length'"),
        ({"llama.rope.dimension_count": U32(8)}, "'llama.rope.dimension_count'"),
        ({"llama.rope.scaling.attn_factor": F32(2)}, "'llama.rope.scaling.attn_factor'"),
        ({"llama.feed_forward_length": Array(U32, [256, 128])}, "a positive whole number"),
        ({"llama.feed_forward_length": U32(128)}, "the file's metadata gives [128, 64]"),
        ({"llama.block_count": U32(1)}, "no place for 'blk.1."),
        ({"llama.block_count": U32(3)}, "needs 'blk.2."),
        ({"llama.block_count": U32(4_000_000_000)}, "only 21 tensors"),
    ],
)
def test_what_a_config_can_not_say_is_refused_by_name(keys, words, tmp_path):
    assert words in " ".join(refusal("convert", with_keys(gguf_of(tmp_path), keys), tmp_path / "back").split())


def test_the_keys_that_llama_cpps_script_adds_for_yarn_are_understood(tmp_path):
    path = gguf_of(tmp_path, rope_scaling={"rope_type": "yarn", "factor": 4.0})
    keys = {"beta_fast": F32(32), "beta_slow": F32(1), "truncate": True, "attn_factor": F32(0.875)}
    keys = {f"llama.rope.scaling.yarn_{name}": value for name, value in keys.items()}
    [found] = weightcast.convert(with_keys(path, keys), tmp_path / "back").warnings
    assert "yarn_attn_factor" in found
    assert config_in(tmp_path / "back")["rope_scaling"]["attn_factor"] == 0.875
    unusual = with_keys(path.rename(tmp_path / "back/model.gguf"), {"llama.rope.scaling.yarn_beta_fast": F32(16)})
    assert "yarn_beta_fast" in refusal("convert", unusual, tmp_path / "other")


def test_a_gemma2_file_without_a_window_has_the_one_that_llama_cpp_takes(tmp_path):
    path = with_keys(gguf_of(tmp_path, **GEMMA, sliding_window=8), {"gemma2.attention.sliding_window": None})
    weightcast.convert(path, tmp_path / "back")
    assert config_in(tmp_path / "back")["sliding_window"] == 4096


def test_longrope_comes_back_as_transformers_4_demands_it(tmp_path):
    scaling = {"type": "longrope", "long_factor": [2.0] * 8, "short_factor": [1.0] * 8}
    path = gguf_of(tmp_path, rope_scaling=scaling | {"original_max_position_embeddings": 64})
    weightcast.convert(path, tmp_path / "back")
    config = config_in(tmp_path / "back")
    assert (config["rope_scaling"], config["original_max_position_embeddings"]) == (scaling, 64)


def test_files_lent_by_a_quantized_copy_do_not_describe_the_result_as_quantized(tmp_path):
    path = gguf_of(tmp_path, {"quantize": "q8_0"})
    lender = edit_config(tmp_path / "source", quantization_config={"quant_method": "awq", "bits": 4})
    (lender / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    weightcast.convert(path, tmp_path / "back", dequantize=True, files_from=lender)
    assert "quantization_config" not in config_in(tmp_path / "back")
    assert "hf_quant_config.json" not in listing(tmp_path / "back")


def test_leaving_the_head_out_does_not_pass_for_a_tie(tmp_path):
    assert "needs 'output.weight'" in refusal("convert", gguf_of(tmp_path), tmp_path / "back", "--exclude", "output.*")


def test_the_frozen_model_still_comes_back(tmp_path):
    succeed("convert", GOLDEN / "frozen/llama-q4_k_m.gguf", tmp_path / "back", "--dequantize")
    found = arrays_in(tmp_path / "back")
    for name, array in weights(num_hidden_layers=1, tie_word_embeddings=True).items():
        expected = array.astype(np.float32)
        assert np.linalg.norm(found[name] - expected) <= 0.08 * np.linalg.norm(expected)


def test_metadata_that_a_folder_has_no_place_for_is_named(tmp_path):
    path = with_keys(gguf_of(tmp_path), {"general.sampling.mirostat_eta": F32(0.6), "general.license": "mit"})
    report = weightcast.convert(path, tmp_path / "back", strict=True)
    assert "Left out metadata that is not text: 'general.sampling.mirostat_eta'." in report.notes
    assert metadata_in(tmp_path / "back")["general.license"] == "mit"
