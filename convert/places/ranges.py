"""A remote file as a byte source, through ranged requests with read-ahead.

A cursor says how far it will read, and that range is fetched ahead in parallel parts. Any other read, such as that of
an index, fetches a small window around its bytes. The window grows when many such reads miss the cache, so that a file
of many small tensors needs few requests. The cache is bounded, and drops what was used least recently.
"""

import threading
from abc import abstractmethod

from weightcast.formats.common.errors import closed_error
from weightcast.formats.io.byte_source import ByteSource, changed, checked_sibling_name
from weightcast.places.base import Place

_PART_BYTES = 8 << 20
_AHEAD_BYTES = 3 * _PART_BYTES
_CACHE_BYTES = 6 * _PART_BYTES
_MOST_EXTENTS = 256
_SMALLEST_FETCH, _LARGEST_SMALL_FETCH = 4 << 10, 512 << 10
# Reading an index misses the cache fewer times than this, so `inspect` fetches little more than the index.
_MISSES_BEFORE_GROWTH = 8


class _Extent:
    """A range of a remote file. The first thread that needs its bytes fetches them, and the others wait."""

    def __init__(self, source: "RangedSource", start: int, stop: int) -> None:
        self.source = source
        self.start = start
        self.stop = stop
        self._lock = threading.Lock()
        self._data: memoryview | None = None

    def fetch_once(self) -> memoryview:
        with self._lock:
            if self._data is None:
                data = self.source.fetch(self.start, self.stop)
                if len(data) != self.stop - self.start:
                    raise changed(self.source)
                self._data = data
            return self._data

    def prefetch(self) -> None:
        try:
            self.fetch_once()
        except Exception:
            # The thread that needs these bytes will fetch them again, and will get the error if it persists.
            return


class RangeCache:
    """The fetched ranges of all the files of a bucket or model, so that memory doesn't grow with their number."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # The extent that was used least recently comes first.
        self._extents: list[_Extent] = []

    def find_or_add(self, source: "RangedSource", offset: int, start: int, stop: int) -> tuple[_Extent, bool]:
        """The extent that holds the byte at `offset`, and whether this call added it.

        A new extent lies between `start` and `stop`, overlaps no other, and has not been fetched yet.
        """
        with self._lock:
            own = [extent for extent in self._extents if extent.source is source]
            for extent in own:
                if extent.start <= offset < extent.stop:
                    self._extents.remove(extent)
                    self._extents.append(extent)
                    return extent, False
            start = max([start, *(extent.stop for extent in own if extent.stop <= offset)])
            stop = min([stop, source.size, *(extent.start for extent in own if extent.start > offset)])
            self._extents.append(_Extent(source, start, stop))
            while len(self._extents) > _MOST_EXTENTS or sum(e.stop - e.start for e in self._extents) > _CACHE_BYTES:
                del self._extents[0]
            return self._extents[-1], True

    def forget(self, source: "RangedSource") -> None:
        with self._lock:
            self._extents = [extent for extent in self._extents if extent.source is not source]


class RangedSource(ByteSource):
    """A remote file with caching and read-ahead. A subclass supplies `fetch`."""

    reads_are_cheap = False

    def __init__(self, place: Place, size: int, cache: RangeCache) -> None:
        self.path = place.path
        self.size = size
        self._place = place
        self._cache = cache
        self._misses = 0
        self._closed = False
        self._lock = threading.Lock()
        self._fetchers: list[threading.Thread] = []
        self._siblings: dict[str, ByteSource] = {}

    @abstractmethod
    def fetch(self, start: int, stop: int) -> memoryview:
        """Request these bytes from the version of the file that was opened, retrying after transient errors."""

    def read_ahead(self, start: int, stop: int) -> None:
        stop = min(stop, self.size)
        if self._closed or stop - start <= _LARGEST_SMALL_FETCH:
            return
        horizon = min(stop, start + _AHEAD_BYTES)
        while start < horizon:
            extent, is_new = self._cache.find_or_add(self, start, start, min(start + _PART_BYTES, stop))
            if is_new:
                fetcher = threading.Thread(target=extent.prefetch, name="weightcast-fetch")
                with self._lock:
                    fetcher.start()
                    self._fetchers = [each for each in (*self._fetchers, fetcher) if each.is_alive()]
            start = extent.stop

    def read_into(self, out: memoryview, offset: int) -> None:
        self._ensure_open()
        self.require(offset, len(out))
        while out:
            extent, is_new = self._cache.find_or_add(self, offset, *self._widen(offset, len(out)))
            self._misses += is_new
            piece = extent.fetch_once()[offset - extent.start :][: len(out)]
            out[: len(piece)] = piece
            out, offset = out[len(piece) :], offset + len(piece)

    def _widen(self, offset: int, size: int) -> tuple[int, int]:
        """The range to fetch for a read that misses the cache: the read, rounded outwards to whole windows."""
        window = min(_SMALLEST_FETCH << min(max(0, self._misses - _MISSES_BEFORE_GROWTH), 16), _LARGEST_SMALL_FETCH)
        stop = offset + min(size, _PART_BYTES)
        return offset - offset % window, stop + -stop % window

    def sibling(self, name: str) -> ByteSource:
        with self._lock:
            self._ensure_open()
            if name not in self._siblings:
                self._siblings[name] = self._place.split()[0].child(checked_sibling_name(name)).open()
            return self._siblings[name]

    def close(self) -> None:
        self._closed = True
        for fetcher in self._fetchers:
            fetcher.join()
        self._cache.forget(self)
        for sibling in self._siblings.values():
            sibling.close()

    def _ensure_open(self) -> None:
        if self._closed:
            raise closed_error(self.path)
