"""DeepSeek V3, R1 and V3.2, and Kimi K2 and K2.5, which are V3 with other sizes."""

from weightcast.families.family import Fields, Spec
from weightcast.families.known.common import latent_attention, routing
from weightcast.runtimes.llama_cpp.keys import NeedsNewerBuild
from weightcast.runtimes.mlx.record import Draft, mlx_differs


def _indexed_layer(config: Fields, number: int) -> list[Spec]:
    return [*latent_attention.layer(config, number), *latent_attention.indexer(config)]


def _depth_for_mlx(fields: Fields, draft: Draft) -> None:
    if fields.count("num_hidden_layers") > _PUBLISHED_LAYERS:
        raise mlx_differs(fields, "num_hidden_layers", f"drops layer {_PUBLISHED_LAYERS} as a speculative head")


_PUBLISHED_LAYERS = 61
_MLX = latent_attention.MLX._replace(
    steps=[*latent_attention.MLX.steps, _depth_for_mlx], wrappers={"kimi_k25": "deepseek_v3"}
)
_INDEXED = latent_attention.indexed_architecture("deepseek32", [0.1], interleaves=False)
_V3 = latent_attention.DECODER._replace(
    model_type="deepseek_v3",
    model_class="DeepseekV3ForCausalLM",
    defaults={**latent_attention.DECODER.defaults, "hidden_size": 7168, "intermediate_size": 18432}
    | {"num_hidden_layers": 61, "vocab_size": 129280, "max_position_embeddings": 4096, "num_attention_heads": 128}
    | {"q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128}
    | {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
    | {"moe_intermediate_size": 2048, "first_k_dense_replace": 3, "routed_scaling_factor": 2.5},
    published_fields=routing.published_fields,
    adopted_code="modeling_deepseek.DeepseekV3ForCausalLM",
    layouts=[latent_attention.ARCHITECTURE, _MLX],
)

FAMILIES = (
    _V3,
    _V3._replace(
        model_type="deepseek_v32",
        model_class="DeepseekV32ForCausalLM",
        layer=_indexed_layer,
        defaults={**_V3.defaults, "max_position_embeddings": 163840, "mlp_layer_types": None}
        | {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64},
        aliases={**_V3.aliases, "num_experts": "n_routed_experts"},
        adopted_code=None,
        layouts=[_INDEXED._replace(steps=[*_INDEXED.steps, NeedsNewerBuild("deepseek32")]), latent_attention.MLX],
    ),
    # From GGUF, both come back as V3.
    _V3._replace(model_type="kimi_k2"),
    _V3._replace(
        model_type="kimi_k25",
        model_class=None,
        section="text_config",
        defaults={**_V3.defaults, "tie_word_embeddings": True},
        # transformers 5 saves the layers of the language model under the name that the tower's have.
        spellings={r"^language_model\.": "", r"^model\.language_model\.": "model.", **_V3.spellings}
        | {r"^model\.blocks\.": "model.layers."},
        published_spellings={
            r"(?<=^language_model\.model\.)blocks\.": "layers.",
            r"^model\.(?=mm_projector\.pre_norm\.)": "",
            r"(?<=^vision_tower\.)encoder\.(?=patch_embed\.)": "",
        },
        ignored={**_V3.ignored, r"^(model\.)?(vision_tower|mm_projector)\.": "vision"},
    ),
)
