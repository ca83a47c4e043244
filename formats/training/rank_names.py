"""Finds the sets of files whose names differ only in a number, which may be a rank."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from weightcast.formats.common.wording import in_natural_order

_NUMBER = re.compile(r"([0-9]{1,9})")
_ENDS_WITH_RANK = re.compile(r"(?i)(rank|(?<![a-z])r)[-_.=]?$")
_WORLD_SIZE = re.compile(r"(?i)world_?size[-_.=]?([0-9]{1,9})|rank[-_.=]?[0-9]+[-_]of[-_]([0-9]{1,9})")


class Family(NamedTuple):
    """Files whose names are the same apart from their numbers."""

    # In the order of their numbers.
    files: tuple[str, ...]
    # The text around the numbers.
    texts: tuple[str, ...]

    @property
    def says_rank(self) -> bool:
        return any(_ENDS_WITH_RANK.search(text) for text in self.texts[:-1])

    def saves(self) -> list["Family"]:
        """Where the names say which number is the rank, files that differ in another number are of different saves."""
        others = [place for place, text in enumerate(self.texts[:-1]) if not _ENDS_WITH_RANK.search(text)]
        if not self.says_rank:
            return [self]
        # A number that changes along with the rank, as in `rank_1/model_1.pt`, is only the rank once more.
        rank = self._rank_place()
        others = [
            place
            for place in others
            if rank is None or any(_numbers(file)[place] != _numbers(file)[rank] for file in self.files)
        ]
        groups: dict[tuple[str, ...], list[str]] = {}
        for file in self.files:
            groups.setdefault(tuple(_numbers(file)[place] for place in others), []).append(file)
        return [Family(tuple(files), self.texts) for files in groups.values()]

    def numbers(self) -> dict[str, int] | None:
        """The number in each name that stands for the rank, if one does."""
        place = self._rank_place()
        return None if place is None else {file: int(_numbers(file)[place]) for file in self.files}

    def file_with(self, number: int) -> str | None:
        """The name that the file with this number would have."""
        place = self._rank_place()
        if place is None:
            return None
        parts = _NUMBER.split(self.files[0])
        parts[2 * place + 1] = str(number).zfill(len(parts[2 * place + 1]))
        return "".join(parts)

    def stated_world_size(self) -> int | None:
        match = _WORLD_SIZE.search(self.files[0])
        return int(match[1] or match[2]) if match else None

    def _rank_place(self) -> int | None:
        places = [place for place, text in enumerate(self.texts[:-1]) if _ENDS_WITH_RANK.search(text)]
        if len(places) != 1:
            columns = list(zip(*map(_numbers, self.files), strict=True))
            places = [place for place, column in enumerate(columns) if len(set(column)) > 1 or len(columns) == 1]
        return places[0] if len(places) == 1 else None


def families(files: Iterable[str]) -> list[Family]:
    groups: dict[tuple[str, ...], list[str]] = {}
    for file in in_natural_order(files):
        groups.setdefault(tuple(_NUMBER.split(file)[::2]), []).append(file)
    return [Family(tuple(names), texts) for texts, names in groups.items() if len(texts) > 1]


def _numbers(file: str) -> list[str]:
    return _NUMBER.findall(file)
