"""Small tensors of transformers whose values llama.cpp wants in keys."""

import struct
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

from weightcast.families.family import Block, Fields, Spec
from weightcast.families.inventory import Inventory
from weightcast.families.settings import Settings
from weightcast.formats.common.errors import DamagedError
from weightcast.formats.core.roles import Kind, Role
from weightcast.formats.core.tensor import Tensor, origin_of
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.gguf.metadata import F32, U64, Array
from weightcast.formats.streaming.values import Constant
from weightcast.runtimes.llama_cpp.keys import InKey
from weightcast.runtimes.llama_cpp.layout import as_float, layout_of
from weightcast.transforms.cast import rounded
from weightcast.transforms.dequantize.parts import fetch_descriptors, read_descriptor

_LARGEST_REAL, _LARGEST_INTEGER = 3e38, 2**63 - 1


def keys_from_tensors(inventory: Inventory, config: Fields) -> dict[str, Array]:
    """The keys come first in a file, so the values have to be read while planning."""
    taken = {each: list(_taken(each, inventory, config)) for each in layout_of(config.family).in_keys(config)}
    fetch_descriptors([tensor for tensors in taken.values() for tensor in tensors])
    keys = {}
    for each, tensors in taken.items():
        kind, read = (U64, _integers_in) if each.dtype is DType.I64 else (F32, _reals_in)
        keys[each.key] = Array(kind, [value for tensor in tensors for value in read(tensor)])
    return keys


def tensors_from_keys(metadata: Mapping[str, Any], config: Fields) -> Iterator[Tensor]:
    for each in layout_of(config.family).in_keys(config):
        names, size, values = list(_names(each, config)), prod(each.shape), metadata.get(each.key)
        if each.is_in_layers and not isinstance(values, list):
            values = [values] * len(names)
        code, fits, kind = (
            ("q", _is_integer, "whole numbers") if each.dtype is DType.I64 else ("f", _is_real, "numbers")
        )
        if not (isinstance(values, list) and len(values) == size * len(names) and all(map(fits, values))):
            expected = (
                "a number, or a list with one for each layer" if each.is_in_layers else f"a list of {size} {kind}"
            )
            raise Settings(metadata, "the file").invalid(each.key, expected)
        for at, name in enumerate(names):
            data = Constant(struct.pack(f"<{size}{code}", *values[at * size : (at + 1) * size]), name)
            yield Tensor(name, each.dtype, (size,), (1,), data).reshape(each.shape)


def _names(wanted: InKey, config: Fields) -> Iterator[str]:
    if not wanted.is_in_layers:
        return iter([wanted.name])
    layers = range(config.count(config.family.layers_field))
    return (f"{config.family.layer_prefix}{number}.{wanted.name}" for number in layers)


def _taken(wanted: InKey, inventory: Inventory, config: Fields) -> Iterator[Tensor]:
    for name in _names(wanted, config):
        spec = Spec(name, wanted.shape, Role(Kind.OTHER))
        yield inventory.take(Block(None, "", [spec]), spec)


def _integers_in(tensor: Tensor) -> tuple[int, ...]:
    stored = origin_of(tensor)
    values = struct.unpack(f"<{stored.size}q", read_descriptor(stored)) if stored.dtype is DType.I64 else None
    if values is None or not all(map(_is_integer, values)):
        raise DamagedError(f"it must hold {tensor.size} I64 values that are not negative", tensor=stored.name)
    return values


def _reals_in(tensor: Tensor) -> tuple[float, ...]:
    # A merged number is first rounded to its stored type, as it would be if it were saved in between.
    for dtype in filter(None, (as_float(tensor).rounds_to, DType.F32)):
        tensor = rounded(tensor, dtype, DTypeConverter())
    return struct.unpack(f"<{tensor.size}f", read_descriptor(tensor))


def _is_integer(value: object) -> bool:
    return isinstance(value, int) and 0 <= value <= _LARGEST_INTEGER


def _is_real(value: object) -> bool:
    return isinstance(value, float) and abs(value) < _LARGEST_REAL
