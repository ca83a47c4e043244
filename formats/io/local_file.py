"""Local files as byte sources.

Data is read with pread into reused buffers. A mapping would count toward resident memory and would turn a file that
shrinks into SIGBUS, so only `read_tensor` uses one.
"""

import errno
import fcntl
import os
import resource
import stat
import sys
import weakref
from collections.abc import Callable
from typing import TypeVar

from weightcast.formats import native
from weightcast.formats.common.errors import Error, UnsupportedError, access_error, accessing, closed_error
from weightcast.formats.io.byte_source import ByteSource, changed, checked_sibling_name
from weightcast.formats.io.scratch_folder import default_scratch_folder
from weightcast.formats.io.strides import Axis

# Input files may keep this share of the process's limit on descriptors, and never more than this many. Further files
# are reopened for each read, so any number of sources and shards stays within the limit.
_SHARE_OF_DESCRIPTORS = 4
_MOST_DESCRIPTORS = 256
# Without O_NONBLOCK, opening a named pipe would wait for a writer.
_READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK

_Result = TypeVar("_Result")
_WRITE_SCRATCH = "write scratch data (--scratch-dir picks the folder)"

# The descriptors that all sources of this process hold.
_held: set[int] = set()


def descriptor_limit() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def _is_over_budget() -> bool:
    return len(_held) > min(_MOST_DESCRIPTORS, descriptor_limit() / _SHARE_OF_DESCRIPTORS)


def _close_held(descriptor: int) -> None:
    _held.discard(descriptor)
    os.close(descriptor)


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class DescriptorSource(ByteSource):
    """A ByteSource over an open file descriptor, which it owns and closes."""

    def __init__(self, descriptor: int, path: str, size: int) -> None:
        self.path = path
        self.size = size
        self._descriptor = descriptor
        self._closed = False
        self._holds_descriptor = True
        _held.add(descriptor)
        self._finalizer = weakref.finalize(self, _close_held, descriptor)
        # The system closes it at exit, and until then it must stay ours.
        self._finalizer.atexit = False

    def read_into(self, out: memoryview, offset: int) -> None:
        while out:
            count = self._call(os.preadv, (out,), offset)
            if count == len(out):
                return
            if not count:
                raise changed(self)
            out, offset = out[count:], offset + count

    def read(self, offset: int, size: int) -> bytes:
        self.require(offset, size)
        data = self._call(os.pread, size, offset)
        return data if len(data) == size else super().read(offset, size)

    def read_strided(self, out: memoryview, offset: int, axes: list[Axis], run_bytes: int) -> None:
        if not native.enabled():
            super().read_strided(out, offset, axes, run_bytes)
        elif not self._call(lambda descriptor: native.kernels.read_strided(out, descriptor, offset, axes, run_bytes)):
            raise changed(self)

    def close(self) -> None:
        self._closed = True
        self.release_descriptor()

    def release_descriptor(self) -> None:
        self._holds_descriptor = False
        self._finalizer()

    def _call(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        """Call a function whose first argument is the descriptor."""
        try:
            if self._holds_descriptor:
                return function(self._descriptor, *arguments)
            self._ensure_open()
            return self._call_released(function, *arguments)
        except Error:
            raise
        except OSError as error:
            raise access_error(error, "read", self.path) from error
        finally:
            # If another thread closed the file meanwhile, its number may now belong to another file.
            if self._closed:
                raise closed_error(self.path)

    def _call_released(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        """As `_call`, for a file that is still in use but holds no descriptor."""
        raise closed_error(self.path)

    def _ensure_open(self) -> None:
        if self._closed:
            raise closed_error(self.path)


class FileSource(DescriptorSource):
    """A regular local file, opened by its path. It can tell whether the file has changed since it was opened.

    It uses no locks, since one that another thread held during a fork would stay locked in the child for ever.
    """

    def __init__(self, path: str, siblings: "dict[str, FileSource] | None" = None) -> None:
        with accessing("open", path):
            descriptor = os.open(path, _READ_FLAGS)
            status = os.fstat(descriptor)
        super().__init__(descriptor, path, status.st_size)
        if not stat.S_ISREG(status.st_mode):
            self.release_descriptor()
            raise UnsupportedError(
                "this is not a regular file",
                "A checkpoint is read out of order, so save what comes from a pipe or a device to a file first.",
                path=path,
            )
        self._absolute_path = os.path.join(os.getcwd(), path) if not os.path.isabs(path) else path
        self._version = _version(status)
        self._mapping: memoryview | None = None
        self._owns_siblings = siblings is None
        # The files that were opened with `sibling`, such as an index's shards. The first file closes them all.
        self._siblings = {} if siblings is None else siblings
        if _is_over_budget():
            self.release_descriptor()

    def mapped(self) -> memoryview | None:
        if self._call(os.fstat).st_size < self.size:
            raise changed(self)
        mapping = self._mapping
        if mapping is None and self.size:
            from weightcast.formats.io.mapping import map_file

            # Two threads may each make a mapping. Either lasts as long as its arrays do.
            mapping = self._mapping = self._call(map_file, self.size)
        return mapping

    def sibling(self, name: str) -> "FileSource":
        path = os.path.join(os.path.dirname(self._absolute_path), checked_sibling_name(name))
        self._ensure_open()
        if path not in self._siblings:
            opened = FileSource(path, self._siblings)
            # Another thread may have opened the same sibling meanwhile, or closed this file.
            if self._siblings.setdefault(path, opened) is not opened or self._closed:
                opened.close()
        return self._siblings[path]

    def ensure_unchanged(self) -> None:
        if _version(self._call(os.fstat)) != self._version:
            raise changed(self)
        for sibling in self._owned_siblings():
            sibling.ensure_unchanged()

    def close(self) -> None:
        super().close()
        self._mapping = None
        for sibling in self._owned_siblings():
            sibling.close()

    def _owned_siblings(self) -> list["FileSource"]:
        return list(self._siblings.copy().values()) if self._owns_siblings else []

    def _call_released(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        descriptor = os.open(self._absolute_path, _READ_FLAGS)
        try:
            if _version(os.fstat(descriptor)) != self._version:
                raise changed(self)
            return function(descriptor, *arguments)
        finally:
            os.close(descriptor)


class ScratchFile(DescriptorSource):
    """A temporary file that can be appended to. It has no name, so the system removes it however the process ends."""

    def __init__(self, folder: str | None) -> None:
        import tempfile

        folder = folder or default_scratch_folder()
        with accessing("make a scratch file", folder), tempfile.TemporaryFile(dir=folder) as file:
            super().__init__(os.dup(file.fileno()), folder, 0)

    def write(self, data: bytes | memoryview) -> None:
        with accessing(_WRITE_SCRATCH, self.path):
            write_all(self._descriptor, data)
        self.size += len(data)

    def write_at(self, data: memoryview, offset: int) -> None:
        """Threads may call this at once. It does not change `size`, so a file is either appended to or written so."""
        with accessing(_WRITE_SCRATCH, self.path):
            while data:
                count = os.pwrite(self._descriptor, data, offset)
                data, offset = data[count:], offset + count


def write_all(descriptor: int, *parts: bytes | bytearray | memoryview) -> None:
    """This takes one system call, unless the system cuts it short."""
    written = os.writev(descriptor, parts)
    for part in parts:
        while written < len(part):
            written += os.write(descriptor, memoryview(part)[written:])
        written -= len(part)


def sync(descriptor: int) -> None:
    """Wait until a file or a folder is on the disk. On macOS, `fsync` only hands it to the drive's cache."""
    if (full_sync := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError as error:
            # Network file systems don't offer it.
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
                raise
    os.fsync(descriptor)


def sync_folder(path: str) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Some file systems cannot sync a folder, and a folder with write but no read permission cannot be opened.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise
