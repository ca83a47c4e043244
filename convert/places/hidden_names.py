"""Hidden names for staged output. Its maker holds a lock on it, so what a killed run left can be told and removed."""

import fcntl
import os
import re
from contextlib import suppress

_MARK = ".weightcast-"
_TOKEN_BYTES = 6
# Leaves room for the rest within the usual 255 bytes.
_LONGEST_STEM = 200


def hidden_name(name: str, ending: str | None = None) -> str:
    return _prefix(name) + (ending or os.urandom(_TOKEN_BYTES).hex())


def _prefix(name: str) -> str:
    return "." + os.fsdecode(os.fsencode(name)[:_LONGEST_STEM]) + _MARK


def claim(descriptor: int) -> None:
    # Where locks don't work, nobody can take one to sweep either.
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def sweep(folder: str, name: str) -> None:
    """Remove what dead runs staged for this destination."""
    staged = re.compile(re.escape(_prefix(name)) + f"[0-9a-f]{{{2 * _TOKEN_BYTES}}}")
    with suppress(OSError):
        for litter in filter(staged.fullmatch, os.listdir(folder)):
            with suppress(OSError):
                _remove_unclaimed(os.path.join(folder, litter))


def _remove_unclaimed(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        remove(path)
    finally:
        os.close(descriptor)


def remove(path: str) -> None:
    if os.path.isdir(path):
        import shutil

        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(FileNotFoundError):
            os.unlink(path)
