"""The pipeline: parallel workers and an ordered commit.

A worker takes the next unit of work, fills its own buffers (read, check, gather, cast, compress), and hands the unit
in to be committed: the steps that need order, such as hashing and writing, run after those of the unit before it. So at
most two units per worker are in flight, and the first fault in the data is the one reported, whatever the threads.
A unit of many tiny pieces is done while the other workers wait, for the reason that `TinyUnitTimer` gives.

Heavy work, such as quantizing, gets every core, as far as the commit keeps up. Light work, such as a cast, gets few.
A run has one commit, so several files are written by runs side by side, which share the workers.
"""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from weightcast.common import stopping
from weightcast.common.options import NUMBER, PATH, SIZE, from_keywords, option
from weightcast.common.stopping import Threads, cancellable, side_by_side, when
from weightcast.engine import machine
from weightcast.engine.consumers import Filling
from weightcast.engine.remote import OPEN_SOURCES
from weightcast.engine.units import CommitOrder, Piece, TinyUnitTimer, WorkerMemory, is_heavy, units
from weightcast.formats.common.errors import CancelledError, Error, explaining_shortages
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.core.writer import Consumer
from weightcast.formats.io.byte_source import ByteSource
from weightcast.formats.streaming.cursor import POLL_SECONDS, Work
from weightcast.formats.streaming.findings import Findings
from weightcast.formats.streaming.read_pass import DEFAULT_CHUNK_BYTES, Follower, ReadPass, Scratch
from weightcast.formats.streaming.storage import Storage

if TYPE_CHECKING:
    from weightcast.engine.fetcher import Fetcher

Progress = Callable[[int, int], object]

_MOST_LIGHT_THREADS = 8
_MOST_THREADS = 256
# The chunks that the memory budget allows each worker.
_LIGHT_WORKER_CHUNKS, _HEAVY_WORKER_CHUNKS = 8, 32
# With fewer threads than this, a commit keeps up, and further files would only scatter the disk's work.
_THREADS_OF_A_FILE = 4
_MOST_FILES = 8
_LARGEST_CHUNK = 1 << 30
# A worker waits for the commit of a larger unit, since beginning another would double its memory for little gain.
_LARGEST_UNIT_TO_LEAVE = 4 << 20
# All workers together leave at most this much. With many of them, a core has work even while some sleep.
_MOST_BYTES_TO_LEAVE = _MOST_LIGHT_THREADS * _LARGEST_UNIT_TO_LEAVE
# Heavy units are larger, and their workers have the room to leave one.
_LARGEST_HEAVY_UNIT_TO_LEAVE = 14 << 20


@dataclass(frozen=True, eq=False)
class Tuning:
    """The options that change how the pipeline works, but never what it gives."""

    threads: int | None = option(
        NUMBER, "N", "Worker threads.  [default: one a core, and up to 8 for a copy or cast]", changes_output=False
    )
    chunk_bytes: int | None = option(
        SIZE, "SIZE", "How much a worker takes at a time.  [default: 1MiB]", changes_output=False
    )
    scratch_dir: str | None = option(
        PATH, "FOLDER", "Where to spill data that must be read more than once.", changes_output=False
    )


class Pipeline:
    """The settings and the progress of one command, which may take several runs."""

    def __init__(
        self,
        tuning: Tuning,
        progress: Progress | None = None,
        cancel: threading.Event | None = None,
        verify: bool = True,
    ) -> None:
        self.chunk_bytes = min(tuning.chunk_bytes or DEFAULT_CHUNK_BYTES, _LARGEST_CHUNK)
        light, heavy = (
            machine.usable_workers(n * self.chunk_bytes) for n in (_LIGHT_WORKER_CHUNKS, _HEAVY_WORKER_CHUNKS)
        )
        self.threads = min(tuning.threads or min(light, _MOST_LIGHT_THREADS), _MOST_THREADS)
        self.heavy_threads = min(tuning.threads or heavy, _MOST_THREADS)
        self.chooses_threads = not tuning.threads
        # How many runs share the threads just now.
        self.runs_at_once = 1
        self.scratch_dir = tuning.scratch_dir
        # Whether other processes read the rest of each flat buffer, which then must not be fetched for its checksum.
        self.shares_buffers = False
        # As `ReadPass.follow`, for every run.
        self.follow: Callable[[ByteSource], Follower | None] | None = None
        # Each worker calls these before it takes a unit. They do the work that a commit has put off.
        self.between_units: list[Callable[[], None]] = []
        # With a list here, each run leaves its workers' memory for the next, which then causes no page faults.
        self.spare_memory: list[WorkerMemory] | None = None
        self._progress = progress
        self._cancel = cancel
        self._verify = verify
        self._done = self._total = 0
        # Only runs side by side need a lock. A pipeline that outlives a fork must have none.
        self._counting: AbstractContextManager[object] = nullcontext()
        self._fetcher: Fetcher | None = None

    @classmethod
    def of(cls, **keywords: Any) -> "Pipeline":
        """From a public function's arguments: the tuning options, `progress` and `cancel`. Others are ignored."""
        return cls(from_keywords(Tuning, keywords), keywords.get("progress"), keywords.get("cancel"))

    def expect(self, total: int) -> None:
        """Announce how many bytes all the runs will deliver."""
        self._total = total
        self.advance(0)

    def advance(self, count: int) -> None:
        with self._counting:
            self._done += count
            if self._progress:
                self._progress(self._done, self._total)
        if self._cancel is not None and self._cancel.is_set():
            raise CancelledError("cancelled")

    def run(self, tensors: Iterable[Tensor], consumer: Consumer, scratch: Scratch | None = None) -> Findings:
        """Deliver the tensors' bytes to the consumer. Runs that are given one `scratch` spill a storage only once."""
        if scratch is None:
            with closing(Scratch(self.scratch_dir)) as own:
                return self.run(tensors, consumer, own)
        heavy = consumer.is_heavy or (isinstance(tensors, Sequence) and any(map(is_heavy, tensors)))
        threads = self.heavy_threads if heavy else self.threads
        read_pass = ReadPass(self.chunk_bytes, threads, scratch, self._cancel, self._verify)
        read_pass.follow = self.follow
        # This leaves out the run's own stop, which would hide the fault that caused it.
        read_pass.ensure_wanted = stopping.inheriting(stopping.check)
        with explaining_shortages():
            if OPEN_SOURCES:
                tensors = list(tensors)
                with self._fetcher_for(tensors) as fetcher, fetcher.serving(tensors), cancellable(self._cancel):
                    _Run(self, read_pass, tensors, consumer, fetcher, threads, heavy).finish()
            else:
                _Run(self, read_pass, tensors, consumer, None, threads, heavy).finish()
        read_pass.finish()
        return read_pass.findings

    def files_at_once(self, tensors: Iterable[Tensor], *, compresses: bool) -> int:
        """How many files to write at once, if they have these tensors in all."""
        has_more = self.heavy_threads > self.threads and (compresses or any(map(is_heavy, tensors)))
        threads = self.heavy_threads if has_more else self.threads
        return max(1, min(threads // _THREADS_OF_A_FILE, _MOST_FILES, machine.usable_files()))

    def side_by_side(self, tasks: Sequence[Callable[[], object]], at_once: int) -> None:
        """Call functions that make runs, several at a time. The error is the one that they would give in turn."""
        unfinished = len(tasks)

        def call(task: Callable[[], object]) -> None:
            nonlocal unfinished
            task()
            with self._counting:
                unfinished -= 1
                self.runs_at_once = max(1, min(at_once, unfinished))

        self._counting, self.runs_at_once = threading.Lock(), min(at_once, unfinished)
        side_by_side(call, tasks, at_once)

    @contextmanager
    def fetching(
        self, runs: Sequence[Sequence[Tensor]], scratch_dir: str | None, output_dir: str | None = None
    ) -> Iterator["Fetcher"]:
        """Within the block, fetch the remote data of these runs ahead. `output_dir` is a local destination's folder."""
        from weightcast.engine.fetcher import DiskCache, Fetcher

        earlier = self._fetcher
        with (
            cancellable(self._cancel),
            closing(Fetcher(runs, DiskCache(scratch_dir, output_dir), self._verify, self.shares_buffers)) as fetcher,
        ):
            self._fetcher = fetcher
            try:
                fetcher.start()
                yield fetcher
            finally:
                self._fetcher = earlier

    def _fetcher_for(self, tensors: Sequence[Tensor]) -> AbstractContextManager["Fetcher"]:
        if self._fetcher is not None and self._fetcher.expects(tensors):
            return nullcontext(self._fetcher)
        return self.fetching([tensors], self.scratch_dir)


def load_remote_indexes(tensors: Iterable[Tensor]) -> None:
    """Call this before `find_storages` on many tensors, which could otherwise make one request after another."""
    if OPEN_SOURCES:
        from weightcast.engine.forecast import load_deferred

        load_deferred(tensors)


def storages_behind(tensors: Sequence[Tensor]) -> list[Storage]:
    """Each storage that the tensors read, once. Equal tensors give them in the same order."""
    load_remote_indexes(tensors)
    return list(dict.fromkeys(storage for tensor in tensors for storage in tensor.values.find_storages()))


class _Run:
    """The workers of one run, and the order in which they commit."""

    def __init__(
        self,
        pipeline: Pipeline,
        read_pass: ReadPass,
        tensors: Iterable[Tensor],
        consumer: Consumer,
        fetcher: "Fetcher | None",
        threads: int,
        heavy: bool,
    ) -> None:
        self._pipeline = pipeline
        self._threads = threads
        self._may_take_fewer = pipeline.chooses_threads and not heavy
        self._is_out_of_threads = False
        self._fetcher = fetcher
        self._read_pass = read_pass
        self._units = units(tensors, consumer, read_pass)
        self._dispatch = threading.Lock()
        self._timer = TinyUnitTimer()
        self._numbers = itertools.count()
        self._order = CommitOrder()
        # A lone worker is never early, and the fetcher counts on one unit for each worker.
        self._leaves_units = threads > 1 and not fetcher
        largest = (
            _LARGEST_HEAVY_UNIT_TO_LEAVE if heavy else min(_LARGEST_UNIT_TO_LEAVE, _MOST_BYTES_TO_LEAVE // threads)
        )
        self._unit_bytes = largest if self._leaves_units else 0
        self._memories: list[WorkerMemory] = []
        self._committing: Tensor | None = None
        self._is_ending = stopping.Latch()
        self._error: BaseException | None = None

    def finish(self) -> None:
        memory = self._find_memory()
        # The first unit is often the only one, and then needs no threads. Nor do units of quick, tiny pieces.
        while (more := self._do_unit(memory)) and (self._threads == 1 or self._timer.is_enough):
            stopping.check()
        if more and not self._read_pass.stopped:
            self._run_workers(memory)
        if self._error:
            raise self._error
        if (spare := self._pipeline.spare_memory) is not None:
            spare += self._memories
            del spare[self._threads :]

    def _find_memory(self) -> WorkerMemory:
        try:
            memory = (self._pipeline.spare_memory or []).pop()
        except IndexError:
            memory = WorkerMemory(self._unit_bytes)
        self._memories.append(memory)
        return memory

    def _run_workers(self, memory: WorkerMemory) -> None:
        with closing(Threads()) as workers, when(lambda: self._read_pass.stopped):
            try:
                if not self._start_worker(workers, memory):
                    self._work(memory)
                while not self._is_ending.is_set():
                    if self._wants_worker():
                        self._start_worker(workers, self._find_memory())
                    elif not self._is_ending.wait(POLL_SECONDS):
                        self._read_pass.ensure_wanted()
                workers.wait()
            finally:
                self._read_pass.stopped = True

    def _wants_worker(self) -> bool:
        pipeline, count = self._pipeline, len(self._memories)
        most = min(self._threads, self._read_pass.useful_threads) if self._may_take_fewer else self._threads
        # The share grows as the runs beside this one end.
        if self._is_out_of_threads or count >= most // pipeline.runs_at_once:
            return False
        # Once the commit has no time to spare, further workers would only wait for it, each with its memory.
        return count < pipeline.threads or not self._order.is_busy

    def _start_worker(self, workers: Threads, memory: WorkerMemory) -> bool:
        """Return whether the system had a thread to spare."""
        try:
            workers.start(partial(self._work, memory), is_needed=True)
        except RuntimeError:
            # A container may allow fewer threads than it has cores, and the default must work there too.
            if not self._pipeline.chooses_threads:
                raise
            self._is_out_of_threads = True
        return not self._is_out_of_threads

    def _work(self, memory: WorkerMemory) -> None:
        try:
            if self._fetcher:
                self._fetcher.join()
            while not self._read_pass.stopped and self._do_unit(memory):
                stopping.check()
        except BaseException as error:
            self._fail(error)
        finally:
            self._is_ending.set()

    def _do_unit(self, memory: WorkerMemory) -> bool:
        """Return whether there is more to do."""
        for task in self._pipeline.between_units:
            task()
        slot = memory.take()
        with self._dispatch:
            if self._read_pass.stopped:
                return False
            unit, more = next(self._units, ([], False))
            number = next(self._numbers)
            if self._timer.suits(len(unit)):
                started = time.perf_counter()
                failure = self._produce(unit, slot.work)
                self._timer.took(len(unit), time.perf_counter() - started)
                self._order.hand_in(number, partial(self._commit, unit, slot.work, failure), slot)
                slot.wait_until_free()
                return more
        failure = self._produce(unit, slot.work)
        # This is asked first, because the commit clears the unit's memory.
        may_go_on = self._leaves_units and not slot.overflows
        self._order.hand_in(number, partial(self._commit, unit, slot.work, failure), slot)
        if not may_go_on:
            slot.wait_until_free()
        return more

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._read_pass.stopped = True

    def _produce(self, unit: list[Piece], work: Work) -> BaseException | None:
        # This is `work.defer` without its cost, which counts where tensors are tiny.
        defer = work.deferred.append
        try:
            for tensor, cursor, start, length, total, consumer in unit:
                defer((self._note, (tensor,)))
                out = consumer.room(tensor, start, length) if type(consumer) is Filling else work.borrow(length)
                cursor.fill(out, start, work)
                if consumer is None:
                    continue
                if start == 0:
                    defer((consumer.begin, (tensor,)))
                if frame_bytes := consumer.frame_bytes(tensor):
                    for offset in range(0, length, frame_bytes):
                        frame = out[offset : offset + frame_bytes]
                        defer((consumer.write, (tensor, frame, consumer.prepare(tensor, frame, work))))
                elif length:
                    defer((consumer.write, (tensor, out, consumer.prepare(tensor, out, work))))
                if start + length == total:
                    defer((consumer.end, (tensor,)))
        except BaseException as error:
            return error
        return None

    def _commit(self, unit: list[Piece], work: Work, failure: BaseException | None) -> None:
        if self._read_pass.stopped:
            return
        try:
            work.commit()
            if failure:
                raise failure
            self._committing = None
            if unit:
                if self._fetcher:
                    self._fetcher.reached(unit[-1][0])
                self._pipeline.advance(sum([length for _, _, _, length, _, taker in unit if taker is not None]))
        except BaseException as error:
            if isinstance(error, Error) and not isinstance(error, CancelledError) and self._committing is not None:
                error.at(tensor=self._committing.name or None)
            self._fail(error)

    def _note(self, tensor: Tensor) -> None:
        self._committing = tensor
