"""A storage is a range of a file with its encoding and its checks. Any number of tensors may view one."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from weightcast.formats.common.errors import Error
from weightcast.formats.core.cursor import Cursor, Work
from weightcast.formats.io.byte_source import ByteSource
from weightcast.formats.io.checksums import Check, Checksum

if TYPE_CHECKING:
    from weightcast.formats.core.read_pass import ReadPass

# Opens the decoded bytes of a storage, which are then asked for once, in order.
Decoder = Callable[["Storage", "ReadPass"], Cursor]


class Storage:
    __slots__ = ("_offset", "checks", "decoder", "envelope", "label", "size", "source", "stored_size", "verified")

    def __init__(
        self,
        source: ByteSource,
        offset: int | Callable[[], int],
        size: int,
        *,
        checks: tuple[Check, ...] = (),
        decoder: Decoder | None = None,
        stored_size: int | None = None,
        envelope: "Storage | None" = None,
        label: str = "",
    ) -> None:
        """`size` and `checks` are about the decoded bytes. An `envelope` carries checks on the stored ones.

        `offset` may be a function, where finding it costs a read.
        """
        self.source = source
        self._offset = offset
        self.size = size
        self.stored_size = size if stored_size is None else stored_size
        self.checks = checks
        self.decoder = decoder
        self.envelope = envelope
        self.label = label
        self.verified = not checks and decoder is None

    @property
    def offset(self) -> int:
        offset = self._offset
        if not isinstance(offset, int):
            offset = self._offset = offset()
        return offset

    @property
    def checksum(self) -> str | None:
        """The algorithm of the checksum that covers this storage, if one does."""
        for check in self.checks:
            if isinstance(check, Checksum):
                return check.algorithm
        return self.envelope.checksum if self.envelope else None


class CheckingCursor(Cursor):
    """Checks a storage while its bytes pass by, all of them and in order."""

    def __init__(self, storage: Storage, inner: Cursor) -> None:
        self._storage = storage
        self._inner = inner
        self._running = [check.start() for check in storage.checks]
        self.step = inner.step

    def fill(self, out: memoryview, start: int, work: Work) -> None:
        try:
            self._inner.fill(out, start, work)
        except Error as error:
            raise error.at(path=self._storage.source.path) from None
        for check in self._running:
            work.defer(check.absorb, out, check.measure(out))
        if start + len(out) == self._storage.size:
            work.defer(self._finish)

    def _finish(self) -> None:
        try:
            for check in self._running:
                check.finish()
        except Error as error:
            raise error.at(path=self._storage.source.path) from None
        self._storage.verified = True
