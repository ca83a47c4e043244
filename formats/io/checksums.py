"""Checks on a storage's bytes, fed piece by piece.

A check has a part that any thread may do on any piece, `measure`, and one that must be done in order, `absorb`.
CRC-32 does nearly all its work in the first, because CRCs can be combined; hashes do all theirs in the second.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from zlib_ng import zlib_ng

from weightcast.formats.common.errors import DamagedError


class RunningCheck(ABC):
    def measure(self, piece: memoryview) -> int:
        return 0

    @abstractmethod
    def absorb(self, piece: memoryview, measured: int) -> None: ...

    @abstractmethod
    def finish(self) -> None:
        """Raise if the bytes were wrong."""


class Check(Protocol):
    def start(self) -> RunningCheck: ...


class Checksum(NamedTuple):
    algorithm: str
    expected: int

    def start(self) -> RunningCheck:
        return _ALGORITHMS[self.algorithm](self)

    def verify(self, data: bytes) -> None:
        running, piece = self.start(), memoryview(data)
        running.absorb(piece, running.measure(piece))
        running.finish()


class _Sum(RunningCheck):
    label: str
    digits: int
    value = 0

    def __init__(self, checksum: Checksum) -> None:
        self._expected = checksum.expected

    def finish(self) -> None:
        if self.value != self._expected:
            found, expected = (f"{value:0{self.digits}x}" for value in (self.value, self._expected))
            raise DamagedError(f"{self.label} checksum mismatch: found {found}, expected {expected}")


class _Crc32(_Sum):
    label, digits = "CRC-32", 8

    def measure(self, piece: memoryview) -> int:
        return zlib_ng.crc32(piece)

    def absorb(self, piece: memoryview, measured: int) -> None:
        self.value = zlib_ng.crc32_combine(self.value, measured, len(piece)) if self.value else measured


class _Crc32c(_Sum):
    label, digits = "CRC-32C", 8

    def absorb(self, piece: memoryview, measured: int) -> None:
        import google_crc32c

        self.value = google_crc32c.extend(self.value, piece)


class _Hash(_Sum):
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
    label, digits = "XXH3", 16

    def _new_state(self) -> Any:
        import xxhash

        return xxhash.xxh3_64()


class _Sha256(_Hash):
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
