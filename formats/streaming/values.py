"""Values: a description of how a tensor's bytes can be had. It holds none of them.

Values form a tree. The leaves say where bytes are stored, and every other node computes its bytes from its `inputs`.
Building the tree reads nothing. To get the bytes, the engine opens the root, which gives a cursor, and its workers ask
that cursor to fill their buffers.

Every node keeps this contract:

- It is a frozen dataclass, so two nodes are equal exactly if they are built in the same way from the same storages.
  Tensors with equal values, dtype and shape are tied.
- It names every node that it reads in `inputs`. Storages and refusals are derived from those. Unless it reads them side
  by side and in its own order, it says how in `reads`, from which remote data is fetched ahead.
- Its bytes don't depend on how they are cut into pieces, or on the number of threads.
- If it opens an input `in_order`, it reads all of that input once, from start to end. A pass ends by asserting this for
  every storage that has a checksum.
- It never changes a buffer that an input has filled, because a checksum may not have seen those bytes yet.
- It keeps no results. What it learns while computing, such as a count of overflows, it reports as a `Finding`.
  A tensor has the findings of each node below it once. Where tensors take slices of one node, only the first has them.

In return, a node's cursor is only ever asked for whole grains.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator, Hashable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from weightcast.formats.common.errors import Error
from weightcast.formats.io.byte_source import ByteSource, Extent, MemorySource
from weightcast.formats.streaming.cursor import Cursor, RawCursor, WholeGrainsCursor
from weightcast.formats.streaming.read_pass import ReadPass, Scratch
from weightcast.formats.streaming.storage import Storage

# The most input that a reader's smallest piece may need.
_MOST_INPUT_BYTES = 16 << 20
# A cursor's step suits its own bytes. From this ratio on, it must also be cut down to suit its input.
_STEEP_RATIO = 16


class Read(NamedTuple):
    """An input that is read while the node's own bytes are made, between these two fractions of them."""

    values: "Values"
    in_order: bool
    during: tuple[float, float] = (0, 1)
    # Of the nodes that give one key, only the first to be opened reads the input.
    key: Hashable = None


class ReadAhead(NamedTuple):
    """An input that is read whole beforehand. The result is kept under `key`, and serves every later tensor."""

    values: "Values"
    key: Hashable


class Values(ABC):
    """One node of the tree that gives a tensor's dense, row-major, little-endian bytes."""

    __slots__ = ()

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of bytes that this node gives."""

    @property
    def inputs(self) -> Sequence["Values"]:
        return ()

    @property
    def grain(self) -> int:
        """The bytes that can only be made together, such as one element, block or row."""
        return 1

    @property
    def input_ratio(self) -> int:
        """About how many bytes of input a worker holds for each byte that it makes. It is large for a row's scale."""
        return max((node.input_ratio for node in self.inputs), default=1)

    @property
    def is_cheap_to_read_again(self) -> bool:
        """Whether a second read costs no more than one of a scratch file would, as for a plain local tensor."""
        return False

    @property
    def has_findings(self) -> bool:
        """Whether the node itself may report a finding. If it is opened out of order, that takes a read of its own."""
        return False

    @property
    def is_slice(self) -> bool:
        """Whether it takes only a part of its input, of which other tensors may take the rest."""
        return False

    @property
    def reported_inputs(self) -> Sequence["Values"]:
        """The nodes just below this one whose findings its tensor gets."""
        return self.inputs

    @property
    def is_heavy(self) -> bool:
        """Whether making the bytes takes so much longer than writing them that it is worth every core."""
        return any(node.is_heavy for node in self.inputs)

    def reads(self, in_order: bool) -> Iterable[Read | ReadAhead | Extent]:
        """What opening this node will read. A wrong answer costs only speed."""
        return [Read(node, in_order) for node in self.inputs]

    def open(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        """Start reading. Only one thread at a time may call this.

        `in_order` promises that every byte will be asked for once, in order. `cut` promises that each piece begins at
        a multiple of that many bytes, and ends at one or at the end.
        """
        grain, ratio = self.grain, self.input_ratio
        if ratio > 1 and cut > grain and cut * ratio > _MOST_INPUT_BYTES:
            # The reader's pieces would each need too much input at once, as 1 MiB of per-row scales does.
            return RawCursor(*self.spill(read_pass), self.size, read_pass.chunk_bytes)
        cursor = self._make_cursor(read_pass, in_order, grain if cut % grain else cut)
        if ratio >= _STEEP_RATIO:
            cursor.step = min(cursor.step, max(1, read_pass.band_bytes // ratio))
        if cut % grain == 0:
            return cursor
        return WholeGrainsCursor(cursor, grain, self.size, read_pass, in_order)

    def spill(self, read_pass: ReadPass) -> tuple[ByteSource, int]:
        """Make all of the bytes into the scratch file, unless they are there already. Say where they lie."""
        return read_pass.spill(self, lambda: self.open(read_pass, True, self.grain), self.size, self.grain)

    @abstractmethod
    def _make_cursor(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        """As `open`, but `cut` is a multiple of the grain."""

    def find_storages(self) -> Sequence[Storage]:
        """Every storage below this node. A format that spreads its index among its data may have to read for this."""
        inputs = self.inputs
        if len(inputs) == 1:
            return inputs[0].find_storages()
        return [storage for node in inputs for storage in node.find_storages()]

    def validate(self, read_pass: ReadPass) -> None:
        """Check the rules that checksums don't cover, without producing the values."""
        for node in self.inputs:
            node.validate(read_pass)

    def refusal(self) -> Error | None:
        """Why the values can't be had, if they can't."""
        for node in self.inputs:
            if refusal := node.refusal():
                return refusal
        return None


@dataclass(frozen=True, slots=True)
class OfOneInput(Values):
    """A node with one input, and with the size of that unless it says otherwise."""

    input: Values

    @property
    def size(self) -> int:
        return self.input.size

    @property
    def inputs(self) -> Sequence[Values]:
        return (self.input,)


@dataclass(frozen=True, slots=True)
class Unreadable(Values):
    """Stands behind a tensor that can be listed but not converted."""

    error: Error
    storages: tuple[Storage, ...] = ()

    @property
    def size(self) -> int:
        return sum(storage.size for storage in self.storages)

    def _make_cursor(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        raise self.refusal()

    def find_storages(self) -> Sequence[Storage]:
        return self.storages

    def refusal(self) -> Error:
        # Callers add the file and the tensor to an error, so each gets a new one.
        return type(self.error)(self.error.cause, self.error.remedy)


@dataclass(frozen=True, slots=True)
class Constant(Values):
    """A few bytes that belong to the plan, and come from no file."""

    data: bytes
    # Equal values are tied, so constants that must each be written have different owners.
    owner: str = ""

    @property
    def size(self) -> int:
        return len(self.data)

    def _make_cursor(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        return RawCursor(MemorySource(self.data, "a constant"), 0, self.size, read_pass.chunk_bytes)


_PIECE_BYTES = 1 << 16


def peek(values: Values, cut: int, scratch_dir: str | None = None) -> Generator[memoryview, None, None]:
    """Yield the bytes in small pieces of whole `cut`s, on this thread and unchecked. Each lasts until the next."""
    with closing(Scratch(scratch_dir)) as scratch:
        read_pass = ReadPass(_PIECE_BYTES, scratch=scratch, verify=False)
        yield from read_pass.read_now(values.open(read_pass, in_order=True, cut=cut), values.size, cut)
