"""The few lines that `convert`, `verify`, `batch` and `doctor` end with."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from weightcast.cli.tables import fitted, paragraph, shape_text, table
from weightcast.formats.common.wording import byte_size, counted, quoted

if TYPE_CHECKING:
    from weightcast.api.doctor import DoctorReport
    from weightcast.api.verify import VerificationReport
    from weightcast.batches.running import BatchReport
    from weightcast.calibration import CalibrationReport
    from weightcast.execution.report import ConversionReport, ConvertedTensor

_MOST_SOURCES = 5


def conversion_summary(report: "ConversionReport") -> Iterator[str]:
    if report.dry_run:
        yield from table(("Tensor", "Shape", "Type", "Size", "Note"), [_planned(each) for each in report.tensors], {3})
        yield ""
        if len(report.files) > 1:
            yield from table(("File", "Size"), [(file.name, _size(file.size)) for file in report.files], {1})
            yield ""
    verb = "Would convert" if report.dry_run else "Converted"
    source, destination = fitted(report.source), fitted(report.destination)
    yield from paragraph(f"{verb} {source} ({report.source_format}) to {destination} ({report.format})")
    casts = Counter(
        each.dtype or each.block_type
        for each in report.tensors
        if each.dtype is not each.source_dtype and not each.quantized
    )
    facts = [counted(len(report.tensors), "tensor"), *(f"{count:,} cast to {dtype}" for dtype, count in casts.items())]
    sizes = f"{byte_size(report.checked_bytes + report.unchecked_bytes)} in, {_size(report.output_bytes)} out"
    files = f" as {len(report.files):,} files" if len(report.files) > 1 else ""
    time = "" if report.dry_run else f"; {report.seconds:.2f} s"
    yield from paragraph(f"{', '.join(facts)}; {sizes}{files}{time}", "  ")
    if report.dry_run and any(remark.code == "fitted" for remark in report.remarks):
        yield "  Nothing was written, and only samples of the values were read, for --fit."
    elif report.dry_run and any(remark.code == "delta-rebuilt" for remark in report.remarks):
        yield "  Nothing was written, and values were read only to recognise the base."
    elif report.dry_run:
        yield "  Nothing was written, and no values were read."
    elif not (report.sums_not_checked and report.unchecked_bytes):
        yield from paragraph(_checksums(report.checked_bytes, report.unchecked_bytes), "  ")
    else:
        yield f"  {byte_size(report.unchecked_bytes)} of tensor data is unchecked."
    if report.verified:
        yield "  The output was read back and matches."
    for note in (*report.notes, *_errors(report)):
        yield from paragraph(note, "  ")


def verification_summary(report: "VerificationReport") -> Iterator[str]:
    tensors = counted(report.tensor_count, "tensor")
    yield from paragraph(f"{fitted(report.path)} ({report.format}): {tensors}, structure OK")
    if not any(remark.code == "delta-needs-base" for remark in report.remarks):
        yield from paragraph(_checksums(report.checked_bytes, report.unchecked_bytes), "  ")
    for note in report.notes:
        yield from paragraph(note, "  ")


def calibration_summary(report: "CalibrationReport") -> Iterator[str]:
    yield from paragraph(f"Calibrated {fitted(report.model)} on {report.device}, and wrote {fitted(report.output)}")
    ran = f"{counted(report.tokens, 'token')} in {counted(report.windows, 'window')}"
    yield from paragraph(
        f"{ran}, {report.gradient_tokens:,} of them with gradients; {report.matrices:,} matrices", "  "
    )


def batch_summary(report: "BatchReport") -> Iterator[str]:
    warned: dict[str, list[str]] = {}
    for job in report.jobs:
        if job.error or report.dry_run:
            yield from paragraph(f"{job.status}: {fitted(job.source)} -> {fitted(job.destination)}")
            yield from (line for text in (job.error or "").splitlines() for line in paragraph(text, "  "))
        for warning in job.warnings:
            warned.setdefault(warning, []).append(job.source)
    codes = {remark.text: f"[{remark.code}] " for job in report.jobs for remark in job.remarks}
    # The checkpoints of one run are alike, so hundreds of jobs may have the same warning.
    for warning, sources in warned.items():
        more = f" and {len(sources) - _MOST_SOURCES:,} more" if len(sources) > _MOST_SOURCES else ""
        yield from paragraph(f"warning: {', '.join(map(fitted, sources[:_MOST_SOURCES]))}{more}")
        yield from paragraph(codes.get(warning, "") + warning, "  ")
    counts = ", ".join(f"{count:,} {status}" for status, count in Counter(job.status for job in report.jobs).items())
    if warned:
        counts += f" ({sum(bool(job.warnings) for job in report.jobs):,} with warnings)"
    written = sum(job.output_bytes or 0 for job in report.jobs if job.status == "converted")
    outcome = "nothing was written" if report.dry_run else f"{byte_size(written)} written in {report.seconds:.1f} s"
    yield from paragraph(f"{counted(len(report.jobs), 'job')}: {counts}; {outcome}")


def batch_failures(report: "BatchReport") -> Iterator[str]:
    return (f"{job.source} -> {job.destination}: {job.status}\n{job.error}" for job in report.jobs if job.error)


def doctor_summary(report: "DoctorReport") -> Iterator[str]:
    yield f"weightcast {report.version} on Python {report.python}, {report.machine}"
    yield f"Kernel: {report.kernel} (of {', '.join(report.kernels)})"
    yield from paragraph(f"Reads: {', '.join(report.reads)}")
    yield from paragraph(f"Writes: {', '.join(report.writes)}")
    yield "Plug-ins:" if report.plugins else "Plug-ins: none"
    for plugin in report.plugins:
        state = f"broken: {plugin.fault}" if plugin.fault else "OK"
        yield from paragraph(f"{plugin.name} ({plugin.group}, from {plugin.package}): {state}", "  ")
    yield "Extras:"
    for extra in report.extras:
        state = "installed" if extra.installed else f"missing; run {extra.install}"
        yield from paragraph(f"{extra.name} ({extra.purpose}): {state}", "  ")
    for advice in report.advice:
        yield from paragraph(advice)


def _errors(report: "ConversionReport") -> Iterator[str]:
    if errors := sorted(each.relative_error for each in report.tensors if each.relative_error is not None):
        median, worst = errors[len(errors) // 2], errors[-1]
        name = max(each.name for each in report.tensors if each.relative_error == worst)
        yield f"The relative RMS error is {median:.2%} at the median, and {worst:.2%} at worst, in {quoted(name)}."


def _checksums(checked: int, unchecked: int) -> str:
    if not unchecked:
        return f"Checksums verified for all {byte_size(checked)} of tensor data."
    if not checked:
        return f"All {byte_size(unchecked)} of tensor data is unchecked: no checksum was found for it."
    return f"Checksums verified for {byte_size(checked)}; {byte_size(unchecked)} is unchecked, since none was found."


def _size(size: int | None) -> str:
    return "an unknown size" if size is None else byte_size(size)


def _planned(tensor: "ConvertedTensor") -> tuple[str, ...]:
    before, after = tensor.source_dtype or tensor.source_block_type, tensor.dtype or tensor.block_type
    dtype = f"{after}" if after == before else f"{before} -> {after}"
    notes = [
        f"was {tensor.source_name}" if tensor.source_name != tensor.name else "",
        tensor.quantized or "",
        f"tied to {tensor.tied_to}" if tensor.tied_to is not None else "",
        "left out" if tensor.file is None else "",
    ]
    return tensor.name, shape_text(tensor.shape), dtype, byte_size(tensor.nbytes), "; ".join(filter(None, notes))
