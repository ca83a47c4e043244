"""What DeepSpeed's model files and optimizer files hold, and where each parameter lies in the ranks' flat buffers.

In stages 1 and 2 the ranks' buffers for one group, laid end to end, hold that group's parameters one after another.
In stage 3 each parameter is cut into equal shares, and every rank has its share at the same position.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain
from math import prod
from typing import NamedTuple

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.reader import EXPORT_REMEDY
from weightcast.formats.core.tensor import Tensor, checked_counts, readable_dtype
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.strides import dense_strides
from weightcast.formats.ops.layout.concat import end_to_end
from weightcast.formats.ops.layout.reindex import share
from weightcast.formats.pytorch import sharded
from weightcast.formats.pytorch.arguments import size_of
from weightcast.formats.pytorch.members import mapping_items, members
from weightcast.formats.pytorch.rebuild import is_tensor
from weightcast.formats.pytorch.sharded import FLAT_GROUPS_KEY, PARTITION_KEY
from weightcast.formats.pytorch.tree import find_tensors
from weightcast.formats.pytorch.unpickler import Call
from weightcast.formats.streaming.values import Values
from weightcast.formats.training.ranks import FOREIGN_REMEDY, SavedFile, agreed, fingerprint, foreign

Shapes = Mapping[str, tuple[int, ...]]

OLD_RELEASE_REMEDY = "Use the zero_to_fp32.py that was saved with it, and convert that script's result."


class ModelState(NamedTuple):
    """A `model_states.pt`. In stage 3 each rank has one."""

    stage: int | None
    step: int | None
    # The state dict in the training dtype. In stage 3 its parameters are empty.
    module: Mapping[str, Tensor]
    buffers: frozenset[str]
    # The trained parameters of each group, in the order of their data. None in stage 0 and in early releases.
    groups: Sequence[Shapes] | None
    frozen_shapes: Shapes
    frozen_fragments: Mapping[str, Tensor]
    excludes_frozen: bool
    # Each tied name, with the name under which its values are stored.
    aliases: Mapping[str, str]


class RankState(NamedTuple):
    """An `optim_states.pt`, as far as it concerns the weights."""

    is_stage_3: bool
    rank_count: int
    # One flat buffer for each group of parameters.
    masters: Sequence[Tensor]
    # For each group, the unused elements after each parameter.
    paddings: Sequence[Sequence[int]] | None
    # Equal in the files of one save. It is the optimizer's step, or the checksum of the tensor that holds it.
    step: int | None


def model_state(file: SavedFile, with_module: bool = True) -> ModelState:
    saved = dict(mapping_items(file.root))
    if "module" not in saved:
        raise UnsupportedError("this DeepSpeed model file has no state dict under 'module'", OLD_RELEASE_REMEDY)
    if parallelism := sharded.deepspeed_parallelism(saved):
        raise unjoinable(parallelism)
    stage, step, groups = sharded.deepspeed_stage(saved), saved.get("global_steps"), saved.get("param_shapes")
    if groups is not None and not isinstance(groups, list):
        groups = [groups]
    module = find_tensors(saved["module"]).tensors if with_module else ()
    return ModelState(
        stage,
        step if type(step) is int else None,
        {name: file.tensor(call, name) for name, call, _ in module},
        frozenset(name for name in _values(saved.get("buffer_names")) if isinstance(name, str)),
        None if groups is None else _group_shapes(groups),
        _shapes(saved.get("frozen_param_shapes")),
        {name: file.tensor(node, name) for name, node in mapping_items(saved.get("frozen_param_fragments"))},
        # Before stage 2, frozen parameters are never listed.
        (stage or 0) >= 2 and saved.get("frozen_param_shapes", ()) is None,
        _aliases(saved.get("shared_params")),
    )


def rank_state(file: SavedFile) -> RankState:
    optimizer = dict(mapping_items(dict(mapping_items(file.root)).get("optimizer_state_dict")))
    # Stage 1 in bf16 may write no `zero_stage`, so the key that holds the masters tells the layout.
    is_stage_3 = FLAT_GROUPS_KEY in optimizer
    if not is_stage_3 and PARTITION_KEY not in optimizer:
        raise UnsupportedError("this file holds no ZeRO master weights under a known key", OLD_RELEASE_REMEDY)
    groups = _values(optimizer[FLAT_GROUPS_KEY if is_stage_3 else PARTITION_KEY])
    if any(group is None for group in groups):
        raise UnsupportedError("its master weights were offloaded to NVMe, and are not in the file", EXPORT_REMEDY)
    masters = [file.tensor(group) for group in groups]
    if any(readable_dtype(master).bits < 8 for master in masters):
        raise DamagedError("its master weights are not of a float type")
    stated = optimizer.get("partition_count")
    counts = {checked_counts([count], "partition count")[0] for count in _values(stated) or [stated]}
    if len(counts) > 1:
        raise unjoinable(sharded.MOE)
    paddings: list[list[int]] = []
    count = 0
    for group in map(_values, _values(optimizer.get("param_alignment_paddings"))):
        limits.TENSORS.enforce(count := count + len(group))
        paddings.append([checked_counts([padding], "padding")[0] for padding in group])
    return RankState(is_stage_3, counts.pop(), masters, paddings or None, _optimizer_step(file, optimizer))


def unjoinable(parallelism: str) -> UnsupportedError:
    return UnsupportedError(f"weightcast can't join a DeepSpeed checkpoint with {parallelism}", EXPORT_REMEDY)


def _optimizer_step(file: SavedFile, optimizer: dict[str, object]) -> int | None:
    """torch's optimizers count their steps for each parameter, and the fused ones for each group."""
    inner = dict(mapping_items(optimizer.get("optimizer_state_dict", optimizer.get("base_optimizer_state"))))
    for holder in (*_values(inner.get("state"))[:1], *_values(inner.get("param_groups"))[:1]):
        step = dict(mapping_items(holder)).get("step")
        if isinstance(step, Call) and is_tensor(step):
            return fingerprint(file.tensor(step))
        if type(step) is int:
            return step
    return None


def _group_shapes(groups: list[object]) -> list[Shapes]:
    """A pickle can repeat one group many times over, so the limit is enforced on the way."""
    shapes, count = [], 0
    for group in groups:
        shapes.append(_shapes(group))
        count += len(shapes[-1])
        limits.TENSORS.enforce(count)
    if len({name for group in shapes for name in group}) < count:
        raise DamagedError("its param_shapes list a parameter twice")
    return shapes


def _shapes(node: object) -> Shapes:
    shapes = {name: size_of(shape) for name, shape in mapping_items(node)}
    limits.NAME_LENGTH.enforce(max(map(len, shapes), default=0))
    return shapes


def _aliases(node: object) -> dict[str, str]:
    """Early releases have a list of pairs."""
    pairs = [tuple(_values(pair)[:3]) for pair in node] if isinstance(node, list) else list(mapping_items(node))
    return {pair[0]: pair[1] for pair in pairs if len(pair) == 2 and type(pair[0]) is str and type(pair[1]) is str}


def _values(node: object) -> Sequence[object]:
    return node if isinstance(node, list) else [value for _, value, _ in members(node)]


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
