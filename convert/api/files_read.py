"""Keeps a program from giving fresh SHA-256 sums to data that failed the sums it came with.

Reading one tensor must not cost the hash of its whole file. So a reader only records which files with sums it has read
from, and a writer with `checksums` checks those before it publishes. Nothing tells what a program has computed from
an array, so every such file counts, also after its reader is closed, until it has been checked.

A file that fails must not stop the program's other work for ever. After one refusal it counts only for a writer that
was already open, that is given the file's own arrays or descriptors, or that tries the same destination again.
"""

import os
import time
import weakref
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from weightcast.engine.pipeline import Pipeline
from weightcast.formats.common.errors import DamagedError, Error, FileAccessError, UnsupportedError
from weightcast.formats.common.remarks import Remark, note, warning
from weightcast.formats.common.wording import listed
from weightcast.formats.core.tensor import Tensor
from weightcast.models.open import Source
from weightcast.places.base import Place
from weightcast.places.local import LocalPlace

_REMEDY = (
    "This program has read from that source, so nothing was published with fresh sums. Download or copy the source "
    "again, and read it anew. If it was changed on purpose, or has no part in this output, pass ignore_sums=True."
)


class _Folder(NamedTuple):
    """What it takes to find a source's sums once it is closed."""

    place: Place
    lists: list[str]
    files: Collection[str]
    is_listing: bool


class FileWithSum:
    """A file that data was read from, and that may have a sum."""

    def __init__(self, folder: _Folder, name: str) -> None:
        self.folder = folder
        self.name = name
        self.place = folder.place.child(name)
        self.version = _version(self.place)
        self.is_sound = False
        # Why a writer was refused, and when.
        self.fault: Error | None = None
        self.refused_at: float | None = None


# By path and version, so that this does not grow when a program reads the same files again and again.
_UNCHECKED: dict[tuple[str, str | None], FileWithSum] = {}
# By the id of each living array that owns memory which was read from them.
_BEHIND_ARRAYS: dict[int, list[FileWithSum]] = {}
# By destination. Once another source is opened, the next try may well be from that one.
_REFUSED: dict[str, list[FileWithSum]] = {}


class FilesRead:
    """Records what is read from one source. Most sources have no sums, and then nothing is kept."""

    def __init__(self, source: Source) -> None:
        _REFUSED.clear()
        self._sources = source.behind or [source]
        self._files: dict[str, FileWithSum] = {}
        self._names: dict[str, tuple[_Folder, str]] | None = None
        self._working_folder = ""
        # A relative path may mean something else later, whereas a request is worth putting off.
        if any(isinstance(each.folder, LocalPlace) for each in self._sources):
            self._listed()

    def add_tensor(self, tensor: Tensor) -> list[FileWithSum]:
        return self.add_paths({each.source.path for each in tensor.values.find_storages()}) if self._listed() else []

    def add_array(self, tensor: Tensor, array: object) -> None:
        if files := self.add_tensor(tensor):
            owner = _owner_of(array)
            _BEHIND_ARRAYS.setdefault(id(owner), []).extend(files)
            weakref.finalize(owner, _BEHIND_ARRAYS.pop, id(owner), None)

    def add_paths(self, paths: Collection[str]) -> list[FileWithSum]:
        found = []
        for folder, name in filter(None, (self._listed().get(self._key(path)) for path in paths)):
            if name not in self._files:
                self._files[name] = FileWithSum(folder, name)
            found.append(file := self._files[name])
            if not file.is_sound:
                file.refused_at = None
                _UNCHECKED[file.place.path, file.version] = file
        return found

    def _listed(self) -> dict[str, tuple[_Folder, str]]:
        """The folder and name of each file that may have a sum, by its path."""
        if self._names is None:
            found = map(self._find_sums, self._sources)
            self._names = {path: file for files in found for path, file in files.items()}
        return self._names

    def _find_sums(self, source: Source) -> dict[str, tuple[_Folder, str]]:
        place = source.folder
        try:
            lists = source.sums_files()
        except (FileAccessError, UnsupportedError) as error:
            # A list that can't be opened stops a writer that needs it, but no reader.
            lists = [os.path.basename(error.path or "")]
        if not (lists or place.records_sums):
            return {}
        if isinstance(place, LocalPlace):
            is_absolute = all(os.path.isabs(each.folder.path) for each in self._sources)
            self._working_folder = "/" if is_absolute else os.getcwd()
            place = LocalPlace(os.path.join(self._working_folder, place.path))
        files = set(source.list_files()) if source.is_listed else source.weight_files()
        folder = _Folder(place, lists, files, source.is_listed)
        return {self._key(place.child(name).path): (folder, name) for name in files}

    def _key(self, path: str) -> str:
        return os.path.normpath(os.path.join(self._working_folder, path)) if self._working_folder else path


class ReadCheck:
    """The check that one writer makes before it publishes with fresh sums."""

    def __init__(self, destination: str) -> None:
        self._destination = destination
        self._began_at = time.monotonic()
        # The files whose data the writer is known to have been given.
        self._given: dict[FileWithSum, None] = {}

    def add(self, files: Iterable[FileWithSum]) -> None:
        self._given |= dict.fromkeys(files)

    def add_array(self, array: object) -> None:
        self.add(_BEHIND_ARRAYS.get(id(_owner_of(array)), ()))

    def run(self, pipeline: Pipeline) -> tuple[list[Remark], list[str]]:
        """Raise unless every file that counts matches its sums. Return remarks, and the paths that were checked."""
        self.add(_REFUSED.get(self._destination, ()))
        pending = [each for each in list(_UNCHECKED.values()) if (each.refused_at or self._began_at) >= self._began_at]
        files = [each for each in dict.fromkeys((*self._given, *pending)) if not each.is_sound]
        versions = {each: _version(each.place) for each in files}
        changed = [each for each in files if versions[each] != each.version]
        for file in changed:
            if file.fault and file in self._given:
                raise file.fault
            _UNCHECKED.pop((file.place.path, file.version), None)
        # A mapped array follows a change to its file, and a new mode or link changes the version too.
        wanted = [each for each in files if each not in changed or (each in self._given and versions[each])]
        remarks, paths = self._check(wanted, changed, pipeline)
        if lost := [each.place.path for each in changed]:
            remark = note if self._given.keys().isdisjoint(changed) else warning
            text = f"What this program read of {listed(lost)} could not be checked, since that has changed or gone."
            remarks.append(remark("sums-not-checked", text, files=lost))
        return remarks, paths

    def _check(
        self, files: list[FileWithSum], changed: list[FileWithSum], pipeline: Pipeline
    ) -> tuple[list[Remark], list[str]]:
        from weightcast.sums.checks import SumChecks
        from weightcast.sums.lists import may_name, read_list

        remarks: list[Remark] = []
        paths: list[str] = []
        for folder in {id(each.folder): each.folder for each in files}.values():
            own, checks = [each for each in files if each.folder is folder], SumChecks()
            try:
                # Files that have been replaced may have taken their list with them.
                is_replaced = all(each in changed for each in own)
                for name in folder.place.existing_files(folder.lists) if is_replaced else folder.lists:
                    if any(may_name(name, each.name, folder.files) for each in own):
                        found, _ = read_list(folder.place, name, folder.files, is_listing=folder.is_listing)
                        checks.add_lines(folder.place, name, found.present)
                checks.add_recorded(each.place for each in own)
                checks.keep_only(each.place.path for each in own)
                checks.finish(pipeline, downloads=True)
            except (DamagedError, FileAccessError, UnsupportedError) as error:
                error.remedy = _REMEDY
                for file in own:
                    # The error itself would keep the program's frames alive, and their arrays with them.
                    file.fault = DamagedError(error.cause, _REMEDY, path=error.path)
                    file.refused_at = time.monotonic()
                _REFUSED[self._destination] = own
                raise
            for file in own:
                file.is_sound = True
                _UNCHECKED.pop((file.place.path, file.version), None)
            remarks += checks.describe()
            paths += checks.paths(checked=True)
        return remarks, paths


def _version(place: Place) -> str | None:
    with suppress(FileAccessError):
        return place.versions().get("")
    return None


def _owner_of(array: object) -> object:
    """The array that a numpy view was taken from."""
    while hasattr(base := getattr(array, "base", None), "base"):
        array = base
    return array
