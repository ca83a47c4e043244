"""A local folder that appears whole or not at all.

It is built under a hidden name and then renamed. An existing folder is replaced by an atomic exchange where the system
has one. Otherwise it takes two renames, and `recovery` repairs a run that dies between them.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack

from weightcast.formats.common.errors import DestinationExistsError, OptionError, accessing, destination_exists
from weightcast.places import hidden_names, recovery
from weightcast.places.base import Guard, StagedFile, StagedFolder
from weightcast.places.local_checks import ensure_writable
from weightcast.places.local_file import LocalStagedFile, sync_folder, sync_parents
from weightcast.places.local_parents import making_parents, nearest_folder

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def ensure_replaceable(path: str, guard: Guard, *, overwrite: bool) -> None:
    """Raise unless a new folder may take this path. A backup that awaits restoring is judged as if it were back."""
    real_path = os.path.realpath(path)
    existing = recovery.backup_path(path) if recovery.awaits_restoring(path) else real_path
    if os.path.lexists(path.rstrip("/")) and not os.path.isdir(existing):
        raise DestinationExistsError(
            "the destination exists and is not a folder", "Remove it, or choose another name.", path=path
        )
    if real_path == os.getcwd() or os.path.ismount(real_path):
        raise OptionError(
            "the working folder or a mount point can't be replaced as a whole",
            "Name a new folder inside it.",
            path=path,
        )
    with accessing("list", path):
        if not (os.path.isdir(existing) and os.listdir(existing)):
            return
        # The guard comes first, so that --overwrite is advised only where it would be accepted.
        files = sorted(_contents(existing, ""))
        guard.ensure_replaceable(files)
        if not overwrite:
            raise destination_exists(path)
    # Old files that cannot be deleted would stay on the disk for ever, under a hidden name.
    with accessing("write", path):
        for folder in {os.path.dirname(file) for file in files} | {""}:
            ensure_writable(os.path.join(existing, folder))


def _contents(folder: str, prefix: str) -> Iterator[str]:
    """Every file that deleting the folder would delete, including hidden files and symbolic links."""
    with os.scandir(folder) as listing:
        entries = list(listing)
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from _contents(entry.path, f"{prefix}{entry.name}/")
        else:
            yield prefix + entry.name


class LocalStagedFolder(StagedFolder):
    """A folder being filled under a hidden name beside its destination."""

    def __init__(self, path: str, guard: Guard, *, overwrite: bool, fsync: bool) -> None:
        self._shown_path = path
        self._path = os.path.realpath(path)
        self._guard = guard
        self._overwrite = overwrite
        self._fsync = fsync
        parent, name = nearest_folder(self._path), os.path.basename(self._path)
        self._hidden_path = os.path.join(parent, hidden_names.hidden_name(name))
        self._cleanup = ExitStack()
        hidden_names.remove_abandoned(parent, name)
        with accessing("write", path):
            os.mkdir(self._hidden_path)
            descriptor = os.open(self._hidden_path, os.O_RDONLY)
        self._cleanup.callback(os.close, descriptor)
        self._cleanup.callback(hidden_names.remove, self._hidden_path)
        hidden_names.mark_in_use(descriptor)

    def stage_file(self, name: str) -> StagedFile:
        path, shown_path = os.path.join(self._hidden_path, name), os.path.join(self._shown_path, name)
        with accessing("write", shown_path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
        return LocalStagedFile(path, overwrite=False, fsync=self._fsync, shown_path=shown_path)

    def publish(self) -> None:
        # The destination is checked again, because files may have been put there during the conversion.
        ensure_replaceable(self._shown_path, self._guard, overwrite=self._overwrite)
        with accessing("write", self._shown_path):
            if self._fsync:
                for folder, _, _ in os.walk(self._hidden_path):
                    sync_folder(folder)
            if os.path.isdir(self._path):
                os.chmod(self._hidden_path, stat.S_IMODE(os.stat(self._path).st_mode))
            with making_parents(self._path) as made:
                if not (self._overwrite and os.path.isdir(self._path)):
                    os.rename(self._hidden_path, self._path)
                elif not _exchange(self._hidden_path, self._path):
                    self._replace_in_two_steps()
            if self._fsync:
                sync_parents(self._path, *made)

    def discard(self) -> None:
        self._cleanup.close()

    def _replace_in_two_steps(self) -> None:
        try:
            os.rename(self._path, recovery.backup_path(self._path))
            os.rename(self._hidden_path, self._path)
        finally:
            recovery.recover(self._path)


def _exchange(first: str, second: str) -> bool:
    """Swap two paths in one step, and return whether the system could."""
    import ctypes

    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE
    return rename is not None and rename(*arguments) == 0
