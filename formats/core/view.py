"""A strided view of one storage: the source behind nearly every tensor."""

from collections.abc import Hashable, Sequence
from math import prod

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError
from weightcast.formats.core.cursor import Cursor, RawCursor
from weightcast.formats.core.gather import GatheringCursor
from weightcast.formats.core.read_pass import ReadPass
from weightcast.formats.core.storage import Storage
from weightcast.formats.core.values import Values


class View(Values):
    __slots__ = ("_axes", "_item_size", "_size", "offset", "storage")

    def __init__(
        self, storage: Storage, item_size: int, shape: Sequence[int], strides: Sequence[int], offset: int, limit: int
    ) -> None:
        """`strides` count items. The view starts at byte `offset` of the storage and must end by byte `limit`."""
        self.storage = storage
        self._item_size = item_size
        self._size = prod(shape) * item_size
        self.offset = offset if self._size else 0
        axes = _simplest_axes(shape, strides, item_size) if self._size else ()
        end = self.offset + sum((count - 1) * stride for count, stride in axes) + min(item_size, self._size)
        if end > min(limit, storage.size):
            raise DamagedError(f"its offset and shape are out of range: they need {end:,} of {limit:,} bytes")
        if self._size > storage.size:
            limits.EXPANDED_BYTES.enforce(self._size)
        # Empty for a contiguous view.
        self._axes = () if len(axes) == 1 and axes[0][1] == item_size else axes

    def open(self, read_pass: ReadPass, in_order: bool) -> Cursor:
        if in_order and not self._axes and self._size == self.storage.size:
            return read_pass.stream(self.storage)
        source, offset = read_pass.locate(self.storage, scattered=bool(self._axes) or not in_order)
        if self._axes:
            return GatheringCursor(source, offset + self.offset, self._axes, self._item_size, read_pass)
        return RawCursor(source, offset + self.offset, self._size, read_pass.chunk_bytes)

    def storages(self) -> Sequence[Storage]:
        return (self.storage,)

    def identity(self) -> Hashable:
        return self.storage, self.offset, self._size, self._axes


class Whole(View):
    """All of a storage. Formats that merge equal bytes share storages by chance, so this alone makes no tie."""

    __slots__ = ()

    def __init__(self, storage: Storage) -> None:
        self.storage, self.offset, self._size, self._item_size, self._axes = storage, 0, storage.size, 1, ()

    def identity(self) -> Hashable:
        return self


def _simplest_axes(shape: Sequence[int], strides: Sequence[int], item_size: int) -> tuple[tuple[int, int], ...]:
    """Counts and byte strides, without axes of one item, and with neighbours merged where they run on."""
    axes: list[tuple[int, int]] = []
    for count, stride in zip(shape, strides, strict=True):
        if count > 1:
            stride *= item_size
            if axes and axes[-1][1] == count * stride:
                count *= axes.pop()[0]
            axes.append((count, stride))
    return tuple(axes)
