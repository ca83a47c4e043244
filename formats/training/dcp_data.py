"""The `.distcp` files of a distributed checkpoint.

Usually each chunk is a zip checkpoint of its own. With safetensors payloads, one safetensors file at the end of the
`.distcp` file holds all of its chunks, and the metadata gives each of them that file's offset.
"""

from dataclasses import replace
from math import prod
from typing import NamedTuple

from weightcast.formats.common.errors import DamagedError, located
from weightcast.formats.containers.zip import Archive, Record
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
_LONGEST_HEAD = 4096


class _ZipLayout(NamedTuple):
    """Everything that decides how a chunk's zip is read. It leaves out only the data and the later records' CRCs."""

    dtype: DType
    shape: _Counts
    # The bytes before the data's record, which include the pickle and the byte order.
    head: bytes
    records: tuple[Record, ...]


# The chunk whose zip was parsed last. A tensor's chunks mostly have one layout, so one parse serves them all.
LastChunk = dict[_ZipLayout, View]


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
            extent = self.file.source, self.offset, self.offset + self.length
            return Deferred(size, _ZipChunk(self, dtype, shape), extent)
        with located(path=self.file.source.path):
            chunk = self.file.safetensors_chunks(self.offset).get((name, corner))
        return self._ensure_described([chunk] if chunk else [], dtype, shape)

    def load_zip(self, dtype: DType, shape: _Counts) -> Values:
        with located(path=self.file.source.path):
            archive = Archive(self.file.source, self.offset, self.length)
            data = next((record for name, record in archive.records.items() if name.endswith("/data/0")), None)
            layout = self._layout(archive, data, dtype, shape) if data else None
            if data and layout and (view := self.file.last_chunk.get(layout)):
                return replace(view, storage=archive.storage(data, has_crc=bool(view.storage.checks)))
            values = self._ensure_described(list(parse_archive(archive).tensors), dtype, shape)
        if data and layout and type(values) is View and values.storage.label == data.name:
            self.file.last_chunk.clear()
            self.file.last_chunk[layout] = values
        return values

    def _layout(self, archive: Archive, data: Record, dtype: DType, shape: _Counts) -> _ZipLayout | None:
        """None if the zip is not laid out as torch.save does it."""
        records = archive.records.values()
        later = (record for record in records if record.header > data.header)
        if data.header > _LONGEST_HEAD or not all(record.name.endswith(_LATER_RECORDS) for record in later):
            return None
        listed = tuple(record if record.header < data.header else record._replace(crc=0) for record in records)
        return _ZipLayout(dtype, shape, self.file.source.read(self.offset, data.header), listed)

    def _ensure_described(self, tensors: list[Tensor], dtype: DType, shape: _Counts) -> Values:
        if [(tensor.dtype, tensor.shape) for tensor in tensors] != [(dtype, shape)]:
            raise DamagedError(
                f"the chunk at byte {self.offset:,} is not the tensor that the metadata describes",
                path=self.file.source.path,
            )
        return tensors[0].values


class _ZipChunk(NamedTuple):
    """Loads a chunk when it is called. There is one for every chunk, and a `partial` would take four times the room."""

    item: StoredItem
    dtype: DType
    shape: _Counts

    def __call__(self) -> Values:
        return self.item.load_zip(self.dtype, self.shape)
