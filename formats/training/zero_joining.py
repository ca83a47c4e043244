"""Finds each parameter of a ZeRO checkpoint in the ranks' flat buffers.

In stages 1 and 2 the ranks' buffers for one group, laid end to end, hold that group's parameters one after another.
In stage 3 each parameter is cut into equal shares, and every rank has its share at the same position.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain
from math import prod

from weightcast.formats.common.errors import DamagedError
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.tensor import Tensor, readable_dtype
from weightcast.formats.core.values import Values
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.strides import dense_strides
from weightcast.formats.ops.concat import end_to_end
from weightcast.formats.ops.share import share
from weightcast.formats.training.ranks import FOREIGN_REMEDY, agreed, foreign
from weightcast.formats.training.zero_files import ModelState, RankState, Shapes


class _Run:
    """Flat buffers laid end to end."""

    def __init__(self, buffers: Sequence[Tensor]) -> None:
        self._buffers = buffers
        self._starts = list(accumulate((buffer.size for buffer in buffers), initial=0))
        self.size = self._starts[-1]

    def cut(self, start: int, count: int) -> Iterator[Values]:
        number, stop = bisect_right(self._starts, start) - 1, start + count
        while start < stop:
            buffer = self._buffers[number]
            if length := min(stop, self._starts[number + 1]) - start:
                yield share(buffer.values, readable_dtype(buffer).itemsize, start - self._starts[number], length)
            start, number = start + length, number + 1


def trained_parameters(groups: Sequence[Shapes], ranks: Mapping[str, RankState]) -> Iterator[Tensor]:
    """`ranks` has each rank's state by the name of its file, in the order of the ranks."""
    dtypes = agreed({file: tuple(map(readable_dtype, rank.masters)) for file, rank in ranks.items()}, "groups", None)
    states = list(ranks.values())
    if states[0].is_stage_3:
        agreed({file: sum(each.size for each in rank.masters) for file, rank in ranks.items()}, "number of weights")
        if len(set(dtypes)) > 1:
            raise DamagedError("the groups of master weights differ in dtype")
        shapes = {name: shape for group in groups for name, shape in group.items()}
        yield from _from_shares(shapes, [_Run(rank.masters) for rank in states], dtypes[0] if dtypes else DType.F32)
        return
    paddings = states[0].paddings or [[0] * len(group) for group in groups]
    if len(dtypes) != len(groups) or list(map(len, paddings)) != list(map(len, groups)):
        raise DamagedError("the model file and the rank files have different groups of parameters", FOREIGN_REMEDY)
    for number, group in enumerate(groups):
        run = _Run([rank.masters[number] for rank in states])
        yield from _from_one_run(group, paddings[number], run, dtypes[number], len(states))


def frozen_parameters(models: Mapping[str, ModelState]) -> Iterator[Tensor]:
    """In stage 3 each rank's model file has a padded share. In stage 2 the only model file has the whole."""
    for name, shape in next(iter(models.values())).frozen_shapes.items():
        count = -(-prod(shape) // len(models))
        for file, model in models.items():
            if name not in model.frozen_fragments or model.frozen_fragments[name].size != count:
                raise foreign(file, f"it lacks its {count:,} values of the frozen parameter {quoted(name)}")
        fragments = {file: model.frozen_fragments[name] for file, model in models.items()}
        dtype = agreed({file: readable_dtype(each) for file, each in fragments.items()}, f"dtype of {quoted(name)}")
        if dtype.bits < 8:
            raise DamagedError(f"a frozen parameter can't be {dtype}", tensor=name)
        yield _joined(name, dtype, shape, _Run(list(fragments.values())).cut(0, prod(shape)))


def _from_shares(shapes: Shapes, runs: Sequence[_Run], dtype: DType) -> Iterator[Tensor]:
    counts = [-(-prod(shape) // len(runs)) for shape in shapes.values()]
    if sum(counts) != runs[0].size:
        raise _mismatch(sum(counts) * len(runs), runs[0].size * len(runs))
    position = 0
    for (name, shape), count in zip(shapes.items(), counts, strict=True):
        # The last ranks' shares are partly or wholly padding.
        lengths = (min(count, prod(shape) - start) for start in range(0, prod(shape), count or 1))
        shares = (run.cut(position, length) for run, length in zip(runs, lengths, strict=False))
        yield _joined(name, dtype, shape, chain.from_iterable(shares))
        position += count


def _from_one_run(shapes: Shapes, paddings: Sequence[int], run: _Run, dtype: DType, ranks: int) -> Iterator[Tensor]:
    needed = sum(map(prod, shapes.values())) + sum(paddings)
    # DeepSpeed rounds a group up to a multiple of twice the number of ranks.
    if not needed - sum(paddings[-1:]) <= run.size < needed + 2 * ranks:
        raise _mismatch(needed, run.size)
    position = 0
    for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
        yield _joined(name, dtype, shape, run.cut(position, prod(shape)))
        position += prod(shape) + padding


def _joined(name: str, dtype: DType, shape: tuple[int, ...], shares: Iterator[Values]) -> Tensor:
    return Tensor(name, dtype, shape, dense_strides(shape), end_to_end(shares, dtype.itemsize))


def _mismatch(needed: int, found: int) -> DamagedError:
    return DamagedError(
        f"the model file describes {needed:,} weights where the rank files hold {found:,}, so they are not of one save",
        FOREIGN_REMEDY,
    )
