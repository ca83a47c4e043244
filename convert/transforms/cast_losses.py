"""Judges what rounding lost: values that overflowed, and values that were flushed to zero.

Nearly every real tensor has a few values too small for F16, so flushing is judged by its share of the tensor's RMS. The
kernels only count. Each flushed value was at most half of the type's smallest step, which bounds what was lost, and a
look at the tensor shows what is left.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from math import sqrt

from weightcast.common.globs import keep_flags, shell_pattern
from weightcast.formats.common.errors import CastOverflowError, UnsupportedError
from weightcast.formats.common.remarks import Remark, note, warning
from weightcast.formats.common.wording import counted, listed
from weightcast.formats.core.tensor import Tensor, origin_of
from weightcast.formats.dtypes.dtype import CASTABLE, DType
from weightcast.formats.ops import measuring
from weightcast.formats.ops.cast import Losses
from weightcast.formats.ops.measuring.measures import Run, Tolerance
from weightcast.formats.streaming.values import peek

# The largest magnitude that each type rounds to zero is 2 to this power.
_FLUSH_EXPONENTS = {
    DType.F32: -150,
    DType.BF16: -134,
    DType.F16: -25,
    DType.F8_E4M3: -10,
    DType.F8_E4M3FNUZ: -11,
    DType.F8_E5M2: -17,
    DType.F8_E5M2FNUZ: -18,
}
# A tensor with at most this share of its values flushed is not even looked at.
_FEW = 1e-4
# These are shares of a tensor's RMS.
_HARMFUL = 0.05
_VANISHED = 0.9


def judge_losses(losses: Mapping[Tensor, Losses], on_overflow: str, scratch_dir: str | None) -> Iterator[Remark]:
    """Yields remarks. It refuses a tensor that vanishes, and an overflow if that is the policy."""
    if overflowed := {tensor: each.overflowed for tensor, each in losses.items() if each.overflowed}:
        if on_overflow == "error":
            raise _overflow_error(overflowed)
        names, count = [each.name for each in overflowed], sum(overflowed.values())
        fate = "saturated" if on_overflow == "saturate" else "became inf or NaN"
        text = f"{counted(count, 'value')} overflowed and {fate}, in {listed(names)}."
        yield warning("overflowed", text, tensors=names, count=count)
    if flushed := {tensor: each.flushed for tensor, each in losses.items() if each.flushed}:
        yield _judge_flushing(flushed, scratch_dir)


def _judge_flushing(counts: Mapping[Tensor, int], scratch_dir: str | None) -> Remark:
    shares = {tensor: _flushed_share(tensor, count, scratch_dir) for tensor, count in counts.items()}
    if vanished := [tensor for tensor, share in shares.items() if share > _VANISHED]:
        first, *others = vanished
        more = f", as would {counted(len(others), 'more tensor')}" if others else ""
        raise UnsupportedError(
            f"its values are so small that it would be flushed to zero in {_target_of(first)}{more}",
            f"Add {_keeping(vanished)} to leave that uncast; or choose a type with a wider range, such as bf16.",
            tensor=origin_of(first).name,
        )
    harmed = [tensor for tensor, share in shares.items() if share]
    names, count = [each.name for each in harmed or counts], sum(counts[each] for each in harmed or counts)
    what = f"{counted(count, 'value')} flushed to zero, in {listed(names)}"
    if not harmed:
        return note("flushed", f"{what}. That is too little to matter.", tensors=names, count=count)
    share = max(shares.values())
    text = f"{what}. That is up to {share:.0%} of a tensor's RMS. Add {_keeping(harmed)} to leave that uncast."
    return warning("flushed", text, tensors=names, count=count, share=share)


def _flushed_share(tensor: Tensor, count: int, scratch_dir: str | None) -> float:
    """An upper bound, or zero where the loss is harmless. The reading stops as soon as it has shown that."""
    # Codes say nothing of their weight's size.
    measured = origin_of(tensor) if tensor.rounds_to or tensor.block_type else tensor
    dtype, exponent = measured.dtype, _FLUSH_EXPONENTS.get(_target_of(tensor) or DType.F64)
    if count <= _FEW * measured.size or dtype is None or dtype not in CASTABLE or exponent is None:
        return 0.0
    lost, left, implementation = count * 4.0**exponent, 0.0, measuring.default_implementation()
    with closing(peek(measured.values, dtype.itemsize, scratch_dir)) as pieces:
        for piece in pieces:
            run, size = Run(piece, dtype), len(piece) // dtype.itemsize
            left += sum(measuring.distance(run, run, size, Tolerance(), implementation).squared_references)
            # That sum passes over NaN and infinity, beside which any loss is small.
            if lost <= _HARMFUL**2 * (lost + left) or any(measuring.summary(run, size, implementation).counts[:2]):
                return 0.0
    return sqrt(lost / (lost + left))


def _target_of(tensor: Tensor) -> DType | None:
    """A quantized tensor's codes report on the cast that came before them."""
    return tensor.rounds_to if tensor.rounds_to and tensor.dtype is not DType.F32 else tensor.dtype


def _keeping(tensors: Sequence[Tensor]) -> str:
    return keep_flags(shell_pattern(origin_of(each).name) for each in tensors)


def _overflow_error(counts: dict[Tensor, int]) -> CastOverflowError:
    """One error names every tensor, so that a single further run is enough."""
    first, *others = counts
    target = _target_of(first)
    # No cast to F32 or F64 overflows, except from F64. Otherwise it was the arithmetic before the cast that did.
    is_from_arithmetic = target in (DType.F32, DType.F64) and origin_of(first).dtype is not DType.F64
    cause = f"{counted(counts[first], 'value')} would overflow {'F32 when computed' if is_from_arithmetic else target}"
    if others:
        cause += f", as would {sum(counts[each] for each in others):,} in {counted(len(others), 'more tensor')}"
    if is_from_arithmetic:
        remedy = "The checkpoint may be damaged. To convert it anyway, pass --on-overflow saturate."
    elif not first.origins:
        # No transform has cast it, so a program's `astype` has.
        remedy = "Give `astype` a wider type, or pass --on-overflow saturate."
    else:
        remedy = (
            f"Add {_keeping(list(counts))} to leave that uncast; or choose a wider dtype, or --on-overflow saturate."
        )
    return CastOverflowError(cause, remedy, tensor=origin_of(first).name)
