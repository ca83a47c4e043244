"""Writes a delta, and reads its index.

zTensor aligns each blob to 4,096 bytes, which is more than most tensors of a delta take. So the file has one object,
with all frames in one blob and its own index in an attribute. No other reader can take that object for a tensor.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import xxhash

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError, UnsupportedError, located
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.reader import Index
from weightcast.formats.core.tensor import DENSE, NO_ATTRIBUTES, Tensor, checked_shape, stored_type
from weightcast.formats.core.writer import Compression, Sink
from weightcast.formats.dtypes.blocks import TYPES, BlockType
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.strides import dense_strides
from weightcast.formats.streaming.cursor import Work
from weightcast.formats.streaming.storage import Storage
from weightcast.formats.streaming.values import Values
from weightcast.formats.ztensor import cbor, delta, rules
from weightcast.formats.ztensor.delta import FRAME_BYTES, ROW, BaseFrames, BesideBase, Link, Rebuilt
from weightcast.formats.ztensor.encodings import decompress_exactly
from weightcast.formats.ztensor.manifest import optional, required, text_keyed
from weightcast.formats.ztensor.rules import DELTA
from weightcast.formats.ztensor.writer import Generation2Writer

_BLOCK_TYPES = frozenset(kind for kind in TYPES.values() if isinstance(kind, BlockType))
_INDEX_LEVEL = 9
# Decoding takes many times an index's size in memory, so a small file must not have a large one.
_INDEX_INFLATION = limits.Limit("the ratio of a delta's large index to the size of the delta", 100)
_SMALL_DELTA_BYTES = 20_000


def _type_name(kind: DType | BlockType) -> str:
    return f"gguf.{kind}" if isinstance(kind, BlockType) else str(kind)


_TYPES: dict[str, DType | BlockType] = {_type_name(kind): kind for kind in (*DType, *_BLOCK_TYPES)}


class Base(NamedTuple):
    """The base's tensor for one that is written. The two have the same type and size."""

    name: str
    values: Values


class _Frame(NamedTuple):
    stored: bytes
    before: int
    after: int


class _Segment(Storage):
    """One tensor's stored frames. It needs no checks of its own, since each frame is checked as it is rebuilt."""

    __slots__ = ()
    checksum = "xxh3"


class DeltaWriter(Generation2Writer):
    """Stores each tensor that has an entry in `bases` as its difference from that, and any other whole."""

    dtypes = frozenset(DType)
    block_types = _BLOCK_TYPES
    index_first = True

    def __init__(
        self,
        metadata: Mapping[str, Any],
        compression: Compression | None = None,
        bases: Mapping[str, Base] | None = None,
    ) -> None:
        super().__init__(metadata)
        self._bases = bases or {}

    def check(self, tensor: Tensor) -> None:
        super().check(tensor)
        limits.DECODED_BYTES.enforce_on_output(tensor.nbytes, "Leave it out with --exclude.")

    def arrange(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        self._tensors = tensors
        return [
            replace(tensor, values=BesideBase(tensor.values, self._bases[tensor.name].values))
            if tensor.name in self._bases and tensor.tied_to is None
            else tensor
            for tensor in tensors
        ]

    def expected_size(self, tensors: Sequence[Tensor]) -> None:
        return None

    def start(self, sink: Sink) -> None:
        super().start(sink)
        self._stored: dict[str, dict[str, object]] = {}
        self._frames_offset = self.align()
        self._digest = xxhash.xxh3_64()

    def frame_bytes(self, tensor: Tensor) -> int:
        return FRAME_BYTES

    def prepare(self, tensor: Tensor, data: memoryview, work: Work) -> Any:
        from weightcast.formats.ztensor.delta_frames import encode

        base = work.tool(BaseFrames).pop() if tensor.name in self._bases else None
        before, after = 0 if base is None else xxhash.xxh3_64_intdigest(base), xxhash.xxh3_64_intdigest(data)
        return _Frame(encode(data, base, stored_type(tensor), work), before, after)

    def begin(self, tensor: Tensor) -> None:
        self._offset = self.sink.size
        self._rows: list[tuple[int, int, int]] = []

    def write(self, tensor: Tensor, data: memoryview, prepared: Any) -> None:
        self._rows.append((len(prepared.stored), prepared.before, prepared.after))
        self._append(prepared.stored)

    def end(self, tensor: Tensor) -> None:
        self._append(b"".join(ROW.pack(*row) for row in self._rows))
        entry = self._stored[tensor.name] = {
            "type": _type_name(stored_type(tensor)),
            "shape": tensor.shape,
            "length": self.sink.size - self._offset,
            "digest": delta.digest_of_frames(row[2] for row in self._rows),
        }
        if base := self._bases.get(tensor.name):
            entry["base_digest"] = delta.digest_of_frames(row[1] for row in self._rows)
            if base.name != tensor.name:
                entry["base_name"] = base.name

    def _append(self, data: bytes) -> None:
        self._digest.update(data)
        self.sink.write(data)

    def finish(self) -> None:
        import zstandard

        blob = [self._frames_offset, self.sink.size - self._frames_offset]
        parts = {"frames": {"dtype": "u8", "blob": blob, "digest": f"xxh3:{self._digest.hexdigest()}"}}
        index = cbor.encode([self._entry(tensor) for tensor in self._tensors])
        limits.INDEX_BYTES.enforce_on_output(len(index), limits.FEWER_TENSORS)
        packed = zstandard.compress(index, _INDEX_LEVEL)
        _INDEX_INFLATION.enforce_on_output(_inflation(len(index), len(packed) + blob[1]), limits.FEWER_TENSORS)
        attributes = {"index": packed, "index_length": len(index)}
        self.write_manifest({DELTA: {"shape": [], "layout": DELTA, "attributes": attributes, "parts": parts}}, [])

    def _entry(self, tensor: Tensor) -> dict[str, object]:
        entry = self._stored[tensor.name] if tensor.tied_to is None else {"tied_to": tensor.tied_to}
        attributes = self._held_attributes(tensor)
        return {"name": tensor.name, **entry, **({"attributes": attributes} if attributes else {})}


def _inflation(index_length: int, stored_bytes: int) -> int:
    return index_length // max(stored_bytes, _SMALL_DELTA_BYTES)


def read_delta(frames: Storage, attributes: Mapping[str, Any], metadata: Mapping[str, Any]) -> Index:
    """List the tensors of a delta, from the part and the attributes of its one object."""
    length = required(attributes, "index_length", int)
    limits.INDEX_BYTES.enforce(length)
    packed = required(attributes, "index", bytes)
    _INDEX_INFLATION.enforce(_inflation(length, len(packed) + frames.size))
    index = decompress_exactly(memoryview(packed), length, Work())
    entries = cbor.decode(index, deterministic=True)
    if not isinstance(entries, list):
        raise DamagedError("the delta's index is not an array")
    limits.TENSORS.enforce(len(entries))
    tensors: dict[str, Tensor] = {}
    offset = frames.find_offset()
    for entry in entries:
        if optional(entry, "tied_to", str) is None:
            with located(tensor=(name := required(entry, "name", str))):
                storage = _Segment(frames.source, offset, required(entry, "length", int))
                tensors[name] = _tensor(name, entry, storage)
            offset += storage.size
    if offset != frames.find_offset() + frames.size:
        raise DamagedError("the lengths of the delta's tensors don't add up to that of its frames")
    listed = {tensor.name: tensor for tensor in (_named(entry, tensors) for entry in entries)}
    if len(listed) != len(entries):
        raise DamagedError("the delta's index lists a name twice")
    return Index(delta.FORMAT, list(listed.values()), metadata, other_storages=[frames])


def _tensor(name: str, entry: object, storage: Storage) -> Tensor:
    type_name, shape = required(entry, "type", str), checked_shape(required(entry, "shape", list))
    if type_name not in _TYPES:
        raise UnsupportedError(f"its type {quoted(type_name)} is unknown", "A newer weightcast may know it.")
    kind = _TYPES[type_name]
    dtype, block_type = (None, kind) if isinstance(kind, BlockType) else (kind, None)
    if block_type and (not shape or shape[-1] % block_type.values):
        raise DamagedError(f"its rows are not whole {block_type} blocks")
    size = prod(shape) // kind.values * kind.nbytes if isinstance(kind, BlockType) else kind.nbytes(prod(shape))
    limits.DECODED_BYTES.enforce(size)
    if storage.size < delta.table_bytes(size):
        raise DamagedError(f"{storage.size:,} stored bytes can't hold the {size:,} that the index declares")
    digests = required(entry, "digest", int), optional(entry, "base_digest", int)
    # The links of a long chain then share one string.
    base_name = sys.intern(optional(entry, "base_name", str) or name)
    values = Rebuilt(size, kind, (Link(storage, *digests, base_name),))
    return Tensor(name, dtype, shape, dense_strides(shape), values, DENSE, block_type=block_type)


def _named(entry: object, stored: Mapping[str, Tensor]) -> Tensor:
    """An entry's tensor, with its attributes. A tied one shares the values of the one that is stored."""
    name = required(entry, "name", str)
    owner = optional(entry, "tied_to", str) or name
    if not rules.is_valid_name(name) or owner not in stored:
        raise DamagedError("its name is not allowed, or it is tied to a tensor that is not stored", tensor=name)
    attributes = text_keyed(optional(entry, "attributes", dict), "an attribute")
    if name == owner and not attributes:
        return stored[name]
    return replace(stored[owner], name=name, attributes=attributes or NO_ATTRIBUTES)
