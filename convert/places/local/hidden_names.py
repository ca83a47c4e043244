"""Hidden names for staged output.

A run holds an exclusive lock on whatever it stages, and the system releases that lock when the process dies. So a later
run can tell abandoned output, which it removes, from the output of a run that is still working.

A staged file is its own lock. A staged folder has a lock file beside it, because NFS shows other machines only the
locks on files. That file is locked before the folder is made, and is removed after it.

Output is staged in the nearest folder that exists, and any missing ones are made only as it is published. So a run that
is refused or killed leaves none behind, and no run removes a folder that another is still working in.
"""

import errno
import fcntl
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from weightcast.places.base import KEPT_SUFFIX

_MARK = ".weightcast-"
_TOKEN_BYTES = 6
# A long name is cut to this many bytes, so that its hidden name fits the usual limit of 255.
_LONGEST_STEM = 200
_STAT_BLOCK_BYTES = 512
LOCK_SUFFIX = ".lock"
# The folder beside a staged one in which other processes write files for it.
PARTS_SUFFIX = ".parts"
# The endings of the lock that a run holds while it publishes several files, and of the folder that they pass through.
PUBLISHING = "publishing"
REPLACING = "replacing"
# The ending of the folder in which --resume keeps shards.
KEPT = KEPT_SUFFIX.removeprefix(_MARK)


def hidden_name(name: str, ending: str | None = None) -> str:
    """A hidden name to use beside `name`. Without `ending` it ends in a random token."""
    return _prefix(name) + (ending or os.urandom(_TOKEN_BYTES).hex())


def path_beside(path: str, ending: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, hidden_name(name, ending))


def _prefix(name: str) -> str:
    return "." + os.fsdecode(os.fsencode(name)[:_LONGEST_STEM]) + _MARK


def is_real_folder(path: str) -> bool:
    """A link doesn't count, since it could lead to anybody's files. A failing disk raises, and is not taken for no."""
    try:
        return stat.S_ISDIR(os.lstat(path).st_mode)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ENAMETOOLONG, errno.ELOOP):
            return False
        raise


def create_locked(folder: str, name: str, mode: int, suffix: str = "") -> tuple[str, int]:
    """Create a file under a hidden name, and return its path and a descriptor that protects it until it is closed."""
    while True:
        path = os.path.join(folder, hidden_name(name) + suffix)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
        # Until it is locked the file looks abandoned. If another run has taken it for that, a new one is made.
        if mark_in_use(descriptor) and os.path.lexists(path):
            return path, descriptor
        os.close(descriptor)
        remove(path)


def mark_in_use(descriptor: int) -> bool:
    """Protect a file from `remove_abandoned` until the descriptor is closed. Return False if it is being removed."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        # On a file system without locks, `remove_abandoned` gets none either and removes nothing.
        pass
    return True


@contextmanager
def taking_turns(destination: str) -> Iterator[None]:
    """Let only one run at a time into the block, for a destination that takes several steps to publish."""
    path = path_beside(destination, PUBLISHING)
    while True:
        with open(path, "ab") as file:
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            # The run that we waited for has removed its file, and a third may already hold a new one.
            if has_name(file.fileno(), path):
                try:
                    yield
                finally:
                    remove(path)
                return


def has_name(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


def remove_abandoned(folder: str, name: str) -> None:
    """Remove the output that killed runs had staged for this destination."""
    for path in _abandoned(folder, name):
        remove(path)


def abandoned_bytes(folder: str, name: str) -> int:
    """The room that `remove_abandoned` would free."""
    total = 0
    for top in _abandoned(folder, name):
        for path in (top, *(os.path.join(inner, file) for inner, _, files in os.walk(top) for file in files)):
            with suppress(OSError):
                total += os.lstat(path).st_blocks * _STAT_BLOCK_BYTES
    return total


def _abandoned(folder: str, name: str) -> Iterator[str]:
    """Each path stays locked until the next is asked for."""
    suffixes = f"{re.escape(LOCK_SUFFIX)}|{re.escape(PARTS_SUFFIX)}"
    staged_name = f"({re.escape(prefix := _prefix(name))}[0-9a-f]{{{2 * _TOKEN_BYTES}}})({suffixes})?"
    try:
        hidden = [each for each in os.listdir(folder) if each.startswith(prefix)]
    except OSError:
        return
    for match in filter(None, (re.fullmatch(staged_name, each) for each in hidden)):
        path, lock = os.path.join(folder, match[0]), os.path.join(folder, match[1] + LOCK_SUFFIX)
        with suppress(OSError):
            descriptor = os.open(lock if os.path.lexists(lock) else path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                # A shared lock is enough to show that the owner has gone. On NFS an exclusive one would need a
                # descriptor that can write, which a read-only file does not give.
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                yield path
            finally:
                os.close(descriptor)


def remove_at_once(path: str, name: str) -> None:
    """As `remove`, for a folder that others may be using. It is renamed first, so none can add to it or take half."""
    doomed = os.path.join(os.path.dirname(path), hidden_name(name))
    with suppress(OSError):
        os.rename(path, doomed)
        remove(doomed)


def remove(path: str) -> None:
    """Remove a hidden file or folder. What can't be removed is left to a later run, and is no failure of this one."""
    with suppress(OSError):
        if os.path.isdir(path):
            import shutil

            shutil.rmtree(path, ignore_errors=True)
        else:
            os.unlink(path)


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
