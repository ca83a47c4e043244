"""What `diff` prints."""

import math
from collections.abc import Iterator, Sequence

from weightcast.api.diff import DiffReport, TensorDifference
from weightcast.cli.tables import fitted, number_text, paragraph, shape_text, table, titled
from weightcast.formats.common.wording import counted

_MOST_SHOWN = 20
_MOST_PASSING_SHOWN = 5
_FURTHER_OPTIONS = (
    "If convert was given --files-from, --exclude-files, --metadata or --drop-metadata, pass that here too."
)


def difference_summary(report: DiffReport, unfold: bool = False) -> Iterator[str]:
    failing = [tensor for tensor in report.tensors if tensor.failing]
    inexact = [tensor for tensor in report.tensors if tensor.max_abs_error or tensor.failing]
    yield from _names("Missing from B", [*map(fitted, report.missing)])
    yield from _names("Extra in B", [*map(fitted, report.extra)])
    changes = [
        f"{fitted(each.name)}: {shape_text(each.shape_a)} -> {shape_text(each.shape_b)}"
        for each in report.shape_changes
    ]
    yield from _names("Shape changed", changes)
    files = [each for each in report.file_differences if each.counts]
    yield from _names("Side files", [str(each) for each in files])
    if inexact:
        yield from _table(failing, inexact, unfold)
    retyped: dict[tuple[str | None, str | None], list[TensorDifference]] = {}
    for each in report.tensors:
        before, after = each.dtype_a or each.block_type_a, each.dtype_b or each.block_type_b
        if before != after:
            retyped.setdefault((before, after), []).append(each)
    for (before, after), group in retyped.items():
        amount = counted(len(group), "tensor")
        if report.exact:
            yield f"{amount} should be {before}, and B has {after}"
        else:
            yield f"{amount} changed type: {before} -> {after}{_range_of_errors(group)}"
    if report.relative_rms_error:
        yield f"RMS error of all floats: {_percent(report.relative_rms_error)}"
    for note in report.notes:
        yield from paragraph(note)
    compared = counted(len(report.tensors), "tensor")
    if report.equal:
        values = "all within tolerance" if inexact else "every value the same"
        values = "bit for bit what converting A gives" if report.exact else values
        agreeing = "config and the tokenizer" if report.file_differences else "side files"
        rest = f" The {agreeing} agree." if report.counts_files else ""
        yield from paragraph(f"Equal: {compared} compared, {values}.{rest}")
        return
    counts = {
        "with other values": failing,
        "of another type": [each for group in retyped.values() for each in group] if report.exact else (),
        "missing": report.missing,
        "extra": report.extra,
        "reshaped": changes,
    }
    found = ", ".join(f"{len(items):,} {label}" for label, items in counts.items() if items)
    of_files = f"{counted(len(files), 'side file')} not the same" if files else ""
    of_scheme = "B is quantized" if any(each.code == "still-quantized" for each in report.remarks) else ""
    if files and report.exact:
        yield from paragraph(_FURTHER_OPTIONS)
    yield from paragraph(f"Different: {compared} compared; {'; '.join(filter(None, (found, of_files, of_scheme)))}.")


def _table(failing: list[TensorDifference], inexact: list[TensorDifference], unfold: bool) -> Iterator[str]:
    """One tensor's errors can be weighed against another's only by their relative RMS, so that gives the order."""
    rows = sorted(inexact if unfold or not failing else failing, key=_rank)
    shown = rows if unfold else rows[: _MOST_SHOWN if failing else _MOST_PASSING_SHOWN]
    header = ("Tensor, worst first", "Failing", "RMS error", "Abs error", "at", "Rel error", "at")
    yield from table(header, [_row(tensor) for tensor in shown], {1, 2, 3, 5})
    if len(shown) < len(rows):
        yield f"and {len(rows) - len(shown):,} more; --unfold lists all"
    yield ""


def _rank(tensor: TensorDifference) -> tuple[bool, float]:
    return not tensor.failing, -(math.inf if tensor.relative_rms_error is None else tensor.relative_rms_error)


def _range_of_errors(tensors: Sequence[TensorDifference]) -> str:
    errors = [each.relative_rms_error for each in tensors if each.relative_rms_error is not None]
    if not any(errors):
        return ""
    return f", RMS error {' to '.join(dict.fromkeys((_percent(min(errors)), _percent(max(errors)))))}"


def _percent(error: float | None) -> str:
    if error is None or not math.isfinite(error):
        return number_text(error)
    return f"{100 * error:,.0f}%" if error >= 1 else f"{100 * error:.3g}%"


def _names(title: str, lines: Sequence[str]) -> Iterator[str]:
    if lines:
        yield from titled(title, lines[:_MOST_SHOWN])
        if len(lines) > _MOST_SHOWN:
            yield f"  and {len(lines) - _MOST_SHOWN:,} more; --json lists all"
        yield ""


def _row(tensor: TensorDifference) -> tuple[str, ...]:
    absolute = number_text(tensor.max_abs_error), shape_text(tensor.max_abs_index or ())
    relative = number_text(tensor.max_rel_error), shape_text(tensor.max_rel_index or ())
    return tensor.name, f"{tensor.failing:,}", _percent(tensor.relative_rms_error), *absolute, *relative
