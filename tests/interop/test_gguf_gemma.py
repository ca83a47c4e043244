"""Gemma 4 and Gemma 3n compute the same in llama.cpp as in transformers, and again after the way back."""

import json

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    Gemma4AudioFeatureExtractor,
    Gemma4Config,
    Gemma4ForConditionalGeneration,
    Gemma4ImageProcessorPil,
)

import weightcast
from support.pictures import check_embeddings, drawn, llama_cpp_embeddings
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
    tokens, found = llama_cpp_logits(check_mixes(model, tmp_path, "q4_k_m q8_0")["q8_0"][0])
    assert error(found, logits(model, tokens)) < 0.5


@pytest.mark.parametrize("config", [("gemma4_text", EXPERTS | SMALL), ("gemma3n_text", NANO)], ids=["4", "3n"])
def test_an_f16_file_runs(config, tmp_path):
    model = gemma(*config)
    weightcast.convert(saved(model, tmp_path / "source"), tmp_path / "model.gguf", dtype="f16")
    tokens, found = llama_cpp_logits(tmp_path / "model.gguf")
    assert error(found, logits(model, tokens)) < 0.05


@pytest.mark.parametrize("config", [("gemma4_text", EXPERTS | SMALL), ("gemma3n_text", NANO)], ids=["4", "3n"])
def test_llama_cpp_applies_an_adapter_of_the_further_layers(config, tmp_path):
    model = gemma(*config)
    weightcast.convert(base := saved(model, tmp_path / "base"), tmp_path / "base.gguf")
    modules = r".*\.(._proj|per_layer_input_gate|per_layer_projection|linear_left|linear_right|\w+_coefs)"
    stacks = ["experts.gate_up_proj"] if "num_experts" in config[1] else None
    model = get_peft_model(model, LoraConfig(r=2, lora_alpha=2, target_modules=modules, target_parameters=stacks))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(std=0.15)
    model.save_pretrained(tmp_path / "adapter")
    weightcast.convert(tmp_path / "adapter", tmp_path / "lora.gguf", files_from=base)
    tokens, found = llama_cpp_logits(tmp_path / "base.gguf", "--lora", tmp_path / "lora.gguf")
    assert error(found, logits(model, tokens)) < 0.01


VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "position_embedding_size": 40}
VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "patch_size": 4}
AUDIO = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 24}
AUDIO |= {"subsampling_conv_channels": [128, 4]}


def with_towers(folder, vision, audio=None, **text):
    text = SIZES | SMALL | {"use_bidirectional_attention": "vision"} | text
    config = Gemma4Config(text_config=text, vision_config=VISION | vision, audio_config=audio)
    model = randomized(Gemma4ForConditionalGeneration(config))
    for name, buffer in model.named_buffers():
        if name.endswith(("_min", "_max")):
            # ggml clips an input in place, which is right where the layers that share it have the same bounds.
            bound = 1.5 if ".input_" in name else 1 + torch.rand(())
            buffer.fill_(bound if name.endswith("_max") else -0.8 * bound)
        if "std_" in name:
            buffer.normal_()
    settings = {"image_processor": Gemma4ImageProcessorPil().to_dict()}
    settings["feature_extractor"] = json.loads(Gemma4AudioFeatureExtractor().to_json_string())
    (saved(model, folder) / "processor_config.json").write_text(json.dumps(settings))
    return model


@pytest.mark.parametrize(
    ("vision", "audio", "dtype"),
    [({"use_clipped_linears": True}, AUDIO, "f32"), ({"standardize": True, "pooling_kernel_size": 2}, None, "f16")],
)
def test_a_picture_has_the_same_embeddings(vision, audio, dtype, tmp_path):
    model = with_towers(tmp_path / "source", vision, audio)
    weightcast.convert(tmp_path / "source", path := tmp_path / "model.gguf", dtype=dtype, strict=True)
    picture, pooling = drawn(72, 48), model.config.vision_config.pooling_kernel_size
    processor = Gemma4ImageProcessorPil(patch_size=4, pooling_kernel_size=pooling, do_resize=False, max_soft_tokens=70)
    given = processor(picture, return_tensors="pt")
    with torch.inference_mode():
        expected = model.model.get_image_features(given.pixel_values, given.image_position_ids).pooler_output
    found = llama_cpp_embeddings(path, picture, min_tokens=1, max_tokens=100)
    # Build 9222 normalises each embedding after the projection, and transformers before it. That changes only lengths.
    directions = (torch.rms_norm(each, [64]).numpy() for each in (torch.tensor(found), torch.cat(list(expected))))
    check_embeddings(*directions, tolerance=0.02)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 0.02), ("bf16", 0.2)])
def test_a_sound_has_the_same_embeddings(dtype, tolerance, tmp_path):
    model = with_towers(tmp_path / "source", {}, AUDIO)
    weightcast.convert(tmp_path / "source", path := tmp_path / "model.gguf", dtype=dtype, strict=True)
    times = np.arange(24_000) / 16_000
    sound = np.float32(0.3 * np.sin(2000 * times**2) + np.random.default_rng(0).normal(0, 0.05, times.shape))
    given = Gemma4AudioFeatureExtractor()([sound], return_tensors="pt", pad_to_multiple_of=None)
    with torch.inference_mode():
        expected = model.model.get_audio_features(given.input_features, given.input_features_mask).pooler_output
    check_embeddings(llama_cpp_embeddings(path, sound), expected, tolerance)
