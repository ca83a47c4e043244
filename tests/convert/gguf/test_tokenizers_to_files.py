"""GGUF keys become a tokenizer's files. tests/interop loads those files with transformers."""

import json

import pytest

from support.tokenizer_files import CHAT_TEMPLATE, Remarks, keys_of, rebuild, write_tokenizer
from weightcast import DamagedError, UnsupportedError
from weightcast.runtimes.llama_cpp.tokenizers.to_files import token_ids, tokenizer_files


@pytest.fixture
def keys_with(tmp_path):
    def make(kind="bpe", **changes):
        """A change to None removes the key."""
        keys = keys_of(write_tokenizer(tmp_path / kind, kind))
        keys |= {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
        return {key: value for key, value in keys.items() if value is not None}

    return make


def document(keys, name="tokenizer.json"):
    return json.loads(tokenizer_files(keys, Remarks())[name])


@pytest.mark.parametrize("pre", ["gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "qwen35", "deepseek-v3"])
def test_byte_level_keys_survive_the_way_back_and_forth(keys_with, tmp_path, pre):
    keys = keys_with(pre=pre, add_bos_token=True, eot_token_id=0)
    assert keys_of(rebuild(keys, tmp_path / "back")) == keys | {"tokenizer.ggml.eos_token_ids": [2, 0]}


def test_sentencepiece_keys_survive_but_for_the_size_of_their_scores(keys_with, tmp_path):
    keys = keys_with("sentencepiece")
    again = keys_of(rebuild(keys, tmp_path / "back"))
    assert again.pop("tokenizer.ggml.scores")[259:273] == keys.pop("tokenizer.ggml.scores")[259:273]
    assert again == keys


def test_the_filler_at_the_end_is_dropped(keys_with):
    assert len(document(keys_with())["model"]["vocab"]) == 273


def test_ids_that_no_token_has_are_left_out(keys_with):
    assert token_ids(keys_with(padding_token_id=2**32 - 1)) == {"bos_token_id": 1, "eos_token_id": 2}


def test_absent_keys_have_the_defaults_of_llama_cpp(keys_with):
    keys = keys_with("sentencepiece", add_bos_token=None, bos_token_id=None)
    assert document(keys)["post_processor"]["special_tokens"]["<s>"]["ids"] == [1]
    assert document(keys_with(pre="llama3", add_bos_token=None), "tokenizer_config.json")["add_bos_token"]
    assert not document(keys_with(add_bos_token=None), "tokenizer_config.json")["add_bos_token"]


def test_equal_scores_are_ranked_by_id_with_a_warning(keys_with):
    remarks = Remarks()
    files = tokenizer_files(keys_with("sentencepiece", scores=[-1000.0] * 320), remarks)
    assert json.loads(files["tokenizer.json"])["model"]["merges"][:3] == [["▁", "t"], ["h", "e"], ["▁t", "he"]]
    assert "same score" in remarks.warnings[0]


@pytest.mark.parametrize(
    ("kind", "changes", "error", "cause"),
    [
        ("bpe", {"model": None}, UnsupportedError, "the file has none"),
        ("bpe", {"model": "rwkv"}, UnsupportedError, "kind 'rwkv'"),
        ("bpe", {"pre": "falcon"}, UnsupportedError, "rule is 'falcon'"),
        ("bpe", {"pre": None}, UnsupportedError, "does not say how text is split"),
        ("bpe", {"merges": ["x y"]}, DamagedError, "merge 'x y'"),
        ("bpe", {"tokens": [1]}, DamagedError, "tokens is missing, or has the wrong type"),
        ("bpe", {"tokens": ["a", "a"]}, DamagedError, "more than one id"),
        ("bpe", {"tokens": ["\udcff"]}, DamagedError, "not valid Unicode"),
        ("bpe", {"token_type": [1]}, DamagedError, "fewer entries"),
        ("sentencepiece", {"scores": None}, DamagedError, "scores is missing"),
        ("sentencepiece", {"scores": [float("nan")] * 320}, DamagedError, "not a number"),
        ("sentencepiece", {"tokens": ["a" * 1025], "token_type": [1]}, UnsupportedError, "length of a token"),
    ],
)
def test_what_cannot_be_rebuilt_is_refused(keys_with, kind, changes, error, cause):
    with pytest.raises(error, match=f"(?s){cause}.*--files-from"):
        tokenizer_files(keys_with(kind, **changes), Remarks())


def test_the_name_of_a_chat_template_cannot_lead_out_of_the_folder(keys_with):
    remarks = Remarks()
    named = {"tokenizer.chat_template.rag": "a", "tokenizer.chat_template.../../up": "b"}
    files = tokenizer_files(keys_with() | named, remarks)
    assert {name: data for name, data in files.items() if name.endswith(".jinja")} == {
        "chat_template.jinja": CHAT_TEMPLATE.encode(),
        "additional_chat_templates/rag.jinja": b"a",
    }
    assert "../../up" in remarks.warnings[0]
