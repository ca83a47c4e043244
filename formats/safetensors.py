"""safetensors: a length, a JSON header, then the tensors' bytes with no gaps. It has no checksums and no ties."""

import json
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from weightcast.formats import limits
from weightcast.formats.dtypes.table import DType
from weightcast.formats.errors import DamagedError, Error, UnsupportedError
from weightcast.formats.json_text import parse_object
from weightcast.formats.reader import Index, Reader
from weightcast.formats.sources import ByteSource, trailing_bytes, truncated
from weightcast.formats.storage import Storage
from weightcast.formats.tensor import Tensor, checked_counts, checked_shape
from weightcast.formats.text import quoted
from weightcast.formats.writer import Compression, Sink, Writer, is_unicode

_LENGTH_BYTES = 8
_METADATA = "__metadata__"
# The reference writer's order, which keeps every tensor aligned without padding.
_DTYPE_ORDER = (
    "U64 I64 F64 C64 F32 U32 I32 BF16 F16 U16 I16 "
    "F8_E5M2FNUZ F8_E4M3FNUZ F8_E8M0 F8_E4M3 F8_E5M2 I8 U8 F6_E3M2 F6_E2M3 F4 BOOL"
)
_DTYPES = {name: DType(name) for name in _DTYPE_ORDER.split()}
_RANKS: dict[DType | None, int] = {dtype: rank for rank, dtype in enumerate(_DTYPES.values())}


class SafetensorsReader(Reader):
    def recognises(self, head: bytes) -> bool:
        length_is_text = all(byte in b"\t\n\r" or 0x20 <= byte < 0x7F for byte in head[4:_LENGTH_BYTES])
        return not length_is_text and head[_LENGTH_BYTES:].lstrip().startswith(b"{")

    def parse(self, source: ByteSource) -> Index:
        length = int.from_bytes(source.read(0, _LENGTH_BYTES), "little")
        limits.INDEX_BYTES.enforce(length)
        try:
            header = parse_object(source.read(_LENGTH_BYTES, length).decode(), "the header")
        except UnicodeDecodeError:
            raise DamagedError("the header is not UTF-8 text") from None
        metadata = header.pop(_METADATA, None)
        if metadata is None:
            metadata = {}
        if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
            raise DamagedError(f"{_METADATA} must map text to text")
        limits.TENSORS.enforce(len(header))
        tensors, ranges = [], []
        for name, entry in header.items():
            try:
                dtype, shape, start, stop = _parse_entry(entry)
                storage = Storage(source, _LENGTH_BYTES + length + start, stop - start)
                tensors.append(Tensor.contiguous(name, dtype, shape, storage))
            except Error as error:
                raise error.at(tensor=name) from None
            ranges.append((start, stop, name))
        end = _LENGTH_BYTES + length + _covered_bytes(ranges)
        if end > source.size:
            raise truncated(source, end - source.size, exactly=True)
        if end < source.size:
            raise trailing_bytes(source, end)
        return Index("safetensors", tensors, metadata)


def _parse_entry(entry: object) -> tuple[DType, tuple[int, ...], int, int]:
    if not isinstance(entry, dict) or not isinstance(entry.get("dtype"), str):
        raise DamagedError("its header entry must have dtype, shape and data_offsets")
    dtype = _DTYPES.get(entry["dtype"])
    if dtype is None:
        raise UnsupportedError(f"its dtype {quoted(entry['dtype'])} is unknown", "A newer weightcast may know it.")
    shape = checked_shape(entry.get("shape"))
    offsets = checked_counts(entry.get("data_offsets"), "data_offsets")
    if len(offsets) != 2 or offsets[0] > offsets[1]:
        raise DamagedError("its data_offsets must be a start and a later end")
    if prod(shape) * dtype.bits % 8:
        raise DamagedError(f"its {dtype} values don't fill whole bytes")
    return dtype, shape, offsets[0], offsets[1]


def _covered_bytes(ranges: list[tuple[int, int, str]]) -> int:
    end, previous = 0, ""
    for start, stop, name in sorted(ranges):
        if start < end:
            raise DamagedError(f"its data_offsets overlap those of {quoted(previous)}", tensor=name)
        if start > end:
            raise DamagedError(f"its data_offsets are out of range: they leave a gap of {start - end:,}", tensor=name)
        end, previous = stop, name
    return end


class SafetensorsWriter(Writer):
    format = "safetensors"
    suffixes = (".safetensors", ".sft")
    dtypes = frozenset(_DTYPES.values())

    def __init__(self, metadata: Mapping[str, Any], compression: Compression | None = None) -> None:
        super().__init__(metadata, compression)
        # transformers 4 refuses metadata without it.
        self.metadata.setdefault("format", "pt")

    def holds_metadata(self, key: str, value: object) -> bool:
        return is_unicode(key) and is_unicode(value)

    def check(self, tensor: Tensor) -> None:
        super().check(tensor)
        if tensor.name == _METADATA:
            raise self.bad_name("is reserved for its metadata")
        if tensor.dtype and tensor.dtype.bits < 8 and tensor.size * tensor.dtype.bits % 8:
            raise UnsupportedError(
                f"safetensors can't hold {tensor.dtype} values that don't fill whole bytes",
                "Write zTensor, or leave it out with --exclude.",
            )

    def arrange(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        ordered = sorted(tensors, key=lambda tensor: (_RANKS[tensor.dtype], tensor.name))
        encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), sort_keys=True).encode
        entries = [f'"{_METADATA}":{encode(self.metadata)}']
        self._data_bytes = 0
        for tensor in ordered:
            start = self._data_bytes
            self._data_bytes += tensor.nbytes
            shape, offsets = ",".join(map(str, tensor.shape)), f"{start},{self._data_bytes}"
            entries.append(
                f'{encode(tensor.name)}:{{"dtype":"{tensor.dtype}","shape":[{shape}],"data_offsets":[{offsets}]}}'
            )
        text = f"{{{','.join(entries)}}}".encode()
        text += b" " * (-len(text) % 8)
        limits.INDEX_BYTES.enforce(len(text))
        self._header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
        return ordered

    def expected_size(self, tensors: Sequence[Tensor]) -> int:
        return len(self._header) + self._data_bytes

    def start(self, sink: Sink) -> None:
        super().start(sink)
        sink.write(self._header)
