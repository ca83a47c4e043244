"""Shortens a name for a terminal. Its numbers and its end tell it from its neighbours, so those go last."""

import re
import unicodedata

_CUT = "..."
# What stays on each side of a cut between two numbers.
_KEPT = 4
# A number, or a set of folded layers such as `{0-31}`.
_NUMBER = r"(\{[\d,.-]+\}|\d+)"


def width_of(text: str) -> int:
    """The columns that text takes on a terminal."""
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF") for char in text)


def shortened(name: str, width: int) -> str:
    if width_of(name) <= width:
        return name
    # The text between the numbers has the even places.
    parts = re.split(_NUMBER, name)
    excess = width_of(name) - width
    for place in range(0, len(parts), 2):
        part = parts[place]
        removed = min(excess + len(_CUT), len(part) - 2 * _KEPT)
        if excess > 0 and removed > len(_CUT):
            head = _KEPT if place else max(_KEPT, (len(part) - removed) // 3)
            parts[place] = _joined(part[:head], part[head + removed :])
            excess -= width_of(part) - width_of(parts[place])
    return "".join(parts) if excess <= 0 else _cut_once(name, width)


def _cut_once(name: str, width: int) -> str:
    """Remove the middle, with the whole of any number that it touches."""
    pieces = re.findall(f"{_NUMBER[1:-1]}|.", name)
    room = width - len(_CUT)
    head = "".join(_leading(pieces, room // 3))
    return _joined(head, "".join(reversed(_leading(pieces[::-1], room - width_of(head)))))


def _leading(pieces: list[str], room: int) -> list[str]:
    for count, piece in enumerate(pieces):
        room -= width_of(piece)
        if room < 0:
            return pieces[:count]
    return pieces


def _joined(head: str, tail: str) -> str:
    return head.rstrip(".") + _CUT + tail.lstrip(".")
