"""A `.pt` that was unzipped, given as its folder, a folder above that, or its `data.pkl`."""

import pickle
import re
import resource
import zipfile

import numpy as np
import pytest

import weightcast
from support import contents, described, listing, normal, run
from support import torch_files as pt
from support.remedies import refusal, succeed
from weightcast.models.open import version_digest
from weightcast.places import place_at

ARRAYS = {"w": normal(30, 40), "steps": np.arange(5)}


def unzipped(folder, arrays=ARRAYS, **options):
    for name, data in pt.records(pt.tensors(arrays), **options).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


@pytest.mark.parametrize("byteorder", ["little", "big"])
@pytest.mark.parametrize("given", ["in", "in/model.pt", "in/model.pt/archive", "in/model.pt/archive/data.pkl"])
def test_any_path_to_it_opens_it(tmp_path, given, byteorder):
    unzipped(tmp_path / "in/model.pt/archive", byteorder=byteorder)
    assert contents(tmp_path / given) == described(ARRAYS)


def test_its_files_are_not_copied_as_side_files(tmp_path):
    unzipped(tmp_path / "in/pytorch_model.bin/archive")
    (tmp_path / "in/config.json").write_text("{}")
    weightcast.convert(tmp_path / "in", tmp_path / "out")
    assert listing(tmp_path / "out") == ["config.json", "model.safetensors"]
    assert contents(tmp_path / "out") == described(ARRAYS)


def test_the_constants_of_torchscript(tmp_path):
    constants, storages = pt.dumps((pt.tensor(normal(3)),))
    (unzipped(tmp_path / "in") / "constants.pkl").write_bytes(constants)
    (tmp_path / "in/constants").mkdir()
    (tmp_path / "in/constants/0").write_bytes(storages["0"].tobytes())
    assert contents(tmp_path / "in") == described(ARRAYS | {"constants.0": normal(3)})


def test_a_missing_or_short_file_is_refused_by_name(tmp_path):
    (unzipped(tmp_path / "in") / "data/0").write_bytes(b"short")
    assert "'w': its storage has 5 bytes" in refusal("inspect", tmp_path / "in")
    (tmp_path / "in/data/1").unlink()
    assert "lacks 1 file of data beside it: 'data/1'" in refusal("inspect", tmp_path / "in")


def test_a_key_cannot_lead_out_of_the_folder(tmp_path):
    (tmp_path / "secret").write_bytes(bytes(4800))
    path = unzipped(tmp_path / "in") / "data.pkl"
    path.write_bytes(path.read_bytes().replace(b"X\1\0\0\0000", b"X\x0c\0\0\0../../secret"))
    assert "not inside its folder" in refusal("inspect", path)


def test_one_of_several_is_converted_as_the_error_says(tmp_path):
    unzipped(tmp_path / "in/a")
    unzipped(tmp_path / "in/b", {"other": normal(2)})
    message = refusal("convert", tmp_path / "in", tmp_path / "out.zt")
    succeed("convert", re.search("such as '(.*)'", message)[1], tmp_path / "out.zt")
    assert contents(tmp_path / "out.zt") == described(ARRAYS)


def test_the_original_beside_it_is_preferred(tmp_path):
    unzipped(tmp_path / "in/archive", {"other": normal(2)})
    pt.save(tmp_path / "in/epoch.pt", pt.tensors(ARRAYS))
    assert contents(tmp_path / "in") == described(ARRAYS)


def test_a_dataset_of_that_name_is_not_taken_for_weights(tmp_path):
    (tmp_path / "data.pkl").write_bytes(pickle.dumps(ARRAYS))
    assert "no weights under a usual name" in refusal("inspect", tmp_path)


def test_many_storages_need_few_descriptors(tmp_path):
    arrays = {str(number): np.float32([number]) for number in range(300)}
    command = "convert", unzipped(tmp_path / "in", arrays), tmp_path / "out.zt"
    assert run(*command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))).returncode == 0
    assert contents(tmp_path / "out.zt") == described(arrays)


def test_a_changed_storage_changes_the_version_that_a_batch_goes_by(tmp_path):
    place = place_at(unzipped(tmp_path / "in") / "data.pkl")
    before = version_digest(place)
    (tmp_path / "in/data/0").write_bytes(b"changed")
    assert version_digest(place) != before


def test_a_sound_zip_that_inflates_too_far_is_read_once_it_is_unpacked(tmp_path):
    path = pt.save(tmp_path / "in.pt", {"log": "x" * 30_000_000, **pt.tensors(ARRAYS)})
    with zipfile.ZipFile(path) as archive:
        archive.extractall(tmp_path / "in")
        with zipfile.ZipFile(tmp_path / "deflated.pt", "w", zipfile.ZIP_DEFLATED) as deflated:
            for name in archive.namelist():
                deflated.writestr(name, archive.read(name))
    assert "unpack it first" in refusal("inspect", tmp_path / "deflated.pt")
    assert contents(tmp_path / "in") == described(ARRAYS)


@pytest.mark.parametrize("name", ["model.nemo", "weights.npz", "model_final.pkl"])
def test_a_folder_with_one_of_the_other_files_names_it(tmp_path, name):
    (tmp_path / name).write_bytes(pickle.dumps(ARRAYS))
    message = refusal("inspect", tmp_path)
    assert contents(tmp_path / re.search("it may be '(.*)'", message)[1]) == described(ARRAYS)
