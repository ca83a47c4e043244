"""How a matrix is cut up for MLX's affine codes, which the nodes and their two kernels share."""

from typing import NamedTuple

from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops.quantization.grid import ZERO_POINTS_PER_WORD

# The C kernels sum errors over bands of this many rows, so a matrix is only cut between two of those.
BAND_ROWS = ZERO_POINTS_PER_WORD


class AffineGrid(NamedTuple):
    """`width` values of a row share a scale and a bias. It is 32, 64 or 128, and divides `columns`."""

    dtype: DType
    columns: int
    width: int
    bits: int

    def sizes(self, rows: int) -> tuple[int, int, int]:
        """The bytes of the codes, the scales and the biases."""
        size = self.dtype.nbytes(rows * self.columns // self.width)
        return rows * self.columns * self.bits // 8, size, size


class AffineParts(NamedTuple):
    """The buffers that a kernel fills for a run of rows."""

    codes: memoryview
    scales: memoryview
    biases: memoryview
