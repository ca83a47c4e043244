"""Runs each page's `sh` and `python` examples in order. A `toml` example is saved under the name that it gives."""

import os
import re
import shutil
import subprocess
import sys

import pytest

import weightcast
from support import GOLDEN, ROOT
from weightcast.cli.commands import weightcast as group
from weightcast.formats.common import limits

PAGES = {path.name: path.read_text() for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))}
EXAMPLES = {name: re.findall(r"```(sh|python|toml)\n(.*?)```", text, re.DOTALL) for name, text in PAGES.items()}


# The plug-ins' examples must be installed, which tests/interop does.
@pytest.mark.parametrize(
    "page", sorted(name for name, examples in EXAMPLES.items() if examples and name != "plug-ins.md")
)
def test_the_examples_run(tmp_path, page):
    (tmp_path / "runs").mkdir()
    for name in ("model.pt", "runs/first.pt", "runs/second.pt"):
        shutil.copy(GOLDEN / "model.pt", tmp_path / name)
    weightcast.convert(GOLDEN / "model.pt", tmp_path / "model", max_shard_size="10kB")
    scripts = {"sh": "", "python": ""}
    for language, code in EXAMPLES[page]:
        if language == "toml":
            (tmp_path / code.split()[1]).write_text(code)
        else:
            scripts[language] += code
    environment = os.environ | {"PATH": os.pathsep.join((os.path.dirname(sys.executable), os.environ["PATH"]))}
    for command in (["sh", "-ec", scripts["sh"]], [sys.executable, "-c", scripts["python"]]):
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert result.returncode == 0
        assert result.stderr == ""


def test_every_option_is_documented():
    options = {flag for command in group.commands.values() for option in command.params for flag in option.opts}
    assert [flag for flag in options if flag.startswith("--") and flag not in "".join(PAGES.values())] == []


def test_every_limit_is_documented():
    for limit in (each for each in vars(limits).values() if isinstance(each, limits.Limit)):
        spellings = f" {limit.most:,}", f" {limit.most / 1e6:g} MB", f" {limit.most / 2**30:g} GiB"
        assert any(spelling in PAGES["formats.md"] for spelling in spellings), limit
