"""adapter_config.json: what it says about the merge, and the variants that are refused."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.models.config import Config

SETTINGS_NAME = "adapter_config.json"
MERGE_WITH_PEFT = "Merge it with peft's `merge_and_unload`, and convert the result."

# peft's values for keys that a file leaves out.
_DEFAULT_RANK = 8
_DEFAULT_ALPHA = 8
_LARGEST_NUMBER = 1e30

_FLAGS = ("use_rslora", "use_dora", "lora_bias", "fan_in_fan_out", "ensure_weight_tying")
_READ = (
    *_FLAGS,
    *("peft_type", "peft_version", "task_type", "auto_mapping", "init_lora_weights", "r", "lora_alpha"),
    *("rank_pattern", "alpha_pattern", "modules_to_save", "target_parameters", "trainable_token_indices"),
)
# These matter only in training, or choose layers, which the adapter's keys show as well.
_WITHOUT_EFFECT = (
    *("base_model_name_or_path", "revision", "inference_mode", "lora_dropout", "bias", "merge_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "runtime_config"),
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


class ByModule(NamedTuple):
    """A number that patterns may override for some modules. The first pattern that matches counts."""

    default: float
    overrides: tuple[tuple[re.Pattern[str], float], ...]

    def of(self, module: str) -> float:
        return next((value for pattern, value in self.overrides if pattern.match(module)), self.default)


class Settings(NamedTuple):
    rank: ByModule
    alpha: ByModule
    use_rslora: bool
    use_dora: bool
    lora_bias: bool
    fan_in_fan_out: bool
    ensure_weight_tying: bool
    modules_to_save: tuple[str, ...]
    target_parameters: tuple[str, ...]
    # By the end of a module's name. A plain list in the file stands under "".
    token_indices: Mapping[str, tuple[int, ...]]
    task_type: str
    # The class of the model that it was trained on, where the file says so.
    model_class: str
    # Empty for the releases that did not record it.
    peft_version: tuple[int, ...]

    def scale(self, module: str) -> float:
        rank = self.rank.of(module)
        return self.alpha.of(module) / (math.sqrt(rank) if self.use_rslora else rank)


def parse_settings(config: Config) -> Settings:
    _ensure_plain_lora(config)
    mapping = _typed(config, "auto_mapping", dict, "an object") or {}
    version = _typed(config, "peft_version", str, "text") or ""
    return Settings(
        rank=_by_module(config, "r", "rank_pattern", _DEFAULT_RANK),
        alpha=_by_module(config, "lora_alpha", "alpha_pattern", _DEFAULT_ALPHA),
        **{key: bool(_typed(config, key, bool, "true or false")) for key in _FLAGS},
        modules_to_save=_names(config, "modules_to_save"),
        target_parameters=_names(config, "target_parameters"),
        token_indices=_token_indices(config.get("trainable_token_indices")),
        task_type=_typed(config, "task_type", str, "text") or "",
        model_class=_typed(mapping, "base_model_class", str, "text") or "",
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
            f"If it does not, remove it from {SETTINGS_NAME}. Otherwise merge with peft.",
        )
    start = config.get("init_lora_weights")
    start = start.lower() if isinstance(start, str) else start
    if isinstance(start, str) and start.startswith(_CHANGING_THE_BASE):
        raise UnsupportedError(
            f"its init_lora_weights is {quoted(start)}, so it belongs to base weights that its initialisation changed",
            f"If the source holds those changed weights, set init_lora_weights to true in {SETTINGS_NAME}. Otherwise "
            "merge with peft.",
        )
    if start not in _PLAIN_INITIALIZATIONS:
        raise UnsupportedError(f"its init_lora_weights is {quoted(start)}, which is unknown", MERGE_WITH_PEFT)


def _wrong(key: str, value: object, expected: str) -> DamagedError:
    return DamagedError(f"its {key} must be {expected}, not {quoted(value)}", f"Correct {SETTINGS_NAME}.")


def _typed(config: Config, key: str, kind: type, expected: str) -> Any:
    value = config.get(key)
    if value is not None and not isinstance(value, kind):
        raise _wrong(key, value, expected)
    return value


def _names(config: Config, key: str) -> tuple[str, ...]:
    names = tuple(_typed(config, key, list, "a list of names") or ())
    for name in names:
        if not isinstance(name, str):
            raise _wrong(key, name, "a list of names")
    return names


def _by_module(config: Config, key: str, patterns_key: str, default: int) -> ByModule:
    def number(value: Any, subject: str) -> float:
        if type(value) not in (int, float) or not abs(value) < _LARGEST_NUMBER:
            raise _wrong(subject, value, "a number")
        if key == "r" and (value < 1 or value % 1):
            raise _wrong(subject, value, "a positive whole number")
        return float(value)

    overrides = []
    for pattern, value in (_typed(config, patterns_key, dict, "an object") or {}).items():
        try:
            # A pattern stands for a whole name, or for its end after a dot.
            compiled = re.compile(rf"(.*\.)?({pattern})$")
        except (re.error, RecursionError, OverflowError):
            raise _wrong(f"key of {patterns_key}", pattern, "a regular expression") from None
        overrides.append((compiled, number(value, f"{patterns_key} for {quoted(pattern)}")))
    return ByModule(number(config.get(key, default), key), tuple(overrides))


def _token_indices(given: object) -> dict[str, tuple[int, ...]]:
    lists: dict[str, Any] = given if isinstance(given, dict) else {"": given} if given else {}
    for indices in lists.values():
        if not isinstance(indices, list) or any(type(index) is not int for index in indices):
            raise _wrong("trainable_token_indices", indices, "lists of whole numbers")
    return {module: tuple(indices) for module, indices in lists.items()}
