"""The state of one pass over some tensors: which storages it has undertaken to check, and what it has spilled.

A storage is checked once. One that a tensor covers whole is checked as it streams by; any other is owed a pass of its
own, which the pipeline runs ahead of that tensor. Only one thread at a time opens cursors.
"""

import threading
from collections.abc import Iterator

from weightcast.formats.common.errors import CancelledError
from weightcast.formats.core.cursor import Cursor, RawCursor, Work, pieces
from weightcast.formats.core.storage import CheckingCursor, Storage
from weightcast.formats.io.byte_source import ByteSource
from weightcast.formats.io.local_file import ScratchFile

DEFAULT_CHUNK_BYTES = 1 << 20
# Strided reads need far more than a chunk at a time to be efficient. All threads together get this many chunks.
_BAND_CHUNKS = 64


class ReadPass:
    def __init__(
        self,
        chunk_bytes: int = DEFAULT_CHUNK_BYTES,
        threads: int = 1,
        scratch_dir: str | None = None,
        cancel: threading.Event | None = None,
        verify: bool = True,
    ) -> None:
        self.chunk_bytes = chunk_bytes
        self.band_bytes = chunk_bytes * max(1, _BAND_CHUNKS // max(2, threads))
        self.stopped = False
        self.owed: list[tuple[Cursor, int]] = []
        self._scratch_dir = scratch_dir
        self._cancel = cancel
        self._verify = verify
        self._undertaken: set[Storage] = set()
        self._spilled: dict[Storage, int] = {}
        self._scratch: ScratchFile | None = None

    def stream(self, storage: Storage) -> Cursor:
        """For a caller that will read the whole storage once, in order."""
        if storage in self._spilled:
            return RawCursor(self.scratch, self._spilled[storage], storage.size, self.chunk_bytes)
        if storage.envelope:
            self._owe_check(storage.envelope)
        if storage.decoder:
            cursor = storage.decoder(storage, self)
        else:
            cursor = RawCursor(storage.source, storage.offset, storage.size, self.chunk_bytes)
        if not self._needs_check(storage):
            return cursor
        self._undertaken.add(storage)
        return CheckingCursor(storage, cursor)

    def locate(self, storage: Storage, *, scattered: bool) -> tuple[ByteSource, int]:
        """Where the decoded bytes can be read in any order; if `scattered`, also in many small reads."""
        if storage.decoder is None and (storage.source.reads_are_cheap or not scattered):
            self._owe_check(storage)
            return storage.source, storage.offset
        if storage not in self._spilled:
            offset = self.scratch.size
            for piece in self.read_now(self.stream(storage), storage.size):
                self.scratch.write(piece)
            self._spilled[storage] = offset
        return self.scratch, self._spilled[storage]

    def read_now(self, cursor: Cursor, size: int) -> Iterator[memoryview]:
        """Read on this thread. Each piece lasts until the next is asked for."""
        work = Work()
        for start, length in pieces(size, cursor.step):
            self.ensure_running()
            piece = work.borrow(length)
            cursor.fill(piece, start, work)
            work.commit()
            yield piece

    @property
    def scratch(self) -> ScratchFile:
        if self._scratch is None:
            self._scratch = ScratchFile(self._scratch_dir)
        return self._scratch

    def ensure_running(self) -> None:
        if self.stopped or (self._cancel is not None and self._cancel.is_set()):
            raise CancelledError("cancelled")

    def close(self) -> None:
        if self._scratch is not None:
            self._scratch.close()

    def _needs_check(self, storage: Storage) -> bool:
        return self._verify and not storage.verified and storage not in self._undertaken

    def _owe_check(self, storage: Storage) -> None:
        if self._needs_check(storage):
            self.owed.append((self.stream(storage), storage.size))
