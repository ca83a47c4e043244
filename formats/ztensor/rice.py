"""Rice codes for the lists of numbers in a delta's sparse frames, as contributing/delta-encoding.md specifies them.

A frame has a few thousand changes, and their sizes drift along the list. zstd would spend much on tables, and follow
none of that drift. Here each group of numbers has a width: that many low bits of a number are stored as they are, and
the rest of it in unary. The two kinds of bits lie apart, so that numpy can code all numbers at once.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from weightcast.formats.common.errors import DamagedError

_Array = NDArray[Any]

_WIDEST = 32
NUMBER_LIMIT = 1 << _WIDEST
_GROUP = 32
_LENGTH_BYTES = 4


def _group_sizes(counts: Sequence[int]) -> _Array:
    sizes = np.full(sum(-(-count // _GROUP) for count in counts), _GROUP)
    for count, end in zip(counts, accumulate(-(-count // _GROUP) for count in counts), strict=True):
        if count % _GROUP:
            sizes[end - 1] = count % _GROUP
    return sizes


def encode(lists: Sequence[_Array]) -> bytes:
    """There must be at least one number, and all must be less than NUMBER_LIMIT."""
    numbers, sizes = np.concatenate(lists, dtype=np.int64), _group_sizes([len(each) for each in lists])
    # For numbers with a geometric distribution, the best width is the logarithm of a little more than their mean.
    means = (np.add.reduceat(numbers, sizes.cumsum() - sizes) + sizes * 3 // 8) // sizes
    group_widths = np.frexp(means >> 1)[1].astype(np.int64)
    changes = group_widths.copy()
    changes[1:] -= group_widths[:-1]
    widths = group_widths.astype(np.int32).repeat(sizes)
    unary = _pack_unary(np.concatenate([changes << 1 ^ changes >> 63, numbers >> widths]))
    numbers &= ~(-1 << widths)
    return len(unary).to_bytes(_LENGTH_BYTES, "little") + unary + _pack_low_bits(numbers, widths)


# A frame may have several hundred thousand numbers, so the next two work in place, and overwrite them.


def _pack_unary(numbers: _Array) -> bytes:
    numbers[1:] += 1
    ones = np.cumsum(numbers, out=numbers)
    bits = np.zeros(ones[-1] + 1, np.uint8)
    bits[ones] = 1
    return np.packbits(bits, bitorder="little").tobytes()


def _pack_low_bits(numbers: _Array, widths: _Array) -> bytes:
    """Each number is added to the 32-bit word in which it begins, and what overflows is carried to the next."""
    starts = widths.cumsum(dtype=np.int32) - widths
    bit_count = int(starts[-1]) + int(widths[-1])
    words = np.zeros(bit_count // 32 + 2, np.int64)
    numbers <<= starts & 31
    np.add.at(words, starts >> 5, numbers)
    words[1:] |= words[:-1] >> 32
    return words.astype("<u4").tobytes()[: -(-bit_count // 8)]


def decode(data: memoryview, counts: Sequence[int]) -> list[_Array]:
    """Give lists of these lengths, which must take up all of the data."""
    malformed = DamagedError("the codes in one of its frames are malformed")
    sizes, low_start = _group_sizes(counts), _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
    bits = np.unpackbits(np.frombuffer(data[_LENGTH_BYTES:low_start], np.uint8), bitorder="little").view(np.bool_)
    if not len(sizes) or low_start > len(data) or np.count_nonzero(bits) != len(sizes) + sum(counts):
        raise malformed
    unary = np.flatnonzero(bits)
    unary[1:] -= unary[:-1] + 1
    folded, numbers = unary[: len(sizes)], unary[len(sizes) :]
    group_widths = (folded >> 1 ^ -(folded & 1)).cumsum()
    if group_widths.view(np.uint64).max() >= _WIDEST:
        raise malformed
    widths = group_widths.astype(np.int32).repeat(sizes)
    starts = widths.cumsum(dtype=np.int32) - widths
    if len(data) - low_start != -(-int(starts[-1] + widths[-1]) // 8):
        raise malformed
    padded = bytes(data[low_start:]) + bytes(8)
    word_at_each_byte: _Array = np.ndarray(len(padded) - 7, "<i8", padded, strides=(1,))
    low = word_at_each_byte[starts >> 3]
    low >>= starts & 7
    low &= ~(-1 << widths)
    numbers <<= widths
    numbers |= low
    if numbers.max() >= NUMBER_LIMIT:
        raise malformed
    return [numbers[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]
