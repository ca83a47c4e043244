"""Heavy work takes every core that it may, and several files are written at once, with no change to any result."""

import os
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

import weightcast
from support import flip_bit, listing, normal
from support import torch_files as pt
from support.language_models import save_language_model
from weightcast.common import stopping
from weightcast.engine import machine
from weightcast.engine.pipeline import Pipeline
from weightcast.execution.publish import Staging
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.core.writer import Consumer
from weightcast.formats.io.byte_source import MemorySource
from weightcast.formats.io.local_file import FileSource
from weightcast.formats.ops.passthrough import Spilled
from weightcast.formats.ops.quantization.findings import Distortion
from weightcast.formats.streaming.storage import Storage

GIB = 1 << 30
ARRAYS = {f"w{number}": normal(2000, seed=number) for number in range(12)}
# Each of those arrays is then a shard, and eight units.
SHARDED = {"max_shard_size": "9kB", "chunk_bytes": 1000, "fsync": False}


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A machine with 64 cores and 64 GiB. Call this with the process's control groups, and their files."""

    def confine(groups="", files=None):
        (tmp_path / "own").write_text(groups)
        for name, text in (files or {}).items():
            (path := tmp_path / "groups" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text + "\n")
        machine._cpu_quota.cache_clear()
        machine._memory.cache_clear()

    sysconf, getrlimit = os.sysconf, resource.getrlimit
    pages, limits = 64 * GIB // sysconf("SC_PAGE_SIZE"), {resource.RLIMIT_NOFILE: (1024, 1024)}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(os, "sysconf", lambda name: pages if name == "SC_PHYS_PAGES" else sysconf(name))
    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits.get(kind) or getrlimit(kind))
    monkeypatch.setattr(machine, "_OWN_GROUPS", str(tmp_path / "own"))
    monkeypatch.setattr(machine, "_ALL_GROUPS", str(tmp_path / "groups"))
    confine()
    yield confine
    confine()


@pytest.mark.parametrize(
    ("groups", "files", "light", "heavy"),
    [
        ("", {}, 8, 64),
        ("0::/\n", {"cpu.max": "max 100000", "memory.max": "max"}, 8, 64),
        ("0::/\n", {"cpu.max": "250000 100000"}, 3, 3),
        ("0::/pod/job\n", {"pod/cpu.max": "2000000 100000", "pod/job/cpu.max": "max 100000"}, 8, 20),
        ("0::/job\n", {"job/memory.max": str(2 * GIB)}, 8, 16),
        ("0::/\n", {"memory.high": str(GIB // 16)}, 2, 1),
        # A container of the first version sees its own group as the root, under the name that the host has for it.
        ("3:cpu,cpuacct:/docker/1\n", {"cpu/cpu.cfs_quota_us": "1200000", "cpu/cpu.cfs_period_us": "100000"}, 8, 12),
        ("3:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8, 64),
        ("4:memory:/job\n", {"memory/job/memory.limit_in_bytes": str(4 * GIB)}, 8, 32),
    ],
)
def test_the_default_threads_follow_a_containers_limits(host, groups, files, light, heavy):
    host(groups, files)
    pipeline = Pipeline.of()
    assert (pipeline.threads, pipeline.heavy_threads) == (light, heavy)


def test_larger_chunks_get_fewer_threads(host):
    assert Pipeline.of(chunk_bytes="16MiB").heavy_threads == 8


class Meeting(Consumer):
    """Each worker waits with its first unit until there are as many as expected."""

    def __init__(self, expected, is_heavy):
        self.is_heavy, self.workers, self._all = is_heavy, set(), threading.Barrier(expected, timeout=30)

    def prepare(self, tensor, data, work):
        worker = threading.current_thread()
        if worker is not threading.main_thread() and worker not in self.workers:
            self.workers.add(worker)
            self._all.wait()


def run_units(consumer):
    tensor = Tensor.of_bytes("t", Storage(MemorySource(bytes(300_000), "zeros"), 0, 300_000))
    Pipeline.of(chunk_bytes=1000).run([tensor], consumer)
    return consumer


@pytest.mark.parametrize(("is_heavy", "workers"), [(False, 8), (True, 64)])
def test_only_heavy_work_gets_every_core(host, is_heavy, workers):
    assert len(run_units(Meeting(workers, is_heavy)).workers) == workers


def allow_threads(monkeypatch, count):
    start, before = threading.Thread.start, threading.active_count()

    def start_few(thread):
        if threading.active_count() >= before + count:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_few)


def test_heavy_work_makes_do_with_the_threads_that_the_system_allows(host, monkeypatch):
    allow_threads(monkeypatch, 10)
    assert len(run_units(Meeting(10, True)).workers) == 10


def test_workers_that_would_only_wait_for_the_commit_are_not_started(host):
    class SlowDisk(Consumer):
        is_heavy, most_threads = True, 0

        def write(self, tensor, data, prepared):
            if not self.most_threads and threading.current_thread() is not threading.main_thread():
                time.sleep(0.2)
                self.most_threads = threading.active_count()

    before = threading.active_count()
    assert run_units(SlowDisk()).most_threads - before <= 16


@pytest.fixture
def threads_of_runs(monkeypatch):
    """The most threads that each run was allowed."""
    from weightcast.engine import pipeline

    seen, make = [], pipeline.ReadPass
    monkeypatch.setattr(pipeline, "ReadPass", lambda *given: seen.append(given[1]) or make(*given))
    return seen


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_language_model(tmp_path_factory.mktemp("cores") / "model", intermediate_size=1024)


@pytest.mark.parametrize(
    ("name", "options", "threads"),
    [
        ("out", {"dtype": "float16"}, 8),
        ("out", {"quantize": "fp8_dynamic"}, 64),
        ("out.gguf", {"quantize": "q8_0"}, 64),
        ("out.zt", {"compress": "zstd"}, 64),
    ],
)
def test_quantizing_and_compressing_are_heavy(host, threads_of_runs, model, tmp_path, name, options, threads):
    weightcast.convert(model, tmp_path / name, fsync=False, **options)
    assert max(threads_of_runs) == threads


def test_a_delta_gets_no_more_workers_than_there_are_cores(host, source, tmp_path, monkeypatch):
    host("0::/\n", {"cpu.max": "200000 100000"})
    changed = pt.save(tmp_path / "new.pt", pt.tensors({name: array * 2 for name, array in ARRAYS.items()}))
    weightcast.convert(changed, tmp_path / "delta.zt", delta_from=source)
    counts, before, read_into = [], threading.active_count(), FileSource.read_into

    def read_slowly(*arguments):
        time.sleep(0.002)
        counts.append(threading.active_count() - before)
        read_into(*arguments)

    monkeypatch.setattr(FileSource, "read_into", read_slowly)
    weightcast.convert(tmp_path / "delta.zt", tmp_path / "out", base=source, chunk_bytes=1000)
    assert max(counts) <= 2


def test_tasks_share_the_cores(host, threads_of_runs, model, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        weightcast.convert(model, tmp_path / "out", quantize="fp8_dynamic", max_shard_size="200kB", executor=pool)
    assert max(threads_of_runs) == 32


def files_in(folder):
    return {name: (folder / name).read_bytes() for name in listing(folder)}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("out", {"quantize": "nvfp4a16", "verify": True, "checksums": True}),
        ("out", {"quantize": "4bit", "runtime": "mlx"}),
        ("out.gguf", {"quantize": "q4_0"}),
    ],
)
def test_the_files_and_the_report_do_not_depend_on_the_threads(model, tmp_path, name, options):
    def convert(threads):
        (folder := tmp_path / str(threads)).mkdir()
        tuning = {"threads": threads, "chunk_bytes": 2048, "max_shard_size": "60kB", "fsync": False}
        report = weightcast.convert(model, folder / name, **tuning, **options).to_dict()
        return files_in(folder), str(report | {"seconds": 0}).replace(str(folder), "")

    assert convert(1) == convert(64) == convert(128)


@pytest.fixture
def staging(monkeypatch):
    """Counts the files that are open at once. `begin` and `end` are called with the number of each shard."""
    stage, open_files = Staging.stage, set()
    watch = SimpleNamespace(most=0, begin=lambda number: None, end=lambda number: None)

    @contextmanager
    def watched(self, name):
        number = int(name.split("-")[1]) if "-of-" in name else 0
        open_files.add(name)
        watch.most = max(watch.most, len(open_files))
        watch.begin(number)
        try:
            with stage(self, name) as staged:
                yield staged
        finally:
            open_files.remove(name)
            watch.end(number)

    monkeypatch.setattr(Staging, "stage", watched)
    return watch


@pytest.fixture
def source(tmp_path):
    return pt.save(tmp_path / "in.pt", pt.tensors(ARRAYS))


def test_eight_files_are_written_at_once_and_no_more(host, staging, source, tmp_path):
    eight = threading.Barrier(8, timeout=30)
    staging.begin = lambda number: 0 < number <= 8 and eight.wait()
    weightcast.convert(source, tmp_path / "out", threads=128, **SHARDED)
    assert staging.most == 8


@pytest.mark.parametrize("count", [0, 1, 5])
def test_files_at_once_make_do_with_few_threads_or_none(count, host, source, tmp_path, monkeypatch):
    weightcast.convert(source, tmp_path / "alone", threads=1, **SHARDED)
    allow_threads(monkeypatch, count)
    weightcast.convert(source, tmp_path / "out", **SHARDED)
    assert files_in(tmp_path / "out") == files_in(tmp_path / "alone")


def test_a_spill_ends_when_a_run_beside_it_has_failed():
    pipeline, is_spilling, reads = Pipeline.of(chunk_bytes=1000), threading.Event(), []

    class Watched(MemorySource):
        def read_into(self, out, offset):
            reads.append(is_spilling.set())
            while not stopping.is_requested():
                time.sleep(0.001)

    def fail():
        is_spilling.wait(30)
        raise KeyError

    stored = Tensor.of_bytes("t", Storage(Watched(bytes(100_000), "zeros"), 0, 100_000))
    spilled = replace(stored, values=Spilled(stored.values))
    with pytest.raises(KeyError):
        pipeline.side_by_side([fail, lambda: pipeline.run([spilled], Consumer())], 2)
    assert len(reads) == 1


def test_files_that_share_a_storage_are_written_in_turn(staging, tmp_path):
    flat = pt.Storage(normal(24_000))
    views = {f"w{number}": pt.view(flat, 2000 * number, (2000,), (1,)) for number in range(12)}
    weightcast.convert(pt.save(tmp_path / "in.pt", views), tmp_path / "out", threads=64, **SHARDED)
    assert staging.most == 1


def test_files_are_written_in_turn_on_a_disk_with_no_room_to_spare(staging, source, tmp_path, monkeypatch):
    disk = list(os.statvfs(tmp_path))
    disk[:5] = 1, 1, GIB, 120_000, 120_000
    monkeypatch.setattr(os, "statvfs", lambda _: os.statvfs_result(disk))
    weightcast.convert(source, tmp_path / "out", threads=64, **SHARDED)
    assert staging.most == 1


def test_the_first_fault_is_reported_though_a_later_file_failed_sooner(host, staging, source, tmp_path):
    for name in ("w1", "w4"):
        flip_bit(source, source.read_bytes().index(ARRAYS[name].tobytes()))
    later_failed = threading.Event()
    staging.begin = lambda number: number == 2 and later_failed.wait(30)
    staging.end = lambda number: number == 5 and later_failed.set()
    with pytest.raises(weightcast.DamagedError, match=r"'w1'.*checksum"):
        weightcast.convert(source, tmp_path / "out", threads=64, **SHARDED)
    assert listing(tmp_path) == ["in.pt", "own"]


def test_progress_only_grows_and_reaches_its_total(source, tmp_path):
    calls = []
    weightcast.convert(source, tmp_path / "out", threads=64, progress=lambda *call: calls.append(call), **SHARDED)
    assert calls == sorted(calls)
    assert calls[-1] == (96_000, 96_000)


@pytest.mark.parametrize("error", [weightcast.CancelledError, KeyboardInterrupt, ValueError])
def test_stopping_leaves_no_file_and_no_thread(source, tmp_path, error):
    cancel, before = threading.Event(), set(threading.enumerate())

    def progress(done, total):
        if done > total // 2:
            if error is not weightcast.CancelledError:
                raise error
            cancel.set()

    with pytest.raises(error):
        weightcast.convert(source, tmp_path / "out", threads=64, progress=progress, cancel=cancel, **SHARDED)
    assert listing(tmp_path) == ["in.pt"]
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("spread", [0, 3, 30])
def test_the_errors_of_rows_add_up_alike_however_they_are_cut(spread):
    sums = np.exp(spread * normal(500, 2, dtype=np.float64))
    whole = Distortion.of_pairs(sums.data.cast("B"))
    assert whole == Distortion.of_pairs(sums[:7].data.cast("B")).plus(Distortion.of_pairs(sums[7:].data.cast("B")))
    assert whole.total_squared_error == pytest.approx(float(sum(map(Fraction, sums[:, 0]))), rel=1e-8)
