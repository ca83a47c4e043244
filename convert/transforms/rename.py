"""Gives tensors new names: prefixes are stripped, then each rule is applied in turn."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from weightcast.common.arguments import Patterns, Rules, as_list, as_pairs
from weightcast.common.globs import PatternCount
from weightcast.common.options import RULES, TEXTS, option
from weightcast.formats.common.errors import OptionError, UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.tensor import Tensor, renamed
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext, Transform

_WRAPPER_PREFIXES = ("module.", "_orig_mod.")


class _Rule(NamedTuple):
    flag: str
    # As the user wrote it.
    text: str
    pattern: re.Pattern[str]
    replacement: str


def _parse_prefixes(given: Patterns, flag: str) -> tuple[_Rule, ...]:
    return tuple(_Rule(flag, prefix, re.compile(r"\A" + re.escape(prefix)), "") for prefix in as_list(given))


def _parse_rules(given: Rules, flag: str) -> tuple[_Rule, ...]:
    rules = []
    for text, replacement in as_pairs(given, flag, "REGEX=NEW"):
        try:
            pattern = re.compile(text)
            # `re` checks a replacement only when it is used.
            pattern.sub(replacement, "")
        except (re.error, IndexError) as error:
            raise OptionError(f"{flag} {quoted(f'{text}={replacement}')} is not valid: {error}") from None
        rules.append(_Rule(flag, text, pattern, replacement))
    return tuple(rules)


@dataclass(frozen=True, eq=False, repr=False)
class Rename(Transform):
    """Rules see a name as it would be written, so without its component's folder."""

    strip_prefix: tuple[_Rule, ...] = option(TEXTS, "PREFIX", "Remove this from the start of names.", _parse_prefixes)
    rename: tuple[_Rule, ...] = option(RULES, "REGEX=NEW", "Replace matches in names; NEW may use \\1.", _parse_rules)

    def apply_to_all(self, models: Sequence[Model], context: PlanContext) -> Sequence[Model]:
        if rules := self.strip_prefix + self.rename:
            matches = [0] * len(rules)
            models = [replace(model, tensors=_renamed_tensors(model, rules, matches)) for model in models]
            context.count(PatternCount(rule.flag, rule.text, count) for rule, count in zip(rules, matches, strict=True))
        for model in models if context.output else ():
            for prefix in _WRAPPER_PREFIXES:
                if model.tensors and all(name.startswith(prefix) for name in model.tensors):
                    context.note(
                        f"Every name begins with {quoted(prefix)}, which --strip-prefix {prefix} would remove."
                    )
        return models


def _renamed_tensors(model: Model, rules: tuple[_Rule, ...], matches: list[int]) -> dict[str, Tensor]:
    """Also adds to `matches` how many names each rule changed."""
    tensors: dict[str, Tensor] = {}
    for name, tensor in model.tensors.items():
        for number, rule in enumerate(rules):
            name, replacements = rule.pattern.subn(rule.replacement, name)
            matches[number] += bool(replacements)
        if name in tensors:
            remedy = "Change --rename or --strip-prefix so that the names stay apart."
            raise UnsupportedError("two tensors collide on this name", remedy, tensor=name)
        tensors[name] = renamed(tensor, name)
    return tensors
