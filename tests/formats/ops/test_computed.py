"""Sparse, quantized and joined tensors."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import weightcast
from support import contents, described, flip_bit, normal
from support import torch_files as pt
from weightcast.formats.core import sparse


@pytest.fixture
def short_runs(monkeypatch):
    monkeypatch.setattr(sparse, "_RUN_ENTRIES", 16)
    monkeypatch.setattr(sparse, "_FENCE_ENTRIES", 4)


@pytest.mark.usefixtures("short_runs")
@given(shape=st.lists(st.integers(1, 6), min_size=1, max_size=4), entries=st.integers(0, 70), data=st.data())
def test_unsorted_coordinates_with_duplicates_add_up(tmp_path, shape, entries, data):
    rank = data.draw(st.integers(1, len(shape)))
    coordinates = np.array([np.random.default_rng(axis).integers(0, shape[axis], entries) for axis in range(rank)])
    values, expected = normal(entries, *shape[rank:]), np.zeros(shape, np.float32)
    for index, value in zip(coordinates.T, values, strict=True):
        expected[tuple(index)] += value
    path = pt.save(tmp_path / "in.pt", {"w": pt.sparse("sparse_coo", coordinates, values, shape=shape)})
    assert contents(path, data.draw(st.sampled_from([1, 20, 4096]))) == described({"w": expected})


@pytest.mark.usefixtures("short_runs")
@pytest.mark.parametrize("layout", ["sparse_csr", "sparse_csc"])
def test_compressed_rows_and_columns(tmp_path, layout):
    dense = np.maximum(normal(40, 23) - 1, 0)
    lines = dense if layout == "sparse_csr" else dense.T
    pointers = np.cumsum([0, *np.count_nonzero(lines, axis=1)])
    root = {"w": pt.sparse(layout, pointers, np.nonzero(lines)[1], lines[lines != 0], shape=dense.shape)}
    path = pt.save(tmp_path / "in.pt", root)
    assert contents(path, 30) == described({"w": dense})
    assert f"Densified 1 {layout} tensor: 'w'." in weightcast.convert(path, tmp_path / "out.zt").notes


@pytest.mark.parametrize("index", [-1, 3])
def test_a_coordinate_out_of_range_is_refused(tmp_path, index):
    path = pt.save(tmp_path / "in.pt", {"w": pt.sparse("sparse_coo", [[index]], normal(1), shape=[3])})
    for read in (contents, weightcast.verify):
        with pytest.raises(weightcast.DamagedError, match=r"'w'.*out of range"):
            read(path)


def quantized(codes, kind, *quantizer, shape=None):
    shape = shape or codes.shape
    strides = tuple(int(np.prod(shape[axis + 1 :])) for axis in range(len(shape)))
    scheme = pt.Global("torch.per_tensor_affine" if len(quantizer) == 2 else "torch.per_channel_affine")
    arguments = (pt.Storage(codes.reshape(-1), kind), 0, shape, strides, (scheme, *quantizer), False, None)
    return pt.Object("torch._utils._rebuild_qtensor", arguments)


def test_quantized_tensors_become_f32_and_are_noted(tmp_path):
    codes = np.arange(-12, 12, dtype=np.int8).reshape(2, 3, 4)
    scales, zeros = np.array([0.5, 0.25, 2.0]), np.array([1, -2, 3])
    root = {
        "whole": quantized(codes, "QInt8", 0.5, 3),
        "by_channel": quantized(codes, "QInt8", pt.tensor(scales), pt.tensor(zeros), 1),
        "packed": quantized(np.uint8([0x21, 0x0F]), "QUInt4x2", 2.0, 1, shape=(3,)),
    }
    expected = {
        "whole": (codes - 3) * 0.5,
        "by_channel": (codes - zeros[:, None]) * scales[:, None],
        "packed": [0, 2, 28],
    }
    path = pt.save(tmp_path / "in.pt", root)
    for chunk_bytes in (4, 20, 1000):
        assert contents(path, chunk_bytes) == described({name: np.float32(each) for name, each in expected.items()})
    assert "Dequantized 2 quantized_per_tensor_affine" in " ".join(weightcast.convert(path, tmp_path / "out.zt").notes)


def grid(*cuts):
    return list(itertools.product(*([slice(*pair) for pair in itertools.pairwise(axis)] for axis in cuts)))


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("chunk_bytes", [4, 52, 1 << 20])
def test_distributed_chunks_are_joined_on_any_axis(tmp_path, chunk_bytes):
    array = normal(5, 6, 7)
    uneven = [*grid((0, 2), (0, 6), (0, 7)), *grid((2, 5), (0, 1, 6), (0, 3, 7))]
    chunks = {"model.grid": grid((0, 2, 5), (0, 1, 6), (0, 4, 4, 7))[::-1], "model.uneven": uneven}
    chunks["model.grid"] = [chunk for chunk in chunks["model.grid"] if array[chunk].size]
    folder = pt.save_distributed(tmp_path / "dcp", {name: (array, each) for name, each in chunks.items()})
    assert contents(folder, chunk_bytes) == described({"grid": array, "uneven": array})


@pytest.mark.parametrize("rows", [[(0, 2)], [(0, 3), (2, 4)], [(0, 2), (1, 3)]])
def test_chunks_that_leave_a_gap_or_overlap_are_refused(tmp_path, rows):
    folder = pt.save_distributed(tmp_path / "dcp", {"w": (normal(4, 2), [(slice(*row), slice(0, 2)) for row in rows])})
    with pytest.raises(weightcast.DamagedError, match="overlap, leave a gap"):
        weightcast.open(folder)


def test_a_damaged_short_or_missing_chunk_file_is_named(tmp_path):
    array = normal(4, 50)
    folder = pt.save_distributed(tmp_path / "dcp", {"w": (array, grid((0, 2, 4), (0, 50)))})
    file = folder / "__1_0.distcp"
    flip_bit(file, file.read_bytes().index(array[2:].tobytes()))
    with pytest.raises(weightcast.DamagedError, match=r"'w'.*CRC-32"):
        weightcast.verify(folder)
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(weightcast.DamagedError, match=r"__1_0.distcp.*truncated"):
        weightcast.open(folder)
    file.unlink()
    with pytest.raises(weightcast.Error, match=r"__1_0\.distcp"):
        weightcast.open(folder)


def test_sparse_parts_that_are_mere_expansions_are_refused(tmp_path):
    root = pt.sparse("sparse_coo", shape=[2])
    parts = (
        pt.view(pt.Storage(np.int64([0])), 0, (1, 1 << 30), (0, 0)),
        pt.view(pt.Storage(normal(1)), 0, (1 << 30,), (0,)),
    )
    root.arguments = (root.arguments[0], (*parts, *root.arguments[1]))
    with pytest.raises(weightcast.UnsupportedError, match="stored size"):
        weightcast.open(pt.save(tmp_path / "in.pt", {"w": root}))
