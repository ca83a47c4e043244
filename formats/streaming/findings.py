"""What nodes learn while they compute, such as how many values overflowed. It belongs to a run, never to a plan."""

from collections.abc import Mapping
from typing import Any, Protocol, Self, TypeVar

_Kind = TypeVar("_Kind", bound="Finding")


class Finding(Protocol):
    """What was learned about one piece of a tensor."""

    def plus(self, later: Self, /) -> Self:
        """Combine this with what was learned about a later piece."""


class Tally:
    """The total of each kind of finding of one node, over all of its bytes."""

    __slots__ = ("_first_slice", "totals")

    def __init__(self) -> None:
        # Most nodes find nothing, and are spared the memory of a dict.
        self.totals: dict[type, Any] | None = None
        self._first_slice = ""

    def is_first_slice(self, tensor: str) -> bool:
        self._first_slice = self._first_slice or tensor
        return tensor == self._first_slice

    def add(self, finding: Finding) -> None:
        self.totals = self.totals or {}
        _add(self.totals, type(finding), finding)


class Findings:
    """The total of each kind of finding, for each tensor of one run."""

    def __init__(self) -> None:
        # There are few kinds, and there may be a million tensors.
        self.by_kind: dict[type, dict[str, Any]] = {}

    def add(self, tensor: str, finding: Finding) -> None:
        _add(self.by_kind.setdefault(type(finding), {}), tensor, finding)

    def __bool__(self) -> bool:
        return bool(self.by_kind)

    def update(self, other: "Findings") -> None:
        """Take over the findings about other tensors."""
        for kind, totals in other.by_kind.items():
            self.by_kind.setdefault(kind, {}).update(totals)

    def of_kind(self, kind: type[_Kind]) -> Mapping[str, _Kind]:
        return self.by_kind.get(kind, {})

    def about(self, tensor: str) -> list[Finding]:
        return [totals[tensor] for totals in self.by_kind.values() if tensor in totals]

    def get(self, tensor: str, kind: type[_Kind]) -> _Kind | None:
        return self.of_kind(kind).get(tensor)


def _add(totals: dict[Any, Any], key: object, finding: Finding) -> None:
    totals[key] = totals[key].plus(finding) if key in totals else finding
