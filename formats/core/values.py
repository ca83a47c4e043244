"""The interface of a value source, and the source of a tensor that has no values to give."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence

from weightcast.formats.common.errors import Error
from weightcast.formats.core.cursor import Cursor
from weightcast.formats.core.read_pass import ReadPass
from weightcast.formats.core.storage import Storage


class Values(ABC):
    __slots__ = ()

    @abstractmethod
    def open(self, read_pass: ReadPass, in_order: bool) -> Cursor:
        """`in_order` promises that every byte will be asked for once, in order. Pieces hold whole elements."""

    @abstractmethod
    def storages(self) -> Sequence[Storage]: ...

    def identity(self) -> Hashable:
        """Equal for two sources that are the same view of the same storage."""
        return self

    def validate(self, read_pass: ReadPass) -> None:  # noqa: B027
        """Check the rules that checksums don't cover, without producing the values."""

    def refusal(self) -> Error | None:
        """Why the values can't be had, if they can't."""
        return None


class Unreadable(Values):
    """Stands behind a tensor that can be listed but not converted."""

    def __init__(self, error: Error, storages: Sequence[Storage] = ()) -> None:
        self._error = error
        self._storages = storages

    def open(self, read_pass: ReadPass, in_order: bool) -> Cursor:
        raise self.refusal()

    def storages(self) -> Sequence[Storage]:
        return self._storages

    def refusal(self) -> Error:
        # A new one each time, since callers add the place to it.
        return type(self._error)(self._error.cause, self._error.remedy)
