"""Writes the pickle of a state dict, with only the protocol-2 operations that `weights_only=True` admits."""

import struct
from collections.abc import Iterable

from weightcast.formats.core.tensor import Tensor, readable_dtype
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.strides import dense_strides
from weightcast.formats.pytorch.type_names import DTYPE_NAMES, STORAGE_CLASSES, UNTYPED_STORAGE

_START, _STOP = b"\x80\x02", b"."
_MARK, _TUPLE, _EMPTY_TUPLE, _EMPTY_DICT, _SET_ITEM = b"(", b"t", b")", b"}", b"s"
_REDUCE, _PERSISTENT_ID, _FALSE = b"R", b"Q", b"\x89"


def state_dict_pickle(entries: Iterable[tuple[Tensor, str]]) -> bytes:
    """Each tensor comes with the key of its storage."""
    pickler = _Pickler()
    items = [_text(tensor.name) + pickler.tensor(tensor, key) + _SET_ITEM for tensor, key in entries]
    return b"".join((_START, _EMPTY_DICT, *items, _STOP))


def most_memory_to_read(tensors: int, name_characters: int, axes: int) -> int:
    """A bound on what `pickle_budget` charges for the pickle of this many tensors. The constant covers the globals."""
    return 16_000 + 1300 * tensors + 8 * name_characters + 120 * axes


class _Pickler:
    def __init__(self) -> None:
        self._memo: dict[str, int] = {}

    def tensor(self, tensor: Tensor, key: str) -> bytes:
        dtype = readable_dtype(tensor)
        # torch counts pairs of F4 values.
        shape = (*tensor.shape[:-1], tensor.shape[-1] // 2) if dtype is DType.F4 else tensor.shape
        is_typed = dtype in STORAGE_CLASSES
        function = self._name(f"torch._utils._rebuild_tensor_v{2 if is_typed else 3}")
        storage = _tuple(
            _text("storage"),
            self._name(f"torch.{STORAGE_CLASSES[dtype]}" if is_typed else UNTYPED_STORAGE),
            _text(key),
            _text("cpu"),
            _integer(tensor.size if is_typed else tensor.nbytes),
        )
        arguments = _tuple(
            storage + _PERSISTENT_ID,
            _integer(0),
            _tuple(*map(_integer, shape)),
            _tuple(*map(_integer, dense_strides(shape))),
            _FALSE,
            self._name("collections.OrderedDict") + _EMPTY_TUPLE + _REDUCE,
            b"" if is_typed else self._name(DTYPE_NAMES[dtype]),
        )
        return function + arguments + _REDUCE

    def _name(self, name: str) -> bytes:
        """GLOBAL and BINPUT the first time, BINGET after that."""
        if name in self._memo:
            return b"h" + bytes([self._memo[name]])
        self._memo[name] = len(self._memo)
        module, _, attribute = name.rpartition(".")
        return f"c{module}\n{attribute}\nq".encode() + bytes([self._memo[name]])


def _tuple(*items: bytes) -> bytes:
    return b"".join((_MARK, *items, _TUPLE))


def _text(text: str) -> bytes:
    data = text.encode()
    return b"X" + struct.pack("<I", len(data)) + data


def _integer(number: int) -> bytes:
    return b"J" + struct.pack("<i", number) if number < 1 << 31 else b"\x8a\x08" + struct.pack("<q", number)
