"""torch.distributed.checkpoint (DCP): a pickled `.metadata` file, and chunks that are each a zip checkpoint."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError, UnsupportedError, located
from weightcast.formats.common.wording import quoted
from weightcast.formats.containers.zip import Archive
from weightcast.formats.core.reader import Index, Reader
from weightcast.formats.core.storage import Storage
from weightcast.formats.core.tensor import BARE_NAME, Tensor, checked_counts, listed_as
from weightcast.formats.core.values import Unreadable, Values
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.byte_source import ByteSource
from weightcast.formats.io.strides import dense_strides
from weightcast.formats.ops.concat import Part, concat
from weightcast.formats.ops.deferred import Deferred
from weightcast.formats.pytorch import unpickler
from weightcast.formats.pytorch.call_arguments import dtype_of, size_of
from weightcast.formats.pytorch.keys import key_text
from weightcast.formats.pytorch.members import mapping_items, members
from weightcast.formats.pytorch.tree import DEEPEST_CONTAINER, default_key
from weightcast.formats.pytorch.unpickler import Call, Dict
from weightcast.formats.pytorch.zip_reader import parse_archive

# A name, and the corner of one of its chunks if it is a tensor.
_Key = tuple[str, tuple[int, ...] | None]
_Places = dict[_Key, object]


class DistributedReader(Reader):
    def recognises(self, head: bytes) -> bool:
        return head.startswith(b"\x80") and b"torch.distributed." in head[:64] and b"Metadata" in head[:96]

    def parse(self, source: ByteSource) -> Index:
        limits.PICKLE_BYTES.enforce(source.size)
        pickle = unpickler.load(source.read(0, source.size))
        metadata = _fields(pickle.root, "state_dict_metadata", "storage_data")
        places = dict(_places(metadata["storage_data"]))
        paths = dict(mapping_items(metadata.get("planner_data")))
        tensors: list[Tensor] = []
        other_storages: list[Storage] = []
        other_values, top_level = [], []
        for name, description in mapping_items(metadata["state_dict_metadata"]):
            with located(tensor=name):
                limits.NAME_LENGTH.enforce(len(name))
                if isinstance(description, Call) and description.name.endswith(".BytesStorageMetadata"):
                    item = _pickled_item(source, places.pop((name, None), None))
                    found = [
                        listed_as(each, f"{name}.{each.name}".removesuffix(f".{BARE_NAME}")) for each in item.tensors
                    ]
                    other_storages += item.other_storages
                else:
                    found = [_tensor(source, name, description, places)]
            if found:
                tensors += found
                top_level.append(_top_level(name, paths.get(name), found[0].name == name))
            else:
                other_values.append(name)
            limits.TENSORS.enforce(len(tensors))
        return Index(
            "pytorch-dcp",
            tensors,
            default_key=default_key(top_level),
            other_storages=other_storages,
            other_values=other_values,
            containers=_containers(paths.values()),
            classes=pickle.names,
        )


def _pickled_item(source: ByteSource, place: object) -> Index:
    """Whatever is not itself a tensor is saved as a small checkpoint, and may still hold some."""
    file, offset, length = _stored_range(source, place)
    with located(path=file.path):
        return parse_archive(Archive(file, offset, length))


def _fields(node: object, *required: str) -> dict[str, object]:
    fields = {key: value for key, value, _ in members(node)}
    for name in required:
        if name not in fields:
            raise DamagedError(f"the distributed checkpoint's metadata lacks {name}")
    return fields


def _places(table: object) -> Iterator[tuple[_Key, object]]:
    for key, place in table.pairs() if isinstance(table, Dict) else ():
        fields = _fields(key, "fqn")
        if isinstance(fields["fqn"], str):
            yield (fields["fqn"], None if fields.get("offset") is None else size_of(fields["offset"])), place


def _containers(paths: Iterable[object]) -> list[str]:
    """Each path has the keys that lead to one item."""
    outer = (path[:-1][:DEEPEST_CONTAINER] for path in paths if isinstance(path, tuple))
    texts = dict.fromkeys(tuple(key_text(key, 0) for key in keys) for keys in outer)
    return list(dict.fromkeys(".".join(keys[: depth + 1]) for keys in texts for depth in range(len(keys))))


def _top_level(name: str, path: object, is_tensor: bool) -> tuple[str, bool]:
    if isinstance(path, tuple) and len(path) > 1 and isinstance(path[0], str):
        return path[0], False
    return name, is_tensor


def _tensor(source: ByteSource, name: str, description: object, places: _Places) -> Tensor:
    fields = _fields(description, "properties", "size", "chunks")
    properties = _fields(fields["properties"])
    dtype, shape = dtype_of(properties.get("dtype", properties.get("0"))), size_of(fields["size"])
    if dtype.bits < 8:
        refusal = UnsupportedError(
            f"{dtype} in a distributed checkpoint is not supported", "Save it with torch.save, or use --exclude."
        )
        return Tensor(name, dtype, shape, dense_strides(shape), Unreadable(refusal))
    chunks = []
    for _, node, _ in members(fields["chunks"]):
        chunk = _fields(node, "offsets", "sizes")
        corner, size = size_of(chunk["offsets"]), size_of(chunk["sizes"])
        if 0 not in size:
            if (name, corner) not in places:
                raise DamagedError(f"its chunk at {list(corner)} is stored in no file")
            # Taken out, so that no chunk can be named twice to multiply the work.
            stored = _StoredChunk(*_stored_range(source, places.pop((name, corner))), dtype, size)
            chunks.append(Part(corner, size, Deferred(dtype.nbytes(prod(size)), stored.load)))
    return Tensor(name, dtype, shape, dense_strides(shape), concat(shape, dtype.itemsize, chunks))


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
            return tensors[0].values


def _stored_range(source: ByteSource, place: object) -> tuple[ByteSource, int, int]:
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
    return file, offset, length
