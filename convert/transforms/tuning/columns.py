"""Which of a family's inputs the columns of each laid-out matrix stand for.

No family says this. A tensor whose values number one of its axes is sent through the family's own rule, and the first
row of each result is read.
"""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from weightcast.families.family import Spec
from weightcast.families.rules import Rule
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.gguf import imatrix
from weightcast.formats.io.byte_source import MemorySource
from weightcast.formats.io.strides import dense_strides
from weightcast.formats.ops.layout.reindex import reindex
from weightcast.formats.streaming.storage import Storage
from weightcast.formats.streaming.values import peek
from weightcast.formats.streaming.view import Whole
from weightcast.models.config import Config
from weightcast.transforms.runtime import Placed, runtime_of


class Link(NamedTuple):
    """A tensor that a runtime makes of one of the family's."""

    name: str
    shape: tuple[int, ...]
    # The axis of the family's tensor that its rows lie along. It is None for rows that follow no single axis.
    axis: int | None
    # Its column j is the `order[j]`th of those that it takes from that axis. None stands for their own order.
    order: tuple[int, ...] | None = None

    @property
    def way_back(self) -> tuple[int, ...] | None:
        return self.order and _sorting(self.order)


Links = Mapping[str, Sequence[Link]]


def links_of(rules: Iterable[Placed]) -> Links:
    """For each matrix or stack of the family, by its whole name. That of single experts has EXPERT in it."""
    links: dict[str, Sequence[Link]] = {}
    # Most layers have the same rules.
    traced: dict[object, list[Link]] = {}
    for placed in rules:
        if len(placed.specs) == 1 and len((spec := placed.specs[0]).shape) > 1:
            if (key := (spec.name, spec.shape, repr(placed.rule))) not in traced:
                traced[key] = _traced(placed.rule, spec)
            named = zip(traced[key], placed.names, strict=True)
            links[placed.block.prefix + spec.name] = [link._replace(name=name) for link, name in named]
    return links


def imatrix_links(config: Config) -> Links:
    """The links to the names and columns of an importance matrix. There are none if llama.cpp lacks the family."""
    return links_of(runtime_of(imatrix.FORMAT).placed_rules(config))


def by_inputs(links: Sequence[Link]) -> list[Link]:
    """Those whose columns are the inputs of the family's layer. Latent attention also applies a part the other way."""
    axis = max((link.axis for link in links if link.axis is not None), default=-1)
    return [link for link in links if link.axis == axis]


def _traced(rule: Rule, spec: Spec) -> list[Link]:
    if not rule.operations:
        return [Link("", spec.shape, len(spec.shape) - 1)]
    links: dict[int, Link] = {}
    for axis in range(len(spec.shape)):
        for position, made in enumerate(rule.apply([_numbered(spec, axis)])):
            links.setdefault(position, Link("", made.shape, None))
            first_row = made[(0,) * (made.ndim - 1)].values
            numbers = array("f", b"".join(map(bytes, peek(first_row, DType.F32.itemsize))))
            if len(set(numbers)) == len(numbers):
                # A rule may multiply the numbers, which leaves their ranks.
                order = _ranks(numbers)
                links[position] = Link("", made.shape, axis, None if order == tuple(range(len(order))) else order)
    return list(links.values())


def _numbered(spec: Spec, axis: int) -> Tensor:
    numbers = MemorySource(array("f", range(spec.shape[axis])).tobytes(), "")
    strides = [int(each == axis) for each in range(len(spec.shape))]
    values = reindex(Whole(Storage(numbers, 0, numbers.size)), DType.F32.itemsize, spec.shape, strides)
    return Tensor(spec.name, DType.F32, spec.shape, dense_strides(spec.shape), values)


def _ranks(numbers: Sequence[float]) -> tuple[int, ...]:
    return _sorting(_sorting(numbers))


def _sorting(numbers: Sequence[float]) -> tuple[int, ...]:
    return tuple(sorted(range(len(numbers)), key=numbers.__getitem__))
