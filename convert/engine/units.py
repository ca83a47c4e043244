"""Cuts tensors into pieces, and groups the pieces into the pipeline's units of about one chunk."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from weightcast.formats.core.cursor import Cursor, Work, pieces
from weightcast.formats.core.read_pass import ReadPass
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.core.writer import Consumer

_MOST_PIECES = 128
# Of a chunk. A unit this full is closed, or a step just short of a chunk would always be doubled.
_FULL = 0.75


class Piece(NamedTuple):
    tensor: Tensor
    cursor: Cursor
    start: int
    length: int
    total: int
    # None for bytes that are read only to be checked.
    consumer: Consumer | None


def units(tensors: Iterable[Tensor], consumer: Consumer, read_pass: ReadPass) -> Iterator[tuple[list[Piece], bool]]:
    """Each unit, and whether more may follow. Cursors are opened only as their turn comes."""
    unit: list[Piece] = []
    load = 0.0
    for tensor in tensors:
        for piece in _cut(tensor, consumer, read_pass):
            unit.append(piece)
            load += piece.length / min(piece.cursor.step or 1, read_pass.chunk_bytes)
            if load > _FULL or len(unit) == _MOST_PIECES or type(piece.cursor) is _Failing:
                yield unit, True
                unit, load = [], 0.0
    yield unit, False


def _cut(tensor: Tensor, consumer: Consumer, read_pass: ReadPass) -> Iterator[Piece]:
    cursor: Cursor
    try:
        item_size = tensor._readable_dtype().itemsize
        total, grain = tensor.nbytes, consumer.frame_bytes(tensor) or item_size
        cursor = tensor._values.open(read_pass, in_order=True)
    except BaseException as error:
        cursor, total, grain = _Failing(error), 0, 1
    if read_pass.owed:
        owed, read_pass.owed = read_pass.owed, []
        for check, size in owed:
            for start, length in pieces(size, check.step):
                yield Piece(tensor, check, start, length, size, None)
    for start, length in pieces(total, max(grain, cursor.step - cursor.step % grain)):
        yield Piece(tensor, cursor, start, length, total, consumer)


class _Failing(Cursor):
    """Carries an error to its place in the order, behind the checksums that may explain it."""

    step = 1

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def fill(self, out: memoryview, start: int, work: Work) -> None:
        raise self._error
