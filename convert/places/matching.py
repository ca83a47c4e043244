"""A destination that is compared with instead of written. Output is deterministic, so this tells our own work."""

from weightcast.formats.common.errors import destination_exists
from weightcast.formats.io.byte_source import ByteSource
from weightcast.places.base import Guard, Place, StagedFile, StagedFolder


class MatchingPlace(Place):
    """Publishing here succeeds just if the place already holds exactly what would have been written."""

    def __init__(self, inner: Place) -> None:
        self._inner = inner
        self.path = inner.path

    def is_folder(self) -> bool:
        return self._inner.is_folder()

    def is_marked_as_folder(self) -> bool:
        return self._inner.is_marked_as_folder()

    def files(self) -> list[str]:
        return self._inner.files()

    def versions(self) -> dict[str, str]:
        return self._inner.versions()

    def child(self, name: str) -> Place:
        return MatchingPlace(self._inner.child(name))

    def split(self) -> tuple[Place, str]:
        return self._inner.split()

    def open(self) -> ByteSource:
        return self._inner.open()

    def scratch_dir(self) -> str | None:
        return self._inner.scratch_dir()

    def check_file_destination(self, size: int, *, overwrite: bool) -> None:
        pass

    def check_folder_destination(self, size: int, guard: Guard, *, overwrite: bool) -> None:
        pass

    def stage_file(self, *, overwrite: bool, fsync: bool) -> StagedFile:
        return _MatchingFile(self.open())

    def stage_folder(self, guard: Guard, *, overwrite: bool, fsync: bool) -> StagedFolder:
        return _MatchingFolder(self)


class _MatchingFile(StagedFile):
    def __init__(self, existing: ByteSource) -> None:
        self._existing = existing

    def write(self, data: bytes | memoryview, /) -> None:
        existing, start = self._existing, self.size
        self.size += len(data)
        existing.read_ahead(start, existing.size)
        if self.size > existing.size or existing.read(start, len(data)) != bytes(data):
            raise destination_exists(existing.path)

    def publish(self) -> None:
        if self.size != self._existing.size:
            raise destination_exists(self._existing.path)

    def discard(self) -> None:
        self._existing.close()


class _MatchingFolder(StagedFolder):
    def __init__(self, place: MatchingPlace) -> None:
        self._place = place
        self._unmatched = set(place.files())

    def stage_file(self, name: str) -> StagedFile:
        if name not in self._unmatched:
            raise destination_exists(self._place.path)
        self._unmatched.remove(name)
        return _MatchingFile(self._place.child(name).open())

    def publish(self) -> None:
        if self._unmatched:
            raise destination_exists(self._place.path)

    def discard(self) -> None:
        pass
