"""Gemma 4: the E models with their inputs for each layer, the dense ones, the one with experts, and the unified one."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from weightcast.families import parts
from weightcast.families.attention import FULL, SLIDING
from weightcast.families.family import EXPERT, Family, Fields, Folding, Spec
from weightcast.families.known import gemma
from weightcast.families.known.common import gemma4_towers
from weightcast.families.roles import Kind, Role
from weightcast.families.rules import Inverse, Rule, Split
from weightcast.families.settings import Settings
from weightcast.formats.common import limits
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.core.algebra import concatenate
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.gguf.metadata import F32, I32, U32, Array
from weightcast.models.config import CONFIG_NAME
from weightcast.runtimes.llama_cpp.keys import (
    NOT_IN_GGUF_REMEDY,
    USUAL_COUNTS,
    Architecture,
    Description,
    Keys,
    ReadVector,
    computes_otherwise,
    not_in_transformers,
)
from weightcast.runtimes.llama_cpp.settings.attention import PERIOD_KEY, WINDOW_KEY
from weightcast.runtimes.llama_cpp.settings.proportional_rope import ProportionalRope
from weightcast.runtimes.llama_cpp.towers import AUDIO, VISION, Tower
from weightcast.runtimes.mlx.record import Draft, MlxLayout, mlx_differs, parted
from weightcast.runtimes.mlx.steps import MlxLayers

INPUT_SIZE, INPUT_SIZE_KEY = "hidden_size_per_layer_input", "embedding_length_per_layer_input"
SHARED, SHARED_KEY = "num_kv_shared_layers", "attention.shared_kv_layers"
CAP, WIDTH_KEY = "final_logit_softcapping", "feed_forward_length"
# llama.cpp caps the logits at this where a file has no key for it.
USUAL_CAP = 30.0
_TOKENS, _OVERRIDES, _KEY_HEADS = "vocab_size_per_layer_input", "per_layer_config", "num_key_value_heads"
_KEY_HEADS_KEY, _TOKENS_KEY = "attention.head_count_kv", f"transformers.{_TOKENS}"
_HEAD_KEYS = "attention.key_length", "attention.value_length", "rope.dimension_count"
_EXPERT_COUNTS = {"expert_count": "num_experts", "expert_used_count": "top_k_experts"}
_EXPERT_COUNTS |= {"expert_feed_forward_length": "moe_intermediate_size"}
_USUAL_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}


def first_shared_layer(config: Fields) -> int:
    """From this layer on, attention takes the keys and values of an earlier layer."""
    layers = config.count("num_hidden_layers")
    if (shared := config.count_or_zero(SHARED)) >= layers:
        raise config.invalid(SHARED, "less than the number of layers")
    return layers - shared


def keys_and_values(config: Fields, heads: int, head: int) -> list[Spec]:
    matrices = parts.queries_keys_values(config)[1:]
    shape = heads * head, config.count("hidden_size")
    return [parts.norm("self_attn.k_norm", head), *(spec._replace(shape=shape) for spec in matrices)]


def decoder_layer(config: Fields, head: int, inner: int, own_keys: Sequence[Spec]) -> Iterator[Spec]:
    """What Gemma 3n's layers have too. `own_keys` are the tensors that make the layer's keys and values."""
    hidden, heads = config.counts("hidden_size", "num_attention_heads")
    attention = [parts.queries_keys_values(config)[0]._replace(shape=(heads * head, hidden)), *own_keys]
    attention += [parts.norm("self_attn.q_norm", head), parts.linear("self_attn.o_proj", hidden, heads * head)]
    yield from (*attention, *parts.mlp(config, inner))
    yield from (parts.bias(spec) for spec in attention if config.get("attention_bias") and len(spec.shape) == 2)
    for name in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
        yield parts.norm(f"{name}_layernorm", hidden)
    if size := config.count_or_zero(INPUT_SIZE):
        yield parts.linear("per_layer_input_gate", size, hidden, Kind.OTHER)
        yield parts.linear("per_layer_projection", hidden, size, Kind.OTHER)
        yield parts.norm("post_per_layer_input_norm", hidden)


def embeddings_and_head(config: Fields) -> Iterator[Spec]:
    yield from parts.embedding_and_head(config)
    if size := config.count_or_zero(INPUT_SIZE):
        width = size * config.count("num_hidden_layers")
        yield parts.linear("model.embed_tokens_per_layer", config.count(_TOKENS), width, Kind.OTHER)
        yield parts.linear("model.per_layer_model_projection", width, config.count("hidden_size"), Kind.OTHER)
        yield parts.norm("model.per_layer_projection_norm", size)


def _kind_of_layer(config: Fields, number: int) -> str:
    kinds, layers = config.per_layer("layer_types"), config.count("num_hidden_layers")
    # transformers gives the last layer full attention, whatever the list says.
    if number == layers - 1:
        return FULL
    return str(kinds[number]) if kinds else SLIDING if (number + 1) % 6 else FULL


def _heads_of_layer(config: Fields, number: int) -> tuple[int, int]:
    """The number of heads for keys, and the size of a head. Later releases of transformers save them by layer."""
    heads, head = config.counts(_KEY_HEADS, "head_dim")
    full_heads, full_head = config.count("num_global_key_value_heads", heads), config.count("global_head_dim")
    if config.get(_OVERRIDES) is not None:
        layers = Settings({key.lstrip("0"): each for key, each in config.section(_OVERRIDES).items()}, CONFIG_NAME)
        own = Settings(layers.section(str(number).lstrip("0")), CONFIG_NAME, f"{_OVERRIDES}.{number}.")
        sizes = own.count(_KEY_HEADS, heads), own.count("head_dim", head)
        if any(own.unread().values()):
            raise config.invalid(_OVERRIDES, f"an object in which a layer sets only head_dim and {_KEY_HEADS}")
        return sizes
    if _kind_of_layer(config, number) == FULL:
        return full_heads if config.get("attention_k_eq_v") else heads, full_head
    return heads, head


def _width_of_layer(config: Fields, number: int) -> int:
    is_double = config.get("use_double_wide_mlp") and number >= first_shared_layer(config)
    return config.count("intermediate_size") * (2 if is_double else 1)


def _layer(config: Fields, number: int) -> Iterator[Spec]:
    heads, head = _heads_of_layer(config, number)
    own_keys = keys_and_values(config, heads, head) if number < first_shared_layer(config) else []
    if config.get("attention_k_eq_v") and _kind_of_layer(config, number) == FULL:
        # The keys serve as the values too.
        own_keys = own_keys[:2]
    yield from decoder_layer(config, head, _width_of_layer(config, number), own_keys)
    yield Spec("layer_scalar", (1,), Role(Kind.OTHER))
    if config.get("enable_moe_block"):
        hidden, experts, inner = config.counts("hidden_size", "num_experts", "moe_intermediate_size")
        yield parts.linear("router.proj", experts, hidden, Kind.ROUTER)
        yield Spec("router.scale", (hidden,), Role(Kind.ROUTER))
        yield Spec("router.per_expert_scale", (experts,), Role(Kind.ROUTER))
        yield Spec("experts.gate_up_proj", (experts, 2 * inner, hidden), Role(Kind.EXPERT))
        yield Spec("experts.down_proj", (experts, hidden, inner), Role(Kind.EXPERT))
        yield from (parts.norm(name, hidden) for name in _EXPERT_NORMS)


def _single_experts(config: Fields) -> Iterator[Rule]:
    """To be quantized, the experts are made into ordinary linear layers, which vLLM loads."""
    if config.get("enable_moe_block"):
        gate, up, down = (f"experts.{EXPERT}.{name}_proj.weight" for name in ("gate", "up", "down"))
        yield Rule([gate, up], "experts.gate_up_proj", [Inverse(Split(1, [config.count("moe_intermediate_size")] * 2))])
        yield Rule(down, "experts.down_proj")


def _unused(config: Fields, number: int) -> list[Spec]:
    return keys_and_values(config, *_heads_of_layer(config, number)) if number >= first_shared_layer(config) else []


class _Rows(NamedTuple):
    """Cuts a table or fills it up. transformers gives a token that lies beyond the table its first row."""

    before: int
    after: int

    def apply(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        (table,) = tensors
        return [concatenate([table[: self.after], *[table[:1]] * (self.after - self.before)])]

    def undo(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return _Rows(self.after, self.before).apply(tensors)


def row_for_each_token(config: Fields, number: int | None) -> Iterator[Rule]:
    if number is None and config.get(INPUT_SIZE) and config.count(_TOKENS) != config.count("vocab_size"):
        yield Rule("model.embed_tokens_per_layer.weight", operations=[_Rows(*config.counts(_TOKENS, "vocab_size"))])


class LayerInputs:
    """Each layer may have an embedding of its own, and the last layers may share the keys and values of others."""

    def to_keys(self, fields: Fields, description: Description) -> None:
        description.keys[INPUT_SIZE_KEY] = U32(size := fields.count_or_zero(INPUT_SIZE))
        description.keys[SHARED_KEY] = U32(fields.count("num_hidden_layers") - first_shared_layer(fields))
        if fields.get(_TOKENS) != fields.count("vocab_size") and size:
            description.recorded[_TOKENS_KEY] = U32(fields.count(_TOKENS))

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        config |= {INPUT_SIZE: keys.count_or_zero(INPUT_SIZE_KEY), SHARED: keys.count_or_zero(SHARED_KEY)}
        # A table that was cut stays so, since no token reaches its other rows.
        config[_TOKENS] = min(keys.count(_TOKENS_KEY, config["vocab_size"]), config["vocab_size"])


def ensure_sources_are_last(fields: Fields, kinds: Sequence[str]) -> None:
    """transformers shares the keys of the last layer of each kind, wherever that is."""
    first = first_shared_layer(fields)
    if first < 2 or any(kinds[first - (2 if kind == SLIDING else 1)] != kind for kind in kinds[first:]):
        instead = "needs a layer with a window and then one without, just before those that share their keys"
        raise computes_otherwise(fields, SHARED, instead)


def count_of_each_layer(keys: Keys, name: str, layers: int) -> list[int]:
    """Such a key is one number for all layers, or a list."""
    counts = keys.get(name)
    if not isinstance(counts, list):
        return [keys.count(name)] * layers
    if len(counts) != layers or not all(isinstance(each, int) and each > 0 for each in counts):
        raise keys.invalid(name, "a list with a positive number for each layer")
    return list(counts)


def _one_or_each(counts: Sequence[int]) -> U32 | Array:
    return U32(counts[0]) if len(set(counts)) == 1 else Array(I32, counts)


class _Layers:
    """The sizes that differ from layer to layer."""

    def to_keys(self, fields: Fields, description: Description) -> None:
        limits.TENSORS.enforce(layers := fields.count("num_hidden_layers"))
        kinds = [_kind_of_layer(fields, number) for number in range(layers)]
        if {*kinds} != {SLIDING, FULL}:
            cause = f"by its {CONFIG_NAME}, the model's layers are not a mix of full and sliding attention"
            raise UnsupportedError(f"{cause}, which llama.cpp needs in this architecture", NOT_IN_GGUF_REMEDY)
        ensure_sources_are_last(fields, kinds)
        sizes = [_heads_of_layer(fields, number) for number in range(layers)]
        if len(set(zip(kinds, sizes, strict=True))) > 2:
            raise fields.invalid(_OVERRIDES, "the same for all layers of one kind")
        for kind, ending in ((FULL, ""), (SLIDING, "_swa")):
            heads, head = sizes[kinds.index(kind)]
            if fields.count("num_attention_heads") % heads:
                raise fields.invalid("num_attention_heads", f"a multiple of the {heads} heads for keys")
            if head % 2:
                name = _OVERRIDES if fields.get(_OVERRIDES) else "global_head_dim" if kind == FULL else "head_dim"
                raise computes_otherwise(fields, name, "rotates an even number of each head's values")
            description.keys |= {key + ending: U32(head) for key in _HEAD_KEYS}
        description.keys[PERIOD_KEY] = Array(bool, [kind == SLIDING for kind in kinds])
        description.keys[_KEY_HEADS_KEY] = _one_or_each([heads for heads, _ in sizes])
        description.keys[WIDTH_KEY] = _one_or_each([_width_of_layer(fields, number) for number in range(layers)])

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        layers, flags = config["num_hidden_layers"], keys.get(PERIOD_KEY)
        if not (isinstance(flags, list) and len(flags) == layers and any(flags) and not flags[-1]):
            raise not_in_transformers(keys, PERIOD_KEY)
        kinds = config["layer_types"] = [SLIDING if flag else FULL for flag in flags]
        for name, ending in (("global_head_dim", ""), ("head_dim", "_swa")):
            for key in (key + ending for key in _HEAD_KEYS):
                if config.setdefault(name, keys.count(key, config.get(name))) != keys.count(key, config[name]):
                    raise not_in_transformers(keys, key)
        heads = count_of_each_layer(keys, _KEY_HEADS_KEY, layers)
        config[_KEY_HEADS], full_heads = heads[kinds.index(SLIDING)], heads[-1]
        config["attention_k_eq_v"] = f"blk.{kinds.index(FULL)}.attn_v.weight" not in keys.tensors
        config["num_global_key_value_heads"] = full_heads if config["attention_k_eq_v"] else None
        if full_heads != config[_KEY_HEADS] and not config["attention_k_eq_v"]:
            own = {_KEY_HEADS: full_heads, "head_dim": config["global_head_dim"]}
            config[_OVERRIDES] = {str(number): own for number, kind in enumerate(kinds) if kind == FULL}
        widths = count_of_each_layer(keys, WIDTH_KEY, layers)
        config |= {"intermediate_size": widths[0], "use_double_wide_mlp": widths[-1] != widths[0]}


class _ExpertsAndCap:
    def to_keys(self, fields: Fields, description: Description) -> None:
        description.keys[CAP] = F32(0 if fields.get(CAP) is None else fields.real(CAP))
        if fields.get("enable_moe_block"):
            description.keys |= {key: U32(fields.count(name)) for key, name in _EXPERT_COUNTS.items()}
            if fields.count("top_k_experts") > fields.count("num_experts"):
                raise fields.invalid("top_k_experts", "at most the number of experts")

    def to_fields(self, keys: Keys, read_vector: ReadVector, config: dict[str, Any]) -> None:
        config[CAP] = None if keys.get(CAP) == 0 else keys.real(CAP, USUAL_CAP)
        has_experts = config["enable_moe_block"] = "blk.0.ffn_gate_inp.weight" in keys.tensors
        for key, name in _EXPERT_COUNTS.items():
            keys.get(key)
            config[name] = keys.count(key) if has_experts else None


def _heads_for_mlx(fields: Fields, draft: Draft) -> None:
    """mlx-lm reads the sizes of the two kinds of layer, where later releases of transformers save them by layer."""
    kinds = draft.config["layer_types"]
    sizes = [_heads_of_layer(fields, number) for number in range(len(kinds))]
    (heads, head), (full_heads, full_head) = (sizes[kinds.index(kind)] for kind in (SLIDING, FULL))
    if len(set(zip(kinds, sizes, strict=True))) > 2 or (full_heads != heads and not fields.get("attention_k_eq_v")):
        raise mlx_differs(fields, _OVERRIDES, "has no such sizes for single layers")
    draft.config.update({_KEY_HEADS: heads, "head_dim": head, CAP: fields.get(CAP)})
    draft.config.update(num_global_key_value_heads=full_heads, global_head_dim=full_head)


def _rope_for_mlx(fields: Fields, draft: Draft) -> None:
    both = Settings(fields.section("rope_parameters") or _USUAL_ROPE, CONFIG_NAME, "rope_parameters.")
    for kind in (SLIDING, FULL):
        rope = both.within(kind)
        rope.real("rope_theta")
        if (name := rope.get("rope_type", "default")) not in ("default", "linear", "proportional"):
            raise mlx_differs(rope, "rope_type", "is known to scale this family only by linear and proportional")
        if name != "proportional" and rope.real("partial_rotary_factor", 1.0) != 1:
            raise mlx_differs(rope, "partial_rotary_factor", "rotates the whole of each head")
    draft.config["rope_parameters"] = {kind: both.section(kind) for kind in (SLIDING, FULL)}


def _mlx_rules(config: Fields, number: int | None) -> Iterator[Rule]:
    if config.get("enable_moe_block"):
        parting = Split(1, [config.count("moe_intermediate_size")] * 2)
        yield from parted("experts.gate_up_proj", "experts.down_proj", "experts.switch_glu", [parting])


_MLX = MlxLayout(
    [MlxLayers(_kind_of_layer), _heads_for_mlx, _rope_for_mlx],
    reads={SHARED: 0, "use_double_wide_mlp": False, "enable_moe_block": False},
    rules=_mlx_rules,
    wrappers={"gemma4": "gemma4_text", "gemma4_unified": "gemma4_unified_text"},
    wide=("router.proj",),
)
_EXPERT_NORMS = {"pre_feedforward_layernorm_2": "pre_ffw_norm_2"}
_EXPERT_NORMS |= {f"post_feedforward_layernorm_{number}": f"post_ffw_norm_{number}" for number in (1, 2)}
NAMES = gemma.NORM_NAMES | {
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}
_ARCHITECTURE = Architecture(
    "gemma4",
    [_Layers(), LayerInputs(), ProportionalRope(_USUAL_ROPE, "global_head_dim"), _ExpertsAndCap()],
    counts={key: name for key, name in USUAL_COUNTS.items() if key not in (WIDTH_KEY, _KEY_HEADS_KEY, *_HEAD_KEYS)}
    | {_HEAD_KEYS[0]: "global_head_dim", WINDOW_KEY: "sliding_window"},
    # With "vision", only the tokens of a picture see one another.
    assumed={**gemma.GELU, "attention_bias": [False, None], "use_bidirectional_attention": [None, "vision", False]},
    unused=["hidden_act", "attention_k_eq_v", "expert_intermediate_size", *_EXPERT_COUNTS.values()],
    names=NAMES
    | _EXPERT_NORMS
    | {"layer_scalar": "layer_output_scale.weight", "router.proj": "ffn_gate_inp"}
    | {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}
    | {"experts.gate_up_proj": "ffn_gate_up_exps.weight", "experts.down_proj": "ffn_down_exps.weight"},
    rules=row_for_each_token,
    # Newer releases multiply an expert's output by its scale before they add the update, and build 9222 after.
    ignores_adapters_on=["ffn_down_exps"],
    unquantized=["per_layer_model_proj.weight"],
)
TEXT = parts.DECODER._replace(
    model_type="gemma4_text",
    model_class="Gemma4ForCausalLM",
    layer=_layer,
    outer=embeddings_and_head,
    unused=_unused,
    in_memory=_single_experts,
    publishes_stacks=True,
    defaults={**gemma.DEFAULTS, "vocab_size": 262144, "num_hidden_layers": 30, "max_position_embeddings": 131072}
    | {"sliding_window": 512, _TOKENS: 262144, INPUT_SIZE: 256},
    fallbacks={"global_head_dim": lambda config: 512},
    spellings={r"^(model\.)?language_model\.(model\.)?(?!lm_head)": "model.", r"^language_model\.": ""}
    | {r"^(?=(embed_tokens|layers|norm|per_layer_|altup_))": "model.", r"\.moe\.experts\.": ".experts."},
    ignored={**parts.DECODER.ignored, gemma4_towers.VISION_MODULES: VISION, gemma4_towers.AUDIO_MODULES: AUDIO},
    # The values have a norm, and later layers may share them.
    folding=Folding(
        {
            "input_layernorm": ["self_attn"],
            "pre_feedforward_layernorm": ["mlp"],
            "pre_feedforward_layernorm_2": ["experts"],
        },
        has_plain_values=False,
    ),
    layouts=[_ARCHITECTURE, _MLX],
)
_UNIFIED = TEXT._replace(
    model_type="gemma4_unified_text",
    model_class="Gemma4UnifiedForCausalLM",
    layouts=[_ARCHITECTURE, _MLX._replace(needs_wrapper=True)],
    defaults={**TEXT.defaults, "max_position_embeddings": 262144, "sliding_window": 1024, INPUT_SIZE: 0}
    | {"use_bidirectional_attention": "vision"},
)


def _with_tower(text: Family, tower: Tower) -> Family:
    model_type = text.model_type.removesuffix("_text")
    return text._replace(model_type=model_type, model_class=None, section="text_config", layouts=[*text.layouts, tower])


FAMILIES = (TEXT, _UNIFIED, _with_tower(TEXT, gemma4_towers.TOWER), _with_tower(_UNIFIED, gemma4_towers.UNIFIED_TOWER))
