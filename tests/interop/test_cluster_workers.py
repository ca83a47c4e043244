"""What a Dask worker keeps between the tasks of a command, and after it."""

import logging

import pytest

import weightcast
from support import normal, started
from support.clusters import SLOWLY, busy_workers, dask_cluster, endless_model, open_files
from support.plain_files import save_safetensors
from support.servers import wait_until

SHARDS = {"max_shard_size": "50kB", "fsync": False}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with dask_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


def held_by_workers(cluster, path):
    return [file for worker in cluster.workers.values() for file in open_files(path, worker.pid)]


def test_each_worker_plans_once_and_closes_the_source_afterwards(tmp_path, cluster):
    def log_openings(dask_worker):
        logger = logging.getLogger("weightcast")
        logger.setLevel(logging.INFO)
        logger.addHandler(logging.FileHandler(tmp_path / f"{dask_worker.name}.log"))

    source = save_safetensors(tmp_path / "in", {f"w{number}": normal(10_001, seed=number) for number in range(12)})
    cluster.client.run(log_openings)
    weightcast.convert(source, tmp_path / "out", executor=cluster.client, **SHARDS)
    assert max(log.read_text().count("Opened") for log in tmp_path.glob("*.log")) == 1
    wait_until(lambda: not held_by_workers(cluster, source))


def test_a_worker_closes_the_source_of_a_caller_that_is_killed(tmp_path, cluster):
    source = endless_model(tmp_path / "in.pt")
    flags = [each for name, value in SLOWLY.items() for each in (f"--{name.replace('_', '-')}", value)]
    with started("convert", source, tmp_path / "out", "--scheduler", cluster.address, *flags) as process:
        wait_until(lambda: busy_workers(cluster.client) and held_by_workers(cluster, source))
        process.kill()
    wait_until(lambda: not held_by_workers(cluster, source))
    assert busy_workers(cluster.client) == set()


def test_a_batch_downloads_once_for_its_outputs_and_chains_a_run(tmp_path, mock_s3):
    for step in range(8):
        source = save_safetensors(tmp_path / f"step-{step}", {"w": normal(100_001, seed=step)})
    jobs = [
        {"source": mock_s3.put("in", source), "destination": tmp_path / "{dtype}.zt", "dtype": ["f16", "bf16"]},
        {"source": tmp_path / "step-*", "destination": tmp_path / "deltas/{name}.zt", "chain": True},
    ]
    with dask_cluster(tmp_path) as cluster:
        assert weightcast.batch(jobs, cluster.client).converted == 10
    assert mock_s3.bytes_sent == source.stat().st_size
    assert weightcast.diff(source, tmp_path / "deltas/step-7.zt", base=tmp_path / "deltas").equal


def test_the_first_tasks_of_a_worker_with_several_threads_all_run(tmp_path):
    """They come while the worker's own client is still connecting."""

    def connect_slowly():
        import asyncio

        from distributed import Client

        async def start_later(client, start=Client._start, **options):
            await asyncio.sleep(0.5)
            return await start(client, **options)

        Client._start = start_later

    source = save_safetensors(tmp_path / "in", {"w": normal(9)})
    job = {"source": source, "destination": [tmp_path / f"{number}.zt" for number in range(4)]}
    with dask_cluster(tmp_path, "a", threads=4) as cluster:
        cluster.client.run(connect_slowly)
        assert [each.status for each in weightcast.batch([job], cluster.client).jobs] == ["converted"] * 4
