"""Prints what each scheme of --quantize costs a small model: the table in docs/quantising.md.

The text is the start of Python's language reference, as it comes with the interpreter. Only the weights are rounded, so
the schemes that also round their inputs at run time cost a little more than this shows.
"""

import statistics
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import weightcast

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS, WINDOW_TOKENS = 4, 512
# The model's rows have 576 values, which blocks and groups of 128 don't divide.
SCHEMES = {"fp8_dynamic": None, "w8a8": None, "w8a16": 64, "nvfp4a16": None, "w4a16_asym": 64, "w4a16": 64}
SCHEMES |= {"mxfp4a16": None}


def perplexity(folder: Path | str, windows: torch.Tensor) -> float:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        return torch.stack([model(window[None], labels=window[None]).loss for window in windows]).mean().exp().item()


def main() -> None:
    source = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    tokens = AutoTokenizer.from_pretrained(source)("\n".join(topics[name] for name in sorted(topics))).input_ids
    windows = torch.tensor(tokens[: WINDOWS * WINDOW_TOKENS]).reshape(WINDOWS, -1)
    print("| Scheme | Median relative error | Perplexity |\n|---|--:|--:|")
    print(f"| None (BF16) | | {perplexity(source, windows):.2f} |", flush=True)
    for scheme, group_size in SCHEMES.items():
        with tempfile.TemporaryDirectory() as scratch:
            quantized, dense = Path(scratch, "quantized"), Path(scratch, "dense")
            report = weightcast.convert(source, quantized, quantize=scheme, group_size=group_size)
            weightcast.convert(quantized, dense, dequantize=True)
            error = statistics.median(each.relative_error for each in report.tensors if each.relative_error)
            groups = f", groups of {group_size}" if group_size else ""
            print(f"| `{scheme}`{groups} | {error:.1%} | {perplexity(dense, windows):.2f} |", flush=True)


if __name__ == "__main__":
    main()
