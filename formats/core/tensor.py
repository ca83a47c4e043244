"""The descriptor, which says what a tensor is and where its values come from, but holds none of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import gcd, prod
from types import MappingProxyType
from typing import Any, NamedTuple, Self, SupportsIndex

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError, Error, OptionError, UnsupportedError, located
from weightcast.formats.common.quick_init import quick_init
from weightcast.formats.core.roles import Role
from weightcast.formats.dtypes.blocks import DECODABLE, BlockType
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import CASTABLE, DType
from weightcast.formats.io.strides import dense_strides
from weightcast.formats.ops.cast import cast
from weightcast.formats.ops.layout import indexing
from weightcast.formats.ops.layout.indexing import Index, axis_number, listed_numbers
from weightcast.formats.ops.quantization.importance import Importance
from weightcast.formats.streaming.storage import Storage
from weightcast.formats.streaming.values import Values
from weightcast.formats.streaming.view import Whole

DENSE = "dense"
# The layout of a tensor that was saved without its data.
META = "meta"
# The name of a tensor that is a whole checkpoint by itself.
BARE_NAME = "tensor"
NO_ATTRIBUTES: Mapping[str, Any] = MappingProxyType({})

# numpy, torch and file offsets all count in signed 64 bits.
_LARGEST_COUNT = (1 << 63) - 1
_MOST_ELEMENTS = _LARGEST_COUNT // DType.C128.itemsize
_SEQUENCES = (tuple, list)


class Layout(str):
    """The name of a layout that is not dense, with the word for what a conversion does to such a tensor."""

    verb = "Converted"

    def __new__(cls, name: str, verb: str = verb) -> Self:
        layout = super().__new__(cls, name)
        layout.verb = verb
        return layout


class Marks(NamedTuple):
    """What the steps of a conversion have settled about a tensor. It keeps these when it is renamed or computed."""

    # Why its dtype must not change, as for a quantized weight or its scale.
    pinned: Error | None = None
    # The type that it must get: one that the runtime needs, or that --cast or a mix has chosen.
    final_type: DType | BlockType | None = None
    # The scheme by which this conversion has quantized it. Codes and scales alike have one.
    scheme: str | None = None
    # Whether it is a tie that is reported but not written.
    is_dropped: bool = False
    # How much each of its columns matters, if its scales are to be searched for.
    importance: Importance | None = None
    # What it is to its model. It is None until a transform needs to know.
    role: Role | None = None


@quick_init
@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """The descriptor of a tensor: its name, type and shape. Its checkpoint reads its values.

    It can be indexed, iterated over, reshaped, transposed and cast like a numpy array, always in row-major order. That
    gives a new descriptor, and reads nothing. `add_tensor`, `read_tensor` and `write_tensor` then stream the result,
    and check it as they do any tensor.

    GGUF's blocks, and F4 and F6 values, lie together along the last axis, and a verb that would part them is refused. A
    slice of a transpose, a cast or a join reads only its own part. Scratch space is used for what no strides can
    express, such as a transpose of a reshaped transpose, and for strided views of compressed or remote data.
    """

    name: str
    # None where the values are stored in blocks, or packed in a way that we don't interpret.
    dtype: DType | None
    shape: tuple[int, ...]
    # In elements, as stored.
    strides: tuple[int, ...]
    values: Values = field(repr=False)
    # How the source stores it. The values that we give are always dense.
    layout: str = DENSE
    attributes: Mapping[str, Any] = field(default_factory=lambda: NO_ATTRIBUTES)
    # An earlier name for the same view.
    tied_to: str | None = None
    # Where this is set, `values` gives the blocks as they are stored, so the tensor can be copied without decoding it.
    block_type: BlockType | None = field(default=None, repr=False)
    # The source's tensors that a transform made this one from. It is empty for a tensor of the source itself.
    origins: tuple["Tensor", ...] = field(default=(), repr=False)
    # For values that a transform computed in F32: the type to write them in, unless the user asks for another.
    rounds_to: DType | None = field(default=None, repr=False)
    marks: Marks = field(default=Marks(), repr=False)

    @classmethod
    def contiguous(cls, name: str, dtype: DType, shape: tuple[int, ...], storage: Storage) -> "Tensor":
        """A row-major, little-endian tensor that fills its storage."""
        ensure_size(storage, dtype, prod(shape))
        return cls(name, dtype, shape, dense_strides(shape), Whole(storage), DENSE, NO_ATTRIBUTES)

    @classmethod
    def of_bytes(cls, name: str, storage: Storage) -> "Tensor":
        return cls.contiguous(name, DType.U8, (storage.size,), storage)

    @property
    def size(self) -> int:
        """The number of elements."""
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the dense values. For blocks or a packed layout, it is the size of what is stored."""
        # This is `dtype.nbytes` without the cost of a call, since it is asked for several times for each tensor.
        return self.values.size if self.dtype is None else -(-prod(self.shape) * self.dtype.bits // 8)

    @property
    def owner(self) -> str:
        """The name under which its values are written: the one that it is tied to, or else its own."""
        return self.name if self.tied_to is None else self.tied_to

    @property
    def role(self) -> Role | None:
        return self.marks.role

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: Index | tuple[Index, ...]) -> "Tensor":
        """Index by whole numbers, slices, `...` and None. In place of a list or a mask, concatenate slices."""
        with located(tensor=self.name):
            return self._taking(indexing.indexed(self.shape, key))

    def __iter__(self) -> Iterator["Tensor"]:
        if not self.shape:
            raise OptionError("it has no axis to iterate over", tensor=self.name)
        return (self[number] for number in range(self.shape[0]))

    def reshape(self, *shape: SupportsIndex | Sequence[SupportsIndex]) -> "Tensor":
        """The same elements in row-major order, in another shape. One size may be -1."""
        with located(tensor=self.name):
            counts = indexing.reshaped(self.shape, listed_numbers(shape))
            if self.block_type:
                in_items(self, counts)
            return computed(self, self.values, stored_type(self), shape=counts, rounds_to=self.rounds_to)

    def transpose(self, *axes: SupportsIndex | Sequence[SupportsIndex] | None) -> "Tensor":
        """The axes in the given order, or else reversed."""
        is_reversal = not axes or (len(axes) == 1 and axes[0] is None)
        with located(tensor=self.name):
            return self._taking(
                indexing.transposed(self.shape, range(self.ndim)[::-1] if is_reversal else listed_numbers(axes))
            )

    @property
    def T(self) -> "Tensor":
        return self.transpose()

    def swapaxes(self, axis1: SupportsIndex, axis2: SupportsIndex) -> "Tensor":
        with located(tensor=self.name):
            first, second = axis_number(axis1, self.ndim), axis_number(axis2, self.ndim)
        return self.transpose([{first: second, second: first}.get(axis, axis) for axis in range(self.ndim)])

    def astype(self, dtype: Any) -> "Tensor":
        """Cast floats, or decode GGUF's blocks, to a float type. Each value is rounded once.

        Overflow is found when the values are read, and is refused unless the writer's `on_overflow` or the converter
        says otherwise. The caller has chosen the type, so only a tensor that has it already keeps its `rounds_to`.
        """
        with located(tensor=self.name):
            numbers = as_numbers(self)
            source, target = readable_dtype(numbers), DType(dtype)
            if source is target:
                return numbers
            if source not in CASTABLE or target not in CASTABLE:
                raise UnsupportedError(
                    f"only floats can be cast as they stream, and not {source} to {target}",
                    "Cast the array that `read_tensor` gives.",
                )
            return computed(self, cast(numbers.values, source, target, DTypeConverter()), target)

    def _taking(self, elements: indexing.Strided) -> "Tensor":
        from weightcast.formats.ops.layout.reindex import reindex

        shape, strides, offset = elements
        kind = stored_type(self)
        counts, item_size = in_items(self, shape)
        if (together := _values_per_item(kind)) > 1 and 0 not in shape:
            steps = [stride for count, stride in zip(shape[:-1], strides, strict=False) if count > 1]
            if strides[-1] != 1 or any(each % together for each in (offset, *steps)):
                raise _packed_together(self)
            strides, offset = (*(stride // together for stride in strides[:-1]), 1), offset // together
        values = reindex(self.values, item_size, counts, strides, offset)
        return computed(self, values, kind, shape=shape, rounds_to=self.rounds_to)


def stored_type(tensor: Tensor) -> DType | BlockType:
    """The dtype or block type of a tensor whose bytes can be had. Any other tensor is refused."""
    return tensor.block_type if tensor.block_type and not unreadable(tensor) else readable_dtype(tensor)


def in_items(tensor: Tensor, shape: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
    """A shape of this tensor's values, as one of the items that hold them in whole bytes, and the size of an item."""
    kind = tensor.block_type or tensor.dtype or stored_type(tensor)
    together = _values_per_item(kind)
    item_size = kind.nbytes if isinstance(kind, BlockType) else kind.nbytes(together)
    if together == 1:
        return shape, item_size
    if not shape or shape[-1] % together:
        raise _packed_together(tensor)
    return (*shape[:-1], shape[-1] // together), item_size


def _values_per_item(kind: DType | BlockType) -> int:
    return kind.values if isinstance(kind, BlockType) else 8 // gcd(8, kind.bits)


def _packed_together(tensor: Tensor) -> UnsupportedError:
    kind = stored_type(tensor)
    return UnsupportedError(
        f"its {kind} values are stored {_values_per_item(kind)} together along the last axis, and this would part them",
        "Work on the other axes, or on the array that `read_tensor` gives.",
        tensor=tensor.name,
    )


def block_name(tensor: Tensor) -> str | None:
    """The name of its block type, as reports give it."""
    return tensor.block_type.name if tensor.block_type else None


def origin_of(tensor: Tensor) -> Tensor:
    """The source's tensor that patterns, reports and errors know this one by."""
    return tensor.origins[0] if tensor.origins else tensor


def origins_of(tensor: Tensor) -> tuple[Tensor, ...]:
    """All of the source's tensors that this one is made from. Only a join has several."""
    return tensor.origins or (tensor,)


def listed_as(tensor: Tensor, name: str, tied_to: str | None = None) -> Tensor:
    """The same tensor under the name that the source has for it. A transform uses `renamed` instead."""
    if name == tensor.name and tied_to == tensor.tied_to:
        return tensor
    return _copy(tensor, name, tied_to, tensor.origins, tensor.marks)


def renamed(tensor: Tensor, name: str) -> Tensor:
    """The same tensor under a new name, which remembers where it came from."""
    return tensor if name == tensor.name else _copy(tensor, name, None, origins_of(tensor), tensor.marks)


def with_role(tensor: Tensor, role: Role) -> Tensor:
    return marked(tensor, role=role)


def marked(tensor: Tensor, **marks: Any) -> Tensor:
    """The same tensor, with these fields of its `Marks` set."""
    return with_marks(tensor, tensor.marks._replace(**marks))


def with_marks(tensor: Tensor, marks: Marks) -> Tensor:
    return _copy(tensor, tensor.name, tensor.tied_to, tensor.origins, marks)


def _copy(tensor: Tensor, name: str, tied_to: str | None, origins: tuple[Tensor, ...], marks: Marks) -> Tensor:
    # `dataclasses.replace` takes three times as long, and a model may have a million tensors.
    described = tensor.dtype, tensor.shape, tensor.strides, tensor.values, tensor.layout, tensor.attributes
    return Tensor(name, *described, tied_to, tensor.block_type, origins, tensor.rounds_to, marks)


def computed(
    tensor: Tensor,
    values: Values,
    kind: DType | BlockType,
    *,
    shape: tuple[int, ...] | None = None,
    rounds_to: DType | None = None,
    suffix: str = "",
    marks: Marks | None = None,
) -> Tensor:
    """A tensor with values that a transform has made from this one, whose origins it has.

    It also has its name, followed by any `suffix`, and its marks unless others are given.
    """
    shape = tensor.shape if shape is None else shape
    dtype, block_type = (None, kind) if isinstance(kind, BlockType) else (kind, None)
    described = tensor.name + suffix, dtype, shape, dense_strides(shape), values, DENSE, tensor.attributes
    return Tensor(*described, None, block_type, origins_of(tensor), rounds_to, marks or tensor.marks)


def unreadable(tensor: Tensor) -> Error | None:
    """Why a tensor's bytes can't be had, if they can't."""
    refusal = tensor.values.refusal()
    if refusal is None and tensor.dtype is None and tensor.block_type is None:
        return UnsupportedError("its values have no known type")
    return refusal


def readable_dtype(tensor: Tensor) -> DType:
    """The dtype of a tensor whose values can be had as numbers. Any other tensor is refused."""
    refusal = unreadable(tensor)
    if refusal is None and tensor.dtype is not None:
        return tensor.dtype
    in_blocks = UnsupportedError(
        f"its values are stored in {tensor.block_type} blocks", "Convert it with --dequantize."
    )
    raise (refusal or in_blocks).at(tensor=tensor.name)


def is_decodable(tensor: Tensor) -> bool:
    return tensor.block_type in DECODABLE and tensor.values.refusal() is None


def as_numbers(tensor: Tensor, *, saturate: bool = False, checks_scales: bool = False) -> Tensor:
    """A tensor of blocks as F32, and any other as it is."""
    if tensor.block_type is None:
        return tensor
    if not is_decodable(tensor):
        refusal = unreadable(tensor) or UnsupportedError(
            f"its values are stored in {tensor.block_type} blocks, which weightcast can copy but not decode",
            "Use another quantization of the model, or leave the tensor out with --exclude. The types that can be "
            f"decoded are {', '.join(sorted(map(str, DECODABLE)))}.",
        )
        raise refusal.at(tensor=origin_of(tensor).name)
    from weightcast.formats.ops.quantization.gguf_blocks import decoded

    values = decoded(tensor.values, tensor.block_type, saturate=saturate, checks_scales=checks_scales)
    return computed(tensor, values, DType.F32)


def item_bytes(tensor: Tensor) -> int:
    """The size of one element or block of a tensor whose bytes can be had. Any other tensor is refused."""
    kind = tensor.dtype if tensor.dtype and not tensor.values.refusal() else stored_type(tensor)
    return kind.nbytes if isinstance(kind, BlockType) else kind.itemsize


def ensure_size(storage: Storage, dtype: DType, count: int) -> None:
    if storage.size != dtype.nbytes(count):
        raise DamagedError(f"{count:,} {dtype} values need {dtype.nbytes(count):,} bytes, but it has {storage.size:,}")


def checked_counts(value: object, subject: str) -> tuple[int, ...]:
    """Check a shape or strides from a file, which may hold anything in their place."""
    if not isinstance(value, _SEQUENCES):
        raise DamagedError(f"its {subject} must be a list of numbers")
    if len(value) > limits.RANK.most:
        raise limits.RANK.exceeded(len(value))
    for count in value:
        if type(count) is not int or not 0 <= count <= _LARGEST_COUNT:
            raise DamagedError(f"its {subject} must be whole numbers that are not negative and fit 63 bits")
    return tuple(value)


def checked_shape(value: object) -> tuple[int, ...]:
    shape = checked_counts(value, "shape")
    if (prod(shape) or prod(count for count in shape if count)) > _MOST_ELEMENTS:
        raise DamagedError("its shape has more elements than any file can hold")
    return shape
