"""--quantize for MLX: the tensors, config and report that it writes, alone and with other options."""

import subprocess
import sys

import numpy as np
import pytest

import weightcast
from support import GOLDEN, expected_hashes, hashes
from support.adapters import arrays_in, config_in, save_model
from support.clusters import Inline, files_of
from support.language_models import CONFIG, MIXTRAL, save_language_model, stored_weights, weights
from support.mlx_codes import affine_values
from support.quantizing import BF16
from support.remedies import flags_in, follow, refusal, succeed, warning

FROZEN = GOLDEN / "frozen" / "mlx-quantized"
SCHEMES = ("3bit", "4bit", "5bit", "6bit", "8bit", "mxfp4")
SMALLEST = CONFIG | {"vocab_size": 8, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SMALLEST |= {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
QWEN = {"model_type": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
EXPERTS = MIXTRAL | {"num_local_experts": 4, "num_hidden_layers": 1}
FOUR_BITS = "--runtime", "mlx", "--quantize", "4bit"
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def model(tmp_path):
    return save_language_model(tmp_path / "model")


def restored(arrays, module, bits):
    return affine_values(*(arrays[f"{module}.{part}"] for part in ("weight", "scales", "biases")), bits).ravel()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_frozen_folders_are_still_written_and_still_open(tmp_path, output, scheme):
    source = save_model(tmp_path / "source", stored_weights(SMALLEST, BF16), **SMALLEST)
    weightcast.convert(source, output, runtime="mlx", quantize=scheme, group_size=32)
    assert hashes(output) == hashes(FROZEN / scheme)
    weightcast.convert(FROZEN / scheme, tmp_path / "dense", dequantize=True)
    assert hashes(tmp_path / "dense") == expected_hashes(FROZEN)[FROZEN / f"{scheme} dequantised"]


def test_every_matrix_is_quantized_and_its_error_reported(model, output):
    report = weightcast.convert(model, output, runtime="mlx", quantize="5BIT")
    errors = {each.name: each.relative_error for each in report.tensors if each.relative_error}
    matrices = {name: array.astype(np.float64).ravel() for name, array in weights().items() if array.ndim == 2}
    assert errors.keys() == matrices.keys()
    for name, array in matrices.items():
        error = np.linalg.norm(restored(arrays_in(output), name.removesuffix(".weight"), 5) - array)
        assert errors[name] == pytest.approx(error / np.linalg.norm(array), rel=1e-4)
    config = config_in(output)
    assert config["quantization"] == config["quantization_config"] == {"group_size": 64, "bits": 5, "mode": "affine"}


def test_experts_are_stacked_and_a_router_gets_eight_bits(tmp_path, output):
    source = save_model(tmp_path / "model", arrays := stored_weights(CONFIG | QWEN), **CONFIG | QWEN)
    report = weightcast.convert(source, output, runtime="mlx", quantize="4bit", group_size=32)
    written, mlp = arrays_in(output), "model.layers.1.mlp"
    assert written[f"{mlp}.switch_mlp.up_proj.scales"].shape == (3, 64, 2)
    experts = np.stack([arrays[f"{mlp}.experts.{number}.up_proj.weight"] for number in range(3)]).ravel()
    assert np.linalg.norm(restored(written, f"{mlp}.switch_mlp.up_proj", 4) - experts) < 0.09 * np.linalg.norm(experts)
    assert config_in(output)["quantization"][f"{mlp}.gate"] == {"group_size": 64, "bits": 8, "mode": "affine"}
    assert {each.quantized for each in report.tensors if each.name.startswith(f"{mlp}.gate.")} == {"8bit"}


@pytest.mark.parametrize("scheme", ["4bit", "6bit"])
def test_threads_chunks_and_shards_change_nothing(tmp_path, scheme):
    source, options = save_language_model(tmp_path / "model", **EXPERTS), {"runtime": "mlx", "quantize": scheme}
    weightcast.convert(source, tmp_path / "one", threads=1, **options)
    weightcast.convert(source, tmp_path / "many", threads=3, chunk_bytes=8192, max_shard_size=100_000, **options)
    assert hashes(tmp_path / "many") == hashes(tmp_path / "one")


def test_diff_proves_the_conversion_and_finds_another(model, output):
    succeed("convert", model, output, *FOUR_BITS)
    assert weightcast.diff(model, output, runtime="mlx", quantize="4bit").equal
    other = save_language_model(
        model.with_name("other"), weights() | {f"{DOWN}.weight": weights()[f"{DOWN}.weight"][::-1]}
    )
    assert not weightcast.diff(other, output, runtime="mlx", quantize="4bit").equal


def test_keep_leaves_a_whole_stack_dense(tmp_path, output):
    source = save_language_model(tmp_path / "model", **EXPERTS)
    succeed(
        "convert", source, output, *FOUR_BITS, "--keep", "*.0.block_sparse_moe.experts.3.w2.*", "--keep", "lm_head.*"
    )
    dense = [
        name
        for name, array in arrays_in(output).items()
        if name.endswith("weight") and array.ndim > 1 and array.dtype == BF16
    ]
    assert sorted(dense) == ["lm_head.weight", "model.layers.0.block_sparse_moe.switch_mlp.down_proj.weight"]


def test_rows_that_a_smaller_group_would_fit_are_a_warning(tmp_path, output):
    command = "convert", save_language_model(tmp_path / "model", intermediate_size=96), output, *FOUR_BITS
    flags = flags_in(warning(*command), "--group-size")
    assert f"{DOWN}.scales" not in arrays_in(output)
    succeed(*command, *flags, "--overwrite")
    assert f"{DOWN}.scales" in arrays_in(output)


def test_a_group_that_fits_no_row_is_refused(tmp_path, output):
    source = save_language_model(tmp_path / "model", intermediate_size=64)
    assert "would quantize nothing" in refusal("convert", source, output, *FOUR_BITS, "--group-size", "128")
    follow("--group-size", "convert", source, output, *FOUR_BITS, "--group-size", "128")


@pytest.mark.parametrize(
    ("scheme", "size", "cause"), [("4bit", 16, "can't run groups of 16"), ("mxfp4", 64, "no group size")]
)
def test_a_group_that_mlx_lacks_is_refused(model, output, scheme, size, cause):
    with pytest.raises(weightcast.OptionError, match=cause):
        weightcast.convert(model, output, runtime="mlx", quantize=scheme, group_size=size)


@pytest.mark.parametrize("scheme", ["4bit", "8bit", "mxfp4"])
@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN or infinite"), (60000, "so near the limit")])
def test_weights_that_cannot_be_quantized_are_refused(tmp_path, output, scheme, value, cause):
    arrays = weights(np.float16)
    arrays[f"{DOWN}.weight"][3, 5] = value
    command = (
        "convert",
        save_language_model(tmp_path / "model", arrays),
        output,
        "--runtime",
        "mlx",
        "--quantize",
        scheme,
    )
    assert cause in refusal(*command)
    follow("--keep", *command)


def test_a_quantized_source_needs_dequantize(model, tmp_path, output):
    succeed("convert", model, source := tmp_path / "eight", "--runtime", "mlx", "--quantize", "8bit")
    follow("--dequantize", "convert", source, output, *FOUR_BITS)
    assert config_in(output)["quantization"]["bits"] == 4


def test_a_scheme_of_mlx_implies_its_runtime(model, output, tmp_path):
    succeed("convert", model, output, "--quantize", "4bit")
    assert config_in(output)["quantization"]["bits"] == 4
    succeed("diff", model, output, "--quantize", "4bit")
    job = {"source": model, "destination": tmp_path / "{quantize}", "quantize": ["fp8", "4bit"]}
    assert weightcast.batch([job], Inline()).converted == 2
    assert files_of(tmp_path / "4bit") == files_of(output)


def test_a_scheme_of_mlx_names_its_runtime_to_another(model, output):
    assert "--runtime mlx" in refusal("convert", model, output, "--quantize", "4bit", "--runtime", "vllm")


@pytest.mark.skipif(len(weightcast.DTypeConverter.kernels()) == 1, reason="the C kernels are not built")
def test_four_bits_need_no_numpy(model, output, monkeypatch):
    monkeypatch.delenv("WEIGHTCAST_KERNEL", raising=False)
    code = "import sys, weightcast as w; w.convert(*sys.argv[1:], runtime='mlx', quantize='4bit')\n"
    code += "print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, model, output], text=True) == "False\n"
