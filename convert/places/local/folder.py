"""Local files that appear together or not at all: a whole folder, or some files of one whose others stay.

Both are built in a hidden folder. A whole one is then renamed. An existing folder is replaced by an atomic exchange
where the system has one. Otherwise it takes two renames, and `recovery` repairs a run that dies between them. A set of
files is moved in the order of writing, so the one that a loader opens comes last.

Other processes write into a second hidden folder, from which the owner moves each file that it was told of. So one that
is killed, or that goes on after it was given up, can't touch what is published, or leave anything behind.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

from weightcast.formats.common.errors import (
    DestinationExistsError,
    FileAccessError,
    OptionError,
    accessing,
    destination_exists,
)
from weightcast.formats.common.wording import listed, quoted
from weightcast.formats.io.local_file import sync_folder
from weightcast.places.base import FolderHandle, Guard, StagedFile, StagedFolder
from weightcast.places.local import hidden_names, recovery
from weightcast.places.local.checks import ensure_writable
from weightcast.places.local.file import LocalStagedFile, sync_parents
from weightcast.places.local.hidden_names import making_parents, nearest_folder
from weightcast.places.local.modes import keep_mode, keep_modes_inside, status_of
from weightcast.places.local.recovery import Moves

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
# A rename gives one of these errors if another run has just put a folder at the destination, or moved one away.
_RACE_ERRORS = (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT)
_MOST_TRIES = 20


class HiddenFolder(StagedFolder):
    """Stages files beside `path`. A subclass publishes them. Messages name them as if they were in `shown_folder`."""

    def __init__(self, path: str, shown_path: str, shown_folder: str, *, is_private: bool, fsync: bool) -> None:
        self._shown_path = shown_path
        self._shown_folder = shown_folder
        self._fsync = fsync
        self._mode = 0o700 if is_private else 0o777
        # The size of each file that has been added, in the order of their arrival.
        self._sizes: dict[str, int] = {}
        parent, self._name = nearest_folder(path), os.path.basename(path)
        hidden_names.remove_abandoned(parent, self._name)
        with accessing("write", shown_path), ExitStack() as cleanup:
            lock_path, lock = hidden_names.create_locked(parent, self._name, 0o666, hidden_names.LOCK_SUFFIX)
            cleanup.callback(hidden_names.remove, lock_path)
            self._hidden_path = lock_path.removesuffix(hidden_names.LOCK_SUFFIX)
            cleanup.callback(hidden_names.remove, self._hidden_path)
            # The lock is closed first, since removing needs descriptors, and a lack of them may be what failed.
            cleanup.callback(os.close, lock)
            os.mkdir(self._hidden_path, self._mode)
            self._cleanup = cleanup.pop_all()
        self._parts_path = self._hidden_path + hidden_names.PARTS_SUFFIX

    def stage_file(self, name: str) -> StagedFile:
        shown_path = self.shown_path_of(name)
        with accessing("write", shown_path):
            path = self._make_room(name)
        return FileOfFolder(path, self._fsync, shown_path, lambda size: self._sizes.update({name: size}))

    def handle(self) -> FolderHandle:
        return PartsHandle(self.shared_dir(), self._shown_folder, self._fsync)

    def shared_dir(self) -> str:
        if not os.path.isdir(self._parts_path):
            self._cleanup.callback(hidden_names.remove_at_once, self._parts_path, self._name)
            with accessing("write", self._shown_path):
                os.mkdir(self._parts_path, self._mode)
        return self._parts_path

    def receive(self, name: str, size: int) -> None:
        with accessing("take a worker's file", self.shown_path_of(name)):
            os.rename(part_path(self._parts_path, name), self._make_room(name))
        self._sizes[name] = size

    def link(self, name: str, path: str, size: int) -> None:
        """Add a file of the same disk. Without hard links it is moved, and moved back unless it gets published."""
        with accessing("write", self.shown_path_of(name)), suppress(FileNotFoundError):
            # `ensure_whole` tells of a file that is missing.
            self._sizes[name] = size
            new = self._make_room(name)
            try:
                os.link(path, new)
            except OSError:
                self._cleanup.callback(_move_back, new, path, os.stat(path))
                os.rename(path, new)

    def shown_path_of(self, name: str) -> str:
        return os.path.join(self._shown_folder, name)

    def discard(self) -> None:
        # Closing the lock can fail on a network disk, and says nothing of the output.
        with suppress(OSError):
            self._cleanup.close()

    def _make_room(self, name: str) -> str:
        path = os.path.join(self._hidden_path, name)
        os.makedirs(os.path.dirname(path), self._mode if "/" not in name else 0o777, exist_ok=True)
        return path

    def ensure_whole(self) -> None:
        """Nothing stops a person or a clean-up job from deleting a hidden folder, or some of its files."""
        found = {name: status_of(os.path.join(self._hidden_path, name)) for name in self._sizes}
        if lost := [name for name, status in found.items() if status is None or status.st_size != self._sizes[name]]:
            raise FileAccessError(
                f"something removed or changed {listed(lost)} while the folder was being written",
                "Nothing was published. Convert again, and leave the hidden folder beside the destination alone.",
                path=self._shown_path,
            )


def _move_back(path: str, origin: str, moved: os.stat_result) -> None:
    # Once the folder has been published, its hidden name may be the old folder's.
    with suppress(OSError):
        if os.path.samestat(os.stat(path), moved):
            os.rename(path, origin)


class FileOfFolder(LocalStagedFile):
    """Tells its folder of its size once it has been added."""

    def __init__(self, path: str, fsync: bool, shown_path: str, on_publish: Callable[[int], None]) -> None:
        super().__init__(path, overwrite=False, fsync=fsync, shown_path=shown_path, makes_parents=False)
        self._on_publish = on_publish

    def publish(self) -> None:
        super().publish()
        self._on_publish(self.size)

    def _take_name(self) -> None:
        if self._is_unnamed:
            super()._take_name()
        else:
            # A link would leave the hidden name too, which would be published with the folder if it can't be removed.
            os.rename(self._hidden_path, self._destination)


def part_path(folder: str, name: str) -> str:
    """A file's name may have slashes, and no process but the owner makes folders."""
    import hashlib

    return os.path.join(folder, hashlib.sha256(os.fsencode(name)).hexdigest()[:32])


class PartsHandle(NamedTuple):
    folder: str
    shown_folder: str
    fsync: bool

    def stage_file(self, name: str) -> StagedFile:
        shown_path = os.path.join(self.shown_folder, name)
        if not os.access(self.folder, os.W_OK):
            raise FileAccessError(
                f"a worker on {quoted(os.uname().nodename)} can't write to the folder that the caller has staged",
                "Write to an object store, or to a disk that every worker has at the same path and as the same user.",
                path=shown_path,
            )
        path = part_path(self.folder, name)
        return LocalStagedFile(path, overwrite=True, fsync=self.fsync, shown_path=shown_path, makes_parents=False)


def ensure_replaceable(path: str, guard: Guard, *, overwrite: bool) -> None:
    """Raise unless a new folder may take this path. A backup that awaits restoring is judged as if it were back."""
    real_path = os.path.realpath(path)
    existing = recovery.backup_path(path) if recovery.awaits_restoring(path) else real_path
    if _is_other_than_folder(path.rstrip("/"), existing):
        raise DestinationExistsError(
            "the destination exists and is not a folder", "Remove it, or choose another name.", path=path
        )
    if real_path == os.getcwd() or os.path.ismount(real_path):
        raise OptionError(
            "the working folder or a mount point can't be replaced as a whole",
            "Name a new folder inside it.",
            path=path,
        )
    # Another run may replace the folder while it is listed. `publish` then judges its successor.
    with accessing("list", path), suppress(FileNotFoundError):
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
                with suppress(FileNotFoundError):
                    ensure_writable(os.path.join(existing, folder))


def _is_other_than_folder(path: str, existing: str) -> bool:
    """Whether a file or a link that leads nowhere is in the way. A folder may come or go between any two looks."""
    status = status_of(existing)
    return os.path.islink(path) if status is None else not stat.S_ISDIR(status.st_mode)


def _contents(folder: str, prefix: str) -> Iterator[str]:
    """Every file that deleting the folder would delete, including hidden files and symbolic links."""
    with os.scandir(folder) as listing:
        entries = list(listing)
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from _contents(entry.path, f"{prefix}{entry.name}/")
        else:
            yield prefix + entry.name


class LocalStagedFolder(HiddenFolder):
    """A folder being filled under a hidden name beside its destination."""

    def __init__(self, path: str, guard: Guard, *, overwrite: bool, fsync: bool) -> None:
        self._path = os.path.realpath(path)
        self._guard = guard
        self._overwrite = overwrite
        # What it replaces may be private, so nobody else can look inside until it has taken over those modes.
        self._replaced = status_of(self._path)
        super().__init__(self._path, path, path, is_private=self._replaced is not None, fsync=fsync)

    def publish(self) -> None:
        with accessing("write", self._shown_path):
            for tries_left in reversed(range(_MOST_TRIES)):
                # The destination is checked again, because files may have been put there during the conversion.
                ensure_replaceable(self._shown_path, self._guard, overwrite=self._overwrite)
                self.ensure_whole()
                self._keep_modes()
                if self._fsync:
                    for folder, _, _ in os.walk(self._hidden_path):
                        sync_folder(folder)
                try:
                    made = self._take_name()
                    break
                except OSError as error:
                    if error.errno not in _RACE_ERRORS or not tries_left:
                        raise
            if self._fsync:
                sync_parents(self._path, *made)

    def _keep_modes(self) -> None:
        if replaced := status_of(self._path) or self._replaced:
            keep_modes_inside(self._hidden_path, self._path)
            keep_mode(self._hidden_path, replaced)

    def _take_name(self) -> list[str]:
        """Return the folders that had to be made above the destination."""
        with making_parents(self._path) as made:
            if not (self._overwrite and os.path.isdir(self._path)):
                os.rename(self._hidden_path, self._path)
            elif not _exchange(self._hidden_path, self._path):
                self._replace_in_two_steps()
        return made

    def _replace_in_two_steps(self) -> None:
        try:
            os.rename(self._path, recovery.backup_path(self._path))
            os.rename(self._hidden_path, self._path)
        finally:
            recovery.recover_folder(self._path)


def _exchange(first: str, second: str) -> bool:
    """Swap two paths in one step, and return whether the system could."""
    import ctypes

    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE
    return rename is not None and rename(*arguments) == 0


class LocalStagedSet(HiddenFolder):
    """Files that will lie beside `path`. `to_replace` names the old ones, or raises if they must stay."""

    def __init__(self, path: str, to_replace: Callable[[], list[str]], *, fsync: bool) -> None:
        self._to_replace = to_replace
        self._path = os.path.join(os.getcwd(), path)
        super().__init__(self._path, path, os.path.dirname(path), is_private=True, fsync=fsync)

    def publish(self) -> None:
        # Two runs that moved their files at the same time would leave a mix.
        with accessing("write", self._shown_path), recovery.taking_turns(self._path) as made:
            # The destination is checked again, because files may have been put there during the conversion.
            old = self._to_replace()
            self.ensure_whole()
            Moves(self._path).replace(old, list(self._sizes), partial(os.rename, self._hidden_path), fsync=self._fsync)
            if self._fsync:
                sync_parents(*made)
