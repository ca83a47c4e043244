"""`calibrate`, against llama-imatrix, llama-quantize and the divergence that torch measures."""

import json
import random
import threading

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import weightcast
from support import listing, llama_cpp, run
from support.language_models import arrays_in, edit_config, metadata_in
from support.mock_hub import MockHub
from support.routed_models import LATENT, LLAMA_4
from support.tiny_models import PROMPT, SIZES, randomized, saved, tiny_model
from support.tokenizer_files import write_tokenizer
from weightcast.calibration import recording

WINDOW = 64
TEXT = " ".join(random.Random(0).choices(PROMPT.split(), k=400))
MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32, "linear_num_key_heads": 2}
DELTA |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
DELTA |= {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}}
FAMILIES = {
    "llama": {},
    "gpt2": {},
    "mixtral": EXPERTS,
    "gpt_oss": EXPERTS | {"head_dim": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "llama4_text": LLAMA_4,
    "deepseek_v3": LATENT | {"qk_nope_head_dim": 32},
    "qwen3_5_text": DELTA,
    "granitemoehybrid": EXPERTS | MAMBA | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 32},
}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "sample.txt").write_text(TEXT)
    return path


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved(tiny_model("llama", {}), tmp_path_factory.mktemp("llama"))


def calibrated(model, text, output, **options):
    weightcast.calibrate(model, text, output, **{"window": WINDOW, "tokens": 4 * WINDOW, "threads": 1} | options)
    return arrays_in(output)


@pytest.fixture
def windows_run(monkeypatch):
    seen, record = [], recording.record
    monkeypatch.setattr(recording, "record", lambda *given: (seen.extend(given[1]), record(*given))[1])
    return seen


@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_sums_are_llama_imatrixs_and_llama_quantize_takes_them(tmp_path, model_type):
    tiny_model(model_type, FAMILIES[model_type]).save_pretrained(source := tmp_path / "model")
    # Only the SentencePiece tokenizer begins each window with a token of its own.
    write_tokenizer(source, "sentencepiece" if model_type == "mixtral" else "bpe")
    weightcast.convert(source, dense := tmp_path / "dense.gguf")
    # Each of these characters is one token, so that the text is a whole number of windows.
    length = 3 * WINDOW + 1 - len(AutoTokenizer.from_pretrained(source)("#").input_ids)
    (text := tmp_path / "sample.txt").write_text("".join(random.Random(0).choices("#$%&*+<=>@QXZ", k=length)))
    exact = ("-c", WINDOW, "-b", WINDOW, "-t", 1, "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--process-output")
    llama_cpp.run("llama-imatrix", "-m", dense, "-f", text, "-o", tmp_path / "theirs.gguf", *exact)
    ours, theirs = calibrated(source, text, matrix := tmp_path / "ours.gguf"), arrays_in(tmp_path / "theirs.gguf")
    # llama.cpp applies latent attention's keys and values elsewhere than transformers does.
    names = [name for name in theirs if not any(part in name for part in ("attn_k_b", "attn_v_b", "gate_inp"))]
    assert len(names) >= 16
    for name in names:
        np.testing.assert_allclose(ours[name].ravel(), theirs[name].ravel(), 0.02, 1e-3, err_msg=name)
    done = llama_cpp.run("llama-quantize", "--imatrix", matrix, dense, tmp_path / "small.gguf", "Q4_0", 1)
    assert "did not find weights" not in done.stdout + done.stderr


FALCON = MAMBA | {"mamba_d_ssm": 96, "head_dim": 24, "mlp_multipliers": [0.5, 3.0]}
GRANITE = MAMBA | {"layer_types": ["attention"] * 2, "num_local_experts": 0, "shared_intermediate_size": 96}


@pytest.mark.parametrize(
    ("model_type", "changes", "parameter", "rows", "name", "factor"),
    [
        ("llama", {}, "model.layers.0.self_attn.v_proj.weight", slice(None), "blk.0.attn_v", 1),
        ("llama", {"tie_word_embeddings": True}, "model.embed_tokens.weight", slice(None), "token_embd", 1),
        ("llama", {}, "lm_head.weight", slice(None), "output", 1),
        ("mixtral", EXPERTS, "model.layers.1.mlp.experts.down_proj", slice(None), "blk.1.ffn_down_exps", 1),
        ("granitemoehybrid", GRANITE, "model.layers.0.shared_mlp.input_linear.weight", slice(96), "blk.0.ffn_gate", 1),
        ("falcon_h1", FALCON, "model.layers.0.feed_forward.down_proj.weight", slice(None), "blk.0.ffn_down", 3),
    ],
)
def test_the_sensitivity_predicts_the_divergence_that_noise_causes(
    tmp_path, text, windows_run, model_type, changes, parameter, rows, name, factor
):
    """`factor` is what GGUF's weights are multiplied by."""
    model = tiny_model(model_type, changes).requires_grad_(False)
    figures = calibrated(saved(model, tmp_path / "model"), text, tmp_path / "out.gguf", tokens=8 * WINDOW)
    tokens = torch.tensor([each for each in windows_run if len(each) == WINDOW])
    weight, spread = model.get_parameter(parameter)[rows], 0.005
    before, original, divergences = model(tokens).logits.log_softmax(-1), weight.clone(), []
    for _ in range(4):
        weight.copy_(original + spread * torch.randn_like(weight))
        divergences.append((before.exp() * (before - model(tokens).logits.log_softmax(-1))).sum(-1).mean().item())
    predicted = 0.5 * figures[f"{name}.weight.sensitivity"].sum() * weight.shape[-2] * (spread * factor) ** 2
    assert predicted == pytest.approx(np.mean(divergences), rel=0.25)


def test_a_vision_model_gives_the_figures_of_its_language_part(tmp_path, text):
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("idefics3", text_config=SIZES | {"model_type": "llama"}, vision_config=tower)
    whole = randomized(AutoModelForImageTextToText.from_config(config))
    part = AutoModelForCausalLM.from_config(config.text_config)
    part.model, part.lm_head = whole.model.text_model, whole.lm_head
    ours, wanted = (
        calibrated(saved(model, tmp_path / name), text, tmp_path / f"{name}.gguf")
        for name, model in (("whole", whole), ("part", part))
    )
    assert ours.keys() == wanted.keys()
    for name, array in wanted.items():
        np.testing.assert_allclose(ours[name], array, 1e-3, err_msg=name)


def test_a_pickle_and_a_gguf_file_are_converted_first_and_the_copy_is_removed(tmp_path, llama, text):
    wanted = calibrated(llama, text, tmp_path / "wanted.gguf")
    (scratch := tmp_path / "scratch").mkdir()
    for name, options in (("pickled", {"to": "pytorch"}), ("model.gguf", {})):
        weightcast.convert(llama, tmp_path / name, **options)
        found = calibrated(tmp_path / name, text, tmp_path / "out.gguf", overwrite=True, scratch_dir=scratch)
        np.testing.assert_allclose(found["output.weight.sensitivity"], wanted["output.weight.sensitivity"], 1e-3)
    assert listing(scratch) == []


def test_a_model_is_fetched_from_the_hub(tmp_path, monkeypatch, llama, text):
    calibrated(llama, text, tmp_path / "local.gguf")
    with MockHub() as hub:
        hub.point_client_here(monkeypatch, tmp_path / "home")
        hub.put_folder(llama)
        calibrated(hub.place("").path, text, tmp_path / "remote.gguf")
    assert (tmp_path / "remote.gguf").read_bytes() == (tmp_path / "local.gguf").read_bytes()


def test_a_config_with_a_byte_order_mark_is_read(tmp_path, text):
    config = saved(tiny_model("llama", {}), tmp_path / "model") / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")
    assert "output.weight.counts" in calibrated(config.parent, text, tmp_path / "out.gguf")


def test_a_models_own_code_and_kernels_are_never_run(tmp_path, text):
    source = saved(tiny_model("llama", {}), tmp_path / "model")
    (source / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(source, auto_map={"AutoModelForCausalLM": "own.Model"}, attn_implementation="flash_attention_2")
    assert "output.weight.counts" in calibrated(source, text, tmp_path / "out.gguf")
    assert not (tmp_path / "ran").exists()


def test_chats_go_through_the_template_and_begin_their_own_windows(tmp_path, llama, windows_run):
    chat = [{"role": "user", "content": "the rain"}, {"role": "assistant", "content": "in spain"}]
    shared = [{"from": "human", "value": "the rain"}, {"from": "gpt", "value": "in spain"}]
    (path := tmp_path / "chats.jsonl").write_text(
        f"{json.dumps({'messages': chat})}\n{json.dumps({'conversations': shared})}"
    )
    report = weightcast.calibrate(llama, path, tmp_path / "out.gguf")
    wanted = AutoTokenizer.from_pretrained(llama).apply_chat_template(chat, return_dict=False)
    assert [window[-len(wanted) :] for window in windows_run] == [wanted, wanted]
    assert [remark.code for remark in report.remarks] == ["few-tokens"]


def test_the_command_gives_the_same_bytes_again_with_no_path_or_text_in_them(tmp_path, llama, text):
    calibrated(llama, text, first := tmp_path / "first.gguf")
    options = ("--window", WINDOW, "--tokens", 4 * WINDOW, "--threads", 1, "--json")
    done = run("calibrate", llama, text, second := tmp_path / "second.gguf", *options)
    assert (done.stderr, json.loads(done.stdout)["tokens"]) == ("", 4 * WINDOW)
    assert first.read_bytes() == second.read_bytes()
    assert metadata_in(first)["imatrix.datasets"] == ["weightcast calibrate"]


def test_a_cancelled_run_leaves_the_old_file(tmp_path, llama, text):
    (output := tmp_path / "out.gguf").write_text("old")
    cancel = threading.Event()
    with pytest.raises(weightcast.CancelledError):
        calibrated(llama, text, output, overwrite=True, cancel=cancel, progress=lambda done, _: done and cancel.set())
    assert (listing(tmp_path), output.read_text()) == (["out.gguf"], "old")


def test_experts_that_no_token_reached_are_reported(tmp_path, text):
    source = saved(tiny_model("mixtral", {"num_local_experts": 16}), tmp_path / "model")
    report = weightcast.calibrate(source, text, tmp_path / "out.gguf", tokens=4)
    assert [remark.code for remark in report.remarks] == ["imatrix-unseen-experts"]
    assert arrays_in(tmp_path / "out.gguf")["blk.0.ffn_up_exps.weight.counts"].sum() == 4 * 2


@pytest.mark.parametrize(
    ("damage", "error", "words"),
    [
        (lambda folder: edit_config(folder, num_hidden_layers=3), weightcast.DamagedError, "lacks 'model.layers.2"),
        (lambda folder: edit_config(folder, intermediate_size=32), weightcast.DamagedError, "other shapes"),
        (lambda folder: edit_config(folder, model_type="opt"), weightcast.UnsupportedError, "'opt' has none"),
        (lambda folder: edit_config(folder, model_type="bert"), weightcast.UnsupportedError, "encoder"),
        (lambda folder: (folder / "tokenizer.json").unlink(), weightcast.UnsupportedError, "tokenizer"),
    ],
)
def test_a_model_that_cannot_be_run_is_refused(tmp_path, text, damage, error, words):
    damage(source := saved(tiny_model("llama", {}), tmp_path / "model"))
    with pytest.raises(error, match=words):
        calibrated(source, text, tmp_path / "out.gguf")
    assert not (tmp_path / "out.gguf").exists()
