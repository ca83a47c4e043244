"""The header of a `.npy`, which is a Python dict written as text.

numpy's own parser is not used, since importing numpy takes longer than most conversions, and since it can't read the
types of ml_dtypes that numpy itself writes.
"""

import re
from typing import NamedTuple

from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.core.tensor import checked_shape
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.dtypes.numpy_codes import NUMPY_CODES

MAGIC = b"\x93NUMPY"
# The magic, two bytes of version, and the longer form of the text's length.
PREFIX_BYTES = 12
# Only records with thousands of fields need more.
_LONGEST_TEXT = 1 << 16

_ITEM = r"""\s*['"](descr|fortran_order|shape)['"]\s*:\s*('[^'\\]*'|"[^"\\]*"|True|False|\([\s\d,L]*\))\s*"""
_DICT = re.compile(rf"\s*\{{{_ITEM},{_ITEM},{_ITEM}(?:,\s*)?\}}\s*", re.ASCII)
_RECORDS = re.compile(r"""['"]descr['"]\s*:\s*[\[(]""")
_SHAPE = re.compile(r"\((\s*\d{1,19}L?\s*,)*(\s*\d{1,19}L?)?\s*\)", re.ASCII)
_DESCR = re.compile(r"""['"]([<>|=]?)([a-zA-Z?]\d{0,9})(\[\w+\])?['"]""", re.ASCII)

OBJECTS = "pickled Python objects"
_NOT_NUMBERS = {"O": OBJECTS, "U": "text", "S": "text", "a": "text", "M": "dates", "m": "durations"}
# numpy writes the types of ml_dtypes as plain bytes, except for two. bfloat16 is the only one that has two bytes.
VOID_BF16 = "V2"
_CODES = {**NUMPY_CODES, "?": DType.BOOL, VOID_BF16: DType.BF16, "f1": DType.F8_E5M2, "c4": DType.C32}


class Header(NamedTuple):
    # Such as `f4`, without the byte order.
    code: str
    shape: tuple[int, ...] = ()
    is_fortran: bool = False
    is_big_endian: bool = False
    # What the array holds, if that is not numbers.
    other_content: str | None = None

    @property
    def dtype(self) -> DType | None:
        return _CODES.get(self.code)


def header_size(prefix: bytes) -> int:
    """Where the data begins, given the first PREFIX_BYTES."""
    if not prefix.startswith(MAGIC) or len(prefix) < PREFIX_BYTES:
        raise DamagedError("it does not begin as a numpy array does")
    if prefix[6] not in (1, 2, 3):
        raise UnsupportedError(f"version {prefix[6]} of numpy's format is unknown", "A newer weightcast may know it.")
    start = _text_start(prefix)
    return start + int.from_bytes(prefix[8:start], "little")


def bytes_to_parse(size: int) -> int:
    """How much of a header of this size `parse_header` needs."""
    return min(size, _LONGEST_TEXT)


def parse_header(data: bytes) -> Header:
    malformed = DamagedError("its numpy header is malformed")
    if len(data) < PREFIX_BYTES:
        raise malformed
    text = data[_text_start(data) :].decode("latin-1")
    if _RECORDS.search(text):
        return Header("V", other_content="records")
    if not (match := _DICT.fullmatch(text)):
        raise malformed
    items = dict(zip(match.groups()[::2], match.groups()[1::2], strict=True))
    descr = _DESCR.fullmatch(items.get("descr", ""))
    if not (descr and _SHAPE.fullmatch(items.get("shape", "")) and items.get("fortran_order") in ("True", "False")):
        raise malformed
    shape = checked_shape([int(count) for count in re.findall(r"\d+", items["shape"])])
    return Header(descr[2], shape, items["fortran_order"] == "True", descr[1] == ">", _NOT_NUMBERS.get(descr[2][0]))


def _text_start(prefix: bytes) -> int:
    return 10 if prefix[6] == 1 else 12
