"""Conversions and a batch whose results were recorded from the first release."""

import contextlib
import hashlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import weightcast

GOLDEN = Path(__file__).resolve().parents[2] / "golden"

# Compressed output is left out, because its bytes depend on the version of zstd.
CONVERSIONS = {
    "plain.safetensors": ("model.pt", {}),
    "first.safetensors": ("model.pt", {"dtype": "bf16", "keep": "*.bias", "tied": "first"}),
    "renamed.pt": ("model.pt", {"all": True, "rename": {"layers": "blocks"}, "cast": {"*embed*": "f16"}}),
    "views.zt": ("views.pt", {"dtype": "f16", "metadata": {"note": "kept"}}),
    "layouts.zt": ("layouts.pt", {"to": "ztensor-1.2"}),
    "legacy.zt": ("legacy.pt", {"to": "ztensor-1.1"}),
    "dtypes.pt": ("dtypes.safetensors", {}),
    "shards": ("model.pt", {"max_shard_size": "4kB", "tied": "first"}),
    "torch-shards": ("generation-2-zstd.zt", {"max_shard_size": "1kB", "to": "pytorch"}),
}

JOBS = """
[[job]]
source = "model.pt"
destination = "release/model.safetensors"
dtype = "bf16"
keep = ["*.bias"]

[[job]]
source = "model.pt"
destination = "release/dense.zt"
dequantize = true

[[job]]
source = "sharded"
destination = "release/folder"
max_shard_size = "8kB"
"""


def output_hashes(folder):
    for name, (source, options) in CONVERSIONS.items():
        weightcast.convert(GOLDEN / source, folder / name, **options)
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def lay_out_batch(folder):
    shutil.copy(GOLDEN / "model.pt", folder)
    weightcast.convert(folder / "model.pt", folder / "sharded", max_shard_size="10kB")
    (folder / "jobs.toml").write_text(JOBS)
    return folder / "jobs.toml"


@contextlib.contextmanager
def fixed_file_times():
    """A state file records each file's times, which a checkout does not preserve."""
    real_stat = os.stat

    def stat(*arguments, **options):
        return os.stat_result(real_stat(*arguments, **options), {"st_mtime_ns": 10**18, "st_ctime_ns": 10**18})

    with mock.patch("os.stat", stat):
        yield


def run_batch(jobs, state):
    with fixed_file_times(), ThreadPoolExecutor(1) as pool:
        return [job.status for job in weightcast.batch(jobs, pool, state=state).jobs]
