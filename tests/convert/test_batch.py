import inspect
import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import weightcast
from support import contents, described, flip_bit, listing, normal, run, started
from support import torch_files as pt
from support.plain_files import save_sharded
from weightcast.batches import jobs as job_files
from weightcast.batches import tasks
from weightcast.workers import processes

JOBS = """
[defaults]
dtype = "f16"
fsync = false

[[job]]
source = "runs/*.pt"
destination = "release/{stem}.safetensors"
"""


@pytest.fixture
def jobs(tmp_path):
    (folder := tmp_path / "[project]" / "runs").mkdir(parents=True)
    for seed, name in enumerate("abc"):
        pt.save(folder / f"{name}.pt", pt.tensors({"w": normal(5000, seed=seed)}))
    (folder.parent / "jobs.toml").write_text(JOBS)
    return folder.parent / "jobs.toml"


def statuses(jobs, **options):
    with ThreadPoolExecutor(2) as pool:
        return [job.status for job in weightcast.batch(jobs, executor=pool, **options).jobs]


def test_one_bad_checkpoint_fails_only_its_job_and_every_job_is_logged(jobs, tmp_path):
    flip_bit(jobs.parent / "runs/b.pt", 5000)
    result = run("batch", jobs, "--log", "logs/run.jsonl", cwd=tmp_path)
    assert result.returncode == 1
    assert "3 jobs: 2 converted, 1 failed" in result.stdout
    assert "b.pt: tensor 'w': CRC-32 checksum mismatch" in result.stdout
    assert listing(jobs.parent / "release") == ["a.safetensors", "c.safetensors"]
    assert contents(jobs.parent / "release/c.safetensors") == described(
        {"w": normal(5000, seed=2, dtype=np.float32).astype("f2")}
    )
    good, bad, _ = sorted(
        map(json.loads, (tmp_path / "logs/run.jsonl").read_text().splitlines()), key=lambda each: each["source"]
    )
    assert good["status"] == "converted"
    assert good["source_bytes"] == 20000
    assert good["overflowed"] == 0
    assert bad["error_type"] == "DamagedError"


def test_running_again_redoes_just_what_changed(jobs):
    release = jobs.parent / "release"
    assert statuses(jobs, dry_run=True) == ["planned"] * 3
    assert sorted(os.listdir(jobs.parent)) == ["jobs.toml", "runs"]
    assert statuses(jobs) == ["converted"] * 3
    jobs.write_text(JOBS + "threads = 1\n")
    assert statuses(jobs) == ["skipped"] * 3
    pt.save(jobs.parent / "runs/a.pt", pt.tensors({"w": normal(7)}))
    (release / "b.safetensors").unlink()
    assert statuses(jobs) == ["converted", "converted", "skipped"]
    flip_bit(release / "b.safetensors", 3)
    os.truncate(release / "c.safetensors", 100)
    assert statuses(jobs) == ["skipped", "converted", "converted"]
    jobs.write_text(JOBS.replace("f16", "bf16"))
    assert statuses(jobs) == ["converted"] * 3


def test_a_file_that_we_did_not_write_is_replaced_only_with_overwrite(jobs):
    release = jobs.parent / "release"
    release.mkdir()
    (release / "a.safetensors").write_text("there before")
    assert statuses(jobs) == ["failed", "converted", "converted"]
    theirs = (release / "c.safetensors").read_bytes()
    (release / "b.safetensors").write_bytes(theirs)
    assert statuses(jobs) == ["failed", "failed", "skipped"]
    assert (release / "a.safetensors").read_text() == "there before"
    assert (release / "b.safetensors").read_bytes() == theirs
    jobs.write_text(JOBS + "overwrite = true\n")
    assert statuses(jobs) == ["converted", "converted", "skipped"]


@pytest.mark.parametrize("destination", ["out.zt", "folder"])
def test_a_task_that_runs_twice_accepts_its_own_output_and_no_other(jobs, tmp_path, destination):
    def outcome(source):
        job = job_files.Job(str(jobs.parent / source), str(tmp_path / destination), {}, "job 1")
        return tasks.run_task(tasks.Task(job, {}))[0].status

    assert [outcome("runs/a.pt"), outcome("runs/a.pt"), outcome("runs/b.pt")] == ["converted", "converted", "failed"]
    assert contents(tmp_path / destination) == contents(jobs.parent / "runs/a.pt")


def test_a_torn_state_file_costs_nothing(jobs):
    statuses(jobs)
    os.truncate(f"{jobs}.weightcast-state", os.path.getsize(f"{jobs}.weightcast-state") - 20)
    assert sorted(statuses(jobs)) == ["converted", "skipped", "skipped"]
    assert statuses(jobs) == ["skipped"] * 3


def test_a_damaged_record_in_the_state_file_costs_nothing(jobs):
    statuses(jobs)
    state = jobs.with_name(f"{jobs.name}.weightcast-state")
    state.write_bytes(b'"versiom"'.join(state.read_bytes().rsplit(b'"version"', 1)))
    assert sorted(statuses(jobs)) == ["converted", "skipped", "skipped"]


def test_a_dead_worker_fails_only_its_job(jobs, monkeypatch):
    take, killed = processes.Processes._take, []

    def take_and_kill_the_first(self):
        process = take(self)
        if not killed:
            killed.append(process.kill())
        return process

    monkeypatch.setattr(processes.Processes, "_take", take_and_kill_the_first)
    report = weightcast.batch(jobs, workers=1)
    assert [job.status for job in report.jobs] == ["failed", "converted", "converted"]
    assert "SIGKILL" in report.jobs[0].error


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_stops_the_workers_and_leaves_no_staged_output(jobs, number):
    pt.save(jobs.parent / "runs/a.pt", {"w": pt.view(pt.Storage(normal(1)), 0, (50_000_000,), (0,))})
    jobs.write_text(JOBS.replace(".safetensors", "") + "chunk_bytes = 64\n")
    release = jobs.parent / "release"
    with started("batch", jobs, "--workers", "1") as process:
        while not (release.exists() and os.listdir(release)) and process.poll() is None:
            threading.Event().wait(0.05)
        process.send_signal(number)
        # The workers share this pipe, so it ends when the last of them has.
        assert "Traceback" not in process.communicate(timeout=8)[1]
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert os.listdir(release) == []


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ("dtpye = 'f16'", "job 1 has the unknown key 'dtpye'\nDid you mean 'dtype'"),
        ("keep = [1]", "each entry of keep in job 1 must be text"),
        ("threads = 'two'", "threads in job 1 must be a whole number"),
        ("dtype = 'f17'", "job 1: unknown dtype"),
        ("compress = 'zstd'", "job 1: safetensors has no compression"),
        ("[[job]]\nsource = 'none/*.pt'\ndestination = 'x.zt'", r"job 2: the source 'none/\*\.pt' matches nothing"),
        ("[[job]]\nsource = 'runs/*.pt'\ndestination = 'x.zt'", "have one destination"),
        ("[[job]]\nsource = 'runs/a.pt'\ndestination = '{steam}.zt'", "unknown field"),
        ("[[job]]\nsource = 'release/a.safetensors'\ndestination = 'x.zt'", "which job 1 .* writes"),
        ("[[job]]\nsource = 'runs/a.pt'", "job 2: there is no destination"),
        ("[[job]]\nsource = 'runs/*.pt'\ndestination = 'runs/b.pt'", "have one destination"),
        ("[[job]]\nsource = 'runs/a.pt'\ndestination = 'x.safetensor'", "job 2: the destination's suffix"),
        ("[[jobs]]", "unknown key 'jobs'"),
    ],
)
def test_the_whole_file_is_checked_before_anything_runs(jobs, extra, cause):
    jobs.write_text(JOBS + extra)
    with pytest.raises(weightcast.OptionError, match=rf"jobs\.toml: .*{cause}"):
        weightcast.batch(jobs)
    assert sorted(os.listdir(jobs.parent)) == ["jobs.toml", "runs"]


def test_a_job_takes_every_option_of_convert():
    keywords = set(inspect.signature(weightcast.convert).parameters) - {"source", "destination"}
    assert set(job_files.OPTIONS) == keywords - {"executor", "progress", "cancel"}


def test_jobs_may_be_mappings_and_a_pattern_skips_its_own_output(jobs, tmp_path):
    job = {"source": tmp_path / "*/runs/*.pt", "destination": jobs.parent / "runs/{stem}-half.pt", "cast": {"w": "f16"}}
    assert [statuses([job], state=tmp_path / "state") for _ in range(2)] == [["converted"] * 3, ["skipped"] * 3]


def test_edits_to_our_output_are_never_lost_and_edits_to_the_source_are_carried(tmp_path):
    index = save_sharded(tmp_path / "model", [{"a": normal(5000)}, {"b": normal(9)}])
    (tmp_path / "model/README.md").write_text("A long description. " * 20)
    jobs = [{"source": index, "destination": tmp_path / "out"}, {"source": index, "destination": tmp_path / "out.zt"}]
    assert statuses(jobs, state=tmp_path / "state") == ["converted"] * 2
    (tmp_path / "model/README.md").write_text("Another description. " * 20)
    assert statuses(jobs, state=tmp_path / "state") == ["converted"] * 2
    with (tmp_path / "out/README.md").open("a") as file:
        file.write("My own words.")
    flip_bit(shutil.copy(tmp_path / "out.zt", tmp_path / "tuned"), 5000)
    (tmp_path / "tuned").replace(tmp_path / "out.zt")
    folder, file = weightcast.batch(jobs, state=tmp_path / "state").jobs
    assert "holds 'README.md'" in folder.error
    assert "did not write" in file.error
