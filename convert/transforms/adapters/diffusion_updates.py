"""Adds the updates of a diffusion LoRA to their tensors. A weight counts as a matrix with a row for each output."""

from collections.abc import Mapping, Sequence
from math import prod

from weightcast.families.factors import Product
from weightcast.formats.common.errors import DamagedError
from weightcast.formats.core.tensor import Tensor, computed
from weightcast.formats.dtypes.dtype import F32_BYTES, DType
from weightcast.formats.ops.layout.reindex import reindex
from weightcast.formats.ops.merging.dense_updates import plus_elementwise, plus_kronecker
from weightcast.formats.ops.merging.lengths import with_lengths
from weightcast.formats.ops.merging.low_rank import Factors, multiplied
from weightcast.formats.streaming.values import Values
from weightcast.transforms.adapters.diffusion_keys import Form, Patch
from weightcast.transforms.adapters.diffusion_targets import Target, targets_of
from weightcast.transforms.adapters.weights import Weights, finite, misfit


def merge_patches(patches: Sequence[Patch], models: Sequence[Weights]) -> None:
    by_sources: dict[tuple[Weights, tuple[str, ...], bool], list[tuple[Patch, Target]]] = {}
    for patch, target in zip(patches, targets_of(patches, models), strict=True):
        group = target.weights, tuple(target.rule.inputs), bool(target.rule.operations)
        by_sources.setdefault(group, []).append((patch, target))
    for (weights, names, _), pairs in by_sources.items():
        if not (wanted := [name for name in names if weights.to_change(name)]):
            continue
        rule = pairs[0][1].rule
        tensors = list(rule.apply([weights.tensors[name] for name in names]))
        for patch, target in pairs:
            old = tensors[target.position]
            tensors[target.position] = computed(old, _patched(old, target.name, patch, weights), DType.F32)
        for name, tensor in zip(names, rule.undo(tensors), strict=True):
            if name in wanted:
                weights.set(name, weights.f32(tensor))


def _patched(old: Tensor, name: str, patch: Patch, weights: Weights) -> Values:
    if (magnitudes := patch.magnitudes) is None:
        return _plus_update(old, name, patch, patch.scale * weights.strength, weights)
    merged = computed(old, _plus_update(old, name, patch, patch.scale, weights), DType.F32)
    if old.ndim < 2 or magnitudes.size != old.shape[patch.by_inputs]:
        raise misfit(magnitudes, name, old.shape, magnitudes.shape)
    # An input's weights are a column, unless a convolution's kernel spreads them over several.
    is_spread = patch.by_inputs and prod(old.shape[2:]) > 1
    lines = merged.swapaxes(0, 1) if is_spread else merged
    by_columns, lengths = patch.by_inputs and not is_spread, weights.f32(finite(magnitudes))
    lines = computed(
        lines, with_lengths(lines.values, prod(lines.shape[1:]), lengths, by_columns, weights.converter), DType.F32
    )
    return weights.toward(old, (lines.swapaxes(0, 1) if is_spread else lines).values)


def _plus_update(old: Tensor, name: str, patch: Patch, scale: float, weights: Weights) -> Values:
    parts, rest = patch.parts, (scale, weights.converter.kernel, weights.number)

    def ensure_fit(rows: int, columns: int) -> None:
        if old.ndim < 2 or (rows, columns) != (old.shape[0], prod(old.shape[1:])):
            raise misfit(patch.key, name, old.shape, (rows, columns))

    match patch.form:
        case Form.LORA:
            up, down, mid = parts["up"], parts["down"], parts.get("mid")
            product = _factors(up, _through_core(mid, down, weights) if mid else down, scale)
            ensure_fit(product.left.shape[0], product.right.shape[1])
            return weights.plus_whole_product(old, product)
        case Form.LOHA:
            sides = [_side(parts, "hada", number, weights) for number in "12"]
            for side in sides:
                ensure_fit(*side.shape)
            return plus_elementwise(weights.f32(old), sides[0].shape[1], [each.values for each in sides], *rest)
        case Form.LOKR:
            outer, inner = (_side(parts, "lokr", number, weights) for number in "12")
            ensure_fit(outer.shape[0] * inner.shape[0], columns := outer.shape[1] * inner.shape[1])
            return plus_kronecker(weights.f32(old), columns, [outer.values, inner.values], inner.shape[0], *rest)
        case Form.DIFFERENCE:
            if [count for count in old.shape if count != 1] != [count for count in patch.key.shape if count != 1]:
                raise misfit(patch.key, name, old.shape, patch.key.shape)
            return plus_elementwise(weights.f32(old), prod(old.shape[-1:]), [weights.f32(patch.key)], *rest)


def _matrix(tensor: Tensor) -> Tensor:
    if tensor.ndim < 2:
        raise DamagedError(f"its shape is {list(tensor.shape)}, and a factor has two axes or more", tensor=tensor.name)
    return tensor if tensor.ndim == 2 else tensor.reshape(tensor.shape[0], -1)


def _factors(left: Tensor, right: Tensor, scale: float = 1.0) -> Product:
    product = Product(_matrix(left), _matrix(right), scale)
    if product.rank != right.shape[0]:
        raise DamagedError(
            f"its shape {list(left.shape)} does not fit the other factor's {list(right.shape)}", tensor=left.name
        )
    return product


def _side(parts: Mapping[str, Tensor], kind: str, number: str, weights: Weights) -> Tensor:
    """One of the two matrices of LoKr or LoHa, in F32. It is stored whole, as two factors, or as those and a core."""
    if whole := parts.get(f"{kind}_w{number}"):
        return computed(whole, weights.f32(whole), DType.F32, shape=_matrix(whole).shape)
    a, b = (parts[f"{kind}_w{number}_{each}"] for each in "ab")
    core = parts.get(f"{kind}_t{number}")
    left, right, _ = _factors(_matrix(a).T, _through_core(core, b, weights)) if core else _factors(a, b)
    shape = left.shape[0], right.shape[1]
    values = multiplied(Factors(weights.f32(left), weights.f32(right), *shape, right.shape[0]), weights.converter)
    return computed(a, values, DType.F32, shape=shape)


def _through_core(core: Tensor, down: Tensor, weights: Weights) -> Tensor:
    """Tucker's core is [rank, rank, *kernel]. With the inputs' factor it gives [rank, inputs, *kernel]."""
    down = _matrix(down)
    (rank, inputs), count, kernel = down.shape, _matrix(core).shape[0], prod(core.shape[2:])
    if core.shape[1] != rank:
        raise DamagedError(
            f"its shape {list(core.shape)} does not fit the factor's {list(down.shape)}", tensor=core.name
        )
    lefts = reindex(weights.f32(down), F32_BYTES, (count, inputs, rank), (0, 1, inputs))
    values = multiplied(Factors(lefts, weights.f32(core), inputs, kernel, rank), weights.converter)
    return computed(core, values, DType.F32, shape=(count, inputs * kernel))
