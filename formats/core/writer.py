"""The bases of whatever takes tensors' bytes from the pipeline: any Consumer, and the Writers among them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from weightcast.formats.common import limits
from weightcast.formats.common.errors import Error, UnsupportedError
from weightcast.formats.core.tensor import Tensor, checked_shape
from weightcast.formats.dtypes.blocks import BlockType
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.streaming.cursor import Work


class Sink(Protocol):
    """Takes bytes in order. It can't seek, and is done with `data` when `write` returns."""

    @property
    def size(self) -> int: ...

    def write(self, data: bytes | memoryview, /) -> None: ...


class Compression(NamedTuple):
    name: str
    level: int | None = None


class Consumer:
    """Gets `begin`, any number of `write`s and `end` for each tensor in turn, never two calls at once."""

    # Whether `prepare` takes so much longer than `write` that it is worth every core.
    is_heavy = False

    def frame_bytes(self, tensor: Tensor) -> int | None:
        """The exact size of every piece but the last, for a consumer that needs one."""
        return None

    def prepare(self, tensor: Tensor, data: memoryview, work: Work) -> Any:
        """Work that any thread may do on any piece at any time, such as compressing. `write` gets the result.

        `work.borrow(size)` lends a buffer that lasts until then.
        """
        return None

    def begin(self, tensor: Tensor) -> None:
        pass

    def write(self, tensor: Tensor, data: memoryview, prepared: Any) -> None:
        """`data` is dense, row-major and little-endian, and is overwritten after the call."""

    def end(self, tensor: Tensor) -> None:
        pass


class Writer(Consumer):
    """Lays out one file. It is called as `check` for each tensor, `arrange`, `start`, as a Consumer, then `finish`."""

    format: ClassVar[str]
    # The suffixes that choose a plug-in's format. The first is the one for files in a model folder.
    suffixes: ClassVar[tuple[str, ...]] = ()
    dtypes: ClassVar[frozenset[DType]] = frozenset(DType)
    block_types: ClassVar[frozenset[BlockType]] = frozenset()
    compressions: ClassVar[tuple[str, ...]] = ()
    # If this is true, a tensor with `tied_to` goes to `arrange` but brings no bytes.
    holds_ties: ClassVar[bool] = False
    # If a built-in Writer makes this false, `weightcast.create` may bring it tensors before `arrange`.
    index_first: ClassVar[bool] = True

    sink: Sink

    def __init__(self, metadata: Mapping[str, Any], compression: Compression | None = None) -> None:
        self.compression = compression
        self.is_heavy = compression is not None
        self.metadata = {key: value for key, value in metadata.items() if self.holds_metadata(key, value)}

    def holds_metadata(self, key: str, value: object) -> bool:
        return False

    def holds_attribute(self, key: str, value: object) -> bool:
        """As `holds_metadata`, for an attribute of one tensor."""
        return False

    def check(self, tensor: Tensor) -> None:
        """Refuse a tensor that the format can't hold. A built-in Writer is asked only during planning."""
        if tensor.block_type and tensor.block_type not in self.block_types:
            raise UnsupportedError(f"{self.format} can't hold {tensor.block_type} blocks", "Pass --dequantize.")
        if not tensor.block_type and tensor.dtype not in self.dtypes:
            raise UnsupportedError(
                f"{self.format} has no {tensor.dtype} dtype", "Write another format, or leave it out with --exclude."
            )
        if not is_unicode(tensor.name):
            raise self.bad_name("is not valid Unicode")
        if len(tensor.name) > limits.NAME_LENGTH.most:
            raise self.bad_name(f"is longer than {limits.NAME_LENGTH.most:,} characters")
        if len(tensor.shape) > limits.RANK.most or 0 in tensor.shape:
            try:
                checked_shape(tensor.shape)
            except Error as error:
                raise UnsupportedError(
                    f"the output could not be read back: {error.cause}", "Leave it out with --exclude."
                ) from None

    def bad_name(self, fault: str) -> UnsupportedError:
        error = UnsupportedError(f"{self.format} can't hold a name that {fault}", "Change the name with --rename.")
        error.is_about_new_name = True
        return error

    def doubts(self, tensors: Sequence[Tensor]) -> Iterable[str]:
        """Warnings about what the format can hold, but some of its readers refuse."""
        return ()

    def arrange(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Learn of every tensor before any byte is written, and choose their order.

        A built-in Writer does this once, in planning, and a shallow copy of it writes the file. So `start` must make
        anew whatever the writing changes in place.
        """
        return tensors

    def forget_header(self) -> None:
        """Drop what `arrange` has made and `start` can make again. A plan holds a Writer for each of its shards."""

    def expected_size(self, tensors: Sequence[Tensor]) -> int | None:
        """The least number of bytes that the file will take, or None if that can't be known."""
        return sum(tensor.nbytes for tensor in tensors if tensor.tied_to is None)

    def start(self, sink: Sink) -> None:
        self.sink = sink

    def write(self, tensor: Tensor, data: memoryview, prepared: Any) -> None:
        self.sink.write(data)

    def finish(self) -> None:
        pass


def is_unicode(text: object) -> bool:
    """False for text with lone surrogates, which JSON and pickle admit but UTF-8 does not."""
    return isinstance(text, str) and (text.isascii() or not any("\ud800" <= char <= "\udfff" for char in text))
