"""Matches two checkpoints' names and shapes, and streams the values of what matches."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

from weightcast.api.diff.pairs import Difference, Pair
from weightcast.api.diff.tolerances import Tolerances
from weightcast.api.selected import Selected, open_selected
from weightcast.common.arguments import PathLike, Patterns, Rules
from weightcast.common.globs import unmatched_warnings
from weightcast.common.reports import Report
from weightcast.engine.pipeline import Pipeline, Progress
from weightcast.formats.common.errors import UnsupportedError, located
from weightcast.formats.common.wording import listed
from weightcast.formats.core.findings import Findings
from weightcast.formats.core.tensor import Tensor, readable_dtype
from weightcast.formats.core.writer import Consumer
from weightcast.formats.dtypes.as_numpy import has_numbers
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.strides import dense_strides
from weightcast.transforms.rename import Rename


@dataclass(frozen=True, slots=True)
class TensorDifference(Report):
    """How far the values of one tensor are apart."""

    name: str
    shape: tuple[int, ...]
    dtype_a: DType | None
    dtype_b: DType | None
    # How many elements lie outside the tolerance.
    failing: int
    # Infinite where a NaN or an infinity meets anything else. The indices are None where there is no error.
    max_abs_error: float | int
    max_abs_index: tuple[int, ...] | None
    max_rel_error: float
    max_rel_index: tuple[int, ...] | None
    atol: float
    rtol: float


@dataclass(frozen=True)
class ShapeChange(Report):
    """A name whose tensors have different shapes, and so were not compared."""

    name: str
    shape_a: tuple[int, ...]
    shape_b: tuple[int, ...]


@dataclass(frozen=True)
class DiffReport(Report):
    """What `diff` found."""

    a: str
    b: str
    # The same names and shapes, and no failing element.
    equal: bool
    # In A only, and in B only.
    missing: tuple[str, ...]
    extra: tuple[str, ...]
    shape_changes: tuple[ShapeChange, ...]
    # Every tensor that was compared, worst first.
    tensors: tuple[TensorDifference, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


def diff(
    a: PathLike,
    b: PathLike,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    tolerances: PathLike | None = None,
    ignore_extra: bool = False,
    key: str | None = None,
    all: bool = False,
    variant: str | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    strip_prefix: Patterns = None,
    rename: Rules = None,
    threads: int | None = None,
    chunk_bytes: int | str | None = None,
    scratch_dir: PathLike | None = None,
    progress: Progress | None = None,
    cancel: threading.Event | None = None,
) -> DiffReport:
    """Compare the values of `b` with those of the reference `a`, in any formats and dtypes.

    An element passes if it is within `atol + rtol * abs(a)` of the reference. `tolerances` names a TOML file that sets
    these by name and by dtype. With `ignore_extra`, `b` may hold tensors that `a` lacks. Selection and renaming apply
    to `a`, except that `all` applies to both. A difference is reported in the result's `equal`, and is not raised.
    """
    keywords = locals()
    allowed = Tolerances(atol, rtol, None if tolerances is None else os.fspath(tolerances))
    pipeline = Pipeline.of(**keywords)
    with ExitStack() as resources:
        left = resources.enter_context(open_selected(a, keywords, then=[Rename]))
        right = _open_other(resources, b, all, variant)
        references, others = left.tensors, right.tensors
        if not references and not others:
            remedy = " ".join(left.remarks.notes)
            raise UnsupportedError("neither side has a tensor to compare", remedy, path=left.source.place.path)
        shared = [(tensor, others[name]) for name, tensor in references.items() if name in others]
        converter = DTypeConverter.default()
        pairs = [
            Pair(one, two, allowed.of(one.name, *_dtypes(one, left, two, right)), converter)
            for one, two in shared
            if one.shape == two.shape
        ]
        pipeline.expect(sum(pair.reference.nbytes for pair in pairs))
        findings = pipeline.run([replace(pair.reference, values=pair) for pair in pairs], Consumer())
        left.source.ensure_unchanged()
        right.source.ensure_unchanged()
    missing = tuple(name for name in references if name not in others)
    extra = tuple(name for name in others if name not in references)
    changes = tuple(ShapeChange(one.name, one.shape, two.shape) for one, two in shared if one.shape != two.shape)
    tensors = sorted(
        (_describe(pair, findings) for pair in pairs),
        key=lambda each: (not each.failing, -each.max_abs_error, -each.failing),
    )
    return DiffReport(
        a=left.source.place.path,
        b=right.source.place.path,
        equal=not (missing or (extra and not ignore_extra) or changes or any(each.failing for each in tensors)),
        missing=missing,
        extra=extra,
        shape_changes=changes,
        tensors=tuple(tensors),
        notes=tuple(_notes(left, right, missing)),
        warnings=tuple(unmatched_warnings([*left.remarks.patterns, *allowed.count([each.name for each in tensors])])),
    )


def _open_other(resources: ExitStack, path: PathLike, everything: bool, variant: str | None) -> Selected:
    """A converted folder has no variants, but a copy of the source may have nothing else."""
    try:
        return resources.enter_context(open_selected(path, {"all": everything}))
    except UnsupportedError:
        if variant is None:
            raise
    return resources.enter_context(open_selected(path, {"all": everything, "variant": variant}))


def _dtypes(one: Tensor, left: Selected, two: Tensor, right: Selected) -> tuple[DType, DType]:
    with located(path=left.source.place.path):
        reference = readable_dtype(one)
    with located(path=right.source.place.path, tensor=two.name):
        other = readable_dtype(two)
        if reference is not other and not (has_numbers(reference) and has_numbers(other)):
            raise UnsupportedError(f"{reference} can't be compared with {other}", "Leave it out with --exclude.")
    return reference, other


def _describe(pair: Pair, findings: Findings) -> TensorDifference:
    tensor = pair.reference
    failing, absolute, relative = Difference().plus(findings.get(tensor.name, Difference) or Difference()).distance

    def index(position: int | None) -> tuple[int, ...] | None:
        axes = zip(tensor.shape, dense_strides(tensor.shape), strict=True)
        return None if position is None else tuple(position // stride % count for count, stride in axes)

    errors = absolute.error, index(absolute.position), relative.error, index(relative.position)
    return TensorDifference(
        tensor.name, tensor.shape, tensor.dtype, pair.other.dtype, failing, *errors, *pair.tolerance
    )


def _notes(left: Selected, right: Selected, missing: tuple[str, ...]) -> Iterator[str]:
    yield from (f"A: {note}" for note in left.remarks.notes)
    yield from (f"B: {note}" for note in right.remarks.notes)
    if recorded := [name for name in missing if _recorded_tie(right, name)]:
        yield f"B's metadata records {listed(recorded)} as tied to a tensor that it has. --exclude leaves that out."


def _recorded_tie(side: Selected, name: str) -> bool:
    owner = side.source.index.metadata.get(name)
    return isinstance(owner, str) and owner in side.tensors
