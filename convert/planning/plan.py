"""From options to a plan. Planning reads no tensor data, and finds every error that does not need any."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from weightcast.common.arguments import DestinationLike, SourceLike
from weightcast.common.options import Option, declared, from_keywords
from weightcast.engine.pipeline import Tuning
from weightcast.formats import native
from weightcast.formats.common.errors import UnsupportedError, located
from weightcast.formats.common.remarks import texts
from weightcast.formats.common.wording import listed, quoted
from weightcast.formats.streaming.view import View
from weightcast.models.file_names import SUMS_NAME, SUMS_SUFFIX
from weightcast.models.model import Model
from weightcast.models.open import OpeningOptions, Source, SumsOption
from weightcast.places import place_at
from weightcast.places.base import Guard, Place
from weightcast.planning.destination import DEFAULT_SHARD_BYTES, Destination, OutputOptions
from weightcast.planning.files import Content, OutputGuard, lay_out, least_size, numbered_parts, projector_files
from weightcast.planning.weights import plan_weights
from weightcast.transforms.base import Output, PlanContext, Rehearsal, Remarks, Transform
from weightcast.transforms.dequantize import Dequantize
from weightcast.transforms.driver import Driver, configured
from weightcast.transforms.merge import Merge
from weightcast.transforms.order import TRANSFORMS
from weightcast.transforms.quantization.quantize import Quantize
from weightcast.transforms.runtime import RuntimeOption, with_implied_runtime
from weightcast.transforms.side_files import SideFiles

if TYPE_CHECKING:
    from weightcast.sums.output import PlannedSums

# A cast is only a few times slower in numpy, which nobody notices below this size.
_LEAST_CAST_BYTES = 32 << 20


class Options(NamedTuple):
    """The same options and the same input files always give the same plan."""

    # A Source is given as it is only for tensors that a program has passed.
    source: SourceLike | Source
    opening: OpeningOptions
    checking: SumsOption
    transforms: tuple[Transform, ...]
    destination: Destination
    writing: OutputOptions
    tuning: Tuning
    runtime: str | None = None

    def scratch_dir(self) -> str | None:
        return self.tuning.scratch_dir or self.destination.place.scratch_dir()


def convert_options() -> dict[str, Option]:
    """Every option of `convert`, in the order in which they take effect."""
    return declared((OpeningOptions, SumsOption, RuntimeOption, *TRANSFORMS, OutputOptions, Tuning))


def parse_options(
    source: SourceLike | Source,
    destination: DestinationLike | Place,
    keywords: Mapping[str, Any],
    transforms: Sequence[type[Transform]] = TRANSFORMS,
) -> Options:
    """`keywords` are those of `convert`. An option that is missing from them has its default."""
    writing = from_keywords(OutputOptions, keywords)
    target = Destination(place_at(destination, writing=True), writing)
    keywords = with_implied_runtime(keywords, target.writer.format)
    options = Options(
        source,
        from_keywords(OpeningOptions, keywords),
        from_keywords(SumsOption, keywords),
        tuple(configured(transforms, keywords)),
        target,
        writing,
        from_keywords(Tuning, keywords),
    )
    return options._replace(
        runtime=from_keywords(RuntimeOption, keywords).for_format(options.destination.writer.format)
    )


class ConsumedInputs(NamedTuple):
    """What a run reads, which decides the sums that it checks. Loading into memory has no files and no format."""

    inputs: Sequence[Source]
    models: Sequence[Model]
    files: Mapping[str, Content]
    format: str | None = None
    is_folder: bool = False
    transforms: Sequence[Transform] = ()


class Plan(NamedTuple):
    """Every file of the output. It holds no counts, and writing it does not change it."""

    options: Options
    # The source, and after it any further weights that transforms have opened.
    inputs: Sequence[Source]
    # Each further file or folder that the result depends on, with its version.
    other_inputs: Sequence[tuple[Place, str]]
    # After all the transforms.
    models: Sequence[Model]
    # In the order of writing.
    files: Mapping[str, Content]
    # None where the destination is a single file.
    guard: Guard | None
    remarks: Remarks
    sums: "PlannedSums | None" = None


@contextmanager
def plan(options: Options) -> Iterator[Plan]:
    """The inputs stay open until the `with` block ends."""
    with (
        closing(Driver(options.source, options.opening.variant, options.opening.base, publishes=True)) as driver,
        located(path=driver.source.place.path),
    ):
        source, context = driver.source, driver.context
        context.use_bases(source)
        borrows = any(isinstance(each, SideFiles) and each.files_from for each in options.transforms)
        has_files, delta_from = source.is_model_folder or borrows, options.writing.delta_from
        is_folder = options.destination.is_folder(source_is_folder=has_files)
        max_shard_bytes = options.writing.max_shard_size or DEFAULT_SHARD_BYTES
        context.output = Output(
            options.destination.writer,
            # A delta holds all that a folder would.
            is_folder if delta_from is None else has_files,
            max_shard_bytes if is_folder or options.destination.is_split else None,
            takes_projector=not options.destination.place.is_stream,
            runtime=options.runtime,
        )
        context.rehearsal = Rehearsal(partial(_rehearsed_size, options, is_folder), options.tuning)
        ensure_apart(options.destination.place, source, is_folder)
        models = _transformed(options, driver)
        files: dict[str, Content] = {}
        guard = None
        if delta_from is not None:
            from weightcast.planning.delta import plan_delta

            files[options.destination.place.split()[1]] = delta = plan_delta(models, delta_from, context)
            models = [delta.model]
        if context.bases.paths and not any(each.is_delta for each in context.opened):
            context.warn("base-unused", "No input is a delta, so --base had no effect. --delta-from writes one.")
        options = _for_any_projector(options, models, is_folder)
        _ensure_inputs_apart(options.destination.place, context, is_folder)
        if delta_from is not None and options.writing.overwrite:
            from weightcast.planning.delta import ensure_base_is_kept

            ensure_base_is_kept(options.destination.place, delta, delta_from, context)
        if native.is_missed():
            _note_missing_kernels(models, context)
        if delta_from is None:
            files, guard = _files(options, models, context, is_folder)
        sums = _sums(options, files, is_folder)
        yield Plan(options, context.opened, context.other_inputs, models, files, guard, context.remarks, sums)


def _transformed(options: Options, driver: Driver) -> Sequence[Model]:
    driver.apply(options.transforms)
    models, context = driver.models, driver.context
    if misfiled := [name for model in models for name, tensor in model.tensors.items() if name != tensor.name]:
        raise AssertionError(f"A transform put tensors under names that are not theirs: {listed(misfiled)}.")
    if not context.source.may_be_empty and not any(model.tensors for model in models):
        remedy = (
            " ".join(texts(context.remarks.records, "note"))
            or "`weightcast inspect --all` shows what the source holds."
        )
        raise UnsupportedError("there are no tensors to convert", remedy)
    return models


def _for_any_projector(options: Options, models: Sequence[Model], is_folder: bool) -> Options:
    is_beside = models[-1].is_projector and not is_folder
    return options._replace(destination=options.destination.with_projector()) if is_beside else options


def _rehearsed_size(options: Options, is_folder: bool, models: Sequence[Model], trial: PlanContext) -> int:
    """`models` stand for the result of the transform that is running."""
    running, *later = options.transforms[len(trial.applied) :]
    trial.applied.append(running)
    for transform in later:
        models = transform.apply_to_all(models, trial)
        trial.applied.append(transform)
    options = _for_any_projector(options, models, is_folder)
    files, _ = _files(options, models, trial, is_folder)
    sums = _sums(options, files, is_folder)
    return sum(least_size(content) or 0 for content in files.values()) + (sums.size if sums else 0)


def _files(
    options: Options, models: Sequence[Model], context: PlanContext, is_folder: bool
) -> tuple[dict[str, Content], Guard | None]:
    destination = options.destination
    name = destination.place.split()[1]
    if destination.is_set:
        stem, dot, suffix = name.rpartition(".")
        parts = plan_weights(models[0], destination, options.writing.max_shard_size, context)
        files = numbered_parts(parts, stem, dot + suffix)
        if len(files) > 1:
            context.note(
                "split-into-parts",
                f"The model is split into parts. To load it, name the first: {quoted(min(files))}.",
                file=min(files),
            )
        # This guard is shown only the files of this name.
        return projector_files(models[1:], name, destination, context) | files, OutputGuard(lambda _: True)
    if not is_folder:
        return {name: plan_weights(models[0], destination, None, context)[0]}, None
    for model in models:
        if not model.tensors:
            context.warn(
                "empty-component",
                f"No tensor of {quoted(model.folder or '.')} is left, so its weights file is empty.",
                folder=model.folder,
            )
    return lay_out(models, destination, options.writing, context)


def _sums(options: Options, files: Mapping[str, Content], is_folder: bool) -> "PlannedSums | None":
    """Old sums inside a folder, or among the parts of a split model, are replaced along with the other files."""
    folder, name = options.destination.place.split()
    nearby = [] if is_folder else [SUMS_NAME] if options.destination.is_set else [SUMS_NAME, name + SUMS_SUFFIX]
    found = folder.existing_files(nearby)
    if not (found or options.writing.checksums):
        return None
    from weightcast.sums.lists import render
    from weightcast.sums.output import PlannedSums, read_old

    old = [each for file in found if (each := read_old(folder.child(file), files)).lines]
    own = SUMS_NAME if is_folder else name + SUMS_SUFFIX
    beside = folder.child(own) if own in nearby else None
    if options.writing.checksums:
        return PlannedSums(own, len(render(dict.fromkeys(files, "0" * 64))), beside, old)
    return PlannedSums(None, 0, beside, old) if old else None


def _ensure_inputs_apart(target: Place, context: PlanContext, is_folder: bool) -> None:
    for other in context.opened[1:]:
        is_own = other.place is context.source.place
        ensure_apart(target, other, is_folder, "the source" if is_own else f"the input {quoted(other.place.path)}")
    for place, _ in context.other_inputs:
        if target.holds(place) or place.holds(target):
            raise _overlap(target, quoted(place.path))
    # A base that this run does without may be one that the result will need.
    for path in context.bases.paths:
        if target.holds(place_at(path)):
            raise _overlap(target, f"the base {quoted(path)}")


def ensure_apart(target: Place, source: Source, writes_folder: bool, subject: str = "the source") -> None:
    files = [source.place, *(source.folder.child(file) for file in source.weight_files())]
    reads_whole_folder = source.is_folder or (source.is_model_folder and writes_folder)
    if (reads_whole_folder and source.folder.holds(target)) or any(
        target.holds(file) or file.holds(target) for file in files
    ):
        raise _overlap(target, subject)


def _overlap(target: Place, subject: str) -> UnsupportedError:
    return UnsupportedError(
        f"the destination is {subject}, holds it or lies inside it",
        "Write beside it, and move the result afterwards.",
        path=target.path,
    )


def _note_missing_kernels(models: Sequence[Model], context: PlanContext) -> None:
    """Say that the C kernels were not built, where a conversion is much slower for it. pip hides a failed build."""
    tensors = (tensor for model in models for tensor in model.tensors.values())
    computed = sum(tensor.nbytes for tensor in tensors if not isinstance(tensor.values, View))
    if computed >= _LEAST_CAST_BYTES or (computed and any(map(_computes_much, context.applied))):
        context.note(
            "no-c-kernels",
            "The C kernels were not built, so this conversion is much slower than it could be. The result is the same. "
            + native.HOW_TO_BUILD,
        )


def _computes_much(transform: Transform) -> bool:
    return bool(
        (isinstance(transform, Merge) and (transform.adapter or transform.average))
        or (isinstance(transform, Dequantize) and transform.dequantize)
        or (isinstance(transform, Quantize) and (transform.quantize or transform.fit))
    )
