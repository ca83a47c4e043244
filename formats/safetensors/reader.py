"""Reads a safetensors header, and checks that its tensors cover the rest of the file exactly."""

from math import prod

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError, Error, UnsupportedError
from weightcast.formats.common.strict_json import parse_object
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.reader import Index, Reader
from weightcast.formats.core.storage import Storage
from weightcast.formats.core.tensor import Tensor, checked_counts, checked_shape
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.byte_source import ByteSource, trailing_bytes, truncated
from weightcast.formats.safetensors.constants import DTYPES, LENGTH_BYTES, METADATA_KEY, SHARDING_KEY


class SafetensorsReader(Reader):
    """The Reader for safetensors. The format has no magic number, so it is recognised by its JSON header."""

    def recognises(self, head: bytes) -> bool:
        # The format has no magic. Another format's magic, read as a length, is nearly always far over the limit.
        length = int.from_bytes(head[:LENGTH_BYTES], "little")
        return length <= limits.INDEX_BYTES.most and head[LENGTH_BYTES:].lstrip().startswith(b"{")

    def parse(self, source: ByteSource, offset: int = 0) -> Index:
        """A file of a distributed checkpoint may have other data in front, up to `offset`."""
        length = int.from_bytes(source.read(offset, LENGTH_BYTES), "little")
        limits.INDEX_BYTES.enforce(length)
        header = parse_object(source.read(offset + LENGTH_BYTES, length), "the header")
        metadata = header.pop(METADATA_KEY, None)
        if metadata is None:
            metadata = {}
        if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
            raise DamagedError(f"{METADATA_KEY} must map text to text")
        limits.TENSORS.enforce(len(header))
        tensors, ranges = [], []
        for name, entry in header.items():
            try:
                dtype, shape, start, stop = _parse_entry(entry)
                storage = Storage(source, offset + LENGTH_BYTES + length + start, stop - start)
                tensors.append(Tensor.contiguous(name, dtype, shape, storage))
            except Error as error:
                raise error.at(tensor=name) from None
            ranges.append((start, stop, name))
        end = offset + LENGTH_BYTES + length + _covered_bytes(ranges)
        if end > source.size:
            raise truncated(source, end - source.size, exactly=True)
        if end < source.size:
            raise trailing_bytes(source, end)
        index = Index("safetensors", tensors, metadata)
        if SHARDING_KEY not in metadata:
            return index
        from weightcast.formats.safetensors.sharding import judged

        return judged(index, source.path)


def _parse_entry(entry: object) -> tuple[DType, tuple[int, ...], int, int]:
    if not isinstance(entry, dict) or not isinstance(entry.get("dtype"), str):
        raise DamagedError("its header entry must have dtype, shape and data_offsets")
    dtype = DTYPES.get(entry["dtype"])
    if dtype is None:
        raise UnsupportedError(f"its dtype {quoted(entry['dtype'])} is unknown", "A newer weightcast may know it.")
    shape = checked_shape(entry.get("shape"))
    offsets = checked_counts(entry.get("data_offsets"), "data_offsets")
    if len(offsets) != 2 or offsets[0] > offsets[1]:
        raise DamagedError("its data_offsets must be a start and an end, in that order")
    if prod(shape) * dtype.bits % 8:
        raise DamagedError(f"its {dtype} values don't fill whole bytes")
    return dtype, shape, offsets[0], offsets[1]


def _covered_bytes(ranges: list[tuple[int, int, str]]) -> int:
    """Check that the ranges follow one another with no gap or overlap, and return where the last one ends."""
    end, previous = 0, ""
    for start, stop, name in sorted(ranges):
        if start < end:
            raise DamagedError(f"its data_offsets overlap those of {quoted(previous)}", tensor=name)
        if start > end:
            raise DamagedError(
                f"its data_offsets are out of range: they leave a gap of {start - end:,} bytes", tensor=name
            )
        end, previous = stop, name
    return end
