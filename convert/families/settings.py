"""Named settings, each of which is checked as it is read.

They remember what has been read. Whatever is left in the end is not understood, and so can be refused by name.
"""

import json
from collections.abc import Mapping
from typing import Any

from weightcast.formats.common.errors import DamagedError, Error
from weightcast.formats.common.wording import printable, quoted

_LARGEST_COUNT = 2**32 - 1
_SMALLEST_REAL, _LARGEST_REAL = 1e-37, 3e38
_LONGEST_VALUE_SHOWN = 80


class Settings:
    """Named values, each of which is checked as it is read."""

    def __init__(self, values: Mapping[str, Any], where: str, prefix: str = "") -> None:
        self._values = values
        self._where = where
        self._prefix = prefix
        self._read: set[str] = set()

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return self._values.get(name, default)

    def count(self, name: str, default: int | None = None) -> int:
        value = self._present(name, default)
        # Some tools write every number of a config as a float.
        if not (_is_number(value) and 0 < value <= _LARGEST_COUNT and value == int(value)):
            raise self.invalid(name, "a positive whole number")
        return int(value)

    def count_or_zero(self, name: str) -> int:
        return self.count(name) if self.get(name) else 0

    def real(self, name: str, default: float | None = None) -> float:
        value = self._present(name, default)
        if not is_positive_real(value):
            raise self.invalid(name, "a positive number")
        return float(value)

    def section(self, name: str) -> Mapping[str, Any]:
        value = self.get(name) or {}
        if not isinstance(value, dict):
            raise self.invalid(name, "an object")
        return value

    def within(self, name: str) -> "Settings":
        return Settings(self.section(name), self._where, f"{self._prefix}{name}.")

    def unread(self) -> dict[str, Any]:
        return {name: value for name, value in self._values.items() if name not in self._read}

    def describe(self, name: str) -> str:
        """A phrase such as: config.json has 'hidden_act' as "relu"."""
        return f"{self._where} has {quoted(self._prefix + name)} as {shown(self.get(name))}"

    def invalid(self, name: str, expected: str) -> Error:
        if self.get(name) is None:
            return DamagedError(f"{self._where} lacks {quoted(self._prefix + name)}", f"It must be {expected}.")
        return DamagedError(self.describe(name), f"It must be {expected}.")

    def _present(self, name: str, default: Any) -> Any:
        value = self.get(name)
        return default if value is None else value


def shown(value: object) -> str:
    text = printable(json.dumps(value, default=repr))
    return text if len(text) <= _LONGEST_VALUE_SHOWN else text[:_LONGEST_VALUE_SHOWN] + "..."


def is_positive_real(value: Any) -> bool:
    return _is_number(value) and _SMALLEST_REAL <= value <= _LARGEST_REAL


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
