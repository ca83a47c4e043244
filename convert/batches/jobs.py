"""Turns a jobs file into single conversions, and checks all of it before any runs."""

import fnmatch
import glob
import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache
from itertools import product
from typing import Any, NamedTuple

from weightcast.batches.suggestions import explain_wrong_jobs_file
from weightcast.common.arguments import as_list
from weightcast.common.options import FLAG, TEXT, TEXTS, from_keywords
from weightcast.common.toml_files import ensure_known_keys, ensure_type, load_toml
from weightcast.formats.common.errors import Error, OptionError, located
from weightcast.formats.common.wording import counted, natural_order, quoted
from weightcast.formats.registry import formats
from weightcast.models.file_names import SUMS_SUFFIX
from weightcast.places import ensure_unsigned, is_url, place_at
from weightcast.places.base import PROJECTOR_PREFIX, Place
from weightcast.planning.destination import Destination, OutputOptions
from weightcast.planning.plan import convert_options, parse_options
from weightcast.transforms.runtime import runtimes

OPTIONS = convert_options()
# A flag that is on by default may also be turned off as on the command line, with `no_fsync = true`.
_NEGATED = {f"no_{name}": name for name, option in OPTIONS.items() if option.default is True}
# A job that lists several values for these has an output for each.
_VARIED = ("quantize", "dtype", "fit")
_KEY_KINDS = {
    "source": TEXT,
    "destination": TEXTS,
    "chain": FLAG,
    "output": TEXTS._replace(toml_types=(list,), item_types=(dict,)),
    **dict.fromkeys(_NEGATED, FLAG),
    **{name: option.kind for name, option in OPTIONS.items()},
}
_KEY_KINDS |= {
    name: kind._replace(toml_types=(*kind.toml_types, list), item_types=kind.toml_types)
    for name in _VARIED
    for kind in [OPTIONS[name].kind]
}
_OUTPUT_KEYS = [key for key in _KEY_KINDS if key not in ("source", "output")]
# The most outputs that one source of a job may have.
_MOST_OUTPUTS = 1000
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
    # What the steps of one chain have in common: their destination, before a source's fields are filled in.
    chain: str = ""

    @property
    def downloads(self) -> bool:
        """Whether the process that runs this job reads anything remote."""
        paths = [self.source, *self.paths_in(*(key for key in self.options if OPTIONS[key].kind.is_path))]
        return "scheduler" not in self.options and any(map(is_url, paths))

    def paths_in(self, *options: str) -> list[str]:
        return [path for key in options for path in as_list(self.options.get(key))]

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
        own = _checked_table(table, place)
        try:
            if "destination" in own and own.get("output") and all("destination" in each for each in own["output"]):
                raise OptionError(
                    "nothing would be written to the job's own destination, since each output has another",
                    "Give it a [[job.output]] too.",
                )
            jobs += _expand(shared | own, folder, place)
        except OptionError as error:
            raise OptionError(f"{place}: {error.cause}", error.remedy) from None
    if not jobs:
        raise OptionError("there are no jobs", "Add a [[job]] with a source and a destination.")
    _ensure_independent(jobs)
    _ensure_chains_agree(jobs)
    return jobs


def _checked_table(table: Any, place: str, keys: Iterable[str] = _KEY_KINDS) -> dict[str, Any]:
    ensure_type(dict(table) if isinstance(table, Mapping) else table, (dict,), place)
    settings: dict[str, Any] = {
        str(key).replace("-", "_"): _plain(value) for key, value in table.items() if value is not None
    }
    ensure_known_keys(settings, keys, place)
    for key, value in settings.items():
        written = "`output`, written as [[job.output]]," if key == "output" else key
        ensure_type(value, _KEY_KINDS[key].toml_types, f"{written} in {place}")
        for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            ensure_type(item, _KEY_KINDS[key].item_types, f"each entry of {key} in {place}")
        is_path = key in ("source", "destination") or _KEY_KINDS[key].is_path
        if is_path and any("\0" in path for path in as_list(value)):
            raise OptionError(f"{place}: the {key} holds NUL")
    if "output" in settings:
        settings["output"] = [
            _checked_table(each, f"output {number} of {place}", _OUTPUT_KEYS)
            for number, each in enumerate(settings["output"], start=1)
        ]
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


def _expand(settings: dict[str, Any], folder: str, place: str) -> list[Job]:
    """A job for each output of each source."""
    if not (pattern := settings.pop("source", None)):
        raise OptionError("there is no source")
    tables = settings.pop("output", None) or [{}]
    outputs = [output for table in tables for output in _outputs(settings | table, folder)]
    sources = _sources_named(pattern, folder)
    if not sources:
        raise OptionError(f"the source {quoted(pattern)} matches nothing", f"Relative paths start from {folder}.")
    if any(output.is_chain for output in outputs):
        sources.sort(key=natural_order)
    jobs, made, unchecked = [], set(), set(range(len(outputs)))
    for source in sources:
        fields = _fields_of(source, pattern, folder)
        for number, (template, options, is_chain) in enumerate(outputs):
            path = _absolute(_fill(template, fields), folder)
            chain = _absolute(_chain_name(template, pattern, fields), folder) if is_chain else ""
            # A pattern may also match what an earlier run made from its other matches, or the base of a chain.
            if path.rstrip("/") != source and "{" in template:
                made.add(path.rstrip("/"))
            if is_chain and source == options.get("delta_from", "").rstrip("/"):
                continue
            jobs.append(Job(source, path, options, place, pattern, chain))
            if number in unchecked:
                unchecked.remove(number)
                _ensure_valid(jobs[-1])
    return [job for job in jobs if job.source not in made]


def _chain_name(template: str, pattern: str, fields: Mapping[str, str]) -> str:
    """`runs/*/step-*` gives a chain for each run, and `run/step-*/model.pt` only one."""
    steps_are_siblings = _MAGIC.search(pattern.rstrip("/").rpartition("/")[2])
    template = template.replace("{match}", os.path.join(os.path.dirname(fields["match"]), "{match}"))
    return template.replace("{parent}", fields["parent"]) if steps_are_siblings else template


class _Output(NamedTuple):
    # Only the source's fields are still to be filled in.
    destination: str
    options: dict[str, Any]
    is_chain: bool


def _outputs(settings: dict[str, Any], folder: str) -> Iterator[_Output]:
    """One for each combination of the values that are listed."""
    templates, is_chain = as_list(settings.pop("destination", None)), settings.pop("chain", False)
    if not templates or not all(templates):
        raise OptionError("there is no destination")
    if _PLACEHOLDER.fullmatch(settings.get("delta_from", "")):
        raise OptionError("delta_from takes no fields", "For a delta from the source before, set `chain = true`.")
    if "base" in settings:
        settings["base"] = [path for each in as_list(settings["base"]) for path in _sources_named(each, folder)]
    for key, value in settings.items():
        if OPTIONS[key].kind.is_path:
            settings[key] = (
                _absolute(value, folder) if isinstance(value, str) else [_absolute(each, folder) for each in value]
            )
    lists = {key: settings[key] for key in _VARIED if isinstance(settings.get(key), list)}
    if not 0 < (count := math.prod(map(len, lists.values()))) <= _MOST_OUTPUTS:
        raise OptionError(f"{' and '.join(lists)} must give from 1 to {_MOST_OUTPUTS:,} outputs, not {count:,}")
    variants = [settings | dict(zip(lists, values, strict=True)) for values in product(*lists.values())]
    if 1 not in (len(templates), count) and len(templates) != count:
        raise OptionError(
            f"there are {counted(len(templates), 'destination')} for {counted(count, 'output')}",
            "List one for each, in the same order, or give one with a field such as {quantize}.",
        )
    pairs = zip(templates, variants, strict=True) if len(templates) == count else product(templates, variants)
    return (_Output(_named_for(template, options), options, is_chain) for template, options in pairs)


def _named_for(template: str, options: Mapping[str, Any]) -> str:
    """Fill in the options' fields. One name may serve schemes for folders and for GGUF, which then adds its suffix."""
    name = template
    for key in options.keys() & _VARIED:
        name = name.replace(f"{{{key}}}", str(options[key]))
    if "{quantize}" not in template or "to" in options or formats.for_path(name):
        return name
    scheme = options.get("quantize", "").lower().replace("-", "_")
    owner = next((runtime for runtime in runtimes() if scheme in runtime.schemes()), None)
    return f"{name.rstrip('/')}.{owner.formats[0]}" if owner and owner.embeds_side_files else name


def _ensure_valid(job: Job) -> None:
    # Any step of a chain may be written as a delta.
    options = {"delta_from": job.source} | job.options if job.chain else job.options
    destination = parse_options(job.source, job.destination, options).destination
    # This refuses a suffix that names no format.
    destination.is_folder(source_is_folder=not os.path.isfile(job.source) or job.source.endswith(".json"))
    if job.chain and options.get("overwrite"):
        raise OptionError(
            "a chain takes no `overwrite = true`, since a file that it did not write may be the base of others",
            "Leave it out. A chain replaces its own files where that is safe.",
        )


def _absolute(path: str, folder: str) -> str:
    if is_url(path):
        return path
    return os.path.normpath(os.path.join(folder, os.path.expanduser(path))) + "/" * path.endswith("/")


def _fields_of(source: str, pattern: str, folder: str) -> dict[str, str]:
    parent, _, name = source.rstrip("/").rpartition("/")
    stem, suffix = os.path.splitext(name)
    # A folder such as Llama-3.1-8B has dots but no suffix.
    has_suffix = suffix[1:].isalpha() if is_url(source) else not os.path.isdir(source)
    return {
        "stem": stem if has_suffix else name,
        "name": name,
        "parent": parent.rpartition("/")[2],
        "match": _matched(source, pattern, folder) or name,
    }


def _matched(source: str, pattern: str, folder: str) -> str:
    """The part of the source's path from the first name that a wildcard has matched to the last."""
    pattern = pattern.rstrip("/") if is_url(pattern) else os.path.normpath(pattern)
    names = pattern.split("/")
    if not (wild := [number for number, name in enumerate(names) if _MAGIC.search(name)]):
        return ""
    start = _absolute("".join(f"{name}/" for name in names[: wild[0]]), folder)
    found = source.removeprefix(start.rstrip("/")).strip("/").split("/")
    return "/".join(found[: len(found) - len(names[wild[-1] + 1 :])])


def _fill(template: str, fields: Mapping[str, str]) -> str:
    def field(match: re.Match[str]) -> str:
        if match[1] not in fields:
            raise OptionError(
                f"the destination has the unknown field {quoted(match[0])}",
                "Use {stem}, {name}, {parent} or {match}; or {quantize}, {dtype} or {fit}, if the job has that key.",
            )
        return fields[match[1]]

    return _PLACEHOLDER.sub(field, template)


def _ensure_independent(jobs: list[Job]) -> None:
    """Jobs run in any order, so none may write where another reads or writes."""
    writers: dict[str, Job] = {}
    canonical = cache(_canonical)
    for job in jobs:
        if (other := writers.setdefault(_canonical(job.destination), job)) is not job:
            if other.source == job.source:
                remedy = "Give each output its own, or put {quantize}, {dtype} or {fit} in the destination."
            elif other.place == job.place:
                remedy = "Put {match} in the destination. It stands for the names that the source's wildcards match."
            else:
                remedy = "Give each job its own."
            raise OptionError(f"{_label(other)} and {_label(job)} have one destination, {job.destination}", remedy)
    for job in jobs:
        read = map(canonical, (job.source, *job.paths_in("delta_from", "base")))
        for path in (*read, _canonical(job.destination).rpartition("/")[0]):
            while path and writers.get(path, job) is job:
                path = path.rpartition("/")[0]
            if path:
                raise OptionError(
                    f"{_label(job)} needs {writers[path].destination}, which {_label(writers[path])} writes",
                    "Run them as two batches.",
                )


def _ensure_chains_agree(jobs: list[Job]) -> None:
    """Jobs with one destination make one chain, and these options hold for all of it."""
    first_jobs: dict[str, Job] = {}
    for job in (each for each in jobs if each.chain):
        first = first_jobs.setdefault(job.chain, job)
        for key in ("delta_from", "dry_run"):
            if (first.options.get(key) or None) != (job.options.get(key) or None):
                raise OptionError(
                    f"{first.place} and {job.place} write one chain, but differ in {key}",
                    "Give both the same, or give each a destination of its own.",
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
