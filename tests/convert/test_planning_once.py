"""A process that writes several shards of a conversion plans once, and keeps nothing afterwards."""

import logging
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import weightcast
from support import flip_bit, normal
from support.clusters import Inline, OpeningCounter, comparable, files_of, open_files
from support.plain_files import save_safetensors
from support.servers import wait_until
from support.training_files import save_zero
from weightcast.workers.channels import FolderChannel
from weightcast.workers.tasks import RunningTasks

WEIGHTS = {f"w{number}": normal(10_001, seed=number) for number in range(12)}
SHARDS = {"max_shard_size": "50kB", "fsync": False}


@pytest.fixture
def source(tmp_path):
    return save_safetensors(tmp_path / "in.safetensors", WEIGHTS)


@pytest.mark.parametrize("stage", [2, 3])
def test_the_threads_of_a_process_share_one_plan_and_its_checks(tmp_path, caplog, stage):
    folder = save_zero(tmp_path / "run", [WEIGHTS], stage, 2)
    local = weightcast.convert(folder, tmp_path / "local", **SHARDS)
    with ThreadPoolExecutor(4) as pool, caplog.at_level(logging.INFO, "weightcast"):
        spread = weightcast.convert(folder, tmp_path / "spread", executor=pool, **SHARDS)
        assert open_files(folder) == []
    # One is the caller's.
    assert sum(text.startswith("Opened") for text in caplog.messages) == 2
    assert comparable(spread) == comparable(local)
    assert files_of(tmp_path / "spread") == files_of(tmp_path / "local")


def test_a_process_plans_once_for_each_conversion_and_then_closes_its_inputs(source, tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), OpeningCounter.install) as pool:
        for number in (1, 2):
            weightcast.convert(source, tmp_path / f"out{number}", executor=pool, **SHARDS)
            assert pool.submit(OpeningCounter.total).result() == number
        wait_until(lambda: not pool.submit(open_files, source).result())


def test_a_plan_is_closed_when_its_caller_falls_silent(source, tmp_path, monkeypatch):
    monkeypatch.setattr("weightcast.workers.command_cache._SILENT_SECONDS", 0.3)
    # A caller that is killed gives no order.
    monkeypatch.setattr(RunningTasks, "close", lambda self: None)
    monkeypatch.setattr(FolderChannel, "pulse", lambda self: 1)
    weightcast.convert(source, tmp_path / "out", executor=Inline(), **SHARDS)
    wait_until(lambda: not open_files(source))
    assert weightcast.diff(source, tmp_path / "out").equal


def test_an_input_that_changes_after_a_worker_has_planned_is_noticed(source, tmp_path):
    executor = Inline(lambda task: "00003-" in task.name and flip_bit(source, source.stat().st_size - 1))
    with pytest.raises(weightcast.DamagedError, match="changed while it was being read"):
        weightcast.convert(source, tmp_path / "out", executor=executor, **SHARDS)
    assert os.listdir(tmp_path) == [source.name]
