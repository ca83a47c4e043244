"""A remote file as a byte source, through ranged requests.

The pipeline's reads are foreseen, and come from its fetcher. Every other read goes through a cache, which is bounded
and drops what was used least recently:

- A small read, such as that of an index, fetches a small window around its bytes. The window grows while reads keep
  following each other closely, so that a file of many small tensors needs few requests.
- A reader that says how far it will go has that range fetched ahead, in parallel parts.
"""

import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

from weightcast.common import stopping
from weightcast.common.stopping import Threads
from weightcast.engine import fetcher
from weightcast.engine.remote import OPEN_SOURCES, RemoteSource
from weightcast.formats.io.byte_source import ByteSource, changed
from weightcast.places import downloads
from weightcast.places.base import Place
from weightcast.places.siblings import TOLD_OF_FORKS, PlacedSource

_PART_BYTES = 2 << 20
_AHEAD_BYTES = 8 * _PART_BYTES
_CACHE_BYTES = 16 * _PART_BYTES
_SMALLEST_FETCH, _LARGEST_SMALL_FETCH = 4 << 10, 512 << 10
# A read follows the one before it closely if it begins within this many bytes of that one's end.
_CLOSE_BYTES = 32 << 10
# Reading an index misses the cache fewer times than this, so `inspect` fetches little more than the index.
_MISSES_BEFORE_GROWTH = 4

# A response is taken from its client in pieces of about this size.
PIECE_BYTES = 128 << 10

_START = attrgetter("start")
# Requests a range from the version of the file that was opened, retrying after transient errors.
Fetch = Callable[[ByteSource, int, int], memoryview]


def collect(pieces: Iterable[Any], size: int) -> memoryview:
    """Join the pieces of a response that should have `size` bytes. The result shows if it has fewer or more."""
    room = size + 1
    out = downloads.buffer_of(room)
    used = 0
    for piece in pieces:
        stopping.check()
        data = memoryview(piece)[: room - used]
        out[used : used + len(data)] = data
        used += len(data)
        if used == room:
            break
    return out[:used]


class _Extent:
    """A range of a remote file. The first thread that needs its bytes fetches them, and the others wait."""

    def __init__(self, source: "RangedSource", start: int, stop: int) -> None:
        self.source = source
        self.start = start
        self.stop = stop
        self.data: memoryview | None = None
        self._lock = threading.Lock()

    def fetch_once(self) -> memoryview:
        stopping.wait_for(lambda seconds: self._lock.acquire(timeout=seconds))
        try:
            if self.data is None:
                self.data = self.source.fetch_exactly(self.start, self.stop)
            return self.data
        finally:
            self._lock.release()

    def prefetch(self) -> None:
        try:
            self.fetch_once()
        except Exception:
            # The thread that needs these bytes will fetch them again, and will get the error if it persists.
            return


class RangeCache:
    """The fetched ranges of all the files of a bucket or model, so that memory doesn't grow with their number."""

    def __init__(self) -> None:
        self.after_fork()
        TOLD_OF_FORKS.add(self)

    def after_fork(self) -> None:
        """Begin empty, since a child lacks the threads that were filling this."""
        self._lock = threading.Lock()
        # The extent that was used least recently comes first.
        self._by_use: OrderedDict[_Extent, None] = OrderedDict()
        self._by_source: dict[RangedSource, list[_Extent]] = {}
        self._bytes = 0

    def find_or_add(self, source: "RangedSource", offset: int, start: int, stop: int) -> tuple[_Extent, bool]:
        """The extent that holds the byte at `offset`, and whether this call added it.

        A new extent lies between `start` and `stop`, overlaps no other, and has not been fetched yet.
        """
        with self._lock:
            own = self._by_source.setdefault(source, [])
            place = bisect_right(own, offset, key=_START)
            if place and offset < own[place - 1].stop:
                self._by_use.move_to_end(own[place - 1])
                return own[place - 1], False
            start = max(start, own[place - 1].stop if place else 0)
            extent = _Extent(source, start, min(stop, own[place].start if place < len(own) else source.size))
            own.insert(place, extent)
            self._by_use[extent] = None
            self._bytes += _cost(extent)
            while self._bytes > _CACHE_BYTES:
                oldest, _ = self._by_use.popitem(last=False)
                self._by_source[oldest.source].remove(oldest)
                self._bytes -= _cost(oldest)
            return extent, True

    def held_at(self, source: "RangedSource", offset: int) -> tuple[int, memoryview] | None:
        """The start and the bytes of the extent around `offset`, if they have been fetched."""
        with self._lock:
            own = self._by_source.get(source, ())
            place = bisect_right(own, offset, key=_START)
            if place and offset < own[place - 1].stop and (data := own[place - 1].data) is not None:
                return own[place - 1].start, data
            return None

    def forget(self, source: "RangedSource") -> None:
        with self._lock:
            for extent in self._by_source.pop(source, ()):
                del self._by_use[extent]
                self._bytes -= _cost(extent)


def _cost(extent: _Extent) -> int:
    return max(extent.stop - extent.start, _SMALLEST_FETCH)


class RangedSource(PlacedSource, RemoteSource):
    """A remote file with caching and read-ahead."""

    def __init__(self, place: Place, size: int, cache: RangeCache, fetch: Fetch, version: str) -> None:
        super().__init__(place, size)
        self._version = version
        self._downloads = downloads.CURRENT.get()
        self._fetch = fetch
        self._cache = cache
        self._close_misses = self._position = 0
        self._threads = Threads()
        OPEN_SOURCES.add(self)

    def fetch_exactly(self, start: int, stop: int) -> memoryview:
        if self._downloads is None:
            return self._request(start, stop)
        pieces = list(self._downloads.pieces((self.path, self._version), self.size, start, stop, self._request))
        return pieces[0] if len(pieces) == 1 else collect(pieces, stop - start)

    def _request(self, start: int, stop: int) -> memoryview:
        data = self._fetch(self, start, stop)
        if len(data) != stop - start:
            raise changed(self)
        return data

    def download(self, start: int, stop: int) -> memoryview:
        """Reading the index has often fetched the bytes at either end already, or all of a small file."""
        self._ensure_open()
        before: list[memoryview] = []
        after: list[memoryview] = []
        while start < stop and (held := self._cache.held_at(self, start)):
            before.append(held[1][start - held[0] : stop - held[0]])
            start += len(before[-1])
        while start < stop and (held := self._cache.held_at(self, stop - 1)):
            after.insert(0, held[1][max(0, start - held[0]) : stop - held[0]])
            stop -= len(after[0])
        fetched = self.fetch_exactly(start, stop) if start < stop else memoryview(b"")
        pieces = (*before, fetched, *after)
        return collect(pieces, sum(map(len, pieces))) if before or after else fetched

    def read_ahead(self, start: int, stop: int) -> None:
        stop = min(stop, self.size, start + _AHEAD_BYTES + _PART_BYTES)
        if planned := fetcher.current():
            stop = planned.unplanned_until(self, start, stop)
        if self._closed or stop - start <= _LARGEST_SMALL_FETCH:
            return
        horizon = min(stop, start + _AHEAD_BYTES)
        while start < horizon:
            extent, is_new = self._cache.find_or_add(self, start, start, min(start + _PART_BYTES, stop))
            if is_new:
                with self._lock:
                    self._threads.start(extent.prefetch)
            start = extent.stop

    def read_into(self, out: memoryview, offset: int) -> None:
        self._ensure_open()
        self.require(offset, len(out))
        planned = fetcher.current()
        while out:
            count = planned.read_into(out, self, offset) if planned else 0
            if not count:
                stop = planned.unplanned_until(self, offset + 1, offset + len(out)) if planned else offset + len(out)
                count = self._read_cached(out[: stop - offset], offset)
            out, offset = out[count:], offset + count

    def _read_cached(self, out: memoryview, offset: int) -> int:
        """Fill the start of `out` from one extent. A miss fetches the read, rounded outwards to whole windows."""
        if abs(offset - self._position) > _CLOSE_BYTES:
            self._close_misses = 0
        doublings = min(max(0, self._close_misses - _MISSES_BEFORE_GROWTH), 16)
        window = min(_SMALLEST_FETCH << doublings, _LARGEST_SMALL_FETCH)
        if len(out) > _PART_BYTES:
            self.read_ahead(offset, offset + len(out))
        stop = offset + min(len(out), _PART_BYTES)
        extent, is_new = self._cache.find_or_add(self, offset, offset - offset % window, stop + -stop % window)
        self._close_misses += is_new
        piece = extent.fetch_once()[offset - extent.start :][: len(out)]
        out[: len(piece)] = piece
        self._position = offset + len(piece)
        return len(piece)

    def after_fork(self) -> None:
        super().after_fork()
        self._threads = Threads()

    def close(self) -> None:
        super().close()
        with self._lock:
            self._threads.close()
        self._cache.forget(self)
        OPEN_SOURCES.discard(self)
