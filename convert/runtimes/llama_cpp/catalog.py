"""Which families llama.cpp runs, and which of them a config or a file means."""

from collections.abc import Iterable, Mapping
from typing import Any

from weightcast.families.family import Family, Fields, family_named, family_of, model_types, registered_types
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.models.config import CONFIG_NAME, Config
from weightcast.runtimes.llama_cpp.keys import BARE_REMEDY, MODEL_TYPE_KEY, SINGLE_FILE_REMEDY, Architecture, Keys
from weightcast.runtimes.llama_cpp.layout import PROJECTOR, layout_of

# The model types that each architecture can come back as. This saves importing every family to find them.
_MODEL_TYPES = {
    "apertus": ["apertus"],
    "bert": ["bert", "camembert", "roberta", "xlm-roberta"],
    "cohere2": ["cohere2"],
    "deepseek2": ["deepseek_v3", "glm4_moe_lite", "kimi_k2"],
    "deepseek32": ["deepseek_v32"],
    "falcon-h1": ["falcon_h1"],
    "gemma-embedding": ["gemma3_text"],
    "gemma2": ["gemma2"],
    "gemma3": ["gemma3_text"],
    "gemma3n": ["gemma3n_text"],
    "gemma4": ["gemma4_text", "gemma4_unified_text"],
    "glm-dsa": ["glm_moe_dsa"],
    "glm4": ["glm4"],
    "glm4moe": ["glm4_moe"],
    "gpt-oss": ["gpt_oss"],
    "gpt2": ["gpt2"],
    "granite": ["granite", "granitemoehybrid"],
    "granitehybrid": ["granitemoehybrid"],
    "granitemoe": ["granitemoe", "granitemoehybrid"],
    "kimi-linear": ["kimi_linear"],
    "lfm2": ["lfm2"],
    "lfm2moe": ["lfm2_moe"],
    "lfm3": ["lfm3"],
    "llama": ["llama", "mistral", "mixtral"],
    "llama4": ["llama4_text"],
    "minimax-m2": ["minimax_m2"],
    "mistral3": ["ministral3"],
    "mistral4": ["mistral4"],
    "modern-bert": ["modernbert"],
    "nemotron_h": ["nemotron_h"],
    "nemotron_h_moe": ["nemotron_h"],
    "olmo2": ["olmo2", "olmo3"],
    "phi3": ["phi3"],
    "qwen2": ["qwen2"],
    "qwen2vl": ["qwen2_5_vl", "qwen2_vl"],
    "qwen3": ["qwen3"],
    "qwen35": ["qwen3_5_text"],
    "qwen35moe": ["qwen3_5_moe_text"],
    "qwen3moe": ["qwen3_moe"],
    "qwen3next": ["qwen3_next"],
    "qwen3vl": ["qwen3_vl"],
    "qwen3vlmoe": ["qwen3_vl_moe"],
    "qwen4exp": ["qwen4_exp_text", "qwen4_moe_text"],
    "seed_oss": ["seed_oss"],
    "smollm3": ["smollm3"],
}
_ROUTED_KEY, _SHARED_KEY = "expert_count", "expert_shared_feed_forward_length"


def known_families() -> list[Family]:
    """Every family that llama.cpp runs. This imports them all."""
    return [each for each in map(family_named, model_types()) if each and each.layout(Architecture)]


def architectures() -> list[str]:
    return sorted({*_MODEL_TYPES, *(layout_of(form).name for form in _forms_of(registered_types()))})


def families_run_as(architecture: object) -> list[Family]:
    """Each has only this architecture among its layouts."""
    forms = _forms_of({*_MODEL_TYPES.get(str(architecture), ()), *registered_types()})
    return [form for form in forms if layout_of(form).name == architecture]


def family_as_run(config: Config | None) -> Family | None:
    """The config's family, with only the architecture that suits the config. It is None if llama.cpp has none."""
    forms = _forms(family) if (family := family_of(config)) else []
    return next((form for form in forms if layout_of(form).suits(Fields(config or {}, form))), None)


def family_for(config: Config) -> Family:
    """As `family_as_run`, but it refuses a config that llama.cpp has no architecture for."""
    model_type, family = config.get("model_type"), family_as_run(config)
    if model_type is None:
        cause = f"{CONFIG_NAME} names no model_type, so llama.cpp's architecture for it can't be told"
        raise UnsupportedError(cause, BARE_REMEDY)
    if family is None:
        inner = config.get("text_config")
        is_wrapper = isinstance(inner, dict) and family_named(model_type)
        around = f" around {quoted(inner.get('model_type'))}" if inner and is_wrapper else ""
        raise UnsupportedError(
            f"the model type {quoted(model_type)}{around} can't be written for llama.cpp",
            f"The known types are {', '.join(each.model_type for each in known_families())}. {BARE_REMEDY}",
        )
    return family


def family_in_file(architecture: object, metadata: Mapping[str, Any]) -> Family:
    if architecture == PROJECTOR:
        raise UnsupportedError(
            "this is an mmproj file, which has only a model's vision tower, so it can't be turned into a model folder",
            f"Convert the language model's own file, which gives its text model. {SINGLE_FILE_REMEDY}",
        )
    if not (fitting := [each for each in families_run_as(architecture) if each.model_class]):
        raise UnsupportedError(
            f"the architecture {quoted(architecture)} can't be turned into a model folder",
            f"The known ones are {', '.join(architectures())}. {SINGLE_FILE_REMEDY}",
        )
    if (kind := metadata.get("general.type", "model")) != "model":
        cause = f"the file's general.type is {quoted(kind)}, so it is not a whole model"
        raise UnsupportedError(cause, SINGLE_FILE_REMEDY)
    keys = Keys(metadata, str(architecture))
    telling = [_ROUTED_KEY, _SHARED_KEY, *(key for each in fitting for key in layout_of(each).telling_keys)]
    # Some writers give the size of shared experts in a model that has no routed ones.
    present = {key for key in telling if keys.get(key) and (key != _SHARED_KEY or keys.get(_ROUTED_KEY))}

    def mismatches(family: Family) -> list[bool]:
        own = {*layout_of(family).counts, *layout_of(family).telling_keys}
        return [*((key in own) != (key in present) for key in telling), family.model_type != keys.get(MODEL_TYPE_KEY)]

    return min(fitting, key=mismatches)


def _forms_of(types: Iterable[str]) -> list[Family]:
    return [form for family in map(family_named, sorted(types)) if family for form in _forms(family)]


def _forms(family: Family) -> list[Family]:
    """The family once for each of its architectures, with none of the others."""
    others = [each for each in family.layouts if not isinstance(each, Architecture)]
    return [family._replace(layouts=[each, *others]) for each in family.layouts if isinstance(each, Architecture)]
