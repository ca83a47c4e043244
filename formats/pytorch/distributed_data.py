"""The `.distcp` files of a distributed checkpoint.

Usually each chunk is a zip checkpoint of its own. With safetensors payloads, one safetensors file at the end of the
`.distcp` file holds all of its chunks, and the metadata gives each of them that file's offset.
"""

from functools import partial
from math import prod
from typing import NamedTuple

from weightcast.formats.common.errors import DamagedError, located
from weightcast.formats.containers.zip import Archive
from weightcast.formats.core.reader import Index
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.core.values import Values
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.byte_source import ByteSource
from weightcast.formats.ops.deferred import Deferred
from weightcast.formats.pytorch.zip_reader import parse_archive
from weightcast.formats.safetensors.reader import SafetensorsReader
from weightcast.formats.safetensors.sharding import saved_corners

_Counts = tuple[int, ...]


class DataFile:
    def __init__(self, source: ByteSource) -> None:
        self.source = source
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
            return Deferred(size, partial(self._load_zip, dtype, shape))
        with located(path=self.file.source.path):
            chunk = self.file.safetensors_chunks(self.offset).get((name, corner))
        return self._ensure_described([chunk] if chunk else [], dtype, shape)

    def _load_zip(self, dtype: DType, shape: _Counts) -> Values:
        return self._ensure_described(list(self.parse_archive().tensors), dtype, shape)

    def _ensure_described(self, tensors: list[Tensor], dtype: DType, shape: _Counts) -> Values:
        if [(tensor.dtype, tensor.shape) for tensor in tensors] != [(dtype, shape)]:
            raise DamagedError(
                f"the chunk at byte {self.offset:,} is not the tensor that the metadata describes",
                path=self.file.source.path,
            )
        return tensors[0].values
