"""The numpy authority for encoding GGUF's blocks.

As in the C kernels, where each run of 32 values has a lane of a vector, an array of values has one run or group in each
column. An encoder returns the fields of its blocks, and the values that they stand for.

The scales of Q4_K, Q5_K and Q6_K are searched for. Each try rounds a group's values to an even grid, and then fits the
grid to those codes by least squares, with ggml's weights. The tries work on 16-bit whole numbers: a vector holds twice
as many of them as of floats, and their sums are exact in any order.
"""

from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from weightcast.formats.dtypes.blocks import Q4_0, Q4_1, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0, BlockType
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops.quantization.findings import Distortion
from weightcast.formats.ops.quantization.gguf_layouts import Fields, laid_out

_Array = NDArray[Any]

# A group that is narrower than this is searched as if it were constant.
_NARROWEST = 2.0**-60

# For Q4_K and Q5_K, a group's values are spread over the places from 0 to this.
_WIDTH = 2048
_HEAVIEST = 127
# Each try is a stretch and a start. The grid has 1/16 of the stretch more steps in the width than it has codes above 0,
# and its first level is at the start.
_TRIES = {
    15: ((0, 0), (4, 0), (2, -32), (4, 48), (6, 32), (-12, 0), (-12, 32), (-26, 32)),
    31: ((0, 0), (0, 8), (0, -8), (2, -16), (4, 24), (-14, -8), (-14, 16), (-28, 8)),
}

# For Q6_K, the value of greatest magnitude has the place minus this, and each try puts it at so many eighths of a step.
_REACH = 4096
_SIGNED_TRIES = (256, 254, 252, 250, 247, 244, 258, 261)


def inverse(values: _Array) -> _Array:
    return np.where(values != 0, 1 / values, np.float32(0))


def clamped(values: _Array, least: int, most: int) -> _Array:
    """NaN becomes `least`."""
    result: _Array = np.minimum(np.where(values > least, values, np.float32(least)), most)
    return result


def steps_and_drops(values: _Array, squares: _Array, top: int) -> tuple[_Array, _Array, _Array, _Array]:
    """For Q4_K and Q5_K, where a value is `step * code - drop`.

    Returns each block's unit of steps, each group's step in those units, and the same two for the drops.
    """
    least, most = np.minimum(values.min(axis=0), 0), values.max(axis=0)
    width, rms = most - least, np.sqrt(squares / 32)
    zoom = _ratio(_WIDTH, width)
    places = np.rint((values - least) * zoom).astype(np.int32)
    weights = np.rint((np.abs(values) + rms) * _ratio(_HEAVIEST, np.maximum(most, -least) + rms)).astype(np.int32)
    sum_w, sum_p, zero_place = _total(weights), _total(weights * places), -least * zoom

    def fit(sums: _Array) -> tuple[_Array, _Array, _Array]:
        """The best step and start for some codes, and by how much they lower the error. No grid starts above zero."""
        sum_q, sum_qq, sum_qp = sums
        spread = sum_w * sum_qq - sum_q * sum_q
        start = np.minimum(np.where(spread > 0, (sum_qq * sum_p - sum_q * sum_qp) / spread, 0), zero_place)
        rest = sum_qp - start * sum_q
        step = rest / np.maximum(sum_qq, 1)
        return step, start, step * rest + start * (sum_p + sum_p - start * sum_w)

    best, best_gain = np.zeros((3, len(width)), np.float32), np.full_like(width, -1)
    for stretch, first_place in _TRIES[top]:
        codes = np.minimum(_rounded_product(np.maximum(places - first_place, 0), 16 * top + stretch), top)
        weighted = weights * codes
        sums = np.stack([_total(weighted), _total(weighted * codes), _total(weighted * places)])
        gain = fit(sums)[2]
        best, best_gain = np.where(gain > best_gain, sums, best), np.maximum(gain, best_gain)
    step, start, _ = fit(best)
    place_size = width / _WIDTH
    steps, drops = (np.where(each > 0, each, 0) for each in (step * place_size, -least - start * place_size))
    return _in_units(steps, drops, best[0] / np.maximum(sum_w, 1), best[1] / np.maximum(sum_w, 1))


def _in_units(steps: _Array, drops: _Array, mean_q: _Array, mean_qq: _Array) -> tuple[_Array, _Array, _Array, _Array]:
    """Try rounding each step both down and up, with the drop that best makes up for it."""
    step_units, drop_units = (_half_above(each.reshape(-1, 8).max(axis=1) / 63) for each in (steps, drops))
    step_unit, drop_unit = step_units.repeat(8), drop_units.repeat(8)
    below = np.trunc(clamped(steps * inverse(step_unit), 0, 62))
    choices = []
    for scale in (below, below + 1):
        step_error = step_unit * scale - steps
        drop_scale = np.rint(clamped((drops + step_error * mean_q) * inverse(drop_unit), 0, 63))
        drop_error = drop_unit * drop_scale - drops
        cost = step_error * (step_error * mean_qq - (drop_error + drop_error) * mean_q) + drop_error * drop_error
        choices.append(np.stack([scale, drop_scale, cost]))
    scales, drop_scales, _ = np.where(choices[1][2] < choices[0][2], choices[1], choices[0])
    return step_units, scales, drop_units, drop_scales


def signed_steps(values: _Array) -> tuple[_Array, _Array]:
    """For Q6_K: each block's unit, and each group's step in those units."""
    peaks = _peaks(values, axis=0)
    places = np.rint(values * _ratio(-_REACH, peaks)).astype(np.int32)
    weights = _rounded_product(places, places)
    best, best_gain = np.zeros_like(peaks), np.zeros_like(peaks)
    for eighths in _SIGNED_TRIES:
        levels = np.clip(_rounded_product(places, eighths), -32, 31)
        weighted = weights * levels
        sum_qp = _total(weighted * places)
        step = sum_qp / np.maximum(_total(weighted * levels), 1)
        gain = step * sum_qp
        best, best_gain = np.where(gain > best_gain, step, best), np.maximum(gain, best_gain)
    steps = best * (peaks / -_REACH)
    largest = _peaks(steps.reshape(-1, 16), axis=1)
    units = _half_above(np.abs(largest) / 128)
    units = np.where(largest > 0, -units, units)
    return units, np.rint(clamped(steps * inverse(units.repeat(16)), -128, 127))


def _peaks(values: _Array, axis: int) -> _Array:
    """The value of greatest magnitude, and of two such the positive one."""
    least, most = values.min(axis=axis), values.max(axis=axis)
    peaks: _Array = np.where(-least > most, least, most)
    return peaks


def _ratio(numerator: int, denominators: _Array) -> _Array:
    return np.where(np.abs(denominators) > _NARROWEST, numerator / denominators, np.float32(0))


def _rounded_product(left: _Array, right: _Array | int) -> _Array:
    """The product over 2**15, rounded. This is one instruction on x86 and on Arm."""
    product: _Array = np.right_shift(left * right + (1 << 14), 15)
    return product


def _total(terms: _Array) -> _Array:
    total: _Array = terms.sum(axis=0, dtype=np.int32).astype(np.float32)
    return total


def _half_above(values: _Array) -> _Array:
    """Round up to F16. Small units are subnormal, and rounding those down would clip a block's largest values."""
    halves = values.astype(np.float16)
    rounded: _Array = (halves.view(np.uint16) + (halves < values)).view(np.float16).astype(np.float32)
    return rounded


_SPAN = 256
# Working on this many values at a time keeps numpy's temporary arrays small.
_BATCH_VALUES = 1 << 16
# No type can hold a run whose squares add up to this. Such a run is encoded as zeros.
_UNFIT_SQUARES = 2.0**80
# A span whose squares add up to less than this comes back as zeros. It is magnified, so that its squares don't vanish.
_TINY_SQUARES = 2.0**-100
_MAGNIFIER = 2.0**100
_JUST_UNDER_HALF = np.nextafter(np.float32(0.5), np.float32(0))


def encode_blocks(out: memoryview, data: memoryview, source: DType, block_type: BlockType) -> Distortion:
    weights, written = np.frombuffer(data, source.to_numpy()), np.frombuffer(out, np.uint8)
    found = Distortion()
    for start in range(0, len(weights), _BATCH_VALUES):
        batch = weights[start : start + _BATCH_VALUES]
        with np.errstate(all="ignore"):
            blocks, distortion = _encode_spans(np.pad(batch.astype(np.float32), (0, -len(batch) % _SPAN)), block_type)
        blocks = blocks[: len(batch) // block_type.values].reshape(-1)
        written[start // block_type.values * block_type.nbytes :][: len(blocks)] = blocks
        found = found.plus(distortion)
    return found


def _encode_spans(weights: _Array, block_type: BlockType) -> tuple[_Array, Distortion]:
    values = weights.reshape(-1, 32).T.copy()
    squares = _sum_squares(values)
    is_unfit, is_finite = ~(squares < _UNFIT_SQUARES), np.isfinite(values).all(axis=0)
    values[:, is_unfit] = squares[is_unfit] = 0
    fields, restored = _encode_runs(values, squares, block_type)

    def of_spans(sums: _Array) -> _Array:
        total: _Array = reduce(np.add, sums.reshape(-1, _SPAN // len(values)).T)
        return total.astype(np.float64)

    errors, squares = of_spans(_sum_squares(restored - values)), of_spans(squares)
    is_tiny = squares < _TINY_SQUARES
    if is_tiny.any():
        errors[is_tiny] = squares[is_tiny] = of_spans(_sum_squares(values * _MAGNIFIER))[is_tiny] / _MAGNIFIER**2
    # A scale that overflows F16 makes the error infinite or NaN.
    fits = np.isfinite(errors)
    faults = Distortion(0, 0, not is_finite.all(), bool((is_unfit & is_finite).any() or not fits.all()))
    distortion = Distortion.of_sums(errors[fits].tolist(), squares[fits].tolist()).plus(faults)
    return laid_out(fields, block_type), distortion


def _sum_squares(values: _Array) -> _Array:
    """The even and the odd values of a run are each added in order."""
    even, odd = reduce(np.add, (values * values).reshape(len(values) // 2, 2, -1))
    total: _Array = even + odd
    return total


def _encode_runs(values: _Array, squares: _Array, block_type: BlockType) -> tuple[Fields, _Array]:
    if block_type == Q8_0:
        return _q8_0(values)
    if block_type == Q6_K:
        return _q6_k(values)
    top = 15 if block_type in (Q4_0, Q4_1, Q4_K) else 31
    if block_type in (Q4_K, Q5_K):
        return _q4_k_or_q5_k(values, squares, top)
    return _centred(values, top) if block_type in (Q4_0, Q5_0) else _from_least(values, top)


def _as_stored(scales: _Array) -> _Array:
    return scales.astype(np.float16).astype(np.float32)


def _in_order(codes: _Array) -> _Array:
    return codes.T.astype(np.uint8).ravel()


def _truncated(unrounded: _Array, steps: _Array) -> _Array:
    """Where a step is so small that its inverse is infinite, ggml's codes are 0 on x86."""
    return np.where(np.isinf(inverse(steps)), np.float32(0), np.trunc(unrounded))


def _q8_0(values: _Array) -> tuple[Fields, _Array]:
    steps = np.abs(values).max(axis=0) / 127
    scaled = values * inverse(steps)
    codes = _truncated(scaled + np.copysign(_JUST_UNDER_HALF, scaled), steps)
    return Fields(_in_order(codes + 127), steps), _as_stored(steps) * codes


def _centred(values: _Array, top: int) -> tuple[Fields, _Array]:
    """Q4_0 and Q5_0."""
    middle = (top + 1) // 2
    peaks = np.take_along_axis(values, np.abs(values).argmax(axis=0)[None], axis=0)[0]
    # Adding 0 turns -0 into 0.
    steps = (peaks + 0) / -middle
    codes = np.minimum(_truncated(values * inverse(steps) + (middle + 0.5), steps), top)
    return Fields(_in_order(codes), steps), _as_stored(steps) * (codes - middle)


def _from_least(values: _Array, top: int) -> tuple[Fields, _Array]:
    """Q4_1 and Q5_1. Of 0 and -0, the first counts as both the least and the greatest."""
    least, most = np.take_along_axis(values, np.stack([values.argmin(axis=0), values.argmax(axis=0)]), axis=0)
    steps = (most - least) / top
    codes = np.minimum(_truncated((values - least) * inverse(steps) + 0.5, steps), top)
    return Fields(_in_order(codes), steps, least), _as_stored(steps) * codes + _as_stored(least)


def _q4_k_or_q5_k(values: _Array, squares: _Array, top: int) -> tuple[Fields, _Array]:
    step_units, scales, drop_units, drop_scales = steps_and_drops(values, squares, top)
    steps, drops = step_units.repeat(8) * scales, drop_units.repeat(8) * drop_scales
    codes = np.rint(clamped((values + drops) * inverse(steps), 0, top))
    return Fields(_in_order(codes), scales, drop_scales, step_units, drop_units), steps * codes - drops


def _q6_k(values: _Array) -> tuple[Fields, _Array]:
    units, scales = signed_steps(values.T.reshape(-1, 16).T.copy())
    steps = (units.repeat(16) * scales).reshape(-1, 2).T.repeat(16, axis=0)
    levels = np.rint(clamped(values * inverse(steps), -32, 31))
    return Fields(_in_order(levels + 32), scales, scale_units=units), steps * levels
