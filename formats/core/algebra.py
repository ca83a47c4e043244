"""numpy's functions that join and split, for lazy tensors. The rest of the algebra is methods of `Tensor`."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import SupportsIndex

from weightcast.formats.common.errors import OptionError, UnsupportedError, located
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.tensor import Tensor, computed, in_items, origins_of, stored_type
from weightcast.formats.dtypes.dtype import CASTABLE, DType
from weightcast.formats.ops.blockwise import Blockwise
from weightcast.formats.ops.layout.concat import Box, Concat, concat
from weightcast.formats.ops.layout.indexing import axis_number, is_sequence, whole_number
from weightcast.formats.ops.layout.reindex import Reindex
from weightcast.formats.streaming.values import Values


def concatenate(tensors: Iterable[Tensor], axis: SupportsIndex | None = 0) -> Tensor:
    """Join tensors along an existing axis, as numpy does. Nothing is read until the result is used.

    The result has the first one's name. Floats of different types are joined as F32, or as F64 if one is that. Other
    types must agree. The tensors may be of several open checkpoints.
    """
    parts = _of_one_type(_listed(tensors))
    if axis is None:
        parts, axis = [part.reshape(-1) for part in parts], 0
    first = parts[0]
    with located(tensor=first.name):
        axis = axis_number(axis, first.ndim)
    for part in parts:
        if part.ndim != first.ndim or _with_size(part.shape, axis, first.shape[axis]) != first.shape:
            raise _misfit(part, first, f"Only axis {axis} may differ.")
    kind, item_shapes = stored_type(first), [in_items(part, part.shape) for part in parts]
    *starts, total = accumulate((shape[axis] for shape, _ in item_shapes), initial=0)
    boxes = [
        Box(_with_size((0,) * first.ndim, axis, start), shape, part.values)
        for start, (shape, _), part in zip(starts, item_shapes, parts, strict=True)
    ]
    values = concat(_with_size(boxes[0].shape, axis, total), item_shapes[0][1], boxes)
    shape = _with_size(first.shape, axis, sum(part.shape[axis] for part in parts))
    rounds_to = next((part.rounds_to for part in parts if part.rounds_to), None)
    origins = tuple(dict.fromkeys(origin for part in parts for origin in origins_of(part)))
    return replace(computed(first, values, kind, shape=shape, rounds_to=rounds_to), origins=origins)


def stack(tensors: Iterable[Tensor], axis: SupportsIndex = 0) -> Tensor:
    """Join tensors of one shape along a new axis, as numpy does. Otherwise it is like `concatenate`."""
    parts = _listed(tensors)
    first = parts[0]
    for part in parts:
        if part.shape != first.shape:
            raise _misfit(part, first, "Only tensors of one shape can be stacked.")
    with located(tensor=first.name):
        axis = axis_number(axis, first.ndim + 1)
    shape = (*first.shape[:axis], 1, *first.shape[axis:])
    return concatenate([part.reshape(shape) for part in parts], axis)


def split(
    tensor: Tensor, indices_or_sections: SupportsIndex | Iterable[SupportsIndex], axis: SupportsIndex = 0
) -> list[Tensor]:
    """Cut a tensor into a number of equal parts, or at the given indices, as numpy does."""
    [tensor] = _listed([tensor])
    with located(tensor=tensor.name):
        axis = axis_number(axis, tensor.ndim)
        count = tensor.shape[axis]
        if is_sequence(indices_or_sections):
            bounds = [0, *(whole_number(index, "an index") for index in indices_or_sections), count]
        else:
            sections = whole_number(indices_or_sections, "the number of parts")
            if sections < 1 or count % sections:
                raise OptionError(
                    f"axis {axis} has {count} entries, which don't make {sections} equal parts",
                    "Give the indices to cut at instead.",
                )
            bounds = [number * (count // sections) for number in range(sections + 1)]
    return [tensor[(*[slice(None)] * axis, slice(start, stop))] for start, stop in pairwise(bounds)]


def saturating(values: Values) -> Values:
    """A program's expression, in which each `astype` gives the largest finite value for one that overflows."""
    match values:
        case Blockwise(streams, kernel=kernel):
            return replace(values, streams=tuple(map(saturating, streams)), kernel=kernel.saturating())
        case Concat(parts=parts):
            return replace(values, parts=tuple(part._replace(values=saturating(part.values)) for part in parts))
        case Reindex():
            return replace(values, input=saturating(values.input))
    return values


def _listed(tensors: Iterable[Tensor]) -> list[Tensor]:
    parts = list(tensors)
    if not parts:
        raise OptionError("there are no tensors to join")
    for part in parts:
        if not isinstance(part, Tensor):
            raise OptionError(
                f"only a checkpoint's tensors can be joined or split, and not a {type(part).__name__}",
                "Take them from `checkpoint.tensors`. For arrays, use numpy's function on what `read_tensor` gives.",
            )
    return parts


def _of_one_type(parts: list[Tensor]) -> list[Tensor]:
    kinds = list(dict.fromkeys(map(stored_type, parts)))
    if len(kinds) == 1:
        return parts
    if not all(kind in CASTABLE for kind in kinds):
        odd = next(part for part in parts if stored_type(part) != kinds[0])
        raise UnsupportedError(
            f"it is {kinds[1]}, and can't be joined to {quoted(parts[0].name)}, which is {kinds[0]}",
            "Only floats may differ in type. Join the arrays that `read_tensor` gives instead.",
            tensor=odd.name,
        )
    return [part.astype(DType.F64 if DType.F64 in kinds else DType.F32) for part in parts]


def _with_size(shape: tuple[int, ...], axis: int, count: int) -> tuple[int, ...]:
    return (*shape[:axis], count, *shape[axis + 1 :])


def _misfit(part: Tensor, first: Tensor, remedy: str) -> OptionError:
    cause = f"its shape {list(part.shape)} does not fit the shape {list(first.shape)} of {quoted(first.name)}"
    return OptionError(cause, remedy, tensor=part.name)
