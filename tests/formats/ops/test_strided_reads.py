"""The quicker ways to read strided views give numpy's values, read less, and still check every byte."""

import mmap
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import weightcast
from support import NUMPY_TYPES, contents, described, normal, random_bits
from support import torch_files as pt
from weightcast.engine.pipeline import Pipeline
from weightcast.formats import native
from weightcast.formats.core.writer import Consumer
from weightcast.formats.io.local_file import FileSource, ScratchFile
from weightcast.formats.io.strides import copy_strided


def save_views(path, base, arrays):
    """Save numpy's views of `base` as torch's views of one storage."""
    storage = pt.Storage(base.reshape(-1))

    def view(array):
        offset = (array.ctypes.data - base.ctypes.data) // base.itemsize
        return pt.view(storage, offset, array.shape, [stride // base.itemsize for stride in array.strides])

    return pt.save(path, {name: view(array) for name, array in arrays.items()})


def damage(path, base):
    data = bytearray(path.read_bytes())
    data[data.index(base.tobytes()) + base.nbytes - base.itemsize] ^= 1
    path.write_bytes(data)


def columns_of(matrix, width):
    return {f"c{first}": matrix[:, first : first + width] for first in range(0, matrix.shape[1], width)}


@pytest.fixture
def source_reads(monkeypatch):
    """The size of each read of tensor data from a source file."""
    sizes = []
    read_into, read_strided = FileSource.read_into, FileSource.read_strided

    def counting(self, out, offset):
        sizes.append(len(out))
        read_into(self, out, offset)

    def counting_runs(self, out, offset, axes, run_bytes):
        sizes.extend([run_bytes] * int(np.prod([count for count, _, _ in axes])))
        read_strided(self, out, offset, axes, run_bytes)

    monkeypatch.setattr(FileSource, "read_into", counting)
    monkeypatch.setattr(FileSource, "read_strided", counting_runs)
    return sizes


@pytest.fixture
def scratch_writes(monkeypatch):
    sizes, write = [], ScratchFile.write
    monkeypatch.setattr(ScratchFile, "write", lambda self, data: (sizes.append(len(data)), write(self, data)))
    return sizes


@pytest.mark.parametrize("kernel", ["", "c", "portable"])
@pytest.mark.parametrize("size", [1, 2, 4, 8])
@pytest.mark.parametrize(
    ("rows", "columns", "pitch", "shift"),
    # The last three spread their output far enough for streaming stores, which only the first is aligned for.
    [(64, 64, 512, 0), (131, 203, 1629, 3), (150, 70, 1 << 16, 0), (150, 70, 1 << 16, 16), (150, 70, 65_552, 0)],
)
def test_each_kernel_transposes_as_numpy_does(monkeypatch, kernel, size, rows, columns, pitch, shift):
    monkeypatch.setenv(native.KERNEL_VARIABLE, kernel)
    stored = random_bits((columns, rows), f"u{size}")
    out, expected = (memoryview(mmap.mmap(-1, rows * pitch + shift))[shift:] for _ in range(2))
    np.ndarray((rows, columns), stored.dtype, expected, strides=(pitch, size))[...] = stored.T
    copy_strided(out, memoryview(stored.tobytes()), [(rows, size, pitch), (columns, rows * size, size)], size)
    assert np.array_equal(np.asarray(out), np.asarray(expected))


@pytest.mark.parametrize("size", [1, 2, 4, 8])
@pytest.mark.parametrize("first", [0, 1])
def test_every_other_column_is_transposed_as_numpy_does(size, first):
    stored = random_bits((70, 150), f"u{size}")
    expected = stored[:, first::2].T
    out, data = memoryview(bytearray(expected.nbytes)), memoryview(stored.tobytes())[first * size :]
    copy_strided(out, data, [(75, 2 * size, 70 * size), (70, 150 * size, size)], size)
    assert out == expected.tobytes()


@pytest.mark.parametrize("dtype", [None, "BF16"])
def test_a_transposed_matrix_is_read_once(tmp_path, source_reads, dtype):
    stored = normal(333, 2000)
    source = save_views(tmp_path / "in.pt", stored, {"w": stored.T})
    weightcast.convert(source, tmp_path / "out.zt", dtype=dtype, threads=2, fsync=False)
    assert stored.nbytes <= sum(source_reads) < 1.1 * stored.nbytes
    assert contents(tmp_path / "out.zt") == described({"w": stored.T.astype(NUMPY_TYPES[dtype or "F32"])})


@pytest.mark.parametrize("dtype", [None, "BF16"])
@pytest.mark.parametrize("options", [{}, {"compress": "zstd"}, {"chunk_bytes": 60_000}, {"chunk_bytes": 3000}])
def test_damage_to_a_transposed_matrix_is_found_however_it_is_cut(tmp_path, dtype, options):
    stored = normal(333, 2000)
    source = save_views(tmp_path / "in.pt", stored, {"w": stored.T})
    damage(source, stored)
    with pytest.raises(weightcast.DamagedError, match=r"'w'.*CRC-32"):
        weightcast.convert(source, tmp_path / "out.zt", dtype=dtype, threads=2, **options)


def test_a_follower_sees_transposed_matrices_in_order(tmp_path):
    stored = {f"w{number}": normal(333, 2000) for number in range(6)}
    views = {name: pt.view(pt.Storage(each.reshape(-1)), 0, (2000, 333), (1, 2000)) for name, each in stored.items()}
    pipeline, offsets = Pipeline.of(threads=2), []

    def follower(offset, piece):
        offsets.append(offset)
        # This gives the other worker time to come between two pieces, if it can.
        time.sleep(0.002)

    pipeline.follow = lambda source: follower
    with weightcast.open(pt.save(tmp_path / "in.pt", views)) as checkpoint:
        pipeline.run(map(checkpoint.fetch, checkpoint.names), Consumer())
    assert len(offsets) > len(stored)
    assert offsets == sorted(offsets)


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("shards", [{}, {"max_shard_size": 100_000}])
def test_many_column_views_share_one_transposed_copy(tmp_path, source_reads, scratch_writes, width, shards):
    matrix = normal(700, 384)
    source = save_views(tmp_path / "in.pt", matrix, views := columns_of(matrix, width))
    output = tmp_path / ("out" if shards else "out.safetensors")
    weightcast.convert(source, output, threads=2, fsync=False, **shards)
    assert sum(scratch_writes) == matrix.nbytes
    assert sum(source_reads) < 8 * matrix.nbytes
    assert contents(output) == described(views)


def test_a_few_column_views_need_no_scratch_file(tmp_path, scratch_writes):
    matrix = normal(700, 384)
    source = save_views(tmp_path / "in.pt", matrix, {"a": matrix[:, 0], "b": matrix[:, 9]})
    weightcast.convert(source, tmp_path / "out.safetensors", fsync=False)
    assert not scratch_writes


def test_damage_outside_every_column_view_is_found(tmp_path):
    matrix = normal(700, 384)
    source = save_views(tmp_path / "in.pt", matrix, columns_of(matrix[:, :40], 1))
    damage(source, matrix)
    with pytest.raises(weightcast.DamagedError, match="CRC-32"):
        weightcast.convert(source, tmp_path / "out.safetensors")


SLICES = st.builds(
    lambda start, count, step: slice(start, start + count * step, step),
    st.integers(0, 5),
    st.integers(1, 6),
    st.integers(1, 2),
)


@pytest.mark.usefixtures("either_kernel")
@settings(max_examples=40)
@given(
    boxes=st.lists(st.tuples(SLICES, SLICES, SLICES, st.integers(0, 199), st.permutations(range(3))), max_size=6),
    dtype=st.sampled_from(["U8", "F16", "F32", "F64"]),
    spare=st.sampled_from([0, 150, 199]),
    threads=st.integers(1, 3),
)
def test_any_view_beside_column_views_agrees_with_numpy(tmp_path, boxes, dtype, spare, threads):
    """A shifted view may run over the end of a row, or into a last row that the storage holds only a part of."""
    base = random_bits((8 * 7 * 200 + spare,), NUMPY_TYPES[dtype])
    views = columns_of(base[: 8 * 7 * 200].reshape(-1, 200)[:, :12], 1)
    for number, (*box, shift, order) in enumerate(boxes):
        width = min(20, len(base) - shift - 55 * 200)
        cube = as_strided(base[shift:], (8, 7, width), np.array([1400, 200, 1]) * base.itemsize)
        views[f"later{number}"] = cube[tuple(box)].transpose(order)
    source, output = save_views(tmp_path / "in.pt", base, views), tmp_path / "out.safetensors"
    weightcast.convert(source, output, chunk_bytes=1000, threads=threads, overwrite=True, fsync=False)
    assert contents(output) == described(views)
