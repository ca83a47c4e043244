"""What zTensor's Readers and Writers share: its names for types, its other constants, and its rules about values."""

import struct
from typing import Self

from weightcast.formats.common.errors import DamagedError
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.checksums import RunningCheck

MAGIC_2 = b"\x89ZT2\r\n\x1a\n"
MAGIC_1 = b"ZTEN1000"
MAGIC_0 = b"ZTEN0001"
# The footer holds the manifest's offset, length and XXH3, then the version, a reserved word and the magic.
FOOTER_2 = struct.Struct("<QQQII8s")
ALIGNMENT_2 = 4096
ALIGNMENT_1 = 64
LONGEST_NAME = 1024

# weightcast lists each group of tied names in this file attribute, in source order. A shared blob does not prove a
# tie, because zTensor's own writer merges any tensors that have equal bytes.
TIES = "weightcast.ties"
# The name and the layout of the one object of a delta.
DELTA = "weightcast.delta/1"

NUMERIC = {name: DType(name) for name in "f64 f32 f16 bf16 i64 i32 i16 i8 u64 u32 u16 u8".split()}  # noqa: SIM905

# Maps each logical `type` of a manifest to our dtype and to the manifest `dtype` in which it is stored.
LOGICAL = {
    "bool": (DType.BOOL, "u8"),
    "f8_e4m3fn": (DType.F8_E4M3, "u8"),
    "f8_e5m2": (DType.F8_E5M2, "u8"),
    "f8_e4m3fnuz": (DType.F8_E4M3FNUZ, "u8"),
    "f8_e5m2fnuz": (DType.F8_E5M2FNUZ, "u8"),
    "f8_e8m0": (DType.F8_E8M0, "u8"),
    "f4_e2m1": (DType.F4, "u8"),
    "complex64": (DType.C64, "f32"),
    "complex128": (DType.C128, "f64"),
}

# Every `dtype` of generations 0.1 to 1.2.
GENERATION_1_DTYPES = {
    **NUMERIC,
    **{dtype.numpy_name: dtype for dtype in NUMERIC.values()},
    **{name: DType(name) for name in ("bool", "f8_e4m3", "f8_e5m2", "complex64", "complex128")},
}


def is_valid_name(name: object) -> bool:
    """Whether generation 2 allows this as the name of an object, a part or an attribute."""
    return isinstance(name, str) and "\0" not in name and 0 < len(name.encode(errors="replace")) <= LONGEST_NAME


def stray_bools(data: memoryview) -> int:
    """Count the bytes that are neither 0 nor 1."""
    return len(bytes(data).translate(None, b"\0\1"))


class _Rule(RunningCheck):
    """A rule has no parameters, so its class is the `Check`."""

    @classmethod
    def start(cls) -> Self:
        return cls()


class BoolRule(_Rule):
    """Every BOOL byte is 0 or 1."""

    _strays = 0

    def measure(self, piece: memoryview) -> int:
        return stray_bools(piece)

    def absorb(self, piece: memoryview, measured: int) -> None:
        self._strays += measured

    def finish(self) -> None:
        if self._strays:
            raise DamagedError(f"{self._strays:,} of its BOOL values are neither 0 nor 1")


class SpareNibbleRule(_Rule):
    """An odd number of F4 values leaves the upper half of the last byte zero."""

    _last = 0

    def absorb(self, piece: memoryview, measured: int) -> None:
        self._last = piece[-1] if piece else self._last

    def finish(self) -> None:
        if self._last >> 4:
            raise DamagedError("the unused half of its last F4 byte is not zero")
