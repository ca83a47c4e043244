"""--quantize fp8 --runtime comfyui, and the advice that leads to it."""

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import GOLDEN, contents, described, normal
from support.language_models import arrays_in, metadata_in
from support.plain_files import save_safetensors
from support.remedies import attempt, flags_in, follow, refusal, succeed, warning
from support.tiny_wan import INNER, save_wan, wan_weights

E4M3, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16
FP8 = "--quantize", "fp8", "--runtime", "comfyui"
PREFIX = "model.diffusion_model."


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


def expected(arrays, prefix="", names=INNER):
    result = arrays | {f"{prefix}scaled_fp8": np.zeros(2, E4M3)}
    for name in (prefix + name for name in names):
        weight = arrays[name].astype("f4")
        factor = 1 / np.abs(weight).max() * 448 if weight.any() else np.float32(1)
        result[name] = (weight * factor).clip(-448, 448).astype(E4M3)
        result[name.removesuffix("weight") + "scale_weight"] = np.array(1 / factor, "f4")
    return described(result)


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize(("dtype", "chunk_bytes"), [(BF16, 1000), ("f2", 1 << 20), ("f4", 1 << 20)])
def test_each_inner_layer_gets_one_scale(tmp_path, out, dtype, chunk_bytes):
    arrays = wan_weights(dtype)
    # This spans several of the pieces in which a matrix is rounded.
    arrays[INNER[-1]] = normal(32, 9001).astype(dtype)
    arrays[INNER[0]] = arrays[INNER[1]] = np.zeros_like(arrays[INNER[0]])
    source = save_wan(tmp_path, arrays)
    report = weightcast.convert(source, out, quantize="fp8", runtime="comfyui", chunk_bytes=chunk_bytes, strict=True)
    assert contents(out) == expected(arrays)
    written, given = arrays_in(out), arrays[INNER[-1]].astype("f8")
    error = written[INNER[-1]].astype("f8") * written["blocks.0.ffn.2.scale_weight"] - given
    reported = next(each for each in report.tensors if each.name == INNER[-1]).relative_error
    assert reported == pytest.approx(np.linalg.norm(error) / np.linalg.norm(given), rel=1e-3)


def test_an_all_in_one_checkpoint_keeps_its_other_components(tmp_path, out):
    arrays = wan_weights(prefix=PREFIX) | {"vae.decoder.mid.attn.q.weight": normal(8, 8), "betas": normal(9)}
    # ComfyUI would not look for the mark if this key were there.
    source = save_wan(tmp_path, arrays, {"_quantization_metadata": '{"layers": {}}'})
    succeed("convert", source, out, *FP8)
    assert contents(out) == expected(arrays, PREFIX)
    assert "_quantization_metadata" not in metadata_in(out)
    assert "bit for bit" in succeed("diff", source, out, *FP8)


def test_a_merge_comes_before_the_scales(tmp_path, out):
    source, merged = save_wan(tmp_path), tmp_path / "merged.safetensors"
    other = save_safetensors(tmp_path / "other.safetensors", {name: 3 * each for name, each in wan_weights().items()})
    succeed("convert", source, merged, "--average", other)
    succeed("convert", source, out, "--average", other, *FP8)
    assert contents(out) == expected(arrays_in(merged))


def test_a_weight_that_is_not_finite_can_be_kept(tmp_path, out):
    arrays = wan_weights()
    arrays[INNER[0]][3, 3] = np.inf
    follow("--keep", "convert", save_wan(tmp_path, arrays), out, *FP8, may_warn=True)
    assert contents(out) == expected(arrays, names=INNER[1:])


@pytest.mark.parametrize(
    ("ask", "options"), [(warning, ("--dtype", "f8_e4m3")), (refusal, ("--quantize", "fp8"))], ids=["cast", "scheme"]
)
def test_the_advice_on_fp8_leads_here(tmp_path, out, ask, options):
    source = save_wan(tmp_path)
    advice = ask("convert", source, tmp_path / "first.safetensors", *options)
    succeed("convert", source, out, *flags_in(advice, "--quantize"), *flags_in(advice, "--runtime"))
    assert contents(out) == expected(wan_weights())


def test_a_source_in_plain_fp8_can_be_widened_first(tmp_path, out):
    follow("--dtype", "convert", save_wan(tmp_path, wan_weights(E4M3)), out, *FP8)
    assert contents(out) == expected({name: each.astype(BF16) for name, each in wan_weights(E4M3).items()})


def test_a_source_in_scaled_fp8_can_be_dequantized_first(tmp_path, out):
    head = {"head.head.weight": wan_weights(E4M3)["head.head.weight"], "head.head.scale_weight": np.array(1, "f4")}
    source = save_wan(tmp_path, wan_weights() | head | {"scaled_fp8": np.zeros(0, E4M3)})
    follow("--dequantize", "convert", source, out, *FP8)
    assert contents(out) == expected(wan_weights() | {"head.head.weight": head["head.head.weight"].astype(BF16)})


def test_an_unknown_denoiser_is_refused_and_no_advice_leads_back(tmp_path, out):
    source = save_wan(tmp_path, wan_weights() | {"vace_blocks.0.q.weight": normal(4, 4)})
    for options in (FP8, FP8[:2]):
        assert "resembles Wan, but has 'vace_blocks.0.q.weight'" in refusal("convert", source, out, *options)
    assert "--quantize" not in attempt("convert", source, out, "--dtype", "f8_e4m3").stderr


def test_tuning_is_refused(tmp_path, out):
    assert "no scales to search for" in refusal("convert", save_wan(tmp_path), out, *FP8, "--tune")


def test_the_frozen_file_still_opens():
    assert contents(GOLDEN / "frozen/wan-fp8.safetensors") == expected(wan_weights())
