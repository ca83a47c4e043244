"""Dask distributed: reaching a scheduler, sending it tasks, and a channel that is kept in its metadata."""

import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from distributed import Client, get_worker
from distributed.comm.addressing import get_address_host
from distributed.worker_state_machine import TaskState

from weightcast.formats.common.errors import FileAccessError
from weightcast.workers.channels import Channel, TaskEnd, new_name

_CONNECT_SECONDS = 15
# A scheduler that is silent for this long counts as dead.
_ANSWER_SECONDS = 30


def connect(address: str) -> Client:
    try:
        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        remedy = "Check the address, as in tcp://host:8786, and that the scheduler is running."
        raise FileAccessError(f"can't reach the Dask scheduler: {error}", remedy, path=address) from None


def submit_sealed(executor: Any, function: Callable[..., object], *arguments: object) -> Any:
    """Send a task as plain bytes, which are unpickled only once it runs. Return its future.

    Dask itself would unpickle a task on the scheduler, which would then need weightcast, and again as it reaches a
    worker. A worker that lacks weightcast would die of that, where now the task fails and says why.
    """
    sealed = pickle.dumps(_CallWhenLoaded(partial(function, *arguments)))
    return executor.submit(pickle.loads, sealed, key=f"weightcast-{os.urandom(16).hex()}")


class _CallWhenLoaded:
    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Callable[[], object], tuple[()]]:
        return self._function, ()


def _ask(client: Client, question: str, *keys: str, **more: object) -> Any:
    """The client's own methods for metadata have no time-out. Return the answer in a list, or None if none came."""
    with suppress(OSError, RuntimeError):
        if client.status == "running" and (scheduler := client.scheduler) is not None:
            method = getattr(scheduler, question)
            return [client.sync(method, keys=["weightcast", *keys], callback_timeout=_ANSWER_SECONDS, **more)]
    return None


class DaskChannel(Channel):
    def __init__(self, client: Client) -> None:
        self._client = client
        self._name = new_name()
        self._beats = 0
        self._address = getattr(client.scheduler, "address", None)
        self._is_lost = False
        self.task_end = _DaskEnd(self._name)
        self._ask("set_metadata", value={"running": True, "reports": {}})

    def reports(self) -> dict[str, int]:
        reports = self._ask("get_metadata", "reports", default=None)
        # A scheduler that was restarted has forgotten the channel, and the tasks with it.
        if not reports and self._ask("get_metadata", "running", default=None) is None:
            raise self._lost()
        return dict(reports or {})

    def message(self, key: str) -> bytes | None:
        message: bytes | None = self._ask("get_metadata", "messages", key, default=None)
        return message

    def beat(self) -> None:
        self._beats += 1
        self._ask("set_metadata", "beats", value=self._beats)

    def stop(self) -> None:
        self._ask("set_metadata", "running", value=False)

    def close(self) -> None:
        # Dask can't delete metadata, so an empty entry stays.
        self._ask("set_metadata", value={})

    def _ask(self, question: str, *keys: str, **more: object) -> Any:
        answer = None if self._is_lost else _ask(self._client, question, self._name, *keys, **more)
        if answer is None:
            self._is_lost = True
            raise self._lost()
        return answer[0]

    def _lost(self) -> FileAccessError:
        remedy = "Start it again, and then repeat the command."
        return FileAccessError("the Dask scheduler has died, or can no longer be reached", remedy, path=self._address)


class _DaskEnd(TaskEnd):
    def __init__(self, name: str, client: Client | None = None, task: TaskState | None = None) -> None:
        self.name = name
        self._client = client
        self._task = task

    def connect(self) -> TaskEnd:
        worker = get_worker()
        # `get_client` takes no lock, and would give a second thread a client that is still connecting.
        return _DaskEnd(self.name, worker.client, worker.state.tasks[worker.get_current_task()])

    def on_this_machine(self, at_once: int) -> int:
        assert self._client is not None
        threads = self._client.nthreads(callback_timeout=_ANSWER_SECONDS)
        here = get_address_host(get_worker().address)
        own = sum(count for address, count in threads.items() if get_address_host(address) == here)
        # The scheduler spreads the tasks evenly over the workers' threads.
        return max(1, min(own, -(-at_once * own // (sum(threads.values()) or 1))))

    def report(self, key: str, done: int) -> bool:
        assert self._task is not None
        self._ask("set_metadata", "reports", key, value=done)
        # A caller that was killed gave no order. Dask then marks its tasks as cancelled, but lets them run on.
        return self._is_running() and self._task.state != "cancelled"

    def pulse(self) -> int | None:
        return (self._ask("get_metadata", "beats", default=0) or 0) if self._is_running() else None

    def post(self, key: str, message: bytes) -> None:
        self._ask("set_metadata", "messages", key, value=message)

    def _is_running(self) -> bool:
        # A task that is cut off from the scheduler stops, since it is redone elsewhere or no longer wanted.
        return bool(self._ask("get_metadata", "running", default=False))

    def _ask(self, question: str, *keys: str, **more: object) -> Any:
        assert self._client is not None
        answer = _ask(self._client, question, self.name, *keys, **more)
        return answer and answer[0]
