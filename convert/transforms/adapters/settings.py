"""adapter_config.json: what it says about the merge, how its patterns match, and which variants are refused."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.tensor import Tensor
from weightcast.models.config import Config
from weightcast.transforms.merge.unmerged import PEFT_SETTINGS

MERGE_WITH_PEFT = "Merge it with peft's `merge_and_unload`, and convert the result."

# For each of peft's tasks that replace the head, the end of the name of transformers' class.
HEAD_TASKS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}

# peft's values for keys that a file leaves out.
_DEFAULT_RANK = 8
_DEFAULT_ALPHA = 8
_LARGEST_NUMBER = 1e30
_BAD_EXPRESSION = (re.error, RecursionError, OverflowError)
_ASK_UNSLOTH = "Merge it with the release of Unsloth that trained it."

_ORDER_KEY, _ORDERS_KEY = "lora_B_layout", "unsloth_fused_expert_lora"
_GROUPED, _INTERLEAVED = "grouped_by_expert", "rank_major"

_FLAGS = ("use_rslora", "use_dora", "lora_bias", "fan_in_fan_out", "ensure_weight_tying")
_READ = (
    *_FLAGS,
    *("peft_type", "peft_version", "task_type", "auto_mapping", "init_lora_weights", "r", "lora_alpha"),
    *("rank_pattern", "alpha_pattern", "modules_to_save", "target_parameters", "trainable_token_indices"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", _ORDER_KEY, _ORDERS_KEY),
)
# These matter only in training.
_WITHOUT_EFFECT = (
    *("base_model_name_or_path", "revision", "inference_mode", "lora_dropout", "bias", "merge_weights"),
    *("runtime_config", "unsloth_training_method", "unsloth_load_in_4bit", "unsloth_version", "unsloth_fixed"),
    *("modules_to_tie", "target_modules_to_tie", "megatron_core", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
)
_VARIANTS = {
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "enable_lora": "LoRA on parts of a fused layer",
    "kasa_config": "KaSA",
    "layer_replication": "replicated layers",
    "megatron_config": "Megatron's parallel layers",
    "monteclora_config": "MonteCLoRA",
    "use_bdlora": "block-diagonal LoRA",
    "use_qalora": "QA-LoRA",
    "velora_config": "VeLoRA",
}
_PLAIN_INITIALIZATIONS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
# A pattern that has no special characters but dots, as a module's own name has.
_PLAIN = re.compile(r"(\^?)((?:[\w.-]|\\\.)+)\$?")
# A list of names, or a regular expression for the whole name.
Selection = frozenset[str] | re.Pattern[str]


class ByModule:
    """A number that patterns may override for some modules. The first pattern that matches counts.

    A pattern stands for a whole name, or for its end after a dot. A config may have one for each of 50,000 experts, so
    plain ones are looked up by their text, with the positions of their dots blanked out, since a dot matches anything.
    """

    def __init__(self, default: float, overrides: Mapping[str, float]) -> None:
        """Raises re.error for a pattern that is no regular expression."""
        self._values = [*overrides.values(), default]
        self._expressions: list[tuple[int, re.Pattern[str]]] = []
        # By length, by the positions of the dots, and then by text and whether it must be the whole name.
        self._plain: dict[int, dict[tuple[int, ...], dict[tuple[str, bool], int]]] = {}
        for number, pattern in enumerate(overrides):
            if plain := _PLAIN.fullmatch(pattern):
                text = plain[2].replace(r"\.", "\0")
                dots = tuple(dot.start() for dot in re.finditer(r"\.", text))
                key = _blanked(text.replace("\0", "."), dots), bool(plain[1])
                self._plain.setdefault(len(text), {}).setdefault(dots, {}).setdefault(key, number)
            else:
                self._expressions.append((number, re.compile(rf"(.*\.)?({pattern})$")))

    def of(self, module: str) -> float:
        first = last = len(self._values) - 1
        for end in _ends(module) if self._plain else ():
            for dots, numbers in self._plain.get(len(end), {}).items():
                text = _blanked(end, dots)
                first = min(first, numbers.get((text, False), last), numbers.get((text, end == module), last))
        matches = (number for number, expression in self._expressions if number < first and expression.match(module))
        return self._values[next(matches, first)]


class Targets(NamedTuple):
    """The modules and parameters that the config asks to adapt."""

    modules: Selection
    excluded: Selection
    parameters: Sequence[str]
    # The numbers of the layers, or none for all of them.
    layers: Collection[int]
    # What stands before such a number in a name. With none, the first number counts.
    layer_names: Sequence[str]

    def excludes(self, name: str) -> bool:
        return _selects(self.excluded, name)

    def has_module(self, module: str) -> bool:
        if self.excludes(module) or not _selects(self.modules, module):
            return False
        return not isinstance(self.modules, frozenset) or module in self.modules or self._has_layer(module)

    def has_parameter(self, name: str) -> bool:
        module = name.rpartition(".")[0]
        is_excluded = self.excludes(name) or self.excludes(module)
        return name in self.parameters_of(module) and not is_excluded and self._has_layer(name)

    def parameters_of(self, module: str) -> list[str]:
        """The names that `target_parameters` gives to this module's parameters, if it has such."""
        names = {target: f"{module}.{target.rpartition('.')[2]}" for target in self.parameters}
        return list(dict.fromkeys(name for target, name in names.items() if f".{name}".endswith(f".{target}")))

    def _has_layer(self, name: str) -> bool:
        if not self.layers:
            return True
        before = "|".join(map(re.escape, self.layer_names)) or "[^.]*"
        found = re.search(rf"(?:^|\.)(?:{before})\.(\d{{1,9}})\.", name)
        return found is not None and int(found[1]) in self.layers


class Packing(NamedTuple):
    """How the columns of an expert stack's lora_B are ordered. For seven months, Unsloth had its own order."""

    # By parameter, with the rest under "". Only Unsloth's releases since then record any.
    orders: Mapping[str, str]
    is_unsloths: bool

    def is_grouped(self, parameter: str) -> bool:
        order = self.orders.get(parameter, self.orders.get(""))
        if order is None and self.is_unsloths:
            raise UnsupportedError(
                "Unsloth trained these experts, and did not record in which of its two orders it packed them",
                f'Add "{_ORDER_KEY}": "{_GROUPED}" to {PEFT_SETTINGS} if the release of Unsloth was from February to '
                f'mid-September 2026, and otherwise "{_ORDER_KEY}": "{_INTERLEAVED}".',
            )
        return order == _GROUPED


class Settings(NamedTuple):
    rank: ByModule
    alpha: ByModule
    use_rslora: bool
    use_dora: bool
    lora_bias: bool
    fan_in_fan_out: bool
    ensure_weight_tying: bool
    modules_to_save: tuple[str, ...]
    targets: Targets
    packing: Packing
    # By the end of a module's name. A plain list in the file stands under "".
    token_indices: Mapping[str, tuple[int, ...]]
    task_type: str
    # The class of the model that it was trained on, where the file says so.
    model_class: str
    # Empty for the releases that did not record it.
    peft_version: tuple[int, ...]

    def scale(self, module: str) -> float:
        rank, alpha = self.rank.of(module), self.alpha.of(module)
        if not alpha:
            raise DamagedError(
                f"its lora_alpha is 0, so what was trained for {quoted(module)} would have no effect",
                f"Some exporters write 0 where they don't know it. Put the value of training into {PEFT_SETTINGS}.",
            )
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def parse_settings(config: Config) -> Settings:
    _ensure_plain_lora(config)
    mapping = typed(config, "auto_mapping", dict, "an object") or {}
    version = typed(config, "peft_version", str, "text") or ""
    return Settings(
        rank=_by_module(config, "r", "rank_pattern", _DEFAULT_RANK),
        alpha=_by_module(config, "lora_alpha", "alpha_pattern", _DEFAULT_ALPHA),
        **{key: bool(typed(config, key, bool, "true or false")) for key in _FLAGS},
        modules_to_save=_names(config, "modules_to_save"),
        targets=_targets(config),
        packing=_packing(config, mapping),
        token_indices=_token_indices(config.get("trainable_token_indices")),
        task_type=typed(config, "task_type", str, "text") or "",
        model_class=typed(mapping, "base_model_class", str, "text") or "",
        peft_version=tuple(map(int, re.findall(r"\d{1,9}", version)[:3])),
    )


def _ensure_plain_lora(config: Config) -> None:
    kind = config.get("peft_type")
    if kind is None:
        raise UnsupportedError("it has no peft_type, so peft did not write it", "Only peft's LoRA can be merged.")
    if kind != "LORA":
        raise UnsupportedError(f"its peft_type is {quoted(kind)}, and only 'LORA' can be merged", MERGE_WITH_PEFT)
    # Each release of peft adds keys for new variants, and writes them as null or false where they are not used.
    for key in (key for key, value in config.items() if value and key not in (*_READ, *_WITHOUT_EFFECT)):
        if key in _VARIANTS:
            raise UnsupportedError(
                f"it uses {_VARIANTS[key]} ({key}), which weightcast doesn't merge",
                "Load it with peft, whose `merge_and_unload` handles the variants that can be merged at all.",
            )
        raise UnsupportedError(
            f"it sets {quoted(key)}, which weightcast doesn't know and which may change the merge",
            f"If it does not, remove it from {PEFT_SETTINGS}. Otherwise merge with peft.",
        )
    start = config.get("init_lora_weights")
    start = start.lower() if isinstance(start, str) else start
    if isinstance(start, str) and start.startswith(_CHANGING_THE_BASE):
        raise UnsupportedError(
            f"its init_lora_weights is {quoted(start)}, so it belongs to base weights that its initialisation changed",
            f"If the source holds those changed weights, set init_lora_weights to true in {PEFT_SETTINGS}. Otherwise "
            "merge with peft.",
        )
    if start not in _PLAIN_INITIALIZATIONS:
        raise UnsupportedError(f"its init_lora_weights is {quoted(start)}, which is unknown", MERGE_WITH_PEFT)


def misfit_of_settings(cause: str, tensor: Tensor) -> DamagedError:
    return DamagedError(cause, "Check that the config and the weights come from the same run.", tensor=tensor.name)


def _wrong(key: str, value: object, expected: str) -> DamagedError:
    return DamagedError(f"its {key} must be {expected}, not {quoted(value)}", "Correct that value in the file.")


def typed(config: Config, key: str, kind: type, expected: str) -> Any:
    value = config.get(key)
    if value is not None and not isinstance(value, kind):
        raise _wrong(key, value, expected)
    return value


def checked_number(value: Any, subject: str) -> float:
    if type(value) not in (int, float) or not abs(value) < _LARGEST_NUMBER:
        raise _wrong(subject, value, "a number")
    return float(value)


def _names(config: Config, key: str) -> tuple[str, ...]:
    names = tuple(typed(config, key, list, "a list of names") or ())
    for name in names:
        if not isinstance(name, str):
            raise _wrong(key, name, "a list of names")
    return names


def _by_module(config: Config, key: str, patterns_key: str, default: int) -> ByModule:
    def number(value: Any, subject: str) -> float:
        checked_number(value, subject)
        if key == "r" and (value < 1 or value % 1):
            raise _wrong(subject, value, "a positive whole number")
        return float(value)

    patterns = typed(config, patterns_key, dict, "an object") or {}
    overrides = {pattern: number(value, f"{patterns_key} for {quoted(pattern)}") for pattern, value in patterns.items()}
    try:
        return ByModule(number(config.get(key, default), key), overrides)
    except _BAD_EXPRESSION as error:
        raise _not_an_expression(f"a key of {patterns_key}", error) from None


def _not_an_expression(subject: str, error: Exception) -> DamagedError:
    return DamagedError(f"{subject} must be a regular expression: {error}", f"Correct {PEFT_SETTINGS}.")


def _targets(config: Config) -> Targets:
    layers, names = config.get("layers_to_transform"), config.get("layers_pattern")
    layers = [] if layers is None else layers if isinstance(layers, list) else [layers]
    if any(type(number) is not int for number in layers):
        raise _wrong("layers_to_transform", config["layers_to_transform"], "whole numbers")
    return Targets(
        _selection(config, "target_modules"),
        _selection(config, "exclude_modules"),
        _names(config, "target_parameters"),
        frozenset(layers),
        [names] if isinstance(names, str) and names else _names(config, "layers_pattern") if names else (),
    )


def _selection(config: Config, key: str) -> Selection:
    if not isinstance(pattern := config.get(key), str):
        return frozenset(_names(config, key))
    try:
        return re.compile(pattern)
    except _BAD_EXPRESSION as error:
        raise _not_an_expression(f"its {key}", error) from None


def _packing(config: Config, mapping: Config) -> Packing:
    record = typed(config, _ORDERS_KEY, dict, "an object") or {}
    parameters = typed(record, "parameters", dict, "an object") or {}
    orders = {name: (typed(parameters, name, dict, "an object") or {}).get(_ORDER_KEY) for name in parameters}
    orders[""] = record.get(_ORDER_KEY) or config.get(_ORDER_KEY)
    if record.get("lora_A_layout", _GROUPED) != _GROUPED:
        raise UnsupportedError(
            f"its lora_A_layout is {quoted(record['lora_A_layout'])}, which is unknown", _ASK_UNSLOTH
        )
    for order in orders.values():
        if order not in (None, _GROUPED, _INTERLEAVED):
            raise UnsupportedError(f"its {_ORDER_KEY} is {quoted(order)}, which is unknown", _ASK_UNSLOTH)
    is_unsloths = any(key.startswith("unsloth") for key in (*config, *mapping))
    return Packing({name: order for name, order in orders.items() if order}, is_unsloths)


def _token_indices(given: object) -> dict[str, tuple[int, ...]]:
    lists: dict[str, Any] = given if isinstance(given, dict) else {"": given} if given else {}
    for indices in lists.values():
        if not isinstance(indices, list) or any(type(index) is not int for index in indices):
            raise _wrong("trainable_token_indices", indices, "lists of whole numbers")
    return {module: tuple(indices) for module, indices in lists.items()}


def _selects(selection: Selection, name: str) -> bool:
    if isinstance(selection, frozenset):
        return not selection.isdisjoint(_ends(name))
    return bool(selection.fullmatch(name))


def _ends(name: str) -> list[str]:
    """The name, and what follows each of its dots."""
    return [name, *(name[dot.end() :] for dot in re.finditer(r"\.", name))]


def _blanked(text: str, positions: Sequence[int]) -> str:
    characters = list(text)
    for position in positions:
        characters[position] = "."
    return "".join(characters)
