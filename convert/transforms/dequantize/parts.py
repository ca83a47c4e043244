"""What the schemes share: checks of a layer's tensors, their values as F32, and the reading of tiny descriptors."""

from collections.abc import Collection, Sequence
from contextlib import closing, suppress

from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.tensor import Tensor, origin_of, readable_dtype
from weightcast.formats.dtypes import levels
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops.cast import cast
from weightcast.formats.ops.quantization.codes import Codes, byte_codes, unpacked
from weightcast.formats.streaming.read_pass import ReadPass
from weightcast.formats.streaming.values import Values
from weightcast.formats.streaming.view import View
from weightcast.transforms.quantization.settings import START_AGAIN, misfit

FLOATS = (DType.F16, DType.BF16, DType.F32)
WORDS = (DType.I32, DType.U32)
# Libraries that lack E8M0 store the same bytes as U8.
EXPONENTS = (DType.U8, DType.F8_E8M0)
# A block of this size covers a whole axis.
ALL = 1 << 62

_LARGEST_DESCRIPTOR = 1 << 16


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def checked(tensor: Tensor, dtypes: Collection[DType], shape: Sequence[int | None] | None = None) -> Tensor:
    """The tensor, if it has one of these types and this shape, in which None stands for any length."""
    if (dtype := readable_dtype(tensor)) not in dtypes:
        cause = f"{_name(tensor)} is {dtype}, but this scheme has {' or '.join(dtypes)} there"
        raise UnsupportedError(cause, START_AGAIN)
    if shape is not None and (
        len(shape) != len(tensor.shape)
        or any(size not in (None, found) for size, found in zip(shape, tensor.shape, strict=True))
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise misfit(f"{_name(tensor)} has the shape {list(tensor.shape)}, but its layer needs [{wanted}]")
    return tensor


def checked_scalar(tensor: Tensor, dtypes: Collection[DType]) -> Tensor:
    return checked(tensor, dtypes, (1,) * len(tensor.shape))


def as_f32(tensor: Tensor) -> Values:
    return cast(tensor.values, readable_dtype(tensor), DType.F32, DTypeConverter())


def unscaled(stored: Values, codes: Codes) -> Values:
    """The F32 numbers that some codes stand for by themselves, such as zero points."""
    return unpacked(stored, codes, None, DTypeConverter())


def powers_of_two(exponents: Tensor) -> Values:
    return unscaled(exponents.values, byte_codes(exponents.size, levels.E8M0))


def read_descriptor(tensor: Tensor) -> bytes:
    """The bytes of a tiny tensor that describes a layer, with their checksum checked."""
    if tensor.nbytes > _LARGEST_DESCRIPTOR:
        raise DamagedError(f"{_name(tensor)} should be a short description, but has {tensor.nbytes:,} bytes")
    return read_bytes(tensor)


def read_bytes(tensor: Tensor) -> bytes:
    """The caller knows that it is small."""
    read_pass, values = ReadPass(), tensor.values
    with closing(read_pass.scratch):
        cursor = values.open(read_pass, in_order=True, cut=values.grain)
        return b"".join(map(bytes, read_pass.read_now(cursor, values.size, values.grain)))


def fetch_descriptors(tensors: Sequence[Tensor]) -> None:
    """Bring remote descriptors into their files' cache side by side, since they are then read one after another."""

    def fetch(tensor: Tensor) -> None:
        # The later read reports the fault, with its layer.
        with suppress(DamagedError, UnsupportedError):
            read_descriptor(tensor)

    if tensors and isinstance(first := tensors[0].values, View) and not first.storage.source.reads_are_cheap:
        first.storage.source.map(fetch, tensors)


def _name(tensor: Tensor) -> str:
    return quoted(origin_of(tensor).name)
