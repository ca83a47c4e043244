"""Measures how far quantized GGUF files stray from the dense model, ours beside llama-quantize's.

    python benchmarks/divergence.py                  the table of ratios, and the chart in docs/benchmarks.md
    python benchmarks/divergence.py smollm2 A.gguf   only these files, which were made from that model

The figure is llama-perplexity's mean KL divergence. Both texts come with Python, and no passage is in both. What
llama.cpp makes and measures is kept for the next run, and weightcast's files are always made again.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

from huggingface_hub import snapshot_download

import weightcast

ROOT = Path(__file__).parent.parent
MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "granite": "ibm-granite/granite-4.0-350m"}
# llama-perplexity scores the second half of each window.
WINDOW_TOKENS, WINDOWS = 256, 16
PASSAGE_CHARACTERS, TEXT_CHARACTERS = 1200, 34_000
# The mixes at whose sizes the chart compares. The table is for the one that most people use.
MIXES, USUAL_MIX = ("Q3_K_M", "Q4_K_M", "Q5_K_M"), "Q4_K_M"


class Way(NamedTuple):
    """How a file is made, and how the chart draws it."""

    label: str
    is_ours: bool
    matrix: str | None
    colour: str
    line: str


PLAIN = Way("llama-quantize", False, None, "#7d858e", ":")
WEIGHED = Way("llama-quantize, with llama-imatrix", False, "llama-imatrix", "#7d858e", "-")
FITTED = Way("--fit", True, None, "#1f6fb2", ":")
FITTED_WEIGHED = Way("--fit, with llama-imatrix", True, "llama-imatrix", "#1f6fb2", "-")
CALIBRATED = Way("--fit, with weightcast calibrate", True, "calibrate", "#d1600a", "-")
WAYS = (PLAIN, WEIGHED, FITTED, FITTED_WEIGHED, CALIBRATED)
# Ours, what it is compared with, and the highest ratio that is aimed for.
RATIOS = ((FITTED, PLAIN, 0.75), (FITTED_WEIGHED, WEIGHED, 0.7), (CALIBRATED, WEIGHED, 0.5))


class Point(NamedTuple):
    size: int
    divergence: float


def mixed(*kinds: list[str]) -> str:
    """Takes a passage of each kind in turn, so that every stretch of the text is varied."""
    shuffled = []
    for documents in kinds:
        whole = "\n\n".join(documents)
        passages = re.findall(rf".{{{PASSAGE_CHARACTERS}}}[^\n]*\n", whole, re.DOTALL)
        shuffled.append(random.Random(0).sample(passages, len(passages)))
    return "\n".join(passage for turn in zip_longest(*shuffled) for passage in turn if passage)[:TEXT_CHARACTERS]


def text(purpose: str) -> str:
    """Documentation, source code, prose and a licence. Some topics quote others, so these are chosen by name."""
    library = Path(sysconfig.get_path("stdlib"))

    def files(*names: str) -> list[str]:
        return [(library / name).read_text(encoding="utf-8") for name in names]

    if purpose == "calibration":
        manual = [topics[name] for name in ("compound", "debugger", "formatstrings", "import", "typesseq")]
        code = files("argparse.py", "tarfile.py", "fractions.py", "asyncio/tasks.py")
        prose = [*files("email/architecture.rst"), files("pickletools.py")[0][:9000], files("turtle.py")[0][:5000]]
        return mixed(manual, code, prose)
    manual = [topics[name] for name in ("types", "execmodel", "comparisons", "objects", "strings")]
    code = files(
        "http/server.py", "statistics.py", "zipfile/__init__.py" if (library / "zipfile").is_dir() else "zipfile.py"
    )
    prose = [files("heapq.py")[0][1400:6400], files("difflib.py")[0][1200:5000]]
    return mixed(manual, code, prose, files("LICENSE.txt"))


def source_of(name: str) -> str:
    return snapshot_download(MODELS[name], allow_patterns=["*.json", "*.txt", "*.jinja", "model.safetensors"])


@dataclass(frozen=True)
class Subject:
    """One model, with the files that are kept for it."""

    name: str
    folder: Path
    programs: Path
    threads: int
    windows: int

    def run(self, program: str, *arguments: object) -> str:
        command = [str(each) for each in (self.programs / program, *arguments)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
        return done.stdout + done.stderr

    def kept(self, name: str, make: Callable[[Path], object]) -> Path:
        path = self.folder / name
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                make(Path(scratch, name))
                Path(scratch, name).rename(path)
        return path

    def text(self, purpose: str) -> Path:
        return self.kept(f"{purpose}.txt", lambda path: path.write_text(text(purpose), encoding="utf-8"))

    @cached_property
    def source(self) -> str:
        return source_of(self.name)

    @cached_property
    def dense(self) -> Path:
        return self.kept(f"{self.name}-bf16.gguf", lambda path: weightcast.convert(self.source, path))

    def perplexity(self, model: Path, logits: Path, *options: object) -> str:
        window = ("-c", WINDOW_TOKENS, "-b", WINDOW_TOKENS, "--chunks", self.windows, "--no-warmup")
        return self.run(
            "llama-perplexity", "-m", model, "--kl-divergence-base", logits, "-t", self.threads, *window, *options
        )

    @cached_property
    def logits(self) -> Path:
        return self.kept(
            f"{self.name}-{self.windows}.logits",
            lambda path: self.perplexity(self.dense, path, "-f", self.text("evaluation")),
        )

    @cached_property
    def their_matrix(self) -> Path:
        options = ("-m", self.dense, "-f", self.text("calibration"), "-c", 512, "--no-ppl", "-t", self.threads)
        return self.kept(f"{self.name}.imatrix.gguf", lambda path: self.run("llama-imatrix", *options, "-o", path))

    @cached_property
    def our_matrix(self) -> Path:
        path = self.folder / f"{self.name}.calibrated.gguf"
        weightcast.calibrate(self.source, self.text("calibration"), path, overwrite=True)
        return path

    def measure(self, model: Path) -> Point:
        printed = self.perplexity(model, self.logits, "--kl-divergence")
        return Point(model.stat().st_size, float(re.findall(r"Mean +KLD: +(\S+)", printed)[0]))

    def theirs(self, way: Way, mix: str) -> Point:
        def record(path: Path) -> None:
            model = path.with_suffix(".gguf")
            matrix = ("--imatrix", self.their_matrix) if way.matrix else ()
            self.run("llama-quantize", *matrix, self.dense, model, mix, self.threads)
            path.write_text(json.dumps(self.measure(model)))

        name = f"{self.name}-{self.windows}-{mix}-{way.matrix or 'plain'}.json"
        return Point(*json.loads(self.kept(name, record).read_text()))

    def ours(self, way: Way, mix: str) -> Point:
        matrix = way.matrix and (self.our_matrix if way.matrix == "calibrate" else self.their_matrix)
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            model = Path(scratch, "fitted.gguf")
            size = self.theirs(PLAIN, mix).size
            weightcast.convert(self.source, model, fit=size, imatrix=matrix, threads=self.threads)
            return self.measure(model)

    def point(self, way: Way, mix: str) -> Point:
        point = self.ours(way, mix) if way.is_ours else self.theirs(way, mix)
        print(f"{self.name:8} {mix:7} {way.label:36} {point.size / 1e6:6.1f} MB  {point.divergence:.4f}", flush=True)
        return point


def add_subject_options(parser: argparse.ArgumentParser, windows: int) -> None:
    parser.add_argument("--folder", type=Path, default=ROOT / "build/bench/divergence", help="where files are kept")
    parser.add_argument("--programs", type=Path, default=ROOT / ".venv-llama-cpp/bin", help="llama.cpp's programs")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--windows", type=int, default=windows, help="fewer are quicker, and less exact")


def subjects_of(given: argparse.Namespace) -> dict[str, Subject]:
    given.folder.mkdir(parents=True, exist_ok=True)
    return {name: Subject(name, given.folder, given.programs, given.threads, given.windows) for name in MODELS}


Points = dict[tuple[str, Way, str], Point]


def print_ratios(points: Points) -> None:
    print(f"\n| Ours | Against | {' | '.join(MODELS.values())} | Geometric mean | Aim |")
    print("|---|---|" + "--:|" * (len(MODELS) + 2))
    for ours, theirs, aim in RATIOS:
        ratios = [
            points[name, ours, USUAL_MIX].divergence / points[name, theirs, USUAL_MIX].divergence for name in MODELS
        ]
        figures = " | ".join(f"{each:.2f}" for each in (*ratios, statistics.geometric_mean(ratios), aim))
        print(f"| {ours.label} | {theirs.label} | {figures} |")


def draw(points: Points, path: Path) -> None:
    # Measuring a single file needs no matplotlib.
    import matplotlib
    from matplotlib.figure import Figure

    # The white background keeps the text readable on a dark page.
    figure = Figure(figsize=(9, 4), layout="constrained", facecolor="white")
    panels = figure.subplots(1, len(MODELS))
    for axes, (name, repository) in zip(panels, MODELS.items(), strict=True):
        for way in WAYS:
            sizes, divergences = zip(*(points[name, way, mix] for mix in MIXES), strict=True)
            style = {"color": way.colour, "linestyle": way.line, "marker": "o", "markersize": 4}
            axes.plot([size / 1e6 for size in sizes], divergences, label=way.label, **style)
        for mix in MIXES:
            size, divergence = points[name, PLAIN, mix]
            axes.annotate(mix, (size / 1e6, divergence), (0, 7), textcoords="offset points", fontsize=8, ha="center")
        axes.set(title=repository.partition("/")[2], xlabel="File size, MB", yscale="log")
        axes.margins(0.1)
        axes.yaxis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.grid(axis="y", color="#e4e7ea")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Mean KL divergence (lower is better)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "weightcast"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", choices=MODELS)
    parser.add_argument("files", nargs="*", type=Path, help="without any, measure llama-quantize's Q4_K_M")
    add_subject_options(parser, WINDOWS)
    given = parser.parse_args()
    subjects = subjects_of(given)
    if given.files:
        for path in given.files:
            size, divergence = subjects[given.model].measure(path)
            print(f"{path}  {size:,} bytes  {divergence:.4f}", flush=True)
    elif given.model:
        for way in (PLAIN, WEIGHED):
            subjects[given.model].point(way, USUAL_MIX)
    else:
        points = {(name, way, mix): subjects[name].point(way, mix) for name in MODELS for mix in MIXES for way in WAYS}
        print_ratios(points)
        draw(points, ROOT / "docs/divergence.svg")


if __name__ == "__main__":
    main()
