"""The nodes that choose a scale for each input of some matrices, and that apply such scales.

The scales come from a sample of rows, so they cost little reading. They are made once, into the scratch file. Powers
are taken by square roots, which every machine rounds alike.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops.blockwise import Blocks, Blockwise, Kernel, Table
from weightcast.formats.ops.passthrough import Spilled, unreported
from weightcast.formats.ops.quantization.figures import Figures, rows_in
from weightcast.formats.streaming.cursor import Work, pieces
from weightcast.formats.streaming.values import Constant, Values

if TYPE_CHECKING:
    from weightcast.formats.ops.quantization.figures import Rows

_F32_BYTES = 4
_FRAME_BYTES = 1 << 20
_LARGEST_SCALE = 8.0
# This share of the median is added to each statistic, so that a dead column gets no extreme scale.
_FLOOR = 0.01
# A head may be the embedding too, for which all columns count.
_GUESS_FLOOR = 0.1


class Norm(NamedTuple):
    """It multiplies by its weights plus `offset`. They are given in F32, and will be stored in `dtype`."""

    weights: Values
    dtype: DType
    offset: float
    # Whether its weights tell how large the inputs are, where nothing was measured.
    is_telling: bool


class Balance(NamedTuple):
    # What to multiply each column by.
    scales: Figures
    # The mean square of each input before that, as it was measured or guessed.
    squares: Figures
    # A norm's new weights, or else what to divide each of the maker's outputs by, followed by padding.
    for_maker: Figures


def balanced(
    samples: Sequence[Values], measured: Figures | None, norm: Norm | None, shape: tuple[int, int, int], owner: str
) -> Balance:
    """Each sample has rows of one matrix, in F32. The inputs have `shape`, and share a scale along its middle axis."""
    columns = shape[0] * shape[1] * shape[2]
    kernel = _Balance(shape, len(samples), measured is not None, norm and (norm.dtype, norm.offset, norm.is_telling))
    tables = (*samples, *([measured.values] if measured else []), *([norm.weights] if norm else []))
    size = _F32_BYTES * columns * len(Balance._fields)
    made = Figures(Spilled(unreported(Blockwise((Constant(b"\0", owner),), (1,), size, kernel, tables))), columns)
    return Balance(*map(made.row, range(made.rows)))


def squares_after(norm: Norm) -> Figures:
    """A guess at the mean squares of a norm's outputs."""
    size = norm.weights.size
    return Figures(
        Blockwise((unreported(norm.weights),), (size,), size, _SquaresAfter(norm.offset)), size // _F32_BYTES
    )


def with_columns_scaled(values: Values, shape: Sequence[int], factors: Figures, count: int, *, divides: bool) -> Values:
    """Scale the last `count` columns of a matrix or stack in F32, each by one of its matrix's first `count` factors."""
    return _scaled(values, _Scale(shape[-2], shape[-1], factors.columns, count, divides, is_by_row=False), factors)


def with_rows_scaled(values: Values, shape: Sequence[int], factors: Figures, count: int, *, divides: bool) -> Values:
    return _scaled(values, _Scale(shape[-2], shape[-1], factors.columns, count, divides, is_by_row=True), factors)


def _scaled(values: Values, kernel: "_Scale", factors: Figures) -> Values:
    row_bytes = _F32_BYTES * kernel.columns
    return Blockwise((values,), (row_bytes,), row_bytes, kernel, (factors.values,))


@dataclass(frozen=True, slots=True)
class _SquaresAfter(Kernel):
    offset: float

    def apply(self, out: memoryview, blocks: Blocks) -> None:
        import numpy as np

        if out:
            gains = np.nan_to_num(np.frombuffer(blocks.inputs[0], np.float32)).astype(float) + self.offset
            squares = gains * gains
            np.frombuffer(out, np.float32)[:] = squares / (squares.mean() or 1) + _GUESS_FLOOR


@dataclass(frozen=True, slots=True)
class _Scale(Kernel):
    rows: int
    columns: int
    table_width: int
    count: int
    divides: bool
    is_by_row: bool

    def apply(self, out: memoryview, blocks: Blocks) -> None:
        import numpy as np

        if not out:
            return
        table = rows_in(blocks.tables[0].read_all(blocks.work), self.table_width)[:, : self.count]
        given, made = rows_in(blocks.inputs[0], self.columns), rows_in(out, self.columns)
        for matrix in range(blocks.first // self.rows, (blocks.first + len(given) - 1) // self.rows + 1):
            factors = np.ones(self.rows if self.is_by_row else self.columns, np.float32)
            factors[-self.count :] = table[matrix % len(table)]
            top = matrix * self.rows - blocks.first
            start, stop = max(top, 0), min(top + self.rows, len(given))
            factors = factors[start - top : stop - top, None] if self.is_by_row else factors
            with np.errstate(all="ignore"):
                (np.divide if self.divides else np.multiply)(given[start:stop], factors, out=made[start:stop])


@dataclass(frozen=True, slots=True)
class _Balance(Kernel):
    """Columns of large weights are scaled down, so that they don't set their groups' steps, and important ones up."""

    shape: tuple[int, int, int]
    samples: int
    is_measured: bool
    norm: tuple[DType, float, bool] | None

    def apply(self, out: memoryview, blocks: Blocks) -> None:
        import numpy as np

        if not out:
            return
        columns = len(out) // _F32_BYTES // len(Balance._fields)
        others = [rows_in(each.read_all(blocks.work), columns).astype(float) for each in blocks.tables[self.samples :]]
        sizes = self._shared(np.sum([_mean_squares(each, columns) for each in blocks.tables[: self.samples]], axis=0))
        with np.errstate(all="ignore"):
            if self.is_measured:
                # Each expert counts alike.
                squares = self._shared((others[0] / others[0].mean(axis=1, keepdims=True)).sum(axis=0))
                scales = _root(squares, 3) / _root(sizes, 2)
            else:
                gains = (
                    self._shared(np.abs(others[-1][0] + self.norm[1])) if self.norm and self.norm[2] else 1 + 0 * sizes
                )
                squares = gains / sizes
                scales = _root(gains, 3) * _root(gains, 4) / _root(sizes, 1)
            scales = (scales / np.median(scales)).clip(1 / _LARGEST_SCALE, _LARGEST_SCALE).astype(np.float32)
            for_maker = np.resize(scales.reshape(self.shape)[:, 0], columns)
            if self.norm:
                for_maker, scales = _divided_norm(others[-1][0], scales, *self.norm[:2])
        rows_in(out, columns)[:] = scales, squares, for_maker

    def _shared(self, figures: "Rows") -> "Rows":
        """The mean over the columns that must share a scale, in units of the median, and never near zero."""
        import numpy as np

        means = np.nan_to_num(figures, posinf=0).reshape(self.shape).mean(axis=1, keepdims=True)
        means = np.broadcast_to(means, self.shape).ravel()
        unit = np.median(means) or means.mean()
        result: Rows = np.minimum(means / unit, 2.0**64) + _FLOOR if unit else np.ones_like(means)
        return result


def _root(figures: "Rows", times: int) -> "Rows":
    import numpy as np

    return _root(np.sqrt(figures), times - 1) if times else figures


def _mean_squares(sample: Table, columns: int) -> "Rows":
    """Of each column, after each row is brought to one length. Rows that are not finite are for a scheme to refuse."""
    import numpy as np

    total, row_bytes, work = np.zeros(columns), _F32_BYTES * columns, Work()
    for start, length in pieces(sample.size, max(1, _FRAME_BYTES // row_bytes) * row_bytes):
        squares = np.square(rows_in(sample.read(start, length, work), columns), dtype=float)
        work.commit()
        lengths = squares.sum(axis=1)
        is_usable = (lengths > 0) & (lengths < np.inf)
        total += (squares[is_usable] / lengths[is_usable, None]).sum(axis=0)
    result: Rows = total / (sample.size // row_bytes)
    return result


def _divided_norm(weights: "Rows", scales: "Rows", dtype: DType, offset: float) -> tuple["Rows", "Rows"]:
    """The new weights as they will be stored, and the scales that make up for exactly those."""
    import numpy as np

    convert = DTypeConverter("ieee").convert
    wanted = ((weights + offset) / scales - offset).astype(np.float32).tobytes()
    stored = np.frombuffer(convert(convert(wanted, DType.F32, dtype), dtype, DType.F32), np.float32)
    exact = (weights + offset) / (stored.astype(float) + offset)
    # A weight may be zero, or its type may be unable to hold anything near the quotient.
    is_near = (exact > scales / 2) & (exact < scales * 2)
    return np.where(is_near, stored, weights), np.where(is_near, exact, 1)
