"""A staged folder whose files can outlast the run that wrote them.

They lie side by side in one hidden folder, under names that no loader looks for. Each name begins with a key, which
stands for the conversion, so runs that would write different bytes never write to the same name. A file is kept once
it has a record beside it. The caller decides what a record says, and whether to believe it.

Publishing leaves the hidden files where they are, and removes them only afterwards. So it may be interrupted too.
"""

import hashlib
import os
from abc import abstractmethod
from collections.abc import Iterable
from typing import NamedTuple, Self

from weightcast.places.base import Guard, Place, StagedFolder

RECORD_SUFFIX = ".json"
# This file is there while a run publishes.
PUBLISHING = "publishing"


class KeptSettings(NamedTuple):
    """How a kept folder is to be staged and published."""

    key: str
    guard: Guard
    # The file that makes the model loadable.
    last: str
    overwrite: bool
    fsync: bool


def kept_name(key: str, name: str) -> str:
    return f"{key}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}"


class KeptFolder(StagedFolder):
    """Call `begin` before anything that changes it. Discarding it leaves each file that has a record."""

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
        """Make room, by deleting whatever has not been added or taken up by this run."""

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
