"""Finding and naming the tensors in a pickle."""

import argparse
import collections
import pathlib
import sys

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import contents, described, normal
from support import torch_files as pt
from weightcast.formats.common import limits

W = normal(2, 3)


def names(tmp_path, root, **options):
    with weightcast.open(pt.save(tmp_path / "in.pt", root), **options) as checkpoint:
        return checkpoint.names


def raw(tmp_path, pickled):
    return pt.write_zip(tmp_path / "in.pt", {"data.pkl": pickled})


def test_keys_and_indices_join_with_dots(tmp_path):
    w = pt.tensor(W)
    root = {"state": {0: {"m": w}, None: w}, "history": [w, (1, w)], pt.Global("a.Callback"): {"best": w}, ("x", 1): w}
    assert names(tmp_path, root) == ["state.0.m", "state.None", "history.0", "history.1.1", "a.Callback.best", "x.1"]
    assert names(tmp_path, w) == ["tensor"]


def test_tensors_inside_unknown_objects_are_found(tmp_path):
    w = pt.tensor(W)
    root = {
        "args": argparse.Namespace(path=pathlib.PurePosixPath("runs"), mean=w),
        "slots": pt.Object("m.Slots", state=(None, {"a": w})),
        "easy": pt.Object("m.EasyDict", (w,), state={"a": w}, items={"a": w}),
        "tuple": pt.Object("m.Pair", (1, w)),
        "queue": collections.deque([w]),
        "default": collections.defaultdict(list, a=w),
    }
    assert names(tmp_path, root) == ["args.mean", "slots.a", "easy.a", "tuple.1", "queue.0", "default.a"]


def test_a_module_gives_its_state_dict_and_says_what_else_it_holds(tmp_path):
    weight = pt.Object("torch._utils._rebuild_parameter", (pt.tensor(W), True, None))
    shared = pt.module({"weight": weight, "bias": None}, _flat_weights=[weight])
    buffers = {"mean": pt.tensor(W), "mask": pt.tensor(W)}
    root = pt.module({}, buffers, {"model": shared, "head": shared}, _non_persistent_buffers_set={"mask"})
    shared.state["parent"] = [root]
    with weightcast.open(pt.save(tmp_path / "in.pt", root)) as checkpoint:
        assert checkpoint.names == ["mean", "mask", "model.weight", "head.weight"]
        assert checkpoint.fetch("head.weight").tied_to == "model.weight"
        assert checkpoint.notes == ("Found 1 tensor that state_dict() would omit: 'mask'.",)


def test_subclasses_give_their_data_and_their_attributes(tmp_path):
    inner = pt.tensor(W)
    call = "torch._tensor._rebuild_from_type_v2"
    subclass = pt.Object(call, (pt.Global(inner.function), pt.Global("m.T"), inner.arguments, {"scale": pt.tensor(W)}))
    wrapper = pt.Object(
        call, (pt.Global("torch._utils._rebuild_wrapper_subclass"), pt.Global("m.D"), (), {"local": inner})
    )
    path = pt.save(tmp_path / "in.pt", {"a": subclass, "b": wrapper})
    assert contents(path) == described({"a": W, "a.scale": W, "b.local": W})


@pytest.mark.parametrize("protocol", [2, 3, 5])
def test_numpy_arrays_of_numbers_are_tensors(tmp_path, protocol):
    arrays = {
        "c": W,
        "fortran": np.asfortranarray(normal(2, 3, 4)),
        "permuted": normal(2, 3, 4).transpose(1, 0, 2),
        "empty": normal(0),
        "bf16": W.astype(ml_dtypes.bfloat16),
    }
    boxed = np.empty(1, object)
    boxed[0] = W
    others = {"scalar": np.float64(1), "text": np.array(["a"]), "big": W.astype(">f4"), "boxed": boxed}
    path = pt.save(tmp_path / "in.pt", arrays | others, protocol=protocol)
    expected = arrays | {"big": W, "boxed.0": W}
    assert contents(path) == described(expected)
    with weightcast.open(path) as checkpoint:
        assert described({name: checkpoint[name] for name in checkpoint.names}) == described(expected)


@pytest.mark.parametrize(
    ("flags", "change"),
    [({"conj": True}, np.conj), ({"neg": True}, np.negative), ({"neg": True, "conj": True}, lambda z: -np.conj(z))],
)
def test_conj_and_neg_flags_are_applied_and_are_no_tie(tmp_path, flags, change):
    z = np.complex64([1 + 2j, 0, -3j])
    storage = pt.Storage(z)
    path = pt.save(
        tmp_path / "in.pt", {"z": pt.view(storage, 0, (3,), (1,)), "v": pt.view(storage, 0, (3,), (1,), flags)}
    )
    weightcast.convert(path, tmp_path / "out.zt")
    assert contents(tmp_path / "out.zt") == described({"z": z, "v": change(z)})


def test_cycles_end_even_when_everything_refers_to_everything(tmp_path):
    objects = [pt.Object("m.Node", state={"w": pt.tensor(W)}) for _ in range(30)]
    for each in objects:
        each.state["peers"] = objects
    root = {"first": objects[0], "last": objects[-1]}
    root["self"] = root
    found = names(tmp_path, root)
    assert len(found) == 60
    assert {"first.w", "last.w"} <= set(found)


def test_shared_objects_without_tensors_cost_nothing(tmp_path):
    laughs = [0]
    for _ in range(60):
        laughs = [laughs, laughs]
    assert names(tmp_path, {"laughs": laughs, "w": pt.tensor(W)}) == ["w"]


def test_fan_out_to_a_tensor_is_limited(tmp_path):
    laughs = [pt.tensor(W)]
    for _ in range(60):
        laughs = [laughs, laughs]
    with pytest.raises(weightcast.UnsupportedError, match=r"fan-out .* over the limit of 200,000"):
        names(tmp_path, laughs)


def test_nesting_is_limited(tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match="nesting is 1,001, over the limit"):
        weightcast.open(raw(tmp_path, b"\x80\x02)" + b"\x85" * 200_000 + b"."))


@pytest.mark.parametrize(
    ("declaration", "cause"),
    [
        (b"\x8e" + (1 << 60).to_bytes(8, "little"), "ends before it is complete"),
        (b"X\xff\xff\xff\xff", "ends before it is complete"),
        (b"r\xff\xff\xff\xff", "malformed at byte 2"),
    ],
    ids=["bytes", "text", "memo"],
)
def test_a_pickle_that_declares_more_than_it_holds_is_refused(tmp_path, declaration, cause):
    with pytest.raises(weightcast.DamagedError, match=cause):
        weightcast.open(raw(tmp_path, b"\x80\x04" + declaration + b"some padding."))


@pytest.mark.parametrize(
    "template",
    [
        b"cos\nmkdir\n(V%s\ntR.",
        b"(V%s\nios\nmkdir\n.",
        b"(cos\nmkdir\nV%s\no.",
        b"\x8c\x02os\x8c\x05mkdir\x93V%s\n\x85\x81.",
        b"cthis\ns\n0cbuiltins\nopen\n(V%s\nVw\ntR}b.",
    ],
)
def test_a_pickle_that_names_a_callable_never_calls_or_imports_it(tmp_path, template):
    side_effect = tmp_path / "side_effect"
    report = weightcast.inspect(raw(tmp_path, template % bytes(side_effect)))
    assert {"os.mkdir", "builtins.open"} & set(report.classes)
    assert not side_effect.exists()
    assert "this" not in sys.modules


def test_a_storage_that_no_tensor_reaches_is_reported(tmp_path):
    path = pt.save(tmp_path / "in.pt", {"w": pt.tensor(W), "odd": pt.Object("m.rebuild", (pt.Storage(normal(250)),))})
    notes = weightcast.convert(path, tmp_path / "out.zt").notes
    assert "Left out 1 stored storage (1 kB) that no tensor reaches: 'archive/data/1'." in notes


def test_a_meta_tensor_is_refused_unless_it_is_left_out(tmp_path):
    meta = pt.Object("torch._utils._rebuild_meta_tensor_no_storage", (pt.Global("torch.float32"), (2,), (1,), False))
    root = {"w": pt.tensor(W), "ghost": meta}
    with pytest.raises(weightcast.UnsupportedError, match=r"'ghost'.*meta tensor"):
        names(tmp_path, root)
    assert names(tmp_path, root, exclude="ghost") == ["w"]


def test_colliding_names_are_refused(tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match=r"'a\.0'.*collide"):
        names(tmp_path, {"a.0": pt.tensor(W), "a": [pt.tensor(W)]})


def test_the_weights_of_a_training_checkpoint_are_taken_by_default(tmp_path):
    w = pt.tensor(W)
    root = {"epoch": 3, "state_dict": {}, "module": {"m": w}, "model": {"w": w}, "ema": {"inner": {"e": w}}}
    assert names(tmp_path, root) == ["w"]
    assert names(tmp_path, root, key="ema.inner") == ["e"]
    assert names(tmp_path, root, all=True) == ["module.m", "model.w", "ema.inner.e"]
    assert names(tmp_path, root | {"own": w}) == ["module.m", "model.w", "ema.inner.e", "own"]
    assert names(tmp_path, {"model.w": w}) == ["model.w"]
    with pytest.raises(weightcast.MissingTensorError, match="'module', 'model', 'ema'"):
        names(tmp_path, root, key="em")
    report = weightcast.convert(tmp_path / "in.pt", tmp_path / "out.zt")
    assert report.key == "model"
    assert report.left_out == ("module.m", "ema.inner.e")
    assert "'epoch'" in report.notes[-1]


@pytest.mark.parametrize("protocol", [2, 4])
def test_any_object_can_be_a_key_and_none_hides_another(tmp_path, protocol):
    w = pt.tensor(W)
    table = dict.fromkeys([np.int64(7), np.str_("é"), b"raw", (0, (1, 2)), pt.tensor(W), frozenset({1})], w)
    path = pt.save(tmp_path / "in.pt", {"d": table, "o": pt.Object("m.Bank", state=table)}, protocol=protocol)
    keys = ["7", "é", "raw", "0.1.2", "4", "5"]
    assert list(contents(path)) == [f"{owner}.{key}" for owner in "do" for key in keys]
    with pytest.raises(weightcast.UnsupportedError, match="'1': two tensors collide"):
        names(tmp_path, pt.Object("m.Bank", state={1: w, "1": pt.tensor(W)}))


def test_the_default_key_never_takes_a_sibling_for_its_own(tmp_path):
    assert names(tmp_path, {"model": {"w": pt.tensor(W)}, "model.ema": {"w": pt.tensor(W)}}) == [
        "model.w",
        "model.ema.w",
    ]


@pytest.mark.parametrize(("name", "cause"), [("PICKLE_MEMORY", "objects in bytes"), ("TENSORS", "number of tensors")])
def test_counts_are_limited(tmp_path, monkeypatch, name, cause):
    monkeypatch.setattr(limits, name, limits.Limit(getattr(limits, name).subject, 5))
    with pytest.raises(weightcast.UnsupportedError, match=f"{cause} is .*over the limit of 5"):
        names(tmp_path, [pt.tensor(W)] * 6)
