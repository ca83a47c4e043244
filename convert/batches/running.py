"""Decides which jobs need to run, hands them out, and records how each ends."""

import os
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from weightcast.batches.chains import Chain, ensure_no_step_needs, steps_on, without_own_outputs
from weightcast.batches.jobs import Job, make_jobs, read_jobs
from weightcast.batches.ownership import foreign_files, not_ours
from weightcast.batches.records import JobRecord, Log, State, is_intact, skipped
from weightcast.batches.tasks import JobResult, Task, TaskResult, run_task, run_tasks
from weightcast.common.arguments import PathLike, positive
from weightcast.common.reports import Report
from weightcast.engine.machine import usable_cores
from weightcast.engine.pipeline import Progress
from weightcast.formats.common.errors import CancelledError, Error, MissingFileError, OptionError, explaining_shortages
from weightcast.formats.common.remarks import Remark
from weightcast.models.file_names import STATE_SUFFIX
from weightcast.places.local import hub_suggestion
from weightcast.workers.tasks import RunningTasks, tasks_on, tasks_on_processes

if TYPE_CHECKING:
    from distributed import Client

_POLL_SECONDS = 0.1
_PLANNING_THREADS = 4
# Beyond this, jobs on one machine mostly wait for its disk.
_MOST_DEFAULT_WORKERS = 4
# How many steps of a chain run at once on an executor, whose size we can't tell.
_LANES_ELSEWHERE = 16


@dataclass(frozen=True)
class BatchReport(Report):
    """How each job of a batch ended."""

    # One result for each output, in the order of the file.
    jobs: tuple[JobResult, ...]
    converted: int
    skipped: int
    failed: int
    dry_run: bool
    seconds: float
    warnings: tuple[str, ...]
    # The warnings with their codes. Notes are only in the jobs' results.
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

    `executor` may be any concurrent.futures.Executor or a Dask client. A job with a `scheduler` key spreads its own
    shards, and the batch may then not have one. Cancelling stops the running jobs, and so does killing this process,
    unless they run on an executor of your own other than Dask's. If a line of the log can't be written, the batch
    stops.

    `dry_run` plans each job on this machine, and checks that the log and the state file could be written. It checks the
    free space for each job alone, and not for their sum.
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
        all_jobs = without_own_outputs(all_jobs, ledger)
        log_file = None if log is None else resources.enter_context(closing(Log(os.fspath(log), dry_run=dry_run)))
        is_local = not scheduler and executor is None
        workers = workers or (min(usable_cores(), _MOST_DEFAULT_WORKERS) if is_local else _LANES_ELSEWHERE)
        run = _Batch(all_jobs, ledger, log_file, progress, cancel)
        groups = run.triage(dry_run, workers)
        if groups and is_local:
            run.execute(groups, tasks_on_processes(min(workers, len(groups))))
        elif groups:
            run.execute(groups, tasks_on(scheduler or executor, len(groups)))
    # A chain also reports the steps that it has lost, which have no job any more.
    results = (*(run.results.pop(job.destination) for job in all_jobs), *run.results.values())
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
    chains: dict[str, Chain] = field(default_factory=dict)
    # The tasks of each submitted group that have no result yet.
    pending: dict[Future[Any], deque[Task]] = field(default_factory=dict)

    def triage(self, dry_run: bool, lanes: int) -> list[list[Task]]:
        """Settle the jobs that need no worker. Return the tasks that can begin, in groups that share a download."""
        groups: dict[object, list[Task]] = {}
        rehearsals: list[Task] = []
        steps: dict[str, list[Job]] = {}
        dependents = steps_on(self.state)
        for job in self.jobs:
            self._tick()
            if job.chain:
                steps.setdefault(job.chain, []).append(job)
                continue
            is_dry = dry_run or job.options.get("dry_run", False)
            try:
                verdict = self._judge(job, is_dry)
                if isinstance(verdict, Task):
                    ensure_no_step_needs(job, dependents)
            except Error as error:
                if isinstance(error, MissingFileError) and error.path == job.source:
                    error.remedy = hub_suggestion(job.pattern, job.source) or error.remedy
                verdict = JobResult.of_failure(job, error)
            if isinstance(verdict, JobResult):
                self._finish(verdict)
            elif is_dry:
                rehearsals.append(verdict)
            else:
                groups.setdefault((job.place, job.source) if job.downloads else job.destination, []).append(verdict)
        self._rehearse(rehearsals)
        for jobs in steps.values():
            groups |= {task.job.destination: [task] for task in self._begin_chain(jobs, dry_run, lanes)}
        self._tick()
        return list(groups.values())

    def _begin_chain(self, jobs: list[Job], dry_run: bool, lanes: int) -> list[Task]:
        is_dry = dry_run or jobs[0].options.get("dry_run", False)
        try:
            chain = self.chains[jobs[0].chain] = Chain(jobs, self.state, self._finish, lanes, dry_run=is_dry)
        except Error as error:
            for job in jobs:
                if job.destination not in self.results:
                    self._finish(JobResult.of_failure(job, error))
            return []
        while (tasks := chain.next_tasks()) and is_dry:
            for task in tasks:
                chain.settle(run_task(task, dry_run=True))
                self._tick()
        if not tasks:
            chain.abandon()
        return tasks

    def _judge(self, job: Job, dry_run: bool) -> Task | JobResult:
        inputs = self.inputs[job.destination] = self.state.inputs_of(job)
        previous = record["output"] if (record := self.state.get(job.destination)) else {}
        target = job.output_place(previous)
        versions = target.versions()
        if (
            record
            and record["inputs"] == inputs
            and is_intact(record, versions)
            and self.state.has_same_other_inputs(record)
            and not job.lacks_sums(versions)
        ):
            return skipped(job.source, job.destination, record)
        # An earlier run may have written the output and died before recording it. Such a job goes to a worker, which
        # accepts the existing output only if it is exactly what the job would write.
        may_be_ours = record is not None and record["inputs"] in (None, inputs) and not dry_run
        if not (job.options.get("overwrite") or may_be_ours) and (foreign := foreign_files(target, versions, previous)):
            raise not_ours(target, foreign)
        return Task(job, previous)

    def _rehearse(self, tasks: list[Task]) -> None:
        """Planning reads only indexes, so it needs no workers. Threads overlap the waits for remote sources."""
        pool = ThreadPoolExecutor(_PLANNING_THREADS, "weightcast-plan")
        try:
            for planned in pool.map(partial(run_task, dry_run=True), tasks):
                self._finish(planned.result)
                self._tick()
        finally:
            pool.shutdown(cancel_futures=True)

    def execute(self, groups: list[list[Task]], place: AbstractContextManager[RunningTasks]) -> None:
        try:
            with place as workers:
                alone = (task for tasks in groups for task in tasks if not task.job.chain)
                self.state.put((task.job.destination, JobRecord(inputs=None, output=task.previous)) for task in alone)
                for tasks in groups:
                    self._submit(workers, tasks)
                while self.pending:
                    self._poll(workers)
        finally:
            for future, left in self.pending.items():
                while self._collect_group(future, left):
                    pass
            for chain in self.chains.values():
                chain.abandon()

    def _submit(self, workers: RunningTasks, tasks: list[Task]) -> None:
        self.pending[workers.submit(run_tasks, tasks)] = deque(tasks)

    def _poll(self, workers: RunningTasks) -> None:
        done = wait(self.pending, _POLL_SECONDS, FIRST_COMPLETED).done
        # This raises if no job can finish any more.
        begun = workers.progress()
        for future, left in self.pending.items():
            if len(left) > 1 and (future in begun or future.running() or future in done):
                for found in workers.sent_ahead(future):
                    self._collect(left.popleft().job, found)
        for future in done:
            # A worker that dies fails only the output that it was writing.
            if rest := self._collect_group(future, self.pending[future]):
                self._submit(workers, rest)
            del self.pending[future]
        self._tick()
        for chain in self.chains.values() if done else ():
            for task in chain.next_tasks():
                self._submit(workers, [task])

    def _collect_group(self, future: Future[Any], left: deque[Task]) -> list[Task]:
        """Take the tasks that have ended out of `left`, and return the others."""
        has_ended = future.done() and not future.cancelled()
        outcome = (future.exception() or future.result()) if has_ended else CancelledError("cancelled")
        if isinstance(outcome, list):
            for found in outcome[len(outcome) - len(left) :]:
                self._collect(left.popleft().job, found)
        elif left:
            job = left.popleft().job
            self._collect(job, TaskResult(JobResult.of_failure(job, outcome)))
        return list(left)

    def _collect(self, job: Job, found: TaskResult) -> None:
        if job.chain:
            self.chains[job.chain].settle(found)
            return
        if found.output is not None:
            self.state.put([(job.destination, self.state.record_of(found, self.inputs[job.destination]))])
        self._finish(found.result)

    def _finish(self, result: JobResult) -> None:
        self.results[result.destination] = result
        if self.log:
            self.log.append(result)

    def _tick(self) -> None:
        if self.progress:
            self.progress(min(len(self.results), len(self.jobs)), len(self.jobs))
        if self.cancel is not None and self.cancel.is_set() and len(self.results) < len(self.jobs):
            raise CancelledError("cancelled", "Run the batch again to resume.")
