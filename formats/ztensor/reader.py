"""Reads generation 2 and its shards, enforcing every rule that its specification sets for opening a file."""

import os
import re
from math import prod
from typing import Any

import xxhash

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError, UnsupportedError, located
from weightcast.formats.common.remarks import note
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.reader import Index, MagicReader
from weightcast.formats.core.tensor import DENSE, Tensor, checked_counts, checked_shape
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.byte_source import ByteSource, WindowSource, ensure_ends_at
from weightcast.formats.io.checksums import Check
from weightcast.formats.streaming.decompress import ZSTD_RATIO, ensure_plausible
from weightcast.formats.streaming.storage import Storage
from weightcast.formats.ztensor import cbor, manifest, rules
from weightcast.formats.ztensor.encodings import DECODERS
from weightcast.formats.ztensor.manifest import Blobs, ObjectPart, optional, required, text_keyed
from weightcast.formats.ztensor.rules import FOOTER_2, LOGICAL, LONGEST_NAME, NUMERIC

_NAME = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9._-]{0,63}")


class Shard(WindowSource):
    """One shard file. It is opened only when it is first read, so a root file can be listed without its shards."""

    def __init__(self, root: ByteSource, name: str, entry: object) -> None:
        if not _NAME.fullmatch(name):
            raise DamagedError(f"the shard name {quoted(name)} is not allowed")
        stem, suffix = os.path.splitext(os.path.basename(root.path))
        self._root = root
        self._start = 0
        self._opened: ByteSource | None = None
        self._file_name = f"{stem}-{name}{suffix}"
        self.path = os.path.join(os.path.dirname(root.path), self._file_name)
        self.size = required(entry, "size", int)
        self.reads_are_cheap = root.reads_are_cheap
        if self.size < len(rules.MAGIC_2) + FOOTER_2.size:
            raise DamagedError(f"the shard {quoted(name)} is declared smaller than any zTensor file")
        checks = manifest.parse_digest(required(entry, "digest", str), strict=True)
        self.whole = Storage(self, 0, self.size, checks=checks, label=self._file_name)

    @property
    def _source(self) -> ByteSource:
        # `cached_property` would hold a lock here in Python 3.11, which a forked child could never take.
        file = self._opened or self._root.sibling(self._file_name)
        ensure_ends_at(file, self.size)
        self._opened = file
        return file


_FORMAT = "ztensor"


class Generation2Reader(MagicReader):
    """The Reader for zTensor generation 2."""

    def parse(self, source: ByteSource) -> Index:
        source.require(len(rules.MAGIC_2), FOOTER_2.size)
        footer = source.read(source.size - FOOTER_2.size, FOOTER_2.size)
        offset, length, digest, version, _, magic = FOOTER_2.unpack(footer)
        if magic != rules.MAGIC_2:
            raise manifest.explain_lost_footer(source, rules.MAGIC_2)
        if version != 2:
            raise UnsupportedError(f"zTensor generation {version} is unknown", "A newer weightcast may know it.")
        if not length:
            if offset or digest:
                raise DamagedError("the footer gives the manifest an offset or a checksum, but a length of zero")
            remark = note("data-shard", "This is a data shard. Its tensors are listed by its root file.")
            return Index(_FORMAT, [], notes=[remark])
        limits.INDEX_BYTES.enforce(length)
        parser = _ManifestParser(source)
        parser.blobs[None].add(offset, length, "the manifest")
        data = source.read(offset, length)
        if xxhash.xxh3_64_intdigest(data) != digest:
            raise DamagedError("the manifest fails its check: XXH3 checksum mismatch")
        return parser.parse(cbor.decode(data, deterministic=True))


class _ManifestParser:
    """Turns a decoded manifest into an Index. `blobs` has an entry for each shard, and None for the root file."""

    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self._shards: dict[str, Shard] = {}
        self._storages: dict[tuple[object, ...], Storage] = {}
        self.blobs: dict[str | None, Blobs] = {None: _blobs_of(source)}

    def parse(self, root: object) -> Index:
        for name, entry in text_keyed(optional(root, "shards", dict), "a shard").items():
            self._shards[name] = Shard(self._source, name, entry)
            self.blobs[name] = _blobs_of(self._shards[name])
        metadata = _with_valid_names(optional(root, "attributes", dict), "an attribute")
        objects = _with_valid_names(required(root, "objects", dict), "an object")
        limits.TENSORS.enforce(len(objects))
        tensors = []
        for name, entry in objects.items():
            with located(tensor=name):
                tensors.append(self._object(name, entry))
        for blobs in self.blobs.values():
            blobs.ensure_apart()
        # The manifest is sorted by name, so the order of writing is taken from where the data lies.
        tensors.sort(key=lambda tensor: (tensor.values.find_storages()[0].find_offset(), tensor.nbytes > 0))
        tensors = manifest.with_ties(tensors, metadata.pop(rules.TIES, None))
        if any(tensor.layout == rules.DELTA for tensor in tensors):
            return self._delta(objects, metadata)
        return Index(_FORMAT, tensors, metadata, other_storages=[shard.whole for shard in self._shards.values()])

    def _delta(self, objects: dict[str, Any], metadata: dict[str, Any]) -> Index:
        from weightcast.formats.ztensor.delta_file import read_delta

        (name, entry), *others = objects.items()
        if others or self._shards or entry["parts"].keys() != {"frames"} or "encoding" in entry["parts"]["frames"]:
            raise DamagedError("a delta must be the only object of its file, with one raw part and no shards")
        frames = self._part(name, entry["parts"]["frames"], odd_count=False).storage
        return read_delta(frames, required(entry, "attributes", dict), metadata)

    def _object(self, name: str, entry: object) -> Tensor:
        shape, layout = checked_shape(required(entry, "shape", list)), required(entry, "layout", str)
        odd_count = layout == DENSE and prod(shape) % 2 == 1
        entries = _with_valid_names(required(entry, "parts", dict), "a part")
        if not entries:
            raise DamagedError("it has no parts")
        parts = {role: self._part(name, part, odd_count) for role, part in entries.items()}
        return manifest.build_tensor(
            name, shape, layout, parts, _with_valid_names(optional(entry, "attributes", dict), "an attribute")
        )

    def _part(self, owner: str, entry: object, odd_count: bool) -> ObjectPart:
        dtype, unknown = _element_type(required(entry, "dtype", str), optional(entry, "type", str))
        blob = checked_counts(required(entry, "blob", list), "blob")
        if len(blob) != 2:
            raise DamagedError("its blob must be an offset and a length")
        shard = optional(entry, "shard", str)
        if shard not in self.blobs:
            raise DamagedError(f"its shard {quoted(shard)} is not declared")
        self.blobs[shard].add(blob[0], blob[1], owner)
        encoding, size = optional(entry, "encoding", str), optional(entry, "decoded_length", int)
        if (encoding is None) != (size is None):
            raise DamagedError("it must have both encoding and decoded_length, or neither")
        digests = manifest.parse_digest(optional(entry, "digest", str), strict=True)
        checks: tuple[Check, ...] = digests
        if dtype is DType.BOOL or (dtype is DType.F4 and odd_count):
            checks += (rules.BoolRule if dtype is DType.BOOL else rules.SpareNibbleRule,)
        if encoding in DECODERS:
            ensure_plausible(size or 0, blob[1], ZSTD_RATIO)
        elif encoding is not None:
            unknown, checks = f"encoding {quoted(encoding)}", ()
        key = shard, blob, encoding, size, checks
        if key not in self._storages:
            self._storages[key] = Storage(
                self._source if shard is None else self._shards[shard],
                blob[0],
                size if encoding in DECODERS and size is not None else blob[1],
                checks=checks,
                decoder=DECODERS.get(encoding or ""),
                stored_size=blob[1],
                envelope=None if shard is None or digests else self._shards[shard].whole,
            )
        return ObjectPart(dtype, self._storages[key], unknown)


def _blobs_of(source: ByteSource) -> Blobs:
    return Blobs(rules.ALIGNMENT_2, rules.ALIGNMENT_2, source.size - FOOTER_2.size)


def _with_valid_names(mapping: dict[Any, Any] | None, subject: str) -> dict[str, Any]:
    for name in mapping or ():
        if not rules.is_valid_name(name):
            raise DamagedError(f"the name {quoted(name)} of {subject} must have 1 to {LONGEST_NAME} bytes and no NUL")
    return mapping or {}


def _element_type(stored: str, logical: str | None) -> tuple[DType | None, str | None]:
    """Return the dtype and None, or else None and a description of the type that is unknown."""
    if stored not in NUMERIC:
        raise DamagedError(f"its dtype {quoted(stored)} is not a zTensor dtype")
    if logical is None:
        return NUMERIC[stored], None
    if logical not in LOGICAL:
        return None, f"type {quoted(logical)}"
    dtype, carrier = LOGICAL[logical]
    if stored != carrier:
        raise DamagedError(f"its type {logical} must have the dtype {carrier}, not {stored}")
    return dtype, None
