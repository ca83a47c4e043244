"""The SHA-256 of a file, taken from the reads and writes that the pipeline makes anyway.

Hashing is slower than writing, and in the commit every worker would wait for both. So the commit only copies the bytes,
and whichever worker is between two units hashes them. A thread of its own did worse, competing for their cores.

Where the pipeline reads a file from start to end, each piece is hashed as it passes. Only what lies between the pieces,
such as a header, is read for the sum's sake. Any other read is ignored, and what is left takes a read of its own.
"""

import hashlib
import mmap
import threading
from collections import deque
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from weightcast.engine.remote import RemoteSource
from weightcast.formats.core.writer import Sink
from weightcast.formats.io.byte_source import ByteSource
from weightcast.places.base import Place

_BUFFER_BYTES = 1 << 20
_MOST_WAITING = 6
_PIECE_BYTES = 1 << 20
# The most that is read to get from one piece to the next. Every worker waits meanwhile.
_LARGEST_GAP = 32 << 20
# What one remote file may cost beyond what the command fetches anyway: a sixteenth of it, within these bounds.
_SPARE_SHARE, _LEAST_SPARE_BYTES = 16, 1 << 20
_SPARE_REQUESTS = 16


class DeferredHash:
    """One thread at a time may call `update` or `flush`, while any number call `catch_up`."""

    def __init__(self) -> None:
        # How many bytes it has been given.
        self.size = 0
        self._state = hashlib.sha256()
        self._hashing = threading.Lock()
        self._filling: mmap.mmap | None = None
        self._waiting: deque[mmap.mmap] = deque()
        # Buffers are used again, since each page of a new one costs a fault.
        self._free: deque[mmap.mmap] = deque()

    def update(self, data: bytes | memoryview) -> None:
        """The caller may reuse its buffer as soon as this returns."""
        self.size += len(data)
        rest = memoryview(data)
        while rest:
            buffer = self._filling = self._filling or self._empty_buffer()
            rest = rest[buffer.write(rest[: _BUFFER_BYTES - buffer.tell()]) :]
            if buffer.tell() == _BUFFER_BYTES:
                self._waiting.append(buffer)
                self._filling = None

    def catch_up(self) -> None:
        """Hash what waits, unless another thread is at it."""
        while self._waiting and self._hashing.acquire(blocking=False):
            try:
                self._hash_next()
            finally:
                self._hashing.release()

    def flush(self) -> None:
        """Hash everything, and let the buffers go."""
        with self._hashing:
            while self._waiting:
                self._hash_next()
            if self._filling:
                self._state.update(memoryview(self._filling)[: self._filling.tell()])
            self._filling = None
            self._free.clear()

    def hexdigest(self) -> str:
        self.flush()
        return self._state.hexdigest()

    def _empty_buffer(self) -> mmap.mmap:
        if len(self._waiting) >= _MOST_WAITING:
            with self._hashing:
                self._hash_next()
        return self._free.pop() if self._free else mmap.mmap(-1, _BUFFER_BYTES, mmap.MAP_PRIVATE)

    def _hash_next(self) -> None:
        if self._waiting:
            buffer = self._waiting.popleft()
            self._state.update(buffer)
            buffer.seek(0)
            self._free.append(buffer)


class SummingSink(DeferredHash):
    """Hashes what is written on its way to another sink."""

    def __init__(self, sink: Sink) -> None:
        super().__init__()
        self._sink = sink

    def write(self, data: bytes | memoryview, /) -> None:
        self.update(data)
        self._sink.write(data)


class ClaimedSum(NamedTuple):
    """What somebody says that a file's sum is."""

    digest: str
    # Who says so, and what to do if it is not true.
    maker: str
    remedy: str


class PartialSum(NamedTuple):
    """The SHA-256 of a file's first `size` bytes."""

    size: int
    digest: str
    is_whole: bool
    # What had been downloaded only for the sum's sake. It decides whether the sum can be finished.
    spent_bytes: int
    spent_requests: int


class RunningSum(DeferredHash):
    """A file that has claims to check. It is open only while something else reads it, or during `finish`."""

    def __init__(self, place: Place) -> None:
        super().__init__()
        self.place = place
        self.claims: list[ClaimedSum] = []
        # Known once the last byte has been hashed.
        self.digest: str | None = None
        self._spent_bytes = self._spent_requests = 0
        # A node that spills its input commits on its own, beside the pipeline.
        self._lock = threading.Lock()

    def absorb(self, file: ByteSource, offset: int, piece: memoryview) -> None:
        """Take a piece that has been read from this offset, if the hash can get there."""
        with self._lock:
            if self.digest or (offset > self.size and not self._bridge(file, offset)):
                return
            if self.size < offset + len(piece):
                self.update(piece[self.size - offset :])
            if self.size == file.size:
                self.digest = self.hexdigest()

    def finish(self, advance: Callable[[int], None], *, downloads: bool) -> None:
        """Read what is left. Without `downloads`, a remote file stays unfinished unless that is little."""
        with closing(self.place.open()) as file:
            if not (downloads or file.reads_are_cheap or self._can_spare(file, file.size - self.size)):
                return
            self._read_until(file, file.size, advance)
        self.digest = self.hexdigest()

    def so_far(self) -> PartialSum:
        with self._lock:
            digest = self.digest or self.hexdigest()
            return PartialSum(self.size, digest, self.digest is not None, self._spent_bytes, self._spent_requests)

    def adopt(self, earlier: PartialSum) -> None:
        """Take an earlier run's word for it. A sum that was left unfinished has to begin again."""
        self._spent_bytes, self._spent_requests = earlier.spent_bytes, earlier.spent_requests
        if earlier.is_whole:
            self.size, self.digest = earlier.size, earlier.digest

    def restore(self, earlier: PartialSum, advance: Callable[[int], None]) -> bool:
        """Hash up to where an earlier run was. If that saw other bytes, go back to the start, and return False."""
        with closing(self.place.open()) as file:
            self._read_until(file, min(earlier.size, file.size), advance)
        if agrees := self.hexdigest() == earlier.digest:
            self.adopt(earlier)
        else:
            self.size, self._state = 0, hashlib.sha256()
        return agrees

    def _read_until(self, file: ByteSource, stop: int, advance: Callable[[int], None]) -> None:
        buffer = memoryview(bytearray(min(_PIECE_BYTES, stop)))
        while self.size < stop:
            piece = buffer[: stop - self.size]
            file.read_ahead(self.size, stop)
            file.read_into(piece, self.size)
            self.update(piece)
            self.catch_up()
            advance(len(piece))
        file.ensure_unchanged()

    def rest(self) -> None:
        """Give up the hash's buffers until more bytes come."""
        with self._lock:
            self.flush()

    def unhashed_bytes(self) -> int:
        with closing(self.place.open()) as file:
            return file.size - self.size

    def _bridge(self, file: ByteSource, stop: int) -> bool:
        """Hash up to `stop`, if that is cheap, and return whether it was."""
        size = stop - self.size
        if size > _LARGEST_GAP:
            return False
        if not isinstance(file, RemoteSource):
            while self.size < stop:
                self.update(file.read(self.size, min(_PIECE_BYTES, stop - self.size)))
            return True
        if not self._can_spare(file, size):
            return False
        self._spent_bytes += size
        self._spent_requests += 1
        # An ordinary read would use up bytes that have been fetched ahead for a tensor.
        self.update(file.download(self.size, stop))
        return True

    def _can_spare(self, file: ByteSource, size: int) -> bool:
        spare = min(max(file.size // _SPARE_SHARE, _LEAST_SPARE_BYTES), _LARGEST_GAP)
        return self._spent_bytes + size <= spare and self._spent_requests < _SPARE_REQUESTS
