"""llama.cpp's source has real vocabularies, each with texts and the ids that the maker's tokenizer gives them."""

import json
from pathlib import Path

import pytest
from tokenizers import Tokenizer

import weightcast
from support import ROOT
from support.tokenizer_files import Remarks, keys_of, rebuild
from support.tokenizing import TEXT, check_ids, ids_in_llama_cpp, library_ids, published

MODELS = ROOT / "build/bench/llama.cpp/models"
SEPARATOR = "\n__ggml_vocab_test__\n"


@pytest.mark.parametrize(
    ("name", "model", "pre"),
    [
        ("bert-bge", "bert", "default"),
        ("command-r", "gpt2", "smollm"),
        ("gemma-4", "gemma4", "gemma4"),
        ("gpt-2", "gpt2", "gpt-2"),
        ("llama-bpe", "gpt2", "llama-bpe"),
        ("llama-spm", "llama", "default"),
        ("qwen2", "gpt2", "qwen2"),
        ("qwen35", "gpt2", "qwen35"),
        ("starcoder", "gpt2", "smollm"),
    ],
)
def test_a_vocabulary_is_rebuilt_and_converted_again(tmp_path, name, model, pre):
    path = MODELS / f"ggml-vocab-{name}.gguf"
    with weightcast.open(path) as file:
        metadata = dict(file.metadata)
    folder = rebuild(metadata, tmp_path / "source")
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert [tokenizer.encode(text, add_special_tokens=False).ids for text in texts] == expected

    keys = keys_of(folder, len(metadata["tokenizer.ggml.tokens"]), remarks=Remarks())
    assert (keys["tokenizer.ggml.model"], keys["tokenizer.ggml.pre"]) == (model, pre)
    text = "\n".join(texts) + ("" if model == "bert" else TEXT)
    assert ids_in_llama_cpp(tmp_path, keys, text) == tokenizer.encode(text).ids


def test_a_cased_wordpiece_keeps_its_capitals_and_accents(tmp_path):
    source = published("google-bert/bert-base-cased")
    config = json.loads((source / "config.json").read_text())
    check_ids(tmp_path, keys_of(source, config["vocab_size"], config), library_ids(source))
