"""Workers and object stores. Every process here is started after the environment points at the mock of S3."""

import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import weightcast
from support import normal
from support.clusters import Inline, files_of
from support.mock_s3 import MockS3
from support.plain_files import save_safetensors
from support.training_files import save_zero
from weightcast.execution.shard_task import write_shard
from weightcast.workers.channels import MemoryChannel
from weightcast.workers.tasks import TaskCall, run_call

WEIGHTS = {f"w{number}": normal(400_001, seed=number) for number in range(4)}
SHARDS = {"max_shard_size": "2MB"}


@pytest.fixture
def source(tmp_path):
    return save_safetensors(tmp_path / "in.safetensors", WEIGHTS)


@pytest.fixture
def expected(source, tmp_path):
    weightcast.convert(source, tmp_path / "local", **SHARDS)
    return files_of(tmp_path / "local")


@pytest.mark.filterwarnings("ignore:This process.*fork")
def test_a_pool_that_forks_after_this_process_has_used_a_store_works(s3, source, expected):
    url = s3.put("in.safetensors", source)
    weightcast.inspect(url)
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        report = weightcast.batch([{"source": url, "destination": s3 / "job", **SHARDS}], pool)
        weightcast.convert(url, s3 / "spread", executor=pool, **SHARDS)
    assert report.jobs[0].error is None
    assert s3.everything("job/") == s3.everything("spread/") == expected


def test_workers_replace_a_model_in_a_store(s3, source, expected):
    weightcast.convert(source, s3 / "out", dtype="f16")
    weightcast.convert(source, s3 / "out", overwrite=True, executor=Inline(), **SHARDS)
    assert s3.everything("out/") == expected


def test_each_worker_fetches_only_its_part_of_a_flat_buffer(s3, tmp_path):
    weights = {f"w{number}": normal(1_000_001, seed=number) for number in range(4)}
    url = s3.put_folder("run", save_zero(tmp_path / "run", [weights], 3, 2))
    weightcast.convert(url, tmp_path / "out", max_shard_size="5MB", executor=Inline())
    assert s3.bytes_sent < 1.2 * 16e6


def test_after_cancelling_nothing_is_left_and_a_late_task_adds_nothing(s3, source, monkeypatch):
    # After cancelling, a clean-up that is slow is given up, and on a busy machine this one can be.
    monkeypatch.setattr("weightcast.places.stores.writes._HURRIED_CLEAN_UP_SECONDS", 30)
    cancel, calls = threading.Event(), []
    s3.on_change = cancel.set

    class Recording(ThreadPoolExecutor):
        def submit(self, function, call):
            calls.append(call)
            return super().submit(function, call)

    with Recording(2) as pool, pytest.raises(weightcast.CancelledError):
        weightcast.convert(source, s3 / "out", executor=pool, cancel=cancel, **SHARDS)
    assert (s3.objects, s3.uploads) == ({}, {})
    assert isinstance(run_call(calls[0]), weightcast.CancelledError)
    assert s3.objects == {}


def test_a_task_that_was_suspended_asks_before_it_publishes(s3, source, monkeypatch):
    class WantedOnlyAtFirst(MemoryChannel):
        def report(self, key, done):
            return done == 0

    # A suspended process makes no reports of its own.
    monkeypatch.setattr("weightcast.workers.tasks._REPORT_SECONDS", 600)
    weightcast.convert(source, s3 / "out", executor=(executor := Inline()), **SHARDS)
    s3.objects.clear()
    assert isinstance(
        run_call(TaskCall(write_shard, executor.tasks[0], "0", WantedOnlyAtFirst())), weightcast.CancelledError
    )
    assert (s3.objects, s3.uploads) == ({}, {})


def test_a_worker_that_writes_to_another_store_is_noticed(s3, source, monkeypatch):
    with MockS3() as other, pytest.raises(weightcast.FileAccessError, match="this machine does not find it"):
        weightcast.convert(
            source,
            s3 / "out",
            executor=Inline(lambda task: monkeypatch.setenv("AWS_ENDPOINT_URL", other.url)),
            **SHARDS,
        )
    assert s3.objects == {}


def test_a_folder_that_has_lost_an_object_does_not_get_its_index(s3, source):
    seen = set()

    def lose_the_first_shard():
        seen.update(s3.objects)
        if len(s3.objects) == 4 and len(seen) == 4:
            del s3.objects[min(s3.objects)]

    s3.on_change = lose_the_first_shard
    with pytest.raises(weightcast.FileAccessError, match="deleted before it was published: 'model-00001"):
        weightcast.convert(source, s3 / "out", **SHARDS)
    assert not any(name.endswith(".json") for name in seen)
