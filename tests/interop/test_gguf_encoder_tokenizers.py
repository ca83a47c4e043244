"""WordPiece, unigram and the other tokenizers of encoders, against llama.cpp and their own libraries."""

import io
import json
import re
import shutil
import unicodedata

import pytest
import sentencepiece
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from support.tokenizer_files import Remarks, keys_of, rebuild, write_json
from support.tokenizing import TEXT, TRAINING, check_ids, ids_in_llama_cpp, library_ids, published

MINI_LM, ROBERTA = "sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/roberta-base"
XLM_ROBERTA = "FacebookAI/xlm-roberta-base"
# Unlike SentencePiece and llama.cpp, `tokenizers` loses a combining mark or line feed after what it replaces.
SOUND_TEXT = re.sub("\r|(?<=[\\s½Ⅷ，！])[\u0300-\u036f\u0900-\u097f\u0e00-\u0e7f\u200d]+", "", TEXT)  # noqa: RUF001
# This leaves out what llama.cpp's WordPiece is noted to treat differently.
PLAIN_TEXT = re.sub("[가-힣]", "", "".join(char for char in TEXT if unicodedata.category(char)[0] != "M"))


def published_keys(source, folder=None, remarks=None):
    config = json.loads((source / "config.json").read_text())
    return keys_of(folder or source, config["vocab_size"], config, remarks)


@pytest.mark.parametrize(
    ("name", "text", "separates_twice"),
    [
        (MINI_LM, f"{PLAIN_TEXT} a[SEP]b [MASK]", False),
        ("answerdotai/ModernBERT-base", f"{TEXT} a[SEP]b", False),
        (ROBERTA, f"{TEXT} a</s>b", True),
        (XLM_ROBERTA, f" {SOUND_TEXT} ﬁ a</s>b <mask> ", True),
    ],
    ids=["bert", "modernbert", "roberta", "xlm-roberta"],
)
def test_published_tokenizers(tmp_path, name, text, separates_twice):
    source = published(name)
    keys = published_keys(source)
    assert keys.get("tokenizer.ggml.add_sep_token", False) == separates_twice
    rebuilt = check_ids(tmp_path, keys, library_ids(source, text), text)
    original = AutoTokenizer.from_pretrained(source)
    assert dict(rebuilt("Who asks?", "An answer.")) == dict(original("Who asks?", "An answer."))
    for role in ("cls", "sep", "pad", "mask", "unk"):
        assert getattr(rebuilt, f"{role}_token_id") == getattr(original, f"{role}_token_id")
    assert rebuilt.decode(rebuilt("Unknowable things").input_ids) == original.decode(
        original("Unknowable things").input_ids
    )


@pytest.mark.parametrize(
    ("name", "files"),
    [
        (MINI_LM, ["vocab.txt"]),
        ("google-bert/bert-base-cased", ["vocab.txt"]),
        (ROBERTA, ["vocab.json", "merges.txt"]),
        (XLM_ROBERTA, ["sentencepiece.bpe.model"]),
    ],
)
def test_the_older_files_give_the_keys_of_tokenizer_json(tmp_path, name, files):
    source = published(name)
    for file in (*files, "tokenizer_config.json"):
        shutil.copy(source / file, tmp_path)
    older, expected = published_keys(source, tmp_path), published_keys(source)
    # tokenizer.json has the scores in decimal. The last is that of the mask, which is never used.
    scores = zip(*(keys.pop("tokenizer.ggml.scores", [])[:-1] for keys in (older, expected)), strict=True)
    assert all(abs(one - other) < 1e-6 for one, other in scores)
    assert older == expected


def test_the_note_on_wordpiece_is_true(tmp_path):
    source = published(MINI_LM)
    keys = published_keys(source, remarks=(remarks := Remarks()))
    assert ["Korean" in note for note in remarks.notes] == [True]
    for text in ("안녕", "दुनिया", "a" * 101):
        assert ids_in_llama_cpp(tmp_path, keys, text) != library_ids(source, text)


def train_unigram(folder, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TRAINING.splitlines()),
        model_writer=model,
        vocab_size=600,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    folder.mkdir()
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    write_json(folder / "tokenizer_config.json", {"add_bos_token": True})
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.mark.parametrize(
    "options",
    [{}, {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "add_dummy_prefix": False}],
)
def test_a_unigram_model_of_sentencepiece(tmp_path, options):
    reference = train_unigram(tmp_path / "source", **options)
    check_ids(tmp_path, keys_of(tmp_path / "source", 608), reference.encode(SOUND_TEXT, add_bos=True), SOUND_TEXT)


@pytest.mark.parametrize(
    ("further", "is_noted"),
    [
        ([normalizers.Replace(Regex(" {2,}"), " ")], True),
        ([normalizers.Strip(left=False), normalizers.Replace(Regex(" {2,}"), "▁")], False),
        ([], True),
    ],
    ids=["shortened", "stripped", "kept"],
)
def test_the_other_ways_in_which_unigram_tokenizers_treat_spaces(tmp_path, further, is_noted):
    source = tmp_path / "source"
    train_unigram(source)
    document = json.loads((rebuild(keys_of(source, 608), source) / "tokenizer.json").read_text())
    document["normalizer"] = document["normalizer"]["normalizers"][0]
    tokenizer = Tokenizer.from_str(json.dumps(document))
    tokenizer.normalizer = normalizers.Sequence([tokenizer.normalizer, *further])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.save(str(source / "tokenizer.json"))
    keys = keys_of(source, 608, remarks=(remarks := Remarks()))
    check_ids(tmp_path, keys, library_ids(source, SOUND_TEXT.strip()), SOUND_TEXT.strip())
    assert (ids_in_llama_cpp(tmp_path, keys, " the end ") != library_ids(source, " the end ")) == is_noted
    assert bool(remarks.notes) == is_noted
