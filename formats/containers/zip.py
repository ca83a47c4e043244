"""Reads a zip archive through its central directory.

A record's data follows a local header whose length the directory does not give. That header is read only when the data
is needed. `zipfile` is not used because it gives no data offsets, can't read from a ByteSource, and can't tell a
truncated zip from a file of another kind.
"""

import struct
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.formats.io.byte_source import ByteSource, Extent, trailing_bytes
from weightcast.formats.io.checksums import Checksum
from weightcast.formats.streaming.read_pass import ReadPass
from weightcast.formats.streaming.storage import Storage

LOCAL_MAGIC = b"PK\x03\x04"
CENTRAL_MAGIC = b"PK\x01\x02"
END_MAGIC = b"PK\x05\x06"
END64_MAGIC = b"PK\x06\x06"
LOCATOR_MAGIC = b"PK\x06\x07"
ZIP64_TAG = 1
IN_ZIP64 = 0xFFFFFFFF

# These layouts skip the fields that are never used.
_LOCAL = struct.Struct("<4s22xHH")
_LOCAL_BYTES = _LOCAL.size
_CENTRAL = struct.Struct("<4s4xHH4xIIIHHH8xI")
_END = struct.Struct("<10xHIIH")
_LOCATOR = struct.Struct("<4s4xQ4x")
_END64 = struct.Struct("<4s28xQQQ")

_DESKTOP_MARKS = ("__MACOSX/", "/.DS_Store", "/._", "/Thumbs.db", "/desktop.ini")
_ENCRYPTED_FLAG = 1
_STORED, _DEFLATED = 0, 8
_LONGEST_FIELD = 0xFFFF
# The end record is nearly always in the short tail. Only a long comment after it needs the other.
_TAIL_BYTES = 1 << 10, _LONGEST_FIELD + _END.size + _LOCATOR.size


class NoDirectoryError(DamagedError):
    """The central directory at the end of the zip is missing, usually because the file is truncated."""


class Record(NamedTuple):
    """One member of a zip, as the central directory describes it. `header` is the offset of its local header."""

    header: int
    name: str
    flags: int
    method: int
    crc: int
    stored_size: int
    size: int


class Archive:
    """A zip whose directory has been read and checked. It gives each record's data as a Storage."""

    def __init__(self, source: ByteSource, start: int = 0, size: int | None = None) -> None:
        """`start` and `size` locate a zip that is embedded in a larger file."""
        self.source = source
        self._start = start
        self._size = source.size if size is None else size
        directory_start, directory_size, count = self._find_directory()
        limits.INDEX_BYTES.enforce(directory_size)
        self.records = _parse_directory(source.read(start + directory_start, directory_size), count)
        # The most that each record's local header may take, by its offset.
        self._room: dict[int, int] = {}
        end = directory_start
        for header, name, _, _, _, stored_size, _ in sorted(self.records.values(), reverse=True):
            room = self._room[header] = end - header - stored_size
            if room < _LOCAL_BYTES:
                raise _overlap(name)
            end = header

    def storage(self, record: Record, *, has_crc: bool, twin: tuple[ByteSource, int] | None = None) -> Storage:
        """With `twin`, the record is that of another zip, which begins there and is laid out exactly like this one."""
        source, start = twin or (self.source, self._start)
        header, name, flags, method, crc, stored_size, size = record
        if flags & _ENCRYPTED_FLAG or method not in (_STORED, _DEFLATED):
            fault = "encrypted" if flags & _ENCRYPTED_FLAG else f"compressed by method {method}"
            raise UnsupportedError(
                f"the zip record {quoted(name)} is {fault}", "Unzip the file, and zip it again with `zip -0 -r`."
            )
        finder = _DataFinder(source, start + header, name, self._room[header])
        checks = (Checksum("crc32", crc),) if has_crc else ()
        if method == _DEFLATED:
            from weightcast.formats.streaming.decompress import DEFLATE_RATIO, DeflateCursor, ensure_plausible

            ensure_plausible(size, stored_size, DEFLATE_RATIO)
            return Storage(
                source, finder, size, checks=checks, decoder=DeflateCursor, stored_size=stored_size, label=name
            )
        if size != stored_size:
            raise DamagedError(f"the zip record {quoted(name)} is not compressed, but its two sizes differ")
        return Storage(source, finder, size, checks=checks, label=name)

    def ensure_named_truly(self, records: Iterable[Record]) -> None:
        """No CRC covers a name, so one that makes a Reader pass over its record is compared with the local header."""
        for record in records:
            _DataFinder(self.source, self._start + record.header, record.name, self._room[record.header])()

    def _find_directory(self) -> tuple[int, int, int]:
        """Its offset, its size and the number of its entries, as the end record gives them."""
        for tail_bytes in _TAIL_BYTES:
            if found := self._search_tail(max(0, self._size - tail_bytes)):
                return found
        raise NoDirectoryError("the zip has no valid central directory")

    def _search_tail(self, tail_start: int) -> tuple[int, int, int] | None:
        tail = self.source.read(self._start + tail_start, self._size - tail_start)
        position = len(tail) - _END.size + len(END_MAGIC)
        # Tensor data or a comment can also contain the magic. The real end record directly follows the directory.
        while position > 0 and (position := tail.rfind(END_MAGIC, 0, position)) >= 0:
            count, size, start, comment_length = _END.unpack_from(tail, position)
            directory_end = tail_start + position
            if position >= _LOCATOR.size and tail.startswith(LOCATOR_MAGIC, position - _LOCATOR.size):
                directory_end = _LOCATOR.unpack_from(tail, position - _LOCATOR.size)[1]
                if directory_end + _END64.size > self._size:
                    continue
                magic, count, size, start = _END64.unpack(self.source.read(self._start + directory_end, _END64.size))
                if magic != END64_MAGIC:
                    continue
            if start + size == directory_end:
                end = tail_start + position + _END.size + comment_length
                if end < self._size:
                    raise trailing_bytes(self.source, self._start + end)
                return start, size, count
        return None


class _DataFinder:
    """Finds a record's data offset when called. Each tensor has one, so it keeps no more of the directory than that."""

    __slots__ = ("_header", "_name", "_room", "_source")

    def __init__(self, source: ByteSource, header: int, name: str, room: int) -> None:
        """`room` is the most that the local header may take."""
        self._source = source
        self._header = header
        self._name = name
        self._room = room

    def __call__(self) -> int:
        name = self._name.encode("utf-8", "surrogateescape")
        header = self._source.read(self._header, _LOCAL_BYTES + len(name))
        magic, name_length, extra_length = _LOCAL.unpack_from(header)
        if magic != LOCAL_MAGIC or not (header.endswith(name) or _name(header[_LOCAL_BYTES:]) == self._name):
            raise DamagedError(f"the zip record {quoted(self._name)} is not where the directory says")
        length: int = _LOCAL_BYTES + name_length + extra_length
        if length > self._room:
            raise _overlap(self._name)
        return self._header + length

    def extent(self, stored_size: int) -> Extent:
        """A range that holds the record's header and data, and little else."""
        room = min(self._room, _LOCAL_BYTES + len(self._name.encode("utf-8", "surrogateescape")) + _LONGEST_FIELD)
        return self._source, self._header, self._header + room + stored_size


def checked_pieces(storage: Storage) -> Iterator[memoryview]:
    """Read a record's data now. Its CRC has passed once the last piece has been given."""
    read_pass = ReadPass()
    try:
        yield from read_pass.read_now(read_pass.stream(storage), storage.size)
    except DamagedError as error:
        raise DamagedError(f"the zip record {quoted(storage.label)}: {error.cause}", error.remedy) from None


def ensure_sound(storage: Storage) -> None:
    for _ in checked_pieces(storage):
        pass


def _overlap(name: str) -> DamagedError:
    return DamagedError(f"the zip record {quoted(name)} overlaps another or is out of range")


def _name(raw_name: bytes) -> str:
    """Some Windows tools separate folders with backslashes."""
    return raw_name.decode("utf-8", "surrogateescape").replace("\\", "/")


def is_desktop_file(name: str) -> bool:
    """Whether this is one of the files that desktops add to a folder that they show or zip."""
    return any(mark in name for mark in _DESKTOP_MARKS)


def without_desktop_files(names: Collection[str]) -> list[str]:
    # Few zips have any, and one search through all the names is far quicker than one for each.
    return [name for name in names if not is_desktop_file(name)] if is_desktop_file("\n".join(names)) else list(names)


def first_record(head: bytes) -> tuple[str, int] | None:
    """Return the name and data offset of the first record. This works even if the directory is missing."""
    if len(head) < _LOCAL.size:
        return None
    _, name_length, extra_length = _LOCAL.unpack_from(head)
    name = head[_LOCAL.size : _LOCAL.size + name_length].decode(errors="replace")
    return name, _LOCAL.size + name_length + extra_length


def _parse_directory(data: bytes, count: int) -> dict[str, Record]:
    records: dict[str, Record] = {}
    # Records of one size share one number, which saves memory.
    sizes: dict[int, int] = {}
    position, end, fixed_bytes = 0, len(data), _CENTRAL.size
    entries = 0
    while position < end:
        entries += 1
        name_start = position + fixed_bytes
        if name_start > end or (fields := _CENTRAL.unpack_from(data, position))[0] != CENTRAL_MAGIC:
            raise DamagedError("the zip's central directory is malformed")
        _, flags, method, crc, stored_size, size, name_length, extra_length, comment_length, header = fields
        extra_start = name_start + name_length
        if IN_ZIP64 in (size, stored_size, header):
            wide = _zip64_numbers(data[extra_start : extra_start + extra_length])
            size, stored_size, header = (next(wide, n) if n == IN_ZIP64 else n for n in (size, stored_size, header))
        position = extra_start + extra_length + comment_length
        name = _name(data[name_start:extra_start])
        if name in records:
            raise DamagedError(f"the zip has the duplicate record {quoted(name)}")
        if not name.endswith("/"):
            records[name] = Record(header, name, flags, method, crc, stored_size, sizes.setdefault(size, size))
        elif size:
            raise DamagedError(f"the zip record {quoted(name)} has the name of a folder, but holds data")
    if position > end:
        raise DamagedError("the zip's central directory is malformed: its last entry runs past its end")
    # A writer without zip64 has 16 bits for the count, and gives either its low bits or their largest value.
    if count not in (entries, entries & _LONGEST_FIELD, min(entries, _LONGEST_FIELD)):
        raise DamagedError(f"the zip's end record counts {count:,} records, but its central directory has {entries:,}")
    return records


def _zip64_numbers(extra: bytes) -> Iterator[int]:
    position = 0
    while position + 4 <= len(extra):
        tag, length = struct.unpack_from("<HH", extra, position)
        position += 4 + length
        if tag == ZIP64_TAG:
            body = extra[position - length : position]
            yield from struct.unpack_from(f"<{len(body) // 8}Q", body)
