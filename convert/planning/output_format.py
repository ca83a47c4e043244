"""The format and the compression of a destination."""

from weightcast.formats.common.errors import OptionError
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.writer import Compression, Writer
from weightcast.formats.registry import formats
from weightcast.places.base import Place

_ZSTD_LEVELS = range(-7, 23)


def choose_writer(place: Place, to: str | None) -> type[Writer]:
    if to is not None:
        return formats.writer_named(to)
    writer = formats.writer_for_path(place.path)
    if writer is None:
        raise OptionError(
            "the destination's suffix names no format",
            "End it with .safetensors, .zt or .pt, or with / for a folder; or name the format with --to."
            + formats.writer_faults(),
            path=place.path,
        )
    return writer


def choose_compression(writer: type[Writer], compress: str | None, level: int | None) -> Compression | None:
    if level is not None and (compress != "zstd" or type(level) is not int or level not in _ZSTD_LEVELS):
        raise OptionError(f"--level goes with --compress zstd, and runs from {_ZSTD_LEVELS[0]} to {_ZSTD_LEVELS[-1]}")
    if compress is None:
        return None
    if compress not in writer.compressions:
        choices = ", ".join(writer.compressions)
        raise OptionError(
            f"{writer.format} has no compression {quoted(compress)}",
            f"Choose from {choices}." if choices else "Only zTensor (.zt) can be compressed.",
        )
    return Compression(compress, level)
