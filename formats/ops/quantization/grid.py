"""How one matrix is quantized: the kind of code, and which values share a scale."""

from enum import IntEnum
from typing import NamedTuple

from weightcast.formats.dtypes.dtype import DType

# The types that weights may have, and the magnitude from which scales or restored values might overflow each.
TOO_LARGE = {DType.F32: 2.0**127, DType.BF16: 2.0**127, DType.F16: 2.0**15}
ZERO_POINTS_PER_WORD = 8


class Method(IntEnum):
    """The order must match `enum quantizing_method` in native/quantizing.h."""

    FP8 = 0
    # DeepSeek's way: in F32, multiplying by the inverse of the scale that is stored.
    FP8_BY_INVERSE = 1
    INT8 = 2
    # The unsigned codes are the signed ones plus half of their range.
    UINT8 = 3
    UINT4 = 4
    UINT4_ASYMMETRIC = 5
    NVFP4 = 6
    MXFP4 = 7

    @property
    def bits(self) -> int:
        return 4 if self >= Method.UINT4 else 8


class QuantizedPart(IntEnum):
    """Each is a tensor of its own. The order must match `enum quantized_part` in native/quantizing.h."""

    CODES = 0
    SCALES = 1
    ZERO_POINTS = 2


_SCALE_TYPES = {Method.FP8_BY_INVERSE: DType.F32, Method.NVFP4: DType.F8_E4M3, Method.MXFP4: DType.U8}


class Grid(NamedTuple):
    """`height` rows and `width` columns share a scale. `width` divides `columns`, but the last rows may be fewer."""

    method: Method
    dtype: DType
    columns: int
    height: int
    width: int

    @property
    def across(self) -> int:
        """The number of scales along a row."""
        return self.columns // self.width

    @property
    def band_rows(self) -> int:
        """The rows that are quantized together, and whose errors are summed together."""
        return self.height if self.height > 1 else ZERO_POINTS_PER_WORD

    @property
    def scale_dtype(self) -> DType:
        return _SCALE_TYPES.get(self.method, self.dtype)

    def nbytes(self, part: QuantizedPart, rows: int) -> int:
        if part is QuantizedPart.CODES:
            return rows * self.columns * self.method.bits // 8
        if part is QuantizedPart.SCALES:
            return self.scale_dtype.nbytes(-(-rows // self.height) * self.across)
        return DType.I32.nbytes(-(-rows // ZERO_POINTS_PER_WORD) * self.across)
