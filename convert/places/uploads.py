"""Output to object storage. An object appears when its upload completes, and an abandoned upload shows nothing."""

from contextlib import suppress
from typing import Any

import obstore

from weightcast.formats.common.errors import Error
from weightcast.places.base import StagedFile, StagedFolder
from weightcast.places.objects import ObjectPlace, requesting

# S3 wants parts of at least 5 MiB, and at most 10,000 of them. This size serves up to 167 GB.
_PART_BYTES = 16 << 20
_MOST_PARTS = 9_000
_PARTS_IN_FLIGHT = 3
# Each write to obstore has a fixed cost.
_WRITE_BYTES = 1 << 20


class StagedObject(StagedFile):
    def __init__(self, place: ObjectPlace, *, overwrite: bool, published: list[ObjectPlace] | None = None) -> None:
        self._place = place
        self._overwrite = overwrite
        self._published = [] if published is None else published
        self._part_bytes = _PART_BYTES
        self._buffer = bytearray()
        self._upload: Any = None

    def expect(self, least: int, most: int) -> None:
        self._part_bytes = max(_PART_BYTES, most // _MOST_PARTS)

    def write(self, data: bytes | memoryview, /) -> None:
        self.size += len(data)
        self._buffer += data
        if len(self._buffer) >= (_WRITE_BYTES if self._upload else _PART_BYTES):
            self._send()

    def publish(self) -> None:
        place = self._place
        with requesting("write", place.path):
            if self._upload is None:
                mode: Any = "overwrite" if self._overwrite else "create"
                obstore.put(place.bucket.store, place.key, bytes(self._buffer), mode=mode, use_multipart=False)
            else:
                self._send()
                # obstore can't make the completion of a multipart upload conditional, so look as late as we can.
                place.check_file_destination(self.size, overwrite=self._overwrite)
                self._upload.close()
                self._upload = None
        self._published.append(place)

    def discard(self) -> None:
        upload, self._upload, self._buffer = self._upload, None, bytearray()
        if upload is not None:
            # Leaving obstore's writer as if by an exception aborts the upload.
            with suppress(Exception):
                upload.__exit__(InterruptedError, InterruptedError(), None)

    def _send(self) -> None:
        place = self._place
        with requesting("write", place.path):
            if self._upload is None:
                self._upload = obstore.open_writer(
                    place.bucket.store, place.key, buffer_size=self._part_bytes, max_concurrency=_PARTS_IN_FLIGHT
                )
            # obstore keeps the buffer rather than copy it.
            data, self._buffer = self._buffer, bytearray()
            self._upload.write(data)


class StagedPrefix(StagedFolder):
    """Its objects appear one by one. If it isn't published, they are deleted again."""

    def __init__(self, place: ObjectPlace) -> None:
        self._place = place
        self._objects: list[ObjectPlace] = []

    def stage_file(self, name: str) -> StagedFile:
        return StagedObject(self._place.child(name), overwrite=False, published=self._objects)

    def publish(self) -> None:
        self._objects.clear()

    def discard(self) -> None:
        with suppress(Error):
            while self._objects:
                self._objects.pop().delete()
