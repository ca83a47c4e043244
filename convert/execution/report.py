"""What `convert` returns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from weightcast.common.globs import PatternCount
from weightcast.common.reports import Report, checked_and_unchecked_bytes, remark_fields
from weightcast.engine.pipeline import storages_behind
from weightcast.execution.write_file import FileResult
from weightcast.formats.common.quick_init import quick_init
from weightcast.formats.common.remarks import Remark
from weightcast.formats.core.tensor import Tensor, block_name, origin_of
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops.cast import Losses
from weightcast.formats.ops.quantization.findings import Distortion
from weightcast.formats.streaming.findings import Findings
from weightcast.planning.files import least_size
from weightcast.planning.plan import Plan
from weightcast.planning.weights import WeightsFile
from weightcast.transforms.base import Outcome

if TYPE_CHECKING:
    from weightcast.sums.checks import SumChecks


@quick_init
@dataclass(frozen=True, slots=True)
class ConvertedTensor(Report):
    """One tensor of the result, and the tensor of the source that it came from."""

    name: str
    source_name: str
    dtype: DType | None
    source_dtype: DType | None
    shape: tuple[int, ...]
    nbytes: int
    source_layout: str
    tied_to: str | None
    # Where it was written, or None for a tie that was left out.
    file: str | None
    overflowed: int
    flushed: int
    # The scheme that made these codes or scales.
    quantized: str | None = None
    # For codes, the RMS of their error over that of the weights, or None in a dry run.
    relative_error: float | None = None
    # GGUF's type, such as Q4_K. `dtype` is then None.
    block_type: str | None = None
    source_block_type: str | None = None


@dataclass(frozen=True)
class WrittenFile(Report):
    """One file of the result."""

    name: str
    # A dry run gives the least size, or None where compression decides.
    size: int | None
    # It is set with `checksums`, except in a dry run and for the list of sums itself.
    sha256: str | None = None


@dataclass(frozen=True)
class ConversionReport(Report):
    """What a conversion did, or in a dry run would do."""

    source: str
    source_format: str
    destination: str
    format: str
    dry_run: bool
    # Whether the output was read back.
    verified: bool
    tensors: tuple[ConvertedTensor, ...]
    files: tuple[WrittenFile, ...]
    # Source data that has a stored checksum.
    checked_bytes: int
    # Source data without a checksum.
    unchecked_bytes: int
    output_bytes: int | None
    # How many values were too large for their type.
    overflowed: int
    # How many values became zero.
    flushed: int
    # The part of a nested checkpoint that was taken.
    key: str | None
    # The source's tensors that were left out.
    left_out: tuple[str, ...]
    left_out_files: tuple[str, ...]
    patterns: tuple[PatternCount, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    seconds: float
    # Each further input's path, with text that changes whenever it does.
    other_inputs: Mapping[str, str]
    # The input files that matched a SHA-256 sum.
    sums_checked: tuple[str, ...] = ()
    # The input files whose sum was not checked.
    sums_not_checked: tuple[str, ...] = ()
    # The notes and warnings again, with their codes.
    remarks: tuple[Remark, ...] = ()


def make_report(
    plan: Plan,
    results: Mapping[str, FileResult],
    found: Outcome,
    late: Sequence[Remark],
    seconds: float,
    checks: "SumChecks | None" = None,
) -> ConversionReport:
    """A dry run has no results. `late` are the remarks that were made after planning."""
    options, remarks, source = plan.options, plan.remarks, plan.inputs[0]
    losses = found.found(Losses)
    sizes = {name: results[name].size if results else least_size(content) for name, content in plan.files.items()}
    digests = {name: result.sha256 for name, result in results.items() if options.writing.checksums}
    if plan.sums and plan.sums.name:
        sizes[plan.sums.name] = plan.sums.size
    checked, unchecked = _stored_bytes(plan, checks)
    return ConversionReport(
        source=source.place.path,
        source_format=source.index.format,
        destination=options.destination.place.path,
        format=options.destination.format.name,
        dry_run=options.writing.dry_run,
        verified=options.writing.verify and not options.writing.dry_run,
        tensors=tuple(_describe_tensors(plan, found, losses)),
        files=tuple(WrittenFile(name, size, digests.get(name)) for name, size in sizes.items()),
        checked_bytes=checked,
        unchecked_bytes=unchecked,
        output_bytes=None if None in sizes.values() else sum(size or 0 for size in sizes.values()),
        overflowed=sum(each.overflowed for each in losses.values()),
        flushed=sum(each.flushed for each in losses.values()),
        key=remarks.key,
        left_out=tuple(remarks.left_out),
        left_out_files=tuple(remarks.left_out_files),
        patterns=tuple(remarks.patterns),
        **remark_fields((*remarks.all(), *late, *(checks.describe(dry_run=options.writing.dry_run) if checks else ()))),
        seconds=seconds,
        other_inputs={place.path: version for place, version in plan.other_inputs},
        sums_checked=checks.paths(checked=True) if checks else (),
        sums_not_checked=checks.paths(checked=False) if checks else (),
    )


def _stored_bytes(plan: Plan, checks: "SumChecks | None") -> tuple[int, int]:
    planned = [tensor for model in plan.models for tensor in model.tensors.values()]
    # A delta's digests vouch for all that it is rebuilt from.
    rebuilt = set(storages_behind([tensor for each in plan.inputs if each.behind for tensor in each.index.tensors]))
    return checked_and_unchecked_bytes(
        storages_behind(planned), lambda storage: storage in rebuilt or bool(checks and checks.covers(storage))
    )


def _describe_tensors(plan: Plan, found: Outcome, losses: Mapping[Tensor, Losses]) -> Iterator[ConvertedTensor]:
    lossless = Losses()
    for model in plan.models:
        # Each distortion gives way to its figure, so that the report can take its memory.
        errors = found.findings.get(model.key, Findings()).by_kind.pop(Distortion, {})
        for name, distortion in errors.items():
            errors[name] = distortion.relative_rms
        homes = {
            tensor.name: name
            for name, content in plan.files.items()
            if isinstance(content, WeightsFile) and content.model.key == model.key
            for tensor in content.tensors
        }
        for name, tensor in model.tensors.items():
            origin = origin_of(tensor)
            lost = losses.get(tensor, lossless)
            yield ConvertedTensor(
                name,
                origin.name,
                tensor.dtype,
                origin.dtype,
                tensor.shape,
                tensor.values.size,
                origin.layout,
                tensor.tied_to,
                homes.get(name),
                lost.overflowed,
                lost.flushed,
                tensor.marks.scheme,
                errors.get(tensor.owner),
                block_name(tensor),
                block_name(origin),
            )
