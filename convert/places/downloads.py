"""Keeps what has been downloaded, so that several conversions of one remote source fetch each byte only once.

This lies below everything else, so each conversion still opens the remote files under their own names, versions and
sums, and only the ranges that some conversion needs are ever fetched. They are kept in a scratch file without a name,
which the system removes however the process ends. What finds no room is simply downloaded again.
"""

import mmap
import shutil
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from operator import itemgetter

from weightcast.formats.common.errors import Error
from weightcast.formats.io.local_file import ScratchFile
from weightcast.formats.io.scratch_folder import default_scratch_folder
from weightcast.formats.streaming.storage import gaps

# Remote files that are opened while this is set read through it.
CURRENT: ContextVar["Downloads | None"] = ContextVar("downloads", default=None)

_LEAST_MAPPED_BYTES = 128 << 10
_START, _STOP = itemgetter(0), itemgetter(1)


class Downloads:
    """Each version of a remote file has a region of the scratch file. What was not fetched is a hole there."""

    def __init__(self, folder: str | None) -> None:
        self.folder = folder or default_scratch_folder()
        # Whether what is fetched from now on is kept. Nobody would read what the last conversion kept.
        self.keeps_more = True
        self.lacked_room = False
        self.held_bytes = 0
        self._lock = threading.Lock()
        self._file: ScratchFile | None = None
        self._regions: dict[tuple[str, str], int] = {}
        self._end = 0
        # The start and stop of each range of the scratch file that is filled, in order. No two touch.
        self._filled: list[tuple[int, int]] = []

    def pieces(
        self, file: tuple[str, str], size: int, start: int, stop: int, fetch: Callable[[int, int], memoryview]
    ) -> Iterator[memoryview]:
        """This range of the file with that path and version, in order. `fetch` is asked only for what is not held."""
        with self._lock:
            if file not in self._regions:
                self._regions[file] = self._end
                self._end += size
            region = self._regions[file]
            position, end = region + start, region + stop
            first, last = bisect_right(self._filled, position, key=_STOP), bisect_left(self._filled, end, key=_START)
            missing = list(gaps(self._filled[first:last], position, end))
        for low, high in missing:
            if position < low:
                yield self._read(position, low)
            data = fetch(low - region, high - region)
            if self.keeps_more:
                self._keep(low, data)
            yield data
            position = high
        if position < end:
            yield self._read(position, end)

    def _read(self, start: int, stop: int) -> memoryview:
        assert self._file is not None
        out = buffer_of(stop - start)
        self._file.read_into(out, start)
        return out

    def _keep(self, start: int, data: memoryview) -> None:
        """This leaves at least as much room free as it takes."""
        try:
            with self._lock:
                file = self._file = self._file or ScratchFile(self.folder)
            disk = shutil.disk_usage(self.folder)
            # Some network file systems report no size at all.
            has_room = not disk.total or self.held_bytes + 2 * len(data) <= disk.free
            if has_room:
                file.write_at(data, start)
        except (Error, OSError):
            has_room = False
        if not has_room:
            self.lacked_room = True
            return
        stop = start + len(data)
        with self._lock:
            first, last = bisect_left(self._filled, start, key=_STOP), bisect_right(self._filled, stop, key=_START)
            touched = [(start, stop), *self._filled[first:last]]
            self._filled[first:last] = [(min(map(_START, touched)), max(map(_STOP, touched)))]
            self.held_bytes += len(data)

    def give_up(self) -> None:
        """Free the room, and keep nothing more. Call this only between conversions."""
        if self._file is not None:
            self._file.close()
        self._file, self._filled, self.held_bytes, self.keeps_more = None, [], 0, False


@contextmanager
def keeping_downloads(folder: str | None) -> Iterator[Downloads]:
    """This holds for the current thread, and for the threads that it starts through `stopping.Threads`."""
    downloads = Downloads(folder)
    token = CURRENT.set(downloads)
    try:
        yield downloads
    finally:
        CURRENT.reset(token)
        downloads.give_up()


def buffer_of(size: int) -> memoryview:
    """Large buffers are mapped, because the allocator would hold on to the freed ones of each of the many threads."""
    return memoryview(bytearray(size) if size < _LEAST_MAPPED_BYTES else mmap.mmap(-1, size, mmap.MAP_PRIVATE))
