"""Each value in another form: cast to another float type, with its bytes swapped, or with its sign flipped."""

from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.dtypes.converter import DTypeConverter, cast_into
from weightcast.formats.dtypes.dtype import CASTABLE, COMPLEX, DType
from weightcast.formats.ops.blockwise import Blocks, Blockwise, Kernel
from weightcast.formats.streaming.values import Values

# The offset and size of some numbers within a block.
Words = tuple[tuple[int, int], ...]
# Each tensor's node would otherwise hold a tuple of its own.
_IN_BYTES = {dtype: (dtype.itemsize,) for dtype in DType}


class Losses(NamedTuple):
    """How many results of some arithmetic were too large for their type, or so small that they became zero.

    Nodes only count. Overflow is refused after the checksums have passed, because corrupt data can look like overflow.
    """

    overflowed: int = 0
    flushed: int = 0

    def plus(self, later: "Losses") -> "Losses":
        return Losses(self.overflowed + later.overflowed, self.flushed + later.flushed)


def cast(values: Values, source: DType, target: DType, converter: DTypeConverter) -> Values:
    """Round each value once. Both types are in CASTABLE."""
    if source is target:
        return values
    saturate = converter.on_overflow == "saturate"
    if target.bits < source.bits and type(values) is Blockwise:
        inner: Any = values.kernel
        if source is DType.F32 and inner.can_round:
            fused, out_bytes, size = _rounding(inner, values.out_bytes, values.size, target, saturate)
            return Blockwise(values.streams, values.in_bytes, out_bytes, fused, values.tables, size, values.first_block)
        values = replace(values, kernel=values.kernel.before_narrowing())
    kernel = _cast_kernel(source, target, converter.kernel, saturate)
    return Blockwise((values,), _IN_BYTES[source], target.itemsize, kernel)


@lru_cache(maxsize=256)
def _rounding(kernel: Any, out_bytes: int, size: int, target: DType, saturate: bool) -> tuple[Kernel, int, int]:
    """The kernel and the sizes of a node that rounds its own F32 results. Tensors of one form share them."""
    ratio = DType.F32.itemsize // target.itemsize
    return replace(kernel, target=target, saturate=saturate), out_bytes // ratio, size // ratio


def with_losses(copy: Values, losses: Losses) -> Values:
    """A copy of values that were cast earlier, which still reports what that cast lost."""
    return Blockwise((copy,), (1,), 1, _Recall(losses))


@dataclass(frozen=True, slots=True)
class _Recall(Kernel):
    losses: Losses
    reports = True

    def apply(self, out: memoryview, blocks: Blocks) -> Losses | None:
        out[:] = blocks.inputs[0]
        return None if blocks.first else self.losses


@dataclass(frozen=True, slots=True)
class _Cast(Kernel):
    """`implementation` is one of `DTypeConverter.kernels()`."""

    source: DType
    target: DType
    implementation: str
    saturate: bool

    @property
    def reports(self) -> bool:
        # F32 holds every value of the smaller types.
        return self.target.bits < 32 or self.source is DType.F64

    is_elementwise = True

    def saturating(self) -> Kernel:
        return replace(self, saturate=True)

    def apply(self, out: memoryview, blocks: Blocks) -> Losses | None:
        counts = cast_into(out, blocks.inputs[0], self.source, self.target, self.implementation, self.saturate)
        return Losses(*counts) if counts[0] or counts[1] else None


# Many tensors share one kernel.
_cast_kernel = cache(_Cast)


def from_big_endian(values: Values, dtype: DType) -> Values:
    size = dtype.component_size
    return with_bytes_swapped(values, dtype.itemsize, tuple((at, size) for at in range(0, dtype.itemsize, size)))


def with_bytes_swapped(values: Values, block_bytes: int, words: Words) -> Values:
    if all(size == 1 for _, size in words):
        return values
    return Blockwise((values,), (block_bytes,), block_bytes, _SwapBytes(block_bytes, words))


def sign_flipped(values: Values, dtype: DType, *, negate: bool, conjugate: bool) -> Values:
    if not (dtype.is_integer or dtype in COMPLEX or dtype in CASTABLE[:4]):
        raise UnsupportedError(f"{dtype} values can't be negated", "Save it again after `.resolve_neg()`.")
    flips = (negate, negate != conjugate) if dtype in COMPLEX else (negate,)
    return Blockwise((values,), (dtype.itemsize,), dtype.itemsize, _FlipSigns(dtype, flips))


@dataclass(frozen=True, slots=True)
class _SwapBytes(Kernel):
    block_bytes: int
    words: Words
    ignores_position = True

    def apply(self, out: memoryview, blocks: Blocks) -> None:
        import numpy as np

        data, results = (np.frombuffer(each, np.uint8).reshape(-1, self.block_bytes) for each in (*blocks.inputs, out))
        if sum(size for _, size in self.words) < self.block_bytes:
            results[:] = data
        for at, size in self.words:
            results[:, at : at + size].view(f"<u{size}")[:] = data[:, at : at + size].view(f">u{size}")


@dataclass(frozen=True, slots=True)
class _FlipSigns(Kernel):
    """Negates values, or only their real or imaginary parts."""

    dtype: DType
    # Whether to flip each component. A complex value has two.
    flips: tuple[bool, ...]
    ignores_position = True

    def apply(self, out: memoryview, blocks: Blocks) -> None:
        import numpy as np

        out[:] = blocks.inputs[0]
        words = np.frombuffer(out, f"u{self.dtype.component_size}")
        for component, flips in enumerate(self.flips):
            lane = words[component :: len(self.flips)]
            if flips and self.dtype.is_integer:
                np.negative(lane, out=lane)
            elif flips:
                lane ^= 1 << (8 * words.itemsize - 1)
