"""The `.distcp` files of a distributed checkpoint.

Usually each chunk is a zip checkpoint of its own. With safetensors payloads, one safetensors file at the end of the
`.distcp` file holds all of its chunks, and the metadata gives each of them that file's offset.
"""

import re
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from weightcast.formats.common.errors import DamagedError, located
from weightcast.formats.containers.zip import CENTRAL_MAGIC, Archive, Record
from weightcast.formats.core.reader import Index
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.byte_source import ByteSource
from weightcast.formats.ops.passthrough import Deferred
from weightcast.formats.pytorch.zip_reader import parse_archive
from weightcast.formats.safetensors.reader import SafetensorsReader, saved_corners
from weightcast.formats.streaming.values import Values
from weightcast.formats.streaming.view import View

_Counts = tuple[int, ...]

# torch writes only these records after a chunk's data, and neither affects how the data is read.
_LATER_RECORDS = ("/version", "/.data/serialization_id")
_LONGEST_HEAD, _LONGEST_DIRECTORY = 4096, 1024
# Where the CRC and the name lie in an entry of a zip's directory.
_CRC_AT, _NAME_AT, _CRC_BYTES = 16, 46, 4


class _ParsedZip(NamedTuple):
    """A chunk's zip, with all the bytes that decide how it is read. Another that has these bytes needs no parsing."""

    archive: Archive
    data: Record
    view: View
    # The bytes before the data's record, which include the pickle and the byte order.
    head: bytes
    # This matches the directory, whatever the CRCs of the data and the later records are. It captures those.
    directory: re.Pattern[bytes]
    directory_bytes: int

    def view_of_twin(self, source: ByteSource, start: int, stop: int) -> View | None:
        match = self.directory.fullmatch(source.read(stop - self.directory_bytes, self.directory_bytes))
        if match is None or source.read(start, len(self.head)) != self.head:
            return None
        record, view = self.data._replace(crc=int.from_bytes(match[1], "little")), self.view
        storage = self.archive.storage(record, has_crc=bool(view.storage.checks), twin=(source, start))
        return View(storage, view.offset, view.size, view.axes, view.grain)


# The zip that was parsed last, by its chunk's dtype and shape and its own length. A tensor's chunks are mostly alike.
LastChunk = dict[tuple[DType, _Counts, int], _ParsedZip]


class DataFile:
    def __init__(self, source: ByteSource, last_chunk: LastChunk) -> None:
        """All files of a checkpoint share `last_chunk`."""
        self.source = source
        self.last_chunk = last_chunk
        self._payload: tuple[int, dict[tuple[str, _Counts], Tensor]] | None = None

    def safetensors_chunks(self, offset: int) -> dict[tuple[str, _Counts], Tensor]:
        """Each chunk by its name and corner. The header is parsed only once."""
        if self._payload is None:
            index = SafetensorsReader().parse(self.source, offset)
            corners = saved_corners(index) or {}
            chunks = {(each.name, corners[each.name]): each for each in index.tensors if each.name in corners}
            self._payload = offset, chunks
        return self._payload[1] if self._payload[0] == offset else {}


class StoredItem(NamedTuple):
    """Where the metadata says that a chunk, or a value that is not a tensor, lies."""

    file: DataFile
    offset: int
    length: int

    def parse_archive(self) -> Index:
        """Whatever is not itself a tensor is saved as a small checkpoint too, and may still hold some."""
        with located(path=self.file.source.path):
            return parse_archive(Archive(self.file.source, self.offset, self.length))

    def values(self, name: str, dtype: DType, corner: _Counts, shape: _Counts) -> Values:
        size = dtype.nbytes(prod(shape))
        # A zip is longer than the data in it, so a length of exactly that size means safetensors.
        if self.length != size:
            source = self.file.source
            extent = None if source.reads_are_cheap else (source, self.offset, self.offset + self.length)
            return Deferred(size, _ZipChunk(*self, dtype, shape), extent)
        with located(path=self.file.source.path):
            chunk = self.file.safetensors_chunks(self.offset).get((name, corner))
        return self._ensure_described([chunk] if chunk else [], dtype, shape)

    def load_zip(self, dtype: DType, shape: _Counts) -> Values:
        source, last_chunk, kind = self.file.source, self.file.last_chunk, (dtype, shape, self.length)
        with located(path=source.path):
            parsed = last_chunk.get(kind)
            if parsed and (view := parsed.view_of_twin(source, self.offset, self.offset + self.length)):
                return view
            archive = Archive(source, self.offset, self.length)
            values = self._ensure_described(list(parse_archive(archive).tensors), dtype, shape)
            if type(values) is View and (parsed := self._as_parsed(archive, values)):
                last_chunk.clear()
                last_chunk[kind] = parsed
        return values

    def _as_parsed(self, archive: Archive, view: View) -> _ParsedZip | None:
        """None if the zip is not laid out as torch.save does it."""
        records, read = list(archive.records.values()), self.file.source.read
        data = archive.records.get(view.storage.label)
        if data is None or data.header > _LONGEST_HEAD or records != sorted(records):
            return None
        if not all(record.name.endswith(_LATER_RECORDS) for record in records[records.index(data) + 1 :]):
            return None
        size = min(self.length, _LONGEST_DIRECTORY)
        entries = read(self.offset + self.length - size, size).split(CENTRAL_MAGIC)[1:][-len(records) :]
        if len(entries) < len(records):
            return None
        pattern = b""
        for record, rest in zip(records, entries, strict=True):
            entry = CENTRAL_MAGIC + rest
            if not entry.startswith(record.name.encode("utf-8", "surrogateescape"), _NAME_AT):
                return None
            before, after = re.escape(entry[:_CRC_AT]), re.escape(entry[_CRC_AT + _CRC_BYTES :])
            pattern += re.escape(entry) if record.header < data.header else before + b"(....)" + after
        directory_bytes = sum(len(CENTRAL_MAGIC) + len(rest) for rest in entries)
        head = read(self.offset, data.header)
        return _ParsedZip(archive, data, view, head, re.compile(pattern, re.DOTALL), directory_bytes)

    def _ensure_described(self, tensors: list[Tensor], dtype: DType, shape: _Counts) -> Values:
        if [(tensor.dtype, tensor.shape) for tensor in tensors] != [(dtype, shape)]:
            raise DamagedError(
                f"the chunk at byte {self.offset:,} is not the tensor that the metadata describes",
                path=self.file.source.path,
            )
        return tensors[0].values


@dataclass(slots=True)
class _ZipChunk:
    """Loads a chunk when it is called. There is one for every chunk, and a `partial` would take five times the room."""

    file: DataFile
    offset: int
    length: int
    dtype: DType
    shape: _Counts

    def __call__(self) -> Values:
        return StoredItem(self.file, self.offset, self.length).load_zip(self.dtype, self.shape)
