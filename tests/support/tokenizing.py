"""Compares the ids that llama.cpp gives a text with those of the tokenizer's own library."""

import json
import random
import re
import unicodedata
from pathlib import Path

import gguf
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from support import ROOT, llama_cpp
from support.tokenizer_files import rebuild
from weightcast.formats.gguf.metadata import F32, I32, U8, Array

ODDITIES = (
    "Don't say I'LL or we'Ve: it's McDonald's HTTPServer, iPhone and snake_case_name/path//to/\n"
    "1 12 123 1234 12345 3.14159 1,000,000 x86_64 ٣٤٥ ½ Ⅷ\n"
    "a  b   c    d" + " " * 37 + "e\t\tf \t g\n\n\nh \n i\r\n\r\nj\u00a0k\u3000l  \n"
    "你好，世界。今日は良い天気ですね。안녕하세요 Привет, мир! Γειά σου مرحبا नमस्ते दुनिया สวัสดีครับ\n"  # noqa: RUF001
    "naïve café Äpfel Straße 🦙 👩‍👩‍👧 🇩🇪 ✅!!! ...??? <<=>> ```py\n"
)
# The training text has each oddity often enough for merges to form across every boundary that a wrong rule would move.
TRAINING = (ROOT / "LICENSE").read_text() + (ROOT / "convert/transforms/base.py").read_text() + ODDITIES * 20
_WORDS = re.findall(r"\s|\S{1,4}", ODDITIES)
TEXT = (
    "Once "
    + (ROOT / "CONTRIBUTING.md").read_text()
    + (ROOT / "convert/models/config.py").read_text()
    + ODDITIES
    + "".join(random.Random(0).choices(_WORDS, k=3000))
)


def published(name):
    """A model's folder in the Hub cache, which need not have its weights."""
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model"]))


def write_gguf(path, keys):
    """The reference library writes the file, which needs no tensors."""
    writer = gguf.GGUFWriter(path, "llama")
    kinds = {bool: "BOOL", str: "STRING", U8: "UINT8", I32: "INT32", F32: "FLOAT32"}
    for key, value in keys.items():
        if isinstance(value, Array):
            writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType[kinds[value.item_type]])
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType[kinds.get(type(value), "UINT32")])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def without_marks(text):
    return "".join(char for char in text if char.isascii() or unicodedata.category(char) not in ("Mn", "Mc", "Lu"))


def library_ids(folder, text=TEXT):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer.encode(text).ids


def ids_in_llama_cpp(scratch, keys, text):
    (scratch / "text").write_bytes(text.encode())
    model = write_gguf(scratch / "vocabulary.gguf", keys)
    return json.loads(
        llama_cpp.run("llama-tokenize", "-m", model, "--ids", "--no-escape", "-f", scratch / "text").stdout
    )


def ends_in_llama_cpp(scratch, keys):
    """The tokens at which it stops."""
    log = llama_cpp.run("llama-tokenize", "-m", write_gguf(scratch / "vocabulary.gguf", keys), "-p", "a").stderr
    return set(re.findall(r"EOG token += \d+ '(.*)'", log))


def check_ids(scratch, keys, expected, text=TEXT):
    """Returns the tokenizer that is rebuilt in `scratch`/back, as transformers loads it."""
    assert ids_in_llama_cpp(scratch, keys, text) == expected
    back = rebuild(keys, scratch / "back")
    assert library_ids(back, text) == expected
    loaded = AutoTokenizer.from_pretrained(back)
    assert loaded(text).input_ids == expected
    return loaded
