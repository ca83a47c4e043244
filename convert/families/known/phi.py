"""Phi-3 and Phi-4, whose files already have the queries, keys and values, and the gate and the way up, joined."""

from collections.abc import Iterator

from weightcast.families import parts
from weightcast.families.family import Fields, Spec
from weightcast.runtimes.llama_cpp.keys import Architecture
from weightcast.runtimes.llama_cpp.settings.attention import HeadsFillWidth, IgnoredWindow
from weightcast.runtimes.llama_cpp.settings.rope import Rope
from weightcast.runtimes.mlx.record import MlxLayout
from weightcast.runtimes.mlx.steps import MlxRope, MlxWindow, heads_fill_width


def _layer(config: Fields, number: int) -> Iterator[Spec]:
    hidden, inner = config.counts("hidden_size", "intermediate_size")
    yield from parts.frame(config)
    yield parts.linear("self_attn.qkv_proj", sum(each.shape[0] for each in parts.queries_keys_values(config)), hidden)
    yield parts.linear("mlp.gate_up_proj", 2 * inner, hidden)
    yield parts.linear("mlp.down_proj", hidden, inner)


_ROPE = Rope(["longrope"], spellings={"su": "longrope", "yarn": "longrope"}, may_be_partial=True)

_MLX = MlxLayout([MlxRope(_ROPE.types, _ROPE.spellings, may_be_partial=True), MlxWindow(), heads_fill_width])
FAMILIES = (
    parts.DECODER._replace(
        model_type="phi3",
        model_class="Phi3ForCausalLM",
        layer=_layer,
        defaults={**parts.DECODER.defaults, "hidden_size": 3072, "intermediate_size": 8192, "vocab_size": 32064}
        | {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
        | {"hidden_act": "silu", "rms_norm_eps": 1e-5},
        adopted_code="modeling_phi3.Phi3ForCausalLM",
        folding=parts.folding(),
        layouts=[
            Architecture(
                "phi3",
                [_ROPE, IgnoredWindow(is_recorded=True), HeadsFillWidth()],
                # Phi-4-mini has these, and its code reads neither.
                unused=["full_attn_mod", "interpolate_factor"],
                names={"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"},
            ),
            _MLX,
        ],
    ),
)
