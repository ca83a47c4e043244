"""The values of a delta's tensors. contributing/delta-encoding.md specifies the encoding.

A tensor is cut into frames, and each frame is stored as its difference from the same frame of the base. A table gives
the digests of every frame before and after, and the index gives the digests of the table's two columns. So a wrong
base is told from a damaged delta in whichever frame is read.

A chain is one node. It reads a frame of the full checkpoint, applies each link to it in place, and hashes it only
before the first link and after the last. The links are hashed one by one only to find which of them is damaged.
"""

import struct
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from weightcast.formats.common.errors import DamagedError, Error, OptionError, located
from weightcast.formats.dtypes.blocks import BlockType
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.byte_source import Extent
from weightcast.formats.ops.passthrough import unreported
from weightcast.formats.streaming.cursor import Cursor, WholeGrainsCursor, Work
from weightcast.formats.streaming.read_pass import ReadPass
from weightcast.formats.streaming.storage import Storage
from weightcast.formats.streaming.values import Read, Values
from weightcast.formats.streaming.view import Whole

# What `Index.format` says of a delta.
FORMAT = "ztensor-delta"
FRAME_BYTES = 1 << 20
# A frame's stored size, and its digests in the base and in the result.
ROW = struct.Struct("<IQQ")
LARGEST_STORED_FRAME = FRAME_BYTES + 64
# A frame takes many short calls of numpy, so further threads would wait for each other, with 10 MiB or more each.
_USEFUL_THREADS = 4


def digest_of_frames(digests: Iterable[int]) -> int:
    """A tensor's digest, from the XXH3-64 of each of its frames."""
    return xxh3_64_intdigest(array("Q", digests).tobytes())


def table_bytes(size: int) -> int:
    return -(-size // FRAME_BYTES) * ROW.size


class Link(NamedTuple):
    """What one delta holds of one tensor."""

    # The stored frames, and then their table.
    storage: Storage
    digest: int
    # The digest and the name of the base's tensor. The digest is None for a tensor that needs no base.
    base_digest: int | None
    base_name: str


@dataclass(frozen=True, slots=True)
class Rebuilt(Values):
    """The values that `links` make of `base`, one after another. A Reader gives one link and no base."""

    size: int = field()
    kind: DType | BlockType
    links: tuple[Link, ...]
    base: Values | None = None
    base_path: str = field(default="", compare=False, repr=False)

    def __hash__(self) -> int:
        return hash(self.links[-1])

    @property
    def inputs(self) -> Sequence[Values]:
        return () if self.base is None else (self.base,)

    def reads(self, in_order: bool) -> Iterable[Read | Extent]:
        yield from (Read(node, in_order) for node in self.inputs)
        for storage in (link.storage for link in self.links):
            start = storage.find_offset()
            yield (storage.source, start, start + storage.size) if in_order else Read(Whole(storage), False)

    def find_storages(self) -> Sequence[Storage]:
        return [*(self.base.find_storages() if self.base else ()), *(link.storage for link in self.links)]

    def refusal(self) -> Error | None:
        if self.base is None and self.links[0].base_digest is not None:
            cause = "it is stored as a difference from another checkpoint"
            return OptionError(cause, "Name that checkpoint with --base.", path=self.links[0].storage.source.path)
        return self.base.refusal() if self.base else None

    def _make_cursor(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        if refusal := self.refusal():
            raise refusal
        cursor = _RebuildingCursor(self, read_pass, in_order)
        if in_order and cut % FRAME_BYTES and self.size > cut:
            return WholeGrainsCursor(cursor, FRAME_BYTES, self.size, read_pass, in_order)
        return cursor


def bound(values: Rebuilt, base: Values, base_path: str) -> Rebuilt:
    """Give a delta's tensor its base. If that is a delta's tensor too, the two become one chain."""
    first = values.links[0]
    if first.base_digest is None:
        return values
    if base.size != values.size:
        raise _wrong_base(base_path, first)
    if not isinstance(base, Rebuilt) or base.kind != values.kind:
        return replace(values, base=base, base_path=base_path)
    last = base.links[-1]
    if last.digest != first.base_digest:
        raise _wrong_base(base_path, first)
    earlier = base.links[:-1] if last.digest == last.base_digest else base.links
    return replace(base, links=earlier + values.links)


def _wrong_base(base_path: str, link: Link) -> DamagedError:
    return DamagedError(
        f"its values are not those that the delta {link.storage.source.path} was made from",
        "A delta in between may be missing from the bases. If none is, this is the wrong checkpoint, or is damaged.",
        path=base_path,
    )


class _Table:
    """Where a link's frames lie, and their digests."""

    def __init__(self, link: Link, size: int, read_pass: ReadPass, in_order: bool) -> None:
        self.link = link
        self.path = link.storage.source.path
        self._source, start = read_pass.locate(link.storage, scattered=not in_order)
        end = start + link.storage.size - table_bytes(size)
        rows = list(ROW.iter_unpack(self._source.read(end, table_bytes(size))))
        self.starts = array("Q", accumulate((row[0] for row in rows), initial=start))
        self.before, self.after = array("Q", [row[1] for row in rows]), array("Q", [row[2] for row in rows])
        if (
            self.starts[-1] != end
            or any(row[0] > LARGEST_STORED_FRAME for row in rows)
            or digest_of_frames(self.after) != link.digest
            or link.base_digest not in (None, digest_of_frames(self.before))
        ):
            raise DamagedError("its table of frames fails its check", path=self.path)

    def read(self, number: int) -> memoryview:
        start, stop = self.starts[number : number + 2]
        if start == stop:
            return memoryview(b"")
        self._source.read_ahead(start, self.starts[-1])
        return memoryview(self._source.read(start, stop - start))


class _LastFrame:
    """The frame of which a worker last took only a part. Its next request is likely to be for the rest."""

    def __init__(self) -> None:
        self.key: tuple[Rebuilt, int] | None = None
        self.data = memoryview(bytearray(FRAME_BYTES))
        self.work = Work()


class _RebuildingCursor(Cursor):
    def __init__(self, node: Rebuilt, read_pass: ReadPass, in_order: bool) -> None:
        self._node = node
        self._read_pass = read_pass
        read_pass.useful_threads = _USEFUL_THREADS
        self._tables = [_Table(link, node.size, read_pass, in_order) for link in node.links]
        self._base = unreported(node.base).open(read_pass, in_order, FRAME_BYTES) if node.base else None
        self.step = max(1, read_pass.chunk_bytes // FRAME_BYTES) * FRAME_BYTES

    def fill(self, out: memoryview, start: int, work: Work) -> None:
        if self._base and not self._node.size:
            self._base.fill(out, 0, work)
        while out:
            number, within = divmod(start, FRAME_BYTES)
            size = min(FRAME_BYTES, self._node.size - number * FRAME_BYTES)
            count = min(len(out), size - within)
            if count == size:
                self._rebuild(out[:size], number, work)
            else:
                last = work.tool(_LastFrame)
                if last.key != (self._node, number):
                    last.key = None
                    self._rebuild(last.data[:size], number, last.work)
                    last.work.commit()
                    last.key = self._node, number
                out[:count] = last.data[within : within + count]
            out, start = out[count:], start + count

    def _rebuild(self, out: memoryview, number: int, work: Work) -> None:
        base, tables = None, self._tables
        if self._base:
            base = work.borrow(len(out))
            self._base.fill(base, number * FRAME_BYTES, work)
            if xxh3_64_intdigest(base) != tables[0].before[number]:
                raise _wrong_base(self._node.base_path, tables[0].link)
        try:
            self._apply(tables, out, base, number, work, checks_each=False)
        except DamagedError:
            # A damaged link may show only in a later one.
            self._apply(tables, out, base, number, work, checks_each=True)

    def _apply(
        self,
        tables: Sequence[_Table],
        out: memoryview,
        base: memoryview | None,
        number: int,
        work: Work,
        checks_each: bool,
    ) -> None:
        from weightcast.formats.ztensor.delta_frames import FrameDecoder

        if base is None:
            out[:] = bytes(len(out))
        else:
            out[:] = base
        decoder = FrameDecoder(out, self._node.kind, work)
        for table in tables:
            self._read_pass.ensure_running()
            with located(path=table.path):
                decoder.apply(table.read(number))
                if (checks_each or table is tables[-1]) and xxh3_64_intdigest(out) != table.after[number]:
                    raise DamagedError("one of its frames fails its XXH3 checksum")


class BaseFrames(list[memoryview]):
    """The base's frames for the piece that a worker has just filled, from the last to the first."""


@dataclass(frozen=True, slots=True)
class BesideBase(Values):
    """Gives `input` as it is, and leaves the same frames of `base` in the worker's `BaseFrames`, for the Writer."""

    input: Values
    base: Values

    @property
    def size(self) -> int:
        return self.input.size

    @property
    def inputs(self) -> Sequence[Values]:
        return self.input, self.base

    def _make_cursor(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        return _BesideBaseCursor(self, read_pass, in_order, cut)

    # The inputs cope with any cut by themselves, and a spill would lose the base's frames.
    open = _make_cursor


class _BesideBaseCursor(Cursor):
    def __init__(self, node: BesideBase, read_pass: ReadPass, in_order: bool, cut: int) -> None:
        read_pass.useful_threads = _USEFUL_THREADS
        self._input = node.input.open(read_pass, in_order, cut)
        self._base = unreported(node.base).open(read_pass, in_order, cut)
        self.step = min(self._input.step, self._base.step)

    def fill(self, out: memoryview, start: int, work: Work) -> None:
        self._input.fill(out, start, work)
        base = work.borrow(len(out))
        self._base.fill(base, start, work)
        work.tool(BaseFrames)[:] = [base[at : at + FRAME_BYTES] for at in reversed(range(0, len(base), FRAME_BYTES))]
