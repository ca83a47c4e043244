"""Work on other processes: slow models, what a folder holds, and a Dask cluster that listens on 127.0.0.1 only."""

import contextlib
import logging
import os
import pickle
import sys
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple

from support import listing, normal
from support import torch_files as pt
from support.servers import free_ports, running

# With these options, each shard of `endless_model` takes minutes.
SLOWLY = {"max_shard_size": "200MB", "chunk_bytes": 64, "threads": 1}


def endless_model(path):
    return pt.save(path, {name: pt.view(pt.Storage(normal(1)), 0, (50_000_000,), (0,)) for name in "abcd"})


def files_of(folder):
    return {name: (folder / name).read_bytes() for name in listing(folder)}


def comparable(report):
    return report.to_dict() | {"seconds": None, "destination": None}


class Inline(Executor):
    """Runs each task at once, but as another machine would: from a pickle. `before` may disturb it, or raise."""

    def __init__(self, before=lambda task: None):
        self.before, self.tasks = before, []

    def submit(self, function, call):
        future, call = Future(), pickle.loads(pickle.dumps(call))
        self.tasks.append(call.argument)
        try:
            self.before(call.argument)
            future.set_result(pickle.loads(pickle.dumps(function(call))))
        except Exception as error:
            future.set_exception(error)
        return future


class Cluster(NamedTuple):
    address: str
    client: Any
    scheduler: Any
    # Each worker's process by its name.
    workers: dict


@contextlib.contextmanager
def dask_cluster(folder, workers="ab", threads=1):
    """The processes get this one's environment, but work in `folder`."""
    from distributed import Client

    address = f"tcp://127.0.0.1:{free_ports(1)[0]}"
    dask, quiet = [sys.executable, "-m", "dask"], ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with contextlib.ExitStack() as stack:

        def start(name, *arguments):
            return stack.enter_context(running([*dask, *arguments, *quiet], folder / f"{name}.log", cwd=folder))

        scheduler = start("scheduler", "scheduler", "--host", address)
        options = [address, "--host", "127.0.0.1", "--no-nanny", "--local-directory", folder]
        options += ["--nthreads", str(threads)]
        processes = {name: start(name, "worker", *options, "--name", name) for name in workers}
        client = stack.enter_context(Client(address, timeout=60, set_as_default=False))
        client.wait_for_workers(len(workers), timeout=60)
        yield Cluster(address, client, scheduler, processes)


def busy_workers(client):
    """The names of the workers on which a task of ours is running."""

    def name_if_busy(dask_worker):
        import threading

        return any(thread.name == "weightcast-report" for thread in threading.enumerate()) and dask_worker.name

    return set(filter(None, client.run(name_if_busy).values()))


class OpeningCounter(logging.Handler):
    """Counts the sources that a worker's process opens, which is once for each plan."""

    count = 0

    @classmethod
    def install(cls):
        logger = logging.getLogger("weightcast")
        logger.setLevel(logging.INFO)
        logger.addHandler(cls())

    @classmethod
    def total(cls):
        return cls.count

    def emit(self, record):
        OpeningCounter.count += record.getMessage().startswith("Opened")


def open_files(below, process="self"):
    """The files at or below this path for which a process holds a descriptor."""
    paths = [os.path.realpath(f"/proc/{process}/fd/{each}") for each in os.listdir(f"/proc/{process}/fd")]
    return [path for path in paths if path.startswith(str(below))]
