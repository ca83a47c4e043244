"""`diff`: matches two checkpoints' names and shapes, and reports on what matches and what doesn't."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass

from weightcast.api.diff.side_files import FileDifference, compare_files
from weightcast.api.diff.sides import (
    Conversion,
    Side,
    choose_variants,
    is_restored,
    is_surely_tied,
    prepare,
    without_unmatched,
)
from weightcast.api.diff.values import Comparer, Match, Tolerances
from weightcast.api.diff.values import TensorDifference as TensorDifference
from weightcast.common.arguments import (
    DTypeName,
    Numbers,
    OverflowPolicy,
    PathLike,
    Paths,
    Patterns,
    Rules,
    SchemeName,
    SourceLike,
)
from weightcast.common.globs import unmatched_warnings
from weightcast.common.logs import log_remarks
from weightcast.common.options import from_keywords
from weightcast.common.reports import Report, remark_fields
from weightcast.common.stopping import cancellable
from weightcast.engine.pipeline import Pipeline, Progress
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.remarks import Remark, note
from weightcast.formats.common.wording import listed, quoted
from weightcast.formats.core.roles import is_in_a_layer
from weightcast.formats.core.tensor import Tensor
from weightcast.models.open import OpeningOptions

_STILL_QUANTIZED = (
    "It is quantized, so a conversion with these options did not make it. To compare only the values, add --atol 0."
)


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
    # Whether names, shapes and values agree, and any side files that count.
    equal: bool
    # The names that only A has.
    missing: tuple[str, ...]
    # The names that only B has.
    extra: tuple[str, ...]
    shape_changes: tuple[ShapeChange, ...]
    # Every tensor that was compared, worst first.
    tensors: tuple[TensorDifference, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    # The side files that differ.
    file_differences: tuple[FileDifference, ...]
    # Whether the config and the tokenizer were compared, and had to agree.
    counts_files: bool
    # Whether this was a proof, in which types and bits had to agree.
    exact: bool = False
    # The relative error of all floats together.
    relative_rms_error: float | None = None
    remarks: tuple[Remark, ...] = ()

    def __bool__(self) -> bool:
        """So that `assert weightcast.diff(a, b)` means what it says."""
        return self.equal


def diff(
    a: SourceLike,
    b: SourceLike,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    tolerances: PathLike | None = None,
    ignore_extra: bool = False,
    files: bool = False,
    dtype: DTypeName | None = None,
    keep: Patterns = None,
    cast: Rules = None,
    on_overflow: OverflowPolicy = "error",
    dequantize: bool = False,
    average: Paths = None,
    average_weights: Numbers = None,
    adapter: Paths = None,
    adapter_scale: Numbers = None,
    quantize: SchemeName | None = None,
    group_size: int | None = None,
    imatrix: PathLike | None = None,
    tune: bool = False,
    fit: int | str | None = None,
    runtime: str | None = None,
    files_from: PathLike | None = None,
    exclude_files: Patterns = None,
    include_files: Patterns = None,
    metadata: Rules = None,
    drop_metadata: Patterns = None,
    key: str | None = None,
    all: bool = False,
    ema: bool = False,
    variant: str | None = None,
    base: Paths = None,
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

    Pass the keywords that `convert` was given, from `dtype` to `drop_metadata`, to prove that `b` is what converting
    `a` gives: the same types, bits, config and tokenizer. They apply to `a`, as do selection and renaming, except that
    `dequantize` and `all` apply to both. A model folder is compared with a GGUF file under the names that `b` has.

    With a tolerance, types don't count, and an element passes if it is within `atol + rtol * abs(a)` of the reference.
    `tolerances` names a TOML file that sets these by name and by dtype. With `ignore_extra`, `b` may hold tensors that
    `a` lacks. Side files that differ and that no proof counts are a warning, and with `files` a difference.

    A difference is not raised: the result's `equal` is false, and so is the result itself.

    A tensor's tolerance comes from the first that applies of: the first `[name."GLOB"]` that matches, the
    `[dtype.TYPE]` of `b` or else of `a`, `atol` and `rtol`, and `[defaults]`. Both are 0 by default. Two integer
    tensors compare exactly whatever the tolerance, NaN equals only NaN, and an infinity only itself. Without a keyword
    that changes values or layout, values are compared in this way too, and a changed dtype is no difference.

    A proof refuses what `convert` would refuse. It compares the codes and scales of `quantize` as they are, and takes
    the types that `fit` chose from `b`. Its configs must agree exactly, so 1, 1.0 and true all differ. By value, and
    with `ignore_extra`, the config's dtype and a scheme that only one side has are ignored. If `b` is a lone file other
    than GGUF, it has no config or tokenizer to compare.

    A name that `tied="first"` left out is compared by the tensor that it is tied to. `variant` applies to `a` if that
    has it, and otherwise to `b`. With `dequantize`, a folder's weights are rounded to its config's dtype, so their
    error can be a little above the one that `convert` reported. SHA-256 sums are not checked. No figure depends on the
    threads, the chunk size or the CPU.
    """
    keywords = dict(locals())
    allowed = Tolerances(atol, rtol, None if tolerances is None else os.fspath(tolerances))
    conversion, pipeline = Conversion(keywords), Pipeline.of(**keywords)
    with cancellable(cancel):
        variants = choose_variants(a, b, variant)
        bases = from_keywords(OpeningOptions, keywords).base
        with closing(Side(a, variants[0], bases)) as left, closing(Side(b, variants[1], bases)) as right:
            prepare(left, right, conversion)
            exact = conversion.is_proof and not right.is_dequantized
            if conversion.is_proof and not exact:
                right.context.warn("still-quantized", _STILL_QUANTIZED)
            in_a, in_b = left.tensors(), right.tensors()
            references, others = without_unmatched(in_a, in_b), without_unmatched(in_b, in_a)
            if not references:
                raise _nothing_to_compare(left, bool(in_b))
            if lost := [name for name, each in in_a.items() if exact and is_restored(each) and name not in in_b]:
                text = f"It neither holds {listed(lost)}, nor records the tie that A's metadata has."
                right.context.warn("tie-lost", text, tensors=lost)
            side_files = compare_files(left, right, conversion, counts_all=files, ignore_extra=ignore_extra)
            shared = [Match(tensor, others[name]) for name, tensor in references.items() if name in others]
            matches = [each for each in shared if each.a.shape == each.b.shape]
            matches = [each for each in matches if not (right.has_unknown_scales and is_in_a_layer(each.a.name))]
            paths = left.source.place.path, right.source.place.path
            compared = Comparer(paths, allowed, exact, pipeline).compare(matches)
            left.ensure_unchanged()
            right.ensure_unchanged()
            # This refuses what a conversion would, such as an overflow.
            left.context.remark(left.converted.review(compared.findings) if left.converted else ())
    missing = tuple(name for name in references if name not in others)
    missing += tuple(name for name in lost if is_surely_tied(in_a[name]))
    extra = tuple(name for name in others if name not in references)
    changes = tuple(ShapeChange(one.name, one.shape, two.shape) for one, two in shared if one.shape != two.shape)
    tensors = sorted(compared.tensors, key=lambda each: (not each.failing, -each.max_abs_error, -each.failing))
    has_wrong_type = exact and any(not each.has_one_type for each in matches)
    has_wrong_file = any(each.counts for each in side_files.differences)
    is_unproved = (conversion.is_proof and not exact) or right.has_unknown_scales
    differs = missing or (extra and not ignore_extra) or changes or has_wrong_file or has_wrong_type or is_unproved
    patterns = [*left.remarks.patterns, *allowed.patterns.count([each.name for each in tensors])]
    remarks = (*_remarks("A", left, references, variants[0]), *_remarks("B", right, others, variants[1]))
    report = DiffReport(
        a=paths[0],
        b=paths[1],
        equal=not (differs or any(each.failing for each in tensors)),
        missing=missing,
        extra=extra,
        shape_changes=changes,
        tensors=tuple(tensors),
        **remark_fields((*unmatched_warnings(patterns), *remarks, *side_files.remarks)),
        file_differences=side_files.differences,
        counts_files=side_files.counts,
        exact=exact,
        relative_rms_error=compared.relative_rms_error,
    )
    log_remarks(report.remarks)
    return report


def _nothing_to_compare(left: Side, b_has_tensors: bool) -> UnsupportedError:
    cause = "A has no tensor to compare" if b_has_tensors else "neither side has a tensor to compare"
    reasons = " ".join(each.text for each in left.remarks.all())
    return UnsupportedError(cause, reasons or "Check the path.", path=left.source.place.path)


def _remarks(label: str, side: Side, tensors: Mapping[str, Tensor], variant: str | None) -> Iterator[Remark]:
    if variant is not None:
        yield note("weights-chosen", f"Read the variant {quoted(variant)}.", variant=variant).about(label)
    yield from (each.about(label) for each in side.remarks.records)
    if restored := [name for name, tensor in tensors.items() if is_restored(tensor)]:
        text = f"Compared {listed(restored)} by the tie that the metadata records."
        yield note("ties-restored", text, tensors=restored).about(label)
