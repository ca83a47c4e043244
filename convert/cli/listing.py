"""What `inspect` prints: tensors with repeated layers folded, then totals and whatever else is known."""

import json
import re
from collections.abc import Iterator, Sequence
from math import prod

from weightcast.api.inspect import InspectedTensor, InspectionReport
from weightcast.cli.tables import fitted, number_text, paragraph, shape_text, table, titled
from weightcast.common.reports import json_safe
from weightcast.formats.common.wording import byte_size, counted
from weightcast.formats.core.tensor import DENSE
from weightcast.formats.gguf.metadata import F32, Array, kind_name
from weightcast.formats.io.strides import dense_strides

_LAYER_NUMBER = re.compile(r"(?<![^./_])(0|[1-9][0-9]{0,8})(?![^./])")
_FEWEST_FOLDED = 3
_LONGEST_VALUE = 200
_MOST_NAMED = 8
# Of an array in GGUF's metadata, which may be a whole vocabulary.
_MOST_ITEMS = 8
_MOST_ITEMS_UNFOLDED = 1024


def listing(report: InspectionReport, unfold: bool) -> Iterator[str]:
    tensors = report.tensors
    elements, size = sum(total.elements for total in report.totals), sum(total.nbytes for total in report.totals)
    yield from paragraph(
        f"{fitted(report.path)} ({report.format}): {counted(len(tensors), 'tensor')}, {counted(elements, 'value')}, "
        f"{byte_size(size)}"
    )
    if report.family:
        yield from paragraph(
            f"Its family is {fitted(report.family)}, which can be written for {', '.join(report.runtimes)}."
        )
    if report.denoiser_layout:
        yield f"Its denoiser has the {report.denoiser_layout} layout."
    sections = [
        _components_section(report),
        _tensor_section(tensors, unfold),
        _statistics_section(tensors, unfold),
        _loss_section(tensors, unfold),
        _totals_section(report),
        titled("Ties", [f"{fitted(each.name)} = {fitted(each.tied_to)}" for each in tensors if each.tied_to]),
        titled("Metadata", [f"{key}: {_value_text(value, unfold)}" for key, value in report.metadata.items()]),
        titled("Named by the pickle (never imported)", report.classes),
        [line for note in report.notes for line in paragraph(note)],
    ]
    for section in map(list, sections):
        if section:
            yield from ("", *section)


def fold(tensors: Sequence[InspectedTensor]) -> list[tuple[str, list[InspectedTensor]]]:
    """Group tensors that differ only in the numbers in their names, as in `layers.{0-31}.weight`."""
    groups: dict[object, list[tuple[InspectedTensor, list[str]]]] = {}
    for tensor in tensors:
        parts = _LAYER_NUMBER.split(tensor.name)
        groups.setdefault((*parts[::2], tensor.dtype or tensor.block_type, tensor.shape, _layout(tensor)), []).append(
            (tensor, parts)
        )
    rows = []
    for group in groups.values():
        if len(group) < _FEWEST_FOLDED:
            rows += [(tensor.name, [tensor]) for tensor, _ in group]
            continue
        columns = list(zip(*(parts for _, parts in group), strict=True))
        name = "".join(_number_set(column) if place % 2 else column[0] for place, column in enumerate(columns))
        rows.append((name, [tensor for tensor, _ in group]))
    order = {tensor.name: place for place, tensor in enumerate(tensors)}
    return sorted(rows, key=lambda row: order[row[1][0].name])


def _number_set(texts: Sequence[str]) -> str:
    numbers = {int(text) for text in texts}
    if len(numbers) == 1:
        return texts[0]
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    spans = [str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)]
    return "{" + ",".join(spans if len(spans) <= 4 else [*spans[:2], "...", spans[-1]]) + "}"


def _layout(tensor: InspectedTensor) -> str:
    if tensor.layout != DENSE:
        return tensor.layout
    axes = zip(tensor.shape, tensor.strides, dense_strides(tensor.shape), strict=True)
    return "strided" if tensor.nbytes and any(count > 1 and own != dense for count, own, dense in axes) else ""


def _tensor_section(tensors: Sequence[InspectedTensor], unfold: bool) -> Iterator[str]:
    hashed = any(tensor.sha256 for tensor in tensors)
    groups = [(tensor.name, [tensor]) for tensor in tensors] if unfold or hashed else fold(tensors)
    rows = [
        (
            name,
            f"x{len(group):,}" if len(group) > 1 else "",
            group[0].dtype or group[0].block_type or "?",
            shape_text(group[0].shape),
            byte_size(sum(tensor.nbytes for tensor in group)),
            _layout(group[0]),
        )
        for name, group in groups
    ]
    if rows:
        yield from table(("Tensor", "", "Type", "Shape", "Size", "Layout"), rows, {1, 4})
    if len(rows) < len(tensors):
        yield from paragraph("Repeated layers are folded; --unfold lists each.")
    if hashed:
        yield ""
        yield from table(("Tensor", "SHA-256"), [(tensor.name, tensor.sha256 or "-") for tensor in tensors])


def _statistics_section(tensors: Sequence[InspectedTensor], unfold: bool) -> Iterator[str]:
    rows = []
    for name, group in [(tensor.name, [tensor]) for tensor in tensors] if unfold else fold(tensors):
        measured = [tensor.stats for tensor in group if tensor.stats]
        finite = [(stats, prod(group[0].shape) - stats.nan - stats.inf) for stats in measured if stats.mean is not None]
        total = sum(count for _, count in finite)
        least = min((stats.min or 0 for stats, _ in finite), default=None)
        most = max((stats.max or 0 for stats, _ in finite), default=None)
        mean = sum((stats.mean or 0.0) * (count / total) for stats, count in finite) if finite else None
        counts = (sum(getattr(stats, kind) for stats in measured) for kind in ("nan", "inf", "zero"))
        if measured:
            rows.append((name, *map(number_text, (least, most, mean, *counts))))
    if rows:
        yield from table(("Tensor", "Min", "Max", "Mean", "NaN", "Inf", "Zero"), rows, range(1, 7))


def _loss_section(tensors: Sequence[InspectedTensor], unfold: bool) -> Iterator[str]:
    measured = [(tensor, tensor.stats) for tensor in tensors if tensor.stats and tensor.stats.overflow]
    for dtype in measured[0][1].overflow if measured else ():
        fates = {
            "overflow": [(tensor, stats.overflow[dtype]) for tensor, stats in measured if stats.overflow[dtype]],
            "flush to zero": [(tensor, stats.flush[dtype]) for tensor, stats in measured if stats.flush[dtype]],
        }
        for fate, losers in fates.items():
            if not losers:
                yield f"In {dtype}, nothing would {fate}."
                continue
            values = counted(sum(count for _, count in losers), "value")
            yield from paragraph(f"In {dtype}, {values} of {counted(len(losers), 'tensor')} would {fate}:")
            affected = [tensor for tensor, _ in losers]
            names = [tensor.name for tensor in affected] if unfold else [name for name, _ in fold(affected)]
            shown = names if unfold else names[:_MOST_NAMED]
            yield from (f"  {fitted(name)}" for name in shown)
            if len(shown) < len(names):
                yield "  and more; --unfold lists each"


def _components_section(report: InspectionReport) -> Iterator[str]:
    rows = [(each.kind, each.prefix, f"{each.tensors:,}", byte_size(each.nbytes)) for each in report.components]
    if rows:
        yield from table(("Component", "Prefix", "Tensors", "Size"), rows, {2, 3})


def _totals_section(report: InspectionReport) -> Iterator[str]:
    rows = [
        (total.dtype or total.block_type or "?", f"{total.tensors:,}", f"{total.elements:,}", byte_size(total.nbytes))
        for total in report.totals
    ]
    if rows:
        yield from table(("Type", "Tensors", "Values", "Size"), rows, {1, 2, 3})


def _value_text(value: object, whole: bool) -> str:
    most = _MOST_ITEMS_UNFOLDED if whole else _MOST_ITEMS
    if isinstance(value, Array) and len(value) > most:
        first = json.dumps(json_safe(value[:_MOST_ITEMS]), ensure_ascii=False)[:-1][:_LONGEST_VALUE]
        return f"{first}, ...] ({len(value):,} items of type {kind_name(value.item_type)})"
    if isinstance(value, F32):
        from weightcast.formats.gguf.keys import plain

        value = plain(value)
    text = value if isinstance(value, str) else json.dumps(json_safe(value), ensure_ascii=False)
    return text if whole or len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}... ({len(text):,} characters)"
