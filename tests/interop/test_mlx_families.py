"""Each family in mlx-lm itself, against transformers and against what `mlx_lm.convert` writes."""

import json

import numpy as np
import pytest
import torch
import transformers

import weightcast
from support.catalogue import CATALOGUE, _random_model, loaded, tiny_folder

TOKENS = [(7 * number * number + 3 * number) % 250 for number in range(5, 69)]
NOT_IN_MLX_LM = (
    *("qwen4", "qwen4-exp", "qwen4-moe", "glm5-next", "deepseek-v4", "lfm3", "idefics3", "smolvlm"),
    *("bert", "xlm-r-reranker", "modernbert", "embeddinggemma", "qwen3-reranker"),
)
FAMILIES = [name for name in CATALOGUE if name not in (*NOT_IN_MLX_LM, "qwen3-embedding")]
# mlx-lm ignores Gemma 2's window and rounds gpt-oss's yarn, so only this many tokens are right. Both get a warning.
RIGHT_TOKENS = {"gemma2": 16, "gpt-oss": 16}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


def rope(kind="default", base=500.0, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": base, **more}}


YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
LOCAL_ROPE = {SLIDING: rope(base=50.0)["rope_parameters"], FULL: rope("linear", factor=4.0)["rope_parameters"]}
# Other sizes, settings and patterns of layers, each as changes to one of the catalogue's models.
VARIANTS = {
    "llama3 scaled": rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **YARN)
    | {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "tie_word_embeddings": True},
    "llama3 yarn with its own factor": rope("yarn", attention_factor=1.4, **YARN),
    "qwen2.5 yarn with one mscale": rope("yarn", mscale=0.3, **YARN),
    "qwen3-moe with dense layers": {"num_hidden_layers": 4, "decoder_sparse_step": 2, "norm_topk_prob": False} | rope(),
    "qwen3.5-text every second": {
        "layer_types": [LINEAR, FULL] * 2,
        "linear_value_head_dim": 64,
        "attention_bias": True,
    },
    "qwen3-next with a dense layer": {"mlp_only_layers": [1], "norm_topk_prob": False, "tie_word_embeddings": True},
    "gemma3-text untied": {"layer_types": [SLIDING, SLIDING, FULL] * 2, "rope_parameters": LOCAL_ROPE}
    | {"tie_word_embeddings": False, "query_pre_attn_scalar": 100},
    "gemma3n-text with shared keys": {"num_kv_shared_layers": 4, "laurel_rank": 32},
    "deepseek-v3 in halves": rope("yarn", mscale=1.0, mscale_all_dim=0.7, **YARN)
    | {"rope_interleave": False, "q_lora_rank": None, "v_head_dim": 48, "tie_word_embeddings": True}
    | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "n_shared_experts": 2},
    "deepseek-v3.2 choosing few": {"index_topk": 32, "index_n_heads": 16},
    "glm5 choosing few": {"index_topk": 32, "index_n_heads": 16},
    "minimax-m2 partly rotated": rope(partial_rotary_factor=0.5) | {"rotary_dim": 32},
    "llama4-text in chunks": {"attention_chunk_size": 16, "floor_scale": 8, "interleave_moe_layer_step": 2},
    "gpt-oss rounded": rope("yarn", truncate=True, **YARN) | {"layer_types": [FULL, SLIDING], "intermediate_size": 64},
    "granite4-h with rope": {"position_embedding_type": "rope", "shared_intermediate_size": 64} | rope(),
    "smollm3 with windows": {"no_rope_layers": [1, 0, 1, 0], "use_sliding_window": True, "sliding_window": 8},
    "olmo3 scaled": {
        "rope_parameters": {SLIDING: rope()["rope_parameters"], FULL: rope("yarn", **YARN)["rope_parameters"]}
    },
    "lfm2 adjusted": {"block_auto_adjust_ff_dim": True, "block_multiple_of": 64, "conv_bias": True} | rope(),
    "nemotron-h latent": {"layers_block_type": ["attention", "mlp", "mamba", "moe"], "moe_latent_size": 64},
    "falcon-h1 multiplied": {"key_multiplier": 0.4, "attention_in_multiplier": 1.5, "embedding_multiplier": 3.0}
    | {"lm_head_multiplier": 0.5, "ssm_multipliers": [0.5, 0.25, 2.0, 1.5, 0.75], "mlp_multipliers": [0.5, 2.0]}
    | {"tie_word_embeddings": True, "mamba_rms_norm": True, "mamba_norm_before_gate": False},
    "cohere2 every second": {"layer_types": [SLIDING, FULL] * 2},
    "phi4 stretched": rope("longrope", short_factor=[2.0] * 8, long_factor=[2.0] * 8, partial_rotary_factor=0.5)
    | {"original_max_position_embeddings": 256},
    "seed-oss tied": {"tie_word_embeddings": True, "attention_out_bias": True},
}


def logits_in(mlx_lm, folder):
    assert mlx_lm("logits", folder, TOKENS, f"{folder}.npy") == [], "mlx-lm had to lay these out."
    return np.load(f"{folder}.npy")


def converted(source, destination, **options):
    weightcast.convert(source, destination, threads=1, fsync=False, **options)
    return destination


@torch.no_grad()
def logits_of(model):
    return model(input_ids=torch.tensor([TOKENS])).logits[0].numpy()


def errors(got, wanted):
    return np.linalg.norm(got - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def loaded_alone(folder):
    [class_name] = config_of(folder)["architectures"]
    model, loading = getattr(transformers, class_name).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(loading.values()), loading
    return model


def ensure_right_both_ways(name, source, tmp_path, mlx_lm, right_tokens=None):
    wanted = logits_of(loaded(name, source))
    ours = converted(source, tmp_path / "mlx", runtime="mlx", dtype="f32")
    # mlx-lm rounds the factor of Gemma 3's embedding to BF16, and has another epsilon in a few small norms.
    assert errors(logits_in(mlx_lm, ours), wanted)[:right_tokens].max() < 1e-3
    assert errors(logits_of(loaded_alone(converted(ours, tmp_path / "back"))), wanted).max() < 1e-4


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_computes_what_transformers_does_there_and_back(name, tmp_path, mlx_lm):
    ensure_right_both_ways(name, tiny_folder(name), tmp_path, mlx_lm, RIGHT_TOKENS.get(name))


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_sizes_and_patterns(variant, tmp_path, mlx_lm):
    tiny = CATALOGUE[name := variant.split()[0]]
    _random_model(tiny._replace(fields=tiny.fields | VARIANTS[variant])).save_pretrained(source := tmp_path / "source")
    for file in tiny_folder(name).glob("tokenizer*"):
        (source / file.name).write_bytes(file.read_bytes())
    ensure_right_both_ways(name, source, tmp_path, mlx_lm)


def described(folder):
    """A router that transformers keeps in F32 stays so, where mlx-lm would narrow it."""
    with weightcast.open(folder) as checkpoint:
        return {(each.name, each.shape, each.name.endswith(".gate.weight") or each.dtype) for each in checkpoint}


def widths(folder):
    """mlx-lm leaves out the usual mode for a single module."""
    settings = config_of(folder)["quantization"]
    return {name: {"mode": "affine"} | each if isinstance(each, dict) else each for name, each in settings.items()}


def test_4bit_has_the_layout_that_mlx_lm_gives_and_is_as_close_to_the_dense_model(tmp_path, mlx_lm, subtests):
    """The logits of two equally good roundings of a tiny model differ by a tenth. The weights' errors do not."""
    of_logits, of_weights = [], []
    for name in FAMILIES:
        with subtests.test(name):
            dense = converted(tiny_folder(name), tmp_path / name, runtime="mlx")
            ours = converted(tiny_folder(name), tmp_path / f"{name}-ours", runtime="mlx", quantize="4bit")
            # From transformers' own folder, mlx-lm would misread or refuse the config of many families.
            mlx_lm("convert", dense, theirs := tmp_path / f"{name}-theirs", quantize=True)
            assert not described(ours) ^ described(theirs)
            assert widths(ours) == widths(theirs)
            wanted = logits_in(mlx_lm, dense)
            # The median passes over the few tokens that rounding sends to another expert.
            one, other = (np.median(errors(logits_in(mlx_lm, each), wanted)) for each in (ours, theirs))
            of_logits.append(one / other)
            of_weights.append(mlx_lm("weight_error", ours, dense) / mlx_lm("weight_error", theirs, dense))
            assert of_logits[-1] < 1.3
            assert of_weights[-1] < 1.002
    assert np.mean(of_logits) < 1.03
    assert np.mean(of_weights) <= 1


@pytest.mark.parametrize("name", ["qwen3.5", "lfm2-moe", "mistral4"])
def test_what_mlx_lm_has_converted_comes_back(name, tmp_path, mlx_lm):
    mlx_lm("convert", tiny_folder(name), theirs := tmp_path / "theirs", dtype="float32")
    back = loaded_alone(converted(theirs, tmp_path / "back"))
    assert errors(logits_of(back), logits_in(mlx_lm, theirs)).max() < 1e-3


@pytest.mark.parametrize("name", NOT_IN_MLX_LM)
def test_what_mlx_lm_lacks_is_refused(name, tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match=r"mlx-lm|has no place for 'score"):
        converted(tiny_folder(name), tmp_path / "mlx", runtime="mlx")
