"""The manual's examples, run on weightcast as users install it: outside the checkout, and without torch."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from support import ROOT, llama_cpp, manual
from support.adapters import SCALE, arrays_in
from support.clusters import dask_cluster
from support.mock_s3 import MockS3, point_clients_at
from support.references import bf16, torch_described

[(_, INSTALL), FIRST_EXAMPLE, (_, MAKE)] = manual.EXAMPLES["README.md"]
[EXTRAS] = re.fullmatch(r"pip install '\.(\[.*\])'\n", INSTALL).groups()
# These need torch, numba or Dask, and so run in this process's own environment.
NEED_EXTRAS = ("large-jobs", "library", "quality")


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


def install(requirement, folder):
    """Returns the installed package's folder."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", requirement], check=True, capture_output=True)
    [package] = folder.glob("lib/*/site-packages/weightcast")
    return package


def test_continuous_integration_runs_the_readmes_make_targets():
    targets = re.findall(r"(?m)^make (\w+)", MAKE)
    assert targets == [
        each for each in ("demo", "test") if re.search(rf"(?m)^make .*\b{each}\b", (ROOT / ".ci/run").read_text())
    ]


def test_the_readmes_example_runs_from_a_git_url(clone, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    package = install(f"weightcast{EXTRAS} @ git+file://localhost{clone}", tmp_path / "env")
    assert list(package.rglob("_kernels*.so"))
    manual.run_examples([FIRST_EXAMPLE], tmp_path, tmp_path / "env/bin")
    (tmp_path / "smollm2.gguf").unlink()


def test_it_installs_without_a_compiler_and_converts(distilgpt2, clone, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "false")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    package = install(f"git+file://{clone}", tmp_path / "env")
    assert not list(package.rglob("_kernels*.so"))
    command = [tmp_path / "env/bin/weightcast", "convert", distilgpt2, "out.safetensors", "--dtype", "bf16"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert torch_described(load_file(tmp_path / "out.safetensors")) == torch_described(bf16(torch.load(distilgpt2)))


@pytest.fixture(scope="module")
def wheel_programs(clone, tmp_path_factory):
    home = tmp_path_factory.mktemp("wheel")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        # `build` makes the sdist first, and the wheel from that.
        subprocess.run([sys.executable, "-m", "build", "--outdir", home, clone], check=True, capture_output=True)
        [wheel] = home.glob("*-cp311-abi3-*.whl")
        package = install(f"{wheel}{EXTRAS}", home / "env")
    assert list(package.rglob("_kernels*.so"))
    assert (package / "py.typed").exists()
    return home / "env/bin"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, hub_folder):
    manual.make_inputs(folder := tmp_path_factory.mktemp("inputs"), hub_folder(manual.MODEL))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def sampled_weights(inputs):
    """Those of the first and the last layer, and the norm after them."""
    arrays = arrays_in(inputs / "base")
    return {name: array.copy() for name, array in arrays.items() if re.search(r"\.(0|29)\.|model\.norm", name)}


@pytest.fixture
def work(inputs, tmp_path):
    yield shutil.copytree(inputs, tmp_path / "work", copy_function=os.link)
    shutil.rmtree(tmp_path / "work")


def test_the_readmes_example_runs_from_a_wheel(wheel_programs, work, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    manual.run_examples([FIRST_EXAMPLE], work, wheel_programs)


def merged(base):
    down, up = manual.FACTORS
    name = f"{manual.ADAPTED}.weight"
    return base | {name: base[name].astype(np.float32) + up @ down * SCALE}


def averaged(base):
    early, late = manual.trained(base, 400), manual.trained(base, 500)
    return {name: (early[name] + late[name]) / 2 for name in base}


def doubled_norm(base):
    return base | {"model.norm.weight": base["model.norm.weight"] * 2}


# For a guide's folders: their weights before they are rounded to BF16, and how far they may be from those.
FOLDERS = {
    "adapters": {"merged": (merged, 1e-4), "soup": (averaged, 0)},
    "library": {"edited": (doubled_norm, 0), "tuned": (lambda base: doubled_norm(manual.trained(base, 500)), 0)},
    "llama-cpp": {"restored": (dict, 0.08)},
    "mlx": {"dense": (dict, 0.12)},
    "quantizing": {"dense": (merged, 0.1)},
    "training": {"release": (lambda base: manual.trained(base, 500), 0)},
}


@pytest.mark.parametrize("page", manual.GUIDES)
def test_a_guides_examples_run_and_give_the_right_models(page, work, sampled_weights, request, monkeypatch):
    guide, examples, programs = Path(page).stem, manual.EXAMPLES[page], Path(sys.executable).parent
    if guide not in NEED_EXTRAS:
        programs = request.getfixturevalue("wheel_programs")
        monkeypatch.delenv("PYTHONPATH", raising=False)
    with MockS3() as s3, ExitStack() as servers:
        point_clients_at(s3.url, monkeypatch)
        if any("$SCHEDULER" in code for _, code in examples):
            monkeypatch.setenv("SCHEDULER", servers.enter_context(dask_cluster(work, "a")).address)
        manual.run_examples(examples, work, programs, llama_cpp.folder() / "bin")
    for folder, (weights, most_error) in FOLDERS.get(guide, {}).items():
        found = AutoModelForCausalLM.from_pretrained(work / folder).state_dict()
        for name, array in weights(sampled_weights).items():
            expected = torch.from_numpy(array.astype(np.float32)).bfloat16().float()
            assert (found[name].float() - expected).norm() <= most_error * expected.norm(), (folder, name)
