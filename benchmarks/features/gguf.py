"""GGUF beside llama.cpp's own tools: its conversion script, and llama-quantize for what the script can't write."""

import os
import runpy
import struct
import subprocess
import sys
from pathlib import Path

from case import Case, Target, after_imports, ours
from inputs import input_path

ROOT = Path(__file__).resolve().parents[2]
SCRIPT = ROOT / "build/bench/llama.cpp/convert_hf_to_gguf.py"
QUANTIZE = ROOT / ".venv-llama-cpp/bin/llama-quantize"


def llama_cpp(source: str, output: str, mix: str, *options: str) -> None:
    # The script imports its own modules from beside it, and these two libraries on its way.
    sys.path[0] = str(SCRIPT.parent)
    import torch  # noqa: F401
    from conversion import TextModel
    from transformers import AutoConfig, AutoTokenizer  # noqa: F401

    # The script knows tokenizers by a hash, and would refuse SmolLM2's beside the config of another family.
    TextModel.get_vocab_base_pre = lambda *_: "smollm"

    is_direct = mix in ("bf16", "q8_0")
    written = output if is_direct else output + ".bf16"
    sys.argv = [str(SCRIPT), source, "--outfile", written, "--outtype", mix if is_direct else "bf16", *options]
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    with after_imports():
        runpy.run_path(str(SCRIPT), run_name="__main__")
        if not is_direct:
            subprocess.run([QUANTIZE, written, output, mix, str(os.cpu_count())], stdout=subprocess.DEVNULL, check=True)
            os.remove(written)


def to_gguf(model: str, mix: str, speedup: float, most_mib: int, script_options: str = "") -> Case:
    source, peer = model.lower().replace(" ", "-"), "script" if mix == "q8_0" else "script and llama-quantize"
    commands = {
        "weightcast": ours(source, f"--quantize {mix}", "out.gguf"),
        peer: f"peer gguf.llama_cpp <{source} >out.gguf {mix} {script_options}",
    }
    return Case(f"1 GB {model} to GGUF {mix.upper()}", commands, (Target(peer, speedup),), most_mib, runs=3)


def dense_gguf(path: Path) -> None:
    import weightcast

    weightcast.convert(input_path("llama"), path, to="gguf")


def importance_matrix(path: Path) -> None:
    """Random figures, in llama.cpp's older format. Neither program's time depends on them."""
    import numpy as np

    import weightcast

    with weightcast.open(input_path("llama.gguf")) as model:
        widths = {name: each.shape[1] for name, each in model.tensors.items() if each.ndim == 2 and "blk." in name}
    random, parts = np.random.default_rng(0), [struct.pack("<i", len(widths))]
    for name, width in widths.items():
        figures = random.lognormal(size=width).astype("<f4")
        parts += [struct.pack("<i", len(name)), name.encode(), struct.pack("<2i", 1, width), figures.tobytes()]
    path.write_bytes(b"".join(parts))


def with_importance(mix: str) -> Case:
    """Both start from a dense GGUF file. Only the first run of all compiles the search."""
    commands = {
        "weightcast": ours("llama.gguf", f"--quantize {mix} --imatrix <llama.imatrix", "out.gguf"),
        "llama-quantize": f"{QUANTIZE} --imatrix <llama.imatrix <llama.gguf >out.gguf {mix} {os.cpu_count()}",
    }
    title = f"1 GB Llama to GGUF {mix.upper()}, with an importance matrix"
    return Case(title, commands, (Target("llama-quantize", 8),), 320, runs=3)


INPUTS = {"llama.gguf": dense_gguf, "llama.imatrix": importance_matrix}
CASES = {
    "q4_k_m": to_gguf("Llama", "q4_k_m", 10, 200),
    "q8_0": to_gguf("Llama", "q8_0", 8, 200),
    # transformers saves no speculative head, and the script must be told so.
    "qwen3.5": to_gguf("Qwen3.5-MoE", "q4_k_m", 25, 128, "--no-mtp"),
    "deepseek": to_gguf("DeepSeek V3", "q4_k_m", 25, 128),
    **{f"imatrix-{mix}": with_importance(mix) for mix in ("q4_k_m", "iq4_xs", "q3_k_m")},
}
