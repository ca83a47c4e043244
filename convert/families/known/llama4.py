"""Llama 4's language model. Its files hold each layer's experts in stacks of [inputs, outputs]."""

from collections.abc import Iterator
from typing import Any

from weightcast.families import parts
from weightcast.families.attention import pattern
from weightcast.families.family import EXPERT, Fields, Spec
from weightcast.families.roles import Kind, Role
from weightcast.families.rules import Inverse, Rule, Split, Swap
from weightcast.formats.common import limits
from weightcast.formats.gguf.metadata import U32
from weightcast.runtimes.llama_cpp.keys import (
    EXPERT_COUNTS,
    SILU,
    USUAL_COUNTS,
    Architecture,
    Description,
    Keys,
    ReadVector,
    computes_otherwise,
    not_in_transformers,
)
from weightcast.runtimes.llama_cpp.settings.attention import WINDOW_KEY
from weightcast.runtimes.llama_cpp.settings.rope import Rope
from weightcast.runtimes.mlx.record import Draft, MlxLayout, mlx_differs, parted
from weightcast.runtimes.mlx.steps import MlxRope, ensure_has_layers

_INWARD, _OUTWARD = "feed_forward.experts.gate_up_proj", "feed_forward.experts.down_proj"
_STEP, _ROTATED_KEY = "interleave_moe_layer_step", "attention.rope_pattern"
# llama.cpp has these built in.
_CHUNK, _PERIOD, _TEMPERATURE, _MAVERICKS_EXPERTS = 8192, 4, 0.1, 128


def _layer(config: Fields, number: int) -> Iterator[Spec]:
    frame, inputs = parts.frame(config), parts.queries_keys_values(config)
    yield from (*frame, *inputs)
    yield from map(parts.bias, [*inputs, frame[1]] if config.get("attention_bias") else ())
    if not _has_experts(config, number):
        yield from parts.mlp(config, config.count("intermediate_size_mlp"), "feed_forward")
        return
    experts, hidden, inner = config.counts("num_local_experts", "hidden_size", "intermediate_size")
    yield parts.linear("feed_forward.router", experts, hidden, Kind.ROUTER)
    yield Spec(_INWARD, (experts, hidden, 2 * inner), Role(Kind.EXPERT))
    yield Spec(_OUTWARD, (experts, inner, hidden), Role(Kind.EXPERT))
    yield from parts.mlp(config, inner, "feed_forward.shared_expert")


def _has_experts(config: Fields, number: int) -> bool:
    listed = config.get("moe_layers")
    return number in listed if isinstance(listed, list) else not (number + 1) % config.count(_STEP)


def _parted(config: Fields) -> tuple[Swap, Split]:
    """From the first stack to one of gates and one of ways up, each with its outputs first."""
    return Swap(1, 2), Split(1, [config.count("intermediate_size")] * 2)


def _single_experts(config: Fields) -> Iterator[Rule]:
    """To be quantized, the experts are made into ordinary linear layers. Maverick's FP8 release has them so."""
    gate, up, down = (f"feed_forward.experts.{EXPERT}.{name}_proj.weight" for name in ("gate", "up", "down"))
    yield Rule([gate, up], _INWARD, [Inverse(each) for each in reversed(_parted(config))])
    yield Rule(down, _OUTWARD, [Swap(1, 2)])


def _rules(config: Fields, number: int | None) -> Iterator[Rule]:
    yield Rule(_INWARD, ["ffn_gate_exps.weight", "ffn_up_exps.weight"], _parted(config))
    yield Rule(_OUTWARD, "ffn_down_exps.weight", [Swap(1, 2)])


class _Experts:
    """llama.cpp also tells by the number of experts whether queries and keys are normalised."""

    def to_keys(self, fields: Fields, description: Description) -> None:
        limits.TENSORS.enforce(layers := fields.count("num_hidden_layers"))
        routed = [_has_experts(fields, number) for number in range(layers)]
        step = [*routed, True].index(True) + 1
        if routed != [not (number + 1) % step for number in range(layers)]:
            raise computes_otherwise(fields, "moe_layers", "spaces the layers with experts evenly")
        description.keys[_STEP] = U32(step)
        if bool(fields.get("use_qk_norm")) == (fields.count("num_local_experts") == _MAVERICKS_EXPERTS):
            raise computes_otherwise(fields, "use_qk_norm", f"takes false just for {_MAVERICKS_EXPERTS} experts")

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        config |= {_STEP: keys.count(_STEP), "use_qk_norm": config["num_local_experts"] != _MAVERICKS_EXPERTS}


class _ChunkedLayers:
    """Every fourth layer has no rope, and scales its queries by their position. The others attend within chunks."""

    def to_keys(self, fields: Fields, description: Description) -> None:
        layers, length, interval = fields.counts(
            "num_hidden_layers", "max_position_embeddings", "no_rope_layer_interval"
        )
        listed = fields.per_layer("no_rope_layers", is_lenient=True)
        rotated = [bool(each) for each in listed or ((number + 1) % interval for number in range(layers))]
        kinds = pattern(_PERIOD, layers, "chunked_attention")
        if rotated != [kind == "chunked_attention" for kind in kinds]:
            name = "no_rope_layers" if listed else "no_rope_layer_interval"
            raise computes_otherwise(fields, name, "leaves out rope in every fourth layer")
        if layers < _PERIOD:
            raise computes_otherwise(fields, "num_hidden_layers", "needs a fourth layer, with full attention")
        # The rest matters only in a text that outgrows a chunk, or that reaches the first step of the scaling.
        chunk, floor = fields.count("attention_chunk_size", length), fields.count("floor_scale")
        if min(chunk, length) != min(_CHUNK, length):
            raise computes_otherwise(fields, "attention_chunk_size", f"always takes {_CHUNK}")
        if fields.per_layer("layer_types", is_lenient=True) not in (None, kinds) and length > _CHUNK:
            raise computes_otherwise(fields, "layer_types", "has chunks in just the layers with rope")
        scaling = {"attn_temperature_tuning": True, "floor_scale": _CHUNK, "attn_scale": _TEMPERATURE}
        for name, usual in scaling.items():
            found = bool(fields.get(name)) if usual is True else fields.get(name)
            if found != usual and length >= min(floor, _CHUNK):
                raise computes_otherwise(fields, name, f"always takes {str(usual).lower()}")

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        # llama.cpp ignores any other size, but takes zero for a model without chunks.
        if keys.get(WINDOW_KEY) == 0:
            raise not_in_transformers(keys, WINDOW_KEY)
        rotated = [bool((number + 1) % _PERIOD) for number in range(config["num_hidden_layers"])]
        if keys.get(_ROTATED_KEY, rotated) != rotated:
            raise not_in_transformers(keys, _ROTATED_KEY)


def _layers_for_mlx(fields: Fields, draft: Draft) -> None:
    layers, length, interval = fields.counts("num_hidden_layers", "max_position_embeddings", "no_rope_layer_interval")
    routed = [_has_experts(fields, number) for number in range(layers)]
    step = draft.config[_STEP] = [*routed, True].index(True) + 1
    if routed != [not (number + 1) % step for number in range(layers)]:
        raise mlx_differs(fields, "moe_layers", "spaces the layers with experts evenly")
    kinds = pattern(_PERIOD, layers, "chunked_attention")
    listed = fields.per_layer("no_rope_layers", is_lenient=True)
    rotated = listed or [(number + 1) % interval for number in range(layers)]
    if [bool(each) for each in rotated] != [kind == "chunked_attention" for kind in kinds]:
        name = "no_rope_layers" if listed else "no_rope_layer_interval"
        raise mlx_differs(fields, name, "leaves out rope in every fourth layer")
    if fields.per_layer("layer_types", is_lenient=True) not in (None, kinds):
        raise mlx_differs(fields, "layer_types", "has chunks in just the layers with rope")
    ensure_has_layers(kinds, "full_attention")
    draft.config["attention_chunk_size"] = fields.count("attention_chunk_size", length)


_MLX = MlxLayout(
    [MlxRope(), _layers_for_mlx],
    reads={"attention_bias": False},
    assumed={"num_experts_per_tok": [1]},
    rules=lambda config, number: parted(_INWARD, _OUTWARD, "feed_forward.experts", _parted(config), Swap(1, 2)),
    needs_head=True,
    wrappers={"llama4": "llama4_text"},
    # What mlx-lm calls llama4_text is another model, without experts.
    needs_wrapper=True,
)
_FEED_FORWARD = {"": "", "shared_expert.": "_shexp"}
_TEXT = parts.DECODER._replace(
    model_type="llama4_text",
    model_class="Llama4ForCausalLM",
    layer=_layer,
    defaults={**parts.DECODER.defaults, "hidden_size": 5120, "intermediate_size": 8192, "intermediate_size_mlp": 16384}
    | {"num_hidden_layers": 48, "num_attention_heads": 40, "num_key_value_heads": 8, "head_dim": 128}
    | {"vocab_size": 202048, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 5e5}
    | {"num_local_experts": 16, "num_experts_per_tok": 1, _STEP: 1, "use_qk_norm": True}
    | {"no_rope_layer_interval": _PERIOD, "attention_chunk_size": _CHUNK}
    | {"attn_temperature_tuning": True, "floor_scale": _CHUNK, "attn_scale": _TEMPERATURE},
    in_memory=_single_experts,
    publishes_stacks=True,
    folding=parts.folding(network=["feed_forward"])._replace(untouched=("feed_forward.experts.",)),
    layouts=[
        Architecture(
            "llama4",
            [Rope(["linear", "yarn", "llama3"]), _Experts(), _ChunkedLayers()],
            counts=USUAL_COUNTS
            | EXPERT_COUNTS
            | {"feed_forward_length": "intermediate_size_mlp", "expert_feed_forward_length": "intermediate_size"},
            assumed={**SILU, "attention_bias": [False, None]},
            unused=[_STEP, "for_llm_compressor"],
            names={"feed_forward.router": "ffn_gate_inp"}
            | {
                f"feed_forward.{module}{name}_proj": f"ffn_{name}{ending}"
                for module, ending in _FEED_FORWARD.items()
                for name in ("gate", "up", "down")
            },
            rules=_rules,
        ),
        _MLX,
    ],
)

FAMILIES = (
    _TEXT,
    _TEXT._replace(
        model_type="llama4",
        model_class=None,
        section="text_config",
        spellings={r"^language_model\.": "", **_TEXT.spellings},
        ignored={**_TEXT.ignored, r"^(vision_model|multi_modal_projector)\.": "vision"},
    ),
)
