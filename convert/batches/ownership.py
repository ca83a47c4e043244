"""Whether what lies at a destination is ours to replace.

It is if it has the version that we recorded, or if it is our weights file damaged in place: cut short, grown, or with
one of its samples changed. Anything else, an edited side file included, is somebody's work, even under our name.

An attempt may die before it can record its output. Output is deterministic, so `MatchingPlace` proves by equal bytes
that such a job is done.
"""

import hashlib
import os
from collections.abc import Callable
from contextlib import closing
from typing import NotRequired, TypedDict

import xxhash
from zlib_ng import zlib_ng

from weightcast.formats.common.errors import DestinationExistsError, accessing, destination_exists
from weightcast.formats.common.wording import listed
from weightcast.formats.io.byte_source import ByteSource
from weightcast.models.file_names import is_weights
from weightcast.places.base import Guard, Place, StagedFile, StagedFolder
from weightcast.places.local import LocalPlace

_SAMPLES = 32
_SAMPLE_BYTES = 64


class FileRecord(TypedDict):
    version: str
    inode: int
    size: int
    samples: list[int]
    # Only for a local step of a chain, which may be the only copy, and so can't be proved by writing it again.
    digest: NotRequired[str]


# By the file's name within the destination, or "" for the destination itself.
OutputRecord = dict[str, FileRecord]


def record_output(place: Place, *, with_digest: bool = False) -> OutputRecord:
    records = {}
    for name, version in place.versions().items():
        inode, size, samples = _sample(place, name, None)
        records[name] = FileRecord(version=version, inode=inode, size=size, samples=samples)
    if with_digest and "" in records and isinstance(place, LocalPlace):
        with accessing("read", place.path), open(place.path, "rb") as file:
            records[""]["digest"] = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    return records


def renewed(place: Place, record: OutputRecord) -> OutputRecord | None:
    """A new record for a file that still has its digest. Copying it or changing its mode gives it another version."""
    if not (digest := record[""].get("digest") if "" in record else None):
        return None
    found = record_output(place, with_digest=True)
    return found if "" in found and found[""].get("digest") == digest else None


def foreign_files(place: Place, versions: dict[str, str], record: OutputRecord) -> list[str]:
    return [
        name
        for name, version in versions.items()
        if name not in record or not (version == record[name]["version"] or _is_damaged(place, name, record[name]))
    ]


def _is_damaged(place: Place, name: str, record: FileRecord) -> bool:
    if not record["samples"]:
        return False
    inode, size, samples = _sample(place, name, record["size"])
    mismatches = sum(found != recorded for found, recorded in zip(samples, record["samples"], strict=False))
    if size < record["size"]:
        return inode == record["inode"] and (size == 0 or (bool(samples) and not mismatches))
    return inode == record["inode"] and mismatches <= 1


def _sample(place: Place, name: str, original_size: int | None) -> tuple[int, int, list[int]]:
    """Return the file's inode, its size, and the CRCs of short samples at even intervals.

    The intervals are those of `original_size`, if given, so a file that was cut short has fewer samples. Only local
    weights files are sampled: a remote object can't be damaged in place, and a changed side file is somebody's edit.
    """
    if not isinstance(place, LocalPlace) or (name and (not is_weights(name) or name.endswith(".json"))):
        return 0, 0, []
    with closing((place.child(name) if name else place).open()) as file, accessing("open", file.path):
        stride = (file.size if original_size is None else original_size) // _SAMPLES
        length = min(stride, _SAMPLE_BYTES)
        starts = [number * stride for number in range(_SAMPLES) if length and number * stride + length <= file.size]
        return os.stat(file.path).st_ino, file.size, [zlib_ng.crc32(file.read(start, length)) for start in starts]


def not_ours(place: Place, foreign: list[str]) -> DestinationExistsError:
    if foreign == [""]:
        cause, remedy = "the destination exists", "Move it away, or set `overwrite = true`."
    else:
        cause = f"the destination holds {listed(foreign)}"
        remedy = "Move that away. `overwrite = true` replaces only files that this job writes."
    return DestinationExistsError(f"{cause}, and this batch did not write it as it is now", remedy, path=place.path)


class MatchingPlace(Place):
    """Wraps a place. Publishing succeeds only if that place already holds exactly what would have been written."""

    def __init__(self, inner: Place) -> None:
        self._inner = inner
        self.path = inner.path

    def is_folder(self) -> bool:
        return self._inner.is_folder()

    def is_marked_as_folder(self) -> bool:
        return self._inner.is_marked_as_folder()

    def files(self) -> list[str]:
        return self._inner.files()

    def versions(self) -> dict[str, str]:
        return self._inner.versions()

    def child(self, name: str) -> Place:
        return MatchingPlace(self._inner.child(name))

    def split(self) -> tuple[Place, str]:
        return self._inner.split()

    def open(self) -> ByteSource:
        return self._inner.open()

    def holds(self, other: Place) -> bool:
        return self._inner.holds(other)

    def scratch_dir(self) -> str | None:
        return self._inner.scratch_dir()

    def remove(self) -> None:
        """What is there was not written by this run, so there is nothing to take back."""

    def as_file_set(self, is_member: Callable[[str], bool]) -> Place:
        return MatchingPlace(self._inner.as_file_set(is_member))

    def check_file_destination(self, size: int, *, overwrite: bool) -> None:
        pass

    def check_folder_destination(self, size: int, guard: Guard, *, overwrite: bool) -> None:
        pass

    def stage_file(self, *, overwrite: bool, fsync: bool) -> StagedFile:
        return _MatchingFile(self.open())

    def stage_folder(self, guard: Guard, *, overwrite: bool, fsync: bool) -> StagedFolder:
        return _MatchingFolder(self._inner, self.files())


class _MatchingFile(StagedFile):
    """Compares each write with the next bytes of an existing file."""

    def __init__(self, existing: ByteSource) -> None:
        self._existing = existing

    def write(self, data: bytes | memoryview, /) -> None:
        existing, start = self._existing, self.size
        self.size += len(data)
        existing.read_ahead(start, existing.size)
        if self.size > existing.size or existing.read(start, len(data)) != bytes(data):
            raise destination_exists(existing.path)

    def publish(self) -> None:
        if self.size != self._existing.size:
            raise destination_exists(self._existing.path)

    def discard(self) -> None:
        self._existing.close()


class _MatchingFolder(StagedFolder):
    """Expects each file of an existing folder to be staged once, and no other file."""

    def __init__(self, place: Place, files: list[str]) -> None:
        self._place = place
        self._unmatched = set(files)

    def stage_file(self, name: str) -> StagedFile:
        if name not in self._unmatched:
            raise destination_exists(self._place.path)
        self._unmatched.remove(name)
        return _MatchingFile(self._place.child(name).open())

    def publish(self) -> None:
        if self._unmatched:
            raise destination_exists(self._place.path)

    def discard(self) -> None:
        pass
