"""What a person sees."""

import contextlib
import fcntl
import inspect
import json
import os
import pty
import struct
import subprocess
import termios

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import GOLDEN, command_line, normal, run
from support.plain_files import save_safetensors
from weightcast.cli.commands import weightcast as group

MODEL = GOLDEN / "model.pt"


def on_terminal(*arguments):
    parent, child = pty.openpty()
    fcntl.ioctl(child, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 80, 0, 0))
    with subprocess.Popen(command_line(*arguments), stdout=child, stderr=child, env=os.environ | {"TERM": "xterm"}):
        os.close(child)
        shown = b""
        with contextlib.suppress(OSError):
            while data := os.read(parent, 4096):
                shown += data
    os.close(parent)
    return shown.decode()


@pytest.mark.parametrize("name", group.commands)
def test_each_option_is_a_keyword_of_its_function(name):
    options = {option.name for option in group.commands[name].params} - {"json", "unfold"}
    assert options == set(inspect.signature(getattr(weightcast, name)).parameters) - {"progress", "cancel", "executor"}


@pytest.mark.parametrize(
    "arguments",
    [
        ("convert", MODEL, "o.zt", "--keep", "typo"),
        ("inspect", MODEL, "--stats"),
        ("verify", MODEL),
        ("diff", MODEL, MODEL),
        ("doctor",),
    ],
    ids=lambda arguments: arguments[0],
)
def test_json_is_one_document_and_text_is_too(tmp_path, arguments):
    result = run(*arguments, "--json", cwd=tmp_path)
    assert (result.returncode, type(json.loads(result.stdout))) == (0, dict)
    assert ("typo" in result.stderr) == ("typo" in arguments)
    (tmp_path / "o.zt").unlink(missing_ok=True)
    shown = run(*arguments, cwd=tmp_path)
    assert (shown.returncode, shown.stdout[0].isalpha() or shown.stdout[0] == "/") == (0, True)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (("convert", "absent.pt", "o.zt"), 1),
        (("convert", MODEL, "absent/o.zt"), 1),
        (("convert", MODEL, "o.safetensor"), 2),
        (("convert", MODEL, "o.zt", "--dtype", "f17"), 2),
        (("convert", MODEL, "https://example.org/o.zt"), 2),
        (("verify", "."), 1),
    ],
)
def test_a_failure_is_a_cause_and_a_remedy(tmp_path, arguments, status):
    result = run(*arguments, "--json", cwd=tmp_path)
    assert (result.returncode, len(result.stderr.splitlines()), os.listdir(tmp_path)) == (status, 2, [])
    assert json.loads(result.stdout)["error"]["remedy"] in result.stderr


def test_text_from_a_file_cannot_steer_the_terminal(tmp_path):
    name = "a\x1b[2J\nb\u202e[bold]"
    source = save_safetensors(tmp_path / "in", {name: np.float32([1e9])}, {name: name})
    for arguments in (["inspect", source, "--stats"], ["convert", source, tmp_path / "o.zt", "--dtype", "f16"]):
        result = run(*arguments)
        shown = result.stdout + result.stderr
        assert (r"a\x1b[2J\nb\u202e[bold]" in shown, "\x1b" in shown, "\u202e" in shown) == (True, False, False)
    assert json.loads(run("inspect", source, "--json").stdout)["tensors"][0]["name"] == name


def test_thousands_of_tensors_fold_into_a_screen_of_80_columns(tmp_path):
    names = [
        f"model.language_model.layers.{layer}.mlp.experts.{expert}.gate_up_projection.weight"
        for layer in range(40)
        for expert in range(64)
    ]
    source = save_safetensors(tmp_path / "in", dict.fromkeys(names, normal(2, 3)))
    lines = on_terminal("inspect", source).splitlines()
    assert (len(lines) < 15, max(map(len, lines[2:])) <= 80) == (True, True)
    assert "model.language_model.layers.{0-39}.mlp.experts.{0-63}.gate_up_projection.weight" in lines
    assert len(run("inspect", source, "--stats").stdout.splitlines()) < 25
    assert {line.split()[0] for line in run("inspect", source, "--unfold").stdout.splitlines() if line} > set(names)


def test_the_bar_is_shown_only_on_a_terminal(tmp_path):
    arguments = "convert", MODEL, tmp_path / "o.zt", "--overwrite"
    assert "100%" in on_terminal(*arguments)
    assert run(*arguments).stderr == ""


def test_statistics_agree_with_numpy(tmp_path):
    wide = normal(300_000) * 200
    wide[:6] = np.nan, np.inf, -np.inf, 0, 1e-30, 1e5
    arrays = {
        "wide": wide,
        "ids": np.int64([2**62 + 1, 0]),
        "none": normal(0),
        "small": normal(9, dtype=ml_dtypes.bfloat16),
    }
    stats = {
        each.name: each.stats
        for each in weightcast.inspect(save_safetensors(tmp_path / "in", arrays), stats=True).tensors
    }
    finite, found = wide[3:].astype(np.float64), stats["wide"]
    assert (found.min, found.max, found.nan, found.inf, found.zero) == (finite.min(), 1e5, 1, 2, 1)
    assert found.mean == pytest.approx(finite.mean(), rel=1e-12)
    assert (found.overflow["F16"], found.flush["F16"]) == (1, 1)
    assert found.overflow["F8_E4M3"] == np.count_nonzero(abs(wide) > 464)
    assert (stats["ids"].max, stats["ids"].zero, stats["none"].mean) == (2**62 + 1, 1, None)
    assert stats["small"].min == float(arrays["small"].min())


def test_doctor_says_how_to_get_the_fast_kernel_back():
    report = json.loads(run("doctor", "--json", env={"WEIGHTCAST_KERNEL": "portable"}).stdout)
    assert (report["kernel"], len(report["advice"]), "ztensor-1.2" in report["writes"]) == ("portable", 1, True)


@pytest.mark.parametrize(
    ("call", "extra"),
    [(lambda: weightcast.open("s3://b/k"), "remote"), (lambda: weightcast.open("hf://a/b"), "remote")],
)
def test_a_missing_extra_gives_the_install_command(monkeypatch, call, extra):
    monkeypatch.setattr("weightcast.common.extras.find_spec", lambda name: None)
    with pytest.raises(weightcast.UnsupportedError, match=rf"pip install 'weightcast\[{extra}\]'"):
        call()
