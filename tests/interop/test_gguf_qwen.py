"""Qwen3-Next, Qwen's models for pictures, and the speculative heads of Qwen3.5, in llama.cpp and back."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

import weightcast
from support import llama_cpp
from support.language_models import metadata_in
from support.pictures import MARKER, check_embeddings, drawn, llama_cpp_answer
from support.tiny_models import (
    PROMPT,
    SIZES,
    check_both_ways,
    check_mixes,
    error,
    llama_cpp_logits,
    logits,
    randomized,
    saved,
    tiny_model,
)
from weightcast.families.family import Fields, family_named
from weightcast.runtimes.llama_cpp.settings.description import describe

DELTA = {"num_hidden_layers": 4, "head_dim": 32, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 96}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
NEXT = {
    "usual": {},
    "tied, equal heads": {"linear_num_value_heads": 2, "tie_word_embeddings": True, "partial_rotary_factor": 1.0},
    "period, yarn": {"num_hidden_layers": 7, "full_attention_interval": 3, "linear_conv_kernel_dim": 3}
    | {"rope_scaling": YARN, "rms_norm_eps": 1e-5},
}


def rope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": list(sections)} | more}


PICTURE = 319
TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
TOWER_3 = TOWER | {"num_position_embeddings": 64, "patch_size": 4}
# The model type, the language model's fields, the tower's, and those at the top.
WITH_PICTURES = {
    "2": ("qwen2_vl", rope(2, 3, 3), {"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2}, {}),
    "2.5": ("qwen2_5_vl", rope(2, 3, 3), TOWER | {"fullatt_block_indexes": [1]}, {}),
    "2.5, tied, yarn": (
        "qwen2_5_vl",
        rope(4, 1, 3, **YARN),
        TOWER | {"fullatt_block_indexes": []},
        {"tie_word_embeddings": True},
    ),
    "3": (
        "qwen3_vl",
        rope(24, 20, 20) | {"head_dim": 128, "num_hidden_layers": 3},
        TOWER_3 | {"deepstack_visual_indexes": [2, 0]},
        {},
    ),
    "3, experts": (
        "qwen3_vl_moe",
        rope(6, 5, 5) | EXPERTS | {"head_dim": 32},
        TOWER_3 | {"deepstack_visual_indexes": [1]},
        {},
    ),
    "3.5": ("qwen3_5", DELTA | rope(11, 11, 10) | {"head_dim": 256}, TOWER_3, {}),
    "3.5, experts": ("qwen3_5_moe", DELTA | SHARED, TOWER_3, {}),
}


def model_for_pictures(case):
    model_type, text, tower, top = json.loads(json.dumps(WITH_PICTURES[case]))
    config = AutoConfig.for_model(
        model_type, text_config=SIZES | text, vision_config=tower, image_token_id=PICTURE, **top
    )
    if model_type.startswith("qwen2"):
        # llama.cpp has no epsilon in these language models.
        config.text_config.rms_norm_eps = 1e-12
    return randomized(AutoModelForImageTextToText.from_config(config))


def language_model_file(source, name):
    weightcast.convert(source, path := source.with_name(name), strict=True, allow=["text-only"])
    return path


@pytest.mark.parametrize("case", NEXT)
def test_qwen3_next_runs_and_comes_back(case, tmp_path):
    check_both_ways(tiny_model("qwen3_next", DELTA | SHARED | NEXT[case]), tmp_path)


def test_qwen3_next_has_the_mixes_of_llama_quantize_and_runs_quantized(tmp_path):
    model = tiny_model("qwen3_next", DELTA | SHARED | {"hidden_size": 256, "num_hidden_layers": 8})
    ours, theirs = check_mixes(model, tmp_path, "q8_0 q4_k_s q4_k_m")["q8_0"]
    assert error(llama_cpp_logits(ours)[1], llama_cpp_logits(theirs)[1]) < 1e-3


@pytest.mark.parametrize("changes", [{"mlp_only_layers": [1]}, {"decoder_sparse_step": 2}, {"num_experts": 0}])
def test_a_qwen3_next_with_dense_layers_is_whole_but_not_for_llama_cpp(changes, tmp_path):
    source = saved(tiny_model("qwen3_next", DELTA | SHARED | changes), tmp_path / "source")
    weightcast.convert(source, tmp_path / "copy", dtype="bf16", strict=True)
    with pytest.raises(weightcast.Error, match=next(iter(changes))):
        weightcast.convert(source, tmp_path / "model.gguf")


@pytest.mark.parametrize("case", ["2", "2.5", "2.5, tied, yarn", "3", "3, experts"])
def test_the_language_model_runs_and_comes_back(case, tmp_path):
    check_both_ways(model_for_pictures(case), tmp_path)


@pytest.mark.parametrize("case", WITH_PICTURES)
def test_llama_cpp_sees_a_picture_as_transformers_does(case, tmp_path):
    model = model_for_pictures(case)
    source, patch = saved(model, tmp_path / "source"), model.config.vision_config.patch_size
    processor = Qwen2VLImageProcessorPil(patch_size=patch, size={"shortest_edge": 1, "longest_edge": 10**6})
    processor.save_pretrained(source)
    weightcast.convert(source, path := tmp_path / "model.gguf", strict=True)
    # The first has several windows. The second fits the learned positions, which build 9222 stretches otherwise.
    picture = drawn(14 * patch, 10 * patch) if case.startswith("2") else drawn(8 * patch, 8 * patch)
    inputs = processor(images=picture, return_tensors="pt")
    (before, embeddings, after), found = llama_cpp_answer(path, picture, f"the rain {MARKER} in spain")
    tokens = torch.tensor([[*before, *[PICTURE] * len(embeddings), *after]])
    with torch.inference_mode():
        seen = model.model.visual(inputs["pixel_values"], inputs["image_grid_thw"])
        expected = model(input_ids=tokens, mm_token_type_ids=(tokens == PICTURE).int(), **inputs).logits[0, -1]
    check_embeddings(embeddings, torch.cat([seen.pooler_output, *seen.get("deepstack_features", [])], 1))
    assert error(found, expected.numpy()) < 0.02


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"])
def test_a_config_may_leave_out_every_default(model_type):
    full = json.loads(AutoConfig.for_model(model_type).to_json_string(use_diff=False))
    short, long = (Fields(config, family_named(model_type)) for config in ({}, full))
    assert (vars(describe(short)), short.is_tied) == (vars(describe(long)), long.is_tied)


def test_experts_as_their_makers_publish_them_give_the_same_file(tmp_path):
    """One of the two stacks is square here."""
    model = model_for_pictures("3, experts")
    source = saved(model, tmp_path / "source")
    expected = language_model_file(source, "saved.gguf").read_bytes()
    held = model.state_dict().items()
    published = {name: each.mT.contiguous() if ".experts." in name else each for name, each in held}
    save_file(published, source / "model.safetensors")
    assert language_model_file(source, "published.gguf").read_bytes() == expected
    weightcast.convert(source, tmp_path / "copy", strict=True)
    torch.testing.assert_close(load_file(tmp_path / "copy/model.safetensors"), published)


def with_perfect_head(model, folder):
    """No layer adds anything. So a token alone decides the next, and a head that passes it on is right."""
    for name, parameter in model.named_parameters():
        parameter.data *= not re.search(r"(\.o|out|down)_proj", name)
    # llama-cli stops at a text that is not UTF-8, so only some ASCII characters may win.
    model.lm_head.weight.data[:10] = model.lm_head.weight.data[90:] = 0
    source = saved(model, folder)
    tensors, last = load_file(source / "model.safetensors"), r"^model\.(language_model\.)?layers\.3\."
    head = {re.sub(last, "mtp.layers.0.", name): each.clone() for name, each in tensors.items() if re.match(last, name)}
    scales = 0.5 + torch.rand(64)
    head |= {"mtp.fc.weight": torch.cat([torch.diag(1 / scales), torch.zeros(64, 64)], 1)}
    head |= {"mtp.pre_fc_norm_embedding.weight": scales - 1, "mtp.pre_fc_norm_hidden.weight": torch.randn(64)}
    head |= {"mtp.norm.weight": model.model.norm.weight.detach().clone()}
    save_file(tensors | head, source / "model.safetensors")
    return source, head


@pytest.mark.parametrize(("model_type", "changes"), [("qwen3_5_text", DELTA), ("qwen3_5_moe_text", DELTA | SHARED)])
def test_llama_cpp_drafts_with_the_speculative_head_which_comes_back(model_type, changes, tmp_path):
    model = tiny_model(model_type, changes)
    source, head = with_perfect_head(model, tmp_path / "source")
    path = language_model_file(source, "model.gguf")
    tokens, found = llama_cpp_logits(path)
    assert error(found, logits(model, tokens)) < 2e-4
    options = "--spec-type", "draft-mtp", "--spec-draft-p-min", 0, "--temp", 0, "--ignore-eos", "-n", 40, "-c", 256
    done = llama_cpp.run("llama-cli", "-m", path, "-p", PROMPT[:20], "-st", "-t", 1, "-v", "--fit", "off", *options)
    accepted, drafted = map(int, re.search(r"(\d+) accepted / +(\d+) generated", done.stderr).groups())
    assert accepted >= 0.9 * drafted > 10
    weightcast.convert(path, tmp_path / "back", strict=True)
    back = load_file(tmp_path / "back/model.safetensors")
    torch.testing.assert_close({name: each for name, each in back.items() if name.startswith("mtp.")}, head)
    assert error(logits(tmp_path / "back", tokens), logits(model, tokens)) < 2e-4


def test_a_speculative_head_has_the_types_of_llama_quantize(tmp_path):
    model = tiny_model("qwen3_5_moe_text", DELTA | SHARED)
    source, _ = with_perfect_head(model, tmp_path / "source")
    # This keeps the head in the folder.
    model.save_pretrained = lambda folder: None
    ours, _ = check_mixes(model, source.parent, "q4_k_s q4_k_m")["q4_k_m"]
    assert metadata_in(ours)["qwen35moe.nextn_predict_layers"] == 1
