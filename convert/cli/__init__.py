"""The `weightcast` command: a thin shell over the library."""

import gc
import os
import signal
import sys
from types import FrameType


def _terminate(number: int, frame: FrameType | None) -> None:
    """Unwind as for Ctrl-C, so that staged output is removed."""
    raise SystemExit(128 + number)


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, _terminate)
    # Parsing an index makes millions of objects that all stay alive, and collecting among them only takes time.
    gc.set_threshold(1_000_000)
    # We multiply no matrices, and idle BLAS threads would spin on the cores that we need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    from weightcast.cli.commands import weightcast

    try:
        weightcast(prog_name="weightcast")
    finally:
        # Python would otherwise look through every object for cycles as it exits.
        gc.freeze()
