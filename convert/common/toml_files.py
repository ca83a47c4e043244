"""Settings files. Whatever is wrong in one is reported with its place."""

import difflib
import io
import json
import tomllib
from collections.abc import Iterable
from typing import Any

from weightcast.formats.common.errors import OptionError, accessing
from weightcast.formats.common.wording import quoted

_LARGEST_FILE = 16 << 20
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list", dict: "a table"}


def load_toml(path: str) -> dict[str, Any]:
    with accessing("read", path), open(path, "rb") as file:
        data = file.read(_LARGEST_FILE + 1)
    if len(data) > _LARGEST_FILE:
        raise OptionError(f"the file is over the limit of {_LARGEST_FILE:,} bytes", "Is it the TOML file?", path=path)
    try:
        # Windows editors and PowerShell save with a byte order mark, in UTF-8 or UTF-16.
        return tomllib.loads(io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read())
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise OptionError(f"line {line} is not UTF-8 text", "Save the file as UTF-8.", path=path) from None
    except (ValueError, RecursionError) as error:
        raise OptionError(f"this is not valid TOML: {error}", "Correct it there.", path=path) from None


def ensure_known_keys(table: dict[str, Any], known: Iterable[str], place: str) -> None:
    known = list(known)
    for key in table:
        if key not in known:
            close = difflib.get_close_matches(str(key), known, n=1)
            remedy = f"Did you mean {quoted(close[0])}?" if close else f"The keys there are {', '.join(known)}."
            raise OptionError(f"{place} has the unknown key {quoted(key)}", remedy)


def ensure_type(value: object, kinds: tuple[type, ...], place: str) -> None:
    if type(value) not in kinds:
        wanted = " or ".join(_KINDS[kind] for kind in kinds if not (kind is int and float in kinds))
        found = _KINDS[type(value)] if type(value) in (list, dict) else quoted(value)
        raise OptionError(f"{place} must be {wanted}, not {found}")
