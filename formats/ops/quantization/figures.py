"""Arithmetic on the figures that belong to a matrix's columns. Each node has rows of F32, one for each matrix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from weightcast.formats.ops.blockwise import Blocks, Blockwise, Kernel
from weightcast.formats.ops.layout.concat import Box, concat
from weightcast.formats.ops.layout.reindex import reindex
from weightcast.formats.streaming.values import Values

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Rows = NDArray[Any]

_F32_BYTES = 4


class Figures(NamedTuple):
    values: Values
    columns: int

    @property
    def rows(self) -> int:
        return self.values.size // (_F32_BYTES * self.columns)

    def row(self, number: int) -> "Figures":
        """A single row serves every matrix."""
        if self.rows == 1:
            return self
        return self._replace(values=reindex(self.values, _F32_BYTES, (self.columns,), (1,), number * self.columns))

    def repeated(self, rows: int) -> "Figures":
        """Each row as often as it takes to make so many."""
        shape = (self.rows, rows // self.rows, self.columns)
        return self._replace(values=reindex(self.values, _F32_BYTES, shape, (self.columns, 0, 1)))

    def means(self, counts: "Figures") -> "Figures":
        """Sums over their counts. Where nothing was counted, all columns are alike."""
        return _through(_Formula(_means, (self.columns, 1)), self, counts.repeated(self.rows))

    def after_scaling(self, scales: "Figures") -> "Figures":
        """What mean squares become when their inputs are divided by these scales."""
        rows = max(self.rows, scales.rows)
        return _through(_Formula(_over_squares, (self.columns,) * 2), self.repeated(rows), scales.repeated(rows))

    def reordered(self, order: Sequence[int] | None) -> "Figures":
        return self if order is None else _through(_Reorder(tuple(order)), self)

    def pooled(self) -> "Figures":
        """The mean of the rows."""
        if self.rows == 1:
            return self
        kernel = _Pool(self.rows, self.columns)
        return self._replace(values=Blockwise((self.values,), (self.values.size,), _F32_BYTES * self.columns, kernel))


def _through(kernel: Kernel, *inputs: Figures) -> Figures:
    widths = tuple(_F32_BYTES * each.columns for each in inputs)
    return Figures(Blockwise(tuple(each.values for each in inputs), widths, widths[0], kernel), inputs[0].columns)


def joined(parts: Sequence[Figures]) -> Figures:
    """The rows of them all."""
    boxes, rows = [], 0
    for part in parts:
        boxes.append(Box((rows, 0), (part.rows, part.columns), part.values))
        rows += part.rows
    return Figures(concat((rows, parts[0].columns), _F32_BYTES, boxes), parts[0].columns)


def rows_in(data: memoryview, columns: int) -> "Rows":
    import numpy as np

    return np.frombuffer(data, np.float32).reshape(-1, columns)


def _store(out: memoryview, rows: "Rows") -> None:
    import numpy as np

    np.frombuffer(out, np.float32)[:] = np.minimum(rows, np.finfo(np.float32).max).ravel()


def _means(sums: "Rows", counts: "Rows") -> "Rows":
    import numpy as np

    is_seen = (counts > 0) & sums.any(axis=1, keepdims=True)
    return np.where(is_seen, sums / np.where(is_seen, counts, 1), 1)


def _over_squares(figures: "Rows", scales: "Rows") -> "Rows":
    result: Rows = figures / (scales * scales)
    return result


@dataclass(frozen=True, slots=True)
class _Formula(Kernel):
    function: Callable[["Rows", "Rows"], "Rows"]
    widths: tuple[int, ...]

    ignores_position = True

    def apply(self, out: memoryview, blocks: Blocks) -> None:
        inputs = (rows_in(data, width).astype(float) for data, width in zip(blocks.inputs, self.widths, strict=True))
        _store(out, self.function(*inputs))


@dataclass(frozen=True, slots=True)
class _Reorder(Kernel):
    order: tuple[int, ...]

    ignores_position = True

    def apply(self, out: memoryview, blocks: Blocks) -> None:
        _store(out, rows_in(blocks.inputs[0], len(self.order))[:, self.order])


@dataclass(frozen=True, slots=True)
class _Pool(Kernel):
    rows: int
    columns: int

    def apply(self, out: memoryview, blocks: Blocks) -> None:
        if out:
            _store(out, rows_in(blocks.inputs[0], self.columns).mean(axis=0, dtype=float))
