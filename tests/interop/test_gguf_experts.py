"""GLM, MiniMax-M2, Llama 4, Kimi and Mistral 4, against transformers' logits and llama-quantize's types."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    Mistral4Config,
    Mistral4ForCausalLM,
)

import weightcast
from support.language_models import edit_config, metadata_in, shapes_of
from support.routed_models import FLASH, GLM_5, LATENT, LLAMA_4, MINIMAX, MISTRAL_4, ROUTED, YARN
from support.tiny_models import (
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

ORIGINAL = "original_max_position_embeddings"
SCOUT = {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0, ORIGINAL: 64}
CASES = {
    "glm4": ("glm4", {"head_dim": 32}),
    "glm4-whole-heads": (
        "glm4",
        {"head_dim": 8, "partial_rotary_factor": 1.0, "attention_bias": False, "tie_word_embeddings": True}
        | {"rope_scaling": YARN},
    ),
    "glm4.5": ("glm4_moe", ROUTED | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True}),
    "glm4.5-groups": (
        "glm4_moe",
        ROUTED
        | {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 0, "n_shared_experts": 2, "norm_topk_prob": False}
        | {"rope_scaling": YARN, "partial_rotary_factor": 0.25, "routed_scaling_factor": 2.5},
    ),
    "flash": ("glm4_moe_lite", FLASH),
    "flash-halves": (
        "glm4_moe_lite",
        FLASH | {"num_hidden_layers": 3, "mlp_layer_types": ["dense", "dense", "sparse"], "rope_interleave": False},
    ),
    "glm5": ("glm_moe_dsa", GLM_5),
    "glm5.2": ("glm_moe_dsa", GLM_5 | {"num_hidden_layers": 4, "index_topk_pattern": "FSFS", "n_group": 2}),
    "minimax": ("minimax_m2", MINIMAX | {"rotary_dim": 16}),
    "minimax-tied": ("minimax_m2", MINIMAX | {"partial_rotary_factor": 0.25, "tie_word_embeddings": True}),
    "minimax-whole-heads": ("minimax_m2", MINIMAX | {"head_dim": 8, "num_key_value_heads": 1, "rope_scaling": YARN}),
    "scout": ("llama4_text", LLAMA_4 | {"rope_scaling": SCOUT}),
    "maverick": (
        "llama4_text",
        LLAMA_4 | {"num_local_experts": 128, "use_qk_norm": False, "interleave_moe_layer_step": 2},
    ),
    "llama4-yarn": (
        "llama4_text",
        LLAMA_4
        | {"num_hidden_layers": 5, "moe_layers": [2], "num_experts_per_tok": 2, "tie_word_embeddings": True}
        | {"rope_scaling": YARN},
    ),
    "mistral4": ("mistral4", MISTRAL_4),
    "mistral4-groups": (
        "mistral4",
        MISTRAL_4 | {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 1, "rope_interleave": False},
    ),
}


@pytest.fixture(autouse=True)
def _mistral_4_as_a_causal_model(monkeypatch):
    """transformers lists this class only among those for pictures and text."""
    mapping = AutoModelForCausalLM._model_mapping._extra_content
    monkeypatch.setitem(mapping, Mistral4Config, Mistral4ForCausalLM)


def assert_runs_as(path, model, tolerance=2e-4):
    tokens, found = llama_cpp_logits(path)
    assert error(found, logits(model, tokens)) < tolerance


@pytest.mark.parametrize("case", CASES)
def test_both_ways_give_the_logits_of_transformers(case, tmp_path):
    check_both_ways(tiny_model(*CASES[case]), tmp_path)
    assert json.loads((tmp_path / "back/config.json").read_text())["model_type"] == CASES[case][0]
    weightcast.convert(tmp_path / "back", tmp_path / "again.gguf", strict=True)
    assert metadata_in(tmp_path / "again.gguf") == metadata_in(tmp_path / "model.gguf")


@pytest.mark.parametrize("case", ["glm4.5", "glm5.2", "minimax", "scout", "mistral4"])
def test_tensors_as_transformers_holds_them_in_memory_give_the_same_file(case, tmp_path):
    source = saved(model := tiny_model(*CASES[case]), tmp_path / "source")
    save_file(model.state_dict(), tmp_path / "state.safetensors")
    weightcast.convert(source, tmp_path / "saved.gguf")
    weightcast.convert(tmp_path / "state.safetensors", tmp_path / "held.gguf", files_from=source)
    assert (tmp_path / "held.gguf").read_bytes() == (tmp_path / "saved.gguf").read_bytes()


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("scout", {"num_local_experts": 0, "moe_layers": [], "interleave_moe_layer_step": 0, "attention_bias": True}),
        ("scout", {"moe_layers": [0, 3], "num_hidden_layers": 5}),
        ("flash", {"mlp_layer_types": ["sparse", "dense"], "attention_bias": True, "q_lora_rank": None}),
        ("glm4.5", {"n_shared_experts": 0}),
        ("glm5", {"num_hidden_layers": 6, "index_topk_freq": 3, "index_skip_topk_offset": 1, "attention_bias": True}),
    ],
)
def test_a_family_knows_the_tensors_of_a_model_with_unusual_layers(case, changes):
    model_type, usual = CASES[case]
    held = tiny_model(model_type, usual | changes).state_dict()
    expected = {name: tuple(each.shape) for name, each in held.items() if ".mlp.experts." not in name}
    found = shapes_of(SIZES | usual | changes | {"model_type": model_type})
    assert {name: each for name, each in found.items() if ".mlp.experts." not in name} == expected


def test_kimi_k2_runs_as_deepseek_v3(tmp_path):
    model = tiny_model("deepseek_v3", LATENT)
    source = edit_config(saved(model, tmp_path / "source"), model_type="kimi_k2")
    weightcast.convert(source, tmp_path / "model.gguf", strict=True)
    assert_runs_as(tmp_path / "model.gguf", model)


TOWER = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPED = {
    "llama4": (LLAMA_4, TOWER | {"image_size": 28, "vision_output_dim": 32, "projector_input_dim": 32}, {}),
    "kimi_k25": (LATENT, TOWER | {"pos_emb_height": 2, "pos_emb_width": 2}, {"projection_hidden_size": 32}),
    "mistral3": (MISTRAL_4 | {"model_type": "mistral4"}, TOWER | {"image_size": 32}, {}),
}


@pytest.mark.parametrize("model_type", WRAPPED)
def test_a_vision_model_gives_its_language_model(model_type, tmp_path):
    text, tower, rest = json.loads(json.dumps(WRAPPED[model_type]))
    tower |= {"projector_output_dim": 32} if model_type == "llama4" else {}
    config = AutoConfig.for_model(
        model_type, text_config=SIZES | text, vision_config=tower, tie_word_embeddings=False, **rest
    )
    model = randomized(AutoModelForImageTextToText.from_config(config))
    report = weightcast.convert(saved(model, tmp_path / "source"), tmp_path / "model.gguf")
    assert "text-only" in [each.code for each in report.remarks]
    assert_runs_as(tmp_path / "model.gguf", model)


def with_speculative_head(model_type, changes, folder):
    """The last layer of a deeper model becomes the head, with the further tensors that the makers give that."""
    layers = (SIZES | changes)["num_hidden_layers"]
    source = saved(tiny_model(model_type, changes | {"num_hidden_layers": layers + 1}), folder)
    tensors, hidden = load_file(source / "model.safetensors"), (SIZES | changes)["hidden_size"]
    head = {f"{name}.weight": torch.randn(hidden) for name in ("enorm", "hnorm", "shared_head.norm")}
    head |= {"eh_proj.weight": torch.randn(hidden, 2 * hidden)}
    head |= {f"{name}.weight": tensors["lm_head.weight"].clone() for name in ("embed_tokens", "shared_head.head")}
    tensors |= {f"model.layers.{layers}.{name}": each for name, each in head.items()}
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    lists = {name: each[:layers] for name, each in config.items() if name.endswith("_types")}
    return edit_config(source, num_hidden_layers=layers, num_nextn_predict_layers=1, **lists)


@pytest.mark.parametrize(("case", "is_written"), [("glm4.5", True), ("glm5", True), ("flash", False)])
def test_a_speculative_head_changes_no_logits(case, is_written, tmp_path):
    source = with_speculative_head(*CASES[case], tmp_path / "source")
    weightcast.convert(source, tmp_path / "model.gguf", strict=True)
    assert any(key.endswith("nextn_predict_layers") for key in metadata_in(tmp_path / "model.gguf")) is is_written
    model = tiny_model(*CASES[case]).from_pretrained(source).eval()
    assert_runs_as(tmp_path / "model.gguf", model)


WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 4}
FEW = {"n_routed_experts": 4, "moe_intermediate_size": 256}
MIX_CASES = {
    "glm4": (WIDE, "q4_k_m"),
    "glm4.5": (WIDE | FEW, "q4_k_m"),
    "glm5.2": (WIDE | FEW | {"n_routed_experts": 8, "q_lora_rank": 256}, "q4_k_m"),
    "minimax": (WIDE | {"num_local_experts": 4}, "q4_k_m"),
    "scout": (WIDE | {"intermediate_size_mlp": 256, "interleave_moe_layer_step": 2, "num_local_experts": 8}, "q4_k_m"),
    "mistral4": (FEW | {"hidden_size": 256}, "q4_k_m"),
}


@pytest.mark.parametrize("case", MIX_CASES)
def test_a_mix_has_the_types_of_llama_quantize_and_runs(case, tmp_path):
    (model_type, usual), (changes, mixes) = CASES[case], MIX_CASES[case]
    for ours, _ in check_mixes(tiny_model(model_type, usual | changes), tmp_path, mixes).values():
        assert torch.tensor(llama_cpp_logits(ours)[1]).isfinite().all()


@pytest.mark.parametrize(
    ("case", "experts"), [("glm4.5", 12), ("glm5", 12), ("minimax", 5), ("scout", 5), ("mistral4", 12)]
)
def test_llama_cpp_runs_a_file_in_f16(case, experts, tmp_path):
    model_type, changes = CASES[case]
    # Every expert is used, or rounding might change the choice among them.
    changes = changes | {"num_experts_per_tok": experts}
    model = tiny_model(model_type, changes)
    weightcast.convert(saved(model, tmp_path / "source"), tmp_path / "model.gguf", dtype="f16")
    assert_runs_as(tmp_path / "model.gguf", model, 0.1)
