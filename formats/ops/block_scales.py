"""An FP8 weight times its scales, in F32. One scale serves each block of a matrix; edge blocks may be partial."""

from collections.abc import Hashable, Sequence
from math import prod

from weightcast.formats import native
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.core.cursor import Cursor, Work
from weightcast.formats.core.read_pass import ReadPass
from weightcast.formats.core.storage import Storage
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.core.values import Values
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import CASTABLE, DType
from weightcast.formats.io.strides import row_major_boxes
from weightcast.formats.ops.blockwise import Mapped
from weightcast.formats.ops.cast import Cast

_F32_BYTES = 4


class Scaled(Values):
    def __init__(self, weight: Tensor, scale: Tensor, block: tuple[int, int] | None, converter: DTypeConverter) -> None:
        self.weights = _as_f32(weight, converter)
        self.scales = _as_f32(scale, converter)
        self.shape = (prod(weight.shape[:-2]), *weight.shape[-2:]) if block else (1, 1, weight.size)
        self.block = block or (1, weight.size or 1)

    def open(self, read_pass: ReadPass, in_order: bool) -> Cursor:
        return _ScalingCursor(self, self.weights.open(read_pass, in_order), self.scales.open(read_pass, in_order=False))

    def storages(self) -> Sequence[Storage]:
        return [*self.weights.storages(), *self.scales.storages()]

    def identity(self) -> Hashable:
        return self.weights.identity(), self.scales.identity()


def _as_f32(tensor: Tensor, converter: DTypeConverter) -> Values:
    dtype = tensor._readable_dtype()
    if dtype in (DType.F8_E8M0, DType.U8):
        return _PowersOfTwo(tensor._values, 1, _F32_BYTES)
    if dtype not in CASTABLE:
        raise UnsupportedError(f"its scale is {dtype}, which --dequantize doesn't apply")
    return tensor._values if dtype is DType.F32 else Cast(tensor._values, dtype, DType.F32, converter)


class _PowersOfTwo(Mapped):
    """An exponent byte is an F32's exponent field, but for 0, which is a subnormal there, and 255, which is NaN."""

    _BITS = tuple({0: 0x00400000, 255: 0x7FC00000}.get(code, code << 23).to_bytes(4, "little") for code in range(256))

    def apply(self, out: memoryview, data: memoryview, work: Work) -> None:
        out[:] = b"".join(map(self._BITS.__getitem__, data))


class _ScalingCursor(Cursor):
    def __init__(self, scaled: Scaled, weights: Cursor, scales: Cursor) -> None:
        self._weights = weights
        self._scales = scales
        self._shape = scaled.shape
        self._height, self._width = scaled.block
        self._grid = -(-self._shape[1] // self._height), -(-self._shape[2] // self._width)
        # The weights are four times their stored size by now, and should still fit the cache.
        self.step = max(_F32_BYTES, weights.step // 4)

    def fill(self, out: memoryview, start: int, work: Work) -> None:
        # Being a cast's, these bytes are awaited by no check, and may be scaled where they lie.
        self._weights.fill(out, start, work)
        first = start // _F32_BYTES
        for _, (matrix, row, column), shape in row_major_boxes(self._shape, first, first + len(out) // _F32_BYTES):
            matrices, rows, columns = shape
            for offset in range(matrices):
                self._scale(out[: rows * columns * _F32_BYTES], matrix + offset, row, column, rows, columns, work)
                out = out[rows * columns * _F32_BYTES :]

    def _scale(self, box: memoryview, matrix: int, row: int, column: int, rows: int, columns: int, work: Work) -> None:
        """The box is part of one row or is whole rows, so its scales lie together."""
        grid_rows, grid_columns = self._grid
        first = row // self._height * grid_columns + column // self._width
        last = (row + rows - 1) // self._height * grid_columns + (column + columns - 1) // self._width
        scales = work.borrow((last - first + 1) * _F32_BYTES)
        self._scales.fill(scales, (matrix * grid_rows * grid_columns + first) * _F32_BYTES, work)
        multiply = native.kernels.scale_blocks if native.enabled() else _scale_blocks_portably
        multiply(box, scales, columns, self._height, self._width, row % self._height, column % self._width)


def _scale_blocks_portably(
    box: memoryview, scales: memoryview, columns: int, height: int, width: int, row: int, column: int
) -> None:
    import numpy as np

    values = np.frombuffer(box, np.float32).reshape(-1, columns)
    across = (np.arange(columns) + column) // width
    grid = np.frombuffer(scales, np.float32).reshape(-1, across[-1] + 1)
    with np.errstate(all="ignore"):
        values *= grid[(np.arange(len(values)) + row) // height][:, across]
    values[np.isnan(values)] = np.nan
