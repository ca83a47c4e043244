"""What it costs a Dask worker to write very many shards of a model with very many tensors."""

import time
from functools import partial

from case import Case, Figure, ours, report
from features.scale import many_experts

SHARD_SIZE = "120kB"


def on_one_worker(source: str, output: str) -> None:
    from distributed import Client, LocalCluster

    import weightcast

    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=1, **local) as cluster, Client(cluster) as client:
        [before] = client.run(time.process_time).values()
        options = {"dequantize": True, "quantize": "fp8", "max_shard_size": SHARD_SIZE, "fsync": False}
        weightcast.convert(source, output, executor=client, **options)
        [after] = client.run(time.process_time).values()
    report("worker", after - before)


INPUTS = {"fewer-experts": partial(many_experts, layers=16)}

CASES = {
    "cluster": Case(
        "35,000 tensors from block FP8 to FP8, in about 160 shards on one Dask worker",
        {
            "weightcast": ours("fewer-experts", f"--dequantize --quantize fp8 --max-shard-size {SHARD_SIZE}", "out"),
            "on Dask": "peer cluster.on_one_worker <fewer-experts >out",
        },
        runs=1,
        figures=(
            Figure(
                "The worker's CPU time over that of a local run",
                lambda results: results["on Dask"].reported["worker"] / results["weightcast"].cpu_seconds,
                most=4,
            ),
        ),
    ),
}
