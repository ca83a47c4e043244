"""The README's chart: time and memory of one case, side by side."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

LABELS = {"weightcast": "weightcast (checks CRCs)", "cp": "cp of the source", "torch": "torch.load + save_file"}
OURS, OTHERS = "#1f6fb2", "#a9b0b8"


def draw(title: str, results: dict, path: Path) -> None:
    figure = Figure(figsize=(8, 1.9), layout="constrained")
    figure.suptitle(title, fontweight="bold")
    panels = {"Seconds": ("seconds", "{:.2f}"), "Peak memory, MiB": ("mib", "{:,.0f}")}
    for axes, (heading, (field, style)) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        values = [getattr(results[name], field) for name in LABELS]
        bars = axes.barh(list(LABELS.values()), values, color=[OURS, OTHERS, OTHERS], height=0.65)
        axes.bar_label(bars, fmt=style, padding=4)
        axes.set(title=heading, xticks=[], xlim=(0, max(values) * 1.18), ylim=(2.5, -0.5))
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "weightcast"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
