"""Sorts an adapter's tensors by what their keys say that they are."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.tensor import Tensor, readable_dtype, renamed
from weightcast.formats.dtypes.dtype import CASTABLE
from weightcast.models.file_names import ADAPTER_STEM
from weightcast.models.model import Model
from weightcast.transforms.adapters.settings import MERGE_WITH_PEFT, Settings, misfit_of_settings
from weightcast.transforms.base import PlanContext
from weightcast.transforms.merge.unmerged import PEFT_SETTINGS

# TRL keeps a reward model's output layer under this name, and loads it from among the model's weights.
VALUE_HEAD = "v_head."

_PREFIX = re.compile(r"((_orig_mod|module)\.)*(base_model\.model\.)?")
# A state dict that was saved without peft still has the adapter's own name, such as `default`, after the part.
_PART = re.compile(
    r"(?P<module>.+?)\.(token_adapter\.)?(?P<part>lora_(embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_delta)"
    r"(\.(?!weight$|bias$)[^.]+)?(\.weight|(?P<bias>\.bias))?"
)
_TRAINED_COPY = re.compile(r"\.modules_to_save(\.default)?(?=\.)")
# What peft's wrappers call the layer that they wrap.
_WRAPPED = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.|$)")
_SAVE_AGAIN = "Save it again with peft's `save_pretrained`."


class Layer(NamedTuple):
    """One low-rank update."""

    module: str
    # How many other wrappers of peft lie around this one. Each targeted parameter of a module adds one.
    depth: int
    a: Tensor
    b: Tensor
    is_embedding: bool
    magnitudes: Tensor | None
    bias: Tensor | None


class Whole(NamedTuple):
    """A tensor that takes the place of the base's."""

    name: str
    tensor: Tensor
    # Whether it belongs to one of `modules_to_save`. Those are copies, so training them leaves tied layers alone.
    is_copy: bool


class Tokens(NamedTuple):
    """Rows that take the place of the base's."""

    module: str
    indices: tuple[int, ...]
    rows: Tensor


class Contents(NamedTuple):
    layers: list[Layer]
    wholes: list[Whole]
    tokens: list[Tokens]


def sort_keys(tensors: Mapping[str, Tensor], settings: Settings) -> Contents:
    parts: dict[str, dict[str, Tensor]] = {}
    wholes = []
    for key, tensor in tensors.items():
        dtype, name = readable_dtype(tensor), unprefixed(key)
        if match := _PART.fullmatch(name):
            part = match["part"] + (match["bias"] or "")
            if dtype not in CASTABLE:
                raise UnsupportedError(f"it is {dtype}, and must be of a float type", _SAVE_AGAIN, tensor=key)
            if (other := parts.setdefault(match["module"], {}).setdefault(part, tensor)) is not tensor:
                raise UnsupportedError(f"{quoted(other.name)} has the same role", _SAVE_AGAIN, tensor=key)
        elif re.search(r"\.lora_", name):
            raise UnsupportedError("it is part of a variant that weightcast doesn't merge", MERGE_WITH_PEFT, tensor=key)
        else:
            wholes.append(whole_of(key, tensor, settings))
    tokens = [
        _tokens(_WRAPPED.sub("", module), found.pop("trainable_tokens_delta"), settings)
        for module, found in parts.items()
        if "trainable_tokens_delta" in found
    ]
    if settings.token_indices and not tokens:
        raise DamagedError(f"{PEFT_SETTINGS} has trainable_token_indices, but no tensor holds their rows", _SAVE_AGAIN)
    if not tensors:
        raise DamagedError("the adapter has no tensors", _SAVE_AGAIN)
    return Contents([_layer(module, found, settings) for module, found in parts.items() if found], wholes, tokens)


def unprefixed(key: str) -> str:
    """A key without what peft and the wrappers of training put before the model's own name."""
    return _PREFIX.sub("", key, 1)


def is_factor(key: str) -> bool:
    return bool(_PART.fullmatch(key))


def whole_of(key: str, tensor: Tensor, settings: Settings) -> Whole:
    plain, is_marked = _TRAINED_COPY.subn("", unprefixed(key))
    is_copy = not _WRAPPED.search(plain) and bool(is_marked or saved_module(plain, settings))
    return Whole(_WRAPPED.sub("", plain), tensor, is_copy)


def unwrapped(model: Model, adapters: Sequence[Contents], context: PlanContext) -> Model:
    """A PeftModel's state dict as that of its frozen base.

    Its own adapter's tensors are left out, so they must be for layers that the given adapters have too.
    """
    everything = {**model.tensors, **model.unselected}
    if model.stem == ADAPTER_STEM or not any(".base_layer." in name for name in everything):
        return model
    factors = {name: found["module"] for name in everything if (found := _PART.fullmatch(unprefixed(name)))}
    given = {layer.module for contents in adapters for layer in contents.layers}
    given |= {tokens.module for contents in adapters for tokens in contents.tokens}
    modules = (_WRAPPED.sub("", module) for name, module in factors.items() if name in model.tensors)
    if lost := [module for module in modules if module not in given]:
        raise UnsupportedError(
            f"the source holds an adapter of its own, and the one that is named has nothing for its {quoted(lost[0])}",
            "Name the source's own adapter in --adapter too, or leave it out with --exclude '*.lora_*'.",
        )
    dropped = {name for name in everything if name in factors or _TRAINED_COPY.search(name)}

    def plain(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        names = {name: _WRAPPED.sub("", unprefixed(name)) for name in tensors if name not in dropped}
        return {new: renamed(tensors[name], new) for name, new in names.items()}

    left_out = [name for name in model.tensors if name in dropped]
    context.remarks.left_out += [model.folder + name for name in left_out]
    text = "Took the frozen base from under the names that peft uses in training."
    context.note("base-unwrapped", text, tensors=left_out)
    return replace(model, tensors=plain(model.tensors), unselected=plain(model.unselected))


def saved_module(name: str, settings: Settings) -> str | None:
    """The module of `modules_to_save` that holds this tensor. Older releases of peft match any end of a name."""
    modules = (name[: dot.start()] for dot in re.finditer(r"\.", name))
    return next((module for module in modules if module.endswith(settings.modules_to_save)), None)


def _layer(wrapped: str, found: dict[str, Tensor], settings: Settings) -> Layer:
    is_embedding = any("embedding" in part for part in found)
    factors = ("lora_embedding_A", "lora_embedding_B") if is_embedding else ("lora_A", "lora_B")
    expected = [*factors, *["lora_magnitude_vector"] * settings.use_dora]
    expected += ["lora_B.bias"] * (settings.lora_bias and not is_embedding)
    for part in expected:
        if part not in found:
            raise DamagedError(f"the layer {quoted(wrapped)} lacks its {part}", _SAVE_AGAIN)
    for part, tensor in found.items():
        if part not in expected:
            raise misfit_of_settings(f"{PEFT_SETTINGS} does not provide for this tensor", tensor)
        if not tensor.size:
            raise DamagedError(
                "it is empty, as when an adapter is saved under ZeRO-3 or FSDP without gathering its parameters",
                "Gather the parameters, and save it again.",
                tensor=tensor.name,
            )
    a, b = (found[part] for part in factors)
    depth, magnitudes = len(_WRAPPED.findall(wrapped)), found.get("lora_magnitude_vector")
    return Layer(_WRAPPED.sub("", wrapped), depth, a, b, is_embedding, magnitudes, found.get("lora_B.bias"))


def _tokens(module: str, rows: Tensor, settings: Settings) -> Tokens:
    lists = settings.token_indices
    named = [indices for end, indices in lists.items() if module.endswith(end)]
    # A head that is tied to the embedding repeats the embedding's rows, and has no entry of its own.
    choices = named[:1] or list(set(lists.values()))
    if len(choices) != 1 or rows.shape[:1] != (len(choices[0]),):
        raise misfit_of_settings(
            f"trainable_token_indices in {PEFT_SETTINGS} does not list one token for each of its rows", rows
        )
    return Tokens(module, choices[0], rows)
