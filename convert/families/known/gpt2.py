"""GPT-2, whose linear layers are Conv1D, with their weights transposed."""

from collections.abc import Iterator

from weightcast.families import parts
from weightcast.families.family import COMPUTED, Family, Fields, Folding, Spec
from weightcast.families.roles import Kind, Role
from weightcast.families.rules import Rule, Swap
from weightcast.runtimes.llama_cpp.keys import Architecture
from weightcast.runtimes.mlx.record import Draft, MlxLayout, mlx_differs

_MATRICES = {"attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output", "mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"}


def _layer(config: Fields, number: int) -> Iterator[Spec]:
    hidden, inner = config.counts("n_embd", "n_inner")
    shapes = (hidden, 3 * hidden), (hidden, hidden), (hidden, inner), (inner, hidden)
    matrices = [Spec(f"{name}.weight", shape, Role(Kind.CONV1D)) for name, shape in zip(_MATRICES, shapes, strict=True)]
    for weight in (parts.norm("ln_1", hidden), *matrices[:2], parts.norm("ln_2", hidden), *matrices[2:]):
        yield from (weight, parts.bias(weight))


def _outer(config: Fields) -> Iterator[Spec]:
    tokens, positions, hidden = config.counts("vocab_size", "n_positions", "n_embd")
    yield parts.linear("transformer.wte", tokens, hidden, Kind.EMBEDDING)
    yield parts.linear("transformer.wpe", positions, hidden, Kind.POSITIONS)
    yield (last_norm := parts.norm("transformer.ln_f", hidden))
    yield parts.bias(last_norm)
    yield parts.linear("lm_head", tokens, hidden, Kind.HEAD)


def _width_for_mlx(fields: Fields, draft: Draft) -> None:
    if fields.count("n_inner") != 4 * fields.count("n_embd"):
        raise mlx_differs(fields, "n_inner", "takes four times n_embd")


_ARCHITECTURE = Architecture(
    "gpt2",
    steps=[],
    counts={"block_count": "n_layer", "context_length": "n_positions", "embedding_length": "n_embd"}
    | {"feed_forward_length": "n_inner", "attention.head_count": "n_head", "vocab_size": "vocab_size"},
    reals={"attention.layer_norm_epsilon": "layer_norm_epsilon"},
    assumed={"activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"], "scale_attn_weights": [True]},
    unused=["n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn"],
    names=_MATRICES
    | {"transformer.wte": "token_embd", "transformer.wpe": "position_embd", "transformer.ln_f": "output_norm"}
    | {"ln_1": "attn_norm", "ln_2": "ffn_norm"},
    rules=lambda config, number: [Rule(f"{name}.weight", operations=[Swap(0, 1)]) for name in _MATRICES],
)

_MLX = MlxLayout(
    [_width_for_mlx],
    assumed={"tie_word_embeddings": [True]},
    spellings={"n_ctx": "n_positions"},
    rules=_ARCHITECTURE.rules,
    names={r"^transformer\.": "model."},
)
FAMILIES = (
    Family(
        "gpt2",
        "GPT2LMHeadModel",
        _layer,
        _outer,
        defaults={"n_embd": 768, "n_head": 12, "n_layer": 12, "n_positions": 1024, "vocab_size": 50257}
        | {"activation_function": "gelu_new", "layer_norm_epsilon": 1e-5}
        | {"scale_attn_weights": True, "tie_word_embeddings": True},
        fallbacks={"n_inner": lambda config: 4 * config.count("n_embd")},
        aliases={"hidden_size": "n_embd", "max_position_embeddings": "n_positions"}
        | {"num_attention_heads": "n_head", "num_hidden_layers": "n_layer"},
        layer_prefix="transformer.h.",
        layers_field="n_layer",
        spellings={r"^(?=(wte|wpe|h|ln_f)\.)": "transformer."},
        ignored={r"\.attn\.(bias|masked_bias)$": COMPUTED},
        folding=Folding({"ln_1": ["attn"], "ln_2": ["mlp"]}),
        layouts=[_ARCHITECTURE, _MLX],
    ),
)
