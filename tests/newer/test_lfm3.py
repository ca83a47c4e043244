"""LFM3, which only releases of llama.cpp after build 9222 run."""

import pytest

from support.tiny_models import check_both_ways, check_mixes, tiny_model

USUAL = {"num_hidden_layers": 5, "head_dim": 24, "sliding_window": 16}
ROPES = {"full_attention": {"rope_type": "default", "rope_theta": 500.0}}
ROPES |= {"sliding_attention": {"rope_type": "default", "rope_theta": 50.0}}
OTHER = {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "conv"], "conv_L_cache": 3}
OTHER |= {"use_sandwich_norm": False, "tie_word_embeddings": False, "rope_parameters": ROPES}


@pytest.mark.parametrize("changes", [{}, OTHER], ids=["usual", "other"])
def test_llama_cpp_computes_what_transformers_does_and_the_model_comes_back(changes, tmp_path):
    check_both_ways(tiny_model("lfm3", USUAL | changes), tmp_path)


def test_the_mixes_have_llama_quantizes_types(tmp_path):
    wide = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 9}
    check_mixes(tiny_model("lfm3", USUAL | wide), tmp_path, "q4_k_m q4_k_s")
