"""The one way that bytes move: a cursor fills a buffer, on a worker's thread, with that worker's memory."""

import mmap
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

from weightcast.formats.io.byte_source import ByteSource

# How often a worker that waits for another looks whether the pass has been stopped.
POLL_SECONDS = 0.05

_CACHE_LINE = 64
_SMALLEST_ARENA = 1 << 20
_NO_MEMORY = memoryview(bytearray())

_Tool = TypeVar("_Tool")


class RunningPass(Protocol):
    """What a cursor needs to know of the pass that reads it."""

    chunk_bytes: int

    def ensure_running(self) -> None:
        """Raise if the pass has been cancelled, or another worker has failed."""


class Arena:
    """Memory that is used again and again, since each page of new memory costs a fault."""

    def __init__(self) -> None:
        self._memory = _NO_MEMORY

    def at_least(self, size: int) -> memoryview:
        if size > len(self._memory):
            # Untouched pages of a mapping cost nothing, and touched ones go back to the system when it is dropped.
            self._memory = memoryview(mmap.mmap(-1, max(2 * size, _SMALLEST_ARENA), mmap.MAP_PRIVATE))
        return self._memory


class Work:
    """One worker's memory for one unit of work, and the steps that it leaves for that unit's turn to commit."""

    def __init__(self, find_memory: Callable[[int], memoryview] | None = None) -> None:
        """`find_memory` gives at least as many bytes as it is asked for. By default they come from a new arena."""
        self._find_memory = find_memory or Arena().at_least
        self._memory = _NO_MEMORY
        self.borrowed = 0
        self._tools: dict[Callable[[], Any], Any] = {}
        self.deferred: list[tuple[Callable[..., object], tuple[object, ...]]] = []

    def borrow(self, size: int) -> memoryview:
        """Lend a buffer with arbitrary content, which lasts until the commit."""
        start = self.borrowed
        self.borrowed += size + -size % _CACHE_LINE
        if self.borrowed > len(self._memory):
            self._memory = self._find_memory(self.borrowed)
        return self._memory[start : start + size]

    def tool(self, make: Callable[[], _Tool]) -> _Tool:
        """Make an object that threads can't share, such as a compressor, and keep it for as long as the worker runs."""
        if make not in self._tools:
            self._tools[make] = make()
        made: _Tool = self._tools[make]
        return made

    def defer(self, step: Callable[..., object], *arguments: object) -> None:
        """Run `step` at the commit: after the steps for all earlier bytes, and never at the same time as another."""
        self.deferred.append((step, arguments))

    def commit(self) -> None:
        for step, arguments in self.deferred:
            step(*arguments)
        self.deferred.clear()
        self._memory, self.borrowed = _NO_MEMORY, 0


class Cursor(ABC):
    """An open run of bytes. Threads may fill different ranges at once."""

    # The size of piece that this cursor would like to be asked for.
    step: int

    @abstractmethod
    def fill(self, out: memoryview, start: int, work: Work) -> None:
        """Fill `out` from byte `start` on. Nobody may change it before the commit, because checks may still need it."""

    def narrowed(self, out_size: int, apply: Callable[[memoryview, memoryview, Work], None]) -> "Cursor | None":
        """A cursor that also maps each element to a smaller one, where doing both at once is quicker."""
        return None


class FunctionCursor(Cursor):
    """A cursor that needs no state but what a function holds."""

    def __init__(self, fill: Callable[[memoryview, int, Work], None], step: int) -> None:
        self._fill = fill
        self.step = step

    def fill(self, out: memoryview, start: int, work: Work) -> None:
        self._fill(out, start, work)


class RawCursor(Cursor):
    """Reads a range of a file as it is."""

    def __init__(self, source: ByteSource, offset: int, size: int, step: int) -> None:
        self._source = source
        self._offset = offset
        self._stop = offset + size
        self.step = step

    def fill(self, out: memoryview, start: int, work: Work) -> None:
        self._source.read_ahead(self._offset + start, self._stop)
        self._source.read_into(out, self._offset + start)


def pieces(size: int, step: int, cut: int = 1) -> Iterable[tuple[int, int]]:
    """The start and length of pieces of about `step` bytes, which begin at multiples of `cut`.

    Empty data has one empty piece, so that it is checked like any other.
    """
    step = step - step % cut or cut
    if size <= step:
        return ((0, size),)
    return ((start, min(step, size - start)) for start in range(0, size, step))


class WholeGrainsCursor(Cursor):
    """Widens each request to whole grains, and copies out the part that was asked for.

    When reading in order, no grain may be made twice: a deflated stream can't go back, and checksums and findings would
    count it twice. So the piece in which a grain begins makes it, and leaves the rest of it for the pieces that follow.
    """

    def __init__(self, inner: Cursor, grain: int, size: int, read_pass: RunningPass, in_order: bool) -> None:
        self._inner = inner
        self._grain = grain
        self._size = size
        self._read_pass = read_pass
        self._in_order = in_order
        # By where a grain begins: its bytes, and how many of them no piece has taken yet.
        self._shared: dict[int, tuple[bytes, int]] = {}
        self._changed = threading.Condition()
        self.step = inner.step

    def fill(self, out: memoryview, start: int, work: Work) -> None:
        stop = start + len(out)
        first = self._round_up(start) if self._in_order else start - start % self._grain
        last = self._round_up(stop)
        if (first, last) == (start, stop) and out:
            self._inner.fill(out, start, work)
        elif first < stop or not self._size:
            made = work.borrow(last - first)
            self._inner.fill(made, first, work)
            own = max(first, start)
            out[own - start :] = made[own - first : stop - first]
            if self._in_order and stop < last:
                begins = stop - stop % self._grain
                self._share(begins, bytes(made[begins - first :]), last - stop)
        if start < first and out:
            self._take(out[: first - start], start)

    def _round_up(self, position: int) -> int:
        return min(position + -position % self._grain, self._size)

    def _share(self, begins: int, grain: bytes, untaken: int) -> None:
        with self._changed:
            self._shared[begins] = grain, untaken
            self._changed.notify_all()

    def _take(self, out: memoryview, start: int) -> None:
        within = start % self._grain
        with self._changed:
            # If the worker that should make the grain has failed, it never comes.
            while not self._changed.wait_for(lambda: start - within in self._shared, POLL_SECONDS):
                self._read_pass.ensure_running()
            grain, untaken = self._shared.pop(start - within)
            if untaken > len(out):
                self._shared[start - within] = grain, untaken - len(out)
        out[:] = grain[within : within + len(out)]
