"""The README's chart: time and memory of four jobs, each beside the tool that is otherwise used for it."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

# For each case, the job and its peer's label in that case.
JOBS = {
    "bf16": ("Cast 1.5 GB to BF16", "torch"),
    "lora": ("Merge LoRA into 1 GB", "peft"),
    "fp8_dynamic": ("Quantize 1 GB to FP8", "llmcompressor"),
    "q4_k_m": ("1 GB to GGUF Q4_K_M", "script and llama-quantize"),
}
PANELS = {"Seconds, with start-up": ("seconds", "{:.2f}"), "Peak memory, MiB": ("mib", "{:,.0f}")}
OURS, PEERS = "#1f6fb2", "#a9b0b8"
BAR = 0.36


def draw(measured: dict, path: Path) -> None:
    figure = Figure(figsize=(9, 2.9), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    rows = range(len(JOBS))
    for axes, (heading, (field, style)) in zip(panels, PANELS.items(), strict=True):
        ours = [(getattr(measured[case]["weightcast"], field), "weightcast") for case in JOBS]
        peers = [(getattr(measured[case][peer], field), peer) for case, (_, peer) in JOBS.items()]
        is_first = axes is panels[0]
        for figures, shift, colour in ((ours, -BAR / 2, OURS), (peers, BAR / 2, PEERS)):
            bars = axes.barh([row + shift for row in rows], [value for value, _ in figures], BAR, color=colour)
            labels = [style.format(value) + f"  {program}" * is_first for value, program in figures]
            axes.bar_label(bars, labels, padding=4, fontsize=9)
        axes.set(title=heading, xticks=[], xlim=(0, max(peers)[0] * (1.9 if is_first else 1.2)))
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(rows, [job for job, _ in JOBS.values()])
    panels[0].invert_yaxis()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "weightcast"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
