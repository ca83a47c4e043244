"""What --quantize refuses. Where the remedy names a flag, the test follows it and checks the model that results."""

import numpy as np
import pytest

import weightcast
from support import described
from support.plain_files import save_safetensors
from support.quantizing import (
    E4M3,
    SCHEMES,
    SCHEMES_FOR_EXPERTS,
    expected_tensors,
    llama,
    save_model,
    stacked,
    tensors_in,
    weights,
)
from support.remedies import flags_in, follow, refusal, succeed

Q_PROJ = "model.layers.0.self_attn.q_proj.weight"
ATTENTION = ["q_proj", "k_proj", "v_proj"]


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def command(tmp_path, output):
    def save(arrays, scheme=None, **config):
        options = ("--quantize", scheme) if scheme else ()
        return "convert", save_model(tmp_path / "model", arrays, **config), output, *options

    return save


def unwrapped(message):
    return " ".join(message.split())


def test_an_unknown_scheme_is_refused_with_all_the_known_ones(command):
    message = refusal(*command(llama(), "w3a16"))
    assert "unknown scheme 'w3a16'" in message
    assert all(scheme in message for scheme in SCHEMES)


def test_mistrals_own_names_are_refused_although_a_config_lies_beside_them(command):
    arrays = {"layers.0.attention.wq.weight": weights(8, 128), "layers.0.feed_forward.w2.weight": weights(16, 128)}
    assert "Mistral's own names" in refusal(*command(arrays, "fp8", model_type="mistral"))


def test_a_speculative_heads_experts_stay_as_they_are(command, output):
    head = {"mtp.layers.0.mlp.experts.0.down_proj.weight": weights(8, 128, seed=99)}
    succeed(*command(llama(experts=2) | head, "w4a16"))
    assert tensors_in(output) == described(expected_tensors("w4a16", llama(experts=2)) | head)


def test_a_group_size_needs_a_scheme(command, output):
    follow("--quantize", *command(llama()), "--group-size", 64)
    assert tensors_in(output) == described(expected_tensors("w4a16", llama(), group_size=64))


@pytest.mark.parametrize("scheme", ["fp8_dynamic", "nvfp4a16"])
def test_a_group_size_is_refused_where_the_scheme_fixes_it(command, scheme):
    assert "Leave out --group-size" in refusal(*command(llama(), scheme), "--group-size", 64)


def test_a_group_must_fill_whole_words(command, output):
    follow("--group-size", *command(llama(), "w4a16"), "--group-size", 4)
    assert tensors_in(output) == described(expected_tensors("w4a16", llama()))


@pytest.mark.parametrize(
    ("scheme", "hidden", "instead", "group_size"),
    [
        ("w4a16", 192, None, 64),
        ("w4a16_asym", 96, None, 32),
        ("w8a16", 100, "fp8_dynamic", None),
        ("fp8_block", 192, "fp8_dynamic", None),
        ("fp8_deepseek", 192, "fp8_dynamic", None),
        ("mxfp4a16", 48, "w4a16", 16),
        ("nvfp4a16", 100, "fp8_dynamic", None),
    ],
)
def test_a_width_that_does_not_fit_is_refused_with_what_would(command, output, scheme, hidden, instead, group_size):
    arguments = command(arrays := llama(hidden=hidden), scheme)
    message = refusal(*arguments)
    assert f"its rows have {hidden} values" in unwrapped(message)
    flags = [flag for flag, value in (("--quantize", instead), ("--group-size", group_size)) if value]
    succeed(*arguments, *(word for flag in flags for word in flags_in(message, flag)), may_warn=group_size == 16)
    assert tensors_in(output) == described(expected_tensors(instead or scheme, arrays, group_size=group_size))


def test_keeping_part_of_a_fused_set_is_refused(command, output):
    follow("--keep", *command(arrays := llama(blocks=3), "nvfp4a16"), "--keep", "*.k_proj.weight")
    assert tensors_in(output) == described(expected_tensors("nvfp4a16", arrays, ATTENTION))


def test_the_advice_keeps_no_more_than_the_set(command, output):
    follow("--keep", *command(arrays := llama(blocks=3), "w4a16"), "--keep", "*.1.mlp.up_proj.weight")
    assert tensors_in(output) == described(expected_tensors("w4a16", arrays, ["1.mlp.up", "1.mlp.gate"]))


def test_keeping_some_of_a_layers_experts_is_refused(command, output):
    follow("--keep", *command(arrays := llama(experts=12, blocks=2), "fp8"), "--keep", "*.1.mlp.experts.7.*")
    assert tensors_in(output) == described(expected_tensors("fp8_dynamic", arrays, ["1.mlp.experts"]))


def test_keeping_one_of_two_stacks_is_refused(command, output):
    arrays = stacked(llama(experts=2), 2)
    follow("--keep", *command(arrays, "w4a16", model_type="qwen3_moe"), "--keep", "*.experts.down_proj")
    assert tensors_in(output) == described(expected_tensors("w4a16", arrays))


@pytest.mark.parametrize(("model_type", "is_transposed"), [("gpt_oss", False), ("qwen3_moe", True)])
def test_stacked_experts_in_an_unknown_layout_are_refused_by_name(command, output, model_type, is_transposed):
    arrays = stacked(llama(experts=2), 2)
    if is_transposed:
        arrays = {name: array.swapaxes(1, 2) if array.ndim == 3 else array for name, array in arrays.items()}
    arguments = command(arrays, "fp8", model_type=model_type)
    assert f"stacked experts in the layout of '{model_type}'" in unwrapped(refusal(*arguments))
    follow("--keep", *arguments)
    assert tensors_in(output) == described(expected_tensors("fp8_dynamic", arrays))


@pytest.mark.parametrize(
    ("scheme", "instead"),
    {"fp8_block": "fp8_deepseek", "w8a8": "fp8_dynamic", "w4a16_asym": "w4a16", "nvfp4a16": "w4a16"}.items(),
)
def test_a_scheme_from_which_transformers_cannot_restore_experts_is_refused(command, output, scheme, instead):
    assert scheme not in SCHEMES_FOR_EXPERTS
    follow("--quantize", *command(arrays := llama(experts=2), scheme))
    assert tensors_in(output) == described(expected_tensors(instead, arrays))


def test_dense_experts_beside_packed_layers_are_refused(command, output):
    follow("--quantize", *command(arrays := llama(experts=2), "w4a16"), "--keep", "*.experts.*")
    assert tensors_in(output) == described(expected_tensors("fp8_dynamic", arrays, ["experts"]))


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (-np.inf, "infinite"), (40_000, "near the limit")])
@pytest.mark.parametrize("scheme", ["fp8_block", "w4a16_asym", "nvfp4a16"])
def test_weights_that_are_not_finite_are_refused(command, output, scheme, value, cause):
    arrays = llama(np.float16)
    arrays[Q_PROJ][100, 7] = arrays["model.layers.0.mlp.down_proj.weight"][0, 0] = value
    arguments = command(arrays, scheme)
    assert cause in unwrapped(refusal(*arguments))
    assert not output.exists()
    follow("--keep", *arguments)
    assert tensors_in(output) == described(expected_tensors(scheme, arrays, [*ATTENTION, "down_proj"]))


def test_an_overflow_in_the_cast_before_is_named_as_that(command):
    arrays = llama(np.float32)
    arrays[Q_PROJ][0, 0] = 1e6
    assert "1 value would overflow F16" in unwrapped(refusal(*command(arrays, "w4a16"), "--dtype", "f16"))


def test_a_source_without_a_config_is_refused(tmp_path, output):
    source = save_safetensors(tmp_path / "trained.safetensors", llama())
    follow(
        "--files-from", "convert", source, output, "--quantize", "w8a8", value=save_model(tmp_path / "base", llama())
    )
    assert tensors_in(output) == described(expected_tensors("w8a8", llama()))


def test_a_config_that_is_not_for_transformers_is_refused(command):
    assert "names no model_type" in unwrapped(refusal(*command(llama(), "fp8", model_type=None)))


def test_a_model_whose_layers_a_loader_rearranges_is_refused_by_name(command):
    message = refusal(*command(llama(), "fp8", model_type="llava", text_config={"model_type": "zamba2"}))
    assert "the layers of 'zamba2' models" in unwrapped(message)


@pytest.mark.parametrize("scheme", ["w8a16", "mxfp4a16"])
def test_a_type_that_transformers_cannot_load_packed_is_refused(command, output, scheme):
    follow("--quantize", *command(llama(), scheme, model_type="falcon"))
    assert tensors_in(output) == described(expected_tensors("fp8_dynamic", llama()))


def test_a_single_file_as_the_destination_is_refused(tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match="one file can't hold"):
        weightcast.convert(save_model(tmp_path / "model", llama()), tmp_path / "out.safetensors", quantize="fp8")


def test_a_scheme_that_would_quantize_nothing_is_refused(command):
    arrays = {"wte.weight": weights(16, 128), "h.0.attn.c_attn.weight": weights(128, 384)}
    message = unwrapped(refusal(*command(arrays, "fp8", model_type="gpt2")))
    assert "would quantize nothing: it has only 1 embedding ('wte'), 1 Conv1D layer" in message


def test_keeping_everything_is_refused(command):
    assert "Keep fewer layers" in refusal(*command(llama(), "fp8"), "--keep", "*")


def test_fp8_deepseek_with_only_ragged_layers_is_refused(command, output):
    follow("--quantize", *command(arrays := {"layers.0.o_proj.weight": weights(130, 128)}, "fp8_deepseek"))
    assert tensors_in(output) == described(expected_tensors("fp8_dynamic", arrays))


@pytest.mark.parametrize("first", ["fp8_dynamic", "w4a16"])
def test_a_quantized_source_is_refused(tmp_path, output, first):
    weightcast.convert(save_model(tmp_path / "model", llama()), tmp_path / "first", quantize=first)
    weightcast.convert(tmp_path / "first", tmp_path / "dense", dequantize=True)
    weightcast.convert(tmp_path / "dense", tmp_path / "second", quantize="w8a16")
    follow("--dequantize", "convert", tmp_path / "first", output, "--quantize", "w8a16")
    assert tensors_in(output) == tensors_in(tmp_path / "second")


def test_unscaled_fp8_weights_are_refused(command, output):
    arrays = llama(E4M3)
    follow("--dtype", *command(arrays, "w8a16", dtype="bfloat16"))
    widened = {name: array.astype("bfloat16") for name, array in arrays.items()}
    assert tensors_in(output) == described(expected_tensors("w8a16", widened))


def test_a_tensor_in_the_way_of_a_scale_is_refused(command, output):
    follow("--exclude", *command(llama() | {f"{Q_PROJ}_shape": np.array([1, 2])}, "w4a16"))
    assert tensors_in(output) == described(expected_tensors("w4a16", llama()))
