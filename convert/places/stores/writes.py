"""Runs the requests that change a store, so that a request that is given up really ends.

A read that is given up can be left to finish in its thread. A write can't: obstore would go on sending and retrying,
and an object could appear long after its conversion was cancelled. Only obstore's asynchronous calls can be ended,
so writes run on an event loop in a thread of its own.
"""

import asyncio
import atexit
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TypeVar

from weightcast.common import stopping
from weightcast.formats.common.errors import CancelledError, Error

_T = TypeVar("_T")
# How long a step of a clean-up may wait for the store. After Ctrl-C, two such waits must fit into two seconds.
_CLEAN_UP_SECONDS = 10
_HURRIED_CLEAN_UP_SECONDS = 0.7
_SETTLING_SECONDS = 0.1

_last_write_ended = 0.0


def run_write(start: Callable[[], Awaitable[_T]]) -> _T:
    """Make one of obstore's asynchronous calls and wait for its result. If this thread is stopped, the call ends."""

    async def call() -> _T:
        return await start()

    global _last_write_ended
    stopping.check()
    future, done = asyncio.run_coroutine_threadsafe(call(), _loop()), stopping.Latch()
    future.add_done_callback(lambda _: done.set())
    try:
        stopping.wait_for(done.wait)
    finally:
        future.cancel()
        _last_write_ended = time.monotonic()
    return future.result()


@atexit.register
def _let_obstore_settle() -> None:
    """obstore's threads still call Python just after a write has ended, and abort the process if it is exiting.

    obstore has no way to wait for them.
    """
    time.sleep(max(0, _last_write_ended + _SETTLING_SECONDS - time.monotonic()))


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="weightcast-writes", daemon=True).start()
    return loop


@contextmanager
def cleaning_up() -> Iterator[Callable[[], None]]:
    """A block that runs even after cancellation, but briefly, and whose failure never hides the error before it.

    Call what it yields after each step. The block is given up when a step takes too long.
    """
    cause = sys.exception()
    is_interrupted = isinstance(cause, CancelledError) or not isinstance(cause, Exception | None)
    is_stopped = stopping.inheriting(stopping.is_requested)
    last_step = time.monotonic()

    def note_progress() -> None:
        nonlocal last_step
        last_step = time.monotonic()

    def is_overdue() -> bool:
        allowed = _HURRIED_CLEAN_UP_SECONDS if is_interrupted or is_stopped() else _CLEAN_UP_SECONDS
        return time.monotonic() - last_step > allowed

    with stopping.only_when(is_overdue), suppress(Error):
        yield note_progress
