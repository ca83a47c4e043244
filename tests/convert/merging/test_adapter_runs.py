"""A merge gives the model that was trained: with all that the run has saved beside its adapter, or not at all."""

import numpy as np
import pytest

import weightcast
from support import contents, described, listing, normal
from support import torch_files as pt
from support import training_files as training
from support.adapters import config_in, embedding_lora, lora, save_adapter, save_model, with_prefix
from support.language_models import CONFIG, HIDDEN, TOKENS, metadata_in, save_language_model, weights
from support.plain_files import save_safetensors
from support.remedies import flags_in, follow, refusal, succeed, warning
from support.run_files import FREE, add_token, edit, read, reverse_vocabulary
from support.tokenizer_files import CHAT_TEMPLATE, byte_level_document, write_json, write_tokenizer

LAYERS = [f"model.layers.{number}.self_attn.q_proj" for number in range(2)]
UPDATES = {module: lora(module, HIDDEN, HIDDEN, seed=seed) for seed, module in enumerate(LAYERS)}
KEYS = {name: array for keys, _ in UPDATES.values() for name, array in keys.items()}
BASE = weights(np.float32)
MERGED = BASE | {f"{module}.weight": BASE[f"{module}.weight"] + delta for module, (_, delta) in UPDATES.items()}
TEMPLATE = "{% for message in messages %}### {{ message['content'] }}<|done|>{% endfor %}"


@pytest.fixture
def base(tmp_path):
    folder = save_language_model(tmp_path / "base", BASE, eos_token_id=2, rope_theta=10_000.0, rope_scaling=None)
    write_json(folder / "generation_config.json", {"eos_token_id": 2, "temperature": 0.5})
    return folder


@pytest.fixture
def run(tmp_path):
    return save_adapter(tmp_path / "run", KEYS, target_modules=["q_proj"])


@pytest.fixture
def chat_run(run):
    add_token(write_tokenizer(run), "<|done|>")
    write_json(run / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "<|done|>"})
    (run / "chat_template.jinja").write_text(TEMPLATE)
    return run


def test_a_folder_gets_the_runs_tokenizer_template_and_end_token(tmp_path, base, chat_run):
    (base / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    (base / "chat_template.json").write_text('{"chat_template": "old"}')
    succeed("convert", base, out := tmp_path / "out", "--adapter", chat_run, "--strict")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        assert (out / name).read_bytes() == (chat_run / name).read_bytes()
    assert not {"special_tokens_map.json", "chat_template.json"} & set(listing(out))
    assert config_in(out)["eos_token_id"] == [FREE, 2]
    assert read(out / "generation_config.json") == {"eos_token_id": [FREE, 2], "temperature": 0.5}
    succeed("diff", base, out, "--adapter", chat_run)


def test_gguf_gets_them_too(tmp_path, base, chat_run):
    succeed("convert", base, out := tmp_path / "out.gguf", "--adapter", chat_run, "--strict")
    keys = metadata_in(out)
    assert (keys["tokenizer.chat_template"], keys["tokenizer.ggml.eos_token_id"]) == (TEMPLATE, FREE)
    assert keys["tokenizer.ggml.eot_token_id"] == 2
    succeed("diff", base, out, "--adapter", chat_run)


def test_an_unchanged_tokenizer_leaves_both_configs_as_they_are(tmp_path, base, run):
    succeed("convert", base, tmp_path / "out", "--adapter", write_tokenizer(run), "--strict")
    for name in ("config.json", "generation_config.json"):
        assert (tmp_path / "out" / name).read_bytes() == (base / name).read_bytes()


def test_a_new_templates_end_of_turn_stops_the_model_though_eos_is_the_old_one(tmp_path, base, run):
    add_token(write_tokenizer(run), "<|im_end|>")
    (run / "chat_template.jinja").write_text(template := TEMPLATE.replace("<|done|>", "<|im_end|>"))
    weightcast.convert(base, tmp_path / "out", adapter=run)
    assert read(tmp_path / "out/generation_config.json")["eos_token_id"] == [FREE, 2]
    assert read(tmp_path / "out/tokenizer_config.json")["chat_template"] == template


def test_the_bases_template_stays_where_the_run_has_none(tmp_path, base, run):
    write_json(write_tokenizer(run) / "tokenizer_config.json", {"eos_token": "</s>"})
    weightcast.convert(base, tmp_path / "out", adapter=run)
    assert (tmp_path / "out/chat_template.jinja").read_text() == CHAT_TEMPLATE


def test_the_bases_tokenizer_json_does_not_hide_the_runs_other_files(tmp_path, base, run):
    write_json(run / "vocab.json", byte_level_document()["model"]["vocab"])
    weightcast.convert(base, tmp_path / "out", adapter=run)
    assert {"vocab.json", "tokenizer.json"} & set(listing(tmp_path / "out")) == {"vocab.json"}


def test_another_vocabulary_is_refused_unless_the_embedding_was_trained(tmp_path, base, run):
    reverse_vocabulary(write_tokenizer(run))
    assert "another vocabulary" in refusal("convert", base, tmp_path / "out", "--adapter", run)
    save_adapter(run, KEYS | {"model.embed_tokens.weight": normal(TOKENS, HIDDEN)})
    succeed("convert", base, tmp_path / "out", "--adapter", run)
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (run / "tokenizer.json").read_bytes()


def test_a_token_without_a_row_is_refused_unless_it_only_pads(tmp_path, base, run):
    add_token(write_tokenizer(run), "<new>", TOKENS)
    arguments = "convert", base, tmp_path / "out", "--adapter", run
    assert "1 token beyond the embedding's 320 rows: '<new>'" in refusal(*arguments)
    edit(run / "tokenizer_config.json", pad_token="<new>")
    assert "[tokens-without-rows]" in warning(*arguments)


V5_ROPE = {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 10_000.0}}


def test_the_runs_rope_settings_are_taken_in_the_bases_spelling(tmp_path, base, run):
    write_json(run / "config.json", CONFIG | V5_ROPE | {"max_position_embeddings": 1024, "use_cache": False})
    succeed("convert", base, tmp_path / "out", "--adapter", run, "--strict")
    changes = {"max_position_embeddings": 1024, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}
    assert config_in(tmp_path / "out") == config_in(base) | changes
    succeed("convert", base, tmp_path / "out.gguf", "--adapter", run)
    assert metadata_in(tmp_path / "out.gguf")["llama.rope.scaling.factor"] == 4


def test_rope_settings_that_a_newer_release_has_moved_to_a_sub_config_are_taken(tmp_path, base, run):
    write_json(run / "config.json", {"model_type": CONFIG["model_type"], "text_config": CONFIG | V5_ROPE})
    succeed("convert", base, tmp_path / "out", "--adapter", run, "--strict")
    assert config_in(tmp_path / "out") == config_in(base) | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}


def test_the_same_config_from_another_release_of_transformers_changes_nothing(tmp_path, base, run):
    newer = {"rope_parameters": {"rope_type": "default", "rope_theta": 10_000}, "mlp_bias": False, "dtype": "float16"}
    write_json(run / "config.json", CONFIG | newer | {"quantization_config": {"quant_method": "bitsandbytes"}})
    succeed("convert", base, tmp_path / "out", "--adapter", run, "--strict")
    assert (tmp_path / "out/config.json").read_bytes() == (base / "config.json").read_bytes()


@pytest.mark.parametrize("change", [{"model_type": "mistral"}, {"num_key_value_heads": 4}, {"head_dim": 8}])
def test_a_config_of_another_model_is_refused(tmp_path, base, run, change):
    write_json(run / "config.json", CONFIG | change)
    assert f"another model: {next(iter(change))} is" in refusal("convert", base, tmp_path / "out", "--adapter", run)


def test_a_second_weights_file_is_applied(tmp_path, base, run):
    trained = {"model.norm.weight": normal(HIDDEN, seed=77)}
    pt.save(run / "non_lora_trainables.bin", pt.tensors(with_prefix(trained)))
    succeed("convert", base, tmp_path / "out", "--adapter", run, "--strict")
    assert contents(tmp_path / "out") == described(MERGED | trained)


@pytest.mark.parametrize("name", ["extra.safetensors", "heads/extra.safetensors"])
def test_a_file_that_has_no_place_is_refused_with_both_remedies(tmp_path, base, run, name):
    (run / "heads").mkdir()
    save_safetensors(run / name, {"projector.weight": normal(2, 2)})
    assert f"also saved '{name}'" in refusal("convert", base, tmp_path / "out", "--adapter", run)
    follow("--exclude-files", "convert", base, tmp_path / "without", "--adapter", run)
    follow("--include-files", "convert", base, tmp_path / "with", "--adapter", run)
    assert set(listing(tmp_path / "with")) - set(listing(tmp_path / "without")) == {name}


def test_the_rest_of_a_trainers_folder_has_no_bearing(tmp_path, base, run):
    pt.save(run / "optimizer.pt", {"state": {0: pt.tensors({"exp_avg": normal(2)})}})
    pt.save(run / "pytorch_model_fsdp.bin", pt.tensors(with_prefix(KEYS)))
    (run / "training_args.bin").write_bytes(b"not a checkpoint")
    save_adapter(run / "checkpoint-5", KEYS)
    save_adapter(run / "reference", KEYS)
    succeed("convert", base, run / "export.gguf", "--adapter", run)
    for name in ("merged", "merged.safetensors", "again"):
        succeed("convert", base, run / name, "--adapter", run, "--strict")
        assert contents(run / name) == described(MERGED)


def test_a_whole_model_beside_the_adapter_is_refused(tmp_path, base, run):
    save_safetensors(run / "model.safetensors", MERGED)
    arguments = "convert", base, tmp_path / "out", "--adapter", run
    assert "it is a whole model" in refusal(*arguments)
    follow("--exclude-files", *arguments)


def test_a_sharded_model_beside_the_adapter_is_not_merged_a_second_time(tmp_path, base, run):
    for number in range(4):
        save_safetensors(run / f"model-0000{number + 1}-of-00004.safetensors", dict(list(MERGED.items())[number::4]))
    arguments = "convert", base, tmp_path / "out", "--adapter", run
    assert "a shard of one" in refusal(*arguments)
    follow("--exclude-files", *arguments)
    assert contents(tmp_path / "out") == described(MERGED)


def test_a_whole_model_is_recognized_beside_an_adapter_without_linear_layers(tmp_path, base):
    run = save_adapter(tmp_path / "run", embedding_lora("model.embed_tokens", TOKENS, HIDDEN)[0])
    save_safetensors(run / "model.safetensors", BASE)
    assert "it is a whole model" in refusal("convert", base, tmp_path / "out", "--adapter", run)


HEAD = {"v_head.summary.weight": normal(1, HIDDEN), "v_head.summary.bias": normal(1)}


def test_a_value_head_is_carried_or_refused(tmp_path, base, run):
    file = save_safetensors(run / "value_head.safetensors", HEAD)
    succeed("convert", base, tmp_path / "out", "--adapter", run, "--strict")
    assert (tmp_path / "out" / file.name).read_bytes() == file.read_bytes()
    for name in ("out.gguf", "out.safetensors"):
        follow("--exclude-files", "convert", base, tmp_path / name, "--adapter", run)


def test_trls_value_head_joins_the_weights(tmp_path, base, run):
    pt.save(run / "pytorch_model.bin", pt.tensors(HEAD))
    succeed("convert", base, tmp_path / "out", "--adapter", run)
    assert contents(tmp_path / "out") == described(MERGED | HEAD)


def with_modules(folder, *names, seed):
    write_json(folder / "modules.json", [{"path": ""}, *({"path": name} for name in names)])
    for name in names:
        (folder / name).mkdir()
        write_json(folder / name / "config.json", {"seed": seed})
        if "Dense" in name:
            save_safetensors(folder / name / "model.safetensors", {"linear.weight": normal(2, HIDDEN, seed=seed)})
    return folder


def test_the_runs_sentence_transformers_modules_replace_the_bases(tmp_path, base, run):
    with_modules(base, "1_Pooling", "2_Dense", "3_Dense", seed=1)
    with_modules(run, "1_Pooling", "2_Dense", seed=2)
    succeed("convert", base, out := tmp_path / "out", "--adapter", run, "--dtype", "f64", "--strict")
    expected = MERGED | {"2_Dense/linear.weight": normal(2, HIDDEN, seed=2)}
    assert contents(out) == described({name: np.float64(array) for name, array in expected.items()})
    for name in ("modules.json", "1_Pooling/config.json", "2_Dense/config.json"):
        assert read(out / name) == read(run / name)
    assert not (out / "3_Dense").exists()


def test_one_file_cannot_hold_a_dense_module(tmp_path, base, run):
    with_modules(run, "1_Dense", seed=2)
    follow("--exclude-files", "convert", base, tmp_path / "out.safetensors", "--adapter", run)


def in_training(arrays, keys):
    """The state dict of a PeftModel."""
    wrapped = {f"{module}.weight": f"{module}.base_layer.weight" for module in LAYERS}
    named = {name.replace(".weight", ".default.weight"): array for name, array in keys.items()}
    return with_prefix({wrapped.get(name, name): array for name, array in arrays.items()} | named)


@pytest.fixture
def verl(tmp_path):
    folder = tmp_path / "actor"
    training.save_fsdp2(folder, in_training(BASE, KEYS), 2)
    write_json(write_tokenizer(folder / "huggingface") / "config.json", CONFIG)
    (folder / "huggingface/chat_template.jinja").write_text(TEMPLATE)
    write_json(folder / "lora_train_meta.json", {"r": 2, "lora_alpha": 3, "task_type": "CAUSAL_LM"})
    pt.save(folder / "data_0.pt", pt.tensors({"position": [1]}))
    return folder


def test_verls_ranks_are_refused_until_their_adapter_is_merged(tmp_path, verl):
    follow("--adapter", "convert", verl, tmp_path / "out")
    assert contents(tmp_path / "out") == described(MERGED)


@pytest.mark.parametrize("exported", [None, "", "lora_adapter"])
def test_verls_adapter_merges_into_another_copy_of_the_base(tmp_path, base, verl, exported):
    if exported is not None:
        save_adapter(verl / "lora_adapter", KEYS, lora_alpha=0)
    succeed("convert", base, tmp_path / "out", "--adapter", verl / (exported or ""), "--strict")
    assert contents(tmp_path / "out") == described(MERGED)
    assert (tmp_path / "out/chat_template.jinja").read_text() == TEMPLATE


def test_an_adapter_that_would_replace_the_sources_own_is_refused(tmp_path, verl):
    other = save_adapter(tmp_path / "other", lora("model.layers.0.self_attn.o_proj", HIDDEN, HIDDEN)[0])
    arguments = "convert", verl, tmp_path / "out", "--adapter", other
    assert "holds an adapter of its own" in refusal(*arguments)
    follow("--exclude", *arguments)


@pytest.mark.parametrize("layout", ["pytorch_model_fsdp.bin", "pytorch_model_fsdp_0"])
def test_the_trainers_fsdp_saves_serve_as_an_adapter_and_as_a_source(tmp_path, base, run, layout):
    (run / "adapter_model.safetensors").unlink()
    if layout.endswith(".bin"):
        pt.save(run / layout, pt.tensors(with_prefix(KEYS)))
    else:
        training.write_files(run / layout, training.dcp_files(with_prefix(KEYS), 2))
    for number, path in enumerate((run, run / layout)):
        succeed("convert", base, tmp_path / f"out{number}", "--adapter", path, "--strict")
        assert contents(tmp_path / f"out{number}") == described(MERGED)
    succeed("convert", run, tmp_path / "alone")
    assert listing(tmp_path / "alone") == ["adapter_config.json", "adapter_model.safetensors"]


def test_training_names_are_refused_wherever_a_loader_would_get_them(tmp_path):
    source = save_model(tmp_path / "in", in_training(BASE, KEYS), **CONFIG)
    for name in ("out", "out.gguf", "out.safetensors"):
        assert "names that peft uses" in refusal("convert", source, tmp_path / name)
    follow("--all", "convert", source, tmp_path / "out")
    assert "[adapter-training-names]" in warning("convert", source / "model.safetensors", tmp_path / "out.zt")
    save_adapter(tmp_path / "settings", KEYS).joinpath("adapter_config.json").rename(source / "adapter_config.json")
    follow("--adapter", "convert", source, tmp_path / "merged")
    assert contents(tmp_path / "merged") == described(MERGED)


def test_an_adapter_alone_loses_its_training_name_by_the_remedy(tmp_path, run):
    save_safetensors(run / "adapter_model.safetensors", in_training({}, KEYS))
    follow("--rename", "convert", run, tmp_path / "out")
    assert contents(tmp_path / "out") == described(with_prefix(KEYS))


def test_a_model_that_builds_its_own_adapters_keeps_their_names(tmp_path):
    source = save_model(tmp_path / "in", in_training(BASE, KEYS), vision_lora={"r": 2})
    succeed("convert", source, tmp_path / "out", "--strict")


@pytest.mark.parametrize("folder", ["", "lora_adapter"])
@pytest.mark.parametrize("name", ["out.gguf", "out.safetensors"])
def test_an_output_that_would_lose_the_folders_adapter_is_refused(tmp_path, base, folder, name):
    save_adapter(base / folder, KEYS)
    message = refusal("convert", base, tmp_path / name)
    assert "would lose the adapter" in message
    succeed("convert", base, tmp_path / name, *flags_in(message, "--adapter"))
    weightcast.convert(save_language_model(tmp_path / "merged", MERGED), tmp_path / f"expected-{name}")
    assert contents(tmp_path / name) == contents(tmp_path / f"expected-{name}")


def test_the_folders_adapter_is_not_called_copied_once_it_is_merged(tmp_path, base):
    report = weightcast.convert(base, tmp_path / "out", adapter=save_adapter(base, KEYS))
    assert "checkpoint-copied" not in [remark.code for remark in report.remarks]


def test_the_folders_adapter_may_be_copied_or_left_out(tmp_path, base):
    save_adapter(base, KEYS)
    succeed("convert", base, tmp_path / "out", "--strict")
    assert "adapter_model.safetensors" in listing(tmp_path / "out")
    for name in ("out.gguf", "out.safetensors"):
        follow("--exclude-files", "convert", base, tmp_path / name)
