"""Reads one file of a commit from the Hub.

The Hub limits how often a file's address may be resolved, and answers with a signed address on another host. That
address is used for all ranges, until that host refuses it because it has expired.
"""

import os
import re
import threading
from typing import NamedTuple

from weightcast.common import stopping
from weightcast.formats.common.errors import FileAccessError
from weightcast.formats.io.byte_source import ByteSource, changed
from weightcast.places import retries
from weightcast.places.base import Place
from weightcast.places.hub import http
from weightcast.places.ranges import RangeCache, RangedSource, collect

# The statuses with which stores and their front ends refuse a signature that has expired.
_EXPIRED_STATUSES = (400, 401, 403, 404, 410)
_AS_STORED = {"Accept-Encoding": "identity"}


class _Location(NamedTuple):
    url: str
    size: int | None
    tag: str


class HubFile:
    """Where a file's bytes are to be had. It outlives the sources that are opened on it."""

    def __init__(self, url: str, path: str) -> None:
        self._url = url
        self._path = path
        self._location: _Location | None = None
        # There is one for each process, because a child would inherit a lock that nobody releases.
        self._locks: dict[int, threading.Lock] = {}

    def open(self, place: Place, size: int | None, cache: RangeCache) -> ByteSource:
        def fetch(source: ByteSource, start: int, stop: int) -> memoryview:
            return retries.retrying(lambda: self._request(source, start, stop))

        return RangedSource(place, retries.retrying(self._ask_size) if size is None else size, cache, fetch, self._url)

    @property
    def tag(self) -> str:
        """The file's ETag, once its address has been resolved. That of a large file is its SHA-256."""
        return self._location.tag if self._location else ""

    def _request(self, source: ByteSource, start: int, stop: int) -> memoryview:
        """One attempt, with a second request if the address has expired."""
        headers = _AS_STORED | {"Range": f"bytes={start}-{stop - 1}"}
        known = self._location
        location = known or self._resolve(None)
        while True:
            with http.requesting("GET", location.url, "read", self._path, headers) as reply:
                if location is not known or reply.status not in _EXPIRED_STATUSES:
                    http.ensure_success(reply, "read", self._path)
                    return _range_in(reply, source, start, stop)
            location = self._resolve(known)

    def _resolve(self, expired: _Location | None) -> _Location:
        """Of the threads that need an address at the same time, only one asks for it."""
        lock = self._locks.setdefault(os.getpid(), threading.Lock())
        if not lock.acquire(timeout=retries.POLICY.stall):
            raise retries.TransientError("can't read: the Hub does not answer", "Try again later.", path=self._path)
        try:
            stopping.check()
            if self._location is None or self._location is expired:
                # This names no range, since the signature could then be good for that range alone.
                with http.requesting("HEAD", self._url, "read", self._path, _AS_STORED, leaves_hub=False) as reply:
                    http.ensure_success(reply, "read", self._path)
                    reply.read(0)
                    self._location = _Location(reply.redirect or reply.url, _size_in(reply), _tag_in(reply))
            return self._location
        finally:
            lock.release()

    def _ask_size(self) -> int:
        url, size, _ = self._resolve(None)
        if size is None:
            with http.requesting("HEAD", url, "open", self._path, _AS_STORED) as reply:
                http.ensure_success(reply, "open", self._path)
                size = _size_in(reply)
        if size is None:
            cause = "can't open: the server does not say how large the file is"
            raise FileAccessError(cause, "Download the model first.", path=self._path)
        return size


def _tag_in(reply: http.Reply) -> str:
    return reply.headers.get("X-Linked-ETag" if reply.redirect else "ETag", "").removeprefix("W/").strip('"')


def _size_in(reply: http.Reply) -> int | None:
    text = reply.headers.get("X-Linked-Size" if reply.redirect else "Content-Length", "")
    return int(text) if text.isdecimal() else None


def _range_in(reply: http.Reply, source: ByteSource, start: int, stop: int) -> memoryview:
    if reply.status != 206 and stop - start < source.size:
        raise FileAccessError("the server ignores ranged requests", "Download the model first.", path=source.path)
    if stated := re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", reply.headers.get("Content-Range", "")):
        if stated[2] not in ("*", str(source.size)):
            raise changed(source)
        if stated[1] != str(start):
            raise FileAccessError("the server sent the wrong range", "Download the model first.", path=source.path)
    data = collect(reply.body, stop - start)
    # Not every client notices a connection that is closed too early.
    if len(data) < stop - start and _size_in(reply) != len(data):
        raise retries.TransientError("can't read: the connection broke", "Try again later.", path=source.path)
    return data
