"""torch.distributed.checkpoint (DCP): pickled `.metadata` files, which say where each tensor's chunks lie.

Most of a training run's chunks belong to the optimizer, and are not wanted. So opening checks only the index, and the
nodes for a tensor's chunks are made once something asks for them.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError, MissingFileError, UnsupportedError, located
from weightcast.formats.common.remarks import warning
from weightcast.formats.common.wording import listed, quoted
from weightcast.formats.core.reader import Claim, Folder, FolderReader, Index, Reader, read_each
from weightcast.formats.core.tensor import BARE_NAME, Tensor, listed_as
from weightcast.formats.io.byte_source import ByteSource
from weightcast.formats.io.checksums import Check
from weightcast.formats.io.strides import dense_strides
from weightcast.formats.ops.layout.concat import Box, Concat, split_axes_of
from weightcast.formats.pytorch.members import key_text
from weightcast.formats.pytorch.other_zips import MAIN_PICKLE
from weightcast.formats.pytorch.tree import DEEPEST_CONTAINER, STEP_KEYS, default_key
from weightcast.formats.streaming.storage import Storage
from weightcast.formats.streaming.values import Unreadable, Values
from weightcast.formats.training import ranks
from weightcast.formats.training.dcp_data import DataFile, LastChunk, StoredItem
from weightcast.formats.training.dcp_index import Chunk, Counts, read_tables


class DistributedReader(Reader):
    def recognises(self, head: bytes) -> bool:
        return head.startswith(b"\x80") and b"torch.distributed." in head[:64] and b"Metadata" in head[:96]

    def parse(self, source: ByteSource) -> Index:
        return parse_distributed([source], lambda _, name: source.sibling(name))


def parse_distributed(sources: Sequence[ByteSource], open_data: Callable[[int, str], ByteSource]) -> Index:
    """`sources` is the one metadata file, or one for each rank. `open_data` opens a file that one of those names."""
    items: dict[str, list[_Metadata]] = {}
    paths: dict[str, object] = {}
    classes: set[str] = set()
    last_chunk = LastChunk()
    tiling_of = cache(_tiling)

    def load(number: int) -> _Metadata:
        with located(path=sources[number].path):
            return _Metadata(sources[number], partial(open_data, number), last_chunk)

    for metadata in sources[0].map(load, range(len(sources))):
        for name in metadata.descriptions:
            items.setdefault(name, []).append(metadata)
        paths |= metadata.paths
        classes.update(metadata.classes)

    def join(name: str) -> tuple[Tensor, bool]:
        with located(tensor=name):
            return _tensor(name, items[name], tiling_of)

    # Comparing the ranks' replicas reads the index of each, so remote ones are joined side by side.
    are_remote_ranks = len(sources) > 1 and not sources[0].reads_are_cheap
    early = [name for name, saves in items.items() if saves[0].descriptions[name]] if are_remote_ranks else []
    joined = dict(zip(early, sources[0].map(join, early), strict=True))
    tensors: list[Tensor] = []
    other_storages: list[Storage] = []
    other_values, top_level, unlike = [], [], []
    for name, saves in items.items():
        with located(tensor=name):
            if saves[0].descriptions[name] is None:
                item = saves[0].parse_value(name)
                found = [listed_as(each, f"{name}.{each.name}".removesuffix(f".{BARE_NAME}")) for each in item.tensors]
                other_storages += item.other_storages
                if name in STEP_KEYS:
                    _ensure_one_step(name, item, saves)
            else:
                tensor, replicas_differ = joined.get(name) or join(name)
                found = [tensor]
                if replicas_differ:
                    unlike.append(name)
        if found:
            tensors += found
            top_level.append(_top_level(name, paths.get(name), found[0].name == name))
        else:
            other_values.append(name)
        limits.TENSORS.enforce(len(tensors))
    doubt = warning(
        "ranks-differ",
        f"The ranks hold different copies of {listed(unlike)}, so their files may be from different steps. The values "
        "are those of the lowest rank.",
        tensors=unlike,
    )
    return Index(
        "pytorch-dcp",
        tensors,
        default_key=default_key(top_level),
        other_storages=other_storages,
        other_values=other_values,
        containers=_containers(paths.values()),
        classes=sorted(classes),
        warnings=[doubt] if unlike else [],
    )


class _Metadata:
    """One metadata file."""

    def __init__(self, source: ByteSource, open_data: Callable[[str], ByteSource], last_chunk: LastChunk) -> None:
        self.name = source.path.rpartition("/")[2]
        self.descriptions, self._places, self._extensions, self.paths, self.classes = read_tables(source)
        self._open_data = cache(lambda name: DataFile(open_data(name), last_chunk))
        if not source.reads_are_cheap:
            self._open_early(source)

    def _open_early(self, source: ByteSource) -> None:
        """Open remote data files side by side. `ensure_stored` meets any fault again, and knows its tensor."""
        offsets: dict[str, Counter[int]] = defaultdict(Counter)
        for places in self._places.values():
            for place in places.values():
                offsets[place.file][place.offset] += 1

        def open_file(name: str) -> None:
            [(offset, count)] = offsets[name].most_common(1)
            with suppress(DamagedError, MissingFileError, UnsupportedError):
                file = self._open_data(name)
                # Only the chunks of a safetensors payload share an offset.
                if count > 1:
                    file.safetensors_chunks(offset)

        source.map(open_file, offsets)

    def ensure_stored(self, name: str, corners: Iterable[Counts | None]) -> None:
        """Each of these items must lie within a file that is there."""
        if name in self._extensions:
            raise UnsupportedError(
                f"its chunks are saved through the extension {quoted(self._extensions[name])}",
                "Save it without extensions.",
            )
        # Each place serves once, so that a file can't multiply our work by repeating a chunk.
        unused = dict(self._places.get(name, {}))
        for corner in corners:
            if (place := unused.pop(corner, None)) is None:
                raise DamagedError(f"its chunk at {list(corner or ())} is stored in no file")
            self._open_data(place.file).source.require(place.offset, place.length)

    def item(self, name: str, corner: Counts | None) -> StoredItem:
        place = self._places[name][corner]
        return StoredItem(self._open_data(place.file), place.offset, place.length)

    def parse_value(self, name: str) -> Index:
        self.ensure_stored(name, [None])
        return self.item(name, None).parse_archive()


def _containers(paths: Iterable[object]) -> list[str]:
    """The names of the nested dicts that were saved. DCP flattens them, but records each item's path of keys."""
    outer = (path[:-1][:DEEPEST_CONTAINER] for path in paths if isinstance(path, tuple))
    texts = dict.fromkeys(tuple(key_text(key, 0) for key in keys) for keys in outer)
    return list(dict.fromkeys(".".join(keys[: depth + 1]) for keys in texts for depth in range(len(keys))))


def _top_level(name: str, path: object, is_tensor: bool) -> tuple[str, bool]:
    if isinstance(path, tuple) and len(path) > 1 and isinstance(path[0], str):
        return path[0], False
    return name, is_tensor


def _ensure_one_step(name: str, first: Index, saves: Sequence[_Metadata]) -> None:
    """`first` is the first rank's item. A step is a pickled number, so the checksums of the pickles compare them."""

    def checksums(item: Index) -> list[tuple[Check, ...]]:
        return [storage.checks for storage in item.other_storages if storage.label.endswith(MAIN_PICKLE)]

    for metadata in saves[1:]:
        if checksums(metadata.parse_value(name)) != checksums(first):
            raise ranks.foreign(metadata.name, f"its value differs in {quoted(saves[0].name)}")


def _differ(first: Values, copy: Values) -> bool:
    """Whether the stored checksums show that two copies of a chunk hold different bytes."""
    ours, theirs = ([storage.checks for storage in each.find_storages() if storage.checks] for each in (first, copy))
    return bool(ours and theirs) and ours != theirs


class _Tiling(NamedTuple):
    """How chunks cover a shape. Most tensors are cut like many others, and share one."""

    # In the order of their corners, and none of them empty.
    chunks: Sequence[Chunk]
    split_axes: tuple[int, ...]


def _tiling(shape: Counts, chunks: tuple[Chunk, ...]) -> _Tiling:
    filled = sorted({chunk for chunk in chunks if 0 not in chunk.shape})
    return _Tiling(filled, split_axes_of(shape, filled))


class _Parts(Sequence[Box]):
    """The parts of a tensor, which are made when they are first asked for."""

    def __init__(self, chunks: Sequence[Chunk], values_of: Callable[[Chunk], Values]) -> None:
        self._chunks = chunks
        self._values_of = values_of
        self._made: list[list[Box]] = []

    def _boxes(self) -> list[Box]:
        # If two threads make them at once, both go on with the first result.
        if not self._made:
            self._made.append([Box(*chunk, self._values_of(chunk)) for chunk in self._chunks])
        return self._made[0]

    def __len__(self) -> int:
        return len(self._chunks)

    def __getitem__(self, index: Any) -> Any:
        return self._boxes()[index]

    def __iter__(self) -> Iterator[Box]:
        return iter(self._boxes())


def _tensor(
    name: str, saves: Sequence[_Metadata], tiling_of: Callable[[Counts, tuple[Chunk, ...]], _Tiling]
) -> tuple[Tensor, bool]:
    """Join a tensor's chunks, and say whether its replicas differ.

    Where each rank has its own metadata, each lists its own chunks, replicas included.
    """
    first = saves[0].descriptions[name]
    assert first
    dtype, shape, _ = first
    if dtype.bits < 8:
        refusal = UnsupportedError(
            f"{dtype} in a distributed checkpoint is not supported", "Save it with torch.save, or use --exclude."
        )
        return Tensor(name, dtype, shape, dense_strides(shape), Unreadable(refusal)), False
    # The metadata that lists each chunk, where that is not the first.
    holders: dict[Chunk, _Metadata] = {}
    replicas_differ = False

    def values_of(chunk: Chunk, holder: _Metadata | None = None) -> Values:
        with located(tensor=name):
            return (holder or holders.get(chunk, saves[0])).item(name, chunk.corner).values(name, dtype, *chunk)

    original = cache(values_of)
    for metadata in saves:
        description = metadata.descriptions[name]
        if description is None or description[:2] != (dtype, shape):
            raise ranks.foreign(metadata.name, f"its dtype or shape differs in {quoted(saves[0].name)}")
        filled = [chunk for chunk in description.chunks if 0 not in chunk.shape]
        metadata.ensure_stored(name, [chunk.corner for chunk in filled])
        for chunk in filled if len(saves) > 1 else ():
            if holders.setdefault(chunk, metadata) is not metadata:
                replicas_differ = replicas_differ or _differ(original(chunk), values_of(chunk, metadata))
    chunks, split_axes = tiling_of(shape, tuple(holders) or first.chunks)
    parts = _Parts(chunks, values_of)
    values = parts[0].values if len(parts) == 1 else Concat(shape, dtype.itemsize, parts, split_axes)
    return Tensor(name, dtype, shape, dense_strides(shape), values), replicas_differ


# accelerate and the Trainer save the model in such a subfolder, beside one for the optimizer.
_MODEL_FOLDER = re.compile(r"(pytorch_model_fsdp(_\d+)?|model)/|")
_METADATA = re.compile(r"(?P<folder>(?:[^/]+/)?)(?:__(?P<rank>[0-9]{1,9}))?\.metadata")
_DATA = re.compile(r"(?P<folder>(?:[^/]+/)?)__(?P<rank>[0-9]{1,9})_\d+\.distcp")


class DistributedFolderReader(FolderReader):
    """The checkpoint lies in a subfolder, or each rank has saved metadata of its own, as `__0.metadata`."""

    def claim(self, folder: Folder) -> Claim | None:
        matches = [match for path in folder.files if (match := _METADATA.fullmatch(path) or _DATA.fullmatch(path))]
        saves = sorted({match["folder"] for match in matches if match.re is _METADATA})
        models = [""] if "" in saves else [save for save in saves if _MODEL_FOLDER.fullmatch(save)]
        if len(models) > 1:
            raise UnsupportedError(
                f"the folder has several models: {listed(models)}",
                f"Name the one to read, such as '{folder.path_of(models[0][:-1])}'.",
            )
        if not models:
            return None
        others = tuple(save for save in saves if save != models[0])
        own = [match.string for match in matches if match["folder"] == models[0]]
        return Claim(tuple(own), tuple(path for path in folder.files if path.startswith(others)))

    def parse(self, folder: Folder, claim: Claim) -> Index:
        metadata = [match for path in claim.files if (match := _METADATA.fullmatch(path))]
        prefix = metadata[0]["folder"]
        if prefix + ".metadata" in claim.files:
            files = [prefix + ".metadata"]
        else:
            by_rank = {int(match["rank"]): match.string for match in metadata}
            writers = [int(match["rank"]) for path in claim.files if (match := _DATA.fullmatch(path))]
            world = range(max(0, *by_rank, *writers) + 1)
            ranks.ensure_all_ranks(by_rank, world, lambda rank: f"{prefix}__{rank}.metadata")
            files = [by_rank[rank] for rank in world]

        def open_data(rank: int, name: str) -> ByteSource:
            named = _DATA.fullmatch(name)
            if len(files) > 1 and named and int(named["rank"]) != rank:
                raise ranks.doubled(int(named["rank"]), f"{prefix}__{named['rank']}.metadata", files[rank])
            if prefix + name not in listing:
                raise DamagedError(f"the file {quoted(prefix + name)} is missing", ranks.MISSING_REMEDY)
            return folder.open(prefix + name)

        listing = set(folder.files)
        return parse_distributed(list(read_each(folder, files, folder.open).values()), open_data)
