"""Reads the file in which sentence-transformers lists a model's modules."""

import json

from weightcast.formats.common.errors import DamagedError
from weightcast.models.tokenizers.inputs import read_text
from weightcast.places.base import Place


def module_list(place: Place) -> list[tuple[str, str]]:
    """The class of each module, and its folder with a slash."""
    try:
        entries = [(each.get("type", "").strip(), each["path"].strip("./")) for each in json.loads(read_text(place))]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        cause = "it is not a list of modules, each with a path"
        raise DamagedError(cause, "Save the model again.", path=place.path) from None
    return [(name, path + "/" if path else "") for name, path in entries]
