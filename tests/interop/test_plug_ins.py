"""The examples of contributing/plug-ins.md, installed as packages."""

import json
import os
import re
import subprocess
import sys
import zlib

import numpy as np
import pytest

from support import GOLDEN, ROOT, contents, described, run

WRITER, PROJECT, READER = re.findall(r"```\w+\n(.*?)```", (ROOT / "contributing/plug-ins.md").read_text(), re.DOTALL)
OTHER_PROJECT = """
[project]
name = "others"
version = "1"
[project.entry-points."weightcast.writers"]
broken = "no_such_module:Writer"
[project.entry-points."weightcast.readers"]
a-wrong-class = "others:Index"
vector = "others:VectorReader"
"""


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    for module, code, project in (("weightcast_npz", WRITER, PROJECT), ("others", READER, OTHER_PROJECT)):
        folder = tmp_path_factory.mktemp(module)
        (folder / f"{module}.py").write_text(code)
        (folder / "pyproject.toml").write_text(project)
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "--target", site, folder], check=True, capture_output=True
        )
    return {"PYTHONPATH": os.pathsep.join(filter(None, (str(site), os.environ.get("PYTHONPATH"))))}


def test_the_example_writer_converts_beside_a_broken_one(tmp_path, env):
    assert run("convert", GOLDEN / "model.pt", tmp_path / "out.npz", env=env).returncode == 0
    assert described(dict(np.load(tmp_path / "out.npz"))) == contents(GOLDEN / "model.pt")
    refusal = run("convert", GOLDEN / "model.pt", tmp_path / "half.npz", "--dtype", "bf16", env=env)
    assert refusal.returncode == 1
    assert "npz has no BF16" in refusal.stderr


def test_the_example_reader_is_checked_like_any_other(tmp_path, env):
    data = np.float32([1, 2]).tobytes()
    for name, crc in (("sound", zlib.crc32(data)), ("damaged", 7)):
        (tmp_path / name).write_bytes(b"VEC1" + crc.to_bytes(4, "little") + data)
    assert run("convert", tmp_path / "sound", tmp_path / "out.zt", env=env).returncode == 0
    refusal = run("convert", tmp_path / "damaged", tmp_path / "out.zt", "--overwrite", env=env)
    assert refusal.returncode == 1
    assert "CRC-32 checksum mismatch" in refusal.stderr
    assert contents(tmp_path / "out.zt") == {"vector": ("F32", (2,), data)}


def test_broken_plug_ins_are_reported(tmp_path, env):
    faults = {each["name"]: each["fault"] for each in json.loads(run("doctor", "--json", env=env).stdout)["plugins"]}
    assert [name for name, fault in faults.items() if fault] == ["a-wrong-class", "broken"]
    assert "no_such_module" in run("convert", GOLDEN / "model.pt", tmp_path / "out", "--to", "broken", env=env).stderr
