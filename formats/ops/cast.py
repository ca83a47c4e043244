"""A source cast to another float type."""

from weightcast.formats.core.cursor import Work
from weightcast.formats.core.values import Values
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops.blockwise import Mapped


class Cast(Mapped):
    """Counts what it loses, and leaves refusing to its owner.

    A flipped bit often looks like an overflow, so the checksum must have its say first.
    """

    __slots__ = ("_converter", "_source", "_target", "flushed", "overflowed")

    def __init__(self, inner: Values, source: DType, target: DType, converter: DTypeConverter) -> None:
        super().__init__(inner, source.itemsize, target.itemsize)
        self._source = source
        self._target = target
        self._converter = converter
        self.overflowed = 0
        self.flushed = 0

    @property
    def is_refused(self) -> bool:
        return self.overflowed > 0 and self._converter.on_overflow == "error"

    def apply(self, out: memoryview, data: memoryview, work: Work) -> None:
        overflowed, flushed = self._converter._cast_into(out, data, self._source, self._target)
        if overflowed or flushed:
            work.defer(self._count, overflowed, flushed)

    def _count(self, overflowed: int, flushed: int) -> None:
        self.overflowed += overflowed
        self.flushed += flushed
