"""The model folder that travels inside a delta: its components, and its side files.

Each side file is a tensor of bytes, so one that equals the base's takes no room, and is checked like any other. The
metadata says which components the other tensors belong to.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from tempfile import SpooledTemporaryFile
from typing import IO, Any, NamedTuple

from weightcast.formats.common.errors import DamagedError, Error, MissingFileError, accessing
from weightcast.formats.common.wording import quoted
from weightcast.formats.io.byte_source import ByteSource, checked_sibling_name
from weightcast.formats.ztensor.manifest import optional, required, text_keyed
from weightcast.models import file_names
from weightcast.places.base import Nowhere, Place
from weightcast.places.streams import ReadableObjectPlace

FILE_PREFIX = "weightcast.file/"
FOLDER_KEY = "weightcast.folder"

_MOST_BYTES_IN_MEMORY = 1 << 20


class CarriedComponent(NamedTuple):
    """The fields are as in `Component`. Only a folder of several components has metadata for each."""

    folder: str
    stem: str
    entry: str
    metadata: Mapping[str, Any] | None


class FolderRecord(NamedTuple):
    components: Sequence[CarriedComponent]
    # The variant of the source's weights, which is also taken of a base that has it.
    variant: str | None

    def as_metadata(self) -> dict[str, Any]:
        components = [_given(each._asdict()) for each in self.components]
        return {FOLDER_KEY: _given({"components": components, "variant": self.variant})} if any(self) else {}


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def read_record(metadata: Mapping[str, Any]) -> FolderRecord:
    record, components = metadata.get(FOLDER_KEY, {}), []
    for entry in optional(record, "components", list) or ():
        folder, stem = optional(entry, "folder", str) or "", required(entry, "stem", str)
        # These two make the path of an output file.
        checked_path(folder + stem)
        if folder[-1:] not in "/" or "/" in stem or file_names.is_staged(folder + stem):
            raise DamagedError(f"a component can't be called {quoted(folder + stem)}")
        own = text_keyed(optional(entry, "metadata", dict), "an attribute")
        components.append(CarriedComponent(folder, stem, optional(entry, "entry", str) or "", own))
    if len({each.folder for each in components}) < len(components):
        raise DamagedError("two components have the same folder")
    return FolderRecord(components, optional(record, "variant", str))


def checked_path(path: str) -> str:
    if "." in checked_sibling_name(path).split("/"):
        raise DamagedError(f"a file can't be called {quoted(path)}")
    return path


class CarriedFiles:
    """The side files of one delta. Each is rebuilt and checked when it is first opened, and kept until `close`."""

    def __init__(self, delta: Place, paths: Sequence[str], rebuild: Callable[[str, IO[bytes]], None]) -> None:
        self.delta = delta
        self.paths = sorted(map(checked_path, paths))
        self._rebuild = rebuild
        self._rebuilt: dict[str, Place] = {}
        self._resources = ExitStack()
        # Some readers of settings take a faulty file for an absent one, and their result must not be published.
        self.fault: Error | None = None

    def open(self, path: str, shown_as: str) -> ByteSource:
        if path not in self._rebuilt:
            spool = self._resources.enter_context(SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY))  # noqa: SIM115
            try:
                with accessing("write scratch data for", shown_as):
                    self._rebuild(path, spool)
            except Error as error:
                self.fault = error
                raise
            place = self._rebuilt[path] = ReadableObjectPlace(spool)
            place.path = shown_as
        return self._rebuilt[path].open()

    def close(self) -> None:
        self._resources.close()


class CarriedPlace(Nowhere):
    """A file or folder inside a delta. The delta's own path stands for the top folder."""

    def __init__(self, carried: CarriedFiles, name: str = "") -> None:
        super().__init__(f"{carried.delta.path}/{name}" if name else carried.delta.path)
        self._carried = carried
        self._name = name
        self._prefix = f"{name}/" if name else ""

    def is_folder(self) -> bool:
        return not self._name or bool(self.files())

    def is_file(self) -> bool:
        return self._name in self._carried.paths

    def files(self) -> list[str]:
        return [path.removeprefix(self._prefix) for path in self._carried.paths if path.startswith(self._prefix)]

    def versions(self) -> dict[str, str]:
        return self._carried.delta.versions() if self.is_file() or self.is_folder() else {}

    def child(self, name: str) -> Place:
        return CarriedPlace(self._carried, self._prefix + name.rstrip("/"))

    def split(self) -> tuple[Place, str]:
        folder, _, name = self._name.rpartition("/")
        return (CarriedPlace(self._carried, folder), name) if self._name else super().split()

    def open(self) -> ByteSource:
        if not self.is_file():
            raise MissingFileError("the delta has no such file", "", path=self.path)
        return self._carried.open(self._name, self.path)
