"""FP8 with one F32 scale for a whole matrix, which brings its largest magnitude to 448.

The kernel that quantizes rows takes each row's scale from that row. So each span of the matrix is given to it as a row
that ends with the matrix's largest magnitude, and they all get the same scale.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import F32_BYTES, DType
from weightcast.formats.ops.blockwise import Blocks, Blockwise, Kernel
from weightcast.formats.ops.parts import PartsKernel, leading, parts_of
from weightcast.formats.ops.passthrough import unreported
from weightcast.formats.ops.quantization.findings import Distortion
from weightcast.formats.ops.quantization.grid import Grid, Method, QuantizedPart
from weightcast.formats.ops.quantization.quantize import largest_in, quantize_into
from weightcast.formats.streaming.cursor import pieces
from weightcast.formats.streaming.values import Values

# Errors are summed over spans of this many values, so they don't depend on how the matrix is cut.
_SPAN = 1 << 18


def fp8_with_one_scale(weights: Values, dtype: DType, layer: str) -> tuple[Values, Values]:
    """The codes and the scale of a matrix that is not empty. Each holds the layer's name, so that none are tied."""
    largest, sizes = largest_in(weights, dtype), ((_SPAN, weights.size // dtype.itemsize),)
    kernel, tables = _Codes(dtype), (unreported(largest),)
    (codes,) = parts_of((largest.input_again(),), (dtype.nbytes(_SPAN),), sizes, kernel, layer, tables)
    return codes, leading(Blockwise((largest,), (F32_BYTES,), F32_BYTES, _Scale(layer)), codes)


def _row(dtype: DType, length: int) -> Grid:
    return Grid(Method.FP8_BY_INVERSE, dtype, length, 1, length)


@dataclass(frozen=True, slots=True)
class _Scale(Kernel):
    layer: str

    def apply(self, out: memoryview, blocks: Blocks) -> None:
        if out:
            quantize_into(out, blocks.inputs[0], _row(DType.F32, 1), QuantizedPart.SCALES, blocks.work)


@dataclass(frozen=True, slots=True)
class _Codes(PartsKernel):
    dtype: DType

    def apply(self, outs: Mapping[int, memoryview], blocks: Blocks) -> Distortion:
        out = outs[QuantizedPart.CODES]
        largest, size = blocks.tables[0].read_all(blocks.work), self.dtype.itemsize
        ending = DTypeConverter("ieee").convert(bytes(largest), DType.F32, self.dtype)
        square = Distortion.of_sums([0], [min(largest.cast("f")[0], 2.0**128) ** 2]).squared_weights
        row, codes, total = blocks.work.borrow((_SPAN + 1) * size), blocks.work.borrow(_SPAN + 1), Distortion()
        for start, count in pieces(len(out), _SPAN):
            end = count * size
            row[:end], row[end : end + size] = blocks.inputs[0][start * size : start * size + end], ending
            grid = _row(self.dtype, count + 1)
            found = quantize_into(codes[: count + 1], row[: end + size], grid, QuantizedPart.CODES, blocks.work)
            out[start : start + count] = codes[:count]
            total = total.plus(found._replace(squared_weights=max(0, found.squared_weights - square)))
        return total
