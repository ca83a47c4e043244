"""Where a sparse tensor's entries lie: by coordinates, or by compressed rows or columns."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from weightcast.formats.common.errors import DamagedError
from weightcast.formats.core.cursor import Work
from weightcast.formats.core.read_pass import ReadPass
from weightcast.formats.core.tensor import Tensor, readable_dtype
from weightcast.formats.io.strides import dense_strides
from weightcast.formats.ops.elements import Elements

Positions = NDArray[np.int64]


class Pattern(ABC):
    entries: int
    # The dense block that each entry stands for, and its strides in the whole tensor.
    block: tuple[int, ...]
    block_strides: tuple[int, ...]

    def __init__(self, shape: tuple[int, ...], *parts: Tensor) -> None:
        if not all(readable_dtype(part).is_integer for part in parts):
            raise DamagedError("its sparse indices are not integers")
        self.shape = shape
        self.parts = parts
        self._strides = dense_strides(shape)

    @abstractmethod
    def positions(self, read_pass: ReadPass, work: Work, most: int) -> Iterator[Positions]:
        """The row-major position of each entry, in the order of the values, between 1 and `most` at a time."""


def _in_range(indices: NDArray[Any], count: int) -> Positions:
    for extreme in (int(indices.min()), int(indices.max())):
        if not 0 <= extreme < count:
            raise DamagedError(f"its sparse index {extreme:,} is out of range for a dimension of {count:,}")
    return indices.astype(np.int64, copy=False)


class Coordinates(Pattern):
    def __init__(self, shape: tuple[int, ...], coordinates: Tensor, rank: int, entries: int) -> None:
        """`coordinates` is a `rank` by `entries` matrix for the first `rank` axes."""
        super().__init__(shape, coordinates)
        if rank > len(shape) or coordinates.size != rank * entries:
            raise DamagedError("its sparse coordinates don't match its shape and its values")
        self._rank = rank
        self.entries = entries
        self.block, self.block_strides = shape[rank:], self._strides[rank:]

    def positions(self, read_pass: ReadPass, work: Work, most: int) -> Iterator[Positions]:
        coordinates = Elements(self.parts[0], read_pass)
        for start in range(0, self.entries, most):
            count = min(most, self.entries - start)
            positions = np.zeros(count, np.int64)
            for axis in range(self._rank):
                first = axis * self.entries + start
                indices = _in_range(coordinates.read(first, first + count, work), self.shape[axis])
                positions += indices * self._strides[axis]
            yield positions


class Compressed(Pattern):
    """CSR, or CSC if `by_columns`; with a `tile`, BSR or BSC. A line is a row or a column of tiles."""

    def __init__(
        self,
        shape: tuple[int, ...],
        pointers: Tensor,
        indices: Tensor,
        *,
        by_columns: bool = False,
        tile: tuple[int, ...] = (1, 1),
        ascending: bool = False,
    ) -> None:
        super().__init__(shape, pointers, indices)
        batch = pointers.shape[:-1]
        matrix = shape[len(batch) : len(batch) + 2]
        if len(matrix) != 2 or len(tile) != 2 or 0 in tile or matrix[0] % tile[0] or matrix[1] % tile[1]:
            raise DamagedError("its shape doesn't suit a compressed sparse matrix")
        strides = self._strides[len(batch) :]
        major, minor = (1, 0) if by_columns else (0, 1)
        self._lines, self._line_stride = matrix[major] // tile[major], strides[major] * tile[major]
        self._width, self._index_stride = matrix[minor] // tile[minor], strides[minor] * tile[minor]
        if pointers.shape != (*shape[: len(batch)], self._lines + 1):
            raise DamagedError(
                f"it has {pointers.size:,} sparse pointers, and needs {prod(batch) * (self._lines + 1):,}"
            )
        if not indices.shape or indices.shape[:-1] != batch:
            raise DamagedError("its sparse indices don't match its pointers")
        self._matrices = prod(batch)
        self._matrix_size = prod(shape[len(batch) :])
        self._ascending = ascending
        self.entries = indices.size
        self.block, self.block_strides = (*tile, *shape[len(batch) + 2 :]), strides

    def positions(self, read_pass: ReadPass, work: Work, most: int) -> Iterator[Positions]:
        pointers, indices = (Elements(part, read_pass) for part in self.parts)
        previous = -1
        for matrix in range(self._matrices):
            first = matrix * self.parts[1].shape[-1]
            for start, lines in self._lines_of_entries(pointers, matrix, read_pass, work, most):
                minors = _in_range(indices.read(first + start, first + start + len(lines), work), self._width)
                positions = matrix * self._matrix_size + lines * self._line_stride + minors * self._index_stride
                if self._ascending and (np.diff(positions, prepend=previous) <= 0).any():
                    raise DamagedError("its sparse columns don't strictly ascend within a row")
                previous = int(positions[-1])
                yield positions

    def _lines_of_entries(
        self, pointers: Elements, matrix: int, read_pass: ReadPass, work: Work, most: int
    ) -> Iterator[tuple[int, Positions]]:
        entries = self.parts[1].shape[-1]
        base = matrix * (self._lines + 1)
        for line in range(0, self._lines or 1, most):
            read_pass.ensure_running()
            last = min(line + most, self._lines)
            bounds = _in_range(pointers.read(base + line, base + last + 1, work), entries + 1)
            work.commit()
            if (line == 0 and bounds[0]) or (last == self._lines and bounds[-1] != entries) or any_falls(bounds):
                raise DamagedError(f"its sparse pointers must rise from 0 to the number of entries, {entries:,}")
            for start in range(int(bounds[0]), int(bounds[-1]), most):
                wanted = np.arange(start, min(start + most, int(bounds[-1])))
                yield start, np.searchsorted(bounds, wanted, side="right") + (line - 1)


def any_falls(numbers: Positions) -> bool:
    return bool((numbers[1:] < numbers[:-1]).any())
