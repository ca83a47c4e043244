"""The values of a quantized matrix: its codes, its scales, and any zero points and global scale."""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from weightcast.formats import native
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import CASTABLE, DType
from weightcast.formats.ops.blockwise import Blocks, Blockwise, Kernel
from weightcast.formats.ops.parts import PartsKernel, Sizes, parts_of
from weightcast.formats.ops.passthrough import unreported
from weightcast.formats.ops.quantization.findings import Distortion, largest_magnitude
from weightcast.formats.ops.quantization.grid import TOO_LARGE, Grid, Method, QuantizedPart
from weightcast.formats.ops.reduced import Fold, Reduced
from weightcast.formats.streaming.cursor import Work
from weightcast.formats.streaming.values import Values

_F32 = struct.Struct("<f")
_SUMS = struct.Struct("<2d")
_LARGEST_E4M3, _LARGEST_E2M1 = 448, 6
_PARTS = tuple(QuantizedPart)
_NO_DISTORTION = Distortion()


def quantized(
    weights: Values, grid: Grid, layer: str, global_scale: Values | None = None, earlier: Sequence[Values] = ()
) -> list[Values]:
    """Each `QuantizedPart` of a matrix that is not empty. The codes report its `Distortion` and the weights' findings.

    `earlier` has the weights of an earlier quantization, and then its parts. A group that is unchanged keeps those.
    """
    in_bytes, sizes, kernel = _recipe(grid, weights.size, bool(earlier))
    tables = () if global_scale is None else (global_scale,)
    return parts_of((weights, *earlier), in_bytes, sizes, kernel, layer, tables)


@lru_cache(maxsize=256)
def _recipe(grid: Grid, weight_bytes: int, has_earlier: bool) -> tuple[tuple[int, ...], Sizes, PartsKernel]:
    """The bytes of a band of each input, those of the parts, and the kernel. Matrices of one form share them."""
    row_bytes = grid.dtype.nbytes(grid.columns)
    rows, band_bytes = weight_bytes // row_bytes, grid.band_rows * row_bytes
    parts = _PARTS if grid.method is Method.UINT4_ASYMMETRIC else _PARTS[:2]
    sizes = tuple((grid.nbytes(part, grid.band_rows), grid.nbytes(part, rows)) for part in parts)
    in_bytes = (band_bytes, band_bytes, *(size for size, _ in sizes)) if has_earlier else (band_bytes,)
    return in_bytes, sizes, _Quantize(grid)


def largest_in(values: Values, dtype: DType) -> Reduced:
    """The largest magnitude as one F32, which is infinite if any value is not finite. Quantize its `input_again`."""
    return Reduced(values, dtype.itemsize, _LargestMagnitude(dtype), _F32.size, keeps_input=True)


def nvfp4_global_scale(matrices: Sequence[tuple[Values, DType]], layer: str, top_scale: int | None = None) -> Values:
    """One F32 that brings the largest magnitude in all these matrices to the top of NVFP4's range.

    With `top_scale`, it brings that magnitude only to the top level of this scale, and is not rounded to their type.
    """
    largest = tuple(largest_in(values, dtype) for values, dtype in matrices)
    kernel = _GlobalScale(DType.F32 if top_scale else matrices[0][1], layer, top_scale or _LARGEST_E4M3)
    return unreported(Blockwise(largest, (_F32.size,) * len(largest), _F32.size, kernel))


@dataclass(frozen=True, slots=True)
class _Quantize(PartsKernel):
    grid: Grid

    def apply(self, outs: Mapping[int, memoryview], blocks: Blocks) -> Distortion | None:
        global_scale = bytes(blocks.tables[0].read_all(blocks.work)) if blocks.tables else b""
        (weights, *earlier), found = blocks.inputs, {}
        for number, out in outs.items():
            found[number] = quantize_into(out, weights, self.grid, _PARTS[number], blocks.work, global_scale)
            if earlier:
                _keep_unchanged_groups(out, self.grid, weights, earlier[0], earlier[1 + number])
        return found.get(QuantizedPart.CODES)


def quantize_into(
    out: memoryview, data: memoryview, grid: Grid, part: QuantizedPart, work: Work, global_scale: bytes = b""
) -> Distortion:
    """Write one part for whole bands of rows. Only for the codes does the result have the sums of squares."""
    band_bytes, sums_bytes, job = _job(grid, part)
    sums = work.borrow(sums_bytes * -(-len(out) // band_bytes))
    # Reading the environment takes as long as a tiny matrix does, so each worker does that once.
    if work.tool(native.enabled):
        largest = native.kernels.quantize_rows(out, sums, data, *job, global_scale, work.tool(native.vectorized))
    else:
        from weightcast.formats.ops.quantization import portable_quantize

        largest = portable_quantize.quantize_rows(out, sums, data, grid, part, global_scale)
    found = Distortion.of_pairs(sums) if sums else _NO_DISTORTION
    if largest < TOO_LARGE[grid.dtype]:
        return found
    return found._replace(is_not_finite=not math.isfinite(largest), is_too_large=True)


@lru_cache(maxsize=256)
def _job(grid: Grid, part: QuantizedPart) -> tuple[int, int, tuple[int, int, int, int, int, int]]:
    """The bytes of the part and of the sums for each band, and the numbers that tell the C kernel what to do."""
    numbers = CASTABLE.index(grid.dtype), grid.method, part, grid.columns, grid.height, grid.width
    return grid.nbytes(part, grid.band_rows), _SUMS.size if part is QuantizedPart.CODES else 0, numbers


def _keep_unchanged_groups(
    out: memoryview, grid: Grid, weights: memoryview, before: memoryview, part: memoryview
) -> None:
    """Several scales may give a group the same values, so rounding it again would not always give the same bits."""
    import numpy as np

    new, old = (np.frombuffer(each, f"u{grid.dtype.itemsize}").reshape(-1, grid.width) for each in (weights, before))
    # Adding nothing to -0 may give 0. The shift drops the sign.
    is_same = ((new == old) | ((new | old) << 1 == 0)).all(axis=1, keepdims=True)
    made, kept = (np.frombuffer(each, np.uint8).reshape(len(is_same), -1) for each in (out, part))
    np.copyto(made, kept, where=is_same)


@dataclass(frozen=True, slots=True)
class _LargestMagnitude(Fold):
    dtype: DType

    def measure(self, data: memoryview, work: Work) -> float:
        largest = largest_magnitude(data, self.dtype)
        return math.inf if math.isnan(largest) else largest

    def combine(self, earlier: float, later: float) -> float:
        return max(earlier, later)

    def finish(self, total: float) -> bytes:
        return _F32.pack(total)


@dataclass(frozen=True, slots=True)
class _GlobalScale(Kernel):
    dtype: DType
    layer: str
    top_scale: int

    def apply(self, out: memoryview, blocks: Blocks) -> None:
        if out:
            largest = max(_F32.unpack(data)[0] for data in blocks.inputs)
            _F32.pack_into(out, 0, _global_scale(largest, self.dtype, self.top_scale))


# Each part of each fused matrix asks for this, and narrow floats have few values to be the largest.
@lru_cache(maxsize=1024)
def _global_scale(largest: float, dtype: DType, top_scale: int) -> float:
    convert = DTypeConverter("ieee").convert

    def rounded(value: float) -> float:
        """The reference computes each step in F32, and then rounds it to the weights' type."""
        in_f32 = convert(struct.pack("<d", value), DType.F64, DType.F32)
        return float(_F32.unpack(convert(convert(in_f32, DType.F32, dtype), dtype, DType.F32))[0])

    scale = rounded(rounded(1 / largest) * top_scale * _LARGEST_E2M1) if largest else math.inf
    # As in the reference, a scale that the weights' type can't hold is replaced by 1.
    return scale if 0 < scale < math.inf else 1
