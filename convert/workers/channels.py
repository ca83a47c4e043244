"""The channel between a caller and its running tasks. Progress goes one way, and the order to stop goes the other.

An executor can only withdraw a task that has not begun, so this goes around it. A task reports before it asks whether
to go on, and the caller gives the order before it reads the reports. So once the caller has stopped the channel, each
task either is among the reports, and can be waited for, or will do nothing.

A caller that is waiting for its tasks also shows that it is alive, and a task may send results ahead of its end.
"""

import os
import tempfile
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

from weightcast.formats.common.errors import accessing
from weightcast.places.local import hidden_names

_RUNNING = "running"
_MESSAGES = "messages"


class TaskEnd(ABC):
    """The tasks' end of a channel. It travels with each task."""

    # No other channel has this name.
    name: str

    def connect(self) -> "TaskEnd":
        """Called on the task's own thread. The result may be used from any thread."""
        return self

    def on_this_machine(self, at_once: int) -> int:
        """Of so many tasks that may run at once, how many run on the machine of this one."""
        return at_once

    @abstractmethod
    def report(self, key: str, done: int) -> bool:
        """Say how far a task has come, and return whether it should go on."""

    @abstractmethod
    def pulse(self) -> int | None:
        """A number that changes with each `beat` of the caller, or None once the channel has been stopped."""

    @abstractmethod
    def post(self, key: str, message: bytes) -> None:
        """Leave a message for the caller. It may never arrive."""


class Channel(ABC):
    """The caller's end."""

    task_end: TaskEnd

    @abstractmethod
    def reports(self) -> dict[str, int]:
        """How far each task that has begun has come. This raises if the tasks can no longer be reached."""

    @abstractmethod
    def message(self, key: str) -> bytes | None: ...

    @abstractmethod
    def beat(self) -> None: ...

    @abstractmethod
    def stop(self) -> None: ...

    def close(self) -> None:  # noqa: B027
        pass


def new_name() -> str:
    return os.urandom(8).hex()


class MemoryChannel(Channel, TaskEnd):
    """For threads of this process."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name or new_name()
        self.task_end = self
        self._beats = 0
        self._messages: dict[str, bytes] = {}
        self._reports: dict[str, int] = {}
        self._is_running = True

    def report(self, key: str, done: int) -> bool:
        self._reports[key] = done
        return self._is_running

    def reports(self) -> dict[str, int]:
        return self._reports.copy()

    def beat(self) -> None:
        self._beats += 1

    def pulse(self) -> int | None:
        return self._beats if self._is_running else None

    def post(self, key: str, message: bytes) -> None:
        self._messages[key] = message

    def message(self, key: str) -> bytes | None:
        return self._messages.pop(key, None)

    def stop(self) -> None:
        self._is_running = False


class FolderChannel(Channel, TaskEnd):
    """For processes that share a disk with this one. Each task has a file, and they go on while a marker exists."""

    def __init__(self, parent: str | None, *, is_surely_shared: bool) -> None:
        with accessing("make a temporary folder", parent or "$TMPDIR"):
            self._folder = tempfile.mkdtemp(prefix="weightcast-", dir=parent)
            for inner in (_RUNNING, _MESSAGES):
                os.mkdir(os.path.join(self._folder, inner))
        self.name = new_name()
        self._is_surely_shared = is_surely_shared
        self.task_end = self

    def reports(self) -> dict[str, int]:
        found = {}
        with suppress(OSError):
            for key in set(os.listdir(self._folder)) - {_RUNNING, _MESSAGES}:
                with open(os.path.join(self._folder, key), "rb") as file:
                    found[key] = int.from_bytes(file.read())
        return found

    def beat(self) -> None:
        with suppress(OSError):
            os.utime(os.path.join(self._folder, _RUNNING))

    def pulse(self) -> int | None:
        with suppress(OSError):
            return os.stat(os.path.join(self._folder, _RUNNING)).st_mtime_ns
        return None

    def post(self, key: str, message: bytes) -> None:
        with suppress(OSError):
            unfinished = Path(self._folder, _MESSAGES, new_name())
            unfinished.write_bytes(message)
            unfinished.replace(unfinished.with_name(key))

    def message(self, key: str) -> bytes | None:
        with suppress(OSError):
            return Path(self._folder, _MESSAGES, key).read_bytes()
        return None

    def stop(self) -> None:
        hidden_names.remove(os.path.join(self._folder, _RUNNING))

    def close(self) -> None:
        hidden_names.remove_at_once(self._folder, "channel")

    def connect(self) -> TaskEnd:
        # A task on another machine never sees the folder, and must not take that for the order to stop.
        return self if self._is_surely_shared or os.access(self._folder, os.W_OK) else MemoryChannel(self.name)

    def report(self, key: str, done: int) -> bool:
        # A full disk should cost only the progress.
        with suppress(OSError):
            descriptor = os.open(os.path.join(self._folder, key), os.O_WRONLY | os.O_CREAT, 0o666)
            try:
                os.write(descriptor, done.to_bytes(8))
            finally:
                os.close(descriptor)
        return os.path.exists(os.path.join(self._folder, _RUNNING))
