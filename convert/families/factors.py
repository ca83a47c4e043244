"""Applies a rule to an adapter's update, which is the product of two thin matrices, without computing that product.

Both factors have the axes of the weight, and then one for the rank. A factor has the length 1 along each axis that it
does not span, so the update is their elementwise product, summed over the rank. An operation then moves only the factor
that spans its axis. A rule that makes one axis of rows and columns has no such form, and is refused.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Flag, auto
from itertools import accumulate, pairwise
from typing import NamedTuple

from weightcast.families.rules import (
    From,
    Inverse,
    Multiply,
    On,
    Operation,
    Regroup,
    Reverse,
    Rule,
    Split,
    Swap,
    Unflatten,
)
from weightcast.formats.core.algebra import concatenate, stack
from weightcast.formats.core.tensor import Tensor, computed, readable_dtype
from weightcast.formats.ops.layout.reindex import reindex
from weightcast.formats.streaming.values import Constant


class NotLowRankError(Exception):
    """The result of an operation is no product of two thin matrices."""


class _Side(Flag):
    """Which factors span an axis. Both span that of the experts."""

    LEFT = auto()
    RIGHT = auto()
    BOTH = LEFT | RIGHT


class Product(NamedTuple):
    """`scale` times `left`, which is [..., rows, rank], times `right`, which is [..., rank, columns]."""

    left: Tensor
    right: Tensor
    scale: float

    @property
    def rank(self) -> int:
        return self.left.shape[-1]

    def with_scale(self, scale: float) -> "Product":
        """The same update. The left factor makes up for the difference, in F32."""
        if math.isclose(scale, self.scale, rel_tol=1e-7):
            return self
        [left] = Multiply(self.scale / scale).apply([self.left])
        return Product(replace(left, rounds_to=None), self.right, scale)


class _Term(NamedTuple):
    """A product whose factors both have the weight's axes, and then the rank."""

    left: Tensor
    right: Tensor
    scale: float


class _Update(NamedTuple):
    """The sum of its terms. A weight that is not adapted has none."""

    shape: tuple[int, ...]
    sides: tuple[_Side, ...]
    terms: Sequence[_Term]

    def moved(self, axis: int, move: Callable[[Tensor], Tensor]) -> list[_Term]:
        """The terms, after a change to each factor that spans this axis."""
        left_moves, right_moves = _Side.LEFT in self.sides[axis], _Side.RIGHT in self.sides[axis]
        return [
            _Term(move(left) if left_moves else left, move(right) if right_moves else right, scale)
            for left, right, scale in self.terms
        ]


def stacked(experts: Sequence[Product | None]) -> Product | None:
    """One product for a stack. Zeros stand for an expert that has none, and fill up a lower rank."""
    given = [each for each in experts if each]
    if not given:
        return None
    widest = max(given, key=lambda each: each.rank)
    nothing = Product(_zeros(widest.left, widest.left.shape), _zeros(widest.right, widest.right.shape), widest.scale)
    parts = [(each or nothing).with_scale(widest.scale) for each in experts]
    left = stack([_padded(each.left, 1, widest.rank) for each in parts])
    return Product(left, stack([_padded(each.right, 0, widest.rank) for each in parts]), widest.scale)


def through_rule(
    rule: Rule, shapes: Sequence[tuple[int, ...]], products: Sequence[Product | None]
) -> list[Product | None]:
    """The updates of a rule's results, from those of the matrices or stacks that it takes."""
    updates = [_as_update(shape, product) for shape, product in zip(shapes, products, strict=True)]
    for operation in rule.operations:
        updates = _applied(operation, updates)
    return [_as_product(update) for update in updates]


def _as_update(shape: tuple[int, ...], product: Product | None) -> _Update:
    sides = (*[_Side.BOTH] * (len(shape) - 2), _Side.LEFT, _Side.RIGHT)
    if product is None:
        return _Update(shape, sides, [])
    left, right, scale = product
    return _Update(shape, sides, [_Term(left[..., None, :], right.swapaxes(-1, -2)[..., None, :, :], scale)])


def _as_product(update: _Update) -> Product | None:
    """Several terms make one product of a higher rank."""
    if not update.terms:
        return None
    *leading, rows, columns = update.sides
    if {rows, columns} != {_Side.LEFT, _Side.RIGHT} or any(side is not _Side.BOTH for side in leading):
        raise NotLowRankError
    scale, products = update.terms[0].scale, []
    for term in update.terms:
        left, right = (term.left, term.right) if rows is _Side.LEFT else (term.right, term.left)
        products.append(Product(left[..., 0, :], right[..., 0, :, :].swapaxes(-1, -2), term.scale).with_scale(scale))
    lefts, rights, _ = zip(*products, strict=True)
    return Product(concatenate(lefts, -1), concatenate(rights, -2), scale)


def _applied(operation: Operation, updates: list[_Update]) -> list[_Update]:
    match operation := _forwards(operation):
        case Swap(one, other):
            return [_swapped(each, one, other) for each in updates]
        case Unflatten(axis, length):
            return [_reshaped(each, axis, 1, (length, each.shape[axis] // length)) for each in updates]
        case Inverse(Unflatten(axis)):
            return [_reshaped(each, axis, 2, (math.prod(each.shape[axis : axis + 2]),)) for each in updates]
        case Regroup(axis) | Inverse(Regroup(axis)):
            return [each._replace(terms=each.moved(axis, lambda it: operation.apply([it])[0])) for each in updates]
        case Split(axis, lengths):
            return _cut(updates[0], axis, list(accumulate(lengths[:-1])))
        case Inverse(Split(axis)):
            return [_joined(updates, axis)]
        case Reverse() | Inverse(Reverse()):
            return updates[::-1]
        case Multiply(factor):
            return [
                each._replace(terms=[it._replace(scale=it.scale * factor) for it in each.terms]) for each in updates
            ]
        case On(at, inner):
            return [*updates[:at], *_applied(inner, updates[at : at + 1]), *updates[at + 1 :]]
        case From(axis, start, inner):
            return [_joined(_applied(On(1, inner), _cut(updates[0], axis, [start])), axis)]
    raise NotLowRankError


def _forwards(operation: Operation) -> Operation:
    """An inverse as the plain operation that does the same, where there is one."""
    match operation:
        case Inverse(Swap() as swap):
            return swap
        case Inverse(Multiply(factor)):
            return Multiply(1 / factor)
        case Inverse(On(_, inner) | From(_, _, inner) as outer):
            return outer._replace(operation=Inverse(inner))
        case Inverse(Inverse(inner)):
            return _forwards(inner)
    return operation


def _swapped(update: _Update, one: int, other: int) -> _Update:
    order = list(range(len(update.shape)))
    order[one], order[other] = order[other], order[one]
    terms = [
        _Term(left.transpose(*order, -1), right.transpose(*order, -1), scale) for left, right, scale in update.terms
    ]
    return _Update(tuple(update.shape[axis] for axis in order), tuple(update.sides[axis] for axis in order), terms)


def _reshaped(update: _Update, axis: int, count: int, lengths: tuple[int, ...]) -> _Update:
    """`count` axes, from this one on, become axes of these lengths."""
    end = axis + count
    if len(set(update.sides[axis:end])) > 1:
        raise NotLowRankError
    side = update.sides[axis]

    def reshaped(factor: Tensor, own: _Side) -> Tensor:
        return factor.reshape(
            *factor.shape[:axis], *(each if own in side else 1 for each in lengths), *factor.shape[end:]
        )

    return _Update(
        (*update.shape[:axis], *lengths, *update.shape[end:]),
        (*update.sides[:axis], *[side] * len(lengths), *update.sides[end:]),
        [_Term(reshaped(left, _Side.LEFT), reshaped(right, _Side.RIGHT), scale) for left, right, scale in update.terms],
    )


def _cut(update: _Update, axis: int, indices: Sequence[int]) -> list[_Update]:
    def piece(start: int, stop: int) -> _Update:
        terms = update.moved(axis, lambda factor: factor[(*[slice(None)] * axis, slice(start, stop))])
        return _Update(_with_length(update.shape, axis, stop - start), update.sides, terms)

    return [piece(start, stop) for start, stop in pairwise([0, *indices, update.shape[axis]])]


def _joined(pieces: Sequence[_Update], axis: int) -> _Update:
    """Pieces that were cut from one update still share the factor that does not span the axis, and so make one term.

    Any other term is zero outside its own piece.
    """
    sides = pieces[0].sides
    if any(piece.sides != sides for piece in pieces):
        raise NotLowRankError
    groups: dict[object, dict[int, _Term]] = {}
    for number, piece in enumerate(pieces):
        for place, term in enumerate(piece.terms):
            shared = {_Side.LEFT: term.right.values, _Side.RIGHT: term.left.values}.get(sides[axis])
            groups.setdefault((shared, place, term.scale, term.left.shape[-1]), {})[number] = term

    def joined(factors: dict[int, Tensor], own: _Side) -> Tensor:
        like = next(iter(factors.values()))
        if own not in sides[axis]:
            return like
        shapes = (_with_length(like.shape, axis, piece.shape[axis]) for piece in pieces)
        return concatenate([factors.get(number) or _zeros(like, shape) for number, shape in enumerate(shapes)], axis)

    terms = [
        _Term(
            joined({number: term.left for number, term in group.items()}, _Side.LEFT),
            joined({number: term.right for number, term in group.items()}, _Side.RIGHT),
            next(iter(group.values())).scale,
        )
        for group in groups.values()
    ]
    return _Update(_with_length(pieces[0].shape, axis, sum(piece.shape[axis] for piece in pieces)), sides, terms)


def _with_length(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _padded(factor: Tensor, axis: int, length: int) -> Tensor:
    if not (lacking := length - factor.shape[axis]):
        return factor
    return concatenate([factor, _zeros(factor, _with_length(factor.shape, axis, lacking))], axis)


def _zeros(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    dtype = readable_dtype(like)
    values = reindex(Constant(bytes(dtype.itemsize)), dtype.itemsize, (math.prod(shape),), (0,), 0)
    return computed(like, values, dtype, shape=shape, rounds_to=like.rounds_to)
