"""Turns a jobs file into single conversions, and checks all of it before any runs."""

import fnmatch
import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from weightcast.batches.suggestions import explain_wrong_jobs_file
from weightcast.common.options import FLAG, TEXT, from_keywords
from weightcast.common.toml_files import ensure_known_keys, ensure_type, load_toml
from weightcast.formats.common.errors import Error, OptionError, located
from weightcast.formats.common.wording import quoted
from weightcast.models.file_names import SUMS_SUFFIX
from weightcast.places import ensure_unsigned, is_url, place_at
from weightcast.places.base import PROJECTOR_PREFIX, Place
from weightcast.planning.destination import Destination, OutputOptions
from weightcast.planning.plan import convert_options, parse_options

OPTIONS = convert_options()
# A flag that is on by default may also be turned off as on the command line, with `no_fsync = true`.
_NEGATED = {f"no_{name}": name for name, option in OPTIONS.items() if option.default is True}
_KEY_KINDS = {
    "source": TEXT,
    "destination": TEXT,
    **dict.fromkeys(_NEGATED, FLAG),
    **{name: option.kind for name, option in OPTIONS.items()},
}
_PLACEHOLDER = re.compile(r"\{([^{}]*)\}")
_MAGIC = re.compile(r"[*?[]")


class Job(NamedTuple):
    """One conversion of a batch."""

    source: str
    destination: str
    options: dict[str, Any]
    # Where in the file it comes from.
    place: str
    # The source as the file has it.
    pattern: str = ""

    def output_place(self, written: Collection[str] = ()) -> Place:
        """The place that holds all that this job writes. Only the names that it has `written` show a vision part."""
        destination = Destination(place_at(self.destination, writing=True), from_keywords(OutputOptions, self.options))
        return (destination.with_projector() if self.projector_name in written else destination).place

    @property
    def projector_name(self) -> str:
        return PROJECTOR_PREFIX + self.destination.rpartition("/")[2]

    def lacks_sums(self, versions: dict[str, str]) -> bool:
        """Whether the sums of a single file have gone. Those of any other output are among its `versions`."""
        is_wanted = bool(self.options.get("checksums")) and "" in versions
        return is_wanted and not place_at(self.destination + SUMS_SUFFIX).is_file()


def read_jobs(path: str) -> list[Job]:
    try:
        root = load_toml(path)
    except Error as error:
        explain_wrong_jobs_file(error, path)
        raise
    with located(path=path):
        ensure_known_keys(root, ("defaults", "job"), "the top level")
        ensure_type(root.get("job", []), (list,), "`job`, written as [[job]],")
        return make_jobs(root.get("job", []), root.get("defaults", {}), os.path.dirname(os.path.abspath(path)))


def make_jobs(tables: Iterable[object], defaults: object, folder: str) -> list[Job]:
    shared = _checked_table(defaults, "[defaults]")
    jobs: list[Job] = []
    for number, table in enumerate(tables, start=1):
        place = f"job {number}"
        settings = shared | _checked_table(table, place)
        try:
            jobs += _expand(settings, folder, place)
        except OptionError as error:
            raise OptionError(f"{place}: {error.cause}", error.remedy) from None
    if not jobs:
        raise OptionError("there are no jobs", "Add a [[job]] with a source and a destination.")
    _ensure_independent(jobs)
    return jobs


def _checked_table(table: Any, place: str) -> dict[str, Any]:
    ensure_type(dict(table) if isinstance(table, Mapping) else table, (dict,), place)
    settings = {str(key).replace("-", "_"): _plain(value) for key, value in table.items() if value is not None}
    ensure_known_keys(settings, _KEY_KINDS, place)
    for key, value in settings.items():
        ensure_type(value, _KEY_KINDS[key].toml_types, f"{key} in {place}")
        for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            ensure_type(item, _KEY_KINDS[key].item_types, f"each entry of {key} in {place}")
    for negated in _NEGATED.keys() & settings.keys():
        settings[_NEGATED[negated]] = not settings.pop(negated)
    return settings


def _plain(value: object) -> object:
    """What a program passes, as TOML would give it."""
    if isinstance(value, os.PathLike | str):
        return str(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _expand(settings: dict[str, Any], folder: str, place: str) -> Iterator[Job]:
    for key in ("source", "destination"):
        if not settings.get(key):
            raise OptionError(f"there is no {key}")
        if "\0" in settings[key]:
            raise OptionError(f"the {key} holds NUL")
    pattern, template = settings.pop("source"), settings.pop("destination")
    for key, value in settings.items():
        if OPTIONS[key].kind.is_path:
            settings[key] = (
                _absolute(value, folder) if isinstance(value, str) else [_absolute(each, folder) for each in value]
            )
    sources = _sources_named(pattern, folder)
    if not sources:
        raise OptionError(f"the source {quoted(pattern)} matches nothing", f"Relative paths start from {folder}.")
    destinations = {source: _absolute(_fill(template, source), folder) for source in sources}
    # A pattern may also match what an earlier run made from its other matches.
    made = {path.rstrip("/") for source, path in destinations.items() if path.rstrip("/") != source and "{" in template}
    first = sources[0]
    destination = parse_options(first, destinations[first], settings).destination
    # This refuses a suffix that names no format.
    destination.is_folder(source_is_folder=not os.path.isfile(first) or first.endswith(".json"))
    return (Job(source, path, settings, place, pattern) for source, path in destinations.items() if source not in made)


def _absolute(path: str, folder: str) -> str:
    if is_url(path):
        return path
    return os.path.normpath(os.path.join(folder, os.path.expanduser(path))) + "/" * path.endswith("/")


def _fill(template: str, source: str) -> str:
    parent, _, name = source.rstrip("/").rpartition("/")
    stem, suffix = os.path.splitext(name)
    # A folder such as Llama-3.1-8B has dots but no suffix.
    has_suffix = suffix[1:].isalpha() if is_url(source) else not os.path.isdir(source)
    fields = {"stem": stem if has_suffix else name, "name": name, "parent": parent.rpartition("/")[2]}

    def field(match: re.Match[str]) -> str:
        if match[1] not in fields:
            raise OptionError(
                f"the destination has the unknown field {quoted(match[0])}", "Use {stem}, {name} or {parent}."
            )
        return fields[match[1]]

    return _PLACEHOLDER.sub(field, template)


def _ensure_independent(jobs: list[Job]) -> None:
    """Jobs run in any order, so none may write where another reads or writes."""
    writers: dict[str, Job] = {}
    for job in jobs:
        if (other := writers.setdefault(_canonical(job.destination), job)) is not job:
            raise OptionError(
                f"{_label(other)} and {_label(job)} have one destination, {job.destination}",
                "Put {stem} or {parent} in the destination.",
            )
    for job in jobs:
        for path in (_canonical(job.source), _canonical(job.destination).rpartition("/")[0]):
            while path and writers.get(path, job) is job:
                path = path.rpartition("/")[0]
            if path:
                raise OptionError(
                    f"{_label(job)} needs {writers[path].destination}, which {_label(writers[path])} writes",
                    "Run them as two batches.",
                )


def _canonical(path: str) -> str:
    return path.rstrip("/") if is_url(path) else os.path.realpath(path)


def _label(job: Job) -> str:
    return f"{job.place} ({job.source})"


def _sources_named(pattern: str, folder: str) -> list[str]:
    """On disk or in a store. A plain path stands for itself even if it is absent, which then fails only its job."""
    ensure_unsigned(pattern)
    if is_url(pattern):
        return _expand_remote(pattern.rstrip("/"))
    pattern = os.path.expanduser(pattern)
    is_plain = not _MAGIC.search(pattern) or os.path.exists(os.path.join(folder, pattern))
    matches = [pattern] if is_plain else glob.glob(pattern, root_dir=folder, recursive=True)
    return sorted({os.path.normpath(os.path.join(folder, match)) for match in matches})


def _expand_remote(pattern: str) -> list[str]:
    magic = _MAGIC.search(pattern)
    if magic is None:
        return [pattern]
    root = pattern[: magic.start()].rpartition("/")[0]
    wanted = pattern[len(root) + 1 :].split("/")
    files = [path.split("/") for path in place_at(root).files()]
    paths = {tuple(parts[:depth]) for parts in files for depth in range(1, len(parts) + 1)}
    return sorted("/".join((root, *parts)) for parts in paths if _matches(parts, wanted))


def _matches(parts: tuple[str, ...], wanted: list[str]) -> bool:
    if not wanted:
        return not parts
    if wanted[0] == "**":
        return any(_matches(parts[skipped:], wanted[1:]) for skipped in range(len(parts) + 1))
    return bool(parts) and fnmatch.fnmatchcase(parts[0], wanted[0]) and _matches(parts[1:], wanted[1:])
