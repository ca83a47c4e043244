"""Parses and encodes tokenizer.json without holding all of its merges at once.

Parsed whole, half a million merges take several times the memory of the rest of a conversion. `tokenizers` writes them
last, so what comes before them is parsed first, and they follow in slices. Any other layout is parsed whole.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

from weightcast.formats.common.strict_json import parse_object
from weightcast.models.tokenizers.inputs import expect

_Result = TypeVar("_Result")

_SLICE_BYTES = 1 << 15
_SLICE_MERGES = 1000
_MOST_TRIES = 16
_START = re.compile(rb'"merges"\s*:\s*\[')
_END = re.compile(rb"\]\s*\}\s*\}\s*\Z")
# What may be the comma between two merges. It may also lie inside a text, and then the slice does not parse.
_COMMA = re.compile(rb'"\s*\]\s*(,)\s*\[')
_COMMA_OF_TEXTS = re.compile(rb'"\s*(,)\s*"')
_FIRST_IS_TEXT = re.compile(rb'\s*"')


class _OtherLayoutError(Exception):
    pass


def parse_tokenizer(data: bytearray, digest: Callable[[dict[str, Any], Iterable[list[Any]]], _Result]) -> _Result:
    """Call `digest` with the document and the batches of its merges. It starts again if the slices don't parse."""
    start, end = _START.search(data), _END.search(data, max(0, len(data) - 256))
    if start and end:
        with suppress(_OtherLayoutError):
            return digest(_head(data, start.end()), _slices(data, start.end(), end.start()))
    document = parse_object(bytes(data), "the file", last_key_wins=True)
    model = expect(document.get("model"), dict, "'model'")
    return digest(document, (expect(merges, list, "'merges'") for merges in [model.get("merges")]))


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


def _head(data: bytearray, stop: int) -> dict[str, Any]:
    try:
        document: dict[str, Any] = json.loads(data[:stop] + b"]}}")
    except (ValueError, RecursionError):
        raise _OtherLayoutError from None
    model = document.get("model")
    if next(reversed(document)) != "model" or not isinstance(model, dict) or model.get("merges") != []:
        raise _OtherLayoutError
    return document


def _slices(data: bytearray, start: int, stop: int) -> Iterator[list[Any]]:
    commas = _COMMA_OF_TEXTS if _FIRST_IS_TEXT.match(data, start) else _COMMA
    while start < stop:
        cut = start + _SLICE_BYTES
        for _ in range(_MOST_TRIES):
            comma = commas.search(data, cut, stop)
            cut = comma.start(1) if comma else stop
            with suppress(ValueError, RecursionError):
                batch = json.loads(b"[" + data[start:cut] + b"]")
                break
        else:
            raise _OtherLayoutError
        yield batch
        start = cut + 1
