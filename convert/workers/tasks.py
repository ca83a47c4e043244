"""Hands tasks to an executor, follows their progress, and stops them, whatever kind of executor it is.

Beside each running task, a thread reports its progress, and cancels it on the caller's order.
"""

import pickle
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from weightcast.common.extras import require
from weightcast.common.stopping import cancellable
from weightcast.engine.machine import shared_among
from weightcast.formats.common.errors import CancelledError, Error, OptionError, explaining_shortages
from weightcast.places.stores import is_forked_after_store_use
from weightcast.workers.channels import Channel, FolderChannel, MemoryChannel, TaskEnd
from weightcast.workers.command_cache import CACHE
from weightcast.workers.processes import Post, Processes

_REPORT_SECONDS = 0.2
_BEAT_SECONDS = 1
# How long a task that was told to stop may take to clean up.
_GRACE_SECONDS = 15

_Argument = TypeVar("_Argument")
_Thing = TypeVar("_Thing")


class Watch:
    """What a running task knows of its caller."""

    def __init__(self, task_end: TaskEnd, key: str, cancel: threading.Event, post: Post | None = None) -> None:
        self.cancel = cancel
        self.done = 0
        self._task_end = task_end
        self._key = key
        self._post = post or task_end.post

    def shared(self, make: Callable[[], AbstractContextManager[_Thing]]) -> AbstractContextManager[_Thing]:
        """The one thing that all of the caller's tasks in this process share. The first of them makes it."""
        return CACHE.using(self._task_end, make)

    def send_ahead(self, number: int, part: object) -> None:
        """Tell the caller a part of the result now, in case this task never ends. Parts are numbered from 0."""
        self._post(f"{self._key}.{number}", pickle.dumps(part))

    def progress(self, done: int, total: int) -> None:
        self.done = done

    def ensure_wanted(self) -> None:
        """Ask the caller now. `cancel` may lag, above all in a process that was suspended."""
        self._report()
        if self.cancel.is_set():
            raise CancelledError("cancelled")

    def report_until(self, ended: threading.Event) -> None:
        while not (ended.wait(_REPORT_SECONDS) or self.cancel.is_set()):
            self._report()

    def _report(self) -> None:
        if not self._task_end.report(self._key, self.done):
            self.cancel.set()


class TaskCall(NamedTuple):
    function: Callable[[Any, Watch], object]
    argument: object
    key: str
    task_end: TaskEnd
    # How many of the command's tasks may run at once. Those on one machine share its cores and memory.
    at_once: int = 1


def run_call(call: TaskCall, cancel: threading.Event | None = None, post: Post | None = None) -> object:
    """Return the function's result or its refusal. Whatever is raised instead says that the attempt went wrong."""
    try:
        with explaining_shortages():
            task_end = call.task_end.connect()
            watch = Watch(task_end, call.key, cancel or threading.Event(), post)
            if is_forked_after_store_use():
                # obstore does not work in this process, but does in one that starts afresh.
                with watch.shared(lambda: closing(Processes())) as processes:
                    return processes.run(run_call, call, task_end.post)
            with shared_among(task_end.on_this_machine(call.at_once)):
                return _watched(call, watch)
    except Error as error:
        return error.with_traceback(None)


def _watched(call: TaskCall, watch: Watch) -> object:
    watch.ensure_wanted()
    ended = threading.Event()
    reporter = threading.Thread(target=watch.report_until, args=(ended,), name="weightcast-report", daemon=True)
    reporter.start()
    try:
        with cancellable(watch.cancel):
            return call.function(call.argument, watch)
    finally:
        ended.set()
        reporter.join()


class RunningTasks:
    """The tasks of one command. Closing it stops those that still run, and waits until they have cleaned up."""

    def __init__(
        self,
        submit: Callable[[Callable[..., object], TaskCall], Future[Any]],
        channel: Channel,
        at_once: int,
        *,
        knows_what_runs: bool = True,
    ) -> None:
        self._submit = submit
        self._channel = channel
        self._at_once = at_once
        self._knows_what_runs = knows_what_runs
        self._keys: dict[Future[Any], str] = {}
        self._parts_received = Counter[Future[Any]]()
        self._next_beat = 0.0

    def submit(self, function: Callable[[_Argument, Watch], object], argument: _Argument) -> Future[Any]:
        """The future's result is what the function returns, or the `Error` that it raises."""
        key = str(len(self._keys))
        try:
            future = self._submit(run_call, TaskCall(function, argument, key, self._channel.task_end, self._at_once))
        except RuntimeError as error:
            # The executor has broken or was shut down, which is reported like any other failure of the task.
            future = Future()
            future.set_exception(error)
        self._keys[future] = key
        return future

    def progress(self) -> dict[Future[Any], int]:
        """How far each task that has begun has come. This raises if the scheduler has died.

        It also tells the workers that the caller is alive, so call it often.
        """
        if time.monotonic() > self._next_beat:
            self._next_beat = time.monotonic() + _BEAT_SECONDS
            self._channel.beat()
        reports = self._channel.reports()
        return {future: reports[key] for future, key in self._keys.items() if key in reports}

    def sent_ahead(self, future: Future[Any]) -> Iterator[Any]:
        """The parts of its result that a task has sent since this was last asked."""
        while message := self._channel.message(f"{self._keys[future]}.{self._parts_received[future]}"):
            self._parts_received[future] += 1
            yield pickle.loads(message)

    def close(self) -> None:
        begun: dict[Future[Any], int] = {}
        with suppress(Error):
            self._channel.stop()
            # Dask lets any future be cancelled, and then no longer says when its task has ended.
            begun = {} if self._knows_what_runs else self.progress()
        try:
            wait([future for future in self._keys if future in begun or not future.cancel()], _GRACE_SECONDS)
        finally:
            for future in begun:
                future.cancel()
            with suppress(Error):
                self._channel.close()
            CACHE.close_if_unused(self._channel.task_end.name)


@contextmanager
def tasks_on(executor: object, count: int, shared_folder: str | None = None) -> Iterator[RunningTasks]:
    """`executor` is an Executor, a Dask client or the address of a Dask scheduler. It will get `count` tasks.

    `shared_folder` is one that every worker can write to, if such a folder is known.
    """
    with ExitStack() as resources:
        if isinstance(executor, str):
            require("cluster", "distributed")
            from weightcast.workers.dask import connect

            executor = resources.enter_context(connect(executor))
        yield resources.enter_context(closing(_tasks_for(executor, count, shared_folder)))


@contextmanager
def tasks_on_processes(count: int) -> Iterator[RunningTasks]:
    """Each of these local processes has a channel of its own, and is stopped through its pipe instead."""
    channel = MemoryChannel()
    with closing(Processes()) as processes, ThreadPoolExecutor(count, "weightcast-batch") as pool:
        try:
            yield RunningTasks(
                lambda function, call: pool.submit(
                    processes.run, function, call._replace(task_end=MemoryChannel(channel.name)), channel.post
                ),
                channel,
                count,
            )
        finally:
            processes.stop()


def _tasks_for(executor: object, count: int, shared_folder: str | None) -> RunningTasks:
    if "distributed" in sys.modules:
        from distributed import Client
        from distributed.cfexecutor import ClientExecutor

        from weightcast.workers.dask import DaskChannel, submit_sealed

        if isinstance(executor, Client):
            executor = executor.get_executor(pure=False)
        if isinstance(executor, ClientExecutor):
            # Dask has no public way from an executor to its client.
            channel: Channel = DaskChannel(executor._client)  # noqa: SLF001
            return RunningTasks(partial(submit_sealed, executor), channel, count, knows_what_runs=False)
    # The standard executors have no public way to tell their size. Any other may have its workers anywhere.
    at_once = min(count, getattr(executor, "_max_workers", 1))
    if isinstance(executor, ThreadPoolExecutor):
        return RunningTasks(executor.submit, MemoryChannel(), at_once)
    # An executor need not derive from Executor, as long as it gives the standard futures.
    if not hasattr(executor, "submit"):
        raise OptionError(
            f"an executor can't be of the type {type(executor).__name__}",
            "Pass a concurrent.futures.Executor or a Dask client.",
        )
    channel = FolderChannel(shared_folder, is_surely_shared=isinstance(executor, ProcessPoolExecutor))
    return RunningTasks(executor.submit, channel, at_once)
