"""gpt-oss keeps its own MXFP4 layout through a merge, and --quantize mxfp4a16 gives that layout."""

import numpy as np
import pytest

import weightcast
from support import GOLDEN, contents, normal
from support.adapters import RANK, config_in, save_adapter, save_model
from support.gpt_oss import EXPERTS, GPT_OSS, LEVELS, decoded, published
from support.language_models import HIDDEN, arrays_in, edit_config, save_language_model
from support.remedies import follow, refusal, succeed, warning

STACK = f"{EXPERTS}.gate_up_proj"
PARTS = f"{STACK}_blocks", f"{STACK}_scales"
WAYS = [{}, {"quantize": "mxfp4a16"}, {"dequantize": True, "quantize": "mxfp4a16"}]


@pytest.fixture
def source(tmp_path):
    return save_language_model(tmp_path / "source", published(), **GPT_OSS, dtype="float32")


@pytest.fixture
def dense(source, tmp_path):
    weightcast.convert(source, tmp_path / "dense", dequantize=True)
    return tmp_path / "dense"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


def expert_adapter(folder, size=1.0):
    """Of three experts it changes only the second, and returns that one's update, as [outputs, inputs]."""
    a, b = normal(3, HIDDEN, seed=1), np.float32([0, size, 0]) * normal(2 * HIDDEN, 3, seed=2)
    factors = {f"{EXPERTS}.lora_{name}.weight": each for name, each in (("A", a), ("B", b))}
    settings = {"r": 1, "lora_alpha": 1, "target_modules": [], "target_parameters": ["1.mlp.experts.gate_up_proj"]}
    return save_adapter(folder, factors, **settings), np.outer(b[:, 1], a[1])


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("options", WAYS)
def test_only_the_expert_that_the_adapter_touches_changes(options, source, output, tmp_path):
    adapter, update = expert_adapter(tmp_path / "adapter", 8)
    weightcast.convert(source, output, adapter=adapter, strict=True, **options)
    before, after = published(), arrays_in(output)
    assert after.keys() == before.keys()
    assert {name for name in before if before[name].tobytes() != after[name].tobytes()} == set(PARTS)
    assert [np.array_equal(before[name][::2], after[name][::2]) for name in PARTS] == [True, True]
    assert relative_error(decoded(after, STACK)[1], decoded(before, STACK)[1] + update) < 0.13
    assert config_in(output)["quantization_config"]["quant_method"] == "mxfp4"
    succeed("diff", source, output, "--adapter", adapter, *["--dequantize", "--quantize=mxfp4a16"][2 - len(options) :])
    assert not weightcast.diff(source, output, adapter=expert_adapter(tmp_path / "other", 7)[0], **options).equal


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_bytes_depend_on_neither_kernel_nor_chunks(dtype, source, output, tmp_path, monkeypatch):
    adapter, _ = expert_adapter(tmp_path / "adapter")
    weightcast.convert(edit_config(source, dtype=dtype), output, adapter=adapter)
    monkeypatch.setenv("WEIGHTCAST_KERNEL", "portable")
    weightcast.convert(source, tmp_path / "again", adapter=adapter, chunk_bytes=4096, threads=2)
    assert contents(output) == contents(tmp_path / "again")
    assert [np.array_equal(published()[name][::2], arrays_in(output)[name][::2]) for name in PARTS] == [True, True]


def test_an_adapter_of_the_attention_leaves_every_expert_alone(source, output, tmp_path):
    module = "model.layers.0.self_attn.q_proj"
    factors = {f"{module}.lora_A.weight": normal(RANK, HIDDEN), f"{module}.lora_B.weight": normal(HIDDEN, RANK)}
    adapter = save_adapter(tmp_path / "adapter", factors)
    weightcast.convert(source, output, adapter=adapter, strict=True)
    assert {name for name, _ in contents(output).items() ^ contents(source).items()} == {f"{module}.weight"}
    assert config_in(output) == config_in(source)


def test_an_update_that_the_rounding_erases_is_warned_of(source, output, tmp_path):
    adapter, update = expert_adapter(tmp_path / "adapter", 1e-3)
    assert "rounding to MXFP4 erases" in warning("convert", source, output, "--adapter", adapter)
    succeed("convert", source, output, "--adapter", adapter, "--dequantize", "--overwrite")
    assert relative_error(arrays_in(output)[STACK][1].T - decoded(published(), STACK)[1], update) < 0.01


@pytest.mark.parametrize(
    "options", [[], ["--runtime", "mlx"], ["--runtime", "mlx", "--dequantize", "--quantize", "mxfp4"]]
)
@pytest.mark.parametrize("size", [1e-6, 1e-3])
def test_so_is_one_that_16_bits_erase_and_one_that_goes_to_mlx(size, options, source, output, tmp_path):
    edit_config(source, dtype="bfloat16")
    adapter, _ = expert_adapter(tmp_path / "adapter", size)
    assert "rounding to MXFP4 erases" in warning("convert", source, output, "--adapter", adapter, *options)


def test_the_codes_go_to_mlx_as_they_are(source, output):
    weightcast.convert(source, output, runtime="mlx")
    written, (codes, scales) = arrays_in(output), (published()[name] for name in PARTS)
    for first, name in enumerate(("gate_proj", "up_proj")):
        assert written[f"{EXPERTS}.{name}.weight"].tobytes() == codes[:, first::2].tobytes()
        assert np.array_equal(written[f"{EXPERTS}.{name}.scales"], scales[:, first::2])
    assert config_in(output)["quantization"] == {"group_size": 32, "bits": 4, "mode": "mxfp4"}


def test_a_dense_model_gets_the_published_layout(dense, output):
    weightcast.convert(dense, output, quantize="mxfp4a16", strict=True)
    assert arrays_in(output).keys() == published().keys()
    for name in (STACK, f"{EXPERTS}.down_proj"):
        assert np.array_equal(decoded(arrays_in(output), name), decoded(published(), name))
    assert config_in(output)["quantization_config"]["quant_method"] == "mxfp4"
    succeed("diff", dense, output, "--quantize", "mxfp4a16")


def test_the_experts_are_kept_all_or_not_at_all(dense, output):
    arguments = "convert", dense, output, "--quantize", "mxfp4a16", "--keep", STACK
    assert "all or none" in refusal(*arguments)
    follow("--keep", *arguments)
    assert config_in(output)["quantization_config"]["quant_method"] == "compressed-tensors"


def test_the_remedy_for_a_nan_keeps_all_experts(dense, output, tmp_path):
    arrays = arrays_in(dense)
    arrays[STACK][0, 0, 0] = np.nan
    spoiled = save_language_model(tmp_path / "spoiled", arrays, **config_in(dense))
    follow("--keep", "convert", spoiled, output, "--quantize", "mxfp4a16")
    assert np.isnan(arrays_in(output)[STACK][0, 0, 0])


def test_the_frozen_folder_opens_and_is_what_we_write(output, tmp_path):
    values, frozen = np.resize(LEVELS, (2, 8, 32)) / 4, GOLDEN / "frozen" / "gpt_oss-mxfp4"
    source = save_model(tmp_path / "stack", {STACK: values.swapaxes(1, 2).copy()}, model_type="gpt_oss")
    weightcast.convert(source, output, quantize="mxfp4a16", allow_partial=True)
    assert (contents(output), config_in(output)) == (contents(frozen), config_in(frozen))
    weightcast.convert(frozen, tmp_path / "dense", dequantize=True, allow_partial=True)
    assert np.array_equal(arrays_in(tmp_path / "dense")[STACK].swapaxes(1, 2), values)
