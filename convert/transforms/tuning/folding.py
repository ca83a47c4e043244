"""Applies a family's folds to a Model's tensors, however the checkpoint spells or stacks them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from weightcast.common.globs import Globs
from weightcast.families.family import EXPERT, Block, Fields, Spec, family_of
from weightcast.families.folds import Fold, folds_in, inputs_of
from weightcast.families.inventory import Inventory, specs_in_memory
from weightcast.families.roles import Kind
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.algebra import concatenate
from weightcast.formats.core.tensor import Tensor, computed, origin_of, origins_of, readable_dtype, unreadable
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops.passthrough import Spilled
from weightcast.formats.ops.quantization.figures import Figures, joined
from weightcast.formats.ops.quantization.folding import (
    Balance,
    Norm,
    balanced,
    squares_after,
    with_columns_scaled,
    with_rows_scaled,
)
from weightcast.formats.streaming.values import Values
from weightcast.models.model import Model
from weightcast.transforms.base import is_kept
from weightcast.transforms.runtime import Runtime
from weightcast.transforms.ties import recorded_ties
from weightcast.transforms.tuning.weighing import Folded, Weighing

# A matrix is sampled in this many runs of rows. A scale then differs by a few per cent from what all rows would give.
_RUNS, _RUN_ROWS = 8, 64
_MOST_SAMPLED = 12
_FLOATS = (DType.F32, DType.F16, DType.BF16)


class Result(NamedTuple):
    model: Model
    # The names of the tensors that have changed, and the number of folds that a kept tensor has prevented.
    changed: list[str]
    prevented: int


def folded(model: Model, keep: Globs, weighing: Weighing) -> Result:
    family = family_of(model.config)
    if family is None or family.folding is None:
        return Result(model, [], 0)
    config, tensors, prevented = Fields(model.config or {}, family), dict(model.tensors), 0
    # A tensor that stands for another name too must keep its values.
    owners = set(recorded_ties(model).values())
    given = {family.usual_name(name): tensor for name, tensor in tensors.items() if name not in owners}
    usual = family.usual_tensors(dict(given), config)
    usable = {name: each for name, each in given.items() if usual.get(name) is each and _can_change(each)}
    # A damaged config may claim any number of layers.
    for block in islice(config.blocks(), len(tensors) + 1):
        layer = _Layer(block, config, usable, weighing)
        for fold in folds_in(block.specs, config) if block.number is not None else ():
            touched = [layer.held(spec) for spec in (fold.maker, fold.bias, *fold.readers) if spec]
            if any(is_kept(tensor, keep) for each in touched for tensor in each):
                prevented += 1
            elif all(touched):
                layer.apply(fold)
        tensors |= {each.name: each for each in layer.changed()}
    weighing.folded |= _guess_for_head(config, usable)
    changed = [name for name, tensor in tensors.items() if tensor is not model.tensors[name]]
    return Result(replace(model, tensors=tensors), changed, prevented)


def laid_out_again(result: Result, original: Model, runtime: Runtime) -> Result:
    """`result` is for the original as restored from this runtime's layout. Only what has changed is taken."""
    config, restored = result.model.config or {}, result.model.tensors
    if not (result.changed and (family := family_of(config))):
        return result._replace(model=original)
    touched = {origin for name in result.changed for origin in origins_of(restored[name])}
    stale = {name: each for name, each in original.tensors.items() if origin_of(each) in touched}
    inventory, made = Inventory(restored, (), Fields(config, family)), dict[str, Tensor]()
    for placed in runtime.placed_rules(config):
        if not stale.keys().isdisjoint(placed.names):
            tensors = placed.rule.apply([inventory.take(placed.block, spec) for spec in placed.specs])
            made |= dict(zip(placed.names, tensors, strict=True))
    if odd := [name for name, tensor in stale.items() if name not in made or made[name].shape != tensor.shape]:
        raise UnsupportedError(f"{quoted(odd[0])} is laid out in an unusual way")
    changed = {name: _with_values(old, made[name].astype(DType.F32).values) for name, old in stale.items()}
    return Result(replace(original, tensors={**original.tensors, **changed}), list(changed), result.prevented)


def _guess_for_head(config: Fields, tensors: Mapping[str, Tensor]) -> dict[str, Folded]:
    """llama-imatrix does not measure the head, which may be the embedding too. The last norm tells of its inputs."""
    outer, folding = list(config.family.outer(config)), config.family.folding
    kinds = (Kind.HEAD, Kind.EMBEDDING) if config.is_tied else (Kind.HEAD,)
    heads = [spec for spec in outer if spec.role.kind in kinds and len(spec.shape) == 2]
    norms = [tensors.get(spec.name) for spec in outer if spec.role.kind is Kind.NORM and spec.name.endswith(".weight")]
    if not (folding and any(spec.role.kind is Kind.HEAD for spec in heads) and norms and (norm := norms[0])):
        return {}
    guess = squares_after(Norm(norm.astype(DType.F32).values, DType.F32, folding.norm_offset, is_telling=True))
    return {spec.name: Folded(None, guess) for spec in heads if spec.shape[1:] == norm.shape}


def _can_change(tensor: Tensor) -> bool:
    return tensor.dtype in _FLOATS and not (tensor.marks.pinned or unreadable(tensor))


class _Layer:
    def __init__(self, block: Block, config: Fields, tensors: Mapping[str, Tensor], weighing: Weighing) -> None:
        self._prefix, self._tensors, self._weighing = block.prefix, tensors, weighing
        self._offset = config.family.folding.norm_offset if config.family.folding else 0.0
        # The rules by which transformers' own stacks give the family's tensors, with those stacks.
        self._stacked = [
            (rule, stacks)
            for rule, specs in specs_in_memory(config, block)
            if len(stacks := [each for spec in specs for each in self._stored(spec)]) == len(specs)
            if not any(EXPERT in spec.name for spec in specs)
        ]
        self._parts = {
            name: part
            for rule, stacks in self._stacked
            for name, part in zip(rule.outputs, rule.apply(stacks), strict=True)
        }
        self._new: dict[str, list[Tensor]] = {}

    def held(self, spec: Spec) -> list[Tensor]:
        """The tensor as it was, or one for each expert, or none if any is missing."""
        return [self._parts[spec.name]] if spec.name in self._parts else self._stored(spec)

    def apply(self, fold: Fold) -> None:
        balances = list(self._balances(fold))
        scales, squares, for_maker = (joined(each) for each in zip(*balances, strict=True))
        for reader in fold.readers:
            self._scale(reader, [each.scales for each in balances], inputs_of(reader), is_input=True)
            self._weighing.folded[self._prefix + reader.name] = Folded(scales, squares)
        divisors = [each.scales if fold.is_norm else each.for_maker for each in balances]
        if fold.is_norm:
            self._new[fold.maker.name] = [_with_values(self.held(fold.maker)[0], for_maker.values)]
        else:
            self._scale(fold.maker, divisors, fold.outputs, is_input=False)
        if fold.bias:
            self._scale(fold.bias, divisors, fold.outputs, is_input=False)

    def changed(self) -> Iterator[Tensor]:
        for name, tensors in self._new.items():
            yield from () if name in self._parts else tensors
        for rule, stacks in self._stacked:
            if not self._new.keys().isdisjoint(rule.outputs):
                made = rule.undo([self._new.get(name, [self._parts[name]])[0] for name in rule.outputs])
                yield from (
                    _with_values(old, new.astype(DType.F32).values) for old, new in zip(stacks, made, strict=True)
                )

    def _stored(self, spec: Spec) -> list[Tensor]:
        names, shape = [self._prefix + spec.name], spec.shape
        if EXPERT in spec.name:
            count = min(shape[0], len(self._tensors) + 1)
            names, shape = [names[0].replace(EXPERT, str(number)) for number in range(count)], shape[1:]
        found = [tensor for name in names if (tensor := self._tensors.get(name)) and tensor.shape == shape]
        return found if len(found) == len(names) else []

    def _matrices(self, spec: Spec) -> list[Tensor]:
        """Each has its inputs along its rows."""
        matrices = [each for tensor in self.held(spec) for each in (tensor if tensor.ndim == 3 else [tensor])]
        return [each.T for each in matrices] if spec.role.kind is Kind.CONV1D else matrices

    def _balances(self, fold: Fold) -> Iterator[Balance]:
        """One for all the readers of a norm, and otherwise one for each expert."""
        inputs, owner = inputs_of(fold.readers[0]), self._prefix + fold.maker.name
        shape = fold.outputs // fold.head, inputs // fold.outputs, fold.head
        # A dense layer has seen every token, and an expert only some.
        readers = sorted(fold.readers, key=lambda spec: len(spec.shape))
        measured = next(filter(None, (self._weighing.squares_of(self._prefix + spec.name) for spec in readers)), None)
        if fold.is_norm:
            [norm] = self.held(fold.maker)
            dtype = norm.rounds_to if norm.rounds_to in _FLOATS else readable_dtype(norm)
            weights = Norm(norm.astype(DType.F32).values, dtype, self._offset, fold.feeds_attention)
            matrices = [each for spec in readers if spec.role.kind is not Kind.ROUTER for each in self._matrices(spec)]
            samples = map(_sample, matrices[:: -(-len(matrices) // _MOST_SAMPLED)])
            yield balanced(list(samples), measured, weights, shape, owner)
            return
        for number, matrix in enumerate(self._matrices(fold.readers[0])):
            yield balanced([_sample(matrix)], measured and measured.row(number), None, shape, f"{owner} {number}")

    def _scale(self, spec: Spec, factors: Sequence[Figures], count: int, *, is_input: bool) -> None:
        """There are factors for each expert, or the same for all."""
        tensors = self._new.get(spec.name) or self.held(spec)
        is_by_column = len(spec.shape) == 1 or is_input != (spec.role.kind is Kind.CONV1D)
        scale = with_columns_scaled if is_by_column else with_rows_scaled
        own = factors if len(factors) == len(tensors) else [joined(factors)] * len(tensors)
        self._new[spec.name] = [
            _with_values(old, scale(old.astype(DType.F32).values, (1, *old.shape), each, count, divides=not is_input))
            for old, each in zip(tensors, own, strict=True)
        ]


def _with_values(tensor: Tensor, values: Values) -> Tensor:
    stored = tensor.rounds_to or readable_dtype(tensor)
    return computed(tensor, values, DType.F32, rounds_to=None if stored is DType.F32 else stored)


def _sample(matrix: Tensor) -> Values:
    if (rows := matrix.shape[0]) > _RUNS * _RUN_ROWS:
        starts = (rows * number // _RUNS for number in range(_RUNS))
        matrix = concatenate(matrix[start : start + _RUN_ROWS] for start in starts)
        # A table is read out of order, for which a remote matrix would be fetched whole. A checksum needs that anyway.
        storages = list(matrix.values.find_storages())
        is_remote = not all(each.source.reads_are_cheap for each in storages)
        if is_remote and not any(each.checks or each.envelope or each.decoder for each in storages):
            matrix = replace(matrix, values=Spilled(matrix.values))
    return matrix.astype(DType.F32).values
