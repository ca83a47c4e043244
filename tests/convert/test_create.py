"""`create` beside `convert`: folders, casts, ties, and descriptors of other checkpoints."""

import io
import json
import os
import re
import subprocess
import sys
from contextlib import suppress

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import ROOT, contents, described, flip_bit, listing, normal
from support import torch_files as pt

ARRAYS = {"embed.weight": normal(40, 32), "a.weight": normal(32, 32, seed=1), "a.bias": normal(32), "ids": np.arange(3)}


@pytest.fixture
def source(tmp_path):
    root = pt.tensors(ARRAYS)
    (tmp_path / "in").mkdir()
    return pt.save(tmp_path / "in/in.pt", root | {"head.weight": root["embed.weight"]})


@pytest.fixture
def base(tmp_path):
    (folder := tmp_path / "base").mkdir()
    (folder / "config.json").write_text('{"model_type": "toy", "dtype": "float32"}')
    (folder / "tokenizer.json").write_text("{}")
    return folder


def files(path):
    return {name: (path / name).read_bytes() for name in listing(path)}


def from_arrays(source, path, **options):
    with weightcast.create(path, **options) as writer:
        for name, array in ARRAYS.items():
            writer.add_tensor(name, array)
        writer.add_tie("head.weight", "embed.weight")


def from_descriptors(source, path, **options):
    with weightcast.open(source) as reader, weightcast.create(path, **options) as writer:
        for tensor in reader:
            writer.add_tensor(tensor.name, tensor)


def from_a_reader_that_is_gone(source, path, **options):
    with weightcast.create(path, **options) as writer:
        with weightcast.open(source) as reader:
            for tensor in reader:
                writer.add_tensor(tensor.name, tensor)
        source.write_bytes(b"")


@pytest.mark.parametrize("write", [from_arrays, from_descriptors, from_a_reader_that_is_gone])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("out.pt", {"dtype": "bf16", "keep": "*.bias"}),
        ("out.zt", {"compress": "zstd", "verify": True}),
        ("out.zt", {"compress": "planes", "checksums": True, "metadata": {"a": [1]}}),
        ("out.zt", {"to": "ztensor-1.1"}),
        ("out.safetensors", {"tied": "first", "metadata": {"a": "b"}}),
        ("out.gguf", {"cast": {"a.weight": "q8_0"}, "max_shard_size": 6000}),
        ("folder", {"max_shard_size": 6000, "save_variant": "fp16", "dtype": "f16"}),
        ("folder/", {"to": "pytorch"}),
        ("folder", {"files_from": True, "to": "safetensors", "dtype": "bf16"}),
    ],
)
def test_it_writes_the_files_that_convert_writes(source, base, tmp_path, write, name, options):
    options = options | {"fsync": False} | ({"files_from": base} if "files_from" in options else {})
    weightcast.convert(source, f"{tmp_path}/converted/{name}", **options)
    write(source, f"{tmp_path}/created/{name}", **options)
    assert files(tmp_path / "created") == files(tmp_path / "converted") != {}


@pytest.mark.parametrize("arrays", range(5))
@pytest.mark.parametrize("rehearses", [False, True])
def test_arrays_that_are_written_at_once_may_be_followed_by_anything(source, tmp_path, monkeypatch, arrays, rehearses):
    if rehearses:
        monkeypatch.setattr("weightcast.formats.ztensor.writer._ENTRY_BYTES", 1 << 40)
    expected, calls = weightcast.convert(source, tmp_path / "converted.zt", compress="zstd"), []
    options = {"compress": "zstd", "progress": lambda *counts: calls.append(counts)}
    with weightcast.create(tmp_path / "created.zt", **options) as writer, weightcast.open(source) as reader:
        for number, (name, array) in enumerate(ARRAYS.items()):
            writer.add_tensor(name, reader.fetch(name) if number == arrays else array)
        writer.add_tie("head.weight", "embed.weight")
    assert (tmp_path / "created.zt").read_bytes() == (tmp_path / "converted.zt").read_bytes()
    assert writer.report.output_bytes == expected.output_bytes
    assert calls[-1] == (sum(array.nbytes for array in ARRAYS.values()),) * 2


def test_arrays_for_ztensor_need_no_scratch_and_their_room_only_once(source, tmp_path, monkeypatch):
    with weightcast.create(tmp_path / "out.zt", scratch_dir=tmp_path / "absent") as writer:
        writer.add_tensor("w", normal(500, 500).T)
        monkeypatch.setattr("weightcast.places.local.LocalPlace.check_file_destination", None)
    assert contents(tmp_path / "out.zt") == described({"w": normal(500, 500).T})


@pytest.mark.parametrize("unnamed_files", [False, True])
def test_a_begun_file_replaces_nothing_until_it_is_whole(tmp_path, monkeypatch, unnamed_files):
    if not unnamed_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    writers = [weightcast.create(tmp_path / "out.zt") for _ in range(3)]
    for seed, writer in enumerate(writers):
        writer.add_tensor("w", normal(500, 500, seed=seed))
    writers[0].close()
    with pytest.raises(weightcast.DestinationExistsError):
        writers[1].close()
    with pytest.raises(weightcast.UnsupportedError, match="neither 0 nor 1"):
        writers[2].add_tensor("mask", np.uint8([2]).view(bool))
    assert os.listdir(tmp_path) == ["out.zt"]
    assert contents(tmp_path / "out.zt") == described({"w": normal(500, 500, seed=0)})


def test_a_reader_that_an_error_closed_still_serves_its_writer(source, tmp_path):
    writer = weightcast.create(tmp_path / "out.zt", scratch_dir=tmp_path / "absent")
    with suppress(KeyError), weightcast.open(source) as reader:
        writer.add_tensor("ids", tensor := reader.fetch("ids"))
        reader.fetch("optional")
    writer.close()
    assert contents(tmp_path / "out.zt") == described({"ids": ARRAYS["ids"]})
    with pytest.raises(weightcast.OptionError, match="closed"):
        tensor.values.storage.source.read_into(memoryview(bytearray(1)), 0)


def test_a_readers_file_is_not_written_over_in_place(source):
    before = source.read_bytes()
    with source.open("r+b") as file, pytest.raises(weightcast.UnsupportedError, match="destination is the source"):
        from_descriptors(source, file, to="safetensors")
    assert source.read_bytes() == before


def test_names_are_the_programs_own_choice(tmp_path):
    with weightcast.create(tmp_path / "out.pt", strict=True) as writer:
        writer.add_tensor("module.w", normal(2))
    assert writer.report.warnings == ()


def test_metadata_for_a_format_that_has_none(source, tmp_path):
    from_arrays(source, tmp_path / "out.pt", metadata={"format": "pt"}, strict=True)
    for name, remedy in (("other.pt", "Leave it out"), ("other.safetensors", "Give it as text")):
        with pytest.raises(weightcast.OptionError, match=remedy):
            weightcast.create(tmp_path / name, metadata={"epoch": 3})


def test_a_folder_has_the_cast_values_a_true_config_and_a_report(base, tmp_path):
    options = {"dtype": "bf16", "files_from": base, "max_shard_size": 3000, "keep": iter(["absent"])}
    with weightcast.create(out := tmp_path / "out", **options) as writer:
        writer.add_tensor("a", normal(1000))
        writer.add_tensor("b", normal(1000, seed=1))
        with pytest.raises(weightcast.OptionError, match="nothing has been written yet"):
            _ = writer.report
        assert not out.exists()
    cast = {"a": normal(1000).astype(ml_dtypes.bfloat16), "b": normal(1000, seed=1).astype(ml_dtypes.bfloat16)}
    assert contents(out) == described(cast)
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"
    assert sorted(file.name for file in writer.report.files) == listing(out)
    assert len(listing(out)) == 5
    assert "'absent'" in writer.report.warnings[0]


def test_a_named_format_makes_a_bare_name_a_file(source, tmp_path):
    from_arrays(source, tmp_path / "bare", to="ztensor")
    assert (tmp_path / "bare").is_file()
    from_arrays(source, output := io.BytesIO(), to="ztensor")
    assert output.getvalue() == (tmp_path / "bare").read_bytes()


def test_a_relative_path_outlasts_a_change_of_folder(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with weightcast.create("out", files_from="base") as writer:
        writer.add_tensor("w", normal(2))
        os.chdir(base)
    assert listing(tmp_path / "out") == ["config.json", "model.safetensors", "tokenizer.json"]


def test_what_needs_no_tensor_is_refused_at_the_start(source, base, tmp_path):
    for path, options, kind, cause in (
        (source, {}, weightcast.DestinationExistsError, "exists"),
        (base, {}, weightcast.DestinationExistsError, "base"),
        (tmp_path / "out.onnx", {}, weightcast.OptionError, "suffix"),
        (tmp_path / "out", {"dtype": "i4"}, weightcast.OptionError, "unknown dtype"),
        (tmp_path / "out", {"files_from": tmp_path / "absent"}, weightcast.FileAccessError, "absent"),
    ):
        with pytest.raises(kind, match=cause):
            weightcast.create(path, **options)


def test_overflow_is_refused_at_the_close_and_leaves_nothing(tmp_path):
    writer = weightcast.create(tmp_path / "out", dtype="f16")
    writer.add_tensor("huge", np.float32([1e9]))
    with pytest.raises(weightcast.CastOverflowError, match="--keep") as caught:
        writer.close()
    assert caught.value.path == str(tmp_path / "out")
    assert os.listdir(tmp_path) == []


def test_a_type_that_the_format_lacks_may_be_cast_to_one_that_it_has(tmp_path):
    array = normal(4, dtype=ml_dtypes.float8_e5m2)
    with weightcast.create(tmp_path / "out.gguf", dtype="f32") as writer:
        writer.add_tensor("w", array)
    assert contents(tmp_path / "out.gguf") == described({"w": array.astype(np.float32)})


def test_a_model_for_llama_cpp_keeps_its_norms_in_f32(tmp_path):
    with weightcast.create(tmp_path / "out.gguf", dtype="f16", metadata={"general.architecture": "llama"}) as writer:
        writer.add_tensor("token_embd.weight", normal(4, 4))
        writer.add_tensor("output_norm.weight", normal(4))
    expected = {"token_embd.weight": normal(4, 4).astype(np.float16), "output_norm.weight": normal(4)}
    assert contents(tmp_path / "out.gguf") == described(expected)
    assert writer.report.warnings == ()


@pytest.mark.parametrize("write", [from_descriptors, from_a_reader_that_is_gone])
def test_a_descriptors_checksum_is_checked(source, tmp_path, write):
    flip_bit(source, source.read_bytes().index(ARRAYS["a.weight"].tobytes()))
    with pytest.raises(weightcast.DamagedError, match=r"in\.pt: tensor 'a\.weight': CRC-32"):
        write(source, tmp_path / "out.zt")
    assert listing(tmp_path) == ["in/in.pt"]


def test_a_reader_whose_file_changes_is_refused(source, tmp_path):
    with weightcast.open(source) as reader:
        writer = weightcast.create(tmp_path / "out.zt")
        writer.add_tensor("w", reader.fetch("ids"))
        with source.open("ab") as file:
            file.write(b"x")
        with pytest.raises(weightcast.DamagedError, match="changed while"):
            writer.close()


def test_a_writer_keeps_its_reader_open_and_may_replace_its_file(source):
    with weightcast.create(source, overwrite=True) as writer:
        reader = weightcast.open(source)
        writer.add_tensor("new name", reader.fetch("head.weight"))
        del reader
    assert contents(source) == described({"new name": ARRAYS["embed.weight"]})


def test_misuse_is_refused_without_harm(source, tmp_path):
    with weightcast.open(source) as reader:
        stale = reader.fetch("ids")
    with weightcast.create(tmp_path / "out.zt") as writer:
        writer.add_tensor("w", normal(2))
        with pytest.raises(weightcast.OptionError, match="belongs to no open reader"):
            writer.add_tensor("ids", stale)
        with pytest.raises(weightcast.MissingTensorError, match="no tensor 'absent' has been added"):
            writer.add_tie("v", "absent")
        with pytest.raises(weightcast.OptionError, match="added already"):
            writer.add_tie("w", "w")
    assert contents(tmp_path / "out.zt") == described({"w": normal(2)})


def test_the_manuals_script_splits_a_fused_qkv(tmp_path):
    [script] = re.findall(r"```python\n([^`]*def split_qkv[^`]*)```", (ROOT / "docs/guides/library.md").read_text())
    parts = {f"0.{part}.weight": normal(4, 6, dtype=ml_dtypes.bfloat16, seed=ord(part)) for part in "qkv"}
    pt.save(tmp_path / "model.pt", pt.tensors(ARRAYS | {"0.qkv.weight": np.concatenate(list(parts.values()))}))
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert contents(tmp_path / "split.safetensors") == described(ARRAYS | parts)


PEAK = """
import re, sys, numpy, weightcast

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10

before = peak()
with weightcast.create(sys.argv[1] + "/in.zt", fsync=False) as writer:
    writer.add_tensor("w", numpy.broadcast_to(numpy.float32(1), (8192, 4096)))
with weightcast.open(writer.path) as reader, weightcast.create(sys.argv[1] + "/out", fsync=False, threads=2) as writer:
    writer.add_tensor("w", reader.fetch("w"))
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_stays_far_below_a_tensor_of_128_mib(tmp_path):
    assert int(subprocess.run([sys.executable, "-c", PEAK, tmp_path], capture_output=True, check=True).stdout) < 64
