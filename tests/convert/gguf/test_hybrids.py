"""Granite, LFM, Nemotron-H, Falcon-H1 and Kimi Linear: their configs and layouts. tests/interop checks their logits."""

import json
import math

import ml_dtypes
import numpy as np
import pytest

import weightcast
from support import gguf_files, normal
from support.language_models import (
    CONFIG,
    arrays_in,
    assert_close,
    metadata_in,
    save_language_model,
    stored_weights,
    types_in,
)

# Each has the fields of its makers' config, with smaller sizes.
GRANITE = {"model_type": "granite", "attention_multiplier": 0.015625, "embedding_multiplier": 12, "logits_scaling": 4}
GRANITE |= {"residual_multiplier": 0.263, "attention_bias": False, "rope_scaling": None, "rope_theta": 10000000}
GRANITE |= {"tie_word_embeddings": True, "intermediate_size": 32}
GRANITE_EXPERTS = GRANITE | {"model_type": "granitemoe", "num_local_experts": 2, "num_experts_per_tok": 1}
GRANITE_EXPERTS |= {"output_router_logits": False, "router_aux_loss_coef": 0.001}
MAMBA = {"mamba_chunk_size": 256, "mamba_conv_bias": True, "mamba_d_conv": 4, "mamba_d_head": 16, "mamba_d_state": 8}
MAMBA |= {"mamba_expand": 2, "mamba_n_groups": 2, "mamba_n_heads": 8, "mamba_proj_bias": False}
GRANITE_4_H = GRANITE_EXPERTS | MAMBA | {"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"]}
GRANITE_4_H |= {"init_method": "mup", "normalization_function": "rmsnorm", "position_embedding_type": "nope"}
GRANITE_4_H |= {"shared_intermediate_size": 32}
GRANITE_4 = GRANITE_4_H | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
GRANITE_4 |= {"num_local_experts": 0, "num_experts_per_tok": 0}
LFM2 = {"model_type": "lfm2", "block_auto_adjust_ff_dim": True, "block_dim": 64, "block_ff_dim": 80, "num_heads": 4}
LFM2 |= {"block_ffn_dim_multiplier": 1.0, "block_multiple_of": 32, "block_norm_eps": 1e-5, "block_use_swiglu": True}
LFM2 |= {"block_mlp_init_scale": 1.0, "block_out_init_scale": 1.0, "block_use_xavier_init": True, "use_pos_enc": True}
LFM2 |= {"conv_L_cache": 3, "conv_bias": False, "conv_dim": 64, "conv_dim_out": 64, "conv_use_xavier_init": True}
LFM2 |= {"full_attn_idxs": [1], "norm_eps": 1e-5, "rope_theta": 1e6, "theta": 1e6, "tie_embedding": True}
LFM2_EXPERTS = {"model_type": "lfm2_moe", "layer_types": ["conv", "full_attention"], "intermediate_size": 32}
LFM2_EXPERTS |= {"num_dense_layers": 1, "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
LFM2_EXPERTS |= {"norm_topk_prob": True, "routed_scaling_factor": 1.0, "use_expert_bias": True}
NEMOTRON = {"model_type": "nemotron_h", "hybrid_override_pattern": "M*-", "num_hidden_layers": 3, "expand": 2}
NEMOTRON |= {"auto_map": {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"}, "chunk_size": 128}
NEMOTRON |= {"attention_head_dim": 16, "attention_bias": False, "conv_kernel": 4, "hidden_dropout": 0.0, "n_groups": 2}
NEMOTRON |= {"layer_norm_epsilon": 1e-5, "rms_norm_eps": 1e-5, "mamba_head_dim": 8, "mamba_num_heads": 4}
NEMOTRON |= {"mamba_hidden_act": "silu", "mamba_proj_bias": False, "mlp_bias": False, "mlp_hidden_act": "relu2"}
NEMOTRON |= {"mamba_num_groups": 2, "mamba_state_dim": 8, "ssm_state_size": 8, "intermediate_size": 32}
NEMOTRON |= {"num_logits_to_keep": 1, "rescale_prenorm_residual": True, "residual_in_fp32": False, "use_bias": False}
NEMOTRON |= {"sliding_window": None, "time_step_floor": 1e-4, "time_step_limit": [0.0, math.inf], "time_step_max": 0.1}
NEMOTRON |= {"time_step_min": 0.001, "use_conv_bias": True, "use_mamba_kernels": True}
NEMOTRON_3 = NEMOTRON | {"hybrid_override_pattern": "M*E", "n_routed_experts": 2, "num_experts_per_tok": 1}
NEMOTRON_3 |= {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32, "n_shared_experts": 1}
NEMOTRON_3 |= {"n_group": 1, "topk_group": 1, "norm_topk_prob": True, "routed_scaling_factor": 2.5, "norm_eps": 1e-5}
NEMOTRON_3 |= {"partial_rotary_factor": 1.0, "rope_theta": 10000, "mamba_ssm_cache_dtype": "float32"}
FALCON = MAMBA | {"model_type": "falcon_h1", "mamba_d_ssm": 32, "mamba_d_head": 4, "intermediate_size": 32}
FALCON |= {"attn_layer_indices": None, "mamba_use_mlp": True, "mlp_expansion_factor": 8, "projectors_bias": False}
FALCON |= {"mamba_norm_before_gate": False, "mamba_rms_norm": True, "rope_theta": 1e11, "num_hidden_layers": 1}
MULTIPLIERS = {"embedding_multiplier": 5.66, "lm_head_multiplier": 0.0156, "mlp_multipliers": [0.354, 0.078]}
MULTIPLIERS |= {"ssm_in_multiplier": 0.5, "ssm_multipliers": [0.354, 0.25, 0.177, 0.5, 1.0]}
FULL_ROPE = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5}
ROPES = {"full_attention": FULL_ROPE, "sliding_attention": {"rope_type": "default", "rope_theta": 10000}}
LFM3 = {"model_type": "lfm3", "num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "sliding_attention"]}
LFM3 |= {"conv_L_cache": 7, "conv_bias": False, "sliding_window": 32, "use_sandwich_norm": True, "norm_eps": 1e-5}
LFM3 |= {"rope_parameters": ROPES, "intermediate_size": 32}
KIMI_MIXER = {"full_attn_layers": [2], "kda_layers": [1], "head_dim": 8, "num_heads": 4, "short_conv_kernel_size": 4}
KIMI = {"model_type": "kimi_linear", "linear_attn_config": KIMI_MIXER, "head_dim": 72, "model_max_length": 256}
KIMI |= {"auto_map": {"AutoModelForCausalLM": "modeling_kimi.KimiLinearForCausalLM"}, "first_k_dense_replace": 1}
KIMI |= {"kv_lora_rank": 32, "q_lora_rank": None, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8}
KIMI |= {"mla_use_nope": True, "moe_intermediate_size": 32, "moe_layer_freq": 1, "moe_renormalize": True}
KIMI |= {"moe_router_activation_func": "sigmoid", "num_expert_group": 1, "num_experts": 2, "num_experts_per_token": 1}
KIMI |= {"num_nextn_predict_layers": 0, "num_shared_experts": 1, "rope_scaling": None, "rope_theta": 10000.0}
KIMI |= {"routed_scaling_factor": 2.446, "topk_group": 1, "use_grouped_topk": True, "intermediate_size": 32}
ARCHITECTURES = {
    "lfm3": LFM3,
    "kimi-linear": KIMI,
    "granite": GRANITE_4,
    "granitemoe": GRANITE_EXPERTS,
    "granitehybrid": GRANITE_4_H,
    "lfm2": LFM2,
    "lfm2moe": LFM2_EXPERTS,
    "nemotron_h": NEMOTRON,
    "nemotron_h_moe": NEMOTRON_3,
    "falcon-h1": FALCON,
}


def weights(config, dtype=np.float32):
    return stored_weights(CONFIG | config, dtype)


@pytest.fixture
def convert(tmp_path, output):
    def to_gguf(config, arrays=None, **options):
        source = save_language_model(tmp_path / "source", arrays or weights(config), **config)
        return weightcast.convert(source, output, strict=True, **options)

    return to_gguf


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_published_config_passes_and_its_model_comes_back(architecture, convert, output, tmp_path):
    convert(config := ARCHITECTURES[architecture])
    assert metadata_in(output)["general.architecture"] == architecture
    weightcast.convert(output, tmp_path / "back", strict=True)
    assert_close(arrays_in(tmp_path / "back"), weights(config), 1e-6)
    weightcast.convert(tmp_path / "back", tmp_path / "again.gguf", strict=True)
    assert metadata_in(tmp_path / "again.gguf") == metadata_in(output)


@pytest.mark.parametrize(
    ("config", "changes", "cause"),
    [
        (GRANITE_4_H, {"mamba_expand": 1, "mamba_d_head": 8}, "'mamba_expand' as 1, but llama.cpp always takes 2"),
        (GRANITE_4_H, {"mamba_proj_bias": True}, "gives the mixer's matrices no bias"),
        (GRANITE_4_H, {"time_step_limit": [0.0, 0.1]}, "never limits the time steps"),
        (GRANITE_4_H, {"mamba_d_state": 48}, "needs a divisor of the mixer's width of 128"),
        (GRANITE_4_H, {"layer_types": ["mamba"] * 2}, "no layer of the model has full_attention"),
        (LFM2, {"full_attn_idxs": [0, 1]}, "no layer of the model has conv"),
        (LFM2, {"conv_bias": True}, "'conv_bias' as true"),
        (LFM2, {"layer_types": ["conv", "sliding_attention"]}, "knows only conv, full_attention"),
        (LFM2_EXPERTS, {"norm_topk_prob": False}, "'norm_topk_prob' as false"),
        (NEMOTRON_3, {"hybrid_override_pattern": "M*E-", "num_hidden_layers": 4}, "both plain networks and experts"),
        (NEMOTRON_3, {"mlp_bias": True}, "'mlp_bias' as true"),
        (FALCON, {"mamba_norm_before_gate": True}, "always applies the gate first"),
        (KIMI, {"q_lora_rank": 32}, "'q_lora_rank' as 32"),
        (KIMI, {"linear_attn_config": KIMI_MIXER | {"num_heads": 2}}, "also takes that for the mixer's 2 heads"),
        (LFM3, {"use_attention_gate": False}, "'use_attention_gate' as false"),
        (FALCON, {"attention_bias": True}, "'attention_bias' as true"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused_and_fits_a_folder(config, changes, cause, convert, tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match=cause):
        convert(config | changes)
    weightcast.convert(tmp_path / "source", tmp_path / "folder", strict=True)


def test_lfm2s_width_is_two_thirds_of_the_configs_rounded_up(convert, output):
    convert(LFM2)
    assert arrays_in(output)["blk.0.ffn_up.weight"].shape == (64, 64)


@pytest.mark.parametrize(("fraction", "divisors"), [(0.5, [1] * 4 + [1e30] * 4), (1, [1] * 8)])
def test_lfm3s_fraction_needs_the_kind_of_rope_that_heeds_it(fraction, divisors, convert, output):
    with pytest.raises(weightcast.UnsupportedError, match="Set that 'rope_type' to \"proportional\""):
        convert(LFM3 | {"rope_parameters": ROPES | {"full_attention": FULL_ROPE | {"rope_type": "default"}}})
    convert(LFM3 | {"rope_parameters": ROPES | {"full_attention": FULL_ROPE | {"partial_rotary_factor": fraction}}})
    assert np.array_equal(arrays_in(output)["rope_freqs.weight"], np.float32(divisors))


def test_nemotrons_layers_are_checked_in_a_config_that_only_lists_them(tmp_path):
    arrays = weights(NEMOTRON)
    del arrays["backbone.layers.0.mixer.D"]
    listed = {"layers_block_type": ["linear_attention", "full_attention", "mlp"], "hybrid_override_pattern": None}
    source = save_language_model(tmp_path / "source", arrays, **NEMOTRON | listed)
    config = json.loads((source / "config.json").read_text())
    del config["num_hidden_layers"]
    (source / "config.json").write_text(json.dumps(config))
    with pytest.raises(weightcast.Error, match=r"layers\.0\.mixer\.D"):
        weightcast.convert(source, tmp_path / "copy", strict=True)


def test_nemotrons_speculative_head_is_left_out(convert):
    arrays = weights(NEMOTRON_3) | {"mtp.layers.0.norm.weight": normal(64, dtype=np.float32)}
    report = convert(NEMOTRON_3 | {"num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E"}, arrays)
    assert any("speculative decoding" in note for note in report.notes)


def test_falcons_multiplied_matrices_are_rounded_once_to_their_own_type(convert, output):
    report = convert(FALCON | MULTIPLIERS, arrays := weights(FALCON, ml_dtypes.bfloat16))
    assert any("config's multipliers" in note for note in report.notes)
    factors = np.repeat(np.float32(0.5 * np.array(MULTIPLIERS["ssm_multipliers"])), [32, 32, 16, 16, 8])
    expected = arrays["model.layers.0.mamba.in_proj.weight"].astype(np.float32) * factors[:, None]
    assert np.array_equal(arrays_in(output)["blk.0.ssm_in.weight"], expected.astype(ml_dtypes.bfloat16))
    assert {types_in(output)[f"{name}.weight"] for name in ("token_embd", "output", "blk.0.ssm_in")} == {"BF16"}


def resave(path, keys):
    gguf_files.save(path, {name: gguf_files.plain(array) for name, array in arrays_in(path).items()}, keys)


def test_kimi_linear_from_llama_cpps_script_still_normalises_its_experts_weights(convert, output, tmp_path):
    convert(KIMI)
    keys = gguf_files.keys_in(output) | {"kimi-linear.attention.value_length": ("u32", 72)}
    del keys["kimi-linear.expert_weights_norm"]
    resave(output, keys)
    weightcast.convert(output, tmp_path / "back", strict=True)
    assert json.loads((tmp_path / "back/config.json").read_text())["moe_renormalize"] is True


def test_granite_4_from_llama_cpps_script_comes_back_as_the_earlier_granite(convert, output, tmp_path):
    convert(GRANITE_4)
    keys = gguf_files.keys_in(output)
    del keys["granite.transformers.model_type"]
    spare = {"expert_count": 0, "expert_shared_feed_forward_length": 32, "ssm.inner_size": 128, "ssm.state_size": 8}
    keys |= {f"granite.{key}": ("u32", count) for key, count in spare.items()}
    keys["granite.rope.scaling.finetuned"] = ("bool", True)
    resave(output, keys)
    weightcast.convert(output, tmp_path / "back", strict=True)
    assert arrays_in(tmp_path / "back").keys() == weights(GRANITE).keys()
    weightcast.convert(output, tmp_path / "lent", files_from=tmp_path / "source", strict=True)
    assert_close(arrays_in(tmp_path / "lent"), weights(GRANITE_4), 0)
