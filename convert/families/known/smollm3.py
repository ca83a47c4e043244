"""SmolLM3, which is Llama without rope in every fourth layer."""

from typing import Any

from weightcast.families import parts
from weightcast.families.family import Fields
from weightcast.families.known.llama import llama_layer
from weightcast.formats.common import limits
from weightcast.runtimes.llama_cpp.keys import SILU, Architecture, Description, Keys, ReadVector, computes_otherwise
from weightcast.runtimes.llama_cpp.settings.attention import IgnoredWindow
from weightcast.runtimes.llama_cpp.settings.rope import Rope
from weightcast.runtimes.mlx.record import BIASES, Draft, MlxLayout
from weightcast.runtimes.mlx.steps import MlxRope, MlxWindow

# In spite of its name, the list has a one for each layer that has rope.
_LISTED, _INTERVAL, _USUAL_INTERVAL = "no_rope_layers", "no_rope_layer_interval", 4
_WINDOW = IgnoredWindow("use_sliding_window", list_overrules_switch=True)


def _with_rope(layers: int, interval: int = _USUAL_INTERVAL) -> list[int]:
    limits.TENSORS.enforce(layers)
    return [int((layer + 1) % interval != 0) for layer in range(layers)]


class _LayersWithoutRope:
    def to_keys(self, fields: Fields, description: Description) -> None:
        layers, interval, listed = fields.count("num_hidden_layers"), fields.count(_INTERVAL), fields.get(_LISTED)
        found = listed[:layers] if isinstance(listed, list) else listed or _with_rope(layers, interval)
        if found != _with_rope(layers):
            name = _INTERVAL if listed is None else _LISTED
            raise computes_otherwise(fields, name, "leaves out rope in every fourth layer")

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        config[_LISTED] = _with_rope(config["num_hidden_layers"])


def _rope_layers_for_mlx(fields: Fields, draft: Draft) -> None:
    layers, listed = fields.count("num_hidden_layers"), fields.get(_LISTED)
    draft.config[_LISTED] = listed[:layers] if isinstance(listed, list) else _with_rope(layers, fields.count(_INTERVAL))


_MLX = MlxLayout([MlxRope(), MlxWindow("use_sliding_window", heeds_kinds=True), _rope_layers_for_mlx], reads=BIASES)
FAMILIES = (
    parts.DECODER._replace(
        model_type="smollm3",
        model_class="SmolLM3ForCausalLM",
        layer=llama_layer,
        defaults={**parts.DECODER.defaults, "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 11008}
        | {"num_hidden_layers": 36, "num_attention_heads": 16, "num_key_value_heads": 4, "rope_theta": 2e6}
        | {"max_position_embeddings": 32768, "tie_word_embeddings": True, _INTERVAL: _USUAL_INTERVAL},
        folding=parts.folding(),
        layouts=[
            Architecture(
                "smollm3",
                [Rope(["linear", "dynamic", "yarn"]), _LayersWithoutRope(), _WINDOW],
                assumed={**SILU, "attention_bias": [False, None], "mlp_bias": [False, None]},
                rules=lambda config, number: parts.paired_rows(config),
            ),
            _MLX,
        ],
    ),
)
