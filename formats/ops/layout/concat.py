"""The node that joins rectangular parts, split on any axes, into one tensor.

Where a row-major range of the whole meets a part, it meets it in a row-major range of that part. So reading the whole
in order reads each part in order, and each can be checked as it streams by.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, product
from math import prod
from typing import NamedTuple

from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.io.strides import copy_strided, dense_strides, dot, row_major_boxes
from weightcast.formats.streaming.cursor import Cursor, FunctionCursor, Work
from weightcast.formats.streaming.read_pass import ReadPass
from weightcast.formats.streaming.values import Read, Values

# Proving that the parts fit together takes 2 to this power steps for each.
_MOST_SPLIT_AXES = 8

_CornerAndShape = tuple[tuple[int, ...], tuple[int, ...]]


class Box(NamedTuple):
    """A box of the whole tensor: the index of its first element, its shape, and its row-major values."""

    corner: tuple[int, ...]
    shape: tuple[int, ...]
    values: Values


@dataclass(frozen=True, slots=True)
class Concat(Values):
    """Build one with `concat` or `end_to_end`, or else prove with `split_axes_of` that the parts cover the whole."""

    shape: tuple[int, ...]
    item_size: int
    # In the order of their corners. None of them is empty.
    parts: Sequence[Box]
    # The axes along which some part is smaller than the whole.
    split_axes: tuple[int, ...]

    @property
    def size(self) -> int:
        return prod(self.shape) * self.item_size

    @property
    def inputs(self) -> Sequence[Values]:
        return [part.values for part in self.parts]

    @property
    def grain(self) -> int:
        return self.item_size

    @property
    def is_cheap_to_read_again(self) -> bool:
        return all(part.values.is_cheap_to_read_again for part in self.parts)

    def parts_in_rows(self, first: int, last: int) -> Sequence[Box]:
        """At least those that reach into these rows. A stack may have hundreds of parts, of which a slice takes one."""
        if self.split_axes != (0,):
            return self.parts
        start, stop = (bisect_right(self.parts, row, key=lambda part: part.corner[0]) for row in (first, last))
        return self.parts[start - 1 : stop]

    def reads(self, in_order: bool) -> Iterable[Read]:
        for corner, shape, values in self.parts:
            yield Read(values, in_order, (corner[0] / self.shape[0], (corner[0] + shape[0]) / self.shape[0]))

    def _make_cursor(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        cursors = [part.values.open(read_pass, in_order, self.item_size) for part in self.parts]
        step = max((each.step for each in cursors), default=read_pass.chunk_bytes)
        if self.split_axes != (0,):
            return FunctionCursor(partial(_fill_boxes, self, cursors), step)
        starts = list(accumulate((part.values.size for part in self.parts), initial=0))
        return FunctionCursor(partial(_fill_rows, starts, cursors), step)


def concat(shape: tuple[int, ...], item_size: int, parts: Sequence[Box]) -> Values:
    filled = sorted((part for part in parts if prod(part.shape)), key=lambda part: part.corner)
    if any(part.values.size != prod(part.shape) * item_size for part in filled):
        raise DamagedError("a chunk's size does not match its shape")
    split_axes = split_axes_of(shape, [part[:2] for part in filled])
    return filled[0].values if len(filled) == 1 else Concat(shape, item_size, tuple(filled), split_axes)


def split_axes_of(shape: tuple[int, ...], parts: Sequence[_CornerAndShape]) -> tuple[int, ...]:
    """Check that the parts, sorted and none of them empty, cover the whole exactly once."""
    if any(not len(corner) == len(size) == len(shape) for corner, size in parts):
        raise DamagedError("a chunk's rank differs from the tensor's")
    return (0,) if _are_all_rows(shape, parts) else _axes_of_tiling(shape, parts)


def end_to_end(inputs: Iterable[Values], item_size: int) -> Values:
    """One input after another, as when tensors are stacked or a flat buffer is split among ranks."""
    parts, count = [], 0
    for values in inputs:
        parts.append(Box((count,), (values.size // item_size,), values))
        count += values.size // item_size
    return concat((count,), item_size, parts)


def _are_all_rows(shape: tuple[int, ...], parts: Sequence[_CornerAndShape]) -> bool:
    """The usual case is quick to prove: each part begins at the row where the one before it ends."""
    if not shape:
        return False
    row, row_shape, zeros = 0, shape[1:], (0,) * (len(shape) - 1)
    for corner, size in parts:
        if corner != (row, *zeros) or size[1:] != row_shape:
            return False
        row += size[0]
    return row == shape[0]


def _axes_of_tiling(shape: tuple[int, ...], parts: Sequence[_CornerAndShape]) -> tuple[int, ...]:
    """The axes that the parts are split on, once it is proved that they cover each element exactly once.

    That is so if, and only if, their corners, counted with alternating signs, cancel down to those of the whole.
    """
    split = [axis for axis, count in enumerate(shape) if any(at[axis] or n[axis] != count for at, n in parts)]
    if len(split) > _MOST_SPLIT_AXES:
        raise UnsupportedError(f"it is split on more than {_MOST_SPLIT_AXES} axes", "Save it in fewer chunks.")
    corners: Counter[tuple[int, ...]] = Counter()
    boxes = [(1, *part) for part in parts] + [(-1, (0,) * len(shape), shape)] * bool(prod(shape))
    for sign, low, size in boxes:
        for far in product((0, 1), repeat=len(split)):
            corner = tuple(low[axis] + is_far * size[axis] for axis, is_far in zip(split, far, strict=True))
            corners[corner] += -sign if sum(far) % 2 else sign
    if any(corners.values()):
        raise DamagedError(
            "its chunks overlap, leave a gap or are out of range",
            "Some ranks may not have finished saving. Copy the whole folder again, or save it anew.",
        )
    return tuple(split)


def _fill_rows(starts: list[int], cursors: list[Cursor], out: memoryview, start: int, work: Work) -> None:
    """Parts that are split only on the first axis follow one another, so each fills its share of `out` directly."""
    number = bisect_right(starts, start) - 1
    while out:
        length = min(len(out), starts[number + 1] - start)
        cursors[number].fill(out[:length], start - starts[number], work)
        out, start, number = out[length:], start + length, number + 1


def _fill_boxes(whole: Concat, cursors: list[Cursor], out: memoryview, start: int, work: Work) -> None:
    size, strides = whole.item_size, dense_strides(whole.shape, whole.item_size)
    for _, corner, shape in row_major_boxes(whole.shape, start // size, (start + len(out)) // size):
        for part, cursor in zip(whole.parts, cursors, strict=True):
            if overlap := _overlap(corner, shape, part):
                low, counts = overlap
                within = [position - origin for position, origin in zip(low, part.corner, strict=True)]
                data = work.borrow(prod(counts) * size)
                cursor.fill(data, dot(within, dense_strides(part.shape, size)), work)
                axes = list(zip(counts, dense_strides(counts, size), strides, strict=True))
                copy_strided(out[dot(low, strides) - start :], data, axes, size)


def _overlap(corner: list[int], shape: list[int], part: Box) -> tuple[list[int], list[int]] | None:
    lows, counts = [], []
    for start, count, part_start, part_count in zip(corner, shape, part.corner, part.shape, strict=True):
        low, high = max(start, part_start), min(start + count, part_start + part_count)
        if high <= low:
            return None
        lows.append(low)
        counts.append(high - low)
    return lows, counts
