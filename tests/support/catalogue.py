"""A tiny random model of every family, as transformers saves it in BF16. Each row is a multiple of 128 values long.

`tiny_folder("qwen3-moe")` builds one when it is first asked for, and keeps it in build/ for all tests. Never edit it.
"""

# Keywords keep the configs short.
# ruff: noqa: C408

import copy
import inspect
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import tokenizers
import torch
import transformers

from support import ROOT, sha256
from support.language_models import edit_config

IDS = dict(vocab_size=384, pad_token_id=256, bos_token_id=257, eos_token_id=258)
CORE = dict(
    IDS,
    hidden_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=1024,
)
DENSE = dict(CORE, intermediate_size=256)
HEADS = dict(DENSE, head_dim=64)
FOUR = dict(num_hidden_layers=4)
QWEN_MOE = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=256)
SHARED = dict(QWEN_MOE, shared_expert_intermediate_size=128)
DELTA = dict(
    CORE | FOUR,
    head_dim=64,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
)
INDEXED = dict(output_gate_type="sigmoid", hc_lowrank=32, indexer_n_heads=2, indexer_head_dim=64)
ROUTED = dict(n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=256, n_group=1, topk_group=1)
LATENT = dict(
    DENSE,
    num_key_value_heads=4,
    kv_lora_rank=128,
    q_lora_rank=128,
    qk_rope_head_dim=32,
    qk_nope_head_dim=32,
    v_head_dim=32,
)
MLA = dict(LATENT | ROUTED, scoring_func="sigmoid", topk_method="noaux_tc")
DSA = dict(MLA, first_k_dense_replace=1, index_n_heads=2, index_head_dim=64, index_topk=128)
MAMBA = dict(mamba_n_heads=8, mamba_d_state=16, mamba_chunk_size=16)
GEMMA = dict(HEADS, num_hidden_layers=6, sliding_window=16)
GEMMA4 = dict(GEMMA, global_head_dim=128, vocab_size_per_layer_input=384, final_logit_softcapping=30.0)
ENCODER = dict(vocab_size=384, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4)
VIT = dict(hidden_size=128, intermediate_size=256, num_hidden_layers=1, num_attention_heads=4)
QWEN_VIT = dict(depth=1, hidden_size=128, intermediate_size=256, num_heads=4, out_hidden_size=128)
QWEN3_VIT = dict(QWEN_VIT, num_position_embeddings=16, patch_size=4)
PICTURES = dict(image_token_id=300, video_token_id=301)


def mrope(*sections, **more):
    return dict(rope_parameters=dict(rope_type="default", rope_theta=1e6, mrope_section=list(sections), **more))


QWEN35_ROPE = mrope(3, 3, 2, mrope_interleaved=True, partial_rotary_factor=0.25)
QWEN3_ROPE = mrope(12, 10, 10, mrope_interleaved=True)
LM, VLM, PLAIN, SCORER = (
    "AutoModelForCausalLM",
    "AutoModelForImageTextToText",
    "AutoModel",
    "AutoModelForSequenceClassification",
)


class Tiny(NamedTuple):
    auto_class: str
    model_type: str
    fields: dict


def family(auto_class, model_type, base=None, **fields):
    return Tiny(auto_class, model_type, (base or {}) | fields)


def with_vision(model_type, text, vision, **fields):
    return family(VLM, model_type, text_config=text, vision_config=vision, **fields)


CATALOGUE = {
    "llama3": family(LM, "llama", DENSE),
    "llama4": with_vision(
        "llama4",
        dict(HEADS | FOUR, intermediate_size_mlp=256, num_local_experts=4),
        dict(
            VIT,
            intermediate_size=512,
            image_size=28,
            vision_output_dim=128,
            projector_input_dim=128,
            projector_output_dim=128,
        ),
    ),
    "qwen2.5": family(LM, "qwen2", DENSE),
    "qwen2.5-vl": with_vision(
        "qwen2_5_vl", DENSE | mrope(4, 6, 6), dict(QWEN_VIT, fullatt_block_indexes=[0]), **PICTURES
    ),
    "qwen3": family(LM, "qwen3", HEADS, tie_word_embeddings=True),
    "qwen3-moe": family(LM, "qwen3_moe", HEADS | QWEN_MOE, norm_topk_prob=True),
    "qwen3-vl": with_vision("qwen3_vl", HEADS | QWEN3_ROPE, dict(QWEN3_VIT, deepstack_visual_indexes=[0]), **PICTURES),
    "qwen3-vl-moe": with_vision(
        "qwen3_vl_moe",
        dict(HEADS | QWEN_MOE | QWEN3_ROPE, norm_topk_prob=True),
        dict(QWEN3_VIT, deepstack_visual_indexes=[0]),
        **PICTURES,
    ),
    "qwen3-next": family(LM, "qwen3_next", DELTA | SHARED, intermediate_size=256),
    "qwen3.5": with_vision("qwen3_5", dict(DELTA | QWEN35_ROPE, intermediate_size=256), QWEN3_VIT, **PICTURES),
    "qwen3.5-text": family(LM, "qwen3_5_text", DELTA | QWEN35_ROPE, intermediate_size=256),
    "qwen3.5-moe": with_vision("qwen3_5_moe", DELTA | SHARED | QWEN35_ROPE, QWEN3_VIT, **PICTURES),
    "qwen4": with_vision("qwen4", dict(DELTA | INDEXED | QWEN35_ROPE, intermediate_size=256), QWEN3_VIT, **PICTURES),
    "qwen4-exp": with_vision(
        "qwen4_exp",
        DELTA | SHARED | INDEXED | dict(indexer_kv_heads=1, indexer_budget=256, indexer_compress_ratio=4) | QWEN35_ROPE,
        dict(QWEN3_VIT, deepstack_visual_indexes=[]),
        **PICTURES,
    ),
    "qwen4-moe": with_vision(
        "qwen4_moe", DELTA | SHARED | INDEXED | QWEN35_ROPE, dict(QWEN3_VIT, deepstack_visual_indexes=[]), **PICTURES
    ),
    "gemma3": with_vision(
        "gemma3",
        dict(GEMMA, query_pre_attn_scalar=64),
        dict(VIT, image_size=28, patch_size=14, vision_use_head=False),
        mm_tokens_per_image=4,
        image_token_index=300,
    ),
    "gemma3n-text": family(
        LM,
        "gemma3n_text",
        GEMMA,
        num_hidden_layers=10,
        num_kv_shared_layers=0,
        vocab_size_per_layer_input=384,
        activation_sparsity_pattern=[0.95] * 10,
    ),
    "gemma4-e": with_vision(
        "gemma4",
        dict(
            GEMMA4,
            num_hidden_layers=8,
            num_kv_shared_layers=2,
            hidden_size_per_layer_input=128,
            use_double_wide_mlp=True,
            layer_types=["sliding_attention", "full_attention"] * 4,
        ),
        dict(VIT, num_key_value_heads=4, head_dim=32, position_embedding_size=16, use_clipped_linears=True),
        **PICTURES,
    ),
    "gemma4-moe": with_vision(
        "gemma4",
        dict(
            GEMMA4,
            hidden_size_per_layer_input=0,
            enable_moe_block=True,
            num_experts=4,
            top_k_experts=2,
            moe_intermediate_size=256,
            attention_k_eq_v=True,
            num_global_key_value_heads=1,
        ),
        dict(VIT, num_key_value_heads=4, head_dim=32, position_embedding_size=16),
        **PICTURES,
    ),
    "gemma4-unified": family(
        LM, "gemma4_unified_text", GEMMA, global_head_dim=128, attention_k_eq_v=True, num_global_key_value_heads=1
    ),
    "gpt-oss": family(
        LM,
        "gpt_oss",
        HEADS,
        intermediate_size=128,
        num_local_experts=4,
        num_experts_per_tok=2,
        sliding_window=16,
        max_position_embeddings=131072,
    ),
    "glm4": family(LM, "glm4", HEADS),
    "glm4.5-moe": family(LM, "glm4_moe", HEADS | ROUTED, use_qk_norm=True, num_mtp_layers=0),
    "glm4.7-flash": family(LM, "glm4_moe_lite", MLA, first_k_dense_replace=1),
    "glm5": family(LM, "glm_moe_dsa", DSA),
    "glm5-next": with_vision(
        "glm5_next",
        dict(
            DSA | FOUR,
            qk_rope_head_dim=0,
            mhc=True,
            mla_use_nope=True,
            indexer_rope_interleave=True,
            linear_head_dim=32,
            linear_num_heads=4,
        ),
        dict(QWEN_VIT, projection_intermediate_size=128),
        **PICTURES,
    ),
    "deepseek-v3": family(LM, "deepseek_v3", MLA, first_k_dense_replace=1, num_mtp_layers=0),
    "deepseek-v3.2": family(LM, "deepseek_v32", DSA),
    "deepseek-v4": family(
        LM,
        "deepseek_v4",
        CORE | FOUR,
        num_key_value_heads=1,
        head_dim=512,
        q_lora_rank=128,
        o_groups=2,
        o_lora_rank=128,
        n_routed_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=256,
        index_n_heads=2,
        index_head_dim=128,
        num_nextn_predict_layers=0,
    ),
    "kimi-k2.5": with_vision(
        "kimi_k25",
        dict(MLA, model_type="deepseek_v3", first_k_dense_replace=1, num_mtp_layers=0),
        dict(VIT, pos_emb_height=4, pos_emb_width=4),
        projection_hidden_size=128,
        architectures=["KimiK25ForConditionalGeneration"],
        tie_word_embeddings=False,
        **PICTURES,
    ),
    "kimi-linear": family(
        LM,
        "kimi_linear",
        LATENT | FOUR,
        q_lora_rank=None,
        mla_use_nope=True,
        first_k_dense_replace=1,
        linear_attn_config=dict(
            kda_layers=[1, 2, 3], full_attn_layers=[4], head_dim=32, num_heads=4, short_conv_kernel_size=4
        ),
        num_local_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=256,
        linear_head_dim=32,
        linear_num_heads=4,
        layer_types=["linear_attention"] * 3 + ["full_attention"],
    ),
    "minimax-m2": family(
        LM,
        "minimax_m2",
        HEADS,
        rotary_dim=64,
        use_routing_bias=True,
        scoring_func="sigmoid",
        num_local_experts=4,
        num_experts_per_tok=2,
    ),
    "mistral": family(LM, "mistral", DENSE, sliding_window=None),
    "mistral-small3": with_vision(
        "mistral3",
        dict(HEADS, model_type="mistral", sliding_window=None),
        dict(VIT, image_size=32),
        image_token_index=300,
        tie_word_embeddings=False,
    ),
    "ministral3": with_vision(
        "mistral3",
        dict(HEADS, model_type="ministral3", max_position_embeddings=262144),
        dict(VIT, image_size=32),
        image_token_index=300,
    ),
    "mistral4": with_vision(
        "mistral3",
        dict(MLA, model_type="mistral4", max_position_embeddings=1048576),
        dict(VIT, image_size=32),
        image_token_index=300,
        tie_word_embeddings=False,
    ),
    "granite": family(
        LM,
        "granite",
        DENSE,
        embedding_multiplier=3.0,
        logits_scaling=2.0,
        residual_multiplier=0.5,
        attention_multiplier=0.1,
    ),
    "granite4-h": family(
        LM,
        "granitemoehybrid",
        DENSE | MAMBA,
        num_local_experts=0,
        num_experts_per_tok=0,
        shared_intermediate_size=256,
        attention_multiplier=0.1,
        layer_types=["mamba", "attention"],
        position_embedding_type="nope",
    ),
    "granite4-h-moe": family(
        LM,
        "granitemoehybrid",
        DENSE | MAMBA,
        num_local_experts=4,
        shared_intermediate_size=256,
        attention_multiplier=0.1,
        layer_types=["mamba", "attention"],
        position_embedding_type="nope",
    ),
    "smollm3": family(LM, "smollm3", DENSE | FOUR),
    "olmo2": family(LM, "olmo2", DENSE),
    "olmo3": family(LM, "olmo3", DENSE | FOUR, sliding_window=16),
    "lfm2": family(
        LM,
        "lfm2",
        DENSE,
        block_auto_adjust_ff_dim=False,
        block_dim=128,
        conv_dim=128,
        layer_types=["conv", "full_attention"],
    ),
    "lfm2-moe": family(LM, "lfm2_moe", DENSE | QWEN_MOE, num_dense_layers=1, layer_types=["conv", "full_attention"]),
    "lfm3": family(LM, "lfm3", HEADS, layer_types=["conv", "full_attention"]),
    "nemotron-h": family(
        LM,
        "nemotron_h",
        {k: v for k, v in (HEADS | ROUTED).items() if k != "num_hidden_layers"},
        layers_block_type=["mamba", "moe", "attention", "moe"],
        moe_shared_expert_intermediate_size=256,
        mamba_num_heads=8,
        mamba_head_dim=32,
        ssm_state_size=16,
        n_groups=2,
        chunk_size=16,
        use_mamba_kernels=False,
    ),
    "falcon-h1": family(LM, "falcon_h1", DENSE | MAMBA, mamba_d_ssm=256, head_dim=32),
    "cohere2": family(LM, "cohere2", DENSE | FOUR, sliding_window=16),
    "phi4": family(LM, "phi3", DENSE, original_max_position_embeddings=1024),
    "seed-oss": family(LM, "seed_oss", HEADS),
    "apertus": family(LM, "apertus", DENSE, max_position_embeddings=65536),
    "mixtral": family(LM, "mixtral", DENSE, num_local_experts=4),
    "gemma2": family(LM, "gemma2", HEADS, sliding_window=16, query_pre_attn_scalar=64),
    "gemma3-text": family(LM, "gemma3_text", GEMMA, query_pre_attn_scalar=64),
    "granite-moe": family(LM, "granitemoe", DENSE, num_local_experts=4, attention_multiplier=0.1),
    "llama4-text": family(LM, "llama4_text", HEADS | FOUR, intermediate_size_mlp=256, num_local_experts=4),
    "qwen2-vl": with_vision(
        "qwen2_vl", DENSE | mrope(4, 6, 6), dict(depth=1, embed_dim=128, hidden_size=128, num_heads=4), **PICTURES
    ),
    "idefics3": with_vision(
        "idefics3", dict(DENSE, model_type="llama"), dict(VIT, image_size=64), image_token_id=300, pad_token_id=256
    ),
    "gpt2": family(LM, "gpt2", IDS, n_embd=128, n_layer=2, n_head=4),
    "smolvlm": with_vision(
        "smolvlm", dict(DENSE, model_type="llama"), dict(VIT, image_size=64), image_token_id=300, pad_token_id=256
    ),
    "bert": family(PLAIN, "bert", ENCODER),
    "xlm-r-reranker": family(SCORER, "xlm-roberta", ENCODER, num_labels=1),
    "modernbert": family(PLAIN, "modernbert", ENCODER | IDS, num_hidden_layers=3, cls_token_id=257, sep_token_id=258),
    "embeddinggemma": family(PLAIN, "gemma3_text", GEMMA, query_pre_attn_scalar=64, use_bidirectional_attention=True),
    "qwen3-embedding": family(PLAIN, "qwen3", HEADS, tie_word_embeddings=True),
    "qwen3-reranker": family(SCORER, "qwen3", HEADS, num_labels=1, tie_word_embeddings=True),
}
# Further model types with the layers of one of those: language models without their tower, and RoBERTa's twins.
VARIANTS = {
    f"{name}-text": family(
        LM,
        model_type,
        {key: each for key, each in CATALOGUE[name].fields["text_config"].items() if key != "model_type"},
    )
    for name, model_type in {
        "qwen3.5-moe": "qwen3_5_moe_text",
        "qwen4-exp": "qwen4_exp_text",
        "gemma4-e": "gemma4_text",
        "gemma4-moe": "gemma4_text",
        "ministral3": "ministral3",
    }.items()
}
VARIANTS |= {name: family(PLAIN, name, ENCODER) for name in ("roberta", "camembert")}
_ALL = CATALOGUE | VARIANTS


@cache
def tiny_folder(name):
    recipe = (_ALL[name], transformers.__version__, *map(inspect.getsource, (_random_model, _byte_tokenizer)))
    folder = ROOT / "build" / "tiny-models" / f"{name}-{sha256(repr(recipe).encode())[:8]}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            _random_model(_ALL[name]).save_pretrained(staged := Path(scratch, "model"))
            # transformers saves the name of its own class, which is not always the published one.
            if classes := _ALL[name].fields.get("architectures"):
                edit_config(staged, architectures=classes)
            _byte_tokenizer().save_pretrained(staged)
            if not folder.exists():
                staged.rename(folder)
    return folder


def loaded(name, folder=None, dtype=torch.float32):
    """The model, or a conversion of it, in transformers, which must find each tensor and use each."""
    model, loading = getattr(transformers, _ALL[name].auto_class).from_pretrained(
        folder or tiny_folder(name), dtype=dtype, attn_implementation="eager", output_loading_info=True
    )
    assert not any(loading.values()), loading
    return model.eval()


def _random_model(tiny):
    """Every tensor is random, so that none can be lost or swapped unnoticed, and scaled so that each layer matters."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(tiny.model_type, **copy.deepcopy(tiny.fields))
    model = getattr(transformers, tiny.auto_class).from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if parameter.ndim >= 2:
            is_kernel = "conv" in name and parameter.shape[-1] < 8
            spread = 0.3 if is_kernel else 0.7 / max(parameter.shape[-1], 128) ** 0.5
            parameter.data = spread * torch.randn_like(parameter)
        elif parameter.is_floating_point():
            parameter.data = parameter.nan_to_num(0, 0, 0) + 0.1 * torch.randn_like(parameter)
        # These don't scale their attention scores, which would make rounding chaotic.
        if "q_norm" in name and tiny.model_type.startswith(("gemma3n", "gemma4")):
            parameter.data *= 0.1
    return model


def _byte_tokenizer():
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<pad>", "<s>", "</s>", "ab"]
    tokens += [f"<{number}>" for number in range(len(tokens), IDS["vocab_size"])]
    numbers = {token: number for number, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, [("a", "b")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    special = {"pad_token": "<pad>", "unk_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)
