"""The header of a model's README.md, which the Hub reads as YAML."""

import re
from collections.abc import Iterable
from contextlib import closing
from typing import Any

from weightcast.places.base import Place

MODEL_CARD = "README.md"
HUB_ID = r"(\w[\w.-]*/)?(?!checkpoint-\d+$)\w[\w.-]*"

_CACHED_MODEL = r".*[/\\]models--([\w.-]+?)--([\w.-]+)[/\\]snapshots[/\\]\w+[/\\]?"
# The results of benchmarks can make a header long, but an entry that names a licence or a model is short.
_LONGEST_HEADER, _LONGEST_ENTRY = 1 << 20, 8192


def header_of(text: str) -> str:
    found = re.match(r"(?s)\ufeff?---[ \t\r]*\n.*?\n---", text)
    return found[0] if found else ""


def entry_in(header: str, name: str) -> str:
    """The lines of one top-level entry."""
    found = re.search(rf"(?m)^{name}[ \t]*:.*\n(([ \t#]|- ).*\n|\r?\n)*", header)
    return found[0] if found else ""


def card_entries(card: Place, names: Iterable[str]) -> tuple[dict[str, list[str]], list[str]]:
    """The values of these entries, and the names of those that can't be read. A fault in another spoils none."""
    with closing(card.open()) as file:
        text = file.read(0, min(file.size, _LONGEST_HEADER)).decode(errors="replace")
    header = header_of(re.sub(r"\r\n?", "\n", text))
    parsed = {name: _values(entry, name) for name in names if (entry := entry_in(header, name))}
    entries = {name: values for name, values in parsed.items() if values is not None}
    return entries, [name for name in parsed if name not in entries]


def _values(entry: str, name: str) -> list[str] | None:
    import yaml

    try:
        # This loader makes nothing but text, lists and mappings.
        document = yaml.load(entry, yaml.BaseLoader) if len(entry) <= _LONGEST_ENTRY else None
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError):
        return None
    value = document.get(name) if isinstance(document, dict) else None
    values: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) and each.strip().isprintable() for each in values):
        return None
    return [each.strip() for each in values if each.strip() not in ("", "~", "null")]


def cached_hub_id(path: str) -> str | None:
    """The id of the model whose snapshot in the Hub's cache this is."""
    found = re.fullmatch(_CACHED_MODEL, path) if "snapshots" in path else None
    return f"{found[1]}/{found[2]}" if found else None


def hub_id_of(name: str) -> str | None:
    """The `owner/model` that a card's name for a model stands for, unless it is only a local path."""
    return name if "/" in name and re.fullmatch(HUB_ID, name) else cached_hub_id(name)
