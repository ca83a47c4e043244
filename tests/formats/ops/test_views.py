import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import weightcast
from support import NUMPY_TYPES, contents, described, normal, random_bits
from support import torch_files as pt
from support.plain_files import load_safetensors

AXES = st.lists(st.tuples(st.integers(0, 7), st.sampled_from([0, 1, 1, 2, 3, 7, 20, 49, 600, 3000])), max_size=4)
CHUNKS = st.sampled_from([1, 3, 8, 50, 1000, 1 << 20])


def strided(base, offset, shape, strides):
    return as_strided(base[offset:], shape, [stride * base.itemsize for stride in strides])


@pytest.mark.usefixtures("either_kernel")
@settings(max_examples=80)
@given(
    views=st.lists(st.tuples(AXES, st.integers(0, 9)), min_size=1, max_size=3),
    dtype=st.sampled_from(["U8", "F16", "F32", "F64", "C64"]),
    chunk_bytes=CHUNKS,
    threads=st.integers(1, 5),
    target=st.sampled_from([None, "BF16", "F64"]),
    compression=st.sampled_from([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]),
)
def test_any_view_agrees_with_numpy(tmp_path, views, dtype, chunk_bytes, threads, target, compression):
    size = max(offset + 1 + sum(max(count - 1, 0) * stride for count, stride in axes) for axes, offset in views)
    base = (np.abs(normal(size)) * 50).astype(NUMPY_TYPES[dtype])
    storage, root, expected = pt.Storage(base), {}, {}
    for number, (axes, offset) in enumerate(views):
        shape, strides = [count for count, _ in axes], [stride for _, stride in axes]
        root[f"t{number}"] = pt.view(storage, offset, shape, strides)
        array = strided(base, offset, shape, strides)
        expected[f"t{number}"] = array.astype(NUMPY_TYPES[target]) if target and dtype[0] == "F" else array
    source, output = pt.save(tmp_path / "in.pt", root, compression), tmp_path / "out.safetensors"
    weightcast.convert(
        source, output, dtype=target, chunk_bytes=chunk_bytes, threads=threads, overwrite=True, fsync=False
    )
    assert load_safetensors(output)[0] == described(expected)


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("dtype", ["U8", "BF16", "F32", "F64", "C128"])
@pytest.mark.parametrize(
    ("shape", "order"),
    [((1031, 523), (1, 0)), ((512, 1024), (1, 0)), ((3, 90001), (1, 0)), ((37, 18, 5, 67), (3, 1, 0, 2))],
)
def test_permutations_larger_than_a_tile_agree_with_numpy(tmp_path, dtype, shape, order):
    array = random_bits(shape, NUMPY_TYPES[dtype])
    permuted = array.transpose(order)
    view = pt.view(pt.Storage(array.reshape(-1)), 0, permuted.shape, [s // array.itemsize for s in permuted.strides])
    path = pt.save(tmp_path / "in.pt", {"w": view})
    for chunk_bytes in (10_000, 1 << 20):
        assert contents(path, chunk_bytes) == described({"w": permuted})


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("compress", [None, "zstd"])
@pytest.mark.parametrize(("rows", "pitch"), [(2500, 2500), (300, 300), (1300, 1400)])
def test_a_transposed_cast_agrees_with_numpy_and_counts_only_what_it_views(tmp_path, compress, rows, pitch):
    stored = normal(333, pitch)
    stored[:, rows:] = stored[7, 9] = 1e9
    source = pt.save(tmp_path / "in.pt", {"w": pt.view(pt.Storage(stored.reshape(-1)), 0, (rows, 333), (1, pitch))})
    options = {"dtype": "f16", "on_overflow": "saturate", "compress": compress, "overwrite": True}
    for chunk_bytes in (3000, 1 << 20):
        assert weightcast.convert(source, tmp_path / "out.zt", chunk_bytes=chunk_bytes, **options).overflowed == 1
        assert contents(tmp_path / "out.zt") == described({"w": stored[:, :rows].T.clip(max=65504).astype("f2")})


@pytest.mark.parametrize(
    ("offset", "shape", "strides"), [(1, (6,), (1,)), (0, (2, 3), (4, 1)), (6, (), ()), (0, (2,), (-1,))]
)
def test_a_view_outside_its_storage_is_refused(tmp_path, offset, shape, strides):
    path = pt.save(tmp_path / "in.pt", {"w": pt.view(pt.Storage(normal(6)), offset, shape, strides)})
    with pytest.raises(weightcast.DamagedError, match=r"'w'.*(out of range|negative)"):
        weightcast.open(path)


def test_an_expansion_past_the_limit_is_refused_at_open(tmp_path):
    path = pt.save(tmp_path / "in.pt", {"w": pt.view(pt.Storage(normal(1)), 0, (1 << 20, 1 << 20), (0, 0))})
    with pytest.raises(weightcast.UnsupportedError, match="limit"):
        weightcast.open(path)
