"""Index arithmetic for strided data, and the strided copy built on it."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import TYPE_CHECKING, Any

from weightcast.formats import native

if TYPE_CHECKING:
    from numpy.typing import NDArray

# An axis is a number of items, their stride in the input, and their stride in the output. Strides are in bytes.
Axis = tuple[int, int, int]
# The kernel transposes items of these sizes in vectors, but only if they are adjacent.
_VECTOR_ITEMS = 1, 2, 4


def dense_strides(shape: Sequence[int], item_size: int = 1) -> tuple[int, ...]:
    return _dense_strides(tuple(shape), item_size)


# Caching pays because a model has many tensors but few distinct shapes.
@lru_cache(maxsize=256)
def _dense_strides(shape: tuple[int, ...], item_size: int) -> tuple[int, ...]:
    strides = []
    for count in reversed(shape):
        strides.append(item_size)
        item_size *= count or 1
    return tuple(reversed(strides))


def dot(index: Sequence[int], strides: Sequence[int]) -> int:
    return sum(position * stride for position, stride in zip(index, strides, strict=True))


def row_major_boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, list[int], list[int]]]:
    """Cut a range of row-major elements into rectangular boxes. There are at most two boxes for each axis.

    Yields the first element of each box, that element's index, and the box's shape.
    """
    strides = dense_strides(shape)
    while start < stop:
        corner = [start // stride % count for count, stride in zip(shape, strides, strict=True)]
        if not shape:
            yield start, [], []
            return
        axis = next(axis for axis, stride in enumerate(strides) if start % stride == 0 and start + stride <= stop)
        count = min(shape[axis] - corner[axis], (stop - start) // strides[axis])
        yield start, corner, [*[1] * axis, count, *shape[axis + 1 :]]
        start += count * strides[axis]


def offsets(axes: Sequence[Axis]) -> Iterator[tuple[int, int]]:
    """Yield each item's offset in the input and in the output."""
    for index in product(*(range(count) for count, _, _ in axes)):
        yield dot(index, [axis[1] for axis in axes]), dot(index, [axis[2] for axis in axes])


def copy_strided(out: memoryview, data: memoryview, axes: Sequence[Axis], item_size: int) -> None:
    ordered = sorted((axis for axis in axes if axis[0] > 1), key=lambda axis: -axis[2])
    if not native.enabled():
        _as_array(out, ordered, 2, item_size)[...] = _as_array(data, ordered, 1, item_size)
        return
    # The kernel copies the last two axes together. It is fastest if they are the axis with the smallest input stride,
    # followed by the axis with the smallest output stride.
    if len(ordered) > 2:
        densest = min(ordered[:-1], key=lambda axis: axis[1])
        ordered.remove(densest)
        ordered.insert(-1, densest)
    if len(ordered) == 2 and ordered[0][1] == 2 * item_size < ordered[1][1] and item_size in _VECTOR_ITEMS:
        # For every other column, as of interleaved experts, it is quicker to transpose all and then take half.
        (rows, _, row_stride), (columns, in_stride, out_stride) = ordered
        row_bytes = columns * item_size
        all_rows = memoryview(bytearray((2 * rows - 1) * row_bytes))
        copy_strided(all_rows, data, [(2 * rows - 1, item_size, row_bytes), (columns, in_stride, item_size)], item_size)
        data, ordered = all_rows, [(rows, 2 * row_bytes, row_stride), (columns, item_size, out_stride)]
    native.kernels.copy_strided(native.vectorized(), out, data, ordered, item_size)


def _as_array(buffer: memoryview, axes: Sequence[Axis], side: int, item_size: int) -> "NDArray[Any]":
    import numpy as np

    dtype = f"u{item_size}" if item_size in (1, 2, 4, 8) else f"V{item_size}"
    return np.ndarray([axis[0] for axis in axes], dtype, buffer, strides=[axis[side] for axis in axes])
