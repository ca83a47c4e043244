"""Kept files on a disk. One run at a time holds the lock of their folder.

They are published as any others are, from an ordinary staged folder into which they are linked.
"""

import errno
import os
import stat
import time
from contextlib import ExitStack, suppress
from functools import partial
from typing import Self

from weightcast.common import stopping
from weightcast.formats.common.errors import DestinationExistsError, FileAccessError, accessing
from weightcast.places.base import (
    KEPT_SUFFIX,
    PUBLISHING,
    RECORD_SUFFIX,
    FolderHandle,
    KeptFolder,
    KeptSettings,
    Place,
    StagedFile,
    kept_name,
)
from weightcast.places.local import hidden_names
from weightcast.places.local.file import LocalStagedFile, sync_parents
from weightcast.places.local.folder import FileOfFolder, HiddenFolder, part_path
from weightcast.places.siblings import TOLD_OF_FORKS

_LOCK = "lock"
# The workers of a batch that was killed take a moment to end.
_SECONDS_TO_WAIT = 5
_SECONDS_BETWEEN_TRIES = 0.05


class KeptDirectory:
    """The hidden folder itself, which need not exist, and its lock."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._lock: int | None = None
        TOLD_OF_FORKS.add(self)

    def is_trusted(self) -> bool:
        """In a folder such as /tmp, anybody could have made one of this name, and filled it."""
        if not hidden_names.is_real_folder(self.path):
            return False
        is_shared = os.stat(os.path.dirname(self.path)).st_mode & stat.S_ISVTX
        return not is_shared or os.lstat(self.path).st_uid == os.geteuid()

    def files(self) -> dict[str, os.stat_result]:
        """Only regular files count, since a link would be published as it is."""
        found = {}
        with suppress(OSError):
            for name in os.listdir(self.path) if self.is_trusted() else ():
                with suppress(FileNotFoundError):
                    found[name] = os.lstat(os.path.join(self.path, name))
        return {name: status for name, status in found.items() if stat.S_ISREG(status.st_mode)}

    def try_to_lock(self) -> bool:
        path = os.path.join(self.path, _LOCK)
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except FileNotFoundError:
            return False
        # The run that held the lock may have removed the folder since it was opened.
        if hidden_names.mark_in_use(descriptor) and hidden_names.has_name(descriptor, path):
            self._lock = descriptor
            return True
        os.close(descriptor)
        return False

    def unlock(self) -> None:
        descriptor, self._lock = self._lock, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)

    # The workers of a pool would otherwise hold the lock for as long as they live.
    after_fork = unlock

    def remove(self) -> bool:
        """Return whether it is gone. Once it is, the name may be another run's, so this needs the lock."""
        if self._lock is not None:
            hidden_names.remove_at_once(self.path, os.path.basename(self.path)[1:].removesuffix(KEPT_SUFFIX))
            self.unlock()
        return not os.path.lexists(self.path)

    def remove_unless_locked(self, *, only_if_useless: bool = False) -> bool:
        with suppress(OSError), ExitStack() as cleanup:
            if self.is_trusted() and self.try_to_lock():
                cleanup.callback(self.unlock)
                if not only_if_useless or self.is_useless():
                    self.remove()
        return not os.path.lexists(self.path)

    def is_useless(self) -> bool:
        """Whether it has no record, or a run was killed just after it had published the files.

        Abandoned output must have been removed, so that a file's second name can only be the published one.
        """
        files = self.files()
        kept = [files[name] for name in files if name + RECORD_SUFFIX in files]
        return not kept or (PUBLISHING in files and all(status.st_nlink > 1 for status in kept))


class LocalKeptFolder(KeptFolder):
    _staged: HiddenFolder

    def __init__(self, place: Place, hidden: Place, settings: KeptSettings) -> None:
        super().__init__(hidden, settings)
        self._place = place
        self._directory = KeptDirectory(hidden.path)
        self._cleanup = ExitStack()

    def check_destination(self, size: int) -> None:
        if os.path.lexists(self.hidden.path) and not self._directory.is_trusted():
            raise DestinationExistsError(
                "--resume keeps shards under this name, and what has it is not a folder of yours",
                "Remove it, or choose another destination.",
                path=self.hidden.path,
            )
        # What is kept is either part of the output, or is removed before anything is written.
        needed = max(0, size - sum(self.contents().values()))
        self._place.check_folder_destination(needed, self._settings.guard, overwrite=self._settings.overwrite)

    def begin(self) -> Self:
        settings, directory = self._settings, self._directory
        with accessing("write", self._place.path), ExitStack() as cleanup:
            cleanup.callback(directory.unlock)
            self._lock()
            cleanup.callback(lambda: directory.remove() if directory.is_useless() else None)
            # The run that we waited for may have published.
            self.check_destination(0)
            staged = self._place.stage_folder(settings.guard, overwrite=settings.overwrite, fsync=settings.fsync)
            cleanup.callback(staged.discard)
            assert isinstance(staged, HiddenFolder)
            self._staged, self._cleanup = staged, cleanup.pop_all()
        return self

    def _lock(self) -> None:
        path, deadline = self.hidden.path, time.monotonic() + _SECONDS_TO_WAIT
        while True:
            # The folders above are made now, so that a later run looks in the same place.
            with hidden_names.making_parents(path) as made, suppress(FileExistsError):
                os.mkdir(path, 0o700)
                if self._settings.fsync:
                    sync_parents(path, *made)
            if self._directory.is_trusted() and self._directory.try_to_lock():
                return
            if time.monotonic() >= deadline:
                error = FileAccessError(
                    "another conversion with --resume is writing to this destination",
                    "Wait until it has ended, or stop it, and try again.",
                    path=self._place.path,
                )
                error.errno = errno.EBUSY
                raise error
            stopping.check()
            time.sleep(_SECONDS_BETWEEN_TRIES)

    def contents(self) -> dict[str, int]:
        return {name: status.st_size for name, status in self._directory.files().items()}

    def remove_unused(self) -> None:
        used = {kept_name(self._settings.key, name) + suffix for name in self._sizes for suffix in ("", RECORD_SUFFIX)}
        with accessing("list", self.hidden.path):
            for name in set(os.listdir(self.hidden.path)) - used - {_LOCK}:
                hidden_names.remove(os.path.join(self.hidden.path, name))

    def stage_file(self, name: str) -> StagedFile:
        shown_path = self._staged.shown_path_of(name)
        return FileOfFolder(self.file(name).path, self._settings.fsync, shown_path, partial(self.take_up, name))

    def add_record(self, name: str, data: bytes) -> None:
        self._write(self.record(name).path, data)

    def _write(self, path: str, data: bytes) -> None:
        with LocalStagedFile(path, overwrite=True, fsync=self._settings.fsync, makes_parents=False) as staged:
            staged.write(data)
            staged.publish()

    def handle(self) -> FolderHandle:
        return self._staged.handle()

    def shared_dir(self) -> str:
        return self._staged.shared_dir()

    def receive(self, name: str, size: int) -> None:
        with accessing("take a worker's file", self._staged.shown_path_of(name)):
            os.rename(part_path(self.shared_dir(), name), self.file(name).path)
        self.take_up(name, size)

    def publish(self) -> None:
        self._write(self.hidden.child(PUBLISHING).path, b"")
        for name in self._in_order():
            self._staged.link(name, self.file(name).path, self._sizes[name])
        self._staged.publish()
        self.is_removed = self._directory.remove()

    def discard(self) -> None:
        with suppress(OSError):
            self._cleanup.close()
