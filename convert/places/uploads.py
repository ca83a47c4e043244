"""Output to object storage. An object appears when its upload completes, and an abandoned upload leaves no object."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import obstore

from weightcast.formats.common.errors import Error
from weightcast.places.base import StagedFile, StagedFolder
from weightcast.places.bucket import Bucket, child_key, requesting

# S3 wants parts of at least 5 MiB, and at most 10,000 of them. Parts of this size are enough for 167 GB.
_PART_BYTES = 16 << 20
# This stays below S3's limit, because the size of the output is only an estimate.
_MOST_PARTS = 9_000
_PARTS_IN_FLIGHT = 3
# Smaller writes are collected, because each call to obstore has a fixed cost.
_WRITE_BYTES = 1 << 20


class StagedObject(StagedFile):
    """An object on its way up. A small one is sent in one request when it is published, and a large one in parts."""

    def __init__(
        self, bucket: Bucket, key: str, *, overwrite: bool, on_publish: Callable[[str], None] | None = None
    ) -> None:
        self._bucket = bucket
        self._key = key
        self._url = bucket.url_of(key)
        self._overwrite = overwrite
        self._on_publish = on_publish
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
        with requesting("write", self._url):
            if self._upload is None:
                mode: Any = "overwrite" if self._overwrite else "create"
                obstore.put(self._bucket.store, self._key, bytes(self._buffer), mode=mode, use_multipart=False)
            else:
                self._send()
                # obstore cannot complete a multipart upload on condition that the key is free. Looking just before
                # completing it keeps the time in which another writer's object could be replaced short.
                if not self._overwrite:
                    self._bucket.ensure_absent(self._key)
                self._upload.close()
                self._upload = None
        if self._on_publish:
            self._on_publish(self._key)

    def discard(self) -> None:
        upload, self._upload, self._buffer = self._upload, None, bytearray()
        if upload is not None:
            # obstore has no call that aborts an upload, but does so when a `with` block ends in an exception.
            with suppress(Exception):
                upload.__exit__(InterruptedError, InterruptedError(), None)

    def _send(self) -> None:
        with requesting("write", self._url):
            if self._upload is None:
                self._upload = obstore.open_writer(
                    self._bucket.store, self._key, buffer_size=self._part_bytes, max_concurrency=_PARTS_IN_FLIGHT
                )
            # obstore keeps the buffer instead of copying it, so later writes need a new one.
            data, self._buffer = self._buffer, bytearray()
            self._upload.write(data)


class StagedPrefix(StagedFolder):
    """A folder on its way up. Its objects appear one by one, and are deleted again unless the folder is published."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket = bucket
        self._key = key
        self._uploaded_keys: list[str] = []

    def stage_file(self, name: str) -> StagedFile:
        key = child_key(self._key, name)
        return StagedObject(self._bucket, key, overwrite=False, on_publish=self._uploaded_keys.append)

    def publish(self) -> None:
        self._uploaded_keys.clear()

    def discard(self) -> None:
        with suppress(Error):
            while self._uploaded_keys:
                self._bucket.delete(self._uploaded_keys.pop())
