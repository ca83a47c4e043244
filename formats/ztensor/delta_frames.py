"""Encodes one frame of a delta, and applies it. contributing/delta-encoding.md specifies the forms.

Training moves all weights by similar amounts, so a small float changes more often than a large one, and by more steps.
The decoder knows the base too. Both therefore put a frame in the order of the base's exponents, which brings similar
changes together. The sparse form orders only the small values, since those are few and have most of the changes.
"""

import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from weightcast.formats.common.errors import DamagedError
from weightcast.formats.dtypes.blocks import BlockType
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.streaming.cursor import Work
from weightcast.formats.ztensor import rice
from weightcast.formats.ztensor.encodings import PlanesEncoder, decode_planes

_Array = NDArray[Any]

_PLAIN, _DENSE, _SPARSE = b"\0", b"\1", b"\2"
# The exponent below which values are ordered, the number of changes, and the number of those by more than one step.
_SPARSE_HEAD = struct.Struct("<HII")
# A key is an exponent above a position in the frame, so sorting keys orders by both.
_POSITION_BITS = 20
_POSITION_MASK = (1 << _POSITION_BITS) - 1
# The sparse form takes up to 100 bytes of memory for each change, on every thread.
_MOST_SPARSE_CHANGES = 1 << 17
# A prime, so that a sample doesn't keep to a few columns.
_SAMPLE_STRIDE = 127
# The small values are sought in this many words at a time, so that the temporary arrays stay small.
_BLOCK_WORDS = 1 << 18

# glibc returns freed memory to the system unless it has seen a much larger block freed. Without this one, which is
# never touched, every frame would fault its temporary arrays in anew, and take twice as long.
np.empty(16 << 20, np.uint8)

_MANTISSA_BITS: dict[DType | BlockType, int] = {
    **dict.fromkeys((DType.F64, DType.C128), 52),
    **dict.fromkeys((DType.F32, DType.C64), 23),
    **dict.fromkeys((DType.F16, DType.C32), 10),
    DType.BF16: 7,
    **dict.fromkeys((DType.F8_E4M3, DType.F8_E4M3FNUZ), 3),
    **dict.fromkeys((DType.F8_E5M2, DType.F8_E5M2FNUZ), 2),
}


class _WordType(NamedTuple):
    """How a type's bytes are taken: as floats, or else as single bytes that all have the exponent 0."""

    width: int
    mantissa_bits: int
    is_float: bool

    @classmethod
    def of(cls, kind: DType | BlockType) -> "_WordType":
        if isinstance(kind, DType) and kind in _MANTISSA_BITS:
            return cls(kind.component_size, _MANTISSA_BITS[kind], True)
        return cls(1, 7, False)

    @property
    def sign_bit(self) -> int:
        return 8 * self.width - 1

    @property
    def exponent_count(self) -> int:
        return 1 << self.sign_bit - self.mantissa_bits

    def view(self, data: memoryview) -> _Array:
        return np.frombuffer(data, f"<i{self.width}")

    def magnitudes(self, words: _Array) -> _Array:
        return words & (1 << self.sign_bit) - 1

    def ordered(self, words: _Array) -> _Array:
        """Turn floats into integers of the same order, so that neighbours differ by 1. It is its own inverse."""
        return words ^ self.magnitudes(words >> self.sign_bit) if self.is_float else words

    def keys(self, words: _Array, positions: _Array) -> _Array:
        keys = (self.magnitudes(words) >> self.mantissa_bits).astype(np.int32)
        keys <<= _POSITION_BITS
        keys |= positions.astype(np.int32, copy=False)
        return keys

    def keys_below(self, ceiling: int, words: _Array) -> _Array:
        """The sorted keys of the words whose exponents are less than `ceiling`."""
        if not ceiling:
            return np.empty(0, np.int32)
        starts = range(0, len(words), _BLOCK_WORDS)
        keys = np.concatenate([self._block_keys(ceiling, words[at : at + _BLOCK_WORDS], at) for at in starts])
        keys.sort()
        return keys

    def _block_keys(self, ceiling: int, words: _Array, start: int) -> _Array:
        # numpy finds the true items twice as quickly once a tenth are true, which the padding ensures.
        padding = len(words) // 8
        is_small = np.empty(len(words) + padding + 1, np.bool_)
        is_small[len(words) :] = True
        np.less(self.magnitudes(words), ceiling << self.mantissa_bits, out=is_small[: len(words)])
        positions = is_small.nonzero()[0][: -padding - 1]
        keys = self.keys(words.take(positions), positions)
        keys += start
        return keys

    def order(self, words: _Array) -> _Array | slice:
        """An index that takes all words by exponent, and then by position."""
        if not self.is_float:
            return slice(None)
        keys = self.keys(words, np.arange(len(words), dtype=np.int32))
        keys.sort()
        keys &= _POSITION_MASK
        return keys


def encode(data: memoryview, base: memoryview | None, kind: DType | BlockType, work: Work) -> bytes:
    """Store a frame in the form that suits it. An unchanged frame takes no bytes."""
    if base is None:
        return _encode_plain(data, kind, work)
    word_type = _WordType.of(kind)
    old, new = word_type.view(base), word_type.view(data)
    sparse = _encode_sparse(word_type, old, new)
    if sparse is not None:
        return sparse
    dense = _encode_dense(word_type, old, new, work)
    # Weights by themselves seldom shrink to half, so the plain form is tried only beyond that.
    return dense if len(dense) <= len(data) // 2 else min(_encode_plain(data, kind, work), dense, key=len)


def _encode_plain(data: memoryview, kind: DType | BlockType, work: Work) -> bytes:
    dtype = kind if isinstance(kind, DType) else DType.U8
    return b"".join([_PLAIN, *work.tool(PlanesEncoder).encode(data, dtype, work)])


def _encode_dense(word_type: _WordType, old: _Array, new: _Array, work: Work) -> bytes:
    steps = word_type.ordered(new) - word_type.ordered(old)
    folded = (steps << 1 ^ steps >> word_type.sign_bit)[word_type.order(old)]
    planes = work.tool(_make_dense_encoder).encode(folded.data.cast("B"), DType(f"U{8 * word_type.width}"), work)
    return b"".join([_DENSE, *planes])


def _make_dense_encoder() -> PlanesEncoder:
    # Each block of zstd has a code of its own, and smaller blocks mix fewer exponents.
    return PlanesEncoder(window_log=15)


def _encode_sparse(word_type: _WordType, old: _Array, new: _Array) -> bytes | None:
    """Return None if the changes are too many, or one is too large, as only that of a 64-bit float can be."""
    differs = old != new
    count = np.count_nonzero(differs)
    if not count or count > min(len(old) // 4, _MOST_SPARSE_CHANGES):
        return None if count else b""
    ceiling, changed, slot_gaps = _in_sparse_order(word_type, old, np.flatnonzero(differs))
    steps = word_type.ordered(new.take(changed)) - word_type.ordered(old.take(changed))
    sizes = np.abs(steps).view(f"<u{word_type.width}")
    if int(sizes.max()) >= rice.NUMBER_LIMIT:
        return None
    long = np.flatnonzero(sizes > 1).astype(np.int32)
    head = _SPARSE + _SPARSE_HEAD.pack(ceiling, count, len(long))
    signs = np.packbits(steps < 0, bitorder="little").tobytes()
    return head + signs + rice.encode([slot_gaps, _gaps(long), sizes.take(long) - 2])


def _in_sparse_order(word_type: _WordType, old: _Array, changed: _Array) -> tuple[int, _Array, _Array]:
    """The ceiling, the changed positions in the order that it gives, and the gaps that select them."""
    keys = word_type.keys(old.take(changed), changed)
    keys.sort()
    # Ordering more than the smallest third, or for the last few changes, takes time and saves next to nothing.
    sample = np.sort(word_type.magnitudes(old[::_SAMPLE_STRIDE]))
    above_most_changes = (int(keys[len(keys) * 63 // 64]) >> _POSITION_BITS) + 1
    ceiling = min(int(sample[len(sample) // 3]) >> word_type.mantissa_bits, above_most_changes)
    small = word_type.keys_below(ceiling, old)
    changed, ordered_count = keys & _POSITION_MASK, keys.searchsorted(np.int32(ceiling << _POSITION_BITS))
    changed[ordered_count:].sort()
    slots = [small.searchsorted(keys[:ordered_count]), changed[ordered_count:] + len(small)]
    return ceiling, changed, _gaps(np.concatenate(slots, dtype=np.int32))


def _gaps(ascending: _Array) -> _Array:
    gaps = ascending.copy()
    gaps[1:] -= ascending[:-1] + 1
    return gaps


def _from_gaps(gaps: _Array, limit: int) -> _Array:
    ascending: _Array = (gaps + 1).cumsum() - 1
    if len(gaps) and ascending[-1] >= limit:
        raise _malformed()
    return ascending


def _malformed() -> DamagedError:
    return DamagedError("one of its frames is malformed")


class FrameDecoder:
    """Applies the stored frames of a chain to one frame of values, in place.

    A sparse link changes few exponents, so the order of the small values is mended for the next link, not found anew.
    """

    def __init__(self, frame: memoryview, kind: DType | BlockType, work: Work) -> None:
        self._frame = frame
        self._word_type = _WordType.of(kind)
        self._words = self._word_type.view(frame)
        self._work = work
        # The positions and the former words of a change that `_keys` doesn't reflect yet.
        self._last_change: tuple[_Array, _Array] | None = None
        self._find_order(0)

    def apply(self, stored: memoryview) -> None:
        form, body = stored[:1], stored[1:]
        if form == _SPARSE:
            self._apply_sparse(body)
        elif stored:
            if form == _DENSE:
                self._apply_dense(body)
            elif form == _PLAIN:
                decode_planes(self._frame, body, self._work)
            else:
                raise _malformed()
            self._find_order(0)

    def _apply_dense(self, body: memoryview) -> None:
        word_type, words = self._word_type, self._words
        folded, steps = np.empty(len(words), f"<u{word_type.width}"), np.empty_like(words)
        decode_planes(folded.data.cast("B"), body, self._work)
        steps[word_type.order(words)] = (folded >> 1 ^ -(folded & 1)).view(words.dtype)
        steps += word_type.ordered(words)
        words[:] = word_type.ordered(steps)

    def _apply_sparse(self, body: memoryview) -> None:
        word_type, words = self._word_type, self._words
        if len(body) < _SPARSE_HEAD.size:
            raise _malformed()
        ceiling, count, long_count = _SPARSE_HEAD.unpack_from(body)
        if ceiling >= word_type.exponent_count or not long_count <= count <= len(words) // 4:
            raise _malformed()
        codes_start = _SPARSE_HEAD.size + -(-count // 8)
        slot_gaps, long_gaps, long_sizes = rice.decode(body[codes_start:], [count, long_count, long_count])
        steps = np.ones(count, np.int64)
        steps[_from_gaps(long_gaps, count)] = long_sizes + 2
        signs = np.frombuffer(body[_SPARSE_HEAD.size : codes_start], np.uint8)
        steps *= 1 - 2 * np.unpackbits(signs, count=count, bitorder="little").view(np.int8)
        small = self._keys_below(ceiling)
        slots = _from_gaps(slot_gaps, len(small) + len(words))
        changed, ordered_count = slots - len(small), slots.searchsorted(len(small))
        changed[:ordered_count] = small.take(slots[:ordered_count]) & _POSITION_MASK
        before = words.take(changed)
        if (word_type.magnitudes(before[ordered_count:]) < ceiling << word_type.mantissa_bits).any():
            raise _malformed()
        words[changed] = word_type.ordered(word_type.ordered(before) + steps.astype(words.dtype))
        self._last_change = changed, before

    def _find_order(self, ceiling: int) -> None:
        self._ceiling, self._keys = ceiling, self._word_type.keys_below(ceiling, self._words)
        self._last_change = None

    def _keys_below(self, ceiling: int) -> _Array:
        if ceiling > self._ceiling:
            self._find_order(ceiling)
        elif self._last_change and self._ceiling:
            self._mend_order(*self._last_change)
        return self._keys[: self._keys.searchsorted(np.int32(ceiling << _POSITION_BITS))]

    def _mend_order(self, changed: _Array, before: _Array) -> None:
        old, new = self._word_type.keys(before, changed), self._word_type.keys(self._words.take(changed), changed)
        moved, limit = old != new, self._ceiling << _POSITION_BITS
        kept = np.delete(self._keys, self._keys.searchsorted(old[moved & (old < limit)]))
        added = np.sort(new[moved & (new < limit)])
        self._keys = np.insert(kept, kept.searchsorted(added), added)
