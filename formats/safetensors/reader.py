"""Reads a safetensors header, checks that its tensors cover the rest of the file, and tells if it is one rank's."""

import re
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import NamedTuple

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError, Error, UnsupportedError
from weightcast.formats.common.remarks import warning
from weightcast.formats.common.strict_json import parse_object
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.reader import Index, Partial, Reader
from weightcast.formats.core.tensor import DENSE, NO_ATTRIBUTES, Tensor, checked_counts, checked_shape, ensure_size
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.byte_source import ByteSource, ensure_ends_at
from weightcast.formats.io.strides import dense_strides
from weightcast.formats.streaming.storage import Storage
from weightcast.formats.streaming.view import Whole

LENGTH_BYTES = 8
METADATA_KEY = "__metadata__"
# torch's distributed checkpoints put this key into the metadata of each rank's files.
SHARDING_KEY = "DCP_SHARDING_INFO"
# The reference library writes tensors in this order of dtypes, which keeps each one aligned without padding.
_DTYPE_ORDER = (
    "U64 I64 F64 C64 F32 U32 I32 BF16 F16 U16 I16 "
    "F8_E5M2FNUZ F8_E4M3FNUZ F8_E8M0 F8_E4M3 F8_E5M2 I8 U8 F6_E3M2 F6_E2M3 F4 BOOL"
)
DTYPES = {name: DType(name) for name in _DTYPE_ORDER.split()}


SHARDING_KEYS = (SHARDING_KEY, "DCP_VERSION")
RANK_FILE = re.compile(
    r"shard-(?P<rank>[0-9]{1,9})-model-(?P<number>[0-9]{1,9})-of-(?P<count>[0-9]{1,9})\.safetensors$"
)

_WHAT = "one rank's file of a distributed safetensors checkpoint, with only that rank's slice of each tensor"


def saved_corners(index: Index) -> dict[str, tuple[int, ...]] | None:
    """Where each of the file's tensors begins in the whole tensor, or None for an ordinary file."""
    if SHARDING_KEY not in index.metadata:
        return None
    entries, corners = parse_object(index.metadata[SHARDING_KEY].encode(errors="replace"), SHARDING_KEY), {}
    for tensor in index.tensors:
        entry = entries.get(tensor.name)
        offsets = entry.get("saved_offsets") if isinstance(entry, dict) else None
        if not isinstance(offsets, list) or len(offsets) != len(tensor.shape):
            raise DamagedError(f"{SHARDING_KEY} does not give its saved_offsets", tensor=tensor.name)
        corners[tensor.name] = checked_counts(offsets, "saved_offsets")
    return corners


def judged(index: Index, path: str) -> Index:
    """Mark the file as partial if its name or its offsets prove that. Rank 0's offsets are those of a whole model."""
    try:
        corners = saved_corners(index) or {}
    except Error:
        # A tool that renames tensors leaves the metadata behind as it was.
        corners = {}
    if RANK_FILE.search(path) or path.endswith(".distcp") or any(any(corner) for corner in corners.values()):
        return replace(index, partial=Partial(_WHAT))
    doubt = warning(
        "rank-count-unknown",
        "A distributed save wrote this file. If several ranks took part, it may hold only rank 0's slices, so check "
        "its shapes.",
    )
    return replace(index, warnings=[doubt] if corners else [])


class SafetensorsReader(Reader):
    """The Reader for safetensors. The format has no magic number, so it is recognised by its JSON header."""

    def recognises(self, head: bytes) -> bool:
        # The format has no magic. Another format's magic, read as a length, is nearly always far over the limit.
        length = int.from_bytes(head[:LENGTH_BYTES], "little")
        return length <= limits.INDEX_BYTES.most and head[LENGTH_BYTES:].lstrip().startswith(b"{")

    def parse(self, source: ByteSource, offset: int = 0) -> Index:
        """A file of a distributed checkpoint may have other data in front, up to `offset`."""
        length = int.from_bytes(source.read(offset, LENGTH_BYTES), "little")
        limits.INDEX_BYTES.enforce(length)
        header = parse_object(source.read(offset + LENGTH_BYTES, length), "the header")
        metadata = header.pop(METADATA_KEY, None)
        if metadata is None:
            metadata = {}
        if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
            raise DamagedError(f"{METADATA_KEY} must map text to text")
        limits.TENSORS.enforce(len(header))
        tensors, ranges, data_start = [], [], offset + LENGTH_BYTES + length
        for name, entry in header.items():
            try:
                (dtype, shape, strides, size), start, stop = _parse_entry(entry)
                if stop - start != size:
                    ensure_size(Storage(source, 0, stop - start), dtype, prod(shape))
                storage = Storage(source, data_start + start, size)
                tensors.append(Tensor(name, dtype, shape, strides, Whole(storage), DENSE, NO_ATTRIBUTES))
            except Error as error:
                raise error.at(tensor=name) from None
            ranges.append((start, stop, name))
        ensure_ends_at(source, data_start + _covered_bytes(ranges))
        index = Index("safetensors", tensors, metadata)
        return judged(index, source.path) if SHARDING_KEY in metadata else index


class _Form(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    nbytes: int


# A model has many tensors but few forms, which they share.
@lru_cache(maxsize=256)
def _form(dtype: DType, counts: tuple[int, ...]) -> _Form:
    shape = checked_shape(counts)
    if prod(shape) * dtype.bits % 8:
        raise DamagedError(f"its {dtype} values don't fill whole bytes")
    return _Form(dtype, shape, dense_strides(shape), dtype.nbytes(prod(shape)))


def _parse_entry(entry: object) -> tuple[_Form, int, int]:
    if not isinstance(entry, dict) or not isinstance(entry.get("dtype"), str):
        raise DamagedError("its header entry must have dtype, shape and data_offsets")
    dtype = DTYPES.get(entry["dtype"])
    if dtype is None:
        raise UnsupportedError(f"its dtype {quoted(entry['dtype'])} is unknown", "A newer weightcast may know it.")
    form = _form(dtype, checked_counts(entry.get("shape"), "shape"))
    offsets = checked_counts(entry.get("data_offsets"), "data_offsets")
    if len(offsets) != 2 or offsets[0] > offsets[1]:
        raise DamagedError("its data_offsets must be a start and an end, in that order")
    return form, offsets[0], offsets[1]


def _covered_bytes(ranges: list[tuple[int, int, str]]) -> int:
    """Check that the ranges follow one another with no gap or overlap, and return where the last one ends."""
    end, previous = 0, ""
    for start, stop, name in sorted(ranges):
        if start < end:
            raise DamagedError(f"its data_offsets overlap those of {quoted(previous)}", tensor=name)
        if start > end:
            raise DamagedError(
                f"its data_offsets are out of range: they leave a gap of {start - end:,} bytes", tensor=name
            )
        end, previous = stop, name
    return end
