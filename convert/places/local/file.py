"""A local file that appears whole or not at all.

On Linux the file has no name while it is written, so that not even SIGKILL leaves anything behind. Elsewhere it has a
hidden name. It is published by a hard link, which fails if another file has taken the name meanwhile. If it may
overwrite that file, it is then renamed over it.
"""

import os
from contextlib import ExitStack, suppress
from itertools import pairwise

from weightcast.formats import native
from weightcast.formats.common.errors import access_error, accessing, destination_exists
from weightcast.formats.io.byte_source import ByteSource
from weightcast.formats.io.local_file import DescriptorSource, sync, sync_folder, write_all
from weightcast.places.base import StagedFile
from weightcast.places.local import hidden_names
from weightcast.places.local.hidden_names import making_parents, missing_parents, nearest_folder
from weightcast.places.local.modes import keep_mode, status_of
from weightcast.places.local.recovery import Moves

# Smaller writes are gathered, to save system calls.
_BUFFER_BYTES = 256 << 10
# Linux caches a larger write in larger blocks of memory. Those are slow to get in a virtual machine that hands its free
# memory back to the host, where a cast then often took twice as long.
_LARGEST_WRITE = 512 << 10
# Writes end at multiples of this. Around any other end Linux would use many tiny blocks, and take a quarter longer.
_ALIGNMENT = 64 << 10
# If the file will be synced, writing to the disk starts after each step of this size, so the final sync is short.
_WRITEBACK_BYTES = 16 << 20
# The system applies the umask to this mode, as it does for any new file.
_MODE = 0o666
# A file that will replace another has this mode until it is published, and then takes that file's.
_PRIVATE_MODE = 0o600
_OWN_DESCRIPTORS = "/proc/self/fd"


class LocalStagedFile(StagedFile):
    """A file being written in its destination's folder. Messages name it by `shown_path`, if that is given."""

    def __init__(
        self, path: str, *, overwrite: bool, fsync: bool, shown_path: str | None = None, makes_parents: bool = True
    ) -> None:
        self._makes_parents = makes_parents
        self._path = shown_path or path
        self._overwrite = overwrite
        self._fsync = fsync
        self._buffer = bytearray()
        self._written_back = 0
        self._destination = os.path.join(os.getcwd(), path) if path[0] != "/" else path
        self._folder = nearest_folder(self._destination) if makes_parents else os.path.dirname(self._destination)
        self._missing_parents = missing_parents(self._destination)
        self._name = os.path.basename(path)
        self._hidden_path = os.path.join(self._folder, hidden_names.hidden_name(self._name))
        self._cleanup = ExitStack()
        with accessing("write", self._path):
            self._replaced = status_of(self._destination) if overwrite else None
            mode = _PRIVATE_MODE if self._replaced else _MODE
            descriptor = _open_unnamed(self._folder, mode)
            self._is_unnamed = descriptor is not None
            if descriptor is None:
                hidden_names.remove_abandoned(self._folder, self._name)
                self._hidden_path, descriptor = hidden_names.create_locked(self._folder, self._name, mode)
            else:
                hidden_names.mark_in_use(descriptor)
        self._descriptor = descriptor
        self._cleanup.callback(os.close, self._descriptor)
        self._cleanup.callback(hidden_names.remove, self._hidden_path)

    def expect(self, least: int, most: int) -> None:
        if least > _BUFFER_BYTES and native.enabled():
            native.kernels.reserve(self._descriptor, least)

    def write(self, data: bytes | memoryview, /) -> None:
        offset = self.size
        self.size += len(data)
        if len(self._buffer) + len(data) < _BUFFER_BYTES or (aligned := len(data) - self.size % _ALIGNMENT) <= 0:
            self._buffer += data
            return
        view, cuts = memoryview(data), range(_LARGEST_WRITE - offset % _LARGEST_WRITE, aligned, _LARGEST_WRITE)
        try:
            for start, stop in pairwise((0, *cuts, aligned)):
                self._flush(view[start:stop])
        except OSError as error:
            raise access_error(error, "write", self._path) from error
        self._buffer += view[aligned:]
        if self._fsync and self.size - self._written_back >= _WRITEBACK_BYTES and native.enabled():
            native.kernels.start_writeback(self._descriptor, self._written_back, self.size - self._written_back)
            self._written_back = self.size

    def reread(self) -> ByteSource:
        with accessing("write", self._path):
            self._complete()
            # Dropping the synced pages from the cache makes the reader see what the disk really holds.
            if hasattr(os, "posix_fadvise") and self._fsync:
                os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            return DescriptorSource(os.dup(self._descriptor), self._path, self.size)

    def publish(self) -> None:
        with accessing("write", self._path):
            self._keep_mode()
            self._complete()
            with ExitStack() as parents:
                made = parents.enter_context(making_parents(self._destination)) if self._makes_parents else []
                self._take_name()
            self._cleanup.close()
            if self._fsync:
                sync_parents(self._destination, *made)

    def publish_with_companion(self, name: str, data: bytes | None) -> None:
        companion = os.path.join(os.path.dirname(self._destination), name)

        def gather(folder: str) -> None:
            os.mkdir(folder)
            self._link(os.path.join(folder, self._name))
            self._cleanup.close()
            if data is not None:
                path = os.path.join(folder, name)
                with LocalStagedFile(path, overwrite=False, fsync=self._fsync, shown_path=companion) as staged:
                    staged.write(data)
                    staged.publish()

        with accessing("write", self._path):
            if not self._overwrite and os.path.lexists(self._destination):
                raise destination_exists(self._path)
            self._keep_mode()
            self._complete()
            replaced = [self._destination, companion] if self._overwrite else [companion]
            old = [os.path.basename(path) for path in replaced if os.path.lexists(path)]
            names = [self._name] if data is None else [self._name, name]
            Moves(self._destination).replace(old, names, gather, fsync=self._fsync)
            if self._fsync:
                sync_parents(*self._missing_parents)

    def discard(self) -> None:
        # Closing can fail on a network disk, which is of no matter to a file that is thrown away.
        with suppress(OSError):
            self._cleanup.close()

    def _keep_mode(self) -> None:
        if self._overwrite and (replaced := status_of(self._destination) or self._replaced):
            keep_mode(self._descriptor, replaced)

    def _take_name(self) -> None:
        try:
            self._link(self._destination)
        except FileExistsError:
            if not self._overwrite:
                raise destination_exists(self._path) from None
            if self._is_unnamed:
                hidden_names.remove_abandoned(self._folder, self._name)
                self._link(self._hidden_path)
            os.replace(self._hidden_path, self._destination)

    def _flush(self, more: bytes | memoryview = b"") -> None:
        write_all(self._descriptor, self._buffer, more)
        self._buffer = bytearray()

    def _complete(self) -> None:
        self._flush()
        # `expect` may have reserved more room than was used.
        if os.fstat(self._descriptor).st_size != self.size:
            os.ftruncate(self._descriptor, self.size)
        if self._fsync:
            sync(self._descriptor)

    def _link(self, destination: str) -> None:
        if self._is_unnamed:
            # The entry in /proc is a symbolic link, which `os.link` follows only if it is given `src_dir_fd`.
            # Any descriptor will do, because the path is absolute.
            os.link(f"{_OWN_DESCRIPTORS}/{self._descriptor}", destination, src_dir_fd=self._descriptor)
            return
        try:
            os.link(self._hidden_path, destination)
        except OSError:
            # The file system may have no hard links. A rename works there, but would replace a file that another
            # process creates between this test and the rename.
            if os.path.lexists(destination):
                raise FileExistsError from None
            os.rename(self._hidden_path, destination)


def _open_unnamed(folder: str, mode: int) -> int | None:
    """Create a file with no name on the folder's disk, or return None where the system cannot."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OWN_DESCRIPTORS):
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
    return None


def sync_parents(*paths: str) -> None:
    """Make the names of these new files or folders last."""
    for path in paths:
        sync_folder(os.path.dirname(path))
