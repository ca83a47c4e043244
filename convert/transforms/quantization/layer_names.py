"""Keeps the settings of a quantized model true when its layers get new names.

Settings name the layers that are dense, and those that a scheme applies to. Each layer must stay on the side that its
tensors show. The settings may already be written for the new names, so only a change for the worse is acted on.
"""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.wording import listed, quoted
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.dtypes.dtype import WIDE_FLOATS, DType
from weightcast.models.config import CONFIG_NAME, Config, config_in, editable_copy, json_bytes
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext
from weightcast.transforms.quantization.settings import (
    MISTRAL_SETTINGS,
    MODELOPT_SETTINGS,
    OWN_SETTINGS,
    SIDE_FILE_KEYS,
)

# In these lists of dense layers an entry is a whole name, a glob, or `re:` and a regular expression.
_STRICT_LISTS = ("ignore", "exclude_modules")
# In these it may also be a name's start, its end, one of its parts, or a bare regular expression.
_LOOSE_LISTS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignored_layers")
_HEAD = "lm_head"
# Masks and positions are of the last two types.
_NOT_CODES = (*WIDE_FLOATS, DType.BOOL, DType.I64)

_Matcher = Callable[[str], bool]


def with_layers_renamed(model: Model, old_names: Iterable[str], head: str, context: PlanContext) -> Model:
    """`old_names` go with the Model's tensors. `head` is the new name of `lm_head`, which is listed even if tied."""
    layers = _Layers(zip(old_names, model.tensors.values(), strict=True), head)
    changed = []
    if model.config is not None and model.folder + CONFIG_NAME in model.files:
        config = _config_followed(model.config, layers)
        changed += [model.folder + CONFIG_NAME] * (config != model.config)
        model = model.with_config(config)
    files = dict(model.files)
    for name in (MODELOPT_SETTINGS, MISTRAL_SETTINGS, *OWN_SETTINGS):
        content = files.get(path := model.folder + name)
        if content and (found := config_in(content)):
            edited = layers.followed(found) if name in OWN_SETTINGS else _config_followed(found, layers)
            if edited != found:
                files[path] = json_bytes(edited)
                changed.append(path)
    if changed:
        text = f"Gave the layers their new names in the quantization settings of {listed(changed)}."
        context.note("layers-renamed", text, files=changed)
    return replace(model, files=files)


def _config_followed(config: Config, layers: "_Layers") -> Config:
    edited, sections = editable_copy(config)
    for section in sections:
        section |= {key: layers.followed(section[key]) for key in SIDE_FILE_KEYS if isinstance(section.get(key), dict)}
    return edited


class _Layers:
    """The modules whose names change, with those that hold them."""

    def __init__(self, tensors: Iterable[tuple[str, Tensor]], head: str) -> None:
        candidates: dict[str, set[str]] = {}
        # By their old names. These include the modules that hold such a layer.
        self._quantized: set[str] = set()
        self._with_matrix: set[str] = set()
        # Those that have a matrix themselves, with their new names.
        self._leaves: dict[str, str] = {}
        for old_name, tensor in tensors:
            is_matrix = len(tensor.shape) > 1
            is_quantized = old_name.endswith("weight_scale") or (is_matrix and tensor.dtype not in _NOT_CODES)
            old, new = old_name.rpartition(".")[0], tensor.name.rpartition(".")[0]
            if is_matrix and old and new:
                self._leaves.setdefault(old, new)
            while old and new:
                candidates.setdefault(old, set()).add(new)
                if is_quantized:
                    self._quantized.add(old)
                if is_matrix:
                    self._with_matrix.add(old)
                old, new = old.rpartition(".")[0], new.rpartition(".")[0]
        if head and _HEAD not in candidates:
            candidates[_HEAD] = {head}
            self._with_matrix.add(_HEAD)
        names = {old: min(new) for old, new in candidates.items() if len(new) == 1} | self._leaves
        self._moves = {old: new for old, new in sorted(names.items()) if old != new}

    def followed(self, settings: Mapping[str, Any], is_dense: _Matcher = lambda name: False) -> dict[str, Any]:
        """`is_dense` tells the layers that the settings around these exempt."""
        edited = dict(settings)
        for key in (*_STRICT_LISTS, *_LOOSE_LISTS):
            if _is_names(edited.get(key)):
                edited[key] = self._entries_followed(key, edited[key], is_dense)
                is_dense = _matcher(key, edited[key])
        if _is_names(edited.get("targets")):
            edited["targets"] = self._entries_followed("targets", edited["targets"], is_dense)
        if isinstance(block := edited.get("block_name_to_quantize"), str):
            edited["block_name_to_quantize"] = self._moves.get(block, block)
        self._ensure_gptq_rules_hold(settings)
        # MLX, ModelOpt and auto-round keep a layer's own settings under its name.
        return {
            self._moves.get(key, key) if isinstance(value, dict | bool) and key in self._leaves else key: (
                self.followed(value, is_dense) if isinstance(value, dict) else value
            )
            for key, value in edited.items()
        }

    def _entries_followed(self, key: str, entries: list[str], is_dense: _Matcher) -> list[str]:
        """Whole names are replaced, and each member that a pattern no longer finds is added by name."""
        is_targets = key == "targets"
        members = self._quantized if is_targets else self._with_matrix - self._quantized
        edited = [self._moves.get(entry, entry) for entry in entries]
        before, after = _matcher(key, entries), _matcher(key, edited)
        edited += [new for old, new in self._moves.items() if old in members and before(old) and not after(new)]
        after = _matcher(key, edited)
        for old, new in self._moves.items():
            is_stranger = old in self._leaves and old not in members
            if is_stranger and after(new) and not before(old) and not (is_targets and is_dense(new)):
                raise _misjudged(key, new, "quantized, but it is dense" if is_targets else "dense, but it is quantized")
        return edited

    def _ensure_gptq_rules_hold(self, settings: Mapping[str, Any]) -> None:
        """These have no place for a whole name, so they can't be mended."""
        rules: list[tuple[str, _Matcher]] = []
        if isinstance(dynamic := settings.get("dynamic"), dict):
            rules += [("dynamic", _regex_matcher([re.sub(r"^[+-]:", "", pattern)])) for pattern in dynamic]
        if isinstance(groups := settings.get(key := "modules_in_block_to_quantize"), list):
            endings = tuple(name for group in groups if _is_names(group) for name in group)
            rules.append((key, lambda name: name.endswith(endings)))
        for rule, matches in rules:
            for old, new in self._moves.items():
                if old in self._leaves and matches(old) and not matches(new):
                    raise _misjudged(rule, new, "another kind of layer")


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def _matcher(key: str, entries: list[str]) -> _Matcher:
    names = set(entries)
    if key in _LOOSE_LISTS:
        endings = tuple(entries)
        patterns = [rf"(?:{entry})(\.|$)" for entry in entries if not re.fullmatch(r"[\w.]*", entry)]
        matches = _regex_matcher(patterns)
        return lambda name: name.endswith(endings) or not names.isdisjoint(_holders(name)) or matches(name)
    patterns = [entry.removeprefix("re:") for entry in entries if entry.startswith("re:")]
    patterns += [fnmatch.translate(entry) for entry in entries if "*" in entry and not entry.startswith("re:")]
    matches = _regex_matcher(patterns)
    return lambda name: name in names or matches(name)


def _holders(name: str) -> list[str]:
    """Each module that holds this one, by its whole name and by its own part of that."""
    parts = name.split(".")
    return [*parts, *(".".join(parts[:count]) for count in range(2, len(parts)))]


def _regex_matcher(patterns: Iterable[str]) -> _Matcher:
    compiled = []
    for pattern in patterns:
        # A loader can't match with such a pattern either.
        with suppress(re.error, OverflowError, RecursionError):
            compiled.append(re.compile(pattern))
    return lambda name: any(each.match(name) for each in compiled)


def _misjudged(key: str, layer: str, verdict: str) -> UnsupportedError:
    return UnsupportedError(
        f"under its new name, {quoted(key)} in the quantization settings would take {quoted(layer)} for {verdict}",
        f"Write {quoted(key)} for the new names in the source's settings first, or add --dequantize.",
    )
