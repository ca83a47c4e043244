"""Pickles that stand alone: from pickle itself, joblib and Paddle."""

import gzip
import pickle
import tracemalloc
import zlib

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import contents, described, normal
from support import other_files as other
from support import torch_files as pt

ARRAYS = {
    "w": normal(30, 40),
    "t": normal(20, 30).T,
    "small": np.arange(3),
    "empty": normal(0, 2),
    "bf16": normal(200, dtype=ml_dtypes.bfloat16),
    "u16": np.arange(200, dtype=np.uint16),
}


@pytest.fixture
def saved(tmp_path):
    def save(data, name="in"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return save


@pytest.mark.parametrize("protocol", range(6))
def test_numpy_arrays_under_every_protocol(saved, protocol):
    path = saved(pickle.dumps(ARRAYS | {"big": ARRAYS["w"].astype(">f4"), "epoch": 3}, protocol))
    assert contents(path, 100) == described(ARRAYS | {"big": ARRAYS["w"]})


@pytest.mark.parametrize("protocol", range(6))
def test_torch_tensors_under_every_protocol(saved, protocol):
    path = saved(pt.dumps({name: other.embedded(array) for name, array in ARRAYS.items()}, protocol)[0])
    assert contents(path, 100) == described(ARRAYS)


def test_one_tensor_under_two_names_is_a_tie_but_equal_keys_are_not(saved):
    shared = other.embedded(normal(3))
    path = saved(pt.dumps({"a": shared, "b": shared, "c": other.embedded(normal(3, seed=1))}, 4)[0])
    with weightcast.open(path) as checkpoint:
        assert [tensor.tied_to for tensor in checkpoint] == [None, "a", None]


@pytest.mark.parametrize("quoted", [False, True], ids=["protocol 2", "protocol 0"])
def test_arrays_from_python_2(saved, quoted):
    data = ARRAYS["w"].tobytes()
    text = b"S" + repr(data)[1:].encode() + b"\n" if quoted else b"T" + len(data).to_bytes(4, "little") + data
    pickled = (
        b"(dp0\nS'w'\ncnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(I0\ntS'b'\ntR(I1\n(I30\nI40\nt"
        b"cnumpy\ndtype\n(S'f4'\nI0\nI1\ntR(I3\nS'<'\nNNNI-1\nI-1\nI0\ntbI00\n" + text + b"tbs."
    )
    assert np.array_equal(pickle.loads(pickled.replace(b".core", b"._core"), encoding="latin1")["w"], ARRAYS["w"])
    assert contents(saved(pickled)) == described({"w": ARRAYS["w"]})


def test_jax_arrays(saved):
    _, arguments, state = ARRAYS["w"].__reduce__()
    array = pt.Object("jax._src.array._reconstruct_array", (pt.Global("numpy._reconstruct"), arguments, state, {}))
    assert contents(saved(pt.dumps({"w": array}, 4)[0])) == described({"w": ARRAYS["w"]})


@pytest.mark.parametrize("alignment", [None, 16])
@pytest.mark.parametrize("compress", [bytes, zlib.compress, gzip.compress])
def test_joblib_with_arrays_of_other_things_between_the_tensors(saved, compress, alignment):
    others = {"text": np.array(["abc"]), "when": np.zeros(3, "M8[s]"), "table": np.zeros(2, "i4,f4"), "n": np.array(1)}
    objects = np.array([None, other.embedded(normal(2))], object)
    path = saved(compress(other.joblib({**others, "objects": objects, **ARRAYS}, alignment)))
    assert contents(path, 100) == described({"objects.1": normal(2), **ARRAYS})
    assert weightcast.inspect(path).format == "joblib"


def test_paddle_state_has_bf16_and_scalars_and_joins_slices(saved):
    expected = {"scale": np.array(2, np.float32), "b": ARRAYS["bf16"], "w": ARRAYS["bf16"].reshape(20, 10)}
    stored = {name: array.view(np.uint16) if array.ndim else array for name, array in expected.items()}
    path = saved(pickle.dumps(other.paddle_state(stored, sliced="w"), 2))
    assert contents(path, 100) == described(expected)
    assert weightcast.inspect(path).format == "paddle"


def test_paddle_tensors_in_a_nested_checkpoint(saved):
    bits = ARRAYS["bf16"].view(np.uint16)
    model = {"w": other.paddle_tensor(bits), "d": pt.Object("builtins.eval", ("data", {"data": ARRAYS["w"]}))}
    path = saved(pt.dumps({"model": model, "epoch": 1}, 4)[0])
    assert contents(path) == described({"w": ARRAYS["bf16"], "d": ARRAYS["w"]})


def test_paddles_static_graphs_are_known_by_their_suffix(saved):
    path = saved(pickle.dumps({"w": ARRAYS["bf16"].view(np.uint16)}), "model.pdparams")
    assert contents(path) == described({"w": ARRAYS["bf16"]})


def without(state, key):
    return {name: value for name, value in state.items() if name != key}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (pickle.dumps(ARRAYS)[:3000], "truncated"),
        (other.joblib(ARRAYS)[:3000], "truncated"),
        (pickle.dumps(ARRAYS) + b"xyz", "3 trailing bytes"),
        (pickle.dumps(ARRAYS) * 2, "several pickles in a row"),
        (pickle.dumps(ARRAYS, 5, buffer_callback=lambda buffer: False), "out of band"),
        (pickle.dumps(without(other.paddle_state(ARRAYS, sliced="w"), "w@@.1")), "'w': its slices are missing"),
        (pt.dumps([pt.Object("torch.storage._load_from_bytes", (bytes(300),))], 4)[0], "storages is malformed"),
        (pt.dumps([pt.Object("joblib.numpy_pickle.NDArrayWrapper", state={})])[0], "joblib before 0.10"),
        (pt.dumps([pt.Object("sklearn.svm.SVC")])[0], "no torch tensors or numpy arrays.*'sklearn.svm.SVC'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_pickles_are_refused_without_advice_to_load_them(saved, data, cause):
    with pytest.raises(weightcast.Error, match=cause) as caught:
        weightcast.open(saved(data))
    assert "load" not in caught.value.remedy.lower().replace("download", "")


def test_text_that_is_not_as_long_as_its_array_is_refused(saved):
    data = pickle.dumps({"w": np.full(300, 200, np.uint8)}, 2)
    with pytest.raises(weightcast.DamagedError, match="more than the 300 bytes"):
        contents(saved(data.replace("È".encode() * 2, b"abcd", 1)))


def test_data_of_an_unknown_library_gets_a_warning(saved, tmp_path):
    path = saved(pt.dumps({"w": ARRAYS["w"], "v": pt.Object("other.Tensor", (bytes(100_000),))}, 4)[0])
    assert "kB of the pickle is binary data" in weightcast.convert(path, tmp_path / "out.zt").warnings[0]


def test_many_embedded_storages_get_no_such_warning(saved, tmp_path):
    path = saved(pt.dumps({str(number): other.embedded(normal(20)) for number in range(400)})[0])
    assert weightcast.convert(path, tmp_path / "out.zt").warnings == ()


@pytest.mark.parametrize(
    "dump",
    [
        lambda array: pickle.dumps([array], 2),
        lambda array: pickle.dumps([array], 5),
        lambda array: pt.dumps([other.embedded(array)], 2)[0],
        lambda array: pt.dumps([other.embedded(array)], 4)[0],
        lambda array: other.joblib([array]),
    ],
)
def test_arrays_stay_in_the_file(saved, tmp_path, dump):
    weightcast.convert(saved(dump(normal(9))), tmp_path / "imports.zt", fsync=False)
    path = saved(dump(normal(2 << 20)))
    tracemalloc.start()
    try:
        weightcast.convert(path, tmp_path / "out.zt", threads=1, fsync=False)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 << 20
    assert contents(tmp_path / "out.zt") == described({"0": normal(2 << 20)})
