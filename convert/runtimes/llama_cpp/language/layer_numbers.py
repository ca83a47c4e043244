"""Single numbers that transformers trains as tensors, and that llama.cpp wants in keys, as a list over the layers."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

from weightcast.families.settings import Settings
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.gguf.metadata import F32, Array
from weightcast.runtimes.llama_cpp.layout import vector
from weightcast.transforms.cast import rounded
from weightcast.transforms.dequantize.parts import fetch_descriptors, read_descriptor

_LARGEST = 3e38


def into_keys(keys: Sequence[str], layers: int, tensors: dict[str, Tensor]) -> dict[str, Array]:
    """Takes them out of `tensors`. The keys come first in a file, so the values have to be read while planning."""

    def value(tensor: Tensor) -> float:
        # A merged number is first rounded to its stored type, as it would be if it were saved in between.
        for dtype in filter(None, (tensor.rounds_to, DType.F32)):
            tensor = rounded(tensor, dtype, DTypeConverter())
        return float(*struct.unpack("<f", read_descriptor(tensor)))

    taken = {key: [tensors.pop(f"blk.{layer}.{key}") for layer in range(layers)] for key in keys}
    fetch_descriptors([tensor for column in taken.values() for tensor in column])
    return {key: Array(F32, map(value, column)) for key, column in taken.items()}


def as_tensors(keys: Sequence[str], layers: int, metadata: Mapping[str, Any]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for key in keys:
        values: list[Any] = given if isinstance(given := metadata.get(key), list) else [given] * layers
        if len(values) != layers or not all(isinstance(each, float) and abs(each) < _LARGEST for each in values):
            raise Settings(metadata, "the file").invalid(key, "a number, or a list with one for each layer")
        tensors |= {f"blk.{layer}.{key}": vector(key, [value]) for layer, value in enumerate(values)}
    return tensors
