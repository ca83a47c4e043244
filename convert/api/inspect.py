"""`inspect`: list a checkpoint's tensors, with their hashes and statistics if asked."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from weightcast.api.checkpoint import open as open_checkpoint
from weightcast.common.arguments import PathLike, Patterns
from weightcast.common.globs import unmatched_warnings
from weightcast.common.reports import Report
from weightcast.engine.consumers import Hashing
from weightcast.engine.pipeline import Pipeline, Progress
from weightcast.formats.common.errors import located
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.core.writer import Consumer
from weightcast.formats.dtypes.dtype import DType

if TYPE_CHECKING:
    from weightcast.engine.statistics import Statistics


@dataclass(frozen=True, slots=True)
class InspectedTensor(Report):
    name: str
    dtype: DType | None
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    nbytes: int
    layout: str
    tied_to: str | None
    attributes: Mapping[str, Any]
    # Of the dense row-major little-endian bytes. None if not asked for, or if the values can't be interpreted.
    sha256: str | None
    stats: "Statistics | None"


@dataclass(frozen=True)
class DTypeTotal(Report):
    """A tie counts as a tensor, but its values count once."""

    dtype: DType | None
    tensors: int
    elements: int
    nbytes: int


@dataclass(frozen=True)
class InspectionReport(Report):
    path: str
    format: str
    tensors: tuple[InspectedTensor, ...]
    totals: tuple[DTypeTotal, ...]
    metadata: Mapping[str, Any]
    # The classes and functions that a pickle names. None of them is ever imported.
    classes: tuple[str, ...]
    key: str | None
    left_out: tuple[str, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """Without the hashes and statistics, where no tensor has any."""
        document = super().to_dict()
        for extra in ("sha256", "stats"):
            if all(tensor[extra] is None and tensor["dtype"] for tensor in document["tensors"]):
                for tensor in document["tensors"]:
                    del tensor[extra]
        return document


def inspect(
    source: PathLike,
    *,
    hash: bool = False,
    stats: bool = False,
    key: str | None = None,
    all: bool = False,
    variant: str | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    threads: int | None = None,
    chunk_bytes: int | str | None = None,
    scratch_dir: PathLike | None = None,
    progress: Progress | None = None,
    cancel: threading.Event | None = None,
) -> InspectionReport:
    """Only the index is read, unless `hash` or `stats` is set; then checksums are verified too."""
    pipeline = Pipeline(
        threads=threads, chunk_bytes=chunk_bytes, scratch_dir=scratch_dir, progress=progress, cancel=cancel
    )
    with open_checkpoint(source, key=key, all=all, variant=variant, include=include, exclude=exclude) as checkpoint:
        digests: dict[str, bytes] = {}
        statistics: dict[str, Statistics] = {}
        if hash or stats:
            with located(path=checkpoint.path):
                digests, statistics = _examine(list(checkpoint), pipeline, hash, stats)
            checkpoint._source.ensure_unchanged()
        selection = checkpoint._selection
        return InspectionReport(
            path=checkpoint.path,
            format=checkpoint.format,
            tensors=tuple(_describe(tensor, digests, statistics) for tensor in checkpoint),
            totals=_totals(list(checkpoint)),
            metadata=dict(checkpoint.metadata),
            classes=tuple(checkpoint._source.index.classes),
            key=selection.key,
            left_out=selection.left_out,
            notes=selection.notes,
            warnings=tuple(unmatched_warnings(selection.patterns)),
        )


def _totals(tensors: list[Tensor]) -> tuple[DTypeTotal, ...]:
    groups: dict[DType | None, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.dtype, []).append(tensor)
    totals = []
    for dtype, group in groups.items():
        own = [tensor for tensor in group if tensor.tied_to is None]
        totals.append(DTypeTotal(dtype, len(group), sum(each.size for each in own), sum(each.nbytes for each in own)))
    return tuple(sorted(totals, key=lambda total: -total.nbytes))


def _examine(
    tensors: list[Tensor], pipeline: Pipeline, hashing: bool, measuring: bool
) -> tuple[dict[str, bytes], dict[str, "Statistics"]]:
    """Read the values once, and return each tensor's SHA-256 and statistics as far as they were asked for."""
    consumer = Consumer()
    digests: dict[str, bytes] = {}
    statistics: dict[str, Statistics] = {}
    if measuring:
        from weightcast.engine.statistics import Measurer

        consumer = Measurer(statistics)
    if hashing:
        import hashlib

        consumer = Hashing(hashlib.sha256, consumer)
        digests = consumer.digests
    readable = [tensor for tensor in tensors if tensor.tied_to is None and not tensor.values.refusal()]
    pipeline.expect(sum(tensor.nbytes for tensor in readable))
    pipeline.run(readable, consumer)
    return digests, statistics


def _describe(tensor: Tensor, digests: dict[str, bytes], statistics: dict[str, "Statistics"]) -> InspectedTensor:
    described = tensor.dtype, tensor.shape, tensor.strides, tensor.nbytes, tensor.layout, tensor.tied_to
    sha256 = digests[tensor.owner].hex() if tensor.owner in digests else None
    return InspectedTensor(tensor.name, *described, dict(tensor.attributes), sha256, statistics.get(tensor.owner))
