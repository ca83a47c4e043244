"""A job, or the outputs of one source, as a worker runs them. Running them twice is harmless."""

import errno
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from weightcast.api.convert import convert
from weightcast.batches.jobs import Job
from weightcast.batches.ownership import MatchingPlace, OutputRecord, foreign_files, not_ours, record_output
from weightcast.common.reports import Report, remark_fields
from weightcast.execution.report import ConversionReport
from weightcast.formats.common.errors import CancelledError, DamagedError, DestinationExistsError, Error, accessing
from weightcast.formats.common.remarks import Remark, note
from weightcast.formats.common.wording import quoted, without_signatures
from weightcast.formats.io.byte_source import CHANGED
from weightcast.models.open import Source, version_digest
from weightcast.places import is_url, place_at
from weightcast.places.base import Place
from weightcast.places.downloads import Downloads, keeping_downloads
from weightcast.planning.plan import parse_options, plan
from weightcast.transforms.driver import Driver
from weightcast.workers.tasks import Watch

if TYPE_CHECKING:
    from weightcast.models.deltas.exact import ExactBase

# Only a dry run has "planned".
Status = Literal["converted", "skipped", "failed", "cancelled", "planned"]


@dataclass(frozen=True)
class JobResult(Report):
    """How one conversion of a batch ended."""

    source: str
    destination: str
    # One of `converted`, `skipped`, `failed`, `cancelled` and `planned`.
    status: Status
    error: str | None = None
    error_type: str | None = None
    source_bytes: int | None = None
    output_bytes: int | None = None
    seconds: float = 0.0
    overflowed: int = 0
    flushed: int = 0
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    remarks: tuple[Remark, ...] = ()

    @classmethod
    def of_failure(cls, job: Job, error: BaseException, seconds: float = 0.0) -> "JobResult":
        status: Status = "cancelled" if isinstance(error, CancelledError) else "failed"
        text = str(error) if isinstance(error, Error) else without_signatures(f"{type(error).__name__}: {error}")
        return cls(job.source, job.destination, status, text, type(error).__name__, seconds=seconds)


class Earlier(NamedTuple):
    """Where the values of a step's base are to be had. With neither a job nor outputs, the step has no base."""

    # The base's own job, which is done again in memory. That takes the same time for every step.
    job: Job | None = None
    # The versions that its further inputs had when it was written. With any others it would give other values.
    other_inputs: Mapping[str, str] = {}
    # Otherwise the base's output, and then all that this is rebuilt from.
    outputs: Sequence[str] = ()


class Task(NamedTuple):
    job: Job
    # What an earlier run left at the destination.
    previous: OutputRecord
    # Paths with the versions that they must have when the job opens them.
    expected: Sequence[tuple[str, str]] = ()
    # Whether the job writes nothing, and succeeds only if its output is there already.
    only_compares: bool = False
    # Only for a step of a chain.
    earlier: Earlier | None = None


class TaskResult(NamedTuple):
    """What a worker sends back. A job that failed has only a result."""

    result: JobResult
    output: OutputRecord | None = None
    other_inputs: Mapping[str, str] | None = None


def run_tasks(tasks: Sequence[Task], watch: Watch) -> list[TaskResult]:
    """Several tasks run in turn, and share what they download."""
    if len(tasks) == 1:
        return [run_task(tasks[0], watch)]
    first, results = tasks[0].job, list[TaskResult]()
    with keeping_downloads(first.options.get("scratch_dir") or place_at(first.destination).scratch_dir()) as downloads:
        for task in tasks:
            if watch.cancel.is_set():
                results.append(TaskResult(JobResult.of_failure(task.job, CancelledError("cancelled"))))
                continue
            downloads.keeps_more &= task is not tasks[-1]
            was_short = downloads.lacked_room
            found = run_task(task, watch, downloads=downloads)
            results.append(_noting_shortage(found, downloads) if was_short else found)
            watch.send_ahead(len(results) - 1, results[-1])
    return results


def _noting_shortage(found: TaskResult, downloads: Downloads) -> TaskResult:
    text = (
        f"There was no room in {quoted(downloads.folder)} to keep the download, so some of it was fetched again. "
        "`scratch_dir` names another folder."
    )
    remarks = (*found.result.remarks, note("download-not-kept", text, folder=downloads.folder))
    return found._replace(result=replace(found.result, **remark_fields(remarks)))


def run_task(
    task: Task, watch: Watch | None = None, *, dry_run: bool = False, downloads: Downloads | None = None
) -> TaskResult:
    job, started = task.job, time.perf_counter()
    try:
        target = job.output_place(task.previous)
        options = job.options | {"cancel": watch.cancel if watch else None, "dry_run": dry_run}
        with ExitStack() as resources:
            report = _convert(task, target, options | _for_step(task, resources) if job.chain else options)
        written = [file.name for file in report.files]
        record = None if dry_run else record_output(job.output_place(written), with_digest=bool(job.chain))
    except Exception as error:
        if downloads and downloads.held_bytes and getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            # An output must never fail for the room that the download takes.
            downloads.give_up()
            downloads.lacked_room = True
            return run_task(task, watch, dry_run=dry_run)
        return TaskResult(JobResult.of_failure(job, error, time.perf_counter() - started))
    result = JobResult(
        job.source,
        job.destination,
        "planned" if dry_run else "converted",
        source_bytes=report.checked_bytes + report.unchecked_bytes,
        output_bytes=report.output_bytes,
        seconds=time.perf_counter() - started,
        overflowed=report.overflowed,
        flushed=report.flushed,
        **remark_fields(report.remarks),
    )
    return TaskResult(result, record, report.other_inputs)


def _for_step(task: Task, resources: ExitStack) -> dict[str, Any]:
    """The further options for a step of a chain."""
    base = None if task.earlier is None else _open_earlier(task.job, task.earlier, resources)
    unchecked = list(task.expected)

    def ensure_expected(done: int, total: int) -> None:
        """The first call comes once all inputs are open, and the last just before the output is published."""
        if base and done == total:
            base.ensure_unchanged()
        while unchecked:
            path, version = unchecked.pop()
            if version_digest(place_at(path)) != version:
                raise DamagedError(*CHANGED, path=path)

    options: dict[str, Any] = {"progress": ensure_expected}
    if base:
        options["delta_from"] = base
        # A chain's `base` may be meant only for its `delta_from`.
        if task.job.options.get("base"):
            with closing(Source(place_at(task.job.source), task.job.options.get("variant"))) as source:
                options |= {} if source.is_delta else {"base": None}
    return options


def _open_earlier(job: Job, earlier: Earlier, resources: ExitStack) -> "ExactBase":
    from weightcast.models.deltas.exact import ExactBase

    if earlier.job:
        options = parse_options(earlier.job.source, job.destination, earlier.job.options | {"delta_from": ExactBase()})
        planned = resources.enter_context(plan(options))
        for place, version in planned.other_inputs:
            if earlier.other_inputs.get(place.path.rstrip("/"), version) != version:
                raise DamagedError(*CHANGED, path=place.path)
        [model] = planned.models
        return ExactBase(list(model.tensors.values()), model.files, planned.inputs)
    if earlier.outputs:
        last, *bases = *earlier.outputs, *job.paths_in("base")
        source = resources.enter_context(closing(Driver(last, None, bases).source))
        files = {path: source.folder.child(path) for path in source.list_files()} if source.is_folder else {}
        return ExactBase(source.index.tensors, files, [source])
    return ExactBase()


def _convert(task: Task, target: Place, options: dict[str, Any]) -> ConversionReport:
    job = task.job
    if task.only_compares:
        return _compare(job, target, options)
    if not (options["dry_run"] or is_url(job.destination)):
        folder = target.split()[0].path
        with accessing("make the folder", folder):
            os.makedirs(folder, exist_ok=True)
        target.recover()
    versions = target.versions()
    foreign = foreign_files(target, versions, task.previous)
    if versions and not (foreign := foreign or _foreign_projector(task, target, options)):
        options["overwrite"] = True
    try:
        return convert(job.source, target, **options)
    except DestinationExistsError as refusal:
        if options["dry_run"]:
            raise
        # An earlier attempt may have published its output and died before it could say so.
        try:
            return _compare(job, target, options)
        except DestinationExistsError:
            raise (not_ours(target, foreign) if foreign and not options.get("overwrite") else refusal) from None


def _compare(job: Job, target: Place, options: dict[str, Any]) -> ConversionReport:
    options = options | {"verify": False, "scheduler": None}
    return convert(job.source, MatchingPlace(target), **options)


def _foreign_projector(task: Task, target: Place, options: dict[str, Any]) -> list[str]:
    """A job that wrote no vision part before may write one now, where somebody else has put theirs."""
    name = task.job.projector_name
    if name in task.previous or not target.split()[0].existing_files([name]):
        return []
    options = options | {"dry_run": True, "verify": False}
    planned = convert(task.job.source, MatchingPlace(target), **options)
    return [file.name for file in planned.files if file.name == name]
