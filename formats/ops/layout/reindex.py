"""Slices, transposes and permutations of other values, which may themselves be computed.

Each is a `Selection`: bytes at strides, as in numpy. A selection is carried as far down the tree as it will go. It is
composed with a selection below it, shared out among the parts of a join, and handed through arithmetic to the blocks
that it takes. So most end as views of a file, and only what stops on the way is gathered from a scratch file.
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from math import gcd, lcm, prod
from typing import NamedTuple

from weightcast.formats.io.strides import copy_strided, dense_strides, dot, row_major_boxes
from weightcast.formats.ops.blockwise import Blocks, Blockwise, Kernel
from weightcast.formats.ops.layout.concat import Box, Concat, concat
from weightcast.formats.streaming.cursor import Cursor, FunctionCursor, Work
from weightcast.formats.streaming.gather import GatheringCursor
from weightcast.formats.streaming.read_pass import ReadPass
from weightcast.formats.streaming.values import Constant, OfOneInput, Read, ReadAhead, Values
from weightcast.formats.streaming.view import Axes, View, reach, simplest_axes

# Items that move only within blocks of at most this size are rearranged in the stream, with no scratch file.
_LARGEST_STREAMED_BLOCK = 8 << 20
# Single items of a file are gathered, which is quicker for them, unless they move within blocks as small as this.
_SMALL_BLOCK = 4 << 10


def reindex(values: Values, item_size: int, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Values:
    """As numpy's `as_strided`. `strides` and `offset` count items, and the cheapest node that can do it is chosen."""
    if not prod(shape):
        if not values.size:
            return values
        return View(values.storage, 0, 0) if isinstance(values, View) else Constant(b"")
    axes = [(count, stride * item_size) for count, stride in zip(shape, strides, strict=True)]
    start, backwards = offset * item_size, _backwards(axes)
    if start < backwards or start + backwards + reach(axes, item_size) > values.size:
        raise AssertionError(f"The shape {shape} and strides {strides} reach outside an input of {values.size} bytes.")
    return _select(values, Selection.of(start, [*axes, (item_size, 1)], item_size))


class Selection(NamedTuple):
    """Runs of bytes that lie along `axes`, from `start` on. Each run is whole items. A stride may be negative."""

    start: int
    axes: Axes
    run: int
    item_size: int

    @classmethod
    def of(cls, start: int, byte_axes: Sequence[tuple[int, int]], item_size: int) -> "Selection":
        """The simplest form of some axes along which single bytes lie."""
        counts = [count for count, _ in byte_axes]
        axes = simplest_axes(counts, [stride for _, stride in byte_axes], 1) or ((prod(counts), 1),)
        if axes[-1][1] != 1:
            return cls(start, axes, 1, 1)
        return cls(start, axes[:-1], axes[-1][0], gcd(axes[-1][0], item_size))

    @property
    def byte_axes(self) -> Axes:
        return (*self.axes, (self.run, 1))

    @property
    def item_axes(self) -> Axes:
        return self.axes if self.run == self.item_size else (*self.axes, (self.run // self.item_size, self.item_size))

    @property
    def shape(self) -> list[int]:
        return [count for count, _ in self.byte_axes]

    @property
    def size(self) -> int:
        return prod(self.shape)


def _select(values: Values, selection: Selection) -> Values:
    start, axes, run, item_size = selection
    if not axes and run == values.size:
        return values
    if composed := _composed(values, selection):
        return composed
    if any(stride < 0 for _, stride in axes):
        return _flipped(values, selection)
    streamed = _streamed(values, selection)
    takes_all = selection.size == values.size
    if isinstance(values, View) and not values.axes:
        # One read in order then serves the checksum too, and a remote or deflated storage need not be spilled.
        if streamed and takes_all and (run > item_size or streamed.block_bytes <= _SMALL_BLOCK):
            return streamed
        layout = (selection.item_axes, item_size) if axes else ((), 1)
        return View(values.storage, values.offset + start, selection.size, *layout)
    if streamed and takes_all:
        return streamed
    carried = _of_blocks(values, selection) or _of_parts(values, selection)
    return carried or streamed or (_Gathered if axes else _Range)(values, selection)


def _flipped(values: Values, selection: Selection) -> Values:
    """The same items are selected forwards, and then reversed."""
    forwards = [(count, abs(stride)) for count, stride in selection.byte_axes]
    taken = _select(values, Selection.of(selection.start - _backwards(selection.axes), forwards, selection.item_size))
    strides = zip(selection.axes, dense_strides(selection.shape), strict=False)
    axes = tuple((count, dense if stride >= 0 else -dense) for (count, stride), dense in strides)
    return _Flipped(taken, selection._replace(start=_backwards(axes), axes=axes))


def _backwards(axes: Iterable[tuple[int, int]]) -> int:
    """How far the negative strides lead back from the first item."""
    return sum((count - 1) * -stride for count, stride in axes if stride < 0)


class _Move(NamedTuple):
    """An axis of a selection, as steps along one axis of the array that it selects from."""

    length: int
    axis: int
    step: int


def _moves(selection: Selection, shape: Sequence[int]) -> tuple[list[int], list[_Move]] | None:
    """The selection as a first index and moves in a row-major array of bytes, unless it wraps around an axis."""
    strides = dense_strides(shape)
    first = [selection.start // stride % count for count, stride in zip(shape, strides, strict=True)]
    lowest, highest = list(first), list(first)
    moves: list[_Move] = []
    for count, stride in reversed(selection.byte_axes):
        while count > 1:
            if not stride:
                return None
            axis = next(axis for axis, each in enumerate(strides) if each <= abs(stride))
            step, rest = divmod(stride, strides[axis])
            # An axis that is too long for this one goes on in the next, as a merged axis does.
            length = count if (count - 1) * abs(step) < shape[axis] else shape[axis] // abs(step)
            if rest or length < 2 or count % length:
                return None
            (highest if step > 0 else lowest)[axis] += (length - 1) * step
            moves.insert(0, _Move(length, axis, step))
            count, stride = count // length, stride * length
    stays_inside = min(lowest) >= 0 and all(index < count for index, count in zip(highest, shape, strict=True))
    return (first, moves) if stays_inside else None


def _composed(values: Values, outer: Selection) -> Values | None:
    """A selection of a selection, as one."""
    match values:
        case View(storage, offset, _, axes, item_size) if axes:
            source: Values = View(storage, 0, storage.size)
            inner = Selection.of(offset, [*axes, (item_size, 1)], item_size)
        case Reindex():
            source, inner = values.input, values.selection
        case _:
            return None
    if not (found := _moves(outer, inner.shape)):
        return None
    first, moves = found
    strides = [stride for _, stride in inner.byte_axes]
    axes_below = [(length, step * strides[axis]) for length, axis, step in moves]
    item_size = lcm(outer.item_size, inner.item_size)
    return _select(source, Selection.of(inner.start + dot(first, strides), axes_below, item_size))


def _of_blocks(values: Values, selection: Selection) -> Values | None:
    """Whole blocks are computed from just their own inputs, so each slice streams, and has only its own findings."""
    if not isinstance(values, Blockwise):
        return None
    start, axes, run, _ = selection
    block = values.out_bytes
    if any(each % block for each in (start, run, *(stride for _, stride in axes))):
        return None
    widths = list(zip(values.streams, values.in_bytes, strict=True))
    if (axes and not values.kernel.ignores_position) or any(stream.size % width for stream, width in widths):
        return None
    streams = []
    for stream, width in widths:
        scaled = [*((count, stride // block * width) for count, stride in axes), (run // block * width, 1)]
        streams.append(_select(stream, Selection.of(start // block * width, scaled, width if axes else 1)))
    first_block = 0 if values.kernel.ignores_position else values.first_block + start // block
    return replace(values, streams=tuple(streams), ragged_size=None, first_block=first_block)


def _of_parts(values: Values, selection: Selection) -> Values | None:
    """A selection of a join, as a join of selections. It may move only once along an axis that the parts share out."""
    if not isinstance(values, Concat) or gcd(selection.start, selection.run) % values.item_size:
        return None
    rank = len(values.shape)
    if not (found := _moves(selection, (*values.shape, values.item_size))):
        return None
    first, moves = found[0][:rank], [move for move in found[1] if move.axis < rank]
    shared = values.split_axes
    along = [move.axis for move in moves if move.axis in shared]
    if len(along) > len(set(along)):
        return None
    last_row = first[0] + sum((length - 1) * step for length, axis, step in moves if axis == 0)
    parts = (
        _of_part(each, first, moves, shared, values.item_size) for each in values.parts_in_rows(first[0], last_row)
    )
    return concat(tuple(move.length for move in moves), values.item_size, [part for part in parts if part])


def _of_part(part: Box, first: list[int], moves: list[_Move], shared: Sequence[int], item_size: int) -> Box | None:
    index = [position - corner for position, corner in zip(first, part.corner, strict=True)]
    corner, shape = [], []
    for length, axis, step in moves:
        skipped = 0
        if axis in shared:
            skipped = max(0, -(index[axis] // step))
            length = min(length, -((index[axis] - part.shape[axis]) // step)) - skipped
            index[axis] += skipped * step
        corner.append(skipped)
        shape.append(length)
    if min(shape, default=1) < 1 or not all(0 <= at < count for at, count in zip(index, part.shape, strict=True)):
        return None
    strides = dense_strides(part.shape)
    steps = [move.step * strides[move.axis] for move in moves]
    return Box(tuple(corner), tuple(shape), reindex(part.values, item_size, shape, steps, dot(index, strides)))


def _streamed(values: Values, selection: Selection) -> "_Streamed | None":
    """A node that reads all of its input in order, if the selection moves bytes only within small blocks."""
    start, axes, run, item_size = selection
    if not axes:
        return None
    blocks, block_bytes = axes[0]
    if start + reach(axes[1:], run) > block_bytes or blocks * block_bytes != values.size:
        if run == item_size or selection.size != values.size:
            return None
        block_bytes = values.size
    return _Streamed(values, selection, block_bytes) if block_bytes <= _LARGEST_STREAMED_BLOCK else None


@dataclass(frozen=True, slots=True)
class Reindex(OfOneInput):
    """A selection that can be carried no further down. Each subclass is one way to read it."""

    selection: Selection

    @property
    def size(self) -> int:
        return self.selection.size

    @property
    def grain(self) -> int:
        return self.selection.item_size

    @property
    def is_slice(self) -> bool:
        return self.size < self.input.size

    def reads(self, in_order: bool) -> Iterable[Read | ReadAhead]:
        return [Read(self.input, False)]

    def _make_cursor(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        with read_pass.slicing() if self.is_slice else nullcontext():
            return self._open_input(read_pass, in_order, cut)

    @abstractmethod
    def _open_input(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor: ...


class _Range(Reindex):
    __slots__ = ()

    def _open_input(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        inner, offset = self.input.open(read_pass, in_order=False, cut=1), self.selection.start
        return FunctionCursor(lambda out, start, work: inner.fill(out, offset + start, work), inner.step)


class _Gathered(Reindex):
    """Gathering takes many small reads, which only a file answers quickly."""

    __slots__ = ()
    input_ratio = 1

    def reads(self, in_order: bool) -> Iterable[ReadAhead]:
        return [ReadAhead(self.input, key=self.input)]

    def _open_input(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        file, offset = self.input.spill(read_pass)
        return GatheringCursor(file, offset + self.selection.start, self.selection.item_axes, self.grain, read_pass)


@dataclass(frozen=True, slots=True)
class _Streamed(Reindex):
    # Unless this is all of the input, the selection's first axis goes from each block to the next.
    block_bytes: int

    @property
    def grain(self) -> int:
        return self._blockwise().grain

    @property
    def input_ratio(self) -> int:
        return self._blockwise().input_ratio

    def reads(self, in_order: bool) -> Iterable[Read]:
        return [Read(self.input, in_order)]

    def _open_input(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        return self._blockwise().open(read_pass, in_order, cut)

    def _blockwise(self) -> Blockwise:
        blocks = self.input.size // self.block_bytes
        within = self.selection._replace(axes=self.selection.axes[blocks > 1 :])
        return Blockwise((self.input,), (self.block_bytes,), self.size // blocks, _Rearrange(self.block_bytes, within))


@dataclass(frozen=True, slots=True)
class _Rearrange(Kernel):
    block_bytes: int
    within: Selection

    def apply(self, out: memoryview, blocks: Blocks) -> None:
        data, (start, axes, run, _) = blocks.inputs[0], self.within
        counts, strides = zip((len(data) // self.block_bytes, self.block_bytes), *axes, strict=True)
        if out:
            copy_strided(out, data[start:], list(zip(counts, strides, dense_strides(counts, run), strict=True)), run)


class _Flipped(Reindex):
    """All of its input in its own order, but for the axes whose strides are negative."""

    __slots__ = ()

    def _open_input(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        inner = self.input.open(read_pass, in_order=False, cut=self.grain)
        return FunctionCursor(partial(self._fill, inner), inner.step)

    def _fill(self, inner: Cursor, out: memoryview, start: int, work: Work) -> None:
        """The mirror image of a row-major box is a row-major range too, so each box takes one read."""
        import numpy as np

        whole = self.selection.shape
        flipped = tuple(axis for axis, (_, stride) in enumerate(self.selection.axes) if stride < 0)
        for first, corner, shape in row_major_boxes(whole, start, start + len(out)):
            for axis in flipped:
                corner[axis] = whole[axis] - corner[axis] - shape[axis]
            data = work.borrow(prod(shape))
            inner.fill(data, dot(corner, dense_strides(whole)), work)
            runs = np.dtype((np.void, shape[-1]))
            np.ndarray(shape[:-1], runs, out, first - start)[...] = np.flip(np.ndarray(shape[:-1], runs, data), flipped)


class Share(View):
    """A range of a storage whose other ranges belong to other tensors. It is checked as it streams by."""

    __slots__ = ()
    is_share = True

    def _make_cursor(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        if in_order and self.size < self.storage.size:
            return read_pass.stream_part(self.storage, self.offset, self.size)
        return super()._make_cursor(read_pass, in_order, cut)


def share(values: Values, item_size: int, start: int, count: int) -> Values:
    """`count` items of a flat buffer, from item `start` on."""
    if isinstance(values, View) and not values.axes and (start + count) * item_size <= values.size:
        return Share(values.storage, values.offset + start * item_size, count * item_size)
    return reindex(values, item_size, (count,), (1,), start)
