"""An open checkpoint, as `weightcast.open` gives it."""

from collections.abc import Iterator, KeysView, Mapping
from contextlib import ExitStack
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

from weightcast.api.reader_files import ReaderFiles, lenders_of
from weightcast.api.selected import open_selected
from weightcast.api.write_tensor import stream_tensor
from weightcast.common.arguments import BinaryOutput, DTypeName, PathLike, Paths, Patterns, Rules, SourceLike
from weightcast.engine.pipeline import Pipeline
from weightcast.formats.common.errors import (
    MissingTensorError,
    OptionError,
    closed_error,
    explaining_shortages,
    located,
)
from weightcast.formats.common.remarks import Remark, texts
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.tensor import Tensor, origins_of
from weightcast.formats.dtypes.converter import Converter
from weightcast.formats.streaming.read_pass import DEFAULT_CHUNK_BYTES
from weightcast.transforms.driver import Driver
from weightcast.transforms.rename import Rename
from weightcast.transforms.wrappers import WarnOfWrappers

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Checkpoint:
    """An open checkpoint, whose values are read on demand. Threads may share one.

    It has `len` and `in`. Iterating gives descriptors, which the read-only mapping `tensors` has by name, and
    `checkpoint[name]` is `read_tensor(name)`. Its `notes` and `warnings` are those of `inspect`.

    A forked child may use it if its files are local. However many files it has, it keeps only some of them open, and
    its arrays keep none open.
    """

    def __init__(self, selected: Driver, resources: ExitStack, scratch_dir: PathLike | None) -> None:
        self.tensors: Mapping[str, Tensor] = MappingProxyType(selected.tensors())
        self._key = selected.remarks.key
        self._files = ReaderFiles(self.tensors, selected.source, resources)
        self._scratch_dir = scratch_dir
        self._closed = False
        self.path: str = selected.source.place.path
        self.format: str = selected.source.index.format
        self.metadata: Mapping[str, Any] = MappingProxyType(selected.source.index.metadata)
        self.remarks: tuple[Remark, ...] = selected.remarks.all()
        # What was left out, and what else a person should know.
        self.notes: tuple[str, ...] = texts(self.remarks, "note")
        # Why these tensors may not be the model that the caller expects.
        self.warnings: tuple[str, ...] = texts(self.remarks, "warning")

    @property
    def names(self) -> list[str]:
        return list(self.tensors)

    def keys(self) -> KeysView[str]:
        """The names, so that `dict(checkpoint)` gives every array."""
        return self.tensors.keys()

    def fetch(self, name: str) -> Tensor:
        """The descriptor of the tensor with this name. Nothing is read."""
        if name not in self.tensors:
            key = self._key
            remedy = f"Only the part under {quoted(key)} is open; all=True opens everything." if key else None
            raise MissingTensorError("there is no such tensor", remedy, path=self.path, tensor=name)
        return self.tensors[name]

    def read_tensor(self, tensor: Tensor | str, *, verify: bool = True, copy: bool = False) -> "NDArray[Any]":
        """Read one tensor as a read-only numpy array, which stays valid after the checkpoint is closed.

        Where the file holds the bytes as they are, the array is a view of the mapped file, so don't truncate that file
        while you hold it. GGUF's blocks are decoded to F32, and F4 values come one to an element.

        A stored checksum is checked first, once for each reader, unless `verify` is false. The SHA-256 of a whole file
        is not. Each call on a part of a compressed storage decodes that storage anew, so for many such parts convert
        the file first.

        `tensor` may also be made from this checkpoint's descriptors, and be joined with those of other open ones.

        With `copy`, the array is writable and row-major, and has memory of its own. Use that to change its values, also
        through `torch.from_numpy`. torch and C code can write even to a read-only array. That never reaches the file,
        but it shows in other arrays of the same bytes, such as a tie. On Linux a later read gives the file's values
        again.
        """
        tensor = self._own(tensor)
        with located(path=self.path, tensor=tensor.name), explaining_shortages():
            from weightcast.api.read_tensor import read_array

            lenders = self._lenders_of(tensor)
            array = read_array(tensor, self._scratch_dir, verify, copy)
            for lender in lenders:
                lender.files_read.add_array(tensor, array)
            return array

    def write_tensor(
        self,
        tensor: Tensor | str,
        output: BinaryOutput,
        target_dtype: DTypeName | None = None,
        converter: Converter | None = None,
        chunk_bytes: int = DEFAULT_CHUNK_BYTES,
    ) -> int:
        """Write one tensor's row-major bytes to a binary file object, a chunk at a time, and return their number.

        With `target_dtype` the values are cast on the way, by `converter` if one is given. A checksum or an overflow
        can only fail after bytes have been written, so discard the output if this raises. GGUF's blocks are written as
        they are stored, unless `target_dtype` is given.

        `converter` may be any object with the `convert` method of DTypeConverter. A stored checksum is checked on the
        way.
        """
        tensor = self._own(tensor)
        # One thread, so that `output` and `converter` are called only on the caller's.
        pipeline = Pipeline.of(threads=1, chunk_bytes=chunk_bytes, scratch_dir=self._scratch_dir)
        with located(path=self.path, tensor=tensor.name):
            for lender in self._lenders_of(tensor):
                lender.files_read.add_tensor(tensor)
            return stream_tensor(tensor, output, target_dtype, converter, pipeline)

    def close(self) -> None:
        """Close the files. Arrays that have been read stay valid, and so do tensors that a writer has been given."""
        self._closed = True
        self._files.close()

    def _own(self, tensor: Tensor | str) -> Tensor:
        if self._closed:
            raise closed_error(self.path)
        if not isinstance(tensor, Tensor):
            return self.fetch(tensor)
        if tensor not in self and self._files.origins.isdisjoint(origins_of(tensor)):
            remedy = "Fetch it from this one."
            raise OptionError("the descriptor belongs to another reader", remedy, path=self.path, tensor=tensor.name)
        return tensor

    def _lenders_of(self, tensor: Tensor) -> tuple[ReaderFiles, ...]:
        return (self._files,) if tensor in self else lenders_of(tensor)

    def __getitem__(self, name: str) -> "NDArray[Any]":
        return self.read_tensor(name)

    def __len__(self) -> int:
        return len(self.tensors)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.tensors.values())

    def __contains__(self, item: object) -> bool:
        if isinstance(item, Tensor):
            return self.tensors.get(item.name) is item
        return isinstance(item, str) and item in self.tensors

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is not None:
            self._files.leave_to_borrowers()
        self.close()

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r}: {self.format}, {len(self)} tensors>"


def open(
    path: SourceLike,
    *,
    key: str | None = None,
    all: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
    strip_prefix: Patterns = None,
    rename: Rules = None,
    variant: str | None = None,
    base: Paths = None,
    scratch_dir: PathLike | None = None,
) -> Checkpoint:
    """Open a weights file, an index, a model folder or a seekable binary file object. The content tells the format.

    Only indexes are read now, and a tensor's values when they are asked for. `key` takes one part of a nested
    checkpoint, and `all` takes everything; with neither, a training checkpoint's weights are taken. `include` and
    `exclude` are patterns for names, which `strip_prefix` and `rename` then change as they do for `convert`. The
    result's `warnings` say why it may not be the model that you expect. Close it, or use it in a `with` block.

    A file object needs `read`, `seek` and `tell`. `convert` describes how it is used.
    """
    keywords = locals()
    resources = ExitStack()
    with explaining_shortages():
        selected = resources.enter_context(open_selected(path, keywords, then=[Rename, WarnOfWrappers]))
    return Checkpoint(selected, resources, scratch_dir)
