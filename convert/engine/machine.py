"""The cores and the memory that a command may use, and how many workers follow from them.

A container sees all the cores and all the memory of its host, and only its control group tells what it is allowed.
Tasks that run side by side on one machine, as a batch's do, each take an equal share.
"""

import math
import os
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache

from weightcast.formats.io.local_file import descriptor_limit

# The workers together get this share of the memory, up to a bound. The rest is for the plan and the system's cache.
_MEMORY_SHARE = 1 / 4
_LARGEST_BUDGET = 4 << 30
# `ulimit -v` also counts what a thread's stack and heap only reserve.
_ADDRESSES_FOR_A_BYTE = 4
# A worker may open an input for each read. A file that is being written has its scratch files beside it.
_DESCRIPTORS_OF_A_WORKER = 4
_DESCRIPTORS_OF_A_FILE = 128
_OWN_GROUPS, _ALL_GROUPS = "/proc/self/cgroup", "/sys/fs/cgroup"

_tasks = ContextVar("tasks", default=1)


@contextmanager
def shared_among(tasks: int) -> Iterator[None]:
    """Within the block, this thread runs one of so many tasks on this machine."""
    token = _tasks.set(tasks)
    try:
        yield
    finally:
        _tasks.reset(token)


def usable_cores() -> int:
    """A task's share is rounded up, since an idle core costs more than a spare thread does."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, _cpu_quota()) / _tasks.get())


def usable_workers(bytes_each: int) -> int:
    """One for each core, as far as the memory and the descriptors reach."""
    addresses = resource.getrlimit(resource.RLIMIT_AS)[0]
    memory = _memory() if addresses == resource.RLIM_INFINITY else min(_memory(), addresses / _ADDRESSES_FOR_A_BYTE)
    budget = min(memory * _MEMORY_SHARE / _tasks.get(), _LARGEST_BUDGET)
    return max(1, int(min(usable_cores(), budget / bytes_each, descriptor_limit() / _DESCRIPTORS_OF_A_WORKER)))


def usable_files() -> int:
    """How many files the descriptors allow to be written at once."""
    return max(1, descriptor_limit() // _DESCRIPTORS_OF_A_FILE)


@cache
def _cpu_quota() -> float:
    settings = (*_settings("", 2, "cpu.max"), *_settings("cpu", 2, "cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return min((quota / period for quota, period in settings), default=math.inf)


@cache
def _memory() -> int:
    settings = (
        *_settings("", 1, "memory.max"),
        *_settings("", 1, "memory.high"),
        *_settings("memory", 1, "memory.limit_in_bytes"),
    )
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(limit for (limit,) in settings)])


def _settings(controller: str, count: int, *files: str) -> Iterator[list[int]]:
    """The `count` numbers in these files, for each group that sets them, from the process's own up to the root.

    The second version of control groups names no controller. A container may see its own group as the root.
    """
    for line in _text(_OWN_GROUPS).splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controller in controllers.split(","):
            names = path.rstrip("/").split("/")
            for depth in range(len(names)):
                folder = os.path.join(_ALL_GROUPS, controller, *names[: depth + 1])
                words = [word for file in files for word in _text(os.path.join(folder, file)).split()]
                # No limit is spelled "max" or "-1".
                if len(words) == count and all(re.fullmatch("[1-9][0-9]{0,19}", word) for word in words):
                    yield list(map(int, words))


def _text(path: str) -> str:
    with suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.read())
    return ""
