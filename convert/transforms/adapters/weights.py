"""The tensors of one Model while an adapter is merged into them, and how to find the one that the adapter means.

An adapter names the modules of a loaded model, and transformers renames many tensors while it loads them. So where a
name is not in the file, both sides are reduced to a common form. Only a single match counts. The config tells the
renames of its model type. The commonest are also listed here, since a file may come without a config.
"""

import re
from collections.abc import Callable, Iterable
from functools import cached_property

from weightcast.families.factors import Product
from weightcast.families.model_types import Spellings, facts_of
from weightcast.families.roles import Roles
from weightcast.formats.common.errors import Error, UnsupportedError, located
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.tensor import Tensor, computed, origin_of, readable_dtype
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import CASTABLE, DType
from weightcast.formats.ops.cast import cast
from weightcast.formats.ops.merging.checks import watched
from weightcast.formats.ops.merging.lengths import with_lengths
from weightcast.formats.ops.merging.low_rank import Factors, plus_product
from weightcast.formats.ops.merging.weighted import weighted_mean
from weightcast.formats.streaming.values import Values
from weightcast.models.config import Config
from weightcast.models.model import Model
from weightcast.transforms.adapters.settings import MERGE_WITH_PEFT
from weightcast.transforms.merge.operands import ensure_numbers, written_type
from weightcast.transforms.runtime import source_layout

# Modules that only wrap a model, and that one side may have and the other lack.
_WRAPPERS = frozenset(
    {
        *("model", "module", "_orig_mod", "base_model", "language_model", "transformer", "backbone", "vision_model"),
        *("bert", "roberta", "distilbert", "deberta", "electra", "gpt_neox", "vit", "wav2vec2"),
    }
)
_RENAMES = tuple(
    (re.compile(old), new)
    for old, new in (
        (r"\.(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(?=\.)", ""),
        (r"^vision_tower\.vision_model\.", "vision_tower."),
        (r"^embed_out\.", "lm_head."),
        (r"LayerNorm\.gamma$", "LayerNorm.weight"),
        (r"LayerNorm\.beta$", "LayerNorm.bias"),
        # Mixtral and Granite.
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.mlp\.input_linear\.weight$", ".mlp.experts.gate_up_proj"),
        (r"\.mlp\.output_linear\.weight$", ".mlp.experts.down_proj"),
        (r"\.router\.layer\.", ".router."),
        # Vision transformers.
        (r"^encoder\.layer\.", "layers."),
        (r"\.attention\.(?:attention|self)\.(q|k|v)(?:uery|ey|alue)\.", r".attention.\1_proj."),
        (r"\.attention\.output\.dense\.", ".attention.o_proj."),
        (r"\.intermediate\.dense\.", ".mlp.fc1."),
        (r"\.output\.dense\.", ".mlp.fc2."),
    )
)
CHECK_THE_BASE = "Check that the base is the model that the adapter was trained on."
NO_MERGE = "an adapter can't be merged into them"


class Names:
    """The names of a base model's tensors."""

    def __init__(self, names: Iterable[str], config: Config) -> None:
        self._names = dict.fromkeys(names)
        self.spellings = Spellings(config)
        # transformers often calls the module that holds a model after its type.
        self._wrappers = _WRAPPERS | {str(config.get("model_type", "")).replace("-", "_")}

    def find(self, name: str) -> str | None:
        if name in self._names:
            # Where transformers passes a name on from one tensor to another, it could mean either.
            return None if name in self._passed_on else name
        matches = self._by_common_form.get(self.common_form(name), set())
        return min(matches) if len(matches) == 1 else None

    def common_form(self, name: str) -> str:
        first, dot, rest = name.partition(".")
        while dot and first in self._wrappers:
            name = rest
            first, dot, rest = name.partition(".")
        for old, new in _RENAMES:
            name = old.sub(new, name)
        return name

    @cached_property
    def _renamed(self) -> dict[str, str]:
        """The names that change on loading. A tensor whose values are rearranged too is none that an update fits."""
        loaded = ((name, self.spellings.in_memory(name)) for name in self._names if self.spellings.has_renames)
        return {name: new for name, new in loaded if new != name and self.spellings.is_only_renamed(new)}

    @cached_property
    def _passed_on(self) -> set[str]:
        return self._renamed.keys() & self._renamed.values()

    @cached_property
    def _by_common_form(self) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        for name in self._names:
            for spelling in {name, self._renamed.get(name, name)}:
                found.setdefault(self.common_form(spelling), set()).add(name)
        return found


class Weights:
    """It holds the unselected tensors too: an adapter's key may mean one of them, though it is then not merged."""

    def __init__(
        self,
        model: Model,
        config: Config,
        wants: Callable[[str], bool],
        converter: DTypeConverter,
        number: int,
        strength: float = 1.0,
        file: str | None = None,
    ) -> None:
        """`number` is the adapter's place among those that the user gave, and `strength` is its --adapter-scale."""
        self.model = model
        # Errors name the base by this. A lone `file` is not named by the folder that it lies in.
        self.path = file or model.place.path
        # A lone file has no config of its own, and then this is the one beside it.
        self.config = config
        self.model_type = str(config.get("model_type", ""))
        self.facts, self.roles = facts_of(self.model_type), Roles(config)
        self.converter = converter
        self.tensors = {**model.tensors, **model.unselected}
        self.names = self.current_names()
        # The tensors that the adapter has changed or added.
        self.changed: set[str] = set()
        # Those of them of which nothing is left.
        self.replaced: set[str] = set()
        # What the adapter, and so the loaded model, calls each tensor that it is about.
        self.loaded_names: dict[str, str] = {}
        self.number, self.strength = number, strength
        self._wants = wants

    def current_names(self) -> Names:
        return Names(self.tensors, self.config)

    def is_wanted(self, name: str) -> bool:
        return name in self.model.tensors or (
            name not in self.model.unselected and self._wants(self.model.folder + name)
        )

    def to_change(self, name: str) -> Tensor | None:
        """The tensor, which must hold plain numbers. It is None if it won't be written."""
        self.changed.add(name)
        if not self.is_wanted(name):
            return None
        with located(path=self.path):
            ensure_numbers([self.tensors[name]], NO_MERGE)
        return self.tensors[name]

    def set(self, name: str, values: Values, shape: tuple[int, ...] | None = None) -> None:
        """`values` are F32."""
        tensor = self.tensors[name]
        self.tensors[name] = computed(tensor, values, DType.F32, shape=shape, rounds_to=written_type(tensor))

    def plus_product(self, tensor: Tensor, product: Product, product_type: DType | None = None) -> Values:
        return self.plus_whole_product(tensor, product._replace(scale=product.scale * self.strength), product_type)

    def with_dora(self, tensor: Tensor, product: Product, magnitudes: Tensor, by_columns: bool = False) -> Values:
        """The magnitudes were trained for the whole update, so the strength applies only to the finished change."""
        lengths, columns = self.f32(finite(magnitudes)), product.right.shape[-1]
        return self.toward(
            tensor, with_lengths(self.plus_whole_product(tensor, product), columns, lengths, by_columns, self.converter)
        )

    def toward(self, old: Tensor, new: Values) -> Values:
        """What lies as far along the way from `old` to the F32 values `new` as the adapter's strength says."""
        if self.strength == 1:
            return new
        terms = [(old.values, float_type(old)), (new, DType.F32)]
        return weighted_mean(terms, [1 - self.strength, self.strength], self.converter)

    def plus_whole_product(self, tensor: Tensor, product: Product, product_type: DType | None = None) -> Values:
        """As `plus_product`, whatever the adapter's strength."""
        dtype, (left, right, scale) = float_type(tensor), product
        factors = Factors(self.f32(left), self.f32(right), left.shape[-2], right.shape[-1], product.rank)
        return plus_product(tensor.values, dtype, factors, scale, self.converter, product_type, self.number)

    def f32(self, tensor: Tensor) -> Values:
        return cast(tensor.values, float_type(tensor), DType.F32, self.converter)

    def not_found(self, name: str, key: Tensor) -> Error:
        """`name` is what the adapter's `key` was expected to be merged into."""
        module = self.names.common_form(name).rpartition(".")[0]
        # A packed layer has no `weight`, only its codes and scales.
        pinned = (each for each in self.tensors.values() if each.marks.pinned)
        with located(path=self.path):
            ensure_numbers((t for t in pinned if self.names.common_form(t.name).startswith(f"{module}.")), NO_MERGE)
        cause = f"the source has no single tensor that {quoted(name)} could mean"
        if source_layout(self.model) is not None:
            # Renaming the adapter would not do, since GGUF also reorders and transposes some matrices.
            flag = " with --dequantize" * any(each.block_type for each in self.model.index.tensors)
            remedy = (
                f"A GGUF file has llama.cpp's names and row order. First convert it to a folder{flag}, and then merge "
                "the adapter into that folder."
            )
            return UnsupportedError(cause, remedy, tensor=key.name)
        if not self.names.spellings.is_only_renamed(name):
            cause += ", since transformers makes that from others as it loads the model"
            return UnsupportedError(cause, MERGE_WITH_PEFT, tensor=key.name)
        ending = "." + ".".join(name.split(".")[-2:])
        similar = next((each for each in self.tensors if f".{each}".endswith(ending)), None)
        hint = f" Its names are like {quoted(similar)}." if similar else ""
        remedy = f"{CHECK_THE_BASE}{hint} If only the names differ, first convert the adapter alone with --rename."
        return UnsupportedError(cause, remedy, tensor=key.name)


def float_type(tensor: Tensor) -> DType:
    dtype = readable_dtype(tensor)
    if dtype not in CASTABLE:
        raise UnsupportedError(f"{quoted(origin_of(tensor).name)} is {dtype}, and not of a float type", CHECK_THE_BASE)
    return dtype


def finite(tensor: Tensor) -> Tensor:
    """The same tensor of an adapter, which is refused after the merge if it held a NaN or an infinity."""
    if (dtype := readable_dtype(tensor)) not in CASTABLE:
        return tensor
    return computed(tensor, watched(tensor.values, dtype), dtype, rounds_to=tensor.rounds_to)


def misfit(key: Tensor, name: str, shape: tuple[int, ...], made: tuple[int, ...]) -> UnsupportedError:
    return UnsupportedError(
        f"it is made for a tensor of {list(made)}, but {quoted(name)} is {list(shape)}", CHECK_THE_BASE, tensor=key.name
    )
