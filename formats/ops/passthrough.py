"""The nodes that give their input's bytes as they are, and only change when those are read or who reports on them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from weightcast.formats.io.byte_source import Extent
from weightcast.formats.streaming.cursor import Cursor, RawCursor
from weightcast.formats.streaming.read_pass import ReadPass
from weightcast.formats.streaming.storage import Storage
from weightcast.formats.streaming.values import OfOneInput, Read, ReadAhead, Values
from weightcast.formats.streaming.view import View

_NO_TENSOR = ""


@dataclass(frozen=True, slots=True, eq=False)
class Deferred(Values):
    """Stands for the values that `load` finds, such as a chunk of a distributed checkpoint, which is a zip of its own.

    Listing the tensors then reads none of those indexes. This node equals only itself.
    """

    size: int = field()
    load: Callable[[], Values]
    # Where the index and the data lie together.
    extent: Extent | None = None
    loaded: list[Values] = field(default_factory=list, init=False, repr=False)

    def reads(self, in_order: bool) -> Iterable[Read | ReadAhead | Extent]:
        if self.loaded:
            return [Read(self.loaded[0], in_order)]
        if not in_order:
            return [ReadAhead(self, key=self)]
        return [self.extent] if self.extent else []

    @property
    def is_cheap_to_read_again(self) -> bool:
        return self._load_once().is_cheap_to_read_again

    def _make_cursor(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        return self._load_once().open(read_pass, in_order, cut)

    def find_storages(self) -> Sequence[Storage]:
        return self._load_once().find_storages()

    def _load_once(self) -> Values:
        # If two threads load at once, both go on with the first result.
        if not self.loaded:
            self.loaded.append(self.load())
        return self.loaded[0]


class Spilled(OfOneInput):
    """Makes its input once, into the scratch file, for many later reads of small parts.

    This pays where each part would cost as much as the whole, as one slice along the innermost axis does.
    """

    __slots__ = ()

    def reads(self, in_order: bool) -> Iterable[ReadAhead]:
        return [ReadAhead(self.input, key=self.input)]

    def _make_cursor(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        return RawCursor(*self.input.spill(read_pass), self.size, read_pass.chunk_bytes)


def unreported(values: Values) -> Values:
    """The same bytes. A weight's codes and its scales both read its cast, whose overflows must count only once."""
    return values if isinstance(values, View) else _Unreported(values)


def open_unreported(
    start: Callable[[ReadPass, bool, int], Cursor], read_pass: ReadPass, in_order: bool, cut: int
) -> Cursor:
    """Call a node's `open`, and give the current tensor none of the findings."""
    name, read_pass.tensor_name = read_pass.tensor_name, _NO_TENSOR
    try:
        return start(read_pass, in_order, cut)
    finally:
        read_pass.tensor_name = name


class _Unreported(OfOneInput):
    __slots__ = ()
    reported_inputs = ()

    @property
    def grain(self) -> int:
        return self.input.grain

    def _make_cursor(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        return open_unreported(self.input.open, read_pass, in_order, cut)

    # The input copes with any cut by itself.
    open = _make_cursor
