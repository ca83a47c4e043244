"""Times the named cases, or all, prints a Markdown table, and draws the chart. docs/benchmarks.md gives the method."""

import os
import shlex
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

from case import AFTER_IMPORTS, Case
from inputs import FOLDER, HERE, declared, delete, files_of, input_path, size_of

CASES = declared("CASES")
PROGRAMS = {
    "weightcast": [sys.executable, "-m", "weightcast"],
    "peer": [sys.executable, str(HERE / "peers.py")],
    # A peer whose pins need an environment of its own.
    "llmcompressor": [str(HERE.parent / ".venv-llmcompressor/bin/python"), str(HERE / "peers.py")],
    "python": [sys.executable],
}
# A wheel's install, with its compiled bytecode, rather than the links to the checkout.
ENVIRONMENT = os.environ | {"PYTHONPATH": str(FOLDER / "installed")}
# Larger inputs are deleted after their case.
LARGEST_KEPT_INPUT = 2_000_000_000


class Result(NamedTuple):
    seconds: float
    mib: float
    # Zero unless the program prints it.
    seconds_after_imports: float
    output_bytes: int


def run_once(arguments: list[str], case: Case) -> tuple[float, float, float]:
    started = time.perf_counter()
    with subprocess.Popen(arguments, cwd=FOLDER / "outputs", env=ENVIRONMENT, stdout=subprocess.PIPE) as process:
        printed = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if status:
        sys.exit(f"failed: {shlex.join(arguments)}")
    after_imports = float(printed.split(AFTER_IMPORTS)[1].split()[0]) if AFTER_IMPORTS in printed else 0
    return float(printed) if case.self_timed else seconds, usage.ru_maxrss / 1024, after_imports


def measure_command(command: str, case: Case) -> Result:
    program, *words = shlex.split(command)
    inputs = {word: input_path(word[1:]) for word in words if word[0] == "<"}
    outputs = {word: FOLDER / "outputs" / word[1:] for word in words if word[0] == ">"}
    arguments = [*PROGRAMS.get(program, [program]), *(str((inputs | outputs).get(word, word)) for word in words)]
    runs = []
    for _ in range(1 + case.runs):
        # Only now: a virtual machine hands idle memory back to its host, and is then slow to get it again.
        for path in outputs.values():
            delete(path)
        for path in (file for given in inputs.values() if case.cold for file in files_of(given)):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        runs.append(run_once(arguments, case))
    size = sum(map(size_of, outputs.values()))
    # Or the system would be writing this command's output to disk during the next one's turn.
    for path in outputs.values():
        if path.stem != "packed":
            delete(path)
    seconds, mib, after_imports = zip(*runs[1:], strict=True)
    return Result(statistics.median(seconds), max(mib), statistics.median(after_imports), size)


def measure(case: Case) -> dict[str, Result]:
    results = {label: measure_command(command, case) for label, command in case.commands.items()}
    for path in (FOLDER / "inputs").iterdir():
        if size_of(path) > LARGEST_KEPT_INPUT:
            delete(path)
    return results


def verdicts(case: Case, results: dict[str, Result], label: str) -> list[str]:
    found = []
    for target in (target for target in case.targets if target.ours == label):
        speedup = results[target.peer].seconds / results[label].seconds
        missed = "" if speedup >= target.speedup else ", **missed**"
        found.append(f"{speedup:.2f}× {target.peer} (target {target.speedup:.3g}{missed})")  # noqa: RUF001
        if working := results[target.peer].seconds_after_imports:
            found.append(f"{working / results[label].seconds:.2f}× its time after imports")  # noqa: RUF001
    if results[label].seconds_after_imports:
        found.append(f"{results[label].seconds_after_imports:.3f} s after imports")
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
