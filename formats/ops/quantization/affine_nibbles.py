"""Affine codes of four bits. This is the usual width, so it comes from the C kernels, and needs no numpy.

The codes of `w4a16_asym` are packed as MLX packs them, and a zero point is a bias of a whole number of steps. Rounding
adds noise to the weights, so the levels that fit best lie a little nearer to zero than those that the codes were chosen
for. Shrinking them lowers the error by about a 200th, to just under that of MLX's own rounding.

The levels always include zero, so a group whose weights have one sign gets coarser ones than in MLX.
"""

import struct

from weightcast.formats import native
from weightcast.formats.dtypes.converter import cast_into
from weightcast.formats.dtypes.dtype import CASTABLE, F32_BYTES, DType
from weightcast.formats.ops.quantization.affine_grid import AffineGrid, AffineParts
from weightcast.formats.ops.quantization.codes import Codes, Packing
from weightcast.formats.ops.quantization.findings import Distortion
from weightcast.formats.ops.quantization.grid import Grid, Method, QuantizedPart
from weightcast.formats.ops.quantization.quantize import quantize_into
from weightcast.formats.streaming.cursor import Work

# For each zero point, what to multiply a scale by. The best factor is 1 / (1 + e * e), for a relative error e of 9%.
_SHRINKING = struct.pack("<16f", *[127 / 128] * 16)
_TO_BIAS = struct.pack("<16f", *range(0, -16, -1))


def round_to_nibbles(
    parts: AffineParts, data: memoryview, grid: AffineGrid, implementation: str, work: Work
) -> Distortion:
    """The error that it reports is the one before shrinking."""
    asymmetric = Grid(Method.UINT4_ASYMMETRIC, grid.dtype, grid.columns, 1, grid.width)
    count, across = len(parts.scales) // grid.dtype.itemsize, asymmetric.across
    zero_points = work.borrow(asymmetric.nbytes(QuantizedPart.ZERO_POINTS, count // across))
    quantize_into(parts.scales, data, asymmetric, QuantizedPart.SCALES, work)
    quantize_into(zero_points, data, asymmetric, QuantizedPart.ZERO_POINTS, work)
    if implementation == native.PORTABLE:
        from weightcast.formats.ops.quantization.portable_codes import unpack_codes
    else:
        unpack_codes = native.kernels.unpack_codes
    scales, band = work.borrow(count * F32_BYTES), Codes(count, across, 4, Packing.DOWN).band
    layout, block = (Packing.DOWN, 4, across, *band, 0, 0), (across, 1, 1, 0)
    product, result = (False, CASTABLE.index(DType.F32), 1.0, -0.0), (CASTABLE.index(grid.dtype), False, False)
    for out, factors in ((parts.scales, _SHRINKING), (parts.biases, _TO_BIAS)):
        cast_into(scales, parts.scales, grid.dtype, DType.F32, implementation)
        tables = factors, scales, None, None, None
        unpack_codes(native.vectorized(), out, zero_points, *tables, layout, block, product, result)
    return quantize_into(parts.codes, data, asymmetric, QuantizedPart.CODES, work)
