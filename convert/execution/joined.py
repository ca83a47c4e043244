"""Finds which of a joined tensor's origins has a fault, so that an error names the right expert of a stack.

Checks and findings are about whole tensors, which keeps a sound run quick. Only after a fault is such a tensor cut into
pieces of one origin each, which are then read again.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from weightcast.engine.pipeline import Pipeline
from weightcast.formats.common.errors import DamagedError, Error
from weightcast.formats.core.algebra import split
from weightcast.formats.core.tensor import Tensor, origin_of
from weightcast.formats.core.writer import Consumer
from weightcast.formats.ops.blockwise import Blockwise
from weightcast.formats.streaming.findings import Findings
from weightcast.formats.streaming.values import Values
from weightcast.formats.streaming.view import View, reach
from weightcast.models.model import ModelKey
from weightcast.transforms.base import Outcome


def damaged_origin(tensor: Tensor, pipeline: Pipeline) -> Tensor:
    for piece in _pieces(tensor) if len(tensor.origins) > 1 else ():
        try:
            pipeline.run([piece], Consumer())
        except DamagedError:
            return origin_of(piece)
    return origin_of(tensor)


def taken_apart(found: Outcome, review: Callable[[Outcome], object], pipeline: Pipeline) -> Outcome:
    """The outcome with its pieces in place of each joined tensor that `review` refuses."""
    models = []
    findings = {model.key: Findings() for model in found.models}
    for model in found.models:
        tensors: dict[str, Tensor] = {}
        totals = findings[model.key]
        totals.update(found.findings.get(model.key, Findings()))
        for name, tensor in model.tensors.items():
            if len(tensor.origins) > 1 and _is_refused(found, model.key, name, review):
                pieces = [replace(piece, name=f"{name}[{number}]") for number, piece in enumerate(_pieces(tensor))]
                totals.update(pipeline.run(pieces, Consumer()))
                tensors |= {piece.name: piece for piece in pieces}
            else:
                tensors[name] = tensor
        models.append(replace(model, tensors=tensors))
    return found._replace(models=models, findings=findings)


def _is_refused(found: Outcome, key: ModelKey, name: str, review: Callable[[Outcome], object]) -> bool:
    alone = Findings()
    for finding in found.findings.get(key, alone).about(name):
        alone.add(name, finding)
    try:
        review(found._replace(findings={key: alone}))
    except Error:
        return True
    return False


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Halve the tensor for as long as that sets some of its origins apart."""
    is_last_axis_packed = tensor.dtype is None or tensor.dtype.bits < 8
    for axis in range(tensor.ndim - is_last_axis_packed) if len(tensor.origins) > 1 else ():
        if tensor.shape[axis] > 1:
            halves = [_with_own_origins(half) for half in split(tensor, [tensor.shape[axis] // 2], axis)]
            if any(len(half.origins) < len(tensor.origins) for half in halves):
                yield from (piece for half in halves for piece in _pieces(half))
                return
    yield tensor


def _with_own_origins(piece: Tensor) -> Tensor:
    read: dict[object, list[range]] = {}
    for source, span in _spans(piece.values):
        read.setdefault(source, []).append(span)
    own = tuple(
        origin
        for origin in piece.origins
        if any(
            span.start < other.stop and other.start < span.stop
            for source, span in _spans(origin.values)
            for other in read.get(source, ())
        )
    )
    return replace(piece, origins=own or piece.origins)


def _spans(values: Values) -> Iterator[tuple[object, range]]:
    """The bytes of each leaf that the values are made from. A table is left out, since all pieces share it."""
    if isinstance(values, View):
        size = reach(values.axes, values.grain) if values.axes else values.size
        yield values.storage, range(values.offset, values.offset + size)
    elif not values.inputs:
        yield values, range(values.size)
    for node in values.streams if isinstance(values, Blockwise) else values.inputs:
        yield from _spans(node)
