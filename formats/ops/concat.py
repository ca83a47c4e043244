"""A tensor stored as rectangular chunks, split on any axes.

Where a row-major range of the whole meets a chunk, it meets it in a row-major range of that chunk. So reading the
whole in order reads each chunk in order, and each can be checked as it streams by.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import product
from math import prod
from typing import NamedTuple

from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.core.cursor import Cursor, Work
from weightcast.formats.core.read_pass import ReadPass
from weightcast.formats.core.storage import Storage
from weightcast.formats.core.values import Values
from weightcast.formats.io.strides import copy_strided, dense_strides, dot, row_major_boxes

# Proving that the chunks fit together takes 2 to this power steps for each.
_MOST_SPLIT_AXES = 8


class Chunk(NamedTuple):
    corner: tuple[int, ...]
    shape: tuple[int, ...]
    # Each chunk has an index of its own, which is not read until its values are wanted.
    load: Callable[[], Values]


class Joined(Values):
    def __init__(self, shape: tuple[int, ...], item_size: int, chunks: Sequence[Chunk]) -> None:
        if any(not len(chunk.corner) == len(chunk.shape) == len(shape) for chunk in chunks):
            raise DamagedError("a chunk's rank differs from the tensor's")
        self.shape = shape
        self.item_size = item_size
        self.chunks = [chunk for chunk in chunks if prod(chunk.shape)]
        _ensure_tiling(shape, self.chunks)

    @cached_property
    def _parts(self) -> list[Values]:
        return [chunk.load() for chunk in self.chunks]

    def open(self, read_pass: ReadPass, in_order: bool) -> Cursor:
        cursors = [part.open(read_pass, in_order) for part in self._parts]
        return cursors[0] if len(cursors) == 1 else _JoiningCursor(self, cursors, read_pass.chunk_bytes)

    def storages(self) -> Sequence[Storage]:
        return [storage for part in self._parts for storage in part.storages()]


def _ensure_tiling(shape: tuple[int, ...], chunks: Sequence[Chunk]) -> None:
    """Boxes cover a box exactly once each place just if their corners, counted with signs, cancel down to its own."""
    split = [axis for axis, count in enumerate(shape) if any(c.corner[axis] or c.shape[axis] != count for c in chunks)]
    if len(split) > _MOST_SPLIT_AXES:
        raise UnsupportedError(f"it is split on more than {_MOST_SPLIT_AXES} axes", "Save it in fewer chunks.")
    corners: Counter[tuple[int, ...]] = Counter()
    boxes = [(1, chunk.corner, chunk.shape) for chunk in chunks] + [(-1, (0,) * len(shape), shape)] * bool(prod(shape))
    for sign, low, size in boxes:
        for far in product((0, 1), repeat=len(split)):
            corner = tuple(low[axis] + is_far * size[axis] for axis, is_far in zip(split, far, strict=True))
            corners[corner] += -sign if sum(far) % 2 else sign
    if any(corners.values()):
        raise DamagedError(
            "its chunks overlap, leave a gap or are out of range",
            "Some ranks may not have finished saving. Copy the whole folder again, or save it anew.",
        )


class _JoiningCursor(Cursor):
    def __init__(self, joined: Joined, cursors: list[Cursor], chunk_bytes: int) -> None:
        self._joined = joined
        self._cursors = cursors
        self._strides = dense_strides(joined.shape, joined.item_size)
        self.step = max((cursor.step for cursor in cursors), default=chunk_bytes)

    def fill(self, out: memoryview, start: int, work: Work) -> None:
        size = self._joined.item_size
        for _, corner, shape in row_major_boxes(self._joined.shape, start // size, (start + len(out)) // size):
            for chunk, cursor in zip(self._joined.chunks, self._cursors, strict=True):
                if overlap := _overlap(corner, shape, chunk):
                    low, counts = overlap
                    within = [position - origin for position, origin in zip(low, chunk.corner, strict=True)]
                    data = work.borrow(prod(counts) * size)
                    cursor.fill(data, dot(within, dense_strides(chunk.shape, size)), work)
                    axes = list(zip(counts, dense_strides(counts, size), self._strides, strict=True))
                    copy_strided(out[dot(low, self._strides) - start :], data, axes, size)


def _overlap(corner: list[int], shape: list[int], chunk: Chunk) -> tuple[list[int], list[int]] | None:
    lows, counts = [], []
    for start, count, chunk_start, chunk_count in zip(corner, shape, chunk.corner, chunk.shape, strict=True):
        low, high = max(start, chunk_start), min(start + count, chunk_start + chunk_count)
        if high <= low:
            return None
        lows.append(low)
        counts.append(high - low)
    return lows, counts
