"""Prints how far MLX's schemes take a small model from the dense one, beside mlx-lm's own.

Run it with the python of .venv-runtimes, and name schemes to measure only those. It measures as tuning.py does.
"""

# ruff: noqa: E402

import sys
import tempfile
from pathlib import Path

# The torchvision that vLLM brings needs CUDA.
sys.modules.update(torchvision=None)

import mlx_lm
import numpy as np
import torch
from divergence import source_of
from tuning import WINDOWS, Dense, restored_by_mlx

import weightcast


def main(schemes: list[str]) -> None:
    dense = Dense(source := source_of("smollm2"), WINDOWS)

    def measure(folder: Path) -> tuple[float, np.ndarray]:
        weights = restored_by_mlx(folder)
        errors = [torch.dist(weights[name], each) for name, each in dense.weights.items() if each.ndim == 2]
        return dense.divergence(weights), np.array(errors)

    print(
        "| Scheme | KL divergence | That of `mlx_lm.convert` | Each tensor's error, over mlx-lm's |\n|---|--:|--:|--:|"
    )
    for scheme in schemes:
        with tempfile.TemporaryDirectory() as scratch:
            ours, theirs = Path(scratch, "ours"), Path(scratch, "theirs")
            weightcast.convert(source, ours, runtime="mlx", quantize=scheme)
            how = {"q_mode": scheme} if scheme == "mxfp4" else {"q_bits": int(scheme[0])}
            mlx_lm.convert(source, theirs, quantize=True, **how)
            (divergence, errors), (their_divergence, their_errors) = measure(ours), measure(theirs)
        ratios = errors / their_errors
        figures = f"{divergence:#.3g} | {their_divergence:#.3g} | {ratios.min():.3f} to {ratios.max():.3f}"
        print(f"| `{scheme}` | {figures} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["3bit", "4bit", "8bit", "mxfp4"])
