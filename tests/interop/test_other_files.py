"""Plain pickles, joblib files and torch's other archives, as the real libraries write and read them."""

import pickle
import re

import joblib
import numpy as np
import pytest
import torch

from support import contents, described, normal
from support import other_files as other
from support import torch_files as pt
from support.references import TORCH_TYPES, torch_described
from support.remedies import refusal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture
def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(30, 40), torch.nn.BatchNorm1d(40)).eval()


@pytest.mark.parametrize("protocol", range(6))
def test_pickled_tensors_of_every_dtype_and_views(tmp_path, protocol):
    bits = torch.randint(0, 2, (20, 32), dtype=torch.uint8)
    tensors = {str(kind): bits.clone().view(kind) for kind in TORCH_TYPES.values()}
    tensors |= {"view": torch.randn(20, 30)[2:, 3::2].T, "scalar": torch.tensor(3), "empty": torch.ones(0, 2)}
    (tmp_path / "in.pkl").write_bytes(pickle.dumps(tensors, protocol))
    assert contents(tmp_path / "in.pkl", 208) == torch_described(tensors)


def test_a_pickled_module_gives_its_state_dict(tmp_path, model):
    (tmp_path / "in.pkl").write_bytes(pickle.dumps(model))
    assert contents(tmp_path / "in.pkl") == torch_described(model.state_dict())


@pytest.mark.parametrize("compress", [0, 3, ("gzip", 9)])
def test_joblib(tmp_path, model, compress):
    arrays = {"c": normal(300, 300), "f": normal(20, 30).T, "strided": normal(9, 9)[::2, 1::3], "empty": normal(0)}
    others = [np.array(["abc"]), np.zeros(3, "M8[s]"), np.zeros(2, "i4,f4"), np.zeros(2, "i4,O"), np.ones(2, "g")]
    root = {"others": others, "big": normal(9).astype(">f4"), **arrays, **model.state_dict()}
    joblib.dump(root, tmp_path / "in.joblib", compress)
    expected = described(arrays | {"big": normal(9)}) | torch_described(model.state_dict())
    assert contents(tmp_path / "in.joblib") == expected


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tensor: pt.Object("torch.nn.parameter.Parameter", (tensor,)),
        lambda tensor: pt.Object("torch.nn.parameter.Parameter", state=(tensor, None, None, True, False)),
    ],
)
def test_the_tar_of_torch_0_1_is_read_as_torch_reads_it(tmp_path, wrap):
    (tmp_path / "in.pth").write_bytes(other.torch_tar({"w": normal(3, 4), "t": normal(5, 2).T}, wrap))
    assert contents(tmp_path / "in.pth") == torch_described(torch.load(tmp_path / "in.pth", weights_only=False))


def export(model, path):
    torch.export.save(torch.export.export(model, (torch.ones(2, 30),)), path)


def package(model, path):
    with torch.package.PackageExporter(path) as exporter:
        exporter.extern("**")
        exporter.save_text("notes", "readme.txt", "A model.")
        exporter.save_pickle("my.models", "data.pkl", model)


@pytest.mark.parametrize("save", [export, package])
def test_the_line_of_python_in_the_error_saves_the_weights(tmp_path, monkeypatch, model, save):
    monkeypatch.chdir(tmp_path)
    save(model, "in.pt2")
    exec(re.search("`(.*)`", refusal("inspect", "in.pt2"))[1], {"torch": torch, "path": "in.pt2"})
    assert contents("weights.pt") == torch_described(model.state_dict())
