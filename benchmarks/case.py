"""What a module of features/ needs to declare its benchmarks. run.py finds the modules by itself.

A module has any of these, and imports heavy libraries only inside its functions, since peers are timed with imports:

- `CASES`, by name. In a command, `<name` is an input, and `>name` an output that is deleted before each run. Either
  may be a file or a folder, and an input may be the program itself. An output whose stem is `packed` stays for the
  case's later commands.
- `INPUTS`, by name: functions that write an input to the path that they are given. Every module can use them.
- Peers: functions of strings. The command `peer MODULE.FUNCTION ARGUMENT...` runs one in a process of its own.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

AFTER_IMPORTS = "after imports"


class Result(NamedTuple):
    """Of one run of a command, or the medians of several. Memory is then the highest peak."""

    seconds: float
    # User and system time of the whole process.
    cpu_seconds: float
    mib: float
    output_bytes: int
    # What the program itself has measured, and passed to `report`.
    reported: dict[str, float]


class Target(NamedTuple):
    """`ours` must be at least `speedup` times as fast as `peer`."""

    peer: str
    speedup: float
    ours: str = "weightcast"


class Figure(NamedTuple):
    """Anything else that a case shows, such as a size or a share. It is computed from the results, by their labels."""

    title: str
    compute: Callable[[dict[str, Result]], float]
    style: str = "{:.2f}"
    least: float | None = None
    most: float | None = None


class Case(NamedTuple):
    title: str
    commands: dict[str, str]
    targets: tuple[Target, ...] = ()
    most_mib: int | None = None
    cold: bool = False
    # The commands print their own time, from after their imports.
    self_timed: bool = False
    runs: int = 5
    figures: tuple[Figure, ...] = ()
    # The commands take turns, so that a drift of the machine's speed can't decide between close times. Their
    # outputs should have like sizes, since a virtual machine is slow to get back memory that it has just given up.
    in_turns: bool = False


def ours(source: str, options: str, output: str = "out.safetensors") -> str:
    return f"weightcast convert <{source} >{output} --no-fsync {options}"


def report(name: str, value: float) -> None:
    """A program calls this to put a figure into its `Result.reported`."""
    print(f"figure\t{name}\t{value}", flush=True)


@contextmanager
def after_imports() -> Iterator[None]:
    """Encloses a peer's work, so that the table shows that time beside the time of the whole process."""
    started = time.perf_counter()
    yield
    report(AFTER_IMPORTS, time.perf_counter() - started)
