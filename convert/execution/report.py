"""What `convert` returns, and how it words an overflow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from weightcast.common.globs import PatternCount, shell_pattern
from weightcast.common.reports import Report
from weightcast.formats.common.errors import CastOverflowError
from weightcast.formats.common.wording import counted, listed
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops.cast import Losses
from weightcast.planning.plan import Step

_MOST_KEEPS_SHOWN = 30


@dataclass(frozen=True, slots=True)
class ConvertedTensor(Report):
    name: str
    source_name: str
    dtype: DType | None
    source_dtype: DType | None
    shape: tuple[int, ...]
    nbytes: int
    source_layout: str
    tied_to: str | None
    # None for a tie that was left out.
    file: str | None
    overflowed: int
    flushed: int

    @classmethod
    def of(cls, step: Step, file: str | None, counts: Losses) -> "ConvertedTensor":
        source, output = step
        described = output.dtype, source.dtype, output.shape, output.nbytes, source.layout, output.tied_to
        return cls(output.name, source.name, *described, file, *counts)


@dataclass(frozen=True)
class WrittenFile(Report):
    name: str
    # In a dry run, the least that it will take; None where compression decides.
    size: int | None


@dataclass(frozen=True)
class ConversionReport(Report):
    source: str
    source_format: str
    destination: str
    format: str
    dry_run: bool
    verified: bool
    tensors: tuple[ConvertedTensor, ...]
    files: tuple[WrittenFile, ...]
    # The stored data behind the tensors, with a checksum and without.
    checked_bytes: int
    unchecked_bytes: int
    output_bytes: int | None
    overflowed: int
    flushed: int
    key: str | None
    left_out: tuple[str, ...]
    left_out_files: tuple[str, ...]
    patterns: tuple[PatternCount, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    seconds: float


def describe_cast_losses(tensors: Sequence[ConvertedTensor], on_overflow: str) -> list[str]:
    outcome = "saturated" if on_overflow == "saturate" else "became inf or NaN"
    kinds = {
        f"overflowed and {outcome}": {tensor.name: tensor.overflowed for tensor in tensors if tensor.overflowed},
        "flushed to zero": {tensor.name: tensor.flushed for tensor in tensors if tensor.flushed},
    }
    return [
        f"{counted(sum(counts.values()), 'value')} {fate}, in {listed([*counts])}."
        for fate, counts in kinds.items()
        if counts
    ]


def refuse_overflow(losses: Mapping[Step, Losses]) -> None:
    refused = [(step, each.overflowed) for step, each in losses.items() if each.overflowed]
    if not refused:
        return
    first, count = refused[0]
    cause = f"{counted(count, 'value')} would overflow {first.output.dtype}"
    if len(refused) > 1:
        cause += f", as would {sum(count for _, count in refused[1:]):,} in {counted(len(refused) - 1, 'more tensor')}"
    keeps = " ".join(f"--keep {shell_pattern(step.source.name)}" for step, _ in refused[:_MOST_KEEPS_SHOWN])
    if len(refused) > _MOST_KEEPS_SHOWN:
        keeps += f" and so on for {len(refused) - _MOST_KEEPS_SHOWN:,} more,"
    remedy = f"Add {keeps} to leave that uncast; or choose a wider dtype, or --on-overflow saturate."
    raise CastOverflowError(cause, remedy, tensor=first.source.name)
