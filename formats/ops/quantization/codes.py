"""The packed codes of a quantized matrix, turned into F32. Every scheme with a grid of scales is a case of this node.

A code stands for a level: a whole number, or an entry in a table. Its value is `(level - zero) * scale + bias`, where
the zero, the scale and the bias are those of the block that the code lies in. Each step is rounded to F32.

Layouts that are stored transposed need no node of their own. Transposing their 32-bit words with `reindex`, which only
changes how the file is read, leaves codes that are packed either along the rows or down the columns.
"""

from dataclasses import dataclass
from enum import IntEnum
from math import gcd
from typing import NamedTuple

from weightcast.formats import native
from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import CASTABLE, F32_BYTES, DType
from weightcast.formats.ops.blockwise import Blocks, Blockwise, Kernel
from weightcast.formats.ops.cast import Losses
from weightcast.formats.ops.layout.reindex import reindex
from weightcast.formats.ops.quantization.findings import ScaleNotFinite, are_finite
from weightcast.formats.streaming.values import Values

_WORD_BYTES = 4
_WORD_BITS = 32
# The length of the rows into which `byte_codes` cuts a tensor.
_FLAT_COLUMNS = 1024


class Packing(IntEnum):
    """Where the codes lie. The order must match `enum packing` in native/unpacking.h."""

    # Each row is a stream of bits, the lowest first.
    ALONG = 0
    # Each byte holds two codes of a row, the first in its high half.
    ALONG_HIGH_FIRST = 1
    # Each 32-bit word holds as many whole codes of a row as fit.
    ALONG_IN_WORDS = 2
    # The data is a matrix of 32-bit words, and each of its columns is a stream of bits.
    DOWN = 3
    # Each word holds as many whole codes of a column as fit.
    DOWN_IN_WORDS = 4
    # Each word holds eight codes of a column: those of the rows 0, 2, 4, 6, 1, 3, 5 and 7.
    DOWN_INTERLEAVED = 5


class Codes(NamedTuple):
    """How `size` codes are stored, in rows of `columns`. The last row may be short."""

    size: int
    columns: int
    bits: int
    packing: Packing = Packing.ALONG
    # The F32 level of each code. Without this table, the level is the code minus `offset`.
    levels: bytes | None = None
    offset: int = 0
    # Whether the codes are in two's complement.
    is_signed: bool = False
    # A row that is packed along is padded to a multiple of this many bytes.
    padding: int = 1

    @property
    def band(self) -> tuple[int, int]:
        """The fewest rows that can be unpacked alone, and their size in bytes."""
        per_word = _WORD_BITS // self.bits
        if self.packing is Packing.ALONG_IN_WORDS:
            return 1, -(-self.columns // per_word) * _WORD_BYTES
        if self.packing < Packing.DOWN:
            return 1, -(-self.columns * self.bits // (8 * self.padding)) * self.padding
        rows = _WORD_BITS // gcd(_WORD_BITS, self.bits) if self.packing is Packing.DOWN else per_word
        return rows, -(-rows * self.bits // _WORD_BITS) * _WORD_BYTES * self.columns


class Formula(NamedTuple):
    """The variations that some libraries need for equal bits. In full, the value is

    `rounded((level - zero) * scale) * factor + bias + addend`
    """

    # Whether the level is divided by the scale instead.
    divides: bool = False
    # The type that the product is rounded to: F32, F16 or BF16.
    product_type: DType = DType.F32
    factor: float = 1.0
    # Adding -0 changes nothing, not even the sign of a zero.
    addend: float = -0.0


class Grids(NamedTuple):
    """F32 matrices of one shape, with an entry for each block of `height` rows and `width` columns."""

    scales: Values
    height: int
    width: int
    zeros: Values | None = None
    biases: Values | None = None
    # For each column of the codes, its column in the grids as I32. Then `width` is only the usual size of a group.
    groups: Values | None = None
    # For each row of the codes, its own table of F32 levels.
    levels: Values | None = None


def unpacked(
    data: Values, codes: Codes, grids: Grids | None, converter: DTypeConverter, formula: Formula | None = None
) -> Values:
    """The values as F32, or without `grids` the levels. The caller has checked that the sizes agree."""
    if not codes.size:
        return reindex(data, 1, (0,), (1,))
    limits.QUANTIZED_ROW.enforce(codes.columns)
    tables: tuple[Values | None, ...] = (None,) * 5
    block = 1, 1, 1
    if grids:
        rows = -(-codes.size // codes.columns)
        height, width = min(grids.height, rows), min(grids.width, codes.columns)
        block = grids.scales.size // F32_BYTES // -(-rows // height), height, width
        tables = grids.scales, grids.zeros, grids.biases, grids.groups, grids.levels
    present = tuple(table is not None for table in tables)
    saturate = converter.on_overflow == "saturate"
    kernel = _Unpack(codes, block, present, formula or Formula(), converter.kernel, saturate)
    band_rows, band_bytes = codes.band
    return Blockwise(
        (data,),
        (band_bytes,),
        band_rows * codes.columns * F32_BYTES,
        kernel,
        tuple(table for table in tables if table is not None),
        ragged_size=codes.size * F32_BYTES,
    )


def byte_codes(count: int, levels: bytes | None = None, *, is_signed: bool = False) -> Codes:
    """Codes of one byte each, whose shape does not matter."""
    return Codes(count, _FLAT_COLUMNS, 8, levels=levels, is_signed=is_signed)


@dataclass(frozen=True, slots=True)
class _Unpack(Kernel):
    codes: Codes
    # The entries in a row of the grids, and the rows and columns that each serves.
    block: tuple[int, int, int]
    # Which of the scales, zeros, biases, groups and levels are among the node's tables.
    present: tuple[bool, ...]
    formula: Formula
    implementation: str
    saturate: bool
    target: DType = DType.F32

    can_round = True

    @property
    def reports(self) -> bool:
        return self.present[0] or self.target is not DType.F32

    def apply(self, out: memoryview, blocks: Blocks) -> Losses | ScaleNotFinite | None:
        if not out:
            return None
        codes, formula, (across, height, _) = self.codes, self.formula, self.block
        band = codes.band
        row, rows = blocks.first * band[0], -(-len(out) // self.target.itemsize // codes.columns)
        first, last = row // height, (row + rows - 1) // height
        start, size = first * across * F32_BYTES, (last - first + 1) * across * F32_BYTES
        tables = iter(blocks.tables)
        scales, zeros, biases = (
            next(tables).read(start, size, blocks.work) if has else None for has in self.present[:3]
        )
        groups = next(tables).read_all(blocks.work) if self.present[3] else None
        table_bytes = F32_BYTES << codes.bits
        levels = (
            next(tables).read(row * table_bytes, rows * table_bytes, blocks.work) if self.present[4] else codes.levels
        )
        sign = codes.is_signed << (codes.bits - 1)
        if self.implementation == native.PORTABLE:
            from weightcast.formats.ops.quantization.portable_codes import unpack_codes
        else:
            unpack_codes = native.kernels.unpack_codes
        counts = unpack_codes(
            native.vectorized(),
            out,
            blocks.inputs[0],
            levels,
            scales,
            zeros,
            biases,
            groups,
            (codes.packing, codes.bits, codes.columns, *band, sign, codes.offset + sign),
            (*self.block, row % height),
            (formula.divides, CASTABLE.index(formula.product_type), formula.factor, formula.addend),
            # Before a smaller type, a result that overflows F32 is left for the cast to count.
            (CASTABLE.index(self.target), self.saturate, self.target is DType.F32),
        )
        if counts is None:
            raise DamagedError(f"its g_idx names a group that is not among the {across:,} that have scales")
        if not all(are_finite(grid) for grid in (scales, biases) if grid is not None):
            return ScaleNotFinite()
        return Losses(*counts) if counts[0] or counts[1] else None
