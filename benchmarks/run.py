"""Times the named cases, or all, prints a Markdown table, and draws the chart. docs/benchmarks.md gives the method."""

import os
import shlex
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from cases import CASES, Case

HERE = Path(__file__).resolve().parent
FOLDER = HERE.parent / "build" / "bench"
PROGRAMS = {
    "weightcast": [sys.executable, "-m", "weightcast"],
    "peer": [sys.executable, str(HERE / "peers.py")],
    "python": [sys.executable],
}
# A wheel's install, with its compiled bytecode, rather than the links to the checkout.
ENVIRONMENT = os.environ | {"PYTHONPATH": str(FOLDER / "installed")}
# Larger inputs are deleted after their case.
LARGEST_KEPT_INPUT = 2_000_000_000


class Result(NamedTuple):
    seconds: float
    mib: float
    output_bytes: int


def input_path(name: str) -> Path:
    path = FOLDER / "inputs" / name
    if not path.exists():
        if name.startswith("f32") and name != "f32.pt":
            input_path("f32.pt")
        partial = path.with_name(f"partial-{name}")
        subprocess.run([sys.executable, HERE / "inputs.py", name, partial], check=True, stdout=sys.stderr)
        partial.rename(path)
        os.sync()
    return path


def run_once(arguments: list[str], case: Case) -> tuple[float, float]:
    started = time.perf_counter()
    with subprocess.Popen(arguments, cwd=FOLDER / "outputs", env=ENVIRONMENT, stdout=subprocess.PIPE) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if status:
        sys.exit(f"failed: {shlex.join(arguments)}")
    return float(printed) if case.self_timed else seconds, usage.ru_maxrss / 1024


def measure_command(command: str, case: Case) -> Result:
    program, *words = shlex.split(command)
    inputs = {word: input_path(word[1:]) for word in words if word[0] == "<"}
    outputs = {word: FOLDER / "outputs" / word[1:] for word in words if word[0] == ">"}
    arguments = [*PROGRAMS.get(program, [program]), *(str((inputs | outputs).get(word, word)) for word in words)]
    runs = []
    for _ in range(1 + case.runs):
        # Only now: a virtual machine hands idle memory back to its host, and is then slow to get it again.
        for path in outputs.values():
            path.unlink(missing_ok=True)
        for path in inputs.values() if case.cold else ():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        runs.append(run_once(arguments, case))
    size = sum(path.stat().st_size for path in outputs.values())
    # Or the system would be writing this command's output to disk during the next one's turn.
    for path in outputs.values():
        if path.stem != "packed":
            path.unlink()
    seconds, mib = zip(*runs[1:], strict=True)
    return Result(statistics.median(seconds), max(mib), size)


def measure(case: Case) -> dict[str, Result]:
    results = {label: measure_command(command, case) for label, command in case.commands.items()}
    for path in (FOLDER / "inputs").iterdir():
        if path.stat().st_size > LARGEST_KEPT_INPUT:
            path.unlink()
    return results


def verdicts(case: Case, results: dict[str, Result], label: str) -> list[str]:
    found = []
    for target in (target for target in case.targets if target.ours == label):
        speedup = results[target.peer].seconds / results[label].seconds
        missed = "" if speedup >= target.speedup else ", **missed**"
        found.append(f"{speedup:.2f}× {target.peer} (target {target.speedup:.3g}{missed})")  # noqa: RUF001
    if case.most_mib and label == "weightcast" and results[label].mib > case.most_mib:
        found.append(f"**over {case.most_mib} MiB**")
    if label.endswith(" packs"):
        found.append(
            f"{results[label].output_bytes / input_path('distilgpt2.safetensors').stat().st_size:.2%} of the size"
        )
    return found


def main() -> None:
    names = sys.argv[1:] or list(CASES)
    if unknown := set(names) - set(CASES):
        sys.exit(f"unknown cases {sorted(unknown)}; choose from {', '.join(CASES)}")
    for folder in ("inputs", "outputs"):
        (FOLDER / folder).mkdir(parents=True, exist_ok=True)
    print("| Case | Program | Seconds | Peak MiB | Speed beside the peer |\n|---|---|--:|--:|---|", flush=True)
    measured = {}
    for name in names:
        case = CASES[name]
        results = measured[name] = measure(case)
        for row, (label, result) in enumerate(results.items()):
            cells = "" if row else case.title, label, f"{result.seconds:.3f}", f"{result.mib:,.0f}"
            print(f"| {' | '.join(cells)} | {'; '.join(verdicts(case, results, label))} |", flush=True)
    if "bf16" in measured:
        # Only now, because a child's peak memory starts at this process's.
        from chart import draw

        draw(CASES["bf16"].title, measured["bf16"], FOLDER / "headline.svg")


if __name__ == "__main__":
    main()
