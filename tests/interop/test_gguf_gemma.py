"""Gemma 4 and Gemma 3n compute the same in llama.cpp as in transformers, and again after the way back."""

import pytest
import torch

import weightcast
from support.tiny_models import check_both_ways, check_mixes, error, llama_cpp_logits, logits, saved, tiny_model

SLIDING, FULL = "sliding_attention", "full_attention"
DENSE = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 24, "hidden_size_per_layer_input": 0}
DENSE |= {"num_hidden_layers": 3, "final_logit_softcapping": 3.0}
SMALL = DENSE | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 320, "use_double_wide_mlp": True}
SMALL |= {"num_hidden_layers": 6, "num_kv_shared_layers": 3, "layer_types": [SLIDING, SLIDING, FULL] * 2}
SAME_KEYS = DENSE | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
EXPERTS = SAME_KEYS | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32}
SCALED = {FULL: {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.6, "factor": 4.0}}
SCALED |= {SLIDING: {"rope_type": "default", "rope_theta": 90.0}}
NANO = {"head_dim": 16, "sliding_window": 24, "vocab_size_per_layer_input": 100, "num_kv_shared_layers": 0}
NANO |= {
    "hidden_size": 32,
    "intermediate_size": 2048,
    "num_hidden_layers": 5,
    "activation_sparsity_pattern": [0.95] * 5,
}
DEEP_NANO = NANO | {"num_hidden_layers": 25, "num_kv_shared_layers": 5, "activation_sparsity_pattern": None}
CASES = {
    "E": ("gemma4_text", SMALL),
    "E with one shared layer": (
        "gemma4_text",
        SMALL | {"num_kv_shared_layers": 1, "layer_types": [FULL, SLIDING] * 2 + [FULL] * 2},
    ),
    "keys as values": ("gemma4_text", SAME_KEYS | {"num_hidden_layers": 7, "num_attention_heads": 6}),
    "experts": ("gemma4_text", EXPERTS),
    "own head and no cap": ("gemma4_text", DENSE | {"tie_word_embeddings": False, "final_logit_softcapping": None}),
    "scaled": ("gemma4_text", DENSE | {"rope_parameters": SCALED, "global_head_dim": 20}),
    "linear": (
        "gemma4_text",
        DENSE | {"rope_parameters": SCALED | {FULL: {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}}},
    ),
    "heads by layer": ("gemma4_text", DENSE | {"per_layer_config": {"2": {"head_dim": 8, "num_key_value_heads": 4}}}),
    "unified": ("gemma4_unified_text", SAME_KEYS),
    "3n": ("gemma3n_text", DEEP_NANO),
    "3n with another period": (
        "gemma3n_text",
        NANO
        | {"layer_types": [SLIDING, FULL] * 2 + [SLIDING], "tie_word_embeddings": False}
        | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "rope_local_base_freq": 90.0},
    ),
}


def gemma(model_type, changes):
    model = tiny_model(model_type, changes)
    for name, tensor in model.state_dict().items():
        # The scores of attention are not scaled, so larger queries would make rounding chaotic.
        if "q_norm" in name:
            tensor *= 0.2
        if name.endswith("layer_scalar"):
            tensor += 0.2 * torch.randn(1)
    return model


@pytest.mark.parametrize("case", CASES)
def test_logits_agree_both_ways(case, tmp_path):
    # llama.cpp's GELU is a table of F16 values.
    check_both_ways(gemma(*CASES[case]), tmp_path, tolerance=1e-2)


WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "global_head_dim": 128}
MIX_CASES = {
    "E": ("gemma4_text", SMALL | WIDE | {"hidden_size_per_layer_input": 128}),
    "E with its own head": ("gemma4_text", SMALL | {"hidden_size_per_layer_input": 128, "tie_word_embeddings": False}),
    "experts": ("gemma4_text", EXPERTS | WIDE | {"num_hidden_layers": 7}),
    "3n": ("gemma3n_text", NANO | {"intermediate_size": 256}),
}


@pytest.mark.parametrize("case", MIX_CASES)
def test_a_mix_has_the_types_of_llama_quantize_and_runs(case, tmp_path):
    model = gemma(*MIX_CASES[case])
    tokens, found = llama_cpp_logits(check_mixes(model, tmp_path, "q4_k_m")["q4_k_m"][0])
    assert error(found, logits(model, tokens)) < 2


@pytest.mark.parametrize("config", [("gemma4_text", EXPERTS | SMALL), ("gemma3n_text", NANO)], ids=["4", "3n"])
def test_an_f16_file_runs(config, tmp_path):
    model = gemma(*config)
    weightcast.convert(saved(model, tmp_path / "source"), tmp_path / "model.gguf", dtype="f16")
    tokens, found = llama_cpp_logits(tmp_path / "model.gguf")
    assert error(found, logits(model, tokens)) < 0.05
