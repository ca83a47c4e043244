"""Every expected failure: a cause, the place where it was found, and a remedy."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from weightcast.formats.common.wording import printable, quoted, without_signatures


class Error(Exception):
    """The base of everything that weightcast refuses.

    `cause` says what is wrong, and `remedy` what to do. A remedy names an option by its flag, so for --keep pass
    `keep=`. `path` and `tensor` say where the fault lies, or are None. Running out of memory, threads or file
    descriptors raises an Error too, which is also a MemoryError, a RuntimeError or an OSError.
    """

    default_remedy = ""
    # A tensor is named as in the source, which is what patterns see, unless the fault lies in its new name.
    is_about_new_name = False

    def __init__(
        self, cause: str, remedy: str | None = None, *, path: str | None = None, tensor: str | None = None
    ) -> None:
        self.cause = without_signatures(cause)
        Exception.__init__(self, self.cause)
        self.remedy = self.default_remedy if remedy is None else remedy
        self.path = path
        self.tensor = tensor

    def at(self, *, path: str | None = None, tensor: str | None = None) -> Self:
        """Add what an outer caller knows of the place. The innermost knowledge wins."""
        self.path = path if self.path is None else self.path
        self.tensor = tensor if self.tensor is None else self.tensor
        return self

    def to_dict(self) -> dict[str, str | None]:
        facts = {name: getattr(self, name) for name in ("cause", "remedy", "path", "tensor")}
        facts = {name: text and without_signatures(str(text)) for name, text in facts.items()}
        return {"type": type(self).__name__, "message": str(self), **facts}

    def __str__(self) -> str:
        place = "" if self.path is None else f"{self.path}: "
        place += "" if self.tensor is None else f"tensor {quoted(self.tensor)}: "
        return "\n".join(printable(line) for line in (place + self.cause, self.remedy) if line)

    def __reduce__(self) -> tuple[Any, ...]:
        # OSError keeps `errno` outside of `__dict__`.
        return type(self), (self.cause,), self.__dict__ | ({"errno": self.errno} if isinstance(self, OSError) else {})


class DamagedError(Error):
    """The input is cut short, fails a checksum or breaks its format's rules."""

    default_remedy = "The file is damaged. Download or copy it again, or save it anew."


class UnsupportedError(Error):
    """The input may be sound, but weightcast or the target format can't handle it."""


class UnknownFormatError(UnsupportedError):
    """The input is in no built-in format, though a plug-in may know it."""


class CastOverflowError(Error, OverflowError):
    """A value is too large for the target dtype."""


class DestinationExistsError(Error, FileExistsError):
    """Something is at the destination already, and may not be replaced."""

    default_remedy = "Pass --overwrite to replace it, or choose another name."


class MissingTensorError(Error, KeyError):
    """No tensor has the name that was asked for."""

    default_remedy = "`weightcast inspect --all` lists the names."


class OptionError(Error, ValueError):
    """An argument is wrong, whatever the input holds."""


class CancelledError(Error):
    """The caller's `cancel` event was set."""


class FileAccessError(Error, OSError):
    """The system refused to read or write. `errno` is the system's."""


class MissingFileError(FileAccessError, FileNotFoundError):
    pass


class OutOfMemoryError(Error, MemoryError):
    default_remedy = "Lower --threads or --chunk-bytes, run fewer jobs at once, or give the process more memory."


class OutOfThreadsError(Error, RuntimeError):
    default_remedy = "Pass --threads 1, or raise the limits on processes and memory (`ulimit -u`, `ulimit -v`)."


_NO_MEMORY = "the process has run out of memory"
_NO_ROOM = "Free some space, or write to another disk."
_NO_PERMISSION = "Check the permissions of the file and its folder."
_SYSTEM_REMEDIES: dict[int | None, str] = {
    errno.ENOENT: "Check the path.",
    errno.ENOTDIR: "Check the path.",
    errno.EACCES: _NO_PERMISSION,
    errno.EPERM: _NO_PERMISSION,
    errno.EROFS: "Write to another disk.",
    errno.ENOSPC: _NO_ROOM,
    errno.EDQUOT: _NO_ROOM,
    errno.EMFILE: "Close other files, or raise the limit on open files with `ulimit -n`.",
    errno.ENFILE: "The whole system has too many files open. Close some, and try again.",
    errno.ENOMEM: OutOfMemoryError.default_remedy,
    errno.EPIPE: "The program that was reading the output has stopped. Discard what it got.",
    errno.EFBIG: "Raise the limit on file size, or write to another disk.",
}


def destination_exists(path: str) -> DestinationExistsError:
    return DestinationExistsError("the destination exists", path=path)


def closed_error(path: str) -> OptionError:
    return OptionError("the checkpoint is closed", "Read it inside its `with` block.", path=path)


def access_error(error: OSError, action: str, path: str | None) -> FileAccessError:
    kind = MissingFileError if error.errno == errno.ENOENT else FileAccessError
    remedy = _SYSTEM_REMEDIES.get(error.errno, "Check the path and the disk, then try again.")
    wrapped = kind(f"can't {action}: {error.strerror or error}", remedy, path=path)
    wrapped.errno = error.errno
    return wrapped


@contextmanager
def accessing(action: str, path: str) -> Iterator[None]:
    """Turn the system's errors into ours."""
    try:
        yield
    except Error:
        raise
    except OSError as error:
        raise access_error(error, action, path) from (None if _shows_signature(error) else error)


def _shows_signature(error: BaseException) -> bool:
    """Whether a traceback with this cause would show a signed URL, as that of a file object that reads one may."""
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    return any(without_signatures(text) != text for text in map(str, chain))


def is_shortage(error: BaseException) -> bool:
    """Whether the process has run out of descriptors or memory, which says nothing about any file."""
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def is_circumstantial(error: Error) -> bool:
    """Whether an outage, a shortage or cancelling is the cause. The file must then not be taken for absent."""
    is_outage = isinstance(error, OSError) and error.errno == errno.ETIMEDOUT
    return is_outage or is_shortage(error) or isinstance(error, CancelledError)


# The next two enclose the reading of each array, which generators would slow.


class explaining_shortages:
    """Turn a lack of memory, threads or descriptors into our errors. It may strike anywhere, even in an import."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, Error):
            return
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
            raise OutOfMemoryError(_NO_MEMORY) from error
        # Python has no class for this error.
        if isinstance(error, RuntimeError) and "can't start new thread" in str(error):
            raise OutOfThreadsError("the system has no more threads for this process") from error
        if isinstance(error, OSError) and is_shortage(error):
            raise access_error(error, "go on", None) from error


class located:
    """Say where any error in the block lies."""

    def __init__(self, *, path: str | None = None, tensor: str | None = None) -> None:
        self._path = path
        self._tensor = tensor

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Error):
            error.at(path=self._path, tensor=self._tensor)
