"""What an adapter does to a weight: it adds the product of two thin matrices in F32, or replaces some rows.

Each sum is a chain of fused multiply-adds from its first term to its last, so numpy and every C kernel give the same
bytes. torch's BLAS sums like that too at the usual ranks. Any other order would differ from peft by many units in the
last place wherever the product almost cancels the weight. A merge also measures what it adds, and how much of that
rounding to 16 bits would erase.

Every row needs all of the right factor. A small one is held in memory. A large one is spilled in tiles of some columns,
and a worker adds one tile at a time to its rows.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import add
from typing import Any, NamedTuple

from weightcast.formats import native
from weightcast.formats.dtypes.converter import DTypeConverter, cast_into
from weightcast.formats.dtypes.dtype import F32_BYTES, DType
from weightcast.formats.io.strides import copy_strided
from weightcast.formats.ops import measuring
from weightcast.formats.ops.blockwise import Blocks, Blockwise, Kernel, Table
from weightcast.formats.ops.cast import Losses, cast
from weightcast.formats.ops.layout.reindex import reindex
from weightcast.formats.ops.measuring.measures import Run, Tolerance
from weightcast.formats.ops.merging.checks import Spoiled
from weightcast.formats.ops.passthrough import Spilled, unreported
from weightcast.formats.streaming.cursor import Arena, Work
from weightcast.formats.streaming.values import Values

_HALF_BYTES = 2
# An update changes all rows of a matrix alike, so a few rows tell its size at no cost in speed.
_SAMPLED_ROWS = 4


class Update(NamedTuple):
    """Whether it is anything but zero, and sums of squares over some rows: its own, and those of rounding errors."""

    is_nonzero: bool = False
    squares: float = 0.0
    bf16_errors: float = 0.0
    f16_errors: float = 0.0

    def plus(self, later: "Update") -> "Update":
        return Update(self.is_nonzero or later.is_nonzero, *map(add, self[1:], later[1:]))


class Updates(NamedTuple):
    """The finding of a merge: the update of each adapter, by its number."""

    by_adapter: Mapping[int, Update]

    def plus(self, later: "Updates") -> "Updates":
        merged = dict(self.by_adapter)
        for number, update in later.by_adapter.items():
            merged[number] = merged.get(number, Update()).plus(update)
        return Updates(merged)


def sampled_rows(first: int, count: int, height: int) -> range:
    """Which of `count` rows, from row `first` of a matrix on, to measure. Any grouping gives the same rows."""
    stride = -(-height // _SAMPLED_ROWS)
    return range(-first % stride, count, stride)


def measure_row(before: Run, after: memoryview, kernel: str, work: Work) -> Update:
    """`after` is F32. `kernel` is one of `DTypeConverter.kernels()`."""
    count, implementation = len(after) // F32_BYTES, measuring.default_implementation()

    def squared_distance(other: Run) -> float:
        return sum(measuring.distance(Run(after, DType.F32), other, count, Tolerance(), implementation).squared_errors)

    def squared_errors(dtype: DType) -> float:
        cast_into(rounded := work.borrow(count * _HALF_BYTES), after, DType.F32, dtype, kernel)
        return squared_distance(Run(rounded, dtype))

    return Update(True, squared_distance(before), squared_errors(DType.BF16), squared_errors(DType.F16))


# As PRODUCT_SCRATCH_BYTES in merging.h.
_SCRATCH_BYTES_PER_RANK = 1024
_MOST_HELD_BYTES = 8 << 20
# A tile stays in the CPU's cache. Its width is a multiple of the columns that the C kernel takes at a time.
_TILE_BYTES, _TILE_COLUMNS = 512 << 10, 16
# How many times larger than F32's each type's steps are, and its smallest normal value.
_STEPS = {DType.BF16: (2.0**16, 2.0**-126), DType.F16: (2.0**13, 2.0**-14)}


class Factors(NamedTuple):
    """F32 values whose product is a stack of n matrices. `left` is [n, rows, rank], and `right` [n, rank, columns]."""

    left: Values
    right: Values
    rows: int
    columns: int
    rank: int

    @property
    def tile_width(self) -> int:
        """How many columns of the right factor a worker takes at once."""
        column_bytes = self.rank * F32_BYTES
        if self.columns * column_bytes <= _MOST_HELD_BYTES:
            return self.columns
        return min(self.columns, max(1, _TILE_BYTES // column_bytes // _TILE_COLUMNS) * _TILE_COLUMNS)

    def right_tables(self) -> tuple[Values, ...]:
        """The right factor, tile by tile. Each matrix's last tile may be narrower, so those are a second table."""
        width, columns, size = self.tile_width, self.columns, self.rank * self.columns
        if width == columns:
            return (self.right,)
        matrices, count = self.right.size // (size * F32_BYTES), (columns - 1) // width
        last = count * width
        return (
            Spilled(reindex(self.right, F32_BYTES, (matrices, count, self.rank, width), (size, width, columns, 1))),
            Spilled(reindex(self.right, F32_BYTES, (matrices, self.rank, columns - last), (size, columns, 1), last)),
        )


def plus_product(
    weights: Values,
    dtype: DType,
    factors: Factors,
    scale: float,
    converter: DTypeConverter,
    product_type: DType | None = None,
    adapter: int = 0,
) -> Values:
    """If `product_type` has 16 bits and the result is narrowed, the product is rounded to it before it is added.

    The size of the product is reported under the number `adapter`.
    """
    if dtype is DType.F64:
        weights, dtype = cast(weights, dtype, DType.F32, converter), DType.F32
    kernel, tables = _adding(dtype, factors, scale, converter, product_type, adapter), factors.right_tables()
    in_bytes, out_bytes = factors.columns * dtype.itemsize, factors.columns * F32_BYTES
    return Blockwise((weights,), (in_bytes,), out_bytes, kernel, (factors.left, *tables))


def multiplied(factors: Factors, converter: DTypeConverter) -> Values:
    """The product by itself. It reports nothing, since only the update that it is a part of is measured."""
    kernel = _Product(_adding(DType.F32, factors, 1.0, converter, None, 0))
    in_bytes, out_bytes = factors.rank * F32_BYTES, factors.columns * F32_BYTES
    return unreported(Blockwise((factors.left,), (in_bytes,), out_bytes, kernel, factors.right_tables()))


def _adding(
    dtype: DType, factors: Factors, scale: float, converter: DTypeConverter, product_type: DType | None, adapter: int
) -> "_AddProduct":
    shape, saturate = (factors.rows, factors.columns, factors.rank), converter.on_overflow == "saturate"
    return _AddProduct(dtype, *shape, factors.tile_width, scale, product_type, converter.kernel, saturate, adapter)


@dataclass(frozen=True, slots=True)
class _AddProduct(Kernel):
    """A block is one row."""

    dtype: DType
    rows: int
    columns: int
    rank: int
    tile_width: int
    scale: float
    product_type: DType | None
    implementation: str
    saturate: bool
    adapter: int
    is_narrowed: bool = False

    reports = True
    is_heavy = True

    def before_narrowing(self) -> Kernel:
        return replace(self, saturate=True, is_narrowed=True)

    def apply(self, out: memoryview, blocks: Blocks) -> Losses | Spoiled | Updates:
        (lefts, *rights), work, data = blocks.tables, blocks.work, blocks.inputs[0]
        overflowed, spoiled, update = 0, 0, Update()
        for row, rows in self.runs(blocks.first, out):
            left = lefts.read(row * self.rank * F32_BYTES, rows * self.rank * F32_BYTES, work)
            out_bytes, in_bytes = rows * self.columns * F32_BYTES, rows * self.columns * self.dtype.itemsize
            *counts, has_right = self.add_to_rows(out[:out_bytes], data[:in_bytes], left, rights, row, work)
            overflowed, spoiled = overflowed + counts[0], spoiled + counts[1]
            if has_right and any(left):
                update = update.plus(self._measure(out[:out_bytes], data[:in_bytes], row % self.rows, blocks))
            out, data = out[out_bytes:], data[in_bytes:]
        if spoiled:
            return Spoiled(spoiled)
        return Losses(overflowed) if overflowed and not self.is_narrowed else Updates({self.adapter: update})

    def _measure(self, out: memoryview, data: memoryview, first_row: int, blocks: Blocks) -> Update:
        out_bytes, in_bytes = self.columns * F32_BYTES, self.columns * self.dtype.itemsize
        total = Update(is_nonzero=True)
        for row in sampled_rows(first_row, len(out) // out_bytes, self.rows):
            before, after = Run(data[row * in_bytes :][:in_bytes], self.dtype), out[row * out_bytes :][:out_bytes]
            total = total.plus(measure_row(before, after, self.implementation, blocks.work))
        return total

    def runs(self, row: int, out: memoryview) -> Iterator[tuple[int, int]]:
        """The first row and the number of rows that `out`, which begins with `row`, has of each matrix."""
        stop = row + len(out) // (self.columns * F32_BYTES)
        while row < stop:
            yield row, (rows := min(stop - row, self.rows - row % self.rows))
            row += rows

    def add_to_rows(
        self, out: memoryview, data: memoryview, left: memoryview, rights: Sequence[Table], row: int, work: Work
    ) -> tuple[int, int, bool]:
        """For rows of one matrix. Return the counts of `_add`, and whether the right factor is anything but zero."""
        matrix, column_bytes = row // self.rows, self.rank * F32_BYTES
        if self.tile_width == self.columns:
            size, [table] = self.columns * column_bytes, rights
            right = table.read_all(work) if table.size == size else table.read(matrix * size, size, work)
            return *self._add(out, data, left, right, work), any(right)
        overflowed, spoiled, has_right = 0, 0, False
        # `work` would keep the memory of every tile until its commit.
        own, rows, item_size = work.tool(Work), len(left) // column_bytes, self.dtype.itemsize
        last = (self.columns - 1) // self.tile_width
        for number in range(last + 1):
            first = number * self.tile_width
            width = min(self.tile_width, self.columns - first)
            table, place = (rights[1], matrix) if number == last else (rights[0], matrix * last + number)
            right = table.read(place * width * column_bytes, width * column_bytes, own)
            in_bytes, out_bytes = width * item_size, width * F32_BYTES
            weights, results = own.borrow(rows * in_bytes), own.borrow(rows * out_bytes)
            copy_strided(weights, data[first * item_size :], [(rows, self.columns * item_size, in_bytes)], in_bytes)
            counts = self._add(results, weights, left, right, own)
            copy_strided(out[first * F32_BYTES :], results, [(rows, out_bytes, self.columns * F32_BYTES)], out_bytes)
            overflowed, spoiled, has_right = overflowed + counts[0], spoiled + counts[1], has_right or any(right)
            own.commit()
        return overflowed, spoiled, has_right

    def _add(
        self, out: memoryview, data: memoryview, left: memoryview, right: memoryview, work: Work
    ) -> tuple[int, int]:
        """Return how many values overflowed, and how many were spoiled."""
        columns = len(right) // (self.rank * F32_BYTES)
        steps = _STEPS[self.product_type] if self.is_narrowed and self.product_type in _STEPS else (0.0, 0.0)
        if self.implementation != native.PORTABLE:
            weights, is_bf16 = data, self.dtype is DType.BF16
            if not is_bf16 and self.dtype is not DType.F32:
                cast_into(weights := out, data, self.dtype, DType.F32, self.implementation)
            scratch = work.borrow(self.rank * _SCRATCH_BYTES_PER_RANK)
            numbers = columns, self.rank, self.scale, *steps
            if native.kernels.add_product(out, weights, is_bf16, left, right, scratch, *numbers, native.vectorized()):
                return 0, 0
        cast_into(out, data, self.dtype, DType.F32, self.implementation)
        return add_product_portably(out, left, right, columns, self.scale, steps, self.saturate)


class _Zeros(Arena):
    """Nothing writes to it, so it reads as zeros and takes no memory."""


@dataclass(frozen=True, slots=True)
class _Product(Kernel):
    """A block is one row of the left factor, which gives one row of the product."""

    adding: _AddProduct

    def apply(self, out: memoryview, blocks: Blocks) -> None:
        adding, lefts = self.adding, blocks.inputs[0]
        for row, rows in adding.runs(blocks.first, out):
            out_bytes, in_bytes = rows * adding.columns * F32_BYTES, rows * adding.rank * F32_BYTES
            zeros = blocks.work.tool(_Zeros).at_least(out_bytes)[:out_bytes]
            adding.add_to_rows(out[:out_bytes], zeros, lefts[:in_bytes], blocks.tables, row, blocks.work)
            out, lefts = out[out_bytes:], lefts[in_bytes:]


def add_product_portably(
    values: memoryview,
    left: memoryview,
    right: memoryview,
    columns: int,
    scale: float,
    steps: tuple[float, float],
    saturate: bool,
) -> tuple[int, int]:
    """The authority for the C kernel, which also leaves to it every piece with a result that is not finite."""
    import numpy as np

    weights = np.frombuffer(values, np.float32).reshape(-1, columns)
    rights = np.frombuffer(right, np.float32).reshape(-1, columns)
    lefts = np.frombuffer(left, np.float32).reshape(-1, len(rights))
    terms = list(zip(lefts.T[..., None].astype(np.float64), rights.astype(np.float64), strict=True))
    with np.errstate(all="ignore"):
        total = np.zeros_like(weights)
        for column, row in terms:
            total = _fused_add(column * row, total)
        delta, (coarseness, smallest_normal) = total * np.float32(scale), steps
        if coarseness:
            powers = (delta.view(np.uint32) & np.uint32(0x7F800000)).view(np.float32)
            large = np.maximum(powers, np.float32(smallest_normal)) * np.float32(1.5 * coarseness)
            delta = (delta + large) - large
        results, counts = weights + delta, (0, 0)
        if (failed := ~np.isfinite(results)).any():
            # Only a partial sum may have been too large. In F64 nothing is, so that shows the true result.
            exact = weights + sum(column * row for column, row in terms) * np.float32(scale)
            results[failed] = np.where(np.isnan(exact), np.nan, exact)[failed]
            overflowed = np.isinf(results) & np.isfinite(exact)
            if saturate:
                results[overflowed] = np.copysign(np.finfo(np.float32).max, results[overflowed])
            counts = int(overflowed.sum()), int((np.isfinite(weights) & ~np.isfinite(exact)).sum())
    weights[:] = results
    return counts


def _fused_add(products: Any, sums: Any) -> Any:
    """Add exact F64 products to F32 sums with one rounding. Rounding to odd in F64 first keeps the second harmless."""
    import numpy as np

    totals = products + sums
    taken = totals - products
    errors = (products - (totals - taken)) + (sums - taken)
    inexact = errors != 0
    too_far = inexact & (np.signbit(errors) != np.signbit(totals))
    return ((totals.view(np.int64) - too_far) | inexact).view(np.float64).astype(np.float32)


def with_rows(matrix: Values, row_bytes: int, numbers: Sequence[int], rows: Values) -> Values:
    """Row `numbers[i]` becomes row `i` of `rows`. Where a number is repeated, the last one counts."""
    places = tuple(sorted({number: place for place, number in enumerate(numbers)}.items()))
    return Blockwise((matrix,), (row_bytes,), row_bytes, _ReplaceRows(row_bytes, places), (rows,))


@dataclass(frozen=True, slots=True)
class _ReplaceRows(Kernel):
    row_bytes: int
    # Each row to replace, in ascending order, with its place in the table.
    places: tuple[tuple[int, int], ...]

    def apply(self, out: memoryview, blocks: Blocks) -> None:
        out[:] = blocks.inputs[0]
        size = self.row_bytes
        start, stop = (bisect_left(self.places, (row, 0)) for row in (blocks.first, blocks.first + len(out) // size))
        for row, place in self.places[start:stop]:
            offset = (row - blocks.first) * size
            out[offset : offset + size] = blocks.tables[0].read(place * size, size, blocks.work)
