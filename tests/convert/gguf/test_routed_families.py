"""GLM, MiniMax-M2, Llama 4 and DeepSeek's kin, to GGUF and back. tests/interop checks their logits."""

import json

import numpy as np
import pytest

import weightcast
from support import gguf_files, normal
from support.language_models import arrays_in, family_weights, metadata_in
from support.routed_models import FLASH, GLM_5, LLAMA_4, MINIMAX, MISTRAL_4, ROUTED, YARN
from weightcast import UnsupportedError
from weightcast.families.family import Fields, family_named
from weightcast.runtimes.llama_cpp.keys import Keys
from weightcast.runtimes.llama_cpp.settings.description import config_from, describe

SMALL = {"hidden_size": 32, "intermediate_size": 32, "n_routed_experts": 4}
CONFIGS = {
    "glm4": {},
    "glm4_moe": ROUTED | {"use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": FLASH,
    "glm_moe_dsa": GLM_5 | {"indexer_types": ["full", "shared"]},
    "deepseek_v32": GLM_5,
    "minimax_m2": MINIMAX | {"rotary_dim": 16, "num_local_experts": 3},
    "llama4_text": LLAMA_4 | {"interleave_moe_layer_step": 4, "intermediate_size_mlp": 32, "head_dim": 8},
    "mistral4": MISTRAL_4 | {"head_dim": 40},
}
CONFIGS = {name: {"model_type": name} | each | SMALL for name, each in CONFIGS.items()}
for name in ("glm4", "minimax_m2", "llama4_text"):
    del CONFIGS[name]["n_routed_experts"]


def config_back(output):
    weightcast.convert(output, output.parent / "back", strict=True)
    return json.loads((output.parent / "back/config.json").read_text())


def edit_file(path, keys, without=()):
    """A key whose value is None is removed, and so is each tensor that begins with one of `without`."""
    tensors = {name: gguf_files.plain(each) for name, each in arrays_in(path).items() if not name.startswith(without)}
    gguf_files.save(path, tensors, {key: each for key, each in (gguf_files.keys_in(path) | keys).items() if each})


DEEPSEEK = {"ep_size": 1, "moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
DEEPSEEK |= {"num_nextn_predict_layers": 1, "attention_bias": False, "num_key_value_heads": 64}
LONG = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}
LONG |= {"mscale": 1.0, "mscale_all_dim": 1.0}
KIMI = DEEPSEEK | {"auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}, "seq_aux": True}
KIMI |= {"aux_loss_alpha": 0.001, "rope_scaling": LONG, "rms_norm_eps": 1e-5}
SCOUT = {"for_llm_compressor": False, "no_rope_layers": [], "attention_chunk_size": 8192, "attention_bias": False}
SCOUT |= {"attn_temperature_tuning": 4, "max_position_embeddings": 10485760, "cache_implementation": "hybrid"}
PUBLISHED = {
    "glm4": {"partial_rotary_factor": 0.5, "attention_bias": True, "rope_theta": 10000.0},
    "glm4_moe": {"head_dim": 128, "use_qk_norm": True, "num_nextn_predict_layers": 1, "rope_scaling": None},
    "glm4_moe_lite": {"topk_method": "noaux_tc", "partial_rotary_factor": 1.0, "num_nextn_predict_layers": 1}
    | {"first_k_dense_replace": 1, "num_key_value_heads": 20},
    "glm_moe_dsa": DEEPSEEK
    | {"head_dim": 192, "qk_head_dim": 256, "rope_interleave": True, "indexer_rope_interleave": True}
    | {"index_share_for_mtp_iteration": True, "index_skip_topk_offset": 3, "index_topk_freq": 4}
    | {"index_topk_pattern": None, "indexer_types": ["full"] * 78, "moe_router_dtype": "float32"}
    | {"mlp_layer_types": ["dense"] * 3 + ["sparse"] * 75, "layer_types": ["deepseek_sparse_attention"] * 78},
    "deepseek_v32": DEEPSEEK | {"rope_scaling": LONG},
    "kimi_k2": KIMI,
    "kimi_k25": {"text_config": KIMI | {"model_type": "kimi_k2"}, "media_placeholder_token_id": 163605},
    "minimax_m2": {"auto_map": {"AutoModelForCausalLM": "modeling_minimax_m2.MiniMaxM2ForCausalLM"}, "rotary_dim": 64}
    | {"attn_type_list": [1] * 62, "qk_norm_type": "per_layer", "scoring_func": "sigmoid", "use_qk_norm": True}
    | {"use_mtp": True, "num_mtp_modules": 3, "mtp_transformer_layers": 1, "use_routing_bias": True}
    | {"shared_intermediate_size": 0, "mlp_intermediate_size": 8192, "layernorm_mlp_beta": 1.0},
    "llama4": {"text_config": SCOUT, "boi_token_index": 200080, "image_token_index": 200092},
    "mistral4": {"head_dim": 128, "qk_head_dim": 128, "mlp_bias": False, "sliding_window": None}
    | {"rope_parameters": LONG | {"rope_type": "yarn", "rope_theta": 1e4, "llama_4_scaling_beta": 0.1}},
}


def description_of(model_type, config):
    return describe(Fields(config, family_named(model_type)))


@pytest.mark.parametrize("model_type", PUBLISHED)
def test_the_fields_of_a_published_config_give_no_warning(model_type):
    codes = [each.code for each in description_of(model_type, PUBLISHED[model_type]).remarks]
    assert codes == ["needs-newer-build"] * (model_type == "deepseek_v32")


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("glm4_moe", {"n_shared_experts": 0}),
        ("glm4_moe", {"scoring_func": "softmax"}),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"], "num_hidden_layers": 2}),
        ("glm4_moe_lite", {"q_lora_rank": 768, "num_hidden_layers": 27}),
        ("glm_moe_dsa", {"indexer_rope_interleave": False}),
        ("glm_moe_dsa", {"rope_scaling": LONG}),
        ("deepseek_v32", {"rope_scaling": YARN}),
        ("kimi_k2", {"rope_scaling": LONG | {"beta_fast": 1.0}}),
        ("minimax_m2", {"attn_type_list": [0] * 62}),
        ("minimax_m2", {"qk_norm_type": "per_head"}),
        ("llama4_text", {"use_qk_norm": False}),
        ("llama4_text", {"use_qk_norm": True, "num_local_experts": 128}),
        ("llama4_text", {"num_local_experts": 0, "moe_layers": []}),
        ("llama4_text", {"moe_layers": [0, 2]}),
        ("llama4_text", {"no_rope_layers": [1] * 48}),
        ("llama4_text", {"no_rope_layer_interval": 3}),
        ("llama4_text", {"attention_chunk_size": None}),
        ("llama4_text", {"attention_chunk_size": 64, "max_position_embeddings": 128}),
        ("llama4_text", {"layer_types": ["full_attention"] * 48}),
        ("llama4_text", {"attn_temperature_tuning": False}),
        ("llama4_text", {"floor_scale": 64, "max_position_embeddings": 128}),
        ("llama4_text", {"attn_scale": 0.2}),
        ("llama4_text", {"num_hidden_layers": 3}),
    ],
)
def test_a_field_that_llama_cpp_would_ignore_is_refused_by_name(model_type, changes):
    with pytest.raises(UnsupportedError, match=f"has '{next(iter(changes))}[.'].* would compute a different model"):
        description_of(model_type, changes)


def test_llama_4s_settings_for_long_texts_do_not_matter_in_a_short_context():
    short = {"max_position_embeddings": 4096}
    plain = short | {"attention_chunk_size": None, "attn_temperature_tuning": False}
    assert description_of("llama4_text", plain).keys == description_of("llama4_text", short).keys


def test_llama_4s_single_experts_give_the_same_tensors_as_its_stacks(convert, output):
    config, prefix = CONFIGS["llama4_text"], "model.layers.3.feed_forward.experts."
    arrays = family_weights(config)
    inward, outward = (arrays.pop(prefix + name).swapaxes(1, 2) for name in ("gate_up_proj", "down_proj"))
    stacks = {"gate": inward[:, :32], "up": inward[:, 32:], "down": outward}
    arrays |= {f"{prefix}{n}.{name}_proj.weight": each[n].copy() for name, each in stacks.items() for n in range(5)}
    convert(config, arrays, strict=True)
    found = arrays_in(output)
    assert all(np.array_equal(found[f"blk.3.ffn_{name}_exps.weight"], each) for name, each in stacks.items())


def test_mistral_4s_single_experts_are_stacked(convert, output):
    arrays, prefix = family_weights(CONFIGS["mistral4"]), "model.layers.1.mlp.experts."
    inward, outward = (arrays.pop(prefix + name) for name in ("gate_up_proj", "down_proj"))
    stacks = {"gate": inward[:, :32], "up": inward[:, 32:], "down": outward}
    arrays |= {f"{prefix}{n}.{name}_proj.weight": each[n] for name, each in stacks.items() for n in range(4)}
    convert(CONFIGS["mistral4"], arrays, strict=True)
    assert np.array_equal(arrays_in(output)["blk.1.ffn_gate_up_exps.weight"], inward)


def test_llama_4s_file_may_list_the_layers_with_rope():
    keys = description_of("llama4_text", {}).keys

    def config_with(rotated):
        metadata = {f"llama4.{key}": each for key, each in (keys | {"attention.rope_pattern": rotated}).items()}
        return config_from(Keys(metadata, "llama4"), lambda name, length: None, family_named("llama4_text"))

    assert config_with([True, True, True, False] * 12)["model_type"] == "llama4_text"
    with pytest.raises(UnsupportedError, match="rope_pattern"):
        config_with([True] * 48)


def test_llama_cpps_own_file_of_glm_4_7_flash_need_not_name_the_sigmoid():
    keys = description_of("glm4_moe_lite", {}).keys
    metadata = {f"deepseek2.{key}": each for key, each in keys.items() if key != "expert_gating_func"}
    config = config_from(Keys(metadata, "deepseek2"), lambda name, length: None, family_named("deepseek_v3"))
    assert config["scoring_func"] == "sigmoid"


def test_glm_5s_context_is_limited_to_the_tokens_that_its_indexer_chooses(convert, output):
    report = convert(CONFIGS["glm_moe_dsa"], strict=True)
    assert metadata_in(output)["glm-dsa.context_length"] == 256
    assert any("indexer" in each and "--metadata glm-dsa.context_length=1024" in each for each in report.notes)
    assert config_back(output)["max_position_embeddings"] == 1024


def test_glm_5s_limit_can_be_lifted(convert, output):
    [warning] = convert(CONFIGS["glm_moe_dsa"], metadata={"glm-dsa.context_length": "1024"}).warnings
    assert "wrong beyond 256 tokens" in warning
    assert metadata_in(output)["glm-dsa.context_length"] == 1024


def test_glm_5s_file_comes_back_without_the_indexers_that_only_an_old_build_needs(convert, output):
    convert(CONFIGS["glm_moe_dsa"])
    edit_file(output, {}, without="blk.1.indexer.")
    assert config_back(output)["indexer_types"] == ["full", "shared"]


def test_a_speculative_head_goes_both_ways(convert, output, tmp_path):
    config, hidden = CONFIGS["glm4_moe"], SMALL["hidden_size"]
    arrays = family_weights(config | {"num_hidden_layers": 3})
    arrays["model.layers.2.eh_proj.weight"] = normal(hidden, 2 * hidden, dtype=np.float32)
    for seed, name in enumerate(("enorm", "hnorm", "shared_head.norm")):
        arrays[f"model.layers.2.{name}.weight"] = normal(hidden, dtype=np.float32, seed=seed)
    convert(config, arrays, strict=True)
    assert metadata_in(output)["glm4moe.block_count"] == 3
    assert config_back(output)["num_nextn_predict_layers"] == 1
    assert weightcast.diff(tmp_path / "source/model.safetensors", tmp_path / "back/model.safetensors").equal


def test_a_file_of_deepseek_v2_does_not_pass_for_glm(convert, output):
    convert(CONFIGS["glm4_moe_lite"])
    edit_file(output, {"deepseek2.expert_gating_func": None})
    with pytest.raises(UnsupportedError, match="don't use the sigmoid"):
        config_back(output)
