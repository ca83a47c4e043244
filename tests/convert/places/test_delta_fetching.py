"""A chain of remote deltas is fetched ahead, like any other remote data."""

import ml_dtypes
import pytest

import weightcast
from support import contents, described, normal
from support.delta_files import stepped


def save(tensors, path):
    with weightcast.create(path) as writer:
        for name, tensor in tensors.items():
            writer.add_tensor(name, tensor)


@pytest.fixture
def run(s3, tmp_path):
    """A checkpoint of many tensors with a sparse and a dense delta after it, and the last step's arrays."""
    arrays = {f"w{number}": normal(3000, dtype=ml_dtypes.bfloat16, seed=number) for number in range(100)}
    arrays["stack"] = normal(40, 40_000, dtype=ml_dtypes.bfloat16)
    save(arrays, before := tmp_path / "0.safetensors")
    s3.put(before.name, before.read_bytes())
    for number, share in enumerate((0.01, 0.9), 1):
        arrays = {name: stepped(array, share) for name, array in arrays.items()}
        save(arrays, after := tmp_path / f"{number}.safetensors")
        weightcast.convert(after, delta := tmp_path / f"{number}.zt", delta_from=before)
        s3.put(delta.name, delta.read_bytes())
        before = after
    s3.reset_counts()
    return arrays


def times_downloaded(s3, folder):
    """Only the deltas count, since the search for the chain's start also reads a sample of the base."""
    sent = sum(size for _, path, size in s3.requests if path.endswith(".zt"))
    return sent / sum(path.stat().st_size for path in folder.glob("*.zt"))


@pytest.mark.parametrize("edge_bytes", [4096, 30])
def test_the_deltas_of_a_chain_are_downloaded_once_in_few_requests(s3, run, tmp_path, monkeypatch, edge_bytes):
    """A huge tensor's table is longer than the edge that is fetched first."""
    monkeypatch.setattr("weightcast.engine.forecast._EDGE_BYTES", edge_bytes)
    weightcast.convert(s3 / "2.zt", tmp_path / "out.safetensors", base=[s3 / "0.safetensors", s3 / "1.zt"])
    assert contents(tmp_path / "out.safetensors") == described(run)
    assert len(s3.requests) < len(run)
    assert 0.5 < times_downloaded(s3, tmp_path) < 1.2


def test_the_slices_of_a_tensor_share_one_download(s3, run, tmp_path):
    with weightcast.open(s3 / "2.zt", base=[s3 / "0.safetensors", s3 / "1.zt"]) as checkpoint:
        rows = {f"row{number}": row for number, row in enumerate(checkpoint.tensors["stack"])}
        save(rows, tmp_path / "out.safetensors")
    assert contents(tmp_path / "out.safetensors") == described(dict(zip(rows, run["stack"], strict=True)))
    assert 0.5 < times_downloaded(s3, tmp_path) < 1.2
