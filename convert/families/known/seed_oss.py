"""Seed-OSS, which is Llama with a switch of its own for the bias of attention's last matrix."""

from collections.abc import Iterator

from weightcast.families import parts
from weightcast.families.family import Fields, Spec
from weightcast.runtimes.llama_cpp.keys import SILU, Architecture
from weightcast.runtimes.llama_cpp.settings.rope import Rope
from weightcast.runtimes.mlx.record import MlxLayout
from weightcast.runtimes.mlx.steps import MlxRope


def _layer(config: Fields, number: int) -> Iterator[Spec]:
    frame, inputs, mlp = parts.frame(config), parts.queries_keys_values(config), parts.mlp(config)
    yield from (*frame, *inputs, *mlp)
    for switch, matrices in {"attention_bias": inputs, "attention_out_bias": [frame[1]], "mlp_bias": mlp}.items():
        yield from map(parts.bias, matrices if config.get(switch) else ())


# mlx-lm would multiply by the codes of a tied embedding once that is quantized, so the head is always written.
_MLX = MlxLayout([MlxRope()], reads={"attention_out_bias": False, "mlp_bias": False}, needs_head=True)
FAMILIES = (
    parts.DECODER._replace(
        model_type="seed_oss",
        model_class="SeedOssForCausalLM",
        layer=_layer,
        defaults={**parts.DECODER.defaults, "vocab_size": 155136, "intermediate_size": 27648, "num_hidden_layers": 64}
        | {"num_attention_heads": 80, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 524288}
        | {"attention_bias": True},
        folding=parts.folding(),
        layouts=[
            Architecture(
                "seed_oss",
                [Rope(["linear", "dynamic", "yarn"])],
                assumed={**SILU, "attention_out_bias": [False, None], "mlp_bias": [False, None]},
                switches={"attention_bias": [f"attn_{name}.bias" for name in "qkv"]},
                names={"post_attention_layernorm": "post_attention_norm"},
            ),
            _MLX,
        ],
    ),
)
