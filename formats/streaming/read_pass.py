"""The state of one pass over some tensors, which every node is given when it is opened.

Each storage is checked once. A storage that a tensor covers whole is checked as it streams by. So is a flat
buffer, part by part. Any other gets a preliminary read of its own, which the pipeline runs ahead of that tensor. Only
one thread at a time opens cursors, so nothing here needs a lock.

A cursor may wait for a promised result only if the pieces that make it are handed to workers before its own. That holds
for the promises of earlier tensors and of preliminary reads. A spill is read at once, so it waits only for its own.
"""

import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from functools import partial

from weightcast.formats.common.errors import CancelledError
from weightcast.formats.io.byte_source import ByteSource
from weightcast.formats.io.local_file import ScratchFile
from weightcast.formats.streaming.cursor import Cursor, FunctionCursor, RawCursor, Work, pieces
from weightcast.formats.streaming.findings import Findings, Tally
from weightcast.formats.streaming.rooms import Promise, Room, RoomPool
from weightcast.formats.streaming.storage import CheckingCursor, PartChecks, Storage, can_check_in_parts


class Scratch:
    """A scratch file that is made when it is first needed, and a record of what lies where in it."""

    def __init__(self, folder: str | None = None) -> None:
        self._folder = folder
        self._file: ScratchFile | None = None
        # Where the bytes of each spilled storage or node begin.
        self.offsets: dict[Hashable, int] = {}
        # The findings of those nodes of earlier passes that a later one may need.
        self.tallies: dict[Hashable, Tally] = {}
        # The nodes whose first slice, which gets their findings, an earlier run has written.
        self.sliced_elsewhere: Set[Hashable] = frozenset()
        # For each spilled or promised result, the tallies of the nodes that were read for it, and whether in slices.
        self.tallies_below: dict[Hashable, list[tuple[Tally, bool]]] = {}
        self.promises: dict[Hashable, Promise] = {}
        # Parts may wait for the end of a file, and measured inputs only until their parts are made.
        self.parts = RoomPool(folder, reuses_files=False)
        self.measured_inputs = RoomPool(folder, reuses_files=True)
        # For each computation with several parts, a bit for each part that has been streamed or promised.
        self.parts_begun: dict[Hashable, int] = {}
        # For each storage, about how many bytes have been read in vain for views of a few of its columns.
        self.wasted: dict[Storage, int] = {}
        # The storages that lie here transposed for such views, each with the size of an item and of a row.
        self.transposed: dict[Storage, tuple[int, int]] = {}
        # The checks of the storages that are being read part by part.
        self.part_checks: dict[Storage, PartChecks] = {}
        # The storages that later passes with this scratch will read. Their checks may be left for those to complete.
        self.needed_later: Callable[[], Iterable[Storage]] = tuple

    def open_file(self) -> ScratchFile:
        if self._file is None:
            self._file = ScratchFile(self._folder)
        return self._file

    def release_unless_needed(self, storages: Iterable[Storage]) -> None:
        """Give the disk space back, unless one of these storages, which are still to be read, lies in it."""
        self.measured_inputs.close_empty_volumes()
        if self._file is not None and not any(each in self.offsets or each in self.transposed for each in storages):
            self._close_file()

    def close(self) -> None:
        self._close_file()
        self.parts.close()
        self.measured_inputs.close()

    def _close_file(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None
        self.offsets.clear()
        self.transposed.clear()


DEFAULT_CHUNK_BYTES = 1 << 20
# Strided reads need far more than a chunk at a time to be efficient. All threads together get this many chunks.
_BAND_CHUNKS = 64
# Stands for a tensor's name while a result is opened that other tensors will use too.
_ANY_TENSOR = "\0any tensor"

# Is shown each piece of a file that streams by, with its offset, at that piece's commit.
Follower = Callable[[int, memoryview], None]


class ReadPass:
    """Opens storages for the nodes, and keeps track of the checks that it has begun."""

    def __init__(
        self,
        chunk_bytes: int = DEFAULT_CHUNK_BYTES,
        threads: int = 1,
        scratch: Scratch | None = None,
        cancel: threading.Event | None = None,
        verify: bool = True,
    ) -> None:
        self.chunk_bytes = chunk_bytes
        self.threads = threads
        # A node lowers this as it is opened, if further threads would mostly cost memory.
        self.useful_threads = threads
        # The most that one worker should hold for a node that needs more than a chunk.
        self.band_bytes = chunk_bytes * max(1, _BAND_CHUNKS // max(2, threads))
        self.scratch = scratch or Scratch()
        # These are complete only after `finish`.
        self.findings = Findings()
        self.stopped = False
        # The tensor whose nodes are being opened, under which their findings are recorded.
        self.tensor_name = ""
        # Gives the follower of a file that has one, such as a sum of the whole file.
        self.follow: Callable[[ByteSource], Follower | None] | None = None
        # Raises if the caller has any other reason to stop, such as a fault in a pass beside this one.
        self.ensure_wanted: Callable[[], None] = lambda: None
        self._cancel = cancel
        self._verify = verify
        self._checking: set[Storage] = set()
        # Each time that a tensor opens a node: its name, the node's tally, and whether it takes only a slice.
        self._tallies: list[tuple[str, Tally, bool]] = []
        # The findings of the nodes that this pass was the first to open, and the keys of the results that it has kept.
        self._new_tallies: dict[Hashable, Tally] = {}
        self._kept: list[Hashable] = []
        self._preliminary: list[tuple[Cursor, int, int]] = []
        # The promises of the tensor that is being opened, and the mark of those that its cursors may wait for.
        self._new_promises: list[Promise] = []
        self._scope = object()

    def claim_findings(self, node: Hashable) -> Tally | None:
        """Give the current tensor this node's findings.

        Only the first caller for a node gets its tally, and must then add the findings of all of the node's bytes.
        """
        new = Tally()
        if self.scratch.sliced_elsewhere and node in self.scratch.sliced_elsewhere:
            new.is_first_slice(_ANY_TENSOR)
        earlier = self.scratch.tallies.get(node) if self.scratch.tallies else None
        tally = earlier or self._new_tallies.setdefault(node, new)
        self._tallies.append((self.tensor_name, tally, False))
        return tally if tally is new else None

    def open_to_keep(self, key: Hashable, start: Callable[[], Cursor]) -> Cursor:
        """Open a cursor whose result will be kept under `key`, and remember which nodes with findings it reads."""
        return self._open_for_all((key,), start)

    def _open_for_all(self, keys: Collection[Hashable], start: Callable[[], Cursor]) -> Cursor:
        earlier, name, self.tensor_name = len(self._tallies), self.tensor_name, _ANY_TENSOR
        try:
            cursor = start()
        finally:
            self.tensor_name = name
        below = list({each[1:]: None for each in self._tallies[earlier:] if each[0] == _ANY_TENSOR})
        self._tallies[earlier:] = [(name, *each) for each in below]
        for key in keys:
            self.scratch.tallies_below[key] = below
        self._kept += keys
        return cursor

    def open_to_promise(self, promises: Mapping[Hashable, Promise], start: Callable[[], Cursor]) -> Cursor:
        """Open a cursor that fulfils these promises as it is read. Later tensors find them under their keys."""
        cursor = self._open_for_all(promises, start)
        self.scratch.promises |= promises
        self._new_promises += promises.values()
        return cursor

    def allow_waiting_for(self, promises: Iterable[Promise]) -> None:
        """Call this once the cursor that fulfils them is sure to be read before any that is opened from now on."""
        for promise in promises:
            promise.scope = self._scope

    def find_promise(self, key: Hashable) -> Promise | None:
        """A result that is there or may be waited for. The current tensor gets the findings behind it."""
        promise = self.scratch.promises.get(key)
        if promise is None or not (promise.is_fulfilled or promise.scope is self._scope):
            return None
        self.reuse(key)
        return promise

    def take(self, key: Hashable) -> Cursor | None:
        """Open a result in scratch, for a caller that will read all of it once. It is then forgotten."""
        if not isinstance(room := self.find_promise(key), Room):
            return None
        del self.scratch.promises[key], self.scratch.tallies_below[key]
        return room.open(self)

    def reuse(self, key: Hashable) -> None:
        """Give the current tensor the findings behind a kept result, as if it had computed that itself."""
        self._tallies += [(self.tensor_name, *each) for each in self.scratch.tallies_below[key]]

    @contextmanager
    def slicing(self) -> Iterator[None]:
        """Only a slice is taken of the nodes that are opened within. Their findings go to the first such slice."""
        earlier = len(self._tallies)
        yield
        self._tallies[earlier:] = [(name, tally, True) for name, tally, _ in self._tallies[earlier:]]

    def stream(self, storage: Storage) -> Cursor:
        """Open a storage for a caller that will read all of it once, in order."""
        if storage in self.scratch.offsets:
            return RawCursor(self.scratch.open_file(), self.scratch.offsets[storage], storage.size, self.chunk_bytes)
        if storage.envelope:
            self._check_first(storage.envelope)
        offset = storage.find_offset()
        if storage.decoder:
            cursor = storage.decoder(storage, self)
        else:
            cursor = RawCursor(storage.source, offset, storage.size, self.chunk_bytes)
            if self.follow and (follower := self.follow(storage.source)):
                cursor = FunctionCursor(partial(_fill_followed, cursor, offset, follower), cursor.step)
        if not self._needs_check(storage):
            return cursor
        return CheckingCursor(storage, cursor, self._checking)

    def stream_part(self, storage: Storage, start: int, size: int) -> Cursor:
        """Open a range of a storage for a caller that will read all of that range once, in order."""
        if not (self._needs_check(storage) and can_check_in_parts(storage)):
            source, offset = self.locate(storage, scattered=False)
            return RawCursor(source, offset + start, size, self.chunk_bytes)
        if storage not in self.scratch.part_checks:
            self.scratch.part_checks[storage] = PartChecks(storage)
        return self.scratch.part_checks[storage].open(start, size, self.chunk_bytes)

    def stream_to_check(self, storage: Storage) -> Cursor | None:
        """As `stream`, but only for a plain local storage whose check would otherwise take a read of its own.

        The caller may commit the pieces outside the pipeline's turns, which would not do for a file's follower.
        """
        is_plain = storage.decoder is None and storage.source.reads_are_cheap
        is_followed = self.follow and self.follow(storage.source)
        return self.stream(storage) if is_plain and not is_followed and self._needs_check(storage) else None

    def complete_part_checks(self) -> None:
        """After the last tensor, have the rest of each partly read storage read, unless a later pass will go on."""
        begun = self.scratch.part_checks
        for storage in [storage for storage in begun if not self._needs_check(storage)]:
            del begun[storage]
        needed_later = set(self.scratch.needed_later()) if begun else set()
        for storage in [storage for storage in begun if storage not in needed_later]:
            checks = begun.pop(storage)
            self._checking.add(storage)
            for start, size in checks.unopened():
                self.read_first(checks.open(start, size, self.chunk_bytes), size)

    def locate(self, storage: Storage, *, scattered: bool) -> tuple[ByteSource, int]:
        """Say where the decoded bytes can be read in any order, and if `scattered`, also in many small reads."""
        if storage.decoder is None and (storage.source.reads_are_cheap or not scattered):
            if storage.envelope:
                self._check_first(storage.envelope)
            self._check_first(storage)
            return storage.source, storage.find_offset()
        return self.spill(storage, lambda: self.stream(storage), storage.size)

    def spill(self, key: Hashable, start: Callable[[], Cursor], size: int, cut: int = 1) -> tuple[ByteSource, int]:
        """Copy a cursor's bytes to the scratch file, unless those of `key` are there already. Say where they lie."""
        file = self.scratch.open_file()
        if key in self.scratch.offsets:
            self.reuse(key)
        else:
            with self._own_scope():
                # Opening the cursor may itself spill something, so the offset is taken afterwards.
                cursor = self.open_to_keep(key, start)
                offset = file.size
                for piece in self.read_now(cursor, size, cut):
                    file.write(piece)
            self.scratch.offsets[key] = offset
        return file, self.scratch.offsets[key]

    @contextmanager
    def _own_scope(self) -> Iterator[None]:
        """Set aside the reads and promises so far, which may depend on pieces that no worker has yet."""
        preliminary, promises, scope = self._preliminary, self._new_promises, self._scope
        self._preliminary, self._new_promises, self._scope = [], [], object()
        try:
            yield
        finally:
            self._preliminary, self._new_promises, self._scope = preliminary + self._preliminary, promises, scope

    def read_first(self, cursor: Cursor, size: int, cut: int = 1) -> None:
        """Have a cursor read through for what it does on the way, ahead of the tensor that is being opened."""
        self._preliminary.append((cursor, size, cut))

    def take_preliminary_reads(self) -> list[tuple[Cursor, int, int]]:
        """Each cursor with its size and cut. The caller must read them all, and then the cursor that it opened."""
        if self._new_promises:
            self.allow_waiting_for(self._new_promises)
            self._new_promises = []
        reads = self._preliminary
        if reads:
            self._preliminary = []
        return reads

    def read_now(self, cursor: Cursor, size: int, cut: int = 1) -> Iterator[memoryview]:
        """Read on this thread. Each piece lasts until the next is asked for."""
        # The cursor may wait for the result of a preliminary read, which nobody else would run meanwhile.
        for preliminary in self.take_preliminary_reads():
            for _ in self.read_now(*preliminary):
                pass
        work = Work()
        for start, length in pieces(size, cursor.step, cut):
            self.ensure_running()
            piece = work.borrow(length)
            cursor.fill(piece, start, work)
            work.commit()
            yield piece

    def ensure_running(self) -> None:
        if self.stopped or (self._cancel is not None and self._cancel.is_set()):
            raise CancelledError("cancelled")
        self.ensure_wanted()

    def finish(self) -> None:
        """Add up the findings. Assert that every check that was begun has passed, since reports count on that."""
        credits = (
            (name, tally)
            for name, tally, is_slice in self._tallies
            if tally.totals and (not is_slice or tally.is_first_slice(name))
        )
        for name, tally in dict.fromkeys(credits):
            for finding in (tally.totals or {}).values():
                self.findings.add(name, finding)
        self._pass_on_tallies()
        if unfinished := sum(not storage.verified for storage in self._checking):
            raise AssertionError(f"A node opened storages in order but did not read {unfinished} of them to the end.")

    def _pass_on_tallies(self) -> None:
        """A later pass can find the findings again, unless it takes another slice of the node, or a kept result."""
        needed = {tally for _, tally, is_slice in self._tallies if is_slice}
        needed.update(tally for key in self._kept for tally, _ in self.scratch.tallies_below.get(key, ()))
        if needed:
            self.scratch.tallies |= {node: tally for node, tally in self._new_tallies.items() if tally in needed}

    def _needs_check(self, storage: Storage) -> bool:
        # In this order, because a worker marks a storage as verified before it takes it out of the set.
        return self._verify and storage not in self._checking and not storage.verified

    def _check_first(self, storage: Storage) -> None:
        if self._needs_check(storage):
            self.read_first(self.stream(storage), storage.size)


def _fill_followed(inner: Cursor, offset: int, follower: Follower, out: memoryview, start: int, work: Work) -> None:
    inner.fill(out, start, work)
    work.defer(follower, offset + start, out)
