"""Reads an adapter for a runtime that applies it unmerged: each update as two factors, by the base's tensor.

The merge's own code matches the adapter to the base, which is here made of blanks in the shapes of its config.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from weightcast.common.globs import shell_pattern, shell_word
from weightcast.families.factors import Product
from weightcast.families.family import EXPERT, Block, Family, Fields, Spec
from weightcast.families.inventory import blanks
from weightcast.formats.common import limits
from weightcast.formats.common.errors import Error, UnsupportedError
from weightcast.formats.common.wording import listed, quoted
from weightcast.formats.core.roles import is_in_a_tower
from weightcast.formats.core.tensor import Tensor, origin_of
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import CASTABLE, F32_BYTES, DType
from weightcast.formats.streaming.values import Values, peek
from weightcast.models import file_names
from weightcast.models.config import Config
from weightcast.models.model import Model
from weightcast.places.base import Place
from weightcast.places.local import LocalPlace
from weightcast.transforms.adapters.coverage import ensure_complete
from weightcast.transforms.adapters.folder import adapter_of, further_weights
from weightcast.transforms.adapters.keys import Whole
from weightcast.transforms.adapters.run_files import judge_run_files
from weightcast.transforms.adapters.ties import Ties
from weightcast.transforms.adapters.updates import merge_updates
from weightcast.transforms.adapters.weights import Names, Weights
from weightcast.transforms.base import PlanContext

_COMPARED_AT_ONCE = 1 << 18


def merging_remedy(base: Place, context: PlanContext) -> str:
    adapter = shell_word(context.source.place.path)
    return f"Merge it instead: convert {shell_word(base.path)}, with --adapter {adapter}."


def names_of(block: Block, spec: Spec) -> list[str]:
    """The name of a spec's tensor, or that of each expert's."""
    name = block.prefix + spec.name
    return [name.replace(EXPERT, str(number)) for number in range(spec.shape[0])] if EXPERT in name else [name]


class _UsualNames(Names):
    """Blanks have the family's usual names, and an adapter may have any of its spellings."""

    def __init__(self, names: Iterable[str], config: Config, family: Family) -> None:
        super().__init__(names, config)
        self._family = family

    def find(self, name: str) -> str | None:
        return super().find(name) or super().find(self._family.usual_name(name))


class _Recorder(Weights):
    """Keeps each update, where a merge would add it."""

    def __init__(self, model: Model, config: Fields, adapted: Collection[str], remedy: str) -> None:
        self.products: dict[str, Product] = {}
        self._family, self._remedy, self._adapted = config.family, remedy, adapted
        super().__init__(model, model.config or {}, lambda name: True, DTypeConverter(), 0)

    def current_names(self) -> Names:
        return _UsualNames(self.tensors, self.config, self._family)

    def plus_product(self, tensor: Tensor, product: Product, product_type: DType | None = None) -> Values:
        self.products[tensor.name] = product
        return tensor.values

    def not_found(self, name: str, key: Tensor) -> Error:
        if not self._is_outside(name):
            cause = f"the base's config gives no single tensor that {quoted(name)} could mean"
            return UnsupportedError(cause, "Name the model that it was trained on in --files-from.", tensor=key.name)
        towers = sorted({_tower_of(each) for each in self._adapted if self._is_outside(each)} | {_tower_of(name)})
        options = " ".join(f"--exclude {shell_word(f'*.{tower}.*')}" for tower in towers)
        return UnsupportedError(
            "it adapts a layer outside the language model, and only that can take an adapter",
            f"{self._remedy} If the model is only given text, add {options}.",
            tensor=key.name,
        )

    def _is_outside(self, name: str) -> bool:
        return bool(is_in_a_tower(name) or self._family.why_ignored(name))


def _tower_of(name: str) -> str:
    parts = name.removeprefix("model.").split(".")
    return next((part for part in parts if is_in_a_tower(part)), parts[0])


def unmerged_updates(model: Model, base: Place, config: Fields, context: PlanContext) -> Mapping[str, Product]:
    """`model` is the adapter, with its base's config. Whatever else it changes is refused."""
    adapter, remedy = adapter_of(context.source, model.tensors, context), merging_remedy(base, context)
    settings, (layers, wholes, tokens) = adapter.settings, adapter.contents
    adapted = {config.family.usual_name(f"{layer.module}.weight") for layer in layers}
    blank = replace(model, tensors=_blank_base(config, adapted), unselected={}, metadata={})
    weights = _Recorder(blank, config, [f"{layer.module}.weight" for layer in layers], remedy)
    further, carried = further_weights(adapter, weights, context)
    beyond = {
        "DoRA's magnitudes": settings.use_dora,
        "biases (lora_bias)": settings.lora_bias,
        "the rows of trained tokens": tokens,
        listed(carried): carried,
        f"further weights beside it, such as {listed([each.name for each in further], 1)}": further,
    }
    if what := next((what for what, is_there in beyond.items() if is_there), None):
        raise UnsupportedError(f"the adapter has {what}, but this output can hold only low-rank updates", remedy)
    _leave_out_unchanged(wholes, weights, base, context)
    if not layers:
        raise UnsupportedError("the adapter has no low-rank updates", remedy)
    ties = Ties(weights, settings, [f"{layer.module}.weight" for layer in layers])
    merge_updates(layers, settings, weights)
    # What the user has left out is not missed.
    if not model.unselected:
        ensure_complete(wholes, ties, settings, weights)
    judge_run_files(adapter, base, weights.config, remedy, context)
    return weights.products


def _blank_base(config: Fields, adapted: Collection[str]) -> dict[str, Tensor]:
    def specs() -> Iterator[Spec]:
        for block in config.blocks():
            for spec in block.specs:
                is_stack = EXPERT in spec.name
                if is_stack and spec.shape[0] > limits.TENSORS.most:
                    raise limits.TENSORS.exceeded(spec.shape[0])
                yield from (Spec(name, spec.shape[is_stack:], spec.role) for name in names_of(block, spec))
        # Older releases of transformers also make the layers that a model never uses, and peft then adapts them.
        for block in config.unused_blocks():
            unused = (spec._replace(name=block.prefix + spec.name) for spec in block.specs)
            yield from (spec for spec in unused if spec.name in adapted)

    if len(found := list(islice(specs(), limits.TENSORS.most + 1))) > limits.TENSORS.most:
        raise limits.TENSORS.exceeded(len(found))
    return {tensor.name: tensor for tensor in blanks(found)}


def _leave_out_unchanged(wholes: Sequence[Whole], weights: Weights, base: Place, context: PlanContext) -> None:
    """peft also saves the frozen weight of an adapted embedding or head. Any other whole tensor was open to training.

    The base's own weights settle the matter where they lie on this machine. They are not worth a download.
    """
    if not wholes:
        return
    has_weights = isinstance(base, LocalPlace) and any(map(file_names.parse_entry, base.files()))
    stored = context.open(base.path).models[0].tensors if has_weights else {}
    stored_names, unchecked = Names(stored, weights.config), []
    for name, tensor, is_copy in wholes:
        key, own, theirs = origin_of(tensor).name, weights.names.find(name), stored.get(stored_names.find(name) or "")
        remedy = merging_remedy(base, context)
        if own and tensor.shape != (shape := weights.tensors[own].shape):
            how = f"is {list(tensor.shape)}, where the base has {list(shape)}"
        elif theirs and theirs.shape == tensor.shape and {theirs.dtype, tensor.dtype} <= {*CASTABLE}:
            how = "" if _are_close(tensor, theirs) else "differs from the base's"
        elif own and name.endswith(".weight") and len(tensor.shape) == 2 and not is_copy:
            how = ""
            unchecked.append(key)
        else:
            how = "was trained whole"
            remedy += f" If it has not changed, add --exclude {shell_pattern(key)}."
        if how:
            raise UnsupportedError(f"it {how}, but this output can hold only low-rank updates", remedy, tensor=key)
    keys = [origin_of(whole.tensor).name for whole in wholes]
    context.remarks.left_out += keys
    text = f"Left out the adapter's copies of the base's own tensors: {listed(keys, 2)}."
    if unchecked:
        text += " peft saves those of a frozen layer too. To have them compared, name a local base with its weights."
    context.note("tensors-left-out", text, tensors=keys)


def _are_close(one: Tensor, other: Tensor) -> bool:
    """A run may have loaded the base in another type, which rounds it."""
    import numpy as np

    def piece(tensor: Tensor, start: int) -> "np.ndarray":
        values = tensor.reshape(-1)[start : start + _COMPARED_AT_ONCE].astype(DType.F32).values
        return np.frombuffer(b"".join(map(bytes, peek(values, F32_BYTES))), np.float32)

    starts = range(0, one.size, _COMPARED_AT_ONCE)
    return all(np.allclose(piece(one, start), piece(other, start), rtol=2**-8, atol=2**-24) for start in starts)
