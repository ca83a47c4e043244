"""Gemma 4 and Gemma 3n as their makers publish them. tests/interop checks what they compute."""

import json

import numpy as np
import pytest

import weightcast
from support import GOLDEN
from support.adapters import RANK, lora, save_adapter, save_model
from support.language_models import arrays_in, drawn, metadata_in, stored_weights, types_in
from support.tokenizer_files import write_json, write_tokenizer
from weightcast.families.family import Fields, family_named
from weightcast.runtimes.llama_cpp.towers import TEXT_WIDTH, Tower

SLIDING, FULL = "sliding_attention", "full_attention"
# These have all the fields of the published configs, with smaller sizes.
SIZES = {"vocab_size": 288, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
SIZES |= {"attention_bias": False, "attention_dropout": 0.0, "final_logit_softcapping": 30.0, "use_cache": True}
SIZES |= {"hidden_activation": "gelu_pytorch_tanh", "initializer_range": 0.02, "max_position_embeddings": 256}
SIZES |= {"rms_norm_eps": 1e-6, "sliding_window": 8, "bos_token_id": 2, "eos_token_id": 1, "pad_token_id": 0}
ROPE = {FULL: {"partial_rotary_factor": 0.25, "rope_theta": 1000000.0, "rope_type": "proportional"}}
ROPE |= {SLIDING: {"rope_theta": 10000.0, "rope_type": "default"}}
SMALL = SIZES | {"model_type": "gemma4_text", "num_hidden_layers": 3, "layer_types": [SLIDING, FULL, FULL]}
SMALL |= {"intermediate_size": 32, "global_head_dim": 32, "rope_parameters": ROPE, "tie_word_embeddings": True}
SMALL |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 288, "use_double_wide_mlp": True}
SMALL |= {"attention_k_eq_v": False, "num_global_key_value_heads": None, "use_bidirectional_attention": None}
SMALL |= {"enable_moe_block": False, "expert_intermediate_size": None, "num_experts": None, "top_k_experts": None}
SMALL |= {"num_kv_shared_layers": 1}
DENSE = SMALL | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "use_double_wide_mlp": False}
DENSE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "use_bidirectional_attention": "vision"}
EXPERTS = DENSE | {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 32}
UNIFIED = DENSE | {"model_type": "gemma4_unified_text", "moe_intermediate_size": None}
NANO = SIZES | {"model_type": "gemma3n_text", "num_hidden_layers": 2, "layer_types": [SLIDING, FULL]}
NANO |= {"intermediate_size": [32, 32], "activation_sparsity_pattern": [0.95, 0.95], "num_kv_shared_layers": 0}
NANO |= {"altup_active_idx": 0, "altup_coef_clip": 120.0, "altup_correct_scale": True, "altup_lr_multiplier": 1.0}
NANO |= {"altup_num_inputs": 4, "laurel_rank": 64, "hidden_size_per_layer_input": 256, "query_pre_attn_scalar": 256}
NANO |= {"rope_local_base_freq": 10000.0, "rope_scaling": None, "rope_theta": 1e6, "vocab_size_per_layer_input": 280}
DEEP_NANO = NANO | {"num_hidden_layers": 21, "num_kv_shared_layers": 1, "layer_types": None, "intermediate_size": 32}
DEEP_NANO |= {"activation_sparsity_pattern": [0.95] * 10 + [0.0] * 11}
VISION = {"model_type": "gemma4_vision", "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4, "global_head_dim": 4, "patch_size": 2}
VISION |= {"attention_bias": False, "default_output_length": 280, "hidden_activation": "gelu_pytorch_tanh"}
VISION |= {"max_position_embeddings": 131072, "pooling_kernel_size": 3, "position_embedding_size": 8}
VISION |= {"rope_parameters": {"rope_theta": 100.0, "rope_type": "default"}, "rms_norm_eps": 1e-6}
VISION |= {"standardize": True, "use_clipped_linears": True}
AUDIO = {"model_type": "gemma4_audio", "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
AUDIO |= {"attention_chunk_size": 12, "attention_context_left": 13, "attention_context_right": 0, "hidden_act": "silu"}
AUDIO |= {"attention_invalid_logits_value": -1e9, "attention_logit_cap": 50.0, "gradient_clipping": 1e10}
AUDIO |= {"conv_kernel_size": 5, "output_proj_dims": 8, "residual_weight": 0.5, "rms_norm_eps": 1e-6}
AUDIO |= {"subsampling_conv_channels": [128, 1], "use_clipped_linears": True}
TOP = {"eoa_token_index": 258883, "image_token_id": 258880, "vision_soft_tokens_per_image": 280}
WHOLE = TOP | {"model_type": "gemma4", "architectures": ["Gemma4ForConditionalGeneration"], "text_config": EXPERTS}
WHOLE |= {"vision_config": VISION, "audio_config": AUDIO}
WHOLE_UNIFIED = TOP | {"model_type": "gemma4_unified", "architectures": ["Gemma4UnifiedForConditionalGeneration"]}
WHOLE_UNIFIED |= {
    "text_config": UNIFIED,
    "vision_config": {"model_type": "gemma4_unified_vision", "mm_embed_dim": 8, "mm_posemb_size": 5, "patch_size": 1}
    | {"model_patch_size": 3, "num_soft_tokens": 280, "output_proj_dims": 8, "pooling_kernel_size": 3},
    "audio_config": {"model_type": "gemma4_unified_audio", "audio_embed_dim": 640, "audio_samples_per_token": 640}
    | {"hidden_size": 640, "output_proj_dims": 640, "rms_norm_eps": 1e-6},
}
TABLE = "model.embed_tokens_per_layer.weight"


def tower_weights(config):
    vision, shapes = family_named(config["model_type"]).layout(Tower), {}
    for kind, tower in {"vision": vision, "audio": vision.audio}.items():
        for block in Fields(config[f"{kind}_config"] | {TEXT_WIDTH: 32}, tower.family).blocks():
            for name, shape, _ in block.specs:
                module = f"embed_{kind}" if name.startswith("embedding_") else f"{kind}_tower"
                shapes[f"model.{module}.{block.prefix}{name}"] = shape
    return drawn(shapes)


def save(folder, config, arrays=None):
    arrays = arrays or stored_weights(config)
    if "text_config" in config:
        arrays = {name.replace("model.", "model.language_model.", 1): array for name, array in arrays.items()}
    save_model(folder, arrays | (tower_weights(config) if config.get("vision_config") else {}), **config)
    write_json(folder / "processor_config.json", {"image_processor": {"max_soft_tokens": 280}})
    return write_tokenizer(folder)


@pytest.fixture
def convert(tmp_path, output):
    return lambda config, arrays=None, **options: weightcast.convert(
        save(tmp_path / "source", config, arrays), output, strict=True, **options
    )


@pytest.mark.parametrize("config", [SMALL, EXPERTS, UNIFIED, NANO], ids=["E", "experts", "unified", "3n"])
def test_each_tensor_comes_back(config, convert, output, tmp_path):
    convert(config)
    weightcast.convert(output, tmp_path / "back", strict=True)
    np.testing.assert_equal(arrays_in(tmp_path / "back"), stored_weights(config))


@pytest.mark.parametrize("config", [WHOLE, WHOLE_UNIFIED], ids=["4", "unified"])
def test_both_towers_give_the_stored_file(config, convert, tmp_path):
    convert(config, dtype="f16")
    found, stored = tmp_path / "mmproj-model.gguf", GOLDEN / f"frozen/mmproj-{config['model_type']}.gguf"
    np.testing.assert_equal(arrays_in(found), arrays_in(stored))
    assert metadata_in(stored).items() <= metadata_in(found).items()


def test_the_unified_models_patches_have_a_plane_for_each_colour(convert, tmp_path):
    convert(WHOLE_UNIFIED)
    given = tower_weights(WHOLE_UNIFIED)["model.vision_tower.patch_dense.weight"]
    expected = given.reshape(8, 9, 3).swapaxes(1, 2).reshape(8, 27)
    assert np.array_equal(arrays_in(tmp_path / "mmproj-model.gguf")["v.patch_embd.weight"], expected)


def test_an_audio_tower_that_llama_cpp_would_compute_otherwise_can_be_left_out(convert, tmp_path):
    config = WHOLE | {"audio_config": AUDIO | {"attention_context_right": 2}}
    with pytest.raises(weightcast.UnsupportedError, match=r"(?s)audio tower.*context_right.*--exclude '\*audio\*'"):
        convert(config)
    convert(config, exclude=["*audio*"])
    assert metadata_in(tmp_path / "mmproj-model.gguf")["clip.projector_type"] == "gemma4v"


def test_a_model_whose_pictures_llama_cpp_would_read_otherwise_can_be_written_for_text(convert, output):
    config = WHOLE | {"text_config": SMALL}
    with pytest.raises(weightcast.UnsupportedError, match=r"(?s)use_bidirectional_attention.*--text-only"):
        convert(config)
    convert(config, text_only=True)
    assert metadata_in(output)["general.architecture"] == "gemma4"


def test_tokens_beyond_the_layers_table_get_its_first_row(convert, output):
    convert(NANO)
    rows = [*range(280), *[0] * 8]
    assert np.array_equal(arrays_in(output)["per_layer_token_embd.weight"], stored_weights(NANO)[TABLE][rows])


def test_gemma_3n_has_zeros_for_the_keys_that_llama_cpp_insists_on(convert, output):
    convert(DEEP_NANO)
    assert np.array_equal(arrays_in(output)["blk.20.attn_k.weight"], np.zeros((16, 32)))


def with_unused_keys():
    arrays = stored_weights(SMALL)
    names = (f"model.layers.1.self_attn.{name}.weight" for name in ("k_proj", "v_proj", "k_norm"))
    return arrays | {name.replace(".1.", ".2."): arrays[name] for name in names}


def test_the_published_keys_of_a_shared_layer_are_left_out(convert):
    assert any("3 tensors that the model never uses" in note for note in convert(SMALL, with_unused_keys()).notes)


def test_a_folder_keeps_those_keys_beside_a_lent_config(tmp_path):
    source = save(tmp_path / "source", SMALL, with_unused_keys())
    bare = save_model(tmp_path / "bare", with_unused_keys()) / "model.safetensors"
    (bare.parent / "config.json").unlink()
    weightcast.convert(bare, tmp_path / "copy", files_from=source)
    assert arrays_in(tmp_path / "copy").keys() == with_unused_keys().keys()


@pytest.mark.parametrize("config", [WHOLE_UNIFIED, WHOLE | {"vision_config": None}], ids=["unified", "none"])
def test_a_lent_config_needs_no_tower_with_layers(config, tmp_path):
    source = save(tmp_path / "source", config)
    (tmp_path / "bare").mkdir()
    bare = (source / "model.safetensors").rename(tmp_path / "bare/model.safetensors")
    weightcast.convert(bare, tmp_path / "copy", files_from=source)
    assert arrays_in(tmp_path / "copy").keys() == arrays_in(bare).keys()


@pytest.mark.parametrize("layers", [(0, 1), (0, 1, 2)], ids=["newer", "older"])
def test_an_adapter_may_have_updates_for_those_keys(layers, output, tmp_path):
    factors = {}
    for number in layers:
        factors |= lora(f"model.layers.{number}.self_attn.k_proj", 32 if number else 16, 32)[0]
    adapter = save_adapter(tmp_path / "adapter", factors, target_modules=["k_proj"])
    weightcast.convert(adapter, output, files_from=save(tmp_path / "base", SMALL))
    assert types_in(output).keys() == {f"blk.{n}.attn_k.weight.lora_{side}" for n in (0, 1) for side in "ab"}


def test_an_adapter_of_the_experts_way_down_must_be_merged(output, tmp_path):
    factors = {}
    for number in range(3):
        factors |= lora(f"model.layers.{number}.experts", 32, 32, rank=3 * RANK)[0]
    adapter = save_adapter(tmp_path / "adapter", factors, target_parameters=["experts.down_proj"])
    base = save(tmp_path / "base", EXPERTS)
    with pytest.raises(weightcast.UnsupportedError, match=r"(?s)ffn_down_exps.*Merge it"):
        weightcast.convert(adapter, output, files_from=base)
    weightcast.convert(base, output, adapter=adapter)
    assert "blk.0.ffn_down_exps.weight" in types_in(output)


def test_experts_that_are_stored_singly_are_stacked(convert, output):
    arrays = stored_weights(EXPERTS)
    expected = arrays["model.layers.1.experts.gate_up_proj"]
    for module in (f"model.layers.{number}.experts" for number in range(3)):
        stacks = (*np.split(arrays.pop(f"{module}.gate_up_proj"), 2, 1), arrays.pop(f"{module}.down_proj"))
        for name, stack in zip(("gate", "up", "down"), stacks, strict=True):
            arrays |= {f"{module}.{number}.{name}_proj.weight": each.copy() for number, each in enumerate(stack)}
    convert(EXPERTS, arrays)
    assert np.array_equal(arrays_in(output)["blk.1.ffn_gate_up_exps.weight"], expected)


def test_suppressed_tokens_go_there_and_back(output, tmp_path):
    write_json(save(tmp_path / "source", UNIFIED) / "generation_config.json", {"suppress_tokens": [7, 5]})
    weightcast.convert(tmp_path / "source", output)
    assert metadata_in(output)["tokenizer.ggml.suppress_tokens"] == [7, 5]
    weightcast.convert(output, tmp_path / "back")
    assert json.loads((tmp_path / "back/generation_config.json").read_text())["suppress_tokens"] == [7, 5]


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        (SMALL, {"use_bidirectional_attention": "all"}),
        (SMALL, {"attention_bias": True}),
        (SMALL, {"rope_scaling": {"rope_type": "linear", "factor": 2}}),
        (SMALL | {"layer_types": [FULL, SLIDING, FULL]}, {"num_kv_shared_layers": 1}),
        (NANO, {"intermediate_size": [32, 64]}),
        (NANO, {"activation_sparsity_pattern": None}),
        (NANO, {"activation_sparsity_pattern": [0.95, 0.0]}),
        (NANO, {"num_kv_shared_layers": 1}),
        (NANO, {"laurel_rank": 32}),
        (NANO, {"final_logit_softcapping": None}),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused_by_name(config, changes, convert):
    with pytest.raises(weightcast.UnsupportedError, match=f"'{next(iter(changes))}'.*a different model"):
        convert(config | changes)
