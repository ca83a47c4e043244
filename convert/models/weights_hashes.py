"""Finds hashes of the weights in side files whose names don't give them away, such as a manifest or a model card."""

import re
from collections.abc import Collection
from contextlib import closing

from weightcast.models.side_file_rules import is_tokenizer_file
from weightcast.places.base import Place

_TEXT_FILE = r"[^.]+|.*\.(json|jsonl|txt|md|csv|tsv|ya?ml|toml|xml)"
_LARGEST_BYTES = 1 << 20
# An MD5, SHA-256 or SHA-512. A commit's 40 digits don't count, and neither does a part of a URL.
_DIGEST = rb"(?<![0-9a-fA-F/])(?:[0-9a-fA-F]{32}|[0-9a-fA-F]{64}|[0-9a-fA-F]{128})(?![0-9a-fA-F/])"
_NEAR_BYTES = 200


def holds_hash_of(place: Place, weights: Collection[str]) -> bool:
    """Whether this is a small text file that has a digest near the name of one of the weights files."""
    name = place.split()[1]
    if not weights or is_tokenizer_file(name) or not re.fullmatch(_TEXT_FILE, name):
        return False
    with closing(place.open()) as file:
        text = file.read(0, file.size) if file.size <= _LARGEST_BYTES else b""
    names = [path.rpartition("/")[2].encode(errors="surrogateescape") for path in weights]
    present = [name for name in names if name in text]
    for digest in re.finditer(_DIGEST, text) if present else ():
        around = text[max(0, digest.start() - _NEAR_BYTES) : digest.end() + _NEAR_BYTES]
        if any(name in around for name in present):
            return True
    return False
