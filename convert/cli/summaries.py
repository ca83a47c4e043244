"""The few lines that `convert` and `verify` end with."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from weightcast.cli.tables import paragraph, shape_text, table
from weightcast.formats.text import byte_size, counted

if TYPE_CHECKING:
    from weightcast.conversion_report import ConversionReport, ConvertedTensor
    from weightcast.verification import VerificationReport


def conversion_summary(report: "ConversionReport") -> Iterator[str]:
    if report.dry_run:
        yield from table(("Tensor", "Shape", "Type", "Size", "Note"), [_planned(each) for each in report.tensors], {3})
        yield ""
        if len(report.files) > 1:
            yield from table(("File", "Size"), [(file.name, _size(file.size)) for file in report.files], {1})
            yield ""
    verb = "Would convert" if report.dry_run else "Converted"
    yield from paragraph(f"{verb} {report.source} ({report.source_format}) to {report.destination} ({report.format})")
    casts = Counter(tensor.dtype for tensor in report.tensors if tensor.dtype is not tensor.source_dtype)
    facts = [counted(len(report.tensors), "tensor"), *(f"{count:,} cast to {dtype}" for dtype, count in casts.items())]
    sizes = f"{byte_size(report.checked_bytes + report.unchecked_bytes)} in, {_size(report.output_bytes)} out"
    files = f" as {len(report.files):,} files" if len(report.files) > 1 else ""
    time = "" if report.dry_run else f"; {report.seconds:.2f} s"
    yield from paragraph(f"{', '.join(facts)}; {sizes}{files}{time}", "  ")
    if report.dry_run:
        yield "  Nothing was written, and no values were read."
    else:
        yield from paragraph(_checksums(report.checked_bytes, report.unchecked_bytes), "  ")
    if report.verified:
        yield "  The output was read back and matches."
    for note in report.notes:
        yield from paragraph(note, "  ")


def verification_summary(report: "VerificationReport") -> Iterator[str]:
    yield from paragraph(f"{report.path} ({report.format}): {counted(report.tensor_count, 'tensor')}, structure OK")
    yield from paragraph(_checksums(report.checked_bytes, report.unchecked_bytes), "  ")
    for note in report.notes:
        yield from paragraph(note, "  ")


def _checksums(checked: int, unchecked: int) -> str:
    if not unchecked:
        return f"Checksums verified for all {byte_size(checked)} of tensor data."
    if not checked:
        return f"All {byte_size(unchecked)} of tensor data is unchecked: the source has no checksum for it."
    return f"Checksums verified for {byte_size(checked)}; {byte_size(unchecked)} has no checksum and is unchecked."


def _size(size: int | None) -> str:
    return "an unknown size" if size is None else byte_size(size)


def _planned(tensor: "ConvertedTensor") -> tuple[str, ...]:
    dtype = f"{tensor.dtype}" if tensor.dtype is tensor.source_dtype else f"{tensor.source_dtype} -> {tensor.dtype}"
    notes = [
        f"was {tensor.source_name}" if tensor.source_name != tensor.name else "",
        f"tied to {tensor.tied_to}" if tensor.tied_to is not None else "",
        "left out" if tensor.file is None else "",
    ]
    return tensor.name, shape_text(tensor.shape), dtype, byte_size(tensor.nbytes), "; ".join(filter(None, notes))
