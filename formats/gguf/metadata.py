"""The keys of a GGUF file, their values and their bytes. llama.cpp checks types, so each value remembers its own.

Text is a `str` and a truth value a `bool`. The other classes behave as the numbers and lists that they derive from.
"""

import io
import struct
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

from weightcast.formats.core.tensor import Tensor

MAGIC = b"GGUF"
VERSION = 3
SUFFIX = ".gguf"

ARCHITECTURE_KEY = "general.architecture"
ALIGNMENT_KEY = "general.alignment"
DEFAULT_ALIGNMENT = 32


class U8(int): ...


class I8(int): ...


class U16(int): ...


class I16(int): ...


class U32(int): ...


class I32(int): ...


class U64(int): ...


class I64(int): ...


class F32(float): ...


class F64(float): ...


class Array(list[Any]):
    """`item_type` is one of the classes here, `str` or `bool`. The items themselves may be plain numbers."""

    def __init__(self, item_type: type = str, items: Iterable[Any] = ()) -> None:
        super().__init__(items)
        self.item_type = item_type
        # The items as they were last read or encoded, and the whole value's bytes, which spare a second encoding.
        self.encoded: tuple[list[Any], bytes] | None = None


# The types of values, by the numbers that files have for them.
VALUE_TYPES: tuple[type, ...] = (U8, I8, U16, I16, U32, I32, F32, bool, str, Array, U64, I64, F64)
# The letters that `struct` has for the types of a fixed size.
STRUCT_CODES: dict[type, str] = dict(
    zip((U8, I8, U16, I16, U32, I32, F32, bool, U64, I64, F64), "BbHhIif?Qqd", strict=True)
)


def kind_name(kind: type) -> str:
    return "string" if kind is str else kind.__name__.lower()


FILE_TYPE_KEY = "general.file_type"
FILE_TYPES: Mapping[str, int] = {
    "F32": 0,
    "F16": 1,
    "BF16": 32,
    "Q4_0": 2,
    "Q4_1": 3,
    "Q8_0": 7,
    "Q5_0": 8,
    "Q5_1": 9,
    "Q2_K": 10,
    "Q3_K_S": 11,
    "Q3_K_M": 12,
    "Q3_K_L": 13,
    "Q4_K_S": 14,
    "Q4_K_M": 15,
    "Q5_K_S": 16,
    "Q5_K_M": 17,
    "Q6_K": 18,
    "IQ4_NL": 25,
    "IQ4_XS": 30,
    "MXFP4_MOE": 38,
}


def file_type_of(tensors: Iterable[Tensor]) -> U32 | None:
    """For a file that no mix has made. The smallest mix of a K type is the nearest to having only that type."""
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[str(tensor.block_type or tensor.dtype)] += tensor.size
    # That number stands for experts in MXFP4, whatever the rest is.
    most = "MXFP4_MOE" if "MXFP4" in sizes else max(sizes, key=sizes.__getitem__, default="")
    number = FILE_TYPES.get(most, FILE_TYPES.get(most + "_S"))
    return None if number is None else U32(number)


_LENGTH = struct.Struct("<Q").pack
# Joining takes some 250 bytes for each string, so a vocabulary is joined this many strings at a time.
_BATCH = 4096


def encode_string(text: str) -> bytes:
    data = text.encode("utf-8", "surrogateescape")
    return _LENGTH(len(data)) + data


def encode_value(value: object) -> bytes:
    """A typed value, with its type in front. This raises ValueError if the value doesn't fit its type."""
    kind = next(each for each in type(value).__mro__ if each in VALUE_TYPES)
    try:
        if isinstance(value, Array):
            if value.item_type is str:
                return _encode_once(value)
            data = _encode_array(value)
        else:
            data = encode_string(value) if isinstance(value, str) else struct.pack(f"<{STRUCT_CODES[kind]}", value)
    except (struct.error, OverflowError, AttributeError) as error:
        raise ValueError(error) from None
    return struct.pack("<I", VALUE_TYPES.index(kind)) + data


def _encode_array(array: Array) -> bytes:
    head = struct.pack("<IQ", VALUE_TYPES.index(array.item_type), len(array))
    if array.item_type is Array:
        return head + b"".join(map(_encode_array, array))
    if array.item_type is not str:
        return head + struct.pack(f"<{len(array)}{STRUCT_CODES[array.item_type]}", *array)
    return head + _encode_strings(array)


def _encode_once(array: Array) -> bytes:
    """Planning and writing each make a Writer, but they share one encoding of a vocabulary."""
    if array.encoded is None or array.encoded[0] != array:
        data = io.BytesIO()
        data.write(struct.pack("<IIQ", VALUE_TYPES.index(Array), VALUE_TYPES.index(str), len(array)))
        data.writelines(_encode_strings(array[start : start + _BATCH]) for start in range(0, len(array), _BATCH))
        array.encoded = list(array), data.getvalue()
    return array.encoded[1]


def _encode_strings(texts: list[str]) -> bytes:
    encoded = [text.encode("utf-8", "surrogateescape") for text in texts]
    return b"".join(chain.from_iterable(zip(map(_LENGTH, map(len, encoded)), encoded, strict=True)))
