"""Makes a forecast's requests ahead of the pipeline, and serves the pipeline's reads from the answers.

`forecast` lists the ranges that will be read, and `requests` merges and cuts those. Only speed depends on them: a read
that was not foreseen is fetched when it is made. A local conversion imports none of the three modules.

Memory holds the answers that nobody has read yet, up to one budget, and those that are being read or will be read
again, up to another. The first budget makes the requests wait. The second moves what was used least recently to disk.
A reader never waits for room: if its request has not been made, it makes that itself.
"""

import os
import tempfile
import threading
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from operator import attrgetter
from typing import IO

from weightcast.common import stopping
from weightcast.common.stopping import Threads
from weightcast.engine.forecast import forecast
from weightcast.engine.remote import RemoteSource
from weightcast.engine.requests import LARGEST_REQUEST, Request, Requests
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.io.scratch_folder import default_scratch_folder

_MOST_REQUESTS = 32
_AHEAD_BYTES = 64 << 20
_IN_USE_BYTES = 32 << 20
_LONE_READ_BYTES = 256 << 10


class _PerThread(threading.local):
    fetcher: "Fetcher | None" = None


_current = _PerThread()
# A child has none of the threads that would answer its reads.
os.register_at_fork(after_in_child=lambda: setattr(_current, "fetcher", None))


def current() -> "Fetcher | None":
    """The fetcher of the run that this thread works for."""
    return _current.fetcher


class _Answer:
    """What came of a request. It has no data once that has gone to the disk."""

    __slots__ = ("arrived", "data", "error")

    def __init__(self) -> None:
        self.arrived = stopping.Latch()
        self.data: memoryview | None = None
        self.error: BaseException | None = None


class Fetcher:
    """Fetches for several runs of the pipeline, which must come in this order. Its owner closes it."""

    def __init__(self, runs: Sequence[Sequence[Tensor]], disk: "DiskCache", verify: bool, shares_buffers: bool) -> None:
        self._runs = deque(runs)
        self._requests = Requests(forecast(runs, verify, shares_buffers))
        self._disk = disk
        sizes = [tensor.nbytes for run in runs for tensor in run]
        self._output_from = list(accumulate(reversed(sizes), initial=0))[::-1]
        self._tensor = 0
        self._numbers: dict[int, int] = {}
        self._changed = threading.Condition()
        self._unrequested = deque(self._requests.in_order)
        self._by_last_use = deque(sorted(self._requests.in_order, key=attrgetter("last_tensor")))
        self._answers: dict[Request, _Answer] = {}
        self._ahead: set[Request] = set()
        self._in_use: OrderedDict[Request, None] = OrderedDict()
        self._ahead_bytes = self._in_use_bytes = 0
        self._threads = Threads()

    def start(self) -> None:
        requests = self._requests.in_order
        if len(requests) == 1 and requests[0].size <= _LONE_READ_BYTES:
            # A program that reads small tensors one by one is better served by the cache, which fetches neighbours too.
            self._drop(requests[0])
            return
        for _ in range(min(_MOST_REQUESTS, len(requests))):
            self._threads.start(self._fetch_ahead)

    def close(self) -> None:
        with self._changed:
            self._threads.is_closed = True
            self._changed.notify_all()
        self._threads.close()
        self._answers.clear()
        self._disk.close()

    def expects(self, tensors: Sequence[Tensor]) -> bool:
        """Whether these are the tensors of the next run. Each Writer makes its own, so only their looks can tell."""
        looks = attrgetter("name", "nbytes")
        return bool(self._runs) and list(map(looks, self._runs[0])) == list(map(looks, tensors))

    @contextmanager
    def serving(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Within the block, this thread's reads are those of the next run."""
        self._runs.popleft()
        self._numbers = {id(tensor): number for number, tensor in enumerate(tensors, self._tensor)}
        end = self._tensor + len(tensors)
        earlier, _current.fetcher = _current.fetcher, self
        try:
            yield
        finally:
            _current.fetcher = earlier
        self._advance(end)

    def join(self) -> None:
        """Make this new thread one of the run's workers."""
        _current.fetcher = self

    def reached(self, tensor: Tensor) -> None:
        """Every tensor before this one has been read."""
        self._advance(self._numbers.get(id(tensor), 0))

    def unplanned_until(self, source: RemoteSource, start: int, stop: int) -> int:
        """The first of these bytes that a request covers, or `stop` if there is none."""
        request = next((each for each in self._requests.overlapping(source, start, stop) if each.unread > 0), None)
        return stop if request is None else max(start, request.start)

    def read_into(self, out: memoryview, source: RemoteSource, offset: int) -> int:
        """Fill the start of `out` from the request that covers `offset`. Return the bytes filled, which may be none."""
        request = next(self._requests.overlapping(source, offset, offset + 1), None)
        if request is None or (answer := self._answer_for(request)) is None:
            return 0
        out, within, data = out[: request.stop - offset], offset - request.start, answer.data
        if data is not None:
            out[:] = data[within : within + len(out)]
        elif not self._disk.read_into(out, request, within):
            with self._changed:
                self._drop(request)
            return 0
        self._count_read(request, len(out))
        return len(out)

    def _answer_for(self, request: Request) -> _Answer | None:
        with self._changed:
            if request.unread <= 0:
                return None
            is_new = request not in self._answers
            answer = self._answers[request] = self._answers.get(request) or _Answer()
        if is_new:
            self._download(request, answer)
        stopping.wait_for(answer.arrived.wait)
        if answer.error:
            raise answer.error
        return answer

    def _download(self, request: Request, answer: _Answer) -> None:
        try:
            answer.data = request.source.download(request.start, request.stop)
        except BaseException as error:
            # Whoever needs these bytes raises this. The run ends there, so later requests would be fetched in vain.
            answer.error = error
            with self._changed:
                self._unrequested.clear()
        finally:
            answer.arrived.set()

    def _fetch_ahead(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._threads.is_closed or self._has_work())
                if self._threads.is_closed:
                    return
                request = self._unrequested.popleft()
                answer = self._answers[request] = _Answer()
                self._ahead.add(request)
                self._ahead_bytes += request.size
                # There may be room for the next request too.
                self._changed.notify()
            self._download(request, answer)
            # An idle thread must not keep the bytes alive.
            del answer

    def _has_work(self) -> bool:
        waiting = self._unrequested
        while waiting and (waiting[0].unread <= 0 or waiting[0] in self._answers):
            waiting.popleft()
        return bool(waiting) and self._ahead_bytes + waiting[0].size <= _AHEAD_BYTES

    def _count_read(self, request: Request, count: int) -> None:
        with self._changed:
            request.unread -= count
            answer = self._answers.get(request)
            if request.unread <= 0:
                self._drop(request)
            elif answer is not None and answer.data is not None:
                self._leave_memory(request)
                self._in_use[request] = None
                self._in_use_bytes += request.size
            while self._in_use_bytes > _IN_USE_BYTES:
                self._move_to_disk(next(iter(self._in_use)))

    def _move_to_disk(self, request: Request) -> None:
        self._leave_memory(request)
        answer = self._answers[request]
        if answer.data is None or not self._disk.put(request, answer.data, self._output_from[self._tensor]):
            # Its later reads are then fetched as if they had not been foreseen.
            self._drop(request)
        answer.data = None

    def _advance(self, tensor: int) -> None:
        with self._changed:
            self._tensor = max(self._tensor, tensor)
            while self._by_last_use and self._by_last_use[0].last_tensor < self._tensor:
                self._drop(self._by_last_use.popleft())

    def _drop(self, request: Request) -> None:
        request.unread = 0
        self._leave_memory(request)
        self._answers.pop(request, None)
        self._disk.remove(request)

    def _leave_memory(self, request: Request) -> None:
        """Take the answer out of the budget that counts it."""
        if request in self._ahead:
            self._ahead.remove(request)
            self._ahead_bytes -= request.size
            self._changed.notify()
        elif request in self._in_use:
            del self._in_use[request]
            self._in_use_bytes -= request.size


class DiskCache:
    """A temporary file for the answers that will be read again, once memory has no room for them.

    A quantized weight is such a case: its scales and its codes lie far apart in the output, and both are made from it.
    This only saves a second download. So where the disk is short of space, or fails, an answer is simply not kept.
    """

    def __init__(self, folder: str | None, output_folder: str | None) -> None:
        """`output_folder` is where the output is written, if that is local."""
        self._folder = folder
        self._output_folder = output_folder
        self._file: IO[bytes] | None = None
        self._lock = threading.RLock()
        # Each answer has a slot that the largest would fit. What it leaves empty is a hole, and takes no space.
        self._slots: dict[Request, int] = {}
        self._free_slots: list[int] = []
        self._held_bytes = 0

    def put(self, request: Request, data: memoryview, output_bytes: int) -> bool:
        """Return whether the answer was kept. `output_bytes` are still to be written, and must find room too."""
        with self._lock:
            slot = self._free_slots[-1] if self._free_slots else len(self._slots) * LARGEST_REQUEST
            try:
                if self._file is None:
                    self._file = tempfile.TemporaryFile(dir=self._folder or default_scratch_folder())  # noqa: SIM115
                descriptor = self._file.fileno()
                if not self._has_room(descriptor, output_bytes) or os.pwrite(descriptor, data, slot) < len(data):
                    return False
            except OSError:
                return False
            del self._free_slots[-1:]
            self._slots[request] = slot
            self._held_bytes += request.size
            return True

    def read_into(self, out: memoryview, request: Request, offset: int) -> bool:
        """Return whether the answer is here. `offset` counts from its start."""
        with self._lock:
            if self._file is None or request not in self._slots:
                return False
            try:
                return os.preadv(self._file.fileno(), (out,), self._slots[request] + offset) == len(out)
            except OSError:
                return False

    def remove(self, request: Request) -> None:
        with self._lock:
            if request in self._slots:
                self._free_slots.append(self._slots.pop(request))
                self._held_bytes -= request.size
                if not self._slots:
                    self.close()

    def close(self) -> None:
        """Give the space back. The cache can be used again."""
        with self._lock:
            if self._file is not None:
                self._file.close()
            self._file, self._slots, self._free_slots, self._held_bytes = None, {}, [], 0

    def _has_room(self, descriptor: int, output_bytes: int) -> bool:
        """This takes no more than half of the space that the output will leave."""
        disk = os.fstatvfs(descriptor)
        free = disk.f_bavail * disk.f_frsize
        if self._output_folder is not None and os.stat(self._output_folder).st_dev == os.fstat(descriptor).st_dev:
            free -= output_bytes
        return self._held_bytes + LARGEST_REQUEST <= free
