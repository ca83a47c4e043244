"""A diffusion model to ComfyUI's scaled FP8, and a LoRA merged into it, beside the torch scripts that people use."""

from pathlib import Path

from case import Case, Target, after_imports, ours

WIDTH, HEAD, DOUBLE_BLOCKS, SINGLE_BLOCKS = 1536, 128, 3, 7
RANK = 16


def flux_layers() -> dict[str, tuple[int, int]]:
    """The linear layers of a Flux of half the width, under their original names."""
    layers = {"img_in": (WIDTH, 64), "txt_in": (WIDTH, 4096)}
    for name, inputs in (("time_in", 256), ("vector_in", 768), ("guidance_in", 256)):
        layers |= {f"{name}.in_layer": (WIDTH, inputs), f"{name}.out_layer": (WIDTH, WIDTH)}
    double = {"mod.lin": (6, 1), "attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.0": (4, 1), "mlp.2": (1, 4)}
    single = {"linear1": (7, 1), "linear2": (1, 5), "modulation.lin": (3, 1)}
    blocks = {f"double_blocks.{n}.{stream}_": double for n in range(DOUBLE_BLOCKS) for stream in ("img", "txt")}
    blocks |= {f"single_blocks.{n}.": single for n in range(SINGLE_BLOCKS)}
    for prefix, block in blocks.items():
        layers |= {prefix + name: (rows * WIDTH, columns * WIDTH) for name, (rows, columns) in block.items()}
    return layers | {"final_layer.linear": (64, WIDTH), "final_layer.adaLN_modulation.1": (2 * WIDTH, WIDTH)}


def flux(path: Path) -> None:
    import torch
    from safetensors.torch import save_file

    tensors = {}
    for name, shape in flux_layers().items():
        tensors[f"{name}.weight"] = (0.02 * torch.randn(shape)).bfloat16()
        tensors[f"{name}.bias"] = (0.02 * torch.randn(shape[0])).bfloat16()
        if name.endswith(("qkv", "linear1")):
            norms = (f"{name.rpartition('.')[0]}.norm.{kind}_norm.scale" for kind in ("query", "key"))
            tensors |= {norm: torch.ones(HEAD, dtype=torch.bfloat16) for norm in norms}
    save_file(tensors, path)


def scaled_fp8(source: str, output: str) -> None:
    """It leaves the same layers dense as weightcast does."""
    import torch
    from safetensors.torch import load_file, save_file

    with after_imports():
        tensors = load_file(source)
        for name in [name for name in tensors if "_blocks." in name and name.endswith(".weight") and "mod" not in name]:
            weight = tensors[name].float()
            scale = weight.abs().max() / 448
            tensors[name] = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors[name.removesuffix("weight") + "scale_weight"] = scale
        save_file({**tensors, "scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)}, output)


def kohya_lora(path: Path) -> None:
    """Every linear layer of the blocks, as kohya's trainer adapts them."""
    import torch
    from safetensors.torch import save_file

    tensors = {}
    for name, (rows, columns) in flux_layers().items():
        if "_blocks." in name:
            module = "lora_unet_" + name.replace(".", "_")
            tensors[f"{module}.lora_down.weight"] = (0.02 * torch.randn(RANK, columns)).bfloat16()
            tensors[f"{module}.lora_up.weight"] = (0.02 * torch.randn(rows, RANK)).bfloat16()
            tensors[f"{module}.alpha"] = torch.tensor(float(RANK)).bfloat16()
    save_file(tensors, path)


def kohya_merge(source: str, adapter: str, output: str) -> None:
    """It computes in F32 and rounds once, as weightcast does."""
    from safetensors.torch import load_file, save_file

    with after_imports():
        tensors, lora = load_file(source), load_file(adapter)
        for name, weight in tensors.items():
            module = "lora_unet_" + name.removesuffix(".weight").replace(".", "_")
            if f"{module}.alpha" in lora:
                down, up = (lora[f"{module}.lora_{part}.weight"].float() for part in ("down", "up"))
                scale = 0.7 * lora[f"{module}.alpha"].item() / len(down)
                tensors[name] = (weight.float() + up @ down * scale).to(weight.dtype)
        save_file(tensors, output)


INPUTS = {"flux": flux, "flux-kohya": kohya_lora}
CASES = {
    "flux-fp8": Case(
        "1 GB Flux to ComfyUI's scaled FP8",
        {
            "weightcast": ours("flux", "--quantize fp8 --runtime comfyui"),
            "torch": "peer diffusion.scaled_fp8 <flux >out.safetensors",
        },
        (Target("torch", 10),),
        most_mib=96,
        runs=3,
    ),
    "flux-kohya": Case(
        "Rank-16 kohya LoRA into a 1 GB Flux",
        {
            "weightcast": ours("flux", "--adapter <flux-kohya --adapter-scale 0.7"),
            "torch": "peer diffusion.kohya_merge <flux <flux-kohya >out.safetensors",
        },
        (Target("torch", 10),),
        most_mib=96,
        runs=3,
    ),
}
