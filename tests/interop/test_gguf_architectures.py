"""Tiny random models of each architecture: llama.cpp must compute what transformers does, and so must the way back."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers import CONFIG_MAPPING, AutoConfig

import weightcast
from support import llama_cpp
from support.language_models import shapes_of
from support.tiny_models import (
    SIZES,
    check_both_ways,
    check_mixes,
    error,
    llama_cpp_logits,
    logits,
    randomized,
    saved,
    tiny_model,
)
from weightcast.families.family import Fields, family_named, model_types
from weightcast.runtimes.llama_cpp.settings.description import describe

GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8, "num_hidden_layers": 7}
EXPERTS = {"num_local_experts": 11, "num_experts_per_tok": 3}
ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 64}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 64}
DELTA = {"num_hidden_layers": 4, "head_dim": 32, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
SHARED = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 96,
}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
QWEN_ROPE |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
QWEN_YARN = QWEN_ROPE | {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 262144}
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 48, "kv_lora_rank": 32, "num_hidden_layers": 3}
LATENT |= {"qk_nope_head_dim": 24, "qk_rope_head_dim": 16, "v_head_dim": 40, "first_k_dense_replace": 1}
LATENT |= {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "moe_intermediate_size": 32}
DEEPSEEK_YARN = {"rope_type": "yarn", "factor": 40.0, "beta_fast": 32.0, "beta_slow": 1.0, ORIGINAL: 4096}
DEEPSEEK_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}
OSS = {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 64, "sliding_window": 8}
OSS_YARN = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, ORIGINAL: 4096}


def longrope(length):
    steps = np.arange(length) / length
    return {
        "rope_type": "longrope",
        "short_factor": [*(1 + steps).tolist()],
        "long_factor": [*(2 + 7 * steps).tolist()],
    }


CASES = {
    "llama": ("llama", {"rope_theta": 500.0, "rms_norm_eps": 0.01}),
    "llama-tied-wide-heads": ("llama", {"tie_word_embeddings": True, "head_dim": 32}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "llama-dynamic": ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}),
    "llama-llama3": ("llama", {"rope_scaling": LLAMA3}),
    "llama-unusual-llama3": ("llama", {"rope_scaling": LLAMA3 | {"high_freq_factor": 7.0, ORIGINAL: 100}}),
    "llama-yarn": ("llama", {"rope_scaling": YARN}),
    "llama-yarn-attention": ("llama", {"rope_scaling": YARN | {"attention_factor": 0.7}}),
    "llama-yarn-mscale": ("llama", {"rope_scaling": YARN | {"mscale": 3.0, "mscale_all_dim": 0.5}}),
    "llama-longrope": ("llama", {"rope_scaling": longrope(8) | {ORIGINAL: 64}}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", EXPERTS),
    "qwen2": ("qwen2", {}),
    "qwen2-yarn": ("qwen2", {"rope_scaling": YARN, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3-yarn-ignored-factor": ("qwen3", {"head_dim": 32, "rope_scaling": YARN | {"attn_factor": 0.5}}),
    "qwen3-linear": ("qwen3", {"head_dim": 32, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 32, "norm_topk_prob": True, "head_dim": 32}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma2-linear": ("gemma2", GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "gemma2-period": (
        "gemma2",
        GEMMA | {"layer_types": ["sliding_attention"] * 3 + ["full_attention"], "num_hidden_layers": 4},
    ),
    "gemma2-27b": ("gemma2", GEMMA | {"num_hidden_layers": 46, "query_pre_attn_scalar": 16}),
    "gemma3": ("gemma3_text", GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma3-period": (
        "gemma3_text",
        GEMMA | {"sliding_window_pattern": 3, "rope_local_base_freq": 300.0, "final_logit_softcapping": 5.0},
    ),
    "gemma3-no-window": ("gemma3_text", GEMMA | {"sliding_window_pattern": 1}),
    "gemma3-untied": ("gemma3_text", GEMMA | {"tie_word_embeddings": False}),
    "phi3": ("phi3", {}),
    "phi3-longrope": ("phi3", {"rope_scaling": longrope(8), ORIGINAL: 64}),
    "phi3-short-partial": (
        "phi3",
        {"rope_scaling": longrope(6), ORIGINAL: 512, "max_position_embeddings": 4096, "partial_rotary_factor": 0.75},
    ),
    "gpt2": ("gpt2", {}),
    "qwen3.5": ("qwen3_5_text", DELTA),
    "qwen3.5-published-rope": ("qwen3_5_text", DELTA | {"head_dim": 256, "rope_parameters": QWEN_ROPE}),
    "qwen3.5-yarn": ("qwen3_5_text", DELTA | {"head_dim": 256, "rope_parameters": QWEN_YARN}),
    "qwen3.5-linear": ("qwen3_5_text", DELTA | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "qwen3.5-uneven-sections": (
        "qwen3_5_text",
        DELTA | {"rope_parameters": QWEN_ROPE | {"partial_rotary_factor": 1.0, "mrope_section": [12, 2, 2]}},
    ),
    "qwen3.5-tied-equal-heads": (
        "qwen3_5_text",
        DELTA | {"linear_num_value_heads": 2, "tie_word_embeddings": True, "full_attention_interval": 2},
    ),
    "qwen3.5-period": (
        "qwen3_5_text",
        DELTA | {"num_hidden_layers": 7, "full_attention_interval": 3, "linear_conv_kernel_dim": 3},
    ),
    "qwen3.5-moe": ("qwen3_5_moe_text", DELTA | SHARED),
    "deepseek": ("deepseek_v3", LATENT),
    "deepseek-yarn": ("deepseek_v3", LATENT | {"rope_scaling": DEEPSEEK_YARN, "max_position_embeddings": 163840}),
    "deepseek-plain-yarn": ("deepseek_v3", LATENT | {"rope_scaling": YARN}),
    "deepseek-mscale": ("deepseek_v3", LATENT | {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.707}}),
    "deepseek-one-scale": ("deepseek_v3", LATENT | {"rope_scaling": YARN | {"mscale_all_dim": 1.0}}),
    "deepseek-direct-queries": (
        "deepseek_v3",
        LATENT | {"q_lora_rank": None, "first_k_dense_replace": 0, "n_shared_experts": 2, "topk_group": 4},
    ),
    "deepseek-halves": (
        "deepseek_v3",
        LATENT | {"rope_interleave": False, "norm_topk_prob": False, "n_group": 1, "topk_group": 1},
    ),
    "deepseek-dense-tied": ("deepseek_v3", LATENT | {"first_k_dense_replace": 3, "tie_word_embeddings": True}),
    "gpt-oss": ("gpt_oss", OSS | {"rope_scaling": OSS_YARN, "max_position_embeddings": 131072}),
    "gpt-oss-unscaled": ("gpt_oss", OSS | {"rope_scaling": {"rope_type": "default"}, "head_dim": 16}),
    "gpt-oss-linear": ("gpt_oss", OSS | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "gpt-oss-period": (
        "gpt_oss",
        OSS
        | {"rope_scaling": YARN, "num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]},
    ),
}


def tolerance(model_type):
    """llama.cpp takes GELU from a table in F16."""
    return 0.02 if model_type.startswith(("gemma", "gpt2")) else 2e-4


@pytest.mark.parametrize("case", CASES)
def test_both_ways_keep_the_logits(case, tmp_path):
    model_type, changes = CASES[case]
    check_both_ways(tiny_model(model_type, changes), tmp_path, tolerance(model_type))


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("mistral", {}),
        ("mixtral", {}),
        ("phi3-longrope", {}),
        ("qwen2-yarn", {"use_sliding_window": True, "max_window_layers": 1}),
        ("qwen3", {"use_sliding_window": True, "max_window_layers": 0}),
        ("qwen3_moe", {"use_sliding_window": True}),
    ],
)
def test_an_ignored_window_is_right_within_the_files_context_and_comes_back(case, changes, tmp_path):
    model_type, usual = CASES[case]
    model = tiny_model(model_type, usual | changes | {"sliding_window": 128})
    weightcast.convert(saved(model, tmp_path / "source"), tmp_path / "model.gguf", strict=True)
    keys = weightcast.inspect(tmp_path / "model.gguf").metadata
    assert keys[f"{keys['general.architecture']}.context_length"] == 128
    tokens, found = llama_cpp_logits(tmp_path / "model.gguf")
    assert len(tokens) <= 128
    assert error(found, logits(model, tokens)) < tolerance(model_type)
    weightcast.convert(tmp_path / "model.gguf", tmp_path / "back", strict=True)
    assert error(logits(tmp_path / "back", tokens * 2), logits(model, tokens * 2)) < 2e-4


@pytest.mark.parametrize(
    "case",
    ["llama-llama3", "qwen2-yarn", "qwen3_moe", "gemma3-period", "phi3-short-partial", "deepseek-yarn", "gpt-oss"],
)
def test_the_older_spelling_of_a_config_gives_the_same_file(case, tmp_path):
    model_type, changes = CASES[case]
    source = saved(tiny_model(model_type, changes), tmp_path / "source")
    weightcast.convert(source, tmp_path / "newer.gguf")
    older = json.dumps(SIZES | changes | {"model_type": model_type})
    older = older.replace("num_local_experts", "num_experts") if case == "qwen3_moe" else older
    (source / "config.json").write_text(older.replace("rope_type", "type"))
    weightcast.convert(source, tmp_path / "older.gguf")
    assert (tmp_path / "older.gguf").read_bytes() == (tmp_path / "newer.gguf").read_bytes()


@pytest.mark.parametrize("case", ["mixtral", "qwen3_moe", "qwen3.5-moe", "deepseek"])
def test_experts_as_transformers_holds_them_in_memory_give_the_same_file(case, tmp_path):
    model = tiny_model(*CASES[case])
    source = saved(model, tmp_path / "source")
    assert any(name.endswith("experts.gate_up_proj") for name in model.state_dict())
    save_file(model.state_dict(), tmp_path / "state.safetensors")
    weightcast.convert(source, tmp_path / "single.gguf")
    weightcast.convert(tmp_path / "state.safetensors", tmp_path / "fused.gguf", files_from=source)
    assert (tmp_path / "fused.gguf").read_bytes() == (tmp_path / "single.gguf").read_bytes()


def test_the_language_model_of_a_multimodal_gemma_runs(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=SIZES | GEMMA, vision_config=vision | {"image_size": 28, "patch_size": 14}, mm_tokens_per_image=4
    )
    model = randomized(transformers.Gemma3ForConditionalGeneration(config))
    report = weightcast.convert(saved(model, tmp_path / "source"), tmp_path / "model.gguf")
    assert any("Only the language model is written" in warning for warning in report.warnings)
    tokens, found = llama_cpp_logits(tmp_path / "model.gguf")
    assert error(found, logits(model, tokens)) < tolerance("gemma3")


@pytest.mark.parametrize("case", ["qwen3.5", "qwen3.5-moe"])
def test_the_language_model_of_a_multimodal_qwen_runs_and_comes_back(case, tmp_path):
    model_type, changes = CASES[case]
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
    config = AutoConfig.for_model(model_type.removesuffix("_text"), text_config=SIZES | changes, vision_config=vision)
    model = randomized(transformers.AutoModelForImageTextToText.from_config(config))
    source = saved(model, tmp_path / "source")
    # The makers publish the experts as they are in memory, and add a speculative head.
    save_file(model.state_dict() | {"mtp.fc.weight": torch.zeros(64, 128)}, source / "model.safetensors")
    weightcast.convert(source, tmp_path / "model.gguf", strict=True, allow=["text-only"])
    tokens, found = llama_cpp_logits(tmp_path / "model.gguf")
    assert error(found, logits(model, tokens)) < 2e-4
    weightcast.convert(tmp_path / "model.gguf", tmp_path / "back", strict=True)
    assert error(logits(tmp_path / "back", tokens), logits(model, tokens)) < 2e-4


def test_gpt_oss_with_its_published_yarn_runs_as_if_rounded_and_comes_back_unrounded(tmp_path):
    model_type, changes = CASES["gpt-oss"]
    model = tiny_model(model_type, changes | {"rope_scaling": OSS_YARN | {"truncate": False}})
    report = weightcast.convert(saved(model, tmp_path / "source"), tmp_path / "model.gguf")
    assert ["truncate" in warning for warning in report.warnings] == [True]
    tokens, found = llama_cpp_logits(tmp_path / "model.gguf")
    expected, rounded = logits(model, tokens), tiny_model(model_type, changes)
    rounded.load_state_dict(model.state_dict())
    assert error(found, logits(rounded, tokens)) < 2e-4
    assert 2e-4 < error(found, expected) < 0.05
    weightcast.convert(tmp_path / "model.gguf", tmp_path / "back", strict=True)
    assert error(logits(tmp_path / "back", tokens), expected) < 2e-4


def test_a_lent_config_gets_its_own_order_of_rotated_rows(tmp_path):
    source = saved(tiny_model(*CASES["deepseek-halves"]), tmp_path / "source")
    weightcast.convert(source, tmp_path / "model.gguf")
    weightcast.convert(tmp_path / "model.gguf", tmp_path / "back", files_from=source, strict=True)
    assert weightcast.diff(source, tmp_path / "back").equal


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("qwen3.5", {"attention_bias": True, "linear_value_head_dim": 8}),
        ("qwen3.5-moe", {"layer_types": ["full_attention", "mamba", "attention", "linear_attention"]}),
        ("qwen3.5-moe", {"shared_expert_intermediate_size": 0}),
        ("deepseek", {"attention_bias": True, "n_shared_experts": 0}),
        ("deepseek-direct-queries", {"attention_bias": True}),
        ("gpt-oss", {"attention_bias": False}),
    ],
)
def test_a_family_knows_the_tensors_of_a_model_that_llama_cpp_cannot_run(case, changes, tmp_path):
    model_type, usual = CASES[case]
    source, family = saved(tiny_model(model_type, usual | changes), tmp_path), family_named(model_type)
    with weightcast.open(source) as checkpoint:
        stored = {family.usual_name(tensor.name): tensor.shape for tensor in checkpoint}
    assert shapes_of(SIZES | usual | changes | {"model_type": model_type}) == stored


QWEN4 = {"output_gate_type": "sigmoid", "indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
QWEN4 |= {"indexer_budget": 2048, "indexer_compress_ratio": 4, "ple_layer_ids": [2], "eos_token_id": 2}
# With the defaults alone, these would be models that llama.cpp can't run.
NEEDED = {
    "qwen3_moe": {"norm_topk_prob": True},
    "glm4_moe": {"head_dim": 128},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 16},
    **{name: {"layer_types": ["conv", "full_attention"] * 16} for name in ("lfm2", "lfm2_moe")},
    "nemotron_h": {"layers_block_type": ["mamba", "moe", "attention", "moe"]},
    **{name: QWEN4 for name in model_types() if name.startswith("qwen4")},
}


@pytest.mark.parametrize(
    "model_type", [name for name in model_types() if name in CONFIG_MAPPING and not family_named(name).section]
)
def test_a_config_may_leave_out_every_default(model_type):
    """The families repeat transformers' defaults, which must describe the same model as a full config."""
    needed = NEEDED.get(model_type, {})
    full = json.loads(AutoConfig.for_model(model_type, **needed).to_json_string(use_diff=False))
    short, long = (Fields(config, family_named(model_type)) for config in (needed, full))
    assert vars(describe(short)) == vars(describe(long))
    assert short.get("tie_word_embeddings") == full["tie_word_embeddings"]


@pytest.mark.parametrize(("case", "experts"), [("qwen3.5-moe", 5), ("deepseek-direct-queries", 12), ("gpt-oss", 5)])
def test_llama_cpp_runs_a_file_in_f16(case, experts, tmp_path):
    """It aborts where a tensor that it needs in F32 has another type."""
    model_type, changes = CASES[case]
    # Every expert is used, or rounding might change the choice among them.
    model = tiny_model(model_type, changes | {"num_experts_per_tok": experts})
    weightcast.convert(saved(model, tmp_path / "source"), tmp_path / "model.gguf", dtype="f16")
    tokens, found = llama_cpp_logits(tmp_path / "model.gguf")
    assert error(found, logits(model, tokens)) < 0.1


WIDE = {"hidden_size": 256, "intermediate_size": 256}
EIGHT_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "num_hidden_layers": 3, "intermediate_size": 32}
ALL_MIXES = "q8_0 q4_0 q4_1 q5_0 q5_1 q4_k_s q4_k_m q5_k_s q5_k_m q6_k"
MIX_CASES = {
    "narrow": ("llama", {"num_hidden_layers": 14, "intermediate_size": 256}, ALL_MIXES),
    "wide": ("llama", WIDE | {"num_hidden_layers": 9, "head_dim": 8, "intermediate_size": 32}, ALL_MIXES),
    "tied": ("qwen3", WIDE | {"tie_word_embeddings": True, "head_dim": 64}, "q4_0 q4_k_m"),
    "ragged": ("llama", {"intermediate_size": 40}, "q4_k_m"),
    "eight experts": ("mixtral", EIGHT_EXPERTS | {"head_dim": 64}, "q4_0 q4_k_s q4_k_m q5_k_m q6_k"),
    "many experts": ("qwen3_moe", CASES["qwen3_moe"][1] | {"num_hidden_layers": 8}, "q4_k_s q4_k_m"),
    "80 layers": ("llama", {"num_hidden_layers": 80}, "q4_k_s q4_k_m"),
    "80 layers of qwen2": ("qwen2", {"num_hidden_layers": 80, "num_key_value_heads": 4}, "q4_k_m"),
    "fused": ("phi3", {"num_hidden_layers": 8}, "q4_k_s q4_k_m q5_k_m"),
    "linear attention": ("qwen3_5_text", DELTA | WIDE | {"num_hidden_layers": 9}, "q8_0 q4_k_s q4_k_m q5_k_m"),
    "shared expert": ("qwen3_5_moe_text", DELTA | SHARED | {"num_experts": 8}, "q4_0 q4_k_s q4_k_m"),
    "latent": ("deepseek_v3", LATENT | WIDE | {"num_hidden_layers": 9, "kv_lora_rank": 256}, "q4_k_s q4_k_m q6_k"),
    "biased experts": ("gpt_oss", OSS | {"num_hidden_layers": 8}, "q8_0 q4_k_s q4_k_m"),
    "positions": ("gpt2", {"num_hidden_layers": 5}, "q4_k_m q5_1"),
}


@pytest.mark.parametrize("case", MIX_CASES)
def test_each_mix_picks_the_types_of_llama_quantize(case, tmp_path):
    model_type, changes, mixes = MIX_CASES[case]
    for mix, (ours, theirs) in check_mixes(tiny_model(model_type, changes), tmp_path, mixes).items():
        if "k" not in mix and case == "narrow":
            assert weightcast.diff(ours, theirs).equal, mix


@pytest.mark.parametrize("case", ["mixtral", "gpt2", "gemma3", "qwen3.5-moe", "deepseek-yarn", "gpt-oss"])
def test_a_file_of_llama_quantize_comes_back_as_the_model_that_llama_cpp_runs(case, tmp_path):
    model = tiny_model(*CASES[case])
    weightcast.convert(saved(model, tmp_path / "source"), tmp_path / "f32.gguf")
    llama_cpp.run("llama-quantize", tmp_path / "f32.gguf", tmp_path / "small.gguf", "q4_k_m", 1)
    llama_cpp.run("llama-quantize", "--allow-requantize", tmp_path / "small.gguf", tmp_path / "wide.gguf", "f32", 1)
    tokens, expected = llama_cpp_logits(tmp_path / "wide.gguf")
    weightcast.convert(tmp_path / "small.gguf", tmp_path / "back", dequantize=True)
    assert error(logits(tmp_path / "back", tokens), expected) < tolerance(case)
