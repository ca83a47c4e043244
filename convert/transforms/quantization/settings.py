"""The files that describe a quantisation scheme: config.json, Mistral's params.json and ModelOpt's own file."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from weightcast.formats.common.wording import quoted
from weightcast.models.config import (
    QUANTIZATION_KEYS,
    Config,
    editable_copy,
    json_bytes,
    parse_config,
    read_config,
    sections,
)
from weightcast.models.model import Model
from weightcast.places.base import Place
from weightcast.transforms.base import PlanContext

Scheme = Mapping[str, Any]

MISTRAL_SETTINGS = "params.json"
# This file holds nothing but the scheme, and servers take its mere presence to mean that the weights are quantised.
MODELOPT_SETTINGS = "hf_quant_config.json"
SIDE_FILE_KEYS = ("quantization", *QUANTIZATION_KEYS)


def scheme_in(config: Config | None, keys: tuple[str, ...] = QUANTIZATION_KEYS) -> Scheme:
    """What the config says of quantisation, which is empty if it says nothing."""
    found = (section.get(key) for section in sections(config or {}) for key in keys)
    return next((value for value in found if value and isinstance(value, dict)), {})


def scheme_in_side_files(folder: Place) -> Scheme:
    for name in (MODELOPT_SETTINGS, MISTRAL_SETTINGS):
        if (found := read_config(folder.child(name))) and (scheme := scheme_in(found[0], SIDE_FILE_KEYS)):
            return scheme
    return {}


def without_scheme(config: Config, keys: tuple[str, ...] = QUANTIZATION_KEYS) -> Config:
    edited, edited_sections = editable_copy(config)
    removed = [section.pop(key, None) for section in edited_sections for key in keys]
    return edited if any(value is not None for value in removed) else config


def as_dequantized(model: Model, context: PlanContext) -> Model:
    """The Model with no file left that would make a loader look for scales."""
    files = dict(model.files)
    if files.pop(path := model.folder + MODELOPT_SETTINGS, None) is not None:
        context.remarks.left_out_files.append(path)
        context.note(f"Left out {quoted(path)}, which describes the quantised weights.")
    if (content := files.get(path := model.folder + MISTRAL_SETTINGS)) is not None:
        found = parse_config(content) if isinstance(content, bytes) else read_config(content)
        if found and (edited := without_scheme(found[0], SIDE_FILE_KEYS)) != found[0]:
            files[path] = json_bytes(edited)
            context.note(f"Removed the quantisation scheme from {quoted(path)}.")
    model = replace(model, files=files)
    return model if model.config is None else model.with_config(without_scheme(model.config))
