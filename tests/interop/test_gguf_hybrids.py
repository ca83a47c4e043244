"""Granite, LFM2, Nemotron-H, Falcon-H1 and Kimi Linear, between transformers and llama.cpp."""

from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

import weightcast
from support import llama_cpp
from support.tiny_models import PROMPT, check_both_ways, check_mixes, error, llama_cpp_logits, logits, saved, tiny_model

GRANITE = {"embedding_multiplier": 3, "logits_scaling": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 3}
MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16}
GRANITE_4 = GRANITE | MAMBA | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 160}
ATTENTION = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
MIXED = {"num_hidden_layers": 4, "layer_types": ["mamba", "mamba", "attention", "mamba"]}
YARN = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
LFM2_EXPERTS = LFM2 | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_dense_layers": 1}
NEMOTRON = {"head_dim": 24, "mamba_num_heads": 6, "mamba_head_dim": 16, "ssm_state_size": 32, "n_groups": 2}
NEMOTRON |= {"chunk_size": 16, "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 64}
FALCON = MAMBA | {"mamba_d_ssm": 96, "head_dim": 24, "embedding_multiplier": 2.5, "lm_head_multiplier": 0.3}
FALCON |= {"attention_in_multiplier": 0.8, "key_multiplier": 0.6, "attention_out_multiplier": 1.3}
FALCON |= {"ssm_in_multiplier": 1.2, "ssm_multipliers": [0.4, 0.7, 1.5, 1.1, 0.9], "ssm_out_multiplier": 0.7}
FALCON |= {"mlp_multipliers": [0.5, 1.4]}
GATED_NORM = {"mamba_rms_norm": True, "mamba_norm_before_gate": False, "mamba_n_groups": 2}
KIMI = {"num_hidden_layers": 3, "num_key_value_heads": 4, "rms_norm_eps": 1e-6, "moe_intermediate_size": 32}
KIMI |= {"kv_lora_rank": 32, "qk_nope_head_dim": 8, "qk_rope_head_dim": 16, "v_head_dim": 12}
KIMI |= {"num_local_experts": 6, "num_experts_per_tok": 2}
KIMI_MIXER = {
    "num_heads": 4,
    "head_dim": 32,
    "short_conv_kernel_size": 3,
    "kda_layers": [1, 3],
    "full_attn_layers": [2],
}
CASES = {
    "Kimi Linear": ("kimi_linear", KIMI | {"linear_attn_config": KIMI_MIXER}),
    "Kimi Linear with groups": (
        "kimi_linear",
        KIMI
        | {"layer_types": ["full_attention", "linear_attention", "linear_attention"], "first_k_dense_replace": 0}
        | {"linear_num_heads": 4, "linear_head_dim": 16, "n_group": 3, "topk_group": 2, "n_shared_experts": 2},
    ),
    "Granite": ("granite", GRANITE | {"tie_word_embeddings": True}),
    "Granite with biases": ("granite", GRANITE | YARN | {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
    "Granite with experts": ("granitemoe", GRANITE | EXPERTS),
    "Granite 4": ("granitemoehybrid", GRANITE_4 | ATTENTION),
    "Granite 4 without rope": ("granitemoehybrid", GRANITE_4 | ATTENTION | {"position_embedding_type": "nope"}),
    "Granite 4 with experts": ("granitemoehybrid", GRANITE_4 | ATTENTION | EXPERTS),
    "Granite 4-H": ("granitemoehybrid", GRANITE_4 | MIXED | {"mamba_conv_bias": False, "attention_bias": True}),
    "Granite 4-H with experts and rope": (
        "granitemoehybrid",
        GRANITE_4 | ATTENTION | MIXED | EXPERTS | YARN | {"mamba_n_groups": 2, "mamba_d_conv": 3},
    ),
    "LFM2": ("lfm2", {"full_attn_idxs": [1], "block_ff_dim": 200, "block_multiple_of": 32}),
    "LFM2 of a given width": ("lfm2", LFM2 | YARN | {"block_auto_adjust_ff_dim": False, "conv_L_cache": 4}),
    "LFM2 with experts": ("lfm2_moe", LFM2_EXPERTS | {"tie_word_embeddings": False}),
    "LFM2 with scaled experts": (
        "lfm2_moe",
        LFM2_EXPERTS | {"use_expert_bias": False, "routed_scaling_factor": 2.5, "num_dense_layers": 0},
    ),
    "Nemotron-H": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-MM*-"}),
    "Nemotron-H with biases": (
        "nemotron_h",
        NEMOTRON | {"hybrid_override_pattern": "*-M", "mlp_bias": True, "use_conv_bias": False},
    ),
    "Nemotron 3": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "MEM*E", "routed_scaling_factor": 2.5}),
    "Nemotron 3 with narrow experts in groups": (
        "nemotron_h",
        NEMOTRON
        | {"hybrid_override_pattern": "ME*E", "moe_latent_size": 32, "n_group": 4, "topk_group": 2}
        | {"num_experts_per_tok": 3, "norm_topk_prob": False},
    ),
    "Falcon-H1": ("falcon_h1", FALCON | GATED_NORM),
    "Falcon-H1 with a tied head": (
        "falcon_h1",
        FALCON | {"tie_word_embeddings": True, "mlp_bias": True, "mamba_d_ssm": None, "mamba_conv_bias": False} | YARN,
    ),
}
WIDE = {"hidden_size": 256, "intermediate_size": 256}
# llama-quantize favours the third of the layers that have attention, wherever that lies.
MIX_CASES = {
    "granitemoehybrid": GRANITE_4
    | WIDE
    | {"num_hidden_layers": 9, "layer_types": ["mamba", "attention"] * 4 + ["attention"], "mamba_n_groups": 2}
    | {"num_local_experts": 2, "num_experts_per_tok": 1, "shared_intermediate_size": 256},
    "lfm2": WIDE | {"num_hidden_layers": 6, "full_attn_idxs": [1, 3, 4, 5]},
    "nemotron_h": NEMOTRON | WIDE | {"hybrid_override_pattern": "ME*E*M*E"},
    "kimi_linear": KIMI | WIDE | {"linear_attn_config": KIMI_MIXER | {"head_dim": 64}, "v_head_dim": 64},
    "falcon_h1": FALCON | GATED_NORM | WIDE | {"mamba_d_ssm": 512, "head_dim": 64},
}


def hybrid_model(model_type, changes):
    model = tiny_model(model_type, changes)
    for name, buffer in model.named_buffers():
        if name.endswith("expert_bias"):
            buffer.normal_(0, 0.15)
    return model


@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_computes_what_transformers_does_and_the_model_comes_back(case, tmp_path):
    check_both_ways(hybrid_model(*CASES[case]), tmp_path)


@pytest.mark.parametrize("model_type", MIX_CASES)
def test_the_mixes_have_llama_quantizes_types_and_narrow_files_run(model_type, tmp_path):
    model = hybrid_model(model_type, MIX_CASES[model_type])
    for parameter in model.parameters():
        parameter.data *= 0.3 if parameter.ndim > 1 else 1
    files = check_mixes(model, tmp_path, "q4_k_m q4_k_s")
    weightcast.convert(tmp_path / "source", tmp_path / "f16.gguf", dtype="f16", strict=True)
    for path, least in ((tmp_path / "f16.gguf", 0.999), (files["q4_k_m"][0], 0.8)):
        tokens, found = llama_cpp_logits(path)
        assert np.corrcoef(found, logits(model, tokens))[0, 1] > least


@pytest.mark.parametrize(
    "case", ["Granite 4-H with experts and rope", "LFM2 with experts", "Nemotron 3", "Kimi Linear with groups"]
)
def test_a_state_dict_gives_what_transformers_saves(case, tmp_path):
    model = hybrid_model(*CASES[case])
    source = saved(model, tmp_path / "source")
    torch.save(model.state_dict(), state := tmp_path / "state.pt")
    weightcast.convert(state, tmp_path / "folder", files_from=source)
    assert weightcast.diff(tmp_path / "folder/model.safetensors", source / "model.safetensors").equal
    weightcast.convert(state, tmp_path / "state.gguf", files_from=source)
    weightcast.convert(source, tmp_path / "source.gguf", strict=True)
    assert weightcast.diff(tmp_path / "state.gguf", tmp_path / "source.gguf").equal


@pytest.mark.parametrize("case", ["Falcon-H1", "Falcon-H1 with a tied head"])
def test_falcons_multipliers_come_out_of_the_weights_if_its_config_is_kept(case, tmp_path):
    model = hybrid_model("falcon_h1", CASES[case][1] | {"mamba_conv_bias": True})
    weightcast.convert(source := saved(model, tmp_path / "source"), tmp_path / "model.gguf", strict=True)
    weightcast.convert(tmp_path / "model.gguf", tmp_path / "back", files_from=source, strict=True)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "back").state_dict(), model.state_dict())


ADAPTED = {
    "Granite 4-H with experts and rope": ["q_proj", "k_proj", "o_proj", "in_proj", "input_linear", "output_linear"],
    "LFM2": ["q_proj", "v_proj", "in_proj", "out_proj", "w1", "w2", "w3"],
    "Nemotron 3": ["q_proj", "k_proj", "o_proj", "in_proj", "shared_experts.up_proj", "shared_experts.down_proj"],
    "Falcon-H1": ["q_proj", "k_proj", "v_proj", "o_proj", "in_proj", "gate_proj", "up_proj", "down_proj"],
    "Kimi Linear": ["shared_experts.gate_proj", "0.mlp.down_proj"],
}


@pytest.mark.parametrize("case", ADAPTED)
def test_with_an_adapter_llama_cpp_computes_what_peft_does(case, tmp_path):
    base = saved(model := hybrid_model(*CASES[case]), tmp_path / "base")
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=6, target_modules=ADAPTED[case], init_lora_weights=False))
    model.save_pretrained(tmp_path / "lora")
    weightcast.convert(base, tmp_path / "base.gguf")
    weightcast.convert(tmp_path / "lora", tmp_path / "lora.gguf", files_from=base, strict=True)
    tokens, found = llama_cpp_logits(tmp_path / "base.gguf", "--lora", tmp_path / "lora.gguf")
    assert error(found, logits(model.eval(), tokens)) < 2e-4


@pytest.fixture
def granite_4(hub_folder):
    return Path(hub_folder("ibm-granite/granite-4.0-350m"))


def test_the_real_granite_4_agrees_with_transformers_and_comes_back(granite_4, tmp_path):
    weightcast.convert(granite_4, path := tmp_path / "model.gguf", strict=True)
    tokens, found = llama_cpp_logits(path)
    assert tokens == Tokenizer.from_file(str(granite_4 / "tokenizer.json")).encode(PROMPT).ids
    weightcast.convert(path, back := tmp_path / "back", dtype="bf16", strict=True)
    path.unlink()
    assert weightcast.diff(back / "model.safetensors", granite_4 / "model.safetensors").equal
    expected = logits(granite_4, tokens)
    # With weights in BF16, llama.cpp also rounds the inputs of each matrix to that.
    assert error(found, expected) < 0.1
    assert np.array_equal(logits(back, tokens), expected)
    (back / "model.safetensors").unlink()


def test_the_real_granite_4_completes_a_prompt_as_q4_k_m(granite_4, tmp_path):
    weightcast.convert(granite_4, path := tmp_path / "model.gguf", quantize="q4_k_m", strict=True)
    options = ("-n", 6, "--temp", 0, "-no-cnv", "-c", 128, "-t", 1, "--no-warmup", "--fit", "off")
    assert "Paris" in llama_cpp.run("llama-completion", "-m", path, "-p", "The capital of France is", *options).stdout
    path.unlink()
