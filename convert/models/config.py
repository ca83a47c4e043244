"""A model's config.json: reading it, and what it says of the weights' type."""

import json
from collections.abc import Collection, Mapping
from contextlib import closing
from typing import Any

from weightcast.formats.common import limits
from weightcast.formats.common.errors import Error, MissingFileError, is_circumstantial, located
from weightcast.formats.common.strict_json import parse_object
from weightcast.formats.dtypes.dtype import WIDE_FLOATS, DType
from weightcast.places.base import Place

CONFIG_NAME = "config.json"
# What stands under these keys describes a quantization scheme, not a sub-model.
QUANTIZATION_KEYS = ("quantization_config", "compression_config")

Config = Mapping[str, Any]

# In the order in which loaders heed them.
_DTYPE_KEYS = ("dtype", "torch_dtype")
# Where this key is present, transformers loads the file that it names, and looks for no other.
WEIGHTS_KEY = "transformers_weights"
# A model can't be built in FP8, so a config never names it.
_LOADABLE = {dtype.numpy_name: dtype for dtype in WIDE_FLOATS}


def read_config(place: Place) -> tuple[Config, bytes] | None:
    """A JSON settings file and the bytes to write for it, or None if there is no such file.

    Those are its own bytes, unless it is in an encoding that loaders can't read.
    """
    try:
        file = place.open()
    except MissingFileError:
        return None
    with closing(file), located(path=place.path):
        limits.INDEX_BYTES.enforce(file.size)
        return parse_config(file.read(0, file.size))


def config_in(content: Place | bytes) -> Config | None:
    """The settings alone, from a file or from the bytes that will be written for it."""
    found = parse_config(content) if isinstance(content, bytes) else read_config(content)
    return found[0] if found else None


def parse_config(data: bytes) -> tuple[Config, bytes]:
    config = parse_object(data, "the config", last_key_wins=True)
    return config, data if json.detect_encoding(data) == "utf-8" else json_bytes(config)


def config_or_empty(place: Place) -> Config:
    """A faulty file counts as empty. A conversion reports the fault when it reads that file for its own sake."""
    try:
        return config_in(place) or {}
    except Error as error:
        if is_circumstantial(error):
            raise
        return {}


def named_weights(folder: Place, files: Collection[str]) -> str | None:
    """The weights file that the folder's config names, if it names one that is there."""
    name = config_or_empty(folder.child(CONFIG_NAME)).get(WEIGHTS_KEY) if CONFIG_NAME in files else None
    return name if isinstance(name, str) and name in files else None


def json_bytes(document: object) -> bytes:
    return (json.dumps(document, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def sections(config: Config) -> list[Config]:
    """The config, and the configs of its sub-models."""
    found = [config]
    for section in found:
        found += [value for key, value in section.items() if _is_sub_model(key, value)]
    return found


def editable_copy(config: Config) -> tuple[Config, list[dict[str, Any]]]:
    """A copy of the config, and its sections, whose keys can be set and removed without changing the original."""
    copies = [dict(config)]
    for section in copies:
        for key, value in section.items():
            if _is_sub_model(key, value):
                section[key] = dict(value)
                copies.append(section[key])
    return copies[0], copies


def config_dtype(config: Config | None) -> DType | None:
    named = (_dtype_named(section.get(key)) for section in sections(config or {}) for key in _DTYPE_KEYS)
    return next(filter(None, named), None)


def with_dtype(config: Config, dtype: DType) -> Config:
    """The config with this type wherever it names one. A type that loaders can't build a model in changes nothing."""
    edited, edited_sections = editable_copy(config)
    for section in edited_sections:
        for key in _DTYPE_KEYS:
            if dtype in _LOADABLE.values() and _dtype_named(section.get(key)) not in (None, dtype):
                section[key] = dtype.numpy_name
    return edited


def with_weights_file(config: Config, file: str) -> Config:
    """The config, naming this file if it names any. transformers refuses a name there that is not safetensors."""
    if config.get(WEIGHTS_KEY) is None:
        return config
    if file.endswith((".safetensors", ".safetensors.index.json")):
        return {**config, WEIGHTS_KEY: file}
    return {key: value for key, value in config.items() if key != WEIGHTS_KEY}


def _dtype_named(value: object) -> DType | None:
    return _LOADABLE.get(value.removeprefix("torch.")) if isinstance(value, str) else None


def _is_sub_model(key: str, value: object) -> bool:
    return (
        isinstance(value, dict) and (key.endswith("_config") or "model_type" in value) and key not in QUANTIZATION_KEYS
    )
