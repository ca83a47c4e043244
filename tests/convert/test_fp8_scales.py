import json

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import contents, described, listing, normal
from support.plain_files import save_safetensors

WEIGHT = (normal(4, 64) * 90).astype(ml_dtypes.float8_e4m3fn)
QUARTER = np.array(0.25, "f4")
EXPECTED = described({"x.weight": (WEIGHT.astype("f4") / 4).astype(ml_dtypes.bfloat16)})


def folder(tmp_path, arrays, **files):
    (source := tmp_path / "in").mkdir()
    save_safetensors(source / "model.safetensors", arrays)
    for name, document in files.items():
        (source / f"{name}.json").write_text(json.dumps(document))
    return source


@pytest.mark.parametrize(
    "extras",
    [
        {"x.qscale_weight": QUARTER, "x.qscale_act": normal(), "attention.kv_fake_quantizer.qscale_act": normal()},
        {"x.scale": QUARTER.reshape(1, 1)},
        {"x.scale": np.uint8([[125]]).view(ml_dtypes.float8_e8m0fnu)},
    ],
    ids=["mistral", "plain", "plain exponent"],
)
def test_a_cast_is_refused_and_its_remedy_applies_the_scale(tmp_path, extras):
    source = folder(tmp_path, {"x.weight": WEIGHT, **extras})
    with pytest.raises(weightcast.UnsupportedError, match=r"(?s)plain cast.*--dequantize"):
        weightcast.convert(source, tmp_path / "out", dtype="bf16")
    weightcast.convert(source, tmp_path / "out", dtype="bf16", dequantize=True)
    assert contents(tmp_path / "out") == EXPECTED


@pytest.mark.parametrize(
    ("scale_name", "files"),
    [
        ("weight_scale_inv", {"config": {"quantization_config": {"quant_method": "mxfp8"}}}),
        (
            "weight_scale",
            {"config": {"quantization_config": {"quant_method": "compressed-tensors", "format": "mxfp8-quantized"}}},
        ),
        ("weight_scale", {"hf_quant_config": {"quantization": {"quant_algo": "MXFP8"}}}),
    ],
)
def test_mxfp8_has_an_exponent_for_every_32_values(tmp_path, scale_name, files):
    exponents = np.arange(120, 128, dtype="u1").reshape(4, 2)
    source = folder(tmp_path, {"x.weight": WEIGHT, f"x.{scale_name}": exponents}, **files)
    weightcast.convert(source, tmp_path / "out", dtype="f32", dequantize=True)
    scales = exponents.view(ml_dtypes.float8_e8m0fnu).astype("f4").repeat(32, axis=1)
    assert contents(tmp_path / "out") == described({"x.weight": WEIGHT.astype("f4") * scales})


def test_packed_experts_beside_mxfp8_layers_are_refused(tmp_path):
    arrays = {"experts.up": np.zeros((2, 4, 16), "u1"), "experts.up_scale": normal(2, 4, 1), "norm": normal(2)}
    source = folder(tmp_path, arrays, config={"quantization_config": {"quant_method": "mxfp8"}})
    with pytest.raises(weightcast.UnsupportedError, match="integer weights and their scales"):
        weightcast.convert(source, tmp_path / "out", dequantize=True)


@pytest.mark.parametrize("options", [{"dtype": "bf16"}, {"dequantize": True}, {"dtype": "bf16", "include": "*weight"}])
@pytest.mark.parametrize(
    "names",
    [
        ["x._weight_scale"],
        ["x.scales"],
        ["x.weight._scale"],
        ["x.weight_quantizer._amax"],
        ["x_scale"],
        ["x.weight_s"],
        ["scales.x.weight"],
        ["x.weightScale"],
        ["x.pre_quant_scale", "x.weight_scale"],
    ],
    ids=lambda names: names[0],
)
def test_fp8_beside_an_unknown_scale_can_only_change_format(tmp_path, names, options):
    arrays = {"x.weight": WEIGHT, **dict.fromkeys(names, QUARTER)}
    source = folder(tmp_path, arrays)
    with pytest.raises(weightcast.UnsupportedError, match=r"scale.*a scheme that weightcast doesn't know"):
        weightcast.convert(source, tmp_path / "out.zt", **options)
    weightcast.convert(source, tmp_path / "out.zt")
    assert contents(tmp_path / "out.zt") == described(arrays)


def test_learnt_parameters_are_not_taken_for_scales(tmp_path):
    arrays = {
        "projection": WEIGHT,
        "logit_scale": normal(),
        "block.modulation": WEIGHT,
        "block.scale_shift_table": normal(2),
        "block.norm.scale": normal(2),
        "block.scale_proj.weight": normal(2, 2),
        "conv.weight": WEIGHT,
        "conv.scale": WEIGHT[0],
    }
    weightcast.convert(folder(tmp_path, arrays), tmp_path / "out", dtype="f32")
    assert contents(tmp_path / "out") == described({name: array.astype("f4") for name, array in arrays.items()})


def test_no_side_file_still_describes_the_scheme(tmp_path):
    source = folder(
        tmp_path,
        {"x.weight": WEIGHT, "x.qscale_weight": QUARTER},
        params={"dim": 64, "quantization": {"qformat_weight": "fp8_e4m3"}},
        hf_quant_config={"quantization": {"quant_algo": "FP8"}},
    )
    report = weightcast.convert(source, out := tmp_path / "out", dequantize=True)
    assert listing(out) == ["model.safetensors", "params.json"]
    assert json.loads((out / "params.json").read_text()) == {"dim": 64}
    assert report.left_out_files == ("hf_quant_config.json",)


def test_a_scheme_in_a_side_file_reveals_a_missing_scale(tmp_path):
    source = folder(tmp_path, {"x.weight": WEIGHT}, params={"quantization": {"qformat_weight": "fp8_e4m3"}})
    with pytest.raises(weightcast.UnsupportedError, match="its scale is not here"):
        weightcast.convert(source / "model.safetensors", tmp_path / "out.zt", dtype="bf16")


def test_the_activation_scales_of_fused_experts_are_dropped(tmp_path):
    arrays = {
        "experts.down_proj": np.stack([WEIGHT, WEIGHT]),
        "experts.down_proj_scale_inv": np.full((2, 1, 1), 0.25, "f4"),
        "experts.down_proj_activation_scale": normal(2),
    }
    weightcast.convert(folder(tmp_path, arrays), tmp_path / "out", dequantize=True)
    assert contents(tmp_path / "out") == described({"experts.down_proj": arrays["experts.down_proj"].astype("f4") / 4})
