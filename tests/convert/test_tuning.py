"""--imatrix and --tune. tests/interop/test_tuning.py has the families, against transformers and llama-imatrix."""

import struct

import numpy as np
import pytest

import weightcast
from support import GOLDEN
from support.adapters import lora, save_adapter
from support.clusters import Inline, files_of
from support.imatrix_files import convert_unquantized, figures_for, legacy_bytes, marked_figures, save_imatrix
from support.language_models import HIDDEN, arrays_in, metadata_in, save_language_model
from support.remedies import flags_in, refusal, succeed, warning

pytest.importorskip("numba")

QUERIES, EXPERTS = "blk.0.attn_q.weight", "blk.1.ffn_down_exps.weight"
ROUTED = {"model_type": "mixtral", "num_local_experts": 3, "intermediate_size": 64}
FROZEN_SIZES = {"num_hidden_layers": 1, "intermediate_size": 32, "tie_word_embeddings": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_language_model(tmp_path_factory.mktemp("tuning") / "model", **ROUTED)


@pytest.fixture
def figures(model):
    return figures_for(model)


@pytest.fixture
def imatrix(tmp_path, figures):
    return save_imatrix(tmp_path / "imatrix.gguf", figures)


@pytest.fixture
def command(model, tmp_path):
    def arguments(figures):
        path = save_imatrix(tmp_path / "changed.gguf", figures)
        return "convert", model, tmp_path / "out.gguf", "--quantize", "q4_0", "--dry-run", "--imatrix", path

    return arguments


def codes_of(report):
    return [each.code for each in report.remarks]


@pytest.mark.parametrize("dataset", ["text.txt", None])
def test_the_legacy_format_gives_the_same_figures(model, tmp_path, figures, dataset):
    (tmp_path / "old.dat").write_bytes(legacy_bytes(figures, dataset))
    marked = marked_figures(model, suffix=".gguf", imatrix=tmp_path / "old.dat")
    assert marked.keys() == figures.keys()
    np.testing.assert_allclose(marked[EXPERTS], figures[EXPERTS], rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "name", "rows"),
    [
        ({}, "model.layers.1.block_sparse_moe.experts.2.w2.weight", [2]),
        ({"runtime": "mlx"}, "model.layers.1.block_sparse_moe.switch_mlp.down_proj.weight", [0, 1, 2]),
        ({"suffix": ".gguf"}, EXPERTS, [0, 1, 2]),
    ],
)
def test_each_expert_gets_its_own_sensitivities(model, tmp_path, figures, options, name, rows):
    path = save_imatrix(tmp_path / "imatrix.gguf", figures, {EXPERTS: figures[EXPERTS] + 1})
    marked = marked_figures(model, "sensitivity", imatrix=path, **options)
    np.testing.assert_allclose(marked[name], figures[EXPERTS][rows] + 1, rtol=1e-6)


def test_a_folders_matrices_are_weighed_by_their_gradients_but_not_its_experts(model, tmp_path, figures):
    sensitivities = {name: 1 / figures[name] for name in (QUERIES, EXPERTS)}
    path = save_imatrix(tmp_path / "imatrix.gguf", figures, sensitivities)
    folder, file = (marked_figures(model, suffix=suffix, imatrix=path) for suffix in ("", ".gguf"))
    expert = folder["model.layers.1.block_sparse_moe.experts.2.w2.weight"]
    np.testing.assert_allclose(folder["model.layers.0.self_attn.q_proj.weight"], sensitivities[QUERIES], rtol=1e-6)
    np.testing.assert_allclose(expert, figures[EXPERTS][[2]], rtol=1e-6)
    np.testing.assert_allclose(file[QUERIES], figures[QUERIES], rtol=1e-6)


def test_the_figures_follow_the_fold(model, tmp_path, figures, imatrix):
    convert_unquantized(model, tmp_path / "folded", imatrix=imatrix, tune=True)
    before, after = (arrays_in(each)["model.layers.0.input_layernorm.weight"] for each in (model, tmp_path / "folded"))
    gains = after.astype(float) / before.astype(float)
    assert gains.max() > 2 * gains.min()
    marked = marked_figures(model, suffix=".gguf", imatrix=imatrix, tune=True)
    np.testing.assert_allclose(marked[QUERIES], figures[QUERIES] * gains**2, rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"blk.0.ssm_in.weight": np.ones(HIDDEN)}, "'blk.0.ssm_in.weight', which this model lacks"),
        ({QUERIES: np.ones(2 * HIDDEN)}, "128 figures"),
        ({EXPERTS: np.ones((2, 64))}, "2 experts"),
        ({QUERIES: np.full(HIDDEN, np.nan)}, "NaN or infinite"),
        ({QUERIES: -np.ones(HIDDEN)}, "negative"),
    ],
)
def test_figures_that_cannot_be_this_models_are_refused(command, figures, change, cause):
    assert cause in refusal(*command(figures | change))


def test_a_file_with_fewer_layers_is_refused(command, figures):
    first = {name: each for name, each in figures.items() if name.startswith("blk.0.")}
    assert "it has 1 layer, and this model has 2" in refusal(*command(first))


@pytest.mark.parametrize("data", [b"", b"Some text, and no matrix.", struct.pack("<3i", 1, -4, 0)])
def test_another_kind_of_file_is_refused(model, tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(weightcast.UnsupportedError, match="no importance matrix"):
        weightcast.convert(model, tmp_path / "out.gguf", quantize="q4_0", imatrix=tmp_path / "file")


def test_a_tensor_that_the_file_lacks_is_reported(command, figures):
    del figures[QUERIES]
    assert "lacks 1 tensor, quantized without it: 'model.layers.0.self_attn.q_proj" in warning(*command(figures))


def test_an_expert_that_no_token_reached_is_reported(command, figures):
    figures[EXPERTS][2] = 0
    assert "never reached 1 expert, whose columns all count alike: '2 in layer 1'" in warning(*command(figures))


@pytest.mark.parametrize(("name", "more"), [("out.gguf", ()), ("out", ("--group-size", 32))])
def test_a_matrix_needs_a_scheme(model, tmp_path, imatrix, name, more):
    arguments = "convert", model, tmp_path / name, "--imatrix", imatrix, "--dry-run"
    assert "Weighed the errors" in succeed(*arguments, *flags_in(refusal(*arguments), "--quantize"), *more)


def test_a_scheme_that_is_not_searched_is_refused(model, tmp_path):
    arguments = "convert", model, tmp_path / "out", "--tune", "--dry-run"
    message = refusal(*arguments, "--quantize", "fp8_deepseek")
    assert "Folded nothing" in succeed(*arguments, *flags_in(message, "--quantize"))


def test_a_float_gguf_gives_the_same_blocks_and_keys_without_paths(model, tmp_path, imatrix):
    weightcast.convert(model, tmp_path / "float.gguf")
    for source, name in ((model, "one.gguf"), (tmp_path / "float.gguf", "two.gguf")):
        weightcast.convert(source, tmp_path / name, quantize="q4_0", imatrix=imatrix)
    assert weightcast.diff(tmp_path / "one.gguf", tmp_path / "two.gguf")
    keys = {key: value for key, value in metadata_in(tmp_path / "two.gguf").items() if "imatrix" in key}
    expected = {"file": "imatrix.gguf", "dataset": "text.txt", "entries_count": 16, "chunks_count": 7}
    assert keys == {f"quantize.imatrix.{key}": value for key, value in expected.items()}


def test_the_matrix_is_not_overwritten(model, imatrix):
    with pytest.raises(weightcast.UnsupportedError, match="the destination is the input"):
        weightcast.convert(model, imatrix, quantize="q4_0", imatrix=imatrix, overwrite=True)


def test_the_last_norm_stands_in_for_the_inputs_of_the_head(model):
    [guess] = marked_figures(model, suffix=".gguf", tune=True)["output.weight"]
    squares = arrays_in(model)["model.norm.weight"].astype(float) ** 2
    assert np.corrcoef(guess, squares)[0, 1] > 0.9999


def test_an_adapter_on_a_tuned_base_gets_a_warning(model, tmp_path):
    convert_unquantized(model, tmp_path / "folded", tune=True)
    adapter = save_adapter(tmp_path / "lora", lora("model.layers.0.self_attn.q_proj", HIDDEN, HIDDEN)[0])
    assert "The base was tuned" in warning("convert", tmp_path / "folded", tmp_path / "out", "--adapter", adapter)


def test_a_float_gguf_is_folded_as_its_folder_is(model, tmp_path):
    weightcast.convert(model, tmp_path / "float.gguf")
    for source, name in ((model, "one.gguf"), (tmp_path / "float.gguf", "two.gguf")):
        assert "folded" in codes_of(weightcast.convert(source, tmp_path / name, quantize="q8_0", tune=True))
    # The file's norms are F32, so its scales are rounded more finely.
    assert weightcast.diff(tmp_path / "one.gguf", tmp_path / "two.gguf").relative_rms_error < 0.01


def test_a_kept_tensor_is_not_folded(model, tmp_path):
    name = "model.layers.0.self_attn.k_proj.weight"
    report = convert_unquantized(model, tmp_path / "folded", tune=True, keep=name)
    assert "not-folded" in codes_of(report)
    assert arrays_in(tmp_path / "folded")[name].tobytes() == arrays_in(model)[name].tobytes()


def test_diff_proves_a_tuned_model_with_other_threads_and_chunks(model, tmp_path, imatrix):
    options = {"quantize": "w4a16", "group_size": 32, "imatrix": imatrix, "tune": True}
    weightcast.convert(model, tmp_path / "out", threads=3, chunk_bytes=4096, **options)
    assert weightcast.diff(model, tmp_path / "out", threads=1, **options)


def test_diff_folds_the_original_as_a_tuned_model_was_folded(model, tmp_path):
    weightcast.convert(model, tmp_path / "out.gguf", quantize="q8_0", tune=True)
    assert weightcast.diff(model, tmp_path / "out.gguf").relative_rms_error < 0.01


def test_diff_leaves_out_layers_whose_scales_it_cannot_know(model, tmp_path, imatrix):
    weightcast.convert(model, tmp_path / "out.gguf", quantize="q8_0", imatrix=imatrix, tune=True)
    report = weightcast.diff(model, tmp_path / "out.gguf", atol=1)
    assert (report.equal, "tuned" in codes_of(report)) == (False, True)
    assert {each.name for each in report.tensors} == {"token_embd.weight", "output_norm.weight", "output.weight"}


def test_diff_does_not_take_a_second_tuning_for_errors(model, tmp_path):
    convert_unquantized(model, tmp_path / "once", tune=True)
    weightcast.convert(tmp_path / "once", tmp_path / "twice.gguf", quantize="q8_0", tune=True)
    for original in (model, tmp_path / "once"):
        report = weightcast.diff(original, tmp_path / "twice.gguf")
        assert {each.name for each in report.tensors} == {"token_embd.weight", "output_norm.weight", "output.weight"}


def test_a_program_can_tune_its_own_tensors(model, tmp_path, imatrix):
    options = {"quantize": "q4_0", "imatrix": imatrix, "tune": True}
    with weightcast.create(tmp_path / "out.gguf", files_from=model, **options) as writer:
        for name, array in arrays_in(model).items():
            writer.add_tensor(name, array)
    assert weightcast.diff(model, tmp_path / "out.gguf", **options)


def test_workers_make_the_same_shards_from_a_remote_matrix(model, tmp_path, figures, mock_s3):
    (tmp_path / "old.dat").write_bytes(data := legacy_bytes(figures))
    mock_s3.put("old.dat", data)
    options = {"quantize": "4bit", "runtime": "mlx", "tune": True, "max_shard_size": "40kB"}
    weightcast.convert(model, tmp_path / "one", imatrix=tmp_path / "old.dat", **options)
    weightcast.convert(model, tmp_path / "two", imatrix=mock_s3 / "old.dat", executor=Inline(), **options)
    assert files_of(tmp_path / "one") == files_of(tmp_path / "two")


def test_a_batch_redoes_a_job_once_its_matrix_has_changed(model, tmp_path, figures, imatrix):
    job = f'[[job]]\nsource = "{model}"\ndestination = "out.gguf"\nquantize = "q4_0"\nimatrix = "{imatrix.name}"\n'
    (jobs := tmp_path / "jobs.toml").write_text(job)
    pool = Inline()
    statuses = [weightcast.batch(jobs, pool).jobs[0].status for _ in range(2)]
    save_imatrix(imatrix, figures | {QUERIES: np.ones(HIDDEN)})
    assert [*statuses, weightcast.batch(jobs, pool).jobs[0].status] == ["converted", "skipped", "converted"]


def test_the_frozen_tuned_model_opens_and_is_recognised(tmp_path):
    source = save_language_model(tmp_path / "source", **FROZEN_SIZES)
    assert weightcast.diff(source, GOLDEN / "frozen" / "tuned.gguf").relative_rms_error < 0.01
