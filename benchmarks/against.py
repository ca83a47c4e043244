"""Times another commit's weightcast beside the installed one, in turns: `against.py COMMIT [CASE...]`."""

import subprocess
import sys
import tempfile
from math import comb
from pathlib import Path

from case import Case, Result
from inputs import FOLDER, HERE
from run import CASES, INSTALL, Command, delete_large_inputs, prepare, summary

# How rarely chance alone may give a verdict.
CHANCE = 0.05


def install(commit: str) -> tuple[Path, list[str]]:
    """Return where the commit is installed, and the names of the cases that its own benchmarks had."""
    git = ["git", "-C", HERE.parent]
    digest = subprocess.check_output([*git, "rev-parse", "--verify", f"{commit}^{{commit}}"], text=True).strip()
    target = FOLDER / f"installed-{digest[:12]}"
    with tempfile.TemporaryDirectory() as source:
        subprocess.run(
            ["tar", "-x", "-C", source], input=subprocess.check_output([*git, "archive", digest]), check=True
        )
        if not target.exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", target, source]
            subprocess.run(pip, check=True, stdout=sys.stderr)
        listing = [sys.executable, "-c", "import run; print(*run.CASES)"]
        return target, subprocess.check_output(listing, cwd=Path(source, "benchmarks"), text=True).split()


def in_turns(text: str, case: Case, other: Path) -> list[str]:
    """Compare the other install's runs with ours, after a warm-up of each. Each goes first in half of the pairs."""
    command = Command(text, case)
    try:
        command.run(other)
    except subprocess.CalledProcessError:
        # A case may have gained a command with an option that the other commit lacks.
        return [""] * 5 + ["fails at that commit"]
    command.run(INSTALL)
    runs: dict[Path, list[Result]] = {other: [], INSTALL: []}
    for pair in range(2 * case.runs):
        for side in reversed(runs) if pair % 2 else runs:
            runs[side].append(command.run(side))
    command.clear_outputs()
    return cells(runs[other], runs[INSTALL])


def verdict(wins: int, pairs: int) -> str:
    """A sign test, which a machine whose speed drifts can't mislead."""
    fewer = min(wins, pairs - wins)
    if sum(comb(pairs, count) for count in range(fewer + 1)) / 2**pairs > CHANCE:
        return "no clear difference"
    return "faster" if 2 * wins > pairs else "**slower**"


def cells(before: list[Result], now: list[Result]) -> list[str]:
    old, new = summary(before), summary(now)
    wins = sum(ours.seconds < theirs.seconds for theirs, ours in zip(before, now, strict=True))
    return [
        f"{old.seconds:.3f}",
        f"{new.seconds:.3f}",
        f"{new.seconds / old.seconds:.2f}",
        f"{new.cpu_seconds / old.cpu_seconds:.2f}",
        f"{old.mib:,.0f} to {new.mib:,.0f}",
        f"{verdict(wins, len(now))} (quicker in {wins} of {len(now)})",
    ]


def main() -> None:
    commit, *names = sys.argv[1:]
    prepare(names)
    other, its_cases = install(commit)
    print(f"| Case | Program | Seconds at {commit} | Seconds now | Time ratio | CPU ratio | Peak MiB | Verdict |")
    print("|---|---|--:|--:|--:|--:|--:|---|", flush=True)
    for case in (CASES[name] for name in names or CASES if names or name in its_cases):
        ours = {label: text for label, text in case.commands.items() if label.startswith("weightcast")}
        for row, (label, text) in enumerate(ours.items()):
            shown = "" if row else case.title, label, *in_turns(text, case, other)
            print(f"| {' | '.join(shown)} |", flush=True)
        delete_large_inputs()


if __name__ == "__main__":
    main()
