"""zTensor's compression: independent frames, which threads handle in parallel, and a seek table.

`zt.zstd-seekable/1` is the standard encoding of generation 2, and generation 1 has its frames with no table.
`weightcast.planes/1` is specified in contributing/planes.md, and every later release must be able to read it. A float's
exponent is predictable and its mantissa is noise. Rotating each word left by one bit puts the exponent in a byte of its
own; each byte position then becomes a plane, which zstd compresses if that makes it smaller.

zstandard is slow to load, so it is imported only where it is used.
"""

import struct
import threading
from abc import abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import xxhash

from weightcast.formats import native
from weightcast.formats.common.errors import DamagedError
from weightcast.formats.dtypes.dtype import CASTABLE, COMPLEX, DType
from weightcast.formats.streaming.cursor import Cursor, RunningPass, Work
from weightcast.formats.streaming.storage import Decoder, Storage

FRAME_BYTES = 1 << 20
LARGEST_FRAME = 16 << 20

_TABLE_HEAD = struct.Struct("<II")
_TABLE_FOOT = struct.Struct("<IBI")
_SKIPPABLE_MAGIC = 0x184D2A5E
_SEEKABLE_MAGIC = 0x8F92EAB1
_HAS_CHECKSUMS = 0x80
_MOST_FRAMES = 1 << 22


def seek_table(frames: Sequence[tuple[int, int]]) -> bytes:
    """Build the table that ends a blob, from the stored size and the decoded size of each frame."""
    entries = b"".join(struct.pack("<II", *frame) for frame in frames)
    foot = _TABLE_FOOT.pack(len(frames), 0, _SEEKABLE_MAGIC)
    return _TABLE_HEAD.pack(_SKIPPABLE_MAGIC, len(entries) + len(foot)) + entries + foot


class FrameCursor(Cursor):
    """Finds the frames that a range needs in the seek table, and has a subclass decode each."""

    def __init__(self, storage: Storage, read_pass: RunningPass) -> None:
        self._storage = storage
        stored, decoded = _read_table(storage)
        self._stored_starts = array("Q", accumulate(stored, initial=storage.find_offset()))
        self._starts = array("Q", accumulate(decoded, initial=0))
        frame = max(decoded, default=0) or 1
        self.step = max(1, read_pass.chunk_bytes // frame) * frame

    @abstractmethod
    def _decode(self, out: memoryview, frame: memoryview, work: Work) -> None:
        """Decode one frame so that it fills `out` exactly, or raise DamagedError."""

    def fill(self, out: memoryview, start: int, work: Work) -> None:
        while out:
            index = bisect_right(self._starts, start) - 1
            first, size = self._starts[index], self._starts[index + 1] - self._starts[index]
            frame = work.borrow(self._stored_starts[index + 1] - self._stored_starts[index])
            self._storage.source.read_ahead(self._stored_starts[index], self._stored_starts[-1])
            self._storage.source.read_into(frame, self._stored_starts[index])
            count = min(len(out), first + size - start)
            if count == size:
                self._decode(out[:size], frame, work)
            else:
                whole = work.borrow(size)
                self._decode(whole, frame, work)
                out[:count] = whole[start - first :][:count]
            out, start = out[count:], start + count


def _read_table(storage: Storage) -> tuple["array[int]", "array[int]"]:
    """Check a blob's seek table, and return the stored sizes and the decoded sizes of its frames."""
    malformed = DamagedError("its table of compressed frames is missing or malformed")
    if storage.stored_size < _TABLE_HEAD.size + _TABLE_FOOT.size:
        raise malformed
    end = storage.find_offset() + storage.stored_size
    count, flags, magic = _TABLE_FOOT.unpack(storage.source.read(end - _TABLE_FOOT.size, _TABLE_FOOT.size))
    width = 3 if flags == _HAS_CHECKSUMS else 2
    size = _TABLE_HEAD.size + 4 * width * count + _TABLE_FOOT.size
    if magic != _SEEKABLE_MAGIC or flags & ~_HAS_CHECKSUMS or size > storage.stored_size or count > _MOST_FRAMES:
        raise malformed
    table = storage.source.read(end - size, size - _TABLE_FOOT.size)
    entries = array("I", table[_TABLE_HEAD.size :])
    stored, decoded = entries[0::width], entries[1::width]
    if (
        _TABLE_HEAD.unpack_from(table) != (_SKIPPABLE_MAGIC, size - _TABLE_HEAD.size)
        or sum(stored) != storage.stored_size - size
        or sum(decoded) != storage.size
        or max(decoded, default=0) > LARGEST_FRAME
        or max(stored, default=0) > 2 * LARGEST_FRAME
    ):
        raise malformed
    return stored, decoded


_DEFAULT_LEVEL = 3


class ZstdFrameEncoder(threading.local):
    """Compresses each frame with zstd. Every thread gets its own compressor."""

    encoding = "zt.zstd-seekable/1"

    def __init__(self, level: int | None) -> None:
        import zstandard

        self._compressor = zstandard.ZstdCompressor(_DEFAULT_LEVEL if level is None else level, write_checksum=True)

    def encode(self, data: memoryview, dtype: DType, work: Work) -> Sequence[bytes]:
        return (self._compressor.compress(data),)


class ZstdFrameCursor(FrameCursor):
    """Reads a blob of zstd frames that has a seek table."""

    def _decode(self, out: memoryview, frame: memoryview, work: Work) -> None:
        out[:] = decompress_exactly(frame, len(out), work)


def decompress_exactly(frame: memoryview, size: int, work: Work) -> bytes:
    import zstandard

    try:
        # The size is checked first, because zstandard allocates as much as the frame's header declares.
        if zstandard.frame_content_size(frame) in (size, -1):
            data = work.tool(zstandard.ZstdDecompressor).decompress(frame, size, allow_extra_data=False)
            if len(data) == size:
                return data
    except zstandard.ZstdError as error:
        raise DamagedError(f"its zstd data is corrupt: {error}") from None
    raise DamagedError(f"one of its zstd frames doesn't hold the {size:,} bytes declared")


# A frame begins with the XXH3-64 of the rest of it, the width of a word in bytes, and the rotation in bits.
_HEAD = struct.Struct("<QBB")
_CHECKSUM_BYTES = 8
_WIDTHS = (1, 2, 4, 8)


class PlanesEncoder(threading.local):
    """Splits a frame into byte planes and compresses each one. Every thread gets its own compressor."""

    encoding = "weightcast.planes/1"

    def __init__(self, level: int | None = None, window_log: int = 17) -> None:
        import zstandard

        # In a plane some byte values are common, but sequences seldom repeat. A tiny hash table keeps zstd from
        # spending time on the search for repeats, and leaves the work to its Huffman coder.
        parameters = zstandard.ZstdCompressionParameters(
            strategy=zstandard.STRATEGY_FAST, window_log=window_log, hash_log=6, min_match=7, write_content_size=True
        )
        self._compressor = zstandard.ZstdCompressor(compression_params=parameters)

    def encode(self, data: memoryview, dtype: DType, work: Work) -> Sequence[bytes | memoryview]:
        width = dtype.component_size
        rotate = width > 1 and (dtype in CASTABLE or dtype in COMPLEX)
        planes = data
        if width > 1:
            planes = work.borrow(len(data))
            (native.kernels.split_planes if native.enabled() else _split_portably)(planes, data, width, rotate)
        count = len(data) // width
        raw = (planes[start : start + count] for start in range(0, len(data), count))
        stored = [self._pack(plane, may_overwrite=planes is not data) for plane in raw]
        body = [struct.pack(f"<BB{width}I", width, rotate, *map(len, stored)), *stored]
        checksum = xxhash.xxh3_64()
        for part in body:
            checksum.update(part)
        return [checksum.intdigest().to_bytes(_CHECKSUM_BYTES, "little"), *body]

    def _pack(self, plane: memoryview, may_overwrite: bool) -> bytes | memoryview:
        packed = self._compressor.compress(plane)
        if len(packed) >= len(plane):
            return plane
        if not may_overwrite:
            return packed
        # If zstd's buffers lasted until the commit, malloc would keep giving their pages back and faulting in new ones.
        plane[: len(packed)] = packed
        return plane[: len(packed)]


class PlanesCursor(FrameCursor):
    """Reads a blob in the planes encoding, and checks the checksum of each frame."""

    def _decode(self, out: memoryview, frame: memoryview, work: Work) -> None:
        decode_planes(out, frame, work)


def decode_planes(out: memoryview, frame: memoryview, work: Work) -> None:
    malformed = DamagedError("one of its compressed frames is malformed")
    if len(frame) < _HEAD.size:
        raise malformed
    checksum, width, rotation = _HEAD.unpack_from(frame)
    if xxhash.xxh3_64_intdigest(frame[_CHECKSUM_BYTES:]) != checksum:
        raise DamagedError("one of its compressed frames fails its XXH3 checksum")
    position = _HEAD.size + 4 * width
    if width not in _WIDTHS or rotation > (width > 1) or len(out) % width or len(frame) < position:
        raise malformed
    count, lengths = len(out) // width, struct.unpack_from(f"<{width}I", frame, _HEAD.size)
    if max(lengths) > count or position + sum(lengths) != len(frame):
        raise malformed
    planes: list[bytes | memoryview] = []
    for length in lengths:
        stored = frame[position : position + length]
        planes.append(stored if length == count else decompress_exactly(stored, count, work))
        position += length
    if width == 1:
        out[:] = planes[0]
    else:
        (native.kernels.join_planes if native.enabled() else _join_portably)(out, tuple(planes), bool(rotation))


def _split_portably(out: memoryview, data: memoryview, width: int, rotate: bool) -> None:
    import numpy as np

    words = np.frombuffer(data, f"<u{width}")
    if rotate:
        words = words << 1 | words >> (8 * width - 1)
    np.frombuffer(out, np.uint8).reshape(width, -1)[:] = words.view(np.uint8).reshape(-1, width).T


def _join_portably(out: memoryview, planes: tuple[bytes | memoryview, ...], rotate: bool) -> None:
    import numpy as np

    width = len(planes)
    for place, plane in enumerate(planes):
        np.frombuffer(out, np.uint8)[place::width] = np.frombuffer(plane, np.uint8)
    if rotate:
        words = np.frombuffer(out, f"<u{width}")
        words[:] = words >> 1 | words << (8 * width - 1)


DECODERS: dict[str, Decoder] = {ZstdFrameEncoder.encoding: ZstdFrameCursor, PlanesEncoder.encoding: PlanesCursor}
# Each encodes one frame at a time, as pieces to be written in order. Its `encoding` is the name in the manifest.
ENCODERS: dict[str, type[ZstdFrameEncoder | PlanesEncoder]] = {"zstd": ZstdFrameEncoder, "planes": PlanesEncoder}
