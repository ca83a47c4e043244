"""A torch tensor as a descriptor, whose values are fetched only when the pipeline comes to them, and torch's memory.

Nothing goes through numpy, which lacks most of the types.
"""

import ctypes
import mmap
import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import torch

from weightcast.formats.common.errors import Error, OptionError, UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.tensor import DENSE, Layout, Tensor
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.byte_source import MemorySource
from weightcast.formats.io.strides import dense_strides
from weightcast.formats.pytorch.type_names import DTYPE_NAMES
from weightcast.formats.streaming.cursor import Cursor
from weightcast.formats.streaming.read_pass import ReadPass
from weightcast.formats.streaming.storage import Storage
from weightcast.formats.streaming.values import Unreadable, Values
from weightcast.formats.streaming.view import strided_view

# An older torch lacks some of these.
TORCH_DTYPES: dict[DType | None, torch.dtype] = {
    dtype: found for dtype, name in DTYPE_NAMES.items() if (found := getattr(torch, name.removeprefix("torch."), None))
}

_LEAST_TO_POPULATE = 64 << 10
_MADV_POPULATE_WRITE = 23
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
_LEAVE_OUT = "or leave it out with `exclude`."
_FLATTEN = "Give each tensor a name of its own, such as 'state.0.exp_avg', in one flat dict"
# These devices have streams, and the pipeline's threads don't use the caller's.
_WITH_STREAMS = ("cuda", "xpu")


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The whole storage of a tensor on the CPU, which this view keeps alive.

    `tensor.numpy()` would forbid ever resizing that storage, and FSDP, for one, does resize it.
    """
    storage = tensor.untyped_storage()
    if not storage.nbytes():
        return memoryview(bytearray())
    array = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    vars(array)["storage"] = storage
    return memoryview(array).cast("B")


def with_pages(memory: memoryview) -> memoryview:
    """Have the system back new memory in one call. A fault for each page would take longer than reading the file.

    Huge pages would be quicker still on real hardware, but several times slower in a virtual machine that hands its
    free memory back to the host.
    """
    if len(memory) >= _LEAST_TO_POPULATE and sys.platform == "linux":
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        before = address % mmap.PAGESIZE
        # If the system declines, the pages come as they are touched.
        _madvise(address - before, before + len(memory), _MADV_POPULATE_WRITE)
    return memory


@dataclass(frozen=True, slots=True, eq=False)
class TorchValues(Values):
    """The leaf behind a tensor that a program has passed. It equals only itself.

    A plain tensor on the CPU is read where it lies. Any other is copied when its turn comes, and that copy is dropped
    with its cursor.
    """

    tensor: torch.Tensor
    item_bytes: int

    @property
    def size(self) -> int:
        return int(self.tensor.numel()) * self.item_bytes

    @property
    def grain(self) -> int:
        return self.item_bytes

    def _make_cursor(self, read_pass: ReadPass, in_order: bool, cut: int) -> Cursor:
        plain = self.tensor.detach().cpu()
        if plain.is_quantized:
            plain = plain.dequantize()
        elif plain.layout != torch.strided:
            plain = plain.to_dense()
        plain = plain.resolve_conj().resolve_neg()
        memory = MemorySource(bytes_of(plain), "")
        start = int(plain.storage_offset()) * self.item_bytes
        shape, strides = tuple(plain.shape), plain.stride()
        view = strided_view(Storage(memory, 0, memory.size), self.item_bytes, shape, strides, start, memory.size)
        return view.open(read_pass, in_order, cut)


def describe_all(state_dict: Mapping[str, object]) -> list[Tensor]:
    """What can't be saved is refused only if it is selected, so `exclude` can leave it out."""
    shared: dict[Hashable, TorchValues] = {}
    described = []
    for name, value in state_dict.items():
        if not isinstance(name, str):
            raise OptionError(f"a tensor's name must be text, and {quoted(name)} is not", _FLATTEN + ".")
        if refusal := _refusal(value):
            described.append(Tensor(name, None, (), (), Unreadable(refusal)))
        else:
            described.append(_describe(name, value, shared))
    for device in {each.tensor.device for each in shared.values() if each.tensor.device.type in _WITH_STREAMS}:
        getattr(torch, device.type).synchronize(device)
    return described


def _describe(name: str, tensor: torch.Tensor, shared: dict[Hashable, TorchValues]) -> Tensor:
    dtype = DType.F32 if tensor.is_quantized else _DTYPES[tensor.dtype]
    assert dtype is not None
    shape, layout = tuple(tensor.shape), DENSE
    if dtype is DType.F4:
        # torch counts pairs of F4 values.
        shape = (*shape[:-1], 2 * shape[-1]) if shape else (2,)
    if tensor.is_quantized:
        layout = Layout(str(tensor.dtype).removeprefix("torch."), "Dequantized")
    elif tensor.layout != torch.strided:
        layout = Layout(str(tensor.layout).removeprefix("torch.").lstrip("_"), "Densified")
    values = shared.setdefault(_identity(tensor), TorchValues(tensor, dtype.itemsize))
    return Tensor(name, dtype, shape, dense_strides(shape), values, layout)


def _identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same view of the same memory. `state_dict` makes a new object for each name."""
    if tensor.is_quantized or tensor.layout != torch.strided or not (address := _address(tensor)):
        return id(tensor)
    return tensor.device, address, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


def _address(tensor: torch.Tensor) -> int:
    try:
        return int(tensor.data_ptr())
    except RuntimeError:
        # A device that computes lazily has no addresses.
        return 0


def _refusal(value: object) -> Error | None:
    kind = type(value).__name__
    if isinstance(value, Mapping):
        return UnsupportedError(f"it is a nested {kind}, and not a tensor", f"{_FLATTEN}, {_LEAVE_OUT}")
    if not isinstance(value, torch.Tensor):
        remedy = f"Make a number or an array a tensor with `torch.as_tensor`, {_LEAVE_OUT}"
        return UnsupportedError(f"its type is {kind}, and not a tensor", remedy)
    if torch.nn.parameter.is_lazy(value):
        return UnsupportedError("it is not initialised yet", f"Run the model once, {_LEAVE_OUT}")
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or hasattr(value, "local_shards"):
        return UnsupportedError(
            f"it is a {kind}, whose values are not simply what its memory holds",
            f"Make it a plain tensor, as `full_tensor()` does for a DTensor, {_LEAVE_OUT}",
        )
    if value.is_meta:
        return UnsupportedError("it is on the meta device, and has no values", f"Load its weights, {_LEAVE_OUT}")
    if value.is_nested:
        return UnsupportedError("it is a nested tensor, with no one shape", f"Save each of its parts, {_LEAVE_OUT}")
    if value.is_quantized:
        return None
    if value.dtype not in _DTYPES:
        return UnsupportedError(f"no format has {value.dtype}", f"Save its bits with `view(torch.uint8)`, {_LEAVE_OUT}")
    if value.layout == torch.strided and value.is_cpu and value.numel() and _outruns_its_memory(value):
        return UnsupportedError("its memory has been freed, as FSDP does", f"Gather the weights first, {_LEAVE_OUT}")
    return None


def _outruns_its_memory(tensor: torch.Tensor) -> bool:
    last = tensor.storage_offset() + sum(
        (count - 1) * stride for count, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return bool((last + 1) * tensor.element_size() > tensor.untyped_storage().nbytes())
