"""What the search must know of each way to quantize: the numbers that can be stored, and which scales to try.

In every one of them, a weight is `scale * level + offset`, and a group of weights shares its scale and its offset. A
stored scale may count in a unit that several groups share, and so may a stored offset.
"""

from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

from weightcast.formats.dtypes import blocks
from weightcast.formats.dtypes.blocks import BlockType
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops.quantization.grid import Grid, Method

Tries = tuple[tuple[float, float], ...]


class Numbers(NamedTuple):
    """The numbers that a field can hold. They are whole unless `precision` is given."""

    low: float
    high: float
    # For floats: the gap between neighbours as a part of the power of two below them, and the least gap.
    precision: float = 0.0
    finest: float = 1.0
    # Whether they are only the sixteen `IQ4_LEVELS`.
    is_iq4: bool = False


def whole(low: int, high: int) -> Numbers:
    return Numbers(float(low), float(high))


# The search refuses weights beyond this, and restores those below its inverse as zeros.
_LARGEST = 2.0**100

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
IQ4 = Numbers(-127.0, 113.0, is_iq4=True)
E2M1 = Numbers(-6.0, 6.0, 2.0**-1, 2.0**-1)
E4M3 = Numbers(-448.0, 448.0, 2.0**-3, 2.0**-9)
E8M0 = Numbers(2.0**-119, _LARGEST, 1.0, 2.0**-119)
F16 = Numbers(-65504.0, 65504.0, 2.0**-10, 2.0**-24)
FLOATS = {
    DType.F16: F16,
    DType.BF16: Numbers(-_LARGEST, _LARGEST, 2.0**-7, 2.0**-119),
    # The search rounds by adding, which leaves no room for the last bits.
    DType.F32: Numbers(-_LARGEST, _LARGEST, 2.0**-20, 2.0**-119),
}

# How a group's offset is stored: not at all; freely; as an amount to take away; as the level that stands for zero.
NO_OFFSET, FREE_OFFSET, DROP, ZERO_POINT = range(4)


class Form(NamedTuple):
    """All that the compiled search takes as one argument."""

    # The weights in a group.
    width: int
    levels: Numbers
    scales: Numbers
    # How many stored scales below and above the nearest one are judged by their true error.
    below: int = 0
    above: int = 0
    # The groups whose scales count in one unit of F16, and whose offsets count in another.
    sharing: int = 1
    offset_kind: int = NO_OFFSET
    offsets: Numbers = whole(0, 0)
    # How many stored offsets on each side are judged with each scale.
    offset_reach: int = 0
    # How often the best try is rounded and fitted again.
    refinements: int = 0
    # How many of the last tries begin from the ends at which the group is best clipped, and not from its own.
    clipped_tries: int = 0


class Recipe(NamedTuple):
    form: Form
    # Each try gives the levels, not necessarily whole, on which a group's least and greatest weights are put. Without
    # an offset, zero and the weight of greatest magnitude are put there.
    tries: Tries
    # The greatest magnitude that is sure to fit.
    largest: float = _LARGEST


def _peak_at(*ranges: tuple[float, float, int]) -> Tries:
    """Each range gives its first level, its last, and how many to try."""
    return tuple(
        (0, first + (last - first) * n / max(count - 1, 1)) for first, last, count in ranges for n in range(count)
    )


def _ends_at(top: int, *inward: float) -> Tries:
    """Each end of the grid is moved inward by each of these numbers of steps."""
    return tuple((-low, top + high) for low, high in product(inward, inward))


def _positive(numbers: Numbers) -> Numbers:
    return numbers._replace(low=numbers.finest)


def _recipe(form: Form, tries: Tries, clipped: Tries = (), largest: float = _LARGEST) -> Recipe:
    return Recipe(form._replace(clipped_tries=len(clipped)), tries + clipped, largest)


def _centred(levels: Numbers, tries: Tries, clipped: Tries = ()) -> Recipe:
    return _recipe(Form(32, levels, F16, refinements=1), tries, clipped, F16.high * levels.high)


def _centred_in_units(
    width: int, levels: Numbers, units: int, reach: tuple[int, int], tries: Tries, clipped: Tries
) -> Recipe:
    form = Form(width, levels, whole(-units, units - 1), *reach, 256 // width)
    return _recipe(form, tries, clipped, F16.high * units * levels.high / 2)


def _dropped_in_units(width: int, top: int, units: int, reach: int, *inward: float) -> Recipe:
    """Rounding the scales and offsets undoes much of a fine fit, so most of the effort goes to the stored ones."""
    form = Form(width, whole(0, top), whole(0, units), reach, reach, 256 // width, DROP, whole(0, units), 1)
    return Recipe(form, _ends_at(top, *inward), F16.high * units)


def affine(bits: int, width: int, dtype: DType) -> Recipe:
    """Unsigned levels, with a scale and an offset of this type, as in MLX."""
    top, floats = 2**bits - 1, FLOATS[dtype]
    # Rounding to BF16 moves the levels by a good part of a step.
    reach = int(top * floats.precision > 0.04)
    form = Form(width, whole(0, top), floats, reach, reach, 1, FREE_OFFSET, floats, reach, refinements=2)
    # Few levels gain from clipping. Many gain from spreading out, where by luck they suit the important weights.
    first = -1.5 if bits > 5 else -1 if bits == 5 else -0.6 if bits == 4 and width <= 32 else -0.3
    return Recipe(form, _ends_at(top, *(first + 0.4 * n for n in range(5))), floats.high)


def _mxfp4(scales: Numbers) -> Recipe:
    return Recipe(Form(32, E2M1, scales, 1, 1), _peak_at((6, 6, 1)))


def for_grid(grid: Grid) -> Recipe:
    """For a scheme of compressed-tensors. No scale is negative, since vLLM's kernels don't all take those."""
    method, width, scales = grid.method, grid.width, _positive(FLOATS[grid.dtype])
    if method is Method.MXFP4:
        # A loader computes each scale in the weights' type.
        return _mxfp4(E8M0._replace(low=2.0**-16) if grid.dtype is DType.F16 else E8M0)
    if method is Method.NVFP4:
        return Recipe(Form(width, E2M1, _positive(E4M3), 6, 8), _peak_at((6, 6, 1)))
    if method is Method.UINT4:
        form = Form(width, whole(-8, 7), scales, refinements=1)
        return _recipe(form, _peak_at((7, 8.4, 4)), _peak_at((6, 9.2, 16)))
    if method is Method.UINT4_ASYMMETRIC:
        form = Form(width, whole(0, 15), scales, offset_kind=ZERO_POINT, offsets=whole(0, 15), refinements=1)
        return _recipe(form, _ends_at(15, 0, 0.5), _ends_at(15, -0.8, -0.35, 0.1, 0.55))
    if method is Method.FP8:
        return Recipe(Form(width, E4M3, scales, 1, 1), _peak_at((448, 240, 12)))
    return Recipe(Form(width, whole(-128, 127), scales, 1, 1), _peak_at((128, 116, 13)))


_IQ4_TRIES = _peak_at((-127, 113, 2)), _peak_at((-140, -95, 7), (92, 126, 6))

# Tries from clipped ends gain a tenth for few levels around zero, and next to nothing for the other types.
BLOCKS: Mapping[BlockType, Recipe] = {
    blocks.Q8_0: _centred(whole(-127, 127), _peak_at((127.4, 116, 13))),
    blocks.Q4_0: _centred(whole(-8, 7), _peak_at((-8.4, -7, 4), (7, 7, 1)), _peak_at((-9, -6, 9), (5.8, 7.6, 5))),
    blocks.Q5_0: _centred(whole(-16, 15), _peak_at((-16.2, -15, 3)), _peak_at((-16.8, -12.6, 11), (12.6, 15.6, 7))),
    blocks.IQ4_NL: _centred(IQ4, *_IQ4_TRIES),
    blocks.Q4_1: affine(4, 32, DType.F16),
    blocks.Q5_1: affine(5, 32, DType.F16),
    blocks.Q2_K: _dropped_in_units(16, 3, 15, 2, -0.3, 0.3, 0.8),
    blocks.Q4_K: _dropped_in_units(32, 15, 63, 3, -0.2, 0.4),
    blocks.Q5_K: _dropped_in_units(32, 31, 63, 3, -0.7, 0),
    blocks.Q3_K: _centred_in_units(
        16, whole(-4, 3), 32, (0, 1), _peak_at((-4, -4, 1)), _peak_at((-4.5, -3, 4), (2.6, 3.2, 2))
    ),
    blocks.Q6_K: _centred_in_units(
        16, whole(-32, 31), 128, (0, 0), _peak_at((-32, -32, 1)), _peak_at((-32.3, -26.4, 13))
    ),
    blocks.IQ4_XS: _centred_in_units(32, IQ4, 32, (1, 1), *_IQ4_TRIES),
    blocks.MXFP4: _mxfp4(E8M0),
}
