"""Embedders and rerankers as GGUF: their modules and heads, what is refused of them, and the way back."""

import json

import numpy as np
import pytest

import weightcast
from support import GOLDEN, normal
from support.adapters import config_in, lora, save_adapter, save_model
from support.embedders import PAIR_TEMPLATE, write_framing_tokenizer, write_modules
from support.language_models import arrays_in, drawn, metadata_in, shapes_of
from support.mock_hub import MockHub
from support.plain_files import save_safetensors
from support.remedies import follow, refusal, succeed, warning
from support.tokenizer_files import write_json

SIZES = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "max_position_embeddings": 64}
BERT = SIZES | {"model_type": "bert", "architectures": ["BertForMaskedLM"]}
ROBERTA = SIZES | {"model_type": "roberta", "architectures": ["RobertaForMaskedLM"], "type_vocab_size": 1}
MODERN = SIZES | {"model_type": "modernbert", "architectures": ["ModernBertForMaskedLM"]}
QWEN = SIZES | {"model_type": "qwen3", "num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": True}
GEMMA = QWEN | {"model_type": "gemma3_text", "use_bidirectional_attention": True, "query_pre_attn_scalar": 16}
GEMMA |= {"sliding_window": 8, "sliding_window_pattern": 2}
MEAN = "Pooling", {"pooling_mode_mean_tokens": True}
LINEAR = {"in_features": 32, "out_features": 32, "bias": False, "activation_function": "torch.nn.Identity"}
MATRIX = normal(32, 32, dtype=np.float32, seed=99)


def weights(config):
    shapes = {name: shape for name, shape in shapes_of(config).items() if "decoder" not in name and "lm_h" not in name}
    return drawn(shapes)


def saved(folder, config, *modules, arrays=None):
    write_framing_tokenizer(save_model(folder, weights(config) if arrays is None else arrays, **config))
    return with_modules(folder, *modules) if modules else folder


def with_modules(folder, *modules):
    for dense in write_modules(folder, *modules).glob("*_Dense"):
        save_safetensors(dense / "model.safetensors", {"linear.weight": MATRIX})
    return folder


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize(
    ("modules", "number"),
    [
        ([("Pooling", {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False})], 2),
        ([("Pooling", {"pooling_mode": ["lasttoken"], "include_prompt": False})], 3),
        ([("Pooling", {"pooling_mode": "mean_sqrt_len_tokens"}), ("Dropout", {}), ("Normalize", None)], 1),
    ],
)
def test_each_spelling_of_pooling_is_read(source, output, modules, number):
    succeed("convert", saved(source, QWEN, *modules), output)
    assert metadata_in(output)["qwen3.pooling_type"] == number


@pytest.mark.parametrize(
    ("config", "modules", "words"),
    [
        (BERT, [("Pooling", {"pooling_mode_max_tokens": True})], "pools by 'max'"),
        (BERT, [("Pooling", {"pooling_mode": "weightedmean"})], "pools by 'weightedmean'"),
        (BERT, [("Pooling", {"pooling_mode": ["cls", "mean"]})], "pools by 'cls and mean'"),
        (BERT, [("Pooling", {"pooling_mode": "mean_sqrt_len_tokens"})], "pools by 'mean_sqrt_len_tokens'"),
        (BERT, [("Pooling", {"include_prompt": False})], "'include_prompt'"),
        (BERT, [("Pooling", None)], "there is no '1_Pooling/config.json'"),
        (BERT, [("SpladePooling", {})], "SpladePooling"),
        (BERT, [MEAN, ("Dense", LINEAR)], "applies no such modules in bert"),
        (GEMMA, [MEAN, ("Dense", LINEAR | {"activation_function": "torch.nn.Tanh"})], "'activation_function'"),
        (GEMMA, [MEAN, ("Dense", LINEAR | {"bias": True})], "'bias'"),
        (GEMMA, [MEAN, ("Dense", LINEAR | {"out_features": 8})], "always returns 32"),
        (GEMMA, [MEAN, ("Normalize", None), ("Dense", LINEAR)], "Dense' after Normalize"),
        (BERT, [("LogitScore", {"true_token_id": 4})], "a LogitScore module"),
        (QWEN, [("LogitScore", {"true_token_id": 400})], "names the token 400"),
        (BERT | {"position_embedding_type": "relative_key"}, [], "'position_embedding_type'"),
        (BERT | {"is_decoder": True}, [], "'is_decoder'"),
        (BERT | {"hidden_act": "relu"}, [], "'hidden_act'"),
        (BERT | {"pruned_heads": {"1": [0]}}, [], "'pruned_heads'"),
        (ROBERTA | {"pad_token_id": None}, [], "'pad_token_id'"),
        (MODERN | {"norm_bias": True}, [], "'norm_bias'"),
        (MODERN | {"layer_types": ["sliding_attention", "full_attention"]}, [], "'layer_types'"),
    ],
)
def test_what_llama_cpp_can_not_compute_is_refused_by_name(source, output, config, modules, words):
    assert words in refusal("convert", saved(source, config, *modules), output)


@pytest.mark.parametrize("settings", [{"do_lower_case": True}, {"config_args": {"num_hidden_layers": 1}}])
def test_a_setting_that_changes_the_input_or_the_model_is_refused(source, output, settings):
    write_json(saved(source, QWEN, MEAN) / "sentence_bert_config.json", settings)
    assert next(iter(settings)) in refusal("convert", source, output)


def test_prompts_are_left_to_the_caller_and_come_back(source, output, tmp_path):
    settings = {"prompts": {"query": "find: "}, "default_prompt_name": "query"}
    write_json(saved(source, QWEN, MEAN) / "config_sentence_transformers.json", settings)
    assert "'find: ' before each text" in warning("convert", source, output)
    succeed("convert", output, tmp_path / "back")
    assert settings.items() <= json.loads((tmp_path / "back/config_sentence_transformers.json").read_text()).items()


def test_a_trunk_without_modules_is_asked_for_its_pooling(source, output):
    config = QWEN | {"architectures": ["Qwen3Model"], "tie_word_embeddings": False}
    assert "--metadata qwen3.pooling_type=3" in warning("convert", saved(source, config), output)
    succeed("convert", source, output, "--metadata", "qwen3.pooling_type=3", "--overwrite")
    assert metadata_in(output)["qwen3.pooling_type"] == 3


def test_a_token_classifier_is_written_only_without_its_head(source, output):
    arrays = weights(BERT) | {"classifier.weight": MATRIX[:2], "classifier.bias": MATRIX[0, :2]}
    saved(source, BERT | {"architectures": ["BertForTokenClassification"]}, arrays=arrays)
    assert "'BertForTokenClassification'" in refusal("convert", source, output)
    follow("--exclude", "convert", source, output, may_warn=True)


def test_modernbert_that_scores_its_first_token_is_refused(source, output):
    config = MODERN | {"architectures": ["ModernBertForSequenceClassification"]}
    saved(source, config, arrays=weights(MODERN) | {"classifier.weight": MATRIX[:2]})
    assert "'classifier_pooling'" in refusal("convert", source, output)


def test_several_labels_are_named_and_warned_of(source, output):
    config = QWEN | {"architectures": ["Qwen3ForSequenceClassification"], "id2label": {"1": "yes", "0": "no"}}
    saved(source, config, arrays=weights(QWEN) | {"score.weight": MATRIX[:2]})
    assert "ranks by the first, 'no'" in warning("convert", source, output)
    assert metadata_in(output)["qwen3.classifier.output_labels"] == ["no", "yes"]


@pytest.mark.parametrize("template", [PAIR_TEMPLATE + "{% if tools %}a{% endif %}", "{{ messages[0].content }}"])
def test_a_template_that_computes_is_replaced_by_plain_text(source, output, template):
    (saved(source, QWEN, ("LogitScore", {"true_token_id": 4})) / "chat_template.jinja").write_text(template)
    assert "additional_chat_templates/rerank.jinja" in refusal("convert", source, output)
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/rerank.jinja").write_text("{query} or {document}")
    succeed("convert", source, output)
    assert metadata_in(output)["tokenizer.chat_template.rerank"] == "{query} or {document}"


def test_the_oldest_spellings_give_the_same_file(source, output, tmp_path):
    succeed("convert", saved(source, BERT, MEAN), output)
    old = {name.removeprefix("bert."): array for name, array in weights(BERT).items()}
    old = {name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): old[name] for name in old}
    old |= {"embeddings.position_ids": np.arange(64)[None], "pooler.dense.weight": MATRIX}
    saved(tmp_path / "old/0_Transformer", BERT | {"directionality": "bidi"}, arrays=old)
    listing = write_modules(tmp_path / "old", MEAN) / "modules.json"
    listing.write_text(listing.read_text().replace('""', '"0_Transformer"'))
    write_json(tmp_path / "old/config.json", {"__version__": "1.2.0"})
    succeed("convert", tmp_path / "old", tmp_path / "old.gguf")
    assert (tmp_path / "old.gguf").read_bytes() == output.read_bytes()


def test_an_embedding_that_is_stored_only_as_the_head_is_found(source, output, tmp_path):
    arrays = weights(ROBERTA)
    arrays["lm_head.decoder.weight"] = arrays.pop("roberta.embeddings.word_embeddings.weight")
    succeed("convert", saved(source, ROBERTA, arrays=arrays), tmp_path / "copy")
    succeed("convert", source, output)
    assert np.array_equal(arrays_in(output)["token_embd.weight"], arrays["lm_head.decoder.weight"])


def test_the_whole_model_check_finds_a_lost_norm_and_allows_pruned_heads(source, tmp_path):
    config = BERT | {"pruned_heads": {"0": [1]}}
    arrays = weights(config)
    assert arrays["bert.encoder.layer.0.attention.self.key.weight"].shape == (16, 32)
    succeed("convert", saved(source, config, arrays=arrays), tmp_path / "copy")
    del arrays[name := "bert.encoder.layer.1.output.LayerNorm.bias"]
    assert name in refusal("convert", saved(source, config, arrays=arrays), tmp_path / "other")


def test_dense_modules_are_read_from_the_hub(source, output, tmp_path, monkeypatch):
    succeed("convert", saved(source, GEMMA, MEAN, ("Dense", LINEAR), ("Dense", LINEAR)), output)
    assert np.array_equal(arrays_in(output)["dense_3.weight"], MATRIX)
    with MockHub() as hub:
        hub.point_client_here(monkeypatch, tmp_path / "hf")
        succeed("convert", hub.put_folder(source), tmp_path / "remote.gguf")
    assert (tmp_path / "remote.gguf").read_bytes() == output.read_bytes()
    succeed("diff", source, output)


def test_a_dense_module_without_weights_is_refused(source, output):
    (saved(source, GEMMA, MEAN, ("Dense", LINEAR)) / "2_Dense/model.safetensors").unlink()
    assert "needs '2_Dense/linear.weight'" in refusal("convert", source, output)


def test_dense_modules_are_not_joined_without_their_list(source, output):
    saved(source, GEMMA, MEAN, ("Dense", LINEAR))
    assert "2 components" in refusal("convert", source, output, "--exclude-files", "modules.json")


def test_a_merged_run_brings_its_own_modules(source, output, tmp_path):
    run = save_adapter(tmp_path / "run", lora("model.layers.0.self_attn.q_proj", 32, 32)[0])
    with_modules(run, ("Pooling", {"pooling_mode": "cls"}), ("Dense", LINEAR))
    succeed("convert", saved(source, GEMMA, MEAN), output, "--adapter", run)
    assert metadata_in(output)["gemma-embedding.pooling_type"] == 2
    assert np.array_equal(arrays_in(output)["dense_2.weight"], MATRIX)


@pytest.mark.parametrize("config", [ROBERTA, MODERN, GEMMA, QWEN | {"tie_word_embeddings": False, "is_causal": False}])
def test_the_way_back_gives_the_same_file_again(source, output, tmp_path, config):
    saved(source, config, MEAN, *[("Dense", LINEAR)] * (config is GEMMA))
    succeed("convert", source, output)
    for name, flags in {"back": [], "lent": ["--files-from", source]}.items():
        succeed("convert", output, tmp_path / name, *flags)
        succeed("convert", tmp_path / name, tmp_path / f"{name}.gguf")
        assert metadata_in(tmp_path / f"{name}.gguf") == metadata_in(output)
        assert arrays_in(tmp_path / f"{name}.gguf").keys() == arrays_in(output).keys()


@pytest.mark.parametrize(("name", "config"), [("bert", BERT), ("modernbert", MODERN), ("embeddinggemma", GEMMA)])
def test_the_frozen_embedders_still_come_back(tmp_path, name, config):
    weightcast.convert(GOLDEN / f"frozen/{name}-q8_0.gguf", tmp_path / "back", dequantize=True)
    found = arrays_in(tmp_path / "back")
    for whole_name, array in weights(config).items():
        np.testing.assert_allclose(found[whole_name.partition(".")[2]], array, atol=np.abs(array).max() / 100)
    assert config_in(tmp_path / "back")["model_type"] == config["model_type"]


PUBLISHED = {
    "embeddinggemma": GEMMA
    | {"_sliding_window_pattern": 2, "architectures": ["Gemma3TextModel"], "attention_bias": False}
    | {"attn_logit_softcapping": None, "final_logit_softcapping": None, "hidden_activation": "gelu_pytorch_tanh"}
    | {"layer_types": ["sliding_attention", "full_attention"], "rope_local_base_freq": 10000.0, "rope_scaling": None},
    "qwen3-embedding": QWEN
    | {"architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": False, "max_window_layers": 36}
    | {"rope_scaling": None, "sliding_window": None, "use_sliding_window": False, "eos_token_id": 2},
}


@pytest.mark.parametrize("config", PUBLISHED.values(), ids=PUBLISHED)
def test_a_decoder_is_taken_as_embedders_are_published(source, output, config):
    """They lack the trunk's name, and Qwen's ends each text with another token than its eos_token."""
    arrays = {name.removeprefix("model."): array for name, array in weights(config).items()}
    saved(source, config, MEAN, ("Normalize", None), arrays=arrays)
    settings = json.loads((source / "tokenizer_config.json").read_text())
    write_json(source / "tokenizer_config.json", settings | {"eos_token": "<unk>", "sep_token": None})
    write_json(source / "config_sentence_transformers.json", {"prompts": {"query": "find: ", "document": ""}})
    succeed("convert", source, output, "--strict")
    keys = metadata_in(output)
    assert (keys["tokenizer.ggml.add_eos_token"], keys["tokenizer.ggml.eos_token_id"]) == (True, 2)


def test_a_pattern_on_the_way_back_sees_a_dense_module_under_its_name_in_the_file(source, output, tmp_path):
    weightcast.convert(saved(source, GEMMA, MEAN, ("Dense", LINEAR)), output)
    weightcast.convert(output, tmp_path / "back", dtype="f16", keep=["dense_2.*"], strict=True)
    assert np.array_equal(arrays_in(tmp_path / "back/2_Dense/model.safetensors")["linear.weight"], MATRIX)
