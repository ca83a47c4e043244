"""MLX's `4bit` beside our own `w4a16`, which leaves the embedding and the head dense, and beside `mlx_lm.convert`."""

import sys

from case import Case, Target, after_imports, ours


def mlx_lm_convert(source: str, output: str) -> None:
    # transformers would import these for the tokenizer, which mlx-lm's users don't have to wait for.
    sys.modules.update(torch=None, torchvision=None)
    from mlx_lm import convert

    with after_imports():
        convert(source, output, quantize=True)


def _case(source: str, title: str, peers: dict[str, str]) -> Case:
    commands = {
        "weightcast": ours(source, "--quantize 4bit --runtime mlx", "out"),
        "weightcast w4a16": ours(source, "--quantize w4a16", "out"),
    }
    return Case(f"1 GB {title} to MLX's 4bit", commands | peers, (Target("weightcast w4a16", 1 / 1.3),), 96, runs=3)


CASES = {
    "4bit": _case("llama", "Llama", {"mlx_lm.convert": "runtimes mlx.mlx_lm_convert <llama >out"}),
    # mlx-lm knows this family only with its towers, so it can't convert this input.
    "4bit-moe": _case("qwen3.5-moe", "mixture of experts", {}),
}
