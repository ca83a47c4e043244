"""The values of a matrix in MLX's affine layout: a weight is `code * scale + bias`, with one of each for a group.

A row of codes is a stream of bits, the lowest first. Scales and biases have the weights' type.

The three parts lie far apart in a file, and each is a node that can be read alone. But finding the scales is most of
the work. So whichever part is read first leaves the scales and biases in the scratch file, where the others find them.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.ops.blockwise import Blocks, Blockwise, Kernel
from weightcast.formats.ops.passthrough import unreported
from weightcast.formats.ops.quantization.affine_grid import BAND_ROWS, AffineGrid, AffineParts
from weightcast.formats.ops.quantization.affine_nibbles import round_to_nibbles
from weightcast.formats.ops.quantization.findings import Distortion
from weightcast.formats.streaming.cursor import Cursor, RawCursor, Work
from weightcast.formats.streaming.read_pass import ReadPass
from weightcast.formats.streaming.values import OfOneInput, Values

_CODES, _SCALES, _BIASES = range(3)


def affine(weights: Values, grid: AffineGrid, layer: str, converter: DTypeConverter) -> tuple[Values, Values, Values]:
    """The codes, scales and biases of rows that are not empty. The codes report the `Distortion`.

    Equal nodes are tied, and a loader needs every part under each layer's own name. So each node holds that name.
    """
    row_bytes = grid.dtype.nbytes(grid.columns)

    def part(number: int) -> Values:
        node = Blockwise(
            (weights,),
            (BAND_ROWS * row_bytes,),
            grid.sizes(BAND_ROWS)[number],
            _Round(grid, number, layer, converter.kernel),
            ragged_size=grid.sizes(weights.size // row_bytes)[number],
        )
        return _SharingScales(node)

    return part(_CODES), unreported(part(_SCALES)), unreported(part(_BIASES))


@dataclass(frozen=True, slots=True)
class _Round(Kernel):
    grid: AffineGrid
    part: int
    layer: str
    implementation: str
    # Is shown the parts of each run of rows, with the number of its first row.
    keep: Callable[[AffineParts, int, Work], None] | None = field(default=None, compare=False)

    @property
    def reports(self) -> bool:
        return self.part == _CODES

    def apply(self, out: memoryview, blocks: Blocks) -> Distortion | None:
        if not out:
            return None
        grid, data, work = self.grid, blocks.inputs[0], blocks.work
        sizes = grid.sizes(len(data) // grid.dtype.nbytes(grid.columns))
        parts = AffineParts(*(out if number == self.part else work.borrow(size) for number, size in enumerate(sizes)))
        # In larger groups, a level at zero and none at an extreme would be a little worse than MLX's own rounding.
        if grid.bits == 4 and grid.width <= 64:
            found = round_to_nibbles(parts, data, grid, self.implementation, work)
        else:
            from weightcast.formats.ops.quantization.affine_any_width import round_to_any_width

            found = round_to_any_width(parts, data, grid, self.implementation)
        if self.keep:
            self.keep(parts, blocks.first * BAND_ROWS, work)
        return found if self.reports else None


class _SharingScales(OfOneInput):
    """One part. It is read from the scratch file if it is complete there, and otherwise computed."""

    __slots__ = ()

    @property
    def grain(self) -> int:
        return self.input.grain

    def _make_cursor(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        node = self.input
        assert isinstance(node, Blockwise)
        assert isinstance(node.kernel, _Round)
        (weights,), kernel, grid = node.streams, node.kernel, node.kernel.grid
        key, rows = (weights, grid, kernel.layer), weights.size // grid.dtype.nbytes(grid.columns)
        if (offset := read_pass.scratch.offsets.get(key)) is None:
            if in_order:
                node = replace(node, kernel=replace(kernel, keep=_Keeper(read_pass, key, grid, rows).keep))
        elif kernel.part != _CODES:
            offset += self.size if kernel.part == _BIASES else 0
            return RawCursor(read_pass.scratch.open_file(), offset, self.size, read_pass.chunk_bytes)
        return node.open(read_pass, in_order, cut)


class _Keeper:
    """Writes the scales and then the biases of a matrix, and records their place once every row has been committed."""

    def __init__(self, read_pass: ReadPass, key: Hashable, grid: AffineGrid, rows: int) -> None:
        self._scratch, self._key, self._grid = read_pass.scratch, key, grid
        self._size = self._missing = grid.sizes(rows)[_SCALES]
        self._file = self._scratch.open_file()
        self._offset = self._file.reserve(2 * self._size)

    def keep(self, parts: AffineParts, first_row: int, work: Work) -> None:
        offset = self._offset + self._grid.sizes(first_row)[_SCALES]
        self._file.write_at(parts.scales, offset)
        self._file.write_at(parts.biases, offset + self._size)
        work.defer(self._count, len(parts.scales))

    def _count(self, size: int) -> None:
        self._missing -= size
        if not self._missing:
            self._scratch.offsets[self._key] = self._offset
