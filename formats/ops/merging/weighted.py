"""A weighted mean of several tensors: summed in F64 in the order given, divided by the weights' sum, and rounded once.

Weights may be negative, so unlike a plain mean it can be too large for F32.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import fsum

from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import F32_BYTES, DType
from weightcast.formats.ops.blockwise import Blocks, Blockwise, Kernel
from weightcast.formats.ops.cast import Losses, cast
from weightcast.formats.ops.merging.checks import Spoiled
from weightcast.formats.streaming.values import Values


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

        first, *others = (np.frombuffer(each, np.float32) for each in blocks.inputs)
        results = np.frombuffer(out, np.float32)
        total, term = (np.frombuffer(blocks.work.borrow(2 * len(out)), np.float64) for _ in range(2))
        with np.errstate(all="ignore"):
            np.multiply(first, self.weights[0], out=total, dtype=np.float64)
            for other, weight in zip(others, self.weights[1:], strict=True):
                total += np.multiply(other, weight, out=term, dtype=np.float64)
            total /= fsum(self.weights)
            results[:] = total
        if np.isfinite(results).all():
            return None
        # A mask has the same infinities in every input, and their difference would be NaN.
        results[np.isnan(total)] = np.nan
        np.copyto(results, first, where=np.isinf(first) & np.all([other == first for other in others], axis=0))
        overflowed = np.isinf(results) & np.isfinite(total)
        if self.saturate:
            results[overflowed] = np.copysign(np.finfo(np.float32).max, results[overflowed])
        if spoiled := int((np.isfinite(first) & ~np.isfinite(total)).sum()):
            return Spoiled(spoiled)
        return Losses(int(overflowed.sum())) if overflowed.any() and not self.is_narrowed else None
