"""Writes GGUF version 3 as ggml does: little-endian, with running offsets, and each tensor padded."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from weightcast.formats.common import limits
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.wording import counted, listed
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.core.writer import Compression, Sink, Writer, is_unicode
from weightcast.formats.dtypes.blocks import TYPES, BlockType
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.gguf.keys import is_alignment, typed
from weightcast.formats.gguf.metadata import (
    ALIGNMENT_KEY,
    DEFAULT_ALIGNMENT,
    I32,
    MAGIC,
    U16,
    U32,
    VERSION,
    Array,
    encode_string,
    encode_value,
)
from weightcast.formats.gguf.splits import SPLIT_COUNT, SPLIT_KEYS, SPLIT_TENSORS, PartNumber

# ggml refuses a file that goes beyond these, though the Python library reads it.
GGML_NAME_BYTES = 63
GGML_RANK = 4
_LARGE_VALUE_BYTES = 1 << 20
_TYPE_NUMBERS: dict[DType | BlockType | None, int] = {kind: number for number, kind in TYPES.items()}


class GgufWriter(Writer):
    """Tensors and keys keep their order, so a copy of a file that llama.cpp wrote has the same bytes."""

    format = "gguf"
    dtypes = frozenset(kind for kind in TYPES.values() if isinstance(kind, DType))
    block_types = frozenset(kind for kind in TYPES.values() if isinstance(kind, BlockType))

    def __init__(self, metadata: Mapping[str, Any], compression: Compression | None = None) -> None:
        super().__init__({}, compression)
        self._encoded: dict[str, bytes] = {}
        for key, value in metadata.items():
            if held := _held(key, value):
                self.metadata[key], self._encoded[key] = held
        self._alignment: int = self.metadata.get(ALIGNMENT_KEY, DEFAULT_ALIGNMENT)

    def holds_metadata(self, key: str, value: object) -> bool:
        return _held(key, value) is not None

    def check(self, tensor: Tensor) -> None:
        super().check(tensor)
        if "\0" in tensor.name:
            raise self.bad_name("has a NUL")
        row = tensor.shape[-1] if tensor.shape else 1
        if (kind := tensor.block_type) and row % kind.values:
            raise UnsupportedError(
                f"its rows of {counted(row, 'value')} are not whole {kind} blocks of {kind.values}",
                "Give it another type with --cast.",
            )

    def doubts(self, tensors: Sequence[Tensor]) -> Iterator[str]:
        """Diffusion models have such tensors, and their loaders use the Python library."""
        refuses = "llama.cpp will refuse the file, though the Python library reads it:"
        if long := [each.name for each in tensors if len(each.name.encode()) > GGML_NAME_BYTES]:
            yield f"{refuses} it has names of more than {GGML_NAME_BYTES} bytes: {listed(long)}."
        if deep := [each.name for each in tensors if len(each.shape) > GGML_RANK]:
            yield f"{refuses} it has tensors of more than {GGML_RANK} dimensions: {listed(deep)}."
        if nested := [
            key for key, each in self.metadata.items() if isinstance(each, Array) and each.item_type is Array
        ]:
            yield f"{refuses} it has arrays of arrays: {listed(nested)}."

    def arrange(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        self._ensure_keys_read_back()
        if SPLIT_TENSORS in self.metadata and not isinstance(self.metadata.get(SPLIT_COUNT), PartNumber):
            self._encoded[SPLIT_TENSORS] = encode_value(I32(len(tensors)))
        parts = [MAGIC, struct.pack("<IQQ", VERSION, len(tensors), len(self._encoded))]
        for key, value in self._encoded.items():
            parts += encode_string(key), value
        offset = 0
        for tensor in tensors:
            rank, number = len(tensor.shape), _TYPE_NUMBERS[tensor.block_type or tensor.dtype]
            parts += encode_string(tensor.name), struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], number, offset)
            offset += tensor.nbytes + -tensor.nbytes % self._alignment
        size = sum(map(len, parts))
        limits.INDEX_BYTES.enforce_on_output(size, limits.SMALLER_FILES)
        self._header = [*parts, bytes(-size % self._alignment)]
        self._size = size + -size % self._alignment + offset
        return tensors

    def _ensure_keys_read_back(self) -> None:
        remedy = "Leave some metadata out with --drop-metadata."
        arrays = [each for each in self.metadata.values() if isinstance(each, Array)]
        outermost = len(arrays)
        for array in arrays:
            if array.item_type is Array:
                arrays += array
        limits.GGUF_KEYS.enforce_on_output(max(len(self.metadata), len(arrays) - outermost), remedy)
        limits.GGUF_ITEMS.enforce_on_output(sum(map(len, arrays)), remedy)

    def expected_size(self, tensors: Sequence[Tensor]) -> int:
        return self._size

    def start(self, sink: Sink) -> None:
        super().start(sink)
        # A vocabulary is written as it is, since joining would copy it.
        for is_large, parts in groupby(self._header, lambda part: len(part) > _LARGE_VALUE_BYTES):
            for part in parts if is_large else [b"".join(parts)]:
                sink.write(part)

    def end(self, tensor: Tensor) -> None:
        if padding := -tensor.nbytes % self._alignment:
            self.sink.write(bytes(padding))


def _held(key: str, value: Any) -> tuple[Any, bytes] | None:
    """The value with its type and as bytes, or None if the file can't have it."""
    if not key or not is_unicode(key):
        return None
    if key == ALIGNMENT_KEY:
        return (U32(value), encode_value(U32(value))) if is_alignment(value) else None
    if key in SPLIT_KEYS and not _is_true_of_a_split(key, value):
        return None
    try:
        value = typed(key, value)
        return value, encode_value(value)
    except ValueError:
        return None


def _is_true_of_a_split(key: str, value: object) -> bool:
    """Beside the numbers that planning gives, this admits those that llama-gguf-split leaves in a whole model."""
    if key == SPLIT_TENSORS:
        return isinstance(value, I32)
    return isinstance(value, PartNumber) or (isinstance(value, U16) and value <= (key == SPLIT_COUNT))
