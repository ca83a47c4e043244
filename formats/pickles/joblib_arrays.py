"""joblib pickles a description of each array, and writes the array's data right after it, between two operations."""

from collections.abc import Callable
from math import prod

from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.core.tensor import checked_shape
from weightcast.formats.io.byte_source import ByteSource
from weightcast.formats.pytorch.arrays import array_call, dtype_of_array
from weightcast.formats.pytorch.unpickler import Call, Dict, Pickle, Span

# scikit-learn once had a copy of joblib, so these are only the ends of the names.
_WRAPPER = "joblib.numpy_pickle.NumpyArrayWrapper"
_OLD_WRAPPERS = ("joblib.numpy_pickle.NDArrayWrapper", "joblib.numpy_pickle.ZNDArrayWrapper")
_HOLDS_OBJECTS_FLAG = 1


def is_wrapper(call: Call) -> bool:
    return call.name.endswith((_WRAPPER, *_OLD_WRAPPERS))


def read_array(
    wrapper: Call, source: ByteSource, offset: int, read_pickle: Callable[[int], Pickle]
) -> tuple[object, int]:
    """The array whose data begins at `offset`, and where the pickle goes on."""
    if wrapper.name.endswith(_OLD_WRAPPERS):
        raise UnsupportedError(
            "this is a file of joblib before 0.10, which keeps each array in a file of its own",
            "The `.npy` files beside it hold the arrays, and weightcast converts each of those.",
        )
    fields = wrapper.state.by_text() if isinstance(wrapper.state, Dict) else {}
    dtype, shape = fields.get("dtype"), checked_shape(fields.get("shape"))
    item_size = _item_size(dtype)
    if item_size is None:
        pickle = read_pickle(offset)
        return pickle.root, pickle.end
    if fields.get("numpy_array_alignment_bytes") is not None:
        offset += 1 + source.read(offset, 1)[0]
    size = prod(shape) * item_size
    source.require(offset, size)
    return array_call(Span(source, offset, size), dtype, shape, fields.get("order")), offset + size


def _item_size(dtype: object) -> int | None:
    """None for an array of Python objects, which is written as a pickle of its own."""
    if known := dtype_of_array(dtype):
        return known.itemsize
    match dtype:
        case Call(arguments=(str(code), *_), state=(_, _, _, _, _, int(size), _, int(flags), *_)):
            if flags & _HOLDS_OBJECTS_FLAG:
                return None
            # The state has a size only where the code, such as `f16` or `M8`, leaves it open.
            if size >= 0:
                return size
            if code[1:] in ("8", "12", "16", "24", "32"):
                return int(code[1:])
    raise DamagedError("one of its joblib arrays has a type of unknown size")
