"""SmolLM3, OLMo, Cohere 2, Seed-OSS and Apertus, with their makers' fields. tests/interop checks their logits."""

import numpy as np
import pytest

import weightcast
from support import GOLDEN
from support.language_models import CONFIG, arrays_in, metadata_in, save_language_model, stored_weights

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 4}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32, "beta_fast": 32, "beta_slow": 1}
LLAMA3 = {"rope_type": "llama3", "type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
PUBLISHED = {
    "smollm3": {"no_rope_layers": [1, 1, 1, 0], "no_rope_layer_interval": 4, "layer_types": ["full_attention"] * 4}
    | {"max_window_layers": 28, "use_sliding_window": False, "sliding_window": None, "pretraining_tp": 2},
    "olmo2": {"rope_scaling": None, "rope_theta": 500000, "attention_bias": False},
    "olmo3": {"rope_scaling": YARN | {"attention_factor": 1.2079441541679836}, "rope_theta": 500000}
    | {"sliding_window": 16, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]},
    "cohere2": {"cache_implementation": "hybrid", "layer_switch": 4, "logit_scale": 0.25, "rotary_pct": 1.0}
    | {"order_of_interleaved_layers": "local_attn_first", "position_embedding_type": "rope_gptj"}
    | {"sliding_window_pattern": 4, "use_embedding_sharing": True, "use_gated_activation": True}
    | {"use_parallel_block": True, "use_parallel_embedding": True},
    "seed_oss": {"attention_bias": True, "attention_out_bias": False, "mlp_bias": False, "residual_dropout": 0.1}
    | {"rope_scaling": {"rope_type": "default"}, "rope_theta": 1e7},
    "apertus": {"hidden_act": "xielu", "qk_norm": True, "post_norm": False, "mlp_bias": False}
    | {"rope_scaling": LLAMA3, "rope_theta": 12000000},
}


def config_of(model_type, **changes):
    return CONFIG | SMALL | PUBLISHED[model_type] | {"model_type": model_type} | changes


def convert(folder, config, **options):
    source = save_language_model(folder / "source", stored_weights(config), **config)
    weightcast.convert(source, folder / "model.gguf", strict=True, **options)
    return folder / "model.gguf"


@pytest.mark.parametrize("model_type", PUBLISHED)
def test_a_published_config_gives_the_stored_file(model_type, tmp_path):
    config, stored = config_of(model_type), GOLDEN / f"frozen/{model_type}-q8_0.gguf"
    assert metadata_in(convert(tmp_path, config, quantize="q8_0")).items() >= metadata_in(stored).items()


BASES = {"full_attention": {"rope_theta": 1e6}, "sliding_attention": {"rope_theta": 1e4}}


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}, "no_rope_layers.*every fourth"),
        ("smollm3", {"no_rope_layers": None, "no_rope_layer_interval": 2}, "no_rope_layer_interval.*every fourth"),
        ("olmo2", {"head_dim": 32}, "head_dim"),
        ("olmo3", {"rope_scaling": None, "rope_parameters": BASES}, "one rope_theta"),
        ("cohere2", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("cohere2", {"rotary_pct": 0.5}, "rotary_pct"),
        ("seed_oss", {"attention_out_bias": True}, "attention_out_bias"),
        ("apertus", {"hidden_act": "relu2"}, "hidden_act"),
        ("apertus", {"post_norm": True}, "post_norm"),
    ],
)
def test_a_field_that_llama_cpp_would_ignore_is_refused(model_type, changes, cause, tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match=f"(?s){cause}.*Write it as safetensors"):
        convert(tmp_path, config_of(model_type, **changes))
    weightcast.convert(tmp_path / "source", tmp_path / "folder", dtype="bf16", strict=True, allow=["not-for-vllm"])


def test_apertus_has_its_activation_in_keys_and_its_tied_head_twice(tmp_path):
    config = config_of("apertus", tie_word_embeddings=True, rope_scaling=None)
    path, given = convert(tmp_path, config), stored_weights(config)
    for name in ("alpha_p", "alpha_n", "beta", "eps"):
        expected = [given[f"model.layers.{layer}.mlp.act_fn.{name}"].item() for layer in range(4)]
        assert metadata_in(path)[f"xielu.{name}"] == expected
    found = arrays_in(path)
    assert np.array_equal(found["output.weight"], given["model.embed_tokens.weight"])
    assert not [name for name in found if "xielu" in name or "rope" in name]
