"""Places in the local file system."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from weightcast.formats.common.errors import MissingFileError, OptionError, accessing, destination_exists
from weightcast.formats.io.local_file import FileSource
from weightcast.formats.registry import formats
from weightcast.places.base import KEPT_SUFFIX, Guard, KeptFolder, KeptSettings, Place, StagedFile, StagedFolder
from weightcast.places.local import recovery
from weightcast.places.local.checks import ensure_creatable, ensure_room
from weightcast.places.local.file import LocalStagedFile
from weightcast.places.local.folder import LocalStagedFolder, LocalStagedSet, ensure_replaceable
from weightcast.places.local.hidden_names import KEPT, first_to_create, nearest_folder, path_beside

if TYPE_CHECKING:
    from weightcast.places.local.kept import KeptDirectory

# Git and the Hub's client keep their records in these folders. They are not part of a model, and are never listed.
_PRIVATE_FOLDERS = (".git", ".cache")


class LocalPlace(Place):
    """A path in the local file system."""

    can_reread = True
    can_publish_companions = True

    def __init__(self, path: str) -> None:
        self.path = path

    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    def is_file(self) -> bool:
        return os.path.isfile(self.path)

    def is_marked_as_folder(self) -> bool:
        return super().is_marked_as_folder() or self.is_folder() or recovery.awaits_restoring(self.path)

    def versions(self) -> dict[str, str]:
        paths = {name: os.path.join(self.path, name) for name in self.files()} if self.is_folder() else {"": self.path}
        with accessing("open", self.path):
            found = {name: os.stat(path) for name, path in paths.items() if os.path.exists(path)}
        return {name: f"{each.st_size}:{each.st_mtime_ns}:{each.st_ctime_ns}" for name, each in found.items()}

    def files(self) -> list[str]:
        with accessing("list", self.path):
            return sorted(_walk(self.path, "", frozenset()))

    def child(self, name: str) -> Place:
        return LocalPlace(os.path.join(self.path, name))

    def split(self) -> tuple["LocalPlace", str]:
        folder, name = os.path.split(self.path.rstrip("/"))
        return LocalPlace(folder or ("/" if self.path.startswith("/") else ".")), name

    def open(self) -> FileSource:
        try:
            return FileSource(self.path)
        except MissingFileError as error:
            error.remedy = hub_suggestion(self.path, self.path) or error.remedy
            raise

    def holds(self, other: Place) -> bool:
        if not isinstance(other, LocalPlace):
            return False
        # If `other` is a symbolic link, both the link itself and its target count.
        folder, name = other.split()
        candidates = (os.path.realpath(other.path), os.path.normpath(os.path.join(os.path.realpath(folder.path), name)))
        own = os.path.join(os.path.realpath(self.path), "")
        return any(os.path.join(candidate, "").startswith(own) for candidate in candidates)

    def recover(self) -> None:
        recovery.recover(self.path)
        if kept := self._existing_kept():
            kept.remove_unless_locked(only_if_useless=True)

    def remove(self) -> None:
        with accessing("remove", self.path), suppress(FileNotFoundError):
            os.unlink(self.path)

    @contextmanager
    def taking_turns(self) -> Iterator[None]:
        with accessing("write", self.path), recovery.taking_turns(self.path):
            yield

    def as_file_set(self, is_member: Callable[[str], bool]) -> Place:
        return LocalFileSet(self.path, is_member)

    def check_file_destination(self, size: int, *, overwrite: bool) -> None:
        name = self.split()[1]
        if name in recovery.names_after_recovery(self.path, [name] if os.path.lexists(self.path) else []):
            _ensure_file_replaceable(self.path, overwrite=overwrite)
        self._ensure_accepted(self.path, size)

    def check_folder_destination(self, size: int, guard: Guard, *, overwrite: bool) -> None:
        if recovery.awaits_restoring(self.path):
            with accessing("restore", self.path):
                ensure_creatable(recovery.backup_path(self.path))
        ensure_replaceable(self.path, guard, overwrite=overwrite)
        self._ensure_accepted(os.path.realpath(self.path), size)

    def _ensure_accepted(self, path: str, size: int, replaced: Iterable[str] = ()) -> None:
        ensure_room(path, size)
        with accessing("write", self.path):
            for each in (first_to_create(path), *replaced):
                ensure_creatable(each)

    def stage_file(self, *, overwrite: bool, fsync: bool) -> StagedFile:
        return LocalStagedFile(self.path, overwrite=overwrite, fsync=fsync)

    def stage_folder(self, guard: Guard, *, overwrite: bool, fsync: bool) -> StagedFolder:
        recovery.recover_folder(self.path)
        return LocalStagedFolder(self.path, guard, overwrite=overwrite, fsync=fsync)

    def kept_place(self) -> "LocalPlace":
        return LocalPlace(path_beside(os.path.realpath(self.path), KEPT))

    def _existing_kept(self) -> "KeptDirectory | None":
        if not os.path.lexists(path := self.kept_place().path):
            return None
        from weightcast.places.local.kept import KeptDirectory

        return KeptDirectory(path)

    def kept_bytes(self) -> int:
        return sum(each.st_size for each in kept.files().values()) if (kept := self._existing_kept()) else 0

    def remove_kept(self) -> bool:
        return kept.remove_unless_locked() if (kept := self._existing_kept()) else True

    def keep_folder(self, settings: KeptSettings) -> KeptFolder:
        from weightcast.places.local.kept import LocalKeptFolder

        return LocalKeptFolder(self, self.kept_place(), settings)

    def scratch_dir(self) -> str:
        return os.path.abspath(nearest_folder(self.path))


class LocalFileSet(LocalPlace):
    """Acts as a folder that holds only the files beside `path` whose names `is_member` accepts."""

    def __init__(self, path: str, is_member: Callable[[str], bool]) -> None:
        super().__init__(path)
        self._is_member = is_member
        self._folder = self.split()[0]

    def is_folder(self) -> bool:
        return False

    def files(self) -> list[str]:
        with accessing("list", self._folder.path):
            return sorted(filter(self._is_member, os.listdir(self._folder.path))) if self._folder.is_folder() else []

    def versions(self) -> dict[str, str]:
        return {name: self.child(name).versions().get("", "") for name in self.files()}

    def child(self, name: str) -> Place:
        return LocalPlace(os.path.join(os.path.dirname(self.path), name))

    def holds(self, other: Place) -> bool:
        return any(self.child(name).holds(other) for name in self.files())

    def check_folder_destination(self, size: int, guard: Guard, *, overwrite: bool) -> None:
        existing = self._replaceable(overwrite=overwrite)
        self._ensure_accepted(self.path, size, [self.child(name).path for name in existing])

    def stage_folder(self, guard: Guard, *, overwrite: bool, fsync: bool) -> StagedFolder:
        return LocalStagedSet(self.path, lambda: self._replaceable(overwrite=overwrite), fsync=fsync)

    def kept_place(self) -> LocalPlace:
        # A link under the set's own name is replaced, not followed.
        return LocalPlace(path_beside(os.path.join(os.getcwd(), self.path), KEPT))

    def _replaceable(self, *, overwrite: bool) -> list[str]:
        """The files that are there now. This raises unless they may all be replaced."""
        existing = sorted(filter(self._is_member, recovery.names_after_recovery(self.path, self.files())))
        for name in existing:
            _ensure_file_replaceable(self.child(name).path, overwrite=overwrite)
        return existing


def _ensure_file_replaceable(path: str, *, overwrite: bool) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        raise OptionError("the destination is not a regular file", "Name a file to write.", path=path)
    if not overwrite:
        raise destination_exists(path)


def hub_suggestion(given: str, path: str) -> str | None:
    """A remedy for a missing path that was given in the form of a model's name on the Hub, such as `owner/model`."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", given, re.ASCII) or formats.for_path(given):
        return None
    if os.path.isdir(os.path.dirname(path)):
        return None
    return f"Check the path. If this is a model on the Hugging Face Hub, write it as hf://{given}"


def _walk(folder: str, prefix: str, ancestors: frozenset[tuple[int, int]]) -> Iterator[str]:
    status = os.stat(folder)
    identity = status.st_dev, status.st_ino
    # Symbolic links may lead in a circle.
    if identity in ancestors:
        return
    with os.scandir(folder) as listing:
        entries = list(listing)
    for entry in entries:
        if not entry.is_dir():
            yield prefix + entry.name
        elif not _is_private(entry.name) and not (entry.is_symlink() and _leads_up(entry.path, folder)):
            yield from _walk(entry.path, f"{prefix}{entry.name}/", ancestors | {identity})


def _is_private(folder: str) -> bool:
    return folder in _PRIVATE_FOLDERS or folder.endswith(KEPT_SUFFIX)


def _leads_up(link: str, folder: str) -> bool:
    """A link to `..` or `/` would make every model nearby a component of this one."""
    return LocalPlace(link).holds(LocalPlace(os.path.realpath(folder)))
