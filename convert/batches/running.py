"""Decides which jobs need to run, hands them out, and records how each ends."""

import hashlib
import json
import os
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from weightcast.batches.jobs import OPTIONS, Job, make_jobs, read_jobs
from weightcast.batches.ownership import foreign_files, not_ours
from weightcast.batches.records import JobRecord, Log, State
from weightcast.batches.tasks import JobResult, Task, TaskResult, run_task
from weightcast.common.arguments import PathLike, positive
from weightcast.common.reports import Report
from weightcast.engine.pipeline import Progress, default_threads
from weightcast.formats.common.errors import CancelledError, Error, MissingFileError, OptionError, explaining_shortages
from weightcast.formats.common.remarks import Remark, warning
from weightcast.models.file_names import STATE_SUFFIX
from weightcast.models.open import ABSENT, source_versions, version_digest
from weightcast.places import place_at
from weightcast.places.local import hub_suggestion
from weightcast.workers.tasks import RunningTasks, tasks_on, tasks_on_processes

if TYPE_CHECKING:
    from distributed import Client

_POLL_SECONDS = 0.1
_PLANNING_THREADS = 4
# Beyond this, jobs on one machine mostly wait for its disk.
_MOST_DEFAULT_WORKERS = 4


@dataclass(frozen=True)
class BatchReport(Report):
    """How each job of a batch ended."""

    # In the order of the file.
    jobs: tuple[JobResult, ...]
    converted: int
    skipped: int
    failed: int
    dry_run: bool
    seconds: float
    warnings: tuple[str, ...]
    # The records of those warnings. The notes are only in the results of the jobs.
    remarks: tuple[Remark, ...] = ()


def batch(
    jobs: PathLike | Iterable[Mapping[str, Any]],
    executor: "Executor | Client | None" = None,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    log: PathLike | None = None,
    state: PathLike | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
    cancel: threading.Event | None = None,
) -> BatchReport:
    """Run many conversions, from a TOML jobs file or from mappings with the same keys.

    They run in `workers` local processes, on the Dask cluster at `scheduler`, or on your own `executor`. A job that
    fails is reported in the result and is not raised. Finished jobs are recorded in the `state` file, and the next run
    skips those whose inputs, options and output are unchanged. For a jobs file, `state` defaults to a file beside it.
    `log` names a JSON Lines file to append each job's result to. `progress(done, total)` counts jobs.
    """
    started = time.perf_counter()
    if sum(choice is not None for choice in (executor, workers, scheduler)) > 1:
        raise OptionError("give only one of --workers, --scheduler and an executor")
    workers = None if workers is None else positive(workers, "--workers")
    if isinstance(jobs, str | os.PathLike):
        all_jobs, state = read_jobs(os.fspath(jobs)), state or os.fspath(jobs) + STATE_SUFFIX
    else:
        all_jobs = make_jobs(jobs, {}, os.getcwd())
    if scheduler and (nested := next((job for job in all_jobs if "scheduler" in job.options), None)):
        raise OptionError(
            f"{nested.place} has a scheduler, and so has the batch",
            "Give only one. Jobs that wait for their shards could take up every worker that those need.",
        )
    with explaining_shortages(), ExitStack() as resources:
        ledger = State(None if state is None else os.fspath(state), resources, read_only=dry_run)
        log_file = None if log is None else resources.enter_context(closing(Log(os.fspath(log), dry_run=dry_run)))
        run = _Batch(all_jobs, ledger, log_file, progress, cancel)
        tasks, rehearsals = run.triage(dry_run)
        run.rehearse(rehearsals)
        if tasks and (scheduler or executor is not None):
            run.execute(tasks, tasks_on(scheduler or executor))
        elif tasks:
            workers = min(workers or min(default_threads(), _MOST_DEFAULT_WORKERS), len(tasks))
            run.execute(tasks, tasks_on_processes(workers), threads=max(1, default_threads() // workers))
    results = tuple(run.results[job.destination] for job in all_jobs)
    counts = Counter(result.status for result in results)
    return BatchReport(
        jobs=results,
        converted=counts["converted"],
        skipped=counts["skipped"],
        failed=counts["failed"] + counts["cancelled"],
        dry_run=dry_run,
        seconds=time.perf_counter() - started,
        warnings=tuple(f"{result.source}: {text}" for result in results for text in result.warnings),
        remarks=tuple(each.about(job.source) for job in results for each in job.remarks if each.level == "warning"),
    )


@dataclass
class _Batch:
    jobs: list[Job]
    state: State
    log: Log | None
    progress: Progress | None
    cancel: threading.Event | None
    # Both by destination.
    results: dict[str, JobResult] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)

    def triage(self, dry_run: bool) -> tuple[list[Task], list[Task]]:
        """Settle the jobs that need no work. Return those to run, and those that are only to be planned."""
        tasks: list[Task] = []
        rehearsals: list[Task] = []
        for job in self.jobs:
            self._tick()
            is_dry = dry_run or job.options.get("dry_run", False)
            try:
                verdict = self._judge(job, is_dry)
            except Error as error:
                if isinstance(error, MissingFileError) and error.path == job.source:
                    error.remedy = hub_suggestion(job.pattern, job.source) or error.remedy
                verdict = JobResult.of_failure(job, error)
            if isinstance(verdict, Task):
                (rehearsals if is_dry else tasks).append(verdict)
            else:
                self._finish(verdict)
        self._tick()
        return tasks, rehearsals

    def _judge(self, job: Job, dry_run: bool) -> Task | JobResult:
        options = {
            key: self._recorded(key, value) for key, value in sorted(job.options.items()) if OPTIONS[key].changes_output
        }
        uses_config = any(OPTIONS[key].reads_config for key in options)
        described = json.dumps([source_versions(place_at(job.source), uses_config), options])
        inputs = self.inputs[job.destination] = hashlib.sha256(described.encode()).hexdigest()
        previous = record["output"] if (record := self.state.get(job.destination)) else {}
        target = job.output_place(previous)
        versions = target.versions()
        if (
            record
            and record["inputs"] == inputs
            and versions
            and versions == {name: file["version"] for name, file in previous.items()}
            and self._has_same_other_inputs(record)
            and not job.lacks_sums(versions)
        ):
            size, warnings = record.get("output_bytes"), tuple(record.get("warnings", ()))
            remarks = tuple(map(warning, record.get("warning_codes", ()), warnings))
            return JobResult(
                job.source, job.destination, "skipped", output_bytes=size, warnings=warnings, remarks=remarks
            )
        # An earlier run may have written the output and died before recording it. Such a job goes to a worker, which
        # accepts the existing output only if it is exactly what the job would write.
        may_be_ours = record is not None and record["inputs"] in (None, inputs) and not dry_run
        if not (job.options.get("overwrite") or may_be_ours) and (foreign := foreign_files(target, versions, previous)):
            raise not_ours(target, foreign)
        return Task(job, previous)

    def rehearse(self, tasks: list[Task]) -> None:
        """Planning reads only indexes, so it needs no workers. Threads overlap the waits for remote sources."""
        pool = ThreadPoolExecutor(_PLANNING_THREADS, "weightcast-plan")
        try:
            for planned in pool.map(partial(run_task, dry_run=True), tasks):
                self._finish(planned.result)
                self._tick()
        finally:
            pool.shutdown(cancel_futures=True)

    def _recorded(self, option: str, value: Any) -> Any:
        if not OPTIONS[option].kind.is_path:
            return value
        return self.state.relative(value) if isinstance(value, str) else list(map(self.state.relative, value))

    def _has_same_other_inputs(self, record: JobRecord) -> bool:
        places = ((place_at(self.state.absolute(path)), old) for path, old in record.get("other_inputs", {}).items())
        return all((version_digest(place) if place.versions() else ABSENT) == old for place, old in places)

    def execute(self, tasks: list[Task], place: AbstractContextManager[RunningTasks], **defaults: object) -> None:
        """`defaults` are options for the jobs that don't set them."""
        pending: dict[Future[TaskResult | Error], Job] = {}
        try:
            with place as workers:
                self.state.put((task.job.destination, JobRecord(inputs=None, output=task.previous)) for task in tasks)
                for task in tasks:
                    job = task.job._replace(options=defaults | task.job.options)
                    pending[workers.submit(run_task, task._replace(job=job))] = job
                while pending:
                    done = wait(pending, _POLL_SECONDS, FIRST_COMPLETED).done
                    # This raises if no job can finish any more.
                    workers.progress()
                    for future in done:
                        self._collect(future, pending.pop(future))
                    self._tick()
        finally:
            for future, job in pending.items():
                self._collect(future, job)

    def _collect(self, future: Future[TaskResult | Error], job: Job) -> None:
        has_ended = future.done() and not future.cancelled()
        found = (future.exception() or future.result()) if has_ended else CancelledError("cancelled")
        result, output, other_inputs = (
            found if isinstance(found, TaskResult) else TaskResult(JobResult.of_failure(job, found))
        )
        if output is not None:
            record = JobRecord(
                inputs=self.inputs[job.destination], output=output, output_bytes=result.output_bytes or 0
            )
            if other_inputs:
                record["other_inputs"] = {self.state.relative(path): each for path, each in other_inputs.items()}
            if result.warnings:
                record["warnings"] = list(result.warnings)
                record["warning_codes"] = [each.code for each in result.remarks if each.level == "warning"]
            self.state.put([(job.destination, record)])
        self._finish(result)

    def _finish(self, result: JobResult) -> None:
        self.results[result.destination] = result
        if self.log:
            self.log.append(result)

    def _tick(self) -> None:
        if self.progress:
            self.progress(len(self.results), len(self.jobs))
        if self.cancel is not None and self.cancel.is_set() and len(self.results) < len(self.jobs):
            raise CancelledError("cancelled", "Run the batch again to resume.")
