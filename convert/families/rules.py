"""Rules turn some tensors into others, by operations that each have an inverse. So one rule serves both directions.

A rule is only data. Its operations are lazy, and a result is computed while it is written.
"""

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol

from weightcast.formats.core.algebra import concatenate, split
from weightcast.formats.core.tensor import Tensor, computed, readable_dtype
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops.blockwise import Blocks, Blockwise, Kernel
from weightcast.formats.streaming.values import Constant

_F32_BYTES = 4
# The exponential of this is infinite in F32, and still fits a Python float.
_HUGE_EXPONENT = 100.0


class Operation(Protocol):
    def apply(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]: ...

    def undo(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]: ...


class Rule(NamedTuple):
    """Names are those within a layer. A single name needs no list, and with no targets the runtime names the result."""

    sources: str | Sequence[str]
    targets: str | Sequence[str] = ()
    operations: Sequence[Operation] = ()

    @property
    def inputs(self) -> Sequence[str]:
        return [self.sources] if isinstance(self.sources, str) else self.sources

    @property
    def outputs(self) -> Sequence[str]:
        return [self.targets] if isinstance(self.targets, str) else self.targets

    def apply(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        for operation in self.operations:
            tensors = operation.apply(tensors)
        return tensors

    def undo(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        for operation in reversed(self.operations):
            tensors = operation.undo(tensors)
        return tensors


class Swap(NamedTuple):
    """Exchanges two axes."""

    one: int
    other: int

    def apply(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return [tensor.swapaxes(self.one, self.other) for tensor in tensors]

    def undo(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.apply(tensors)


class Unflatten(NamedTuple):
    """Makes two axes of one. The first of them has this length."""

    axis: int
    length: int

    def apply(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return [_reshaped(tensor, self.axis, 1, (self.length, -1)) for tensor in tensors]

    def undo(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return [_reshaped(tensor, self.axis, 2, (-1,)) for tensor in tensors]


class Reshape(NamedTuple):
    before: tuple[int, ...]
    after: tuple[int, ...]

    def apply(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return [tensor.reshape(self.after) for tensor in tensors]

    def undo(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return [tensor.reshape(self.before) for tensor in tensors]


class Regroup(NamedTuple):
    """Takes an axis as matrices of `outer` by `inner` runs of `run` items, and transposes each of those matrices."""

    axis: int
    outer: int
    inner: int
    run: int = 1

    def apply(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        lengths, axis = (-1, self.outer, self.inner, self.run), self.axis
        return [_reshaped(each, axis, 1, lengths).swapaxes(axis + 1, axis + 2).reshape(each.shape) for each in tensors]

    def undo(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._replace(outer=self.inner, inner=self.outer).apply(tensors)


class Split(NamedTuple):
    """Cuts one tensor into pieces of these lengths."""

    axis: int
    lengths: Sequence[int]

    def apply(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        (whole,) = tensors
        return split(whole, list(accumulate(self.lengths[:-1])), self.axis)

    def undo(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return [concatenate(tensors, self.axis)]


class Reverse:
    """Puts the tensors in the opposite order."""

    def apply(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return tensors[::-1]

    def undo(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.apply(tensors)


class Inverse(NamedTuple):
    """An operation the other way round. The inverse of a split joins."""

    operation: Operation

    def apply(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.operation.undo(tensors)

    def undo(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.operation.apply(tensors)


class On(NamedTuple):
    """An operation on only the tensor at this position."""

    position: int
    operation: Operation

    def apply(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        at = self.position
        return [*tensors[:at], *self.operation.apply(tensors[at : at + 1]), *tensors[at + 1 :]]

    def undo(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return On(self.position, Inverse(self.operation)).apply(tensors)


class From(NamedTuple):
    """An operation on only the end of an axis, from `start` on. It must keep the shape."""

    axis: int
    start: int
    operation: Operation

    def apply(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        (whole,) = tensors
        pieces = On(1, self.operation).apply(split(whole, [self.start], self.axis))
        return [concatenate(pieces, self.axis)]

    def undo(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._replace(operation=Inverse(self.operation)).apply(tensors)


class Add(NamedTuple):
    """Adds a number to each value of a vector, in F32."""

    addend: float

    def apply(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return [_mapped(tensor, self.addend.__add__) for tensor in tensors]

    def undo(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return Add(-self.addend).apply(tensors)


class Multiply(NamedTuple):
    """Multiplies each value by a number, in F32. A matrix is then rounded to its own type, unless another is chosen."""

    factor: float

    def apply(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return tensors if self.factor == 1 else [self._product(tensor) for tensor in tensors]

    def undo(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return Multiply(1 / self.factor).apply(tensors)

    def _product(self, tensor: Tensor) -> Tensor:
        stored = tensor.rounds_to or readable_dtype(tensor)
        return _through(tensor, _Times(self.factor), stored if tensor.ndim > 1 and stored is not DType.F32 else None)


class NegatedExponential:
    """Makes -exp(x) of each value of a vector, in F32."""

    def apply(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return [_mapped(tensor, _negated_exponential) for tensor in tensors]

    def undo(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return [_mapped(tensor, _logarithm_of_negated) for tensor in tensors]


def beside_zeros(tensor: Tensor, before: int = 0, after: int = 0) -> Tensor:
    """A matrix with a few rows of zeros before or after its own."""

    def zeros(rows: int) -> list[Tensor]:
        dtype, shape = readable_dtype(tensor), (rows, tensor.shape[1])
        values = Constant(bytes(dtype.nbytes(math.prod(shape))))
        return [computed(tensor, values, dtype, shape=shape, rounds_to=tensor.rounds_to)] if rows else []

    return concatenate([*zeros(before), tensor, *zeros(after)])


class Softplus:
    """Makes log(1 + exp(x)) of each value of a vector, in F32."""

    def apply(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return [_mapped(tensor, _softplus) for tensor in tensors]

    def undo(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return [_mapped(tensor, _before_softplus) for tensor in tensors]


def _softplus(value: float) -> float:
    return value if value > _HUGE_EXPONENT else math.log1p(math.exp(value))


def _before_softplus(value: float) -> float:
    return value if value > _HUGE_EXPONENT else _logarithm_of_negated(-math.expm1(value))


def _negated_exponential(value: float) -> float:
    return -math.exp(min(value, _HUGE_EXPONENT))


def _logarithm_of_negated(value: float) -> float:
    return math.log(-value) if value < 0 else -math.inf if value == 0 else math.nan


def _reshaped(tensor: Tensor, axis: int, count: int, lengths: tuple[int, ...]) -> Tensor:
    """`count` axes, from this one on, become axes of these lengths."""
    return tensor.reshape((*tensor.shape[:axis], *lengths, *tensor.shape[axis + count :]))


def _mapped(tensor: Tensor, function: Callable[[float], float]) -> Tensor:
    return _through(tensor, _EachValue(function))


def _through(tensor: Tensor, kernel: Kernel, rounds_to: DType | None = None) -> Tensor:
    # A merged weight is first rounded to its stored type, as it would be if it were saved in between.
    values = tensor.astype(tensor.rounds_to or readable_dtype(tensor)).astype(DType.F32).values
    return computed(tensor, Blockwise((values,), (_F32_BYTES,), _F32_BYTES, kernel), DType.F32, rounds_to=rounds_to)


@dataclass(frozen=True, slots=True)
class _Times(Kernel):
    factor: float

    is_elementwise = True

    def apply(self, out: memoryview, blocks: Blocks) -> None:
        import numpy as np

        with np.errstate(all="ignore"):
            values = np.frombuffer(blocks.inputs[0], np.float32)
            np.multiply(values, np.float32(self.factor), out=np.frombuffer(out, np.float32))


@dataclass(frozen=True, slots=True)
class _EachValue(Kernel):
    """Only small tensors pass through here, so plain Python is fast enough.

    A result is rounded to F64 and then to F32, which for an addition always gives what rounding once would.
    """

    function: Callable[[float], float]

    def apply(self, out: memoryview, blocks: Blocks) -> None:
        if out:
            out[:] = array("f", map(self.function, blocks.inputs[0].cast("f"))).tobytes()
