"""Qwen4 with experts, which only releases of llama.cpp after build 9222 run."""

import json

import pytest
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText

import weightcast
from support.language_models import arrays_in, edit_config, metadata_in
from support.pictures import mmproj_of
from support.tiny_models import (
    SIZES,
    check_both_ways,
    check_mixes,
    error,
    llama_cpp_logits,
    randomized,
    saved,
    tiny_model,
)

USUAL = {"num_hidden_layers": 4, "head_dim": 32, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
USUAL |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "output_gate_type": "sigmoid", "hc_lowrank": 32}
USUAL |= {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
USUAL |= {"shared_expert_intermediate_size": 96, "indexer_n_heads": 8, "indexer_kv_heads": 1, "indexer_head_dim": 32}
USUAL |= {"indexer_budget": 256, "indexer_compress_ratio": 4}
TABLE = {"ple_layer_ids": [2], "ngram_vocab_size_base": 100, "heads_per_ngram": 2, "split_ngram_parts": 4}
CASES = {
    "usual": ("qwen4_moe_text", {}),
    "sparse": ("qwen4_moe_text", {"indexer_budget": 16, "partial_rotary_factor": 0.25, "tie_word_embeddings": True}),
    "table": ("qwen4_exp_text", TABLE | {"hc_count": 3, "num_hidden_layers": 5, "full_attention_interval": 3}),
    # The end token here is an ordinary one of the prompt.
    "other table": (
        "qwen4_moe_text",
        TABLE
        | {"ngram_size": 5, "ple_conv_kernel_size": 3, "make_ngram_vocab_size_divisible_by": 10, "seed": 7}
        | {"split_ngram_parts": 7, "eos_token_id": [71, 2]},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_runs_and_comes_back(case, tmp_path):
    model_type, changes = CASES[case]
    check_both_ways(tiny_model(model_type, USUAL | changes), tmp_path)


def test_it_has_the_mixes_of_llama_quantize_and_runs_quantized(tmp_path):
    model = tiny_model("qwen4_moe_text", USUAL | TABLE | {"hidden_size": 256})
    ours, theirs = check_mixes(model, tmp_path, "q8_0 q4_k_m")["q8_0"]
    assert error(llama_cpp_logits(ours)[1], llama_cpp_logits(theirs)[1]) < 1e-3


def test_the_table_as_transformers_holds_it_gives_the_same_file(tmp_path):
    model = tiny_model("qwen4_moe_text", USUAL | TABLE)
    weightcast.convert(source := saved(model, tmp_path / "source"), tmp_path / "saved.gguf", dtype="bf16", strict=True)
    weightcast.convert(source, tmp_path / "copy", dtype="bf16", strict=True)
    save_file(model.state_dict(), source / "model.safetensors")
    weightcast.convert(source, tmp_path / "held.gguf", dtype="bf16", strict=True)
    weightcast.convert(source, tmp_path / "held", dtype="bf16", strict=True)
    assert (tmp_path / "held.gguf").read_bytes() == (tmp_path / "saved.gguf").read_bytes()


def test_it_has_the_tower_of_qwen3_5(tmp_path):
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    text = SIZES | USUAL | TABLE | {"partial_rotary_factor": 0.25}
    config = AutoConfig.for_model("qwen4_moe", text_config=text, vision_config=tower, image_token_id=319)
    source = saved(randomized(AutoModelForImageTextToText.from_config(config)), tmp_path / "source")
    (source / "preprocessor_config.json").write_text(json.dumps({"merge_size": 2}))
    weightcast.convert(edit_config(source, eos_token_id=1), path := tmp_path / "model.gguf", strict=True)
    keys = metadata_in(path)
    assert (keys["qwen4exp.ple.eos_token_id"], keys["qwen4exp.ple.image_token_id"]) == (2, 319)
    assert "v.blk.0.attn_qkv.weight" in arrays_in(mmproj_of(path))
