"""Model folders of 1 GB with random BF16 weights: `<llama`, which several features are timed on, and two with experts.

Every row length is a multiple of 256, so that each block type of GGUF fits. DeepSeek's keys are the exception, as they
are in the real model.
"""

from functools import partial
from pathlib import Path

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA = {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 14}
LLAMA |= {"num_attention_heads": 24, "num_key_value_heads": 8}
# Attention and each expert have the sizes of Qwen3.5-35B-A3B.
QWEN = {"num_hidden_layers": 4, "num_experts": 12}
DEEPSEEK = {"hidden_size": 2048, "intermediate_size": 4096, "num_hidden_layers": 4, "first_k_dense_replace": 1}
DEEPSEEK |= {"num_attention_heads": 16, "num_key_value_heads": 16, "n_routed_experts": 24, "moe_intermediate_size": 512}
DEEPSEEK |= {"num_mtp_layers": 0, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}


def language_model(model_type: str, sizes: dict, path: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokens = {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    config = AutoConfig.for_model(model_type, tie_word_embeddings=False, **tokens, **sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(path)
    tokenizer.save_pretrained(path)


INPUTS = {
    "llama": partial(language_model, "llama", LLAMA),
    "qwen3.5-moe": partial(language_model, "qwen3_5_moe_text", QWEN),
    "deepseek-v3": partial(language_model, "deepseek_v3", DEEPSEEK),
}
