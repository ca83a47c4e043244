"""Fuzzing targets for tokenizers. An input replaces one file of a small, sound tokenizer, which its first byte chooses.

The tokenizer is turned into GGUF's keys, and those back into files.
"""

import json
from contextlib import suppress
from unittest import mock

import weightcast
from support import tokenizer_files as tiny
from weightcast.formats.gguf.metadata import encode_value
from weightcast.formats.io.byte_source import MemorySource
from weightcast.models.tokenizers import sliced_json
from weightcast.models.tokenizers.settings import Settings
from weightcast.runtimes.llama_cpp.settings.general import generation_files
from weightcast.runtimes.llama_cpp.tokenizers.to_files import tokenizer_files
from weightcast.runtimes.llama_cpp.tokenizers.to_keys import tokenizer_keys

ROWS = 320
SETTINGS = {
    "tokenizer_class": "GPT2Tokenizer",
    "bos_token": {"content": "<s>"},
    "eos_token": "</s>",
    "add_bos_token": True,
    "additional_special_tokens": ["<end>"],
    "added_tokens_decoder": {"310": tiny.added_token(310, "<end>")},
    "chat_template": [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}],
}


class MemoryFile:
    def __init__(self, path, data):
        self.path = path
        self.data = data

    def open(self):
        return MemorySource(self.data, self.path)


class MemoryTokenizer:
    def __init__(self, contents):
        self.files = {name: MemoryFile(name, data) for name, data in contents.items()}

    def parse(self):
        # With slices of their real size, these few merges would never be cut.
        with mock.patch.object(sliced_json, "_SLICE_BYTES", 24):
            keys = tokenizer_keys(
                self.files, Settings(self.files, {"model_type": "gpt2"}), ROWS, tiny.Remarks(), "phi3"
            )
        for value in keys.values():
            encode_value(value)
        with suppress(weightcast.Error):
            generation_files(keys, {})
            tokenizer_files(keys, tiny.Remarks())
        return keys


def _json(document):
    return json.dumps(document, ensure_ascii=False).encode()


def _merge_lines(document):
    return [" ".join(pair) for pair in document["model"]["merges"]]


def json_choices():
    """Each choice is a tokenizer's files, of which the input replaces the first."""
    pairs, texts = tiny.byte_level_document(), tiny.byte_level_document()
    texts["model"] |= {"merges": _merge_lines(texts), "ignore_merges": True}
    others = (tiny.byte_fallback_document(), tiny.wordpiece_document(), tiny.unigram_document())
    documents = [_json(document) for document in (pairs, texts, *others)]
    return [{"tokenizer.json": data, "tokenizer_config.json": _json(SETTINGS)} for data in documents]


def settings_choices():
    document = tiny.byte_level_document()
    files = {
        "vocab.json": _json(document["model"]["vocab"]),
        "merges.txt": "\n".join(["#version: 0.2", *_merge_lines(document)]).encode(),
        "added_tokens.json": _json({"<end>": 310}),
        "special_tokens_map.json": _json({"eos_token": {"content": "</s>"}}),
        "generation_config.json": _json({"eos_token_id": [2, 310]}),
        "chat_template.json": _json({"chat_template": tiny.CHAT_TEMPLATE}),
    }
    configured = {"tokenizer_config.json": _json(SETTINGS), "tokenizer.model": tiny.sentencepiece_model()}
    return [configured, *({name: data} | files for name, data in files.items())]


def sentencepiece_choices():
    unigram = tiny.sentencepiece_model(trainer={3: 1, 35: 0}, normalizer={2: tiny.character_map(), 4: 1})
    shifted = {
        "sentencepiece.bpe.model": unigram,
        "tokenizer_config.json": _json({"tokenizer_class": "XLMRobertaTokenizer"}),
    }
    return [{"tokenizer.model": tiny.sentencepiece_model()}, {"tokenizer.model": unigram}, shifted]


def target(choices):
    def seeds():
        return [bytes([number]) + next(iter(files.values())) for number, files in enumerate(choices)]

    def as_tokenizer(data):
        files = choices[data[0] % len(choices) if data else 0]
        return MemoryTokenizer(files | {next(iter(files)): data[1:]})

    return seeds, as_tokenizer


TARGETS = {
    "tokenizer-json": target(json_choices()),
    "tokenizer-settings": target(settings_choices()),
    "sentencepiece": target(sentencepiece_choices()),
    "token-lists": target([tiny.word_list_files(), tiny.kimi_files(), {"tekken.json": _json(tiny.tekken_document())}]),
}
