"""What numpy's indices, axes and shapes mean. This is arithmetic on shapes, and knows nothing of values."""

import operator
from collections.abc import Iterable, Sequence
from math import prod
from types import EllipsisType
from typing import Any, NamedTuple, SupportsIndex, TypeGuard

from weightcast.formats.common import limits
from weightcast.formats.common.errors import OptionError, UnsupportedError
from weightcast.formats.io.strides import dense_strides

Index = SupportsIndex | slice | EllipsisType | None


class OutOfRangeError(OptionError, IndexError):
    """It is an IndexError too, as in numpy."""


class Strided(NamedTuple):
    """Some elements of a row-major array. The strides and the offset count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0


def indexed(shape: Sequence[int], key: Index | tuple[Index, ...]) -> Strided:
    indices = list(key) if isinstance(key, tuple) else [key]
    ellipses = [place for place, index in enumerate(indices) if index is Ellipsis]
    spare = len(shape) - sum(index is not None and index is not Ellipsis for index in indices)
    if len(ellipses) > 1:
        raise OutOfRangeError("an index can have only one ellipsis")
    if spare < 0:
        raise OutOfRangeError(f"there are too many indices for the shape {list(shape)}")
    place = ellipses[0] if ellipses else len(indices)
    indices[place : place + 1] = [slice(None)] * spare
    axes, offset = [], 0
    remaining = enumerate(zip(shape, dense_strides(shape), strict=True))
    for index in indices:
        if index is None:
            axes.append((1, 0))
            continue
        axis, (count, stride) = next(remaining)
        if isinstance(index, slice):
            try:
                taken = range(count)[index]
            except (TypeError, ValueError):
                raise OptionError(f"{index} needs whole numbers, and a step that is not 0") from None
            axes.append((len(taken), taken.step * stride))
            offset += taken.start * stride
        else:
            offset += _position(_single_index(index), count, f"axis {axis}, whose size is {count}", "index") * stride
    limits.RANK.enforce(len(axes))
    return Strided(tuple(count for count, _ in axes), tuple(stride for _, stride in axes), offset)


def _single_index(index: Any) -> int:
    # numpy takes True for a mask, and not for 1.
    if isinstance(index, bool) or not hasattr(index, "__index__") or is_sequence(index):
        raise UnsupportedError(
            f"it can be indexed by whole numbers, slices, ... and None, but not by a {type(index).__name__}",
            "Join the slices that you want with weightcast.concatenate or weightcast.stack.",
        )
    return whole_number(index, "an index")


def transposed(shape: Sequence[int], axes: Sequence[SupportsIndex]) -> Strided:
    order = [axis_number(axis, len(shape)) for axis in axes]
    if sorted(order) != list(range(len(shape))):
        raise OptionError(f"the axes {list(axes)} don't name each axis of the shape {list(shape)} once")
    strides = dense_strides(shape)
    return Strided(tuple(shape[axis] for axis in order), tuple(strides[axis] for axis in order))


def reshaped(shape: Sequence[int], wanted: Iterable[SupportsIndex]) -> tuple[int, ...]:
    asked = [whole_number(count, "a size") for count in wanted]
    known = prod(count for count in asked if count != -1)
    counts = tuple(prod(shape) // known if count == -1 and known else count for count in asked)
    if asked.count(-1) > 1 or min(counts, default=0) < 0 or prod(counts) != prod(shape):
        raise OptionError(f"the shape {list(shape)} can't be reshaped to {asked}")
    limits.RANK.enforce(len(counts))
    return counts


def axis_number(axis: SupportsIndex, rank: int) -> int:
    return _position(whole_number(axis, "an axis"), rank, f"a tensor of rank {rank}", "axis")


def whole_number(value: Any, subject: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise OptionError(f"{subject} must be a whole number, and not a {type(value).__name__}") from None


def listed_numbers(arguments: tuple[Any, ...]) -> Sequence[Any]:
    """numpy takes sizes and axes either as several arguments, or as one sequence."""
    return list(arguments[0]) if len(arguments) == 1 and is_sequence(arguments[0]) else arguments


def is_sequence(value: object) -> TypeGuard[Iterable[Any]]:
    """An array of no axes is a number."""
    return isinstance(value, Iterable) and getattr(value, "shape", None) != ()


def _position(number: int, count: int, within: str, subject: str) -> int:
    if not -count <= number < count:
        raise OutOfRangeError(f"{subject} {number} is out of range for {within}")
    return number % count
