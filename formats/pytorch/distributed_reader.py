"""torch.distributed.checkpoint (DCP): a pickled `.metadata` file, and chunks that are each a zip checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass

from weightcast.formats import limits
from weightcast.formats.boxes import dense_strides
from weightcast.formats.dtypes.table import DType
from weightcast.formats.errors import DamagedError, UnsupportedError, located
from weightcast.formats.pytorch import pickles
from weightcast.formats.pytorch.archive import Archive
from weightcast.formats.pytorch.members import mapping_items, members
from weightcast.formats.pytorch.pickles import Call, Dict
from weightcast.formats.pytorch.rebuild import dtype_of, size_of
from weightcast.formats.pytorch.tree import default_key
from weightcast.formats.pytorch.zip_reader import parse_archive
from weightcast.formats.reader import Index, Reader
from weightcast.formats.sources import ByteSource
from weightcast.formats.tensor import Tensor, checked_counts
from weightcast.formats.text import quoted
from weightcast.formats.values.base import Values
from weightcast.formats.values.joined import Chunk, Joined

_Places = dict[tuple[str, tuple[int, ...]], object]


class DistributedReader(Reader):
    def recognises(self, head: bytes) -> bool:
        return head.startswith(b"\x80") and b"torch.distributed." in head[:64] and b"Metadata" in head[:96]

    def parse(self, source: ByteSource) -> Index:
        limits.PICKLE_BYTES.enforce(source.size)
        pickle = pickles.load(source.read(0, source.size))
        metadata = _fields(pickle.root, "state_dict_metadata", "storage_data")
        places = dict(_places(metadata["storage_data"]))
        tensors, other_values = [], []
        for name, description in mapping_items(metadata["state_dict_metadata"]):
            if isinstance(description, Call) and description.name.endswith(".BytesStorageMetadata"):
                other_values.append(name)
                continue
            with located(tensor=name):
                limits.NAME_LENGTH.enforce(len(name))
                tensors.append(_tensor(source, name, description, places))
            limits.TENSORS.enforce(len(tensors))
        paths = dict(mapping_items(metadata.get("planner_data")))
        key = default_key(_top_level(tensor.name, paths.get(tensor.name)) for tensor in tensors)
        return Index("pytorch-dcp", tensors, default_key=key, other_values=other_values, classes=pickle.names)


def _fields(node: object, *required: str) -> dict[str, object]:
    fields = {key: value for key, value, _ in members(node)}
    for name in required:
        if name not in fields:
            raise DamagedError(f"the distributed checkpoint's metadata lacks {name}")
    return fields


def _places(table: object) -> Iterator[tuple[tuple[str, tuple[int, ...]], object]]:
    for key, place in table.pairs() if isinstance(table, Dict) else ():
        fields = _fields(key, "fqn")
        if isinstance(fields["fqn"], str) and fields.get("offset") is not None:
            yield (fields["fqn"], size_of(fields["offset"])), place


def _top_level(name: str, path: object) -> tuple[str, bool]:
    nested = isinstance(path, tuple) and len(path) > 1 and isinstance(path[0], str)
    return (path[0], False) if nested and isinstance(path, tuple) else (name, True)


def _tensor(source: ByteSource, name: str, description: object, places: _Places) -> Tensor:
    fields = _fields(description, "properties", "size", "chunks")
    properties = _fields(fields["properties"])
    dtype, shape = dtype_of(properties.get("dtype", properties.get("0"))), size_of(fields["size"])
    if dtype.bits < 8:
        raise UnsupportedError(f"{dtype} in a distributed checkpoint is not supported", "Save it with torch.save.")
    chunks = []
    for _, node, _ in members(fields["chunks"]):
        chunk = _fields(node, "offsets", "sizes")
        corner, size = size_of(chunk["offsets"]), size_of(chunk["sizes"])
        if 0 not in size:
            if (name, corner) not in places:
                raise DamagedError(f"its chunk at {list(corner)} is stored in no file")
            # Taken out, so that no chunk can be named twice to multiply the work.
            chunks.append(Chunk(corner, size, _stored_chunk(source, places.pop((name, corner)), dtype, size).load))
    return Tensor(name, dtype, shape, dense_strides(shape), Joined(shape, dtype.itemsize, chunks))


@dataclass(frozen=True, slots=True)
class _StoredChunk:
    source: ByteSource
    offset: int
    length: int
    dtype: DType
    shape: tuple[int, ...]

    def load(self) -> Values:
        with located(path=self.source.path):
            tensors = parse_archive(Archive(self.source, self.offset, self.length)).tensors
            if [(tensor.dtype, tensor.shape) for tensor in tensors] != [(self.dtype, self.shape)]:
                raise DamagedError(f"the chunk at byte {self.offset:,} is not the tensor that the metadata describes")
            return tensors[0]._values


def _stored_chunk(source: ByteSource, place: object, dtype: DType, shape: tuple[int, ...]) -> _StoredChunk:
    fields = _fields(place, "relative_path", "offset", "length")
    offset, length = checked_counts([fields["offset"], fields["length"]], "chunk's place")
    if not isinstance(fields["relative_path"], str):
        raise DamagedError("its chunk's file has no name")
    if transforms := [value for _, value, _ in members(fields.get("transform_descriptors"))]:
        raise UnsupportedError(
            f"its chunks are saved through the extension {quoted(transforms[0])}", "Save it without extensions."
        )
    file = source.sibling(fields["relative_path"])
    file.require(offset, length)
    return _StoredChunk(file, offset, length, dtype, shape)
