"""Reads the numbers, strings and arrays of a GGUF header, whose length is known only once it has been read."""

import struct
from typing import Any

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError
from weightcast.formats.gguf.metadata import STRUCT_CODES, VALUE_TYPES, Array
from weightcast.formats.io.byte_source import ByteSource

# Each later read fetches twice as much as is known to be needed, since it is a request where the file is remote.
_FIRST_BYTES = 1 << 16
_LENGTH_BYTES = 8
# The type of an array's items, and their count.
_ARRAY_HEAD_BYTES = 12


class Header:
    """A position in the start of a file. `order` is the byte order, as `struct` spells it."""

    def __init__(self, source: ByteSource, order: str, position: int) -> None:
        self.position = position
        self._source = source
        self._order = order
        self._data = b""
        self._items = 0
        self._inner_arrays = 0

    def expect(self, size: int) -> None:
        """Have this many more bytes at hand, or refuse a file that can't hold them."""
        end, source = self.position + size, self._source
        if end <= len(self._data):
            return
        source.require(self.position, size)
        limits.INDEX_BYTES.enforce(end)
        stop = min(max(_FIRST_BYTES, 2 * end), source.size, limits.INDEX_BYTES.most)
        self._data += source.read(len(self._data), stop - len(self._data))

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        size = struct.calcsize(self._order + code) * count
        self.expect(size)
        self.position += size
        return struct.unpack_from(f"{self._order}{count}{code}", self._data, self.position - size)

    def number(self, code: str) -> int:
        found: int = self.numbers(code)[0]
        return found

    def string(self) -> bytes:
        return bytes(self.numbers("s", self.number("Q"))[0])

    def value(self) -> Any:
        """A key's value, with the type in front of it."""
        kind = self._value_type()
        if kind is Array:
            return self._array(1)
        return self._texts(1)[0] if kind is str else kind(self.numbers(STRUCT_CODES[kind])[0])

    def _value_type(self) -> type:
        number = self.number("I")
        if number >= len(VALUE_TYPES):
            raise DamagedError(f"a value has the type {number}, which GGUF doesn't have")
        return VALUE_TYPES[number]

    def _array(self, depth: int) -> Array:
        limits.GGUF_NESTING.enforce(depth)
        kind, count = self._value_type(), self.number("Q")
        self._source.require(self.position, count)
        self._items += count
        limits.GGUF_ITEMS.enforce(self._items)
        if kind is Array:
            self._inner_arrays += count
            limits.GGUF_KEYS.enforce(self._inner_arrays)
            self.expect(count * _ARRAY_HEAD_BYTES)
            return Array(kind, [self._array(depth + 1) for _ in range(count)])
        if kind is not str:
            return Array(kind, self.numbers(STRUCT_CODES[kind], count))
        # The value begins with its own type, which only an outermost array has.
        start = self.position - _ARRAY_HEAD_BYTES - struct.calcsize("I")
        array = Array(str, self._texts(count))
        if self._order == "<" and depth == 1:
            array.encoded = list(array), bytes(self._data[start : self.position])
        return array

    def _texts(self, count: int) -> list[str]:
        """Some tokens are not valid UTF-8. Their bytes become lone surrogates, and are written back as they were."""
        texts: list[str] = []
        append, length_at = texts.append, struct.Struct(f"{self._order}Q").unpack_from
        while left := count - len(texts):
            self.expect(left * _LENGTH_BYTES)
            self.expect(_LENGTH_BYTES + length_at(self._data, self.position)[0])
            data, position = self._data, self.position
            last = len(data) - _LENGTH_BYTES
            # This loop runs for every token and merge, so it checks the bounds only once.
            for _ in range(left):
                start = position + _LENGTH_BYTES
                end = start + length_at(data, position)[0]
                if end > last:
                    if end <= len(data):
                        append(data[start:end].decode("utf-8", "surrogateescape"))
                        position = end
                    break
                append(data[start:end].decode("utf-8", "surrogateescape"))
                position = end
            self.position = position
        return texts
