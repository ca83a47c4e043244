"""A component's config.json: what it says of the weights, and how it must change with them."""

import json
from typing import Any

from weightcast.formats.common import limits
from weightcast.formats.common.errors import MissingFileError, located
from weightcast.formats.common.strict_json import parse_object
from weightcast.formats.dtypes.dtype import DType
from weightcast.places.base import Place

CONFIG_NAME = "config.json"

# In the order in which loaders heed them.
_DTYPE_KEYS = ("dtype", "torch_dtype")
_QUANTISATION_KEYS = ("quantization_config", "compression_config")
# A model can't be built in FP8, so a config never names it.
_LOADABLE = {dtype.numpy_name: dtype for dtype in (DType.F64, DType.F32, DType.F16, DType.BF16)}


class Config:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._document = parse_object(data, "the config", last_key_wins=True)

    @classmethod
    def read(cls, place: Place) -> "Config | None":
        try:
            source = place.open()
        except MissingFileError:
            return None
        try:
            with located(path=place.path):
                limits.INDEX_BYTES.enforce(source.size)
                return cls(source.read(0, source.size))
        finally:
            source.close()

    @property
    def dtype(self) -> DType | None:
        named = (_dtype_named(section.get(key)) for section in _sections(self._document) for key in _DTYPE_KEYS)
        return next(filter(None, named), None)

    @property
    def quantisation(self) -> dict[str, Any] | None:
        found = (section.get(key) for section in _sections(self._document) for key in _QUANTISATION_KEYS)
        return next((value for value in found if value and isinstance(value, dict)), None)

    def updated(self, dtype: DType | None, dequantised: bool) -> bytes:
        """The same bytes, unless something must change or loaders couldn't read their encoding."""
        document = parse_object(self._data, "the config", last_key_wins=True)
        changed = json.detect_encoding(self._data) != "utf-8"
        for section in _sections(document):
            for key in _DTYPE_KEYS:
                if dtype in _LOADABLE.values() and dtype and _dtype_named(section.get(key)) not in (None, dtype):
                    section[key], changed = dtype.numpy_name, True
            for key in _QUANTISATION_KEYS:
                if dequantised and section.pop(key, None) is not None:
                    changed = True
        return json_bytes(document) if changed else self._data


def json_bytes(document: object) -> bytes:
    return (json.dumps(document, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def _dtype_named(value: object) -> DType | None:
    return _LOADABLE.get(value.removeprefix("torch.")) if isinstance(value, str) else None


def _sections(document: dict[str, Any]) -> list[dict[str, Any]]:
    """The config, and the configs of its sub-models."""
    sections = [document]
    for section in sections:
        for key, value in section.items():
            is_model = isinstance(value, dict) and (key.endswith("_config") or "model_type" in value)
            if is_model and key not in _QUANTISATION_KEYS:
                sections.append(value)
    return sections
