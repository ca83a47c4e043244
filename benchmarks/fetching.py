"""Prints what converting each layout from a remote source takes.

The servers are the mocks of the tests, on this machine. They hold everything in memory, so allow several GB.
Arguments choose the rows whose titles contain them.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import peak_mib, plain_files, quantizing, torch_files, training_files
from support.mock_hub import MockHub
from support.mock_s3 import MockS3, point_clients_at

SECONDS_A_REQUEST = 0.05
MOST_WASTE, FEWEST_AT_ONCE, MOST_MIB = 1.2, 8, 256


def model(count: int, *shape: int) -> dict:
    generator = np.random.default_rng(0)
    return {f"layers.{number}.weight": generator.random(shape, np.float32) for number in range(count)}


def one_pt(folder: Path) -> dict:
    folder.mkdir()
    torch_files.save(folder / "pytorch_model.bin", torch_files.tensors(arrays := model(200, 150, 1000)))
    return arrays


def shards(folder: Path) -> dict:
    arrays = model(200, 150, 1000)
    plain_files.save_sharded(folder, [{name: array} for name, array in arrays.items()])
    return arrays


def dcp_by_columns(folder: Path) -> dict:
    arrays = model(4, 8192, 8192)
    chunks = [(slice(0, 8192), slice(start, start + 512)) for start in range(0, 8192, 512)]
    torch_files.save_distributed(folder, {name: (array, chunks) for name, array in arrays.items()}, files=16)
    return arrays


def zero_3(folder: Path) -> dict:
    training_files.save_zero(folder, [arrays := model(32, 2048, 2048)], 3, 32)
    return arrays


def llama(folder: Path) -> dict:
    quantizing.save_model(folder, arrays := quantizing.llama(hidden=2048, inner=8192, key_rows=512, blocks=5))
    return arrays


LAYOUTS = {
    "A `.pt` of 200 tensors": (one_pt, []),
    "200 safetensors shards": (shards, []),
    "A DCP of 16 ranks, split by columns": (dcp_by_columns, ["--all"]),
    "ZeRO-3 of 32 ranks": (zero_3, []),
    "A Llama, with `--quantize w4a16`": (llama, ["--quantize", "w4a16"]),
}


class CountingS3(MockS3):
    """Indexes are read in parallel too. Only the moments at which data is sent count towards `most_with_data`."""

    most_with_data = 0

    def answer(self, method, path, headers, body):
        status, facts, data = super().answer(method, path, headers, body)
        if "Range" in headers and len(data) >= 100_000:
            self.most_with_data = max(self.most_with_data, self.in_flight)
        return status, facts, data


def measure(title: str, scratch: Path) -> bool:
    """Print a row, and return whether it is within the limits."""
    save, flags = LAYOUTS[title]
    needed = sum(array.nbytes for array in save(scratch / "in").values())

    def convert(source: str, destination: Path | str) -> int:
        return peak_mib("convert", source, destination, "--threads", 8, "--overwrite", *flags)

    with CountingS3() as s3, MockHub() as hub, pytest.MonkeyPatch.context() as environment:
        point_clients_at(s3.url, environment)
        hub.point_client_here(environment, scratch / "hf")
        s3.delay = hub.delay = hub.store.delay = SECONDS_A_REQUEST
        source = s3.put_folder("in", scratch / "in")
        peaks = [convert(source, scratch / "out")]
        waste, requests, at_once = s3.bytes_sent / needed, len(s3.requests), s3.most_with_data
        peaks.append(convert(source, s3 / "out"))
        s3.objects.clear()
        peaks.append(convert(hub.put_folder(scratch / "in"), scratch / "out"))
    print(title, f"{needed / 1e6:,.0f}", f"{waste:.3f}", f"{requests:,}", at_once, *peaks, sep=" | ", end=" |\n")
    return waste <= MOST_WASTE and at_once >= FEWEST_AT_ONCE and max(peaks) <= MOST_MIB


def main() -> int:
    print("| Source | MB | Fetched ÷ needed | Requests | Most at once | S3 to disk | S3 to S3 | Hub to disk |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    verdicts = []
    for title in (title for title in LAYOUTS if any(word in title for word in sys.argv[1:] or [""])):
        print("| ", end="", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            verdicts.append(measure(title, Path(scratch)))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
