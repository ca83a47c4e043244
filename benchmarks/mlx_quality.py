"""Prints how far MLX's schemes take a small model from the dense one, beside mlx-lm's own: the table in docs/mlx.md.

Run it with the python of .venv-runtimes, and name schemes to measure only those. MLX restores the weights, and
transformers runs them, since that is much faster on a CPU. The text is that of perplexity.py.
"""

# ruff: noqa: E402

import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

# The torchvision that vLLM brings needs CUDA.
sys.modules.update(torchvision=None)

import mlx.core as mx
import mlx_lm
import numpy as np
import torch
from huggingface_hub import snapshot_download
from mlx.utils import tree_flatten
from mlx_lm.utils import dequantize_model, load_model
from perplexity import MODEL, WINDOW_TOKENS, WINDOWS
from transformers import AutoModelForCausalLM, AutoTokenizer

import weightcast


def weights_in(folder: Path) -> dict[str, torch.Tensor]:
    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    restored = tree_flatten(dequantize_model(model).parameters())
    return {name: torch.from_numpy(np.array(each.astype(mx.float32))) for name, each in restored}


@torch.no_grad()
def main(schemes: list[str]) -> None:
    source = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    tokens = AutoTokenizer.from_pretrained(source)("\n".join(topics[name] for name in sorted(topics))).input_ids
    windows = torch.tensor(tokens[: WINDOWS * WINDOW_TOKENS]).reshape(WINDOWS, 1, -1)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    dense = {name: each.clone() for name, each in model.named_parameters() if each.ndim == 2}
    wanted = [model(window).logits[0].log_softmax(-1) for window in windows]

    def measure(folder: Path) -> tuple[float, np.ndarray]:
        model.load_state_dict(weights := weights_in(folder), strict=False)
        found = (model(window).logits[0].log_softmax(-1) for window in windows)
        divergences = [(own.exp() * (own - other)).sum(-1).mean() for own, other in zip(wanted, found, strict=True)]
        return np.mean(divergences), np.array([torch.dist(weights[name], each) for name, each in dense.items()])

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
    main(sys.argv[1:] or ["3bit", "4bit", "5bit", "6bit", "8bit", "mxfp4"])
