"""Writes a config for mlx-lm, and refuses the fields that it would ignore.

mlx-lm's defaults are often not those of transformers, so every field that has one is spelled out.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from weightcast.families.family import Fields
from weightcast.families.settings import shown
from weightcast.formats.common.remarks import Remark
from weightcast.formats.core.roles import TIE_KEY
from weightcast.models.config import Config
from weightcast.runtimes.mlx.layout import TEXT, layout_of, wrapper_of
from weightcast.runtimes.mlx.record import Draft, mlx_differs
from weightcast.runtimes.strictness import judge_unread

TOWER_SECTIONS = ("vision_config", "audio_config")
_CAUSAL: dict[str, Sequence[Any]] = {"is_causal": [True], "use_bidirectional_attention": [None, False, "vision"]}


@runtime_checkable
class _KnownFields(Protocol):
    """llama.cpp's record of a family already says which of its fields change nothing, and which few loaders heed."""

    assumed: Mapping[str, Sequence[Any]]
    unused: Sequence[str]
    switches: Mapping[str, Sequence[str]]
    counts: Mapping[str, str]
    reals: Mapping[str, str]

    def suits(self, config: Fields) -> bool: ...


def config_for_mlx(fields: Fields, *, is_tied: bool) -> tuple[Config, list[Remark]]:
    """Whatever has been read of the fields counts as understood, so nothing else may have read them."""
    family, layout = fields.family, layout_of(fields.family)
    written = {name: value for name, value in fields.unread().items() if name not in TOWER_SECTIONS}
    written |= {name: fields.get(name) for name in (*family.defaults, *family.fallbacks)}
    known = [each for each in family.layouts if isinstance(each, _KnownFields) and each.suits(fields)][:1]
    assumed = {name: values for each in known for name, values in each.assumed.items() if name not in layout.reads}
    assumed |= layout.assumed
    for name, values in (assumed | _CAUSAL).items():
        if (is_tied if name == TIE_KEY else fields.get(name, values[0])) not in values:
            raise mlx_differs(fields, name, f"always takes {shown(values[0])}")
    usual = {name: values[0] for name, values in assumed.items()} | dict(layout.reads)
    written |= {name: value for name, value in usual.items() if fields.get(name) is None and value is not None}
    draft = Draft(written, [])
    for step in layout.steps:
        step(fields, draft)
    written |= {theirs: written[ours] for theirs, ours in layout.spellings.items()}
    written[TIE_KEY] = is_tied and not layout.needs_head
    understood = {
        name for each in known for name in (*each.unused, *each.switches, *each.counts.values(), *each.reals.values())
    }
    draft.remarks.extend(judge_unread(fields, understood, "mlx-lm", mlx_differs))
    return _wrapped(written, fields), draft.remarks


def _wrapped(text: dict[str, Any], fields: Fields) -> Config:
    family = fields.family
    if (wrapper := wrapper_of(family)) is None:
        return text
    whole = fields.whole if family.section else {name: text[name] for name in ("dtype", "torch_dtype") if name in text}
    # mlx-lm looks for these at the top.
    shared = {name: text[name] for name in (TIE_KEY, "vocab_size", "eos_token_id") if text.get(name) is not None}
    if text.get("model_type") in (None, wrapper):
        text["model_type"] = family.wrapped_type or layout_of(family).wrappers[wrapper]
    text.pop("architectures", None)
    top = {name: value for name, value in whole.items() if name not in TOWER_SECTIONS}
    return top | shared | {"model_type": wrapper, TEXT: text}
