"""`inspect`: list a checkpoint's tensors, with their hashes and statistics if asked."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from weightcast.api.selected import open_selected
from weightcast.common.arguments import PathLike, Paths, Patterns, Rules, SourceLike
from weightcast.common.reports import Report, remark_fields
from weightcast.common.stopping import cancellable
from weightcast.engine.consumers import Hashing
from weightcast.engine.pipeline import Pipeline, Progress
from weightcast.formats.common.errors import located
from weightcast.formats.common.quick_init import quick_init
from weightcast.formats.common.remarks import Remark
from weightcast.formats.core.roles import may_hold_denoiser
from weightcast.formats.core.tensor import Tensor, as_numbers, block_name, is_decodable
from weightcast.formats.core.writer import Consumer
from weightcast.formats.dtypes.dtype import DType
from weightcast.models.config import CONFIG_NAME, config_or_empty
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext
from weightcast.transforms.rename import Rename
from weightcast.transforms.runtime import runtime_of, runtimes
from weightcast.transforms.wrappers import WarnOfWrappers

if TYPE_CHECKING:
    from weightcast.engine.statistics import Statistics


@quick_init
@dataclass(frozen=True, slots=True)
class InspectedTensor(Report):
    """One tensor as the source stores it."""

    name: str
    dtype: DType | None
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    nbytes: int
    # How it is stored, such as `dense`.
    layout: str
    tied_to: str | None
    attributes: Mapping[str, Any]
    # With `hash`, that of its dense, row-major, little-endian bytes, or of its GGUF blocks.
    sha256: str | None
    stats: "Statistics | None"
    # GGUF's type, such as Q4_K. `dtype` is then None.
    block_type: str | None = None


@dataclass(frozen=True)
class DTypeTotal(Report):
    """The tensors of one dtype or block type. A tie counts as a tensor, but its values count only once."""

    dtype: DType | None
    tensors: int
    elements: int
    nbytes: int
    block_type: str | None = None


@dataclass(frozen=True)
class InspectedComponent(Report):
    """A part of an all-in-one diffusion checkpoint, such as its VAE."""

    kind: str
    # What the names of its tensors begin with.
    prefix: str
    tensors: int
    nbytes: int


@dataclass(frozen=True)
class InspectionReport(Report):
    """What `inspect` found."""

    path: str
    format: str
    tensors: tuple[InspectedTensor, ...]
    totals: tuple[DTypeTotal, ...]
    metadata: Mapping[str, Any]
    # The classes and functions that a pickle names. None is imported.
    classes: tuple[str, ...]
    # The part of a nested checkpoint that was taken.
    key: str | None
    left_out: tuple[str, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    remarks: tuple[Remark, ...] = ()
    # The `model_type`, if its family is known.
    family: str | None = None
    # The runtimes that it can be written for.
    runtimes: tuple[str, ...] = ()
    # For a diffusion model, `original` or `diffusers`.
    denoiser_layout: str | None = None
    # The parts of an all-in-one diffusion checkpoint.
    components: tuple[InspectedComponent, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data. The keys for hashes and statistics are left out where no tensor has any."""
        document = super().to_dict()
        for extra in ("sha256", "stats"):
            if all(
                tensor[extra] is None and (tensor["dtype"] or tensor["block_type"]) for tensor in document["tensors"]
            ):
                for tensor in document["tensors"]:
                    del tensor[extra]
        return document


def inspect(
    source: SourceLike,
    *,
    hash: bool = False,
    stats: bool = False,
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
) -> InspectionReport:
    """List the tensors, ties and metadata of a checkpoint or a model folder.

    Only indexes are read, unless `hash` asks for the SHA-256 of each tensor's values or `stats` for their range, mean
    and special values. Then stored checksums are checked too. The other keywords are as for `convert`.

    A hash or statistics are None where the values can't be interpreted. For GGUF's blocks the hash is of the blocks,
    and the statistics are of their values. The mean is summed in F64 in a fixed order, so it is the same with any
    threads, chunk size or CPU. A gzipped file is inflated once even without these. SHA-256 sums of whole files are not
    checked.
    """
    keywords = locals()
    pipeline = Pipeline.of(**keywords)
    with (
        cancellable(cancel),
        open_selected(source, keywords, then=[Rename, WarnOfWrappers]) as selected,
        located(path=selected.source.place.path),
    ):
        opened, remarks, tensors = selected.source, selected.remarks, list(selected.tensors().values())
        digests, statistics = _examine(tensors, pipeline, hash, stats) if hash or stats else ({}, {})
        if hash or stats:
            opened.ensure_unchanged()
        config = config_or_empty(opened.folder.child(CONFIG_NAME)) if opened.is_model_folder else {}
        found = (
            _diffusion_fields(model, selected.context) for model in selected.models if may_hold_denoiser(model.tensors)
        )
        diffusion = max(found, key=len, default={})
    written_for = runtime_of(opened.index.format)
    remarks.records += written_for.remarks_on_kind(opened.index)
    family = written_for.model_type_in(opened.index, config)
    kind: dict[str, Any] = {"family": family}
    kind["runtimes"] = tuple(runtime.name for runtime in runtimes() if runtime.takes(family)) if family else ()
    return InspectionReport(
        path=opened.place.path,
        format=opened.index.format,
        tensors=tuple(_describe(tensor, digests, statistics) for tensor in tensors),
        totals=_totals(tensors),
        metadata=dict(opened.index.metadata),
        classes=tuple(opened.index.classes),
        key=remarks.key,
        left_out=tuple(remarks.left_out),
        **kind | diffusion,
        **remark_fields(remarks.all()),
    )


def _diffusion_fields(model: Model, context: PlanContext) -> dict[str, Any]:
    from weightcast.families.diffusion.contents import Contents
    from weightcast.transforms.denoiser_layout import diffusers_config

    contents = Contents.of(replace(model, config=diffusers_config(model, context)))
    fields: dict[str, Any] = {}
    if len(groups := contents.components(model.tensors)) > 1:
        fields["components"] = tuple(
            InspectedComponent(str(kind), prefix, len(names), sum(model.tensors[name].nbytes for name in names))
            for (kind, prefix), names in groups.items()
        )
    if denoiser := contents.denoiser:
        fields["family"], fields["denoiser_layout"] = denoiser.family.name, denoiser.naming.name.lower()
        fields["runtimes"] = tuple(runtime.name for runtime in runtimes() if runtime.runs_denoisers)
    return fields


def _totals(tensors: list[Tensor]) -> tuple[DTypeTotal, ...]:
    groups: dict[tuple[DType | None, str | None], list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.dtype, block_name(tensor)), []).append(tensor)
    totals = []
    for (dtype, block_type), group in groups.items():
        own = [tensor for tensor in group if tensor.tied_to is None]
        sizes = sum(each.size for each in own), sum(each.nbytes for each in own)
        totals.append(DTypeTotal(dtype, len(group), *sizes, block_type))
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
    decoded: list[Tensor] = []
    if measuring and any(tensor.block_type for tensor in readable):
        decoded = [as_numbers(tensor) for tensor in readable if is_decodable(tensor)]
        readable = [tensor for tensor in readable if hashing or not tensor.block_type]
    pipeline.expect(sum(tensor.nbytes for tensor in (*readable, *decoded)))
    pipeline.run(readable, consumer)
    if decoded:
        pipeline.run(decoded, Measurer(statistics))
    return digests, statistics


def _describe(tensor: Tensor, digests: dict[str, bytes], statistics: dict[str, "Statistics"]) -> InspectedTensor:
    described = tensor.dtype, tensor.shape, tensor.strides, tensor.nbytes, tensor.layout, tensor.tied_to
    sha256 = digests[tensor.owner].hex() if tensor.owner in digests else None
    examined = sha256, statistics.get(tensor.owner)
    return InspectedTensor(tensor.name, *described, dict(tensor.attributes), *examined, block_name(tensor))
