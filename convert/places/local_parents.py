"""The missing folders above a destination.

Output is staged in the nearest folder that exists, and the others are made only as it is published. So a run that is
refused or killed leaves none behind, and no run removes a folder that another is still working in.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def missing_parents(path: str) -> list[str]:
    """The folders above this path that don't exist, from the outermost."""
    missing = []
    while (path := os.path.dirname(path.rstrip("/"))) and not os.path.lexists(path):
        missing.append(path)
    return missing[::-1]


def first_to_create(path: str) -> str:
    """The outermost missing folder above this path, or else the path itself."""
    return next(iter(missing_parents(path)), path)


def nearest_folder(path: str) -> str:
    """The innermost folder above this path that exists."""
    return os.path.dirname(first_to_create(path).rstrip("/")) or ("/" if path.startswith("/") else ".")


@contextmanager
def making_parents(path: str) -> Iterator[list[str]]:
    """Give the folders that were made. They are removed again if the block raises."""
    made = []
    try:
        for folder in missing_parents(path):
            # Another run may make the same folder at the same moment.
            with suppress(FileExistsError):
                os.mkdir(folder)
                made.append(folder)
        yield made
    except BaseException:
        for folder in reversed(made):
            with suppress(OSError):
                os.rmdir(folder)
        raise
