"""Prints what --tune and --imatrix gain in vLLM's and MLX's schemes: the table of schemes in docs/benchmarks.md.

Run it with the python of .venv-runtimes, and name schemes to measure only those. compressed-tensors or mlx-lm restores
the weights, and transformers runs them, since that is much faster on a CPU. The texts and the importance matrix are
those of divergence.py.
"""

# ruff: noqa: E402

import argparse
import sys
import tempfile
from pathlib import Path

# The torchvision that vLLM brings needs CUDA.
sys.modules.update(torchvision=None)

import mlx.core as mx
import numpy as np
import torch
import transformers
from divergence import WINDOW_TOKENS, add_subject_options, subjects_of, text
from mlx.utils import tree_flatten
from mlx_lm.utils import dequantize_model, load_model
from transformers import AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig

import weightcast

Weights = dict[str, torch.Tensor]

WINDOWS = 8
# The model's rows have 576 values, which groups of 128 don't divide.
SCHEMES = {"w4a16": {"group_size": 64}, "nvfp4a16": {}, "4bit": {"runtime": "mlx"}}


def restored_by_mlx(folder: Path) -> Weights:
    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    restored = tree_flatten(dequantize_model(model).parameters())
    return {name: torch.from_numpy(np.array(each.astype(mx.float32))) for name, each in restored}


def restored_by_compressed_tensors(folder: Path) -> Weights:
    restoring = CompressedTensorsConfig(dequantize=True)
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, quantization_config=restoring
    ).state_dict()


class Dense:
    """A model in F32, and its predictions for the start of the evaluation text."""

    def __init__(self, source: str, windows: int) -> None:
        tokens = AutoTokenizer.from_pretrained(source)(text("evaluation"), verbose=False).input_ids
        self._windows = torch.tensor(tokens[: windows * WINDOW_TOKENS]).reshape(windows, 1, -1)
        self._model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
        self.weights = {name: each.clone() for name, each in self._model.named_parameters()}
        self._wanted = [self._predictions(window) for window in self._windows]

    def divergence(self, weights: Weights) -> float:
        for name, parameter in self._model.named_parameters():
            parameter.copy_(weights[name])
        pairs = zip(self._wanted, map(self._predictions, self._windows), strict=True)
        return float(np.mean([(own.exp() * (own - other)).sum(-1).mean() for own, other in pairs]))

    def _predictions(self, window: torch.Tensor) -> torch.Tensor:
        return self._model(window).logits[0].log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("schemes", nargs="*", default=list(SCHEMES))
    parser.add_argument("--calibrate", action="store_true", help="make the importance matrix with weightcast")
    add_subject_options(parser, WINDOWS)
    given = parser.parse_args()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(given.threads)
    subject = subjects_of(given)["smollm2"]
    matrix = subject.our_matrix if given.calibrate else subject.their_matrix
    dense = Dense(subject.source, given.windows)

    def measure(scheme: str, **options: object) -> float:
        options |= SCHEMES.get(scheme, {})
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "model")
            weightcast.convert(subject.source, folder, quantize=scheme, threads=given.threads, fsync=False, **options)
            restored = restored_by_mlx if "runtime" in options else restored_by_compressed_tensors
            return dense.divergence(restored(folder))

    print("| Scheme | Plain | `--tune` | `--imatrix --tune` | That over plain |\n|---|--:|--:|--:|--:|")
    for scheme in given.schemes:
        plain, tuned = measure(scheme), measure(scheme, tune=True)
        weighed = measure(scheme, tune=True, imatrix=matrix)
        print(f"| `{scheme}` | {plain:.3f} | {tuned:.3f} | {weighed:.3f} | {weighed / plain:.2f} |", flush=True)


if __name__ == "__main__":
    main()
