"""Whether what lies at a destination is ours to replace.

It is if it has the version that we recorded, or if it is that file damaged: cut short, grown, or with one of its
samples changed. Anything else is somebody's work, even under our name.
"""

from contextlib import closing
from typing import TypedDict

from zlib_ng import zlib_ng

from weightcast.places.base import Place
from weightcast.places.local import LocalPlace

_SAMPLES = 32
_SAMPLE_BYTES = 64


class FileRecord(TypedDict):
    version: str
    size: int
    samples: list[int]


# By the file's name within the destination, or "" for the destination itself.
OutputRecord = dict[str, FileRecord]


def record_output(place: Place) -> OutputRecord:
    records = {}
    for name, version in place.versions().items():
        size, samples = _sample(place, name, None)
        records[name] = FileRecord(version=version, size=size, samples=samples)
    return records


def is_unchanged(versions: dict[str, str], record: OutputRecord) -> bool:
    return bool(versions) and versions == {name: file["version"] for name, file in record.items()}


def is_ours(place: Place, versions: dict[str, str], record: OutputRecord) -> bool:
    return all(
        name in record and (version == record[name]["version"] or _is_damaged_copy(place, name, record[name]))
        for name, version in versions.items()
    )


def _is_damaged_copy(place: Place, name: str, record: FileRecord) -> bool:
    if not record["samples"]:
        return False
    size, samples = _sample(place, name, record["size"])
    mismatches = sum(found != recorded for found, recorded in zip(samples, record["samples"], strict=False))
    if size < record["size"]:
        return size == 0 or (bool(samples) and not mismatches)
    return mismatches <= 1


def _sample(place: Place, name: str, original_size: int | None) -> tuple[int, list[int]]:
    """The size, and a CRC of each sample that the file still reaches. An object is only ever replaced whole."""
    if not isinstance(place, LocalPlace):
        return 0, []
    with closing((place.child(name) if name else place).open()) as file:
        stride = (file.size if original_size is None else original_size) // _SAMPLES
        length = min(stride, _SAMPLE_BYTES)
        starts = [number * stride for number in range(_SAMPLES) if length and number * stride + length <= file.size]
        return file.size, [zlib_ng.crc32(file.read(start, length)) for start in starts]
