"""What the user asked a conversion to do, checked before any file is opened."""

from weightcast.common.arguments import Patterns, Rules, as_pairs, size_in_bytes
from weightcast.formats.common.errors import OptionError
from weightcast.formats.common.wording import quoted
from weightcast.formats.registry import formats
from weightcast.places.base import Place
from weightcast.planning.output_format import choose_compression, choose_writer
from weightcast.transforms.cast import Casting
from weightcast.transforms.rename import Renaming

_TIE_POLICIES = ("copy", "first")
_DEFAULT_SHARD_BYTES = 5_000_000_000
_FOLDER_FORMAT = "safetensors"


class Recipe:
    def __init__(
        self,
        target: Place,
        *,
        dtype: str | None = None,
        keep: Patterns = None,
        cast: Rules = None,
        on_overflow: str = "error",
        dequantize: bool = False,
        strip_prefix: Patterns = None,
        rename: Rules = None,
        to: str | None = None,
        compress: str | None = None,
        level: int | None = None,
        tied: str = "copy",
        max_shard_size: int | str | None = None,
        metadata: Rules = None,
        verify: bool = False,
    ) -> None:
        if tied not in _TIE_POLICIES:
            raise OptionError(f"unknown tie policy {quoted(tied)}", f"Choose from {', '.join(_TIE_POLICIES)}.")
        if verify and not target.can_reread:
            raise OptionError(
                "--verify can't read an upload back before it is published", "Run `weightcast diff` afterwards."
            )
        self.target = target
        self.tied = tied
        self.dequantize = dequantize
        self.verify = verify
        self.casting = Casting(dtype, keep, cast, on_overflow)
        self.renaming = Renaming(strip_prefix, rename)
        self.metadata = dict(as_pairs(metadata, "--metadata", "KEY=VALUE", split_at_last=False))
        self._to = to
        self._sharded = max_shard_size is not None
        self.shard_bytes = (
            _DEFAULT_SHARD_BYTES if max_shard_size is None else size_in_bytes(max_shard_size, "--max-shard-size")
        )
        self._is_marked_folder = target.is_marked_as_folder()
        self._by_suffix = None if self._is_marked_folder else formats.writer_for_path(target.path)
        if self._by_suffix and self._sharded:
            raise OptionError("shards need a folder, and this names a file", "Drop the suffix.", path=target.path)
        self.writer = self._by_suffix if self._by_suffix and not to else formats.writer_named(to or _FOLDER_FORMAT)
        self.compression = choose_compression(self.writer, compress, level)

    def writes_folder(self, *, source_is_folder: bool) -> bool:
        if self._by_suffix:
            return False
        if self._is_marked_folder or source_is_folder or self._sharded or "." not in self.target.split()[1]:
            return True
        # An unknown suffix is more likely a slip than a folder's name, and is refused unless the format is named.
        choose_writer(self.target, self._to)
        return False
