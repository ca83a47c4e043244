"""What a process keeps from one task of a command to the next, such as a plan.

A worker can't tell which task is its last, and may live for months. So while no task uses the thing, a thread watches
the channel. It closes the thing once the caller has stopped the channel, or has been silent for some seconds, as a
caller that was killed is. Closing too early costs only time, since the next task makes the thing again.
"""

import gc
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

from weightcast.common.stopping import wait_for
from weightcast.workers.channels import TaskEnd

_POLL_SECONDS = 0.2
_SILENT_SECONDS = 5

_Thing = TypeVar("_Thing")


class _Entry:
    def __init__(self) -> None:
        self.users = 0
        self.last_used = time.monotonic()
        self.closed = threading.Event()
        self._making = threading.Lock()
        self._resources = ExitStack()
        self._thing: Any = None

    def get(self, make: Callable[[], AbstractContextManager[_Thing]]) -> _Thing:
        """Of the threads that need the thing at the same time, one makes it while the others wait."""
        wait_for(lambda seconds: self._making.acquire(timeout=seconds))
        try:
            if self._thing is None:
                self._thing = self._resources.enter_context(make())
            thing: _Thing = self._thing
            return thing
        finally:
            self._making.release()

    def close(self) -> None:
        self._thing = None
        self.closed.set()
        self._resources.close()


class CommandCache:
    """At most one thing for each command, by the name of that command's channel."""

    def __init__(self) -> None:
        self._begin()
        # A forked child lacks the threads that were using or watching its parent's things.
        os.register_at_fork(after_in_child=self._begin)

    def _begin(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[str, _Entry] = {}

    @contextmanager
    def using(self, task_end: TaskEnd, make: Callable[[], AbstractContextManager[_Thing]]) -> Iterator[_Thing]:
        """Give the command's thing, which several threads may use at once. A task that fails alone closes it."""
        with self._lock:
            entry = self._entries.get(task_end.name)
            if entry is None:
                entry = _Entry()
                threading.Thread(
                    target=self._watch, args=(entry, task_end), name="weightcast-keep", daemon=True
                ).start()
                self._entries[task_end.name] = entry
            entry.users += 1
        has_failed = True
        try:
            yield entry.get(make)
            has_failed = False
        finally:
            with self._lock:
                entry.users -= 1
                entry.last_used = time.monotonic()
            if has_failed:
                self.close_if_unused(task_end.name)

    def close_if_unused(self, name: str) -> None:
        with self._lock:
            if name not in self._entries or self._entries[name].users:
                return
            entry = self._entries.pop(name)
        entry.close()

    def _watch(self, entry: _Entry, task_end: TaskEnd) -> None:
        last_pulse, heard = None, time.monotonic()
        while not entry.closed.wait(_POLL_SECONDS):
            if entry.users:
                continue
            pulse = task_end.pulse()
            if pulse != last_pulse:
                last_pulse, heard = pulse, time.monotonic()
            if pulse is None or time.monotonic() - max(heard, entry.last_used) > _SILENT_SECONDS:
                self.close_if_unused(task_end.name)
                # An idle process would not collect the thing's cycles by itself.
                gc.collect()


CACHE = CommandCache()
