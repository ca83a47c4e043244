"""The one way that bytes move: a cursor fills a buffer, on a worker's thread, with that worker's memory."""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from weightcast.formats.io.byte_source import ByteSource

_CACHE_LINE = 64
_SMALLEST_ARENA = 1 << 20

_Tool = TypeVar("_Tool")


class Work:
    """One worker's memory for one unit of work, and the steps that it leaves for that unit's turn to commit."""

    def __init__(self) -> None:
        self._arena = memoryview(bytearray())
        self._used = 0
        self._tools: dict[Callable[[], Any], Any] = {}
        self.deferred: list[tuple[Callable[..., object], tuple[object, ...]]] = []

    def borrow(self, size: int) -> memoryview:
        """A buffer with arbitrary content that lasts until the commit."""
        start = self._used
        self._used += size + -size % _CACHE_LINE
        if self._used > len(self._arena):
            # Untouched pages of a mapping cost nothing, and touched ones go back to the system when it is dropped.
            self._arena = memoryview(mmap.mmap(-1, max(2 * self._used, _SMALLEST_ARENA), mmap.MAP_PRIVATE))
        return self._arena[start : start + size]

    def tool(self, make: Callable[[], _Tool]) -> _Tool:
        """An object that is costly to make and unfit to share, kept for as long as the worker runs."""
        if make not in self._tools:
            self._tools[make] = make()
        return cast(_Tool, self._tools[make])

    def defer(self, step: Callable[..., object], *arguments: object) -> None:
        """Run `step` after those of all earlier bytes, and never beside another."""
        self.deferred.append((step, arguments))

    def commit(self) -> None:
        for step, arguments in self.deferred:
            step(*arguments)
        self.deferred.clear()
        self._used = 0


class Cursor(ABC):
    """An open run of bytes. Threads may fill different ranges at once."""

    # The size of piece that this cursor would like to be asked for.
    step: int

    @abstractmethod
    def fill(self, out: memoryview, start: int, work: Work) -> None:
        """Fill `out` from byte `start`. Checks may still need `out`, so nobody changes it before the commit."""

    def narrowed(self, out_size: int, apply: Callable[[memoryview, memoryview, Work], None]) -> "Cursor | None":
        """A cursor that also maps each element to a smaller one, where doing both at once is quicker."""
        return None


class RawCursor(Cursor):
    def __init__(self, source: ByteSource, offset: int, size: int, step: int) -> None:
        self._source = source
        self._offset = offset
        self._stop = offset + size
        self.step = step

    def fill(self, out: memoryview, start: int, work: Work) -> None:
        self._source.read_ahead(self._offset + start, self._stop)
        self._source.read_into(out, self._offset + start)


def pieces(size: int, step: int) -> Iterator[tuple[int, int]]:
    """Each piece's start and length. Empty data has one empty piece, so that it is checked like any other."""
    for start in range(0, size or 1, step):
        yield start, min(step, size - start)
