"""Gemma 3n's language model. llama.cpp has most of the published models' settings built in."""

import math
from collections.abc import Iterator
from typing import Any

from weightcast.families import parts
from weightcast.families.attention import SLIDING, pattern
from weightcast.families.family import Fields, Folding, Spec
from weightcast.families.known import gemma, gemma4
from weightcast.families.known.gemma4 import CAP, INPUT_SIZE, SHARED, WIDTH_KEY
from weightcast.families.roles import Kind, Role
from weightcast.families.rules import Inverse, Rule, Split, Unflatten
from weightcast.formats.common import limits
from weightcast.formats.gguf.metadata import F32, U32, Array
from weightcast.runtimes.llama_cpp.keys import (
    USUAL_COUNTS,
    Architecture,
    Description,
    Fillers,
    Keys,
    ReadVector,
    computes_otherwise,
    not_in_transformers,
)
from weightcast.runtimes.llama_cpp.settings.attention import PERIOD_KEY, SlidingLayers
from weightcast.runtimes.llama_cpp.settings.description import are_close
from weightcast.runtimes.llama_cpp.settings.rope import Rope
from weightcast.runtimes.mlx.record import Draft, MlxLayout
from weightcast.runtimes.mlx.steps import MlxLayers, MlxRope, ensure_has_layers

_STREAMS, _SPARSITY, _CUTOFFS_KEY = "altup_num_inputs", "activation_sparsity_pattern", "activation_sparsity_scale"
# The matrices that make the further streams of hidden states from the first, and those that join them again.
_STACKS = {"model.altup_projections": "altup_proj", "model.altup_unembed_projections": "altup_unembd_proj"}
_BUILT_IN = {_STREAMS: 4, "altup_active_idx": 0, "altup_correct_scale": True, "laurel_rank": 64}
_BUILT_IN |= {INPUT_SIZE: 256, CAP: 30}
_PERIOD, _SPARSE_LAYERS, _LAYERS_WITH_KEYS = 5, 10, 20
# A sparse layer cuts off this share of its gates, which lies so many standard deviations above their mean.
# llama.cpp's cut differs slightly from that of transformers, which matters only in far narrower models.
_SHARE_CUT, _CUTOFF = 0.95, 1.6448533535


def _width_of_layer(config: Fields, number: int) -> int:
    if not isinstance(widths := config.get("intermediate_size"), list):
        return config.count("intermediate_size")
    if len(widths) != config.count("num_hidden_layers") or type(widths[number]) is not int or widths[number] < 1:
        raise config.invalid("intermediate_size", "a positive whole number, or a list with one for each layer")
    return int(widths[number])


def _keys_and_values(config: Fields) -> list[Spec]:
    return gemma4.keys_and_values(config, *config.counts("num_key_value_heads", "head_dim"))


def _layer(config: Fields, number: int) -> Iterator[Spec]:
    hidden, head, streams, rank = config.counts("hidden_size", "head_dim", _STREAMS, "laurel_rank")
    own_keys = _keys_and_values(config) if number < gemma4.first_shared_layer(config) else []
    yield from gemma4.decoder_layer(config, head, _width_of_layer(config, number), own_keys)
    yield Spec("altup.correct_output_scale", (hidden,), Role(Kind.OTHER))
    yield parts.linear("altup.correction_coefs", streams, streams, Kind.ROUTER)
    yield parts.linear("altup.prediction_coefs", streams * streams, streams, Kind.ROUTER)
    yield parts.linear("altup.modality_router", streams, hidden, Kind.ROUTER)
    yield parts.linear("laurel.linear_left", rank, hidden, Kind.OTHER)
    yield parts.linear("laurel.linear_right", hidden, rank, Kind.OTHER)
    yield from (parts.norm(name, hidden) for name in ("altup.router_norm", "laurel.post_laurel_norm"))


def _stack(config: Fields, module: str) -> list[Spec]:
    hidden, streams = config.counts("hidden_size", _STREAMS)
    limits.TENSORS.enforce(streams)
    return [parts.linear(f"{module}.{number}", hidden, hidden, Kind.OTHER) for number in range(streams - 1)]


def _outer(config: Fields) -> Iterator[Spec]:
    yield from gemma4.embeddings_and_head(config)
    yield from (spec for module in _STACKS for spec in _stack(config, module))


def _rules(config: Fields, number: int | None) -> Iterator[Rule]:
    yield from gemma4.row_for_each_token(config, number)
    for module, name in _STACKS.items():
        specs = _stack(config, module)
        stacked = Inverse(Split(0, [spec.shape[0] for spec in specs])), Unflatten(0, len(specs))
        yield Rule([spec.name for spec in specs], f"{name}.weight", stacked)


def _sparse_first(layers: int, sparse: float, dense: float) -> list[float]:
    return [sparse if number < _SPARSE_LAYERS else dense for number in range(layers)]


class _BuiltIn:
    """llama.cpp reads none of these keys but the width. Its script writes them too, and other loaders read them."""

    def to_keys(self, fields: Fields, description: Description) -> None:
        limits.TENSORS.enforce(layers := fields.count("num_hidden_layers"))
        if len(widths := {_width_of_layer(fields, number) for number in range(layers)}) > 1:
            raise computes_otherwise(fields, "intermediate_size", "gives all layers of this architecture one width")
        if gemma4.first_shared_layer(fields) != min(layers, _LAYERS_WITH_KEYS):
            raise computes_otherwise(
                fields, SHARED, f"shares keys in exactly the layers after the {_LAYERS_WITH_KEYS}th"
            )
        # Without this field, transformers makes no layer of a very shallow model sparse.
        shares = _sparse_first(layers, _SHARE_CUT, 0.0)
        if (fields.get(_SPARSITY) or (shares if layers > _SPARSE_LAYERS else None)) != shares:
            raise computes_otherwise(fields, _SPARSITY, f"takes {_SHARE_CUT} in the first {_SPARSE_LAYERS} layers only")
        kinds = pattern(description.keys.get(PERIOD_KEY, _PERIOD), layers)
        gemma4.ensure_sources_are_last(fields, kinds)
        description.keys.setdefault(PERIOD_KEY, Array(bool, [kind == SLIDING for kind in kinds]))
        description.keys |= {WIDTH_KEY: U32(*widths), "altup.active_idx": U32(0), "altup.num_inputs": U32(4)}
        description.keys[_CUTOFFS_KEY] = Array(F32, _sparse_first(layers, _CUTOFF, -math.inf))

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        layers = config["num_hidden_layers"]
        config["intermediate_size"] = gemma4.count_of_each_layer(keys, WIDTH_KEY, layers)
        config[_SPARSITY] = _sparse_first(layers, _SHARE_CUT, 0.0)
        cutoffs = keys.get(_CUTOFFS_KEY, expected := _sparse_first(layers, _CUTOFF, -math.inf))
        if not are_close(cutoffs, expected):
            raise not_in_transformers(keys, _CUTOFFS_KEY)
        for key, name in {"altup.active_idx": "altup_active_idx", "altup.num_inputs": _STREAMS, CAP: CAP}.items():
            if keys.get(key, config[name]) != config[name]:
                raise not_in_transformers(keys, key)
        config[CAP] = gemma4.USUAL_CAP
        # The step for the window knows this key only as a period.
        if keys.get(PERIOD_KEY) == [kind == SLIDING for kind in pattern(_PERIOD, layers)]:
            keys.replace(PERIOD_KEY, _PERIOD)


def _layers_for_mlx(fields: Fields, draft: Draft) -> None:
    layers = fields.count("num_hidden_layers")
    ensure_has_layers(draft.config["layer_types"][: gemma4.first_shared_layer(fields)], "full_attention", SLIDING)
    usual = _sparse_first(layers, _SHARE_CUT if layers > _SPARSE_LAYERS else 0.0, 0.0)
    draft.config[_SPARSITY] = fields.get(_SPARSITY) or usual
    # transformers clips these only in training.
    draft.config["altup_coef_clip"] = fields.get("altup_coef_clip", 120.0)


_MLX = MlxLayout(
    [MlxRope(types=(), has_local_base=True), MlxLayers(_PERIOD), _layers_for_mlx],
    reads=_BUILT_IN,
    assumed={"tie_word_embeddings": [True]},
    names={r"^model\.": ""},
    needs_unused=True,
    wrappers={"gemma3n": "gemma3n_text"},
    needs_wrapper=True,
    prefix="model.language_model.",
)
_NAMES = gemma4.NAMES | {
    "altup.correct_output_scale": "altup_correct_scale.weight",
    "altup.correction_coefs": "altup_correct_coef",
    "altup.prediction_coefs": "altup_predict_coef",
    "altup.modality_router": "altup_router",
    "altup.router_norm": "altup_router_norm",
    "laurel.linear_left": "laurel_l",
    "laurel.linear_right": "laurel_r",
    "laurel.post_laurel_norm": "laurel_post_norm",
}
_ARCHITECTURE = Architecture(
    "gemma3n",
    [Rope(["linear"], has_local_base=True), SlidingLayers(_PERIOD, usual_window=512), gemma4.LayerInputs(), _BuiltIn()],
    counts={key: name for key, name in USUAL_COUNTS.items() if key != WIDTH_KEY},
    assumed={**gemma.GELU, "attention_bias": [False, None], **{name: [value] for name, value in _BUILT_IN.items()}},
    # The first two serve training, and the model does not scale its queries.
    unused=["altup_coef_clip", "altup_lr_multiplier", "query_pre_attn_scalar", "hidden_act"],
    names=_NAMES | _STACKS,
    rules=_rules,
    fillers=Fillers(Fields.unused_blocks),
    unquantized=["per_layer_model_proj.weight", "altup", "laurel"],
)
_TEXT = gemma4.TEXT._replace(
    model_type="gemma3n_text",
    model_class="Gemma3nForCausalLM",
    layer=_layer,
    outer=_outer,
    unused=lambda config, number: _keys_and_values(config) if number >= gemma4.first_shared_layer(config) else (),
    defaults={**gemma4.TEXT.defaults, **_BUILT_IN, "vocab_size": 262400, "hidden_size": 2048, SHARED: 15}
    | {"intermediate_size": 16384, "num_hidden_layers": 35, "num_key_value_heads": 2}
    | {"max_position_embeddings": 32768, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
    fallbacks={},
    # The output of the first norm also goes into the residual stream.
    folding=Folding({"pre_feedforward_layernorm": ["mlp"]}, has_plain_values=False),
    layouts=[_ARCHITECTURE, _MLX],
)

FAMILIES = (_TEXT, _TEXT._replace(model_type="gemma3n", model_class=None, section="text_config"))
