"""`diff` says "equal" only of what it has compared, and accepts what `convert` writes."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import GOLDEN, normal
from support import torch_files as pt
from support.plain_files import save_safetensors
from support.remedies import attempt, flags_in, refusal, succeed, warning

W = {"w": normal(4, 4)}
CONFIG = {"dtype": "float32", "rope_theta": 1e4, "text_config": {"dtype": "float32", "eps": 1e-5}}


def folder(path, arrays=W, config=CONFIG):
    path.mkdir(parents=True)
    save_safetensors(path / "model.safetensors", arrays)
    (path / "config.json").write_text(json.dumps(config))
    (path / "tokenizer.model").write_bytes(b"pieces")
    return path


def test_a_report_is_true_only_if_it_is_equal(tmp_path):
    a, b = save_safetensors(tmp_path / "a", W), save_safetensors(tmp_path / "b", {"w": W["w"] + 1})
    assert weightcast.diff(a, a)
    assert not weightcast.diff(a, b)
    assert not weightcast.diff(a, save_safetensors(tmp_path / "c", {"v": W["w"]}), ignore_extra=True)


@pytest.mark.parametrize("options", [(), ("--ignore-extra",)])
def test_comparing_nothing_is_an_error(tmp_path, options):
    source = save_safetensors(tmp_path / "a", W)
    result = attempt("diff", source, source, "--include", "typo", *options)
    assert result.exit_code == 2
    assert "A has no tensor to compare\n  --include 'typo' matches no tensor." in result.stderr


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "4kB"}, {"rename": "head=top"}], ids=str)
def test_tied_first_output_equals_its_source(tmp_path, options):
    weightcast.convert(GOLDEN / "model.pt", tmp_path / "out", tied="first", **options)
    report = weightcast.diff(GOLDEN / "model.pt", tmp_path / "out", rename=options.get("rename"))
    assert report.equal
    assert len(report.tensors) == 10


def test_tied_first_output_may_be_the_reference_and_a_component(tmp_path):
    (tmp_path / "in/unet").mkdir(parents=True)
    pt.save(tmp_path / "in/unet/diffusion_pytorch_model.bin", dict.fromkeys("ab", pt.tensor(normal(2))))
    weightcast.convert(tmp_path / "in", tmp_path / "out", tied="first")
    assert {each.name for each in weightcast.diff(tmp_path / "out", tmp_path / "in").tensors} == {"unet/a", "unet/b"}


def test_a_recorded_tie_is_compared_and_not_trusted(tmp_path):
    a = save_safetensors(tmp_path / "a", {"embed": normal(2), "head": normal(2, seed=1)})
    b = save_safetensors(tmp_path / "b", {"embed": normal(2)}, {"head": "embed", "comment": "embed"})
    report = weightcast.diff(a, b)
    assert [each.name for each in report.tensors if each.failing] == ["head"]
    assert report.extra == ()


def test_one_name_that_is_tied_to_different_tensors_is_a_difference(tmp_path):
    arrays = {"encoder": normal(2), "decoder": normal(2, seed=1)}
    a, b = (save_safetensors(tmp_path / owner, arrays, {"head": owner}) for owner in arrays)
    assert [each.name for each in weightcast.diff(a, b).tensors if each.failing] == ["head"]


@pytest.fixture
def pipelines(tmp_path):
    for name, variants in {"plain": [""], "half": [".fp16"], "both": ["", ".fp16"]}.items():
        for component in ("unet", "vae"):
            (tmp_path / name / component).mkdir(parents=True)
            for variant in variants:
                path = tmp_path / name / component / f"diffusion_pytorch_model{variant}.safetensors"
                save_safetensors(path, {"w": np.ones(2, np.float16 if variant else np.float32)})
    return tmp_path


@pytest.mark.parametrize(
    ("a", "b", "variant", "types"),
    [
        ("plain", "half", None, "F32 F16"),
        ("plain", "half", "fp16", "F32 F16"),
        ("half", "plain", None, "F16 F32"),
        ("half", "half", None, "F16 F16"),
        ("both", "half", None, "F32 F16"),
        ("both", "half", "fp16", "F16 F16"),
        ("both", "both", "fp16", "F16 F32"),
        ("plain", "both", "fp16", "F32 F16"),
    ],
)
def test_each_side_is_read_in_a_variant_that_it_has(pipelines, a, b, variant, types):
    report = weightcast.diff(pipelines / a, pipelines / b, variant=variant, files=True)
    assert report.equal
    assert [f"{each.dtype_a} {each.dtype_b}" for each in report.tensors] == [types] * 2


def test_a_variant_that_neither_side_has_is_refused(pipelines):
    assert "no weights of the variant 'bf16'" in refusal(
        "diff", pipelines / "both", pipelines / "half", "--variant", "bf16"
    )


def test_side_files_warn_and_with_files_they_count(tmp_path):
    a = folder(tmp_path / "a")
    b = folder(tmp_path / "b", config=CONFIG | {"rope_theta": 5e5, "text_config": {"dtype": "float32"}})
    (b / "tokenizer.model").rename(b / "notes.txt")
    message = warning("diff", a, b)
    assert "'config.json' differs in 'rope_theta', 'text_config.eps'" in message
    assert "'tokenizer.model' is missing from B" in message
    assert "'notes.txt' is only in B" in message
    result = attempt("diff", a, b, *flags_in(message, "--files"))
    assert result.exit_code == 1
    assert "rope_theta" in result.stdout
    assert "Different: 1 tensor compared; 3 side files not the same." in result.stdout
    lenient = weightcast.diff(a, b, files=True, ignore_extra=True)
    assert [each.name for each in lenient.file_differences] == ["config.json", "tokenizer.model"]


def test_one_changed_byte_counts_and_the_layout_of_json_does_not(tmp_path):
    a, b = folder(tmp_path / "a"), folder(tmp_path / "b")
    (b / "config.json").write_text(json.dumps(CONFIG, indent=4, sort_keys=True))
    assert weightcast.diff(a, b, files=True)
    (b / "tokenizer.model").write_bytes(b"piecez")
    assert not weightcast.diff(a, b, files=True)


@pytest.mark.parametrize(
    "options",
    [
        {"to": "pytorch"},
        {"max_shard_size": 200},
        {"save_variant": "bf16"},
        {"include_files": ["manifest.json", "wandb"]},
    ],
    ids=str,
)
def test_what_a_conversion_updates_or_leaves_out_is_no_difference(tmp_path, options):
    config = CONFIG | {"transformers_weights": "model.safetensors"}
    source = folder(tmp_path / "in", {"w": np.ones((40, 4), np.float32), "v": np.ones(99, np.float32)}, config)
    (source / "wandb").mkdir()
    for name in ("optimizer.pt", "tf_model.h5", ".env", "wandb/run.log", "MD5SUMS"):
        (source / name).write_bytes(b"left out")
    (source / "manifest.json").write_text(json.dumps({"model.safetensors": "a" * 64}))
    weightcast.convert(source, tmp_path / "out", dtype="bf16", **options)
    assert "The side files agree." in succeed("diff", source, tmp_path / "out", "--files")


SCALED = {"a.weight": np.ones((2, 2), ml_dtypes.float8_e4m3fn), "a.weight_scale": np.float32([1]), "b": normal(2)}
SCHEME = {"quantization_config": {"quant_method": "fp8"}, "_pre_quantization_dtype": "float32"}


def test_a_scheme_may_go_only_with_the_quantized_weights(tmp_path):
    source = folder(tmp_path / "in", SCALED, CONFIG | SCHEME)
    (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    (source / "params.json").write_text('{"dim": 2, "quantization": {"qformat_weight": "fp8_e4m3"}}')
    weightcast.convert(source, tmp_path / "out", dequantize=True)
    assert weightcast.diff(source, tmp_path / "out", exclude="*_scale", files=True)
    lost = weightcast.diff(source, folder(tmp_path / "lost", SCALED), files=True).file_differences
    assert [str(each) for each in lost] == [
        "'config.json' differs in 'quantization_config', '_pre_quantization_dtype'",
        "'hf_quant_config.json' is missing from B",
        "'params.json' is missing from B",
    ]


@pytest.mark.parametrize(("one", "two"), [(True, 1), (64, 64.0), ([{"bias": False}], [{"bias": 0}])])
def test_a_proof_counts_the_types_of_a_config_s_values(tmp_path, one, two):
    a, b = (folder(tmp_path / name, config=CONFIG | {"key": value}) for name, value in (("a", one), ("b", two)))
    assert weightcast.diff(a, b, files=True)
    assert weightcast.diff(a, a, files=True, dtype="f32")
    assert weightcast.diff(a, b, files=True, dtype="f32").file_differences[0].keys == ("key",)


@pytest.mark.parametrize(("key", "missing"), [("head.weight", ("head.weight",)), ("comment", ())])
def test_a_proof_fails_on_a_recorded_tie_that_b_has_lost(tmp_path, key, missing):
    arrays = {"embed.weight": normal(4, 4)}
    a, bare = save_safetensors(tmp_path / "a", arrays, {key: "embed.weight"}), save_safetensors(tmp_path / "b", arrays)
    report = weightcast.diff(a, bare, dtype="f32")
    assert (report.equal, report.missing) == (not missing, missing)
    assert f"neither holds '{key}'" in report.warnings[0]
    for name in ("out.zt", "out.pt"):
        weightcast.convert(a, tmp_path / name, dtype="f16")
        assert weightcast.diff(a, tmp_path / name, dtype="f16")


@pytest.mark.parametrize(
    "name",
    ["tokenizer.model", "generation_config.json", "chat_template.jinja", "1_Pooling/config.json", "modeling_x.py"],
)
@pytest.mark.parametrize("status", ["changed", "missing"])
def test_a_proof_counts_what_a_loader_reads(tmp_path, name, status):
    (folder(a := tmp_path / "a") / "1_Pooling").mkdir()
    (a / name).write_text('{"key": 1}')
    weightcast.convert(a, b := tmp_path / "b", dtype="bf16")
    assert "The side files agree." in succeed("diff", a, b, "--dtype", "bf16")
    if status == "changed":
        (b / name).write_text('{"key": 2}')
    else:
        (b / name).unlink()
    report = weightcast.diff(a, b, dtype="bf16")
    assert not report.equal
    assert [(each.name, each.status, each.counts) for each in report.file_differences] == [(name, status, True)]
    assert weightcast.diff(a, b, rtol=0.01)
    assert weightcast.diff(a, b, dtype="bf16", atol=0)


def test_a_proof_only_warns_of_documents_results_and_added_scripts(tmp_path):
    (folder(a := tmp_path / "a") / "README.md").write_text("A model.")
    weightcast.convert(a, b := tmp_path / "b", dtype="bf16", checksums=True)
    for name in ("README.md", "eval_results.json", "example.py"):
        (b / name).write_text("{}")
    result = attempt("diff", a, b, "--dtype", "bf16")
    assert result.exit_code == 0
    assert "The config and the tokenizer agree." in " ".join(result.stdout.split())
    assert "'README.md' differs" in result.stderr
    assert not weightcast.diff(a, b, dtype="bf16", files=True)


def test_a_proof_needs_the_options_that_chose_the_files(tmp_path):
    a, base = folder(tmp_path / "a"), folder(tmp_path / "base")
    lone = save_safetensors(tmp_path / "lone.safetensors", W)
    for source, flag, value in ((a, "--exclude-files", "tokenizer.*"), (lone, "--files-from", base)):
        succeed("convert", source, out := tmp_path / flag.strip("-"), "--dtype", "bf16", flag, value)
        result = attempt("diff", source, out, "--dtype", "bf16")
        assert result.exit_code == 1
        assert flag in result.stdout
        succeed("diff", source, out, "--dtype", "bf16", flag, value)
    assert not weightcast.diff(a, tmp_path / "files-from", dtype="bf16", exclude_files="tokenizer.*")


def test_a_proof_of_a_lone_file_says_what_it_did_not_compare(tmp_path):
    weightcast.convert(a := folder(tmp_path / "a"), b := tmp_path / "b.zt", dtype="bf16")
    report = weightcast.diff(a, b, dtype="bf16")
    assert (report.equal, report.counts_files) == (True, False)
    assert "side-files-not-compared" in [each.code for each in report.remarks]


def test_an_unreadable_config_stops_only_a_comparison_that_counts_files(tmp_path):
    a = folder(tmp_path / "a")
    b = shutil.copytree(a, tmp_path / "b")
    (b / "config.json").write_text("{")
    assert "The side files were not compared" in warning("diff", a, b)
    assert attempt("diff", a, b, "--files").exit_code == 2
    assert attempt("diff", a, b, "--dtype", "f32").exit_code == 2


def test_files_needs_two_folders(tmp_path):
    a = folder(tmp_path / "a")
    assert "--files compares model folders" in refusal("diff", a, a / "model.safetensors", "--files")
    succeed("diff", a, a / "model.safetensors")


@pytest.mark.parametrize("name", ["out.safetensors", "out.zt", "out"])
def test_a_proof_counts_the_metadata_that_it_is_given(tmp_path, name):
    source = folder(tmp_path / "model")
    weightcast.convert(source, out := tmp_path / name, dtype="f16", metadata="license=mit")
    assert weightcast.diff(source, out, dtype="f16", metadata="license=mit")
    report = weightcast.diff(source, out, dtype="f16", metadata=["license=gpl", "author=ada"])
    assert (report.equal, [each.keys for each in report.file_differences]) == (False, [("author", "license")])


def test_a_proof_counts_the_layers_that_comfyui_must_scale(tmp_path):
    arrays = {"a.weight": normal(4, 32).astype(ml_dtypes.float8_e4m3fn), "a.weight_scale": np.array(2, np.float32)}
    header = {"_quantization_metadata": json.dumps({"layers": {"a": {"format": "float8_e4m3fn"}}})}
    source = save_safetensors(tmp_path / "in.safetensors", arrays | W, header)
    options = {"cast": "w=f16", "rename": {"^a": "b"}}
    weightcast.convert(source, out := tmp_path / "out.safetensors", **options)
    assert weightcast.diff(source, out, **options)
    stripped = save_safetensors(tmp_path / "stripped.safetensors", arrays | {"w": W["w"].astype(np.float16)})
    report = weightcast.diff(source, stripped, cast="w=f16")
    assert (report.equal, [each.keys for each in report.file_differences]) == (False, [("_quantization_metadata",)])
