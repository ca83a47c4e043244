"""Gathers a strided view into row-major order, in bounded memory.

A piece of the output is a few boxes. Each box is read a tile at a time, as runs of nearby bytes, and each tile is then
scattered to its place while it is still in the CPU's cache. Pieces are made large enough for the runs to be long.
"""

from collections.abc import Sequence

from weightcast.formats.boxes import Axis, copy_strided, dense_strides, dot, row_major_boxes
from weightcast.formats.cursors import Cursor, Work
from weightcast.formats.session import Session
from weightcast.formats.sources import ByteSource

_TILE_BYTES = 256 << 10
# A system call costs about as much as copying this many bytes, so smaller gaps are read rather than skipped.
_WIDEST_GAP = 2048
_GOOD_RUN_BYTES = 4096
_CACHE_LINE = 64


class GatheringCursor(Cursor):
    def __init__(
        self, source: ByteSource, offset: int, axes: Sequence[tuple[int, int]], item_size: int, session: Session
    ) -> None:
        self._source = source
        self._offset = offset
        self._item_size = item_size
        self._shape = [count for count, _ in axes]
        self._strides = [stride for _, stride in axes]
        self._out_strides = dense_strides(self._shape, item_size)
        self._session = session
        densest = min(range(len(axes)), key=lambda axis: (self._strides[axis] == 0, self._strides[axis]))
        rows = min(self._shape[densest], -(-_GOOD_RUN_BYTES // max(item_size, self._strides[densest])))
        row_bytes = self._out_strides[densest]
        step = min(max(rows * row_bytes, session.chunk_bytes), session.band_bytes)
        self.step = step - step % row_bytes or step

    def fill(self, out: memoryview, start: int, work: Work) -> None:
        tile = work.borrow(_TILE_BYTES)
        size = self._item_size
        for first, corner, shape in row_major_boxes(self._shape, start // size, (start + len(out)) // size):
            axes = sorted(zip(shape, self._strides, self._out_strides, strict=True), key=lambda axis: -axis[1])
            self._gather(out[first * size - start :], self._offset + dot(corner, self._strides), axes, tile)

    def _gather(self, out: memoryview, offset: int, axes: list[Axis], tile: memoryview) -> None:
        """`axes` go from the widest stride in the source to the narrowest."""
        axes = [axis for axis in axes if axis[0] > 1]
        reads, copies, run_bytes, tile_bytes = _lay_out_tile(axes, self._item_size)
        if tile_bytes <= len(tile):
            self._session.ensure_running()
            self._source.read_strided(tile, offset, reads, run_bytes)
            copy_strided(out, tile, copies, self._item_size)
            return
        count, stride, out_stride = axes[0]
        part = min(count - 1, max(1, count * len(tile) // tile_bytes))
        # Whole vectors and whole cache lines of output, where there is room for them.
        part = part - part % 16 or part
        for first in range(0, count, part):
            narrowed = [(min(part, count - first), stride, out_stride), *axes[1:]]
            self._gather(out[first * out_stride :], offset + first * stride, narrowed, tile)


def _lay_out_tile(axes: list[Axis], item_size: int) -> tuple[list[Axis], list[Axis], int, int]:
    """The axes from the source to the tile, those from the tile to the output, and the size of a run and the tile."""
    outer = list(axes)
    copies = []
    run_bytes = item_size
    while outer and outer[-1][1] <= run_bytes + _WIDEST_GAP:
        count, stride, _ = outer[-1]
        run_bytes += (count - 1) * stride
        copies.append(outer.pop())
    # Runs a power of two apart would all compete for the same few cache lines.
    tile_bytes = run_bytes + _CACHE_LINE if outer and run_bytes % 512 == 0 else run_bytes
    reads: list[Axis] = []
    for count, stride, out_stride in reversed(outer):
        reads.insert(0, (count, stride, tile_bytes))
        copies.append((count, tile_bytes, out_stride))
        tile_bytes *= count
    return reads, copies, run_bytes, tile_bytes
