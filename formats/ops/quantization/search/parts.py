"""The nodes of a searched matrix whose codes, scales and offsets are tensors of their own.

Each part can be read alone, and they lie far apart in a file. Whichever first comes to some rows searches them, and
leaves their scales and offsets in the scratch file. The other parts find them there, and search nothing.
"""

import struct
import threading
from dataclasses import dataclass, field, replace
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.local_file import ScratchFile
from weightcast.formats.ops.blockwise import Blocks, Blockwise, Kernel
from weightcast.formats.ops.passthrough import unreported
from weightcast.formats.ops.quantization.findings import Distortion
from weightcast.formats.ops.quantization.grid import TOO_LARGE, ZERO_POINTS_PER_WORD, Grid, Method, QuantizedPart
from weightcast.formats.ops.quantization.search import recipes
from weightcast.formats.ops.quantization.search.nodes import Search, Weights
from weightcast.formats.streaming.cursor import Cursor
from weightcast.formats.streaming.read_pass import ReadPass
from weightcast.formats.streaming.values import OfOneInput, Values

if TYPE_CHECKING:
    from weightcast.formats.ops.quantization.search.groups import Floats, Found

# NVFP4's largest weight gets this scale, and not the largest that there is, so that larger ones can be tried too.
NVFP4_TOP_SCALE = 256
_BAND_ROWS = ZERO_POINTS_PER_WORD
# A read of the scratch file must not see half of a write.
_using_scratch = threading.Lock()


class _Storing(NamedTuple):
    """How the parts are stored. Codes are a stream of bits, the lowest first."""

    bits: int
    scale_dtype: DType
    # Whether the codes are in two's complement, and don't count from the lowest level.
    is_signed: bool = False


def searched_grid(weights: Weights, grid: Grid, layer: str, global_scale: Values | None = None) -> list[Values]:
    """Each `QuantizedPart` that a scheme of compressed-tensors has. Rows must not share their scales."""
    storing = _Storing(grid.method.bits, grid.scale_dtype, grid.method is Method.INT8)
    return _parts(weights, recipes.for_grid(grid), storing, layer, global_scale)


def searched_affine(weights: Weights, bits: int, width: int, layer: str) -> list[Values]:
    """The codes, scales and biases of MLX's affine layout."""
    return _parts(weights, recipes.affine(bits, width, weights.dtype), _Storing(bits, weights.dtype), layer, None)


def _parts(
    weights: Weights, recipe: recipes.Recipe, storing: _Storing, layer: str, global_scale: Values | None
) -> list[Values]:
    """The codes report the `Distortion`. Each node holds its layer's name, since equal nodes would be tied."""
    rows, columns = prod(weights.shape[:-1]), weights.shape[-1]
    recipe = recipe._replace(largest=min(recipe.largest, TOO_LARGE[weights.dtype] - 1))
    search, across = Search.of(weights, recipe, _BAND_ROWS * columns), columns // recipe.form.width
    row_sizes = [columns * storing.bits // 8, storing.scale_dtype.nbytes(across)]
    if recipe.form.offset_kind == recipes.FREE_OFFSET:
        row_sizes.append(row_sizes[-1])
    sizes = [(_BAND_ROWS * size, rows * size) for size in row_sizes]
    if recipe.form.offset_kind == recipes.ZERO_POINT:
        sizes.append((DType.I32.nbytes(across), DType.I32.nbytes(-(-rows // _BAND_ROWS) * across)))
    tables = (*weights.tables, *([global_scale] if global_scale else []))

    def part(which: QuantizedPart) -> Values:
        (band_bytes, size), kernel = sizes[which], _Part(search, storing, which, layer, global_scale is not None)
        node = Blockwise((weights.values,), (weights.dtype.nbytes(search.span),), band_bytes, kernel, tables, size)
        return _Remembering(node) if which is QuantizedPart.CODES else unreported(_Remembering(node))

    return [part(QuantizedPart(number)) for number in range(len(sizes))]


class _Memory(NamedTuple):
    """A range of the scratch file, with a record of F32 for each group: its scale, and any offset.

    The file reads as zeros where nothing was written. So each band of rows has a further number, which is then 1.
    """

    file: ScratchFile
    offset: int
    band_groups: int
    fields: int

    @property
    def band_size(self) -> int:
        return self.band_groups * self.fields + 1

    def recall(self, first_band: int, groups: int) -> "Floats | None":
        import numpy as np

        bands = np.empty((-(-groups // self.band_groups), self.band_size), np.float32)
        with _using_scratch:
            self.file.read_into(bands.data.cast("B"), self.offset + DType.F32.nbytes(first_band * self.band_size))
        return bands[:, 1:].reshape(-1, self.fields)[:groups] if bands[:, 0].all() else None

    def keep(self, first_band: int, records: "Floats") -> None:
        import numpy as np

        whole = np.pad(records, ((0, -len(records) % self.band_groups), (0, 0))).reshape(-1, self.band_size - 1)
        bands = np.insert(whole, 0, 1, axis=1)
        with _using_scratch:
            self.file.write_at(bands.data.cast("B"), self.offset + DType.F32.nbytes(first_band * self.band_size))


@dataclass(frozen=True, slots=True)
class _Part(Kernel):
    search: Search
    storing: _Storing
    part: QuantizedPart
    layer: str
    # Whether the last table has the number by which all scales are divided.
    has_global_scale: bool
    memory: _Memory | None = field(default=None, compare=False)

    @property
    def reports(self) -> bool:
        return self.part is QuantizedPart.CODES

    def apply(self, out: memoryview, blocks: Blocks) -> Distortion | None:
        import numpy as np

        if not out:
            return None
        if fault := self.search.fault(blocks):
            out[:] = bytes(len(out))
            return fault if self.reports else None
        assert self.memory
        width = self.search.recipe.form.width
        records = self.memory.recall(blocks.first, len(blocks.inputs[0]) // self.search.dtype.nbytes(width))
        if records is None or self.reports:
            unit = 1 / struct.unpack("<f", blocks.tables[-1].read_all(blocks.work))[0] if self.has_global_scale else 1
            found = self.search.run(blocks, unit, records)
            if records is None:
                records = np.stack([found.scales, found.offsets][: self.memory.fields], axis=1)
                self.memory.keep(blocks.first, records)
            if self.reports:
                self._write_codes(out, found)
                return found.distortion(self.memory.band_groups)
        out[:] = self._stored(np.ascontiguousarray(records[:, self.part - 1]), self.memory.band_groups)
        return None

    def _write_codes(self, out: memoryview, found: "Found") -> None:
        from weightcast.formats.ops.quantization.affine_any_width import pack_bits

        if self.storing.bits < 8:
            pack_bits(out, found.codes, self.storing.bits)
        else:
            out[:] = (found.codes ^ 0x80 if self.storing.is_signed else found.codes).data

    def _stored(self, numbers: "Floats", band_groups: int) -> bytes:
        import numpy as np

        if self.part is QuantizedPart.ZERO_POINTS and self.search.recipe.form.offset_kind == recipes.ZERO_POINT:
            bands = np.pad(numbers.astype("<u4"), (0, -len(numbers) % band_groups))
            shifts = np.arange(0, 32, 4, dtype="<u4")[:, None]
            return bytes(np.bitwise_or.reduce(bands.reshape(-1, _BAND_ROWS, band_groups // _BAND_ROWS) << shifts, 1))
        if self.storing.scale_dtype is DType.U8:
            return (numbers.view(np.uint32) >> 23).astype(np.uint8).tobytes()
        return DTypeConverter().convert(numbers.data, DType.F32, self.storing.scale_dtype)


class _Remembering(OfOneInput):
    """Gives the kernel of a part the memory that it shares with the other parts."""

    __slots__ = ()

    @property
    def grain(self) -> int:
        return self.input.grain

    def _make_cursor(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        node, scratch = self.input, read_pass.scratch
        assert isinstance(node, Blockwise)
        kernel = node.kernel
        assert isinstance(kernel, _Part)
        form, key = kernel.search.recipe.form, (node.inputs, kernel.search, kernel.layer)
        memory = _Memory(scratch.open_file(), 0, kernel.search.span // form.width, 2 if form.offset_kind else 1)
        if key not in scratch.offsets:
            size = DType.F32.nbytes(-(-node.size // node.out_bytes) * memory.band_size)
            scratch.offsets[key] = memory.file.reserve(size)
            # Only a write makes the file long enough to read.
            memory.file.write_at(memoryview(bytes(1)), scratch.offsets[key] + size - 1)
        kernel = replace(kernel, memory=memory._replace(offset=scratch.offsets[key]))
        return replace(node, kernel=kernel).open(read_pass, in_order, cut)
