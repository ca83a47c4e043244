"""gpt-oss's experts stay in MXFP4 on the way to GGUF and back."""

import numpy as np
import pytest

import weightcast
from support import GOLDEN
from support.adapters import config_in, lora, save_adapter
from support.gpt_oss import EXPERTS, GPT_OSS, decoded, published
from support.language_models import (
    HIDDEN,
    arrays_in,
    decoded_arrays_in,
    metadata_in,
    save_language_model,
    types_in,
)
from support.remedies import follow, refusal


@pytest.fixture
def source(tmp_path):
    return save_language_model(tmp_path / "source", published(), **GPT_OSS)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize(
    ("options", "attention", "file_type"),
    [({}, "F32", 38), ({"dtype": "f16"}, "F16", 38), ({"quantize": "q8_0"}, "Q8_0", 7)],
)
def test_the_experts_keep_their_values_whatever_the_rest_becomes(options, attention, file_type, source, output):
    weightcast.convert(source, output, **options)
    types, found = types_in(output), decoded_arrays_in(output)
    assert (types["blk.1.ffn_up_exps.weight"], types["blk.1.attn_q.weight"]) == ("MXFP4", attention)
    assert metadata_in(output)["general.file_type"] == file_type
    assert np.array_equal(found["blk.1.ffn_gate_exps.weight"], decoded(published(), f"{EXPERTS}.gate_up_proj")[:, ::2])
    assert np.array_equal(found["blk.1.ffn_up_exps.weight"], decoded(published(), f"{EXPERTS}.gate_up_proj")[:, 1::2])
    assert np.array_equal(found["blk.1.ffn_down_exps.weight"], decoded(published(), f"{EXPERTS}.down_proj"))
    assert weightcast.diff(source, output, **options).equal


def test_diff_tells_one_changed_code(source, output, tmp_path):
    weightcast.convert(source, output)
    (arrays := published())[f"{EXPERTS}.down_proj_blocks"][2, 5, 1, 7] ^= 1
    assert not weightcast.diff(save_language_model(tmp_path / "other", arrays, **GPT_OSS), output).equal


def test_the_way_back_restores_the_published_tensors(source, output, tmp_path):
    weightcast.convert(source, output)
    weightcast.convert(output, tmp_path / "back", strict=True)
    np.testing.assert_equal(arrays_in(tmp_path / "back"), published())
    assert config_in(tmp_path / "back")["quantization_config"]["quant_method"] == "mxfp4"
    assert weightcast.diff(output, tmp_path / "back").equal


def test_a_stored_file_comes_back_with_its_experts(tmp_path):
    weightcast.convert(GOLDEN / "frozen/gpt_oss-mxfp4.gguf", tmp_path / "back", dequantize=True)
    assert np.array_equal(
        arrays_in(tmp_path / "back")[f"{EXPERTS}.down_proj"].swapaxes(1, 2),
        decoded(published(), f"{EXPERTS}.down_proj"),
    )


def test_an_adapter_on_attention_leaves_the_experts_alone(source, output, tmp_path):
    keys, update = lora(module := "model.layers.0.self_attn.o_proj", HIDDEN, HIDDEN)
    weightcast.convert(source, output, adapter=save_adapter(tmp_path / "lora", keys))
    assert types_in(output)["blk.0.ffn_down_exps.weight"] == "MXFP4"
    found = decoded_arrays_in(output)["blk.0.attn_output.weight"]
    assert np.array_equal(found, published()[f"{module}.weight"] + update)


def test_an_adapter_on_the_experts_needs_them_dense(source, output, tmp_path):
    keys = lora(EXPERTS, 2 * HIDDEN, HIDDEN, 6)[0]
    adapter = save_adapter(tmp_path / "lora", keys, target_parameters=["1.mlp.experts.gate_up_proj"])
    follow("--dequantize", "convert", source, output, "--adapter", adapter, may_warn=True)
    assert types_in(output)["blk.1.ffn_up_exps.weight"] == "BF16"


def test_an_exponent_that_is_no_number_is_refused(output, tmp_path):
    (arrays := published())[f"{EXPERTS}.gate_up_proj_scales"][1, 3, 0] = 255
    assert "NaN" in refusal("convert", save_language_model(tmp_path / "source", arrays, **GPT_OSS), output)


def test_exponents_of_another_shape_are_refused(output, tmp_path):
    arrays = published() | {f"{EXPERTS}.down_proj_scales": np.zeros((3, 2, HIDDEN), np.uint8)}
    assert "needs [3, 64, 2]" in refusal("convert", save_language_model(tmp_path / "source", arrays, **GPT_OSS), output)
