"""What a destination is to be: its format, its compression, and whether it is a file or a folder."""

from weightcast.formats import registry
from weightcast.formats.errors import OptionError
from weightcast.formats.text import quoted
from weightcast.formats.writer import Compression, Writer
from weightcast.places.base import Place

DEFAULT_SHARD_BYTES = 5_000_000_000

_FOLDER_FORMAT = "safetensors"
_ZSTD_LEVELS = range(-7, 23)


def is_folder_destination(place: Place, *, source_is_folder: bool, sharded: bool) -> bool:
    if place.path.endswith("/") or place.is_folder():
        return True
    if registry.writer_for_path(place.path):
        if sharded:
            raise OptionError("shards need a folder, and this names a file", "Drop the suffix.", path=place.path)
        return False
    return source_is_folder or sharded or "." not in place.split()[1]


def choose_writer(place: Place, to: str | None, *, is_folder: bool) -> type[Writer]:
    if to is not None or is_folder:
        return registry.writer_named(to or _FOLDER_FORMAT)
    writer = registry.writer_for_path(place.path)
    if writer is None:
        raise OptionError(
            "the destination's suffix names no format",
            "End it with .safetensors, .zt or .pt, or with / for a folder; or name the format with --to.",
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
