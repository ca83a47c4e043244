"""What a GGUF file says of sampling, its licence and its base models, and what `inspect` says of a model's family."""

import json

import pytest

import weightcast
from support import GOLDEN, run
from support.language_models import edit_config, metadata_in, save_language_model

SAMPLING = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.0, "repetition_penalty": 1.05}
CARD = """---
license: "other"  # See the link.
license_name: >-
  own-licence
license_link: https://example.org/licence
tags: [this, is, never, closed
base_model:
  - makers/first
  - /home/someone/models/private
  - ./runs/local
  - /home/someone/.cache/hub/models--makers--second/snapshots/abc
---
license: not in the header
"""


@pytest.fixture
def source(tmp_path):
    return save_language_model(tmp_path / "source")


def general(source, prefix="general.", **options):
    weightcast.convert(source, output := source.parent / "model.gguf", overwrite=True, **options)
    return {key.removeprefix(prefix): value for key, value in metadata_in(output).items() if key.startswith(prefix)}


def test_sampling_goes_there_and_back(source, tmp_path):
    (source / "generation_config.json").write_text(json.dumps(SAMPLING))
    expected = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0, "penalty_repeat": 1.05}
    assert general(source, "general.sampling.", strict=True) == pytest.approx(expected)
    weightcast.convert(tmp_path / "model.gguf", tmp_path / "back", strict=True)
    found = json.loads((tmp_path / "back/generation_config.json").read_text())
    assert found.items() >= (SAMPLING | {"eos_token_id": 2}).items()


def test_a_model_that_asks_not_to_sample_gets_no_temperature(source, tmp_path):
    (source / "generation_config.json").write_text(json.dumps(SAMPLING | {"do_sample": False}))
    assert general(source)["sampling.temp"] == 0
    weightcast.convert(tmp_path / "model.gguf", tmp_path / "back")
    found = json.loads((tmp_path / "back/generation_config.json").read_text())
    assert found["do_sample"] is False
    assert found.keys() & SAMPLING == {"do_sample", "repetition_penalty"}


@pytest.mark.parametrize("value", ["0.7", True, -3, 1e300, 2.5, [1]])
def test_a_setting_that_means_nothing_is_left_out(source, value):
    (source / "generation_config.json").write_text(json.dumps({"top_k": value, "top_p": value, "temperature": 1}))
    assert general(source, "general.sampling.") == {"temp": 1}
    with pytest.raises(weightcast.Error, match="top_k"):
        general(source, strict=True)


@pytest.mark.parametrize(("start", "line_end"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r")])
def test_the_card_gives_the_licence_and_only_the_public_base_models(source, start, line_end):
    (source / "README.md").write_text(start + CARD, newline=line_end)
    licence = {"": "other", ".name": "own-licence", ".link": "https://example.org/licence"}
    assert general(source, "general.license", strict=True) == licence
    bases = general(source, "general.base_model.")
    assert (bases["count"], bases["0.name"], bases["0.organization"], bases["1.name"]) == (
        2,
        "first",
        "makers",
        "second",
    )
    assert bases["1.repo_url"].endswith("/makers/second")
    assert b"someone" not in (source.parent / "model.gguf").read_bytes()


def test_the_base_models_give_no_remark_on_the_way_back(source, tmp_path):
    (source / "README.md").write_text(CARD)
    weightcast.convert(source, tmp_path / "model.gguf")
    assert "base_model" not in str(weightcast.convert(tmp_path / "model.gguf", tmp_path / "back").notes)


def test_all_end_tokens_are_listed_for_ollama_and_come_back(source, tmp_path):
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 1, 0]}))
    model, key = tmp_path / "model.gguf", "tokenizer.ggml.eos_token_ids"
    weightcast.convert(source, model)
    assert list(metadata_in(model)[key]) == [2, 1, 0]
    weightcast.convert(model, tmp_path / "back")
    assert json.loads((tmp_path / "back/generation_config.json").read_text())["eos_token_id"] == [2, 1, 0]
    # Files that earlier releases wrote lack the key.
    weightcast.convert(model, tmp_path / "older.gguf", drop_metadata=key)
    assert weightcast.diff(source, tmp_path / "older.gguf", files=True).equal


def test_the_users_own_licence_wins_and_a_card_can_be_left_out(source):
    (source / "README.md").write_text("---\nlicense: mit\nbase_model: [makers/first]\n---\n")
    assert general(source, metadata={"general.license": "own"})["license"] == "own"
    assert not {"license", "base_model.count"} & general(source, exclude_files="README.md").keys()


@pytest.mark.parametrize("value", ["[mit", "{a: b}", '"\\ud800"', "*missing", "[" * 3000])
def test_an_entry_that_cannot_be_read_spoils_no_other(source, tmp_path, value):
    (source / "README.md").write_text(f"---\nlicense: {value}\nbase_model: makers/first\n---\n")
    [text] = weightcast.convert(source, tmp_path / "model.gguf").warnings
    assert "'license'" in text
    assert metadata_in(tmp_path / "model.gguf")["general.base_model.0.name"] == "first"


def test_inspect_names_the_family_and_its_runtimes(source):
    def named(path):
        report = weightcast.inspect(path)
        return report.family, report.runtimes

    assert named(source) == ("llama", ("transformers", "vllm", "llama.cpp", "mlx"))
    assert "Its family is llama, which can be written for transformers, vllm, " in run("inspect", source).stdout
    assert named(GOLDEN / "frozen/deepseek_v3-q8_0.gguf") == (
        "deepseek_v3",
        ("transformers", "vllm", "llama.cpp", "mlx"),
    )
    assert named(edit_config(source, model_type="heron")) == ("heron", ("transformers",))
    assert named(source / "model.safetensors") == (None, ())


def test_sampling_and_several_end_tokens_come_back_together(source, tmp_path):
    (source / "generation_config.json").write_text(json.dumps(given := SAMPLING | {"eos_token_id": [2, 1, 0]}))
    weightcast.convert(source, tmp_path / "model.gguf")
    weightcast.convert(tmp_path / "model.gguf", tmp_path / "back")
    assert json.loads((tmp_path / "back/generation_config.json").read_text()).items() >= given.items()


@pytest.mark.parametrize("sampling", [{}, SAMPLING])
def test_every_end_token_comes_back_beside_a_tokenizer_that_is_lent(source, tmp_path, sampling):
    (source / "generation_config.json").write_text(json.dumps(sampling | {"eos_token_id": [2, 1]}))
    weightcast.convert(source, tmp_path / "model.gguf")
    (source / "generation_config.json").unlink()
    weightcast.convert(tmp_path / "model.gguf", tmp_path / "back", files_from=edit_config(source, eos_token_id=[2, 0]))
    assert json.loads((tmp_path / "back/generation_config.json").read_text())["eos_token_id"] == [2, 1, 0]


@pytest.mark.parametrize(("file", "text"), [("llama-lora", "is an adapter"), ("mmproj-gemma4", "vision or audio part")])
def test_inspect_says_what_a_file_is_that_holds_no_whole_model(file, text):
    assert text in run("inspect", GOLDEN / f"frozen/{file}.gguf").stdout
