"""Values that pass through as they are, while they are searched for NaN or compared with others."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops import measuring
from weightcast.formats.ops.blockwise import Blocks, Blockwise, Kernel
from weightcast.formats.ops.measuring.measures import Run
from weightcast.formats.streaming.values import Values


class Spoiled(NamedTuple):
    """The finding that a NaN or infinity in another input has spread to this many values."""

    values: int

    def plus(self, later: "Spoiled") -> "Spoiled":
        return Spoiled(self.values + later.values)


def watched(values: Values, dtype: DType) -> Values:
    """`dtype` is in CASTABLE."""
    return Blockwise((values,), (dtype.itemsize,), dtype.itemsize, _Count(dtype, measuring.default_implementation()))


@dataclass(frozen=True, slots=True)
class _Count(Kernel):
    dtype: DType
    implementation: str

    reports = True
    ignores_position = True

    def apply(self, out: memoryview, blocks: Blocks) -> Spoiled | None:
        out[:] = data = blocks.inputs[0]
        summary = measuring.summary(Run(data, self.dtype), len(data) // self.dtype.itemsize, self.implementation)
        nans, infinities, *_ = summary.counts
        return Spoiled(nans + infinities) if nans or infinities else None


class Disagreement(NamedTuple):
    """The finding that the inputs were not all the same. Each transform has its own `topic`."""

    topics: frozenset[str]

    def plus(self, later: "Disagreement") -> "Disagreement":
        return Disagreement(self.topics | later.topics)


def first_of(inputs: Sequence[Values], topic: str) -> Values:
    """All inputs have one size."""
    distinct = tuple(dict.fromkeys(inputs))
    return Blockwise(distinct, (1,) * len(distinct), 1, _First(topic)) if len(distinct) > 1 else distinct[0]


@dataclass(frozen=True, slots=True)
class _First(Kernel):
    topic: str

    reports = True

    def apply(self, out: memoryview, blocks: Blocks) -> Disagreement | None:
        # Comparing bytes is many times as fast as comparing memoryviews.
        out[:] = first = bytes(blocks.inputs[0])
        agree = all(bytes(other) == first for other in blocks.inputs[1:])
        return None if agree else Disagreement(frozenset({self.topic}))
