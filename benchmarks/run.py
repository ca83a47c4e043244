"""Times the named cases, or all, prints a Markdown table, and draws the chart. docs/benchmarks.md gives the method."""

import os
import shlex
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from case import AFTER_IMPORTS, Case
from inputs import FOLDER, HERE, declared, delete, files_of, input_path, size_of

CASES = declared("CASES")
PROGRAMS = {
    "weightcast": [sys.executable, "-m", "weightcast"],
    "peer": [sys.executable, str(HERE / "peers.py")],
    # A peer whose pins need an environment of its own.
    "llmcompressor": [str(HERE.parent / ".venv-llmcompressor/bin/python"), str(HERE / "peers.py")],
    "runtimes": [str(HERE.parent / ".venv-runtimes/bin/python"), str(HERE / "peers.py")],
    "python": [sys.executable],
}
# A wheel's install, with its compiled bytecode, rather than the links to the checkout.
INSTALL = FOLDER / "installed"
# Larger inputs are deleted after their case.
LARGEST_KEPT_INPUT = 2_000_000_000


class Result(NamedTuple):
    seconds: float
    mib: float
    # Zero unless the program prints it.
    seconds_after_imports: float
    output_bytes: int


class Run(NamedTuple):
    seconds: float
    mib: float
    seconds_after_imports: float
    # User and system time of the whole process.
    cpu_seconds: float


class Command:
    """One command of a case, with its inputs made."""

    def __init__(self, text: str, case: Case) -> None:
        words = shlex.split(text)
        self._case = case
        self._inputs = {word: input_path(word[1:]) for word in words if word[0] == "<"}
        self._outputs = {word: FOLDER / "outputs" / word[1:] for word in words if word[0] == ">"}
        paths = self._inputs | self._outputs
        program, *arguments = (str(paths.get(word, word)) for word in words)
        self._arguments = [*PROGRAMS.get(program, [program]), *arguments]

    def run(self, install: Path = INSTALL) -> Run:
        # Only now: a virtual machine hands idle memory back to its host, and is then slow to get it again.
        for path in self._outputs.values():
            delete(path)
        for path in (file for given in self._inputs.values() if self._case.cold for file in files_of(given)):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        environment = os.environ | {"PYTHONPATH": str(install)}
        started = time.perf_counter()
        with subprocess.Popen(
            self._arguments, cwd=FOLDER / "outputs", env=environment, stdout=subprocess.PIPE
        ) as child:
            printed = child.stdout.read().decode()
            _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        if status:
            raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), shlex.join(self._arguments))
        after_imports = float(printed.split(AFTER_IMPORTS)[1].split()[0]) if AFTER_IMPORTS in printed else 0
        seconds = float(printed) if self._case.self_timed else seconds
        return Run(seconds, usage.ru_maxrss / 1024, after_imports, usage.ru_utime + usage.ru_stime)

    def clear_outputs(self) -> int:
        """Return their size. If they stayed, the system would write them to disk during the next command's turn."""
        size = sum(map(size_of, self._outputs.values()))
        for path in self._outputs.values():
            if path.stem != "packed":
                delete(path)
        return size


def measure_command(text: str, case: Case) -> Result:
    command = Command(text, case)
    runs = [command.run() for _ in range(1 + case.runs)]
    seconds, mib, after_imports, _ = zip(*runs[1:], strict=True)
    return Result(statistics.median(seconds), max(mib), statistics.median(after_imports), command.clear_outputs())


def measure(case: Case) -> dict[str, Result]:
    results = {label: measure_command(command, case) for label, command in case.commands.items()}
    delete_large_inputs()
    return results


def delete_large_inputs() -> None:
    for path in (FOLDER / "inputs").iterdir():
        if size_of(path) > LARGEST_KEPT_INPUT:
            delete(path)


def prepare(names: list[str]) -> None:
    if unknown := set(names) - set(CASES):
        sys.exit(f"unknown cases {sorted(unknown)}; choose from {', '.join(CASES)}")
    for folder in ("inputs", "outputs"):
        (FOLDER / folder).mkdir(parents=True, exist_ok=True)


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
    if case.most_mib and label.startswith("weightcast") and results[label].mib > case.most_mib:
        found.append(f"**over {case.most_mib} MiB**")
    if label.endswith(" packs"):
        found.append(
            f"{results[label].output_bytes / input_path('distilgpt2.safetensors').stat().st_size:.2%} of the size"
        )
    return found


def main() -> None:
    names = sys.argv[1:] or list(CASES)
    prepare(names)
    print("| Case | Program | Seconds | Peak MiB | Speed beside the peer |\n|---|---|--:|--:|---|", flush=True)
    measured = {}
    for name in names:
        case = CASES[name]
        results = measured[name] = measure(case)
        for row, (label, result) in enumerate(results.items()):
            cells = "" if row else case.title, label, f"{result.seconds:.3f}", f"{result.mib:,.0f}"
            print(f"| {' | '.join(cells)} | {'; '.join(verdicts(case, results, label))} |", flush=True)
    # Only now, because a child's peak memory starts at this process's.
    import chart

    if measured.keys() >= chart.JOBS.keys():
        chart.draw(measured, FOLDER / "headline.svg")


if __name__ == "__main__":
    main()
