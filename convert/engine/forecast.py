"""Forecasts which ranges of remote files the pipeline will read for some tensors, and in which order.

Each node declares what it reads. For the views at the leaves, this follows the decisions of `ReadPass`.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from weightcast.common.stopping import side_by_side
from weightcast.engine.remote import RemoteSource
from weightcast.formats.common.errors import DamagedError, MissingFileError, UnsupportedError
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.io.byte_source import ByteSource, Extent
from weightcast.formats.ops.passthrough import Deferred
from weightcast.formats.streaming.storage import Storage, can_check_in_parts, gaps
from weightcast.formats.streaming.values import Read, ReadAhead, Values
from weightcast.formats.streaming.view import View

# Where data is wrapped in headers of unknown length, those are expected within this many bytes of either end.
_EDGE_BYTES = 4 << 10
# The pipeline meets these faults again, and reports them in their turn and with their tensor.
_FAULTS_OF_THE_FILE = (DamagedError, MissingFileError, UnsupportedError)

_Item = TypeVar("_Item")
# When a range is read, as two fractions of its sweep.
_Time = tuple[float, float]
_THROUGHOUT: _Time = (0, 1)


class Need(NamedTuple):
    """A range that is read at an even pace during some of a sweep."""

    source: RemoteSource
    start: int
    stop: int
    time: _Time
    # Whether each byte is read exactly once. A header's bytes may be skipped, or read twice.
    is_exact: bool


class Sweep(NamedTuple):
    """The reading of one cursor from its start to its end, for the tensor with this number."""

    tensor: int
    needs: list[Need]


class _StoredRange(NamedTuple):
    """A range of a storage's stored bytes, whose place in the file may still be unknown."""

    storage: Storage
    start: int
    stop: int


_Reads = list[tuple[_StoredRange | Extent, _Time]]


def forecast(runs: Sequence[Sequence[Tensor]], verify: bool, shares_buffers: bool = False) -> list[Sweep]:
    """The sweeps of several runs that share one scratch. Tensors are numbered through all the runs."""
    walk, found = _Walk(verify), defaultdict[int, list[_Reads]](list)
    for run in runs:
        walk.last_of_run += len(run)
        for number, tensor in enumerate(run, len(found)):
            walk.sweeps = found[number]
            walk.sweep(tensor.values)
    for storage, last in () if shares_buffers else walk.last_readers.items():
        found[last] += [[(read, _THROUGHOUT)] for read in walk.rest_of(storage)]
    reads = (read for sweeps in found.values() for sweep in sweeps for read, _ in sweep)
    storages = (read.storage for read in reads if isinstance(read, _StoredRange) and _wrapping(read) is None)
    _read_early(Storage.find_offset, (each for each in storages if callable(each.offset)))
    return [Sweep(number, needs) for number, sweeps in found.items() for sweep in sweeps for needs in _placed(sweep)]


def load_deferred(tensors: Iterable[Tensor]) -> None:
    """Read the remote indexes that lie among the tensors' data, for a caller that is about to ask for all storages."""
    nodes = [tensor.values for tensor in tensors]
    for node in nodes:
        nodes += node.inputs
    unread = (node for node in nodes if isinstance(node, Deferred) and not node.loaded)
    _read_early(Deferred.find_storages, (node for node in unread if node.extent and not node.extent[0].reads_are_cheap))


class _Walk:
    """Goes through values as opening them would, and remembers what the scratch and the checks would remember."""

    def __init__(self, verify: bool) -> None:
        self._verify = verify
        self._checked: set[Storage] = set()
        self._kept: set[Hashable] = set()
        self._reported: set[Values] = set()
        # The ranges that have been read of each flat buffer whose checksum is put together from parts.
        self._shares: dict[Storage, list[tuple[int, int]]] = defaultdict(list)
        # For each of those buffers, the last tensor of the last run that reads it.
        self.last_readers: dict[Storage, int] = {}
        self.last_of_run = -1
        self.sweeps: list[_Reads] = []

    def rest_of(self, storage: Storage) -> Iterator[_StoredRange]:
        """What no tensor takes of a flat buffer, but its checksum needs."""
        rest = gaps(sorted(self._shares[storage]), 0, storage.size) if self._needs_check(storage) else ()
        return (_StoredRange(storage, *gap) for gap in rest)

    def sweep(self, values: Values) -> None:
        self.sweeps.append(self._walk(values, True, _THROUGHOUT))

    def _walk(self, node: Values, in_order: bool, time: _Time) -> _Reads:
        if isinstance(node, View):
            return self._walk_view(node, in_order, time)
        if node.has_findings and node not in self._reported:
            self._reported.add(node)
            if not in_order:
                self.sweep(node)
        reads: _Reads = []
        for read in node.reads(in_order):
            if isinstance(read, Read | ReadAhead) and read.key is not None:
                if read.key in self._kept:
                    continue
                self._kept.add(read.key)
            if isinstance(read, Read):
                begins, ends = (time[0] + (time[1] - time[0]) * fraction for fraction in read.during)
                reads += self._walk(read.values, read.in_order, (begins, ends))
            elif isinstance(read, ReadAhead):
                self.sweep(read.values)
            else:
                reads.append((read, time))
        return reads

    def _walk_view(self, view: View, in_order: bool, time: _Time) -> _Reads:
        storage = view.storage
        if storage.source.reads_are_cheap or storage in self._kept:
            return []
        is_plain = in_order and not view.axes
        if is_plain and view.size == storage.size:
            return [(self._stream(storage), time)]
        if not is_plain or storage.decoder:
            self.sweeps.append([(self._stream(storage), _THROUGHOUT)])
            self._kept.add(storage)
            return []
        if view.is_share and self._needs_check(storage) and can_check_in_parts(storage):
            self._shares[storage].append((view.offset, view.offset + view.size))
            self.last_readers[storage] = self.last_of_run
        else:
            self._check_first(storage.envelope)
            self._check_first(storage)
        return [(_StoredRange(storage, view.offset, view.offset + view.size), time)]

    def _stream(self, storage: Storage) -> _StoredRange:
        self._check_first(storage.envelope)
        self._checked.add(storage)
        return _StoredRange(storage, 0, storage.stored_size)

    def _needs_check(self, storage: Storage) -> bool:
        return self._verify and not storage.verified and storage not in self._checked

    def _check_first(self, storage: Storage | None) -> None:
        if storage and self._needs_check(storage):
            self.sweeps.append([(self._stream(storage), _THROUGHOUT)])


def _wrapping(read: _StoredRange) -> Extent | None:
    """Where a whole storage lies with its header, if that header is unread. One request then gets both."""
    size, extent = read.storage.stored_size, getattr(read.storage.offset, "extent", None)
    return extent(size) if extent and read.stop - read.start == size else None


def _read_early(read: Callable[[_Item], object], items: Iterable[_Item]) -> None:
    def attempt(item: _Item) -> None:
        with suppress(*_FAULTS_OF_THE_FILE):
            read(item)

    side_by_side(attempt, dict.fromkeys(items))


def _placed(reads: _Reads) -> Iterator[list[Need]]:
    """A sweep's headers, which are read when its cursors are opened, and then its data."""
    headers, data = [], []
    for read, time in reads:
        wrapping = _wrapping(read) if isinstance(read, _StoredRange) else read
        if wrapping is not None:
            file, start, stop = wrapping
        elif isinstance(read, _StoredRange) and isinstance(offset := read.storage.offset, int):
            file, start, stop = read.storage.source, offset + read.start, offset + read.stop
        else:
            continue
        if (origin := _origin(file)) is None:
            continue
        source, shift = origin
        start, stop = start + shift, min(stop + shift, source.size)
        if wrapping is not None:
            head_stop = min(stop, start + _EDGE_BYTES)
            tail_start = max(head_stop, stop - _EDGE_BYTES)
            headers += [Need(source, *edge, _THROUGHOUT, False) for edge in ((start, head_stop), (tail_start, stop))]
            start, stop = head_stop, tail_start
        data.append(Need(source, start, stop, time, True))
    for needs in (headers, data):
        if filled := [need for need in needs if need.start < need.stop]:
            yield filled


def _origin(file: ByteSource) -> tuple[RemoteSource, int] | None:
    with suppress(*_FAULTS_OF_THE_FILE):
        source, shift = file.underlying()
        if isinstance(source, RemoteSource):
            return source, shift
    return None
