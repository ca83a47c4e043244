"""torch's tensors in the form of `described`."""

import torch

from support import LABELS

_LABELS = {dtype.name: label for dtype, label in LABELS.items()}
TORCH_TYPES = {label: getattr(torch, name) for name, label in _LABELS.items()}


def torch_described(tensors):
    found = {}
    for name, tensor in tensors.items():
        dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        flat = dense.resolve_conj().resolve_neg().reshape(-1).clone(memory_format=torch.contiguous_format)
        data = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
        found[name] = (_LABELS[str(dense.dtype).removeprefix("torch.")], tuple(dense.shape), data)
    return found


def bf16(tensors):
    return {name: each.to(torch.bfloat16) if each.is_floating_point() else each for name, each in tensors.items()}
