"""What the search must know of each way to quantise: the numbers that can be stored, and which scales to try.

In every one of them, a weight is `scale * level + offset`, and a group of weights shares its scale and its offset. A
stored scale may count in a unit that several groups share, and so may a stored offset.
"""

from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

from weightcast.formats.dtypes import blocks
from weightcast.formats.dtypes.blocks import BlockType
from weightcast.formats.dtypes.dtype import DType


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
    refinements: int = 1


class Recipe(NamedTuple):
    form: Form
    # Each try gives the levels, not necessarily whole, on which a group's least and greatest weights are put. Without
    # an offset, zero and the weight of greatest magnitude are put there.
    tries: tuple[tuple[float, float], ...]
    # The greatest magnitude that is sure to fit.
    largest: float = _LARGEST


def _peak_at(*ranges: tuple[float, float, int]) -> tuple[tuple[float, float], ...]:
    """Each range gives its first level, its last, and how many to try."""
    return tuple(
        (0, first + (last - first) * n / max(count - 1, 1)) for first, last, count in ranges for n in range(count)
    )


def _ends_at(top: int, inward: tuple[float, ...] = (-0.45, -0.1, 0.25, 0.6, 1)) -> tuple[tuple[float, float], ...]:
    """Each end of the grid is moved inward by each of these numbers of steps."""
    return tuple((-low, top + high) for low, high in product(inward, inward))


def _positive(numbers: Numbers) -> Numbers:
    return numbers._replace(low=numbers.finest)


def _centred(levels: Numbers, *ranges: tuple[float, float, int]) -> Recipe:
    return Recipe(Form(32, levels, F16), _peak_at(*ranges), F16.high * levels.high)


def _centred_in_units(width: int, levels: Numbers, reach: int, *ranges: tuple[float, float, int]) -> Recipe:
    form = Form(width, levels, whole(-reach, reach - 1), 2, 2, 256 // width)
    return Recipe(form, _peak_at(*ranges), F16.high * reach * levels.high / 2)


def _dropped_in_units(width: int, top: int, most: int, tries: tuple[tuple[float, float], ...]) -> Recipe:
    form = Form(width, whole(0, top), whole(0, most), 1, 1, 256 // width, DROP, whole(0, most), 1, 2)
    return Recipe(form, tries, F16.high * most)


def affine(bits: int, width: int, dtype: DType) -> Recipe:
    """Unsigned levels, with a scale and an offset of this type, as in MLX."""
    top, floats = 2**bits - 1, FLOATS[dtype]
    # Rounding a scale to BF16 moves the highest levels by a good part of a step.
    reach = int(top * floats.precision > 0.1)
    form = Form(width, whole(0, top), floats, reach, reach, 1, FREE_OFFSET, floats, reach, 2)
    return Recipe(form, _ends_at(top) if width <= 32 else _ends_at(top, (-0.3, 0.1, 0.5, 0.9, 1.3)), floats.high)


def mxfp(levels: Numbers) -> Recipe:
    return Recipe(Form(32, levels, E8M0, 1, 1, refinements=0), _peak_at((levels.high, levels.high, 1)))


_IQ4_TRIES = (-150, -106, 12), (100, 136, 8)

BLOCKS: Mapping[BlockType, Recipe] = {
    blocks.Q8_0: _centred(whole(-127, 127), (127.4, 118, 12)),
    blocks.Q4_0: _centred(whole(-8, 7), (-9.6, -6.8, 15), (6.6, 7.8, 4)),
    blocks.Q5_0: _centred(whole(-16, 15), (-17.4, -13.6, 16), (14.4, 15.6, 4)),
    blocks.IQ4_NL: _centred(IQ4, *_IQ4_TRIES),
    blocks.Q4_1: affine(4, 32, DType.F16),
    blocks.Q5_1: affine(5, 32, DType.F16),
    blocks.Q2_K: _dropped_in_units(16, 3, 15, _ends_at(3)),
    blocks.Q4_K: _dropped_in_units(32, 15, 63, _ends_at(15)),
    blocks.Q5_K: _dropped_in_units(32, 31, 63, _ends_at(31)),
    blocks.Q3_K: _centred_in_units(16, whole(-4, 3), 32, (-5.2, -2.8, 10), (2.6, 3.8, 4)),
    blocks.Q6_K: _centred_in_units(16, whole(-32, 31), 128, (-33, -28, 16)),
    blocks.IQ4_XS: _centred_in_units(32, IQ4, 32, *_IQ4_TRIES),
    blocks.MXFP4: mxfp(E2M1),
}
