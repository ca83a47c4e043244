"""Name patterns, which ignore case and count their matches."""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass

from weightcast.common.reports import Report
from weightcast.formats.common.errors import OptionError
from weightcast.formats.common.wording import quoted


@dataclass(frozen=True)
class PatternCount(Report):
    option: str
    pattern: str
    matches: int


class Globs:
    def __init__(self, option: str, patterns: Iterable[str]) -> None:
        self._option = option
        self._patterns = list(patterns)
        if not all(isinstance(pattern, str) for pattern in self._patterns):
            raise OptionError(f"the patterns of {option} must be text")
        self._matchers = [re.compile(fnmatch.translate(pattern), re.IGNORECASE).match for pattern in self._patterns]
        self._counts = [0] * len(self._patterns)

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def first_match(self, name: str) -> int | None:
        first = None
        for index, matches in enumerate(self._matchers):
            if matches(name) or name == self._patterns[index]:
                self._counts[index] += 1
                first = index if first is None else first
        return first

    def matches(self, name: str) -> bool:
        return self.first_match(name) is not None

    def counts(self) -> list[PatternCount]:
        return [PatternCount(self._option, *pair) for pair in zip(self._patterns, self._counts, strict=True)]


def unmatched_warnings(counts: Iterable[PatternCount]) -> list[str]:
    return [f"{count.option} {quoted(count.pattern)} matches no tensor." for count in counts if not count.matches]


def shell_pattern(name: str) -> str:
    """The argument that matches this name and no other, but for case."""
    pattern = re.sub(r"([*?[])", r"[\1]", name)
    return "'" + pattern.replace("'", "'\\''") + "'"
