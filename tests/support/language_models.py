"""Tiny model folders with transformers' names and shapes, written without it."""

import json

import ml_dtypes
import numpy as np

import weightcast
from support import normal
from support.adapters import save_model
from support.tokenizer_files import write_tokenizer
from weightcast.families.family import EXPERT, Fields, family_of

TOKENS, HEADS, KEY_HEADS, HEAD = 320, 4, 2, 16
HIDDEN = HEADS * HEAD
CONFIG = {"model_type": "llama", "vocab_size": TOKENS, "hidden_size": HIDDEN, "intermediate_size": 256}
CONFIG |= {"num_hidden_layers": 2, "num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS, "head_dim": HEAD}
CONFIG |= {"max_position_embeddings": 256}
GEMMA = {"model_type": "gemma2", "query_pre_attn_scalar": HEAD}
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 11}


def weights(dtype=ml_dtypes.bfloat16, **changes):
    """For Llama, Mistral, Mixtral or Gemma 2."""
    config = CONFIG | changes
    is_gemma, inner = config["model_type"] == "gemma2", config["intermediate_size"]
    layer = {"q_proj": (HIDDEN, HIDDEN), "k_proj": (KEY_HEADS * HEAD, HIDDEN), "v_proj": (KEY_HEADS * HEAD, HIDDEN)}
    layer = {f"self_attn.{name}": shape for name, shape in (layer | {"o_proj": (HIDDEN, HIDDEN)}).items()}
    norms = ["input", "post_attention", *["pre_feedforward", "post_feedforward"] * is_gemma]
    layer |= {f"{name}_layernorm": (HIDDEN,) for name in norms}
    shapes = (inner, HIDDEN), (hidden_by_inner := (HIDDEN, inner)), (inner, HIDDEN)
    if experts := config.get("num_local_experts"):
        layer["block_sparse_moe.gate"] = (experts, HIDDEN)
        layer |= {f"block_sparse_moe.experts.{e}.w{n + 1}": shapes[n] for e in range(experts) for n in range(3)}
    else:
        layer |= {"mlp.gate_proj": shapes[0], "mlp.up_proj": shapes[0], "mlp.down_proj": hidden_by_inner}
    whole = {"model.embed_tokens": (TOKENS, HIDDEN), "model.norm": (HIDDEN,)}
    whole |= {f"model.layers.{n}.{name}": layer[name] for n in range(config["num_hidden_layers"]) for name in layer}
    if not config.get("tie_word_embeddings", is_gemma):
        whole["lm_head"] = (TOKENS, HIDDEN)
    return {f"{name}.weight": normal(*whole[name], dtype=dtype, seed=seed) for seed, name in enumerate(whole)}


def shapes_of(config):
    """The shape of each tensor, as the config's family describes it."""
    shapes = {}
    for block in Fields(config, family_of(config)).blocks():
        for name, shape, _ in block.specs:
            if EXPERT in name:
                shapes |= {block.prefix + name.replace(EXPERT, str(each)): shape[1:] for each in range(shape[0])}
            else:
                shapes[block.prefix + name] = shape
    return shapes


def drawn(shapes, dtype=np.float32):
    """Seeded values for each tensor. The frozen files were made from these."""
    return {name: normal(*shape, dtype=dtype, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


def family_weights(config):
    """For any family, with a head even where that is tied."""
    return drawn(shapes_of(CONFIG | config))


def stored_weights(config, dtype=np.float32):
    """As transformers saves them, so without a head that is tied."""
    shapes = shapes_of(config)
    if Fields(config, family_of(config)).is_tied:
        del shapes["lm_head.weight"]
    return drawn(shapes, dtype)


def assert_close(found, given, tolerance):
    """The tolerance is a share of each tensor's largest value."""
    assert found.keys() == given.keys()
    for name, array in given.items():
        limit = tolerance * np.abs(array).max()
        np.testing.assert_allclose(found[name].astype(array.dtype), array, 0, limit, err_msg=name, strict=True)


def save_language_model(folder, arrays=None, **changes):
    return write_tokenizer(save_model(folder, weights(**changes) if arrays is None else arrays, **CONFIG | changes))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def arrays_in(path):
    with weightcast.open(path) as checkpoint:
        return {tensor.name: np.array(checkpoint.read_tensor(tensor.name)) for tensor in checkpoint}


def decoded_arrays_in(path):
    weightcast.convert(path, dense := path.with_suffix(".safetensors"), dequantize=True)
    return arrays_in(dense)


def types_in(path):
    with weightcast.open(path) as checkpoint:
        return {tensor.name: str(tensor.block_type or tensor.dtype) for tensor in checkpoint}


def metadata_in(path):
    with weightcast.open(path) as checkpoint:
        return dict(checkpoint.metadata)
