"""The ways in which a pickle spells the argument that follows an opcode."""

import re
import struct
from collections.abc import Callable
from typing import Any

# Takes the data and a position, and returns a value and the position after it.
Argument = Callable[[bytes, int], tuple[Any, int]]


class OutOfDataError(ValueError):
    """An argument goes on beyond the data at hand. `end` is where it ends, if the pickle says."""

    def __init__(self, end: int = 0) -> None:
        self.end = end


def number(layout: str) -> Argument:
    packing = struct.Struct(layout)
    return lambda data, position: (packing.unpack_from(data, position)[0], position + packing.size)


def sized(layout: str, decode: Callable[[bytes], object]) -> Argument:
    packing = struct.Struct(layout)

    def argument(data: bytes, position: int) -> tuple[object, int]:
        start = position + packing.size
        end = start + packing.unpack_from(data, position)[0]
        if end > len(data):
            raise OutOfDataError(end)
        return decode(data[start:end]), end

    return argument


def lines(count: int, decode: Callable[..., object]) -> Argument:
    def argument(data: bytes, position: int) -> tuple[object, int]:
        found = []
        for _ in range(count):
            end = data.find(b"\n", position)
            if end < 0:
                raise OutOfDataError
            found.append(data[position:end])
            position = end + 1
        return decode(*found), position

    return argument


def utf_8(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def python_2_text(data: bytes) -> str:
    """Python 2 had one type for text and bytes. `python_2_bytes` undoes this."""
    return data.decode("utf-8", "surrogateescape")


def python_2_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def unquoted(line: bytes) -> bytes:
    """Undo the quotes and escapes that Python 2's `repr` makes."""
    # The codec would only warn of an escape that `repr` never makes.
    if re.search(rb"""\\[^xnrt'"]""", line.replace(b"\\\\", b"")):
        raise ValueError
    return line[1:-1].decode("unicode_escape").encode("latin-1")


def long(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def decimal(line: bytes) -> int:
    return line == b"01" if line in (b"00", b"01") else int(line.removesuffix(b"L"))


def memo_key(line: bytes) -> int:
    return int(line) & 0xFFFFFFFF
