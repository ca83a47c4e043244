"""Packed checkpoints become dense ones. test_dequantizing_refusals.py has those that must not."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import SAMPLES, contents, described, hashes, listing, normal, packed
from support.packed import BF16, save_folder
from support.plain_files import load_safetensors, save_safetensors
from weightcast.formats import native
from weightcast.formats.io.local_file import ScratchFile

LAYERS = {
    **{f"int{bits}": packed.compressed_integers(bits) for bits in (2, 3, 4, 6, 8)},
    **{f"int{bits} asymmetric": packed.compressed_integers(bits, symmetric=False) for bits in (3, 4, 8)},
    "int3 in whole codes": packed.compressed_integers(3, (23, 70), symmetric=False, pack=packed.whole_codes),
    "int4 act-order": packed.compressed_integers(block=(1, 10), act_order=True, symmetric=False),
    "int4 by row": packed.compressed_integers(block=(1, 70), dtype="f2"),
    "int4 experts": packed.compressed_integers(shape=(3, 4, 64)),
    "int8 in bytes by tensor": packed.compressed_integers(8, block=(11, 70), pack=None, symmetric=False),
    "int8 in bytes by block": packed.compressed_integers(8, block=(4, 16), pack=None, dtype="f4"),
    "int4 in bytes": packed.compressed_integers(4, pack=None, symmetric=False),
    "mxfp4": packed.compressed_mxfp4(),
    "mxfp6": packed.compressed_mxfp6(),
    "lut-b": packed.compressed_codebooks(),
    "lut-b experts by 32": packed.compressed_codebooks((2, 1, 2), [1, 32]),
    "nvfp4": packed.compressed_nvfp4(),
    "modelopt": packed.modelopt(),
    "gpt-oss": packed.gpt_oss(),
    "gpt-oss original": packed.gpt_oss(joint="."),
    **{f"gptq{bits}": packed.gptq(bits) for bits in (2, 3, 4, 8)},
    **{f"gptq{bits} v2": packed.gptq(bits, act_order=True, layout="gptq_v2", lowest_zero=0) for bits in (2, 3, 4, 8)},
    "gptq by row": packed.gptq(group=-1),
    "gptq without g_idx": packed.gptq().with_parts(g_idx=None),
    "gptq with padded words": packed.gptq(shape=(13, 43), group=16),
    "awq": packed.awq(),
    "awq by row": packed.awq(group=-1),
    "nf4": packed.bitsandbytes_4(),
    "fp4 nested": packed.bitsandbytes_4((33, 70), 32, nested=16, kind="fp4"),
    "nf4 labelled bf16": packed.bitsandbytes_4((3, 4, 10), storage=BF16),
    "bitsandbytes int8": packed.bitsandbytes_8(),
    **{f"mlx{bits}": packed.mlx_affine(bits) for bits in (2, 3, 4, 5, 6, 8)},
    "mlx f16": packed.mlx_affine(dtype="f2"),
    "mlx f32": packed.mlx_affine(dtype="f4"),
    **{f"mlx {mode}": packed.mlx_floats(mode) for mode in ("mxfp4", "nvfp4", "mxfp8")},
}
each_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
OTHERS = {"x.bias": normal(3, dtype=BF16), "norm.weight": normal(4, dtype=BF16)}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def dense(tmp_path, arrays, settings, **config):
    report = weightcast.convert(
        save_folder(tmp_path / "in", arrays, settings, **config), tmp_path / "out", dequantize=True
    )
    assert report.warnings == ()
    return contents(tmp_path / "out")


@each_layer
@pytest.mark.usefixtures("either_kernel")
def test_a_layer_whose_parts_lie_in_several_shards_becomes_an_ordinary_weight(tmp_path, layer):
    assert dense(tmp_path, layer.arrays() | OTHERS, layer.settings, shards=3) == described(layer.expected() | OTHERS)
    assert config_of(tmp_path / "out") == {"dtype": "bfloat16"}


@each_layer
def test_small_chunks_of_a_checksummed_source_give_the_exact_f32_values(tmp_path, layer):
    weightcast.convert(save_folder(tmp_path / "in", layer.arrays(), layer.settings), tmp_path / "zt", to="ztensor")
    weightcast.convert(tmp_path / "zt", tmp_path / "out", dequantize=True, dtype="f32", chunk_bytes=100, threads=3)
    assert contents(tmp_path / "out") == described(layer.expected("f4"))


@pytest.mark.parametrize("name", ["int4 asymmetric", "gpt-oss", "gptq3 v2", "awq", "fp4 nested"])
@pytest.mark.parametrize("options", [{"to": "pytorch"}, {"to": "ztensor", "compress": "zstd"}], ids=["pt", "zstd"])
def test_other_formats_of_an_f16_model(tmp_path, name, options):
    layer = LAYERS[name]
    weightcast.convert(
        save_folder(tmp_path / "in", layer.arrays(), layer.settings, dtype="float16"), tmp_path / "b", **options
    )
    weightcast.convert(tmp_path / "b", tmp_path / "out", dequantize=True)
    assert contents(tmp_path / "out") == described(layer.expected("f2"))


@pytest.mark.skipif(not (SAMPLES / "quantised").is_dir(), reason="the samples are not here")
def test_what_the_real_libraries_packed(tmp_path):
    for folder, tensors in json.loads((SAMPLES / "quantised/values.json").read_text()).items():
        [dtype] = {each["dtype"] for each in tensors.values()}
        weightcast.convert(SAMPLES / "quantised" / folder, tmp_path / folder, dequantize=True, dtype=dtype)
        found = hashes(tmp_path / folder)
        for name, each in tensors.items():
            assert found[name] == (dtype, each["shape"], each["sha256"]), (folder, name)


@pytest.mark.parametrize(
    ("name", "dtype"), [("nf4", "f2"), ("bitsandbytes int8", "f4"), ("gpt-oss", BF16), ("gpt-oss original", BF16)]
)
def test_a_file_that_describes_itself_needs_no_config_and_gets_its_librarys_type(tmp_path, name, dtype):
    weightcast.convert(save_safetensors(tmp_path / "in", LAYERS[name].arrays()), tmp_path / "out.zt", dequantize=True)
    assert contents(tmp_path / "out.zt") == described(LAYERS[name].expected(dtype))


def test_groups_of_several_kinds_in_one_checkpoint(tmp_path):
    layers = {
        key: LAYERS[name] for key, name in zip("abcd", ("int4", "int8 asymmetric", "nvfp4", "mxfp4"), strict=True)
    }
    fp8, scale = normal(3, 5, dtype=ml_dtypes.float8_e4m3fn), normal(3, 1)
    arrays = {"e.weight": fp8, "e.weight_scale": scale, "attention.k_scale": normal(1)}
    expected = {"e.weight": (fp8.astype("f4") * scale).astype(BF16)}
    groups = {"e": {"format": "float-quantized", "weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}}
    for key, layer in layers.items():
        arrays |= layer.arrays(key)
        expected |= layer.expected(layer=key)
        groups[key] = layer.settings["config_groups"]["group_0"] | {"format": layer.settings["format"]}
    settings = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    assert dense(tmp_path, arrays, settings) == described(expected)


@pytest.mark.parametrize(
    ("usual", "other", "override"),
    [
        (packed.gptq(4), packed.gptq(8, group=32).with_parts(g_idx=None), {"dynamic": {"+:y": {"bits": 8}}}),
        (packed.mlx_affine(4), packed.mlx_affine(2, group=16), {"x": True, "y": {"bits": 2, "group_size": 16}}),
        (packed.mlx_floats("mxfp4"), packed.mlx_affine(8), {"y": {"bits": 8, "group_size": 32}}),
    ],
    ids=["gptq", "mlx", "mlx modes"],
)
def test_a_layer_with_settings_of_its_own(tmp_path, usual, other, override):
    found = dense(tmp_path, usual.arrays() | other.arrays("y"), usual.settings | override)
    assert found == described(usual.expected() | other.expected(layer="y"))


@pytest.mark.parametrize(
    ("name", "file", "document"),
    [
        ("gptq4", "quantize_config.json", {"bits": 4, "group_size": 64, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}),
        (
            "modelopt",
            "hf_quant_config.json",
            {"producer": {}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}},
        ),
    ],
)
def test_settings_in_a_file_of_their_own_are_used_and_left_out(tmp_path, name, file, document):
    source = save_folder(tmp_path / "in", LAYERS[name].arrays(), None)
    (source / file).write_text(json.dumps(document))
    report = weightcast.convert(source, tmp_path / "out", dequantize=True)
    assert contents(tmp_path / "out") == described(LAYERS[name].expected())
    assert listing(tmp_path / "out") == ["config.json", "model.safetensors"]
    assert report.left_out_files == (file,)
    assert "Copied 1 file: 'config.json'." in report.notes


def test_a_format_that_only_gptqs_own_file_names_is_heeded(tmp_path):
    layer = LAYERS["gptq4 v2"]
    source = save_folder(tmp_path / "in", layer.arrays(), layer.settings | {"checkpoint_format": None})
    (source / "quantize_config.json").write_text(json.dumps(layer.settings))
    weightcast.convert(source, tmp_path / "out", dequantize=True)
    assert contents(tmp_path / "out") == described(layer.expected())


def test_both_of_mlxs_keys_leave_the_config(tmp_path):
    layer = LAYERS["mlx4"]
    assert dense(tmp_path, layer.arrays(), layer.settings, quantization=layer.settings) == described(layer.expected())
    assert config_of(tmp_path / "out") == {"dtype": "bfloat16"}


def test_gptqs_metadata_goes_too(tmp_path):
    layer = LAYERS["gptq4"]
    source = save_safetensors(tmp_path / "in.safetensors", layer.arrays(), {"gptq_bits": "4", "author": "someone"})
    (tmp_path / "quantize_config.json").write_text(json.dumps(layer.settings))
    weightcast.convert(source, out := tmp_path / "out.safetensors", dequantize=True)
    assert load_safetensors(out) == (described(layer.expected("f2")), {"author": "someone", "format": "pt"})


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptqmodels_zero_points_of_0_come_back(tmp_path, bits):
    layer = packed.gptq(bits, (512, 96), layout="gptq_v2" if bits != 3 else "gptq", lowest_zero=0)
    if bits != 3:
        layer = layer.with_parts(qzeros=layer.parts["qzeros"].view("u4") - np.uint32(0xFFFFFFFF // ((1 << bits) - 1)))
    settings = layer.settings | {"checkpoint_format": "gptq", "meta": {"quantizer": ["gptqmodel:7.7.0"]}}
    assert dense(tmp_path, layer.arrays(), settings) == described(layer.expected())


def test_other_writers_zero_points_of_all_ones_are_read_as_16_with_a_warning(tmp_path):
    parts = {"qweight": np.zeros((1, 8), "i4"), "qzeros": np.int32([[0x0F00F007]]), "scales": np.ones((1, 8), "f2")}
    layer = packed.Packed(parts, {"quant_method": "gptq", "bits": 4}, -np.float32([[8, 1, 1, 16, 1, 1, 16, 1]] * 8).T)
    source = save_folder(tmp_path / "in", layer.arrays(), layer.settings)
    [warning] = weightcast.convert(source, tmp_path / "out", dequantize=True).warnings
    assert "could not store 2 zero points of 'x.weight'" in warning
    assert contents(tmp_path / "out") == described(layer.expected())


@pytest.mark.parametrize("name", ["gptq4", "awq", "nf4", "bitsandbytes int8"])
@pytest.mark.parametrize(("model_type", "axes"), [("gpt2", (1, 0)), ("gpt_bigcode", (0, 1))])
def test_only_a_conv1d_is_transposed_back(tmp_path, name, model_type, axes):
    layer = LAYERS[name]
    found = dense(tmp_path, layer.arrays("h.0.mlp.c_fc"), layer.settings, model_type=model_type)
    assert found == described({"h.0.mlp.c_fc.weight": layer.dense.transpose(axes).astype(BF16)})


def test_stacked_mlx_experts_stay_stacked_with_a_warning(tmp_path):
    layer = packed.mlx_affine(shape=(2, 3, 64))
    source = save_folder(tmp_path / "in", layer.arrays(), layer.settings)
    assert "a dense model for MLX" in weightcast.convert(source, tmp_path / "out", dequantize=True).warnings[0]
    assert contents(tmp_path / "out") == described(layer.expected())


def test_the_dense_format_and_a_quantized_cache_lose_only_their_scales(tmp_path):
    weights = {"x.weight": normal(3, 4, dtype=BF16)}
    scales = {"x.weight_scale": normal(3, 1), "x.input_scale": normal(1), "attention.k_scale": normal(4)}
    settings = packed.compressed_settings("dense", num_bits=8) | {"kv_cache_scheme": {"num_bits": 8}}
    assert dense(tmp_path, weights | scales, settings) == described(weights)
    assert config_of(tmp_path / "out") == {"dtype": "bfloat16"}


@pytest.mark.parametrize(
    "layer", [packed.compressed_integers(shape=(0, 64)), packed.gpt_oss((0, 4, 32))], ids=["int4", "gpt-oss"]
)
def test_an_empty_layer(tmp_path, layer):
    assert dense(tmp_path, layer.arrays(), layer.settings) == described(layer.expected())


@pytest.mark.parametrize("name", ["fp4 nested", "gptq4", "awq", "nvfp4"])
def test_an_adapter_is_merged_into_the_unrounded_values(tmp_path, name):
    layer = LAYERS[name]
    down, up = normal(1, layer.dense.shape[1]), normal(layer.dense.shape[0], 1, seed=1)
    (adapter := tmp_path / "adapter").mkdir()
    matrices = {"base_model.model.x.lora_A.weight": down, "base_model.model.x.lora_B.weight": up}
    save_safetensors(adapter / "adapter_model.safetensors", matrices)
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 1, "lora_alpha": 2}))
    source = save_folder(tmp_path / "in", layer.arrays(), layer.settings)
    weightcast.convert(source, tmp_path / "out", dequantize=True, adapter=adapter)
    assert contents(tmp_path / "out") == described({"x.weight": (layer.dense + up * down * 2).astype(BF16)})


def test_patterns_know_a_layer_by_its_codes(tmp_path):
    layer = LAYERS["gptq4"]
    source = save_folder(tmp_path / "in", layer.arrays() | layer.arrays("y"), layer.settings)
    report = weightcast.convert(
        source, tmp_path / "out", dequantize=True, include="y.qweight", cast={"*.qweight": "f16"}
    )
    assert contents(tmp_path / "out") == described(layer.expected("f2", "y"))
    assert report.tensors[0].source_name == "y.qweight"


def test_leaving_out_a_packed_layers_scales_is_warned_of_in_a_file_and_refused_in_a_folder(tmp_path):
    source = save_folder(tmp_path / "in", LAYERS["awq"].arrays(), LAYERS["awq"].settings)
    assert "mean nothing alone" in weightcast.convert(source, tmp_path / "out.zt", exclude="*.scales").warnings[0]
    with pytest.raises(weightcast.UnsupportedError, match="would still promise them"):
        weightcast.convert(source, tmp_path / "out", exclude="*.scales")
    weightcast.convert(source, tmp_path / "out", exclude="*.scales", dequantize=True)
    assert contents(tmp_path / "out") == described(LAYERS["awq"].expected())


@pytest.mark.skipif(not native.BUILT, reason="the portable kernel needs numpy")
@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("nvfp4", "compressed_tensors"),
        ("gptq3", "gptq"),
        ("fp4 nested", "bitsandbytes"),
        ("gpt-oss", "four_bit_floats"),
        (None, None),
    ],
)
def test_only_the_schemes_that_show_are_imported_and_numpy_is_not(tmp_path, name, module):
    arrays, settings = (LAYERS[name].arrays(), LAYERS[name].settings) if name else (OTHERS, None)
    call = "weightcast.convert(*sys.argv[1:3], dtype='f16', dequantize=bool(sys.argv[3]))"
    script = f"import sys, weightcast; {call}; print(*sys.modules)"
    command = [
        sys.executable,
        "-c",
        script,
        save_folder(tmp_path / "in", arrays, settings),
        tmp_path / "out",
        name or "",
    ]
    loaded = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    reading = {each.rpartition(".")[2] for each in loaded if ".transforms.dequantize." in each}
    assert "numpy" not in loaded
    assert module in reading if module else not reading
    assert "mlx" not in reading


@pytest.mark.parametrize("name", ["gptq4 v2", "awq", "gpt-oss"])
def test_a_transposed_layout_needs_no_scratch_file_which_one_thread_would_fill(tmp_path, monkeypatch, name):
    monkeypatch.delattr(ScratchFile, "write")
    assert dense(tmp_path, LAYERS[name].arrays(), LAYERS[name].settings) == described(LAYERS[name].expected())
