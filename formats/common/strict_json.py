"""JSON from files, read strictly: a repeated key would silently hide a value."""

import json
from collections import Counter
from typing import Any

from weightcast.formats.common.errors import DamagedError
from weightcast.formats.common.wording import quoted


def parse_object(text: str | bytes, subject: str, *, last_key_wins: bool = False) -> dict[str, Any]:
    """Bytes may be UTF-8, -16 or -32, with or without a byte order mark."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise DamagedError(f"{subject} has the duplicate key {quoted(key)}")
        return mapping

    try:
        document = json.loads(text, object_pairs_hook=None if last_key_wins else unique)
    except RecursionError:
        raise DamagedError(f"{subject} is nested too deeply") from None
    except ValueError as error:
        raise DamagedError(f"{subject} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise DamagedError(f"{subject} is not a JSON object")
    return document
