"""Generation 2's rules about values, checked in the same pass as the digests."""

from typing import NamedTuple

from weightcast.formats.common.errors import DamagedError
from weightcast.formats.io.checksums import RunningCheck


class BoolRule(NamedTuple):
    """The rule that every BOOL byte is 0 or 1."""

    name: str = "bool"

    def start(self) -> RunningCheck:
        return _BoolCheck()


class SpareNibbleRule(NamedTuple):
    """The rule that an odd number of F4 values leaves the upper half of the last byte zero."""

    name: str = "spare nibble"

    def start(self) -> RunningCheck:
        return _SpareNibbleCheck()


def stray_bools(data: memoryview) -> int:
    """Count the bytes that are neither 0 nor 1."""
    return len(bytes(data).translate(None, b"\0\1"))


class _BoolCheck(RunningCheck):
    """Applies BoolRule to one storage as it is read."""

    _strays = 0

    def measure(self, piece: memoryview) -> int:
        return stray_bools(piece)

    def absorb(self, piece: memoryview, measured: int) -> None:
        self._strays += measured

    def finish(self) -> None:
        if self._strays:
            raise DamagedError(f"{self._strays:,} of its BOOL values are neither 0 nor 1")


class _SpareNibbleCheck(RunningCheck):
    """Applies SpareNibbleRule to one storage as it is read."""

    _last = 0

    def absorb(self, piece: memoryview, measured: int) -> None:
        self._last = piece[-1] if piece else self._last

    def finish(self) -> None:
        if self._last >> 4:
            raise DamagedError("the unused half of its last F4 byte is not zero")
