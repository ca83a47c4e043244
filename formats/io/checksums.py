"""Checks on a storage's bytes, fed piece by piece.

A check takes each piece in two steps. `measure` may run on any thread and in any order, and `absorb` must run in the
order of the pieces. CRC-32 does nearly all its work in `measure`, because the CRCs of pieces can be combined. The other
algorithms do all their work in `absorb`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from zlib_ng import zlib_ng

from weightcast.formats.common.errors import DamagedError


class RunningCheck(ABC):
    """The state of one check while a storage is being read."""

    def measure(self, piece: memoryview) -> int:
        """Do the work on a piece that needs no order. The result is passed to `absorb`."""
        return 0

    @abstractmethod
    def absorb(self, piece: memoryview, measured: int) -> None:
        """Take the next piece, with what `measure` returned for it."""

    @abstractmethod
    def finish(self) -> None:
        """Raise if the bytes were wrong."""


class Check(Protocol):
    """A condition that a storage's bytes must meet, such as a checksum. Each read starts a new RunningCheck."""

    def start(self) -> RunningCheck: ...


class Checksum(NamedTuple):
    """The checksum that a file records for some bytes. `algorithm` is "crc32", "crc32c", "xxh3" or "sha256"."""

    algorithm: str
    expected: int

    def start(self) -> RunningCheck:
        return _ALGORITHMS[self.algorithm](self)

    def verify(self, data: bytes) -> None:
        running, piece = self.start(), memoryview(data)
        running.absorb(piece, running.measure(piece))
        running.finish()


class _RunningChecksum(RunningCheck):
    """Computes `value` from the pieces, and compares it with the recorded checksum at the end."""

    label: str
    digits: int
    value = 0

    def __init__(self, checksum: Checksum) -> None:
        self._expected = checksum.expected

    def finish(self) -> None:
        if self.value != self._expected:
            found, expected = (f"{value:0{self.digits}x}" for value in (self.value, self._expected))
            raise DamagedError(f"{self.label} checksum mismatch: found {found}, expected {expected}")


class _Crc32(_RunningChecksum):
    """The CRC-32 of zip records."""

    label, digits = "CRC-32", 8

    def measure(self, piece: memoryview) -> int:
        return zlib_ng.crc32(piece)

    def absorb(self, piece: memoryview, measured: int) -> None:
        self.value = zlib_ng.crc32_combine(self.value, measured, len(piece)) if self.value else measured


class _Crc32c(_RunningChecksum):
    """The CRC-32C of zTensor's older generations."""

    label, digits = "CRC-32C", 8

    def absorb(self, piece: memoryview, measured: int) -> None:
        import google_crc32c

        self.value = google_crc32c.extend(self.value, piece)


class _Hash(_RunningChecksum):
    """A checksum whose library offers `update` and `digest`, as hashlib does."""

    def __init__(self, checksum: Checksum) -> None:
        super().__init__(checksum)
        self._state = self._new_state()

    @abstractmethod
    def _new_state(self) -> Any: ...

    def absorb(self, piece: memoryview, measured: int) -> None:
        self._state.update(piece)

    def finish(self) -> None:
        self.value = int.from_bytes(self._state.digest())
        super().finish()


class _Xxh3(_Hash):
    """The 64-bit XXH3 of zTensor generation 2."""

    label, digits = "XXH3", 16

    def _new_state(self) -> Any:
        import xxhash

        return xxhash.xxh3_64()


class _Sha256(_Hash):
    """SHA-256, which any zTensor generation may use."""

    label, digits = "SHA-256", 64

    def _new_state(self) -> Any:
        import hashlib

        return hashlib.sha256()


_ALGORITHMS: dict[str, Callable[[Checksum], RunningCheck]] = {
    "crc32": _Crc32,
    "crc32c": _Crc32c,
    "xxh3": _Xxh3,
    "sha256": _Sha256,
}
