"""Qwen2 and Qwen3, dense and with experts."""

from collections.abc import Iterator

from weightcast.families import parts
from weightcast.families.family import Fields, Spec
from weightcast.families.roles import Kind
from weightcast.runtimes.llama_cpp.keys import EXPERT_COUNTS, SILU, USUAL_COUNTS, Architecture, Readout
from weightcast.runtimes.llama_cpp.settings.attention import HeadsFillWidth, IgnoredChunks, IgnoredWindow
from weightcast.runtimes.llama_cpp.settings.rope import Rope
from weightcast.runtimes.mlx.record import NO_BIAS, MlxLayout
from weightcast.runtimes.mlx.steps import MlxRope, MlxWindow, heads_fill_width


def _qwen2_layer(config: Fields, number: int) -> list[Spec]:
    inputs = parts.queries_keys_values(config)
    return [*parts.frame(config), *inputs, *parts.mlp(config), *map(parts.bias, inputs)]


def _qwen3_layer(config: Fields, number: int) -> Iterator[Spec]:
    frame, inputs = parts.frame(config), parts.queries_keys_values(config)
    yield from (*frame, *inputs, *parts.head_norms(config))
    if config.family.language_type.endswith("moe") and not is_dense(config, number):
        yield from parts.experts(config, config.count("moe_intermediate_size"))
    else:
        yield from parts.mlp(config)
    yield from map(parts.bias, [*inputs, frame[1]] if config.get("attention_bias") else ())


def is_dense(config: Fields, number: int) -> bool:
    listed = config.get("mlp_only_layers")
    return (isinstance(listed, list) and number in listed) or bool((number + 1) % config.count("decoder_sparse_step"))


def _scorer(config: Fields, labels: int) -> Iterator[tuple[str, Spec]]:
    yield "cls.output.weight", parts.linear("score", labels, config.count("hidden_size"), Kind.HEAD)


_READOUT = Readout(_scorer, takes_softmax=True)
_STEPS = Rope(["linear", "dynamic", "yarn"]), IgnoredChunks()
WINDOW = IgnoredWindow(switch="use_sliding_window", first_layer="max_window_layers")
_DEFAULTS = {**parts.DECODER.defaults, "hidden_act": "silu", "intermediate_size": 22016, "num_key_value_heads": 32}
_DEFAULTS |= {"max_position_embeddings": 32768, "sliding_window": 4096, "vocab_size": 151936}

_MLX_STEPS = (MlxRope(), MlxWindow("use_sliding_window"))
_MLX_MOE = MlxLayout(
    [MlxRope(types=()), MlxWindow("use_sliding_window")],
    reads={"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": False},
    assumed=NO_BIAS,
    spellings={"num_experts": "num_local_experts"},
    wrappers={"qwen3_vl_moe": "qwen3_moe"},
    wide=("mlp.gate",),
)
QWEN2 = parts.DECODER._replace(
    model_type="qwen2",
    model_class="Qwen2ForCausalLM",
    layer=_qwen2_layer,
    defaults=_DEFAULTS | {"max_window_layers": 28},
    # Its queries, keys and values always have a bias.
    folding=parts.folding(),
    layouts=[
        Architecture(
            "qwen2", [*_STEPS, WINDOW, HeadsFillWidth()], unused=["attention_bias", "qkv_bias"], causal=[True, False]
        ),
        MlxLayout([*_MLX_STEPS, heads_fill_width], wrappers={"qwen2_vl": "qwen2", "qwen2_5_vl": "qwen2"}),
    ],
)
QWEN3 = parts.DECODER._replace(
    model_type="qwen3",
    model_class="Qwen3ForCausalLM",
    layer=_qwen3_layer,
    defaults=_DEFAULTS | {"head_dim": 128, "max_window_layers": 28},
    folding=parts.folding(),
    layouts=[
        Architecture("qwen3", [*_STEPS, WINDOW], causal=[True, False], readout=_READOUT),
        MlxLayout(_MLX_STEPS, assumed=NO_BIAS, wrappers={"qwen3_vl": "qwen3"}),
    ],
)
QWEN3_MOE = parts.DECODER._replace(
    model_type="qwen3_moe",
    model_class="Qwen3MoeForCausalLM",
    layer=_qwen3_layer,
    defaults=_DEFAULTS
    | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4}
    | {"num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"decoder_sparse_step": 1, "norm_topk_prob": False},
    aliases=parts.EXPERT_ALIASES,
    in_memory=parts.stacks_of_experts,
    folding=parts.folding(),
    layouts=[
        Architecture(
            "qwen3moe",
            [*_STEPS, IgnoredWindow(switch="use_sliding_window")],
            counts=USUAL_COUNTS | EXPERT_COUNTS | {"expert_feed_forward_length": "moe_intermediate_size"},
            assumed={**SILU, "decoder_sparse_step": [1], "norm_topk_prob": [True]},
            # Its queries and keys are always normalised.
            unused=["use_qk_norm"],
        ),
        _MLX_MOE,
    ],
)

FAMILIES = (QWEN2, QWEN3, QWEN3_MOE)
