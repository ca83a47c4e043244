"""The zip that torch.save has written since 1.6, which is also TorchScript's.

Browsers and dataset hosts unzip it unasked, so it is also read as `data.pkl` and a file for each storage.
"""

import mmap

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError, Error
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.containers import zip as zips
from weightcast.formats.containers.zip import Archive
from weightcast.formats.core.reader import HEAD_BYTES, Index, Reader
from weightcast.formats.io.byte_source import (
    CUT_SHORT_REMEDY,
    ByteSource,
    MemorySource,
    WindowSource,
    sibling_if_any,
    truncated,
)
from weightcast.formats.pytorch import unpickler
from weightcast.formats.pytorch.arguments import is_storage, parse_storage_id
from weightcast.formats.pytorch.index import Graph, build_index
from weightcast.formats.pytorch.other_zips import MAIN_PICKLE, PACKAGE_MARK, explain_zip
from weightcast.formats.pytorch.pickle_budget import Budget
from weightcast.formats.pytorch.unpickler import Pickle
from weightcast.formats.streaming.storage import Storage

CONSTANTS_PICKLE = "constants.pkl"
# What torch itself puts into the folder of its zip.
_USUAL_FOLDERS = ("data/", "constants/", "code/", ".data/")
_USUAL_NAMES = (MAIN_PICKLE, CONSTANTS_PICKLE, "byteorder", "version", ".format_version", ".storage_alignment")
_SMALL_RECORD_BYTES = 256 << 10
# A larger pickle is checked, and then interpreted where it lies, so that the arrays in it take no memory.
_HELD_PICKLE_BYTES = 8 << 20
_SALVAGE_BYTES = 16 << 20
# The least that a local header, a directory entry and the end record take, without names.
_HEADER_BYTES, _ENTRY_BYTES, _END_BYTES = 30, 46, 22


class ZipReader(Reader):
    def recognises(self, head: bytes) -> bool:
        # The length of a safetensors header can happen to spell a zip's magic.
        return any(head[4:8]) or not head[8:].lstrip().startswith(b"{")

    def parse(self, source: ByteSource) -> Index:
        return parse_archive(open_archive(source))


def open_archive(source: ByteSource) -> Archive:
    try:
        return Archive(source)
    except zips.NoDirectoryError:
        raise _explain_lost_directory(source) from None


def parse_archive(archive: Archive) -> Index:
    records = Records(archive)
    # The directory takes about as much memory as the pickle that is read next.
    del archive
    graphs, other_storages, big_endian = records.load_graphs()
    format_name = "torchscript" if len(graphs) > 1 else "pytorch"
    return build_index(format_name, graphs, other_storages, big_endian=big_endian)


# The pickle that was interpreted last, by its bytes.
LastPickle = dict[bytes, unpickler.Pickle]


class Records:
    """The storages of a checkpoint's zip."""

    def __init__(self, archive: Archive, last_pickle: LastPickle | None = None) -> None:
        """Files that share `last_pickle` interpret a pickle only if it differs from the one before."""
        self._last_pickle = last_pickle
        names = zips.without_desktop_files(archive.records)
        folder = _find_folder(names or list(archive.records))
        # With CRC computation turned off, torch writes 0 for every record.
        has_crc = archive.records[folder + MAIN_PICKLE].crc != 0
        self._budget = Budget(archive.source.stored_size)
        data_folder, records = folder + "data/", archive.records
        # Any other record may be `byteorder` or the constants under a damaged name, and would be missed in silence.
        folders, usual = tuple(folder + each for each in _USUAL_FOLDERS), {folder + each for each in _USUAL_NAMES}
        archive.ensure_named_truly(
            each for name, each in records.items() if not (name.startswith(folders) or name in usual)
        )
        in_data = [name for name in names if name.startswith(data_folder)]
        # The keys die with the pickle. They are made apart from the storages, so that whole blocks of memory come free.
        keys = [name.removeprefix(data_folder) for name in in_data]
        self._data = {
            key: archive.storage(records[name], has_crc=has_crc) for key, name in zip(keys, in_data, strict=True)
        }
        self._others = {
            name.removeprefix(folder): archive.storage(records[name], has_crc=has_crc)
            for name in names
            if not name.startswith(data_folder) and name.startswith(folder)
        }

    def load_graphs(self) -> tuple[list[Graph], list[Storage], bool]:
        """The pickles with their storages, the archive's other records, and whether its numbers are big-endian."""
        others = dict(self._others)
        big_endian = "byteorder" in others and is_big_endian(bytes(_read(others["byteorder"], 64)))
        graphs = [Graph(self._unpickle(MAIN_PICKLE), self._data)]
        if CONSTANTS_PICKLE in others:
            names = [name for name in others if name.startswith("constants/")]
            constants = {name.removeprefix("constants/"): others.pop(name) for name in names}
            graphs.append(Graph(self._unpickle(CONSTANTS_PICKLE), constants, "constants."))
        return graphs, list(others.values()), big_endian

    def _unpickle(self, name: str) -> unpickler.Pickle:
        source, last = _checked_pickle(self._others[name]), self._last_pickle
        if last is None or source.size > _HELD_PICKLE_BYTES:
            return unpickler.read(source, 0, self._budget)
        if (pickle := last.get(data := source.read(0, source.size))) is None:
            last.clear()
            pickle = last[data] = unpickler.read(source, 0, self._budget)
        return pickle


def is_big_endian(byte_order: bytes) -> bool:
    """Interpret the record `byteorder`."""
    if byte_order.strip() not in (b"little", b"big"):
        raise DamagedError(f"the byte order {quoted(byte_order.decode(errors='replace'))} is unknown")
    return byte_order.strip() == b"big"


def _find_folder(names: list[str]) -> str:
    pickles = [name for name in names if MAIN_PICKLE in name and name.rpartition("/")[2] == MAIN_PICKLE]
    if len(pickles) == 1 and f"{pickles[0].partition('/')[0]}/{PACKAGE_MARK}" not in names:
        return pickles[0].removesuffix(MAIN_PICKLE)
    raise explain_zip(names)


def _checked_pickle(storage: Storage) -> ByteSource:
    if storage.decoder or storage.size <= _HELD_PICKLE_BYTES:
        return MemorySource(_read(storage, limits.PICKLE_BYTES.most), storage.source.path)
    zips.ensure_sound(storage)
    return WindowSource(storage.source, storage.find_offset(), storage.size)


def _read(storage: Storage, most: int) -> memoryview:
    if storage.size > most:
        raise limits.Limit(f"the size of {quoted(storage.label)} in bytes", most).exceeded(storage.size)
    stored_size = min(storage.stored_size, storage.source.stored_size)
    limits.PICKLE_INFLATION.enforce(storage.size // max(stored_size, _SMALL_RECORD_BYTES))
    # A mapping takes memory only as it is filled, and gives all of it back. It can't be empty.
    data = mmap.mmap(-1, storage.size or 1, mmap.MAP_PRIVATE)
    for piece in zips.checked_pieces(storage):
        data.write(piece)
    return memoryview(data)[: storage.size]


def _explain_lost_directory(source: ByteSource) -> Error:
    """The pickle comes first and declares every storage's size, which tells how long the file should be."""
    name, offset = zips.first_record(source.read(0, min(source.size, HEAD_BYTES))) or ("", 0)
    if not name.endswith(MAIN_PICKLE):
        return truncated(source, None)
    try:
        pickle = unpickler.read(WindowSource(source, offset, max(0, min(source.size - offset, _SALVAGE_BYTES))))
        storages = [parse_storage_id(persistent) for persistent in pickle.persistents if is_storage(persistent)]
    except Error:
        return truncated(source, None)
    sizes = {storage.key: storage.size for storage in storages}
    names = [f"{name.removesuffix(MAIN_PICKLE)}data/{key}" for key in sizes]
    directory = sum(_ENTRY_BYTES + len(each) for each in (name, *names)) + _END_BYTES
    records = sum(_HEADER_BYTES + len(each) for each in names) + sum(sizes.values())
    missing = offset + pickle.end + records + directory - source.size
    tail_bytes = min(source.size, _SALVAGE_BYTES)
    if zips.CENTRAL_MAGIC not in source.read(source.size - tail_bytes, tail_bytes):
        missing = max(missing, directory)
    if missing > 0:
        return truncated(source, missing)
    return DamagedError(
        "the zip's central directory is missing: the file is truncated near its end, or has trailing bytes",
        CUT_SHORT_REMEDY,
    )


FORMAT = "pytorch-unzipped"


def parse_unzipped(source: ByteSource, pickle: Pickle, budget: Budget) -> Index:
    """`source` is the `data.pkl`, and `pickle` is what it holds."""
    graphs = [_graph(source, pickle, "data/", "")]
    if constants := sibling_if_any(source, CONSTANTS_PICKLE):
        graphs.append(_graph(source, unpickler.read(constants, 0, budget), "constants/", "constants."))
    order = sibling_if_any(source, "byteorder")
    return build_index(FORMAT, graphs, big_endian=bool(order and is_big_endian(order.read(0, min(order.size, 64)))))


def _graph(source: ByteSource, pickle: Pickle, folder: str, prefix: str) -> Graph:
    keys = dict.fromkeys(parse_storage_id(each).key for each in pickle.persistents if is_storage(each))
    limits.TENSORS.enforce(len(keys))
    files = {key: sibling_if_any(source, folder + key) for key in keys}
    if missing := [folder + key for key, file in files.items() if file is None]:
        raise DamagedError(
            f"this is the index of an unzipped PyTorch checkpoint, and lacks {counted(len(missing), 'file')} of data "
            f"beside it: {listed(missing)}",
            "Convert the checkpoint as it was before it was unzipped, or unzip all of it.",
        )
    storages = {key: Storage(file, 0, file.size, label=folder + key) for key, file in files.items() if file}
    return Graph(pickle, storages, prefix)
