"""Results that one tensor's workers make on their way, and that a later tensor takes instead of computing them again.

A result is promised when its maker is opened, so a taker may be opened, and wait, while workers are still writing it.
Large results lie in scratch files. Each is taken once, and its room is then given back.
"""

import threading
from collections.abc import Iterator

from weightcast.formats.common.errors import Error
from weightcast.formats.io.local_file import ScratchFile, descriptor_limit
from weightcast.formats.io.scratch_folder import free_bytes, is_in_memory
from weightcast.formats.streaming.cursor import POLL_SECONDS, Cursor, FunctionCursor, RunningPass, Work

# A pool holds no more than this, which is more than a usual shard, and leaves at least half of the free disk space.
_MOST_BYTES = 8 << 30
# It holds only this much if no folder was named, and the default one is in memory.
_MOST_BYTES_WITHOUT_DISK = 32 << 20
# Disk space is given back a volume at a time. Volumes grow with the pool, so that they take few descriptors.
_SMALLEST_VOLUME = 8 << 20
_VOLUME_SHARE = 1 / 2
_USUAL_VOLUMES = 16
# A pool takes at most one in so many of the process's descriptors. Its last volume then grows instead.
_SHARE_OF_DESCRIPTORS = 16
# The system lets only one thread at a time write to a file, so a volume is striped over several.
_MOST_FILES = 4
_STRIPE_BYTES = 1 << 20
# For a tiny result, a write and a read of a file would cost more than making it. A pool holds some in memory instead.
_LARGEST_IN_MEMORY = 4 << 10
_MOST_IN_MEMORY = 1 << 20


class Promise:
    """A result that workers are making."""

    __slots__ = ("_latch", "is_fulfilled", "scope")

    def __init__(self) -> None:
        self.is_fulfilled = False
        # `ReadPass` sets this, to tell which cursors may wait for the result.
        self.scope: object = None
        # A plain lock takes a 20th of an event's memory, and there is one for each matrix of a shard.
        self._latch = threading.Lock()
        self._latch.acquire()

    def fulfil(self) -> None:
        self.is_fulfilled = True
        self._latch.release()

    def wait(self, read_pass: RunningPass) -> None:
        # If a worker that should make the result has failed, it never comes.
        while not self.is_fulfilled:
            read_pass.ensure_running()
            if self._latch.acquire(timeout=POLL_SECONDS):
                self._latch.release()


class _Volume:
    """Some scratch files that serve as one."""

    def __init__(self, folder: str | None, file_count: int) -> None:
        self.files = [ScratchFile(folder) for _ in range(file_count)]
        self.used = 0
        self.rooms = 0

    def write_at(self, data: memoryview, offset: int) -> None:
        for file, part, start in self._stripes(data, offset):
            file.write_at(part, start)

    def read_into(self, out: memoryview, offset: int) -> None:
        for file, part, start in self._stripes(out, offset):
            file.read_into(part, start)

    def _stripes(self, data: memoryview, offset: int) -> Iterator[tuple[ScratchFile, memoryview, int]]:
        """Each part of `data`, with its file and its offset there."""
        while data:
            stripe, within = divmod(offset, _STRIPE_BYTES)
            row, number = divmod(stripe, len(self.files))
            length = _STRIPE_BYTES - within
            yield self.files[number], data[:length], row * _STRIPE_BYTES + within
            data, offset = data[length:], offset + length

    def close(self) -> None:
        for file in self.files:
            file.close()


class _Buffer(bytearray):
    """Serves as the volume of one tiny room."""

    __slots__ = ()

    def write_at(self, data: memoryview, offset: int) -> None:
        self[offset : offset + len(data)] = data

    def read_into(self, out: memoryview, offset: int) -> None:
        out[:] = self[offset : offset + len(out)]


class RoomPool:
    """Gives out rooms in scratch files. Results that are taken at about the same time should share a pool."""

    def __init__(self, folder: str | None, *, reuses_files: bool) -> None:
        """Writing over an emptied file is quicker than making one, but its disk space stays taken."""
        self._folder = folder
        self._reuses_files = reuses_files
        self._volumes: list[_Volume] = []
        self._filling: _Volume | None = None
        self._held = self._in_memory = 0
        self._most = _MOST_BYTES
        self.lock = threading.Lock()

    def reserve(self, size: int, threads: int) -> "Room | None":
        """None means that there is no room, and the result must be computed again."""
        with self.lock:
            if size <= _LARGEST_IN_MEMORY and self._in_memory + size <= _MOST_IN_MEMORY:
                self._in_memory += size
                return Room(self, _Buffer(size), 0, size)
            volume = self._filling
            if volume is None or volume.used >= max(_SMALLEST_VOLUME, self._held * _VOLUME_SHARE):
                volume = self._filling = self._next_volume(threads)
            if volume is None or self._held + size > self._most:
                return None
            room = Room(self, volume, volume.used, size)
            volume.used += size
            volume.rooms += 1
            self._held += size
            return room

    def _next_volume(self, threads: int) -> _Volume | None:
        volume = next((each for each in self._volumes if not each.rooms), None)
        descriptors = descriptor_limit() // _SHARE_OF_DESCRIPTORS
        file_count = max(1, min(threads, _MOST_FILES, descriptors // _USUAL_VOLUMES))
        if volume is None and (len(self._volumes) + 1) * file_count > descriptors:
            return self._filling
        try:
            if volume is None:
                self._volumes.append(volume := _Volume(self._folder, file_count))
            free = free_bytes(folder := volume.files[0].path)
        except (Error, OSError):
            return None
        has_disk = self._folder is not None or not is_in_memory(folder)
        self._most = min(_MOST_BYTES if has_disk else _MOST_BYTES_WITHOUT_DISK, (self._held + free) // 2)
        return volume

    def give_back(self, volume: _Volume | _Buffer, size: int) -> None:
        with self.lock:
            if isinstance(volume, _Buffer):
                self._in_memory -= size
                return
            self._held -= size
            volume.rooms -= 1
            if volume.rooms:
                return
            used, volume.used = volume.used, 0
            if self._reuses_files or (volume is self._filling and used < _SMALLEST_VOLUME):
                return
            self._forget(volume)
        volume.close()

    def close_empty_volumes(self) -> None:
        """Call this between passes, since a later file of the output may need the space."""
        for volume in [each for each in self._volumes if not each.rooms]:
            self._forget(volume)
            volume.close()

    def _forget(self, volume: _Volume) -> None:
        self._volumes.remove(volume)
        if volume is self._filling:
            self._filling = None

    def close(self) -> None:
        for volume in self._volumes:
            volume.close()


class Room(Promise):
    """Each of its bytes is written once and then read once, by any workers and in any order."""

    __slots__ = ("_offset", "_pool", "_size", "_unread", "_unwritten", "_volume")

    def __init__(self, pool: RoomPool, volume: _Volume | _Buffer, offset: int, size: int) -> None:
        super().__init__()
        self._pool = pool
        self._volume = volume
        self._offset = offset
        self._size = self._unwritten = self._unread = size

    def write(self, data: memoryview, start: int) -> None:
        self._volume.write_at(data, self._offset + start)
        with self._pool.lock:
            self._unwritten -= len(data)
            if not self._unwritten and not self.is_fulfilled:
                self.fulfil()

    def open(self, read_pass: RunningPass) -> Cursor:
        def fill(out: memoryview, start: int, work: Work) -> None:
            self.wait(read_pass)
            self._volume.read_into(out, self._offset + start)
            with self._pool.lock:
                self._unread -= len(out)
                is_last = bool(out) and not self._unread
            if is_last:
                self._pool.give_back(self._volume, self._size)

        return FunctionCursor(fill, read_pass.chunk_bytes)
