"""Threads that can be stopped: code that waits, as for a server, learns that its result is no longer wanted.

Each thread has a list of conditions, and any of them stops it. A public function adds its `cancel` event, and the
pipeline adds the end of its run, which is how Ctrl-C reaches the workers. A new thread starts with no conditions, so
whoever starts one hands them on with `inheriting`. `Threads` and `side_by_side` do that.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import ParamSpec, TypeVar

from weightcast.formats.common.errors import CancelledError
from weightcast.formats.streaming.cursor import POLL_SECONDS

Condition = Callable[[], bool]
_P = ParamSpec("_P")
_T = TypeVar("_T")
_Item = TypeVar("_Item")

_MOST_AT_ONCE = 16


class _PerThread(threading.local):
    conditions: tuple[Condition, ...] = ()


_current = _PerThread()


@contextmanager
def only_when(*conditions: Condition) -> Iterator[None]:
    """Within the block, nothing but these conditions stops this thread's waits. A clean-up needs that."""
    earlier, _current.conditions = _current.conditions, conditions
    try:
        yield
    finally:
        _current.conditions = earlier


def when(*conditions: Condition) -> AbstractContextManager[None]:
    """Within the block, these conditions also stop this thread's waits."""
    return only_when(*_current.conditions, *conditions)


def inheriting(function: Callable[_P, _T], *more: Condition) -> Callable[_P, _T]:
    """Wrap a function for another thread, so that this thread's conditions, and any more, stop it there."""
    conditions = (*_current.conditions, *more)

    def run(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        with only_when(*conditions):
            return function(*arguments, **keywords)

    return run


def is_requested() -> bool:
    return any(condition() for condition in _current.conditions)


def check() -> None:
    if is_requested():
        raise CancelledError("cancelled")


def wait_for(wait: Callable[[float], bool]) -> None:
    """Call `wait` with short time-outs until it returns true, or this thread is stopped. `Latch.wait` will do."""
    while not wait(POLL_SECONDS):
        check()


def cancellable(cancel: threading.Event | None) -> AbstractContextManager[None]:
    """Within the block, setting `cancel` also ends any wait for a remote place."""
    return when() if cancel is None else when(cancel.is_set)


class Latch:
    """An Event that is set only once. Ctrl-C within `Event.wait` can become a RuntimeError, or leave its lock held."""

    def __init__(self) -> None:
        self._is_set = False
        self._wakings: SimpleQueue[None] = SimpleQueue()

    def set(self) -> None:
        self._is_set = True
        self._wakings.put(None)

    def is_set(self) -> bool:
        return self._is_set

    def wait(self, seconds: float) -> bool:
        if not self._is_set:
            with suppress(Empty):
                # Each thread that wakes up wakes the next.
                self._wakings.put(self._wakings.get(timeout=seconds))
        return self._is_set


class Threads:
    """Threads that inherit their starter's context and reasons to stop, and that `close` stops and waits for."""

    def __init__(self) -> None:
        self.is_closed = False
        self._threads: list[tuple[threading.Thread, Latch]] = []

    def start(self, function: Callable[[], object], *, is_needed: bool = False) -> None:
        """If the system has no thread to spare, the caller does with fewer, unless this one `is_needed`."""
        done, stoppable = Latch(), inheriting(function, lambda: self.is_closed)

        def run() -> None:
            try:
                stoppable()
            finally:
                done.set()

        thread = threading.Thread(
            target=partial(copy_context().run, run),
            name="weightcast" if is_needed else "weightcast-fetch",
            daemon=not is_needed,
        )
        # It is listed first, because Ctrl-C may interrupt `start` when the thread is already running.
        self._threads = [*(each for each in self._threads if each[0].is_alive()), (thread, done)]
        try:
            thread.start()
        except RuntimeError:
            done.set()
            if is_needed:
                raise

    def wait(self) -> None:
        """An endless wait would miss a signal that came just before it, or that the system gave to another thread.

        Nor will `Thread.join` do, because once Ctrl-C has interrupted it, Python takes the thread for finished.
        """
        for _, done in self._threads:
            while not done.wait(POLL_SECONDS):
                pass

    def close(self) -> None:
        self.is_closed = True
        for thread, _ in self._threads:
            # One that comes alive only later finds itself stopped.
            if thread.is_alive():
                thread.join()


def side_by_side(function: Callable[[_Item], _T], items: Iterable[_Item], at_once: int = _MOST_AT_ONCE) -> list[_T]:
    """Make calls that mostly wait, several at a time. Results are in order, and so is the first error."""
    numbered = list(enumerate(items))
    waiting, lock = iter(numbered), threading.Lock()
    results: dict[int, _T] = {}
    errors: dict[int, BaseException] = {}

    def is_pointless(number: int) -> bool:
        return bool(errors) and min(errors.copy()) < number

    def work() -> None:
        while True:
            with lock:
                taken = None if errors else next(waiting, None)
            if taken is None:
                return
            number, item = taken
            try:
                with when(partial(is_pointless, number)):
                    check()
                    results[number] = function(item)
            except BaseException as error:
                # Ctrl-C comes before every item, and so stops them all.
                errors[number if isinstance(error, Exception) else -1] = error

    threads = Threads()
    try:
        for _ in range(min(len(numbered), at_once) - 1):
            threads.start(work)
        work()
        threads.wait()
    finally:
        threads.close()
    if errors:
        raise errors[min(errors)]
    return [results[number] for number, _ in numbered]
