"""Writes one file of a plan to its staging place, and with --verify reads it back."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from weightcast.common.stopping import side_by_side
from weightcast.engine.consumers import Copying, Hashing
from weightcast.engine.pipeline import Pipeline, Tuning, storages_behind
from weightcast.engine.remote import OPEN_SOURCES
from weightcast.formats.common.errors import DamagedError, Error
from weightcast.formats.common.wording import listed
from weightcast.formats.core.tensor import Tensor, origin_of, origins_of
from weightcast.formats.core.writer import Consumer, Sink, Writer
from weightcast.formats.io.byte_source import ByteSource
from weightcast.formats.registry import parsing
from weightcast.formats.streaming.cursor import Cursor
from weightcast.formats.streaming.findings import Findings
from weightcast.formats.streaming.read_pass import ReadPass, Scratch
from weightcast.formats.streaming.storage import Storage
from weightcast.formats.streaming.values import Values
from weightcast.models.model import Model
from weightcast.places.base import StagedFile
from weightcast.planning.files import Content, Copy, ShardIndex
from weightcast.planning.plan import Options, Plan
from weightcast.planning.weights import WeightsFile, weights_file
from weightcast.transforms.ties import tie_key

if TYPE_CHECKING:
    from weightcast.sums.hashing import SummingSink


class FileResult(NamedTuple):
    """What came of writing one file. It can be pickled, so another process may have done the writing."""

    size: int
    findings: Findings
    # Only where the plan has sums.
    sha256: str | None = None
    # Only for a shard that --resume keeps on a disk.
    xxh3: str | None = None


@contextmanager
def writing(plan: Plan, pipeline: Pipeline) -> Iterator[tuple[Plan, Scratch]]:
    """Give the plan and the scratch to call `write_file` with, for each of this plan's files in turn."""
    scratch_dir, files = plan.options.scratch_dir(), dict(plan.files)
    remote = {name: each for name, each in files.items() if isinstance(each, Copy) and each.place.is_remote}
    with closing(Scratch(scratch_dir)) as scratch, ExitStack() as resources:

        def open_copy(name: str) -> None:
            file = remote[name].place.open()
            resources.callback(file.close)
            file.release_descriptor()
            files[name] = remote[name]._replace(opened=file)

        if remote or OPEN_SOURCES:
            # One fetcher serves all the files, with no pause between them. It needs the remote side files opened.
            side_by_side(open_copy, remote)
            runs = [run for content in files.values() if (run := _run_to_fetch(content)) is not None]
            resources.enter_context(pipeline.fetching(runs, scratch_dir, plan.options.destination.place.scratch_dir()))
        yield plan._replace(files=files), scratch


def _run_to_fetch(content: Content) -> list[Tensor] | None:
    if isinstance(content, Copy) and content.opened is not None:
        return [Tensor.of_bytes("", Storage(content.opened, 0, content.opened.size))]
    return [each for each in content.arranged if each.tied_to is None] if isinstance(content, WeightsFile) else None


def write_file(plan: Plan, name: str, staged: StagedFile, pipeline: Pipeline, scratch: Scratch | None) -> FileResult:
    content, findings, summed = plan.files[name], Findings(), _summing(staged) if plan.sums else None
    sink: Sink = summed or staged
    options, hashed = plan.options, None
    if options.writing.resume and plan.guard and not options.destination.place.is_remote:
        sink = hashed = _HashingSink(sink)
    with ExitStack() as cleanup:
        if summed:
            pipeline.between_units.append(summed.catch_up)
            cleanup.callback(pipeline.between_units.remove, summed.catch_up)
        if isinstance(content, bytes):
            sink.write(content)
        elif isinstance(content, ShardIndex):
            for part in content.parts():
                sink.write(part)
        elif isinstance(content, Copy):
            with closing(content.opened or content.place.open()) as file:
                staged.expect(file.size, file.size)
                pipeline.run([Tensor.of_bytes("", Storage(file, 0, file.size))], Copying(sink))
                file.ensure_unchanged()
        else:
            try:
                findings = _write_weights(content, options, staged, sink, pipeline, scratch)
            except Error as error:
                _name_as_in_source(error, content.model, options.tuning)
                raise
    sha256 = summed.hexdigest() if summed else None
    return FileResult(staged.size, findings, sha256, hashed.state.hexdigest() if hashed else None)


class _HashingSink:
    """XXH3 is quick enough for the commit."""

    def __init__(self, sink: Sink) -> None:
        import xxhash

        self.size = 0
        self.state = xxhash.xxh3_128()
        self._sink = sink

    def write(self, data: bytes | memoryview, /) -> None:
        self.size += len(data)
        self.state.update(data)
        self._sink.write(data)


def _summing(staged: StagedFile) -> "SummingSink":
    from weightcast.sums.hashing import SummingSink

    return SummingSink(staged)


def _write_weights(
    content: WeightsFile, options: Options, staged: StagedFile, sink: Sink, pipeline: Pipeline, scratch: Scratch | None
) -> Findings:
    if not options.destination.format.is_built_in:
        # A plug-in may change what it has remembered, and a copy would share that with the plan.
        content = weights_file(content.model, content.tensors, options.destination)
    writer, with_bytes = copy(content.template), [tensor for tensor in content.arranged if tensor.tied_to is None]
    staged.expect(content.size or 0, content.size or sum(tensor.nbytes for tensor in with_bytes))
    writer.start(sink)
    hashed = _hashing(writer) if options.writing.verify else None
    findings = pipeline.run(with_bytes, hashed or writer, scratch)
    writer.finish()
    if hashed:
        with closing(staged.reread()) as file:
            ensure_reads_back(file, content.arranged, hashed.digests, pipeline)
    return findings


def bytes_to_process(content: Content, verify: bool) -> int:
    """How many bytes of a file will pass through the pipeline."""
    if isinstance(content, WeightsFile):
        return sum(tensor.nbytes * ((tensor.tied_to is None) + verify) for tensor in content.tensors)
    return content.size if isinstance(content, Copy) else 0


def storages_of(content: Content) -> list[Storage]:
    return storages_behind(content.arranged) if isinstance(content, WeightsFile) else []


def _name_as_in_source(error: Error, model: Model, tuning: Tuning) -> None:
    """The pipeline knows only a tensor's new name, and of tied tensors only the one that it came to first."""
    if error.tensor is not None and error.tensor in model.tensors:
        from weightcast.execution.joined import damaged_origin

        tensor = model.tensors[error.tensor]
        failed = damaged_origin(tensor, Pipeline(tuning)) if isinstance(error, DamagedError) else origin_of(tensor)
        origins = (origin for each in model.tensors.values() for origin in origins_of(each))
        names = list(dict.fromkeys(each.name for each in origins if tie_key(each) == tie_key(failed)))
        error.tensor, *ties = names if failed.size else [failed.name]
        if ties:
            error.cause += f" (also in {listed(ties)}, tied to it)"


def _hashing(consumer: Consumer) -> Hashing:
    import xxhash

    return Hashing(xxhash.xxh3_128, consumer)


def ensure_reads_back(
    file: ByteSource, meant: Sequence[Tensor], digests: Mapping[str, bytes] | None, pipeline: Pipeline
) -> None:
    """Read a file back with its format's Reader. `digests` are those of the bytes that went to the Writer.

    A shard that an earlier run has kept has none. Its seal shows that it has the bytes that were written.
    """
    reread = _hashing(Consumer())
    try:
        found = parsing.parse(file, as_shard=True).tensors
        pipeline.run(_with_bases(found, meant), reread)
    except DamagedError as error:
        raise _failure(file.path, error.cause).at(tensor=error.tensor) from None
    described = {tensor.name: _describe(tensor, reread.digests[tensor.name]) for tensor in found}
    for tensor in meant:
        if described.get(tensor.name) != _describe(tensor, (digests or reread.digests).get(tensor.owner, b"")):
            raise _failure(file.path, "it is not what was meant to be written").at(tensor=tensor.name)
    if len(found) != len(meant):
        raise _failure(file.path, f"it has {len(found):,} tensors, and should have {len(meant):,}")


def _with_bases(found: Sequence[Tensor], meant: Sequence[Tensor]) -> Sequence[Tensor]:
    """A delta is read back against the values that it was made from."""
    from weightcast.formats.ztensor.delta import BesideBase, Rebuilt, bound

    owners = {each.name: each.owner for each in meant}
    bases = {each.name: each.values.base for each in meant if isinstance(each.values, BesideBase)}
    return [
        replace(each, values=bound(each.values, base, "the base"))
        if isinstance(each.values, Rebuilt) and (base := bases.get(owners.get(each.name, "")))
        else each
        for each in found
    ]


def _describe(tensor: Tensor, digest: bytes) -> Hashable:
    return tensor.dtype, tensor.block_type, tensor.shape, digest


def _failure(path: str, cause: str) -> Error:
    remedy = "Nothing was published. Check the disk and the memory, then try again."
    return DamagedError(f"the output fails verification: {cause}", remedy, path=path)


@dataclass(frozen=True, slots=True, eq=False)
class _Written(Values):
    """Stands behind a tensor whose bytes are in the output already. It equals only itself."""

    size: int = field()

    def _make_cursor(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        raise AssertionError("A tensor that has been written was read again.")


class HeadStart:
    """A file whose first tensors are written before its plan exists, so that they need not wait in a scratch file.

    This suits a format whose index comes last, and tensors that no transform will change. The plan's run takes the file
    over. Whoever makes this must discard `staged` in the end.
    """

    def __init__(self, writer: Writer, staged: StagedFile, *, is_summed: bool = False) -> None:
        self.staged = staged
        self.writer = writer
        self._summed = _summing(staged) if is_summed else None
        # This only buffers a few bytes, so it can't fail.
        writer.start(self._summed or staged)

    def append(self, tensor: Tensor, pipeline: Pipeline) -> Tensor:
        """Write the tensor, and return the descriptor to plan with, which keeps none of its memory."""
        pipeline.run([tensor], self.writer)
        return replace(tensor, values=_Written(tensor.nbytes))

    def finish(self, tensors: Sequence[Tensor], pipeline: Pipeline, scratch: Scratch) -> FileResult:
        """`tensors` are those of the plan. Write the ones that were not appended, and the index."""
        with_bytes = [tensor for tensor in self.writer.arrange(tensors) if tensor.tied_to is None]
        pipeline.advance(sum(tensor.nbytes for tensor in with_bytes if isinstance(tensor.values, _Written)))
        rest = [tensor for tensor in with_bytes if not isinstance(tensor.values, _Written)]
        self.staged.expect(0, self.staged.size + sum(tensor.nbytes for tensor in rest))
        findings = pipeline.run(rest, self.writer, scratch)
        self.writer.finish()
        return FileResult(self.staged.size, findings, self._summed.hexdigest() if self._summed else None)
