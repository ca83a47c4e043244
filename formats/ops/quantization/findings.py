"""What quantizing and dequantizing find: how far the codes lie from the weights, and scales that are not finite."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from weightcast.formats import native
from weightcast.formats.dtypes.dtype import CASTABLE, DType

# Sums are whole numbers of the inverse of this, so adding them is exact and their order does not matter. It is fine
# enough for the square of the smallest F32.
_STEPS = 2.0**360
_DROPPED_BYTES = 3
# Python adds up this many sooner than it calls a kernel.
_FEW_SCALES_BYTES, _FEW_SUMS = 256, 16


class Distortion(NamedTuple):
    """The same tensor gives the same totals, however it is cut into pieces and whichever thread comes first."""

    squared_error: int = 0
    squared_weights: int = 0
    # Whether some weights could not be quantized. Their codes mean nothing, and the conversion must be refused.
    is_not_finite: bool = False
    is_too_large: bool = False

    @classmethod
    def of_sums(cls, squared_errors: Iterable[float], squared_weights: Iterable[float]) -> "Distortion":
        """Each sum must be finite, and cover a part of the tensor that does not depend on the size of the pieces."""
        in_steps = _STEPS.__mul__
        return cls(sum(map(int, map(in_steps, squared_errors))), sum(map(int, map(in_steps, squared_weights))))

    @classmethod
    def of_pairs(cls, pairs: memoryview) -> "Distortion":
        """As `of_sums`, for very many pairs of F64, such as one for each row. Only about nine digits of each count."""
        short, zeros = bytearray(pairs), bytes(len(pairs) // 8)
        for low_byte in range(_DROPPED_BYTES):
            short[low_byte::8] = zeros
        doubles = memoryview(short).cast("d")
        return cls.of_sums(_added_up(doubles[::2]), _added_up(doubles[1::2]))

    def plus(self, later: "Distortion") -> "Distortion":
        return Distortion(
            self.squared_error + later.squared_error,
            self.squared_weights + later.squared_weights,
            self.is_not_finite or later.is_not_finite,
            self.is_too_large or later.is_too_large,
        )

    @property
    def total_squared_error(self) -> float:
        return self.squared_error / _STEPS

    @property
    def relative_rms(self) -> float:
        """The RMS of the error over the RMS of the weights. A tensor of zeros has no error."""
        return float((self.squared_error / self.squared_weights) ** 0.5) if self.squared_weights else 0.0


class ScaleNotFinite(NamedTuple):
    """A scale is NaN or infinite. It is refused only after the checksums pass, since a failed one says more."""

    def plus(self, later: "ScaleNotFinite") -> "ScaleNotFinite":
        return self


def _added_up(sums: "memoryview[float]") -> Iterable[float]:
    """Add shortened numbers in F64, where that is exact. One at a time, they would keep the GIL long."""
    if len(sums) > _FEW_SUMS and native.enabled():
        least, _, total, _ = native.kernels.summarize(0, memoryview(bytes(sums)), CASTABLE.index(DType.F64), 1.0)
        if total < least * 256**_DROPPED_BYTES:
            return (total,)
    return sums


def are_finite(scales: memoryview, dtype: DType = DType.F32) -> bool:
    if dtype is DType.F32 and len(scales) <= _FEW_SCALES_BYTES:
        return math.isfinite(sum(scales.cast("f")))
    return math.isfinite(largest_magnitude(scales, dtype))


def largest_magnitude(data: memoryview, dtype: DType) -> float:
    """`dtype` is F32, F16 or BF16."""
    if native.enabled():
        return native.kernels.largest_magnitude(data, CASTABLE.index(dtype), native.vectorized())
    from weightcast.formats.ops.quantization import portable_quantize

    return portable_quantize.largest_magnitude(data, dtype)
