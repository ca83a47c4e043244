"""Merging an adapter while quantizing, beside the two jobs apart, which read and write the model once more."""

import subprocess
import sys

from case import Case, Figure, Result, Target, ours

ADAPTER = "--adapter <llama-lora"


def peft_then_llmcompressor(source: str, adapter: str, merged: str, output: str, scheme: str) -> None:
    """Each has an environment of its own. The peak memory is that of the larger step."""
    from run import PROGRAMS

    subprocess.run([*PROGRAMS["peer"], "adapters.peft_merge", source, adapter, merged], check=True, stdout=sys.stderr)
    quantizing = [*PROGRAMS["llmcompressor"], "quantize.model_free", merged, output, scheme]
    subprocess.run(quantizing, check=True, stdout=sys.stderr)


def against_the_two_apart(results: dict[str, Result]) -> float:
    apart = results["merging"].seconds + results["quantizing"].seconds - results["a copy"].seconds
    return results["weightcast"].seconds / apart


def beside_the_two_apart(scheme: str) -> Case:
    commands = {
        "weightcast": ours("llama", f"{ADAPTER} --quantize {scheme}", "out"),
        "merging": ours("llama", ADAPTER, "out"),
        "quantizing": ours("llama", f"--quantize {scheme}", "out"),
        "a copy": ours("llama", "", "out"),
    }
    figure = Figure("Time against the two apart, less one copy", against_the_two_apart, most=1.15)
    # In turns, the large output of merging would follow a small one, and wait for memory, which flatters the figure.
    return Case(f"LoRA into a 1 GB Llama, to {scheme}", commands, most_mib=128, figures=(figure,), runs=9)


CASES = {f"lora-{scheme}": beside_the_two_apart(scheme) for scheme in ("nvfp4a16", "fp8_dynamic", "w4a16")}
CASES["lora-nvfp4a16-peers"] = Case(
    "LoRA into a 1 GB Llama, to nvfp4a16",
    {
        "weightcast": CASES["lora-nvfp4a16"].commands["weightcast"],
        "peft, then llmcompressor": (
            "peer merged_quantizing.peft_then_llmcompressor <llama <llama-lora >merged >out nvfp4a16"
        ),
    },
    (Target("peft, then llmcompressor", 12),),
    runs=3,
)
