"""Settings and metadata that name tensors stay true when tensors are renamed or chosen, or the run is refused."""

import json

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import contents, described, normal, packed
from support import gguf_files as gg
from support.plain_files import load_safetensors, save_safetensors
from support.remedies import follow, refusal

EMBEDDING = normal(8, 4)
TIE = {"head.weight": "embed.weight"}
FP8 = normal(4, 32).astype(ml_dtypes.float8_e4m3fn)
COMFY = "_quantization_metadata"
FORMAT = {"format": "float8_e4m3fn"}
INT4 = packed.compressed_integers()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


def metadata_of(path):
    return {key: value for key, value in load_safetensors(path)[1].items() if key != "format"}


@pytest.fixture
def tied(tmp_path):
    return save_safetensors(tmp_path / "tied.safetensors", {"embed.weight": EMBEDDING, "bias": normal(2)}, TIE)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, TIE),
        ({"rename": {"^": "model."}}, {"model.head.weight": "model.embed.weight"}),
        ({"rename": {"head": "output"}}, {"output.weight": "embed.weight"}),
        ({"rename": {"embed": "head"}}, {}),
        ({"drop_metadata": "*"}, TIE),
        ({"exclude": "bias"}, TIE),
        ({"exclude": "head.*"}, {}),
        ({"key": "embed"}, {}),
    ],
    ids=str,
)
def test_a_recorded_tie_follows_its_names(tied, out, options, expected):
    weightcast.convert(tied, out, strict=True, **options)
    assert metadata_of(out) == expected


def test_a_tied_name_gets_the_values_when_its_owner_is_left_out(tied, out):
    weightcast.convert(tied, out, include="head.*", strict=True)
    assert (contents(out), metadata_of(out)) == (described({"head.weight": EMBEDDING}), {})


def test_a_recorded_tie_becomes_a_real_one_where_there_is_no_metadata(tied, tmp_path):
    weightcast.convert(tied, tmp_path / "out.pt", dtype="f16", strict=True)
    with weightcast.open(tmp_path / "out.pt") as result:
        assert {tensor.name: tensor.tied_to for tensor in result if tensor.tied_to} == TIE
    assert weightcast.diff(tied, tmp_path / "out.pt", dtype="f16")


def test_no_other_tensor_may_take_a_tied_name(tied, out):
    assert "the metadata ties this name" in refusal("convert", tied, out, "--rename", "bias=head.weight")


def test_other_metadata_that_names_a_tensor_is_no_tie(tmp_path, out):
    source = save_safetensors(tmp_path / "in", {"latents": EMBEDDING}, {"content": "latents"})
    weightcast.convert(source, out, rename={"^": "a."})
    assert metadata_of(out) == {"content": "latents"}


def test_a_recorded_tie_keeps_its_owner_from_being_quantized(tmp_path):
    names = [f"model.layers.{number}.mlp.up_proj.weight" for number in range(3)]
    (source := tmp_path / "in").mkdir()
    (source / "config.json").write_text('{"model_type": "llama"}')
    save_safetensors(
        source / "model.safetensors", {names[0]: normal(4, 32), names[1]: normal(4, 32)}, {names[2]: names[0]}
    )
    follow("--keep", "convert", source, tmp_path / "out", "--quantize", "fp8_dynamic", may_warn=True)
    assert contents(tmp_path / "out")[names[0]][0] == "F32"


def comfy_file(tmp_path, spelling="header", scale=None):
    scale_name = "scale_weight" if spelling == "old" else "weight_scale"
    parts = {"weight": FP8, scale_name: np.array(2, "f4") if scale is None else scale}
    parts |= {"comfy_quant": np.frombuffer(json.dumps(FORMAT).encode(), "u1")} if spelling == "tensor" else {}
    arrays = {f"net.{layer}.{part}": array for layer in "ab" for part, array in parts.items()}
    arrays |= {"net.scaled_fp8": FP8[0, :0]} if spelling == "old" else {}
    header = {COMFY: json.dumps({"format_version": "1.0", "layers": {"net.a": FORMAT, "net.b": FORMAT}})}
    return save_safetensors(tmp_path / "comfy.safetensors", arrays, header if spelling == "header" else {})


@pytest.mark.parametrize(
    ("options", "layers"),
    [
        ({"rename": {"^": "model."}}, ["model.net.a", "model.net.b"]),
        ({"key": "net"}, ["a", "b"]),
        ({"exclude": "net.a.*", "strip_prefix": "net."}, ["b"]),
        ({"drop_metadata": "*"}, ["net.a", "net.b"]),
    ],
    ids=str,
)
def test_comfyuis_header_lists_the_layers_that_are_written(tmp_path, out, options, layers):
    weightcast.convert(comfy_file(tmp_path), out, strict=True, **options)
    assert json.loads(metadata_of(out)[COMFY]) == {"format_version": "1.0", "layers": dict.fromkeys(layers, FORMAT)}


@pytest.mark.parametrize(
    ("spelling", "name", "option", "cause"),
    [
        ("header", "out.pt", (), "can't hold the metadata"),
        ("header", "out.zt", ("--exclude", "*scale"), "ComfyUI needs it"),
        ("tensor", "out.zt", ("--exclude", "*comfy_quant"), "ComfyUI needs it"),
        ("old", "out.zt", ("--exclude", "*scaled_fp8"), "ComfyUI needs it"),
        ("header", "out.zt", ("--rename", r"a\.weight$=c.weight"), "parted from 'net.a.weight_scale'"),
    ],
)
def test_a_weight_that_would_lose_its_scale_is_refused(tmp_path, spelling, name, option, cause):
    command = "convert", comfy_file(tmp_path, spelling), tmp_path / name, *option
    assert cause in refusal(*command)
    follow("--dequantize", *command)
    assert contents(tmp_path / name)["net.b.weight"] == described({"w": 2 * FP8.astype("f4")})["w"]


def reshaped_gguf(tmp_path, shape=(2, 4, 8, 8)):
    blocks, values = gg.q8_0((2, 256))
    keys = {f"comfy.gguf.orig_shape.net.{name}": ("array", ("i32", shape)) for name in "qf"}
    return gg.save(tmp_path / "unet.gguf", {"net.q": blocks, "net.f": gg.plain(values)}, keys), values


def test_a_reshaped_tensor_gets_its_true_shape(tmp_path, out):
    source, values = reshaped_gguf(tmp_path)
    weightcast.convert(source, out, dequantize=True, strict=True)
    assert contents(out) == described(dict.fromkeys(["net.q", "net.f"], values.reshape(2, 4, 8, 8)))
    assert weightcast.diff(source, out, dequantize=True)


def test_the_true_shape_follows_its_tensor_into_another_gguf_file(tmp_path):
    source, _ = reshaped_gguf(tmp_path)
    weightcast.convert(source, copy := tmp_path / "copy.gguf", include="*.q", strip_prefix="net.", drop_metadata="*")
    assert list(gg.keys_in(copy)) == ["comfy.gguf.orig_shape.q"]


def test_a_true_shape_of_another_size_is_refused(tmp_path, out):
    with pytest.raises(weightcast.DamagedError, match="orig_shape"):
        weightcast.convert(reshaped_gguf(tmp_path, (3, 3))[0], out, dequantize=True)


def renamed_settings(tmp_path, settings, rules, file="config.json", **options):
    """The model has one quantized layer and two dense ones."""
    arrays = INT4.arrays("net.0.up") | {"net.0.gate.weight": normal(2, 2), "output.weight": normal(2, 2)}
    source = packed.save_folder(tmp_path / "in", arrays, INT4.settings | (settings if file == "config.json" else {}))
    if file != "config.json":
        (source / file).write_text(json.dumps(settings))
    weightcast.convert(source, tmp_path / "out", rename=rules, strict=True, **options)
    found = json.loads((tmp_path / "out" / file).read_text())
    return {key: found.get("quantization_config", found).get(key) for key in settings}


def targets(*names):
    return {"config_groups": {"group_0": INT4.settings["config_groups"]["group_0"] | {"targets": list(names)}}}


@pytest.mark.parametrize(
    ("settings", "rules", "expected"),
    [
        ({"ignore": ["output"]}, {"^output": "lm_head"}, {"ignore": ["lm_head"]}),
        ({"ignore": ["lm_head"]}, {"^output": "lm_head"}, {"ignore": ["lm_head"]}),
        ({"ignore": ["lm_head"]}, {"^": "text."}, {"ignore": ["text.lm_head"]}),
        ({"ignore": ["re:.*gate$"]}, {"^net": "m"}, {"ignore": ["re:.*gate$"]}),
        ({"ignore": ["re:.*gate$"]}, {"gate": "router"}, {"ignore": ["re:.*gate$", "net.0.router"]}),
        ({"modules_to_not_convert": ["gate"]}, {"gate": "r"}, {"modules_to_not_convert": ["gate", "net.0.r"]}),
        (targets("net.0.up", "Linear"), {"up": "fc"}, targets("net.0.fc", "Linear")),
        (targets("re:.*up$"), {"up": "fc"}, targets("re:.*up$", "net.0.fc")),
        ({"by_layer": {"net.0.up": {"bits": 4}}}, {"^net": "m"}, {"by_layer": {"m.0.up": {"bits": 4}}}),
    ],
)
def test_the_settings_name_the_same_layers_as_before(tmp_path, settings, rules, expected):
    assert renamed_settings(tmp_path, settings, rules) == expected


def test_so_do_those_of_a_librarys_own_file(tmp_path):
    found = renamed_settings(
        tmp_path, {"quantization": {"exclude_modules": ["net.*.gate"]}}, {"^net": "m"}, "hf_quant_config.json"
    )
    assert found == {"quantization": {"exclude_modules": ["net.*.gate", "m.0.gate"]}}


def test_the_settings_follow_a_key_too(tmp_path):
    assert renamed_settings(tmp_path, {"ignore": ["net.0.gate"]}, {}, key="net") == {"ignore": ["0.gate"]}


@pytest.mark.parametrize(
    ("settings", "rules", "cause"),
    [
        ({"ignore": ["re:.*gate$"]}, {"up": "up_gate"}, "'net.0.up_gate' for dense"),
        (targets("re:.*up$"), {"gate": "setup"}, "'net.0.setup' for quantized"),
        ({"dynamic": {"-:.*gate$": {}}}, {"gate": "router"}, "'dynamic'"),
        ({"modules_in_block_to_quantize": [["up"]]}, {"up": "fc"}, "'modules_in_block_to_quantize'"),
    ],
)
def test_a_pattern_that_would_misjudge_a_layer_is_refused(tmp_path, settings, rules, cause):
    with pytest.raises(weightcast.UnsupportedError, match=cause):
        renamed_settings(tmp_path, settings, rules)
    weightcast.convert(tmp_path / "in", tmp_path / "out", rename=rules, dequantize=True)


@pytest.mark.parametrize(
    ("ranks", "mapping", "is_piece"),
    [
        ([0], {"tp_size": 2}, True),
        ([0], {"world_size": 1}, False),
        ([0, 1], None, True),
        ([1], None, True),
        ([0], None, False),
    ],
)
def test_a_rank_file_of_tensorrt_llm_is_a_piece(tmp_path, out, ranks, mapping, is_piece):
    arrays = {"transformer.layers.0.mlp.fc.weight": EMBEDDING}
    first, *_ = [save_safetensors(tmp_path / f"rank{rank}.safetensors", arrays) for rank in ranks]
    if mapping:
        (tmp_path / "config.json").write_text(json.dumps({"mapping": mapping}))
    if is_piece:
        follow("--allow-partial", "convert", first, out)
    else:
        weightcast.convert(first, out, strict=True)
    assert contents(out) == described(arrays)


def test_a_lora_that_is_named_after_its_rank_is_whole(tmp_path, out):
    weightcast.convert(save_safetensors(tmp_path / "rank16.safetensors", {"a.lora_A.weight": EMBEDDING}), out)
    assert list(contents(out)) == ["a.lora_A.weight"]
