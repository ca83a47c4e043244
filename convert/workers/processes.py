"""Local workers: a thread pool in which each thread keeps a process of its own.

The standard process pool breaks for good when one worker dies, and runs the caller's script again in each.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from weightcast.formats.common.errors import CancelledError, Error

_GRACE_SECONDS = 10

_Argument = TypeVar("_Argument")
_Result = TypeVar("_Result")
# Takes a key and a message.
Post = Callable[[str, bytes], None]


class WorkerDiedError(Error):
    default_remedy = "If the system killed it for memory, use fewer workers. Run the command again to retry."


class Processes:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._all: list[subprocess.Popen[bytes]] = []
        self._idle: list[subprocess.Popen[bytes]] = []
        self._stopped = False

    def run(
        self, function: Callable[[_Argument, threading.Event, Post], _Result], argument: _Argument, post: Post
    ) -> _Result:
        """Call a function in an idle process.

        It is also given an event, which is set when it should stop, and a function whose calls reach `post`.
        """
        process = self._take()
        assert process.stdin
        assert process.stdout
        try:
            process.stdin.write(pickle.dumps((function, argument)))
            process.stdin.flush()
            key, answer = pickle.load(process.stdout)
            while key is not None:
                post(key, answer)
                key, answer = pickle.load(process.stdout)
            outcome: _Result = answer
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            status = process.wait()
            if self._stopped:
                raise CancelledError("cancelled") from None
            how = f"by {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
            raise WorkerDiedError(f"its worker process died {how}") from None
        with self._lock:
            self._idle.append(process)
        return outcome

    def _take(self) -> "subprocess.Popen[bytes]":
        with self._lock:
            if self._stopped:
                raise CancelledError("cancelled")
            while self._idle:
                if (process := self._idle.pop()).poll() is None:
                    return process
            # The worker must import the same code as this process, so it gets our search path. -P keeps Python from
            # adding the working folder, where a stray file could take the place of a module.
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
            command = [sys.executable, "-P", "-m", "weightcast.workers.processes"]
            self._all.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment))
            return self._all[-1]

    def stop(self) -> None:
        """A worker whose input closes cancels its job, cleans up and exits."""
        with self._lock:
            self._stopped = True
        for process in self._all:
            with suppress(OSError):
                assert process.stdin
                process.stdin.close()
        for process in self._all:
            try:
                process.wait(_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def close(self) -> None:
        self.stop()
        for process in self._all:
            assert process.stdout
            process.stdout.close()


def main() -> None:
    """A worker process: takes tasks from standard input, and answers on standard output."""
    # Ctrl-C reaches the whole group, and it is the parent that decides.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    answers = os.dup(sys.stdout.fileno())
    # Whatever a plug-in prints must not get among the answers.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
    cancel = threading.Event()

    def stop(*_: object) -> None:
        cancel.set()
        tasks.put(None)

    def listen() -> None:
        requests = open(sys.stdin.fileno(), "rb", closefd=False)  # noqa: SIM115
        try:
            with suppress(EOFError, pickle.UnpicklingError), requests:
                while True:
                    tasks.put(pickle.load(requests))
        finally:
            # A task that can't be loaded must end the worker too, or its parent would wait for ever.
            stop()

    signal.signal(signal.SIGTERM, stop)
    threading.Thread(target=listen, daemon=True).start()
    with suppress(BrokenPipeError), open(answers, "wb") as output:

        def send(key: str | None, answer: object) -> None:
            """Only a task's result has no key."""
            output.write(pickle.dumps((key, answer)))
            output.flush()

        while (task := tasks.get()) is not None:
            function, argument = task
            send(None, function(argument, cancel, send))


if __name__ == "__main__":
    main()
