"""A batch job with several outputs. Each is as a job of its own would write it, but the source is downloaded once."""

import collections
import errno
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import weightcast
from support import listing, normal, sha256, started
from support.adapters import lora, save_adapter
from support.clusters import SLOWLY, Inline, endless_model, files_of, open_files
from support.language_models import save_language_model
from support.plain_files import save_safetensors
from support.quantizing import llama, save_model
from support.servers import wait_until
from weightcast.places.local import checks

WEIGHTS = {f"w{number}": normal(300_001, seed=number) for number in range(3)}
TYPES = {"dtype": ["f16", "bf16", "f64"], "fsync": False}
Usage = collections.namedtuple("Usage", "total free")


def run(tmp_path, *jobs):
    with ThreadPoolExecutor(2) as pool:
        return weightcast.batch(jobs, pool, state=tmp_path / "state")


def statuses(report):
    return [job.status for job in report.jobs]


@pytest.fixture
def source(tmp_path):
    return save_safetensors(tmp_path / "in.safetensors", WEIGHTS)


@pytest.fixture
def job(s3, source, tmp_path):
    return {"source": s3.put("in.safetensors", source), "destination": tmp_path / "out/{dtype}.zt", **TYPES}


def test_a_model_on_the_hub_is_downloaded_once_for_a_folder_and_a_gguf_file(hub, tmp_path):
    model = save_language_model(tmp_path / "model")
    url, weights = hub.put_folder(model), (model / "model.safetensors").read_bytes()
    hub.sums["model.safetensors"] = sha256(weights)
    job = {"source": url, "destination": tmp_path / "out/{name}-{quantize}", "quantize": ["fp8", "q8_0"]}
    report = run(tmp_path, job)
    assert hub.store.bytes_sent == len(weights)
    for result, scheme, name in zip(report.jobs, job["quantize"], ["model-fp8", "model-q8_0.gguf"], strict=True):
        assert result.remarks == weightcast.convert(url, tmp_path / "apart" / name, quantize=scheme).remarks
    assert files_of(tmp_path / "out") == files_of(tmp_path / "apart")


def test_a_wrong_sum_fails_every_output(hub, source, tmp_path):
    hub.put(source.name, source.read_bytes())
    hub.sums[source.name] = "0" * 64
    job = {"source": f"hf://owner/model/{source.name}", "destination": tmp_path / "{dtype}.zt", **TYPES}
    assert {each.error_type for each in run(tmp_path, job).jobs} == {"DamagedError"}


def test_a_remote_adapter_is_downloaded_once(s3, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", lora("model.layers.0.self_attn.q_proj", 128, 128)[0])
    job = {"source": save_model(tmp_path / "model", llama()), "adapter": s3.put_folder("adapter", adapter)}
    assert run(tmp_path, job | {"destination": tmp_path / "{dtype}", **TYPES}).converted == 3
    fetched = [size for method, path, size in s3.requests if method == "GET" and path.endswith(".safetensors")]
    assert sum(fetched) == (adapter / "adapter_model.safetensors").stat().st_size


def test_each_output_is_skipped_and_redone_on_its_own(s3, source, job, tmp_path):
    assert statuses(run(tmp_path, job)) == ["converted"] * 3
    assert s3.bytes_sent == source.stat().st_size
    assert open_files(tmp_path) == []
    s3.reset_counts()
    separate = [job | {"dtype": dtype} for dtype in job["dtype"]]
    assert statuses(run(tmp_path, job)) == statuses(run(tmp_path, *separate)) == ["skipped"] * 3
    assert s3.bytes_sent == 0
    (tmp_path / "out/f64.zt").unlink()
    (tmp_path / "out/f16.zt").rename(tmp_path / "moved")
    (tmp_path / "out/f16.zt").write_text("somebody's work")
    assert statuses(run(tmp_path, job)) == ["failed", "skipped", "converted"]


def test_an_output_that_fails_costs_the_others_nothing(s3, source, job, tmp_path):
    outputs = [{"dtype": "f16"}, {"dtype": "f64", "key": "absent"}, {"dtype": "bf16"}]
    assert statuses(run(tmp_path, job | {"output": outputs})) == ["converted", "failed", "converted"]
    assert s3.bytes_sent == source.stat().st_size


def test_a_source_that_is_replaced_between_two_outputs_is_not_mixed(s3, job, tmp_path):
    other = save_safetensors(tmp_path / "other", {name: -each for name, each in WEIGHTS.items()})

    def replace_source(method, path):
        if method == "HEAD" and (tmp_path / "out/f16.zt").exists():
            s3.put("in.safetensors", other)

    s3.fault = replace_source
    run(tmp_path, job | {"dtype": ["f16", "f32"]})
    assert weightcast.diff(other, tmp_path / "out/f32.zt").equal


def test_what_finds_no_room_is_downloaded_again_until_another_folder_is_named(s3, source, job, tmp_path, monkeypatch):
    (roomy := tmp_path / "roomy").mkdir()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: Usage(1 << 40, 1 << 40 if path == str(roomy) else 0))
    assert "`scratch_dir` names another" in run(tmp_path, job).jobs[1].notes[-1]
    assert s3.bytes_sent == 3 * source.stat().st_size
    s3.reset_counts()
    shutil.rmtree(tmp_path / "out")
    assert run(tmp_path, job | {"scratch_dir": roomy}).converted == 3
    assert s3.bytes_sent == source.stat().st_size


def test_the_download_gives_way_to_an_output(job, tmp_path, monkeypatch):
    def ensure_room(destination, size):
        if any("deleted" in path for path in open_files(tmp_path)) and "f64" in destination:
            error = weightcast.FileAccessError("not enough disk space")
            error.errno = errno.ENOSPC
            refused.append(destination)
            raise error
        checks.ensure_room(destination, size)

    refused = []
    monkeypatch.setattr("weightcast.places.local.ensure_room", ensure_room)
    assert run(tmp_path, job).converted == 3
    assert len(refused) == 1


def test_a_worker_that_dies_fails_only_the_output_that_it_was_writing(job, tmp_path):
    def die_once(tasks):
        if len(tasks) == 3:
            raise ConnectionResetError("the worker has gone")

    assert statuses(weightcast.batch([job], Inline(die_once))) == ["failed", "converted", "converted"]


def test_a_kill_keeps_the_finished_outputs_and_leaves_no_download(s3, tmp_path):
    url = s3.put("in.pt", endless_model(tmp_path / "in.pt"))
    slowly = "\n".join(f"{key} = {json.dumps(value)}" for key, value in SLOWLY.items())
    (jobs := tmp_path / "jobs.toml").write_text(f"""
        [[job]]
        source = "{url}"
        [[job.output]]
        destination = "out/first.zt"
        include = "a"
        dtype = "f8_e4m3"
        [[job.output]]
        destination = "out/second"
        {slowly}
    """)
    with started("batch", jobs, "--log", log := tmp_path / "log") as process:
        wait_until(lambda: log.exists() and log.read_text())
        process.send_signal(signal.SIGKILL)
    wait_until(lambda: os.listdir(tmp_path / "out") == ["first.zt"])
    assert statuses(weightcast.batch(jobs, dry_run=True)) == ["skipped", "planned"]


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        ({"destination": ["a.zt", "b.pt"], "dtype": ["f16", "bf16"]}, ["a.zt", "b.pt"]),
        ({"destination": ["{stem}.zt", "{stem}.pt"]}, ["in.pt", "in.zt"]),
        ({"destination": "{dtype}.zt", "output": [{"dtype": ["f16"]}, {"destination": "x.pt"}]}, ["f16.zt", "x.pt"]),
    ],
)
def test_outputs_may_have_their_own_destinations(source, tmp_path, monkeypatch, keys, names):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    assert run(tmp_path, {"source": source, **keys}).failed == 0
    assert sorted(listing(tmp_path / "out")) == names


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"dtype": ["f16", "bf16"]}, r"(?s)have one destination.*put \{quantize\}"),
        ({"dtype": []}, "dtype must give from 1 to 1,000 outputs, not 0"),
        ({"quantize": ["fp8", "fp9"], "destination": "{quantize}"}, "unknown scheme 'fp9'"),
        ({"quantize": ["fp8", 8]}, "each entry of quantize in job 1 must be text"),
        ({"dtype": ["f16", "bf16", "f64"], "destination": ["a", "b"]}, "2 destinations for 3 outputs"),
        ({"destination": "{quantize}"}, "unknown field"),
        ({"output": {"destination": "a"}}, r"written as \[\[job.output\]\]"),
        ({"output": [{"source": "a"}]}, "output 1 of job 1 has the unknown key 'source'"),
        ({"output": [{"destination": "a"}]}, "nothing would be written to the job's own destination"),
    ],
)
def test_a_wrong_list_is_refused_before_anything_runs(source, tmp_path, monkeypatch, keys, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(weightcast.OptionError, match=cause):
        weightcast.batch([{"source": source, "destination": "out.zt", **keys}])
