"""What only a model's type tells about how transformers loads it. The facts come from a generated table.

A line of the table has a fact's name, the types that share it, and its value. Only the lines of one type are parsed.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from weightcast.families.family import family_of
from weightcast.formats.core.algebra import split
from weightcast.formats.core.roles import TIE_KEY, in_first_expert, is_filled_by_tie, is_in_a_tower, tie_flag
from weightcast.formats.core.tensor import Tensor, renamed
from weightcast.formats.dtypes.dtype import DType
from weightcast.models.config import Config, sections


class Facts(NamedTuple):
    # The default of `tie_word_embeddings`, for a type that generates or fills in text.
    is_tied: bool | None = None
    # The tie also switches a scaling, or covers further tensors, so a model that has it can't lose it.
    is_always_tied: bool = False
    # The module that predicts tokens.
    head: str = "lm_head"
    # Whether the layers with GPT-2's names are Conv1D.
    has_conv1d: bool | None = None
    # Some layers are renamed, split or shared on loading, so their names in a file don't tell what a quantizer needs.
    is_rearranged: bool = False
    # A layer's `weight` is initialised even when loading, and a packed layer has none.
    is_unpackable: bool = False
    # How each matrix of a stack of experts lies: "outputs first", "inputs first", or in files "either".
    expert_axes: str = "outputs first"
    # The end of the name of each stack that is made on loading, with those of its parts. `*` is an expert's number.
    stacks: Mapping[str, Sequence[str]] = {}
    # Patterns with their replacements, for "loading" and "saving", and for "converting" the names of tensors whose
    # values are rearranged on loading too. Under "converted" are patterns for what those become.
    renames: Mapping[str, Any] = {}
    # Patterns of the tensors that stay in F32: those for BF16 and F16, and those for F16 alone.
    in_f32: Sequence[Sequence[str]] = ()


@cache
def _rows() -> list[list[str]]:
    with open(os.path.join(os.path.dirname(__file__), "model_types.tsv"), encoding="utf-8") as file:
        return [line.split("\t") for line in file if not line.startswith("#")]


@cache
def facts_of(model_type: str) -> Facts:
    rows = (row for row in _rows() if model_type in row[1] and model_type in row[1].split())
    return Facts(**{fact: json.loads(value) for fact, _, value in rows})


def types_in(config: Config | None) -> list[str]:
    """The model's own type, and then those of its sub-models."""
    return [name for section in sections(config or {}) if isinstance(name := section.get("model_type"), str)]


def is_tied(config: Config) -> bool | None:
    """Whether the embedding serves as the head too. It is None where nothing tells."""
    if (flag := tie_flag(config)) is not None:
        return flag
    if family := family_of(config):
        return bool(family.defaults.get(TIE_KEY))
    defaults = [facts_of(name).is_tied for name in _language_types(config)]
    if any(each is not None for each in defaults):
        return any(defaults)
    # Until release 5, transformers left the flag out only where it was true.
    return True if "transformers_version" in config and "text_config" not in config else None


def is_tied_by_config(name: str, stored: Iterable[str], config: Config) -> bool:
    """Whether a loader with this config may take the tensor of this name from one of those that are stored."""
    return is_filled_by_tie(name, stored, bool(config) and is_tied(config) is not False)


def has_conv1d(config: Config | None) -> bool | None:
    """Whether the layers with GPT-2's names are Conv1D. It is None where the model's types don't tell."""
    return max((each for name in types_in(config) if (each := facts_of(name).has_conv1d) is not None), default=None)


class Spellings:
    """Translates between the names in a model's published files, and those that transformers holds in memory."""

    def __init__(self, config: Config) -> None:
        own, *inner = [facts_of(str(config.get("model_type"))), *map(facts_of, _language_types(config)[1:])]
        # A language model's rules are those of a module further down, so any that begin at the top don't apply.
        self._own, self._inner = own, [each for each in inner if each.renames != own.renames]
        self._stacks = {stack: parts for each in (*inner, own) for stack, parts in each.stacks.items()}
        self.has_renames = any(each.renames for each in (own, *inner))

    def in_memory(self, name: str) -> str:
        """Where a model has no such tensor, transformers tries the old name. A single expert keeps its number."""
        return _substituted(name, self._rules("loading", name))

    def converted(self, name: str) -> str:
        """`name` is from `in_memory`. The result differs if transformers also rearranges the values."""
        rules = (rule for rule in self._rules("converting", name) if re.search(rule[0], name))
        return _substituted(name, [rule] if (rule := next(rules, None)) else [])

    def is_only_renamed(self, name: str) -> bool:
        """Whether the file has the very values of the tensor that is called this in memory, or by `in_memory`."""
        patterns = [*(pattern for pattern, _ in self._rules("converting", name)), *self._rules("converted", name)]
        return not any(re.search(pattern, name) for pattern in patterns)

    def published(self, name: str) -> str:
        """The name that `save_pretrained` writes. A name that is in that spelling already stays as it is."""
        saved = _substituted(name, self._rules("saving", name))
        return saved if self.in_memory(saved) == name else name

    def parts_of_stack(self, name: str) -> list[str]:
        """The published names of one expert's rows of this stack, in order, with `*` for its number.

        It is empty if this is no stack, or if the model's files hold it whole.
        """
        for stack, parts in self._stacks.items():
            if f".{name}".endswith(f".{stack}"):
                return [self.published(name.removesuffix(stack) + part) for part in parts]
        return []

    def unstacked(self, stack: Tensor) -> list[Tensor]:
        """Each expert's tensors, as they are published. The stack must be one that has `parts_of_stack`."""
        names = self.parts_of_stack(stack.name)
        return [
            renamed(part, name.replace("*", str(number)))
            for number, expert in enumerate(stack)
            for name, part in zip(names, split(expert, len(names)), strict=True)
        ]

    def _rules(self, kind: str, name: str) -> list[Any]:
        inner = [rule for each in self._inner for rule in each.renames.get(kind, ()) if rule[0][0] != "^"]
        if inner and is_in_a_tower(name):
            inner = []
        own = self._own.renames.get(kind, ())
        return [*inner, *own] if kind == "saving" else [*own, *inner]


class KeptInF32:
    """Tells the tensors that transformers keeps in F32, such as a router's biases, and matches names as it does.

    In BF16, a DeepSeek router's biases would be too coarse to tell its experts apart.

    A pattern is a regular expression that may match anywhere in a name. Those of a sub-model hold for the whole model.
    """

    def __init__(self, config: Config) -> None:
        listed = [{**each, "model_type": name} for each in sections(config) if (name := _type_with_f32(each))]
        self.model_types = types = [section["model_type"] for section in listed]
        self._spellings = Spellings(listed[0] if listed else {})
        strict, for_f16 = ([each for name in types for each in facts_of(name).in_f32[at]] for at in (0, 1))
        self._for_bf16, self._for_narrower = ("|".join(each).replace("*", ".*") for each in (strict, strict + for_f16))
        self._matches = cache(self._matches_in_memory)

    def holds_for(self, name: str, target: DType) -> bool:
        """Whether this tensor stays in F32 when its model is cast. What F16 can't hold, FP8 can't hold either."""
        pattern = self._for_bf16 if target is DType.BF16 else self._for_narrower
        return bool(pattern) and target.bits <= 16 and self._matches(pattern, in_first_expert(name))

    def _matches_in_memory(self, pattern: str, name: str) -> bool:
        if self._spellings.has_renames:
            name = self._spellings.converted(self._spellings.in_memory(name))
        return bool(re.search(pattern, name))


def _type_with_f32(section: Config) -> str | None:
    """A model with a type of its own may still use another's class, as Kimi K2 uses DeepseekV3ForCausalLM."""
    model_type, classes = section.get("model_type"), section.get("architectures")
    if isinstance(model_type, str) and facts_of(model_type).in_f32:
        return model_type
    stems = {str(name).partition("For")[0].lower() for name in classes} if isinstance(classes, list) else set()
    listed = (name for fact, types, _ in (_rows() if stems else ()) if fact == "in_f32" for name in types.split())
    return next((name for name in listed if name.replace("_", "") in stems), None)


def _language_types(config: Config) -> list[str]:
    parts = (config, config.get("text_config"))
    return [str(section.get("model_type")) for section in parts if isinstance(section, Mapping)]


def _substituted(name: str, rules: Iterable[Sequence[str]]) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name, count=1)
    return name
