import json

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import contents, described, normal
from support.plain_files import load_safetensors, save_safetensors, save_sharded

WEIGHT = (normal(21, 34) * 90).astype(ml_dtypes.float8_e4m3fn)
BLOCK = {"quant_method": "fp8", "weight_block_size": [8, 16]}


def compressed(**weights):
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"g": {"weights": weights}},
    }


def folder(tmp_path, shards, quantization):
    save_sharded(tmp_path / "in", shards)
    (tmp_path / "in/config.json").write_text(
        json.dumps({"dtype": "bfloat16", "quantization_config": quantization, "x": 1})
    )
    return tmp_path / "in"


def scaled(weight, scale, block):
    spread = scale.astype(np.float32).reshape(-1, 1) if scale.ndim < 2 else scale.astype(np.float32)
    spread = spread.repeat(block[0], -2).repeat(block[1], -1)[..., : weight.shape[-2], : weight.shape[-1]]
    return (weight.astype(np.float32) * spread).astype(ml_dtypes.bfloat16)


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("chunk_bytes", [4, 50, 1 << 20])
@pytest.mark.parametrize(
    ("scale_name", "scale", "block", "config"),
    [
        ("weight_scale_inv", normal(3, 3), (8, 16), BLOCK),
        (
            "weight_scale_inv",
            np.arange(120, 129, dtype="u1").reshape(3, 3).view(ml_dtypes.float8_e8m0fnu),
            (8, 16),
            BLOCK,
        ),
        ("weight_scale", normal(1), (21, 34), compressed(strategy="tensor")),
        ("weight_scale", normal(21, 1, dtype=ml_dtypes.bfloat16), (1, 34), compressed(strategy="channel")),
        ("weight_scale", normal(6, 4), (4, 10), compressed(strategy="block", block_structure=[4, 10])),
    ],
    ids=["blocks", "exponents", "tensor", "channel", "grid"],
)
def test_scales_from_another_shard_are_applied_and_removed(tmp_path, scale_name, scale, block, config, chunk_bytes):
    shards = [{"x.weight": WEIGHT, "norm.weight": normal(3)}, {f"x.{scale_name}": scale, "x.input_scale": normal(1)}]
    weightcast.convert(folder(tmp_path, shards, config), tmp_path / "out", dequantize=True, chunk_bytes=chunk_bytes)
    assert contents(tmp_path / "out") == described({"x.weight": scaled(WEIGHT, scale, block), "norm.weight": normal(3)})
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"dtype": "bfloat16", "x": 1}


def test_fused_experts_have_a_grid_of_scales_each(tmp_path):
    experts, scale = np.stack([WEIGHT, WEIGHT[::-1]]), normal(2, 3, 3)
    source = folder(tmp_path, [{"experts.up_proj": experts}, {"experts.up_proj_scale_inv": scale}], BLOCK)
    weightcast.convert(source, tmp_path / "out", dequantize=True)
    assert contents(tmp_path / "out") == described({"experts.up_proj": scaled(experts, scale, (8, 16))})


@pytest.mark.parametrize(
    "extras",
    [
        {"x.scale_weight": np.array(0.25, "f4"), "x.scale_input": normal(), "scaled_fp8": WEIGHT[0, :0]},
        {"x.weight_scale": np.array(0.25, "f4"), "x.input_scale": normal(), "x.comfy_quant": np.uint8([123, 125])},
    ],
    ids=["old", "new"],
)
def test_comfyui_files(tmp_path, extras):
    source = save_safetensors(tmp_path / "in", {"x.weight": WEIGHT, **extras}, {"_quantization_metadata": "{}"})
    weightcast.convert(source, out := tmp_path / "out.safetensors", dequantize=True, dtype="bf16")
    assert load_safetensors(out) == (
        described({"x.weight": scaled(WEIGHT, np.float32([0.25]), WEIGHT.shape)}),
        {"format": "pt"},
    )


def test_a_plain_cast_of_weights_or_scales_is_refused_but_a_change_of_format_is_exact(tmp_path):
    arrays = {"x.weight": WEIGHT, "x.weight_scale_inv": normal(3, 3), "norm": normal(2)}
    source = folder(tmp_path, [{name: array} for name, array in arrays.items()], BLOCK)
    for options, refused in (
        ({}, "x.weight"),
        ({"keep": "x.weight"}, "x.weight_scale_inv"),
        ({"keep": "*scale*"}, "x.weight"),
        ({"exclude": "*scale*"}, "x.weight"),
    ):
        with pytest.raises(weightcast.UnsupportedError, match=f"(?s)'{refused}': .*plain cast.*--dequantize"):
            weightcast.convert(source, tmp_path / "out.zt", dtype="f16", **options)
    for shard, absent in ((1, "scale"), (2, "FP8 weight")):
        with pytest.raises(weightcast.UnsupportedError, match=f"(?s)its {absent} is not here.*another shard"):
            weightcast.convert(source / f"model-0000{shard}-of-00003.safetensors", tmp_path / "out.zt", dtype="f16")
    assert "mean nothing alone" in weightcast.convert(source, tmp_path / "out.zt", exclude="*scale*").warnings[0]
    weightcast.convert(source, tmp_path / "out", to="ztensor")
    assert contents(tmp_path / "out") == described(arrays)
    assert (tmp_path / "out/config.json").read_text() == (source / "config.json").read_text()


def test_scales_that_do_not_fit_are_refused(tmp_path):
    source = folder(tmp_path, [{"x.weight": WEIGHT}, {"x.weight_scale_inv": normal(2, 2)}], BLOCK)
    with pytest.raises(
        weightcast.DamagedError, match=r"'x\.weight': its scale has the shape \[2, 2\], which doesn't fit"
    ):
        weightcast.convert(source, tmp_path / "out", dequantize=True)


@pytest.mark.parametrize(
    ("name", "config", "method"),
    [
        ("x.data", {"quant_method": "hqq"}, "hqq"),
        ("x.qweight", None, "GPTQ"),
        ("x.weight.absmax", None, "bitsandbytes"),
    ],
)
def test_packed_checkpoints_can_change_format_but_not_dtype(tmp_path, name, config, method):
    source = folder(tmp_path, [{name: np.arange(4)}, {"x.scales": normal(2)}], config)
    for options in ({"dtype": "bf16"}, {"dequantize": True}):
        with pytest.raises(weightcast.UnsupportedError, match=f"quantized with .*{method}"):
            weightcast.convert(source, tmp_path / "out", allow_partial=True, **options)
    weightcast.convert(source, tmp_path / "out", allow_partial=config is None)
    assert contents(tmp_path / "out") == contents(source)


def test_fp8_without_scales_is_cast_plainly(tmp_path):
    weightcast.convert(save_safetensors(tmp_path / "in", {"x.weight": WEIGHT}), tmp_path / "out.zt", dtype="f32")
    assert contents(tmp_path / "out.zt") == described({"x.weight": WEIGHT.astype(np.float32)})


def test_an_assumed_block_size_is_stated_and_a_learnt_scale_is_kept(tmp_path):
    arrays = {
        "x.weight": np.resize(WEIGHT, (130, 4)),
        "x.weight_scale_inv": normal(2, 1),
        "attention.k_scale": normal(8),
    }
    report = weightcast.convert(save_safetensors(tmp_path / "in", arrays), tmp_path / "out.zt", dequantize=True)
    assert "128 by 128" in report.warnings[0]
    assert list(contents(tmp_path / "out.zt")) == ["x.weight", "attention.k_scale"]


@pytest.fixture
def extreme_scales(tmp_path):
    """Two products overflow F32 and one vanishes. The infinity was there before, and so is no overflow."""
    weight = np.float32([[448, -448, 0, np.inf], [2**-16, 1, 0, 2]]).astype(ml_dtypes.float8_e5m2)
    return save_safetensors(tmp_path / "in", {"x.weight": weight, "x.weight_scale": np.float32([[1e37], [2**-140]])})


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("dtype", [None, "f64", "bf16"])
def test_a_product_that_overflows_is_refused(tmp_path, extreme_scales, dtype):
    with pytest.raises(weightcast.CastOverflowError, match=r"(?s)'x.weight': 2 values would overflow.*saturate"):
        weightcast.convert(extreme_scales, tmp_path / "out.zt", dequantize=True, dtype=dtype)


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("policy", ["saturate", "ieee"])
@pytest.mark.parametrize(("dtype", "flushed"), [(np.float32, 1), (ml_dtypes.bfloat16, 3)])
def test_a_product_that_overflows_follows_the_policy_and_counts_once(tmp_path, extreme_scales, policy, dtype, flushed):
    report = weightcast.convert(extreme_scales, tmp_path / "out.zt", dequantize=True, dtype=dtype, on_overflow=policy)
    assert report.overflowed == 2
    assert report.flushed == flushed
    large = float(ml_dtypes.finfo(dtype).max) if policy == "saturate" else np.inf
    expected = np.float32([[large, -large, 0, np.inf], [0, 2**-140, 0, 2**-139]]).astype(dtype)
    assert contents(tmp_path / "out.zt") == described({"x.weight": expected})


def test_an_invalid_config_beside_a_lone_file_matters_only_if_values_change(tmp_path):
    source = save_safetensors(tmp_path / "in.safetensors", {"x.weight": WEIGHT})
    (tmp_path / "config.json").write_text("{not JSON")
    weightcast.convert(source, tmp_path / "out.zt")
    assert contents(tmp_path / "out.zt") == described({"x.weight": WEIGHT})
    for options in ({"dtype": "bf16"}, {"dequantize": True}):
        with pytest.raises(weightcast.DamagedError, match=r"config\.json.*not valid JSON"):
            weightcast.convert(source, tmp_path / "cast.zt", **options)
