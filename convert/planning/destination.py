"""The destination: its format, its compression, and whether it is one file or a folder."""

import os
import re
from copy import copy
from dataclasses import dataclass

from weightcast.common.options import NUMBER, PATH, SIZE, TEXT, flag, flag_name, option
from weightcast.common.reports import Strictness
from weightcast.formats.common.errors import OptionError
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.writer import Compression, Writer
from weightcast.formats.registry import formats
from weightcast.models.file_names import SUMS_SUFFIX
from weightcast.models.open import Source
from weightcast.places.base import PROJECTOR_PREFIX, Place

DEFAULT_SHARD_BYTES = 5_000_000_000

_ZSTD_LEVELS = range(-7, 23)
_FOLDER_FORMAT = "safetensors"
_OTHER_FORMATS = """
    onnx ort npy npz h5 hdf5 keras msgpack flax ggml llamafile tflite litertlm pb mlmodel mlpackage engine trt pkl
    pickle joblib nemo pdparams pdmodel ot pt2 pte ptl jit torchscript distcp mar dduf caffemodel tensors tar tgz zip gz
    xz bz2 zst 7z json
"""
# Our short suffixes are a letter away from many ordinary endings, such as `.it` and `.ft`, so these are listed.
_NEAR_MISSES = """
    st safe sfts zts ztr ztn pts pht ptt ptth bins ckp ckpts cpkt chkpt torch guff gguff ggf
"""
_LONG_NAMES = ("safetensors", "ztensor", "pytorch")
_LEAST_LIKENESS = 0.8


def _describe_formats() -> str:
    return f"The format to write: {', '.join(dict.fromkeys(each.name for each in formats.writable()))}."


def _parse_variant(given: object, flag: str) -> str:
    # A name that ends in five digits could not be told from the number of a shard.
    if not isinstance(given, str) or not re.fullmatch(r"\w[\w-]*(?<!\d{5})", given, re.ASCII):
        raise OptionError(
            f"{flag} can't be {quoted(given)}",
            "Use a name such as fp16: letters, digits, _ and -, not ending in five digits.",
        )
    return given


def _parse_base(given: object, flag: str) -> object:
    """A Source stands for the earlier tensors that a program has passed."""
    if not isinstance(given, str | os.PathLike | Source):
        raise OptionError(f"{flag} takes the path of a checkpoint, and this is a {type(given).__name__}")
    return given if isinstance(given, Source) else os.fspath(given)


@dataclass(frozen=True, eq=False)
class OutputOptions(Strictness):
    """The options that say how the result is written."""

    to: str | None = option(TEXT, "FORMAT", _describe_formats)
    compress: str | None = option(TEXT, "zstd|planes", "zTensor only. planes is smaller, but only weightcast reads it.")
    level: int | None = option(NUMBER, "N", "The zstd level, from -7 to 22.  [default: 3]", TEXT.parse)
    delta_from: str | Source | None = option(
        PATH, "PATH", "Write a zTensor file of only the difference from this checkpoint.", _parse_base
    )
    max_shard_size: int | None = option(SIZE, "SIZE", "Write shards of at most this size.  [default in a folder: 5GB]")
    save_variant: str | None = option(TEXT, "NAME", "Write a folder with model.NAME.safetensors.", _parse_variant)
    overwrite: bool = flag("Replace an existing destination.", changes_output=False)
    resume: bool = flag("Keep finished shards if the run stops, and go on from them.", changes_output=False)
    verify: bool = flag("Read the output back and check it before publishing.")
    checksums: bool = flag("Also write SHA-256 sums, which `sha256sum -c` and `weightcast verify` check.")
    fsync: bool = flag("Don't wait for the disk. A power cut may lose the output.", default=True, changes_output=False)
    scheduler: str | None = option(TEXT, "ADDRESS", "Write the shards on this Dask cluster.", changes_output=False)
    dry_run: bool = flag("Show the plan, and write nothing.", changes_output=False)


class Destination:
    """A place to write to, with the format that its name and the options choose."""

    def __init__(self, place: Place, writing: OutputOptions, *, to_means_file: bool = False) -> None:
        """With `to_means_file`, a name with no suffix is a file if the format is named, as it is for `create`."""
        if place.is_stream:
            _ensure_streamable(place, writing)
        if writing.verify and not place.can_reread:
            raise OptionError(
                "--verify can't read an upload back before it is published",
                "Leave out --verify, and run `weightcast diff` on the source and the destination afterwards.",
            )
        self._is_format_named = writing.to is not None
        self._is_marked_as_folder = is_marked_as_folder = place.is_marked_as_folder()
        by_suffix = None if is_marked_as_folder else formats.for_path(place.path)
        has_parts = by_suffix and by_suffix.self_contained and (writing.to or by_suffix.name).lower() == by_suffix.name
        # Whether the output is a set of numbered files beside the place that was named.
        self.is_split = bool(writing.max_shard_size and has_parts)
        self._named = place
        # The place that holds all of the output, and whether that is a set of files beside the one that was named.
        self.place = _as_set(place, has_parts=True) if self.is_split else place
        self.is_set = self.is_split
        has_shards = writing.max_shard_size and not self.is_split
        needs_folder = "shards need" if has_shards else "a variant needs" if writing.save_variant else None
        self._must_be_folder = is_marked_as_folder or needs_folder is not None
        self._must_be_file = by_suffix is not None or place.is_stream
        if self._must_be_file and self._must_be_folder:
            raise OptionError(f"{needs_folder} a folder, and this names a file", "Drop the suffix.", path=place.path)
        self._must_be_file |= to_means_file and self._is_format_named and not self._must_be_folder
        self.format = by_suffix if by_suffix and not writing.to else formats.named(writing.to or _FOLDER_FORMAT)
        if writing.delta_from is not None:
            self._ensure_holds_delta(writing)
            self._must_be_file = True
        self.writer = self.format.load_writer()
        self.compression = choose_compression(self.writer, writing.compress, writing.level)

    def _ensure_holds_delta(self, writing: OutputOptions) -> None:
        if self.format.name != "ztensor" or self._must_be_folder:
            raise OptionError(
                "a delta is one zTensor file, which also holds a folder's config and side files",
                "End the destination with .zt, and leave out --to, --max-shard-size and --save-variant.",
                path=self._named.path,
            )
        if writing.compress:
            raise OptionError("a delta has a compression of its own", "Leave out --compress.")

    def with_projector(self) -> "Destination":
        """Only a plan can tell that a vision part will lie beside the file."""
        wider = copy(self)
        wider.place, wider.is_set = _as_set(self._named, has_parts=self.is_split, has_projector=True), True
        return wider

    def is_folder(self, *, source_is_folder: bool) -> bool:
        """This refuses a file whose format nothing names, and a folder whose suffix looks like a mistake."""
        name = self.place.split()[1]
        is_folder = not self._must_be_file and (self._must_be_folder or source_is_folder or "." not in name)
        if not (is_folder or self._must_be_file or self._is_format_named):
            cause = "the destination's suffix names no format"
            remedy = f"End it with {formats.usual_suffixes()}, or with / for a folder; or name the format with --to."
            raise OptionError(cause, remedy + formats.writer_faults(), path=self.place.path)
        if is_folder and not self._is_marked_as_folder and "." in name and (fault := _suffix_fault(name)):
            remedy = f"End it with {formats.usual_suffixes()} for one file, or with / if you do mean a folder."
            raise OptionError(fault, remedy + formats.writer_faults(), path=self.place.path)
        return is_folder


def _ensure_streamable(place: Place, writing: OutputOptions) -> None:
    if writing.to is None and formats.for_path(place.path) is None:
        raise OptionError(
            "there is no suffix to tell the format by", "Name the format, as in --to safetensors.", path=place.path
        )
    for name in ("max_shard_size", "save_variant"):
        if getattr(writing, name):
            remedy = "Leave it out, or name a folder as the destination."
            raise OptionError(f"{flag_name(name)} needs a folder, and this takes one file", remedy, path=place.path)
    if writing.checksums:
        remedy = "Leave out --checksums and pass the output through `sha256sum`, or name a file as the destination."
        raise OptionError("--checksums writes a second file, and this takes only one", remedy, path=place.path)
    if writing.verify:
        remedy = "Leave out --verify, and run `weightcast diff` on the source and the saved file afterwards."
        raise OptionError("--verify can't read this output back", remedy, path=place.path)


def _as_set(place: Place, *, has_parts: bool, has_projector: bool = False) -> Place:
    """`NAME.gguf` also stands for its sums, and for its parts or its vision part."""
    from weightcast.formats.gguf.splits import set_of

    name = place.split()[1]

    def is_member(file: str) -> bool:
        file = file.removesuffix(SUMS_SUFFIX)
        is_projector = has_projector and file == PROJECTOR_PREFIX + name
        return is_projector or name in (file, has_parts and set_of(file)[0])

    return place.as_file_set(is_member)


def choose_compression(writer: type[Writer], compress: str | None, level: int | None) -> Compression | None:
    if level is not None and (compress != "zstd" or type(level) is not int or level not in _ZSTD_LEVELS):
        raise OptionError(f"--level goes with --compress zstd, and runs from {_ZSTD_LEVELS[0]} to {_ZSTD_LEVELS[-1]}")
    if compress is None:
        return None
    if compress not in writer.compressions:
        choices = ", ".join(writer.compressions)
        raise OptionError(
            f"{writer.format} has no compression {quoted(compress)}",
            f"Choose from {choices}." if choices else _formats_with(compress),
        )
    return Compression(compress, level)


def _formats_with(compress: str) -> str:
    """A remedy that names the formats which have this compression, or else those which have any."""
    offers = [(each, each.load_writer().compressions) for each in formats.writable()]
    able = [each for each, kinds in offers if compress in kinds] or [each for each, kinds in offers if kinds]
    names = [f"{each.name} ({each.suffixes[0]})" if each.suffixes else each.name for each in able]
    return f"Leave out --compress, or write a format that can be compressed: {', '.join(names)}."


def _suffix_fault(name: str) -> str | None:
    """What is wrong with this name's suffix, if it is meant for a file, and is not a folder's like `model-v1.5`."""
    from difflib import get_close_matches

    _, dot, suffix = name.lower().rstrip(". ").rpartition(".")
    if not dot:
        return None
    if suffix in _OTHER_FORMATS.split() or any(
        f".{suffix}" in each.suffixes for each in formats.BUILT_IN if not each.writer
    ):
        return f"weightcast doesn't write .{suffix} files"
    is_ours = any(f".{suffix}" in each.suffixes for each in formats.BUILT_IN)
    if is_ours or suffix in _NEAR_MISSES.split() or get_close_matches(suffix, _LONG_NAMES, cutoff=_LEAST_LIKENESS):
        return "the destination's suffix is nearly that of a format, but not quite"
    return None
