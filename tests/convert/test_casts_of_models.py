"""What a cast does beyond rounding: tensors that stay in F32, the FP8 warning, and hashes of the old data."""

import json

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import contents, described, normal, sha256
from support.plain_files import load_safetensors, save_safetensors
from support.remedies import flags_in, succeed

BIAS = np.linspace(4, 4.2, 16, dtype="f4")
ROUTER = "layers.0.mlp.gate.e_score_correction_bias"


def folder(tmp_path, config, arrays):
    (source := tmp_path / "in").mkdir()
    save_safetensors(source / "model.safetensors", arrays)
    (source / "config.json").write_text(json.dumps(config))
    return source


@pytest.fixture
def deepseek(tmp_path):
    return folder(tmp_path, {"model_type": "deepseek_v3", "dtype": "float32"}, {ROUTER: BIAS, "norm.weight": BIAS})


@pytest.mark.parametrize("file", ["", "model.safetensors"])
def test_a_routers_bias_stays_in_f32(tmp_path, deepseek, file):
    report = weightcast.convert(deepseek / file, tmp_path / "out", dtype="bf16")
    assert contents(tmp_path / "out") == described({ROUTER: BIAS, "norm.weight": BIAS.astype(ml_dtypes.bfloat16)})
    assert f"Kept 1 tensor in F32, as transformers does for 'deepseek_v3': '{ROUTER}'" in " ".join(report.notes)


def test_a_model_with_its_own_type_goes_by_its_class(tmp_path):
    source = folder(tmp_path, {"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"]}, {ROUTER: BIAS})
    weightcast.convert(source, tmp_path / "out", dtype="bf16")
    assert contents(tmp_path / "out") == described({ROUTER: BIAS})


def test_the_notes_advice_casts_everything(tmp_path, deepseek):
    (note,) = (note for note in weightcast.convert(deepseek, tmp_path / "a", dtype="f16").notes if "F32" in note)
    succeed("convert", deepseek, tmp_path / "b", "--dtype", "f16", *flags_in(note, "--cast"))
    assert contents(tmp_path / "b") == described(dict.fromkeys((ROUTER, "norm.weight"), BIAS.astype("f2")))


def test_a_file_of_another_name_owes_nothing_to_the_config_beside_it(tmp_path, deepseek):
    (deepseek / "model.safetensors").rename(source := deepseek / "other.safetensors")
    weightcast.convert(source, tmp_path / "out.zt", dtype="f16")
    assert contents(tmp_path / "out.zt")[ROUTER][0] == "F16"


@pytest.mark.parametrize(
    ("config", "name", "stored", "target", "expected"),
    [
        ({"model_type": "t5"}, "ff.wo.weight", "f4", "f16", "F32"),
        ({"model_type": "t5"}, "ff.wo.weight", "f4", "bf16", "BF16"),
        ({"model_type": "t5"}, "ff.wo.weight", ml_dtypes.bfloat16, "f16", "F32"),
        ({"model_type": "t5"}, "ff.wo.weight", "f2", "f16", "F16"),
        ({"model_type": "t5"}, "ff.wo.weight", "f4", "f64", "F64"),
        ({"model_type": "llama"}, "ff.wo.weight", "f4", "f16", "F16"),
        ({"model_type": ["t5"]}, "ff.wo.weight", "f4", "f16", "F16"),
        ({"model_type": "new", "text_config": {"model_type": "t5"}}, "lm.ff.wo.weight", "f4", "f16", "F32"),
        ({"model_type": "deepseek_v4"}, "layers.0.ffn.gate.bias", "f4", "bf16", "F32"),
    ],
)
def test_what_stays_depends_on_the_model_and_the_target(tmp_path, config, name, stored, target, expected):
    weightcast.convert(folder(tmp_path, config, {name: BIAS.astype(stored)}), tmp_path / "out", dtype=target)
    assert contents(tmp_path / "out")[name][0] == expected


def test_a_dequantized_weight_stays_in_f32_too(tmp_path):
    weight = normal(2, 2, dtype=ml_dtypes.float8_e4m3fn)
    arrays = {"wo.weight": weight, "wo.weight_scale": np.float32([1e6])}
    source = folder(tmp_path, {"model_type": "t5", "dtype": "float16"}, arrays)
    weightcast.convert(source, tmp_path / "out", dequantize=True)
    assert contents(tmp_path / "out") == described({"wo.weight": weight.astype("f4") * np.float32(1e6)})


@pytest.mark.parametrize("options", [{"dtype": "f8_e4m3"}, {"cast": "norm*=f8_e5m2"}])
def test_an_unscaled_cast_to_fp8_warns(tmp_path, deepseek, options):
    (warning,) = weightcast.convert(deepseek, tmp_path / "out", **options).warnings
    assert "1 tensor to FP8 without scales" in warning


ARRAYS = {"a": normal(4), "b": normal(4, seed=1)}


def hashed(tmp_path, arrays=ARRAYS):
    digest = sha256(b"".join(array.tobytes() for array in arrays.values()))
    metadata = {"sshs_model_hash": digest, "modelspec.hash_sha256": f"0x{digest}", "ss_sd_model_hash": "base"}
    return save_safetensors(tmp_path / "in.safetensors", arrays, metadata)


@pytest.mark.parametrize("options", [{}, {"dtype": "f32"}, {"rename": "a=aa"}, {"metadata": "x=y"}], ids=str)
def test_a_hash_survives_while_it_is_true(tmp_path, options):
    weightcast.convert(hashed(tmp_path), out := tmp_path / "out.safetensors", **options)
    assert load_safetensors(out)[1]["sshs_model_hash"] == sha256(out.read_bytes()[-32:])


@pytest.mark.parametrize(
    ("arrays", "options"),
    [
        (ARRAYS, {"dtype": "f16"}),
        (ARRAYS, {"exclude": "b"}),
        (ARRAYS, {"rename": "a=c"}),
        (ARRAYS, {"max_shard_size": 16}),
        (dict(reversed(ARRAYS.items())), {}),
    ],
    ids=["cast", "selected", "reordered by name", "sharded", "reordered by the writer"],
)
def test_a_hash_goes_with_the_data_that_it_described(tmp_path, arrays, options):
    weightcast.convert(hashed(tmp_path, arrays), tmp_path / "out", **options)
    file = min((tmp_path / "out").glob("*.safetensors"))
    assert load_safetensors(file)[1] == {"ss_sd_model_hash": "base", "format": "pt"}


def test_metadata_is_dropped_by_pattern_before_the_users_own_is_added(tmp_path):
    out = tmp_path / "out.safetensors"
    report = weightcast.convert(hashed(tmp_path), out, drop_metadata=["ss*", "*.hash*", "x"], metadata="ss_note=mine")
    assert load_safetensors(out)[1] == {"ss_note": "mine", "format": "pt"}
    assert report.warnings == ("--drop-metadata 'x' matches no metadata key.",)
