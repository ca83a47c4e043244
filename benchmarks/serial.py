"""Measures how much of a worker's time no second worker could share: `serial.py SOURCE OUTPUT OPTION...`.

A child converts with one worker, and this process looks at it at random moments, thousands of times a second. It reads
the word in the child's memory that says whether the GIL is taken, and a byte that says whether the worker is in its
turn: taking a unit, which may spill, or committing one, which writes. Only the time inside the pipeline's runs counts.
With one worker nothing waits, so the shares are those of Amdahl's law. What contention adds shows in `second-core`.

With no arguments, it measures a load whose shares are known from a clock. Both need Linux, and two idle cores.
"""

import ctypes
import hashlib
import mmap
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from case import report
from features.cores import command

OUTSIDE, WORKING, IN_TURN = range(3)
# The first bytes of the interpreter's state, among which it keeps the GIL.
STATE_BYTES = 128 << 10
phase = mmap.mmap(-1, 1)


class Shares(NamedTuple):
    """As shares of the worker's time."""

    gil: float
    # Only the part without the GIL, so that nothing counts twice. Nearly all of it is the system's `write`.
    turn: float


def address_of_gil() -> int:
    """It is the word that is 1 in a copy made with the GIL, and 0 in one made without."""
    state = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))
    held, released = ((ctypes.c_int * (STATE_BYTES // 4))() for _ in range(2))
    # Only the first kind of library keeps the GIL during a call.
    for library, copy in ((ctypes.PyDLL(None), held), (ctypes.CDLL(None), released)):
        library.memcpy(copy, ctypes.c_void_p(state), ctypes.c_size_t(STATE_BYTES))
    [index] = (index for index, word in enumerate(held) if (word, released[index]) == (1, 0))
    return state + 4 * index


def sampled(load: Callable[[], object]) -> Shares:
    address, seen = address_of_gil(), Counter()
    if not (child := os.fork()):
        load()
        os._exit(0)
    memory = os.open(f"/proc/{child}/mem", os.O_RDONLY)
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        time.sleep(random.uniform(0, 100e-6))
        if now := phase[0]:
            seen["gil" if any(os.pread(memory, 4, address)) else now] += 1
    os.close(memory)
    if ended[1]:
        sys.exit("The load failed.")
    return Shares(seen["gil"] / seen.total(), seen[IN_TURN] / seen.total())


def marked(during: int, function: Callable) -> Callable:
    def call(*arguments: object) -> object:
        earlier, phase[0] = phase[0], during
        try:
            return function(*arguments)
        finally:
            phase[0] = earlier

    return call


def convert(arguments: list[str]) -> None:
    from weightcast.engine import pipeline
    from weightcast.engine import units as cutting

    def units_in_turn(*arguments: object) -> Iterator:
        return iter(marked(IN_TURN, partial(next, units(*arguments), None)), None)

    # The lone worker takes pieces of the size that many workers would.
    cutting.FEW_THREADS = 0
    units, pipeline.units = pipeline.units, units_in_turn
    pipeline._Run._commit = marked(IN_TURN, pipeline._Run._commit)  # noqa: SLF001
    pipeline.Pipeline.run = marked(WORKING, pipeline.Pipeline.run)
    command(*arguments, "--threads", "1")


def known_load() -> None:
    """A Python loop holds the GIL, and hashing a large buffer does not. Each is about as short as a unit's steps."""
    data, spent = bytes(1 << 20), [0.0, 0.0, 0.0]
    steps = (
        partial(sum, range(2000)),
        marked(IN_TURN, partial(hashlib.sha256, data[: 64 << 10])),
        partial(hashlib.sha256, data),
    )
    phase[0] = WORKING
    while sum(spent) < 1:
        for number, step in enumerate(steps):
            started = time.perf_counter()
            step()
            spent[number] += time.perf_counter() - started
    phase[0] = OUTSIDE
    report("clocked gil", spent[0] / sum(spent))
    report("clocked turn", spent[1] / sum(spent))


def main() -> None:
    found = sampled(partial(convert, sys.argv[1:]) if sys.argv[1:] else known_load)
    report("gil", found.gil)
    report("turn", found.turn)


if __name__ == "__main__":
    main()
