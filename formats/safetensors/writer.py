"""Writes safetensors in the same layout as the reference library."""

import json
from collections.abc import Mapping, Sequence
from itertools import chain
from json.encoder import encode_basestring
from operator import attrgetter
from typing import Any

from weightcast.formats.common import limits
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.core.writer import Compression, Sink, Writer, is_unicode
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.safetensors.reader import DTYPES, LENGTH_BYTES, METADATA_KEY

_ENTRIES_PER_PART = 512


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
        by_dtype: dict[DType | None, list[Tensor]] = {dtype: [] for dtype in DTYPES.values()}
        for tensor in sorted(tensors, key=attrgetter("name")):
            by_dtype[tensor.dtype].append(tensor)
        self._ordered = list(chain.from_iterable(by_dtype.values()))
        # It takes megabytes for many tensors, so `start` takes it away, also from any copy of this Writer.
        self._unwritten_header = [self._lay_out()]
        return self._ordered

    def _lay_out(self) -> list[bytes]:
        """Work out the file's size, and return its header in parts, which need no large block of memory."""
        encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), sort_keys=True).encode
        parts = [f'{{"{METADATA_KEY}":{encode(self.metadata)}'.encode()]
        end, end_text = 0, "0"
        # A model has many tensors but few shapes.
        described: dict[tuple[DType | None, tuple[int, ...]], tuple[str, int]] = {}
        for first in range(0, len(self._ordered), _ENTRIES_PER_PART):
            entries = []
            for tensor in self._ordered[first : first + _ENTRIES_PER_PART]:
                if (known := described.get(kind := (tensor.dtype, tensor.shape))) is None:
                    shape = ",".join(map(str, tensor.shape))
                    known = described[kind] = f'"dtype":"{tensor.dtype}","shape":[{shape}]', tensor.nbytes
                fields, size = known
                end += size
                start_text, end_text = end_text, f"{end}"
                entries.append(
                    f',{encode_basestring(tensor.name)}:{{{fields},"data_offsets":[{start_text},{end_text}]}}'
                )
            parts.append("".join(entries).encode())
        length = sum(map(len, parts)) + 1
        padding = -length % 8
        limits.INDEX_BYTES.enforce_on_output(length + padding, limits.SMALLER_FILES)
        self._size = LENGTH_BYTES + length + padding + end
        return [(length + padding).to_bytes(LENGTH_BYTES, "little"), *parts, b"}" + b" " * padding]

    def forget_header(self) -> None:
        self._unwritten_header.clear()

    def expected_size(self, tensors: Sequence[Tensor]) -> int:
        return self._size

    def start(self, sink: Sink) -> None:
        super().start(sink)
        for part in self._unwritten_header.pop() if self._unwritten_header else self._lay_out():
            sink.write(part)
