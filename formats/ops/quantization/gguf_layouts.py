"""Where each of GGUF's block types keeps its codes and its scales."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from weightcast.formats.dtypes.blocks import BlockType

_Array = NDArray[Any]
_ABSENT = np.empty(0, np.float32)


class Fields(NamedTuple):
    """What some whole blocks hold. All but the codes are F32."""

    # A byte for each value, which counts from the lowest level. For MXFP4, it has the float's own bits.
    codes: _Array
    # One for each group. Where blocks have units, these are whole numbers of them.
    scales: _Array
    offsets: _Array = _ABSENT
    # One for each block. The offsets that count in a unit are taken away.
    scale_units: _Array = _ABSENT
    offset_units: _Array = _ABSENT


def laid_out(fields: Fields, block_type: BlockType, out: memoryview | None = None) -> _Array:
    """The bytes, with a row for each block. They lie in `out`, if that is given."""
    count = len(fields.codes) // block_type.values
    blocks = np.empty(count * block_type.nbytes, np.uint8) if out is None else np.frombuffer(out, np.uint8)
    blocks, start = blocks.reshape(count, block_type.nbytes), 0
    for part in _LAYOUTS[block_type.name](fields):
        # As a single item, a block's share of the part is copied at once.
        size = part.size // count
        blocks[:, start : start + size].view(f"V{size}")[:, 0] = part.ravel().view(f"V{size}")
        start += size
    return blocks


def packed(codes: _Array, bits: int, run: int, shift: int = 0) -> _Array:
    """Each `run` codes go to as many bytes, and the next ones to the higher bits of the same bytes.

    Of each code, `bits` are taken from `shift` on.
    """
    if bits == run == 1:
        return np.packbits(codes & np.uint8(1 << shift), bitorder="little")
    return _overlaid(_dealt(codes, run, 8 // bits), bits, shift)


def _dealt(codes: _Array, run: int, count: int) -> _Array:
    """Deal the runs to `count` rows in turn, since numpy is quick only along a long axis."""
    return codes.view(f"V{run}").reshape(-1, count).T.copy().view(np.uint8)


def _overlaid(rows: _Array, bits: int, shift: int = 0) -> _Array:
    parts = rows & np.uint8((1 << bits) - 1 << shift)
    for number, part in enumerate(parts):
        if number * bits > shift:
            part *= 1 << number * bits - shift
        elif number * bits < shift:
            part >>= shift - number * bits
    joined: _Array = np.bitwise_or.reduce(parts)
    return joined


def _halves(values: _Array) -> _Array:
    return values.astype("<f2").view(np.uint8)


def _bytes(numbers: _Array) -> _Array:
    return numbers.astype(np.int16).astype(np.uint8)


def _nibbles(fields: Fields) -> _Array:
    return packed(fields.codes, 4, 16)


def _five_bits(fields: Fields) -> Sequence[_Array]:
    return packed(fields.codes, 1, 1, 4), _nibbles(fields)


def _q2_k(fields: Fields) -> Sequence[_Array]:
    scales = _bytes(fields.scales + 16 * fields.offsets)
    return scales, packed(fields.codes, 2, 32), _halves(fields.scale_units), _halves(fields.offset_units)


def _q3_k(fields: Fields) -> Sequence[_Array]:
    scales = _bytes(fields.scales + 32)
    runs = _dealt(fields.codes, 32, 8)
    codes = _overlaid(runs, 1, 2), _overlaid(runs[:4], 2), _overlaid(runs[4:], 2)
    return *codes, packed(scales, 4, 8), packed(scales, 2, 4, 4), _halves(fields.scale_units)


def _scales_of_q4_k(fields: Fields) -> Sequence[_Array]:
    """Each word holds four numbers of six bits. The last four scales and offsets are spread over the spare bits."""
    (scales, last_scales), (offsets, last_offsets) = (
        _bytes(each).view("<u4").reshape(-1, 2).T for each in (fields.scales, fields.offsets)
    )
    high, low = 0x3030_3030, 0x0F0F_0F0F
    words = (
        scales | (last_scales & high) << 2,
        offsets | (last_offsets & high) << 2,
        last_scales & low | (last_offsets & low) << 4,
    )
    return _halves(fields.scale_units), _halves(fields.offset_units), *(word.view(np.uint8) for word in words)


def _q6_k(fields: Fields) -> Sequence[_Array]:
    codes = packed(fields.codes, 4, 64), packed(fields.codes, 2, 32, 4)
    return *codes, _bytes(fields.scales), _halves(fields.scale_units)


def _iq4_xs(fields: Fields) -> Sequence[_Array]:
    scales = _bytes(fields.scales + 32)
    return _halves(fields.scale_units), packed(scales, 2, 1, 4), packed(scales, 4, 1), _nibbles(fields)


_LAYOUTS: Mapping[str, Callable[[Fields], Sequence[_Array]]] = {
    "Q8_0": lambda fields: (_halves(fields.scales), fields.codes - np.uint8(127)),
    "Q4_0": lambda fields: (_halves(fields.scales), _nibbles(fields)),
    "Q4_1": lambda fields: (_halves(fields.scales), _halves(fields.offsets), _nibbles(fields)),
    "Q5_0": lambda fields: (_halves(fields.scales), *_five_bits(fields)),
    "Q5_1": lambda fields: (_halves(fields.scales), _halves(fields.offsets), *_five_bits(fields)),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": lambda fields: (*_scales_of_q4_k(fields), packed(fields.codes, 4, 32)),
    "Q5_K": lambda fields: (*_scales_of_q4_k(fields), packed(fields.codes, 1, 32, 4), packed(fields.codes, 4, 32)),
    "Q6_K": _q6_k,
    "IQ4_NL": lambda fields: (_halves(fields.scales), _nibbles(fields)),
    "IQ4_XS": _iq4_xs,
    "MXFP4": lambda fields: (_bytes(fields.scales.view(np.uint32) >> 23), _nibbles(fields)),
}
