"""Reads a few rows of each matrix, with what is known of their inputs. Which rows depends only on the shape."""

from collections.abc import Callable, Iterator, Sequence
from math import fsum, prod
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from weightcast.common import stopping
from weightcast.engine.consumers import Filling
from weightcast.engine.pipeline import Pipeline, Tuning
from weightcast.formats.core.tensor import Tensor, readable_dtype
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops.cast import cast
from weightcast.formats.ops.layout.reindex import reindex
from weightcast.formats.ops.quantization.figures import Figures
from weightcast.formats.ops.quantization.importance import UNKNOWN
from weightcast.formats.streaming.values import Values
from weightcast.formats.streaming.view import View

Floats = NDArray[np.float32]
_Result = TypeVar("_Result")

# One row in this many is taken, within these bounds, in a few runs that are spread over the matrix.
_ONE_IN, _FEWEST_ROWS, _MOST_ROWS, _RUNS = 256, 32, 256, 8
# The samples that are held at a time.
_BATCH_BYTES = 16 << 20


class Rows(NamedTuple):
    """Some rows of one matrix, with the figures of `Importance` for its columns."""

    weights: Floats
    importance: Floats | None
    sensitivity: Floats | None


class Sample(NamedTuple):
    tensor: Tensor
    # One for a matrix, and one for each of a few experts of a stack.
    parts: Sequence[Rows]
    # Its sum over all the columns of all the matrices, and not only of those that were sampled.
    total_sensitivity: float


class _Request(NamedTuple):
    """The nodes of a sample, all of F32. The mappings are by the number of the matrix."""

    tensor: Tensor
    rows: dict[int, list[Values]]
    importance: dict[int, Values]
    sensitivity: Values | None

    def nodes(self) -> list[Values]:
        rows = [node for nodes in self.rows.values() for node in nodes]
        return [*rows, *self.importance.values(), *([self.sensitivity] if self.sensitivity else [])]


def judge_samples(tensors: Sequence[Tensor], judge: Callable[[Sample], _Result], tuning: Tuning) -> list[_Result]:
    """Checksums are left to the conversion itself, since they would need each tensor read whole."""
    pipeline = Pipeline(tuning, lambda done, total: stopping.check(), verify=False)
    results: list[_Result] = []
    for batch in _batches(tensors):
        arrays = _read([node for request in batch for node in request.nodes()], pipeline)
        results += stopping.side_by_side(judge, [_sample(request, arrays) for request in batch], pipeline.heavy_threads)
    return results


def _batches(tensors: Sequence[Tensor]) -> Iterator[list[_Request]]:
    batch, size = [], 0
    for request in map(_request, tensors):
        batch.append(request)
        if (size := size + sum(node.size for node in request.nodes())) >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def _request(tensor: Tensor) -> _Request:
    dtype, matrices, (height, width) = readable_dtype(tensor), prod(tensor.shape[:-2]), tensor.shape[-2:]

    def run_of(first: int, count: int) -> Values:
        # Indexing the tensor would check every expert of a stack each time.
        values = reindex(tensor.values, dtype.itemsize, (count, width), (width, 1), first * width)
        return cast(values, dtype, DType.F32, DTypeConverter("saturate"))

    def cheapest_to_read(first: int, count: int) -> list[Values]:
        """Rows that a layout has reordered are a strided view together, for which a remote tensor is fetched whole."""
        whole = _bytes_fetched_whole(run := run_of(first, count))
        is_cheaper_singly = whole and _bytes_fetched_whole(run_of(first, 1)) < whole
        return [run_of(row, 1) for row in range(first, first + count)] if is_cheaper_singly else [run]

    wanted = min(max(matrices * height // _ONE_IN, _FEWEST_ROWS), _MOST_ROWS)
    length = min(wanted // _RUNS, height)
    slots = height // length
    rows: dict[int, list[Values]] = {}
    for slot in sorted({(2 * run + 1) * matrices * slots // (2 * _RUNS) for run in range(_RUNS)}):
        matrix, start = slot // slots, slot % slots * length
        rows.setdefault(matrix, []).extend(cheapest_to_read(matrix * height + start, length))
    known = tensor.marks.importance or UNKNOWN
    importance = {matrix: Figures(known.columns, width).row(matrix).values for matrix in rows} if known.columns else {}
    return _Request(tensor, rows, importance, known.sensitivity)


def _bytes_fetched_whole(values: Values) -> int:
    if isinstance(values, View):
        return values.storage.size if values.axes and not values.storage.source.reads_are_cheap else 0
    return sum(map(_bytes_fetched_whole, values.inputs))


def _read(nodes: Sequence[Values], pipeline: Pipeline) -> dict[Values, Floats]:
    arrays = {node: np.empty(node.size // 4, np.float32) for node in nodes}
    tensors = {Tensor("", DType.F32, array.shape, (1,), node): array for node, array in arrays.items()}
    pipeline.run(tensors, Filling(lambda tensor, start, length: tensors[tensor].data.cast("B")[start:][:length]))
    # The conversion refuses weights that are not finite, unless they stay dense.
    return {node: np.nan_to_num(array, False, 0, 0, 0) for node, array in arrays.items()}


def _sample(request: _Request, arrays: dict[Values, Floats]) -> Sample:
    shape, sensitivity = request.tensor.shape, None
    if request.sensitivity:
        sensitivity = np.broadcast_to(arrays[request.sensitivity].reshape(-1, shape[-1]), (prod(shape[:-2]), shape[-1]))
    parts = [
        Rows(
            np.concatenate([arrays[node] for node in nodes]).reshape(-1, shape[-1]),
            arrays[request.importance[matrix]] if request.importance else None,
            None if sensitivity is None else sensitivity[matrix],
        )
        for matrix, nodes in request.rows.items()
    ]
    return Sample(request.tensor, parts, 0 if sensitivity is None else fsum(sensitivity.sum(1, np.float64)))
