"""Turns the figures of transformers' parameters into an importance matrix, with GGUF's names and order of columns.

Each figure is spread over a lazy tensor of its parameter's shape, which goes through the family's own rules, as the
weights would. Only the first row and the first column of each result are read.

Latent attention's `attn_v_b` gets the figures of the latent vectors before attention mixes them, and in the sums of
`attn_k_b` all columns count alike.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from weightcast.families.family import Fields
from weightcast.families.inventory import Inventory
from weightcast.formats.common.errors import DamagedError
from weightcast.formats.common.remarks import Remark, warning
from weightcast.formats.common.wording import counted, listed
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.gguf.imatrix import CHUNKS_KEY, COUNTS, DATASETS_KEY, SENSITIVITY, SUMS
from weightcast.formats.gguf.metadata import U32
from weightcast.formats.io.byte_source import MemorySource
from weightcast.formats.io.strides import dense_strides
from weightcast.formats.ops.layout.reindex import reindex
from weightcast.formats.streaming.storage import Storage
from weightcast.formats.streaming.values import peek
from weightcast.formats.streaming.view import Whole
from weightcast.runtimes.llama_cpp.layout import HEAD, layout_of, placed_rules

Array = NDArray[np.floating]

_FEW_TOKENS = 2048
# Figures are divided by those of the first row and column, so none may be zero.
_FLOOR = 1e-30


class Figures(NamedTuple):
    """Those of one parameter. Each array has a row for each matrix in it."""

    shape: tuple[int, ...]
    inputs_axis: int
    # How many tokens it saw, and for each input the sum of their squares.
    counts: Array
    squares: Array
    # The Fisher information times `powers`: each input's share of it, and its sum for each output.
    shares: Array
    information: Array
    # For each output, the mean square of its weights.
    powers: Array

    @classmethod
    def unseen(cls, shape: tuple[int, ...]) -> "Figures":
        nothing = np.zeros((1, 1))
        return cls(shape, -1, nothing, nothing, nothing, nothing, nothing)

    def spread(self, name: str, figure: str) -> Tensor:
        """A tensor of the parameter's shape, in which each weight has that figure of its input or its output."""
        array = np.maximum(getattr(self, figure), _FLOOR, dtype=np.float32) if figure else np.ones((1, 1), np.float32)
        strides = [0] * len(self.shape)
        if array.shape[1] > 1:
            strides[self.inputs_axis if figure in ("squares", "shares") else -3 - self.inputs_axis] = 1
        if array.shape[0] > 1:
            strides[0] = array.shape[1]
        stored = Whole(Storage(MemorySource(array.tobytes(), ""), 0, array.nbytes))
        values = reindex(stored, DType.F32.itemsize, self.shape, strides)
        return Tensor(name, DType.F32, self.shape, dense_strides(self.shape), values)


class Entry(NamedTuple):
    """What the file says of one matrix, or of a stack with a row for each expert."""

    counts: Array
    squares: Array
    sensitivity: Array


class _Edges(NamedTuple):
    """The first row and the first column of each matrix."""

    across: Array
    down: Array

    @classmethod
    def of(cls, tensor: Tensor) -> "_Edges":
        def read(edge: Tensor) -> Array:
            data = b"".join(map(bytes, peek(edge.values, DType.F32.itemsize)))
            return np.frombuffer(data, np.float32).reshape(-1, edge.shape[-1]).astype(np.float64)

        return cls(read(tensor[..., 0, :]), read(tensor[..., 0]))

    def times(self, other: "_Edges", power: int = 1) -> "_Edges":
        return _Edges(self.across * other.across**power, self.down * other.down**power)

    def column_sums(self) -> Array:
        """The matrices are of rank one, so their edges tell all."""
        sums: Array = self.across * (np.nansum(self.down, axis=1, keepdims=True) / self.down[:, :1])
        return sums


def entries(figures: Mapping[str, Figures], config: Fields) -> dict[str, Entry]:
    """One for each matrix that the text reached, by GGUF's name."""
    for name, each in figures.items():
        if not all(np.isfinite(array).all() for array in (each.squares, each.information)):
            cause = "the model computes infinities or NaN"
            raise DamagedError(cause, "Look for them in its weights, with `weightcast inspect --stats`.", tensor=name)
    spread = [_laid_out(figures, figure, config) for figure in ("", *Figures._fields[2:])]
    made = {}
    for name in spread[0]:
        if _Edges.of(spread[1][name]).across.max() > math.sqrt(_FLOOR):
            made[name] = _entry(*(_Edges.of(each[name]) for each in spread))
    return made


def ensure_placed(shapes: Mapping[str, Sequence[int]], config: Fields) -> None:
    """Refuse parameters that the family does not know before the long run, and not after it."""
    _laid_out({name: Figures.unseen(tuple(shape)) for name, shape in shapes.items()}, "", config)


def _laid_out(figures: Mapping[str, Figures], figure: str, config: Fields) -> dict[str, Tensor]:
    inventory = Inventory({name: each.spread(name, figure) for name, each in figures.items()}, (), config)
    tensors: dict[str, Tensor] = {}
    for placed in placed_rules(config):
        if len(placed.specs[0].shape) > 1:
            tensors |= placed.made_from(inventory)
    if config.is_tied and not config.family.wrapped_type and not layout_of(config.family).needs_head:
        tensors.pop(HEAD, None)
    return {name: tensor for name, tensor in tensors.items() if tensor.ndim in (2, 3)}


def _entry(factors: _Edges, *edges: _Edges) -> Entry:
    """A rule may multiply weights by `factors`. It has then multiplied the figures too, which is undone here."""
    with np.errstate(all="ignore"):
        counts, squares, shares, information, powers = (each.times(factors, -1) for each in edges)
        sensitivity = information.times(shares).column_sums() / powers.times(factors, 2).column_sums()
    tokens = counts.across[:, :1].round()
    has_gradients = information.down.max(axis=1, keepdims=True) > 2 * _FLOOR
    return Entry(tokens, squares.across * (tokens > 0), np.nan_to_num(sensitivity) * has_gradients)


def tensors(entries: Mapping[str, Entry]) -> Iterator[tuple[str, Array]]:
    for name, (counts, squares, sensitivity) in entries.items():
        yield name + SUMS, squares.astype(np.float32)
        yield name + COUNTS, counts.astype(np.float32)
        # No gradient reaches a matrix that only chooses, such as the indexer of sparse attention.
        if (is_known := sensitivity.max(axis=1, keepdims=True) > 0).any():
            # An expert that no gradient reached is rare, but it may still matter.
            rarest = sensitivity[is_known[:, 0]].min(axis=0)
            yield name + SENSITIVITY, np.where(is_known, sensitivity, rarest).astype(np.float32)


def keys(windows: Sequence[Sequence[int]]) -> dict[str, object]:
    """llama-quantize copies the data set's name into its models, so that says nothing of the text."""
    return {
        "general.type": "imatrix",
        DATASETS_KEY: ["weightcast calibrate"],
        CHUNKS_KEY: U32(len(windows)),
        "imatrix.chunk_size": U32(max(map(len, windows))),
    }


def remarks(entries: Mapping[str, Entry], tokens: int, wanted: int) -> Iterator[Remark]:
    if tokens < min(_FEW_TOKENS, wanted):
        text = f"The text has only {counted(tokens, 'token')}. The figures settle from about {_FEW_TOKENS:,} on."
        yield warning("few-tokens", text)
    if unseen := {name: count for name, each in entries.items() if (count := int((each.counts == 0).sum()))}:
        yield warning(
            "imatrix-unseen-experts",
            f"No token reached {sum(unseen.values()):,} of the experts' matrices, in {listed(list(unseen))}. "
            "A longer or more varied text, with a higher --tokens, would reach more.",
        )
