"""The input `<llama`: a model folder of 1 GB with random BF16 weights, which several features are timed on."""

from pathlib import Path

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def llama(path: Path) -> None:
    """Every row length is a multiple of 256, so that each block type of GGUF fits."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=1536,
        intermediate_size=4096,
        num_hidden_layers=14,
        num_attention_heads=24,
        num_key_value_heads=8,
        tie_word_embeddings=False,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(path)
    tokenizer.save_pretrained(path)


INPUTS = {"llama": llama}
