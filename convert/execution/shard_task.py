"""One shard of a conversion, as a worker writes it. The task holds options and no plan, so the worker plans again.

A process does that once for all its shards. They share the plan as the files of a local run do: a storage that has
passed its checks for one shard has passed them for all. Everything else that writing changes lies in a task's scratch.

By short descriptions, the two processes tell that they see the same inputs and have made the same plan.
"""

import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from weightcast import __version__
from weightcast.engine.pipeline import Pipeline
from weightcast.execution.fingerprints import file_digest, input_versions
from weightcast.execution.slices import FirstSlices
from weightcast.execution.storage_checks import StorageChecks
from weightcast.execution.write_file import FileResult, storages_of, write_file, writing
from weightcast.formats.common.errors import CancelledError, Error, UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.places.base import FolderHandle
from weightcast.planning.plan import Plan, parse_options, plan
from weightcast.planning.weights import WeightsFile
from weightcast.workers.tasks import Watch

_SAME_INPUTS = "Give every worker the same files at the same paths, and the same credentials. Change none meanwhile."


class ShardTask(NamedTuple):
    # It comes first, so that any release can find it.
    version: str
    # Every local path here and among the keywords is absolute.
    source: str
    destination: str
    keywords: Mapping[str, Any]
    folder: FolderHandle
    name: str
    # What the caller saw and planned.
    inputs: list[str]
    digest: str


class ShardResult(NamedTuple):
    file: FileResult
    processed_bytes: int
    checks: StorageChecks


def write_shard(task: ShardTask, watch: Watch) -> ShardResult:
    if task.version != __version__:
        raise UnsupportedError(
            f"{_this_worker()} has weightcast {__version__}, and the caller has {task.version}",
            "Install the same version everywhere.",
        )
    with watch.shared(partial(_planned_again, task)) as (planned, slices):
        return _write(_narrowed(planned, task), slices, task, watch)


@contextmanager
def _planned_again(task: ShardTask) -> Iterator[tuple[Plan, FirstSlices]]:
    """The whole plan, once it is known to be made from the caller's inputs. Those stay open at these versions."""
    with ExitStack() as resources:
        try:
            planned = resources.enter_context(plan(parse_options(task.source, task.destination, task.keywords)))
            inputs = input_versions(planned)
        except CancelledError:
            raise
        except Error as error:
            error.cause = f"{_this_worker()} can't plan what the caller could: {error.cause}"
            error.remedy = _SAME_INPUTS
            raise
        if inputs != task.inputs:
            paths = [task.source, *(place.path for place, _ in planned.other_inputs)]
            pairs = zip(paths, inputs, task.inputs, strict=False)
            path = next((path for path, ours, theirs in pairs if ours != theirs), task.source)
            raise UnsupportedError(
                f"{_this_worker()} and the caller see different versions of this", _SAME_INPUTS, path=path
            )
        yield planned, FirstSlices(planned.files)


def _narrowed(planned: Plan, task: ShardTask) -> Plan:
    """The plan with only the task's shard, once that is known to be the shard that the caller planned."""
    content = planned.files.get(task.name)
    if not isinstance(content, WeightsFile) or file_digest(content) != task.digest:
        raise UnsupportedError(
            f"{_this_worker()} and the caller have different plans for {quoted(task.name)}",
            "Install the same weightcast and plug-ins everywhere, and leave the source's config alone meanwhile.",
        )
    return planned._replace(files={task.name: content})


def _write(planned: Plan, slices: FirstSlices, task: ShardTask, watch: Watch) -> ShardResult:
    pipeline = Pipeline(planned.options.tuning, watch.progress, watch.cancel)
    pipeline.shares_buffers = True
    with writing(planned, pipeline) as (planned, scratch), task.folder.stage_file(task.name) as staged:
        # Other shards take the rest of a flat buffer, so this worker must not read that just to check it.
        scratch.needed_later = lambda: scratch.part_checks
        scratch.sliced_elsewhere = slices.outside(planned.files)
        result = write_file(planned, task.name, staged, pipeline, scratch)
        content = planned.files[task.name]
        # The caller looks at all the inputs before it publishes.
        for file in {storage.source.underlying()[0] for storage in storages_of(content)}:
            file.ensure_unchanged()
        watch.ensure_wanted()
        staged.publish()
    return ShardResult(result, watch.done, StorageChecks.of(content, scratch.part_checks))


def _this_worker() -> str:
    return f"a worker on {quoted(socket.gethostname())}"
