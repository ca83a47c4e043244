"""The distance between two runs of values, with `numpy.isclose`'s rule for what passes."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from weightcast.api.diff.tolerances import Tolerance


class Worst(NamedTuple):
    error: float | int = 0.0
    position: int | None = None

    def or_later(self, later: "Worst", offset: int) -> "Worst":
        return Worst(later.error, (later.position or 0) + offset) if later.error > self.error else self


class Distance(NamedTuple):
    failing: int = 0
    absolute: Worst = Worst()
    relative: Worst = Worst()

    def plus(self, later: "Distance", offset: int) -> "Distance":
        """`later` is about the elements from `offset` on."""
        absolute, relative = (
            self.absolute.or_later(later.absolute, offset),
            self.relative.or_later(later.relative, offset),
        )
        return Distance(self.failing + later.failing, absolute, relative)


def distance(reference: NDArray[Any], other: NDArray[Any], tolerance: Tolerance) -> Distance:
    integers = reference.dtype.kind in "iu" and other.dtype.kind in "iu"
    with np.errstate(all="ignore"):
        errors, sizes = _absolute_errors(reference, other)
        worst = int(errors.argmax())
        if not np.isfinite(errors[worst]):
            _settle_special_values(errors, sizes, reference, other)
            worst = int(errors.argmax())
        if errors[worst] == 0:
            return Distance()
        exact = integers or not any(tolerance)
        failing = int(np.count_nonzero(errors > (0 if exact else tolerance.atol + tolerance.rtol * sizes)))
        # 0/0 is no error.
        ratios = np.fmax(np.divide(errors, sizes, out=sizes), 0, out=sizes)
    largest = abs(int(reference[worst]) - int(other[worst])) if integers else float(errors[worst])
    steepest = int(ratios.argmax())
    return Distance(failing, Worst(largest, worst), Worst(float(ratios[steepest]), steepest))


def _absolute_errors(reference: NDArray[Any], other: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return `|other - reference|` and `|reference|` for each element, both as F64."""
    (reference_high, reference_low), (other_high, other_low) = _exact_parts(reference), _exact_parts(other)
    difference = other_high - reference_high
    if reference_low is not None or other_low is not None:
        difference += (0 if other_low is None else other_low) - (0 if reference_low is None else reference_low)
    return np.abs(difference), np.abs(reference_high if reference_low is None else reference_high + reference_low)


def _exact_parts(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """F64 can't hold every 64-bit integer, but it can hold each half of one."""
    if values.dtype.kind in "iu" and values.itemsize == 8:
        return (values >> 32).astype(np.float64) * 2.0**32, (values & 0xFFFFFFFF).astype(np.float64)
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64, copy=False), None


def _settle_special_values(
    errors: NDArray[Any], sizes: NDArray[Any], reference: NDArray[Any], other: NDArray[Any]
) -> None:
    """NaN equals NaN and an infinity itself. Against anything else either is infinitely far, whatever the tolerance."""
    special = np.flatnonzero(~np.isfinite(errors))
    left, right = reference[special], other[special]
    errors[special] = np.where((left == right) | (np.isnan(left) & np.isnan(right)), 0, np.inf)
    sizes[special] = 0
