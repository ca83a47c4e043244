"""What the Readers of all generations share: finding a manifest, its fields of any kind, and each object's Tensor."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple, TypeVar

from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import listed, quoted
from weightcast.formats.core.tensor import DENSE, NO_ATTRIBUTES, Layout, Tensor, ensure_size
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.byte_source import CUT_SHORT_REMEDY, ByteSource, trailing_bytes
from weightcast.formats.io.checksums import Checksum
from weightcast.formats.io.strides import dense_strides
from weightcast.formats.streaming.storage import Storage
from weightcast.formats.streaming.values import Unreadable, Values
from weightcast.formats.streaming.view import Whole

_SEARCH_BYTES = 1 << 16


def explain_lost_footer(source: ByteSource, magic: bytes) -> DamagedError:
    """Either the file is truncated, or extra bytes follow the real footer."""
    start = max(len(magic), source.size - _SEARCH_BYTES)
    position = source.read(start, source.size - start).rfind(magic)
    if position >= 0 and start + position + len(magic) < source.size:
        return trailing_bytes(source, start + position + len(magic))
    return DamagedError(
        f"the file is truncated or its end is damaged: there is no footer after its {source.size:,} bytes, "
        "so the number of missing bytes is unknown",
        CUT_SHORT_REMEDY,
    )


_Value = TypeVar("_Value")
_KINDS = {str: "text", int: "a whole number that is not negative", dict: "a map", list: "an array", bytes: "bytes"}
_DIGEST_DIGITS = {"crc32c": 8, "xxh3": 16, "sha256": 64}
_DIGEST = re.compile("[a-z0-9]+:[0-9a-f]+")


def required(mapping: object, key: str, kind: type[_Value]) -> _Value:
    """Anything in a manifest may be missing or of the wrong kind."""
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
        for earlier, later in pairwise(sorted(self._ranges)):
            if later[0] < sum(earlier):
                first, second = quoted(self._ranges[earlier]), quoted(self._ranges[later])
                raise DamagedError(f"the bytes of {first} and {second} overlap")


_CSR_PARTS = {"values", "indices", "indptr"}
_COO_PARTS = {"values", "coords"}
_PARTS = {
    DENSE: {"data"},
    "sparse_csr": _CSR_PARTS,
    "sparse_coo": _COO_PARTS,
    "zt.sparse_csr/1": _CSR_PARTS,
    "zt.sparse_coo/1": _COO_PARTS,
}


class ObjectPart(NamedTuple):
    """One blob of an object, such as its dense data or its sparse indices."""

    # This is None if the type is unknown.
    dtype: DType | None
    storage: Storage
    # This names whatever weightcast can't interpret about the part, such as "encoding 'x.z/1'".
    unknown: str | None = None

    def flat(self) -> Tensor:
        dtype = self.dtype or DType.U8
        return Tensor.contiguous("", dtype, (self.storage.size // dtype.itemsize,), self.storage)


def build_tensor(
    name: str, shape: tuple[int, ...], layout: str, parts: Mapping[str, ObjectPart], attributes: Mapping[str, Any]
) -> Tensor:
    if layout in _PARTS and parts.keys() != _PARTS[layout]:
        raise DamagedError(
            f"a {layout} object needs the parts {listed(sorted(_PARTS[layout]))}, but it has {listed([*parts])}"
        )
    dtype = parts["data" if layout == DENSE else "values"].dtype if layout in _PARTS else None
    unknown = next((part.unknown for part in parts.values() if part.unknown), None)
    if layout not in _PARTS:
        unknown = f"layout {quoted(layout)}"
    elif layout != DENSE and dtype is DType.F4:
        unknown = "sparse F4 layout"
    values: Values
    if unknown or dtype is None:
        refusal = UnsupportedError(f"weightcast can't interpret its {unknown}", "Leave it out with --exclude.")
        values = Unreadable(refusal, tuple(part.storage for part in parts.values()))
    elif layout == DENSE:
        ensure_size(parts["data"].storage, dtype, prod(shape))
        values = Whole(parts["data"].storage)
    else:
        values = _sparse(shape, parts, strict=layout.startswith("zt."))
        layout = Layout(layout, "Densified")
    return Tensor(name, dtype, shape, dense_strides(shape), values, layout, attributes or NO_ATTRIBUTES)


def _sparse(shape: tuple[int, ...], parts: Mapping[str, ObjectPart], *, strict: bool) -> Values:
    from weightcast.formats.core.sparse import Compressed, Coordinates, Pattern, Sparse

    index_types = {part.dtype for role, part in parts.items() if role != "values"}
    if strict and index_types not in ({DType.U32}, {DType.U64}):
        raise DamagedError("its sparse indices must all be u32 or all be u64")
    values = parts["values"].flat()
    pattern: Pattern
    if "coords" in parts and shape:
        pattern = Coordinates(shape, parts["coords"].flat(), len(shape), values.size)
    elif "indptr" in parts and len(shape) == 2:
        pattern = Compressed(shape, parts["indptr"].flat(), parts["indices"].flat(), ascending=strict)
    else:
        raise DamagedError(f"its sparse layout can't have {len(shape)} dimensions")
    return Sparse(pattern, values, duplicates_add_up=not strict)


def with_ties(tensors: list[Tensor], groups: object) -> list[Tensor]:
    """Make the tensors of each recorded group share their values, and put them in the recorded order.

    A group whose tensors are not stored in the same bytes is out of date, and is ignored.
    """
    places = {tensor.name: place for place, tensor in enumerate(tensors)}
    tied = list(tensors)
    for group in groups if isinstance(groups, list) else ():
        names = [name for name in group if isinstance(name, str)] if isinstance(group, list) else []
        members = [places.pop(name) for name in names if name in places]
        if len({_stored_as(tensors[place]) for place in members}) == 1:
            for place, member in zip(sorted(members), members, strict=True):
                tied[place] = replace(tensors[member], values=tensors[members[0]].values)
    return tied


def _stored_as(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.layout, *tensor.values.find_storages()
