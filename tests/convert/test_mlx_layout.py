"""--runtime mlx without mlx-lm: what it composes with, what it refuses, and the way back."""

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import GOLDEN, gpt_oss, normal
from support.adapters import config_in, lora, save_adapter
from support.language_models import (
    CONFIG,
    GEMMA,
    HIDDEN,
    MIXTRAL,
    arrays_in,
    assert_close,
    edit_config,
    metadata_in,
    save_language_model,
    stored_weights,
    types_in,
    weights,
)
from support.remedies import follow

FROZEN = GOLDEN / "frozen/qwen3_5_moe-mlx"
HYBRID = {"model_type": "qwen3_5_moe_text", "full_attention_interval": 2, "num_experts": 3, "num_experts_per_tok": 2}
HYBRID |= {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "hidden_size": 16, "head_dim": 8}
HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
STACK = "model.layers.0.block_sparse_moe.switch_mlp.gate_proj.weight"


def for_mlx(source, **options):
    weightcast.convert(source, output := source.parent / "mlx", runtime="mlx", **options)
    return output


def saved(folder, dtype=np.float32, **changes):
    return save_language_model(folder, stored_weights(CONFIG | changes, dtype), **changes)


@pytest.fixture
def mixtral(tmp_path):
    return save_language_model(tmp_path / "source", **MIXTRAL)


def test_experts_are_stacked_in_the_order_of_their_numbers(mixtral):
    given = arrays_in(mixtral)
    experts = [given[f"model.layers.0.block_sparse_moe.experts.{number}.w1.weight"] for number in range(11)]
    np.testing.assert_array_equal(arrays_in(for_mlx(mixtral))[STACK], np.stack(experts), strict=True)


def test_the_config_has_rope_and_the_tie_as_mlx_lm_reads_them(tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    config = config_in(for_mlx(save_language_model(tmp_path / "source", rope_parameters=rope)))
    assert (config["rope_theta"], config["rope_scaling"], config["tie_word_embeddings"]) == (500, rope, False)


def test_vectors_get_the_type_of_the_matrices_except_where_mlx_lm_keeps_theirs(tmp_path):
    arrays = stored_weights(CONFIG | HYBRID)
    arrays |= {name: array.astype(ml_dtypes.bfloat16) for name, array in arrays.items() if array.ndim > 1}
    types = types_in(for_mlx(save_language_model(tmp_path / "source", arrays, **HYBRID)))
    assert [name for name in types if types[name] != "BF16"] == ["language_model.model.layers.0.linear_attn.A_log"]


def test_the_stored_folder_comes_back_with_the_seeded_values_that_it_was_made_from(tmp_path):
    weightcast.convert(FROZEN, back := tmp_path / "back", strict=True)
    assert config_in(back)["model_type"] == "qwen3_5_moe_text"
    assert metadata_in(back)["format"] == "pt"
    assert_close(arrays_in(back), stored_weights(CONFIG | HYBRID), 1e-6)


def test_a_sharded_folder_becomes_the_gguf_that_its_source_does(tmp_path):
    source = saved(tmp_path / "source", **HYBRID)
    weightcast.convert(source, direct := tmp_path / "direct.gguf")
    weightcast.convert(for_mlx(source, max_shard_size="20KB"), through := tmp_path / "through.gguf")
    assert_close(arrays_in(through), arrays_in(direct), 1e-6)


def test_norms_are_shifted_once_from_gguf_and_from_mlx(tmp_path):
    source = saved(tmp_path / "source", **HYBRID)
    wanted = arrays_in(first := for_mlx(source))
    weightcast.convert(source, gguf := tmp_path / "model.gguf")
    for number, each in enumerate((gguf, first)):
        weightcast.convert(each, again := tmp_path / str(number), runtime="mlx")
        assert_close(arrays_in(again), wanted, 1e-5)


def test_weights_that_only_have_the_mark_of_mlx_keep_their_norms(tmp_path):
    source = saved(tmp_path / "source", **HYBRID | {"model_type": "qwen3_next"})
    weightcast.convert(source, marked := tmp_path / "marked", metadata={"format": "mlx"})
    weightcast.convert(marked, back := tmp_path / "back")
    assert_close(arrays_in(back), arrays_in(source), 0)


def test_the_stacks_of_an_unknown_family_are_not_passed_off_as_those_of_transformers(mixtral, tmp_path):
    source = edit_config(for_mlx(mixtral), model_type="heron")
    with pytest.raises(weightcast.UnsupportedError, match="can't undo for the model type 'heron'"):
        weightcast.convert(source, tmp_path / "back", runtime="transformers")
    assert "so the result is a model for MLX" in weightcast.convert(source, tmp_path / "copy").warnings[0]


def test_a_training_checkpoint_takes_the_files_of_its_base(mixtral, tmp_path):
    wanted = arrays_in(for_mlx(mixtral))
    with weightcast.create(run := tmp_path / "run.pt") as writer:
        for name, array in arrays_in(mixtral).items():
            writer.add_tensor(f"module.{name}", array)
    weightcast.convert(run, output := tmp_path / "output", runtime="mlx", files_from=mixtral)
    assert_close(arrays_in(output), wanted, 0)


def test_diff_proves_a_conversion_in_either_direction(tmp_path):
    source = saved(tmp_path / "source", ml_dtypes.bfloat16, **HYBRID)
    weightcast.convert(output := for_mlx(source), back := tmp_path / "back")
    assert weightcast.diff(source, output, runtime="mlx").equal
    assert weightcast.diff(source, output).equal
    assert weightcast.diff(output, back).equal
    assert not weightcast.diff(source, output, runtime="mlx", dtype="f16").equal


def test_a_tower_is_left_out_with_a_warning_unless_that_is_asked_for(tmp_path):
    arrays = {f"language_model.{name}": each for name, each in weights().items()}
    arrays["vision_tower.ln_pre.weight"] = normal(HIDDEN)
    source = save_language_model(tmp_path / "source", arrays)
    (source / "config.json").write_text("{}")
    edit_config(source, model_type="mistral3", text_config=CONFIG, vision_config={}, tie_word_embeddings=False)
    with pytest.raises(weightcast.Error, match="Only the language model is written"):
        for_mlx(source, strict=True)
    output = for_mlx(source, strict=True, text_only=True)
    assert arrays_in(output).keys() == arrays.keys() - {"vision_tower.ln_pre.weight"}
    assert "vision_config" not in config_in(output)


def test_a_window_that_mlx_lm_ignores_is_named(tmp_path):
    with pytest.raises(weightcast.Error, match="wrong beyond 32 tokens"):
        for_mlx(save_language_model(tmp_path / "source", **GEMMA, sliding_window=32), strict=True)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_act": "gelu"}, "'hidden_act' as .gelu., but mlx-lm always takes"),
        ({"rope_traditional": True}, "'rope_traditional' as true, which mlx-lm would ignore"),
        ({"partial_rotary_factor": 0.5}, "rotates the whole of each head"),
        (MIXTRAL | {"rope_scaling": {"type": "yarn", "factor": 2}}, "never scales this family"),
        (GEMMA | {"tie_word_embeddings": False}, "'tie_word_embeddings' as false"),
        (HYBRID | {"layer_types": ["full_attention", "linear_attention"]}, "spaces the layers"),
        (HYBRID | {"full_attention_interval": 4}, "no layer of the model has full_attention"),
        ({"model_type": "heron"}, "'heron' can't be written for mlx-lm"),
    ],
)
def test_what_mlx_lm_would_compute_otherwise_is_refused(changes, words, tmp_path):
    known = changes | {"model_type": changes.get("model_type", "llama").replace("heron", "llama")}
    source = edit_config(saved(tmp_path / "source", **known), **changes)
    with pytest.raises(weightcast.UnsupportedError, match=words):
        for_mlx(source)
    weightcast.convert(source, tmp_path / "output")


def test_a_scheme_of_another_runtime_needs_dequantizing(tmp_path):
    weightcast.convert(save_language_model(tmp_path / "source"), fp8 := tmp_path / "fp8", quantize="fp8_dynamic")
    follow("--dequantize", "convert", fp8, tmp_path / "mlx", "--runtime", "mlx")


@pytest.mark.parametrize(
    ("destination", "options", "words"),
    [
        ("model.safetensors", {}, "only a folder"),
        ("mlx", {"dtype": "f64"}, "can't compute in F64"),
        ("mlx", {"exclude_files": "config.json"}, "needs a config.json"),
    ],
)
def test_what_mlx_lm_could_not_load_is_refused(destination, options, words, mixtral, tmp_path):
    with pytest.raises(weightcast.Error, match=words):
        weightcast.convert(mixtral, tmp_path / destination, runtime="mlx", **options)


def test_an_adapter_is_merged_before_the_experts_are_stacked(mixtral, tmp_path):
    factors, update = lora("model.layers.0.block_sparse_moe.experts.10.w1", CONFIG["intermediate_size"], HIDDEN)
    wanted = arrays_in(mixtral)["model.layers.0.block_sparse_moe.experts.10.w1.weight"].astype(np.float32) + update
    merged = for_mlx(mixtral, adapter=save_adapter(tmp_path / "adapter", factors), dtype="f32")
    np.testing.assert_allclose(arrays_in(merged)[STACK][10], wanted, atol=1e-5)


def test_an_adapter_of_peft_is_not_merged_into_weights_with_multipliers(tmp_path):
    falcon = {
        "model_type": "falcon_h1",
        "key_multiplier": 0.5,
        "mamba_d_ssm": 16,
        "mamba_n_heads": 2,
        "mamba_d_state": 4,
    }
    base = for_mlx(saved(tmp_path / "source", **falcon))
    adapter = save_adapter(tmp_path / "adapter", lora("model.layers.0.self_attn.k_proj", HIDDEN // 2, HIDDEN)[0])
    with pytest.raises(weightcast.UnsupportedError, match="Convert the base with --runtime transformers"):
        weightcast.convert(base, tmp_path / "merged", adapter=adapter)
    weightcast.convert(base, back := tmp_path / "back", runtime="transformers")
    for name, folder in {"one": back, "other": tmp_path / "source"}.items():
        weightcast.convert(folder, tmp_path / name, adapter=adapter)
    assert_close(arrays_in(tmp_path / "one"), arrays_in(tmp_path / "other"), 1e-6)


def test_a_quantized_folder_is_copied_for_mlx_and_dequantized_for_the_others(tmp_path):
    source = saved(tmp_path / "source", **HYBRID | {"hidden_size": 64})
    quantized = for_mlx(source, quantize="8bit")
    for runtime in (None, "mlx"):
        weightcast.convert(quantized, copy := tmp_path / f"copy-{runtime}", runtime=runtime)
        assert_close(arrays_in(copy), arrays_in(quantized), 0)
        assert metadata_in(copy)["format"] == "mlx"
    follow("--dequantize", "convert", quantized, back := tmp_path / "back", "--runtime", "transformers")
    assert_close(arrays_in(back), arrays_in(source), 1 / 100)
    assert weightcast.diff(source, quantized, quantize="8bit", runtime="mlx").equal


def test_the_experts_of_gpt_oss_keep_their_values_through_mxfp4(tmp_path):
    source = save_language_model(tmp_path / "source", arrays := gpt_oss.published(), **gpt_oss.GPT_OSS)
    weightcast.convert(for_mlx(source, dequantize=True, quantize="mxfp4"), back := tmp_path / "back", dequantize=True)
    for name in (f"{gpt_oss.EXPERTS}.gate_up_proj", f"{gpt_oss.EXPERTS}.down_proj"):
        np.testing.assert_array_equal(arrays_in(back)[name].swapaxes(1, 2), gpt_oss.decoded(arrays, name))
