"""The nodes of several tensors that come from one computation, such as a matrix's codes, scales and zero points.

The parts lie far apart in a file, in an order that its format decides, and each can be read alone. Whichever is read
first also makes those that are still to come, and leaves them in scratch files. So the input is computed once.

The first part is the main one: it is by far the largest, and it reports the findings. Safetensors may put it after the
other parts of all matrices, and then scratch holds the main parts of one file, and shrinks as that file grows. A main
part is not kept if it is quick to make from a plain stored weight, or if there is no room for it.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import lcm

from weightcast.formats.common.quick_init import quick_init
from weightcast.formats.ops.blockwise import Blocks, Blockwise, Kernel, blocks_in_a_grain
from weightcast.formats.ops.passthrough import open_unreported, unreported
from weightcast.formats.streaming.cursor import Cursor
from weightcast.formats.streaming.findings import Finding
from weightcast.formats.streaming.read_pass import ReadPass
from weightcast.formats.streaming.rooms import Room
from weightcast.formats.streaming.values import OfOneInput, Read, ReadAhead, Values

_MAIN = 0
# For each part, the bytes that it has for one block of the inputs, and in all.
Sizes = tuple[tuple[int, int], ...]


class PartsKernel(ABC):
    """The arithmetic of some parts. A subclass is a frozen dataclass, so that equal nodes compare equal."""

    __slots__ = ()
    # Whether any part costs about as much as all of them. `apply` is then always asked for all.
    makes_all = False

    @abstractmethod
    def apply(self, outs: Mapping[int, memoryview], blocks: Blocks) -> Finding | None:
        """Fill the parts with these numbers, which are not empty. Several threads call this at once."""


def parts_of(
    streams: tuple[Values, ...],
    in_bytes: tuple[int, ...],
    sizes: Sizes,
    kernel: PartsKernel,
    layer: str,
    tables: tuple[Values, ...] = (),
) -> list[Values]:
    """A node for each part. The inputs are as for `Blockwise`, and are not empty.

    Equal nodes are tied, and a loader needs every part under each layer's own name. So each node holds that name.
    """
    computation = _Computation(streams, in_bytes, sizes, kernel, layer, tables)
    return [_Part(computation, number) for number in range(len(sizes))]


def leading(values: Values, main: Values) -> Values:
    """The same bytes, for a tensor that is measured from the input of some parts, as a global scale is.

    Measuring leaves a costly input in scratch. If this tensor comes before the parts, it has them made at once.
    Otherwise the inputs of a whole file would wait there, and they are several times as large as the parts.
    """
    assert isinstance(main, _Part)
    return unreported(_Leading(values, main))


def copies(values: Values, count: int) -> list[Values]:
    """The same bytes, for tensors that each take some rows. Of a part, each would have to make all the rows."""
    if count == 1 or not isinstance(values, _Part):
        return [values] * count
    return parts_of((values,), (1,), ((1, values.size),) * count, _Copy(), values.computation.layer)


@dataclass(frozen=True, slots=True)
class _Copy(PartsKernel):
    def apply(self, outs: Mapping[int, memoryview], blocks: Blocks) -> None:
        for out in outs.values():
            out[:] = blocks.inputs[0]


@quick_init
@dataclass(frozen=True, slots=True)
class _Computation:
    """What all of the parts have in common."""

    streams: tuple[Values, ...]
    in_bytes: tuple[int, ...]
    sizes: Sizes
    kernel: PartsKernel
    layer: str
    tables: tuple[Values, ...]

    def __hash__(self) -> int:
        return hash(self.layer)


@dataclass(frozen=True, slots=True)
class _MakePart(Kernel):
    computation: _Computation
    number: int
    # Where to keep parts, by their numbers.
    rooms: Mapping[int, Room] | None = field(default=None, compare=False)

    is_heavy = True

    @property
    def reports(self) -> bool:
        return self.number == _MAIN or _MAIN in (self.rooms or ())

    def apply(self, out: memoryview, blocks: Blocks) -> Finding | None:
        if not out:
            return None
        rooms, outs = self.rooms or {}, {self.number: out}
        sizes, kernel = self.computation.sizes, self.computation.kernel
        count = -(-len(out) // sizes[self.number][0])
        for number, (block_bytes, size) in enumerate(sizes):
            if number != self.number and (number in rooms or kernel.makes_all):
                outs[number] = blocks.work.borrow(min(count * block_bytes, size - blocks.first * block_bytes))
        finding = kernel.apply(outs, blocks)
        for number, room in rooms.items():
            room.write(outs[number], blocks.first * sizes[number][0])
        return finding


@dataclass(frozen=True, slots=True)
class _Part(Values):
    """A plan may hold a million parts, so the node that makes one is built only when it is needed."""

    computation: _Computation
    number: int

    is_heavy = _MakePart.is_heavy

    def maker(self, rooms: Mapping[int, Room] | None = None) -> Blockwise:
        whole = self.computation
        (block_bytes, size), kernel = whole.sizes[self.number], _MakePart(whole, self.number, rooms)
        return Blockwise(whole.streams, whole.in_bytes, block_bytes, kernel, whole.tables, size)

    @property
    def size(self) -> int:
        return self.computation.sizes[self.number][1]

    @property
    def inputs(self) -> Sequence[Values]:
        return self.computation.streams + self.computation.tables

    @property
    def reported_inputs(self) -> Sequence[Values]:
        return (self.maker(),) if self.number == _MAIN else ()

    @property
    def grain(self) -> int:
        whole = self.computation
        return whole.sizes[self.number][0] * lcm(*map(blocks_in_a_grain, whole.streams, whole.in_bytes))

    @property
    def input_ratio(self) -> int:
        return self.maker().input_ratio

    @property
    def has_cheap_input(self) -> bool:
        return all(stream.is_cheap_to_read_again for stream in self.computation.streams)

    def reads(self, in_order: bool) -> Iterable[Read]:
        return [Read(self.maker(), in_order, key=self.computation if in_order else None)]

    def _make_cursor(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        if self.number == _MAIN:
            return self._open(read_pass, in_order, cut)
        return open_unreported(self._open, read_pass, in_order, cut)

    def _open(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        if not in_order:
            return self.maker().open(read_pass, in_order, cut)
        key, number = self.computation, self.number
        if number != _MAIN and cut > self.grain:
            # A large piece of a small part would need too much input at once.
            self.make_ahead(read_pass)
        return read_pass.take((key, number)) or self._open_and_keep(read_pass, self._reserve(read_pass, number), cut)

    # The cursors cope with any cut by themselves.
    open = _make_cursor

    def make_ahead(self, read_pass: ReadPass) -> None:
        """Have the workers make the parts into scratch before the current tensor, unless this one has been made."""
        if read_pass.scratch.parts_begun.get(self.computation, 0) >> self.number & 1:
            return
        if rooms := self._reserve(read_pass, None):
            read_pass.read_first(self._open_and_keep(read_pass, rooms, self.grain), self.size, self.grain)
            read_pass.allow_waiting_for(rooms.values())

    def _reserve(self, read_pass: ReadPass, streamed: int | None) -> dict[int, Room]:
        """Find room for the parts that no tensor has begun to make, other than the one that is streamed."""
        whole, scratch = self.computation, read_pass.scratch
        begun = scratch.parts_begun.get(whole, 0) | (0 if streamed is None else 1 << streamed)
        keeps_main = whole.kernel.makes_all or not self.has_cheap_input
        rooms = {}
        for number, (_, size) in enumerate(whole.sizes):
            is_wanted = not begun >> number & 1 and (number != _MAIN or keeps_main)
            if is_wanted and (room := scratch.parts.reserve(size, read_pass.threads)):
                rooms[number] = room
                begun |= 1 << number
        scratch.parts_begun[whole] = begun
        return rooms

    def _open_and_keep(self, read_pass: ReadPass, rooms: Mapping[int, Room], cut: int) -> Cursor:
        node, key = self.maker(rooms), self.computation
        if not rooms:
            return node.open(read_pass, True, cut)
        promises: dict[Hashable, Room] = {(key, number): room for number, room in rooms.items()}
        return read_pass.open_to_promise(promises, lambda: node.open(read_pass, True, cut))


@dataclass(frozen=True, slots=True)
class _Leading(OfOneInput):
    main: _Part

    @property
    def inputs(self) -> Sequence[Values]:
        return self.input, self.main

    input_ratio = 1

    def reads(self, in_order: bool) -> Iterable[Read | ReadAhead]:
        return [Read(self.input, in_order), ReadAhead(self.main.maker(), self.main.computation)]

    def _make_cursor(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        cursor = self.input.open(read_pass, in_order, cut)
        if not self.main.has_cheap_input:
            self.main.make_ahead(read_pass)
        return cursor
