"""The node that folds a whole input into a small result, such as its largest magnitude."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from weightcast.formats.streaming.cursor import Cursor, FunctionCursor, Work, pieces
from weightcast.formats.streaming.read_pass import ReadPass
from weightcast.formats.streaming.rooms import Promise, Room
from weightcast.formats.streaming.values import OfOneInput, Read, ReadAhead, Values

# The input is measured in frames of about this size, whatever the chunk size, so that sums always round alike.
_FRAME_BYTES = 1 << 20


class Fold(ABC):
    """The arithmetic of a `Reduced` node. A subclass is a frozen dataclass, so that equal nodes compare equal."""

    __slots__ = ()

    @abstractmethod
    def measure(self, data: memoryview, work: Work) -> Any:
        """Reduce one frame of whole blocks, which is empty for an empty input. Several threads call this at once."""

    @abstractmethod
    def combine(self, earlier: Any, later: Any) -> Any:
        """Join two results. Frames are joined from the first to the last."""

    @abstractmethod
    def finish(self, total: Any) -> bytes: ...


@dataclass(frozen=True, slots=True)
class Reduced(OfOneInput):
    """The pipeline reads the input in parallel, ahead of the first tensor that needs the result, and keeps that."""

    block_bytes: int
    fold: Fold
    size: int = field()
    # Whether a costly input is left in scratch, for one reader of `input_again`.
    keeps_input: bool = False

    input_ratio = 1

    def input_again(self) -> Values:
        """The input, for a node that needs it once more after it has been measured."""
        return _InputAgain(self.input, self)

    def reads(self, in_order: bool) -> Iterable[ReadAhead]:
        return [ReadAhead(self.input, key=self)]

    def _make_cursor(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        found = read_pass.find_promise(self)
        result = found if isinstance(found, _Result) else self._measure(read_pass)

        def fill(out: memoryview, start: int, work: Work) -> None:
            result.wait(read_pass)
            out[:] = result.data[start : start + len(out)]

        return FunctionCursor(fill, read_pass.chunk_bytes)

    def _measure(self, read_pass: ReadPass) -> "_Result":
        result, room = _Result(), None
        promises: dict[Hashable, Promise] = {self: result}
        is_kept = self.keeps_input and not self.input.is_cheap_to_read_again
        if is_kept and (room := read_pass.scratch.measured_inputs.reserve(self.input.size, read_pass.threads)):
            promises[self.input_again()] = room
        frame_bytes = max(1, _FRAME_BYTES // self.block_bytes) * self.block_bytes
        cursor = read_pass.open_to_promise(promises, lambda: _FoldingCursor(self, read_pass, frame_bytes, result, room))
        read_pass.read_first(cursor, self.input.size, frame_bytes)
        read_pass.allow_waiting_for(promises.values())
        return result


@dataclass(frozen=True, slots=True)
class _InputAgain(OfOneInput):
    reduced: Reduced

    @property
    def grain(self) -> int:
        return self.input.grain

    @property
    def is_cheap_to_read_again(self) -> bool:
        return self.input.is_cheap_to_read_again

    def reads(self, in_order: bool) -> Iterable[Read | ReadAhead]:
        return self.reduced.reads(in_order) if in_order else [Read(self.input, in_order)]

    def _make_cursor(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        if in_order and not self.is_cheap_to_read_again:
            # The input is measured first, if it has not been yet.
            self.reduced.open(read_pass, in_order=False, cut=1)
            if kept := read_pass.take(self):
                return kept
        return self.input.open(read_pass, in_order, cut)

    # The cursors cope with any cut by themselves.
    open = _make_cursor


class _Result(Promise):
    """It is small enough for memory."""

    __slots__ = ("data",)
    data: bytes


class _FoldingCursor(Cursor):
    """Folds frames as they are filled. It can't wait for the commit, since the same unit may need the result."""

    def __init__(
        self, node: Reduced, read_pass: ReadPass, frame_bytes: int, result: _Result, room: Room | None
    ) -> None:
        self._node = node
        self._inner = node.input.open(read_pass, in_order=True, cut=frame_bytes)
        self._frame_bytes = frame_bytes
        self._result = result
        self._room = room
        self._lock = threading.Lock()
        # What was measured of the frames that finished before their turn, by where they begin.
        self._waiting: dict[int, Any] = {}
        self._position = 0
        self._total: Any = None
        self.step = self._inner.step

    def fill(self, out: memoryview, start: int, work: Work) -> None:
        self._inner.fill(out, start, work)
        if self._room:
            self._room.write(out, start)
        for offset, length in pieces(len(out), self._frame_bytes):
            self._add(start + offset, self._node.fold.measure(out[offset : offset + length].toreadonly(), work))

    def _add(self, start: int, measured: Any) -> None:
        fold = self._node.fold
        with self._lock:
            self._waiting[start] = measured
            while self._position in self._waiting:
                measured = self._waiting.pop(self._position)
                self._total = fold.combine(self._total, measured) if self._position else measured
                self._position += self._frame_bytes
            if self._position >= max(1, self._node.input.size):
                self._result.data = fold.finish(self._total)
                self._result.fulfil()
