"""State dicts of torch tensors, to and from any format. Only this package imports torch, and nothing imports it."""

import threading
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from weightcast.api.loading import load
from weightcast.api.saving import PendingConversion
from weightcast.common.arguments import (
    CompressionName,
    DestinationLike,
    DTypeName,
    FormatName,
    Numbers,
    OverflowPolicy,
    PathLike,
    Paths,
    Patterns,
    Rules,
    SchemeName,
    SourceLike,
    TiePolicy,
)
from weightcast.engine.consumers import Filling
from weightcast.engine.pipeline import Progress
from weightcast.execution.report import ConversionReport
from weightcast.formats.common.errors import OptionError, OutOfMemoryError, UnsupportedError
from weightcast.formats.common.wording import byte_size, printable, quoted
from weightcast.formats.core.reader import Index
from weightcast.formats.core.tensor import Tensor, origin_of
from weightcast.formats.dtypes.dtype import DType
from weightcast.models.open import GIVEN_FORMAT, GivenSource
from weightcast.torch.values import TORCH_DTYPES, bytes_of, describe_all, with_pages

__all__ = ["load_file", "save_file"]


def load_file(
    source: SourceLike,
    *,
    device: str | int | torch.device = "cpu",
    dtype: DTypeName | torch.dtype | None = None,
    keep: Patterns = None,
    cast: Rules | Mapping[str, DTypeName | torch.dtype] = None,
    on_overflow: OverflowPolicy = "error",
    dequantize: bool = False,
    average: Paths = None,
    average_weights: Numbers = None,
    adapter: Paths = None,
    adapter_scale: Numbers = None,
    key: str | None = None,
    all: bool = False,
    ema: bool = False,
    variant: str | None = None,
    base: Paths = None,
    include: Patterns = None,
    exclude: Patterns = None,
    allow_partial: bool = False,
    strip_prefix: Patterns = None,
    rename: Rules = None,
    ignore_sums: bool = False,
    strict: bool = False,
    allow: Patterns = None,
    threads: int | None = None,
    chunk_bytes: int | str | None = None,
    scratch_dir: PathLike | None = None,
    progress: Progress | None = None,
    cancel: threading.Event | None = None,
) -> dict[str, torch.Tensor]:
    """Load a checkpoint, a model folder or a file object as a flat state dict. No code from the file is run.

    The tensors are contiguous and writable, and tied names share their memory. Checksums are checked as they are
    for a conversion. Each tensor moves to `device` as soon as it has been read.

    The other keywords are as for `weightcast.convert`. Since there is no report, its warnings are sent to Python's
    `warnings` module, or with `strict` are refused.

    It needs only the memory of its result, since a cast happens on the way in. SHA-256 sums are checked before it
    returns. Views of one storage that are not ties become separate tensors. A name that `tied="first"` left out stays
    out, unless the tensor that stands for it is not selected. Numbers, text and objects are left out.

    Sparse tensors come dense, torch's quantized tensors and GGUF's blocks as F32, and torch's `bits` and sub-byte types
    as unsigned integers. F4 is `float4_e2m1fn_x2` with at least one axis, and F6 is refused.
    """
    keywords = locals()
    target = _usable(device)
    loaded: dict[str, torch.Tensor] = {}

    def make_room(owners: Mapping[str, Tensor]) -> Filling:
        loaded.update({name: _allocated(tensor) for name, tensor in owners.items()})
        memory = {name: bytes_of(tensor) for name, tensor in loaded.items()}

        def room(tensor: Tensor, start: int, length: int) -> memoryview:
            return with_pages(memory[tensor.name][start : start + length])

        def move(tensor: Tensor) -> None:
            loaded[tensor.name] = loaded[tensor.name].to(target)
            del memory[tensor.name]

        return Filling(room, None if target.type == "cpu" else move)

    tensors, texts = load(source, keywords, make_room)
    for text in texts:
        warnings.warn(printable(text), stacklevel=2)
    return {
        name: loaded[name] if each.tied_to is None else loaded[each.owner].detach() for name, each in tensors.items()
    }


def _usable(device: str | int | torch.device) -> torch.device:
    """The device with its index. A worker's thread would not know which one is the caller's current device."""
    try:
        return torch.empty(0, device=device).device
    # torch's class for this error depends on the device.
    except Exception as error:
        raise OptionError(f"the device {quoted(str(device))} can't be used: {error}") from error


def _allocated(tensor: Tensor) -> torch.Tensor:
    shape, name = tensor.shape, origin_of(tensor).name
    remedy = "Leave it out with `exclude`. `weightcast.open` can give its bytes."
    if (dtype := TORCH_DTYPES.get(tensor.dtype)) is None:
        raise UnsupportedError(f"torch {torch.__version__} has no {tensor.dtype} dtype", remedy, tensor=name)
    if tensor.dtype is DType.F4:
        if not shape or shape[-1] % 2:
            raise UnsupportedError("torch holds F4 values only in pairs along the last axis", remedy, tensor=name)
        shape = (*shape[:-1], shape[-1] // 2)
    try:
        return torch.empty(shape, dtype=dtype, device="cpu")
    except RuntimeError as error:
        remedy = "Load a part with `include`, or a narrower `dtype`."
        raise OutOfMemoryError(f"there is no room for its {byte_size(tensor.nbytes)}", remedy, tensor=name) from error


def save_file(
    state_dict: Mapping[str, torch.Tensor],
    destination: DestinationLike,
    *,
    dtype: DTypeName | torch.dtype | None = None,
    keep: Patterns = None,
    cast: Rules | Mapping[str, DTypeName | torch.dtype] = None,
    on_overflow: OverflowPolicy = "error",
    dequantize: bool = False,
    quantize: SchemeName | None = None,
    group_size: int | None = None,
    imatrix: PathLike | None = None,
    tune: bool = False,
    fit: int | str | None = None,
    runtime: str | None = None,
    key: str | None = None,
    all: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
    allow_partial: bool = False,
    strip_prefix: Patterns = None,
    rename: Rules = None,
    to: FormatName | None = None,
    compress: CompressionName | None = None,
    level: int | None = None,
    delta_from: PathLike | Mapping[str, torch.Tensor] | None = None,
    base: Paths = None,
    tied: TiePolicy = "copy",
    max_shard_size: int | str | None = None,
    save_variant: str | None = None,
    files_from: PathLike | None = None,
    exclude_files: Patterns = None,
    include_files: Patterns = None,
    text_only: bool = False,
    metadata: Mapping[str, Any] | None = None,
    checksums: bool = False,
    ignore_sums: bool = False,
    overwrite: bool = False,
    verify: bool = False,
    strict: bool = False,
    allow: Patterns = None,
    fsync: bool = True,
    threads: int | None = None,
    chunk_bytes: int | str | None = None,
    scratch_dir: PathLike | None = None,
    progress: Progress | None = None,
    cancel: threading.Event | None = None,
) -> ConversionReport:
    """Write a state dict as a file, a model folder or to a file object, and report what was done.

    Tensors may be Parameters, views of any strides, tied, or on another device, from which they are fetched one at a
    time. Sparse and quantized tensors are written dense. None of them may change until this returns.

    `destination` is as for `weightcast.create`, and the keywords are as for `weightcast.convert`. `delta_from` may also
    be a copy of the earlier state dict, which spares reading the base back. The destination must then be new.

    The tensors need no scratch file. One view under several names is a tie. These are refused unless `exclude` leaves
    them out: meta, uninitialised and nested tensors, DTensors and other wrappers, `bits` and sub-byte types, nested
    dicts and any other value. `checksums` first checks the files that this program has read, as in `create`.
    """
    keywords = dict(locals())
    if not isinstance(state_dict, Mapping):
        raise OptionError(
            f"a mapping of names to tensors is needed, and this is a {type(state_dict).__name__}",
            "Pass `model.state_dict()` first, and then the destination.",
        )
    if isinstance(delta_from, Mapping):
        _ensure_copied(delta_from, state_dict)
        keywords["delta_from"] = GivenSource(Index(GIVEN_FORMAT, describe_all(delta_from)))
    return PendingConversion(destination, keywords).run(describe_all(state_dict))


def _ensure_copied(earlier: Mapping[str, torch.Tensor], state_dict: Mapping[str, torch.Tensor]) -> None:
    """`state_dict()` gives the model's own memory, so an earlier result has changed along with the model."""
    pairs = [(earlier[name], state_dict[name]) for name in earlier.keys() & state_dict.keys()]
    dense = [pair for pair in pairs if all(getattr(each, "layout", None) is torch.strided for each in pair)]
    if dense and all(one.data_ptr() == other.data_ptr() for one, other in dense):
        raise OptionError(
            "`delta_from` shares its memory with the state dict, so it does not hold the earlier values",
            "Clone each tensor before the training step, or pass the path of the earlier checkpoint.",
        )
