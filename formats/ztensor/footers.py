"""Explains a missing footer: either the file is truncated, or extra bytes follow the real footer."""

from weightcast.formats.common.errors import DamagedError
from weightcast.formats.io.byte_source import CUT_SHORT_REMEDY, ByteSource, trailing_bytes

_SEARCH_BYTES = 1 << 16


def explain_lost_footer(source: ByteSource, magic: bytes) -> DamagedError:
    start = max(len(magic), source.size - _SEARCH_BYTES)
    position = source.read(start, source.size - start).rfind(magic)
    if position >= 0 and start + position + len(magic) < source.size:
        return trailing_bytes(source, start + position + len(magic))
    return DamagedError(
        f"the file is truncated or its end is damaged: there is no footer after its {source.size:,} bytes, "
        "so the number of missing bytes is unknown",
        CUT_SHORT_REMEDY,
    )
