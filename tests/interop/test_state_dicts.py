"""`weightcast.torch`, beside torch's and safetensors' own functions."""

import io
import json
import threading
import warnings
import weakref
from inspect import signature

import pytest
import safetensors.torch
import torch

import weightcast
from support import GOLDEN, flip_bit, listing, sha256
from weightcast.torch import load_file, save_file, values

NAMES = (
    "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu "
    "float4_e2m1fn_x2 int64 int32 int16 int8 uint64 uint32 uint16 uint8 bool complex32 complex64 complex128"
)
DTYPES = [getattr(torch, name) for name in NAMES.split()]

pytestmark = pytest.mark.filterwarnings("ignore:.*(experimental|beta|prototype|deprecated|invariant)")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def random_bits(dtype, rows=6, columns=4):
    generator, highest = torch.Generator().manual_seed(0), 2 if dtype is torch.bool else 256
    return torch.randint(highest, (rows, columns * dtype.itemsize), generator=generator, dtype=torch.uint8).view(dtype)


def bits(state):
    def of(tensor):
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
        flat.view(tensor.shape).copy_(tensor.detach())
        return tensor.dtype, tuple(tensor.shape), bytes(flat.view(torch.uint8).tolist()) if flat.numel() else b""

    return {name: of(tensor) for name, tensor in state.items()}


def saved(path, state):
    torch.save(state, path)
    return path


def tied_model():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 9))
    model[2].weight = model[0].weight
    return model


def test_every_dtype_goes_both_ways(tmp_path):
    state = {str(dtype): random_bits(dtype) for dtype in DTYPES}
    state |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3)}
    assert bits(load_file(saved(tmp_path / "theirs.pt", state))) == bits(state)
    save_file(state, tmp_path / "ours.pt")
    assert bits(torch.load(tmp_path / "ours.pt")) == bits(state)


def test_safetensors_writes_the_same_bytes_and_reads_the_same_tensors(tmp_path):
    state = {str(dtype): random_bits(dtype) for dtype in DTYPES if dtype not in (torch.complex32, torch.complex128)}
    safetensors.torch.save_file(state, theirs := tmp_path / "theirs.safetensors", {"format": "pt"})
    save_file(state, ours := io.BytesIO(), to="safetensors")
    assert ours.getvalue() == theirs.read_bytes()
    assert bits(load_file(ours)) == bits(safetensors.torch.load_file(theirs))


def test_loaded_tensors_are_ordinary_and_ties_share_memory(tmp_path):
    model, base = tied_model(), randn(1200, 1000)
    state = model.state_dict() | {"t": base.T, "part": base[3:, ::7], "sparse": base[:5, :5].relu().to_sparse()}
    before = saved(path := tmp_path / "in.pt", state).read_bytes()
    loaded = load_file(path, threads=3, chunk_bytes=100_000)
    assert list(loaded) == list(state)
    assert all(torch.equal(loaded[name], tensor.to_dense()) for name, tensor in state.items())
    assert all(type(each) is torch.Tensor and each.is_contiguous() for each in loaded.values())
    assert loaded["0.weight"].data_ptr() == loaded["2.weight"].data_ptr()
    for tensor in loaded.values():
        tensor.zero_()
    assert loaded["t"].resize_(2000, 2000).shape == (2000, 2000)
    assert path.read_bytes() == before


def test_a_cast_is_torchs_and_keeps_ties(tmp_path):
    state = tied_model().state_dict()
    loaded = load_file(saved(tmp_path / "in.pt", state), dtype=torch.bfloat16, keep="1.*", cast={"2.bias": torch.half})
    types = {"0.weight": torch.bfloat16, "2.weight": torch.bfloat16, "2.bias": torch.half}
    assert bits(loaded) == bits({name: each.to(types.get(name, each.dtype)) for name, each in state.items()})
    assert loaded["0.weight"].data_ptr() == loaded["2.weight"].data_ptr()


def test_a_part_is_chosen_and_renamed_and_warnings_reach_the_caller(tmp_path):
    weights = {"module.a.weight": randn(2, 3), "module.b.weight": randn(4, 3)}
    path = saved(tmp_path / "in.pt", {"ema": weights, "step": 3})
    loaded = load_file(path, key="ema", include="*.a.*", strip_prefix="module.", rename={"^a": "c"})
    assert bits(loaded) == bits({"c.weight": weights["module.a.weight"]})
    with pytest.warns(UserWarning, match="--strip-prefix module.") as caught:
        load_file(path, key="ema")
    assert caught[0].filename == __file__
    with pytest.raises(weightcast.UnsupportedError, match=r"--strict refuses .* --strip-prefix module."):
        load_file(path, key="ema", strict=True)


def test_scales_an_adapter_and_a_mean_are_applied(tmp_path):
    codes, down, up = randn(8, 6).to(torch.float8_e4m3fn), randn(2, 6), randn(8, 2)
    scaled = saved(tmp_path / "fp8.pt", {"l.weight": codes, "l.weight_scale": torch.tensor(0.5)})
    assert bits(load_file(scaled, dequantize=True, dtype="f32")) == bits({"l.weight": codes.float() * 0.5})
    with pytest.raises(weightcast.UnsupportedError, match="a plain cast would give wrong values"):
        load_file(scaled, dtype="f32")
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 4}))
    lora = {"base_model.model.l.lora_A.weight": down, "base_model.model.l.lora_B.weight": up}
    safetensors.torch.save_file(lora, adapter / "adapter_model.safetensors")
    one, two = (saved(tmp_path / f"{factor}.pt", {"l.weight": randn(8, 6) * factor}) for factor in (1, 3))
    merged = load_file(one, average=two, adapter=adapter)["l.weight"]
    assert torch.allclose(merged, randn(8, 6) * 2 + 2 * up @ down, atol=1e-5)


def test_blocks_of_gguf_are_decoded(tmp_path):
    import gguf

    weightcast.convert(saved(tmp_path / "in.pt", {"w": randn(4, 64)}), tmp_path / "q.gguf", cast={"w": "q8_0"})
    [stored] = gguf.GGUFReader(tmp_path / "q.gguf").tensors
    expected = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
    assert bits(load_file(tmp_path / "q.gguf")) == bits({"w": expected})
    assert bits(load_file(tmp_path / "q.gguf", dequantize=True, dtype="bf16")) == bits({"w": expected.bfloat16()})


def test_overflow_in_a_component_is_refused_under_its_name(tmp_path):
    for folder, value in (("unet", 1e9), ("vae", 1.0)):
        save_file({"w": torch.tensor([value])}, tmp_path / folder)
    assert bits(load_file(tmp_path)) == bits({"unet/w": torch.tensor([1e9]), "vae/w": torch.tensor([1.0])})
    with pytest.raises(weightcast.CastOverflowError, match="unet/w"):
        load_file(tmp_path, dtype="f16")


def test_damage_a_piece_and_a_cancel_are_refused(tmp_path):
    path = saved(tmp_path / "in.pt", {"w": (weight := randn(50, 50))})
    (cancel := threading.Event()).set()
    with pytest.raises(weightcast.CancelledError):
        load_file(path, cancel=cancel)
    flip_bit(path, path.read_bytes().index(weight.numpy().tobytes()))
    with pytest.raises(weightcast.DamagedError, match="'w': CRC-32"):
        load_file(path)
    hollow = {f"{number}.weight": torch.zeros(0) for number in range(6)}
    with pytest.raises(weightcast.UnsupportedError, match="without gathering"):
        load_file(saved(path, hollow))
    with pytest.raises(weightcast.UnsupportedError, match="without gathering"):
        save_file(hollow, tmp_path / "out.pt")
    assert bits(load_file(path, allow_partial=True)) == bits(hollow)


def test_sums_are_written_and_checked(tmp_path):
    save_file({"w": (weight := randn(50, 50))}, path := tmp_path / "out.safetensors", checksums=True)
    assert (tmp_path / "out.safetensors.sha256").read_text().startswith(sha256(path.read_bytes()))
    assert bits(load_file(path)) == bits({"w": weight})
    flip_bit(path, -1)
    with pytest.raises(weightcast.DamagedError, match="SHA-256"):
        load_file(path)
    assert torch.equal(load_file(path, ignore_sums=True)["w"][:-1], weight[:-1])


def test_damage_that_was_read_as_an_array_gets_no_fresh_sums(tmp_path):
    save_file({"w": randn(50, 50)}, path := tmp_path / "in.safetensors", checksums=True)
    flip_bit(path, -4)
    with weightcast.open(path) as reader:
        state = {"w": torch.from_numpy(reader.read_tensor("w", copy=True)).half()}
    with pytest.raises(weightcast.DamagedError, match="SHA-256"):
        save_file(state, tmp_path / "out.pt", checksums=True)
    assert save_file(state, tmp_path / "out.pt", checksums=True, ignore_sums=True).sums_checked == ()


def test_save_file_takes_every_option_of_create():
    assert signature(weightcast.create).parameters.keys() - signature(save_file).parameters.keys() == {"path"}


def test_no_code_from_the_file_is_run(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    assert list(load_file(saved(tmp_path / "in.pt", {"w": randn(2), "x": MakesAFile()}))) == ["w"]
    assert listing(tmp_path) == ["in.pt"]


def test_the_default_device_does_not_matter():
    expected = bits(load_file(GOLDEN / "model.pt"))
    with torch.device("meta"):
        loaded = load_file(GOLDEN / "model.pt")
    assert bits(loaded) == expected
    with pytest.raises(weightcast.OptionError, match="the device 'abacus' can't be used"):
        load_file(GOLDEN / "model.pt", device="abacus")


def test_views_of_every_kind_are_saved_as_their_values(tmp_path):
    base, waves = randn(300, 200), randn(5, 7, dtype=torch.complex64)
    state = {
        "parameter": torch.nn.Parameter(base),
        "with a history": torch.nn.Parameter(base)[:3] * 2,
        "transposed": base.T,
        "permuted": base.bfloat16().view(10, 30, 200).permute(2, 0, 1),
        "stepped": base[5:, 3::7],
        "expanded": base[0].expand(4, 200),
        "as integers": base.view(torch.int32),
        "waves": waves,
        "conjugate": waves.conj(),
        "imaginary": waves.imag,
        "negative": waves.conj().imag,
    }
    assert state["negative"].is_neg()
    save_file(state, tmp_path / "out.pt", threads=3, chunk_bytes=10_000)
    assert bits(torch.load(tmp_path / "out.pt")) == bits(state)
    assert base.untyped_storage().resizable()


def test_ties_are_saved_and_a_folder_gets_shards(tmp_path):
    state = tied_model().state_dict()
    save_file(state, tmp_path / "out.pt", dtype=torch.half)
    loaded = torch.load(tmp_path / "out.pt")
    assert loaded["0.weight"].data_ptr() == loaded["2.weight"].data_ptr()
    save_file(state, tmp_path / "first.safetensors", tied="first")
    safetensors.torch.load_model(model := tied_model(), tmp_path / "first.safetensors")
    assert bits(model.state_dict()) == bits(state)
    report = save_file(state, tmp_path / "folder", max_shard_size=150)
    shards = [safetensors.torch.load_file(path) for path in (tmp_path / "folder").glob("*.safetensors")]
    assert len(report.files) == len(shards) + 1 > 2
    assert bits({name: tensor for shard in shards for name, tensor in shard.items()}) == bits(state)


def test_sparse_and_quantized_tensors_are_saved_dense(tmp_path):
    dense = randn(6, 8).relu()
    codes = torch.quantize_per_channel(dense, torch.full((6,), 0.1), torch.arange(6), 0, torch.qint8)
    state = {"coo": dense.to_sparse(), "csr": dense.to_sparse_csr(), "mkldnn": dense.to_mkldnn(), "codes": codes}
    notes = " ".join(save_file(state, tmp_path / "out.pt").notes)
    expected = {"coo": dense, "csr": dense, "mkldnn": dense, "codes": codes.dequantize()}
    assert bits(torch.load(tmp_path / "out.pt")) == bits(expected)
    assert "Densified 1 sparse_coo tensor" in notes
    assert "Dequantized 1 qint8 tensor" in notes


def test_another_device_is_fetched_from_one_tensor_at_a_time_and_loaded_to(tmp_path, monkeypatch):
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    state = {f"w{number}": randn(300, 1000 + number) for number in range(8)}
    there = load_file(saved(tmp_path / "in.pt", state), device="lazy")
    assert {tensor.device.type for tensor in there.values()} == {"lazy"}
    copies, alive, bytes_of = [], [], values.bytes_of

    def watching(tensor):
        memory = bytes_of(tensor)
        copies.append(weakref.ref(memory.obj))
        alive.append(sum(copy() is not None for copy in copies))
        return memory

    monkeypatch.setattr(values, "bytes_of", watching)
    save_file(there | {"tie": there["w0"]}, tmp_path / "out.pt", threads=1)
    loaded = torch.load(tmp_path / "out.pt")
    assert all(torch.equal(loaded[name], tensor) for name, tensor in (state | {"tie": state["w0"]}).items())
    assert len(alive) == 8
    # The end of one tensor and the start of the next may share a unit of work.
    assert max(alive) <= 2


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *arguments, **keywords):
        raise NotImplementedError


def freed():
    (tensor := torch.ones(3)).untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.empty(2, device="meta"), "on the meta device"),
        (torch.nn.UninitializedParameter, "not initialised yet"),
        (lambda: torch.nested.nested_tensor([randn(1), randn(2)]), "a nested tensor"),
        (lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (2,)), "it is a Wrapper"),
        (lambda: torch.empty(2, dtype=torch.bits8), "no format has torch.bits8"),
        (freed, "memory has been freed"),
        (lambda: {"a": randn(1)}, "a nested dict"),
        (lambda: 3, "its type is int"),
    ],
)
def test_what_has_no_plain_values_is_refused_unless_it_is_left_out(tmp_path, make, cause):
    state = {"w": randn(2), "odd": make()}
    with pytest.raises(weightcast.UnsupportedError, match=f"out.pt: tensor 'odd': .*{cause}"):
        save_file(state, tmp_path / "out.pt")
    assert listing(tmp_path) == []
    with warnings.catch_warnings(action="error"):
        save_file(state, tmp_path / "out.pt", exclude="odd")
    assert list(torch.load(tmp_path / "out.pt")) == ["w"]


def test_the_remedies_for_a_training_state_work(tmp_path):
    weight, shrunk = randn(2), randn(100)
    shrunk.untyped_storage().resize_(8)
    for state, remedy in (
        ({"state": {0: {"exp_avg": weight}}}, "one flat dict"),
        ({0: {"exp_avg": weight}}, "one flat dict"),
        ({"epoch": 3}, "torch.as_tensor"),
        ({"w": shrunk}, "Gather the weights"),
    ):
        with pytest.raises(weightcast.Error, match=remedy):
            save_file(state, tmp_path / "out.pt")
    flat = {"module.w": weight, "state.0.exp_avg": weight * 2, "epoch": torch.as_tensor(3)}
    assert "--all" in save_file({"module.w": weight}, tmp_path / "warned.pt").warnings[0]
    save_file({"module.w": weight}, tmp_path / "quiet.pt", all=True, strict=True)
    save_file(flat, tmp_path / "part.pt", key="module", strict=True)
    assert bits(torch.load(tmp_path / "part.pt")) == bits({"w": weight})
    save_file(flat, tmp_path / "out.pt", all=True, strict=True)
    assert bits(torch.load(tmp_path / "out.pt")) == bits(flat)


def test_a_model_in_place_of_its_state_dict_is_refused(tmp_path):
    with pytest.raises(weightcast.OptionError, match=r"model\.state_dict\(\)"):
        save_file(tied_model(), tmp_path / "out.pt")


def test_a_copied_array_can_be_written_through_torch(tmp_path):
    with weightcast.open(saved(tmp_path / "in.pt", {"w": randn(3, 4).T})) as reader:
        assert torch.equal(torch.from_numpy(reader.read_tensor("w", copy=True)).mul_(2), randn(3, 4).T * 2)
