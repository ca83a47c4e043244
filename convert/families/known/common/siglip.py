"""SigLIP's vision tower, which several families have, each with a projector of its own."""

from collections.abc import Iterator

from weightcast.families import parts
from weightcast.families.family import Fields, Spec
from weightcast.families.roles import Kind, Role
from weightcast.families.rules import Rule
from weightcast.runtimes.llama_cpp.keys import computes_otherwise
from weightcast.runtimes.llama_cpp.towers import ENCODER, ENCODER_LAYOUT


def patches_per_side(config: Fields, merged: int = 1) -> int:
    """Of a picture, once the projector has made one of each square of `merged` by `merged`."""
    size, patch = config.counts("image_size", "patch_size")
    if size // patch % merged or size < patch:
        raise computes_otherwise(config, "image_size", f"needs whole squares of {merged} by {merged} patches")
    return size // patch // merged


def encoder_ends(config: Fields) -> Iterator[Spec]:
    hidden, patch = config.counts("hidden_size", "patch_size")
    patches = Spec("embeddings.patch_embedding.weight", (hidden, 3, patch, patch), Role(Kind.TOWER))
    for weight in (patches, parts.norm("post_layernorm", hidden)):
        yield from (weight, parts.bias(weight))
    yield parts.linear("embeddings.position_embedding", patches_per_side(config) ** 2, hidden, Kind.POSITIONS)


def _layer(config: Fields, number: int) -> Iterator[Spec]:
    hidden, inner = config.counts("hidden_size", "intermediate_size")
    norms = [parts.norm(f"layer_norm{each}", hidden) for each in (1, 2)]
    attention = [parts.linear(f"self_attn.{name}_proj", hidden, hidden) for name in ("q", "k", "v", "out")]
    for weight in (*norms, *attention, parts.linear("mlp.fc1", inner, hidden), parts.linear("mlp.fc2", hidden, inner)):
        yield from (weight, parts.bias(weight))


def _rules(config: Fields, number: int | None) -> Iterator[Rule]:
    """Old files have these two names swapped. llama.cpp tells that by their shapes, so it swaps any square ones."""
    is_square = config.count("hidden_size") == config.count("intermediate_size")
    for module, name in zip(("fc1", "fc2"), ("down", "up") if is_square else ("up", "down"), strict=True):
        yield from (Rule(f"mlp.{module}.{leaf}", f"ffn_{name}.{leaf}") for leaf in ("weight", "bias"))


SIGLIP = ENCODER._replace(
    model_type="siglip_vision_model",
    layer=_layer,
    defaults={"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    | {"image_size": 224, "patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6},
    layer_prefix="encoder.layers.",
    spellings={r"^(model\.)?(vision_model\.)?": ""},
    # The head pools the patches for SigLIP's own training.
    ignored={**ENCODER.ignored, r"(vision_model|vision_tower)\.head\.": "pooling"},
)
SIGLIP_LAYOUT = ENCODER_LAYOUT._replace(
    unused=["vision_use_head"],
    names={"embeddings.patch_embedding": "v.patch_embd", "embeddings.position_embedding": "v.position_embd"}
    | {"post_layernorm": "v.post_ln", "layer_norm1": "ln1", "layer_norm2": "ln2", "self_attn.out_proj": "attn_out"},
    rules=_rules,
)
