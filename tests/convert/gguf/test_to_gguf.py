"""Model folders on their way to llama.cpp. tests/interop checks the logits there; these check what leads to them."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import described, listing, normal, torch_files
from support.adapters import lora, save_adapter
from support.clusters import comparable, files_of
from support.language_models import (
    GEMMA,
    HEAD,
    HIDDEN,
    MIXTRAL,
    TOKENS,
    arrays_in,
    edit_config,
    metadata_in,
    save_language_model,
    types_in,
    weights,
)
from support.plain_files import save_safetensors
from support.remedies import flags_in, follow, refusal, succeed, warning
from support.tokenizer_files import write_tokenizer
from support.training_files import save_fsdp2
from weightcast.formats.gguf.metadata import F32, U32

EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def source(tmp_path):
    return save_language_model(tmp_path / "source")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "model.gguf"


def interleaved(matrix):
    order = [head + row // 2 + row % 2 * HEAD // 2 for head in range(0, len(matrix), HEAD) for row in range(HEAD)]
    return matrix[order]


def test_queries_and_keys_are_interleaved_and_values_are_not(source, output):
    succeed("convert", source, output)
    found, given = arrays_in(output), weights()
    for role, expected in (("q", interleaved), ("k", interleaved), ("v", np.asarray)):
        matrix = given[f"model.layers.1.self_attn.{role}_proj.weight"]
        assert found[f"blk.1.attn_{role}.weight"].tobytes() == expected(matrix).tobytes()


def test_keys_have_the_types_that_llama_cpp_demands(source, output):
    weightcast.convert(edit_config(source, rope_theta=500, num_hidden_layers=2.0), output)
    keys = metadata_in(output)
    assert (type(keys["llama.block_count"]), keys["llama.block_count"]) == (U32, 2)
    assert (type(keys["llama.rope.freq_base"]), keys["llama.rope.freq_base"]) == (F32, 500)
    assert keys["general.file_type"] == 32


def test_gemmas_norms_get_one_added_in_f32_even_under_a_cast(tmp_path, output):
    weightcast.convert(save_language_model(tmp_path / "source", **GEMMA), output, dtype="f16")
    expected = weights(**GEMMA)["model.layers.0.pre_feedforward_layernorm.weight"].astype(np.float32) + 1
    assert arrays_in(output)["blk.0.ffn_norm.weight"].tobytes() == expected.tobytes()


def test_experts_are_stacked_in_numeric_order(tmp_path, output):
    given = dict(sorted(weights(**MIXTRAL).items()))
    weightcast.convert(save_language_model(tmp_path / "source", given, **MIXTRAL), output)
    expected = np.stack([given[f"model.layers.1.block_sparse_moe.experts.{number}.w3.weight"] for number in range(11)])
    found = arrays_in(output)
    assert found["blk.1.ffn_up_exps.weight"].tobytes() == expected.tobytes()
    assert found["blk.1.ffn_gate_inp.weight"].dtype == np.float32


@pytest.mark.parametrize("stored", [["model.embed_tokens"], ["lm_head"], ["model.embed_tokens", "lm_head"]])
def test_a_tied_head_is_written_once_whichever_side_is_stored(stored, tmp_path, output):
    arrays = weights(tie_word_embeddings=True)
    embedding = arrays.pop(EMBEDDING)
    arrays |= {f"{name}.weight": embedding for name in stored}
    succeed("convert", save_language_model(tmp_path / "source", arrays, tie_word_embeddings=True), output)
    found = arrays_in(output)
    assert "output.weight" not in found
    assert found["token_embd.weight"].tobytes() == embedding.tobytes()


def test_a_tie_that_the_weights_contradict_is_refused(source, output):
    edit_config(source, tie_word_embeddings=True)
    assert "different values" in refusal("convert", source, output, "--quantize", "q8_0")
    assert not output.exists()
    follow("--exclude", "convert", source, output)
    assert "output.weight" not in arrays_in(output)


def test_an_untied_head_that_shares_the_embeddings_storage_is_written(source, output, tmp_path):
    state = torch_files.tensors(weights())
    tied = torch_files.save(tmp_path / "tied.pt", state | {"lm_head.weight": state[EMBEDDING]})
    weightcast.convert(tied, output, files_from=source, tied="first", strict=True)
    assert arrays_in(output)["output.weight"].tobytes() == weights()[EMBEDDING].tobytes()


GEMMA3 = GEMMA | {"model_type": "gemma3_text", "sliding_window_pattern": 2}
BARE = {"exclude_files": "config.json"}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
REFUSED = [
    ({"model_type": "falcon"}, "'falcon'"),
    ({"model_type": "_decoder"}, "'_decoder'"),
    ({"model_type": ["llama"]}, "can't be written for llama.cpp"),
    ({"hidden_act": "gelu"}, "'hidden_act' as \"gelu\""),
    (GEMMA3 | {"is_causal": False}, "'is_causal'"),
    ({"partial_rotary_factor": 0.5}, "'partial_rotary_factor'"),
    ({"rope_interleaved": True}, "'rope_interleaved'"),
    ({"residual_multiplier": 0.22}, "'residual_multiplier'"),
    ({"output_multiplier": 0.2}, "'output_multiplier'"),
    ({"auto_map": {"AutoModelForCausalLM": "own.Model"}, "flavour": 3}, "'flavour'"),
    ({"rope_scaling": {"type": "su"}}, "'rope_scaling.type'"),
    ({"rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": 16}}, "'rope_scaling.beta_fast'"),
    ({"rope_scaling": {"type": "yarn", "factor": 4, "truncate": False}}, "'rope_scaling.truncate'"),
    ({"rope_parameters": {"rope_type": "default", "mrope_section": [2, 6]}}, "'rope_parameters.mrope_section'"),
    ({"rope_scaling": {"type": "linear"}}, "lacks 'rope_scaling.factor'"),
    ({"rope_scaling": {"type": "longrope", "long_factor": [1], "short_factor": [1]}}, "a list of 8 positive"),
    ({"rope_scaling": "linear"}, "must be an object"),
    ({"layer_types": ["full_attention", "chunked_attention"]}, "'layer_types'"),
    ({"num_key_value_heads": 3}, "a divisor of the 4 heads"),
    ({"num_hidden_layers": "2"}, "a positive whole number"),
    ({"num_hidden_layers": 4_000_000_000}, "needs 'model.layers.2."),
    ({"num_hidden_layers": 1}, "has no place for 'model.layers.1."),
    ({"head_dim": 4_000_000_000, "rope_scaling": LLAMA3}, "at most 65,536"),
    ({"rms_norm_eps": 1e300}, "a positive number"),
    ({"intermediate_size": 128}, "its shape is [256, 64], but config.json gives [128, 64]"),
    ({"attention_bias": True}, "needs 'model.layers.0.self_attn.q_proj.bias'"),
    ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "--dequantize"),
    ({"model_type": "qwen3_moe"}, "'norm_topk_prob' as false"),
    ({"model_type": "qwen3_moe", "norm_topk_prob": True, "mlp_only_layers": [0]}, "'mlp_only_layers'"),
    ({"model_type": "qwen3", "attention_bias": True}, "'attention_bias'"),
    ({"model_type": "qwen2", "head_dim": 32}, "'head_dim'"),
    ({"model_type": "qwen2", "rope_scaling": LLAMA3}, "only by linear, dynamic, yarn"),
    ({"model_type": "gemma2"}, "'query_pre_attn_scalar' as 256"),
    (GEMMA | {"final_logit_softcapping": None}, "'final_logit_softcapping' as null"),
    (GEMMA | {"tie_word_embeddings": False}, "'tie_word_embeddings'"),
    (GEMMA | {"layer_types": ["full_attention", "sliding_attention"]}, "'layer_types'"),
    (GEMMA | {"layer_types": ["full_attention"] * 2}, "gives some layers of this architecture a window"),
    (GEMMA3 | {"attn_logit_softcapping": 50.0}, "'attn_logit_softcapping'"),
    (GEMMA | {"layer_types": ["sliding_attention"] * 2}, "every layer of the model has a sliding window"),
    ({"model_type": "gpt2", "scale_attn_weights": False}, "'scale_attn_weights'"),
]


@pytest.mark.parametrize(("changes", "words"), REFUSED, ids=[words for _, words in REFUSED])
def test_what_llama_cpp_would_compute_otherwise_is_refused_by_name(changes, words, source, output):
    assert words in " ".join(refusal("convert", edit_config(source, **changes), output).split())
    assert not output.exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "beyond 256 tokens"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "attn_factor": 0.878}}, "'rope_scaling.attn_factor'"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "code of its own, 'own.Model'"),
        ({"flavour": "vanilla"}, "'flavour'"),
        ({"architectures": ["LlamaModel"]}, "generates text"),
    ],
)
def test_a_lesser_difference_is_a_warning(changes, words, source, output):
    [found] = weightcast.convert(edit_config(source, **changes), output).warnings
    assert words in found


def test_fields_that_change_nothing_pass_in_silence(source, output):
    quiet = {"rope_interleaved": False, "attention_dropout": 0.1, "unsloth_fixed": True, "sliding_window": 256}
    assert weightcast.convert(edit_config(source, **quiet, rope_scaling=None), output).warnings == ()


def test_scaling_added_to_a_newer_config_must_not_lose_its_base(source, output):
    newer, yarn = {"rope_type": "default", "rope_theta": 1e6}, {"rope_type": "yarn", "factor": 4}
    edit_config(source, rope_parameters=newer, rope_scaling=yarn)
    assert "into 'rope_parameters'" in refusal("convert", source, output)
    succeed("convert", edit_config(source, rope_parameters=newer | yarn, rope_scaling=None), output)
    assert [metadata_in(output)[f"llama.rope.{key}"] for key in ("freq_base", "scaling.factor")] == [1e6, 4]


@pytest.mark.parametrize("edit", [("--exclude", "output.weight"), ("--rename", "^output.weight=head")])
def test_a_copy_that_loses_a_tensor_is_refused_unless_it_is_to_be_bare(edit, source, output, tmp_path):
    weightcast.convert(source, output)
    assert "lacks 'output.weight'" in refusal("convert", output, tmp_path / "copy.gguf", *edit)
    follow("--exclude-files", "convert", output, tmp_path / "copy.gguf", *edit)
    assert "output.weight" not in types_in(tmp_path / "copy.gguf")


def test_the_last_layers_may_be_cut_off_along_with_their_count(source, output, tmp_path):
    weightcast.convert(source, output)
    succeed("convert", output, tmp_path / "cut.gguf", "--exclude", "blk.1.*", "--metadata", "llama.block_count=1")
    assert "blk.1.attn_q.weight" not in types_in(tmp_path / "cut.gguf")


@pytest.mark.parametrize("pattern", ["*", "llama.*", "tokenizer.ggml.merges", "llama.rope.freq_base"])
def test_keys_that_llama_cpp_needs_cannot_be_dropped(pattern, source, output, tmp_path):
    weightcast.convert(source, output)
    for each in (source, output):
        assert "without the metadata" in refusal("convert", each, tmp_path / "copy.gguf", "--drop-metadata", pattern)


def test_other_keys_can_be_dropped(source, output):
    weightcast.convert(source, output, drop_metadata=["general.name", "tokenizer.chat_template"], strict=True)
    assert "tokenizer.chat_template" not in metadata_in(output)


def test_a_model_with_no_end_token_is_refused_until_one_is_given(source, output):
    (source / "tokenizer_config.json").unlink()
    assert "token that ends a text" in refusal("convert", source, output)
    follow("--metadata", "convert", source, output, value="tokenizer.ggml.eos_token_id=2")
    assert metadata_in(output)["tokenizer.ggml.eos_token_id"] == 2


def test_the_remedy_for_unscaled_fp8_suits_gguf(source, output):
    message = warning("convert", source, output, "--dtype", "f8_e4m3", "--quantize", "q4_0")
    succeed("convert", source, output, "--overwrite", *flags_in(message, "--quantize"))


def test_an_unknown_tensor_is_refused_and_a_computed_one_is_dropped(tmp_path, output):
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": normal(8), "v_head.weight": normal(1, HIDDEN)}
    source = save_language_model(tmp_path / "source", weights() | extra)
    assert "no place for 'v_head.weight'" in refusal("convert", source, output)
    follow("--exclude", "convert", source, output)
    assert len(arrays_in(output)) == len(weights())


def test_an_unknown_model_can_still_be_written_as_bare_weights(source, output):
    follow("--exclude-files", "convert", edit_config(source, model_type="falcon"), output)
    assert described(arrays_in(output)) == described(weights())


def test_a_language_model_without_a_config_is_refused_unless_it_is_to_be_bare(source, output):
    assert "llama.cpp won't load" in refusal("convert", source / "model.safetensors", output)
    follow("--exclude-files", "convert", source / "model.safetensors", output, "--strict")
    assert described(arrays_in(output)) == described(weights())
    assert "general.architecture" not in metadata_in(output)


def test_naming_an_architecture_also_asks_for_bare_weights(source, output):
    weightcast.convert(source / "model.safetensors", output, metadata={"general.architecture": "own"}, strict=True)
    assert described(arrays_in(output)) == described(weights())


def test_a_programs_own_tensors_are_written_bare(output):
    with weightcast.create(output) as writer:
        writer.add_tensor("lm_head.weight", np.ones((2, 2), np.float32))
    assert list(types_in(output)) == ["lm_head.weight"]


@pytest.mark.parametrize("options", [{}, {"dtype": "f16"}, {"quantize": "q8_0"}], ids=str)
def test_bare_weights_in_gguf_give_the_file_that_their_model_folder_gives(options, source, output, tmp_path):
    weightcast.convert(source / "model.safetensors", bare := tmp_path / "bare.gguf", **BARE)
    weightcast.convert(bare, tmp_path / "whole.gguf", files_from=source, **options)
    weightcast.convert(source, output, **options)
    assert types_in(tmp_path / "whole.gguf")["output_norm.weight"] == "F32"
    assert (tmp_path / "whole.gguf").read_bytes() == output.read_bytes()


def test_bare_weights_in_blocks_are_decoded_before_they_become_a_model(source, output, tmp_path):
    weightcast.convert(source / "model.safetensors", bare := tmp_path / "bare.gguf", quantize="q8_0", **BARE)
    follow("--dequantize", "convert", bare, output, "--files-from", source)
    assert set(types_in(output).values()) == {"F32"}


def test_an_adapter_alone_is_advised_to_be_merged(source, output, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", lora("model.layers.0.self_attn.q_proj", HIDDEN, HIDDEN)[0])
    message = refusal("convert", adapter, tmp_path / "adapter.gguf")
    succeed("convert", source, output, *flags_in(message, "--adapter", adapter))


def test_a_training_checkpoint_gives_the_file_that_its_model_folder_gives(source, output, tmp_path):
    save_fsdp2(tmp_path / "ranks", weights(), 2)
    weightcast.convert(source, output, quantize="q4_k_m")
    weightcast.convert(tmp_path / "ranks", tmp_path / "joined.gguf", quantize="q4_k_m", files_from=source, strict=True)
    assert (tmp_path / "joined.gguf").read_bytes() == output.read_bytes()


@pytest.mark.parametrize("module", ["self_attn.q_proj", "block_sparse_moe.experts.3.w1"])
def test_merging_an_adapter_on_the_way_equals_merging_it_first(module, tmp_path, output):
    source = save_language_model(tmp_path / "source", **MIXTRAL)
    rows = len(weights(**MIXTRAL)[f"model.layers.0.{module}.weight"])
    adapter = save_adapter(tmp_path / "adapter", lora(f"model.layers.0.{module}", rows, HIDDEN)[0])
    weightcast.convert(source, tmp_path / "merged", adapter=adapter)
    weightcast.convert(tmp_path / "merged", tmp_path / "later.gguf", quantize="q8_0")
    weightcast.convert(source, output, adapter=adapter, quantize="q8_0", strict=True)
    assert output.read_bytes() == (tmp_path / "later.gguf").read_bytes()


@pytest.mark.parametrize("destination", ["model.gguf", "folder"])
def test_workers_write_the_same_split_files(destination, tmp_path):
    source = save_language_model(tmp_path / "source", **MIXTRAL)
    options = {"to": "gguf", "quantize": "q4_k_m", "max_shard_size": "300kB", "metadata": {"general.name": "Split"}}
    local = weightcast.convert(source, tmp_path / "local" / destination, **options)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        spread = weightcast.convert(source, tmp_path / "spread" / destination, executor=pool, **options)
    assert len(local.files) >= 3
    assert files_of(tmp_path / "spread") == files_of(tmp_path / "local")
    assert comparable(spread) == comparable(local)


def test_an_adapter_that_adds_tokens_brings_its_tokenizer(source, output, tmp_path):
    larger = {name: normal(TOKENS + 32, HIDDEN, dtype=ml_dtypes.bfloat16) for name in (EMBEDDING, "lm_head.weight")}
    adapter = save_adapter(tmp_path / "adapter", larger, modules_to_save=["embed_tokens", "lm_head"])
    settings = write_tokenizer(adapter) / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace("{% for", "Adapted {% for"))
    weightcast.convert(source, output, adapter=adapter, strict=True)
    keys = metadata_in(output)
    assert len(keys["tokenizer.ggml.tokens"]) == keys["llama.vocab_size"] == TOKENS + 32
    assert keys["tokenizer.chat_template"].startswith("Adapted")


def test_dequantizing_on_the_way_equals_dequantizing_first(source, output, tmp_path):
    weightcast.convert(source, tmp_path / "fp8", quantize="fp8_dynamic")
    weightcast.convert(tmp_path / "fp8", tmp_path / "dense", dequantize=True)
    weightcast.convert(tmp_path / "dense", tmp_path / "later.gguf", quantize="q5_k_m")
    follow("--dequantize", "convert", tmp_path / "fp8", output, "--quantize", "q5_k_m")
    assert output.read_bytes() == (tmp_path / "later.gguf").read_bytes()


def test_a_folder_gets_only_split_files(source, tmp_path):
    (source / "README.md").write_text("A model.")
    report = weightcast.convert(source, tmp_path / "out", to="gguf", max_shard_size="200kB", strict=True)
    assert listing(tmp_path / "out") == ["model-00001-of-00002.gguf", "model-00002-of-00002.gguf"]
    assert not any("Copied" in note for note in report.notes)


def test_a_lone_file_takes_the_config_and_tokenizer_from_files_from(source, output, tmp_path):
    save_safetensors(tmp_path / "lone.safetensors", weights())
    weightcast.convert(source, output)
    succeed("convert", tmp_path / "lone.safetensors", tmp_path / "lone.gguf", "--files-from", source)
    assert "Preferred" not in succeed(
        "convert", source / "model.safetensors", tmp_path / "a.gguf", "--files-from", source
    )
    assert (tmp_path / "lone.gguf").read_bytes() == output.read_bytes()


def test_a_dtype_given_as_a_scheme_is_sent_to_its_own_flag(source, output):
    succeed("convert", source, output, *flags_in(refusal("convert", source, output, "--quantize", "F16"), "--dtype"))
    assert metadata_in(output)["general.file_type"] == 1


def test_quantizing_again_drops_the_record_of_an_importance_matrix(source, output, tmp_path):
    weightcast.convert(source, output, quantize="q8_0", metadata={"quantize.imatrix.file": "imatrix.dat"})
    assert "quantize.imatrix.file" in metadata_in(output)
    weightcast.convert(output, tmp_path / "again.gguf", dequantize=True, quantize="q4_0")
    assert "quantize.imatrix.file" not in metadata_in(tmp_path / "again.gguf")


@pytest.mark.parametrize("count", [1, 3])
def test_a_count_of_layers_that_the_tensors_contradict_is_refused(tmp_path, count):
    command = "convert", save_language_model(tmp_path / "two"), tmp_path / "out.gguf", "--metadata"
    assert f"would be {count}, but the result has 2 layers" in refusal(*command, f"llama.block_count={count}")
    succeed(*command, "llama.block_count=2")
