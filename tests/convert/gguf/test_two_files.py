"""A model and its vision part appear together, wherever and however they are written."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import weightcast
from support import listing, run
from support.language_models import metadata_in, save_language_model, types_in
from support.mock_s3 import BUCKET
from support.vision_model import save_vision_model

BOTH = ["m.gguf", "mmproj-m.gguf"]
TOWER_MATRIX = "visual.merger.mlp.0.weight"


@pytest.fixture
def source(tmp_path):
    return save_vision_model(tmp_path / "source")


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def test_only_the_language_model_is_quantized_and_gets_the_users_keys(source, out):
    report = weightcast.convert(source, out / "m.gguf", quantize="q8_0", metadata={"general.name": "Own"}, strict=True)
    assert listing(out) == BOTH
    assert {file.name: file.size for file in report.files} == {name: (out / name).stat().st_size for name in BOTH}
    assert {(each.source_name.startswith("visual."), each.file) for each in report.tensors} == {*enumerate(BOTH)}
    assert report.left_out == ()
    assert ["Q8_0" in types_in(out / name).values() for name in BOTH] == [True, False]
    assert [metadata_in(out / name).get("general.name") == "Own" for name in BOTH] == [True, False]


def test_diff_proves_each_file(source, out, tmp_path):
    weightcast.convert(source, out / "m.gguf", dtype="f16")
    other = save_vision_model(tmp_path / "other", **{TOWER_MATRIX: np.ones((32, 32), np.float32)})
    assert [weightcast.diff(source, out / name, dtype="f16", files=True).equal for name in BOTH] == [True, True]
    assert [weightcast.diff(other, out / name, dtype="f16").equal for name in BOTH] == [True, False]


def test_text_only_writes_the_same_model_alone(source, out, tmp_path):
    weightcast.convert(source, tmp_path / "m.gguf")
    assert run("convert", source, out / "m.gguf", "--text-only", "--strict").returncode == 0
    assert listing(out) == ["m.gguf"]
    assert (out / "m.gguf").read_bytes() == (tmp_path / "m.gguf").read_bytes()


def test_text_only_is_refused_for_a_folder_that_would_need_its_tower(source, tmp_path):
    with pytest.raises(weightcast.OptionError, match="--text-only is for GGUF"):
        weightcast.convert(source, tmp_path / "folder", text_only=True)
    weightcast.convert(save_language_model(tmp_path / "text"), tmp_path / "folder", text_only=True, strict=True)


def test_a_stream_takes_the_language_model_with_a_warning(source):
    assert "text-only" in [each.code for each in weightcast.convert(source, io.BytesIO(), to="gguf").remarks]


@pytest.mark.parametrize("name", BOTH)
def test_neither_file_is_replaced_without_overwrite(source, out, name):
    (out / name).write_bytes(b"theirs")
    with pytest.raises(weightcast.DestinationExistsError) as refusal:
        weightcast.convert(source, out / "m.gguf")
    assert (refusal.value.path, listing(out)) == (str(out / name), [name])
    weightcast.convert(source, out / "m.gguf", overwrite=True)
    assert [metadata_in(out / each)["general.architecture"] for each in BOTH] == ["qwen2vl", "clip"]


def test_an_overflow_in_the_tower_leaves_neither(out, tmp_path):
    source = save_vision_model(tmp_path / "source", **{TOWER_MATRIX: np.full((32, 32), 1e9, np.float32)})
    with pytest.raises(weightcast.CastOverflowError, match=TOWER_MATRIX):
        weightcast.convert(source, out / "m.gguf", dtype="f16")
    assert listing(out) == []


def test_the_sums_cover_both(source, out):
    weightcast.convert(source, out / "m.gguf", checksums=True, verify=True)
    assert sorted(line.split()[1] for line in (out / "m.gguf.sha256").read_text().splitlines()) == BOTH
    assert run("verify", out / "m.gguf").returncode == 0
    weightcast.convert(source, out / "m.gguf", text_only=True, overwrite=True, dtype="f16", checksums=True)
    assert run("verify", out / "m.gguf").returncode == 0


def test_a_split_model_has_one_vision_part(source, out):
    weightcast.convert(source, out / "m.gguf", max_shard_size="80kB")
    assert listing(out) == ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "mmproj-m.gguf"]


def test_a_folder_has_both_and_opens_as_its_language_model(source, out):
    for _ in range(2):
        weightcast.convert(source, out, to="gguf", overwrite=True)
    assert listing(out) == ["mmproj-model.gguf", "model.gguf"]
    assert weightcast.inspect(out).metadata["general.architecture"] == "qwen2vl"


def test_an_object_store_gets_both(source, out, mock_s3):
    weightcast.convert(source, out / "m.gguf")
    weightcast.convert(source, f"s3://{BUCKET}/m.gguf")
    assert all(weightcast.diff(out / name, f"s3://{BUCKET}/{name}") for name in BOTH)


def statuses(folder):
    (folder / "jobs.toml").write_text('[[job]]\nsource = "source"\ndestination = "out/m.gguf"\n')
    with ThreadPoolExecutor(1) as pool:
        return [job.status for job in weightcast.batch(folder / "jobs.toml", executor=pool).jobs]


def test_a_batch_owns_both(source, out, tmp_path):
    assert [statuses(tmp_path), statuses(tmp_path)] == [["converted"], ["skipped"]]
    (out / "mmproj-m.gguf").unlink()
    assert [statuses(tmp_path), statuses(tmp_path)] == [["converted"], ["skipped"]]
    save_vision_model(source, seed=9)
    assert statuses(tmp_path) == ["converted"]
    assert all(weightcast.diff(source, out / name) for name in BOTH)


def test_a_batch_spares_a_vision_part_that_it_did_not_write(source, out, tmp_path):
    (source / "preprocessor_config.json").unlink()
    (out / "mmproj-m.gguf").write_bytes(b"theirs")
    assert statuses(tmp_path) == ["converted"]
    save_vision_model(source, seed=9)
    assert statuses(tmp_path) == ["failed"]
    assert (out / "mmproj-m.gguf").read_bytes() == b"theirs"
