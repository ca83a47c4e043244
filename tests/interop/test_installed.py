"""weightcast as users install it, outside the checkout and without torch, and the manual's recipes on it."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import ROOT, llama_cpp, manual
from support.mock_hub import MockHub
from support.mock_s3 import MockS3, point_clients_at
from support.references import bf16, torch_described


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


@pytest.mark.parametrize("has_compiler", [True, False])
def test_it_installs_from_git_and_converts(distilgpt2, clone, tmp_path, monkeypatch, has_compiler):
    if not has_compiler:
        monkeypatch.setenv("CC", "false")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    package = install(f"git+file://{clone}", tmp_path / "env")
    assert bool(list(package.rglob("_kernels*.so"))) == has_compiler
    command = [tmp_path / "env/bin/weightcast", "convert", distilgpt2, "out.safetensors", "--dtype", "bf16"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert torch_described(load_file(tmp_path / "out.safetensors")) == torch_described(bf16(torch.load(distilgpt2)))


@pytest.fixture(scope="module")
def cooked(clone, tmp_path_factory):
    """The folder in which the recipes have run from a wheel. What they wrote to the bucket is copied into it."""
    home, work = tmp_path_factory.mktemp("wheel"), tmp_path_factory.mktemp("recipes")
    manual.make_inputs(work)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        # `build` makes the sdist first, and the wheel from that.
        subprocess.run([sys.executable, "-m", "build", "--outdir", home, clone], check=True, capture_output=True)
        [wheel] = home.glob("*-cp311-abi3-*.whl")
        package = install(f"{wheel}[remote]", home / "env")
        assert list(package.rglob("_kernels*.so"))
        assert (package / "py.typed").exists()
        with MockHub() as hub, MockS3() as s3:
            hub.point_client_here(patch, home / "hf")
            hub.put_folder(work / "base")
            point_clients_at(s3.url, patch)
            errors = manual.run_examples("recipes.md", work, home / "env/bin")
    # One recipe inspects a file in order to show this warning.
    assert [line.split()[:2] for line in errors.splitlines()] == [["warning:", "[training-wrapper]"]]
    (work / "model-fp8").mkdir()
    for name, data in s3.everything("model-fp8/").items():
        (work / "model-fp8" / name).write_bytes(data)
    return work


def as_torch(arrays):
    return {name: torch.from_numpy(array.astype(np.float32)) for name, array in arrays.items()}


BASE, EARLY, LATE = map(as_torch, (manual.BASE, manual.TRAINED[400], manual.TRAINED[500]))
MERGED = BASE | {f"{manual.ADAPTED}.weight": BASE[f"{manual.ADAPTED}.weight"] + torch.from_numpy(manual.UPDATE)}
EDITED = LATE | {"lm_head.weight": LATE["lm_head.weight"].index_fill(0, torch.tensor([0]), 0)}
# For each folder, its weights before they are rounded to BF16, and how far quantizing may take them from those.
FOLDERS = {
    "release": (LATE, 0),
    "merged": (MERGED, 0),
    "averaged": ({name: (LATE[name] + EARLY[name]) / 2 for name in LATE}, 0),
    "served-fp8": (MERGED, 0.03),
    "served-int4": (LATE, 0.12),
    "dense": (LATE, 0.12),
    "from-gguf": (LATE, 0.08),
    "resharded": (LATE, 0),
    "model-fp8": (BASE, 0.03),
    "snapshots/checkpoint-400": (EARLY, 0),
    "snapshots/checkpoint-500": (LATE, 0),
    "edited": (EDITED, 0),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_transformers_loads_the_folder_of_each_recipe_with_the_right_weights(cooked, name):
    expected, most_error = FOLDERS[name]
    model = AutoModelForCausalLM.from_pretrained(cooked / name)
    # Quantized layers are unpacked when they first run.
    assert (
        model(**AutoTokenizer.from_pretrained(cooked / name)("the rain", return_tensors="pt")).logits.isfinite().all()
    )
    found = model.state_dict()
    for key, weight in bf16(expected).items():
        assert (found[key].float() - weight.float()).norm() <= most_error * weight.float().norm(), key


def test_the_recipe_for_a_training_scripts_file_gives_plain_names(cooked):
    assert torch_described(load_file(cooked / "weights.safetensors")) == torch_described(bf16(LATE))


def test_llama_cpp_runs_the_model_of_its_recipe(cooked):
    options = ("-n", 2, "-no-cnv", "-c", 64, "-t", 1, "--no-warmup", "--fit", "off")
    assert (
        "the rain"
        in llama_cpp.run("llama-completion", "-m", cooked / "model-q4.gguf", "-p", "the rain", *options).stdout
    )
