"""Comparing two checkpoints."""

from case import Case, Target
from features.arrays import from_f32

INPUTS = {"f32-as-bf16.safetensors": lambda path: from_f32(path, "bfloat16")}


def torch_allclose(first: str, second: str, rtol: str) -> None:
    import torch
    from safetensors.torch import load_file

    a, b = torch.load(first, mmap=True), load_file(second)
    assert all(torch.allclose(b[name].to(tensor.dtype), tensor, rtol=float(rtol), atol=0) for name, tensor in a.items())


def difference(title: str, other: str, rtol: float) -> Case:
    commands = {
        "weightcast": f"weightcast diff <f32.pt <{other} --rtol {rtol}",
        "torch": f"peer diff.torch_allclose <f32.pt <{other} {rtol}",
    }
    return Case(title, commands, (Target("torch", 1),), 160)


CASES = {
    "diff": difference("diff of 1.5 GB, the same values", "f32.safetensors", 0),
    "diff-cast": difference("diff of 1.5 GB with its BF16 cast", "f32-as-bf16.safetensors", 0.004),
}
