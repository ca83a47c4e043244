"""A denoiser's GGUF file: its names, types and keys, and the way back."""

import shutil

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import GOLDEN, contents, described, listing, normal
from support.language_models import arrays_in, decoded_arrays_in, metadata_in, types_in
from support.remedies import follow, refusal, succeed, warning
from support.tiny_wan import INNER, save_wan, wan_weights

PREFIX = "model.diffusion_model."
MIX = "--quantize", "q4_k_m"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


def dense_types(matrices, deeper):
    return {name: {1: "F32", 2: matrices}.get(each.ndim, deeper) for name, each in wan_weights().items()}


def as_f32(arrays):
    return described({name: each.astype("f4") for name, each in arrays.items()})


@pytest.mark.parametrize(
    ("dtype", "matrices", "deeper"),
    [(ml_dtypes.bfloat16, "BF16", "F32"), ("f2", "F16", "F16"), (ml_dtypes.float8_e4m3fn, "F16", "F32")],
)
def test_without_a_mix_every_value_is_kept_in_a_type_that_loads(tmp_path, out, dtype, matrices, deeper):
    source = save_wan(tmp_path, wan_weights(dtype))
    succeed("convert", source, out, "--strict", "--drop-metadata", "*")
    assert types_in(out) == dense_types(matrices, deeper)
    assert as_f32(arrays_in(out)) == as_f32(wan_weights(dtype))
    assert metadata_in(out)["general.architecture"] == "wan"
    assert "Equal" in succeed("diff", source, out)


def assert_is_q4_k_m(path):
    # Rows of 32 fall back from Q4_K to Q5_0, and from Q6_K to Q8_0.
    blocks = {name: "Q8_0" if ".v." in name else "Q5_0" for name in INNER} | {"blocks.0.ffn.2.weight": "Q6_K"}
    assert types_in(path) == dense_types("BF16", "F32") | blocks
    found = decoded_arrays_in(path)
    for name, given in wan_weights().items():
        np.testing.assert_allclose(found[name].astype("f4"), given.astype("f4"), atol=0.015 * (name in INNER))
    return found


@pytest.mark.parametrize("runtime", [(), ("--runtime", "comfyui"), ("--runtime", "diffusers")], ids=str)
def test_a_mix_takes_only_the_inner_linear_layers(tmp_path, out, runtime):
    succeed("convert", source := save_wan(tmp_path), out, *MIX, *runtime)
    assert_is_q4_k_m(out)
    assert "bit for bit" in succeed("diff", source, out, *MIX, *runtime)


def test_a_dense_file_can_be_quantized_and_copied(tmp_path, out):
    succeed("convert", save_wan(tmp_path), dense := tmp_path / "dense.gguf")
    succeed("convert", dense, out, *MIX)
    assert_is_q4_k_m(out)
    succeed("convert", out, copy := tmp_path / "copy.gguf")
    assert copy.read_bytes() == out.read_bytes()


def test_a_cast_of_a_gguf_file_gives_bf16_only_to_linear_layers(tmp_path, out):
    succeed("convert", save_wan(tmp_path, wan_weights("f2")), dense := tmp_path / "dense.gguf")
    succeed("convert", dense, out, "--dtype", "bf16")
    assert {kind for name, kind in types_in(out).items() if wan_weights()[name].ndim != 2} == {"F32"}


def test_of_an_all_in_one_checkpoint_the_denoiser_and_its_marks_are_written(tmp_path, out):
    others = {"vae.conv.weight": normal(2, 2), "v_pred": normal(0), "cond_stage_model.position_ids": np.arange(3)}
    source = save_wan(tmp_path, wan_weights(prefix=PREFIX) | others | {"edm_mean": np.array(2, "f4")})
    assert "VAE" in succeed("convert", source, out, *MIX)
    assert types_in(out).keys() == {*wan_weights(), "v_pred", "edm_mean"}
    assert contents(out)["edm_mean"] == described({"mean": np.float32([2])})["mean"]
    assert "bit for bit" in succeed("diff", source, out, *MIX)


def test_it_comes_back_as_a_single_file(tmp_path):
    frozen, back = tmp_path / "frozen.gguf", tmp_path / "back.safetensors"
    shutil.copy(GOLDEN / "frozen/wan-q4_k_m.gguf", frozen)
    follow("--dequantize", "convert", frozen, back, "--dtype", "f32")
    assert contents(back) == as_f32(assert_is_q4_k_m(frozen))


def test_scaled_fp8_must_be_dequantized(tmp_path, out):
    follow("--dequantize", "convert", GOLDEN / "frozen/wan-fp8.safetensors", out, *MIX)
    assert types_in(out).keys() == wan_weights().keys()


def test_it_is_never_split(tmp_path, out):
    source = save_wan(tmp_path)
    assert "can't load a GGUF file that is split" in refusal("convert", source, out, "--max-shard-size", "20KB")
    weightcast.convert(source, tmp_path / "folder", to="gguf", max_shard_size="20KB")
    assert listing(tmp_path / "folder") == ["model.gguf"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--cast", "blocks.0.ffn.2.weight=mxfp4"), "can't unpack MXFP4 blocks"),
        (("--quantize", "mxfp4_moe"), "is for experts"),
        ((*MIX, "--keep", "blocks.*"), "would quantize nothing"),
    ],
    ids=str,
)
def test_what_no_loader_unpacks_is_refused(tmp_path, out, options, cause):
    assert cause in refusal("convert", save_wan(tmp_path), out, *options)


def test_an_unknown_denoiser_is_quantized_only_where_the_user_says(tmp_path, out):
    source = save_wan(tmp_path, wan_weights() | {"vace_blocks.0.q.weight": normal(4, 32)})
    assert "resembles Wan, but has 'vace_blocks.0.q.weight'" in refusal("convert", source, out, *MIX)
    assert "not the whole denoiser of a known family" in warning("convert", source, tmp_path / "bare.gguf")
    own = "--cast", "*ffn.?.weight=q8_0", "--dtype", "f16", "--metadata", "general.architecture=wan"
    succeed("convert", source, out, *own, may_warn=True)
    assert [name for name, kind in types_in(out).items() if kind == "Q8_0"] == INNER[-2:]
    assert metadata_in(out)["general.architecture"] == "wan"
