"""Inputs that can't be streamed as they lie still convert in flat memory. Each is several times the bound."""

import zipfile

import numpy as np
import pytest
import zstandard

import weightcast
from support import hashes, peak_mib, sha256
from support import torch_files as pt
from support.plain_files import save_older

SHAPE = (10_000, 10_000)


@pytest.fixture(scope="module")
def array():
    values = np.random.default_rng(0).integers(0, 16, SHAPE, np.uint8).astype(np.float32)
    values[values < 13] = 0
    return values


def deflated_and_transposed(folder, array):
    view = pt.view(pt.Storage(array.T.reshape(-1)), 0, SHAPE, (1, SHAPE[0]))
    return pt.save(folder / "in", {"w": view}, zipfile.ZIP_DEFLATED)


def zstd_stream(folder, array):
    stored = zstandard.compress(array.tobytes(), 1)
    data = {"dtype": "f32", "offset": 64, "length": len(stored), "encoding": "zstd"}
    return save_older(
        folder / "in",
        "1.1",
        stored,
        {"objects": {"w": {"shape": SHAPE, "format": "dense", "components": {"data": data}}}},
    )


def zstd_frames(folder, array):
    with weightcast.create(folder / "in", to="ztensor", compress="zstd", level=1, fsync=False) as writer:
        writer.add_tensor("w", array)
    return folder / "in"


def shuffled_coordinates(folder, array):
    coordinates = np.random.default_rng(0).permutation(np.argwhere(array)).T
    return pt.save(folder / "in", {"w": pt.sparse("sparse_coo", coordinates, array[tuple(coordinates)], shape=SHAPE)})


def compressed_rows(folder, array):
    pointers = np.cumsum([0, *np.count_nonzero(array, axis=1)])
    return pt.save(
        folder / "in", {"w": pt.sparse("sparse_csr", pointers, np.nonzero(array)[1], array[array != 0], shape=SHAPE)}
    )


def split_by_columns(folder, array):
    chunks = [(slice(0, SHAPE[0]), slice(start, start + 1250)) for start in range(0, SHAPE[1], 1250)]
    return pt.save_distributed(folder / "in", {"w": (array, chunks)})


@pytest.mark.parametrize(
    "make",
    [
        lambda folder, array: pt.save(folder / "in", {"w": pt.tensor(array)}, zipfile.ZIP_DEFLATED),
        deflated_and_transposed,
        zstd_stream,
        zstd_frames,
        shuffled_coordinates,
        compressed_rows,
        split_by_columns,
    ],
    ids=lambda make: make.__name__.replace("<lambda>", "deflated"),
)
def test_400_mb_convert_within_160_mib(tmp_path, array, make):
    peak = peak_mib("convert", make(tmp_path, array), tmp_path / "out.safetensors", "--no-fsync")
    print(f"peak: {peak} MiB")
    assert peak <= 160
    assert hashes(tmp_path / "out.safetensors")["w"][2] == sha256(array)
