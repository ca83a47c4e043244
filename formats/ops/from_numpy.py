"""A numpy array of any strides and byte order as a source."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from weightcast.formats.core.cursor import Cursor, Work
from weightcast.formats.core.read_pass import ReadPass
from weightcast.formats.core.storage import Storage
from weightcast.formats.core.values import Values
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.strides import row_major_boxes


class ArrayValues(Values):
    def __init__(self, array: NDArray[Any], dtype: DType) -> None:
        self._array = array
        self._dtype = dtype

    def open(self, read_pass: ReadPass, in_order: bool) -> Cursor:
        kind = _NibbleCursor if self._dtype is DType.F4 else _ArrayCursor
        return kind(self._array, read_pass.chunk_bytes)

    def storages(self) -> Sequence[Storage]:
        return ()


class _ArrayCursor(Cursor):
    def __init__(self, array: NDArray[Any], step: int) -> None:
        self._array = array
        self.step = step

    def fill(self, out: memoryview, start: int, work: Work) -> None:
        dtype = self._array.dtype
        flat = np.frombuffer(out, dtype if dtype.isnative else dtype.newbyteorder())
        self._copy(flat, start // dtype.itemsize)

    def _copy(self, flat: NDArray[Any], start: int) -> None:
        for first, corner, shape in row_major_boxes(self._array.shape, start, start + len(flat)):
            ranges = tuple(slice(low, low + count) for low, count in zip(corner, shape, strict=True))
            box = self._array[ranges] if ranges else self._array
            flat[first - start : first - start + box.size].reshape(shape)[...] = box


class _NibbleCursor(_ArrayCursor):
    """ml_dtypes gives each F4 value a byte; files give it half of one, the low half first."""

    def fill(self, out: memoryview, start: int, work: Work) -> None:
        codes = np.zeros(2 * len(out), np.uint8)
        self._copy(codes[: self._array.size - 2 * start].view(self._array.dtype), 2 * start)
        np.frombuffer(out, np.uint8)[:] = codes[::2] & 0xF | codes[1::2] << 4
