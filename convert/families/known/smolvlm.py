"""Idefics 3 and SmolVLM, which are one model under two names."""

from collections.abc import Iterator

from weightcast.families import parts
from weightcast.families.family import Fields, Spec
from weightcast.families.known import llama
from weightcast.families.known.common.siglip import SIGLIP, SIGLIP_LAYOUT, encoder_ends, patches_per_side
from weightcast.families.known.common.wrappers import wrapper
from weightcast.families.settings import Settings
from weightcast.formats.gguf.metadata import U32
from weightcast.runtimes.llama_cpp.keys import computes_otherwise
from weightcast.runtimes.llama_cpp.towers import TEXT_WIDTH, TOWER_COUNTS, VISION, Tower

_PROJECTOR = "connector.modality_projection.proj"


def _outer(config: Fields) -> Iterator[Spec]:
    hidden, merged, width = config.counts("hidden_size", "scale_factor", TEXT_WIDTH)
    yield from (*encoder_ends(config), parts.linear(_PROJECTOR, width, hidden * merged**2))


def _keys(config: Fields, preprocessor: Settings) -> dict[str, U32]:
    """A picture is scaled to `size`, and cut into tiles of `max_image_size`."""
    patches_per_side(config, config.count("scale_factor"))
    if preprocessor.within("max_image_size").count("longest_edge") != config.count("image_size"):
        raise computes_otherwise(preprocessor, "max_image_size", f"cuts tiles of {config.count('image_size')} pixels")
    size = preprocessor.within("size").count("longest_edge")
    # With this key, llama.cpp gives tiles beside the whole picture even where one tile would be that picture again.
    is_split = preprocessor.get("do_image_splitting", True) and size > config.count("image_size")
    return {"preproc_image_size": U32(size)} if is_split else {}


_TOWER = Tower(
    SIGLIP._replace(
        outer=_outer, defaults={**SIGLIP.defaults, "hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
    ),
    SIGLIP_LAYOUT._replace(
        name="idefics3",
        counts=TOWER_COUNTS | {"projector.scale_factor": "scale_factor"},
        unused=["size", "max_image_size", "use_base_siglip"],
        names={**SIGLIP_LAYOUT.names, _PROJECTOR: "mm.model.fc"},
    ),
    ["idefics3", "idefics3_vision", "smolvlm", "smolvlm_vision"],
    shared={"scale_factor": 2},
    preprocessor={"image_mean": 0.5, "image_std": 0.5}
    | {"size": {"longest_edge": 4 * 364}, "max_image_size": {"longest_edge": 364}},
    keys=_keys,
)

FAMILIES = tuple(
    wrapper(
        model_type,
        llama.LLAMA,
        {r"^(model\.)?text_model\.": "model."},
        {r"^(model\.)?(vision_model|connector)\.": VISION},
        [_TOWER],
        # The published configs have these from the code that trained them.
        unused=["perceiver_config", "pixel_shuffle_factor"],
    )
    for model_type in ("idefics3", "smolvlm")
)
