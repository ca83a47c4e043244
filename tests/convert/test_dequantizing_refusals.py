"""Packed checkpoints that can't be cast or dequantized as they are, and the remedies that their errors give."""

import json
import shutil

import numpy as np
import pytest

import weightcast
from support import contents, described, flip_bit, normal, packed
from support.packed import save_folder
from support.plain_files import save_safetensors
from support.remedies import flags_in, follow, refusal, succeed

INT4, GPTQ, AWQ, NF4 = packed.compressed_integers(), packed.gptq(), packed.awq(), packed.bitsandbytes_4()
LAYERS = {
    "int4": packed.compressed_integers(symmetric=False),
    "int8": packed.compressed_integers(8, pack=None),
    "nvfp4": packed.compressed_nvfp4().with_parts(input_global_scale=None),
    "mxfp4": packed.compressed_mxfp4(),
    "mxfp6": packed.compressed_mxfp6(),
    "lut-b": packed.compressed_codebooks(),
    "modelopt": packed.modelopt().with_parts(input_scale=None),
    "gpt-oss": packed.gpt_oss(),
    "gptq": packed.gptq(act_order=True),
    "awq": AWQ,
    "nf4": packed.bitsandbytes_4(nested=2),
    "bitsandbytes int8": packed.bitsandbytes_8().with_parts(weight_format=None),
    "mlx": packed.mlx_affine(),
    "mlx mxfp4": packed.mlx_floats("mxfp4"),
}
each_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


def saved(tmp_path, layer, **options):
    return save_folder(tmp_path / "in", layer.arrays() | {"norm.weight": normal(2)}, layer.settings, **options)


def expected(layer, dtype):
    return described(layer.expected(dtype) | {"norm.weight": normal(2, dtype=dtype)})


@each_layer
def test_a_cast_is_refused_and_its_remedy_gives_the_dense_model(tmp_path, layer):
    follow("--dequantize", "convert", saved(tmp_path, layer), tmp_path / "out", "--dtype", "f16", may_warn=True)
    assert contents(tmp_path / "out") == expected(layer, "f2")


@each_layer
def test_a_change_of_format_keeps_every_bit_and_the_config(tmp_path, layer):
    succeed("convert", source := saved(tmp_path, layer), tmp_path / "out", "--to", "ztensor")
    assert contents(tmp_path / "out") == contents(source)
    assert (tmp_path / "out/config.json").read_bytes() == (source / "config.json").read_bytes()


@each_layer
def test_no_part_may_be_missing(tmp_path, layer):
    for number, part in enumerate(layer.parts):
        source = saved(tmp_path / str(number), layer.with_parts(**{part: None}))
        for options in ({"dequantize": True}, {"dtype": "f16"}):
            with pytest.raises((weightcast.UnsupportedError, weightcast.DamagedError)):
                weightcast.convert(source, tmp_path / "out", **options)


@each_layer
def test_no_part_may_have_another_shape_or_type(tmp_path, layer):
    for number, (part, array) in enumerate(layer.parts.items()):
        for kind, changed in enumerate((np.concatenate([np.atleast_1d(array)] * 2), np.ones(array.shape, "i2"))):
            source = saved(tmp_path / f"{number}-{kind}", layer.with_parts(**{part: changed}))
            with pytest.raises((weightcast.UnsupportedError, weightcast.DamagedError)):
                weightcast.convert(source, tmp_path / "out", dequantize=True)


@pytest.mark.parametrize(
    ("layer", "named"),
    [
        (INT4.with_settings(transform_config={"config_groups": {"u": {"type": "hadamard"}}}), "rotated"),
        (INT4.with_settings(sparsity_config={"format": "sparse-24-bitmask"}), "sparse format 'sparse-24-bitmask'"),
        (INT4.with_settings(format="marlin-24"), "'marlin-24'"),
        (INT4.with_settings(quant_method="hqq"), "'hqq'"),
        (GPTQ.with_settings(checkpoint_format="marlin"), "'marlin'"),
        (GPTQ.with_settings(is_marlin_format=True), "'marlin'"),
        (GPTQ.with_settings(checkpoint_format=None, format="bitblas"), "'bitblas'"),
        (GPTQ.with_settings(checkpoint_format="gptq_p"), "'gptq_p'"),
        (GPTQ.with_settings(rotation="hadamard"), "rotation 'hadamard'"),
        (GPTQ.with_settings(bits=5), "5 bits"),
        (GPTQ.with_settings(quant_method="auto-round"), "'auto-round'"),
        (AWQ.with_settings(version="GEMV"), "'GEMV'"),
        (AWQ.with_settings(backend="llm-awq"), "'llm-awq'"),
        (AWQ.with_parts(**{"act.scales": normal(4)}), "scales an activation"),
        (packed.modelopt().with_settings(quant_algo="NVFP4_AWQ"), "'NVFP4_AWQ'"),
        (packed.modelopt().with_parts(pre_quant_scale=normal(48)), "'x.pre_quant_scale'"),
        (packed.modelopt().with_parts(comfy_quant=np.uint8([123, 125])), "ComfyUI's NVFP4"),
        (packed.mlx_affine().with_settings(mode="ternary"), "'ternary'"),
        (GPTQ.with_parts(q_perm=np.arange(96)), "'x.q_perm'"),
        (INT4.with_parts(weight=normal(11, 70)), "which is also here"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_layout_that_is_not_understood_is_named_and_can_change_format(tmp_path, layer, named):
    source = saved(tmp_path, layer)
    assert named in refusal("convert", source, tmp_path / "out", "--dequantize")
    assert named in refusal("convert", source, tmp_path / "out", "--dtype", "f16", "--allow-partial")
    succeed("convert", source, tmp_path / "out", "--to", "ztensor", "--allow-partial")
    assert contents(tmp_path / "out") == contents(source)


@pytest.mark.parametrize("actorder", ["group", "dynamic", True])
def test_reordered_groups_are_refused_without_their_g_idx(tmp_path, actorder):
    layer = packed.compressed_integers(act_order=True).with_parts(weight_g_idx=None)
    [group] = layer.settings["config_groups"].values()
    group["weights"]["actorder"] = actorder
    assert "'x.weight_g_idx' is not here" in refusal(
        "convert", saved(tmp_path, layer), tmp_path / "out", "--dequantize"
    )


@pytest.mark.parametrize("actorder", ["weight", "static", False])
def test_an_order_that_served_only_calibration_needs_no_g_idx(tmp_path, actorder):
    layer = packed.compressed_integers()
    [group] = layer.settings["config_groups"].values()
    group["weights"]["actorder"] = actorder
    succeed("convert", saved(tmp_path, layer), tmp_path / "out", "--dequantize", "--dtype", "f32")
    assert contents(tmp_path / "out") == expected(layer, "f4")


def test_fp8_with_reordered_groups_is_refused(tmp_path):
    arrays = {
        "x.weight": np.ones((2, 4), "float8_e4m3fn"),
        "x.weight_scale": np.float32([[1, 2], [3, 4]]),
        "x.weight_g_idx": np.int32([1, 0, 1, 0]),
    }
    settings = packed.compressed_settings("float-quantized", num_bits=8, type="float", strategy="group", group_size=2)
    source = save_folder(tmp_path / "in", arrays, settings)
    assert "FP8 with a g_idx" in refusal("convert", source, tmp_path / "out", "--dequantize")


@pytest.mark.parametrize(
    ("layer", "named"),
    [
        (packed.bitsandbytes_8().with_parts(weight_format=np.array(3, "u1")), "'col_ampere'"),
        (packed.compressed_codebooks(part=[2, 32]), "sub_block_structure [2, 32]"),
    ],
    ids=["bitsandbytes", "lut-b"],
)
def test_a_layout_that_only_a_layer_shows_is_named(tmp_path, layer, named):
    assert named in refusal("convert", saved(tmp_path, layer), tmp_path / "out", "--dequantize")


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (GPTQ.with_settings(bits=8), "don't fit codes of 8 bits"),
        (GPTQ.with_settings(bits="four"), "'bits' is 'four', which is no whole number"),
        (GPTQ.with_settings(group_size=16).with_parts(g_idx=None), "the group_size 16"),
        (GPTQ.with_parts(g_idx=np.arange(96, dtype="i4")), "g_idx names a group"),
        (AWQ.with_settings(group_size=16), r"its layer needs \[5, 24\]"),
        (INT4._replace(settings=packed.compressed_integers(8).settings), "no group of the config fits"),
        (INT4.with_parts(weight_shape=np.int64([11, -70])), "not negative"),
        (packed.compressed_integers(3, (2, 30), (1, 30)).with_settings(version=None), "more than one layout"),
        (packed.mlx_affine().with_settings(bits=8), "can't hold affine codes of 8 bits"),
        (packed.bitsandbytes_4(blocksize=0), "0 as the blocksize"),
        (packed.bitsandbytes_4(nested=2, nested_offset="x"), "'x' as the nested_offset"),
        (NF4.with_parts(**{"weight.quant_state.bitsandbytes__nf4": np.zeros(1 << 17, "u1")}), "a short description"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_settings_or_descriptors_that_do_not_fit_are_refused(tmp_path, layer, cause):
    with pytest.raises(weightcast.DamagedError, match=cause):
        weightcast.convert(saved(tmp_path, layer), tmp_path / "out", dequantize=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("layer", [INT4, GPTQ, AWQ, packed.mlx_affine(), packed.modelopt()], ids=range(5))
def test_a_file_without_its_config_is_refused_until_that_is_put_beside_it(tmp_path, layer):
    config = saved(tmp_path, layer) / "config.json"
    source = save_safetensors(tmp_path / "alone.safetensors", layer.arrays())
    message = refusal("convert", source, tmp_path / "out.zt", "--dtype", "f32", "--dequantize")
    assert "config.json beside it" in message
    shutil.copy(config, tmp_path)
    succeed("convert", source, tmp_path / "out.zt", "--dtype", "f32", *flags_in(message, "--dequantize"))
    assert contents(tmp_path / "out.zt") == described(layer.expected("f4"))


@each_layer
def test_a_shard_with_a_part_of_a_layer_is_refused_and_the_whole_folder_works(tmp_path, layer):
    source = save_folder(tmp_path / "in", layer.arrays(), layer.settings, shards=2)
    for shard in source.glob("*.safetensors"):
        message = refusal("convert", shard, tmp_path / "out.zt", "--dequantize", "--allow-partial")
        assert "convert the whole folder" in message
    succeed("convert", source, tmp_path / "out", *flags_in(message, "--dequantize"))
    assert contents(tmp_path / "out") == described(layer.expected())


def test_dense_weights_under_a_stale_config_are_cast_once_that_is_mended(tmp_path):
    source = save_folder(tmp_path / "in", {"x.weight": normal(2, 2)}, GPTQ.settings)
    assert "remove those settings from config.json" in refusal("convert", source, tmp_path / "out", "--dtype", "f16")
    (source / "config.json").write_text(json.dumps({"dtype": "float32"}))
    succeed("convert", source, tmp_path / "out", "--dtype", "f16")
    assert contents(tmp_path / "out") == described({"x.weight": normal(2, 2, dtype="f2")})


@pytest.mark.usefixtures("either_kernel")
def test_a_product_that_overflows_is_refused_and_its_remedy_saturates(tmp_path):
    layer = packed.compressed_mxfp4((1, 32)).with_parts(
        weight_packed=np.full((1, 16), 0xF1, "u1"), weight_scale=np.uint8([[254]])
    )
    command = "convert", saved(tmp_path, layer), tmp_path / "out", "--dequantize", "--dtype", "f32"
    assert "16 values would overflow F32 when computed" in refusal(*command)
    follow("--on-overflow", *command, may_warn=True)
    assert contents(tmp_path / "out") == expected(
        layer._replace(dense=np.float32([[2.0**126, np.finfo("f4").min] * 16])), "f4"
    )


def test_a_global_scale_of_zero_is_refused(tmp_path):
    layer = packed.compressed_nvfp4().with_parts(weight_global_scale=np.float32([0]))
    with pytest.raises(weightcast.DamagedError, match="NaN or infinite"):
        weightcast.convert(saved(tmp_path, layer), tmp_path / "out", dequantize=True)


@pytest.mark.parametrize(
    ("part", "is_read"), [("weight_shape", True), ("weight_packed", False), ("weight_scale", False)]
)
def test_planning_checks_the_descriptors_and_reads_nothing_else(tmp_path, part, is_read):
    weightcast.convert(saved(tmp_path, INT4), source := tmp_path / "zt", to="ztensor")
    flip_bit(source / "model.zt", (source / "model.zt").read_bytes().index(INT4.parts[part].tobytes()))
    if not is_read:
        weightcast.convert(source, tmp_path / "out", dequantize=True, dry_run=True)
    with pytest.raises(weightcast.DamagedError, match="checksum mismatch"):
        weightcast.convert(source, tmp_path / "out", dequantize=True, dry_run=is_read)
