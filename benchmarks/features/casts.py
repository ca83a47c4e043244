"""Casts and plain conversions of large checkpoints, and start-up."""

import os
import subprocess
from pathlib import Path

from case import Case, Target, ours

LAYER = (4096, 2048)
# 46 of these are 1.54 GB as F32.
LAYERS = 46


def weights(*shape: int):
    """Values that are spread like trained weights."""
    import torch

    return torch.randn(shape) * 0.02


def layers(count: int, dtype: str = "float32") -> dict:
    import torch

    return {f"layers.{number}.weight": weights(*LAYER).to(getattr(torch, dtype)) for number in range(count)}


def save(tensors: dict, path: Path) -> None:
    import torch

    torch.save(tensors, path)


def ten_times(path: Path) -> None:
    """Each storage is a new object over the same memory, so this needs no 15 GB of it."""
    import torch

    arrays = [tensor.numpy() for tensor in layers(LAYERS).values()]
    torch.save({f"layers.{number}.weight": torch.from_numpy(array) for number, array in enumerate(arrays * 10)}, path)


def block_fp8(path: Path) -> None:
    import torch

    tensors = {}
    for name, weight in layers(2 * LAYERS, "bfloat16").items():
        blocks = weight.float().view(LAYER[0] // 128, 128, LAYER[1] // 128, 128)
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        tensors[name] = (blocks / scales).view(LAYER).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    torch.save(tensors, path)


def column_views(rows: int, columns: int, path: Path) -> None:
    views = weights(rows, columns).chunk(512, dim=1)
    save({f"columns.{number}": view for number, view in enumerate(views)}, path)


def bare_loop(path: Path) -> None:
    source = Path(__file__).parent.parent / "bare_loop.c"
    subprocess.run(["cc", "-O3", "-march=native", "-pthread", source, "-o", path], check=True)


INPUTS = {
    "bare-loop": bare_loop,
    "f32.pt": lambda path: save(layers(LAYERS), path),
    "bf16.pt": lambda path: save(layers(2 * LAYERS, "bfloat16"), path),
    "f16.pt": lambda path: save(layers(2 * LAYERS, "float16"), path),
    "block-fp8.pt": block_fp8,
    "transposed.pt": lambda path: save({name: each.T for name, each in layers(LAYERS).items()}, path),
    "one-transposed.pt": lambda path: save({"weight": weights(20_000, 20_000).T}, path),
    "one-tensor.pt": lambda path: save({"weight": weights(20_000, 20_000)}, path),
    "matrix.pt": lambda path: save({"weight": weights(8192, 4096)}, path),
    "columns.pt": lambda path: column_views(8192, 4096, path),
    "single-columns.pt": lambda path: column_views(65_536, 512, path),
    "3.pt": lambda path: save({f"experts.{n}.weight": weights(50, 50) for n in range(3)}, path),
    "5000.pt": lambda path: save({f"experts.{n}.weight": weights(50, 50) for n in range(5_000)}, path),
    "50000.pt": lambda path: save({f"experts.{n}.weight": weights(50, 50) for n in range(50_000)}, path),
    "15gb.pt": ten_times,
}


def torch_convert(source: str, destination: str, dtype: str, synced: str = "") -> None:
    import torch
    from safetensors.torch import save_file

    target, layout = getattr(torch, dtype), torch.contiguous_format
    state = torch.load(source, mmap=True)
    save_file({name: tensor.to(target, memory_format=layout) for name, tensor in state.items()}, destination)
    if synced:
        os.fsync(os.open(destination, os.O_RDONLY))


def torch_dequantize(source: str, destination: str) -> None:
    import torch
    from safetensors.torch import save_file

    state, result = torch.load(source, mmap=True), {}
    for name in (name for name in state if not name.endswith("_scale_inv")):
        weight, scales = state[name], state[f"{name}_scale_inv"]
        blocks = weight.float().view(len(scales), 128, -1, 128).mul_(scales[:, None, :, None])
        result[name] = blocks.view(weight.shape).bfloat16()
    save_file(result, destination)


def ztensor_convert(source: str, destination: str) -> None:
    import ztensor

    ztensor.convert(source, destination)


def cast(title: str, source: str, dtype: str, speedup: float, most_mib: int, *, beside_cp: bool = False) -> Case:
    commands = {
        "weightcast": ours(source, f"--dtype {dtype}"),
        "torch": f"peer casts.torch_convert <{source} >out.safetensors {dtype}",
    }
    targets = [Target("torch", speedup)]
    if beside_cp:
        commands["cp"] = f"cp <{source} >copy"
        targets.append(Target("cp", 1 / 1.1))
    return Case(title, commands, tuple(targets), most_mib)


HEADLINE = cast("1.5 GB, F32 to BF16", "f32.pt", "bfloat16", 5, 64, beside_cp=True)
MANY = cast("50,000 tensors of 10 KB", "50000.pt", "bfloat16", 5, 100)

CASES = {
    "bf16": HEADLINE._replace(
        commands=HEADLINE.commands | {"bare C loop": "<bare-loop <f32.pt >bare"},
        targets=(Target("torch", 5), Target("cp", 1 / 0.55)),
    ),
    "f16": cast("1.5 GB, F32 to F16", "f32.pt", "float16", 5, 64, beside_cp=True),
    "bf16-f16": cast("1.5 GB, BF16 to F16", "bf16.pt", "float16", 5, 64),
    "f16-bf16": cast("1.5 GB, F16 to BF16", "f16.pt", "bfloat16", 5, 64),
    "zt": Case(
        "1.5 GB, .pt to .zt",
        {"weightcast": ours("f32.pt", "", "out.zt"), "ztensor": "peer casts.ztensor_convert <f32.pt >out.zt"},
        (Target("ztensor", 1),),
        64,
    ),
    "fp8": cast("1.5 GB, BF16 to FP8", "bf16.pt", "float8_e4m3fn", 3, 96),
    "dequantize": Case(
        "0.8 GB, block FP8 to BF16",
        {
            "weightcast": ours("block-fp8.pt", "--dequantize --dtype bf16"),
            "torch": "peer casts.torch_dequantize <block-fp8.pt >out.safetensors",
        },
        (Target("torch", 3),),
        96,
    ),
    "transposed": cast("1.5 GB, all transposed", "transposed.pt", "bfloat16", 6, 160),
    "one-transposed": cast("One transposed tensor of 1.6 GB", "one-transposed.pt", "bfloat16", 4, 160),
    "columns": Case(
        "512 column views of a 134 MB matrix",
        {
            "weightcast": ours("columns.pt", "--dtype bf16"),
            "weightcast, one column each": ours("single-columns.pt", "--dtype bf16"),
            "weightcast, the matrix": ours("matrix.pt", "--dtype bf16"),
        },
        (
            Target("weightcast, the matrix", 1 / 5),
            Target("weightcast, the matrix", 1 / 5, "weightcast, one column each"),
        ),
        96,
    ),
    "many": MANY._replace(commands=MANY.commands | {"weightcast, 5,000": ours("5000.pt", "--dtype bf16")}, runs=3),
    "threads": Case(
        "One tensor of 1.6 GB",
        {f"weightcast, --threads {n}": ours("one-tensor.pt", f"--dtype bf16 --threads {n}") for n in (1, 2)},
    ),
    "start": Case(
        "Start-up",
        {
            "weightcast convert, 3 tensors": ours("3.pt", "--dtype bf16"),
            "weightcast inspect": "weightcast inspect <f32.pt",
            "weightcast --help": "weightcast --help",
            "import torch": "python -c 'import torch'",
        },
        (Target("import torch", 10, "weightcast inspect"), Target("import torch", 10, "weightcast --help")),
        runs=15,
    ),
    "cold": HEADLINE._replace(title="1.5 GB, F32 to BF16, cold cache", targets=(), cold=True, runs=3),
    "fsync": Case(
        "1.5 GB, F32 to BF16, synced",
        {
            "weightcast": "weightcast convert <f32.pt >out.safetensors --dtype bf16",
            "torch": "peer casts.torch_convert <f32.pt >out.safetensors bfloat16 synced",
            "cp": "sh -c 'cp $0 $1 && sync $1' <f32.pt >copy",
        },
        runs=3,
    ),
    "15gb": Case(
        "15 GB, F32 to BF16",
        {"weightcast": ours("15gb.pt", "--dtype bf16"), "cp": "cp <15gb.pt >copy"},
        (Target("cp", 1 / 1.3),),
        64,
        runs=2,
    ),
}
