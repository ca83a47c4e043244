"""Gemma 2, and Gemma 3 alone and with its vision tower."""

from collections.abc import Iterator
from math import isqrt

from weightcast.families import parts
from weightcast.families.family import Fields, Folding, Spec
from weightcast.families.known.common.siglip import SIGLIP, SIGLIP_LAYOUT, encoder_ends, patches_per_side
from weightcast.families.known.common.wrappers import LLAVA_SPELLINGS, LLAVA_TOWER
from weightcast.families.roles import Kind, Role
from weightcast.families.rules import Add, Rule
from weightcast.families.settings import Settings
from weightcast.formats.gguf.metadata import U32
from weightcast.runtimes.llama_cpp.keys import USUAL_REALS, Architecture, Readout, computes_otherwise
from weightcast.runtimes.llama_cpp.settings.attention import QueryScale, SlidingLayers
from weightcast.runtimes.llama_cpp.settings.rope import Rope
from weightcast.runtimes.llama_cpp.towers import TEXT_WIDTH, VISION, Tower
from weightcast.runtimes.mlx.record import NO_BIAS, Draft, MlxLayout, mlx_differs
from weightcast.runtimes.mlx.steps import MlxLayers, MlxRope, MlxWindow


def _layer(config: Fields, number: int) -> Iterator[Spec]:
    frame, inputs = parts.frame(config, "pre_feedforward_layernorm"), parts.queries_keys_values(config)
    yield from (*frame, *inputs, *parts.mlp(config))
    yield from (
        parts.norm(f"post_{name}_layernorm", config.count("hidden_size")) for name in ("attention", "feedforward")
    )
    yield from parts.head_norms(config) if config.family.language_type != "gemma2" else ()
    yield from map(parts.bias, [*inputs, frame[1]] if config.get("attention_bias") else ())


def _rules(config: Fields, number: int | None) -> list[Rule]:
    """Gemma's norms multiply by one plus their weight, and llama.cpp's by the weight alone."""
    specs = parts.embedding_and_head(config) if number is None else _layer(config, number)
    return [Rule(spec.name, operations=[Add(1.0)]) for spec in specs if spec.role.kind is Kind.NORM]


def _tower_outer(config: Fields) -> Iterator[Spec]:
    hidden, width = config.counts("hidden_size", TEXT_WIDTH)
    yield from (*encoder_ends(config), parts.norm("mm_soft_emb_norm", hidden))
    yield Spec("mm_input_projection_weight", (hidden, width), Role(Kind.TOWER))


def _tower_rules(config: Fields, number: int | None) -> list[Rule]:
    """Only the projector's norm is one of Gemma's."""
    return [*SIGLIP_LAYOUT.rules(config, number), Rule("mm_soft_emb_norm.weight", operations=[Add(1.0)])]


def _tower_keys(config: Fields, preprocessor: Settings) -> dict[str, U32]:
    """The projector averages squares of patches, so that a picture has the config's number of tokens."""
    patches, tokens = patches_per_side(config), config.count("mm_tokens_per_image")
    if isqrt(tokens) ** 2 != tokens or patches % isqrt(tokens):
        raise computes_otherwise(config, "mm_tokens_per_image", "makes one token of each whole square of patches")
    if preprocessor.get("do_pan_and_scan"):
        raise computes_otherwise(preprocessor, "do_pan_and_scan", "never crops a picture")
    return {"projector.scale_factor": U32(patches // isqrt(tokens))}


_TOWER = Tower(
    SIGLIP._replace(outer=_tower_outer, spellings={LLAVA_TOWER: "", **SIGLIP.spellings}),
    SIGLIP_LAYOUT._replace(
        name="gemma3",
        names={**SIGLIP_LAYOUT.names, "mm_soft_emb_norm": "mm.soft_emb_norm"}
        | {"mm_input_projection_weight": "mm.input_projection.weight"},
        rules=_tower_rules,
    ),
    [SIGLIP.model_type],
    shared={"mm_tokens_per_image": 256},
    keys=_tower_keys,
)


def _caps_for_mlx(fields: Fields, draft: Draft) -> None:
    for name in _CAPS:
        if fields.get(name) is None:
            raise mlx_differs(fields, name, "always caps these logits")


_CAPS = "final_logit_softcapping", "attn_logit_softcapping"
GELU = {"hidden_activation": ["gelu_pytorch_tanh", "gelu_new"]}
NORM_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_GEMMA3 = Architecture(
    "gemma3",
    [Rope(["linear"], has_local_base=True), SlidingLayers(6, field="sliding_window_pattern"), QueryScale(62)],
    reals=USUAL_REALS | {_CAPS[0]: _CAPS[0]},
    optional=_CAPS,
    assumed=GELU,
    # Gemma heeds hidden_activation instead of the first.
    unused=["hidden_act", "sliding_window_size"],
    names=NORM_NAMES,
    rules=_rules,
)
_BOTH_WAYS = "use_bidirectional_attention"
# EmbeddingGemma. No size of it has a scale of its own for the queries.
_EMBEDDER = _GEMMA3._replace(
    name="gemma-embedding",
    steps=[Rope(["linear"], has_local_base=True), SlidingLayers(6, "sliding_window_pattern", 512), QueryScale(0)],
    reals=USUAL_REALS,
    assumed={**GELU, _BOTH_WAYS: [True], "attention_bias": [False]},
    unused=[*_GEMMA3.unused, _CAPS[0]],
    causal=[False],
    readout=Readout(dense_modules=2),
    suits=lambda config: bool(config.get(_BOTH_WAYS)),
)
_GEMMA2 = _GEMMA3._replace(
    name="gemma2",
    steps=[Rope(["linear"]), SlidingLayers(2, usual_window=4096), QueryScale(46)],
    reals=USUAL_REALS | {cap: cap for cap in _CAPS},
    assumed={**GELU, "tie_word_embeddings": [True]},
)
_MLX_GEMMA2 = MlxLayout([MlxRope(types=()), MlxWindow(), _caps_for_mlx], assumed=NO_BIAS)
_MLX_GEMMA3 = MlxLayout(
    [MlxRope(has_local_base=True), MlxLayers(6, period_field="sliding_window_pattern")],
    assumed={**NO_BIAS, _CAPS[0]: [None]},
    wrappers={"gemma3": "gemma3_text"},
)
DEFAULTS = {**parts.DECODER.defaults, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26}
DEFAULTS |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}
DEFAULTS |= {"hidden_activation": "gelu_pytorch_tanh", "sliding_window": 4096, "tie_word_embeddings": True}
_FOLDING = Folding({"input_layernorm": ["self_attn"], "pre_feedforward_layernorm": ["mlp"]}, norm_offset=1.0)
_TEXT = parts.DECODER._replace(
    model_type="gemma3_text",
    model_class="Gemma3ForCausalLM",
    layer=_layer,
    defaults=DEFAULTS
    | {"max_position_embeddings": 131072, "vocab_size": 262208, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
    folding=_FOLDING,
    layouts=[_GEMMA3._replace(suits=lambda config: not config.get(_BOTH_WAYS)), _EMBEDDER, _MLX_GEMMA3],
)

FAMILIES = (
    parts.DECODER._replace(
        model_type="gemma2",
        model_class="Gemma2ForCausalLM",
        layer=_layer,
        defaults=DEFAULTS | {"max_position_embeddings": 8192, "vocab_size": 256000, _CAPS[0]: 30.0, _CAPS[1]: 50.0},
        folding=_FOLDING,
        layouts=[_GEMMA2, _MLX_GEMMA2],
    ),
    _TEXT,
    _TEXT._replace(
        model_type="gemma3",
        model_class=None,
        section="text_config",
        spellings={**LLAVA_SPELLINGS, **_TEXT.spellings},
        published_spellings={r"(?<=vision_tower\.)(?=embeddings|encoder|post_layernorm|head)": "vision_model."},
        ignored={**_TEXT.ignored, LLAVA_TOWER: VISION},
        layouts=[_GEMMA3, _TOWER, _MLX_GEMMA3],
    ),
)
