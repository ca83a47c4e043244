"""Fields that published models have beyond those of transformers' classes. None of them may stop a conversion."""

import pytest

from weightcast import UnsupportedError
from weightcast.families.family import Fields, family_named
from weightcast.runtimes.llama_cpp.settings.description import describe

PHI = {"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}, "attention_bias": False}
DEEPSEEK = {"auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}, "ep_size": 1}
DEEPSEEK |= {"aux_loss_alpha": 0.001, "seq_aux": True, "moe_layer_freq": 1, "num_nextn_predict_layers": 1}
DEEPSEEK |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "num_key_value_heads": 128, "attention_bias": False}
QWEN = {"attn_output_gate": True, "output_gate_type": "swish", "mamba_ssm_dtype": "float32", "mlp_only_layers": []}
QWEN |= {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False, "full_attention_interval": 4}
QUIET = {
    "DeepSeek V3": ("deepseek_v3", DEEPSEEK),
    "Qwen3.5": ("qwen3_5", {"text_config": QWEN, "image_token_id": 248056, "vision_config": {"depth": 27}}),
    "Qwen3.5 with experts": ("qwen3_5_moe", {"text_config": QWEN | {"router_aux_loss_coef": 0.001}}),
    "Nemotron 3 Ultra": ("nemotron_h", {"hybrid_override_pattern": "ME*E", "time_step_limit": [0.0, 1e308]}),
    "Phi-4-mini": ("phi3", PHI | {"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False}),
    "a tuned Phi-3": ("phi3", {"auto_map": {"AutoModelForCausalLM": "org/name--modeling_phi3.Phi3ForCausalLM"}}),
    "Qwen3 with experts": ("qwen3_moe", {"norm_topk_prob": True, "use_qk_norm": True, "mlp_only_layers": []}),
    "Qwen2": ("qwen2", {"attention_bias": True, "use_mrope": False, "max_window_layers": 21, "seq_length": 8192}),
    "the first Llama": ("llama", {"max_sequence_length": 2048, "pad_token_id": -1}),
    "SmolLM2": ("llama", {"is_llama_config": True, "rope_interleaved": False, "transformers.js_config": {"a": 1}}),
    "settings for generation": ("llama", {"early_stopping": True, "no_repeat_ngram_size": 3, "max_new_tokens": 9}),
    "settings for training": ("llama", {"attention_probs_dropout_prob": 0.1, "model_name": "a", "flash_attn": True}),
    "Gemma 2": ("gemma2", {"cache_implementation": "hybrid", "hidden_act": "gelu", "sliding_window_size": 4096}),
    "distilgpt2": ("gpt2", {"_num_labels": 1, "n_ctx": 1024, "summary_type": "cls_index", "output_past": True}),
}


def warnings_of(model_type, config):
    return [each.text for each in describe(Fields(config, family_named(model_type))).remarks]


@pytest.mark.parametrize("case", QUIET)
def test_a_field_that_changes_nothing_passes_in_silence(case):
    assert warnings_of(*QUIET[case]) == []


def test_modernbert_has_its_bases_only_under_its_own_names():
    config = {"global_rope_theta": 9000.0, "rope_theta": 300.0, "rope_local_base_freq": 50.0}
    keys = describe(Fields(config, family_named("modernbert"))).keys
    assert (keys["rope.freq_base"], keys["rope.freq_base_swa"]) == (9000, 10000)


def test_apertus_without_a_section_for_rope_has_the_base_of_the_usual_section():
    assert describe(Fields({"rope_theta": 300.0}, family_named("apertus"))).keys["rope.freq_base"] == 12e6


def test_chunked_attention_for_long_texts_is_only_a_warning():
    [found] = warnings_of("qwen2", {"dual_chunk_attention_config": {"chunk_size": 262144, "local_size": 8192}})
    assert "'dual_chunk_attention_config'" in found


def test_gpt_oss_gets_only_the_warning_of_its_unrounded_yarn():
    published = {"experts_per_token": 4, "initial_context_length": 4096, "swiglu_limit": 7.0, "hidden_act": "silu"}
    [found] = warnings_of("gpt_oss", published)
    assert "truncate' as false" in found


@pytest.mark.parametrize(
    ("model_type", "field", "others"),
    [
        ("qwen3", {"attention_bias": True}, {}),
        ("qwen3_moe", {"mlp_only_layers": [1]}, {"norm_topk_prob": True}),
        ("qwen3_5_text", {"attention_bias": True}, {}),
        ("qwen3_5_text", {"rms_norm_eps": 1e-3}, {}),
        ("glm_moe_dsa", {"index_head_dim": 96}, {}),
        ("qwen3_5_text", {"attn_output_gate": False}, {}),
        ("qwen3_5_text", {"linear_value_head_dim": 64}, {}),
        ("qwen3_5_text", {"layer_types": ["full_attention", "linear_attention"]}, {"num_hidden_layers": 2}),
        ("qwen3_5_moe_text", {"shared_expert_intermediate_size": 0}, {}),
        ("deepseek_v3", {"scoring_func": "softmax"}, {}),
        ("deepseek_v3", {"topk_method": "greedy"}, {}),
        ("deepseek_v3", {"moe_layer_freq": 2}, {}),
        ("deepseek_v3", {"attention_bias": True}, {}),
        ("deepseek_v3", {"rms_norm_eps": 0.01}, {}),
        ("deepseek_v3", {"n_shared_experts": 0}, {}),
        ("deepseek_v3", {"q_lora_rank": 1536}, {"num_hidden_layers": 27}),
        ("deepseek_v3", {"rope_scaling": {"type": "linear", "factor": 2}}, {}),
        ("deepseek_v3", {"rope_scaling": {"type": "yarn", "factor": 2, "truncate": False}}, {}),
        ("gpt_oss", {"swiglu_limit": 5.0}, {}),
        ("gpt_oss", {"swiglu_alpha": 1.0}, {}),
        ("gpt_oss", {"attention_bias": False}, {}),
        ("gpt_oss", {"tie_word_embeddings": True}, {}),
    ],
)
def test_a_field_that_llama_cpp_would_ignore_is_refused_and_not_called_removable(model_type, field, others):
    with pytest.raises(UnsupportedError, match=next(iter(field))) as caught:
        warnings_of(model_type, field | others)
    assert "safetensors" in caught.value.remedy


@pytest.mark.parametrize("period", [1, 33])
def test_a_qwen_with_only_one_kind_of_attention_is_refused(period):
    with pytest.raises(UnsupportedError, match="aborts"):
        warnings_of("qwen3_5_text", {"full_attention_interval": period})


def test_a_gemma_cut_down_to_sliding_layers_is_refused():
    assert warnings_of("gemma3_text", {"num_hidden_layers": 6}) == []
    with pytest.raises(UnsupportedError, match="aborts"):
        warnings_of("gemma3_text", {"num_hidden_layers": 5})


def test_modernberts_sliding_window_is_half_of_its_window_and_wins():
    fields = Fields({"local_attention": 128, "sliding_window": 10}, family_named("modernbert"))
    assert describe(fields).keys["attention.sliding_window"] == 20
