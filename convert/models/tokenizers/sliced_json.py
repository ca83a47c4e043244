"""Parses and encodes tokenizer.json without holding the whole file, or all of its merges at once.

Parsed whole, a large tokenizer takes several times the memory of the rest of a conversion. `tokenizers` writes the
vocabulary and then the merges last, so both are parsed in slices as the file is read. Any other layout is parsed whole.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import Any, TypeVar

from weightcast.formats.common import limits
from weightcast.formats.io.byte_source import ByteSource
from weightcast.models.tokenizers.inputs import expect, read_object
from weightcast.places.base import Place

_Result = TypeVar("_Result")

_READ_BYTES = 1 << 21
_SLICE_BYTES = 1 << 15
_SLICE_MERGES = 1000
_MOST_TRIES = 16
_VOCAB = re.compile(rb'"vocab"\s*:\s*([{\[])')
_MERGES = re.compile(rb'"merges"\s*:\s*\[')
_END = re.compile(rb"\s*\}\s*\}\s*\Z")
# What may be the comma between two entries. It may also lie inside a text, and then the slice does not parse.
_COMMA = re.compile(rb'[0-9\]]\s*(,)\s*["\[]')
_COMMA_OF_TEXTS = re.compile(rb'"\s*(,)\s*"')
_NOT_SPACE = re.compile(rb"\S")
# This stands in for the vocabulary while the rest is parsed, which shows that the right one was cut out.
_STAND_IN = -1


class _OtherLayoutError(Exception):
    pass


class _Unread:
    """What is left of a file, of which `data` is the start."""

    def __init__(self, file: ByteSource) -> None:
        self._file, self._position, self.data = file, 0, bytearray()

    def search(self, pattern: re.Pattern[bytes], start: int = 0) -> re.Match[bytes] | None:
        """Without a match, `data` is all that is left."""
        while not (found := pattern.search(self.data, start)) and self.read_on():
            pass
        return found

    def read_on(self) -> bool:
        part = bytearray(min(_READ_BYTES, self._file.size - self._position))
        if part:
            self._file.read_into(memoryview(part), self._position)
            self._position += len(part)
            self.data += part
        return bool(part)

    def take(self, length: int) -> bytes:
        taken = bytes(self.data[:length])
        del self.data[:length]
        return taken

    def slices(self, opening: str) -> Iterator[Any]:
        """The entries of the object or list that has just been opened, a few at a time."""
        first = self.search(_NOT_SPACE)
        commas = _COMMA_OF_TEXTS if opening == "[" and first and first[0] == b'"' else _COMMA
        while True:
            cut = _SLICE_BYTES
            for _ in range(_MOST_TRIES):
                comma = self.search(commas, cut)
                cut = comma.start(1) if comma else len(self.data)
                with suppress(ValueError, RecursionError):
                    text = opening + self.data[:cut].decode()
                    entries, end = json.JSONDecoder().raw_decode(text + ("]" if opening == "[" else "}") * bool(comma))
                    break
            else:
                raise _OtherLayoutError
            yield entries
            if end <= len(text):
                self.take(len(text[1:end].encode()))
                return
            self.take(cut + 1)


def parse_tokenizer(place: Place, digest: Callable[[dict[str, Any], Iterable[list[Any]]], _Result]) -> _Result:
    """Call `digest` with the document and the batches of its merges. It starts again if the slices don't parse."""
    with closing(place.open()) as file, suppress(_OtherLayoutError):
        limits.VOCABULARY_BYTES.enforce(file.size)
        return digest(*_in_slices(_Unread(file)))
    document = read_object(place, limits.VOCABULARY_BYTES)
    return digest(document, _listed_merges(document))


def encode_tokenizer(document: dict[str, Any]) -> bytes:
    """The merges, which may be an iterator, must be the last entry of the model, and that the last of the document."""
    # Python's fast encoder can't indent.
    encode = json.JSONEncoder(ensure_ascii=False).encode
    if "merges" not in document["model"]:
        return encode(document).encode()
    head = encode(document | {"model": document["model"] | {"merges": []}}).encode().removesuffix(b"]}}")
    merges = iter(document["model"]["merges"])
    slices = iter(lambda: list(islice(merges, _SLICE_MERGES)), [])
    return b"".join((head, b", ".join(encode(batch)[1:-1].encode() for batch in slices), b"]}}"))


def _in_slices(unread: _Unread) -> tuple[dict[str, Any], Iterable[list[Any]]]:
    if not (start := unread.search(_VOCAB)):
        raise _OtherLayoutError
    opening, head = start[1].decode(), unread.take(start.end())[:-1] + b"%d" % _STAND_IN
    vocab: Any = [] if opening == "[" else {}
    for entries in unread.slices(opening):
        (vocab.extend if opening == "[" else vocab.update)(entries)
    merges = unread.search(_MERGES)
    try:
        document = json.loads(head + (unread.take(merges.end()) + b"]}}" if merges else unread.data))
        model = document["model"]
        if model["vocab"] != _STAND_IN or (merges and (next(reversed(document)), model["merges"]) != ("model", [])):
            raise _OtherLayoutError
    except (ValueError, RecursionError, TypeError, KeyError):
        raise _OtherLayoutError from None
    model["vocab"] = vocab
    return document, _last_merges(unread) if merges else _listed_merges(document)


def _last_merges(unread: _Unread) -> Iterator[list[Any]]:
    yield from unread.slices("[")
    while unread.read_on():
        pass
    if not _END.match(unread.data):
        raise _OtherLayoutError


def _listed_merges(document: dict[str, Any]) -> Iterator[list[Any]]:
    yield expect(document["model"].get("merges"), list, "'merges'")
