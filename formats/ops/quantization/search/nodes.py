"""How a node runs the search, and the node of GGUF's blocks. Building one imports neither numba nor numpy."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from weightcast.formats.dtypes.blocks import BlockType
from weightcast.formats.dtypes.converter import DTypeConverter, cast_into
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops.blockwise import Blocks, Blockwise, Kernel
from weightcast.formats.ops.passthrough import unreported
from weightcast.formats.ops.quantization.findings import Distortion, largest_magnitude
from weightcast.formats.ops.quantization.importance import Importance
from weightcast.formats.ops.quantization.search.recipes import BLOCKS, Recipe
from weightcast.formats.streaming.values import Values

if TYPE_CHECKING:
    from weightcast.formats.ops.quantization.search.groups import Found

# The error is summed over spans of about this many values, so a tensor is only ever cut between two of them.
_SPAN = 8192


class Weights(NamedTuple):
    """A matrix, or a stack of them, in F32, F16 or BF16."""

    values: Values
    dtype: DType
    shape: tuple[int, ...]
    importance: Importance

    @property
    def tables(self) -> tuple[Values, ...]:
        return () if self.importance.columns is None else (unreported(self.importance.columns),)


def searched_blocks(weights: Weights, block_type: BlockType) -> Values:
    """Blocks of GGUF, which report their `Distortion`. The rows are whole blocks."""
    search = Search.of(weights, BLOCKS[block_type], _SPAN)
    return Blockwise(
        (weights.values,),
        (weights.dtype.nbytes(_SPAN),),
        _SPAN // block_type.values * block_type.nbytes,
        _EncodeBlocks(search, block_type),
        weights.tables,
        ragged_size=math.prod(weights.shape) // block_type.values * block_type.nbytes,
    )


class Search(NamedTuple):
    """A kernel's first input has the weights, in blocks of `span`. Its first table has any importance."""

    recipe: Recipe
    dtype: DType
    span: int
    # Without an importance, this is 0.
    columns: int
    matrix_size: int
    is_guess: bool

    @classmethod
    def of(cls, weights: Weights, recipe: Recipe, span: int) -> "Search":
        figures, columns = weights.importance.columns, weights.shape[-1]
        if figures is None:
            return cls(recipe, weights.dtype, span, 0, 0, weights.importance.is_guess)
        matrices, rest = divmod(figures.size, DType.F32.nbytes(columns))
        if rest or matrices not in (1, math.prod(weights.shape[:-2])):
            raise AssertionError(f"An importance of {figures.size} bytes does not suit the shape {weights.shape}.")
        return cls(recipe, weights.dtype, span, columns, math.prod(weights.shape[-2:]), weights.importance.is_guess)

    def fault(self, blocks: Blocks) -> Distortion | None:
        largest = largest_magnitude(blocks.inputs[0], self.dtype)
        if largest <= self.recipe.largest:
            return None
        return Distortion(0, 0, not math.isfinite(largest), math.isfinite(largest))

    def run(self, blocks: Blocks, unit: float = 1) -> "Found":
        import numpy as np

        from weightcast.formats.ops.quantization.search.groups import Columns, search

        columns = Columns(np.ones((1, self.recipe.form.width), np.float32), self.is_guess)
        if self.columns:
            figures = np.frombuffer(blocks.tables[0].read_all(blocks.work), np.float32).reshape(-1, self.columns)
            columns = Columns(figures, self.is_guess, self.matrix_size, blocks.first * self.span)
        data = blocks.inputs[0]
        if self.dtype is not DType.F32:
            data = np.empty(2 * len(data), np.uint8).data
            cast_into(data, blocks.inputs[0], self.dtype, DType.F32, DTypeConverter().kernel)
        return search(np.frombuffer(data, np.float32), self.recipe, columns, unit)


@dataclass(frozen=True, slots=True)
class _EncodeBlocks(Kernel):
    search: Search
    block_type: BlockType

    reports = True
    is_heavy = True

    def apply(self, out: memoryview, blocks: Blocks) -> Distortion:
        if not out:
            return Distortion()
        if fault := self.search.fault(blocks):
            out[:] = bytes(len(out))
            return fault
        from weightcast.formats.ops.quantization.gguf_layouts import Fields, laid_out

        found, form = self.search.run(blocks), self.search.recipe.form
        units = found.scale_units[:: form.sharing], -found.offset_units[:: form.sharing]
        laid_out(Fields(found.codes, found.scales, found.offsets, *units), self.block_type, out)
        return found.distortion(_SPAN // form.width)
