"""The `quantization_config` that tells a loader the scheme, and which layers stayed dense.

A loader quantizes every linear layer that is not listed as dense, and it compares the list with the names of its own
modules. So each dense layer is listed under its name in the file, and under those that vLLM gives it by renaming and
fusing. Loaders also change prefixes, so each name comes with a pattern for its shortest ending that no quantized layer
has under any of its names.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from weightcast.families.model_types import Spellings
from weightcast.formats.core.roles import TOKEN_HEADS, TOWER, Kind, in_first_expert
from weightcast.formats.ops.quantization.grid import Method
from weightcast.transforms.quantization.choice import Choice, Dense
from weightcast.transforms.quantization.loaders import WEIGHT, Loaders
from weightcast.transforms.quantization.presets import PACKED_INTEGERS, Preset

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_EXPERTS = re.compile(r"(.*\.experts)\.")
_FLOATS = (Method.FP8, Method.NVFP4, Method.MXFP4)
_SCALE_TYPES = {Method.NVFP4: "torch.float8_e4m3fn", Method.MXFP4: "torch.uint8"}


def quantization_config(loaders: Loaders, choice: Choice) -> dict[str, Any]:
    alike: dict[str, list[str]] = {}
    for name in choice.quantized:
        alike.setdefault(in_first_expert(name), []).append(name)
    layers = {found[0] for name in (*alike, *choice.dense) if (found := _NUMBER.search(name))}
    preset, spellings = loaders.preset, Spellings(loaders.config)

    def names_of(name: str) -> Iterator[str]:
        # For many types vLLM runs transformers' own class, and has its names.
        for spelling in {name, spellings.in_memory(name)}:
            yield from loaders.facts.names_of(spelling.removesuffix(WEIGHT), len(layers))

    dense = {each: why for name, why in choice.dense.items() for each in names_of(name)}
    dense_leaves = set(map(_leaf, dense))
    modules: set[str] = set()
    for like_names in alike.values():
        # One expert stands for all, unless a dense layer's name may end as one of theirs does.
        is_apart = dense_leaves.isdisjoint(map(_leaf, names_of(like_names[0])))
        modules.update(each for name in like_names[: 1 if is_apart else None] for each in names_of(name))
    dense = {name: why for name, why in dense.items() if name not in modules}
    quantized_experts = _expert_modules(modules)
    dense_experts = _expert_modules(dense) - quantized_experts
    names = sorted({"lm_head", *(name for name, why in dense.items() if why is not Kind.NORM), *dense_experts})
    # transformers asks about the module of the experts, and vLLM about single ones within it, even if they are stacked.
    of_experts = (rf"(.*\.)?{ending}(\..*)?$" for ending in _own_endings(dense_experts, quantized_experts))
    patterns = sorted({*_patterns(dense, modules), *of_experts})
    if preset.format is None:
        # transformers also takes each name for an ending, so one that ends a quantized name has only its pattern.
        endings = "\n".join([*modules, ""])
        listed = [name if name + "\n" not in endings else re.escape(name) + "$" for name in names]
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [preset.height, preset.width],
            "modules_to_not_convert": [*listed, *patterns],
        }
    group = {
        "targets": ["Linear"],
        "format": preset.format,
        "weights": _weights(preset),
        "input_activations": _inputs(preset) if preset.quantizes_inputs else None,
        "output_activations": None,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": preset.format,
        # Without this, transformers loads the model with new random weights.
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": [*names, *(f"re:{pattern}" for pattern in patterns)],
    }


def _numbers(preset: Preset) -> dict[str, Any]:
    kind = "float" if preset.method in _FLOATS else "int"
    return {"num_bits": preset.method.bits, "type": kind, "symmetric": preset.method is not Method.UINT4_ASYMMETRIC}


def _weights(preset: Preset) -> dict[str, Any]:
    grouping: dict[str, Any]
    if preset.width is None:
        grouping = {"strategy": "channel"}
    elif preset.height > 1:
        grouping = {"strategy": "block", "block_structure": [preset.height, preset.width]}
    elif preset.format == PACKED_INTEGERS:
        grouping = {"strategy": "group", "group_size": preset.width}
    else:
        strategy = "tensor_group" if preset.method is Method.NVFP4 else "group"
        grouping = {"strategy": strategy, "group_size": preset.width, "scale_dtype": _SCALE_TYPES[preset.method]}
    return _numbers(preset) | grouping | {"dynamic": False}


def _inputs(preset: Preset) -> dict[str, Any]:
    grouping = {"strategy": "token"} if preset.width is None else {"strategy": "group", "group_size": preset.width}
    return _numbers(preset) | grouping | {"dynamic": True}


def _patterns(dense: Mapping[str, Kind | Dense], quantized: Collection[str]) -> Iterator[str]:
    """Regular expressions that match from the start of a module's name. None matches a quantized layer."""
    # A head that is tied to the embedding is a linear layer too, but no file has its weight.
    heads, others = list(map(re.escape, TOKEN_HEADS)), []
    yield rf"(.*\.)?({'|'.join(heads)})$"
    for module, why in dense.items():
        if why is Kind.TOWER:
            # Loaders also rename towers, and the layers within them.
            yield rf"(.*\.)?({TOWER})(\..*)?$"
        elif why is Kind.ROUTER and module.endswith((".gate", ".router")):
            yield r"(.*\.)?(gate|router)$"
        else:
            others.append(module)
    yield from (rf"(.*\.)?{ending}$" for ending in _own_endings(others, quantized) if ending not in heads)


def _own_endings(dense: Iterable[str], quantized: Iterable[str]) -> Iterator[str]:
    """For each dense module, a pattern for its most general ending that no quantized one has."""
    taken = {ending for module in quantized for ending in _endings(module)}
    for module in dense:
        if ending := next((each for each in _endings(module) if each not in taken), None):
            yield re.escape(ending).replace(re.escape("#"), "[0-9]+")


def _expert_modules(names: Iterable[str]) -> set[str]:
    """Loaders hold a layer's experts in one module, however the file stores them, and quantize it as a whole."""
    return {found[1] for name in names if (found := _EXPERTS.match(name))}


def _leaf(module: str) -> str:
    return _NUMBER.sub("#", module.rpartition(".")[2])


def _endings(module: str) -> Iterator[str]:
    """From the most general to the whole name. First `#` stands for every number, and then the numbers are named."""
    for spelling in (_NUMBER.sub("#", module), module):
        parts = spelling.split(".")
        yield from (".".join(parts[-count:]) for count in range(1, len(parts) + 1) if parts[-count] != "#")
