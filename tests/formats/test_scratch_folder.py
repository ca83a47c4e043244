"""Scratch files stay out of a temporary folder that is held in memory."""

import os
import tempfile
from contextlib import closing

import pytest

from weightcast.formats.io import scratch_folder
from weightcast.formats.io.local_file import ScratchFile


@pytest.mark.parametrize(("kind", "expected"), [("tmpfs", True), ("ramfs", True), ("ext4", False)])
def test_a_folder_is_known_by_the_mount_of_its_device(kind, expected, tmp_path, monkeypatch):
    device, mounts = tmp_path.stat().st_dev, tmp_path / "mounts"
    own = f"2 1 {os.major(device)}:{os.minor(device)} / /a\\040b rw shared:1 - {kind} none rw"
    mounts.write_text(f"1 1 9999:1 / /run rw - tmpfs none rw\n\n{own}\n")
    monkeypatch.setattr(scratch_folder, "_MOUNTS", str(mounts))
    assert scratch_folder.is_in_memory(str(tmp_path)) == expected
    mounts.unlink()
    assert not scratch_folder.is_in_memory(str(tmp_path))


@pytest.mark.parametrize(
    ("in_memory", "is_named", "expected"),
    [((), False, "tmp"), (("tmp",), False, "var"), (("tmp",), True, "tmp"), (("tmp", "var"), False, "tmp")],
)
def test_a_disk_is_preferred_unless_a_folder_was_named(in_memory, is_named, expected, tmp_path, monkeypatch):
    for name in ("tmp", "var"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp") if is_named else "")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setattr(scratch_folder, "_FOLDER_ON_DISK", str(tmp_path / "var"))
    monkeypatch.setattr(scratch_folder, "is_in_memory", lambda folder: os.path.basename(folder) in in_memory)
    with closing(ScratchFile(None)) as file:
        assert file.path == str(tmp_path / expected)
