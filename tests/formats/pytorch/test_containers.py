"""The zip and the legacy stream."""

import re
import zipfile

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import contents, described, flip_bit, normal
from support import torch_files as pt

ARRAYS = {"w": normal(30, 40), "steps": np.arange(5), "z": normal(3).astype(np.complex64) * (1 + 2j)}


@pytest.mark.parametrize("protocol", range(1, 6))
@pytest.mark.parametrize("save", [pt.save, pt.save_legacy])
def test_every_pickle_protocol(tmp_path, save, protocol):
    assert contents(save(tmp_path / "in.pt", pt.tensors(ARRAYS), protocol=protocol)) == described(ARRAYS)


def test_big_endian_storages_are_swapped_by_component(tmp_path):
    arrays = {**ARRAYS, "untyped": np.arange(4, dtype=np.uint16), "bf16": normal(4, dtype=ml_dtypes.bfloat16)}
    assert contents(pt.save(tmp_path / "in.pt", pt.tensors(arrays), byteorder="big"), 24) == described(arrays)


@pytest.mark.parametrize("folder", ["", "model/", "outer/modèle/", "model\\"])
def test_a_rezipped_archive_with_files_that_a_desktop_adds(tmp_path, folder):
    members = {folder + name: data for name, data in reversed(pt.records(pt.tensors(ARRAYS)).items())}
    litter = {
        "__MACOSX/model/._data.pkl": b"x",
        f"{folder}.DS_Store": b"x",
        f"{folder}data/Thumbs.db": b"x",
        "empty/": b"",
    }
    path = pt.write_zip(tmp_path / "in.pt", litter | members, "", zipfile.ZIP_DEFLATED)
    assert contents(path, 100) == described(ARRAYS)
    assert weightcast.verify(path).notes == ()


def test_zip64_sizes_and_offsets_and_a_comment(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 8)
    path = pt.save(tmp_path / "in.pt", pt.tensors(ARRAYS))
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = b"PK\x05\x06 is the magic that ends a zip"
    assert b"PK\x06\x06" in path.read_bytes()
    assert contents(path) == described(ARRAYS)


def test_a_file_saved_with_crc_off_is_reported_as_unchecked(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "crc32", lambda *_: 0)
    path = pt.save(tmp_path / "in.pt", pt.tensors(ARRAYS))
    report = weightcast.verify(path)
    assert report.checked_bytes == 0
    assert report.unchecked_bytes == sum(array.nbytes for array in ARRAYS.values())
    assert contents(path) == described(ARRAYS)


def test_a_flipped_bit_in_the_pickle_is_caught(tmp_path):
    path = pt.save(tmp_path / "in.pt", pt.tensors(ARRAYS))
    flip_bit(path, path.read_bytes().index(b"steps"))
    with pytest.raises(weightcast.DamagedError, match=r"data\.pkl.*CRC-32"):
        weightcast.open(path)


@pytest.mark.parametrize("save", [pt.save, pt.save_legacy])
@pytest.mark.parametrize("missing", [300, 3000])
def test_a_truncated_file_says_how_much_is_missing(tmp_path, save, missing):
    path = save(tmp_path / "in.pt", pt.tensors(ARRAYS))
    path.write_bytes(path.read_bytes()[:-missing])
    with pytest.raises(weightcast.DamagedError, match=r"truncated.* bytes are missing") as caught:
        weightcast.open(path)
    stated = int(re.search(r"([\d,]+) bytes are missing", str(caught.value))[1].replace(",", ""))
    # A zip that has lost its directory can only give a lower bound.
    assert missing - (250 if save is pt.save else 0) <= stated <= missing


@pytest.mark.parametrize("save", [pt.save, pt.save_legacy])
def test_trailing_bytes_are_refused(tmp_path, save):
    path = save(tmp_path / "in.pt", pt.tensors(ARRAYS))
    path.write_bytes(path.read_bytes() + b"extra")
    with pytest.raises(weightcast.DamagedError, match="5 trailing bytes"):
        weightcast.open(path)


def test_a_checkpoint_inside_an_ordinary_zip_is_named(tmp_path):
    path = pt.write_zip(tmp_path / "in.pt", {"README": b"", "best.pth": b"PK"}, "run/")
    with pytest.raises(weightcast.UnsupportedError, match=r"'run/best\.pth'\nUnzip"):
        weightcast.open(path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data/0": b"short"}, "has 5 bytes, and should have 4,800"),
        ({"byteorder": b"middle"}, "byte order 'middle' is unknown"),
    ],
)
def test_records_that_contradict_the_pickle_are_refused(tmp_path, change, cause):
    with pytest.raises(weightcast.DamagedError, match=cause):
        weightcast.open(pt.write_zip(tmp_path / "in.pt", pt.records(pt.tensors(ARRAYS)) | change))


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_duplicate_record_is_refused(tmp_path):
    path = pt.save(tmp_path / "in.pt", pt.tensors(ARRAYS))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("archive/data/0", bytes(4800))
    with pytest.raises(weightcast.DamagedError, match="duplicate record 'archive/data/0'"):
        weightcast.open(path)


def patch_directory(path, name, field_offset, value):
    data = bytearray(path.read_bytes())
    entry = data.rindex(name) - 46
    data[entry + field_offset : entry + field_offset + 4] = value.to_bytes(4, "little")
    path.write_bytes(data)


def test_overlapping_records_are_refused(tmp_path):
    path = pt.save(tmp_path / "in.pt", pt.tensors(ARRAYS))
    patch_directory(path, b"archive/data/1", 42, 1000)
    with pytest.raises(weightcast.DamagedError, match="'archive/data/0' overlaps another"):
        weightcast.open(path)


@pytest.mark.parametrize(
    ("declared", "cause"),
    [(1 << 30, "can't hold the 1,073,741,824"), (1004, "only 1,000 of 1,004"), (996, "more than the 996 bytes")],
)
def test_deflated_data_must_be_as_long_as_declared(tmp_path, declared, cause):
    members = pt.records({"w": pt.view(pt.Storage(np.zeros(declared, np.uint8)[:1004]), 0, (4,), (1,))})
    path = pt.write_zip(tmp_path / "in.pt", members | {"data/0": bytes(1000)}, compression=zipfile.ZIP_DEFLATED)
    patch_directory(path, b"archive/data/0", 24, declared)
    with pytest.raises(weightcast.DamagedError, match=cause):
        contents(path)


def test_legacy_storage_views_select_their_window(tmp_path):
    base = pt.Storage(np.arange(10, dtype=np.float32))
    window = pt.Storage(base.data, window=(base, 4, 5))
    path = pt.save_legacy(tmp_path / "in.pt", {"w": pt.view(window, 1, (2,), (2,))})
    assert contents(path) == described({"w": np.float32([5, 7])})
    with pytest.raises(weightcast.DamagedError, match="out of range: they need 40 of 36 bytes"):
        weightcast.open(pt.save_legacy(path, {"w": pt.view(window, 1, (5,), (1,))}))


def test_a_legacy_pickle_longer_than_the_first_read(tmp_path):
    path = pt.save_legacy(tmp_path / "in.pt", {"log": "x" * 2_000_000, "losses": [0.5] * 100_000, **pt.tensors(ARRAYS)})
    assert contents(path) == described(ARRAYS)


def test_a_python_2_pickle(tmp_path):
    pickled = (
        b"\x80\x02ccollections\nOrderedDict\n]](U\x05caf\xc3\xa9ctorch.nn.parameter\nParameter\n"
        b"ctorch._utils\n_rebuild_tensor\n((U\x07storagectorch.cuda\nFloatStorage\nS'0'\nU\x06cuda:1L2L\nNtQ"
        b"\x8a\x00\x8a\x01\x02\x85\x8a\x01\x01\x85tR\x85R(NNI01\nI00\ntbea\x85R."
    )
    path = pt.write_zip(tmp_path / "in.pt", {"data.pkl": pickled, "data/0": np.float32([1, 2]).tobytes()})
    assert contents(path) == described({"café": np.float32([1, 2])})


def test_torchscript_attributes_and_frozen_constants(tmp_path):
    layer = pt.Object("__torch__.Linear", state={"training": False, "weight": pt.tensor(ARRAYS["w"])})
    constants, storages = pt.dumps((pt.tensor(ARRAYS["steps"]),))
    members = pt.records(pt.Object("__torch__.Net", state={"model": layer}))
    members |= {"constants.pkl": constants, "constants/0": storages["0"].tobytes(), "code/__torch__.py": b"class Net"}
    expected = {"model.weight": ARRAYS["w"], "constants.0": ARRAYS["steps"]}
    assert contents(pt.write_zip(tmp_path / "in.pt", members)) == described(expected)


def test_a_pickle_that_inflates_beyond_reason_is_refused_unread(tmp_path):
    with zipfile.ZipFile(tmp_path / "in.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", b"]" * 40_000_000)
    with pytest.raises(weightcast.UnsupportedError, match=r"deflated size is \d+, over the limit of 100"):
        weightcast.open(tmp_path / "in.pt")
