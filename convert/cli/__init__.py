"""The `weightcast` command: a thin shell over the library."""

import gc
import os
import signal
from types import FrameType


def _terminate(number: int, frame: FrameType | None) -> None:
    """Unwind as for Ctrl-C, so that staged output is removed."""
    raise SystemExit(128 + number)


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, _terminate)
    # A plan has about ten objects for each tensor. They all stay alive, and collecting among them only takes time.
    gc.set_threshold(2_000_000)
    # We multiply no matrices, and idle BLAS threads would spin on the cores that we need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from weightcast.cli import streams
    from weightcast.cli.commands import weightcast
    from weightcast.cli.running import FAILED, print_error

    streams.install()
    try:
        weightcast(prog_name="weightcast")
    except SystemExit as ending:
        # The help and the version are printed by click, which doesn't look for this.
        if not ending.code and (lost := streams.lost_output()):
            print_error(lost)
            raise SystemExit(FAILED) from None
        raise
    finally:
        # Python would otherwise look through every object for cycles as it exits.
        gc.freeze()
