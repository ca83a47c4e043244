"""`zt.zstd-seekable/1`, generation 2's standard encoding. Its frames without the table are generation 1's."""

import threading
from collections.abc import Sequence

import zstandard

from weightcast.formats.common.errors import DamagedError
from weightcast.formats.core.cursor import Work
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ztensor.frames import FrameCursor, FrameEncoder

_DEFAULT_LEVEL = 3


class ZstdFrameEncoder(FrameEncoder, threading.local):
    encoding = "zt.zstd-seekable/1"

    def __init__(self, level: int | None) -> None:
        self._compressor = zstandard.ZstdCompressor(_DEFAULT_LEVEL if level is None else level, write_checksum=True)

    def encode(self, data: memoryview, dtype: DType, work: Work) -> Sequence[bytes]:
        return (self._compressor.compress(data),)


class ZstdFrameCursor(FrameCursor):
    def _decode(self, out: memoryview, frame: memoryview, work: Work) -> None:
        out[:] = decompress_exactly(frame, len(out), work)


def decompress_exactly(frame: memoryview, size: int, work: Work) -> bytes:
    try:
        # zstandard would allocate whatever the frame's header claims.
        if zstandard.frame_content_size(frame) in (size, -1):
            data = work.tool(zstandard.ZstdDecompressor).decompress(frame, size, allow_extra_data=False)
            if len(data) == size:
                return data
    except zstandard.ZstdError as error:
        raise DamagedError(f"its zstd data is corrupt: {error}") from None
    raise DamagedError(f"one of its zstd frames doesn't hold the {size:,} bytes declared")
