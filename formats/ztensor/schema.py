"""Typed access to a manifest, in which anything may be missing or of the wrong kind."""

import re
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, TypeVar

from weightcast.formats.common.errors import DamagedError
from weightcast.formats.common.wording import quoted
from weightcast.formats.io.checksums import Checksum

_Value = TypeVar("_Value")
_KINDS = {str: "text", int: "a whole number that is not negative", dict: "a map", list: "an array"}
_DIGEST_DIGITS = {"crc32c": 8, "xxh3": 16, "sha256": 64}
_DIGEST = re.compile("[a-z0-9]+:[0-9a-f]+")


def required(mapping: object, key: str, kind: type[_Value]) -> _Value:
    value = optional(mapping, key, kind)
    if value is None:
        raise DamagedError(f"the manifest lacks {quoted(key)}")
    return value


def optional(mapping: object, key: str, kind: type[_Value]) -> _Value | None:
    if not isinstance(mapping, dict):
        raise DamagedError(f"the manifest should have a map with {quoted(key)}, but has {quoted(mapping)}")
    value = mapping.get(key)
    if value is None or (type(value) is kind and not (isinstance(value, int) and value < 0)):
        return value
    raise DamagedError(f"the manifest's {quoted(key)} must be {_KINDS[kind]}")


def text_keyed(mapping: dict[Any, Any] | None, subject: str) -> dict[str, Any]:
    if mapping and not all(isinstance(key, str) for key in mapping):
        raise DamagedError(f"the name of {subject} in the manifest is not text")
    return mapping or {}


def parse_digest(digest: str | None, *, strict: bool) -> tuple[Checksum, ...]:
    """Return the digest as a check. An unknown algorithm gives no check, so its bytes are reported as unchecked."""
    if digest is None:
        return ()
    algorithm, _, number = digest.lower().partition(":")
    number = number.removeprefix("0x")
    digits = _DIGEST_DIGITS.get(algorithm)
    if (strict and not _DIGEST.fullmatch(digest)) or (digits and not re.fullmatch(f"[0-9a-f]{{1,{digits}}}", number)):
        raise DamagedError(f"the digest {quoted(digest)} is malformed")
    return (Checksum(algorithm, int(number, 16)),) if digits else ()


class Blobs:
    """Checks the byte ranges of one file's blobs.

    Each must be aligned and lie between the magic and the footer. Two ranges must be identical or disjoint.
    """

    def __init__(self, alignment: int, first: int, end: int) -> None:
        self._alignment = alignment
        self._first = first
        self._end = end
        self._ranges: dict[tuple[int, int], str] = {}

    def add(self, offset: int, length: int, owner: str) -> None:
        if offset % self._alignment:
            raise DamagedError(f"the offset {offset:,} is not a multiple of {self._alignment}")
        if offset < self._first or offset + length > self._end:
            raise DamagedError(f"the {length:,} bytes at offset {offset:,} are out of range")
        if length:
            self._ranges.setdefault((offset, length), owner)

    def ensure_apart(self) -> None:
        ordered: Iterable[tuple[int, int]] = sorted(self._ranges)
        for earlier, later in pairwise(ordered):
            if later[0] < sum(earlier):
                first, second = quoted(self._ranges[earlier]), quoted(self._ranges[later])
                raise DamagedError(f"the bytes of {first} and {second} overlap")
