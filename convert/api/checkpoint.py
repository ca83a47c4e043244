"""An open checkpoint, as `weightcast.open` gives it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from types import MappingProxyType, TracebackType
from typing import TYPE_CHECKING, Any, Self

from weightcast.api.write_tensor import BinaryOutput, stream_tensor
from weightcast.common.arguments import PathLike, Patterns
from weightcast.engine.pipeline import Pipeline
from weightcast.formats.common.errors import MissingTensorError, OptionError, closed_error, located
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.read_pass import DEFAULT_CHUNK_BYTES
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.dtypes.converter import Converter
from weightcast.models.open import Source
from weightcast.places import place_at
from weightcast.transforms.select import Selection, select

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Checkpoint:
    """A collection of descriptors whose values are read on demand. Threads may share one."""

    def __init__(self, source: Source, selection: Selection, scratch_dir: PathLike | None) -> None:
        self._source = source
        self._selection = selection
        self._scratch_dir = scratch_dir
        self._closed = False
        self.path: str = source.place.path
        self.format: str = source.index.format
        self.tensors: Mapping[str, Tensor] = MappingProxyType(selection.tensors)
        self.metadata: Mapping[str, Any] = MappingProxyType(source.index.metadata)
        # What was left out, and what else a person should know.
        self.notes: tuple[str, ...] = selection.notes

    @property
    def names(self) -> list[str]:
        return list(self.tensors)

    def fetch(self, name: str) -> Tensor:
        if name not in self.tensors:
            key = self._selection.key
            remedy = f"Only the part under {quoted(key)} is open; all=True opens everything." if key else None
            raise MissingTensorError("there is no such tensor", remedy, path=self.path, tensor=name)
        return self.tensors[name]

    def read_tensor(self, tensor: Tensor | str, *, verify: bool = True) -> "NDArray[Any]":
        """A read-only array that outlives the checkpoint. Where the bytes are raw, it is a view of the mapped file."""
        from weightcast.api.read_tensor import read_array

        tensor = self._own(tensor)
        with located(path=self.path, tensor=tensor.name):
            return read_array(tensor, self._scratch_dir, verify)

    def write_tensor(
        self,
        tensor: Tensor | str,
        output: BinaryOutput,
        target_dtype: str | None = None,
        converter: Converter | None = None,
        chunk_bytes: int = DEFAULT_CHUNK_BYTES,
    ) -> int:
        """Stream the row-major bytes to `output` and return their number. After an error, discard the output."""
        tensor = self._own(tensor)
        # One thread, so that `output` and `converter` are called only on the caller's.
        pipeline = Pipeline(threads=1, chunk_bytes=chunk_bytes, scratch_dir=self._scratch_dir)
        with located(path=self.path, tensor=tensor.name):
            return stream_tensor(tensor, output, target_dtype, converter, pipeline)

    def close(self) -> None:
        self._closed = True
        self._source.close()

    def _own(self, tensor: Tensor | str) -> Tensor:
        if self._closed:
            raise closed_error(self.path)
        if not isinstance(tensor, Tensor):
            return self.fetch(tensor)
        if tensor not in self:
            remedy = "Fetch it from this one."
            raise OptionError("the descriptor belongs to another reader", remedy, path=self.path, tensor=tensor.name)
        return tensor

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

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r}: {self.format}, {len(self)} tensors>"


def open(
    path: PathLike,
    *,
    key: str | None = None,
    all: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
    variant: str | None = None,
    scratch_dir: PathLike | None = None,
) -> Checkpoint:
    """Open a file, an index or a model folder. Only indexes are read; the format is told by content."""
    source = Source(place_at(path), variant)
    with located(path=source.place.path), ExitStack() as on_failure:
        on_failure.callback(source.close)
        checkpoint = Checkpoint(source, select(source.index, key, all, include, exclude), scratch_dir)
        on_failure.pop_all()
    return checkpoint
