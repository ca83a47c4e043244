"""Opens the file of --imatrix, and checks it against the weights that it is said to describe."""

import re
from collections.abc import Iterator, Mapping
from math import prod
from typing import NamedTuple

from weightcast.formats.common.errors import DamagedError, OptionError, UnsupportedError, located
from weightcast.formats.common.wording import counted, quoted
from weightcast.formats.core.reader import Index
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.gguf import imatrix
from weightcast.formats.ops.quantization.figures import Figures, rows_in
from weightcast.formats.streaming.read_pass import ReadPass
from weightcast.models.discovery import Component
from weightcast.models.open import Source
from weightcast.transforms.base import PlanContext
from weightcast.transforms.runtime import runtime_for, runtime_of

_LAYER = re.compile(r"blk\.(\d{1,9})\.")
# llama.cpp never runs the layer that has this while it measures.
_SPECULATIVE = ".nextn."
_HEAD = "output.weight"
_PIECE_BYTES = 4 << 20


class Measured(NamedTuple):
    """As `Importance`, for one tensor of llama.cpp's."""

    squares: Figures
    sensitivity: Figures | None


class _ImatrixSource(Source):
    def _parse(self, component: Component) -> Index:
        file = self._files.open(component.entry, self.place)
        return imatrix.parse_legacy(file) if imatrix.is_legacy(file) else super()._parse(component)


class MatrixFile:
    """Its figures stay in the file until a tensor needs them."""

    def __init__(self, path: str, context: PlanContext) -> None:
        self.place = context.use(path)
        if self.place.is_folder():
            raise OptionError("--imatrix takes a file, and this is a folder", "Name the file.", path=self.place.path)
        context.opened.append(source := _ImatrixSource(self.place))
        self.metadata = source.index.metadata
        with located(path=self.place.path):
            self.entries = imatrix.entries_of(source.index)
        # For each stack, the experts that no token reached.
        self.unseen: dict[str, list[int]] = {}
        # A GGUF file is weighed as llama-quantize would weigh it, so that the two can be compared.
        self._prefers_gradients = runtime_for(context) is not runtime_of(imatrix.FORMAT)

    def measured(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Measured]:
        """The figures for a model whose matrices have these names and shapes in llama.cpp."""
        with located(path=self.place.path):
            entries = dict(self._matched(shapes))
            _ensure_same_layers(entries, shapes)
            for name, entry in entries.items():
                _ensure_fits(name, entry, shapes[name], is_own=name in self.entries)
            unseen = self.place.map(lambda name: _scanned(name, entries[name], shapes[name][-1]), entries)
        self.unseen |= {name: rows for name, rows in zip(entries, unseen, strict=True) if rows and "_exps." in name}
        return {name: self._figures(entry, shapes[name][-1]) for name, entry in entries.items()}

    def _figures(self, entry: imatrix.Entry, columns: int) -> Measured:
        sensitivity = Figures(entry.sensitivity.values, columns) if entry.sensitivity else None
        # It tells what an error costs, which the input's size only suggests. An expert has too few gradients for that.
        if self._prefers_gradients and sensitivity and sensitivity.rows == 1:
            return Measured(sensitivity, sensitivity)
        return Measured(Figures(entry.sums.values, columns).means(Figures(entry.counts.values, 1)), sensitivity)

    def _matched(self, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[tuple[str, imatrix.Entry]]:
        for name, entry in self.entries.items():
            served = [name] if name in shapes else [each for each in imatrix.other_names(name) if each in shapes]
            # A tied head may have been written out in the file that was measured.
            if not served and name != _HEAD:
                raise _for_another_model(f"it describes {quoted(name)}, which this model lacks")
            yield from ((each, entry) for each in served)


def _for_another_model(reason: str) -> UnsupportedError:
    return UnsupportedError(f"the importance matrix is for another model: {reason}", imatrix.REMEDY)


def _ensure_same_layers(entries: Mapping[str, object], shapes: Mapping[str, object]) -> None:
    def layers(names: Iterator[str] | Mapping[str, object]) -> set[int]:
        return {int(found[1]) for found in map(_LAYER.match, names) if found}

    speculative = layers(name for name in shapes if _SPECULATIVE in name)
    theirs, ours = (max(layers(names) - speculative, default=-1) + 1 for names in (entries, shapes))
    if theirs != ours:
        raise _for_another_model(f"it has {counted(theirs, 'layer')}, and this model has {ours:,}")


def _ensure_fits(name: str, entry: imatrix.Entry, shape: tuple[int, ...], *, is_own: bool) -> None:
    columns, matrices = shape[-1], prod(shape[:-2])
    if "_exps." in name and entry.counts.size not in (1, matrices):
        experts = counted(entry.counts.size, "expert")
        raise _for_another_model(f"it has {experts} in {quoted(name)}, and this model has {matrices:,}")
    is_shared = entry.sums.size == columns and not is_own
    if (entry.sums.size != columns * matrices and not is_shared) or matrices % entry.counts.size:
        figures = counted(entry.sums.size, "figure")
        raise _for_another_model(f"it has {figures} for {quoted(name)}, and this model needs {columns * matrices:,}")


def _scanned(name: str, entry: imatrix.Entry, columns: int) -> list[int]:
    """Refuse bad figures now, since a conversion may take long to reach them. Return the rows that tell nothing."""
    import numpy as np

    def ends(tensor: Tensor, width: int) -> np.ndarray:
        """The least and the greatest figure of each row."""
        read_pass, cut = ReadPass(_PIECE_BYTES, verify=False), width * np.float32().itemsize
        pieces = read_pass.read_now(tensor.values.open(read_pass, in_order=True, cut=cut), tensor.nbytes, cut)
        found = np.hstack([(rows.min(axis=1), rows.max(axis=1)) for rows in (rows_in(each, width) for each in pieces)])
        if not (np.isfinite(found).all() and found.min() >= 0):
            fault = "negative" if np.isfinite(found).all() else "NaN or infinite"
            remedy = f"It is damaged, or the model overflowed while it was measured. {imatrix.REMEDY}"
            raise DamagedError(f"the importance matrix has {fault} figures for it", remedy, tensor=name)
        return found

    (least, greatest), counts = ends(entry.sums, columns), ends(entry.counts, 1)[0]
    if entry.sensitivity:
        ends(entry.sensitivity, columns)
    counts = counts.repeat(len(least) // len(counts))
    # The legacy format has no count for each expert, and gives one that was never reached a mean of 0 or 1 throughout.
    is_blank = (greatest == 0) | ((least == counts) & (greatest == counts))
    return [int(row) for row in np.flatnonzero(is_blank | (counts == 0))]
