"""--average."""

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import contents, described, flip_bit, normal, peak_mib
from support import torch_files as pt
from support.adapters import lora, save_adapter, save_model
from support.plain_files import save_safetensors, save_sharded
from support.remedies import flags_in, follow, refusal, succeed, warning

BF16 = ml_dtypes.bfloat16
A, B, C = (normal(6, 7, seed=seed) for seed in range(3))


@pytest.fixture
def command(tmp_path):
    def arguments(*checkpoints):
        source, *others = (save_safetensors(tmp_path / f"{n}.safetensors", each) for n, each in enumerate(checkpoints))
        return "convert", source, tmp_path / "out.zt", *(word for other in others for word in ("--average", other))

    return arguments


@pytest.mark.usefixtures("either_kernel")
def test_the_sum_is_f32_and_rounded_once_to_the_type_of_the_source(command, tmp_path):
    terms = A.astype(BF16), B, C.astype(np.float16)
    succeed(*command(*({"w": term, "empty": term[:0], "scalar": term[0, 0]} for term in terms)))
    mean = ((np.float32(terms[0]) + terms[1] + np.float32(terms[2])) / np.float32(3)).astype(BF16)
    assert contents(tmp_path / "out.zt") == described({"w": mean, "empty": mean[:0], "scalar": mean[0, 0]})


@pytest.mark.parametrize(("terms", "total"), [((1e8, 3, -1e8), 0), ((1e8, -1e8, 3), 3)])
def test_the_order_given_is_the_order_of_summation(command, tmp_path, terms, total):
    succeed(*command(*({"w": np.float32([term])} for term in terms)))
    assert contents(tmp_path / "out.zt") == described({"w": np.float32([total / 3])})


def test_integers_come_from_the_source_with_a_warning_only_if_they_differ(command, tmp_path):
    source = {"ids": np.arange(9), "steps": np.array(100), "mask": np.array([True])}
    message = warning(*command(source, source, source | {"steps": np.array(200)}))
    assert "are the source's: 'steps'." in message
    assert contents(tmp_path / "out.zt") == described(source)


def test_inputs_may_be_of_any_format_and_training_checkpoints(tmp_path):
    source = save_model(tmp_path / "source", {"layer.w": A})
    sharded = save_sharded(tmp_path / "sharded", [{"layer.w": B}])
    nested = pt.save(
        tmp_path / "last.ckpt", {"state_dict": pt.tensors({"layer.w": C}), "optimizer": pt.tensors({"m": A})}
    )
    halves = [(slice(0, 3), slice(0, 7)), (slice(3, 6), slice(0, 7))]
    distributed = pt.save_distributed(tmp_path / "dcp", {"model.layer.w": (A, halves), "optim.m": (B, halves)})
    weightcast.convert(source, tmp_path / "out", average=[sharded, nested, distributed])
    assert contents(tmp_path / "out") == described({"layer.w": (A + B + C + A) / 4})


def test_key_takes_the_same_part_of_each_and_all_of_bare_weights(tmp_path):
    first = pt.save(tmp_path / "1.pt", {"model": pt.tensors({"w": C}), "ema": pt.tensors({"w": A})})
    second = pt.save(tmp_path / "2.pt", {"model": pt.tensors({"w": C}), "ema": pt.tensors({"w": B})})
    bare = save_safetensors(tmp_path / "bare", {"w": C})
    weightcast.convert(first, tmp_path / "out.zt", key="ema", average=[second, bare], rename={"w": "v"})
    assert contents(tmp_path / "out.zt") == described({"v": (A + B + C) / 3})
    without = pt.save(tmp_path / "3.pt", {"model": pt.tensors({"w": C})})
    with pytest.raises(weightcast.MissingTensorError, match=r"3\.pt.*no tensor under the key 'ema'"):
        weightcast.convert(first, tmp_path / "x.zt", key="ema", average=without)


def test_the_variant_is_taken_of_each_that_has_it(tmp_path):
    for name, array in (("first", A), ("second", B)):
        save_safetensors(save_model(tmp_path / name, {"w": C}) / "model.ema.safetensors", {"w": array})
    others = [tmp_path / "second", save_model(tmp_path / "plain", {"w": A})]
    weightcast.convert(tmp_path / "first", tmp_path / "out.zt", variant="ema", average=others)
    assert contents(tmp_path / "out.zt") == described({"w": (A + B + A) / 3})


@pytest.mark.parametrize("source_has_both", [False, True])
def test_a_tie_may_be_stored_under_one_name_or_both(tmp_path, source_has_both):
    both = pt.save(tmp_path / "both.pt", dict.fromkeys(("embed", "head"), pt.tensor(A)))
    one = save_safetensors(tmp_path / "one", {"embed": B})
    source, other = (both, one) if source_has_both else (one, both)
    report = weightcast.convert(source, tmp_path / "out.pt", average=other)
    assert contents(tmp_path / "out.pt") == described(
        dict.fromkeys(("embed", "head")[: 1 + source_has_both], (A + B) / 2)
    )
    assert report.tensors[-1].tied_to == ("embed" if source_has_both else None)


@pytest.mark.parametrize("head", [B, C], ids=["a copy", "untied"])
def test_a_mean_that_undoes_a_tie_gives_a_warning(tmp_path, head):
    source = pt.save(tmp_path / "tied.pt", dict.fromkeys(("embed", "head"), pt.tensor(A)))
    other = save_safetensors(tmp_path / "other", {"embed": B, "head": head})
    report = weightcast.convert(source, tmp_path / "out.pt", average=other)
    assert contents(tmp_path / "out.pt") == described({"embed": (A + B) / 2, "head": (A + head) / 2})
    assert any("The source ties 'head'" in each for each in report.warnings) == (head is C)


def test_components_are_paired_by_folder(tmp_path):
    for name, arrays in (("first", (A, B)), ("second", (B, C))):
        for component, array in zip(("unet", "vae"), arrays, strict=True):
            save_model(tmp_path / name / component, {"w": array})
    weightcast.convert(tmp_path / "first", tmp_path / "out", average=tmp_path / "second")
    assert contents(tmp_path / "out") == described({"unet/w": (A + B) / 2, "vae/w": (B + C) / 2})
    assert "its components are" in refusal(
        "convert", tmp_path / "first", tmp_path / "x", "--average", tmp_path / "second/vae"
    )


@pytest.mark.parametrize("other", [B[:2], np.int32(B)], ids=["shape", "kind"])
def test_a_tensor_that_does_not_fit_can_be_excluded(command, tmp_path, other):
    follow("--exclude", *command({"w": A, "head": A}, {"w": B, "head": other}))
    assert contents(tmp_path / "out.zt") == described({"w": (A + B) / 2})


@pytest.mark.parametrize("side", [0, 1])
def test_a_tensor_that_only_one_has_can_be_excluded(command, tmp_path, side):
    checkpoints = [{"w": A}, {"w": B}]
    checkpoints[side]["head"] = C
    assert "1 tensor" in refusal(*command(*checkpoints))
    follow("--exclude", *command(*checkpoints), value="head")
    assert contents(tmp_path / "out.zt") == described({"w": (A + B) / 2})


def test_a_prefix_can_be_stripped_first(command, tmp_path):
    *arguments, other = command({"w": A}, {"module.w": B})
    succeed("convert", other, tmp_path / "plain.zt", *flags_in(refusal(*arguments, other), "--strip-prefix", "module."))
    succeed(*arguments, tmp_path / "plain.zt")
    assert contents(tmp_path / "out.zt") == described({"w": (A + B) / 2})


@pytest.mark.parametrize("side", [0, 1])
def test_quantized_inputs_need_dequantize(command, tmp_path, side):
    codes = A.astype(ml_dtypes.float8_e4m3fn)
    checkpoints = [{"q.weight": B}] * 2
    checkpoints[side] = {"q.weight": codes, "q.weight_scale": np.float32([0.5])}
    follow("--dequantize", *command(*checkpoints))
    assert contents(tmp_path / "out.zt") == described({"q.weight": (np.float32(codes) / 2 + B) / 2})


@pytest.mark.usefixtures("either_kernel")
def test_an_input_that_has_diverged_is_refused(command):
    assert "tensor 'w': a NaN or infinity" in refusal(*command({"w": A}, {"w": B * np.nan}))


def test_a_mean_that_the_type_of_the_source_cannot_hold_is_refused(command):
    assert "would overflow F16" in refusal(*command({"w": np.float16([1])}, {"w": np.float32([1e6])}))


def test_averaging_adapters_is_warned_of(tmp_path):
    first, second = (save_adapter(tmp_path / str(seed), lora("q", 3, 4, seed=seed)[0]) for seed in range(2))
    assert "LoRA factors" in warning("convert", first, tmp_path / "out", "--average", second)


@pytest.mark.parametrize("array", [A, np.arange(50)], ids=["floats", "integers"])
def test_inputs_are_checksummed(tmp_path, array):
    other = pt.save(tmp_path / "other.pt", pt.tensors({"w": array}))
    flip_bit(other, other.read_bytes().index(array.tobytes()))
    with pytest.raises(weightcast.DamagedError, match=r"other\.pt.*CRC-32"):
        weightcast.convert(save_safetensors(tmp_path / "in", {"w": array}), tmp_path / "out.zt", average=other)


def test_memory_is_bounded_however_many_inputs_there_are(tmp_path):
    source = save_safetensors(tmp_path / "in", {"w": np.ones(2 << 20, np.float32)})
    assert peak_mib("convert", source, tmp_path / "out.zt", "--threads", 2, *["--average", source] * 120) < 128
