"""Qwen3-Next and Qwen's models for pictures, as their makers publish them. tests/interop checks what they compute."""

import json

import numpy as np
import pytest

import weightcast
from support import GOLDEN, gguf_files
from support.adapters import save_model
from support.language_models import arrays_in, drawn, metadata_in, shapes_of, stored_weights, types_in
from support.tokenizer_files import write_tokenizer

# These have all the fields of the published configs, with smaller sizes.
SIZES = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "hidden_act": "silu"}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 256, "rms_norm_eps": 1e-6}
SIZES |= {"attention_dropout": 0.0, "initializer_range": 0.02, "use_cache": True, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
EXPERTS |= {"decoder_sparse_step": 1, "mlp_only_layers": []}
LINEAR = {"full_attention_interval": 2, "head_dim": 16, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 8}
LINEAR |= {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
NEXT = SIZES | EXPERTS | LINEAR | {"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"]}
NEXT |= {"output_router_logits": False, "partial_rotary_factor": 0.25, "rope_scaling": None, "rope_theta": 10000000}
NEXT |= {"router_aux_loss_coef": 0.001, "shared_expert_intermediate_size": 32, "use_sliding_window": False}
TOKENS = {f"{name}_token_id": 300 for name in ("vision_start", "vision_end", "image", "video")}
TOWER = {"depth": 2, "hidden_size": 8, "intermediate_size": 12, "num_heads": 2, "out_hidden_size": 32}
TOWER |= {"patch_size": 2, "spatial_merge_size": 2, "temporal_patch_size": 2}
TOWER_2_5 = TOWER | {"hidden_act": "silu", "in_chans": 3, "spatial_patch_size": 2, "window_size": 112}
TOWER_2_5 |= {"fullatt_block_indexes": [1], "tokens_per_second": 2}
TEXT_2_5 = SIZES | {"max_window_layers": 70, "sliding_window": 32768, "use_sliding_window": False, "rope_theta": 1e6}
TEXT_2_5 |= {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}, "tie_word_embeddings": True}
TOP_2_5 = TOKENS | {"model_type": "qwen2_5_vl", "architectures": ["Qwen2_5_VLForConditionalGeneration"]}
VL_2_5 = TOP_2_5 | TEXT_2_5 | {"vision_config": TOWER_2_5}
TOWER_3 = TOWER | {"hidden_act": "gelu_pytorch_tanh", "in_channels": 3, "initializer_range": 0.02}
TOWER_3 |= {"model_type": "qwen3_vl", "num_position_embeddings": 16, "deepstack_visual_indexes": [1]}
ROPE_3 = {"mrope_interleaved": True, "mrope_section": [3, 3, 2], "rope_type": "default"}
TEXT_3 = SIZES | {"attention_bias": False, "head_dim": 16, "rope_scaling": ROPE_3, "rope_theta": 5000000}
VL_3 = TOKENS | {"model_type": "qwen3_vl", "architectures": ["Qwen3VLForConditionalGeneration"]}
VL_3 |= {"text_config": TEXT_3, "vision_config": TOWER_3, "tie_word_embeddings": False}
VL_3_MOE = VL_3 | {"model_type": "qwen3_vl_moe", "architectures": ["Qwen3VLMoeForConditionalGeneration"]}
VL_3_MOE |= {"text_config": TEXT_3 | EXPERTS}
PUBLISHED = pytest.mark.parametrize("config", [NEXT, VL_2_5, VL_3, VL_3_MOE], ids=lambda each: each["model_type"])


def tower_shapes(config):
    layer = {"norm1": (8,), "norm2": (8,), "attn.qkv": (24, 8), "attn.proj": (8, 8)}
    outer = {"patch_embed.proj": (8, 3, 2, 2, 2)}
    if is_older := config["model_type"] == "qwen2_5_vl":
        layer |= {"mlp.gate_proj": (12, 8), "mlp.up_proj": (12, 8), "mlp.down_proj": (8, 12)}
        outer |= {"merger.ln_q": (8,), "merger.mlp.0": (32, 32), "merger.mlp.2": (32, 32)}
    else:
        layer |= {"mlp.linear_fc1": (12, 8), "mlp.linear_fc2": (8, 12)}
        outer |= {"pos_embed": (16, 8)}
        for merger, size in {"merger": 8, "deepstack_merger_list.0": 32}.items():
            outer |= {f"{merger}.norm": (size,), f"{merger}.linear_fc1": (32, 32), f"{merger}.linear_fc2": (32, 32)}
    modules = outer | {f"blocks.{number}.{name}": layer[name] for number in range(2) for name in layer}
    unbiased = ("norm1", "norm2", "ln_q", "patch_embed.proj") if is_older else "pos_embed"
    shapes = {f"visual.{name}.weight": shape for name, shape in modules.items()}
    return shapes | {f"visual.{name}.bias": shape[:1] for name, shape in modules.items() if not name.endswith(unbiased)}


def save(folder, config, arrays=None):
    arrays = arrays or stored_weights(config)
    if "vision_config" in config:
        arrays = arrays | drawn(tower_shapes(config))
    save_model(folder, arrays, **config)
    (folder / "preprocessor_config.json").write_text(json.dumps({"min_pixels": 3136, "merge_size": 2}))
    return write_tokenizer(folder)


@PUBLISHED
def test_a_published_model_gives_the_stored_files(config, tmp_path):
    name = f"{config['model_type']}-q8_0.gguf"
    weightcast.convert(save(tmp_path / "source", config), tmp_path / name, quantize="q8_0", strict=True)
    assert types_in(tmp_path / name) == types_in(GOLDEN / "frozen" / name)
    if config in (VL_2_5, VL_3):
        np.testing.assert_equal(*(arrays_in(each / f"mmproj-{name}") for each in (tmp_path, GOLDEN / "frozen")))


@pytest.mark.parametrize("top", [TEXT_2_5 | {"tie_word_embeddings": False}, {}], ids=["repeated", "only nested"])
def test_a_nested_config_gives_the_keys_of_the_flat_one(top, tmp_path):
    nested = TOP_2_5 | top | {"vision_config": TOWER_2_5, "text_config": TEXT_2_5 | {"image_token_id": None}}
    for name, config in {"flat": VL_2_5, "nested": nested}.items():
        source = save(tmp_path / name, config, stored_weights(VL_2_5))
        weightcast.convert(source, tmp_path / f"{name}.gguf", strict=True)
    assert metadata_in(tmp_path / "nested.gguf") == metadata_in(tmp_path / "flat.gguf")


QWEN4 = NEXT | {"model_type": "qwen4_exp_text", "architectures": None, "output_gate_type": "sigmoid", "seed": 1234}
QWEN4 |= {"hc_count": 2, "hc_lowrank": 4, "indexer_budget": 8, "indexer_compress_ratio": 4, "indexer_head_dim": 8}
QWEN4 |= {"indexer_kv_heads": 1, "indexer_n_heads": 2, "mamba_ssm_dtype": "float32", "mtp": {"hybrid": True}}
QWEN4 |= {"heads_per_ngram": 1, "ngram_size": 3, "ngram_vocab_size_base": 10, "ple_layer_ids": [1], "ple_embed_dim": 32}
QWEN4 |= {"make_ngram_vocab_size_divisible_by": 16, "split_ngram_parts": 16, "ple_conv_kernel_size": 4}
HASHES = {"layer_multipliers": [2**61 + 1, 3, 5], "ngram_heads_offsets": [0, 11], "ngram_heads_vocab_sizes": [11, 13]}
HASHES = {f"model.layers.0.ple.ple_embedding.{name}": np.int64(values) for name, values in HASHES.items()}


def test_qwen4s_hashes_become_keys(tmp_path):
    source = save(tmp_path / "source", QWEN4, stored_weights(QWEN4) | HASHES)
    weightcast.convert(source, tmp_path / "model.gguf", strict=True)
    assert metadata_in(tmp_path / "model.gguf")["qwen4exp.ple.layer_multipliers"] == [2**61 + 1, 3, 5]


def test_a_stored_qwen4_comes_back_with_its_hashes(tmp_path):
    weightcast.convert(GOLDEN / "frozen/qwen4_exp_text-q8_0.gguf", tmp_path / "back", dequantize=True)
    found = arrays_in(tmp_path / "back")
    assert found.keys() == {*shapes_of(QWEN4), *HASHES}
    np.testing.assert_equal({name: found[name] for name in HASHES}, HASHES)


def with_tower(config, **changes):
    return config | {"vision_config": config["vision_config"] | changes}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (with_tower(VL_2_5, window_size=56), "window_size.*always takes 112"),
        (with_tower(VL_2_5, fullatt_block_indexes=[0]), "fullatt_block_indexes.*evenly"),
        (with_tower(VL_2_5, intermediate_size=8), "intermediate_size.*square"),
        (with_tower(VL_3, spatial_merge_size=1), "spatial_merge_size.*always takes 2"),
        (with_tower(VL_3, deepstack_visual_indexes=[0, 1]), "deepstack_visual_indexes.*last layer"),
        (VL_3 | {"text_config": TEXT_3 | {"rope_scaling": {"mrope_section": [6, 1, 1]}}}, "mrope_section.*even"),
    ],
)
def test_what_llama_cpp_would_see_otherwise_is_refused_and_the_text_still_converts(config, cause, tmp_path):
    source = save(tmp_path / "source", config)
    with pytest.raises(weightcast.UnsupportedError, match=f"(?s){cause}.*--text-only"):
        weightcast.convert(source, tmp_path / "model.gguf")
    weightcast.convert(source, tmp_path / "model.gguf", text_only=True, strict=True)


def test_an_epsilon_that_llama_cpp_would_miss_is_refused(tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match=r"rms_norm_eps.*takes zero"):
        weightcast.convert(save(tmp_path / "source", VL_2_5 | {"rms_norm_eps": 1e-3}), tmp_path / "model.gguf")


def with_head(config):
    arrays = stored_weights(config)
    head = {name.replace("model.layers.1.", "mtp.layers.0."): each for name, each in arrays.items() if "s.1." in name}
    norms = {f"mtp.{name}.weight": (32,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    return arrays | head | drawn(norms | {"mtp.fc.weight": (32, 64)})


@pytest.mark.parametrize(
    ("model_type", "options", "layers"),
    [("qwen3_5_moe_text", {}, 3), ("qwen3_5_moe_text", {"exclude": ["mtp.*"]}, 2), ("qwen3_next", {}, 2)],
)
def test_a_speculative_head_is_written_where_llama_cpp_can_use_it(model_type, options, layers, tmp_path):
    config = NEXT | {"model_type": model_type, "architectures": None}
    source = save(tmp_path / "source", config, with_head(config))
    weightcast.convert(source, tmp_path / "model.gguf", strict=True, **options)
    keys = metadata_in(tmp_path / "model.gguf")
    assert keys[f"{keys['general.architecture']}.block_count"] == layers


def test_a_file_with_experts_may_have_the_size_of_a_dense_network(tmp_path):
    config, path = NEXT | {"model_type": "qwen3_5_moe_text", "architectures": None}, tmp_path / "model.gguf"
    weightcast.convert(save(tmp_path / "source", config), path)
    keys = gguf_files.keys_in(path) | {"qwen35moe.feed_forward_length": ("u32", 96)}
    gguf_files.save(path, {name: gguf_files.plain(array) for name, array in arrays_in(path).items()}, keys)
    weightcast.convert(path, tmp_path / "back", strict=True)
    assert arrays_in(tmp_path / "back").keys() == shapes_of(config).keys()
