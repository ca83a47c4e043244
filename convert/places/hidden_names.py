"""Hidden names for staged output.

A run holds a lock on whatever it stages, and the system releases that lock when the process dies. So a later run can
tell abandoned output, which it removes, from the output of a run that is still working.
"""

import fcntl
import os
import re
from contextlib import suppress

_MARK = ".weightcast-"
_TOKEN_BYTES = 6
# A long name is cut to this many bytes, so that its hidden name fits the usual limit of 255.
_LONGEST_STEM = 200


def hidden_name(name: str, ending: str | None = None) -> str:
    """A hidden name to use beside `name`. Without `ending` it ends in a random token."""
    return _prefix(name) + (ending or os.urandom(_TOKEN_BYTES).hex())


def _prefix(name: str) -> str:
    return "." + os.fsdecode(os.fsencode(name)[:_LONGEST_STEM]) + _MARK


def mark_in_use(descriptor: int) -> None:
    """Protect staged output from `remove_abandoned` until the descriptor is closed."""
    # A failure is harmless: on a file system without locks, `remove_abandoned` gets none either and removes nothing.
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def remove_abandoned(folder: str, name: str) -> None:
    """Remove the output that killed runs had staged for this destination."""
    staged_name = re.compile(re.escape(_prefix(name)) + f"[0-9a-f]{{{2 * _TOKEN_BYTES}}}")
    with suppress(OSError):
        for candidate in filter(staged_name.fullmatch, os.listdir(folder)):
            with suppress(OSError):
                _lock_and_remove(os.path.join(folder, candidate))


def _lock_and_remove(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        remove(path)
    finally:
        os.close(descriptor)


def remove(path: str) -> None:
    """Remove a file or a whole folder, if it exists."""
    if os.path.isdir(path):
        import shutil

        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(FileNotFoundError):
            os.unlink(path)
