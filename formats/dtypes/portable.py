"""The portable cast, whose results the C kernels must match.

numpy and ml_dtypes do the rounding. This module then applies the overflow policy and gives every NaN the same payload.
"""

import ml_dtypes
import numpy as np

from weightcast.formats.dtypes.dtype import DType

# Casting this many values at a time keeps temporary arrays small, whatever the chunk size.
_BLOCK = 1 << 16


def cast(out: memoryview, data: memoryview, source: DType, target: DType, saturate: bool) -> tuple[int, int]:
    values = np.frombuffer(data, source.to_numpy())
    results = np.frombuffer(out, target.to_numpy())
    exact_type = np.float64 if source is DType.F64 else np.float32
    overflowed = flushed = 0
    with np.errstate(all="ignore"):
        largest = float(ml_dtypes.finfo(results.dtype).max)  # type: ignore[no-untyped-call]
        has_infinity = np.isinf(np.array(np.inf).astype(results.dtype))
        for start in range(0, len(values), _BLOCK):
            exact = values[start : start + _BLOCK].astype(exact_type, copy=False)
            rounded = results[start : start + _BLOCK]
            rounded[:] = exact.astype(results.dtype)
            flushed += int(np.count_nonzero(exact)) - int(np.count_nonzero(rounded != 0))
            special = np.flatnonzero(~np.isfinite(rounded))
            if special.size:
                originals = exact[special]
                signs = np.where(np.signbit(originals), -1.0, 1.0)
                is_nan = np.isnan(originals)
                overflows = np.isfinite(originals) if has_infinity else ~is_nan
                overflowed += int(np.count_nonzero(overflows))
                magnitudes = np.where(is_nan, np.nan, np.where(overflows & saturate, largest, np.inf))
                rounded[special] = np.copysign(magnitudes, signs).astype(results.dtype)
    return overflowed, flushed
