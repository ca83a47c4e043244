"""Gives tensors new names: prefixes are stripped, then each rule is applied in turn."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from weightcast.common.arguments import Rules, as_pairs
from weightcast.common.globs import PatternCount
from weightcast.common.options import RULES, TEXTS, option
from weightcast.formats.common.errors import OptionError, UnsupportedError
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.core.tensor import Tensor, origin_of, renamed
from weightcast.formats.dtypes.dtype import WIDE_FLOATS
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext, Transform
from weightcast.transforms.metadata import with_references_followed
from weightcast.transforms.quantization.comfyui import LAYER_TENSOR
from weightcast.transforms.quantization.schemes import scale_of
from weightcast.transforms.quantization.settings import has_settings
from weightcast.transforms.ties import recorded_ties


class _Rule(NamedTuple):
    # As the user wrote it.
    text: str
    pattern: re.Pattern[str]
    replacement: str


def _parse_rules(given: Rules, flag: str) -> tuple[_Rule, ...]:
    rules = []
    for text, replacement in as_pairs(given, flag, "REGEX=NEW"):
        try:
            pattern = re.compile(text)
            # `re` checks a replacement only when it is used.
            pattern.sub(replacement, "")
        except (re.error, IndexError) as error:
            raise OptionError(f"{flag} {quoted(f'{text}={replacement}')} is not valid: {error}") from None
        rules.append(_Rule(text, pattern, replacement))
    return tuple(rules)


@dataclass(frozen=True, eq=False)
class Rename(Transform):
    """Rules see a name as it would be written, so without its component's folder."""

    strip_prefix: tuple[str, ...] = option(TEXTS, "PREFIX", "Remove this from the start of names.")
    rename: tuple[_Rule, ...] = option(RULES, "REGEX=NEW", "Replace matches in names; NEW may use \\1.", _parse_rules)

    def apply_to_all(self, models: Sequence[Model], context: PlanContext) -> Sequence[Model]:
        rules = [("--strip-prefix", prefix) for prefix in self.strip_prefix]
        rules += [("--rename", rule.text) for rule in self.rename]
        if not rules:
            return (
                [self._with_settings_followed(each, each, context) for each in models]
                if context.remarks.key
                else models
            )
        matches = [0] * len(rules)
        models = [self._renamed(model, matches, context) for model in models]
        context.count(PatternCount(*rule, count) for rule, count in zip(rules, matches, strict=True))
        return models

    def _renamed(self, model: Model, matches: list[int], context: PlanContext) -> Model:
        tensors = self._renamed_tensors(model, matches, context)
        names = dict(zip(model.tensors, tensors, strict=True))
        if context.output and model.has_pinned:
            _ensure_scales_follow(model, names)
        names |= {name: self._replaced(self._stripped(name, matches), matches) for name in recorded_ties(model)}
        result = with_references_followed(model, replace(model, tensors=tensors), names.get, context)
        return self._with_settings_followed(model, result, context)

    def _with_settings_followed(self, before: Model, after: Model, context: PlanContext) -> Model:
        """This also covers the prefix that --key has removed, since the config is read only after that."""
        prefix = f"{context.remarks.key}." if context.remarks.key else ""
        uncounted = [0] * (len(self.strip_prefix) + len(self.rename))
        head = self._replaced(self._stripped("lm_head.weight", uncounted), uncounted).rpartition(".")[0]
        return _with_scheme_followed(after, (prefix + name for name in before.tensors), head, context)

    def _renamed_tensors(self, model: Model, matches: list[int], context: PlanContext) -> dict[str, Tensor]:
        """Also adds to `matches` how many names each rule changed."""
        tensors: dict[str, Tensor] = {}
        # Each name that is left beginning with a dot, with the option that would remove the dot.
        dotted: dict[str, str] = {}
        for old_name, tensor in model.tensors.items():
            stripped = self._stripped(old_name, matches)
            name = self._replaced(stripped, matches)
            if name in tensors:
                remedy = "Change --rename or --strip-prefix so that the names stay apart."
                raise UnsupportedError("two tensors collide on this name", remedy, tensor=name)
            if name.startswith(".") and not old_name.startswith("."):
                dotted[name] = "--strip-prefix '.'" if stripped.startswith(".") else r"--rename '^\.='"
            tensors[name] = renamed(tensor, name)
        if dotted:
            context.warn(
                "leading-dot",
                f"Renaming leaves a dot at the start of {counted(len(dotted), 'name')}: {listed(list(dotted), 1)}. "
                f"Add {' '.join(dict.fromkeys(dotted.values()))} to remove it.",
                tensors=list(dotted),
            )
        return tensors

    def _replaced(self, name: str, matches: list[int]) -> str:
        for number, rule in enumerate(self.rename, start=len(self.strip_prefix)):
            name, replacements = rule.pattern.subn(rule.replacement, name)
            matches[number] += bool(replacements)
        return name

    def _stripped(self, name: str, matches: list[int]) -> str:
        """Each prefix is removed at most once. One that did not match is tried again after another has."""
        waiting = list(enumerate(self.strip_prefix))
        while True:
            unmatched = []
            for number, prefix in waiting:
                if name.startswith(prefix):
                    name = name.removeprefix(prefix)
                    matches[number] += 1
                else:
                    unmatched.append((number, prefix))
            if len(unmatched) == len(waiting):
                return name
            waiting = unmatched


def with_names(model: Model, names: Mapping[str, str], context: PlanContext) -> Model:
    """`names` has the new name of each tensor and recorded tie that stays."""
    kept = [name for name in model.tensors if name in names]
    tensors = {names[name]: renamed(model.tensors[name], names[name]) for name in kept}
    result = with_references_followed(model, replace(model, tensors=tensors), names.get, context)
    return _with_scheme_followed(result, kept, "lm_head", context)


def _with_scheme_followed(model: Model, old_names: Iterable[str], head: str, context: PlanContext) -> Model:
    if not (context.output and context.output.is_folder and has_settings(model)):
        return model
    from weightcast.transforms.quantization.layer_names import with_layers_renamed

    return with_layers_renamed(model, old_names, head, context)


def _ensure_scales_follow(model: Model, names: Mapping[str, str]) -> None:
    """A loader looks for a quantized weight's scale in the weight's own layer, and may do without it in silence."""
    for name, tensor in model.tensors.items():
        if tensor.dtype in WIDE_FLOATS or (scale := scale_of(name, model.tensors)) is None:
            continue
        layer = names[name][: names[name].rfind(".") + 1]
        for part in (scale, name.removesuffix("weight") + LAYER_TENSOR):
            if part in names and not names[part].startswith(layer):
                raise UnsupportedError(
                    f"it would become {quoted(names[name])}, and be parted from {quoted(names[part])}, which it needs",
                    "Change --rename so that it renames the whole layer, or add --dequantize.",
                    tensor=origin_of(tensor).name,
                )
