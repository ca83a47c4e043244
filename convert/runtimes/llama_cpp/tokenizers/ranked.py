"""Reads vocabularies that rank runs of bytes and list no merges: Kimi's tiktoken.model and Mistral's tekken.json."""

import base64
import re
from collections.abc import Iterable, Mapping
from typing import Any

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError, UnsupportedError, located
from weightcast.formats.common.wording import quoted
from weightcast.models.tokenizers.inputs import expect, read_object, read_text
from weightcast.models.tokenizers.settings import AddedToken
from weightcast.places.base import Place
from weightcast.runtimes.llama_cpp.tokenizers.merges import merges_for_scores
from weightcast.runtimes.llama_cpp.tokenizers.steps import KIMI_PARTS, splitting_for, usual_spelling
from weightcast.runtimes.llama_cpp.tokenizers.vocabulary import (
    BYTE_CHARACTERS,
    JSON_REMEDY,
    Vocabulary,
    ensure_rows,
    tokens_by_id,
    unsupported,
)

_CODE = re.compile(r"tokenization_\w+\.py")
_TEKKEN_ROLES = {"<unk>": "unk", "<s>": "bos", "</s>": "eos", "<pad>": "pad"}


def from_tiktoken(place: Place, files: Mapping[str, Place], rows: int) -> Vocabulary:
    """Only the model's own code says how text is split. It is searched as text, and never run."""
    codes = (read_text(file) for name, file in files.items() if _CODE.fullmatch(name))
    if not any(all(part in code for part in KIMI_PARTS) for code in codes):
        raise UnsupportedError(
            "there is no tokenizer.json, and no tokenization_*.py that splits text as Kimi's does",
            JSON_REMEDY,
            path=place.path,
        )
    lines = map(str.split, filter(None, read_text(place, limits.VOCABULARY_BYTES).split("\n")))
    with located(path=place.path):
        return _vocabulary(lines, 0, "kimi-k2", rows)


def from_tekken(place: Place, rows: int) -> Vocabulary:
    """The special tokens come first, and the ranked ones fill the rest of the vocabulary's size."""
    document = read_object(place, limits.VOCABULARY_BYTES)
    with located(path=place.path):
        config = expect(document.get("config"), dict, "'config'")
        size, first = (
            expect(config.get(key), int, key) for key in ("default_vocab_size", "default_num_special_tokens")
        )
        ensure_rows(size, rows)
        pattern = expect(config.get("pattern"), str, "'pattern'")
        if (splitting := splitting_for((usual_spelling(pattern),), ignore_merges=True)) is None:
            raise unsupported(f"a splitting rule that weightcast does not know ({quoted(pattern)})")
        if document.get("special_tokens") is None:
            raise UnsupportedError("there is no tokenizer.json, and this file lists no special tokens", JSON_REMEDY)
        named = dict(_pairs(document["special_tokens"], "rank", "token_str"))
        if not len(named) <= first < size or not named.keys() <= set(range(first)):
            raise DamagedError("the special tokens don't fit into the ids that are reserved for them")
        ranked = _pairs(document.pop("vocab", None), "rank", "token_bytes")[: size - first]
        vocabulary = _vocabulary(((text, rank) for rank, text in ranked), first, splitting, rows)
    vocabulary.added = [AddedToken(at, named.get(at, f"<SPECIAL_{at}>"), special=True) for at in range(first)]
    vocabulary.roles = {_TEKKEN_ROLES[text]: at for at, text in named.items() if text in _TEKKEN_ROLES}
    vocabulary.frame = {"bos": vocabulary.roles["bos"]} if "bos" in vocabulary.roles else {}
    return vocabulary


def _pairs(entries: Any, number: str, text: str) -> list[tuple[int, str]]:
    tokens = (expect(entry, dict, "a token") for entry in expect(entries, list, "a list of tokens"))
    return [(expect(token.get(number), int, number), expect(token.get(text), str, text)) for token in tokens]


def _vocabulary(entries: Iterable[Iterable[Any]], first: int, splitting: str, rows: int) -> Vocabulary:
    """Each entry is a token's bytes in Base64, and its rank. `first` is the id of the rank 0."""
    try:
        vocab = {
            base64.b64decode(text, validate=True).decode("latin-1").translate(BYTE_CHARACTERS): first + int(rank)
            for text, rank in entries
        }
    except ValueError:
        raise DamagedError("an entry is not a token in Base64 with its rank") from None
    tokens, types = tokens_by_id(vocab, rows)
    pairs = merges_for_scores(((text, -index) for text, index in vocab.items()), vocab)
    return Vocabulary(tokens, types, list(map(" ".join, pairs)), splitting)
