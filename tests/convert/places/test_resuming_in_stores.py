"""--resume with object storage and the Hub, against their mocks."""

import copy
import itertools

import pytest

import weightcast
from support import normal, sha256
from support import torch_files as pt
from support.clusters import Inline, files_of
from support.plain_files import save_safetensors, save_sharded
from support.resuming import ARRAYS, SHARDED, apart_from_resuming, interrupt, resume, reused
from support.training_files import save_zero

LARGE = {f"w{n}": normal(300_000, seed=n) for n in range(6)}
LARGE_SHARDS = {"dtype": "bf16", "max_shard_size": 600_000}
GAPS = ("used", 25_000), ("gap", 10)
TWO = {name: ARRAYS[name] for name in ("w0", "w1")}


@pytest.fixture
def source(tmp_path):
    return save_safetensors(tmp_path / "in.safetensors", ARRAYS)


def expected(tmp_path, source, name="out", **options):
    weightcast.convert(source, tmp_path / "local" / name, overwrite=True, fsync=False, **SHARDED | options)
    return files_of(tmp_path / "local")


def visible(s3):
    return {key: data for key, data in s3.everything().items() if ".weightcast-" not in key}


@pytest.mark.parametrize("name", ["out", "m.gguf"])
@pytest.mark.parametrize("executor", [None, Inline()])
def test_kept_shards_are_hidden_and_are_neither_uploaded_nor_downloaded_again(tmp_path, s3, source, name, executor):
    [text] = interrupt(source, s3 / name, **SHARDED).__notes__
    assert ".weightcast-resume'" in text
    assert visible(s3) == {}
    shards = [key for key in s3.objects if not key.endswith(".json")]
    s3.reset_counts()
    assert len(reused(resume(source, s3 / name, executor=executor, **SHARDED))) == len(shards) == 3
    assert not [path for method, path, _ in s3.requests if method in ("GET", "PUT") and path.endswith(tuple(shards))]
    assert s3.everything() == expected(tmp_path, source, name)


def test_kept_shards_are_read_again_for_checksums_that_are_added(tmp_path, s3, source):
    interrupt(source, s3 / "out", **SHARDED)
    shards = [key for key in s3.objects if not key.endswith(".json")]
    s3.reset_counts()
    assert len(reused(resume(source, s3 / "out", checksums=True, **SHARDED))) == 3
    assert all(any(method == "GET" and path.endswith(key) for method, path, _ in s3.requests) for key in shards)
    assert s3.everything() == expected(tmp_path, source, checksums=True)


@pytest.mark.parametrize("replaces", [False, True])
def test_a_kill_after_any_request_is_resumed_by_the_same_command(tmp_path, s3, replaces):
    source, states = save_safetensors(tmp_path / "in.safetensors", TWO), []
    if replaces:
        weightcast.convert(source, s3 / "out", max_shard_size=4000)
    old, new = s3.everything(), expected(tmp_path, source)
    s3.on_change = lambda: states.append(copy.copy(s3.objects))
    resume(source, s3 / "out", overwrite=replaces, **SHARDED)
    s3.on_change = lambda: None
    for state in states[:-1]:
        s3.objects = state
        assert visible(s3) in (old, new) or "out/model.safetensors.index.json" not in state
        records = [key for key in state if ".weightcast-resume" in key and key.endswith(".json")]
        assert len(reused(resume(source, s3 / "out", overwrite=replaces, **SHARDED))) == len(records)
        assert s3.everything() == new


def test_a_store_that_fails_while_the_copies_are_made_is_left_without_any(tmp_path, s3, source):
    s3.fault = lambda method, path: 400 if method == "PUT" and path.endswith("index.json") else None
    with pytest.raises(weightcast.FileAccessError, match="finished shards are kept"):
        resume(source, s3 / "out", **SHARDED)
    assert visible(s3) == {}
    s3.fault = lambda method, path: None
    assert len(reused(resume(source, s3 / "out", **SHARDED))) == 6
    assert s3.everything() == expected(tmp_path, source)


def test_shards_that_cannot_be_removed_in_the_end_are_named(s3, source):
    s3.fault = lambda method, path: 403 if method in ("POST", "DELETE") else None
    assert "Could not remove 's3://bucket/out/.weightcast-resume'" in resume(source, s3 / "out", **SHARDED).notes[-1]


def test_a_finished_conversion_is_not_taken_for_an_interrupted_one(s3, source):
    resume(source, s3 / "out", **SHARDED)
    with pytest.raises(weightcast.DestinationExistsError, match="needs an empty prefix"):
        resume(source, s3 / "out", **SHARDED)


def test_a_shard_that_is_too_large_to_copy_passes_through(tmp_path, s3, source, monkeypatch):
    monkeypatch.setattr("weightcast.places.stores.prefixes._LARGEST_COPY", 1000)
    s3.largest_copy = 1000
    resume(source, s3 / "out", **SHARDED)
    assert s3.everything() == expected(tmp_path, source)


def test_a_kept_object_that_was_replaced_is_written_again(tmp_path, s3, source):
    interrupt(source, s3 / "out", **SHARDED)
    key = next(key for key in s3.objects if not key.endswith(".json"))
    s3.put(key, bytes(len(s3.objects[key].data)))
    assert "Another 1 had been damaged" in resume(source, s3 / "out", **SHARDED).notes[-1]
    assert s3.everything() == expected(tmp_path, source)


@pytest.mark.parametrize("options", [{"resume": True, "dtype": "f16"}, {}])
def test_what_was_not_reused_is_gone_after_a_success(tmp_path, s3, source, options):
    interrupt(source, s3 / "out", **SHARDED)
    assert weightcast.convert(source, s3 / "out", **SHARDED | options).remarks[-1].code == "not-resumed"
    assert s3.everything() == expected(tmp_path, source, **options)


def test_what_cannot_be_reused_is_removed_before_anything_is_written(s3, source):
    interrupt(source, s3 / "out", **SHARDED)
    before = set(s3.objects)
    interrupt(source, s3 / "out", 0.2, **SHARDED | {"dtype": "f16"})
    assert len(s3.objects) == len(set(s3.objects) - before) == 2


def test_of_two_runs_with_other_options_the_earlier_is_refused_and_the_old_model_stays(tmp_path, s3, source):
    weightcast.convert(source, s3 / "out")
    calls, old, options = itertools.count(), s3.everything(), SHARDED | {"overwrite": True}

    def start_another(done, total):
        if done > total / 2 and not next(calls):
            interrupt(source, s3 / "out", **options | {"dtype": "f16"})

    with pytest.raises(weightcast.FileAccessError, match="only one conversion at a time"):
        resume(source, s3 / "out", progress=start_another, **options)
    assert visible(s3) == old
    assert len(reused(resume(source, s3 / "out", **options | {"dtype": "f16"}))) == 3
    assert s3.everything() == expected(tmp_path, source, dtype="f16")


def test_the_files_of_a_run_that_was_killed_while_publishing_stay_until_another_has_published(s3, source):
    states = []
    s3.on_change = lambda: states.append(copy.copy(s3.objects))
    resume(source, s3 / "out", **SHARDED)
    s3.objects = next(copy.copy(state) for state in states if "out/.weightcast-resume/publishing" in state)
    before = set(s3.objects)
    interrupt(source, s3 / "out", overwrite=True, **SHARDED | {"dtype": "f16"})
    assert before < set(s3.objects)


def test_a_run_does_not_publish_while_one_with_other_options_does(tmp_path, s3, source):
    claims = []
    s3.on_change = lambda: claims.extend(each for each in s3.objects.items() if each[0].endswith("publishing"))
    resume(source, s3 / "out", **SHARDED | {"dtype": "f16"})
    s3.objects = dict(claims[:1])
    with pytest.raises(weightcast.DestinationExistsError, match=r"another conversion is publishing.*\n.*--overwrite"):
        resume(source, s3 / "out", **SHARDED)
    resume(source, s3 / "out", overwrite=True, **SHARDED)
    assert s3.everything() == expected(tmp_path, source)


@pytest.mark.parametrize("kind", ["zip", "flat buffers"])
def test_the_finished_part_of_a_source_is_not_downloaded_again(tmp_path, s3, kind):
    if kind == "zip":
        source = s3.put("in.pt", pt.save(tmp_path / "in.pt", pt.tensors(LARGE)))
    else:
        source = s3.put_folder("in", save_zero(tmp_path / "in", [LARGE], 3, 2))
    whole = weightcast.convert(source, tmp_path / "whole", fsync=False, **LARGE_SHARDS)
    interrupt(source, tmp_path / "out", 0.9, **LARGE_SHARDS)
    s3.reset_counts()
    assert apart_from_resuming(resume(source, tmp_path / "out", **LARGE_SHARDS)) == apart_from_resuming(whole)
    assert s3.bytes_sent < 2 * LARGE["w0"].nbytes
    assert files_of(tmp_path / "out") == files_of(tmp_path / "whole")


@pytest.fixture
def summed(tmp_path, hub):
    """Three files on the Hub, with their sums on record. Each gives two shards."""
    tensors = list(LARGE.items())
    index = save_sharded(tmp_path / "in", [dict(tensors[start : start + 2]) for start in (0, 2, 4)])
    hub.sums = {path.name: sha256(path.read_bytes()) for path in index.parent.glob("*.safetensors")}
    return hub.put_folder(index.parent)


def test_only_the_file_in_which_a_run_stopped_is_downloaded_again_for_its_sum(tmp_path, hub, summed):
    whole = weightcast.convert(summed, tmp_path / "whole", fsync=False, **LARGE_SHARDS)
    interrupt(summed, tmp_path / "out", 0.9, **LARGE_SHARDS)
    hub.store.reset_counts()
    report = resume(summed, tmp_path / "out", **LARGE_SHARDS)
    assert (len(reused(report)), len(report.sums_checked)) == (5, 3)
    assert apart_from_resuming(report) == apart_from_resuming(whole)
    assert hub.store.bytes_sent < 3 * LARGE["w0"].nbytes


def test_a_finished_file_whose_sum_was_given_up_is_not_downloaded_again(tmp_path, hub):
    """Each small gap costs a request, and the sum of a file is given up after sixteen."""
    files = [{f"{n:02}{kind}{file}": normal(size) for n in range(24) for kind, size in GAPS} for file in range(4)]
    index = save_sharded(tmp_path / "in", files)
    hub.sums = {path.name: sha256(path.read_bytes()) for path in index.parent.glob("*.safetensors")}
    source, options = hub.put_folder(index.parent), {"exclude": "*gap*", "max_shard_size": 800_000}
    whole = weightcast.convert(source, tmp_path / "whole", fsync=False, **options)
    interrupt(source, tmp_path / "out", 0.9, **options)
    hub.store.reset_counts()
    report = resume(source, tmp_path / "out", **options)
    assert len(report.sums_not_checked) == 4
    assert apart_from_resuming(report) == apart_from_resuming(whole)
    assert hub.store.bytes_sent < 1.5 * sum(array.nbytes for array in files[0].values())


def test_a_shard_of_wrong_bytes_is_forgotten_even_if_the_run_that_notices_is_stopped(tmp_path, s3, source):
    remote = s3.put("in/model.safetensors", source)
    s3.put("in/SHA256SUMS", f"{sha256(source.read_bytes())}  model.safetensors\n".encode())
    stored = s3.objects["in/model.safetensors"]
    sound, stored.data = stored.data, stored.data[:6000] + b"oops" + stored.data[6004:]
    interrupt(remote, s3 / "out", **SHARDED)
    stored.data = sound
    interrupt(remote, s3 / "out", 0.2, **SHARDED)
    assert len(reused(resume(remote, s3 / "out", **SHARDED))) == 1
    assert {key: data for key, data in s3.everything().items() if key[:3] != "in/"} == expected(tmp_path, source)


@pytest.mark.parametrize("is_noticed", [False, True])
def test_a_shard_of_bytes_that_were_damaged_on_their_way_is_not_reused(tmp_path, hub, summed, is_noticed):
    weightcast.convert(summed, tmp_path / "whole", fsync=False, **LARGE_SHARDS)
    files, name = hub.commits[hub.refs["main"]], sorted(hub.sums)[1]
    sound, files[name] = files[name], files[name][:5000] + b"oops" + files[name][5004:]
    if is_noticed:
        with pytest.raises(weightcast.DamagedError, match="SHA-256 checksum mismatch"):
            resume(summed, tmp_path / "out", **LARGE_SHARDS)
    else:
        interrupt(summed, tmp_path / "out", 0.55, **LARGE_SHARDS)
    files[name] = sound
    assert len(reused(resume(summed, tmp_path / "out", **LARGE_SHARDS))) == 2
    assert files_of(tmp_path / "out") == files_of(tmp_path / "whole")
