"""A strided view of one storage, which is the leaf behind nearly every tensor."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError
from weightcast.formats.common.quick_init import quick_init
from weightcast.formats.io.strides import dense_strides
from weightcast.formats.streaming.cursor import Cursor, RawCursor
from weightcast.formats.streaming.gather import open_strided
from weightcast.formats.streaming.read_pass import ReadPass
from weightcast.formats.streaming.storage import Storage
from weightcast.formats.streaming.values import Values

# The number of items and the stride in bytes of each axis.
Axes = tuple[tuple[int, int], ...]


@quick_init
@dataclass(frozen=True, slots=True)
class View(Values):
    """Bytes of a storage from `offset` on. They lie together unless there are `axes`, along which items then lie."""

    storage: Storage
    offset: int
    size: int = field()
    axes: Axes = ()
    # The size of an item, where there are axes.
    grain: int = 1

    input_ratio = 1
    is_heavy = False
    # Whether other tensors take the rest of the storage, so that its checksum can be put together from theirs.
    is_share = False

    @property
    def is_cheap_to_read_again(self) -> bool:
        return not self.axes and self.storage.decoder is None and self.storage.source.reads_are_cheap

    def _make_cursor(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        if in_order and not self.axes and self.size == self.storage.size:
            return read_pass.stream(self.storage)
        if self.axes:
            return open_strided(self.storage, self.offset, self.axes, self.grain, read_pass, in_order)
        source, offset = read_pass.locate(self.storage, scattered=not in_order)
        return RawCursor(source, offset + self.offset, self.size, read_pass.chunk_bytes)

    def __hash__(self) -> int:
        # Every tensor's values are hashed, so this takes only the fields that tell views apart in practice.
        return hash((self.storage, self.offset, self.size))

    def find_storages(self) -> Sequence[Storage]:
        return (self.storage,)

    def refusal(self) -> None:
        return None


class Whole(View):
    """All of a storage. Some formats store equal bytes only once, which is no tie, so this equals only itself."""

    __slots__ = ()
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, storage: Storage) -> None:
        View.__init__(self, storage, 0, storage.size)


def strided_view(
    storage: Storage, item_size: int, shape: Sequence[int], strides: Sequence[int], offset: int, limit: int
) -> View:
    """`strides` count items. The view starts at byte `offset` of the storage and must end by byte `limit`."""
    size = prod(shape) * item_size
    if not size:
        return View(storage, 0, 0)
    axes = () if strides == dense_strides(shape) else simplest_axes(shape, strides, item_size)
    end = offset + (reach(axes, item_size) if axes else size)
    if end > limit or end > storage.size:
        raise DamagedError(f"its offset and shape are out of range: they need {end:,} of {limit:,} bytes")
    if size > storage.size:
        limits.EXPANDED_BYTES.enforce(size)
    return View(storage, offset, size, axes, item_size if axes else 1)


def simplest_axes(shape: Sequence[int], strides: Sequence[int], item_size: int) -> Axes:
    """Drop the axes of one item, and merge neighbours that continue each other. Contiguous items need no axes."""
    axes: list[tuple[int, int]] = []
    for count, stride in zip(shape, strides, strict=True):
        if count > 1:
            stride *= item_size
            if axes and axes[-1][1] == count * stride:
                count *= axes.pop()[0]
            axes.append((count, stride))
    return () if len(axes) == 1 and axes[0][1] == item_size else tuple(axes)


def reach(axes: Sequence[tuple[int, int]], item_size: int) -> int:
    """The bytes from the start of the first item to the end of the last."""
    return sum((count - 1) * stride for count, stride in axes) + item_size
