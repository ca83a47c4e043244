"""distilgpt2, from torch.save, through the command as it is installed."""

import shutil
import subprocess
import sys

import pytest
import torch
import ztensor
from safetensors.torch import load_file

import weightcast
from support import ROOT, flip_bit, listing, run
from support.references import bf16, torch_described


@pytest.fixture(scope="module")
def expected(distilgpt2):
    return torch_described(bf16(torch.load(distilgpt2)))


def test_safetensors_has_torchs_exact_bits(distilgpt2, expected, tmp_path):
    assert run("convert", distilgpt2, tmp_path / "out.safetensors", "--dtype", "bf16").returncode == 0
    assert torch_described(load_file(tmp_path / "out.safetensors")) == expected


@pytest.mark.parametrize("compress", [None, "zstd"])
def test_ztensor_opens_and_verifies_our_file(distilgpt2, expected, tmp_path, compress):
    weightcast.convert(distilgpt2, path := str(tmp_path / "out.zt"), dtype="bf16", compress=compress)
    assert tuple(ztensor.verify(path, deep=True)) == (len(expected), 0)
    with ztensor.open(path) as source:
        assert {
            each.name: (each.dtype.upper(), tuple(each.shape), each.tobytes()) for each in source.values()
        } == expected
    assert (tmp_path / "out.zt").stat().st_size < 165_000_000


def test_planes_come_within_a_third_of_a_point_of_zipnn(distilgpt2, tmp_path):
    plain, packed = (
        weightcast.convert(distilgpt2, tmp_path / f"{c}.zt", dtype="bf16", compress=c) for c in (None, "planes")
    )
    # ZipNN 0.5.4 leaves 66.64%, as `make bench` shows.
    assert packed.output_bytes / plain.output_bytes < 0.6694
    assert weightcast.diff(plain.destination, packed.destination).equal


def test_one_flipped_bit(distilgpt2, tmp_path):
    source = shutil.copy(distilgpt2, tmp_path / "in.pt")
    flip_bit(source, 100_000_000)
    result = run("convert", source, tmp_path / "out.safetensors", "--dtype", "bf16")
    assert result.returncode == 1
    assert listing(tmp_path) == ["in.pt"]
    assert "tensor 'transformer.wte.weight': CRC-32 checksum mismatch" in result.stderr
    assert "lm_head.weight" in result.stderr


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The files that git has or would have, committed in a repository of their own."""
    folder = tmp_path_factory.mktemp("clone")
    listed = subprocess.run(
        ["git", "ls-files", "-coz", "--exclude-standard"], cwd=ROOT, capture_output=True, check=True
    )
    for name in filter(None, listed.stdout.decode().split("\0")):
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
        subprocess.run([*git, *arguments], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("origin", ["wheel", "git", "git without a compiler"])
def test_it_installs_outside_the_checkout_and_converts(distilgpt2, expected, clone, tmp_path, monkeypatch, origin):
    requirement = f"git+file://{clone}"
    if origin == "wheel":
        # `build` makes the sdist first, and the wheel from that.
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, clone], check=True, capture_output=True)
        [requirement] = tmp_path.glob("*-cp311-abi3-*.whl")
    if "without" in origin:
        monkeypatch.setenv("CC", "false")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "--quiet", requirement], check=True, capture_output=True)
    [package] = tmp_path.glob("env/lib/*/site-packages/weightcast")
    assert bool(list(package.rglob("_kernels*.so"))) == ("without" not in origin)
    assert (package / "py.typed").exists()
    assert (package / "transforms" / "kept_in_f32.toml").exists()
    command = [tmp_path / "env/bin/weightcast", "convert", distilgpt2, "out.safetensors", "--dtype", "bf16"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert torch_described(load_file(tmp_path / "out.safetensors")) == expected
