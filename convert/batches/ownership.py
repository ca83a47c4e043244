"""Whether what lies at a destination is ours to replace.

It is if it has the version that we recorded, or if it is our weights file damaged in place: cut short, grown, or with
one of its samples changed. Anything else, an edited side file included, is somebody's work, even under our name.
"""

import os
from contextlib import closing
from typing import TypedDict

from zlib_ng import zlib_ng

from weightcast.formats.common.errors import DestinationExistsError, accessing
from weightcast.formats.common.wording import listed
from weightcast.models.file_names import is_weights
from weightcast.places.base import Place
from weightcast.places.local import LocalPlace

_SAMPLES = 32
_SAMPLE_BYTES = 64


class FileRecord(TypedDict):
    version: str
    inode: int
    size: int
    samples: list[int]


# By the file's name within the destination, or "" for the destination itself.
OutputRecord = dict[str, FileRecord]


def record_output(place: Place) -> OutputRecord:
    records = {}
    for name, version in place.versions().items():
        inode, size, samples = _sample(place, name, None)
        records[name] = FileRecord(version=version, inode=inode, size=size, samples=samples)
    return records


def is_unchanged(versions: dict[str, str], record: OutputRecord) -> bool:
    return bool(versions) and versions == {name: file["version"] for name, file in record.items()}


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
