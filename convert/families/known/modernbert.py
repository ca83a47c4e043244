"""ModernBERT, an encoder with rotary positions, in which most layers see only a window around each token."""

from collections.abc import Iterator
from typing import Any

from weightcast.families import parts
from weightcast.families.attention import FULL, pattern
from weightcast.families.family import COMPUTED, Family, Fields, Folding, Spec
from weightcast.families.roles import Kind
from weightcast.formats.common import limits
from weightcast.formats.gguf.metadata import U32
from weightcast.models.config import Config
from weightcast.runtimes.llama_cpp.keys import (
    USUAL_COUNTS,
    Architecture,
    Description,
    Keys,
    Readout,
    ReadVector,
    computes_otherwise,
    not_in_transformers,
)
from weightcast.runtimes.llama_cpp.settings.attention import WINDOW_KEY, HeadsFillWidth
from weightcast.runtimes.llama_cpp.settings.rope import Rope

_LONGEST_HALF = 2**30
_PERIOD, _PERIOD_KEY = "global_attn_every_n_layers", "attention.sliding_window_pattern"
_BASES = {"global_rope_theta": "rope_theta", "local_rope_theta": "rope_local_base_freq"}


def _without_usual_bases(config: Config) -> Config:
    """transformers reads the bases only under this family's own names."""
    return {name: value for name, value in config.items() if name not in _BASES.values()}


def _with_bias(config: Fields, switch: str, *weights: Spec) -> list[Spec]:
    return [*weights, *map(parts.bias, weights if config.get(switch) else ())]


def _layer(config: Fields, number: int) -> Iterator[Spec]:
    hidden, inner = config.counts("hidden_size", "intermediate_size")
    # The embedding's norm serves the first layer.
    norms = [parts.norm(name, hidden) for name in (["attn_norm", "mlp_norm"] if number else ["mlp_norm"])]
    # In a folder only the first of these is quantized, as it is where the family is not known.
    attention = parts.linear("attn.Wqkv", 3 * hidden, hidden), parts.linear("attn.Wo", hidden, hidden, Kind.OTHER)
    mlp = parts.linear("mlp.Wi", 2 * inner, hidden, Kind.OTHER), parts.linear("mlp.Wo", hidden, inner, Kind.OTHER)
    yield from _with_bias(config, "norm_bias", *norms)
    yield from _with_bias(config, "attention_bias", *attention)
    yield from _with_bias(config, "mlp_bias", *mlp)


def _outer(config: Fields) -> Iterator[Spec]:
    tokens, hidden = config.counts("vocab_size", "hidden_size")
    yield parts.linear("model.embeddings.tok_embeddings", tokens, hidden, Kind.EMBEDDING)
    norms = (parts.norm(f"model.{name}", hidden) for name in ("embeddings.norm", "final_norm"))
    yield from _with_bias(config, "norm_bias", *norms)
    yield parts.linear("decoder", tokens, hidden, Kind.HEAD)


def _scorer(config: Fields, labels: int) -> Iterator[tuple[str, Spec]]:
    hidden = config.count("hidden_size")
    yield "cls.weight", parts.linear("head.dense", hidden, hidden, Kind.HEAD)
    yield "cls.norm.weight", parts.norm("head.norm", hidden)
    yield "cls.output.weight", (weight := parts.linear("classifier", labels, hidden, Kind.HEAD))
    yield "cls.output.bias", parts.bias(weight)


def _kinds(period: int, layers: int) -> list[str]:
    """Each period begins with its layer of full attention."""
    return [FULL, *pattern(period, layers - 1)]


class _LocalLayers:
    """It is the first step, so on the way back it sees what the others have written."""

    def to_keys(self, fields: Fields, description: Description) -> None:
        limits.TENSORS.enforce(layers := fields.count("num_hidden_layers"))
        period, kinds = fields.count(_PERIOD), fields.get("layer_types")
        if isinstance(kinds, list) and kinds != _kinds(period, layers):
            period = [*kinds[1:], FULL].index(FULL) + 1
        if kinds not in (None, _kinds(period, layers)):
            raise computes_otherwise(fields, "layer_types", "spaces full attention evenly, from the first layer on")
        # transformers prefers the second, which counts only one side of the window.
        whole, half = fields.count("local_attention"), fields.count_or_zero("sliding_window")
        window = U32(2 * min(half, _LONGEST_HALF) or whole)
        # llama.cpp aborts if a file has a window that no layer uses.
        if min(period, layers) > 1:
            description.keys |= {WINDOW_KEY: window, _PERIOD_KEY: U32(period)}

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        config[_PERIOD] = keys.count(_PERIOD_KEY, 3)
        config |= {"local_attention": keys.count(WINDOW_KEY)} if keys.get(WINDOW_KEY) else {_PERIOD: 1}
        config |= {own: config.pop(usual) for own, usual in _BASES.items()}
        del config["head_dim"]
        if config.pop("rope_scaling"):
            raise not_in_transformers(keys, "rope.scaling.type")
        # llama.cpp's script also writes these.
        keys.get("attention.layer_norm_rms_epsilon")
        if keys.get("hidden_activation", "gelu") != "gelu":
            raise not_in_transformers(keys, "hidden_activation")


_CLASSIFIER: dict[str, list[Any]] = {"classifier_pooling": ["mean"], "classifier_activation": ["gelu"]}
_CLASSIFIER["classifier_bias"] = [False]
_ASSUMED: dict[str, list[Any]] = {"hidden_activation": ["gelu", "gelu_pytorch_tanh"], "rope_scaling": [None]}
_ASSUMED |= {name: [False] for name in ("norm_bias", "attention_bias", "mlp_bias")}
_UNUSED = [*_CLASSIFIER, "decoder_bias", "deterministic_flash_attn", "initializer_cutoff_factor", "layer_norm_eps"]
_UNUSED += ["position_embedding_type", "reference_compile", "repad_logits_with_grad"]
_UNUSED += ["sparse_prediction", "sparse_pred_ignore_index"]
_ARCHITECTURE = Architecture(
    "modern-bert",
    [_LocalLayers(), Rope(["default"], has_local_base=True), HeadsFillWidth()],
    counts={key: name for key, name in USUAL_COUNTS.items() if key != "attention.head_count_kv"},
    reals={"attention.layer_norm_epsilon": "norm_eps"},
    assumed=_ASSUMED,
    unused=_UNUSED,
    names={"model.embeddings.tok_embeddings": "token_embd", "model.embeddings.norm": "token_embd_norm"}
    | {"model.final_norm": "output_norm", "decoder": "output", "attn_norm": "attn_norm", "mlp_norm": "ffn_norm"}
    | {"attn.Wqkv": "attn_qkv", "attn.Wo": "attn_output", "mlp.Wi": "ffn_up", "mlp.Wo": "ffn_down"},
    causal=[False],
    readout=Readout(_scorer, assumed=_CLASSIFIER, spare=r"(head|decoder)\."),
)

FAMILIES = (
    Family(
        "modernbert",
        "ModernBertModel",
        _layer,
        _outer,
        defaults={"hidden_size": 768, "intermediate_size": 1152, "num_hidden_layers": 22, "num_attention_heads": 12}
        | {"max_position_embeddings": 8192, "vocab_size": 50368, "norm_eps": 1e-5, "tie_word_embeddings": True}
        | {"rope_theta": 160000.0, "rope_local_base_freq": 1e4, "local_attention": 128, _PERIOD: 3}
        | {"classifier_pooling": "cls"},
        fallbacks={
            "head_dim": parts.DECODER.fallbacks["head_dim"],
            "rope_local_base_freq": lambda config: config.get("rope_theta"),
        },
        aliases=_BASES,
        usual_config=_without_usual_bases,
        spellings={r"^(?=(embeddings|layers|final_norm)\.)": "model."},
        ignored={r"\.rotary_emb\.\w*inv_freq$": COMPUTED},
        tasks=parts.ENCODER_TASKS,
        folding=Folding({"attn_norm": ["attn"], "mlp_norm": ["mlp"]}),
        layouts=[_ARCHITECTURE],
    ),
)
