"""The tensors and rows that an adapter stores whole, and that take the place of the base's."""

from collections import Counter
from collections.abc import Mapping, Sequence

from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.algebra import concatenate
from weightcast.formats.core.tensor import Tensor, computed, readable_dtype
from weightcast.formats.dtypes.dtype import CASTABLE, DType
from weightcast.formats.ops.merging.low_rank import with_rows
from weightcast.transforms.adapters.keys import VALUE_HEAD, Tokens, Whole, saved_module
from weightcast.transforms.adapters.settings import Settings
from weightcast.transforms.adapters.ties import TOPIC, Ties
from weightcast.transforms.adapters.weights import CHECK_THE_BASE, Weights, finite, misfit
from weightcast.transforms.merge.operands import compared, further_tensor, written_type


def replace_tensors(wholes: Sequence[Whole], shared: bool, settings: Settings, weights: Weights, ties: Ties) -> None:
    """If `shared` is set, a tensor also replaces those that it is tied to."""
    by_group: dict[tuple[str, ...], list[Whole]] = {}
    for whole in wholes:
        name = weights.names.find(whole.name) or _added(whole, settings, weights, ties)
        weights.loaded_names[name] = whole.name
        by_group.setdefault(tuple(ties.group_of(name)) if shared else (name,), []).append(whole)
    for names, copies in by_group.items():
        # Under several names an adapter repeats one tensor. That it really does shows only in the data.
        new = copies[0].tensor
        for other in (copy.tensor for copy in copies[1:]):
            if (other.dtype, other.shape) != (new.dtype, new.shape):
                raise UnsupportedError(
                    f"it should repeat {quoted(new.name)}, but has another type or shape",
                    CHECK_THE_BASE,
                    tensor=other.name,
                )
        new = finite(compared([copy.tensor for copy in copies], TOPIC))
        for name in names:
            _ensure_fit(name, new, copies[0], settings, weights, ties)
            _replace(name, new, weights)
        if not shared:
            ties.part(names)


def replace_rows(tokens: Sequence[Tokens], weights: Weights, ties: Ties) -> None:
    """peft gives a tied head the embedding's new rows, unless the head has tokens of its own."""
    by_name: dict[str, Tokens] = {}
    for each in tokens:
        if (name := weights.names.find(f"{each.module}.weight")) is None:
            raise weights.not_found(f"{each.module}.weight", each.rows)
        by_name[name] = each
    group = ties.group_of(ties.embedding or "")
    tied = [by_name[name] for name in group if name in by_name]
    has_embedding = any(name in by_name and name != ties.head for name in group)
    if not has_embedding or len({each.indices for each in tied}) > 1:
        group = []
    ties.part(name for name in by_name if name not in group)
    if group:
        by_name |= dict.fromkeys(group, tied[0])
    for name, (_, indices, rows) in by_name.items():
        if (tensor := weights.to_change(name)) and rows.size:
            if len(tensor.shape) != 2 or tensor.shape[1:] != rows.shape[1:]:
                raise misfit(rows, name, tensor.shape, (*tensor.shape[:1], *rows.shape[1:]))
            if outside := [index for index in indices if not 0 <= index < tensor.shape[0]]:
                raise DamagedError(
                    f"it has a row for token {quoted(outside[0])}, but {quoted(name)} has {tensor.shape[0]:,} rows",
                    "If the vocabulary was resized for training, save the adapter with `save_embedding_layers=True`.",
                    tensor=rows.name,
                )
            row_bytes = DType.F32.nbytes(tensor.shape[1])
            weights.set(name, with_rows(weights.f32(tensor), row_bytes, indices, weights.f32(finite(rows))))


def apply_strength(before: Mapping[str, Tensor], weights: Weights, ties: Ties) -> None:
    """Move each replaced tensor only so far from what it was. What the base has no values for is taken as trained."""
    for name in filter(weights.is_wanted, weights.changed & before.keys()):
        old, new = before[name], weights.tensors[name]
        if new.dtype not in CASTABLE:
            continue
        if old.shape == new.shape:
            weights.set(name, weights.toward(old, weights.f32(new)))
        elif _is_by_token(name, ties):
            rows, new = min(old.shape[0], new.shape[0]), computed(new, weights.f32(new), DType.F32)
            shared = computed(new[:rows], weights.toward(old[:rows], new[:rows].values), DType.F32)
            weights.set(name, concatenate([shared, new[rows:]]).values)


def _is_by_token(name: str, ties: Ties) -> bool:
    return any(each in (ties.embedding, ties.head, *ties.biases) for each in ties.group_of(name))


def _is_head(whole: Whole, settings: Settings, weights: Weights) -> bool:
    """A saved module at the top of the model may be new. Any other must be in the base, under some name."""
    module = saved_module(whole.name, settings)
    return module is not None and "." not in weights.names.common_form(module)


def _added(whole: Whole, settings: Settings, weights: Weights, ties: Ties) -> str:
    # In a model that is not tied, the head is a tensor like any other, though a source may lack it.
    is_output_layer = whole.name == "lm_head.weight" and ties.embedding and not ties.head
    if not (_is_head(whole, settings, weights) or is_output_layer or whole.name.startswith(VALUE_HEAD)):
        raise weights.not_found(whole.name, whole.tensor)
    if whole.name not in weights.tensors:
        sizes: Counter[DType | None] = Counter()
        for tensor in weights.tensors.values():
            if (dtype := written_type(tensor)) in CASTABLE and dtype and dtype.bits > 8:
                sizes[dtype] += tensor.size
        like = whole.tensor
        if like.dtype in CASTABLE and sizes:
            like = computed(like, weights.f32(like), DType.F32, rounds_to=sizes.most_common(1)[0][0])
        weights.tensors[whole.name] = further_tensor(like, whole.name, weights.model)
    return whole.name


def _ensure_fit(name: str, new: Tensor, whole: Whole, settings: Settings, weights: Weights, ties: Ties) -> None:
    """The number of tokens or of labels may change, and nothing else."""
    if (old := weights.to_change(name)) is None:
        return
    may_grow = _is_by_token(name, ties) or _is_head(whole, settings, weights)
    same_rows = len(old.shape) == len(new.shape) and old.shape[1:] == new.shape[1:] and new.size
    if old.shape != new.shape and not (may_grow and same_rows):
        raise misfit(new, name, old.shape, new.shape)
    if (old.dtype in CASTABLE) != (new.dtype in CASTABLE):
        raise UnsupportedError(f"it is {new.dtype}, but {quoted(name)} is {old.dtype}", CHECK_THE_BASE, tensor=new.name)


def _replace(name: str, new: Tensor, weights: Weights) -> None:
    """A float tensor keeps the base's type, though adapters are mostly saved in F32."""
    old = weights.tensors[name]
    weights.replaced.add(name)
    if new.dtype in CASTABLE and new.dtype is not written_type(old):
        weights.set(name, weights.f32(new), new.shape)
    else:
        weights.tensors[name] = computed(old, new.values, readable_dtype(new), shape=new.shape)
