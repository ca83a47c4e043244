"""Writes safetensors in the same layout as the reference library."""

import json
from collections.abc import Mapping, Sequence
from json.encoder import encode_basestring
from typing import Any

from weightcast.formats.common import limits
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.core.writer import Compression, Sink, Writer, is_unicode
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.safetensors.constants import DTYPES, LENGTH_BYTES, METADATA_KEY

_RANKS: dict[DType | None, int] = {dtype: rank for rank, dtype in enumerate(DTYPES.values())}


class SafetensorsWriter(Writer):
    """The Writer for safetensors. The header comes first, so `arrange` works out every offset in advance."""

    format = "safetensors"
    dtypes = frozenset(DTYPES.values())

    def __init__(self, metadata: Mapping[str, Any], compression: Compression | None = None) -> None:
        super().__init__(metadata, compression)
        # transformers 4 refuses a file whose metadata has no "format" key.
        self.metadata.setdefault("format", "pt")

    def holds_metadata(self, key: str, value: object) -> bool:
        return is_unicode(key) and is_unicode(value)

    def check(self, tensor: Tensor) -> None:
        super().check(tensor)
        if tensor.name == METADATA_KEY:
            raise self.bad_name("is reserved for its metadata")
        if tensor.dtype and tensor.dtype.bits < 8 and tensor.size * tensor.dtype.bits % 8:
            raise UnsupportedError(
                f"safetensors can't hold {tensor.dtype} values that don't fill whole bytes",
                "Write zTensor, or leave it out with --exclude.",
            )

    def arrange(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        ordered = sorted(tensors, key=lambda tensor: (_RANKS[tensor.dtype], tensor.name))
        encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), sort_keys=True).encode
        entries = [f'"{METADATA_KEY}":{encode(self.metadata)}']
        self._data_bytes = 0
        # A model has many tensors but few shapes.
        described: dict[tuple[DType | None, tuple[int, ...]], tuple[str, int]] = {}
        for tensor in ordered:
            if (kind := (tensor.dtype, tensor.shape)) not in described:
                shape = ",".join(map(str, tensor.shape))
                described[kind] = f'"dtype":"{tensor.dtype}","shape":[{shape}]', tensor.nbytes
            fields, size = described[kind]
            start = self._data_bytes
            self._data_bytes += size
            entries.append(f'{encode_basestring(tensor.name)}:{{{fields},"data_offsets":[{start},{self._data_bytes}]}}')
        text = f"{{{','.join(entries)}}}".encode()
        text += b" " * (-len(text) % 8)
        limits.INDEX_BYTES.enforce_on_output(len(text), limits.SMALLER_FILES)
        self._header = len(text).to_bytes(LENGTH_BYTES, "little") + text
        return ordered

    def expected_size(self, tensors: Sequence[Tensor]) -> int:
        return len(self._header) + self._data_bytes

    def start(self, sink: Sink) -> None:
        super().start(sink)
        sink.write(self._header)
