"""Conversions and batches on a Dask cluster with a shared disk. Those with an object store are in test_remote.py."""

import json
import os
import signal
import threading

import pytest

import weightcast
from support import GOLDEN, normal, run, started
from support import torch_files as pt
from support.clusters import SLOWLY, busy_workers, comparable, dask_cluster, endless_model, files_of
from support.servers import wait_until
from support.training_files import save_zero

SLOW_FLAGS = [each for name, value in SLOWLY.items() for each in (f"--{name.replace('_', '-')}", value)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with dask_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


def test_an_address_a_client_and_its_executor_all_give_what_a_local_run_does(tmp_path, cluster):
    source = save_zero(tmp_path / "run", [{f"w{n}": normal(10_001, seed=n) for n in range(6)}], 3, 2)
    options = {"dtype": "f8_e4m3", "max_shard_size": "15kB", "verify": True}
    local = weightcast.convert(source, tmp_path / "local", **options)
    for name, executor in {"client": cluster.client, "executor": cluster.client.get_executor()}.items():
        report = weightcast.convert(source, tmp_path / name, executor=executor, **options)
        assert comparable(report) == comparable(local)
    flags = ["--dtype", "f8_e4m3", "--max-shard-size", "15kB", "--scheduler", cluster.address, "--json"]
    result = run("convert", "run", "address", *flags, cwd=tmp_path)
    assert json.loads(result.stdout)["output_bytes"] == local.output_bytes
    assert result.stderr.splitlines() == [
        f"warning: [{each.code}] {each.text}" for each in local.remarks if each.level == "warning"
    ]
    assert all(files_of(tmp_path / name) == files_of(tmp_path / "local") for name in ("client", "executor", "address"))


def test_ctrl_c_stops_the_running_shards_and_leaves_nothing(tmp_path, cluster):
    source = endless_model(tmp_path / "in.pt")
    with started("convert", source, tmp_path / "out", "--scheduler", cluster.address, *SLOW_FLAGS) as process:
        wait_until(lambda: len(busy_workers(cluster.client)) == 2)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=14)[1] == "Interrupted.\n"
    assert busy_workers(cluster.client) == set()
    assert os.listdir(tmp_path) == ["in.pt"]


def test_the_shards_of_a_caller_that_is_killed_stop_and_the_next_run_removes_what_it_staged(tmp_path, cluster):
    source = endless_model(tmp_path / "in.pt")
    with started("convert", source, tmp_path / "out", "--scheduler", cluster.address, *SLOW_FLAGS) as process:
        wait_until(lambda: len(busy_workers(cluster.client)) == 2)
        process.kill()
    wait_until(lambda: not busy_workers(cluster.client))
    weightcast.convert(GOLDEN / "model.pt", tmp_path / "out")
    assert sorted(os.listdir(tmp_path)) == ["in.pt", "out"]


@pytest.mark.parametrize("command", ["convert", "batch"])
def test_what_a_killed_command_had_finished_is_not_written_again(tmp_path, cluster, command):
    tensors = pt.tensors({name: normal(1000) for name in "ab"})
    tensors |= {name: pt.view(pt.Storage(normal(1)), 0, (5_000_000,), (0,)) for name in "cd"}
    source, out = pt.save(tmp_path / "in.pt", tensors), tmp_path / "out"

    def arguments(chunk_bytes):
        if command == "convert":
            flags = ["--max-shard-size", "4kB", "--resume", "--chunk-bytes", chunk_bytes, "--threads", 1]
            return ["convert", source, out, *flags, "--scheduler", cluster.address]
        job = f"max_shard_size = '4kB'\nresume = true\nchunk_bytes = {chunk_bytes}\nthreads = 1"
        (tmp_path / "jobs.toml").write_text(f"[[job]]\nsource = 'in.pt'\ndestination = 'out'\n{job}")
        return ["batch", tmp_path / "jobs.toml"]

    with started(*arguments(16)):
        wait_until(lambda: len(list(tmp_path.glob(".out.weightcast-resume/*.json"))) == 2)
    wait_until(lambda: not busy_workers(cluster.client))
    assert "Reused 2 of 4 shards" in run(*arguments(1 << 20), "--json").stdout
    weightcast.convert(source, tmp_path / "local", max_shard_size="4kB")
    assert files_of(out) == files_of(tmp_path / "local")
    assert not list(tmp_path.glob(".*"))


def test_an_address_that_is_wrong_is_named_as_the_cause(tmp_path):
    with pytest.raises(weightcast.FileAccessError, match=r"^tcp://127\.0\.0\.1: can't reach the Dask scheduler"):
        weightcast.convert(GOLDEN / "model.pt", tmp_path / "out", scheduler="tcp://127.0.0.1")
    assert os.listdir(tmp_path) == []


def test_a_worker_without_weightcast_says_so_and_lives_on(tmp_path, cluster):
    def hide_weightcast():
        import sys

        sys.hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith("weightcast")}
        sys.modules["weightcast"] = None

    def restore_weightcast():
        import sys

        del sys.modules["weightcast"]
        sys.modules.update(sys.hidden)

    cluster.client.run(hide_weightcast)
    cluster.client.run_on_scheduler(hide_weightcast)
    try:
        with pytest.raises(weightcast.Error, match=r"No module named 'weightcast"):
            weightcast.convert(GOLDEN / "model.pt", tmp_path / "out", max_shard_size=4000, executor=cluster.client)
    finally:
        cluster.client.run(restore_weightcast)
        cluster.client.run_on_scheduler(restore_weightcast)
    assert [worker.poll() for worker in cluster.workers.values()] == [None, None]


def test_cancelling_a_batch_stops_its_running_jobs_and_leaves_nothing(tmp_path, cluster):
    source, cancel = endless_model(tmp_path / "in.pt"), threading.Event()
    jobs = [{"source": source, "destination": tmp_path / f"out{number}", **SLOWLY} for number in range(5)]
    with pytest.raises(weightcast.CancelledError, match="cancelled"):
        weightcast.batch(
            jobs, cluster.client, cancel=cancel, progress=lambda *_: len(os.listdir(tmp_path)) > 4 and cancel.set()
        )
    assert busy_workers(cluster.client) == set()
    assert os.listdir(tmp_path) == ["in.pt"]


def test_a_scheduler_that_dies_is_named_as_the_cause(tmp_path, cluster):
    """This ends the cluster, so it comes last."""
    (work := tmp_path / "work").mkdir()
    source = endless_model(work / "in.pt")
    (tmp_path / "jobs.toml").write_text(f'[[job]]\nsource = "{source}"\ndestination = "job.zt"\nchunk_bytes = 64')
    with started("batch", tmp_path / "jobs.toml", "--scheduler", cluster.address) as batch:
        wait_until(lambda: busy_workers(cluster.client))
        with started("convert", source, work / "out", "--scheduler", cluster.address, *SLOW_FLAGS) as convert:
            wait_until(lambda: len(busy_workers(cluster.client)) == 2)
            cluster.client.close()
            cluster.scheduler.kill()
            for process in (convert, batch):
                message = process.communicate(timeout=60)[1]
                # Dask's own log comes before our error and its remedy.
                assert message.splitlines()[-2].startswith(f"error: {cluster.address}: the Dask scheduler has died")
                assert process.returncode == 1
    assert os.listdir(work) == ["in.pt"]
