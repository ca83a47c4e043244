"""The README's chart: how many times as fast as the usual tool each job is, and how many times less memory it takes."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from case import Result

# For each case, the job and its peer's label in that case.
JOBS = {
    "q4_k_m": ("GGUF Q4_K_M, beside llama.cpp", "script and llama-quantize"),
    "nvfp4a16": ("NVFP4, beside llmcompressor", "llmcompressor"),
    "fp8_dynamic": ("FP8, beside llmcompressor", "llmcompressor"),
    "lora": ("Merge LoRA, beside peft", "peft"),
    "bf16": ("Cast to BF16, beside torch", "torch"),
}
PANELS = {"Times as fast": "seconds", "Times less memory": "mib"}
# The background is transparent, and these colours read on a white page and on a dark one.
BARS, TEXT = "#2f81d6", "#767d86"
STYLE = dict.fromkeys(("text.color", "axes.edgecolor", "ytick.color"), TEXT)
STYLE |= {"font.size": 11, "font.family": "sans-serif", "svg.fonttype": "none", "svg.hashsalt": "weightcast"}


def draw(measured: dict[str, dict[str, Result]], path: Path) -> None:
    pairs = [(measured[case]["weightcast"], measured[case][peer]) for case, (_, peer) in JOBS.items()]
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(9, 2.6), layout="constrained")
        panels = figure.subplots(1, 2, sharey=True)
        for axes, (heading, field) in zip(panels, PANELS.items(), strict=True):
            ratios = [getattr(peer, field) / getattr(ours, field) for ours, peer in pairs]
            bars = axes.barh([job for job, _ in JOBS.values()], ratios, 0.6, color=BARS)
            axes.bar_label(bars, fmt="{:.0f}\N{MULTIPLICATION SIGN}", padding=4, fontweight="bold")
            axes.set_title(heading, loc="left")
            axes.set(xticks=[], xlim=(0, 1.15 * max(ratios)))
            axes.tick_params(left=False)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        panels[0].invert_yaxis()
        figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})
