"""The model folder that travels inside a delta: its components, and its side files.

Each side file is a tensor of bytes, so one that equals the base's takes no room, and is checked like any other. The
metadata says which components the other tensors belong to.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from weightcast.formats.common.errors import DamagedError, Error, MissingFileError
from weightcast.formats.common.wording import quoted
from weightcast.formats.io.byte_source import ByteSource, MemorySource
from weightcast.formats.registry import parsing
from weightcast.formats.streaming.cursor import Work, pieces
from weightcast.formats.streaming.read_pass import ReadPass
from weightcast.formats.ztensor.delta import FRAME_BYTES, Rebuilt
from weightcast.formats.ztensor.manifest import optional, required, text_keyed
from weightcast.models import file_names
from weightcast.places.base import Nowhere, Place

FILE_PREFIX = "weightcast.file/"
FOLDER_KEY = "weightcast.folder"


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
    # For a GGUF model, whose keys are its config and tokenizer and have types: a GGUF file with only those.
    gguf: bytes | None = None

    def as_metadata(self) -> dict[str, Any]:
        fields = _given(self._asdict() | {"components": [_given(each._asdict()) for each in self.components]})
        return {FOLDER_KEY: fields} if fields else {}

    def gguf_keys(self, path: str) -> Mapping[str, Any] | None:
        return parsing.parse(MemorySource(self.gguf, path)).metadata if self.gguf else None


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def read_record(metadata: Mapping[str, Any]) -> FolderRecord:
    record, components = metadata.get(FOLDER_KEY, {}), []
    for entry in optional(record, "components", list) or ():
        folder, stem = optional(entry, "folder", str) or "", required(entry, "stem", str)
        # These two make the path of an output file.
        checked_path(folder + stem)
        is_hidden = "/." in f"/{folder}{stem}" or file_names.is_staged(folder + stem)
        if folder[-1:] not in "/" or "/" in stem or is_hidden:
            raise DamagedError(f"a component can't be called {quoted(folder + stem)}")
        own = text_keyed(optional(entry, "metadata", dict), "an attribute")
        components.append(CarriedComponent(folder, stem, optional(entry, "entry", str) or "", own))
    if len({each.folder for each in components}) < len(components):
        raise DamagedError("two components have the same folder")
    return FolderRecord(components, optional(record, "variant", str), optional(record, "gguf", bytes))


def checked_path(path: str) -> str:
    if "\0" in path or {"", ".", ".."} & set(path.split("/")) or "..\\" in path:
        raise DamagedError(f"the delta has the file {quoted(path)}, which is not inside its folder")
    return path


class CarriedFiles:
    """The side files of one delta. They are rebuilt as they are read, and so take neither memory nor scratch space."""

    def __init__(self, delta: Place, paths: Sequence[str], find: Callable[[str, ExitStack], Rebuilt]) -> None:
        """`find` gives a file's values, and leaves what it has opened for them in the stack."""
        self.delta = delta
        self.paths = dict.fromkeys(sorted(map(checked_path, paths)))
        self._find = find
        # Some readers of settings take a faulty file for an absent one, and their result must not be published.
        self.fault: Error | None = None

    def open(self, path: str, shown_as: str) -> ByteSource:
        with self._noting_faults(), ExitStack() as resources:
            return _CarriedFile(self._find(path, resources), shown_as, resources, self._noting_faults)

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.fault = error
            raise


class _CarriedFile(ByteSource):
    def __init__(self, values: Rebuilt, path: str, resources: ExitStack, watching: Callable[[], Any]) -> None:
        self.path, self.size = path, values.size
        # Nothing below it is checked as a stream, so it may be read in any order, and a remote delta is not spilled.
        self._cursor = values.open(ReadPass(verify=False), in_order=True, cut=FRAME_BYTES)
        self._watching = watching
        self._lock = threading.Lock()
        self._work = Work()
        self._resources = resources.pop_all()

    def read_into(self, out: memoryview, offset: int) -> None:
        self.require(offset, len(out))
        with self._lock, self._watching():
            for start, length in pieces(len(out), FRAME_BYTES):
                self._cursor.fill(out[start : start + length], offset + start, self._work)
                self._work.commit()

    def close(self) -> None:
        self._resources.close()
        self._work = Work()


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
