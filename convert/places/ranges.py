"""A remote file as a byte source, through ranged requests with read-ahead.

A cursor says how far it will read, and that range is fetched ahead in parallel parts. Other reads, such as those of an
index, fetch little at first and more as they turn out to be many. A bounded cache holds what has been fetched.
"""

import threading
from abc import abstractmethod
from typing import TYPE_CHECKING

from weightcast.formats.common.errors import closed_error
from weightcast.formats.io.byte_source import ByteSource, changed, checked_sibling_name

if TYPE_CHECKING:
    from weightcast.places.base import Place

_PART_BYTES = 8 << 20
_AHEAD_BYTES = 3 * _PART_BYTES
_CACHE_BYTES = 6 * _PART_BYTES
_MOST_EXTENTS = 256
_SMALLEST_FETCH, _LARGEST_SMALL_FETCH = 4 << 10, 512 << 10
# An index takes fewer small reads than this.
_FREE_MISSES = 8


class _Extent:
    def __init__(self, source: "RangedSource", start: int, stop: int) -> None:
        self.source = source
        self.start = start
        self.stop = stop
        self._lock = threading.Lock()
        self._data: memoryview | None = None

    def data(self) -> memoryview:
        with self._lock:
            if self._data is None:
                data = self.source.fetch(self.start, self.stop)
                if len(data) != self.stop - self.start:
                    raise changed(self.source)
                self._data = data
            return self._data

    def prefetch(self) -> None:
        try:
            self.data()
        except Exception:
            # Whoever needs these bytes will ask again, and is the one to hear of it.
            return


class RangeCache:
    """Shared by the files of one folder, so that memory doesn't grow with the number of shards."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        # The least recently used comes first.
        self.extents: list[_Extent] = []

    def find(self, source: "RangedSource", offset: int, start: int, stop: int) -> tuple[_Extent, bool]:
        """The extent that holds a byte, and whether it is new. A new one lies between `start` and `stop`."""
        with self.lock:
            own = [extent for extent in self.extents if extent.source is source]
            for extent in own:
                if extent.start <= offset < extent.stop:
                    self.extents.remove(extent)
                    self.extents.append(extent)
                    return extent, False
            start = max([start, *(extent.stop for extent in own if extent.stop <= offset)])
            stop = min([stop, source.size, *(extent.start for extent in own if extent.start > offset)])
            self.extents.append(_Extent(source, start, stop))
            while len(self.extents) > _MOST_EXTENTS or sum(e.stop - e.start for e in self.extents) > _CACHE_BYTES:
                del self.extents[0]
            return self.extents[-1], True

    def forget(self, source: "RangedSource") -> None:
        with self.lock:
            self.extents = [extent for extent in self.extents if extent.source is not source]


class RangedSource(ByteSource):
    reads_are_cheap = False

    def __init__(self, place: "Place", size: int, cache: RangeCache) -> None:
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
        """One request, retried as needed, for the version of the file that was opened."""

    def read_ahead(self, start: int, stop: int) -> None:
        if stop - start <= _LARGEST_SMALL_FETCH:
            return
        horizon = min(stop, start + _AHEAD_BYTES)
        while start < horizon:
            extent, is_new = self._cache.find(self, start, start, min(start + _PART_BYTES, stop))
            if is_new:
                fetcher = threading.Thread(target=extent.prefetch, name="weightcast-fetch")
                with self._lock:
                    fetcher.start()
                    self._fetchers = [each for each in (*self._fetchers, fetcher) if each.is_alive()]
            start = extent.stop

    def read_into(self, out: memoryview, offset: int) -> None:
        if self._closed:
            raise closed_error(self.path)
        self.require(offset, len(out))
        while out:
            extent, is_new = self._cache.find(self, offset, *self._widen(offset, len(out)))
            self._misses += is_new
            piece = extent.data()[offset - extent.start :][: len(out)]
            out[: len(piece)] = piece
            out, offset = out[len(piece) :], offset + len(piece)

    def _widen(self, offset: int, size: int) -> tuple[int, int]:
        window = min(_SMALLEST_FETCH << min(max(0, self._misses - _FREE_MISSES), 16), _LARGEST_SMALL_FETCH)
        stop = offset + min(size, _PART_BYTES)
        return offset - offset % window, stop + -stop % window

    def sibling(self, name: str) -> ByteSource:
        with self._lock:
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
