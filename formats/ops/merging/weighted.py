"""A weighted mean of several tensors: summed in F64 in the order given, divided by the weights' sum, and rounded once.

Weights may be negative, so unlike a plain mean it can be too large for F32.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import fsum
from typing import Any

from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import F32_BYTES, DType
from weightcast.formats.ops.blockwise import Blocks, Blockwise, Kernel
from weightcast.formats.ops.cast import Losses, cast
from weightcast.formats.ops.merging.checks import Spoiled
from weightcast.formats.streaming.values import Values

# The sums of so many values stay in the CPU's cache.
_AT_ONCE = 1 << 15


def weighted_mean(terms: Sequence[tuple[Values, DType]], weights: Sequence[float], converter: DTypeConverter) -> Values:
    """Each term is of a type in CASTABLE, and the sum of the weights is not zero."""
    streams = tuple(cast(values, dtype, DType.F32, converter) for values, dtype in terms)
    kernel = _WeightedMean(tuple(weights), converter.on_overflow == "saturate")
    return Blockwise(streams, (F32_BYTES,) * len(streams), F32_BYTES, kernel)


@dataclass(frozen=True, slots=True)
class _WeightedMean(Kernel):
    weights: tuple[float, ...]
    saturate: bool
    is_narrowed: bool = False

    reports = True

    def before_narrowing(self) -> Kernel:
        return replace(self, saturate=True, is_narrowed=True)

    def apply(self, out: memoryview, blocks: Blocks) -> Losses | Spoiled | None:
        import numpy as np

        terms, results = [np.frombuffer(each, np.float32) for each in blocks.inputs], np.frombuffer(out, np.float32)
        # New arrays of this size would be handed back to the system each time, and faulted in again.
        spare = np.frombuffer(blocks.work.borrow(DType.F64.nbytes(2 * min(_AT_ONCE, len(results))))).reshape(2, -1)
        overflowed = spoiled = 0
        with np.errstate(all="ignore"):
            for start in range(0, len(results), _AT_ONCE):
                part = slice(start, start + _AT_ONCE)
                counts = self._fill(results[part], spare, *(term[part] for term in terms))
                overflowed, spoiled = overflowed + counts[0], spoiled + counts[1]
        if spoiled:
            return Spoiled(spoiled)
        return Losses(overflowed) if overflowed and not self.is_narrowed else None

    def _fill(self, results: Any, spare: Any, first: Any, *others: Any) -> tuple[int, int]:
        """Return how many values overflowed, and how many were spoiled."""
        import numpy as np

        total, term = spare[:, : len(results)]
        total[:] = first
        total *= self.weights[0]
        for other, weight in zip(others, self.weights[1:], strict=True):
            term[:] = other
            total += np.multiply(term, weight, out=term)
        total /= fsum(self.weights)
        results[:] = total
        if np.isfinite(results).all():
            return 0, 0
        results[np.isnan(total)] = np.nan
        # A mask has the same infinities in every input, and their difference would be NaN.
        np.copyto(results, first, where=np.isinf(first) & np.all([other == first for other in others], axis=0))
        overflowed = np.isinf(results) & np.isfinite(total)
        if self.saturate:
            results[overflowed] = np.copysign(np.finfo(np.float32).max, results[overflowed])
        return int(overflowed.sum()), int((np.isfinite(first) & ~np.isfinite(total)).sum())
