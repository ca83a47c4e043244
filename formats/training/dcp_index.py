"""The `.metadata` file of a distributed checkpoint, read into compact tables.

Its pickle has two records for each chunk of each tensor: the chunk's box, and its place in a file. A large run has
millions of chunks, and interpreting their operations one by one would take minutes and gigabytes. So a pattern matches
each whole record as torch writes it, and any other spelling is left to the interpreter.

The objects inside a matched record are never made. Should the pickle refer to one of them, it gets a stand-in that no
field accepts, and is then read again without the shortcut.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError, located
from weightcast.formats.core.tensor import checked_counts
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.byte_source import ByteSource, MemorySource
from weightcast.formats.pytorch import unpickler
from weightcast.formats.pytorch.arguments import dtype_of, size_of
from weightcast.formats.pytorch.members import mapping_items, members
from weightcast.formats.pytorch.tensor_records import COUNTS, GET, INT, decoded_counts, decoded_number
from weightcast.formats.pytorch.unpickler import Call, Dialect, Dict, Name, UnfinishedPickleError

Counts = tuple[int, ...]


class Chunk(NamedTuple):
    corner: Counts
    shape: Counts


class Description(NamedTuple):
    dtype: DType
    shape: Counts
    chunks: tuple[Chunk, ...]


class Place(NamedTuple):
    """Where an item is stored. A value that is not a tensor has no corner."""

    corner: Counts | None
    file: str
    length: int
    offset: int


class Tables(NamedTuple):
    # None describes a value that is not a tensor.
    descriptions: dict[str, Description | None]
    # By name and corner.
    places: dict[str, dict[Counts | None, Place]]
    # For the names whose items were saved through extensions, the first of those.
    extensions: dict[str, object]
    # Each name's path of keys in the nested dicts that were saved.
    paths: dict[str, object]
    classes: Sequence[str]


def read_tables(source: ByteSource) -> Tables:
    limits.PICKLE_BYTES.enforce(source.size)
    if not source.reads_are_cheap:
        source = MemorySource(source.read(0, source.size), source.path)
    shortcut = _Shortcut()
    try:
        return _tables(source, shortcut)
    except DamagedError as error:
        if isinstance(error, UnfinishedPickleError) or not shortcut.meanings:
            raise
    return _tables(source, None)


def _tables(source: ByteSource, shortcut: Dialect | None) -> Tables:
    pickle = unpickler.read(source, dialect=shortcut)
    fields = _fields(pickle.root, "state_dict_metadata", "storage_data")
    tables = Tables({}, {}, {}, dict(mapping_items(fields.get("planner_data"))), pickle.names)
    for name, place in _places(fields["storage_data"], tables.extensions):
        if name not in tables.places:
            tables.places[name] = {}
        tables.places[name][place.corner] = place
    # A pickle may give one description to many names, and it is read only once.
    known: dict[int, Description | None] = {}
    for name, node in mapping_items(fields["state_dict_metadata"]):
        with located(tensor=name):
            limits.NAME_LENGTH.enforce(len(name))
            if id(node) not in known:
                known[id(node)] = _description(node)
            tables.descriptions[name] = known[id(node)]
    return tables


def _fields(node: object, *required: str) -> dict[str, object]:
    state = node.state if isinstance(node, Call) else None
    fields = state.by_text() if isinstance(state, Dict) else {key: value for key, value, _ in members(node)}
    for name in required:
        if name not in fields:
            raise DamagedError(f"the distributed checkpoint's metadata lacks {name}")
    return fields


def _description(node: object) -> Description | None:
    if isinstance(node, Call) and node.name.endswith(".BytesStorageMetadata"):
        return None
    fields = _fields(node, "properties", "size", "chunks")
    properties, listed = _fields(fields["properties"]), fields["chunks"]
    nodes = listed if isinstance(listed, list) else [value for _, value, _ in members(listed)]
    chunks = tuple([each if type(each) is Chunk else _chunk(each) for each in nodes])
    return Description(dtype_of(properties.get("dtype", properties.get("0"))), size_of(fields["size"]), chunks)


def _chunk(node: object) -> Chunk:
    fields = _fields(node, "offsets", "sizes")
    return Chunk(size_of(fields["offsets"]), size_of(fields["sizes"]))


def _places(table: object, extensions: dict[str, object]) -> Iterator[tuple[str, Place]]:
    for key, value in table.pairs() if isinstance(table, Dict) else ():
        if type(key) is str and type(value) is Place:
            yield key, value
            continue
        item = _fields(key, "fqn")
        if isinstance(name := item["fqn"], str):
            with located(tensor=name):
                fields = _fields(value, "relative_path", "offset", "length")
                corner = None if item.get("offset") is None else size_of(item["offset"])
                offset, length = checked_counts([fields["offset"], fields["length"]], "chunk's place")
                if not isinstance(file := fields["relative_path"], str):
                    raise DamagedError("its chunk's file has no name")
            for _, extension, _ in members(fields.get("transform_descriptors")):
                extensions.setdefault(name, extension)
            yield name, Place(corner, file, length, offset)


# A class makes an object, and the items of its state begin. MEMOIZE follows the object and the dict.
_BEGIN = GET + rb"\)\x81\x94\}\x94\("
# torch.Size is called on a tuple of numbers. MEMOIZE follows the tuple, the arguments and the result.
_SIZE = GET + COUNTS + rb"\x94\x85\x94R\x94"
# A number that is not negative and has at most five bytes, which are captured.
_AMOUNT = rb"(?:[KMJ]|\x8a\x05)((?<=K).|(?<=M)..|(?<=J)...[\0-\x7f]|(?<=\x05)....[\0-\x7f])"


def _one_group(pattern: bytes) -> bytes:
    """The pattern captured as a whole, in place of its own groups."""
    return b"(%s)" % re.sub(rb"(?<!\\)\((?!\?)", b"(?:", pattern)


_CHUNK = re.compile(_BEGIN + GET + _SIZE + GET + _SIZE + b"ub", re.DOTALL)
# A place's record is a MetadataIndex and a _StorageInfo. Its name, a hint and its offset part it into four stretches,
# which many records share.
_STRETCHES = (_BEGIN + GET, GET, GET + _SIZE + b"ub" + _BEGIN + GET + GET + GET, GET + _AMOUNT + b"ub")
_NAME, _HINT = rb"(?:\x8c(.)([^\x94]*)\x94|%s)" % GET, rb"(?:%s|N)" % INT
_PLACE = re.compile(
    b"".join(_one_group(each) + gap for each, gap in zip(_STRETCHES, (_NAME, _HINT, _AMOUNT, b""), strict=True)),
    re.DOTALL,
)
_JOINED_STRETCHES = re.compile(b"".join(_STRETCHES), re.DOTALL)

_NOT_MADE = object()
# What the records add to the memo. A place's name comes after two of its objects, if it is spelled out.
_CHUNK_MEMO, _PLACE_MEMO, _BEFORE_NAME, _AFTER_NAME = ((_NOT_MADE,) * count for count in (8, 7, 2, 5))
# The memory that each takes, in bytes.
_CHUNK_COST, _PLACE_COST, _MEANING_COST = 80, 240, 640


class _Shortcut(Dialect):
    """A chunk's record becomes a `Chunk`, and a place's record becomes a name and a `Place`."""

    def __init__(self) -> None:
        # What the repeated bytes of records stand for. Tensors of one shape have the very same ones.
        self._chunks: dict[bytes, Chunk] = {}
        self._places: dict[bytes, tuple[Counts, str, int]] = {}
        self._names: dict[bytes, str] = {}

    @property
    def meanings(self) -> int:
        """How many different records have been matched."""
        return len(self._chunks) + len(self._places)

    def take_shortcut(self, data: bytes, position: int, stack: list[object], memo: list[object]) -> tuple[int, int]:
        height, known = len(stack), self.meanings
        if (end := self._take_chunks(data, position, stack, memo)) > position:
            cost = (len(stack) - height) * _CHUNK_COST
        else:
            end = self._take_places(data, position, stack, memo)
            cost = (len(stack) - height) // 2 * _PLACE_COST
        return end, cost + (self.meanings - known) * _MEANING_COST

    def _take_chunks(self, data: bytes, position: int, stack: list[object], memo: list[object]) -> int:
        while match := _CHUNK.match(data, position):
            if (chunk := self._chunks.get(match[0])) is None:
                kind, key, size, corner, second_key, second_size, shape = match.groups()
                found = _texts(memo, kind, key, size, second_key, second_size)
                if found != ["ChunkStorageMetadata", "offsets", "Size", "sizes", "Size"]:
                    break
                chunk = self._chunks[match[0]] = Chunk(_counts(corner), _counts(shape))
            stack.append(chunk)
            memo += _CHUNK_MEMO
            position = match.end()
        return position

    def _take_places(self, data: bytes, position: int, stack: list[object], memo: list[object]) -> int:
        while match := _PLACE.match(data, position):
            first, name_length, spelled, reference, second, third, offset, fourth = match.groups()
            stretches = first + second + third + fourth
            meaning = self._places.get(stretches) or self._shared_part(stretches, memo)
            name = _fetched(memo, reference) if reference else self._name(spelled, name_length[0])
            if meaning is None or type(name) is not str:
                break
            memo += _PLACE_MEMO if reference else (*_BEFORE_NAME, name, *_AFTER_NAME)
            stack += name, Place(*meaning, int.from_bytes(offset, "little"))
            position = match.end()
        return position

    def _name(self, spelled: bytes, length: int) -> str | None:
        if len(spelled) != length or not spelled.isascii():
            return None
        return self._names.get(spelled) or self._names.setdefault(spelled, spelled.decode())

    def _shared_part(self, stretches: bytes, memo: list[object]) -> tuple[Counts, str, int] | None:
        match = _JOINED_STRETCHES.fullmatch(stretches)
        assert match
        *index, corner, kind, file_key, file_reference, offset_key, length_key, length = match.groups()
        found, file = _texts(memo, *index, kind, file_key, offset_key, length_key), _fetched(memo, file_reference)
        usual = ["MetadataIndex", "fqn", "index", "offset", "Size", "_StorageInfo", "relative_path", "offset", "length"]
        if found != usual or not isinstance(file, str):
            return None
        meaning = self._places[stretches] = _counts(corner), file, int.from_bytes(length, "little")
        return meaning


def _fetched(memo: list[object], operation: bytes) -> object:
    number = decoded_number(operation)
    return memo[number] if number < len(memo) else None


def _texts(memo: list[object], *operations: bytes) -> list[object]:
    """What these operations fetch. A class is given by its name without the module."""
    found = (_fetched(memo, operation) for operation in operations)
    return [each.text.rpartition(".")[2] if isinstance(each, Name) else each for each in found]


def _counts(operations: bytes) -> Counts:
    return size_of(decoded_counts(operations)[0])
