"""Where tasks run: local processes, a Dask cluster, or the caller's own executor."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing, contextmanager

from weightcast.batches.processes import Processes
from weightcast.batches.tasks import Outcome, Task, run_task
from weightcast.common.extras import require
from weightcast.engine.pipeline import default_threads
from weightcast.formats.common.errors import FileAccessError

Submit = Callable[[Task], Future[Outcome]]

# Beyond this, jobs on one machine mostly wait for its disk.
_MOST_DEFAULT_WORKERS = 4
_CONNECT_SECONDS = 15


@contextmanager
def on_local_processes(workers: int | None, task_count: int) -> Iterator[Submit]:
    workers = min(workers or min(default_threads(), _MOST_DEFAULT_WORKERS), task_count)
    share = {"threads": max(1, default_threads() // workers)}
    with closing(Processes()) as processes, ThreadPoolExecutor(workers, "weightcast-batch") as pool:
        try:
            yield lambda task: pool.submit(
                processes.run, task._replace(job=task.job._replace(options=share | task.job.options))
            )
        finally:
            processes.stop()


@contextmanager
def on_executor(executor: Executor) -> Iterator[Submit]:
    # Only threads can be told to stop a job that has begun.
    stop = threading.Event() if isinstance(executor, ThreadPoolExecutor) else None
    try:
        yield lambda task: executor.submit(run_task, task, stop)
    finally:
        if stop:
            stop.set()


@contextmanager
def on_dask(address: str) -> Iterator[Submit]:
    require("cluster", "distributed")
    from distributed import Client

    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        remedy = "Check the address, as in tcp://host:8786, and that the scheduler is running."
        raise FileAccessError(f"can't reach the Dask scheduler: {error}", remedy) from None
    with client, on_executor(client.get_executor(pure=False, retries=1)) as submit:
        yield submit
