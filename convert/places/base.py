"""What the rest of weightcast may ask of a place, and of output that is not yet published."""

from abc import ABC, abstractmethod
from types import TracebackType
from typing import Protocol, Self

from weightcast.formats.io.byte_source import ByteSource


class Guard(Protocol):
    """Judges the files of an existing folder that a conversion is about to replace."""

    def ensure_replaceable(self, existing: list[str]) -> None:
        """Raise if any of them must not be deleted."""

    def holds_model(self, existing: list[str]) -> bool:
        """Whether a loader would find a model among them."""


class Staged(ABC):
    """Output that nobody can see yet. Leaving its `with` block discards whatever was not published."""

    @abstractmethod
    def publish(self) -> None: ...

    @abstractmethod
    def discard(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.discard()


class StagedFile(Staged):
    """A Sink."""

    size = 0

    @abstractmethod
    def write(self, data: bytes | memoryview, /) -> None: ...

    def expect(self, least: int, most: int) -> None:
        """Learn the least that will be written, and roughly the most."""

    def reread(self) -> ByteSource:
        """What has been written, as the place holds it. Only where the Place `can_reread`."""
        raise NotImplementedError


class StagedFolder(Staged):
    @abstractmethod
    def stage_file(self, name: str) -> StagedFile:
        """Publishing that file only adds it to this folder. Add a model's entry file last."""


class Place(ABC):
    path: str
    # Whether staged output can be read before it is published.
    can_reread = False

    @abstractmethod
    def is_folder(self) -> bool: ...

    def is_marked_as_folder(self) -> bool:
        """Whether a destination is a folder whatever its suffix."""
        return self.path.endswith("/")

    @abstractmethod
    def files(self) -> list[str]:
        """Every file below this folder, as sorted relative paths with slashes."""

    @abstractmethod
    def versions(self) -> dict[str, str]:
        """Text that changes when a file does: for each file below, or under "" for this one. Empty if absent."""

    @abstractmethod
    def child(self, name: str) -> "Place": ...

    @abstractmethod
    def split(self) -> tuple["Place", str]:
        """The folder that holds this place, and its name there."""

    @abstractmethod
    def open(self) -> ByteSource: ...

    def holds(self, other: "Place") -> bool:
        """Whether `other` is this place or lies inside it."""
        return f"{other.path.rstrip('/')}/".startswith(f"{self.path.rstrip('/')}/")

    def scratch_dir(self) -> str | None:
        """A local folder with as much room as this place, if there is one."""
        return None

    # A place that can only be read has none of these, and `place_at` never gives it for writing.

    def recover(self) -> None:  # noqa: B027
        """Undo or finish a replacement of this place that an earlier run left half done.

        A real run calls this before anything that could refuse it. A dry run never does, so the checks below judge
        the place as it would be after recovery.
        """

    def check_file_destination(self, size: int, *, overwrite: bool) -> None:
        """Raise what staging and publishing a file of this size would, as far as can be told without writing."""
        raise NotImplementedError

    def check_folder_destination(self, size: int, guard: Guard, *, overwrite: bool) -> None:
        raise NotImplementedError

    def stage_file(self, *, overwrite: bool, fsync: bool) -> StagedFile:
        raise NotImplementedError

    def stage_folder(self, guard: Guard, *, overwrite: bool, fsync: bool) -> StagedFolder:
        raise NotImplementedError
