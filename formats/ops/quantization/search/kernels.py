"""The search itself, which numba compiles once for all recipes.

Sixteen groups are searched together, one in each lane. A tile holds their values: first each group's first, and so on.
For each group, the search
1. rounds the weights to the grid of each try, fits that grid to those levels by weighted least squares, and keeps the
   best fit;
2. rounds that scale and offset to numbers that can be stored, and judges those and their neighbours by the true error;
3. chooses the levels for what will be stored.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numba

from weightcast.formats.ops.quantization.search.lanes import (
    COUNT,
    Lanes,
    exponent,
    filled,
    greater,
    lesser,
    load,
    looked_up,
    partner,
    power_of_two,
    rounded,
    square_root,
    store,
    store_bytes,
    transpose,
    where,
)
from weightcast.formats.ops.quantization.search.recipes import (
    DROP,
    F16,
    FREE_OFFSET,
    IQ4_LEVELS,
    NO_OFFSET,
    ZERO_POINT,
    Form,
    Numbers,
)

_Array = Any
_Function = TypeVar("_Function", bound=Callable[..., Any])

# Nothing here allocates, so counting references would only cost time.
OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
# `search` finds this many numbers for every group, in the order that `Found` has them.
FIELDS = 7

_INFINITY = float("inf")
_TINY = 2.0**-120
# Adding this many gaps to a smaller number, and taking them away again, rounds it to a whole number of gaps.
_ROUNDER = 1.5 * 2.0**23
# No column counts for less than this part of the most important in its group, so an unseen one still gets a fair level.
_LEAST_IMPORTANCE = 2.0**-22
_NEWTON_STEPS = 3
# A column that the calibration found idle may matter for other texts, so clipping leaves this part of any weight.
_LEAST_KEPT = 0.4
_IQ4_NEXT_LEVELS = IQ4_LEVELS[1:]


def _inlined(function: _Function) -> _Function:
    compiled: _Function = numba.njit(function, forceinline=True, no_cpython_wrapper=True, **OPTIONS)
    return compiled


@_inlined
def _inverse(values: Lanes) -> Lanes:
    return where(abs(values) > _TINY, 1.0 / values, 0.0)


@_inlined
def _gap(values: Lanes, numbers: Numbers) -> Lanes:
    return greater(power_of_two(values) * numbers.precision, numbers.finest)


@_inlined
def _iq4_place(values: Lanes) -> Lanes:
    """The nearest level is at this place or at the next, since the levels lie close enough to a line."""
    return rounded(lesser(greater((values + 104.0) * (1 / 14), 0.0), 14.0))


@_inlined
def _nearest(values: Lanes, numbers: Numbers) -> Lanes:
    if numbers.is_iq4:
        place = _iq4_place(values)
        lower, upper = looked_up(IQ4_LEVELS, place), looked_up(_IQ4_NEXT_LEVELS, place)
        return where(values + values > lower + upper, upper, lower)
    values = lesser(greater(values, numbers.low), numbers.high)
    if numbers.precision == 0:
        return rounded(values)
    rounder = _gap(values, numbers) * _ROUNDER
    return values + rounder - rounder


@_inlined
def _neighbour(values: Lanes, numbers: Numbers, turn: int, above: int) -> Lanes:
    """Turn 0 gives the nearest number, the next turns the `above` larger ones, and later turns the smaller ones."""
    nearest = _nearest(values, numbers)
    # The gaps below a power of two are smaller.
    change = _gap(nearest, numbers) * turn if turn <= above else _gap(nearest * 0.999, numbers) * (above - turn)
    return _nearest(nearest + where(values < 0.0, -change, change), numbers)


@_inlined
def _code(level: Lanes, levels: Numbers) -> Lanes:
    """A float's own bits, or else the level's place among all levels."""
    if levels.is_iq4:
        place = _iq4_place(level)
        return where(level > looked_up(IQ4_LEVELS, place), place + 1.0, place)
    if levels.precision == 0:
        return level - levels.low
    gap = _gap(level, levels)
    doublings = exponent(gap) - exponent(filled(levels.finest))
    return abs(level) / gap + doublings / levels.precision + where(level < 0.0, 8 if levels.high < 8 else 128, 0.0)


@_inlined
def _sums(x: _Array, weights: _Array, inverse: Lanes, offset: Lanes, form: Form) -> tuple[Lanes, ...]:
    """Round to a grid. Return weighted sums of products of the levels, q, and of the steps that rounding left, r.

    Sums over the values themselves would serve too, but their difference would drown a fine grid's error.
    """
    sum_q = sum_r = sum_qq = sum_qr = sum_rr = filled(0.0)
    has_offset = form.offset_kind != NO_OFFSET
    for at in range(0, form.width * COUNT, COUNT):
        place = (load(x, at) - offset if has_offset else load(x, at)) * inverse
        level = _nearest(place, form.levels)
        rest = place - level
        weighted_level, weighted_rest = load(weights, at) * level, load(weights, at) * rest
        sum_qq += weighted_level * level
        sum_qr += weighted_level * rest
        sum_rr += weighted_rest * rest
        if has_offset:
            sum_q += weighted_level
            sum_r += weighted_rest
    return sum_q, sum_r, sum_qq, sum_qr, sum_rr


@_inlined
def _fit(x: _Array, weights: _Array, total: Lanes, scale: Lanes, offset: Lanes, form: Form) -> tuple[Lanes, ...]:
    """The scale and offset that best suit the levels on this grid, their RMS error, and the mean level."""
    inverse = _inverse(scale)
    sum_q, sum_r, sum_qq, sum_qr, sum_rr = _sums(x, weights, inverse, offset, form)
    # The fit is `rest = stretch * level + shift`.
    zero = -offset * inverse
    if form.offset_kind == ZERO_POINT:
        stretch = (sum_qr - zero * sum_r) * _inverse(sum_qq - zero * (sum_q + sum_q - zero * total))
        shift = -stretch * zero
    else:
        shift = filled(0.0)
        if form.offset_kind != NO_OFFSET:
            spread = total * sum_qq - sum_q * sum_q
            shift = where(spread > total * sum_qq * 2.0**-18, (sum_qq * sum_r - sum_q * sum_qr) / spread, sum_r / total)
        if form.offset_kind == DROP:
            shift = lesser(shift, zero)
        stretch = (sum_qr - shift * sum_q) * _inverse(sum_qq)
    error = (
        sum_rr + stretch * (stretch * sum_qq + 2.0 * (shift * sum_q - sum_qr)) + shift * (shift * total - 2.0 * sum_r)
    )
    rms = square_root(greater(error, sum_rr * 2.0**-20)) * abs(scale)
    return scale + scale * stretch, offset + scale * shift, rms, sum_q / total


@_inlined
def _clipped_ends(x: _Array, weights: _Array, weighed: tuple[Lanes, ...], form: Form) -> tuple[Lanes, Lanes]:
    """The ends at which clipping costs as much as finer steps gain, by Newton's method.

    They lie far within the values where the largest of those are in columns that hardly matter.
    """
    total, least, most, _ = weighed
    # Even steps leave a squared error of a twelfth of a step's square. Uneven levels count as the steps near zero.
    steps = 20.0 if form.levels.is_iq4 or form.levels.precision else form.levels.high - form.levels.low
    pull = total * (1 / (12 * steps * steps))
    low, high = least * 0.8 + most * 0.2, least * 0.2 + most * 0.8
    for _ in range(_NEWTON_STEPS):
        below, above, sum_below, sum_above = pull, pull, pull * high, pull * low
        for at in range(0, form.width * COUNT, COUNT):
            value, weight = load(x, at), load(weights, at)
            is_below, is_above = value < low, value > high
            below, above = where(is_below, below + weight, below), where(is_above, above + weight, above)
            sum_below = where(is_below, sum_below + weight * value, sum_below)
            sum_above = where(is_above, sum_above + weight * value, sum_above)
        low, high = sum_below / below, sum_above / above
    return lesser(low, least * _LEAST_KEPT), greater(high, most * _LEAST_KEPT)


@_inlined
def _spanned(least: Lanes, most: Lanes, form: Form) -> tuple[Lanes, Lanes]:
    """The two values that a try puts on its two levels."""
    if form.offset_kind == NO_OFFSET:
        peak = where(-least > most, least, most)
        return filled(0.0), peak if form.scales.low < 0 else abs(peak)
    if form.offset_kind == FREE_OFFSET:
        return least, most
    return lesser(least, 0.0), greater(most, 0.0) if form.offset_kind == ZERO_POINT else most


@_inlined
def _best_fit(x: _Array, weights: _Array, weighed: tuple[Lanes, ...], form: Form, tries: _Array) -> tuple[Lanes, ...]:
    total = weighed[0]
    least, most = _spanned(weighed[1], weighed[2], form)
    best_scale, best_offset, best_mean, best_error = filled(0.0), least, filled(0.0), filled(_INFINITY)
    for turn in range(len(tries) + form.refinements):
        scale, offset = best_scale, best_offset
        if turn < len(tries):
            if turn == len(tries) - form.clipped_tries:
                least, most = _clipped_ends(x, weights, weighed, form)
                least, most = _spanned(least, most, form)
            scale = (most - least) / (tries[turn, 1] - tries[turn, 0])
            offset = least - scale * tries[turn, 0]
            if form.offset_kind == ZERO_POINT:
                offset = -scale * _nearest(-offset * _inverse(scale), form.offsets)
            elif form.offset_kind == DROP:
                offset = lesser(offset, 0.0)
        scale, offset, error, mean = _fit(x, weights, total, scale, offset, form)
        is_better = error < best_error
        best_scale, best_offset = where(is_better, scale, best_scale), where(is_better, offset, best_offset)
        best_mean, best_error = where(is_better, mean, best_mean), lesser(error, best_error)
    return best_scale, best_offset, best_mean


@_inlined
def _shared_unit(values: Lanes, numbers: Numbers, sharing: int) -> Lanes:
    """The F16 in which the value of greatest magnitude among these groups is the number of greatest magnitude."""
    least, most, distance = values, values, 1
    while distance < sharing:
        least, most = lesser(least, partner(least, distance)), greater(most, partner(most, distance))
        distance *= 2
    unit = where(-least > most, least, most) / numbers.low if numbers.low < 0 else greater(most, 0.0) / numbers.high
    # Small units are subnormal, and rounding those towards zero would clip the largest weights.
    stored = _nearest(abs(unit), F16)
    stored = where(stored < abs(unit) * 0.998, stored + F16.finest, stored)
    return where(unit < 0.0, -stored, stored)


@_inlined
def _true_error(x: _Array, weights: _Array, scale: Lanes, offset: Lanes, form: Form) -> Lanes:
    """The root of the weighted sum of squares. A scale of zero is judged as one that is finer than any F16."""
    scale = where(abs(scale) > 0.0, scale, 2.0**-30)
    inverse, error = _inverse(scale), filled(0.0)
    for at in range(0, form.width * COUNT, COUNT):
        place = (load(x, at) - offset if form.offset_kind != NO_OFFSET else load(x, at)) * inverse
        rest = place - _nearest(place, form.levels)
        error += load(weights, at) * rest * rest
    return square_root(error) * abs(scale)


@_inlined
def _best_stored(x: _Array, weights: _Array, fit: tuple[Lanes, ...], form: Form, unit: float) -> tuple[Lanes, ...]:
    """The stored scale and offset, their units, and their RMS error."""
    scale, offset, mean_level = fit
    scale_unit = _shared_unit(scale, form.scales, form.sharing) if form.sharing > 1 else filled(unit)
    offset_unit = -_shared_unit(-offset, form.offsets, form.sharing) if form.offset_kind == DROP else filled(1.0)
    wanted = scale * _inverse(scale_unit)
    best_scale, best_offset, best_error = filled(0.0), filled(0.0), filled(_INFINITY)
    scale_turns = 1 + form.above + form.below
    turns = scale_turns + 2 * form.offset_reach
    for turn in range(turns):
        # The last turns keep the best scale, and move its offset.
        stored_scale = _neighbour(wanted, form.scales, turn, form.above) if turn < scale_turns else best_scale
        step, stored_offset = stored_scale * scale_unit, filled(0.0)
        if form.offset_kind == ZERO_POINT:
            offset_unit = -step
        if form.offset_kind != NO_OFFSET:
            # The offset makes up for the change of scale at the mean level.
            wanted_offset = (offset + (scale - step) * mean_level) * _inverse(offset_unit)
            stored_offset = _neighbour(wanted_offset, form.offsets, max(0, turn + 1 - scale_turns), form.offset_reach)
        error = _true_error(x, weights, step, stored_offset * offset_unit, form) if turns > 1 else filled(0.0)
        # A huge error is infinite, and the first candidate must be taken even so.
        is_better = error < best_error if turn else filled(0.0) < 1.0
        best_scale = where(is_better, stored_scale, best_scale)
        best_offset, best_error = where(is_better, stored_offset, best_offset), lesser(error, best_error)
    return best_scale, best_offset, scale_unit, offset_unit, best_error


@_inlined
def _block_sum(values: Lanes, sharing: int) -> Lanes:
    distance = 1
    while distance < sharing:
        values, distance = values + partner(values, distance), 2 * distance
    return values


@_inlined
def _best_units(
    x: _Array, weights: _Array, weighed: tuple[Lanes, ...], stored: tuple[Lanes, ...], form: Form
) -> tuple[Lanes, ...]:
    """Fit a block's units to all else. So a column that outweighs the others comes back almost exactly."""
    scale, offset, scale_unit, offset_unit, error = stored
    total, sharing = weighed[0], form.sharing
    share = greater(weighed[3] * _inverse(_block_sum(weighed[3] / COUNT, sharing)), _LEAST_IMPORTANCE)
    sum_q, sum_r, sum_qq, sum_qr, _ = _sums(x, weights, _inverse(scale * scale_unit), offset * offset_unit, form)
    # The fit is `scale * rest = stretch * scale * level + shift * offset`.
    by_scale, by_both = share * scale * scale, share * scale * offset
    levels, offsets = _block_sum(by_scale * sum_qq, sharing), _block_sum(share * offset * offset * total, sharing)
    level_rests, offset_rests = _block_sum(by_scale * sum_qr, sharing), _block_sum(by_both * sum_r, sharing)
    both = _block_sum(by_both * sum_q, sharing)
    spread = levels * offsets - both * both
    shift = where(spread > levels * offsets * 2.0**-18, (levels * offset_rests - both * level_rests) / spread, 0.0)
    new_offset_unit = _nearest(offset_unit + scale_unit * shift, F16)
    shift = (new_offset_unit - offset_unit) * _inverse(scale_unit)
    new_scale_unit = _nearest(scale_unit + scale_unit * (level_rests - shift * both) * _inverse(levels), F16)
    if form.offset_kind == NO_OFFSET:
        return new_scale_unit, offset_unit
    # The fit does not see the groups whose scale is zero, which an offset still moves.
    new_error = _true_error(x, weights, scale * new_scale_unit, offset * new_offset_unit, form)
    is_better = _block_sum(share * (new_error - error) * (new_error + error), sharing) < 0.0
    return where(is_better, new_scale_unit, scale_unit), where(is_better, new_offset_unit, offset_unit)


@_inlined
def _weigh(x: _Array, weights: _Array, width: int, is_guess: bool) -> tuple[Lanes, ...]:
    """Turn importance into weights of about 1 at most.

    Return their sum, the least and greatest values, and what the weights count in.
    """
    least = most = load(x, 0)
    heaviest = squares = total = filled(0.0)
    for at in range(0, width * COUNT, COUNT):
        least, most = lesser(load(x, at), least), greater(load(x, at), most)
        heaviest = greater(load(weights, at), heaviest)
    zoom, lightener = _inverse(greater(-least, most)), _inverse(heaviest)
    for at in range(0, width * COUNT * is_guess, COUNT):
        value = load(x, at) * zoom
        squares += value * value
    mean_square = squares / width
    for at in range(0, width * COUNT, COUNT):
        weight = load(weights, at) * lightener
        if is_guess:
            value = load(x, at) * zoom
            weight = weight * square_root(mean_square + value * value)
        weight = greater(weight, _LEAST_IMPORTANCE)
        store(weights, at, weight)
        total += weight
    return total, least, most, heaviest * greater(-least, most) if is_guess else heaviest


@_inlined
def _round(x: _Array, restored: _Array, step: Lanes, start: Lanes, form: Form) -> tuple[Lanes, ...]:
    """Replace the values by their codes. Return the peak, and the two sums of squares."""
    peak = errors = squares = filled(0.0)
    for at in range(0, form.width * COUNT, COUNT):
        peak = greater(abs(load(x, at)), peak)
    inverse, zoom = _inverse(step), 1.0 / greater(peak, _TINY)
    for at in range(0, form.width * COUNT, COUNT):
        value = load(x, at)
        level = _nearest((value - start) * inverse, form.levels)
        store(restored, at, level * step + start)
        store(x, at, _code(level, form.levels))
        rest, value = (value - load(restored, at)) * zoom, value * zoom
        errors += rest * rest
        squares += value * value
    return greater(peak, _TINY), errors, squares


def search(
    values: _Array,
    importance: _Array,
    importance_starts: _Array,
    is_guess: bool,
    form: Form,
    tries: _Array,
    unit: float,
    scratch: _Array,
    codes: _Array,
    found: _Array,
    restored: _Array,
) -> None:
    """Search whole tiles of groups. `scratch` holds two tiles, and `restored` is filled unless it is empty."""
    width, size = form.width, form.width * COUNT
    x, weights = scratch[:size], scratch[size:]
    for tile in range(len(values) // size):
        for column in range(0, width, COUNT):
            for lane in range(COUNT):
                at, group = (column + lane) * COUNT, tile * COUNT + lane
                store(x, at, load(values, group * width + column))
                store(weights, at, load(importance, importance_starts[group] + column))
        for at in range(0, 2 * size, COUNT * COUNT):
            transpose(scratch, at)

        first, groups = tile * COUNT, len(found) // FIELDS
        weighed = _weigh(x, weights, width, is_guess)
        stored = _best_stored(x, weights, _best_fit(x, weights, weighed, form, tries), form, unit)
        scale, offset, scale_unit, offset_unit, _ = stored
        if form.sharing > 1:
            scale_unit, offset_unit = _best_units(x, weights, weighed, stored, form)
        step = scale * scale_unit
        sums = _round(x, weights, step, offset * (-step if form.offset_kind == ZERO_POINT else offset_unit), form)
        for field, result in enumerate((scale, offset, scale_unit, offset_unit, sums[0], sums[1], sums[2])):
            store(found, first + field * groups, result)

        for at in range(0, 2 * size if len(restored) else size, COUNT * COUNT):
            transpose(scratch, at)
        for column in range(0, width, COUNT):
            for lane in range(COUNT):
                at, to = (column + lane) * COUNT, tile * size + lane * width + column
                store_bytes(codes, to, load(x, at))
                if len(restored):
                    store(restored, to, load(weights, at))
