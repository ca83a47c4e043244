"""Tiny tokenizers, written without any library. Each has at most 320 tokens, and its first three are special."""

import base64
import json
import struct
from pathlib import Path

from weightcast.models.tokenizers.settings import Settings
from weightcast.places import place_at
from weightcast.runtimes.llama_cpp.settings.general import generation_files
from weightcast.runtimes.llama_cpp.tokenizers.steps import SPLITTINGS
from weightcast.runtimes.llama_cpp.tokenizers.to_files import tokenizer_files
from weightcast.runtimes.llama_cpp.tokenizers.to_keys import tokenizer_keys

SPECIAL = ["<unk>", "<s>", "</s>"]
CHAT_TEMPLATE = "{% for message in messages %}<s>{{ message['content'] }}</s>{% endfor %}"
# An underscore stands for the space.
_MERGES = ["_ t", "h e", "_t he", "i n", "_ a", "e r", "o n", "r e", "a t", "in g", "n d", "_a nd", "l l", "he ll"]
# The alternatives of Kimi's pattern, each of which has a line of its own in the model's code.
KIMI_PARTS = r"""[\p{Han}]+
[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?
[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?
\p{N}{1,3}
 ?[^\s\p{L}\p{N}]+[\r\n]*
\s*[\r\n]+
\s+(?!\S)
\s+""".splitlines()
_LETTERS = "_abcdefghijklmnopqrstuvwxyz.,"


def write_tokenizer(folder, kind="bpe"):
    """`kind` is "bpe" for a byte-level tokenizer.json, or "sentencepiece" for a tokenizer.model."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    settings = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE}
    if kind == "bpe":
        write_json(folder / "tokenizer.json", byte_level_document())
        settings |= {"tokenizer_class": "PreTrainedTokenizerFast"}
    else:
        assert kind == "sentencepiece"
        (folder / "tokenizer.model").write_bytes(sentencepiece_model())
        settings |= {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "add_eos_token": False}
    write_json(folder / "tokenizer_config.json", settings)
    return folder


class Remarks:
    """Stands in for the PlanContext."""

    def __init__(self):
        self.warnings = []
        self.notes = []

    def note(self, code, text, **fields):
        self.notes.append(text)

    def warn(self, code, text, **fields):
        self.warnings.append(text)


def keys_of(folder, rows=320, config=None, remarks=None, name=""):
    """The folder's keys. Unless `remarks` is given to take the warnings, there must be none."""
    files = {path.relative_to(folder).as_posix(): place_at(path) for path in folder.rglob("*") if path.is_file()}
    context = remarks or Remarks()
    keys = tokenizer_keys(files, Settings(files, config or {}), rows, context, name)
    assert remarks or not context.warnings, context.warnings
    return keys


def rebuild(keys, folder, remarks=None):
    """Write the files for these keys. Warnings are treated as in `keys_of`."""
    context = remarks or Remarks()
    for name, data in (tokenizer_files(keys, context) | generation_files(keys, {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    assert remarks or not context.warnings, context.warnings
    return folder


def write_json(path, document):
    path.write_text(json.dumps(document, indent=2, ensure_ascii=False), encoding="utf-8")


def added_token(index, content, special=True, **flags):
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {"id": index, "content": content, **plain, "special": special, **flags}


def byte_level_step(**options):
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True, **options}


def byte_level_document():
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [chr(code) for code in (*visible, *range(256, 512 - len(visible)))]
    merges = [merge.replace("_", "Ġ").split() for merge in _MERGES]
    tokens = [*SPECIAL, *alphabet, *map("".join, merges)]
    return _document(tokens, merges) | {"pre_tokenizer": byte_level_step(), "decoder": byte_level_step()}


def byte_fallback_document():
    """The tokenizer.json that goes with `sentencepiece_model`."""
    document = _document([text for text, _, _ in pieces()], [merge.replace("_", "▁").split() for merge in _MERGES])
    document["model"] |= {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    to_mark = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    to_space = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    return document | {
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, to_mark]},
        "post_processor": template("<s>", "$A"),
        "decoder": {"type": "Sequence", "decoders": [to_space, {"type": "ByteFallback"}, {"type": "Fuse"}, strip]},
    }


def wordpiece_document(**normalizer):
    letters = _LETTERS[1:]
    tokens = [*SPECIAL, *letters, *(f"##{letter}" for letter in letters), "the", "##ing", "#", "##", "###", "▁", "##▁a"]
    model = {"type": "WordPiece", "unk_token": "<unk>", "continuing_subword_prefix": "##"}
    model |= {"max_input_chars_per_word": 100, "vocab": {text: index for index, text in enumerate(tokens)}}
    options = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": True}
    return _document([], []) | {
        "normalizer": {"type": "BertNormalizer", **options, **normalizer},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["<s>", 1], "sep": ["</s>", 2]},
        "model": model,
    }


def character_map(characters=b"\t\n\r"):
    """A map that turns these into spaces. Its root has the offset 128, and their leaves the offset 64."""
    nodes = [128 << 10, *[0] * 255]
    for byte in characters:
        nodes[128 ^ byte], nodes[128 ^ 64 ^ byte] = 64 << 10 | 256 | byte, 1 << 31
    return struct.pack("<257I", 1024, *nodes) + b" \0"


def unigram_document():
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    vocab = [[text, score] for text, score, kind in pieces() if kind != 6]
    return _document([], []) | {
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(character_map()).decode()},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]},
        "post_processor": {"type": "RobertaProcessing", "cls": ["<s>", 1], "sep": ["</s>", 2]},
        "model": {"type": "Unigram", "unk_id": 0, "vocab": vocab, "byte_fallback": False},
    }


def ranked_tokens():
    """Runs of bytes in Base64, in the order of their ranks."""
    words = [merge.replace(" ", "").replace("_", " ").encode() for merge in _MERGES]
    return [base64.b64encode(token).decode() for token in (*(bytes([byte]) for byte in range(256)), *words)]


def tekken_document():
    [pattern] = SPLITTINGS["tekken"].patterns
    return {
        "config": {"pattern": pattern, "default_vocab_size": 272, "default_num_special_tokens": 4},
        "vocab": [{"rank": rank, "token_bytes": text} for rank, text in enumerate(ranked_tokens())],
        "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(SPECIAL)],
    }


def kimi_files():
    lines = "".join(f"{text} {rank}\n" for rank, text in enumerate(ranked_tokens()))
    settings = {"eos_token": "[EOS]", "added_tokens_decoder": {"270": added_token(270, "[EOS]")}}
    texts = {
        "tiktoken.model": lines,
        "tokenization_kimi.py": "\n".join(KIMI_PARTS),
        "tokenizer_config.json": json.dumps(settings),
    }
    return {name: text.encode() for name, text in texts.items()}


def word_list_files():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "##b", "the"]
    return {
        "vocab.txt": "".join(f"{word}\n" for word in words).encode(),
        "tokenizer_config.json": b'{"tokenizer_class": "BertTokenizer"}',
    }


def template(*parts):
    """A post-processor that puts special tokens around the text, for which "$A" stands."""
    single = [
        {"Sequence": {"id": "A", "type_id": 0}} if part == "$A" else {"SpecialToken": {"id": part, "type_id": 0}}
        for part in parts
    ]
    special = {part: {"id": part, "ids": [SPECIAL.index(part)], "tokens": [part]} for part in parts if part != "$A"}
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}


def pieces():
    """The text, score and type of each piece."""
    words = [word.replace(" ", "").replace("_", "▁") for word in (*_MERGES, *_LETTERS)]
    return [
        *((text, 0.0, 2 if text == "<unk>" else 3) for text in SPECIAL),
        *((f"<0x{byte:02X}>", 0.0, 6) for byte in range(256)),
        *((text, -float(rank), 1) for rank, text in enumerate(words)),
    ]


def sentencepiece_model(entries=None, trainer=None, normalizer=None):
    """`trainer` and `normalizer` override fields of those two messages, by number."""
    listed = b"".join(_message({1: _message(dict(enumerate(entry, start=1)))}) for entry in entries or pieces())
    trainer = {3: 2, 35: 1} | (trainer or {})
    normalizer = {1: "identity", 3: 1, 4: 0} | (normalizer or {})
    return listed + _message({2: _message(trainer), 3: _message(normalizer)})


def _document(tokens, merges):
    model = {"type": "BPE", "dropout": None, "unk_token": None, "continuing_subword_prefix": None}
    model |= {"end_of_word_suffix": None, "fuse_unk": False, "byte_fallback": False, "ignore_merges": False}
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [added_token(index, text) for index, text in enumerate(SPECIAL)],
        **dict.fromkeys(["normalizer", "pre_tokenizer", "post_processor", "decoder"]),
        "model": model | {"vocab": {text: index for index, text in enumerate(tokens)}, "merges": merges},
    }


def _message(fields):
    data = b""
    for number, value in fields.items():
        if isinstance(value, int):
            data += _varint(number << 3) + _varint(value % 2**64)
        elif isinstance(value, float):
            data += _varint(number << 3 | 5) + struct.pack("<f", value)
        else:
            payload = value.encode() if isinstance(value, str) else value
            data += _varint(number << 3 | 2) + _varint(len(payload)) + payload
    return data


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
