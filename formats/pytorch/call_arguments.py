"""The arguments of the calls by which torch rebuilds a tensor. They come from a file, so they may be anything."""

from typing import Any, Protocol

from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.tensor import Tensor, checked_shape
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.pytorch.type_names import DTYPES, RAW_BITS
from weightcast.formats.pytorch.unpickler import Call, Name


class Rebuilding(Protocol):
    """Turns the arguments that are themselves tensors into descriptors."""

    def tensor(self, node: object, name: str = "") -> Tensor: ...

    def view(self, name: str, arguments: tuple[Any, ...]) -> Tensor: ...


def size_of(node: object) -> tuple[int, ...]:
    return checked_shape(plain_tuple(node))


def dtype_of(node: object) -> DType:
    text = node.text if isinstance(node, Name) else ""
    dtype = DTYPES.get(text) or RAW_BITS.get(text)
    if dtype is None:
        raise UnsupportedError(f"its dtype {quoted(text or node)} is unknown", "A newer weightcast may know it.")
    return dtype


def plain_tuple(node: object) -> object:
    return node.arguments[0] if isinstance(node, Call) and node.name == "torch.Size" and node.arguments else node
