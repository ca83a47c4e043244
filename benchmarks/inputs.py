"""Makes one input of the benchmarks: `inputs.py NAME PATH`. Values are seeded, and spread like trained weights."""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

LAYER = (4096, 2048)
# 46 of these are 1.54 GB as F32.
LAYERS = 46


def weights(*shape: int) -> torch.Tensor:
    return torch.randn(shape) * 0.02


def layers(count: int, dtype: torch.dtype = torch.float32) -> dict[str, torch.Tensor]:
    return {f"layers.{number}.weight": weights(*LAYER).to(dtype) for number in range(count)}


def ten_times(path: Path) -> None:
    """Each storage is a new object over the same memory, so this needs no 15 GB of it."""
    arrays = [tensor.numpy() for tensor in layers(LAYERS).values()]
    torch.save({f"layers.{number}.weight": torch.from_numpy(array) for number, array in enumerate(arrays * 10)}, path)


def block_fp8(path: Path) -> None:
    tensors = {}
    for name, weight in layers(2 * LAYERS, torch.bfloat16).items():
        blocks = weight.float().view(LAYER[0] // 128, 128, LAYER[1] // 128, 128)
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        tensors[name] = (blocks / scales).view(LAYER).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    torch.save(tensors, path)


def distilgpt2(path: Path) -> None:
    from transformers import AutoModel

    save_file(AutoModel.from_pretrained("distilbert/distilgpt2", dtype=torch.bfloat16).state_dict(), path)


def from_f32(path: Path, dtype: torch.dtype) -> None:
    save_file(
        {name: tensor.to(dtype) for name, tensor in torch.load(path.with_name("f32.pt"), mmap=True).items()}, path
    )


def as_ztensor(path: Path) -> None:
    import ztensor

    ztensor.convert(str(path.with_name("f32.pt")), str(path))


MAKERS = {
    "f32.pt": lambda path: torch.save(layers(LAYERS), path),
    "bf16.pt": lambda path: torch.save(layers(2 * LAYERS, torch.bfloat16), path),
    "f16.pt": lambda path: torch.save(layers(2 * LAYERS, torch.float16), path),
    "block-fp8.pt": block_fp8,
    "transposed.pt": lambda path: torch.save({name: each.T for name, each in layers(LAYERS).items()}, path),
    "one-transposed.pt": lambda path: torch.save({"weight": weights(20_000, 20_000).T}, path),
    "one-tensor.pt": lambda path: torch.save({"weight": weights(20_000, 20_000)}, path),
    "5000.pt": lambda path: torch.save({f"experts.{n}.weight": weights(50, 50) for n in range(5_000)}, path),
    "50000.pt": lambda path: torch.save({f"experts.{n}.weight": weights(50, 50) for n in range(50_000)}, path),
    "15gb.pt": ten_times,
    "f32.safetensors": lambda path: from_f32(path, torch.float32),
    "f32-as-bf16.safetensors": lambda path: from_f32(path, torch.bfloat16),
    "f32.zt": as_ztensor,
    "distilgpt2.safetensors": distilgpt2,
}

if __name__ == "__main__":
    torch.manual_seed(0)
    MAKERS[sys.argv[1]](Path(sys.argv[2]))
