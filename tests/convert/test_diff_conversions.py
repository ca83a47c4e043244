"""`diff` with the options of `convert` proves a conversion, and with --dequantize shows what quantizing cost."""

import json
import math
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import GOLDEN, flip_bit, normal
from support import gguf_files as gg
from support import torch_files as pt
from support.adapters import arrays_in, lora, save_adapter
from support.language_models import HIDDEN, decoded_arrays_in, edit_config, save_language_model, weights
from support.plain_files import save_safetensors
from support.remedies import attempt, flags_in, refusal, succeed, warning

BF16 = ml_dtypes.bfloat16
QUERY = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    save_language_model(folder / "model")
    save_language_model(folder / "later", {name: array * 2 for name, array in weights().items()})
    save_adapter(folder / "lora", lora(QUERY, HIDDEN, HIDDEN)[0])
    weightcast.convert(folder / "model", folder / "fp8", quantize="fp8_dynamic")
    weightcast.convert(folder / "model", folder / "q8.gguf", quantize="q8_0")
    return folder


@pytest.fixture
def here(inputs, monkeypatch):
    monkeypatch.chdir(inputs)


def stored_bytes(path):
    """The file that holds the weights, and where each tensor begins in it."""
    file = path / "model.safetensors" if path.is_dir() else path
    with weightcast.open(file) as checkpoint:
        return file, {each.name: each.values.find_storages()[0].find_offset() for each in checkpoint}


def rms_error(reference, other):
    a, b = (np.concatenate([each.astype(np.float64).ravel() for each in side]) for side in (reference, other))
    return pytest.approx(np.linalg.norm(b - a) / np.linalg.norm(a), rel=1e-12)


CONVERSIONS = [
    ("model", "out", {"dtype": "f16", "keep": "*norm*", "cast": "*up_proj*=f32"}),
    ("model", "out.safetensors", {"dtype": "f8_e4m3", "on_overflow": "saturate", "rename": "layers=blocks"}),
    ("model", "out", {"adapter": "lora", "average": "later"}),
    ("model", "out", {"quantize": "fp8_dynamic", "adapter": "lora"}),
    ("model", "out", {"quantize": "w4a16", "group_size": 32, "keep": "*down_proj*"}),
    ("model", "out.gguf", {"dtype": "f16", "adapter": "lora"}),
    ("model", "out.gguf", {"quantize": "q4_k_m", "cast": "*gate*=q8_0"}),
    ("model/model.safetensors", "out.gguf", {"quantize": "q8_0", "files_from": "model"}),
    ("model/model.safetensors", "out.gguf", {"cast": "*proj*=q4_0"}),
    ("fp8", "out", {"dequantize": True, "dtype": "f16"}),
    ("fp8", "out", {"dequantize": True, "quantize": "w4a16", "group_size": 32}),
    ("q8.gguf", "out", {"dequantize": True, "dtype": "bf16"}),
    ("q8.gguf", "out.gguf", {"dequantize": True, "quantize": "q4_0"}),
]


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(("source", "name", "options"), CONVERSIONS, ids=str)
def test_a_conversion_is_proved_and_one_bit_of_any_tensor_is_caught(tmp_path, source, name, options):
    is_bare = source.endswith(".safetensors") and "files_from" not in options
    weightcast.convert(source, out := tmp_path / name, exclude_files="config.json" if is_bare else None, **options)
    report = weightcast.diff(source, out, **options)
    assert (report.equal, report.exact, report.relative_rms_error, report.file_differences) == (True, True, 0, ())
    file, offsets = stored_bytes(out)
    for number, offset in enumerate(offsets.values()):
        flip_bit(file, offset + number, number % 8)
    report = weightcast.diff(source, out, **options)
    assert not report.equal
    assert {each.name for each in report.tensors if each.failing} == set(offsets)


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(
    ("name", "made", "claimed"),
    [
        ("out", {"dtype": "f16"}, {"dtype": "bf16"}),
        ("out", {"dtype": "bf16"}, {"adapter": "lora"}),
        ("out", {"quantize": "w4a16", "group_size": 32}, {"quantize": "w4a16", "group_size": 64}),
        ("out.gguf", {"quantize": "q4_k_s"}, {"quantize": "q4_k_m"}),
    ],
    ids=str,
)
def test_another_conversion_is_a_difference(tmp_path, name, made, claimed):
    weightcast.convert("model", tmp_path / name, **made)
    assert not weightcast.diff("model", tmp_path / name, **claimed)


def test_a_cast_by_another_library_is_proved_where_a_tolerance_fails(tmp_path):
    values = np.append(normal(999), np.float32([1e-7, np.nan]))
    a, b = (save_safetensors(tmp_path / kind, {"w": values.astype(kind)}) for kind in ("float32", "float16"))
    assert not weightcast.diff(a, b, rtol=0.004)
    assert "bit for bit what converting A gives" in succeed("diff", a, b, "--dtype", "f16")


def test_a_proof_counts_types_and_signs_of_zero_unless_a_tolerance_is_given(tmp_path):
    a = save_safetensors(tmp_path / "a", {"w": np.float32([1, 0, 2])})
    signed = save_safetensors(tmp_path / "b", {"w": np.array([1, -0.0, 2], BF16)})
    [found] = weightcast.diff(a, signed, dtype="bf16").tensors
    assert (found.failing, found.max_abs_error, found.max_abs_index) == (1, 0, (1,))
    result = attempt("diff", a, a, "--dtype", "bf16")
    assert result.exit_code == 1
    assert "1 tensor should be BF16, and B has F32" in result.stdout
    assert weightcast.diff(a, signed, dtype="bf16", atol=0)
    assert weightcast.diff(a, a, dtype="bf16", atol=0)


def test_a_proof_counts_bits_of_a_block_that_change_no_value(tmp_path):
    a = save_safetensors(tmp_path / "a", {"w": np.zeros((2, 32), np.float32)})
    weightcast.convert(a, b := tmp_path / "b.gguf", cast="w=q8_0")
    flip_bit(b, stored_bytes(b)[1]["w"] + 34 + 5)
    assert weightcast.diff(a, b)
    [found] = weightcast.diff(a, b, cast="w=q8_0").tensors
    assert (found.failing, found.max_abs_index) == (1, (1, 0))


def test_an_overflow_is_refused_as_in_a_conversion(tmp_path):
    (tmp_path / "a/unet").mkdir(parents=True)
    save_safetensors(tmp_path / "a/unet/model.safetensors", {"w": np.float32([1e6])})
    weightcast.convert(a := tmp_path / "a", b := tmp_path / "b", dtype="f16", on_overflow="saturate")
    message = refusal("diff", a, b, "--dtype", "f16")
    assert "1 value would overflow F16" in message
    assert "saturated" in warning("diff", a, b, "--dtype", "f16", *flags_in(message, "--on-overflow"))


def test_ties_that_were_left_out_are_proved(tmp_path):
    weightcast.convert(GOLDEN / "model.pt", out := tmp_path / "out.safetensors", dtype="f16", tied="first")
    report = weightcast.diff(GOLDEN / "model.pt", out, dtype="f16")
    assert (report.equal, len(report.tensors)) == (True, 10)


@pytest.mark.usefixtures("here")
def test_blocks_need_b_to_be_gguf():
    assert "B is not GGUF" in refusal("diff", "model", "fp8", "--quantize", "q8_0")


@pytest.mark.usefixtures("here")
def test_a_folder_equals_its_gguf_either_way_round_and_with_or_without_its_config(tmp_path):
    weightcast.convert("model", out := tmp_path / "out.gguf")
    assert "blk.0.attn_q.weight" in {each.name for each in weightcast.diff("model", out).tensors}
    assert weightcast.diff("model", out, files=True)
    assert weightcast.diff(out, "model")
    assert 0 < weightcast.diff("q8.gguf", "model").relative_rms_error < 0.01
    weightcast.convert("model", bare := tmp_path / "bare.gguf", dtype="f16", exclude_files="*config.json")
    assert weightcast.diff("model", bare, dtype="f16")


@pytest.mark.usefixtures("here")
def test_a_proof_covers_the_scheme_and_the_settings_inside_gguf(tmp_path):
    weightcast.convert("model", out := tmp_path / "out", quantize="fp8_dynamic")
    edit_config(out, quantization_config=None)
    [found] = weightcast.diff("model", out, quantize="fp8_dynamic").file_differences
    assert found.keys == ("quantization_config",)
    weightcast.convert("model", out := tmp_path / "out.gguf", metadata="llama.rope.freq_base=7")
    assert "'metadata' differs in 'llama.rope.freq_base'" in warning("diff", "model", out)
    assert not weightcast.diff("model", out, files=True)


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize("source", ["model", "q8.gguf"])
@pytest.mark.parametrize(
    "edit", ["llama.rope.freq_base=7", "tokenizer.ggml.eos_token_id=9", "tokenizer.chat_template=x"]
)
def test_a_proof_counts_the_keys_of_gguf_and_takes_the_option_that_set_them(tmp_path, source, edit):
    options = {"quantize": "q8_0", "dequantize": source != "model"}
    weightcast.convert(source, out := tmp_path / "out.gguf", metadata=[edit, "general.author=me"], **options)
    report = weightcast.diff(source, out, **options)
    assert (report.equal, report.file_differences[0].keys) == (False, (edit.partition("=")[0],))
    assert weightcast.diff(source, out, metadata=edit, **options)


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(
    ("made", "part"),
    [({"dtype": "f16", "keep": "*norm*"}, "*norm*"), ({"quantize": "fp8_dynamic"}, "*layers.0.mlp*")],
    ids=str,
)
def test_a_part_of_a_conversion_can_be_proved(tmp_path, made, part):
    weightcast.convert("model", out := tmp_path / "out", **made)
    assert weightcast.diff("model", out, include=part, ignore_extra=True, **made)
    edit_config(out, rope_theta=5.0)
    assert not weightcast.diff("model", out, include=part, ignore_extra=True, **made)


@pytest.mark.usefixtures("here")
def test_dequantize_shows_what_gguf_cost(tmp_path):
    made = weightcast.convert("model", out := tmp_path / "q4.gguf", quantize="q4_k_m")
    weightcast.convert("model", plain := tmp_path / "plain.gguf", dtype="f32")
    before, after = decoded_arrays_in(plain), decoded_arrays_in(out)
    report = weightcast.diff("model", out, dequantize=True)
    found = {each.name: each.relative_rms_error for each in report.tensors}
    assert found == {name: rms_error([before[name]], [after[name]]) for name in before}
    assert found == {each.name: pytest.approx(each.relative_error or 0, rel=1e-4) for each in made.tensors}
    assert report.relative_rms_error == rms_error(before.values(), map(after.get, before))
    assert report.warnings == ()
    printed = attempt("diff", "model", out, "--dequantize", "--unfold").stdout
    assert f"RMS error of all floats: {100 * report.relative_rms_error:.3g}%" in printed
    assert all(name in printed for name, error in found.items() if error)


@pytest.mark.usefixtures("here")
def test_dequantize_applies_to_both_sides(inputs, tmp_path):
    weightcast.convert("fp8", dense := tmp_path / "dense", dequantize=True)
    before, after = weights(), arrays_in(dense)
    report = weightcast.diff("model", "fp8", dequantize=True)
    assert report.relative_rms_error == rms_error(before.values(), map(after.get, before))
    assert report.warnings == ()
    assert weightcast.diff("fp8", dense, dequantize=True, files=True)
    assert weightcast.diff(dense, "fp8", dequantize=True, files=True)
    # B is still quantized, so its values agree although no such conversion made it.
    report = weightcast.diff("fp8", "fp8", dequantize=True, keep="*")
    assert (report.equal, report.exact) == (False, False)
    result = attempt("diff", "fp8", "fp8", "--dequantize", "--keep", "*")
    assert "compared; B is quantized." in result.stdout
    assert "add --atol 0" in result.stderr
    succeed("diff", "fp8", "fp8", "--dequantize", "--keep", "*", "--atol", "0")
    report = weightcast.diff("model", "fp8", dequantize=True, quantize="fp8_dynamic", atol=0)
    assert (report.equal, report.exact, report.warnings) == (True, False, ())
    assert not weightcast.diff("model", dense, dequantize=True, quantize="fp8_dynamic")
    assert "found no quantized weights" in warning("diff", "model", "model", "--dequantize")


@pytest.mark.usefixtures("here")
def test_a_damaged_scale_is_a_difference(tmp_path):
    weightcast.convert("model", out := tmp_path / "out.gguf", quantize="q8_0")
    with out.open("r+b") as file:
        file.seek(stored_bytes(out)[1]["output.weight"])
        file.write(np.float16("inf").tobytes())
    report = weightcast.diff("model", out, dequantize=True)
    assert (report.tensors[0].name, report.relative_rms_error) == ("output.weight", math.inf)


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "gemma2", "query_pre_attn_scalar": 16},
        {"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 1},
        {"tie_word_embeddings": True},
    ],
    ids=str,
)
def test_shifted_norms_stacked_experts_and_a_tied_head_are_proved(tmp_path, changes):
    source = save_language_model(tmp_path / "model", **changes)
    weightcast.convert(source, out := tmp_path / "out.gguf", quantize="q5_k_m", max_shard_size="100kB")
    assert weightcast.diff(source, min(tmp_path.glob(f"{out.stem}*")), quantize="q5_k_m", files=True)


def test_a_proof_expects_the_context_that_a_sliding_window_leaves(tmp_path):
    source = save_language_model(tmp_path / "model", model_type="mistral", sliding_window=8)
    for edit in (None, "llama.context_length=16"):
        weightcast.convert(source, out := tmp_path / "out.gguf", dtype="f16", metadata=edit, overwrite=True)
        assert weightcast.diff(source, out, dtype="f16", metadata=edit)
    assert weightcast.diff(source, out, dtype="f16").file_differences[0].keys == ("llama.context_length",)


def test_equal_blocks_count_towards_the_overall_error(tmp_path):
    blocks, values = gg.random_tensor("Q8_0"), normal(4, 32)
    a, b = (gg.save(tmp_path / f"{n}.gguf", {"q": blocks, "w": gg.plain(values * n)}) for n in (1, 2))
    decoded = decoded_arrays_in(a)["q"]
    assert weightcast.diff(a, b).relative_rms_error == rms_error([decoded, values], [decoded, values * 2])


@pytest.mark.parametrize(
    ("a", "b", "error"),
    [
        (np.float32([3, 4, np.nan, np.inf]), np.float32([3, 5, np.nan, np.inf]), 0.2),
        (np.int64([3, 4]), np.int64([3, 5]), 0.2),
        (np.complex64([3 + 4j]), np.complex64([3 + 5j]), 0.2),
        (np.float32([1, 2]), np.float32([1, np.nan]), math.inf),
        (np.float32([0, 0]), np.float32([0, 1]), math.inf),
        (np.float32([]), np.float16([]), 0),
        (np.float64([1e200]), np.float64([2e200]), None),
        (np.float64([1e-200]), np.float64([2e-200]), None),
    ],
)
def test_the_rms_error_of_unusual_tensors(tmp_path, a, b, error):
    sides = [save_safetensors(tmp_path / name, {"w": values}) for name, values in (("a", a), ("b", b))]
    assert weightcast.diff(*sides).tensors[0].relative_rms_error == error
    assert attempt("diff", *sides).exit_code == (error != 0)


def test_no_result_depends_on_threads_chunks_or_the_kernel(tmp_path, monkeypatch):
    stored = normal(700, 500)
    a = pt.save(tmp_path / "a.pt", {"w": pt.view(pt.Storage(stored.reshape(-1)), 0, (500, 700), (1, 500))})
    weightcast.convert(a, b := tmp_path / "b.zt", dtype="bf16", compress="zstd")
    documents = set()
    for kernel in weightcast.DTypeConverter.kernels():
        monkeypatch.setenv("WEIGHTCAST_KERNEL", kernel)
        for tuning in ({"threads": 1}, {"threads": 3, "chunk_bytes": 999}, {"threads": 2, "chunk_bytes": 200_000}):
            reports = weightcast.diff(a, b, rtol=1e-3, **tuning), weightcast.inspect(a, stats=True, **tuning)
            documents.add(json.dumps([report.to_dict() for report in reports]))
    assert len(documents) == 1
    assert reports[0].relative_rms_error == rms_error([stored], [stored.astype(BF16)])


def test_statistics_of_extreme_and_integer_tensors(tmp_path):
    arrays = {"huge": np.full(99, 1.5e308), "many": np.arange(-5, 200_000), "flags": np.array([True, False, True])}
    report = weightcast.inspect(save_safetensors(tmp_path / "in", arrays), stats=True)
    assert {
        each.name: (each.stats.min, each.stats.max, each.stats.mean, each.stats.zero) for each in report.tensors
    } == {
        "huge": (1.5e308, 1.5e308, 1.5e308, 0),
        "many": (-5, 199_999, pytest.approx(99_997), 1),
        "flags": (0, 1, 2 / 3, 1),
    }


@pytest.mark.skipif("c" not in weightcast.DTypeConverter.kernels(), reason="the portable kernel needs numpy")
def test_the_common_paths_load_no_slow_library(tmp_path):
    a = save_safetensors(tmp_path / "a", {"w": normal(99), "ids": np.arange(512)})
    weightcast.convert(a, b := tmp_path / "b.safetensors", dtype="bf16")
    for arguments in (["diff", a, b, "--dtype", "bf16"], ["diff", a, b, "--rtol", "0.004"], ["inspect", a, "--stats"]):
        command = [sys.executable, "-X", "importtime", "-m", "weightcast", *arguments]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
        assert loaded & {"click", "numpy", "ml_dtypes"} == {"click"}
