"""An F32 matrix whose rows, or columns, are each scaled to a given Euclidean length. This is what DoRA adds to LoRA.

Squares are summed in F64 and in a fixed order, so they can't overflow, and every kernel gives the same bytes.
"""

from dataclasses import dataclass
from typing import Any

from weightcast.formats import native
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import F32_BYTES
from weightcast.formats.ops.blockwise import Blocks, Blockwise, Kernel
from weightcast.formats.ops.merging.checks import Spoiled
from weightcast.formats.ops.reduced import Fold, Reduced
from weightcast.formats.streaming.cursor import Work
from weightcast.formats.streaming.values import Values

_F64_BYTES = 8
# As SQUARE_LANES in merging.c.
_LANES = 16


def with_lengths(matrix: Values, columns: int, lengths: Values, by_columns: bool, converter: DTypeConverter) -> Values:
    """A row or column of zeros has no direction, and stays as it is. Scaling columns reads the matrix twice."""
    row_bytes, is_native = columns * F32_BYTES, converter.kernel != native.PORTABLE
    tables: tuple[Values, ...] = (lengths,)
    if by_columns:
        tables += (Reduced(matrix, row_bytes, _ColumnSquares(columns, is_native), columns * _F64_BYTES),)
    return Blockwise((matrix,), (row_bytes,), row_bytes, _SetLengths(columns, by_columns, is_native), tables)


@dataclass(frozen=True, slots=True)
class _ColumnSquares(Fold):
    columns: int
    is_native: bool

    def measure(self, data: memoryview, work: Work) -> Any:
        import numpy as np

        sums = np.zeros(self.columns)
        sum_squares(sums.data, data, self.columns, True, self.is_native)
        return sums

    def combine(self, earlier: Any, later: Any) -> Any:
        return earlier + later

    def finish(self, total: Any) -> bytes:
        return bytes(total)


@dataclass(frozen=True, slots=True)
class _SetLengths(Kernel):
    """A block is one row."""

    columns: int
    by_columns: bool
    is_native: bool

    reports = True

    def apply(self, out: memoryview, blocks: Blocks) -> Spoiled | None:
        data, work = blocks.inputs[0], blocks.work
        if self.by_columns:
            lengths, sums = (table.read_all(work) for table in blocks.tables)
        else:
            rows = len(out) // (self.columns * F32_BYTES)
            lengths = blocks.tables[0].read(blocks.first * F32_BYTES, rows * F32_BYTES, work)
            sum_squares(sums := work.borrow(rows * _F64_BYTES), data, self.columns, False, self.is_native)
        if self.is_native:
            scratch = work.borrow(len(sums))
            scratch[:] = sums
            lines = self.columns, self.by_columns
            if native.kernels.set_lengths(out, data, lengths, scratch, *lines, native.vectorized()):
                return None
        spoiled = set_lengths_portably(out, data, lengths, sums, self.columns, self.by_columns)
        return Spoiled(spoiled) if spoiled else None


def sum_squares(sums: memoryview, data: memoryview, columns: int, by_columns: bool, is_native: bool) -> None:
    if is_native:
        native.kernels.sum_squares(sums, data, columns, by_columns, native.vectorized())
    else:
        sum_squares_portably(sums, data, columns, by_columns)


def sum_squares_portably(sums: memoryview, data: memoryview, columns: int, by_columns: bool) -> None:
    """Unlike `sum`, `cumsum` adds strictly from the first term to the last."""
    import numpy as np

    totals = np.frombuffer(sums, np.float64)
    with np.errstate(all="ignore"):
        squares = np.square(np.frombuffer(data, np.float32).reshape(-1, columns), dtype=np.float64)
        if not data:
            totals[:] = 0
        elif by_columns:
            totals[:] = squares.cumsum(0)[-1]
        else:
            lanes = np.pad(squares, ((0, 0), (0, -columns % _LANES))).reshape(len(squares), -1, _LANES)
            totals[:] = lanes.cumsum(1)[:, -1].cumsum(1)[:, -1]


def set_lengths_portably(
    out: memoryview, data: memoryview, lengths: memoryview, sums: memoryview, columns: int, by_columns: bool
) -> int:
    """Return how many finite values did not stay finite."""
    import numpy as np

    values, squares = np.frombuffer(data, np.float32).reshape(-1, columns), np.frombuffer(sums, np.float64)
    with np.errstate(all="ignore"):
        factors = np.where(squares == 0, 1, np.frombuffer(lengths, np.float32) / np.sqrt(squares))
        results = (values * (factors if by_columns else factors[:, None])).astype(np.float32)
    np.frombuffer(out, np.float32)[:] = np.where(np.isnan(results), np.float32("nan"), results).ravel()
    return int((np.isfinite(values) & ~np.isfinite(results)).sum())
