"""Small sizes for the families with routed experts, as changes to the usual tiny config."""

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
ROUTED = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
ROUTED |= {"n_group": 1, "topk_group": 1}
LATENT = ROUTED | {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32}
LATENT |= {"qk_nope_head_dim": 24, "qk_rope_head_dim": 16, "v_head_dim": 40}
# As in GLM-4.7-Flash, the heads don't divide the width.
FLASH = LATENT | {"num_attention_heads": 3, "num_key_value_heads": 3}
GLM_5 = LATENT | {"index_n_heads": 2, "index_head_dim": 64, "index_topk": 256, "max_position_embeddings": 1024}
MINIMAX = {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 32}
LLAMA_4 = {"num_hidden_layers": 4, "num_local_experts": 5, "head_dim": 32}
LLAMA_4 |= {"intermediate_size": 32, "intermediate_size_mlp": 96}
_TEMPERED = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1, "rope_theta": 1e4}
MISTRAL_4 = LATENT | {"first_k_dense_replace": 0, "rope_parameters": _TEMPERED}
