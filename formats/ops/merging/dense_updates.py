"""Adds updates that are not of low rank: a stored difference, LoHa's elementwise product and LoKr's Kronecker product.

Each value takes a fixed sequence of F32 operations, so the bytes are the same on every CPU.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from weightcast.formats.dtypes.dtype import F32_BYTES, DType
from weightcast.formats.ops.blockwise import Blocks, Blockwise, Kernel
from weightcast.formats.ops.measuring.measures import Run
from weightcast.formats.ops.merging.checks import Spoiled
from weightcast.formats.ops.merging.low_rank import Update, Updates, measure_row, sampled_rows
from weightcast.formats.streaming.values import Values


def plus_elementwise(
    weights: Values, columns: int, factors: Sequence[Values], scale: float, kernel: str, adapter: int
) -> Values:
    """All values are F32, and each factor is as large as the weights. `kernel` is one of `DTypeConverter.kernels()`."""
    row_bytes = columns * F32_BYTES
    adding = _AddElementwise(weights.size // row_bytes, columns, scale, kernel, adapter)
    return Blockwise((weights, *factors), (row_bytes,) * (1 + len(factors)), row_bytes, adding)


def plus_kronecker(
    weights: Values, columns: int, sides: Sequence[Values], inner_rows: int, scale: float, kernel: str, adapter: int
) -> Values:
    """The update is made of copies of the second side, the inner matrix, each multiplied by one value of the first."""
    row_bytes, inner_columns = columns * F32_BYTES, sides[1].size // (inner_rows * F32_BYTES)
    adding = _AddKronecker(weights.size // row_bytes, columns, scale, kernel, adapter, inner_rows, inner_columns)
    return Blockwise((weights,), (row_bytes,), row_bytes, adding, tuple(sides))


@dataclass(frozen=True, slots=True)
class _AddUpdate(Kernel):
    """A block is one row."""

    rows: int
    columns: int
    scale: float
    implementation: str
    adapter: int

    reports = True

    @abstractmethod
    def _fill_update(self, update: Any, blocks: Blocks) -> None:
        """`update` is an array with this run's rows."""

    def apply(self, out: memoryview, blocks: Blocks) -> Spoiled | Updates:
        import numpy as np

        data, row_bytes = blocks.inputs[0], self.columns * F32_BYTES
        weights, results = (np.frombuffer(each, np.float32).reshape(-1, self.columns) for each in (data, out))
        with np.errstate(all="ignore"):
            self._fill_update(results, blocks)
            is_nonzero = bool(results.any())
            results *= np.float32(self.scale)
            results += weights
        if not np.isfinite(results).all():
            results[np.isnan(results)] = np.nan
            if spoiled := int((np.isfinite(weights) & ~np.isfinite(results)).sum()):
                return Spoiled(spoiled)
        update = Update(is_nonzero)
        for row in sampled_rows(blocks.first, len(results), self.rows) if is_nonzero else ():
            before, after = (each[row * row_bytes :][:row_bytes] for each in (data, out))
            update = update.plus(measure_row(Run(before, DType.F32), after, self.implementation, blocks.work))
        return Updates({self.adapter: update})


@dataclass(frozen=True, slots=True)
class _AddElementwise(_AddUpdate):
    def _fill_update(self, update: Any, blocks: Blocks) -> None:
        import numpy as np

        first, *others = (np.frombuffer(each, np.float32).reshape(update.shape) for each in blocks.inputs[1:])
        update[:] = first
        for other in others:
            update *= other


@dataclass(frozen=True, slots=True)
class _AddKronecker(_AddUpdate):
    inner_rows: int
    inner_columns: int

    def _fill_update(self, update: Any, blocks: Blocks) -> None:
        import numpy as np

        (outers, inners), work, row = blocks.tables, blocks.work, blocks.first
        outer_bytes, inner_bytes = self.columns // self.inner_columns * F32_BYTES, self.inner_columns * F32_BYTES
        while len(update):
            outer_row, inner_row = divmod(row, self.inner_rows)
            count = min(len(update), self.inner_rows - inner_row)
            outer = np.frombuffer(outers.read(outer_row * outer_bytes, outer_bytes, work), np.float32)
            inner = np.frombuffer(inners.read(inner_row * inner_bytes, count * inner_bytes, work), np.float32)
            np.multiply(outer[:, None], inner.reshape(count, 1, -1), out=update[:count].reshape(count, len(outer), -1))
            update, row = update[count:], row + count
