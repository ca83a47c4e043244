"""What a batch records, as JSON Lines, since appending survives any crash.

In the state file, the last record of each destination counts. The file that --log names has a line for each job.
"""

import fcntl
import hashlib
import json
import os
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cache, lru_cache
from io import FileIO
from types import UnionType
from typing import Any, Literal, NotRequired, TypedDict, Union, get_args, get_origin, get_type_hints, is_typeddict

from weightcast.batches.jobs import OPTIONS, Job
from weightcast.batches.ownership import OutputRecord
from weightcast.batches.tasks import JobResult, TaskResult
from weightcast.formats.common.errors import OptionError, UnsupportedError, access_error, accessing
from weightcast.formats.common.remarks import Code, warning
from weightcast.formats.io.local_file import sync, write_all
from weightcast.models.open import ABSENT, source_versions, version_digest
from weightcast.places import is_url, place_at
from weightcast.places.local.checks import ensure_appendable
from weightcast.places.local.hidden_names import first_to_create

_HEADER = {"weightcast_batch_state": 1}
_ACTION = "write the log"

_fields = cache(get_type_hints)


class Writing(TypedDict):
    """What a step of a chain is made from."""

    inputs: str | None
    # The output of an earlier step, or the chain's `delta_from`. It is None for a step that is whole.
    base: str | None
    # Only for the chain's `delta_from`.
    base_version: str | None


class StepRecord(TypedDict):
    chain: str
    source: str
    written: Writing | None
    # A writing that was begun, and may have replaced the output without our learning of it.
    begun: Writing | None


class JobRecord(TypedDict):
    # A digest of the source's version and the job's options, by which a later run tells whether either has changed.
    # It is None from the start of the job until its result is recorded, so an interrupted job is never skipped.
    inputs: str | None
    output: OutputRecord
    output_bytes: NotRequired[int]
    # The version of each input other than the source, such as an adapter, by its relative path.
    other_inputs: NotRequired[dict[str, str]]
    # A run that skips the job repeats them, since the run that did the job may never have got to its summary.
    warnings: NotRequired[list[str]]
    warning_codes: NotRequired[list[Code]]
    step: NotRequired[StepRecord]


def is_intact(record: JobRecord, versions: dict[str, str]) -> bool:
    """Whether the output, which has these versions, is as it was recorded."""
    return bool(versions) and versions == {name: file["version"] for name, file in record["output"].items()}


def skipped(source: str, destination: str, record: JobRecord) -> JobResult:
    size, warnings = record.get("output_bytes"), tuple(record.get("warnings", ()))
    remarks = tuple(map(warning, record.get("warning_codes", ()), warnings))
    return JobResult(source, destination, "skipped", output_bytes=size, warnings=warnings, remarks=remarks)


def version_if_any(path: str) -> str:
    place = place_at(path)
    return version_digest(place) if place.versions() else ABSENT


class State:
    def __init__(self, path: str | None, resources: ExitStack, *, read_only: bool) -> None:
        """With no path, nothing is remembered. The file stays open and locked until `resources` is closed."""
        self._path = path
        self._records: dict[str, JobRecord] = {}
        self._file: FileIO | None = None
        # The outputs of one source ask for its versions in a row, and those may take requests.
        self._source_versions = lru_cache(2)(lambda path, uses_config: source_versions(place_at(path), uses_config))
        if path is None:
            return
        with accessing("use the state file (--state names another)", path):
            if read_only:
                ensure_appendable(path)
                if not os.path.exists(path):
                    return
            self._file = resources.enter_context(FileIO(path, "r" if read_only else "a+"))
            resources.callback(_unlock, self._file)
            self._load(self._file, read_only)

    def _load(self, file: FileIO, read_only: bool) -> None:
        try:
            if not read_only:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UnsupportedError("another batch is using this state file", "Wait for it.", path=self._path) from None
        except OSError:
            # Some network file systems have no locks.
            pass
        file.seek(0)
        data = file.read()
        documents = [_parsed(line) for line in data.splitlines()]
        if data and documents[0] != _HEADER:
            raise OptionError(
                "this is not a state file that this weightcast knows", "Name another with --state.", path=self._path
            )
        for document in documents[1:]:
            # A damaged record is as good as a torn one, and the one before it counts.
            if _is_a(JobRecord, document):
                self._records[str(document.pop("destination", ""))] = document
        if not read_only and not data.endswith(b"\n"):
            # A crash may have torn the last line, which must not swallow the next.
            write_all(file.fileno(), b"\n" if data else json.dumps(_HEADER).encode() + b"\n")

    def get(self, destination: str) -> JobRecord | None:
        return self._records.get(self.relative(destination))

    def steps(self) -> dict[str, StepRecord]:
        """What is recorded of the steps of all chains, by their destinations."""
        return {self.absolute(path): record["step"] for path, record in self._records.items() if "step" in record}

    def inputs_of(self, job: Job) -> str:
        """The digest for `JobRecord`. Bases don't change the values, and those that were read are further inputs."""
        left_out = ("base", "delta_from") if job.chain else ("base",)
        options = {
            key: self._recorded(key, value)
            for key, value in sorted(job.options.items())
            if OPTIONS[key].changes_output and key not in left_out
        }
        uses_config = any(OPTIONS[key].reads_config for key in options)
        described = json.dumps([self._source_versions(job.source, uses_config), options])
        return hashlib.sha256(described.encode()).hexdigest()

    def _recorded(self, option: str, value: Any) -> Any:
        if not OPTIONS[option].kind.is_path:
            return value
        return self.relative(value) if isinstance(value, str) else list(map(self.relative, value))

    def has_same_other_inputs(self, record: JobRecord) -> bool:
        return all(version_if_any(self.absolute(path)) == old for path, old in record.get("other_inputs", {}).items())

    def record_of(self, found: TaskResult, inputs: str) -> JobRecord:
        """For a job that has succeeded."""
        result = found.result
        record = JobRecord(inputs=inputs, output=found.output or {}, output_bytes=result.output_bytes or 0)
        if found.other_inputs:
            record["other_inputs"] = {self.relative(path): each for path, each in found.other_inputs.items()}
        if result.warnings:
            record["warnings"] = list(result.warnings)
            record["warning_codes"] = [each.code for each in result.remarks if each.level == "warning"]
        return record

    def put(self, records: Iterable[tuple[str, JobRecord]]) -> None:
        if self._path is None or self._file is None:
            return
        lines = [json.dumps({"destination": self.relative(path), **record}) + "\n" for path, record in records]
        with accessing("write", self._path):
            write_all(self._file.fileno(), "".join(lines).encode())
            sync(self._file.fileno())

    def relative(self, path: str) -> str:
        """A path as it is recorded. It starts from the state file, so that a project's folder can be moved."""
        if is_url(path) or self._path is None:
            return path.rstrip("/")
        return os.path.relpath(path, os.path.dirname(os.path.abspath(self._path)))

    def absolute(self, recorded: str) -> str:
        if is_url(recorded) or self._path is None:
            return recorded
        return os.path.normpath(os.path.join(os.path.dirname(os.path.abspath(self._path)), recorded))


def _unlock(file: FileIO) -> None:
    """A process pool that was started meanwhile shares the descriptor, and would otherwise keep the lock."""
    with suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_UN)


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _is_a(hint: Any, value: Any) -> bool:
    """Whether a value from JSON has this type. A record may have further keys."""
    container, inner = get_origin(hint), get_args(hint)
    if is_typeddict(hint):
        return isinstance(value, dict) and all(
            _is_a(each, value[key]) if key in value else key in hint.__optional_keys__
            for key, each in _fields(hint).items()
        )
    if container in (Union, UnionType):
        return any(_is_a(each, value) for each in inner)
    if container in (list, dict):
        items = value.values() if isinstance(value, dict) else value
        return isinstance(value, container) and all(_is_a(inner[-1], item) for item in items)
    # A later release may have more codes.
    return isinstance(value, str if container is Literal else hint)


class Log:
    """It has no buffer, so a line that can't be written fails once, and not again when the file is closed."""

    def __init__(self, path: str, *, dry_run: bool) -> None:
        self._path = path
        self._file: FileIO | None = None
        self._separator = ""
        with accessing(_ACTION, path):
            if dry_run:
                ensure_appendable(first_to_create(path))
                return
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            # A full disk may have torn the last line, which must not swallow the next.
            self._separator = "\n" if _ends_within_a_line(path) else ""
            self._file = FileIO(path, "a")

    def append(self, result: JobResult) -> None:
        """After a failure this does nothing, so that a batch that is stopping can still record its finished jobs."""
        if self._file is None or self._file.closed:
            return
        line = json.dumps({"time": time.strftime("%FT%TZ", time.gmtime()), **result.to_dict()})
        try:
            write_all(self._file.fileno(), f"{self._separator}{line}\n".encode())
        except OSError as failure:
            self.close()
            error = access_error(failure, _ACTION, self._path)
            error.remedy = "Make room for it, or name another file with --log. Running the batch again resumes it."
            raise error from failure
        self._separator = ""

    def close(self) -> None:
        if self._file is not None:
            with accessing(_ACTION, self._path):
                self._file.close()


def _ends_within_a_line(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK) and os.path.getsize(path)):
        return False
    with open(path, "rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() != b"\n"
