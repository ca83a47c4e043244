"""Local output after a kill or a failing disk: no model is lost, and nothing is left in the way."""

import errno
import itertools
import json
import os
import shutil

import pytest

import weightcast
from support import GOLDEN, contents, listing, normal, sha256
from support.plain_files import save_safetensors
from support.vision_model import save_vision_model
from weightcast.places.local import file

SPLIT = {"max_shard_size": 400}
SUMS = {"checksums": True}
# What is there at first, and what replaces it.
REPLACEMENTS = {
    "parts": (SPLIT, SPLIT),
    "fewer parts, with sums": (SPLIT | SUMS, {"max_shard_size": 800} | SUMS),
    "parts for a file": (SUMS, SPLIT),
    "a file for parts": (SPLIT, {"max_shard_size": "1MB"} | SUMS),
    "first parts": (None, SPLIT),
    "a file with sums": (SUMS, SUMS),
    "a file without its sums": (SUMS, {}),
    "a first file with sums": (None, SUMS),
    "a file with its vision part": (SUMS, SUMS),
}
CHANGES = ("rename", "replace", "link", "mkdir", "unlink", "rmdir")


def files_in(folder, hidden=True):
    return {name: (folder / name).read_bytes() for name in listing(folder) if hidden or not name.startswith(".")}


@pytest.fixture
def sources(tmp_path):
    return [save_safetensors(tmp_path / name, {n: normal(99, seed=ord(name)) for n in "abc"}) for name in "12"]


class Scene:
    """An old output and a new one, each in a folder of its own to compare with."""

    def __init__(self, folder, sources, before, after):
        self.folder, self.source, self.after = folder, sources[1], after
        for name, source, options in (("old", sources[0], before), ("new", sources[1], after)):
            (folder / name).mkdir()
            if options is not None:
                weightcast.convert(source, folder / name / "m.gguf", fsync=False, **options)
        self.old, self.new, self.out = files_in(folder / "old"), files_in(folder / "new"), folder / "out"

    def reset(self):
        shutil.rmtree(self.out, ignore_errors=True)
        shutil.copytree(self.folder / "old", self.out)

    def replace(self, overwrite=True, **options):
        weightcast.convert(self.source, self.out / "m.gguf", overwrite=overwrite, fsync=False, **self.after, **options)

    def run_one_that_is_refused(self):
        with pytest.raises(weightcast.FileAccessError, match="can't open"):
            weightcast.convert(self.folder / "missing", self.out / "m.gguf")

    def copy_each_state(self, monkeypatch, run):
        """A copy of the folder after each change to it is what a kill at that moment would leave."""
        states, is_copying = [], False

        def copying_after(change):
            def call(*arguments, **keywords):
                nonlocal is_copying
                change(*arguments, **keywords)
                if not is_copying:
                    is_copying = True
                    states.append(shutil.copytree(self.out, self.folder / f"state-{os.urandom(6).hex()}"))
                    is_copying = False

            return call

        with monkeypatch.context() as patch:
            for name in CHANGES:
                patch.setattr(os, name, copying_after(getattr(os, name)))
            run()
        return states

    def take(self, state):
        shutil.rmtree(self.out)
        state.rename(self.out)

    def assert_nothing_false_is_visible(self):
        visible = files_in(self.out, hidden=False)
        if {"m.gguf", "m.gguf.sha256"} <= visible.keys() or any("-00001-of-" in name for name in visible):
            assert any(visible.items() <= each.items() for each in (self.old, self.new))
        if "m.gguf" in visible and "mmproj-m.gguf" in self.new:
            pair = {name: visible.get(name) for name in ("m.gguf", "mmproj-m.gguf")}
            assert any(pair.items() <= each.items() for each in (self.old, self.new))


@pytest.fixture(params=REPLACEMENTS)
def scene(request, tmp_path, sources):
    if "vision" in request.param:
        sources = [save_vision_model(tmp_path / f"vision-{seed}", seed) for seed in (1, 2)]
    made = Scene(tmp_path, sources, *REPLACEMENTS[request.param])
    made.reset()
    return made


def is_accepted(run, **options):
    try:
        run(**options)
    except weightcast.DestinationExistsError:
        return False
    return True


@pytest.mark.parametrize("staging", ["unnamed", "named"])
def test_after_a_kill_at_any_moment_the_next_run_leaves_one_whole_model(scene, monkeypatch, staging):
    if staging == "named":
        monkeypatch.setattr(file, "_open_unnamed", lambda *_: None)
    outcomes = []
    for state in scene.copy_each_state(monkeypatch, scene.replace):
        scene.take(state)
        scene.assert_nothing_false_is_visible()
        killed = files_in(scene.out)
        is_predicted_free = is_accepted(scene.replace, overwrite=False, dry_run=True)
        assert files_in(scene.out) == killed
        scene.run_one_that_is_refused()
        outcomes.append([scene.old, scene.new].index(files_in(scene.out)))
        assert sorted(os.listdir(scene.out)) == listing(scene.out)
        assert is_accepted(scene.replace, overwrite=False, dry_run=True) == is_predicted_free
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {0, 1}


@pytest.mark.parametrize("scene", ["fewer parts, with sums", "a file with sums"], indirect=True)
def test_a_recovery_may_itself_be_killed(scene, monkeypatch):
    for first in scene.copy_each_state(monkeypatch, scene.replace):
        scene.take(first)
        later = scene.copy_each_state(monkeypatch, scene.run_one_that_is_refused)
        expected = files_in(scene.out)
        for state in later:
            scene.take(state)
            scene.assert_nothing_false_is_visible()
            scene.run_one_that_is_refused()
            assert files_in(scene.out) == expected


def failing_from(number, function):
    calls = itertools.count()

    def call(*arguments, **keywords):
        if next(calls) >= number:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return function(*arguments, **keywords)

    return call


def test_while_renames_keep_failing_nothing_is_lost_and_the_message_is_true(scene, monkeypatch):
    for number in itertools.count():
        scene.reset()
        with monkeypatch.context() as patch:
            patch.setattr(os, "rename", failing_from(number, os.rename))
            try:
                scene.replace()
                break
            except weightcast.FileAccessError as error:
                remedy = error.remedy
        is_published = "published whole" in remedy
        assert is_published or "puts them back" in remedy or files_in(scene.out, hidden=False) == scene.old
        scene.run_one_that_is_refused()
        assert files_in(scene.out) == (scene.new if is_published else scene.old)
    assert files_in(scene.out, hidden=False) == scene.new


@pytest.mark.parametrize("scene", ["a file with sums"], indirect=True)
def test_a_file_that_is_replaced_with_its_sums_is_never_missing(scene, monkeypatch):
    assert all((state / "m.gguf").exists() for state in scene.copy_each_state(monkeypatch, scene.replace))


@pytest.mark.parametrize("scene", ["parts", "first parts"], indirect=True)
@pytest.mark.parametrize("keeps", ["later", "earlier"])
def test_a_model_that_somebody_put_there_after_the_kill_is_not_undone(scene, monkeypatch, keeps):
    states = scene.copy_each_state(monkeypatch, scene.replace)
    scene.take([state for state in states if not list(state.glob("m-00001*"))][-1])
    theirs = dict.fromkeys(scene.new, b"theirs")
    for name, data in theirs.items():
        (scene.out / name).write_bytes(data)
    for dry_run in (True, False):
        with pytest.raises(weightcast.DestinationExistsError, match=r"something else has written 'm-00001"):
            scene.replace(dry_run=dry_run)
    if keeps == "later":
        shutil.rmtree(scene.out / ".m.gguf.weightcast-replacing")
    else:
        for name in theirs:
            (scene.out / name).unlink()
    scene.run_one_that_is_refused()
    assert files_in(scene.out) == (theirs if keeps == "later" else scene.old)


@pytest.mark.parametrize("order", [["../kept", "m-1"], ["kept", "m-1"], {"kept": 1}, [1], "[", "\xff"])
def test_a_damaged_list_of_moves_reaches_no_other_file(tmp_path, sources, order):
    hidden = tmp_path / "out/.m.gguf.weightcast-replacing"
    (hidden / "new").mkdir(parents=True)
    (hidden / "new/m-1").touch()
    (hidden / "order.json").write_text(order if isinstance(order, str) else json.dumps(order), "latin-1")
    for folder in (tmp_path, tmp_path / "out"):
        (folder / "kept").touch()
    weightcast.convert(sources[0], tmp_path / "out/m.gguf")
    assert listing(tmp_path) == ["1", "2", "kept", "out/kept", "out/m.gguf"]


def test_the_frozen_interrupted_replacements_are_recovered(tmp_path):
    folder = shutil.copytree(GOLDEN / "frozen/interrupted", tmp_path / "copy")
    for name in ("split.gguf", "file.gguf"):
        with pytest.raises(weightcast.FileAccessError, match="can't open"):
            weightcast.convert(tmp_path / "missing", folder / name)
    assert listing(folder) == ["file.gguf", "file.gguf.sha256", *(f"split-0000{n}-of-00002.gguf" for n in (1, 2))]
    assert (folder / "file.gguf.sha256").read_text() == f"{sha256((folder / 'file.gguf').read_bytes())}  file.gguf\n"
    assert contents(folder / "split-00001-of-00002.gguf") == dict.fromkeys("ab", ("F32", (8,), bytes(32)))


@pytest.mark.parametrize("dry_run", [True, False])
@pytest.mark.parametrize(("name", "options"), [("out", {}), ("out/", {}), ("out.zt", {}), ("out.gguf", SPLIT)])
def test_abandoned_output_does_not_count_against_the_free_space(tmp_path, sources, monkeypatch, name, options, dry_run):
    (litter := tmp_path / f".{name.rstrip('/')}.weightcast-{'0' * 12}/shard").parent.mkdir()
    litter.write_bytes(os.urandom(100_000))

    def full_until_swept(path):
        free = 0 if litter.exists() else 25
        return os.statvfs_result((4096, 4096, 100, free, free, 0, 0, 0, 0, 255))

    monkeypatch.setattr(os, "statvfs", full_until_swept)
    assert weightcast.convert(sources[0], f"{tmp_path}/{name}", dry_run=dry_run, **options).files
    assert litter.exists() == dry_run


@pytest.mark.parametrize(("name", "options"), [("m", {}), ("m.zt", {}), ("m.zt", SUMS), ("m.gguf", SPLIT)])
def test_what_cannot_be_removed_after_publishing_is_left_to_the_next_run(tmp_path, sources, monkeypatch, name, options):
    (tmp_path / "out").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", failing_from(0, os.unlink))
        patch.setattr(file, "_open_unnamed", lambda *_: None)
        report = weightcast.convert(sources[0], out := tmp_path / "out" / name, **options)
    assert any(each.startswith(".") for each in os.listdir(out.parent))
    with pytest.raises(weightcast.DestinationExistsError, match="the destination exists"):
        weightcast.convert(sources[0], out, **options)
    assert [each.rpartition("/")[2] for each in listing(out.parent)] == sorted(each.name for each in report.files)
