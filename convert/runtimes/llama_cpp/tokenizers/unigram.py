"""SentencePiece's unigram tokenizer, as XLM-R has it, in both directions."""

import base64
import math
import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from weightcast.formats.common.errors import DamagedError
from weightcast.formats.common.wording import quoted
from weightcast.formats.gguf.metadata import U8, Array
from weightcast.models.tokenizers.inputs import expect, optional
from weightcast.models.tokenizers.sentencepiece import SPACE_MARK, UNKNOWN
from weightcast.runtimes.llama_cpp.tokenizers import steps
from weightcast.runtimes.llama_cpp.tokenizers.vocabulary import (
    PREFIX,
    UNIGRAM,
    Vocabulary,
    first_spanning,
    tokens_by_id,
    unsupported,
)

_CHARACTER_MAP_KEY, SHORTENS_KEY = "precompiled_charsmap", "remove_extra_whitespaces"
_SHORTEN_SPACES = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
_BAD_MAP = "the character map of the normalizer is not whole"
_LARGEST_SCORE = 1e38


def scored_ids(model: Mapping[str, Any]) -> tuple[dict[str, int], list[float]]:
    """A text that is listed twice has its later id, as in `tokenizers`."""
    entries = expect(model.get("vocab"), list, "'vocab'")
    with suppress(TypeError, ValueError, OverflowError):
        vocab, scores = {text: index for index, (text, _) in enumerate(entries)}, [score for _, score in entries]
        if set(map(type, vocab)) == {str} and math.fsum(map(abs, scores)) < _LARGEST_SCORE:
            return vocab, scores
    raise DamagedError("an entry of the vocabulary is not a text with its score")


def read_unigram(document: Mapping[str, Any], vocab: dict[str, int], scores: list[float], rows: int) -> Vocabulary:
    vocabulary = Vocabulary(*tokens_by_id(vocab, rows), kind=UNIGRAM, scores=scores)
    unknown = document["model"].get("unk_id")
    if type(unknown) is not int or not 0 <= unknown < len(scores):
        raise unsupported("no unk_id among its tokens")
    vocabulary.roles["unk"], vocabulary.types[unknown] = unknown, UNKNOWN
    normalizers, character_map = steps.steps_of(document, "normalizer"), b""
    if normalizers and normalizers[0].get("type") == "Precompiled":
        try:
            character_map = base64.b64decode(optional(normalizers.pop(0).get(_CHARACTER_MAP_KEY), str, "the map"))
        except ValueError:
            raise DamagedError(_BAD_MAP) from None
    shortens = any(step in (_SHORTEN_SPACES, _SHORTEN_SPACES | {"content": SPACE_MARK}) for step in normalizers)
    for step in normalizers:
        if not shortens or (step.get("type") != "Strip" and step | {"content": " "} != _SHORTEN_SPACES):
            raise steps.unknown_step("normalizer", step)
    splits_words, metaspace = _pre_tokenizers(document)
    scheme = steps.prepend_scheme(metaspace)
    set_options(vocabulary, character_map, shortens=shortens or splits_words, adds_space=scheme is not None)
    if splits_words and scheme != "always":
        raise unsupported(f"the prepend_scheme {quoted(scheme)} after 'WhitespaceSplit'")
    if splits_words and not all(_replacement(character_map, byte) == b" " for byte in b"\t\n\r"):
        raise unsupported("a 'WhitespaceSplit', but no character map that turns line breaks into spaces")
    if (splits_words or metaspace.get("split", True)) and (token := first_spanning(vocab)):
        raise unsupported(f"a pre_tokenizer that splits at spaces, but also the token {quoted(token)}")
    if scheme == "first" or not (shortens or splits_words):
        vocabulary.prepend_scheme = scheme
    vocabulary.keeps_last_space = (
        shortens and not splits_words and not any(step.get("strip_right") for step in normalizers)
    )
    return vocabulary


def _pre_tokenizers(document: Mapping[str, Any]) -> tuple[bool, steps.Step]:
    """Whether text is first cut into words, and the step that marks the spaces."""
    found = steps.steps_of(document, "pre_tokenizer")
    if not found or found[-1].get("type") != "Metaspace" or found[-1].get("replacement") != SPACE_MARK:
        raise unsupported(f"a unigram model, but no last pre_tokenizer that turns spaces into '{SPACE_MARK}'")
    for step in found[:-1]:
        if step.get("type") != "WhitespaceSplit":
            raise steps.unknown_step("pre_tokenizer", step)
    return len(found) > 1, found[-1]


def set_options(vocabulary: Vocabulary, character_map: bytes, *, shortens: bool, adds_space: bool) -> None:
    """`shortens` says whether each run of spaces becomes one."""
    if shortens and not adds_space:
        raise unsupported("no space before each text, although it shortens runs of spaces")
    vocabulary.add_space_prefix = adds_space
    vocabulary.options[SHORTENS_KEY] = shortens
    if character_map:
        _ensure_whole(character_map)
        vocabulary.options[_CHARACTER_MAP_KEY] = Array(U8, character_map)


def _ensure_whole(character_map: bytes) -> None:
    """The map is the size of a trie, the trie in blocks of 256 nodes, and replacements that each end in NUL."""
    size = int.from_bytes(character_map[:4], "little")
    if not 0 < size < len(character_map) - 4 or size % 1024 or character_map[-1]:
        raise DamagedError(_BAD_MAP)


def _replacement(character_map: bytes, byte: int) -> bytes | None:
    """What the map makes of an ASCII character. In its trie, a child is at the offset of its parent XOR its byte."""

    def node(index: int) -> int:
        return int(struct.unpack_from("<I", character_map, 4 + 4 * index)[0])

    def offset(index: int) -> int:
        return node(index) >> 10 << (8 if node(index) & 0x200 else 0)

    with suppress(struct.error):
        child = offset(0) ^ byte
        # The low byte is the node's own label, and the next bit says that a character ends here.
        if node(child) & 0x800001FF == 0x100 | byte:
            start = 4 + node(-1) + (node(child ^ offset(child)) & 0x7FFFFFFF)
            return character_map[start:].partition(b"\0")[0]
    return None


def unigram_parts(
    metadata: Mapping[str, Any], tokens: list[str], scores: list[float], unknown: int | None
) -> steps.Step:
    """The parts of tokenizer.json."""
    normalizers: list[steps.Step] = []
    if values := metadata.get(PREFIX + _CHARACTER_MAP_KEY):
        if not isinstance(values, list) or not all(isinstance(value, int) for value in values):
            raise DamagedError(_BAD_MAP)
        # Some files have the bytes as signed numbers.
        _ensure_whole(character_map := bytes(value & 255 for value in values))
        normalizers.append({"type": "Precompiled", _CHARACTER_MAP_KEY: base64.b64encode(character_map).decode()})
    if shortens := metadata.get(PREFIX + SHORTENS_KEY):
        normalizers += [{"type": "Strip", "strip_left": False, "strip_right": True}, _SHORTEN_SPACES]
    scheme = "first" if metadata.get(f"{PREFIX}metaspace.prepend_scheme") == "first" else "always"
    scheme = scheme if shortens or metadata.get(f"{PREFIX}add_space_prefix") else "never"
    metaspace = steps.metaspace(scheme, splits=first_spanning(tokens) is None)
    return {
        "normalizer": steps.sequence("normalizer", normalizers),
        "pre_tokenizer": metaspace,
        "decoder": metaspace,
        "model": {"type": "Unigram", "unk_id": unknown, "vocab": list(zip(tokens, scores, strict=True))},
    }
