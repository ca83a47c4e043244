"""The file that --log names: one line of JSON for each job."""

import json
import os
import time

from weightcast.batches.tasks import JobResult
from weightcast.formats.common.errors import access_error, accessing
from weightcast.formats.io.local_file import write_all
from weightcast.places.local_checks import ensure_appendable
from weightcast.places.local_parents import first_to_create

_ACTION = "write the log"


class Log:
    """It has no buffer, so a line that can't be written fails once, and not again when the file is closed."""

    def __init__(self, path: str, *, dry_run: bool) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._separator = ""
        with accessing(_ACTION, path):
            if dry_run:
                ensure_appendable(first_to_create(path))
                return
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            # A full disk may have torn the last line, which must not swallow the next.
            self._separator = "\n" if _ends_within_a_line(path) else ""
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)

    def append(self, result: JobResult) -> None:
        """After a failure this does nothing, so that a batch that is stopping can still record its finished jobs."""
        if self._descriptor is None:
            return
        line = json.dumps({"time": time.strftime("%FT%TZ", time.gmtime()), **result.to_dict()})
        try:
            write_all(self._descriptor, f"{self._separator}{line}\n".encode())
        except OSError as failure:
            self.close()
            error = access_error(failure, _ACTION, self._path)
            error.remedy = "Make room for it, or name another file with --log. Running the batch again resumes it."
            raise error from failure
        self._separator = ""

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with accessing(_ACTION, self._path):
                os.close(descriptor)


def _ends_within_a_line(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK) and os.path.getsize(path)):
        return False
    with open(path, "rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() != b"\n"
