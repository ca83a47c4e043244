"""The node that computes each block of its bytes from the same block of each of its inputs.

A block may be an element, a group that shares a scale, or a row. This module does the reading, cutting and reporting,
so a new operation is only a `Kernel`.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import gcd, lcm
from typing import NamedTuple

from weightcast.formats.common.quick_init import quick_init
from weightcast.formats.streaming.cursor import Cursor, Work, pieces
from weightcast.formats.streaming.findings import Finding, Tally
from weightcast.formats.streaming.read_pass import ReadPass
from weightcast.formats.streaming.values import Read, Values

_FEWEST_BLOCKS = 8


class Table:
    """An input of which a kernel may read any part at any time, such as a tensor's scales."""

    def __init__(self, values: Values, read_pass: ReadPass) -> None:
        self.size = values.size
        self._cursor = values.open(read_pass, in_order=False, cut=1)
        self._lock = threading.Lock()
        self._all: memoryview | None = None

    def read(self, start: int, size: int, work: Work) -> memoryview:
        data = work.borrow(size)
        self._fill(data, start, work)
        return data.toreadonly()

    def read_all(self, work: Work) -> memoryview:
        """Read a small table once, and keep it for the tensor's other pieces."""
        with self._lock:
            if self._all is None:
                data = memoryview(bytearray(self.size))
                self._fill(data, 0, work)
                self._all = data.toreadonly()
            return self._all

    def _fill(self, data: memoryview, start: int, work: Work) -> None:
        if len(data) <= self._cursor.step:
            self._cursor.fill(data, start, work)
            return
        # A small table may be computed from a large input, and `work` would hold all of that until its commit.
        own_work = Work()
        for offset, length in pieces(len(data), self._cursor.step):
            self._cursor.fill(data[offset : offset + length], start + offset, own_work)
            own_work.commit()


class Blocks(NamedTuple):
    """What a kernel is given for one run of blocks."""

    # The run's bytes in each input. They are read-only, and last until the commit.
    inputs: Sequence[memoryview]
    # The number of the run's first block.
    first: int
    tables: Sequence[Table]
    work: Work


class Kernel(ABC):
    """The arithmetic of a `Blockwise` node. A subclass is a frozen dataclass, so that equal nodes compare equal."""

    __slots__ = ()
    # Whether the fields `target` and `saturate` make it cast its F32 results to a smaller type in the same step.
    can_round = False
    # As `Values.is_heavy`.
    is_heavy = False

    @abstractmethod
    def apply(self, out: memoryview, blocks: Blocks) -> Finding | None:
        """Fill all of `out`, which may be empty. Several threads call this at once."""

    @property
    def reports(self) -> bool:
        """Whether `apply` may return a finding."""
        return False

    @property
    def is_elementwise(self) -> bool:
        """Whether a block is one element, whose position does not matter. Then a transpose can be fused with this."""
        return False

    @property
    def ignores_position(self) -> bool:
        """Whether a block gives the same result wherever it lies. Then blocks can be picked before they are made."""
        return self.is_elementwise

    def before_narrowing(self) -> "Kernel":
        """This kernel as it should run when its F32 results are then cast to a smaller type.

        A kernel whose results can overflow F32 leaves them at the largest F32 and does not count them. The cast then
        finds them too large, so each is counted once and follows the cast's policy.
        """
        return self

    def saturating(self) -> "Kernel":
        """This kernel as it should run when a value that overflows is to become the largest finite one."""
        return self


@quick_init
@dataclass(frozen=True, slots=True)
class Blockwise(Values):
    """A block is `in_bytes[i]` bytes of each `streams[i]`, and becomes `out_bytes` bytes."""

    streams: tuple[Values, ...]
    in_bytes: tuple[int, ...]
    out_bytes: int
    kernel: Kernel
    tables: tuple[Values, ...] = ()
    # The size of the result, which need only be given where the last block is shorter than the others.
    ragged_size: int | None = None
    # Where this is a range of a larger node's blocks, the number that the kernel knows the first one by.
    first_block: int = 0
    size: int = field(init=False, compare=False)
    # As many blocks as make whole grains of every stream.
    grain: int = field(init=False, compare=False)
    input_ratio: int = field(init=False, compare=False)

    def __post_init__(self) -> None:
        size = self.ragged_size
        if size is None:
            size = self.streams[0].size // self.in_bytes[0] * self.out_bytes
        blocks, together, held = -(-size // self.out_bytes), 1, 0
        if len(self.streams) != len(self.in_bytes):
            raise AssertionError(f"There are {len(self.streams)} inputs, and {len(self.in_bytes)} sizes of blocks.")
        for number, stream in enumerate(self.streams):
            width = self.in_bytes[number]
            if -(-stream.size // width) != blocks:
                raise AssertionError(f"An input of {stream.size} bytes does not hold {blocks} blocks of {width} bytes.")
            held += width * stream.input_ratio
            if stream.grain > 1:
                together = lcm(together, blocks_in_a_grain(stream, width))
        object.__setattr__(self, "size", size)
        object.__setattr__(self, "grain", together * self.out_bytes)
        object.__setattr__(self, "input_ratio", held // self.out_bytes or 1)

    def __hash__(self) -> int:
        # Few nodes share their streams, and hashing the kernel too would take several times as long.
        return hash(self.streams)

    @property
    def inputs(self) -> Sequence[Values]:
        return self.streams + self.tables

    @property
    def has_findings(self) -> bool:
        return self.kernel.reports

    @property
    def is_heavy(self) -> bool:
        return self.kernel.is_heavy or any(node.is_heavy for node in self.streams)

    def reads(self, in_order: bool) -> Iterable[Read]:
        return [*(Read(node, in_order) for node in self.streams), *(Read(node, False) for node in self.tables)]

    def _make_cursor(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        grain = self.grain
        tally = read_pass.claim_findings(self) if self.kernel.reports else None
        if tally and not in_order:
            # Reads in any order may repeat or skip blocks, so the findings need a read of their own.
            read_pass.read_first(_BlockwiseCursor(self, read_pass, True, grain, tally), self.size, grain)
        cursor = _BlockwiseCursor(self, read_pass, in_order, cut, tally if in_order else None)
        # A fused cursor feeds the kernel from one input only, in the items that it gathers, which are its grain.
        narrows_items = self.out_bytes < self.in_bytes[0] == self.streams[0].grain
        if narrows_items and len(self.inputs) == 1 and self.kernel.is_elementwise:
            return cursor.fused_with_its_input() or cursor
        return cursor


def blocks_in_a_grain(stream: Values, width: int) -> int:
    """The fewest blocks of this width that make whole grains of the stream."""
    return stream.grain // gcd(stream.grain, width)


class _BlockwiseCursor(Cursor):
    def __init__(self, node: Blockwise, read_pass: ReadPass, in_order: bool, cut: int, tally: Tally | None) -> None:
        self._node = node
        self._tally = tally
        self._streams: list[tuple[Cursor, int, int]] = []
        blocks = widest = 1
        for number, stream in enumerate(node.streams):
            width = node.in_bytes[number]
            cursor = stream.open(read_pass, in_order, cut // node.out_bytes * width)
            self._streams.append((cursor, width, stream.size))
            if cursor.step // width > blocks:
                blocks = cursor.step // width
            if cursor.step > widest:
                widest = cursor.step
        self._tables = [Table(table, read_pass) for table in node.tables] if node.tables else ()
        # A result that is larger than its input should still fit the CPU's cache.
        self.step = min(blocks * node.out_bytes, 2 * widest, max(widest, read_pass.band_bytes // 2))
        if len(node.streams) > 1 and node.input_ratio > 2:
            # A worker holds a piece of every stream at once. A product is slow if it is made for very few rows.
            self.step = min(self.step, max(read_pass.chunk_bytes, _FEWEST_BLOCKS * node.out_bytes))

    def fill(self, out: memoryview, start: int, work: Work) -> None:
        first, count = start // self._node.out_bytes, -(-len(out) // self._node.out_bytes)
        inputs = []
        for cursor, width, size in self._streams:
            data = work.borrow(min(count * width, size - first * width))
            cursor.fill(data, first * width, work)
            inputs.append(data.toreadonly())
        self._apply(out, Blocks(inputs, self._node.first_block + first, self._tables, work))

    def fused_with_its_input(self) -> Cursor | None:
        return self._streams[0][0].narrowed(
            self._node.out_bytes, lambda out, data, work: self._apply(out, Blocks([data.toreadonly()], 0, (), work))
        )

    def _apply(self, out: memoryview, blocks: Blocks) -> None:
        finding = self._node.kernel.apply(out, blocks)
        if finding is not None and self._tally is not None:
            blocks.work.defer(self._tally.add, finding)
