"""What a tensor is to its model, and the one place where that is guessed from names.

A known family says what its tensors are, and families/roles.py asks it first. The guesses are cautious: a shape does
not reveal a layer's class, and a quantized embedding loads without an error and gives garbage. So a layer is called
linear only if its name is listed here. Most patterns are kept as text, since few conversions use them.
"""

import re
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Any, NamedTuple

TIE_KEY = "tie_word_embeddings"
# What the name of a class of transformers has in it if the model generates text.
GENERATING_CLASS = "CausalLM|LMHead|ConditionalGeneration"


class Kind(StrEnum):
    """The kind of module that a tensor belongs to. A bias has the kind of its layer."""

    EMBEDDING = "embedding"
    POSITIONS = "position embedding"
    HEAD = "head"
    ROUTER = "router"
    NORM = "norm"
    LINEAR = "linear layer"
    # GPT-2's linear layer, whose weight is [inputs, outputs].
    CONV1D = "Conv1D layer"
    EXPERT = "expert"
    # A part of a state-space or linear-attention layer, whose kernels read the tensors themselves.
    MIXER = "mixer"
    TOWER = "vision or audio layer"
    OTHER = "unrecognised layer"


class Role(NamedTuple):
    kind: Kind
    # The layers of its parent module that servers join into one matrix, in order and with its own.
    fused: tuple[str, ...] = ()


# The modules that embed tokens, in order of preference, and two more that may also embed something else.
TOKEN_EMBEDDINGS = (
    *("shared", "embed_tokens", "wte", "word_embeddings", "embed_in", "tok_embeddings", "tokens_embed"),
    "token_embd",
)
ANY_EMBEDDINGS = (*TOKEN_EMBEDDINGS, "embeddings", "embedding")
# The modules that may be a head over the vocabulary. Their order is part of a quantized model's config.
TOKEN_HEADS = (
    *("lm_head", "embed_out", "proj_out", "output_projection", "generator_lm_head", "vocab_projector"),
    *("lm_head.out_proj", "unembedding_projection", "decoder", "output"),
)
# The layers that are Conv1D in GPT-2 and its kin, and ordinary linear layers in some other models.
CONV1D_LAYERS = ("c_attn", "q_attn", "c_proj", "c_fc")
# The name of a module that serves another modality, or joins it to the language model.
TOWER = (
    r"[^.]*(vision|visual|image|video|audio|speech|projector|connector|merger|resampler|perceiver|adapter)[^.]*"
    r"|vit|vpm|vqmodel|qformer|perception|sam_model"
)
# transformers' stacks of experts, in the order in which modules declare them. Each has the ways in which files name
# one expert's part of it, in the order of their rows.
EXPERT_STACKS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "gate_proj": (("gate_proj",), ("w1",)),
    "up_proj": (("up_proj",), ("w3",)),
    "down_proj": (("down_proj",), ("w2",)),
}

_IN_EXPERT = re.compile(r"(.*\.experts)\.\d+\.")
# vLLM joins each of these into one matrix.
_FUSED = (
    *EXPERT_STACKS["gate_up_proj"],
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("c_fc_0", "c_fc_1"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
_FUSED_WITH = {name: names for names in _FUSED for name in names}
_LINEAR = {
    *(*_FUSED_WITH, *CONV1D_LAYERS),
    *("o_proj", "out_proj", "qkv_proj", "query_key_value", "Wqkv", "q_b_proj", "kv_b_proj"),
    *("down_proj", "gate_up_proj", "w2", "dense", "dense_h_to_4h", "dense_4h_to_h", "fc1", "fc2", "fc_in", "fc_out"),
}
_KINDS = {
    Kind.ROUTER: r"(^|\.)(gate|shared_expert_gate)$|(^|\.)router(\.|$)",
    Kind.HEAD: r"(^|\.)([^.]*_head|head|embed_out|proj_out|cls|classifier|score|qa_outputs|pooler)(\.|$)",
    Kind.POSITIONS: r"(^|\.)wpe$",
    Kind.EMBEDDING: r"embed|(^|[._])emb|(^|\.)(shared|wte|relative_attention_bias)$",
    Kind.MIXER: r"(^|\.)(mamba[^.]*|linear_attn|conv)\.|\.mixer\.out_proj$",
    # The layers of speculative heads and of sparse attention have ordinary names, but loaders treat them apart.
    Kind.OTHER: r"(^|\.)(mtp[^.]*|indexer|compressor)\.",
}
# These are tied whatever the config says. Each has the pattern of the name that stands for it.
_ALWAYS_TIED = {
    r"(^|\.)(encoder|decoder)\.embed_tokens\.weight$": r"(^|\.)shared\.weight$",
    r"(predictions|lm_head)\.decoder\.bias$": r"(predictions|lm_head)\.bias$",
}
# Older files of ComfyUI's scaled FP8 have this one tensor in place of a mark on each layer.
SCALED_FP8_MARK = "scaled_fp8"
# The layer that embeds the timestep, in the denoisers of known families and of many others.
_TIME_EMBEDDERS = (
    *("time_embed.0.weight", "time_embedding.0.weight", "time_in.in_layer.weight", "t_embedder.mlp.0.weight"),
    *("time_embedding.linear_1.weight", "time_embedder.linear_1.weight", "timestep_embedder.linear_1.weight"),
    *("time_in.mlp.0.weight", "t_embedder.1.linear_1.weight", "distilled_guidance_layer.in_proj.weight"),
    "time_embed.linear_1.weight",
)


def guessed_role(name: str, shape: tuple[int, ...], has_conv1d: bool | None = None) -> Role:
    """`has_conv1d` says whether the model's layers with GPT-2's names are Conv1D, where that is known."""
    module = name.removesuffix(".weight").removesuffix(".bias")
    leaf = module.rpartition(".")[2]
    if is_in_a_tower(module):
        return Role(Kind.TOWER)
    if is_expert_stack(name, shape):
        return Role(Kind.EXPERT)
    if len(shape) == 1 and name.endswith(".weight"):
        return Role(Kind.NORM)
    if kind := next((kind for kind, pattern in _KINDS.items() if re.search(pattern, module)), None):
        return Role(kind)
    if leaf in CONV1D_LAYERS and has_conv1d is not False:
        return Role(Kind.CONV1D if has_conv1d else Kind.OTHER)
    if leaf in _LINEAR and is_in_a_layer(module):
        return Role(Kind.EXPERT if experts_of(name) else Kind.LINEAR, _FUSED_WITH.get(leaf, ()))
    return Role(Kind.OTHER)


def is_in_a_layer(name: str) -> bool:
    return bool(re.search(r"\.\d+\.", name))


def is_in_a_tower(name: str) -> bool:
    return bool(re.search(rf"(?:^|\.)(?:{TOWER})(?:\.|$)", name))


def has_wrapped_layers(names: Iterable[str]) -> bool:
    """Whether peft's wrapper still holds the base's own weight in some layer, which a saved adapter never does."""
    return any(re.search(r"\.\d+\..*\.base_layer\.weight$", name) for name in names)


def may_hold_denoiser(names: Iterable[str]) -> bool:
    """Whether it is worth importing the diffusion families. It is also true of many denoisers that they don't know."""
    return any(name.endswith(_TIME_EMBEDDERS) for name in names)


def is_latent_input(name: str, shape: tuple[int, ...]) -> bool:
    """Whether it is a UNet's first convolution, to which an inpainting model has added channels."""
    return len(shape) == 4 and is_weight_of(name, ("input_blocks.0.0", "conv_in"))


def is_expert_stack(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and bool(re.search("expert|moe", name)) and not is_in_a_tower(name)


def experts_of(name: str) -> str | None:
    """The module that holds this routed expert and its fellows, if it is one that is stored singly."""
    found = _IN_EXPERT.match(name)
    return found[1] if found else None


def in_first_expert(name: str) -> str:
    """The name that a routed expert's tensor has in its layer's first expert. Any other name stays as it is.

    A layer may have hundreds of experts, so whatever doesn't depend on their numbers is worked out for this name alone.
    """
    layer, _, inner = name.partition(".experts.")
    number, dot, rest = inner.partition(".")
    return f"{layer}.experts.0.{rest}" if dot and number.isdecimal() else name


def is_weight_of(name: str, modules: Iterable[str]) -> bool:
    return f".{name}".endswith(tuple(f".{module}.weight" for module in modules))


def _is_token_head(name: str) -> bool:
    """Many other layers are called `decoder` or `output` too, so these count only where a head would be."""
    return name == "output.weight" or is_weight_of(name, (*TOKEN_HEADS[:-2], "predictions.decoder", "lm_head.decoder"))


def tie_flag(config: Mapping[str, Any]) -> bool | None:
    """Whether a config ties the head to the embedding. It is None where the config does not say."""
    flags = (section.get(TIE_KEY) for section in (config, config.get("text_config")) if isinstance(section, Mapping))
    return next((bool(flag) for flag in flags if flag is not None), None)


def is_filled_by_tie(name: str, stored: Iterable[str], is_tied: bool) -> bool:
    """Whether a loader would take this tensor from one that is stored. `is_tied` is about the head."""
    partners = [partner for pattern, partner in _ALWAYS_TIED.items() if re.search(pattern, name)]
    is_head, is_embedding = is_tied and _is_token_head(name), is_tied and is_weight_of(name, ANY_EMBEDDINGS)
    return bool(partners or is_head or is_embedding) and any(
        (is_head and is_weight_of(each, ANY_EMBEDDINGS))
        or (is_embedding and _is_token_head(each))
        or any(re.search(partner, each) for partner in partners)
        for each in stored
    )
