"""Model types that put a vision tower beside a language model of any family, which their `text_config` names."""

from collections.abc import Mapping, Sequence

from weightcast.families.family import Family
from weightcast.formats.core.roles import TIE_KEY
from weightcast.runtimes.llama_cpp.keys import Architecture

# How LLaVA and its descendants name their language model, and their tower and projector.
LLAVA_SPELLINGS = {r"^language_model\.": "", r"^model\.language_model\.(model\.)?": "model."}
LLAVA_TOWER = r"^(model\.)?(vision_tower|multi_modal_projector)\."


def wrapper(
    model_type: str,
    usual: Family,
    spellings: Mapping[str, str],
    ignored: Mapping[str, str],
    layouts: Sequence[object],
    unused: Sequence[str] = (),
    is_tied: bool = False,
) -> Family:
    """`usual` and `is_tied` hold where the config does not say. The other arguments add to the language model's."""

    def around(inner: Family) -> Family:
        return inner._replace(
            model_type=model_type,
            model_class=None,
            defaults={**inner.defaults, TIE_KEY: is_tied},
            section="text_config",
            spellings={**spellings, **inner.spellings},
            ignored={**inner.ignored, **ignored},
            layouts=[*(_with_unused(each, unused) for each in inner.layouts), *layouts],
            around=around,
            wrapped_type=inner.model_type,
        )

    return around(usual)


def _with_unused(layout: object, unused: Sequence[str]) -> object:
    return layout._replace(unused=[*layout.unused, *unused]) if isinstance(layout, Architecture) else layout
