"""A conversion whose shards are written by other processes: the caller's side.

The caller plans, stages and publishes as always, and goes through the plan's files in order. For a shard it waits for
a worker's result instead of writing. It writes the other files itself, and also the last file, which in an object
store makes the model loadable.

A task may run twice, even at the same time. That is harmless: both attempts have proved that they have the caller's
inputs and plan, so they write the same bytes, and a file reaches the staged folder only when it is whole.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from weightcast import __version__
from weightcast.common.options import from_keywords, repeatable
from weightcast.engine.pipeline import Pipeline
from weightcast.execution.fingerprints import file_digest, input_versions
from weightcast.execution.shard_task import ShardResult, ShardTask, write_shard
from weightcast.execution.storage_checks import StorageChecks
from weightcast.execution.write_file import FileResult
from weightcast.formats.common.errors import CancelledError, Error, OptionError
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.writer import Consumer
from weightcast.formats.streaming.read_pass import Scratch
from weightcast.places import is_url
from weightcast.places.base import Nowhere, StagedFolder
from weightcast.planning.plan import Plan, convert_options
from weightcast.planning.weights import WeightsFile
from weightcast.transforms.sizing import FitOption
from weightcast.workers.processes import WorkerDiedError
from weightcast.workers.tasks import RunningTasks, tasks_on

_POLL_SECONDS = 0.1
_MOST_ATTEMPTS = 3

# Is told of each shard as soon as it is in the staged folder, whichever ends first.
Keep = Callable[[str, FileResult, StorageChecks], None]


class Spreading:
    """Where a conversion's shards are to be written, and the keywords from which a worker can plan it again."""

    def __init__(self, executor: object, keywords: Mapping[str, Any]) -> None:
        if executor is not None and keywords["scheduler"] is not None:
            raise OptionError("give only one of --scheduler and an executor")
        self._executor = keywords["scheduler"] if executor is None else executor
        # The caller must plan from these too, since an iterator gives its items only once.
        self.keywords = repeatable(keywords, convert_options())

    def check(self, plan: Plan) -> None:
        if isinstance(plan.inputs[0].place, Nowhere):
            raise OptionError(
                "workers open the source by its path, and a file object has none",
                "Pass a path, or leave out the scheduler or the executor.",
            )
        if plan.guard is None:
            raise OptionError(
                "only shards can be spread over workers, and the destination is a single file",
                "Leave out --scheduler or the executor, or write a folder.",
                path=plan.options.destination.place.path,
            )

    @contextmanager
    def start(self, plan: Plan, folder: StagedFolder, pipeline: Pipeline, keep: Keep | None) -> Iterator["Shards"]:
        """Leaving the block stops the tasks that still run, and waits for them."""
        keywords = self.keywords | {"scheduler": None}
        if budget := from_keywords(FitOption, keywords).fit:
            [choice] = (each.fields["types"] for each in plan.remarks.records if each.code == "fitted")
            keywords["fit"] = replace(budget, types=choice)
        for name, option in convert_options().items():
            if option.kind.is_path and (given := keywords[name]) is not None:
                keywords[name] = list(map(_absolute, given)) if isinstance(given, list) else _absolute(given)
        paths = _absolute(plan.inputs[0].place.path), _absolute(plan.options.destination.place.path)
        handle, inputs = folder.handle(), input_versions(plan)
        tasks = [
            ShardTask(__version__, *paths, keywords, handle, name, inputs, file_digest(content))
            for name, content in list(plan.files.items())[:-1]
            if isinstance(content, WeightsFile)
        ]
        pipeline.shares_buffers |= bool(tasks)
        with tasks_on(self._executor, len(tasks), folder.shared_dir()) as running:
            yield Shards(plan, folder, pipeline, running, tasks, keep)


def _absolute(path: str | os.PathLike[str]) -> str:
    """A worker has another working folder. `abspath` would resolve `..` wrongly after a symbolic link."""
    text = os.fsdecode(path)
    return text if is_url(text) or os.path.isabs(text) else os.path.join(os.getcwd(), text)


class Shards:
    """The tasks of one conversion, from their submission until their files are in the staged folder."""

    def __init__(
        self,
        plan: Plan,
        folder: StagedFolder,
        pipeline: Pipeline,
        running: RunningTasks,
        tasks: list[ShardTask],
        keep: Keep | None,
    ) -> None:
        self._plan = plan
        self._folder = folder
        self._pipeline = pipeline
        self._running = running
        self._keep = keep
        self._pending = {running.submit(write_shard, task): task for task in tasks}
        self._attempts = {task.name: 1 for task in tasks}
        # The bytes of each shard that the progress has counted. An attempt that starts again takes none back.
        self._counted = dict.fromkeys(self._attempts, 0)
        self._results: dict[str, ShardResult] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._attempts

    def collect(self, name: str, scratch: Scratch) -> FileResult:
        """Wait for this shard, and take over its checks. A failure of any shard ends the wait."""
        while name not in self._results:
            self._poll()
        result = self._results.pop(name)
        result.checks.adopt(self._plan.files[name], scratch.part_checks)
        return result.file

    def complete_checks(self, scratch: Scratch) -> None:
        """Read what no shard took of each flat buffer, since its checksum covers that too."""
        scratch.needed_later = tuple
        self._pipeline.run([], Consumer(), scratch)

    def _poll(self) -> None:
        done = wait(self._pending, _POLL_SECONDS, FIRST_COMPLETED).done
        # This comes first because it notices a dead scheduler, which is then the reason why futures have ended.
        for future, count in self._running.progress().items():
            if future in self._pending:
                self._count(self._pending[future].name, count)
        self._pipeline.advance(0)
        for future in [future for future in self._pending if future in done]:
            self._settle(self._pending.pop(future), future)

    def _count(self, name: str, count: int) -> None:
        if count > self._counted[name]:
            self._pipeline.advance(count - self._counted[name])
            self._counted[name] = count

    def _settle(self, task: ShardTask, future: Future[Any]) -> None:
        outcome = CancelledError("cancelled") if future.cancelled() else future.exception() or future.result()
        if isinstance(outcome, ShardResult):
            self._folder.receive(task.name, outcome.file.size)
            if self._keep:
                self._keep(task.name, outcome.file, outcome.checks)
            self._results[task.name] = outcome
            self._count(task.name, outcome.processed_bytes)
        # We have cancelled nothing yet, so a task that was cancelled has lost its worker.
        elif isinstance(outcome, Error) and not isinstance(outcome, CancelledError | WorkerDiedError):
            raise outcome
        elif isinstance(outcome, BrokenExecutor):
            raise WorkerDiedError(
                f"a worker died before {quoted(task.name)} was written, and the executor takes no more tasks",
                "Nothing was published. If it was killed for memory, use fewer workers. Dask redoes such a task.",
            ) from outcome
        elif self._attempts[task.name] < _MOST_ATTEMPTS:
            self._attempts[task.name] += 1
            self._pending[self._running.submit(write_shard, task)] = task
        else:
            raise WorkerDiedError(
                f"{_MOST_ATTEMPTS} attempts to write {quoted(task.name)} failed: {type(outcome).__name__}: {outcome}",
                "Nothing was published. Check the workers' logs and memory, and that they have the same weightcast.",
            ) from outcome
