"""The files that describe a quantization scheme: config.json, Mistral's params.json and the libraries' own files."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from weightcast.formats.common.errors import DamagedError
from weightcast.formats.common.wording import quoted
from weightcast.models.config import QUANTIZATION_KEYS, Config, config_in, editable_copy, json_bytes, sections
from weightcast.models.model import Model
from weightcast.places.base import Place
from weightcast.transforms.base import PlanContext

Settings = Mapping[str, Any]

MISTRAL_SETTINGS = "params.json"
# This file holds nothing but the scheme, and servers take its mere presence to mean that the weights are quantized.
MODELOPT_SETTINGS = "hf_quant_config.json"
# These hold nothing but the scheme either. Each comes with the method that it stands for if it names none.
OWN_SETTINGS = {"quantize_config.json": "gptq", "quant_config.json": "awq", "quantization_config.json": None}
SIDE_FILE_KEYS = ("quantization", *QUANTIZATION_KEYS)
# MLX uses the first of the side files' keys in config.json too.
CONFIG_KEYS = (*SIDE_FILE_KEYS, "_pre_quantization_dtype")
START_AGAIN = "Change only its format, or start from the model that it was quantized from."

_LARGEST_NUMBER = 1 << 62


def scheme_in(config: Config | None, keys: tuple[str, ...] = QUANTIZATION_KEYS) -> Settings:
    """What the config says of quantization, which is empty if it says nothing."""
    found = (section.get(key) for section in sections(config or {}) for key in keys)
    return next((value for value in found if value and isinstance(value, dict)), {})


def has_settings(model: Model) -> bool:
    """Whether a file that will be written may describe a scheme."""
    names = (MODELOPT_SETTINGS, MISTRAL_SETTINGS, *OWN_SETTINGS)
    return bool(scheme_in(model.config, SIDE_FILE_KEYS)) or any(model.folder + name in model.files for name in names)


def find_settings(config: Config | None, folder: Place) -> Settings:
    # MLX's own key comes first, because its converter may leave the source's `quantization_config` in place.
    if "group_size" in (settings := scheme_in(config, ("quantization",))):
        return settings
    settings = scheme_in(config)
    if str(settings.get("quant_method")).lower() in ("gptq", "awq"):
        # The library's own file may hold more, such as the checkpoint's format.
        return {**_scheme_in_own_file(folder), **{key: value for key, value in settings.items() if value is not None}}
    files = map(folder.child, (MODELOPT_SETTINGS, MISTRAL_SETTINGS))
    beside = (scheme_in(config_in(file), SIDE_FILE_KEYS) for file in files)
    return settings or next(filter(None, beside), {}) or _scheme_in_own_file(folder)


def _scheme_in_own_file(folder: Place) -> Settings:
    """What GPTQ's and AWQ's libraries wrote beside the config. Old folders have nothing else."""
    for name, method in OWN_SETTINGS.items():
        if found := config_in(folder.child(name)):
            return {"quant_method": method, **found} if method else found
    return {}


def without_scheme(config: Config, keys: tuple[str, ...] = QUANTIZATION_KEYS) -> Config:
    edited, edited_sections = editable_copy(config)
    removed = [section.pop(key, None) for section in edited_sections for key in keys]
    return edited if any(value is not None for value in removed) else config


def as_dequantized(model: Model, context: PlanContext) -> Model:
    """The Model with no file left that would make a loader look for scales."""
    files = dict(model.files)
    for name in (MODELOPT_SETTINGS, *OWN_SETTINGS):
        if files.pop(path := model.folder + name, None) is not None:
            context.remarks.leave_out_file(path)
            context.note(
                "files-left-out", f"Left out {quoted(path)}, which describes the quantized weights.", files=[path]
            )
    if (content := files.get(path := model.folder + MISTRAL_SETTINGS)) is not None:
        found = config_in(content)
        if found and (edited := without_scheme(found, SIDE_FILE_KEYS)) != found:
            files[path] = json_bytes(edited)
            context.note("scheme-removed", f"Removed the quantization scheme from {quoted(path)}.", file=path)
    model = replace(model, files=files)
    return model if model.config is None else model.with_config(without_scheme(model.config, CONFIG_KEYS))


def misfit(cause: str) -> DamagedError:
    return DamagedError(
        cause, "Check that config.json is the one that was saved with these weights, or download both again."
    )


def whole_number(settings: Settings, *keys: str) -> int | None:
    """The first of these settings that is given."""
    for key in keys:
        if (value := settings.get(key)) is not None:
            if type(value) not in (int, float) or not abs(value) < _LARGEST_NUMBER or value != int(value):
                raise misfit(f"the quantization setting {quoted(key)} is {quoted(value)}, which is no whole number")
            return int(value)
    return None


def as_block(size: object) -> tuple[int, int] | None:
    """The rows and columns of a block, from a setting such as [128, 128] or "128x128"."""
    if isinstance(size, str):
        size = [int(part) for part in size.split("x") if part.isdecimal() and len(part) < 20]
    if (
        isinstance(size, list)
        and [type(each) for each in size] == [int, int]
        and 0 < min(size) <= max(size) < _LARGEST_NUMBER
    ):
        return size[0], size[1]
    return None
