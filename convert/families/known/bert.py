"""BERT, and RoBERTa with its kin, which are one architecture to llama.cpp."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from weightcast.families import parts
from weightcast.families.family import COMPUTED, Family, Fields, Spec
from weightcast.families.roles import Kind
from weightcast.families.rules import Rule, beside_zeros
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.gguf.metadata import U32
from weightcast.runtimes.llama_cpp.keys import (
    MODEL_TYPE_KEY,
    Architecture,
    Description,
    Keys,
    Readout,
    ReadVector,
    Step,
)

_QKV = ("query", "key", "value")
# Google's own checkpoints have these, which transformers never reads.
_UNUSED = ["directionality", "pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers"]
_UNUSED += ["pooler_size_per_head", "pooler_type"]
_PADDING_KEY = "transformers.pad_token_id"
# Each row up to the padding token's comes back as zeros, which are held in memory.
_LARGEST_PADDING_ID = 255


def _layer(config: Fields, number: int) -> Iterator[Spec]:
    hidden, inner, heads = config.counts("hidden_size", "intermediate_size", "num_attention_heads")
    # transformers 4 can take heads out of single layers.
    pruned = config.section("pruned_heads").get(str(number))
    width = hidden - hidden // heads * len(pruned if isinstance(pruned, list) else ())
    for weight in (
        *(parts.linear(f"attention.self.{name}", width, hidden, fused=_QKV) for name in _QKV),
        parts.linear("attention.output.dense", hidden, width),
        parts.norm("attention.output.LayerNorm", hidden),
        parts.linear("intermediate.dense", inner, hidden),
        parts.linear("output.dense", hidden, inner),
        parts.norm("output.LayerNorm", hidden),
    ):
        yield from (weight, parts.bias(weight))


class _Positions:
    """RoBERTa numbers its positions from after the padding token's id, and llama.cpp from zero."""

    def to_keys(self, fields: Fields, description: Description) -> None:
        skipped = _skipped_positions(fields)
        if description.keys["context_length"] <= skipped:
            raise fields.invalid("max_position_embeddings", f"more than {skipped}")
        description.keys["context_length"] = U32(description.keys["context_length"] - skipped)
        description.recorded |= {MODEL_TYPE_KEY: fields.family.model_type, _PADDING_KEY: U32(skipped - 1)}

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        config["pad_token_id"] = keys.count_or_zero(_PADDING_KEY)
        config["max_position_embeddings"] += config["pad_token_id"] + 1


class _SkipRows(NamedTuple):
    """Leaves out the first rows, on which no token of a text falls."""

    rows: int

    def apply(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return [tensor[self.rows :] for tensor in tensors]

    def undo(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return [beside_zeros(tensor, before=self.rows) for tensor in tensors]


def _skipped_positions(config: Fields) -> int:
    if config.get("pad_token_id") is None or config.count_or_zero("pad_token_id") > _LARGEST_PADDING_ID:
        raise config.invalid("pad_token_id", f"a whole number up to {_LARGEST_PADDING_ID}")
    return config.count_or_zero("pad_token_id") + 1


def _family(model_type: str, stem: str, trunk: str, head: str, classifier: Sequence[str], **defaults: Any) -> Family:
    """`trunk` and `head` are the names of those modules, and `classifier` has the two layers that score a text."""
    inputs = f"{trunk}.embeddings"

    def outer(config: Fields) -> Iterator[Spec]:
        tokens, hidden = config.counts("vocab_size", "hidden_size")
        yield parts.linear(f"{inputs}.word_embeddings", tokens, hidden, Kind.EMBEDDING)
        for name, rows in (("position", "max_position_embeddings"), ("token_type", "type_vocab_size")):
            yield parts.linear(f"{inputs}.{name}_embeddings", config.count(rows), hidden, Kind.POSITIONS)
        yield from (norm := parts.norm(f"{inputs}.LayerNorm", hidden), parts.bias(norm))
        yield parts.linear(head, tokens, hidden, Kind.HEAD)

    def scorer(config: Fields, labels: int) -> Iterator[tuple[str, Spec]]:
        hidden = config.count("hidden_size")
        for name, module, outputs in zip(("cls", "cls.output"), classifier, (hidden, labels), strict=True):
            yield f"{name}.weight", (weight := parts.linear(module, outputs, hidden, Kind.HEAD))
            yield f"{name}.bias", parts.bias(weight)

    def rules(config: Fields, number: int | None) -> Iterator[Rule]:
        if steps:
            yield Rule(f"{inputs}.position_embeddings.weight", operations=[_SkipRows(_skipped_positions(config))])

    steps: list[Step] = [_Positions()] if "pad_token_id" in defaults else []
    architecture = Architecture(
        "bert",
        steps,
        counts={"block_count": "num_hidden_layers", "context_length": "max_position_embeddings"}
        | {"embedding_length": "hidden_size", "feed_forward_length": "intermediate_size", "vocab_size": "vocab_size"}
        | {"attention.head_count": "num_attention_heads", "token_type_count": "type_vocab_size"},
        reals={"attention.layer_norm_epsilon": "layer_norm_eps"},
        assumed={"hidden_act": ["gelu", "gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_python"]}
        | {"position_embedding_type": ["absolute"], "is_decoder": [False], "add_cross_attention": [False]},
        unused=_UNUSED,
        names={f"{inputs}.word_embeddings": "token_embd", f"{inputs}.position_embeddings": "position_embd"}
        | {f"{inputs}.token_type_embeddings": "token_types", f"{inputs}.LayerNorm": "token_embd_norm", head: "output"}
        | {f"attention.self.{name}": f"attn_{name[0]}" for name in _QKV}
        | {"attention.output.dense": "attn_output", "attention.output.LayerNorm": "attn_output_norm"}
        | {"intermediate.dense": "ffn_up", "output.dense": "ffn_down", "output.LayerNorm": "layer_output_norm"},
        rules=rules,
        causal=[False],
        readout=Readout(scorer, spare=rf"(cls|lm_head|{trunk}\.pooler)\."),
    )
    return Family(
        model_type,
        f"{stem}Model",
        _layer,
        outer,
        defaults={"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
        | {"max_position_embeddings": 512, "type_vocab_size": 2, "vocab_size": 30522, "layer_norm_eps": 1e-12}
        | {"tie_word_embeddings": True, **defaults},
        layer_prefix=f"{trunk}.encoder.layer.",
        spellings={r"^((ro)?berta?\.)?(?=(embeddings|encoder|pooler)\.)": f"{trunk}."}
        | {r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"},
        ignored={r"embeddings\.(position|token_type)_ids$": COMPUTED},
        tasks=parts.ENCODER_TASKS,
        layouts=[architecture],
    )


_ROBERTA = "roberta", "lm_head.decoder", ("classifier.dense", "classifier.out_proj")

FAMILIES = (
    _family("bert", "Bert", "bert", "cls.predictions.decoder", ("bert.pooler.dense", "classifier")),
    _family("roberta", "Roberta", *_ROBERTA, pad_token_id=1, vocab_size=50265),
    _family("xlm-roberta", "XLMRoberta", *_ROBERTA, pad_token_id=1),
    _family("camembert", "Camembert", *_ROBERTA, pad_token_id=1),
)
