"""The plain dense families, such as SmolLM3, OLMo, Cohere 2 and Apertus, in llama.cpp and back."""

import pytest
import torch

import weightcast
from support.language_models import edit_config, metadata_in
from support.tiny_models import check_both_ways, check_mixes, error, llama_cpp_logits, logits, saved, tiny_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 4.0}
WINDOWS = {"num_hidden_layers": 5, "sliding_window": 8}
THIRDS = {"num_hidden_layers": 6, "layer_types": (["sliding_attention"] * 2 + ["full_attention"]) * 2}
OWN_BASE = {"rope_type": "default", "rope_theta": 300.0}
CASES = {
    "smollm3": ("smollm3", {"num_hidden_layers": 9}),
    "smollm3-yarn": ("smollm3", {"num_hidden_layers": 4, "rope_scaling": YARN, "tie_word_embeddings": False}),
    "mistral-uneven-width": ("mistral", {"num_attention_heads": 6, "head_dim": 16, "sliding_window": None}),
    "olmo2": ("olmo2", {}),
    "olmo2-tied-yarn": ("olmo2", {"tie_word_embeddings": True, "num_key_value_heads": 4, "rope_scaling": YARN}),
    "olmo3": ("olmo3", WINDOWS),
    "olmo3-yarn": ("olmo3", WINDOWS | {"rope_scaling": YARN | {"attention_factor": 1.3}}),
    "olmo3-thirds": (
        "olmo3",
        WINDOWS | THIRDS | {"rope_parameters": {"full_attention": OWN_BASE | LINEAR, "sliding_attention": OWN_BASE}},
    ),
    "olmo3-no-window": ("olmo3", {"layer_types": ["full_attention"] * 2}),
    "cohere2": ("cohere2", WINDOWS | {"logit_scale": 0.25, "layer_norm_eps": 0.01}),
    "cohere2-thirds": ("cohere2", WINDOWS | THIRDS | {"rope_scaling": LINEAR, "num_attention_heads": 8}),
    "seed-oss": ("seed_oss", {"head_dim": 32}),
    "seed-oss-yarn": ("seed_oss", {"head_dim": 8, "attention_bias": False, "rope_scaling": YARN}),
    "apertus": ("apertus", {"max_position_embeddings": 65536}),
    "apertus-biased": ("apertus", {"attention_bias": True, "tie_word_embeddings": True, "rope_parameters": OWN_BASE}),
    "apertus-yarn": ("apertus", {"head_dim": 32, "rope_parameters": OWN_BASE | YARN, "dtype": "float32"}),
}


@pytest.mark.parametrize("case", CASES)
def test_both_ways_keep_the_logits(case, tmp_path):
    check_both_ways(tiny_model(*CASES[case]).float(), tmp_path)


@pytest.mark.parametrize("switch", [False, True])
@pytest.mark.parametrize("kinds", [THIRDS["layer_types"], ["sliding_attention"] * 6], ids=["some", "all"])
def test_smollm3s_listed_windows_limit_the_context_and_come_back(kinds, switch, tmp_path):
    model = tiny_model("smollm3", WINDOWS | THIRDS | {"layer_types": kinds, "use_sliding_window": switch})
    weightcast.convert(saved(model, tmp_path / "source"), tmp_path / "model.gguf")
    assert metadata_in(tmp_path / "model.gguf")["smollm3.context_length"] == WINDOWS["sliding_window"]
    weightcast.convert(tmp_path / "model.gguf", tmp_path / "back", strict=True)
    tokens = list(range(40))
    assert error(logits(tmp_path / "back", tokens), logits(model, tokens)) < 2e-4


def test_olmo_3s_older_spelling_scales_only_its_full_layers(tmp_path):
    model = tiny_model(*CASES["olmo3-yarn"])
    older = {"rope_parameters": None, "rope_theta": 500000, "rope_scaling": YARN | {"attention_factor": 1.3}}
    weightcast.convert(edit_config(saved(model, tmp_path / "source"), **older), tmp_path / "model.gguf", strict=True)
    tokens, found = llama_cpp_logits(tmp_path / "model.gguf")
    assert error(found, logits(model, tokens)) < 2e-4


def test_apertus_has_the_activation_of_an_average_and_diff_sees_it(tmp_path):
    model = tiny_model(*CASES["apertus"]).float()
    first, activation = saved(model, tmp_path / "first"), model.model.layers[1].mlp.act_fn
    with torch.no_grad():
        activation.alpha_p += 2
        second = saved(model, tmp_path / "second")
        activation.alpha_p -= 1
    weightcast.convert(first, tmp_path / "model.gguf", average=second)
    tokens, found = llama_cpp_logits(tmp_path / "model.gguf")
    assert error(found, logits(model, tokens)) < 2e-4
    assert weightcast.diff(first, tmp_path / "model.gguf", average=second, files=True)
    assert not weightcast.diff(first, tmp_path / "model.gguf", files=True)


@pytest.mark.parametrize("case", ["smollm3", "olmo2-tied-yarn", "cohere2", "seed-oss", "apertus"])
def test_each_mix_picks_the_types_of_llama_quantize(case, tmp_path):
    model_type, changes = CASES[case]
    model = tiny_model(model_type, changes | {"hidden_size": 256, "num_hidden_layers": 8})
    check_mixes(model.float(), tmp_path, "q4_k_s q4_k_m")
