"""Sources that compute each element from the same element of another source."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence

from weightcast.formats.cursors import Cursor, Work
from weightcast.formats.errors import Error
from weightcast.formats.session import Session
from weightcast.formats.storage import Storage
from weightcast.formats.values.base import Values


class Mapped(Values):
    __slots__ = ("in_size", "inner", "out_size")

    def __init__(self, inner: Values, in_size: int, out_size: int) -> None:
        self.inner = inner
        self.in_size = in_size
        self.out_size = out_size

    @abstractmethod
    def apply(self, out: memoryview, data: memoryview, work: Work) -> None: ...

    def open(self, session: Session, in_order: bool) -> Cursor:
        inner = self.inner.open(session, in_order)
        fused = inner.narrowed(self.out_size, self.apply) if self.out_size < self.in_size else None
        return fused or _MappingCursor(self, inner, session)

    def storages(self) -> Sequence[Storage]:
        return self.inner.storages()

    def identity(self) -> Hashable:
        return type(self), self.inner.identity()

    def validate(self, session: Session) -> None:
        self.inner.validate(session)

    def refusal(self) -> Error | None:
        return self.inner.refusal()


class _MappingCursor(Cursor):
    def __init__(self, mapped: Mapped, inner: Cursor, session: Session) -> None:
        self._mapped = mapped
        self._inner = inner
        self.step = min(inner.step * mapped.out_size // mapped.in_size, max(inner.step, session.band_bytes // 2))

    def fill(self, out: memoryview, start: int, work: Work) -> None:
        mapped = self._mapped
        data = work.borrow(len(out) // mapped.out_size * mapped.in_size)
        self._inner.fill(data, start // mapped.out_size * mapped.in_size, work)
        mapped.apply(out, data, work)
