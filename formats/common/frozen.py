"""Frozen dataclasses that are quick to define, for the modules that every command imports.

`dataclass` compiles each method that it adds, and in all that took a fifth of a small conversion's time. Here the
methods that compare, hash and print are ordinary functions, which behave as the compiled ones do.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

_Class = TypeVar("_Class", bound=type)


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(*, slots: bool = False) -> Callable[[_Class], _Class]:
    """The same as `dataclass(frozen=True, slots=slots)`."""

    def decorate(plain: _Class) -> Any:
        kind: Any = dataclass(plain, frozen=True, slots=slots, eq=False, repr=False)
        key = attrgetter("__class__", *(each.name for each in fields(kind) if each.compare))
        kind.__eq__ = lambda self, other: key(self) == key(other) if type(other) is type(self) else NotImplemented
        if "__hash__" not in vars(plain):
            kind.__hash__ = lambda self: hash(key(self))
        kind.__repr__ = _repr
        return kind

    return decorate


def _repr(self: Any) -> str:
    shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"
