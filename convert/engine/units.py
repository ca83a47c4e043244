"""The pipeline's units of about one chunk: how tensors are cut into them, their memory, and their ordered commit.

A worker that is early leaves its unit to be committed and takes another, and whoever commits the unit before it commits
that one too. Sleeping instead would cost more than the wait, since waking a core takes a good part of a unit's time.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from math import lcm

from weightcast.formats.core.tensor import Tensor, item_bytes
from weightcast.formats.core.writer import Consumer
from weightcast.formats.io.byte_source import MemorySource
from weightcast.formats.streaming.cursor import Arena, Cursor, Work, pieces
from weightcast.formats.streaming.read_pass import ReadPass
from weightcast.formats.streaming.storage import Storage

_MOST_PIECES = 48
# A unit is closed once it holds this fraction of a chunk. If it had to be full, a piece just short of a chunk would
# always be joined by a second one.
_FULL = 0.75
# A piece of heavy work holds about this many chunks with its input, so that Python's share of its time stays small.
# That share limits only many workers, so a few take smaller pieces and save the memory.
_HEAVY_CHUNKS, _HEAVY_CHUNKS_OF_FEW = 6, 3
FEW_THREADS = 4
# The work on a smaller tensor is mostly Python's own, whatever its nodes.
_SMALLEST_HEAVY_TENSOR = 32 << 10
_MANY_PIECES = 24
_QUICK_PIECE_SECONDS = 100e-6
_FIRST_PAUSE = 4


# A range of a cursor's bytes, which one worker fills at once: the tensor, the cursor, the range's start and length, the
# cursor's size, and who takes the bytes. Nobody takes those of a preliminary read, which are only checked or measured.
Piece = tuple[Tensor, Cursor, int, int, int, Consumer | None]
_Reads = list[tuple[Cursor, int, int, Consumer | None]]


def is_heavy(tensor: Tensor) -> bool:
    return tensor.nbytes >= _SMALLEST_HEAVY_TENSOR and tensor.values.is_heavy


def units(tensors: Iterable[Tensor], consumer: Consumer, read_pass: ReadPass) -> Iterator[tuple[list[Piece], bool]]:
    """Yield each unit, and whether more may follow. Cursors are opened only as their turn comes."""
    unit: list[Piece] = []
    load = 0.0
    heavy_bytes = read_pass.chunk_bytes * (_HEAVY_CHUNKS if read_pass.threads > FEW_THREADS else _HEAVY_CHUNKS_OF_FEW)
    for tensor, reads in _open_all(tensors, consumer, read_pass):
        for cursor, total, cut, taker in reads:
            step = cursor.step or 1
            share = step if step < read_pass.chunk_bytes else read_pass.chunk_bytes
            takes_half_chunks = total > step and 2 * step == read_pass.chunk_bytes
            if total > step and tensor.values.is_heavy:
                # However small a preliminary read's step is, it takes about a chunk of input.
                held = 2 * max(step, read_pass.chunk_bytes) if taker is None else step * (1 + tensor.values.input_ratio)
                step *= max(1, heavy_bytes // held)
            elif takes_half_chunks and taker is not None and tensor.values.input_ratio == 2:
                # Casting to half the size is so quick that workers would often wait for each other's turn in
                # Python. So the pieces are a chunk of the output rather than of the input.
                step *= 2
            for start, length in pieces(total, step, cut):
                unit.append((tensor, cursor, start, length, total, taker))
                load += length / share
                if load > _FULL or len(unit) == _MOST_PIECES or type(cursor) is _Failing:
                    yield unit, True
                    unit, load = [], 0.0
    yield unit, False


class TinyUnitTimer:
    """Decides which units a worker does while the others wait.

    Tiny pieces are nearly all Python's own work. Two threads would only pass its lock to and fro at each read, which
    takes half as long again as one thread does. Tiny pieces can still be slow, as on a network or with strong
    compression, so each such unit is timed, and after a slow one ever more units are shared before the next trial.
    """

    def __init__(self) -> None:
        self._units_to_share = 0
        self._pause = _FIRST_PAUSE
        self._was_quick = False
        # Whether one thread would have done as well as several with the latest unit.
        self.is_enough = False

    def suits(self, piece_count: int) -> bool:
        if piece_count < _MANY_PIECES:
            self.is_enough = False
            return False
        self._units_to_share -= 1
        return self._units_to_share < 0

    def took(self, piece_count: int, seconds: float) -> None:
        is_quick = seconds <= piece_count * _QUICK_PIECE_SECONDS
        # One slow unit after a quick one says little, since the system may have paused the thread.
        self.is_enough, self._was_quick = is_quick or self._was_quick, is_quick
        if self.is_enough:
            self._pause = _FIRST_PAUSE
        else:
            self._units_to_share, self._pause = self._pause, 4 * self._pause


def _open_all(tensors: Iterable[Tensor], consumer: Consumer, read_pass: ReadPass) -> Iterator[tuple[Tensor, _Reads]]:
    for tensor in tensors:
        yield tensor, _open(tensor, consumer, read_pass)
    read_pass.complete_part_checks()
    if rest := read_pass.take_preliminary_reads():
        # These bytes belong to no tensor, so their errors name none.
        yield Tensor.of_bytes("", Storage(MemorySource(b"", ""), 0, 0)), [(*read, None) for read in rest]


def _open(tensor: Tensor, consumer: Consumer, read_pass: ReadPass) -> _Reads:
    """The cursors to read for a tensor, its own last. Each comes with its size, its cut and who takes its bytes."""
    cursor: Cursor
    try:
        values, item_size = tensor.values, item_bytes(tensor)
        total, cut = tensor.nbytes, consumer.frame_bytes(tensor) or lcm(item_size, values.grain)
        if values.size != total:
            raise AssertionError(f"The values of {tensor.name!r} have {values.size} bytes, and should have {total}.")
        read_pass.tensor_name = tensor.name
        cursor = values.open(read_pass, in_order=True, cut=cut)
    except BaseException as error:
        cursor, total, cut = _Failing(error), 0, 1
    if preliminary := read_pass.take_preliminary_reads():
        return [*((*read, None) for read in preliminary), (cursor, total, cut, consumer)]
    return [(cursor, total, cut, consumer)]


class _Failing(Cursor):
    """Raises an error from opening a tensor only in its turn, so that a failed checksum is reported first."""

    step = 1

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def fill(self, out: memoryview, start: int, work: Work) -> None:
        raise self._error


class UnitMemory:
    """The memory for one unit, which is taken from when a worker begins that unit until it has been committed."""

    def __init__(self, size: int, overflow: Arena) -> None:
        """What a unit borrows beyond `size` bytes comes from `overflow`."""
        own = Arena()
        # The whole size is asked for at once, because an arena that grows has to fault in its pages again.
        self.work = Work(lambda used: own.at_least(size)[:size] if used <= size else overflow.at_least(used))
        self.taken = threading.Lock()
        self._size = size

    @property
    def overflows(self) -> bool:
        return self.work.borrowed > self._size

    def wait_until_free(self) -> None:
        with self.taken:
            pass


class WorkerMemory:
    """One worker's memory for two units. The spare one is used only while the other waits for its turn.

    They share their overflow, so that large units take memory only once. The worker must therefore wait for the commit
    of a unit that overflows before it begins another.
    """

    def __init__(self, size: int) -> None:
        overflow = Arena()
        self._latest, self._spare = UnitMemory(size, overflow), UnitMemory(size, overflow)

    def take(self) -> UnitMemory:
        if self._latest.taken.locked():
            self._latest, self._spare = self._spare, self._latest
        self._latest.taken.acquire()
        return self._latest


class CommitOrder:
    """Runs the commits in the order of their numbers, one at a time. Every number from 0 on must be handed in."""

    def __init__(self) -> None:
        self._waiting: dict[int, tuple[Callable[[], None], UnitMemory]] = {}
        self._next = 0
        self._committing = threading.Lock()

    @property
    def is_busy(self) -> bool:
        return self._committing.locked()

    def hand_in(self, number: int, commit: Callable[[], None], memory: UnitMemory) -> None:
        """`commit` must not raise. It may run later and on another thread, and then frees the memory."""
        self._waiting[number] = commit, memory
        # A worker that finds another one committing can leave, because that one looks again after letting go.
        while self._next in self._waiting and self._committing.acquire(blocking=False):
            try:
                while due := self._waiting.pop(self._next, None):
                    due[0]()
                    self._next += 1
                    due[1].taken.release()
            finally:
                self._committing.release()
