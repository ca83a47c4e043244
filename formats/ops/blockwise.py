"""Sources that compute each element from the same element of another source."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence

from weightcast.formats.common.errors import Error
from weightcast.formats.core.cursor import Cursor, Work
from weightcast.formats.core.read_pass import ReadPass
from weightcast.formats.core.storage import Storage
from weightcast.formats.core.values import Values


class Mapped(Values):
    __slots__ = ("in_size", "inner", "out_size")

    def __init__(self, inner: Values, in_size: int, out_size: int) -> None:
        self.inner = inner
        self.in_size = in_size
        self.out_size = out_size

    @abstractmethod
    def apply(self, out: memoryview, data: memoryview, work: Work) -> None: ...

    def open(self, read_pass: ReadPass, in_order: bool) -> Cursor:
        inner = self.inner.open(read_pass, in_order)
        fused = inner.narrowed(self.out_size, self.apply) if self.out_size < self.in_size else None
        return fused or _MappingCursor(self, inner, read_pass)

    def storages(self) -> Sequence[Storage]:
        return self.inner.storages()

    def identity(self) -> Hashable:
        return type(self), self.inner.identity()

    def validate(self, read_pass: ReadPass) -> None:
        self.inner.validate(read_pass)

    def refusal(self) -> Error | None:
        return self.inner.refusal()


class _MappingCursor(Cursor):
    def __init__(self, mapped: Mapped, inner: Cursor, read_pass: ReadPass) -> None:
        self._mapped = mapped
        self._inner = inner
        self.step = min(inner.step * mapped.out_size // mapped.in_size, max(inner.step, read_pass.band_bytes // 2))

    def fill(self, out: memoryview, start: int, work: Work) -> None:
        mapped = self._mapped
        data = work.borrow(len(out) // mapped.out_size * mapped.in_size)
        self._inner.fill(data, start // mapped.out_size * mapped.in_size, work)
        mapped.apply(out, data, work)
