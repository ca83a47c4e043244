"""A batch job that makes each checkpoint of a run a delta from the one before. Checkpoints come, change and go."""

import contextlib
import json
import os
import random
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import ml_dtypes
import numpy as np
import pytest

import weightcast
from released import scenes
from support import GOLDEN, flip_bit, normal
from support import torch_files as pt
from support.clusters import Inline, files_of
from support.language_models import save_language_model, weights
from support.plain_files import save_safetensors
from weightcast.batches.records import State
from weightcast.formats.io.local_file import DescriptorSource


class Run:
    """A trainer's folder, and the job that chains it. `saved` has every state of each step's weights."""

    def __init__(self, folder):
        self.folder, self.saved = folder, {}
        self.job = {
            "source": folder / "run/step-*.pt",
            "destination": folder / "deltas/{stem}.zt",
            "chain": True,
            "key": "model",
            "dtype": "bf16",
            "fsync": False,
        }
        (folder / "run").mkdir()

    def source(self, step):
        return self.folder / f"run/step-{step}.pt"

    def output(self, step):
        return self.folder / f"deltas/step-{step}.zt"

    def save(self, *steps):
        for step in steps:
            array = normal(4000)
            array[step::100] += 1 + len(self.saved.get(step, ()))
            self.saved.setdefault(step, []).append(array.astype(ml_dtypes.bfloat16).tobytes())
            pt.save(self.source(step), {"model": pt.tensors({"w": array}), "optimizer": pt.tensors({"w": normal(9)})})

    def delete(self, *steps):
        for step in steps:
            self.source(step).unlink()

    def batch(self, executor=None, **options):
        self.report = weightcast.batch([self.job], executor or Inline(), state=self.folder / "state", **options)
        return " ".join(job.status for job in self.report.jobs)

    def rebuilt(self, step, *bases):
        bases = [self.output(each) for each in bases] if bases else list(self.folder.glob("deltas/*.zt"))
        with weightcast.open(self.output(step), base=bases) as checkpoint:
            return checkpoint.read_tensor("w").tobytes()

    def assert_is_chain(self, *steps):
        """Each step is rebuilt from those before it, and needs the last of them."""
        for number, step in enumerate(steps):
            assert self.rebuilt(step, *steps[: number + 1]) == self.saved[step][-1]
            if number:
                with pytest.raises(weightcast.Error):
                    self.rebuilt(step, *steps[: number - 1], step)

    def assert_all_rebuild(self):
        for step, states in self.saved.items():
            assert not self.output(step).exists() or self.rebuilt(step) in states


@pytest.fixture
def run(tmp_path):
    (run := Run(tmp_path)).save(8, 9, 10, 11)
    return run


def test_a_run_is_chained_in_natural_order_and_again_as_it_grows_and_is_rotated(run):
    assert run.batch(dry_run=True) == "planned planned planned planned"
    assert os.listdir(run.folder) == ["run"]
    assert run.batch() == "converted converted converted converted"
    assert run.output(9).stat().st_size < run.output(8).stat().st_size
    run.save(12)
    run.delete(8, 9)
    assert run.batch() == "skipped skipped converted"
    run.save(13, 14)
    run.delete(10, 11, 12)
    assert run.batch() == "converted converted"
    assert run.batch() == "skipped skipped"
    run.assert_is_chain(*range(8, 15))


def test_a_long_run_is_written_in_parallel_and_gives_the_same_files(run):
    run.save(*range(12, 20))
    with ThreadPoolExecutor(3) as pool:
        assert run.batch(pool).split() == ["converted"] * 12
    run.assert_is_chain(*range(8, 20))
    parallel = files_of(run.folder / "deltas")
    shutil.rmtree(run.folder / "deltas")
    assert weightcast.batch([run.job], workers=1).converted == 12
    assert files_of(run.folder / "deltas") == parallel


def test_a_step_reads_only_its_own_checkpoint_and_the_one_before(run, monkeypatch):
    run.batch()
    run.save(12)
    paths, opening = set(), DescriptorSource.__init__
    monkeypatch.setattr(DescriptorSource, "__init__", lambda *call: paths.add(call[2]) or opening(*call))
    run.batch()
    assert {path for path in paths if path.endswith(".pt")} == {str(run.source(11)), str(run.source(12))}


def test_a_changed_step_is_replaced_along_with_the_next(run):
    run.batch()
    run.save(9)
    assert run.batch(Inline(lambda _: run.assert_all_rebuild())) == "skipped converted converted skipped"
    run.assert_is_chain(8, 9, 10, 11)


def test_other_options_replace_every_step_and_never_break_the_chain(run):
    run.job["metadata"] = {"attempt": "first"}
    run.batch()
    run.save(8, 9, 10, 11)
    del run.job["metadata"]
    assert run.batch(Inline(lambda _: run.assert_all_rebuild())) == "converted converted converted converted"
    run.assert_is_chain(8, 9, 10, 11)


def test_a_step_that_fails_is_passed_over_until_it_is_mended(run):
    run.source(9).write_bytes(run.source(9).read_bytes()[:-99])
    assert run.batch() == "converted failed converted converted"
    run.assert_is_chain(8, 10, 11)
    run.save(9)
    assert run.batch() == "skipped converted converted skipped"
    run.assert_is_chain(8, 9, 10, 11)


def test_a_changed_step_is_kept_while_it_holds_the_only_copy_of_another(run):
    run.batch()
    run.delete(10)
    os.utime(run.source(9), (1, 1))
    assert run.batch() == "skipped converted skipped"
    run.save(9)
    assert run.batch() == "skipped failed skipped"
    assert "move their deltas away" in run.report.jobs[1].error
    assert run.rebuilt(10) == run.saved[10][0]
    run.output(10).unlink()
    assert run.batch() == "skipped converted converted"
    run.assert_is_chain(8, 9, 11)


def test_the_only_copy_of_a_step_is_safe_when_the_run_moves_to_a_folder_that_sorts_later(run):
    run.batch()
    run.delete(11)
    run.save(10)
    (run.folder / "run").rename(run.folder / "saved")
    run.job["source"] = run.folder / "saved/step-*.pt"
    run.batch()
    assert "it is the base of" in run.report.jobs[2].error
    assert run.rebuilt(11) == run.saved[11][0]


def test_a_step_that_another_chain_starts_from_is_kept(run):
    run.batch()
    shutil.copy(run.source(8), run.folder / "fork-1.pt")
    fork = run.job | {"source": run.folder / "fork-*.pt", "destination": run.folder / "forks/{stem}.zt"}
    fork |= {"delta_from": run.output(11), "base": run.folder / "deltas"}
    assert weightcast.batch([fork], Inline(), state=run.folder / "state").converted == 1
    run.save(11)
    assert run.batch() == "skipped skipped skipped failed"
    assert run.rebuilt(11) == run.saved[11][0]


@pytest.mark.parametrize("field", ["{stem}", "{name}"])
def test_outputs_beside_the_checkpoints_are_never_taken_for_checkpoints(run, field):
    run.job |= {"source": run.folder / "run/step-*", "destination": run.folder / f"run/{field}.zt"}
    run.job["checksums"] = True
    run.batch()
    run.delete(8, 9)
    assert run.batch() == "skipped skipped"


def test_another_input_may_change_between_two_steps(run):
    def disturb(tasks):
        if tasks[0].job.source == str(run.source(10)):
            pt.save(other, {"model": pt.tensors({"w": np.ones(4000, "f4")})})

    pt.save(other := run.folder / "other.pt", {"model": pt.tensors({"w": np.zeros(4000, "f4")})})
    run.job["average"] = other
    assert run.batch(Inline(disturb)) == "converted converted converted converted"
    weightcast.convert(run.source(11), run.folder / "expected.zt", average=other, key="model", dtype="bf16")
    assert weightcast.diff(run.folder / "expected.zt", run.output(11), base=run.folder / "deltas").equal


@pytest.mark.parametrize("keys", [{"dry_run": True}, {"delta_from": "base.pt"}])
def test_jobs_that_write_one_chain_must_agree_on_it(run, keys):
    jobs = [run.job | {"source": run.source(8)}, run.job | {"source": run.source(9)} | keys]
    with pytest.raises(weightcast.OptionError, match=f"job 1 and job 2 write one chain, but differ in {min(keys)}"):
        weightcast.batch(jobs, Inline())


def test_a_job_that_is_no_chain_leaves_the_bases_of_a_chain_alone(run):
    run.batch()
    run.delete(11)
    run.job |= {"chain": False, "dtype": "f16", "overwrite": True}
    assert run.batch() == "failed failed failed"
    run.assert_is_chain(8, 9, 10, 11)


def test_a_lost_output_is_written_again_or_done_without(run):
    run.batch()
    run.output(9).unlink()
    assert run.batch() == "skipped converted skipped skipped"
    run.delete(8, 9)
    run.output(8).unlink()
    assert run.batch() == "converted skipped failed"
    assert "can't be rebuilt" in run.report.jobs[-1].error
    run.output(9).unlink()
    assert run.batch() == "skipped skipped"
    run.assert_is_chain(10, 11)


def test_the_first_step_may_have_a_base_and_does_without_once_that_is_deleted(run):
    run.job["delta_from"] = run.source(8)
    assert run.batch() == "converted converted converted"
    reading = {"source": run.output(11), "destination": run.folder / "out.zt"}
    weightcast.batch([reading | {"base": [run.source(8), run.folder / "deltas/*.zt"]}], Inline())
    assert weightcast.diff(run.source(11), run.folder / "out.zt", key="model", dtype="bf16").equal
    run.delete(8)
    assert run.batch() == "converted skipped skipped"
    run.assert_is_chain(9, 10, 11)


def prune(run, step, name):
    weightcast.convert(
        run.output(step), kept := run.folder / name, base=[run.folder / "deltas", *run.folder.glob("k*")]
    )
    for each in range(8, step + 1):
        run.output(each).unlink(missing_ok=True)
    run.job["delta_from"] = kept


def test_a_chain_is_pruned_again_and_again(run):
    run.batch()
    run.delete(8, 9, 10)
    prune(run, 8, "kept-8.zt")
    assert run.batch() == "skipped"
    prune(run, 9, "kept-9.safetensors")
    (run.folder / "kept-8.zt").unlink()
    run.delete(11)
    run.save(12)
    assert run.batch() == "converted"
    assert run.batch() == "skipped"
    with weightcast.open(run.output(12), base=[run.job["delta_from"], run.output(10), run.output(11)]) as checkpoint:
        assert checkpoint.read_tensor("w").tobytes() == run.saved[12][0]


def test_pruning_to_the_wrong_step_is_reported_until_it_is_mended(run):
    run.batch()
    prune(run, 9, "kept.zt")
    run.source(8).rename(wrong := run.folder / "wrong.pt")
    run.delete(9, 10)
    run.job["delta_from"] = wrong
    assert run.batch() == "converted failed"
    assert "delete" not in run.report.jobs[1].error.lower()
    run.job["delta_from"] = run.folder / "kept.zt"
    assert run.batch() == "converted"


def test_a_copy_that_lacks_a_side_file_is_no_base_to_prune_to(tmp_path):
    for step in (1, 2, 3):
        (folder := tmp_path / f"step-{step}").mkdir()
        save_safetensors(folder / "model.safetensors", {"w": normal(99, seed=step)})
        (folder / "notes.txt").write_text("the same")
    job = {"source": tmp_path / "step-*", "destination": tmp_path / "deltas/{name}.zt", "chain": True}
    weightcast.batch([job], Inline(), state=tmp_path / "state")
    (tmp_path / "step-1").rename(kept := tmp_path / "kept")
    (tmp_path / "deltas/step-1.zt").unlink()
    shutil.rmtree(tmp_path / "step-2")
    assert weightcast.batch([job | {"delta_from": kept}], Inline(), state=tmp_path / "state").failed == 0
    (kept / "notes.txt").unlink()
    assert weightcast.batch([job | {"delta_from": kept}], Inline(), state=tmp_path / "state").failed == 1


def test_damage_to_the_only_copy_of_a_step_is_reported_with_the_steps_that_need_it(run):
    run.batch()
    run.delete(8, 9, 10)
    sound = run.output(9).read_bytes()
    flip_bit(run.output(9), 4100)
    assert run.batch() == "converted failed failed"
    assert "step-9.zt' is damaged" in run.report.jobs[2].error
    run.output(9).write_bytes(sound)
    assert run.batch() == "converted"
    run.assert_is_chain(8, 9, 10, 11)


@pytest.mark.parametrize(("happens", "words"), [("delete", "is missing"), ("save", "has been replaced")])
def test_the_loss_of_the_first_base_is_reported(run, happens, words):
    run.job["delta_from"] = run.source(8)
    run.batch()
    run.delete(9)
    getattr(run, happens)(8)
    assert run.batch() == "converted skipped failed"
    assert words in run.report.jobs[2].error
    run.output(9).rename(run.folder / "moved")
    assert run.batch() == "skipped skipped"


@pytest.mark.parametrize("has_base", [False, True])
def test_a_chain_may_be_copied_and_made_read_only(run, tmp_path_factory, has_base):
    if has_base:
        run.job["delta_from"] = run.source(8)
    run.batch()
    run.delete(9, 10)
    before = files_of(run.folder / "deltas")
    copy = Run(tmp_path_factory.mktemp("copy"))
    shutil.copytree(run.folder, copy.folder, dirs_exist_ok=True)
    if has_base:
        copy.job["delta_from"] = copy.source(8)
    assert "failed" not in copy.batch()
    for path in copy.folder.glob("deltas/*"):
        path.chmod(0o444)
    assert set(copy.batch().split()) == {"skipped"}
    assert files_of(copy.folder / "deltas") == before


def test_after_a_rollback_the_stale_steps_are_named(run):
    run.save(12)
    run.batch()
    run.delete(11, 12)
    run.save(9, 10)
    assert run.batch() == "skipped failed failed"
    for job in run.report.jobs[1:]:
        assert re.findall(r"step-(\d+)\.zt'", job.error) == ["11", "12"]
    for step in (11, 12):
        run.output(step).rename(run.folder / f"{step}.zt")
    assert run.batch() == "skipped converted converted"
    run.assert_is_chain(8, 9, 10)


@pytest.mark.parametrize("pattern", ["*/step_*/actor/hf", "./**/actor/hf/"])
def test_checkpoints_deep_in_their_steps_are_named_by_what_the_pattern_matches(tmp_path, pattern):
    for name, step in product("ab", (1, 2)):
        (folder := tmp_path / f"runs/{name}/step_{step}/actor/hf").mkdir(parents=True)
        save_safetensors(folder / "model.safetensors", {"w": normal(99, seed=step)})
    job = {"source": f"{tmp_path}/runs/{pattern}", "destination": tmp_path / "out/{parent}.zt", "chain": True}
    with pytest.raises(weightcast.OptionError, match=r"Put \{match\} in the destination"):
        weightcast.batch([job], Inline())
    assert weightcast.batch([job | {"destination": tmp_path / "out/{match}.zt"}], Inline()).converted == 4
    assert sorted(os.listdir(tmp_path / "out/a")) == ["step_1.zt", "step_2.zt"]
    assert files_of(tmp_path / "out/a") == files_of(tmp_path / "out/b")


@pytest.mark.parametrize("happens", ["delete", "save"])
def test_the_checkpoint_before_may_go_or_change_during_the_batch(run, happens):
    def disturb(tasks):
        if (before := tasks[0].earlier.job) and before.source == str(run.source(9)):
            getattr(run, happens)(9)

    assert run.batch(Inline(disturb)) == "converted converted converted converted"
    assert run.rebuilt(11) == run.saved[11][0]


def test_a_base_that_was_never_there_fails_every_step(run):
    run.job["delta_from"] = run.folder / "typo.pt"
    assert run.batch() == "failed failed failed failed"
    assert "typo.pt" in run.report.jobs[0].error


def test_a_file_that_the_chain_did_not_write_is_left_alone(run):
    run.output(9).parent.mkdir()
    run.output(9).write_text("somebody's work")
    assert run.batch() == "converted failed converted converted"
    run.output(9).rename(run.folder / "moved")
    assert run.batch() == "skipped converted converted skipped"


class Killed(BaseException):
    pass


@pytest.mark.parametrize("seed", range(2))
def test_no_history_of_changes_and_kills_loses_a_step(run, monkeypatch, seed):
    chance, put, left = random.Random(seed), State.put, [0]

    def put_until_killed(state, records):
        left[0] -= 1
        if left[0] < 0:
            raise Killed
        put(state, records)

    monkeypatch.setattr(State, "put", put_until_killed)
    for _ in range(4):
        present = [step for step in run.saved if run.source(step).exists()]
        run.save(
            *chance.sample(present, chance.randrange(2)),
            *range(max(run.saved) + 1, max(run.saved) + chance.choice([2, 2, 3, 9])),
        )
        run.delete(*chance.sample(present, chance.randrange(len(present) + 1)))
        written, left[0] = list(run.folder.glob("deltas/*")), chance.randrange(16)
        with contextlib.suppress(Killed):
            run.batch()
        run.assert_all_rebuild()
        assert all(path.exists() for path in written)
    left[0] = 1000
    run.batch()
    for job in run.report.jobs:
        step = int(job.source.rpartition("-")[2].removesuffix(".pt"))
        assert "it is the base of" in job.error if job.error else run.rebuilt(step) == run.saved[step][-1]
    assert "converted" not in run.batch()


@pytest.mark.parametrize("options", [{"dtype": "bf16"}, {"quantize": "fp8"}])
def test_model_folders_keep_their_side_files_whatever_the_options(tmp_path, options):
    job = {"source": tmp_path / "step-*", "destination": tmp_path / "deltas/{name}.zt", "chain": True, **options}
    for steps in ([1, 2], [3]):
        for step in steps:
            arrays = {name: array + np.float32(step / 8000) for name, array in weights("f4").items()}
            folder = save_language_model(tmp_path / f"step-{step}", arrays)
            weightcast.convert(folder, tmp_path / f"expected-{step}", **options)
        assert weightcast.batch([job], Inline(), state=tmp_path / "state").failed == 0
        for step in steps:
            shutil.rmtree(tmp_path / f"step-{step}")
    for step in (1, 2, 3):
        weightcast.convert(tmp_path / f"deltas/step-{step}.zt", tmp_path / f"found-{step}", base=tmp_path / "deltas")
        assert files_of(tmp_path / f"found-{step}") == files_of(tmp_path / f"expected-{step}")


def test_steps_with_equal_weights_keep_their_own_side_files(tmp_path):
    steps = {1: (0, "a"), 2: (1, "a"), 3: (1, "b"), 4: (2, "b"), 5: (0, "b"), 6: (0, "c"), 7: (1, "c")}
    for step, (seed, text) in steps.items():
        (folder := tmp_path / f"step-{step}").mkdir()
        save_safetensors(folder / "model.safetensors", {"w": normal(99, seed=seed)})
        (folder / "notes.txt").write_text(text)
    job = {"source": tmp_path / "step-*", "destination": tmp_path / "deltas/{name}.zt", "chain": True}
    assert weightcast.batch([job], Inline()).converted == 7
    for step, (_, text) in steps.items():
        weightcast.convert(tmp_path / f"deltas/step-{step}.zt", tmp_path / f"found-{step}", base=tmp_path / "deltas")
        assert (tmp_path / f"found-{step}/notes.txt").read_text() == text


def test_each_run_has_a_chain_of_its_own(run):
    shutil.copytree(run.folder / "run", run.folder / "run-2")
    run.job |= {"source": run.folder / "run*/step-*.pt", "destination": run.folder / "all/{parent}/{stem}.zt"}
    run.batch()
    assert files_of(run.folder / "all/run") == files_of(run.folder / "all/run-2")


def test_a_chain_goes_on_from_a_delta_with_its_own_base(run):
    weightcast.convert(run.source(9), first := run.folder / "first.zt", delta_from=run.source(8), dtype="bf16")
    run.job |= {"source": run.folder / "run/step-1?.pt", "delta_from": first, "base": run.source(8), "strict": True}
    assert run.batch() == "converted converted"
    with weightcast.open(run.output(11), base=[run.source(8), first, run.output(10)]) as checkpoint:
        assert checkpoint.read_tensor("w").tobytes() == run.saved[11][0]


def test_a_destination_that_is_spelled_otherwise_still_protects_the_only_copies(run):
    run.batch()
    run.delete(11)
    run.save(10)
    run.job |= {"source": run.source(10), "destination": run.output(10)}
    assert run.batch() == "failed"
    assert run.rebuilt(11) == run.saved[11][0]


def test_a_chain_in_a_store_goes_on_after_a_rotation(mock_s3, run):
    run.job |= {"source": mock_s3 / "run/step-*.pt", "destination": mock_s3 / "deltas/{stem}.zt"}
    for old, new in (([], [8, 9]), ([8, 9], [10, 11])):
        for step in old:
            del mock_s3.objects[f"run/step-{step}.pt"]
        for step in new:
            mock_s3.put(f"run/step-{step}.pt", run.source(step))
        assert run.batch() == "converted converted"
    with weightcast.open(mock_s3 / "deltas/step-11.zt", base=mock_s3 / "deltas") as checkpoint:
        assert checkpoint.read_tensor("w").tobytes() == run.saved[11][0]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"destination": "{stem}.safetensors"}, "a delta is one zTensor file"),
        ({"overwrite": True}, "a chain takes no `overwrite = true`"),
        ({"delta_from": "{previous}"}, "set `chain = true`"),
    ],
)
def test_a_wrong_chain_is_refused(run, keys, cause):
    with pytest.raises(weightcast.OptionError, match=cause):
        weightcast.batch([run.job | keys])


def frozen_run(folder):
    """The job of `golden/frozen/batch-chain/`, whose first two checkpoints have been deleted."""
    array = normal(400)
    array[::100] = 3
    save_safetensors(folder / "step-3.safetensors", {"w": array})
    (folder / "jobs.toml").write_text(
        '[[job]]\nsource = "step-*.safetensors"\ndestination = "{stem}.zt"\nchain = true\n'
    )
    return array


def test_a_chain_goes_on_from_the_frozen_state_file(tmp_path):
    folder = shutil.copytree(GOLDEN / "frozen/batch-chain", tmp_path / "run")
    array = frozen_run(folder)
    assert scenes.run_batch(folder / "jobs.toml", folder / "state.jsonl") == ["converted"]
    with weightcast.open(folder / "step-3.zt", base=[folder / "step-1.zt", folder / "step-2.zt"]) as checkpoint:
        assert checkpoint.read_tensor("w").tobytes() == array.tobytes()
    assert json.loads((folder / "state.jsonl").read_text().splitlines()[-1])["step"]["written"]["base"] == "step-2.zt"
