"""What torch writes, we read as torch does; what we write, torch loads."""

import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import weightcast
from support import GOLDEN, contents, hashes, peak_mib, sha256
from support.references import TORCH_TYPES, torch_described

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_read_as_torch_does(tensors, path, **options):
    torch.save(tensors, path, **options)
    expected = torch_described(torch.load(path, weights_only=False))
    found = contents(path, 200)
    assert [name for name in expected if found[name] != expected[name]] == []


def test_every_sparse_layout(tmp_path):
    dense = torch.randn(2, 6, 8, 3) * (torch.rand(6, 8, 1) < 0.4)
    tensors = {f"coo{rank}": dense.to_sparse(rank) for rank in (1, 2, 4)}
    for layout, block in [("csr", None), ("csc", None), ("bsr", (2, 4)), ("bsc", (3, 2))]:
        options = {"layout": getattr(torch, f"sparse_{layout}"), "blocksize": block}
        tensors[layout] = dense[0, ..., 0].to_sparse(**options)
        tensors[f"batched hybrid {layout}"] = dense.to_sparse(**options, dense_dim=1)
    for dtype in (torch.float32, torch.bfloat16, torch.complex64, torch.int8, torch.bool):
        values = (torch.randn(500) * 9).to(dtype)
        tensors[f"duplicates {dtype}"] = torch.sparse_coo_tensor(torch.randint(5, (2, 500)), values, (5, 5))
    assert_read_as_torch_does(tensors, tmp_path / "in.pt")


def test_every_quantizer(tmp_path):
    values, tensors = torch.randn(5, 7, 9), {}
    scales, zeros = torch.rand(7, dtype=torch.float64) / 30, torch.randint(0, 9, (7,))
    for dtype in (torch.qint8, torch.quint8, torch.qint32):
        tensors[f"tensor {dtype}"] = torch.quantize_per_tensor(values, 0.0123, 7, dtype)
        tensors[f"channel {dtype}"] = torch.quantize_per_channel(values, scales, zeros, 1, dtype)
    tensors["wide"] = torch.quantize_per_tensor(values, 1e-8, 12345, torch.qint32)
    tensors["view"] = tensors["tensor torch.qint8"].permute(2, 0, 1)[1:]
    tensors["float zero points"] = torch.quantize_per_channel(
        values, scales.float(), zeros.float() + 0.3, 1, torch.quint8
    )
    for dtype in (torch.quint4x2, torch.quint2x4):
        tensors[f"packed {dtype}"] = torch.quantize_per_tensor(values[:4, :, :8].contiguous(), 0.3, 1, dtype)
    assert_read_as_torch_does(tensors, tmp_path / "in.pt")


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("protocol", [1, 2, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_views_flags_and_subclasses(tmp_path, protocol, zipped):
    z = torch.randn(4, 6, dtype=torch.complex64)
    tensors = {"conj": z.conj().T, "neg": z.clone().conj()._neg_view(), "neg real": torch.randn(3)._neg_view()}
    tensors |= {"subclass": torch.randn(3).as_subclass(Tagged), "parameter": torch.nn.Parameter(torch.randn(2))}
    assert_read_as_torch_does(
        tensors, tmp_path / "in.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped
    )


def test_dtypes_without_arithmetic_travel_as_bits(tmp_path):
    data = torch.arange(8, dtype=torch.uint8)
    torch.save(
        {name: data.clone().view(getattr(torch, name)) for name in ("bits8", "bits4x2", "bits16")}, tmp_path / "in.pt"
    )
    assert {each[2] for each in contents(tmp_path / "in.pt").values()} == {bytes(range(8))}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        self.recurrent = torch.nn.LSTM(4, 4)
        self.head = torch.nn.Linear(4, 4)
        self.head.weight = self.model[0].weight

    def forward(self, values):
        return self.head(self.recurrent(self.model(values))[0])


def test_pickled_scripted_and_frozen_modules(tmp_path):
    net = Net().eval()
    torch.save(net, tmp_path / "whole.pt")
    torch.jit.script(net).save(tmp_path / "script.pt")
    torch.jit.freeze(torch.jit.script(net), optimize_numerics=False).save(tmp_path / "frozen.pt")
    expected = torch_described(net.state_dict())
    assert contents(tmp_path / "whole.pt") == contents(tmp_path / "script.pt") == expected
    assert expected["head.bias"] in contents(tmp_path / "frozen.pt").values()


def test_a_distributed_checkpoint(tmp_path):
    state = Net().state_dict()
    dcp.save({"model": state, "step": 3}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    assert contents(tmp_path / "dcp") == torch_described(state)
    dcp.save({"pair": (state["head.bias"], 1), "array": np.ones(2)}, checkpoint_id=tmp_path / "items", no_dist=True)
    assert contents(tmp_path / "items") == torch_described(
        {"pair.0": state["head.bias"], "array": torch.ones(2).double()}
    )


def test_traced_and_quantized_modules_and_a_pickled_optimizer(tmp_path):
    net = torch.nn.Sequential(torch.nn.Linear(4, 4))
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.ones(4)).sum().backward()
    optimizer.step()
    root = {"fx": torch.fx.symbolic_trace(net), "conv": torch.ao.nn.quantized.Conv2d(2, 2, 1), "adam": optimizer}
    torch.save(root, tmp_path / "in.pt")
    assert {"fx.0.weight", "conv.weight", "conv.bias", "adam.state.1.exp_avg"} <= set(contents(tmp_path / "in.pt"))


@pytest.mark.parametrize("file", ["dtypes.pt", "views.pt", "model.pt"])
def test_torch_loads_our_zip_safely_and_mapped(tmp_path, file):
    weightcast.convert(GOLDEN / file, tmp_path / "out.pt")
    loaded = torch.load(tmp_path / "out.pt", weights_only=True, mmap=True)
    assert torch_described(loaded) == torch_described(torch.load(GOLDEN / file, weights_only=False))
    assert all(tensor.data_ptr() % 64 == 0 for tensor in loaded.values())
    assert zipfile.ZipFile(tmp_path / "out.pt").testzip() is None
    if file == "model.pt":
        assert loaded["head.weight"].data_ptr() == loaded["embed.weight"].data_ptr()


@pytest.mark.parametrize(("suffix", "load"), [("pt", torch.load), ("safetensors", load_file)])
def test_packed_f4_and_every_other_dtype_round_trip(tmp_path, suffix, load):
    kinds = [kind for label, kind in TORCH_TYPES.items() if suffix == "pt" or label not in ("C32", "C128")]
    data = torch.randint(2, (3, 32), dtype=torch.uint8)
    torch.save({str(kind): data.clone().view(kind) for kind in (*kinds, torch.float4_e2m1fn_x2)}, tmp_path / "in.pt")
    weightcast.convert(tmp_path / "in.pt", tmp_path / f"out.{suffix}")
    loaded = load(tmp_path / f"out.{suffix}")
    assert len(loaded) == len(kinds) + 1
    for name, tensor in loaded.items():
        assert str(tensor.dtype) == name
        assert torch.equal(tensor.view(torch.uint8), data)


def test_past_4_gib_in_both_directions(tmp_path):
    huge = torch.arange((1 << 30) + 1000, dtype=torch.int32)
    torch.save({"huge": huge, "after": huge[-3:].clone()}, tmp_path / "in.pt")
    assert peak_mib("convert", tmp_path / "in.pt", tmp_path / "out.pt", "--no-fsync") < 64
    (tmp_path / "in.pt").unlink()
    loaded = torch.load(tmp_path / "out.pt", weights_only=True, mmap=True)
    assert torch.equal(loaded["huge"], huge)
    assert torch.equal(loaded["after"], huge[-3:])
    assert zipfile.ZipFile(tmp_path / "out.pt").testzip() is None
    assert hashes(tmp_path / "out.pt")["after"][2] == sha256(np.asarray(huge[-3:]))
    (tmp_path / "out.pt").unlink()
