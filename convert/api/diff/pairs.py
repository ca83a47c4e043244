"""Two tensors as one value source, so that the pipeline reads, checks and compares them side by side."""

from collections.abc import Sequence

import numpy as np

from weightcast.api.diff.distances import Distance, Worst, distance
from weightcast.api.diff.tolerances import Tolerance
from weightcast.formats.core.cursor import Cursor, Work
from weightcast.formats.core.read_pass import ReadPass
from weightcast.formats.core.storage import Storage
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.core.values import Values
from weightcast.formats.dtypes.as_numpy import as_numbers, has_numbers
from weightcast.formats.dtypes.converter import DTypeConverter

# Any type's values fill whole bytes in groups of this many.
_GROUP = 8
# Small enough for the temporaries to stay in the cache.
_BLOCK = 1 << 15


class Pair(Values):
    """Yields the reference's bytes, and leaves the outcome in `distance`."""

    def __init__(self, reference: Tensor, other: Tensor, tolerance: Tolerance, converter: DTypeConverter) -> None:
        self.reference = reference
        self.other = other
        self.tolerance = tolerance
        self.converter = converter
        self.distance = Distance()

    def open(self, read_pass: ReadPass, in_order: bool) -> Cursor:
        cursors = [tensor._values.open(read_pass, in_order) for tensor in (self.reference, self.other)]
        return _ComparingCursor(self, cursors[0], cursors[1], read_pass.band_bytes)

    def storages(self) -> Sequence[Storage]:
        return [*self.reference._values.storages(), *self.other._values.storages()]

    def add(self, later: Distance, offset: int) -> None:
        self.distance = self.distance.plus(later, offset)


class _ComparingCursor(Cursor):
    def __init__(self, pair: Pair, reference: Cursor, other: Cursor, band_bytes: int) -> None:
        self._pair = pair
        self._reference, self._other = reference, other
        self._types = left, right = pair.reference._readable_dtype(), pair.other._readable_dtype()
        # A type's `bits` is also the size of a group in bytes.
        groups = min(max(reference.step // left.bits, other.step // right.bits), band_bytes // (left.bits + right.bits))
        self.step = max(1, groups) * left.bits

    def fill(self, out: memoryview, start: int, work: Work) -> None:
        left, right = self._types
        first = start // left.bits * _GROUP
        count = min(len(out) * 8 // left.bits, self._pair.reference.size - first)
        other = work.borrow(right.nbytes(count))
        self._reference.fill(out, start, work)
        self._other.fill(other, right.nbytes(first), work)
        if left is right and _same_bytes(out, other):
            return
        found = Distance()
        for done in range(0, count, _BLOCK):
            stop = min(done + _BLOCK, count)
            blocks = out[left.nbytes(done) : left.nbytes(stop)], other[right.nbytes(done) : right.nbytes(stop)]
            found = found.plus(self._compare(*blocks, stop - done), done)
        work.defer(self._pair.add, found, first)

    def _compare(self, reference: memoryview, other: memoryview, count: int) -> Distance:
        left, right = self._types
        if not has_numbers(left):
            # We can tell only which bytes differ, and not by how much.
            differing = np.flatnonzero(np.frombuffer(reference, np.uint8) != np.frombuffer(other, np.uint8))
            worst = Worst(np.inf, int(differing[0]) * 8 // left.bits) if differing.size else Worst()
            return Distance(differing.size, worst, worst)
        converter = self._pair.converter
        values = as_numbers(reference, left, converter)[:count], as_numbers(other, right, converter)[:count]
        return distance(*values, self._pair.tolerance)


def _same_bytes(left: memoryview, right: memoryview) -> bool:
    word = np.uint8 if len(left) % 8 else np.uint64
    return bool(np.array_equal(np.frombuffer(left, word), np.frombuffer(right, word)))
