"""Plain aligned text. A table library such as rich takes about as long to load as `inspect` takes to run."""

import os
import sys
import textwrap
import unicodedata
from collections.abc import Container, Iterator, Sequence

from weightcast.formats.common.wording import printable

_GAP = "  "


def terminal_width() -> int | None:
    """None in a pipe, where every row stays on one line."""
    return (os.get_terminal_size(sys.stdout.fileno()).columns or 80) if sys.stdout.isatty() else None


def paragraph(text: str, indent: str = "") -> list[str]:
    width = terminal_width()
    if width is None:
        return [indent + text]
    options = {"initial_indent": indent, "subsequent_indent": indent + _GAP}
    return textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False, **options)  # type: ignore[arg-type]


def table(header: Sequence[str], rows: Sequence[Sequence[str]], numeric: Container[int] = ()) -> Iterator[str]:
    """Nothing is ever cut short. On a narrow terminal, a long first cell gets a line to itself."""
    cells = [list(header), *([printable(cell) for cell in row] for row in rows)]
    used = [column for column in range(len(header)) if column == 0 or any(row[column] for row in cells[1:])]
    widths = {column: max(_width(row[column]) for row in cells) for column in used}
    if (room := terminal_width()) is not None:
        others = sum(widths[column] + len(_GAP) for column in used[1:])
        widths[0] = min(widths[0], max(room - others, len(header[0])))
    for row in cells:
        if _width(row[0]) > widths[0]:
            yield row[0]
            row[0] = ""
        padded = []
        for column in used:
            padding = " " * (widths[column] - _width(row[column]))
            padded.append(padding + row[column] if column in numeric else row[column] + padding)
        yield _GAP.join(padded).rstrip()


def shape_text(shape: Sequence[int]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def number_text(number: float | None) -> str:
    return "-" if number is None else f"{number:,}" if isinstance(number, int) else f"{number:.4g}"


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF") for char in text)
