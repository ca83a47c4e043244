"""How an option is declared.

An option is a field of a frozen dataclass, made with `option`, `flag` or `choice`. Its name is the library's keyword
and the key of a batch job, and with hyphens it is the command's flag. The command line and the batch schema are derived
from these declarations. `from_keywords` checks what the user gave, and builds the dataclass.
"""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import field, fields
from typing import Any, NamedTuple, TypeVar

from weightcast.common.arguments import as_list, positive, size_in_bytes
from weightcast.formats.common.errors import OptionError
from weightcast.formats.common.wording import quoted

_LARGEST_REAL = 1e30
_Group = TypeVar("_Group")
# Takes the value that the user gave and the flag's name for messages, and returns the field's value.
Parse = Callable[[Any, str], Any]


class Kind(NamedTuple):
    """What an option's value looks like on the command line and in a jobs file."""

    toml_types: tuple[type, ...]
    # Applied unless the option has a function of its own.
    parse: Parse
    repeatable: bool = False
    # A path in a jobs file is relative to that file.
    is_path: bool = False
    # What a list or a table in a jobs file may hold.
    item_types: tuple[type, ...] = (str,)


def _paths(given: Any, flag: str) -> tuple[str, ...]:
    if isinstance(given, Mapping):
        raise OptionError(f"{flag} takes paths, and not tensors in memory", "Save them, and pass that file's path.")
    return tuple(os.fsdecode(path) for path in ([given] if isinstance(given, str | os.PathLike) else given or ()))


def _reals(given: Any, flag: str) -> tuple[float, ...]:
    """One number, a list of them, or text with commas between them."""
    items = (
        given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given] * (given is not None)
    )
    numbers = []
    for item in (part for each in items for part in (each.split(",") if isinstance(each, str) else [each])):
        try:
            numbers.append(math.nan if isinstance(item, bool) else float(item))
        except (TypeError, ValueError, OverflowError):
            numbers.append(math.nan)
        if not abs(numbers[-1]) <= _LARGEST_REAL:
            raise OptionError(f"{flag} takes numbers of an ordinary size, not {quoted(item)}", "An example is 0.5.")
    return tuple(numbers)


FLAG = Kind((bool,), lambda given, flag: bool(given))
TEXT = Kind((str,), lambda given, flag: given)
NUMBER = Kind((int,), positive)
SIZE = Kind((str, int), size_in_bytes)
PATH = Kind((str,), lambda given, flag: os.fspath(given), is_path=True)
TEXTS = Kind((str, list), lambda given, flag: tuple(as_list(given)), repeatable=True)
PATHS = Kind((str, list), _paths, repeatable=True, is_path=True)
REALS = Kind((int, float, str, list), _reals, repeatable=True, item_types=(int, float, str))
# Pairs, such as `GLOB=TYPE`. Each such option says how to parse its own.
RULES = Kind((dict, str, list), TEXTS.parse, repeatable=True)


class Option(NamedTuple):
    """The declaration of one option."""

    kind: Kind
    metavar: str
    # A function, where it is slow to work out.
    help: str | Callable[[], str]
    parse: Parse
    default: Any = None
    choices: tuple[str, ...] = ()
    # If this is false, a batch does not redo a job when only this option has changed.
    changes_output: bool = True
    # If this is true, the config beside a lone weights file counts as part of a batch job's source.
    reads_config: bool = False


def option(kind: Kind, metavar: str, help: str | Callable[[], str], parse: Parse | None = None, **traits: Any) -> Any:
    """`traits` are further fields of `Option`. An option that is not given stays None, unless it is repeatable."""
    return field(metadata={"option": Option(kind, metavar, help, parse or kind.parse, **traits)})


def flag(help: str, *, default: bool = False, **traits: Any) -> Any:
    """A flag that is on by default is spelled `--no-NAME`, and `help` then describes turning it off."""
    return option(FLAG, "", help, default=default, **traits)


def choice(noun: str, choices: tuple[str, ...], help: str) -> Any:
    """The first choice is the default."""

    def parse(given: object, flag: str) -> object:
        if given not in choices:
            raise OptionError(f"unknown {noun} {quoted(given)}", f"Choose from {', '.join(choices)}.")
        return given

    return option(TEXT, "", help, parse, default=choices[0], choices=choices)


def declared(groups: Iterable[Any]) -> dict[str, Option]:
    """The options of some dataclasses, by name. Several may inherit one option from a common base."""
    return {each.name: each.metadata["option"] for group in groups for each in fields(group)}


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def repeatable(keywords: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """The keywords with these names, with plain lists and dicts that can be read twice, and be pickled."""

    def plain(value: object) -> object:
        if isinstance(value, Mapping):
            return dict(value)
        return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else value

    return {name: plain(keywords[name]) for name in names if name in keywords}


def from_keywords(group: type[_Group], keywords: Mapping[str, Any]) -> _Group:
    """Build one dataclass of options. Keywords that belong to others are ignored."""
    values = {}
    for name, each in declared([group]).items():
        given = keywords.get(name, each.default)
        is_absent = given is None and each.default is None and not each.kind.repeatable
        values[name] = None if is_absent else each.parse(given, flag_name(name))
    return group(**values)
