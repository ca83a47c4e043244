"""--dequantize gives the values of each of ComfyUI's formats, as numpy computes them from the format's rules."""

import json
from functools import reduce

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import SAMPLES, contents, described, normal
from support.plain_files import save_safetensors
from support.remedies import follow, refusal

E4M3, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16
CODES = np.random.default_rng(0).integers(-127, 128, (6, 128), dtype="i1")
ROW_SCALES = np.abs(normal(6, 1))


def saved(tmp_path, settings, in_header=False, **parts):
    text = settings if isinstance(settings, bytes) else json.dumps(settings).encode()
    header = {"_quantization_metadata": json.dumps({"layers": {"x": settings}})} if in_header else {}
    parts |= {} if in_header else {"comfy_quant": np.frombuffer(text, "u1")}
    return save_safetensors(tmp_path / "in.safetensors", {f"x.{name}": each for name, each in parts.items()}, header)


def assert_decodes(source, expected, **options):
    out = source.with_name("out.safetensors")
    report = weightcast.convert(source, out, dequantize=True, dtype="f32", **options)
    found = {name: each for name, each in contents(out).items() if name != "x.bias"}
    assert found == described({"x.weight": expected.astype("f4")})
    return [each.code for each in report.remarks]


def tiled(scales):
    down, across = -(-scales.shape[0] // 128), -(-scales.shape[1] // 4)
    flat = np.zeros(down * across * 512, scales.dtype)
    row, column = np.indices(scales.shape)
    flat[(row // 128 * across + column // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4] = scales
    return flat.reshape(down * 128, across * 4)


@pytest.mark.parametrize("in_header", [False, True])
@pytest.mark.parametrize("scale", [np.array(0.3, "f4"), ROW_SCALES], ids=["tensor", "rows"])
def test_int8(tmp_path, scale, in_header):
    source = saved(tmp_path, {"format": "int8_tensorwise"}, in_header, weight=CODES, weight_scale=scale)
    assert_decodes(source, CODES * scale)


@pytest.mark.parametrize("is_nested", [False, True])
def test_rotated_int8(tmp_path, is_nested):
    rotation = {"convrot": True, "convrot_groupsize": 64}
    settings = {"format": "int8_tensorwise", **({"params": rotation} if is_nested else rotation)}
    matrix = reduce(np.kron, [1 - 2 * np.eye(4)[::-1]] * 3) / 8
    expected = (CODES.reshape(-1, 64) @ matrix).reshape(CODES.shape) * ROW_SCALES
    assert_decodes(saved(tmp_path, settings, weight=CODES, weight_scale=ROW_SCALES), expected, chunk_bytes=300)


@pytest.mark.parametrize(
    ("shape", "has_bias", "is_guessed"),
    [((160, 160), False, False), ((150, 160), True, False), ((150, 160), False, True), ((160, 132), True, True)],
)
def test_mxfp8_is_untiled_and_unpadded(tmp_path, shape, has_bias, is_guessed):
    codes = np.pad(normal(*shape) * 90, [(0, -size % 32) for size in shape]).astype(E4M3)
    exponents = np.random.default_rng(0).integers(110, 130, (160, 5), dtype="u1")
    bias = {"bias": normal(shape[0])} if has_bias else {}
    source = saved(tmp_path, {"format": "mxfp8"}, weight=codes, weight_scale=tiled(exponents), **bias)
    expected = (codes.astype("f4") * 2.0 ** (exponents.repeat(32, 1) - 127.0))[: shape[0], : shape[1]]
    assert ("scheme-guessed" in assert_decodes(source, expected, chunk_bytes=5000)) == is_guessed


def test_nvfp4_has_the_high_half_first_and_scales_in_the_models_type(tmp_path):
    codes = np.random.default_rng(0).integers(0, 16, (144, 80), dtype="u1")
    scales, overall = np.abs(normal(144, 5) * 50).astype(E4M3), np.array(0.003, "f4")
    parts = {"weight": codes[:, ::2] << 4 | codes[:, 1::2], "weight_scale": tiled(scales), "weight_scale_2": overall}
    factors = (scales.astype(BF16) * overall.astype(BF16)).astype("f4").repeat(16, 1)
    source = saved(tmp_path, {"format": "nvfp4"}, input_scale=overall, **parts)
    assert_decodes(source, codes.view(ml_dtypes.float4_e2m1fn).astype("f4") * factors)


def test_scales_with_a_last_axis_of_one_show_their_blocks(tmp_path):
    codes, scales = CODES.astype(E4M3), normal(6, 2, 1)
    source = save_safetensors(tmp_path / "in.safetensors", {"x.weight": codes, "x.scale_weight": scales})
    assert_decodes(source, (codes.astype("f4").reshape(6, 2, 64) * scales).reshape(6, 128))


def test_an_older_file_scales_a_wide_weight_too(tmp_path):
    arrays = {"x.weight": ROW_SCALES, "x.scale_weight": np.array(2, "f4"), "scaled_fp8": np.zeros(0, E4M3)}
    assert_decodes(save_safetensors(tmp_path / "in.safetensors", arrays), 2 * ROW_SCALES)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"format": "convrot_w4a4"}, "format 'convrot_w4a4'"),
        ({"format": ["mxfp8"]}, "ComfyUI's format"),
        ({"format": "mxfp8"}, "is I8, but this scheme has F8_E4M3"),
        ({"format": "int8_tensorwise", "convrot": True}, "runs of 256"),
        ({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 32}, "runs of 32"),
        (b"\xff{", "not a JSON object"),
        (b"[]", "not a JSON object"),
    ],
    ids=str,
)
def test_a_layer_that_is_not_understood_is_refused_but_can_be_copied(tmp_path, settings, cause):
    source, out = saved(tmp_path, settings, weight=CODES, weight_scale=ROW_SCALES), tmp_path / "out.zt"
    assert cause in refusal("convert", source, out, "--dequantize")
    weightcast.convert(source, out, strict=True)
    assert contents(out) == contents(source)


def test_a_plain_cast_names_the_remedy(tmp_path):
    source = saved(tmp_path, {"format": "int8_tensorwise"}, weight=CODES, weight_scale=ROW_SCALES)
    follow("--dequantize", "convert", source, tmp_path / "out.zt", "--dtype", "bf16")
    assert contents(tmp_path / "out.zt") == described({"x.weight": (CODES * ROW_SCALES).astype(BF16)})


@pytest.mark.skipif(not (SAMPLES / "diffusion").is_dir(), reason="The samples are absent.")
@pytest.mark.parametrize(("name", "steps"), [("fp8", 1), ("int8", 0), ("int8-rotated", 1), ("mxfp8", 0), ("nvfp4", 0)])
def test_files_that_comfyui_wrote_give_the_values_that_it_decodes(tmp_path, name, steps):
    """ComfyUI rounds the scale of FP8 to BF16, and each sum of a rotation to F32, which may move a value by a step."""
    source, out = SAMPLES / f"diffusion/{name}.safetensors", tmp_path / "out.zt"
    weightcast.convert(source, out, dequantize=True, dtype="bf16", strict=True)
    found, expected = contents(out), contents(source.with_suffix(".dense.safetensors"))
    assert {key: each[:2] for key, each in found.items()} == {key: each[:2] for key, each in expected.items()}
    for key in expected:
        ours, theirs = (np.frombuffer(each[key][2], BF16).astype("f4") for each in (found, expected))
        np.testing.assert_allclose(ours, theirs, rtol=steps * 2**-7, atol=steps * 1e-7)
