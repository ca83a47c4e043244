"""The descriptor: what a tensor is, and privately where its values come from. It holds none of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from types import MappingProxyType
from typing import Any

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.core.storage import Storage
from weightcast.formats.core.values import Values
from weightcast.formats.core.view import Whole
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.strides import dense_strides

DENSE = "dense"
# The layout of a tensor that was saved without its data.
META = "meta"
# The name of a tensor that is a whole checkpoint by itself.
BARE_NAME = "tensor"
NO_ATTRIBUTES: Mapping[str, Any] = MappingProxyType({})

# numpy, torch and file offsets all count in signed 64 bits.
_LARGEST_COUNT = (1 << 63) - 1


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    name: str
    # None where the values are packed in a way that we don't interpret.
    dtype: DType | None
    shape: tuple[int, ...]
    # In elements, as stored.
    strides: tuple[int, ...]
    _values: Values = field(repr=False)
    # How the source stores it. The values that we give are always dense.
    layout: str = DENSE
    attributes: Mapping[str, Any] = field(default_factory=lambda: NO_ATTRIBUTES)
    # An earlier name for the same view.
    tied_to: str | None = None

    @classmethod
    def contiguous(cls, name: str, dtype: DType, shape: tuple[int, ...], storage: Storage) -> "Tensor":
        """A row-major, little-endian tensor that fills its storage."""
        ensure_size(storage, dtype, prod(shape))
        return cls(name, dtype, shape, dense_strides(shape), Whole(storage))

    @classmethod
    def of_bytes(cls, name: str, storage: Storage) -> "Tensor":
        return cls.contiguous(name, DType.U8, (storage.size,), storage)

    @property
    def size(self) -> int:
        """The number of elements."""
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the dense values; for a packed layout, that of its parts."""
        if self.dtype is None:
            return sum(storage.size for storage in self._values.storages())
        return self.dtype.nbytes(prod(self.shape))

    @property
    def owner(self) -> str:
        """The first name of its values: the one that it is tied to, or its own."""
        return self.name if self.tied_to is None else self.tied_to

    def _under(self, name: str, tied_to: str | None) -> "Tensor":
        if name == self.name and tied_to == self.tied_to:
            return self
        return Tensor(name, self.dtype, self.shape, self.strides, self._values, self.layout, self.attributes, tied_to)

    def _readable_dtype(self) -> DType:
        refusal = self._values.refusal()
        if refusal or self.dtype is None:
            raise (refusal or UnsupportedError("its values have no known type")).at(tensor=self.name)
        return self.dtype


def ensure_size(storage: Storage, dtype: DType, count: int) -> None:
    if storage.size != dtype.nbytes(count):
        raise DamagedError(f"{count:,} {dtype} values need {dtype.nbytes(count):,} bytes, but it has {storage.size:,}")


def checked_counts(value: object, subject: str) -> tuple[int, ...]:
    """A shape or strides from a file, which may be anything."""
    if not isinstance(value, list | tuple):
        raise DamagedError(f"its {subject} must be a list of numbers")
    limits.RANK.enforce(len(value))
    for count in value:
        if type(count) is not int or not 0 <= count <= _LARGEST_COUNT:
            raise DamagedError(f"its {subject} must be whole numbers that are not negative and fit 63 bits")
    return tuple(value)


def checked_shape(value: object) -> tuple[int, ...]:
    shape = checked_counts(value, "shape")
    if (prod(shape) or prod(count for count in shape if count)) > _LARGEST_COUNT // DType.C128.itemsize:
        raise DamagedError("its shape has more elements than any file can hold")
    return shape
