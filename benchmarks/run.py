"""Times the named cases, or all, and prints each beside its targets. docs/benchmarks.md gives the method.

The figures also go into build/bench/results.json. A run of all cases leaves the manual's page and chart beside that.
"""

import json
import operator
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import page

from case import AFTER_IMPORTS, Case, Figure, Result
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
# A command is run no further once it has taken this long. A slow peer's time varies little.
ENOUGH_SECONDS = 10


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

    def run(self, install: Path = INSTALL) -> Result:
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
        reported = {name: float(value) for name, value in re.findall(r"(?m)^figure\t(.*)\t(.*)$", printed)}
        seconds = float(printed) if self._case.self_timed else seconds
        size = sum(size_of(path) for path in self._outputs.values() if path.exists())
        return Result(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, size, reported)

    def clear_outputs(self) -> None:
        """If they stayed, the system would write them to disk during the next command's turn."""
        for path in self._outputs.values():
            if path.stem != "packed":
                delete(path)


def summary(runs: list[Result]) -> Result:
    seconds, cpu_seconds, mib, sizes, reported = zip(*runs, strict=True)
    medians = {name: median(each[name] for each in reported) for name in reported[0]}
    return Result(median(seconds), median(cpu_seconds), max(mib), sizes[-1], medians)


def measure_alone(command: Command, count: int) -> Result:
    command.run()
    runs = [command.run()]
    while len(runs) < count and sum(each.seconds for each in runs) < ENOUGH_SECONDS:
        runs.append(command.run())
    command.clear_outputs()
    return summary(runs)


def measure_in_turns(commands: dict[str, Command], count: int) -> dict[str, Result]:
    runs: dict[str, list[Result]] = {label: [] for label in commands}
    for _ in range(1 + count):
        for label, command in commands.items():
            runs[label].append(command.run())
            command.clear_outputs()
    return {label: summary(each[1:]) for label, each in runs.items()}


def measure(case: Case) -> dict[str, Result]:
    commands = {label: Command(text, case) for label, text in case.commands.items()}
    if case.in_turns:
        results = measure_in_turns(commands, case.runs)
    else:
        results = {label: measure_alone(command, case.runs) for label, command in commands.items()}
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
        if working := results[target.peer].reported.get(AFTER_IMPORTS):
            found.append(f"{working / results[label].seconds:.2f}× its time after imports")  # noqa: RUF001
    if working := results[label].reported.get(AFTER_IMPORTS):
        found.append(f"{working:.3f} s after imports")
    if case.most_mib and label.startswith("weightcast") and results[label].mib > case.most_mib:
        found.append(f"**over {case.most_mib} MiB**")
    return found


def figure_verdict(figure: Figure, results: dict[str, Result]) -> str:
    value = figure.compute(results)
    shown = f"{figure.title}: {figure.style.format(value)}"
    for bound, word, compare in ((figure.least, "least", operator.ge), (figure.most, "most", operator.le)):
        if bound is not None:
            shown += (
                f" (target at {word} {figure.style.format(bound)}{'' if compare(value, bound) else ', **missed**'})"
            )
    return shown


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
        for figure in case.figures:
            print(f"| | | | | {figure_verdict(figure, results)} |", flush=True)
        (FOLDER / "results.json").write_text(json.dumps(measured))
    if measured.keys() >= page.NEEDED:
        # Only now, because a child's peak memory starts at this process's.
        import chart

        chart.draw(measured, FOLDER / "headline.svg")
        (FOLDER / "benchmarks.md").write_text(page.filled((HERE.parent / "docs/benchmarks.md").read_text(), measured))


if __name__ == "__main__":
    main()
