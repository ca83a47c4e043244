"""--resume on a disk. A run that was stopped and resumed must be the undisturbed one, in its bytes and its report."""

import ast
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import weightcast
from support import GOLDEN, ROOT, adapters, flip_bit, listing, normal, sha256
from support import torch_files as pt
from support.clusters import Inline, files_of
from support.imatrix_files import figures_for, save_imatrix
from support.language_models import save_language_model
from support.plain_files import save_safetensors, save_sharded
from support.plug_ins import install_plug_ins
from support.quantizing import llama, save_model
from support.remedies import attempt, folder_in, refusal, succeed
from support.resuming import ARRAYS, SHARDED, apart_from_resuming, files_written, interrupt, resume, reused
from support.training_files import save_zero
from support.vision_model import save_vision_model
from weightcast.execution import fingerprints, shard_record
from weightcast.execution.resume import Resumption
from weightcast.formats.core.tensor import computed, renamed
from weightcast.formats.ops.cast import Losses
from weightcast.formats.ops.parts import PartsKernel, parts_of
from weightcast.formats.ops.passthrough import unreported
from weightcast.formats.registry import parsing
from weightcast.places.local.folder import LocalStagedFolder
from weightcast.planning.plan import parse_options
from weightcast.transforms.base import Transform
from weightcast.transforms.order import TRANSFORMS

KEPT = ".out.weightcast-resume"
FLAGS = ["--dtype", "bf16", "--max-shard-size", "2000", "--no-fsync", "--threads", "2"]


@pytest.fixture
def source(tmp_path):
    return save_safetensors(tmp_path / "in.safetensors", ARRAYS)


@pytest.fixture
def out(tmp_path):
    (tmp_path / "site").mkdir()
    return tmp_path / "site" / "out"


def undisturbed(source, out, **options):
    """The report, and the files that lie in the destination's folder."""
    folder = out.parent.with_name("undisturbed")
    shutil.rmtree(folder, ignore_errors=True)
    return apart_from_resuming(weightcast.convert(source, folder / out.name, fsync=False, **options)), files_of(folder)


def finished(source, out, **options):
    """Resume, check the outcome against an undisturbed run's, and return the report."""
    report = resume(source, out, **options)
    local = {name: value for name, value in options.items() if name not in ("executor", "overwrite")}
    assert (apart_from_resuming(report), files_of(out.parent)) == undisturbed(source, out, **local)
    assert not [name for name in os.listdir(out.parent) if name.startswith(".")]
    return report


def records(out):
    paths = (out.parent / f".{out.name}.weightcast-resume").glob("*.json")
    return sorted(paths, key=lambda path: json.loads(path.read_text())["shard"]["name"])


def with_adapter(folder):
    keys = {}
    for seed, name in enumerate("abcdef"):
        keys |= adapters.lora(name, 16, 32, seed=seed)[0]
    base = adapters.save_model(folder / "base", {f"{name}.weight": normal(16, 32, seed=ord(name)) for name in "abcdef"})
    adapter = adapters.save_adapter(folder / "adapter", adapters.with_prefix(keys))
    return base, "out", {"adapter": adapter, "dtype": "bf16", "max_shard_size": 1024}


def pipeline(folder):
    for name in ("text_encoder", "vae"):
        save_sharded(folder / "in" / name, [ARRAYS], "model" if name != "vae" else "diffusion_pytorch_model")
        (folder / "in" / name / "config.json").write_text("{}")
    (folder / "in/model_index.json").write_text("{}")
    return folder / "in", "out", SHARDED | {"max_shard_size": 4000}


def zero(folder):
    return save_zero(folder / "run", [ARRAYS], 3, 2), "out", SHARDED


def delta(folder):
    base = save_safetensors(folder / "base.safetensors", ARRAYS)
    step = save_safetensors(folder / "step.safetensors", ARRAYS | {"w0": normal(1000, seed=9)})
    weightcast.convert(step, folder / "step.zt", delta_from=base, fsync=False)
    return folder / "step.zt", "out", SHARDED | {"base": base}


def plain(options, name="out", arrays=ARRAYS):
    return lambda folder: (save_safetensors(folder / "in.safetensors", arrays), name, SHARDED | options)


CONVERSIONS = {
    "checked": plain({"verify": True, "checksums": True}),
    "compressed": plain({"to": "ztensor", "compress": "zstd"}),
    "losses": plain(
        {"dtype": "f16", "on_overflow": "saturate"}, arrays=ARRAYS | {"w0": np.float32([1e9, 1e-30] * 500)}
    ),
    "side by side": plain({"threads": 16}),
    "adapter": with_adapter,
    "pipeline": pipeline,
    "delta": delta,
    "flat buffers": zero,
    "quantized": lambda folder: (
        save_model(folder / "in", llama()),
        "out",
        {"quantize": "nvfp4a16", "max_shard_size": "20kB"},
    ),
    "split GGUF": lambda folder: (
        save_language_model(folder / "in"),
        "m.gguf",
        {"quantize": "q8_0", "max_shard_size": "50kB", "checksums": True},
    ),
    "vision part": lambda folder: (save_vision_model(folder / "in"), "m.gguf", {"max_shard_size": "100kB"}),
}


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_a_run_that_is_stopped_twice_ends_as_an_undisturbed_one(tmp_path, out, conversion):
    source, name, options = CONVERSIONS[conversion](tmp_path)
    out = out.with_name(name)
    for share in (0.5, 0.9):
        interrupt(source, out, share, **options)
        assert os.listdir(out.parent) == [f".{name}.weightcast-resume"]
    with files_written() as written:
        kept = reused(resume(source, out, dry_run=True, **options))
        report = resume(source, out, **options)
    assert reused(report) == kept != []
    assert not set(written) & set(kept)
    assert (apart_from_resuming(report), files_of(out.parent)) == undisturbed(source, out, **options)


def test_an_undisturbed_run_says_nothing_of_resuming(source, out):
    assert finished(source, out, **SHARDED).remarks == ()


def test_the_progress_begins_with_what_is_reused(source, out):
    interrupt(source, out, **SHARDED)
    seen = []
    resume(source, out, progress=lambda done, total: seen.append(done / total), **SHARDED)
    assert (next(filter(None, seen)), seen[-1]) == (0.5, 1)


def copy_with_links(folder, target):
    copies = {}

    def copy(path, new):
        first = copies.setdefault(os.stat(path).st_ino, new)
        return shutil.copy(path, new) if first == new else os.link(first, new)

    return Path(shutil.copytree(folder, target, copy_function=copy))


@pytest.mark.parametrize(("name", "replaces"), [("out", False), ("out", True), ("m.gguf", True)])
def test_a_kill_after_any_change_to_the_disk_loses_no_finished_shard(tmp_path, out, monkeypatch, name, replaces):
    source = save_safetensors(tmp_path / "in.safetensors", {key: ARRAYS[key] for key in ("w0", "w1")})
    out, options, states, lock = out.with_name(name), SHARDED | {"overwrite": replaces}, [], threading.Lock()
    if replaces:
        weightcast.convert(source, out, max_shard_size=4000, fsync=False)
    old, (_, new) = files_of(out.parent), undisturbed(source, out, **SHARDED)

    def copying_after(change):
        def call(*arguments, **keywords):
            change(*arguments, **keywords)
            if lock.acquire(blocking=False):
                states.append(copy_with_links(out.parent, tmp_path / f"state-{len(states)}"))
                lock.release()

        return call

    with monkeypatch.context() as patch:
        for change in ("rename", "replace", "link", "mkdir", "unlink", "rmdir"):
            patch.setattr(os, change, copying_after(getattr(os, change)))
        resume(source, out, **options)
    most_kept = 0
    for state in states:
        most_kept = max(most_kept, len(records(state / name)))
        with pytest.raises(weightcast.FileAccessError):
            weightcast.convert(tmp_path / "missing", state / name)
        if (visible := {path: data for path, data in files_of(state).items() if path[0] != "."}) != new:
            assert visible == old
            assert len(reused(resume(source, state / name, **options))) == most_kept
        assert files_of(state) == new
        assert not [each for each in os.listdir(state) if each[0] == "."]
    assert most_kept == 2


STOPPED_BY_A_SIGNAL = """
import os, sys
from weightcast import cli
from weightcast.places.local.kept import LocalKeptFolder
add_record, number, calls = LocalKeptFolder.add_record, int(sys.argv.pop(1)), []
def adding(*arguments):
    if calls.append(None) or len(calls) == 3:
        os.kill(os.getpid(), number)
    add_record(*arguments)
LocalKeptFolder.add_record = adding
cli.main()
"""


def test_the_command_survives_sigkill_and_says_what_ctrl_c_has_left(source, out):
    def stopped_by(number):
        command = [sys.executable, "-P", "-c", STOPPED_BY_A_SIGNAL, str(int(number)), "convert", source, out]
        return subprocess.run([*command, "--resume", *FLAGS], capture_output=True, text=True, check=False)

    assert stopped_by(signal.SIGKILL).returncode == -signal.SIGKILL
    assert stopped_by(signal.SIGINT).stderr.startswith(
        f"Interrupted. 8.42 kB of finished shards are kept in '{out.parent}"
    )
    assert "Reused 4 of 6 shards (8.42 kB) from an earlier run." in succeed("convert", source, out, "--resume", *FLAGS)
    assert files_of(out.parent) == undisturbed(source, out, **SHARDED)[1]


def test_with_fsync_a_shard_is_on_the_disk_before_its_record_is(source, out, monkeypatch):
    events, link = [], os.link
    monkeypatch.setattr("weightcast.places.local.file.sync", lambda descriptor: events.append("sync"))
    monkeypatch.setattr("weightcast.places.local.file.sync_folder", lambda path: events.append(os.path.basename(path)))
    monkeypatch.setattr(os, "link", lambda old, new, **more: (events.append(Path(new).suffix), link(old, new, **more)))
    weightcast.convert(source, out, resume=True, **SHARDED)
    assert events[:7] == ["site", "sync", "", KEPT, "sync", ".json", KEPT]


def test_a_disk_without_hard_links_will_do(source, out, monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr("weightcast.places.local.file._open_unnamed", lambda folder, mode: None)
    monkeypatch.setattr(os, "link", refuse)
    interrupt(source, out, **SHARDED)

    def get_in_the_way(done, total):
        if done:
            out.touch()

    with pytest.raises(weightcast.DestinationExistsError, match=r"12\.6 kB of finished shards are kept"):
        resume(source, out, progress=get_in_the_way, **SHARDED)
    out.unlink()
    weightcast.convert(source, out.with_name("old"), fsync=False, **SHARDED | {"dtype": "f16"})
    out.with_name("old").rename(out)
    assert len(reused(finished(source, out, overwrite=True, **SHARDED))) == 6


def test_ctrl_c_just_after_publishing_tells_of_no_kept_shards(source, out, monkeypatch):
    def publish_and_stop(self):
        publish(self)
        raise KeyboardInterrupt

    publish = LocalStagedFolder.publish
    monkeypatch.setattr(LocalStagedFolder, "publish", publish_and_stop)
    assert not hasattr(interrupt(source, out, 2, **SHARDED), "__notes__")
    assert os.listdir(out.parent) == ["out"]


def test_folders_above_the_destination_need_not_exist(source, out):
    interrupt(source, out / "a" / "b", **SHARDED)
    assert len(reused(resume(source, out / "a" / "b", **SHARDED))) == 3


@pytest.mark.parametrize(
    "others", [{"threads": 3, "chunk_bytes": 64}, {"strict": True}, {"ignore_sums": True}, {"executor": Inline()}]
)
def test_options_that_change_no_byte_may_differ(source, out, others):
    interrupt(source, out, **SHARDED)
    assert len(reused(finished(source, out, **SHARDED | others))) == 3


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"dtype": "f16"}),
        ({"metadata": {"a": "1"}}, {"metadata": {"a": "2"}}),
        ({"exclude": "w0"}, {"exclude": "w1"}),
        ({"rename": {"w0": "x"}}, {"rename": {"w1": "x"}}),
    ],
)
def test_nothing_is_reused_for_other_options(source, out, before, after):
    interrupt(source, out, **SHARDED | before)
    assert f"since the options have changed (--{min(after)})." in finished(source, out, **SHARDED | after).notes[-1]


@pytest.mark.parametrize("check", ["verify", "checksums"])
@pytest.mark.parametrize("is_added", [True, False])
def test_shards_are_reused_when_a_check_is_added_or_left_out(source, out, check, is_added):
    interrupt(source, out, **SHARDED | {check: not is_added})
    assert "resumed" in [each.code for each in finished(source, out, **SHARDED | {check: is_added}).remarks]


def test_verify_reads_back_the_shards_that_were_kept_without_it(source, out, monkeypatch):
    interrupt(source, out, **SHARDED)
    read, parse = [], parsing.parse
    monkeypatch.setattr(parsing, "parse", lambda file, **how: read.append(file.path) or parse(file, **how))
    assert reused(resume(source, out, verify=True, **SHARDED))
    assert len(set(read) - {str(source)}) == len(list(out.glob("*.safetensors")))


def test_nothing_is_reused_from_another_version(source, out, monkeypatch):
    interrupt(source, out, **SHARDED)
    monkeypatch.setattr(fingerprints, "__version__", "99")
    assert "since weightcast or a plug-in has another version" in finished(source, out, **SHARDED).notes[-1]


@pytest.mark.parametrize("kind", ["readers", "writers"])
def test_nothing_is_reused_once_a_plug_in_has_been_upgraded(tmp_path, source, out, monkeypatch, kind):
    site = install_plug_ins(tmp_path / "packages", "foo", **{kind: {"foo": "foo:Foo"}})
    # The registry would remember this plug-in for later tests.
    monkeypatch.setattr("weightcast.formats.registry.plugins.discover", lambda group: ())
    monkeypatch.syspath_prepend(site)
    interrupt(source, out, **SHARDED)
    (site / "foo-1.0.dist-info/METADATA").write_text("Name: foo\nVersion: 1.1\n")
    assert "since weightcast or a plug-in has another version" in finished(source, out, **SHARDED).notes[-1]


def with_further_input(option):
    def make(folder):
        source, options = save_language_model(folder / "in"), {"quantize": "q4_0", "max_shard_size": "30kB"}
        if option == "imatrix":
            save_imatrix(path := folder / "imatrix.gguf", figures_for(source))
        else:
            path = shutil.copytree(source, folder / "other")
        return source, "m.gguf", options | {option: path}

    return make


@pytest.mark.parametrize(
    ("make", "file"),
    [
        (with_further_input("imatrix"), "imatrix.gguf"),
        (with_further_input("average"), "other/model.safetensors"),
        (with_further_input("files_from"), "other/tokenizer.json"),
        (delta, "base.safetensors"),
        (delta, "step.zt"),
        (zero, "run/**/*rank_1*optim_states.pt"),
    ],
)
def test_nothing_is_reused_once_any_file_behind_the_weights_has_been_written_again(tmp_path, out, make, file):
    source, name, options = make(tmp_path)
    interrupt(source, out.with_name(name), **options)
    [path] = tmp_path.glob(file)
    path.write_bytes(path.read_bytes())
    assert "since an input has changed" in resume(source, out.with_name(name), dry_run=True, **options).notes[-1]


@pytest.mark.parametrize("file", ["base/model.safetensors", "base/config.json", "adapter/adapter_model.safetensors"])
def test_nothing_is_reused_once_an_input_has_changed_even_at_the_same_size_and_time(tmp_path, out, file):
    source, _, options = with_adapter(tmp_path)
    interrupt(source, out, **options)
    path, status = tmp_path / file, os.stat(tmp_path / file)
    path.write_text("{}") if file.endswith(".json") else flip_bit(path, -4)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "since an input has changed" in finished(source, out, **options).notes[-1]


def test_a_log_and_the_model_card_may_change_and_paths_may_be_spelled_otherwise(tmp_path, out, monkeypatch):
    source, _, options = with_adapter(tmp_path)
    interrupt(source, out, **options)
    for name in ("train.log", "README.md"):
        (source / name).write_text("More.")
    monkeypatch.chdir(tmp_path)
    assert len(reused(finished("base/", out, **options | {"adapter": "adapter"}))) == 3


def test_what_cannot_be_reused_is_removed_before_anything_is_written(source, out):
    interrupt(source, out, **SHARDED)
    before = set(records(out))
    interrupt(source, out, 0.2, **SHARDED | {"dtype": "f16"})
    assert not before & set(records(out))
    assert len(listing(out.parent)) == 3


DAMAGE = {
    "a flipped bit": lambda record: flip_bit(record.with_suffix(""), -1),
    "a short shard": lambda record: os.truncate(record.with_suffix(""), 100),
    "no shard": lambda record: record.with_suffix("").unlink(),
    "a link": lambda record: record.with_suffix("").symlink_to(
        shutil.move(record.with_suffix(""), record.parents[2] / "moved")
    ),
    "no record": Path.unlink,
    "an empty record": lambda record: record.write_text(""),
    "an edited record": lambda record: record.write_text(record.read_text().replace('"sha256": ""', '"sha256": "0"')),
    "a later record": lambda record: record.write_text(record.read_text().replace('record": 1', 'record": 2')),
    "a folder": lambda record: (record.unlink(), record.mkdir()),
    "a pipe": lambda record: (record.unlink(), os.mkfifo(record)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_what_is_kept_costs_only_that_shard(source, out, damage):
    interrupt(source, out, **SHARDED)
    DAMAGE[damage](records(out)[1])
    assert reused(finished(source, out, **SHARDED)) == [f"model-0000{n}-of-00006.safetensors" for n in (1, 3)]


def test_a_record_names_no_path(tmp_path, out):
    source, _, options = with_adapter(tmp_path)
    (source / "SHA256SUMS").write_text(f"{sha256((source / 'model.safetensors').read_bytes())}  model.safetensors\n")
    interrupt(source, out, **options)
    assert not [path for path in records(out) if "/" in path.read_text()]


def test_the_frozen_record_opens():
    record = shard_record.parse((GOLDEN / "frozen/shard-record-1.json").read_bytes())
    assert (record.name, record.size) == ("model-00001-of-00006.safetensors", 2104)
    assert [tuple(each) for each in record.result().findings.about("w0")] == [(500, 500)]
    assert [len(parts) for parts in record.checks.parts.values()] == [1, 1]


def test_a_record_can_hold_every_kind_of_finding():
    modules = [
        path
        for folder in ("formats", "convert/transforms", "convert/runtimes")
        for path in (ROOT / folder).rglob("*.py")
    ]
    kinds = {
        node.name
        for text in map(Path.read_text, modules)
        for node in (ast.parse(text).body if "def plus(self" in text else ())
        if isinstance(node, ast.ClassDef) and "def plus(self" in ast.get_source_segment(text, node)
    }
    # The first is the protocol, and the second occurs only inside `Updates`.
    assert kinds - {"Finding", "Update"} == set(shard_record.FINDINGS)


def test_an_overflow_in_a_kept_shard_still_refuses_and_the_error_says_what_is_kept(tmp_path, out):
    source = save_safetensors(tmp_path / "in.safetensors", ARRAYS | {"w0": np.full(1000, 1e9, np.float32)})
    interrupt(source, out, **SHARDED | {"dtype": "f16"})
    with files_written() as written:
        error = refusal("convert", source, out, "--resume", "--dtype", "f16", "--max-shard-size", "2000")
    assert len(written) == 3
    assert "tensor 'w0'" in error
    assert f"12.6 kB of finished shards are kept in '{out.parent / KEPT}'" in error


def test_a_nan_in_a_kept_shard_still_refuses(tmp_path, out):
    arrays = llama()
    arrays["model.layers.0.self_attn.q_proj.weight"][0, 0] = np.nan
    source, options = save_model(tmp_path / "in", arrays), {"quantize": "fp8", "max_shard_size": "20kB"}
    interrupt(source, out, 1, **options)
    with pytest.raises(weightcast.Error, match=r"q_proj.*NaN"):
        resume(source, out, **options)


def test_a_warning_that_strict_refused_can_be_allowed_without_writing_again(tmp_path, out):
    source, _, options = CONVERSIONS["losses"](tmp_path)
    with pytest.raises(weightcast.UnsupportedError, match="--strict refuses"):
        resume(source, out, strict=True, **options)
    assert len(reused(finished(source, out, strict=True, allow=["overflowed", "flushed"], **options))) == 6


@pytest.mark.parametrize("executor", [None, Inline()])
def test_the_checksum_of_a_flat_buffer_covers_the_part_that_a_kept_shard_took(tmp_path, out, executor):
    source, _, options = zero(tmp_path)
    rank = next(source.rglob("*rank_0*optim_states.pt"))
    flip_bit(rank, rank.read_bytes().index(ARRAYS["w0"][:4].tobytes()))
    interrupt(source, out, **options)
    with pytest.raises(weightcast.DamagedError, match="CRC-32 checksum mismatch"):
        resume(source, out, executor=executor, **options)
    assert os.listdir(out.parent) == []


def test_the_rest_of_a_flat_buffer_is_checked_although_only_kept_shards_took_from_it(tmp_path, out):
    source = save_zero(tmp_path / "run", [{"a": normal(1000), "b": normal(1000, seed=9)}, ARRAYS], 3, 1)
    rank = next(source.rglob("*optim_states.pt"))
    flip_bit(rank, rank.read_bytes().index(normal(1000, seed=9)[:4].tobytes()))
    options = SHARDED | {"exclude": "b"}

    def refuse_the_third(task):
        if "00003" in task.name:
            raise weightcast.UnsupportedError("no")

    with pytest.raises(weightcast.UnsupportedError):
        resume(source, out, executor=Inline(refuse_the_third), **options)
    with pytest.raises(weightcast.DamagedError, match="CRC-32 checksum mismatch"):
        resume(source, out, **options)


@pytest.mark.parametrize("ignore_sums", [False, True])
def test_an_inputs_sum_covers_the_part_that_an_earlier_run_read(source, out, ignore_sums):
    source.with_name("SHA256SUMS").write_text(f"{sha256(source.read_bytes())}  {source.name}\n")
    interrupt(source, out, ignore_sums=ignore_sums, **SHARDED)
    assert finished(source, out, **SHARDED).sums_checked == (str(source),)
    flip_bit(source, 1000)
    interrupt(source, out, ignore_sums=ignore_sums, overwrite=True, **SHARDED)
    with pytest.raises(weightcast.DamagedError, match="SHA-256 checksum mismatch"):
        resume(source, out, overwrite=True, **SHARDED)


def test_an_input_is_hashed_again_for_a_shard_that_has_to_be_written_again(source, out, monkeypatch):
    """The input decays on the disk, which changes none of its times."""
    source.with_name("SHA256SUMS").write_text(f"{sha256(source.read_bytes())}  {source.name}\n")
    monkeypatch.setattr(fingerprints, "input_versions", lambda *arguments, **keywords: [])
    with monkeypatch.context() as patch:
        patch.setattr("weightcast.execution.run.publish", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            resume(source, out, **SHARDED)
    records(out)[0].unlink()
    flip_bit(source, 1000)
    with pytest.raises(weightcast.DamagedError, match="SHA-256 checksum mismatch"):
        resume(source, out, **SHARDED)


@dataclass(frozen=True)
class CountRows(PartsKernel):
    def apply(self, outs, blocks):
        outs[0][:] = blocks.inputs[0]
        return Losses(flushed=len(outs[0]) // 1200)


@dataclass(frozen=True)
class CountAndCut(Transform):
    """The first slice stands for a scale, which reads its weight but leaves the findings to the codes."""

    def apply(self, model, context):
        [whole] = model.tensors.values()
        [values] = parts_of((whole.values,), (1200,), ((1200, whole.nbytes),), CountRows(), "w")
        counted = computed(whole, values, whole.dtype)
        a, b, c = (renamed(counted[:, 100 * n : 100 * n + 100], name) for n, name in enumerate("abc"))
        return replace(model, tensors={"a": replace(a, values=unreported(a.values)), "b": b, "c": c})


@pytest.mark.parametrize("kept_shards", [0, 1, 2])
@pytest.mark.parametrize("executor", [None, Inline()])
def test_the_findings_of_a_tensor_that_is_cut_across_shards_are_counted_once(
    tmp_path, out, monkeypatch, executor, kept_shards
):
    source = save_safetensors(tmp_path / "in.safetensors", {"w": normal(10, 300)})
    monkeypatch.setattr(parse_options, "__defaults__", ((CountAndCut, *TRANSFORMS),))
    interrupt(source, out, (kept_shards + 1) / 3, max_shard_size=4000)
    report = finished(source, out, executor=executor, max_shard_size=4000)
    assert len(reused(report)) == kept_shards
    assert [tensor.flushed for tensor in report.tensors] == [0, 10, 0]


def test_workers_shards_are_kept_as_they_end_in_any_order(source, out):
    class FirstNeverEnds(Inline):
        def submit(self, function, call):
            future = super().submit(function, call)
            return type(future)() if len(self.tasks) == 1 else future

    def stop_when_five_are_kept(done, total):
        if len(records(out)) == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        resume(source, out, executor=FirstNeverEnds(), progress=stop_when_five_are_kept, **SHARDED)
    executor = Inline()
    finished(source, out, executor=executor, **SHARDED)
    assert [task.name for task in executor.tasks] == ["model-00001-of-00006.safetensors"]


def test_a_cancelled_batch_goes_on_within_its_job(tmp_path, source, out, monkeypatch):
    keep = Resumption.keep

    def keep_three(self, *arguments):
        keep(self, *arguments)
        if len(records(out)) == 3:
            raise weightcast.CancelledError("cancelled")

    jobs = [{"source": str(source), "destination": str(out), "resume": True, **SHARDED}]
    with ThreadPoolExecutor(1) as pool:
        with monkeypatch.context() as patch:
            patch.setattr(Resumption, "keep", keep_three)
            [stopped] = weightcast.batch(jobs, executor=pool, state=tmp_path / "state").jobs
        [job] = weightcast.batch(jobs, executor=pool, state=tmp_path / "state").jobs
    assert "finished shards are kept" in stopped.error
    assert job.notes == ("Reused 3 of 6 shards (6.31 kB) from an earlier run.",)
    assert files_of(out.parent) == undisturbed(source, out, **SHARDED)[1]


def test_the_free_space_check_counts_what_is_kept(source, out, monkeypatch):
    interrupt(source, out, **SHARDED)
    disk = os.statvfs(out.parent)
    monkeypatch.setattr(os, "statvfs", lambda path: os.statvfs_result((1, 1, disk.f_blocks, 8000, 8000, *disk[5:])))
    error = refusal("convert", source, out, *FLAGS)
    assert "not enough disk space" in error
    assert "Add --resume" in error
    assert "Reused 3 of 6" in succeed("convert", source, out, *FLAGS, "--resume")


def test_the_folder_that_an_error_names_is_all_that_is_kept(source, out):
    [text] = interrupt(source, out, **SHARDED).__notes__
    shutil.rmtree(folder_in(text))
    assert os.listdir(out.parent) == []


def test_a_run_that_has_finished_no_shard_leaves_nothing(source, out):
    assert not hasattr(interrupt(source, out, 0.1, **SHARDED), "__notes__")
    assert os.listdir(out.parent) == []


def test_a_run_without_resume_removes_what_was_kept_once_it_has_succeeded(source, out):
    interrupt(source, out, **SHARDED)
    assert attempt("convert", source, out, "--include", "none").exit_code
    assert "Would remove" in succeed("convert", source, out, "--dry-run")
    assert len(records(out)) == 3
    assert "an earlier run had kept for --resume" in succeed("convert", source, out)
    assert os.listdir(out.parent) == ["out"]


def test_a_second_run_at_once_leaves_the_first_alone(source, out, monkeypatch):
    monkeypatch.setattr("weightcast.places.local.kept._SECONDS_TO_WAIT", 0)
    errors = []

    def start_others(done, total):
        if done > total / 2 and not errors:
            errors.append(refusal("convert", source, out, "--resume", "--dtype", "f16", "--max-shard-size", "2000"))
            weightcast.convert(source, out, max_shard_size=4000, fsync=False)

    resume(source, out, overwrite=True, progress=start_others, **SHARDED)
    assert "another conversion with --resume is writing to this destination" in errors[0]
    assert "delete" not in errors[0]
    assert files_of(out.parent) == undisturbed(source, out, **SHARDED)[1]


def test_a_link_under_the_hidden_name_is_not_followed(tmp_path, source, out):
    (out.parent / KEPT).symlink_to(tmp_path)
    assert "is not a folder of yours" in refusal("convert", source, out, "--resume", *FLAGS)
    (out.parent / KEPT).unlink()
    finished(source, out, **SHARDED)


def test_kept_files_are_neither_a_source_nor_side_files(tmp_path, source):
    model = save_model(tmp_path / "model", llama())
    interrupt(source, model / "out", **SHARDED)
    weightcast.convert(model, tmp_path / "copy", include_files="*", fsync=False)
    assert listing(tmp_path / "copy") == ["config.json", "model.safetensors"]
    with pytest.raises(weightcast.Error, match="no weights"):
        weightcast.open(model / KEPT)


def test_a_single_file_and_a_file_object_are_converted_with_a_note(tmp_path, source, out):
    assert "since the output is a single file" in resume(source, tmp_path / "m.zt").notes[-1]
    with pt.save(tmp_path / "in.pt", pt.tensors(ARRAYS)).open("rb") as file:
        assert "whether a file object has changed" in resume(file, out, **SHARDED).notes[-1]
