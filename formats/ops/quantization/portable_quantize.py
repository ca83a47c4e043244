"""The arithmetic of quantizing, in numpy. It is the authority for the C kernels, and their fallback.

compressed-tensors computes in the weights' own type, so to give its bits each step here is rounded to that type.
"""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops.quantization.grid import TOO_LARGE, Grid, Method, QuantizedPart

Floats = NDArray[np.float32]

_E4M3, _E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
_EPSILONS = {DType.F32: 2.0**-23, DType.F16: 2.0**-10, DType.BF16: 2.0**-7}
# The C kernels keep this many running sums, and the same order of additions gives the same error.
_LANES = 256


class _Scales(NamedTuple):
    """Each has one row for each row of scales, and one column for each group."""

    stored: NDArray[Any]
    values: Floats
    zeros: Floats | None = None


def largest_magnitude(data: memoryview, dtype: DType) -> float:
    with np.errstate(invalid="ignore"):
        return float(np.abs(np.frombuffer(data, dtype.to_numpy()).astype(np.float32)).max(initial=0))


def quantize_rows(
    out: memoryview, sums: memoryview, data: memoryview, grid: Grid, part: QuantizedPart, overall: bytes
) -> float:
    """As `kernels.quantize_rows`. `overall` is NVFP4's global scale."""
    rows = np.frombuffer(data, grid.dtype.to_numpy()).reshape(-1, grid.across, grid.width)
    totals = np.frombuffer(sums, np.float64).reshape(-1, 2)
    totals[:] = 0
    for number, first in enumerate(range(0, len(rows), grid.band_rows)):
        with np.errstate(all="ignore"):
            band = rows[first : first + grid.band_rows].astype(np.float32)
            size = grid.nbytes(part, len(band))
            if not np.abs(band).max() < TOO_LARGE[grid.dtype]:
                out[:size] = bytes(size)
            elif part is QuantizedPart.CODES:
                codes, restored = _encode(band, _find_scales(band, grid, overall), grid)
                out[:size] = (codes if grid.method.bits == 8 else codes[::2] | codes[1::2] << 4).tobytes()
                totals[number] = _sums_of_squares(band, restored)
            else:
                scales = _find_scales(band, grid, overall)
                is_scales = part is QuantizedPart.SCALES or scales.zeros is None
                out[:size] = (scales.stored if is_scales else _packed_down(scales.zeros)).tobytes()
        out = out[size:]
    return largest_magnitude(data, grid.dtype)


def _rounded(values: Any, kind: Any) -> Floats:
    result: Floats = values.astype(kind).astype(np.float32)
    return result


def _find_scales(band: Floats, grid: Grid, overall: bytes) -> _Scales:
    own = grid.dtype.to_numpy()
    largest = np.abs(band).max(axis=2) if grid.height == 1 else np.abs(band).max(axis=(0, 2))[None]
    if grid.method is Method.FP8_BY_INVERSE:
        factors = 1 / largest * 448
        factors[np.isinf(factors)] = 1
        return _Scales(1 / factors, factors)
    if grid.method is Method.NVFP4:
        global_scale = np.frombuffer(overall, np.float32)
        local = _rounded(np.minimum(global_scale * _rounded(largest / 6, own), 448), _E4M3)
        local[local == 0] = 0.125
        return _Scales(local.astype(_E4M3), local / global_scale)
    if grid.method is Method.MXFP4:
        # A significand of 1.75 or more rounds up to the next power of two.
        exponents = np.maximum((largest.view(np.int32) + (1 << 21) >> 23) - 2, 0)
        if grid.dtype is DType.F16:
            exponents = np.where(largest < 0.75 * 2.0**-14, 127, np.maximum(exponents, 111))
        return _Scales(exponents.astype(np.uint8), np.ldexp(np.float32(1), exponents - 127))
    zeros = None
    if grid.method is Method.UINT4_ASYMMETRIC:
        low, high = np.minimum(band.min(axis=2), 0), np.maximum(band.max(axis=2), 0)
        scales = _rounded(_rounded(high - low, own) / 15, own)
        zeros = np.nan_to_num(np.rint(np.clip(_rounded(-8 - _rounded(low / scales, own), own), -8, 7)))
    else:
        steps = 448 if grid.method is Method.FP8 else (2**grid.method.bits - 1) / 2
        scales = _rounded(largest / steps, own)
    scales[scales == 0] = _EPSILONS[grid.dtype]
    return _Scales(scales.astype(own), scales, zeros)


def _encode(band: Floats, scales: _Scales, grid: Grid) -> tuple[NDArray[np.uint8], Floats]:
    """One code in each byte, and the values that they stand for."""
    scale = scales.values[..., None]
    if grid.method is Method.FP8_BY_INVERSE:
        codes = np.clip(band * scale, -448, 448).astype(_E4M3)
        return codes.view(np.uint8).ravel(), codes.astype(np.float32) / scale
    kind = np.float32 if grid.method is Method.NVFP4 else grid.dtype.to_numpy()
    quotients = _rounded(band / scale, kind)
    if grid.method is Method.FP8:
        codes = np.clip(quotients, -448, 448).astype(_E4M3)
        return codes.view(np.uint8).ravel(), codes.astype(np.float32) * scale
    if grid.method in (Method.NVFP4, Method.MXFP4):
        # Adding zero turns -0 into 0, as the reference does.
        codes = np.clip(quotients + 0, -6, 6).astype(_E2M1)
        return codes.view(np.uint8).ravel(), codes.astype(np.float32) * scale
    half = 2 ** (grid.method.bits - 1)
    zero = np.float32(0) if scales.zeros is None else scales.zeros[..., None]
    steps = np.rint(np.clip(_rounded(quotients + zero, kind), -half, half - 1))
    stored = steps.astype(np.int32) + (0 if grid.method is Method.INT8 else half)
    return stored.astype(np.uint8).ravel(), (steps - zero) * scale


def _packed_down(zeros: Any) -> NDArray[np.uint32]:
    shifts = 4 * np.arange(len(zeros), dtype=np.uint32)[:, None]
    words: NDArray[np.uint32] = np.bitwise_or.reduce((zeros + 8).astype(np.uint32) << shifts)
    return words


def _sums_of_squares(band: Floats, restored: Floats) -> list[float]:
    # Squares are taken in units of about the largest weight, so that they neither overflow nor vanish.
    unit = 2.0 ** (int(np.frexp(max(np.abs(band).max(), np.float32(2.0**-126)))[1]) - 1)
    totals = []
    for values in (band - restored, band):
        squares = np.square(values.ravel() * np.float32(1 / unit))
        lanes = np.pad(squares, (0, -len(squares) % _LANES)).reshape(-1, _LANES).cumsum(axis=0)[-1]
        while len(lanes) > 1:
            lanes = np.add(*np.split(lanes, 2))
        totals.append(float(lanes[0]) * unit * unit)
    return totals
