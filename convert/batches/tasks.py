"""One job, as a worker runs it. Running it twice is harmless."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from weightcast.api.convert import convert
from weightcast.batches.jobs import Job
from weightcast.batches.ownership import MatchingPlace, OutputRecord, foreign_files, not_ours, record_output
from weightcast.common.reports import Report, remark_fields
from weightcast.execution.report import ConversionReport
from weightcast.formats.common.errors import CancelledError, DestinationExistsError, Error, accessing
from weightcast.formats.common.remarks import Remark
from weightcast.formats.common.wording import without_signatures
from weightcast.places import is_url
from weightcast.places.base import Place
from weightcast.workers.tasks import Watch

# Only a dry run has "planned".
Status = Literal["converted", "skipped", "failed", "cancelled", "planned"]


@dataclass(frozen=True)
class JobResult(Report):
    source: str
    destination: str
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


class Task(NamedTuple):
    job: Job
    # What an earlier run left at the destination.
    previous: OutputRecord


class TaskResult(NamedTuple):
    """What a worker sends back. A job that failed has only a result."""

    result: JobResult
    output: OutputRecord | None = None
    other_inputs: Mapping[str, str] | None = None


def run_task(task: Task, watch: Watch | None = None, *, dry_run: bool = False) -> TaskResult:
    job, started = task.job, time.perf_counter()
    try:
        target = job.output_place(task.previous)
        report = _convert(task, target, job.options | {"cancel": watch.cancel if watch else None, "dry_run": dry_run})
        record = None if dry_run else record_output(job.output_place([file.name for file in report.files]))
    except Exception as error:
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


def _convert(task: Task, target: Place, options: dict[str, Any]) -> ConversionReport:
    job = task.job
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
        options |= {"verify": False, "scheduler": None}
        try:
            return convert(job.source, MatchingPlace(target), **options)
        except DestinationExistsError:
            raise (not_ours(target, foreign) if foreign and not options.get("overwrite") else refusal) from None


def _foreign_projector(task: Task, target: Place, options: dict[str, Any]) -> list[str]:
    """A job that wrote no vision part before may write one now, where somebody else has put theirs."""
    name = task.job.projector_name
    if name in task.previous or not target.split()[0].existing_files([name]):
        return []
    options = options | {"dry_run": True, "verify": False}
    planned = convert(task.job.source, MatchingPlace(target), **options)
    return [file.name for file in planned.files if file.name == name]
