"""--dtype, --quantize, --cast and --keep where the output is GGUF."""

import numpy as np
import pytest

import weightcast
from support import normal
from support.language_models import decoded_arrays_in, metadata_in, save_language_model, types_in, weights
from support.plain_files import save_safetensors
from support.remedies import follow, refusal, succeed

DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture
def source(tmp_path):
    return save_language_model(tmp_path / "source")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "model.gguf"


def test_q4_k_m_favours_the_layers_that_llama_quantize_does(tmp_path, output):
    weightcast.convert(save_language_model(tmp_path / "source", num_hidden_layers=14), output, quantize="Q4_K_M")
    types = types_in(output)
    assert [layer for layer in range(14) if types[f"blk.{layer}.ffn_down.weight"] == "Q6_K"] == [0, 3, 6, 9, 12, 13]
    # The other rows are 64 long, so each type falls back.
    expected = {"blk.1.ffn_down": "Q4_K", "blk.1.attn_v": "Q5_0", "blk.3.attn_v": "Q8_0", "output": "Q8_0"}
    assert {name: types[f"{name}.weight"] for name in expected} == expected
    assert types["output_norm.weight"] == "F32"
    assert metadata_in(output)["general.file_type"] == 15


def test_the_report_has_each_tensors_type_and_error(source, output):
    report = weightcast.convert(source, output, quantize="q4_k_s")
    [entry] = [tensor for tensor in report.tensors if tensor.source_name == DOWN]
    given, found = weights()[DOWN].astype(np.float64), decoded_arrays_in(output)[entry.name]
    assert entry.quantized == "Q4_K"
    assert entry.relative_error == pytest.approx(np.linalg.norm(found - given) / np.linalg.norm(given), rel=1e-3)


def test_the_bytes_do_not_depend_on_threads_or_chunks(source, output, tmp_path):
    weightcast.convert(source, output, quantize="q5_k_m", verify=True)
    weightcast.convert(source, tmp_path / "again.gguf", quantize="q5_k_m", threads=3, chunk_bytes=4096)
    assert (tmp_path / "again.gguf").read_bytes() == output.read_bytes()


def test_keep_beats_cast_which_beats_the_mix(source, output):
    rules = {"*.mlp.*": "q5_1", "lm_head.weight": "f16"}
    weightcast.convert(source, output, quantize="q4_0", keep=DOWN, cast=rules, strict=True)
    expected = {"blk.0.ffn_down": "BF16", "blk.1.ffn_down": "Q5_1", "output": "F16", "token_embd": "Q4_0"}
    assert {name: types_in(output)[f"{name}.weight"] for name in expected} == expected


def test_no_pattern_takes_a_norm_out_of_f32(source, output):
    report = weightcast.convert(source, output, cast={"*": "q8_0"}, keep="model.norm.weight")
    assert set(types_in(output).values()) == {"Q8_0", "F32"}
    assert any("--cast was not applied to 4 tensors" in note for note in report.notes)
    assert metadata_in(output)["general.file_type"] == 7


def test_a_named_type_that_does_not_divide_the_rows_is_a_warning(source, output):
    [found] = weightcast.convert(source, output, cast={"lm_head.weight": "q6_k"}).warnings
    assert "Used Q8_0 for 1 tensor whose rows are not a multiple of 256" in found


@pytest.mark.parametrize("options", [{"quantize": "q4_k_m"}, {"dtype": "f16"}])
def test_a_float_gguf_gives_what_its_source_gives(options, source, output, tmp_path):
    weightcast.convert(source, tmp_path / "f32.gguf", dtype="f32")
    weightcast.convert(tmp_path / "f32.gguf", tmp_path / "later.gguf", **options)
    weightcast.convert(source, output, **options)
    assert weightcast.diff(tmp_path / "later.gguf", output).equal
    assert metadata_in(tmp_path / "later.gguf") == metadata_in(output)


@pytest.mark.parametrize("flags", [("--quantize", "q4_0"), ("--cast", "*up*=q4_0"), ("--cast", "*up*=f16")])
def test_blocks_change_their_type_only_with_dequantize(flags, source, output, tmp_path):
    weightcast.convert(source, tmp_path / "q8.gguf", quantize="q8_0")
    follow("--dequantize", "convert", tmp_path / "q8.gguf", output, *flags)
    assert types_in(output)["blk.0.ffn_up.weight"] == flags[1].rpartition("=")[2].upper()


def test_a_mix_is_refused_for_an_architecture_that_is_not_known(source, output, tmp_path):
    weightcast.convert(source, tmp_path / "other.gguf", metadata={"general.architecture": "mamba"})
    assert "'mamba'" in refusal("convert", tmp_path / "other.gguf", output, "--quantize", "q8_0")
    succeed("convert", tmp_path / "other.gguf", output, "--cast", "*.ffn_up.*=q8_0")
    assert types_in(output)["blk.0.ffn_up.weight"] == "Q8_0"


def test_bare_weights_are_quantized_where_their_rows_allow(tmp_path, output):
    arrays = {
        "wide": normal(2, 256),
        "narrow": normal(2, 32),
        "odd": normal(2, 5),
        "bias": normal(256, dtype=np.float16),
    }
    save_safetensors(tmp_path / "bare.safetensors", arrays | {"steps": np.arange(64).reshape(2, 32)})
    weightcast.convert(tmp_path / "bare.safetensors", output, quantize="q4_k_m")
    assert types_in(output) == {"wide": "Q4_K", "narrow": "Q5_0", "odd": "F16", "bias": "F32", "steps": "I64"}


@pytest.mark.parametrize("flags", [("--quantize", "q6_k"), ("--cast", "*=q4_1")])
@pytest.mark.parametrize(("value", "words"), [(np.nan, "NaN"), (1e30, "infinity")])
def test_weights_that_no_block_can_hold_are_refused(value, words, flags, tmp_path, output):
    arrays = weights()
    arrays[DOWN][3, 7] = value
    source = save_language_model(tmp_path / "source", arrays)
    assert words in refusal("convert", source, output, *flags)
    follow("--keep", "convert", source, output, *flags)
    assert types_in(output)["blk.0.ffn_down.weight"] == "BF16"


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [
        ("out", ("--quantize", "q4_k_m"), "--runtime llama.cpp"),
        ("out", ("--cast", "*=q8_0"), "only GGUF can hold"),
        ("out.gguf", ("--quantize", "w4a16"), "choose from q8_0"),
        ("out.gguf", ("--quantize", "iq2_xs"), "unknown scheme"),
        ("out.gguf", ("--quantize", "q8_0", "--group-size", "64"), "no group size"),
        ("out.gguf", ("--quantize", "q8_0", "--keep", "*"), "would quantize nothing"),
        ("out.gguf", ("--cast", "*=iq3_s"), "can't make 'iq3_s' blocks"),
        ("out.gguf", ("--dtype", "q8_0"), "--quantize q8_0"),
        ("out.gguf", ("--dtype", "f64"), "can't compute with"),
    ],
)
def test_a_type_that_does_not_suit_the_output_is_refused(name, flags, words, source, tmp_path):
    assert words in " ".join(refusal("convert", source, tmp_path / name, *flags).split())
