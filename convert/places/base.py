"""The contract that every place keeps.

A place is the address of a file or a folder, which need not exist. Its attributes, `child` and `split` do no I/O.

Output goes through three steps:

1. A check predicts whether the destination would accept it. Checks change nothing, so a dry run can use them.
2. Staging gives a file or a folder to write to, while the destination stays as it was.
3. Publishing puts the whole output at the destination. Output that is not published is discarded.

Object storage cannot publish several objects at once. There the files of a staged folder appear one by one, so callers
add the file that makes a model loadable last. A stream can't stage at all, and holds back only the end of its file.

tests/convert/places/test_conformance.py holds every place that has a path to this contract.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol, Self, TypeVar

from weightcast.common.stopping import side_by_side
from weightcast.formats.common.errors import MissingFileError
from weightcast.formats.io.byte_source import ByteSource, MemorySource

# The name of the hidden folder in which --resume keeps a destination's shards ends so. No listing shows its files.
KEPT_SUFFIX = ".weightcast-resume"
RECORD_SUFFIX = ".json"
# This file is in that folder while a run publishes.
PUBLISHING = "publishing"
# What a vision part has before the name of its model's file. The two are published together.
PROJECTOR_PREFIX = "mmproj-"

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Guard(Protocol):
    """Decides whether the files of an existing folder may be replaced. They are given as relative paths."""

    def ensure_replaceable(self, existing: list[str]) -> None:
        """Raise if any of the files must not be deleted."""

    def holds_model(self, existing: list[str]) -> bool:
        """Whether a loader would find a model among the files."""


class Staged(ABC):
    """Output that is not yet at its destination. Leaving its `with` block discards it, unless it was published."""

    @abstractmethod
    def publish(self) -> None:
        """Put the output at its destination, or raise and leave the destination as it was."""

    @abstractmethod
    def discard(self) -> None:
        """Release whatever staging holds. It is safe to call this twice, and after `publish`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.discard()


class StagedFile(Staged):
    """A file that is written in order, from start to end. It serves as a Writer's `Sink`."""

    # The number of bytes written so far.
    size = 0

    @abstractmethod
    def write(self, data: bytes | memoryview, /) -> None:
        """Append the bytes. The caller may reuse the buffer as soon as this returns."""

    def expect(self, least: int, most: int) -> None:
        """Take a hint of the file's size: a lower bound, and a rough upper one."""

    def reread(self) -> ByteSource:
        """Open what has been written so far. This works only if the place's `can_reread` is true."""
        raise NotImplementedError

    def publish_with_companion(self, name: str, data: bytes | None) -> None:
        """Publish this file, and along with it replace the small file `name` beside it, or remove that if no `data`.

        This works only if the place's `can_publish_companions` is true, and inside its `taking_turns`.
        """
        raise NotImplementedError


class FolderHandle(Protocol):
    """Lets another process add files to a staged folder. It can be pickled, and a name may be written again."""

    def stage_file(self, name: str) -> StagedFile: ...


class StagedFolder(Staged):
    """A folder that is filled one file at a time."""

    @abstractmethod
    def stage_file(self, name: str) -> StagedFile:
        """Begin the file with this relative path. Publishing that file only adds it to this folder."""

    def handle(self) -> FolderHandle:
        raise NotImplementedError

    def receive(self, name: str, size: int) -> None:
        """Take over a file that was published through the handle. Raise unless it is there, with this size."""
        raise NotImplementedError

    def ensure_whole(self) -> None:
        """Raise if a file that was added has gone since."""

    def shared_dir(self) -> str | None:
        """A local folder that the users of the handle can write to, and that is discarded with this one."""
        return None


class Place(ABC):
    """The address of a file or a folder: a local path, a key in a bucket, or a path in a model on the Hub."""

    # The path or URL, as messages show it.
    path: str
    # Whether staged output can be read before it is published.
    can_reread = False
    # Whether a file and a companion, such as its sums, can be replaced together, so that `recover` keeps them in step.
    can_publish_companions = False
    # Whether looking at this place takes a request.
    is_remote = False
    # Whether output goes out as it is written, so that it is one file, and can't be taken back.
    is_stream = False
    # Whether `recorded_sha256` may give anything here or below.
    records_sums = False

    @abstractmethod
    def is_folder(self) -> bool:
        """Whether a folder exists here."""

    def is_file(self) -> bool:
        """Whether a file is found here. This lists nothing."""
        try:
            self.open().close()
        except MissingFileError:
            return False
        return True

    def existing_files(self, names: Sequence[str]) -> list[str]:
        """Those of these relative paths at which this folder has a file."""
        found = self.map(lambda name: self.child(name).is_file(), names)
        return [name for name, is_there in zip(names, found, strict=True) if is_there]

    def is_marked_as_folder(self) -> bool:
        """Whether output to this place must be a folder, even if the name has a file's suffix."""
        return self.path.endswith("/")

    @abstractmethod
    def files(self) -> list[str]:
        """Every file below this folder, as sorted relative paths with slashes."""

    @abstractmethod
    def versions(self) -> dict[str, str]:
        """A text for each file that changes whenever the file does.

        A folder gives one for each relative path, a file gives its own under "", and a missing place gives none.
        The Hub versions a model as a whole, so every path in a model gives the commit under "".
        """

    @abstractmethod
    def child(self, name: str) -> "Place":
        """The place at this relative path."""

    @abstractmethod
    def split(self) -> tuple["Place", str]:
        """The folder that holds this place, and its name there."""

    @abstractmethod
    def open(self) -> ByteSource:
        """Open this file for reading. The caller closes it."""

    def recorded_sha256(self) -> str | None:
        """The sum that this file's keeper has on record, if any. It takes no request."""
        return None

    def warnings(self) -> Sequence[str]:
        """Why what is found here may not be all that the user has asked for."""
        return ()

    def map(self, function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
        """Call a function that looks at files near this place. A remote place makes several such calls at once."""
        if not self.is_remote:
            return [function(item) for item in items]
        return side_by_side(function, items)

    def holds(self, other: "Place") -> bool:
        """Whether `other` is this place or lies inside it."""
        return f"{other.path.rstrip('/')}/".startswith(f"{self.path.rstrip('/')}/")

    def scratch_dir(self) -> str | None:
        """A local folder on the same disk as this place, or None if the place is remote."""
        return None

    # The rest concerns writing. A read-only place implements none of it, and `place_at` refuses it as a destination.

    def recover(self) -> None:  # noqa: B027
        """Undo or finish a replacement of this place that an earlier run left half done, and remove what it staged.

        A real run calls this before anything that could refuse it. A dry run never does, so the checks below judge
        the place as it would be after recovery.
        """

    def remove(self) -> None:
        """Delete this file, if it is there."""
        raise NotImplementedError

    def taking_turns(self) -> AbstractContextManager[None]:
        """Let only one run at a time into the block, where the place has locks."""
        return nullcontext()

    def as_file_set(self, is_member: Callable[[str], bool]) -> "Place":
        """The files beside this one whose names `is_member` accepts, which are checked and staged as a folder is."""
        raise NotImplementedError

    def check_file_destination(self, size: int, *, overwrite: bool) -> None:
        """Raise the error that writing a file of this size would raise, as far as that shows without writing."""
        raise NotImplementedError

    def check_folder_destination(self, size: int, guard: Guard, *, overwrite: bool) -> None:
        """Raise the error that writing a folder of this size would raise, as far as that shows without writing."""
        raise NotImplementedError

    def stage_file(self, *, overwrite: bool, fsync: bool) -> StagedFile:
        """Begin a file that will be published at this place."""
        raise NotImplementedError

    def stage_folder(self, guard: Guard, *, overwrite: bool, fsync: bool) -> StagedFolder:
        """Begin a folder that will be published at this place."""
        raise NotImplementedError

    def kept_place(self) -> "Place | None":
        """The hidden folder in which files are kept for this destination, if any can be. It need not exist."""
        return None

    def kept_bytes(self) -> int:
        """The size of all that lies in `kept_place`."""
        return 0

    def remove_kept(self) -> bool:
        """Delete `kept_place`, unless a run is known to be using it. Return whether it is gone."""
        raise NotImplementedError

    def keep_folder(self, settings: "KeptSettings") -> "KeptFolder":
        """A folder that is staged in `kept_place`, where its files outlast the run. This does no I/O."""
        raise NotImplementedError


class KeptSettings(NamedTuple):
    """How a kept folder is to be staged and published."""

    key: str
    guard: Guard
    # The file that makes the model loadable.
    last: str
    overwrite: bool
    fsync: bool


def kept_name(key: str, name: str) -> str:
    import hashlib

    return f"{key}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}"


class KeptFolder(StagedFolder):
    """A staged folder whose files can outlast the run. Call `begin` before anything that changes it.

    They lie side by side in one hidden folder, under names that no loader looks for. Each name begins with a key, which
    stands for the conversion, so runs that would write different bytes never write to the same name. A file is kept
    once it has a record beside it. The caller decides what a record says, and whether to believe it.

    Publishing leaves the hidden files where they are, and removes them only afterwards. So it may be interrupted too.
    """

    def __init__(self, hidden: Place, settings: KeptSettings) -> None:
        self.hidden = hidden
        self._settings = settings
        # The size of each file that will be published.
        self._sizes: dict[str, int] = {}
        # Whether the hidden folder is gone, after publishing.
        self.is_removed = False

    @abstractmethod
    def check_destination(self, size: int) -> None:
        """As `Place.check_folder_destination`, but making allowance for what earlier runs have left."""

    @abstractmethod
    def begin(self) -> Self:
        """Take the hidden folder over. The caller must discard this in the end."""

    @abstractmethod
    def contents(self) -> dict[str, int]:
        """The size of each file that lies in the hidden folder now."""

    @abstractmethod
    def add_record(self, name: str, data: bytes) -> None:
        """Keep the file that has been added under this name."""

    @abstractmethod
    def remove_unused(self) -> None:
        """Delete what earlier runs have left, and this one will neither take up nor replace."""

    def file(self, name: str) -> Place:
        return self.hidden.child(kept_name(self._settings.key, name))

    def record(self, name: str) -> Place:
        return self.hidden.child(kept_name(self._settings.key, name) + RECORD_SUFFIX)

    def take_up(self, name: str, size: int) -> None:
        """Add a file that an earlier run has kept."""
        self._sizes[name] = size

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self.record(name).remove()
            self.file(name).remove()
            self._sizes.pop(name, None)

    def _in_order(self) -> list[str]:
        return sorted(self._sizes, key=lambda name: name == self._settings.last)


class Nowhere(Place):
    """A place with nothing in it or near it, so that a search for a config or a neighbouring file finds none."""

    def __init__(self, path: str) -> None:
        self.path = path

    def is_folder(self) -> bool:
        return False

    def is_marked_as_folder(self) -> bool:
        return False

    def files(self) -> list[str]:
        return []

    def versions(self) -> dict[str, str]:
        return {}

    def child(self, name: str) -> Place:
        return Nowhere(name)

    def split(self) -> tuple[Place, str]:
        return Nowhere(self.path), self.path.rpartition("/")[2]

    def open(self) -> ByteSource:
        raise MissingFileError(
            "this file is needed too, and a file object has no folder to find it in",
            "Pass the checkpoint's path instead.",
            path=self.path,
        )

    def holds(self, other: Place) -> bool:
        return False


class InMemory(Nowhere):
    """A side file that a transform has made, for the code that reads such files."""

    def __init__(self, path: str, data: bytes) -> None:
        super().__init__(path)
        self._data = data

    def open(self) -> ByteSource:
        return MemorySource(self._data, self.path)
