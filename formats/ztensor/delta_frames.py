"""Encodes one frame of a delta, and applies it."""

import numpy as np

from weightcast.formats.dtypes.blocks import BlockType
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.streaming.cursor import Work
from weightcast.formats.ztensor.encodings import PlanesEncoder, decode_planes


def encode(data: memoryview, base: memoryview | None, kind: DType | BlockType, work: Work) -> bytes:
    if base is not None:
        data = (np.frombuffer(data, np.uint8) ^ np.frombuffer(base, np.uint8)).data
    return b"".join(work.tool(PlanesEncoder).encode(data, DType.U8, work))


class FrameDecoder:
    def __init__(self, frame: memoryview, kind: DType | BlockType, work: Work) -> None:
        self._bytes = np.frombuffer(frame, np.uint8)
        self._work = work

    def apply(self, stored: memoryview) -> None:
        differences = np.empty_like(self._bytes)
        decode_planes(differences.data, stored, self._work)
        self._bytes ^= differences
