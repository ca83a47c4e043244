"""What to tell someone who gives `batch` their checkpoints in place of a jobs file."""

import glob
import json
import os
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from shlex import quote

from weightcast.formats.common.errors import Error
from weightcast.models import file_names
from weightcast.places import is_url

_TO_FILES = "converted/{stem}.safetensors"
_TO_FOLDERS = "converted/{name}/"


def explain_wrong_jobs_file(error: Error, path: str) -> None:
    """Reword the error of reading a jobs file, if the path is plainly something else."""
    if os.path.isdir(path):
        error.cause = "this is a folder, and batch takes a jobs file"
    elif file_names.has_checkpoint_suffix(path) or is_url(path) or (glob.has_magic(path) and not os.path.exists(path)):
        error.cause = "batch takes a local jobs file, and not the checkpoints themselves"
    else:
        return
    error.remedy = jobs_file_for([path])


def jobs_file_for(paths: Sequence[str]) -> str:
    """The remedy, which ends with a whole jobs file on one line."""
    first = paths[0]
    if first.endswith(".toml") and os.path.isfile(first):
        return "Run each as a batch of its own, or put all the jobs into one."
    if existing := sorted(glob.glob(os.path.join(glob.escape(first), "*jobs*.toml"))):
        return f"Run `weightcast batch {quote(existing[0])}`."
    # Model folders are what a shell expanded. Beside any other folder, a second path is meant as the destination.
    if os.path.isdir(first) and not (len(paths) > 1 and all(map(_is_model_folder, paths))):
        source, destination = _job_for_folder(first.rstrip("/"))
    else:
        source = _pattern_for(paths)
        destination = _TO_FILES if file_names.has_checkpoint_suffix(source) else _TO_FOLDERS
    source, destination = (json.dumps(text, ensure_ascii=False) for text in (source, destination))
    return (
        "Save a line like this as jobs.toml, and run `weightcast batch jobs.toml`: "
        f"job = [{{ source = {source}, destination = {destination} }}]"
    )


def _is_model_folder(path: str) -> bool:
    names = glob.glob("*", root_dir=path)
    return any(file_names.parse_entry(name) or name == file_names.PIPELINE_ENTRY for name in names)


def _job_for_folder(folder: str) -> tuple[str, str]:
    start = glob.escape(folder)
    names = glob.glob("*", root_dir=folder)
    if _is_model_folder(folder):
        return start, _TO_FOLDERS
    if suffix := _usual_suffix(names):
        return f"{start}/*{suffix}", _TO_FILES
    below = glob.glob("*/*", root_dir=folder)
    if models := sorted({path.partition("/")[0] for path in below if file_names.parse_entry(os.path.basename(path))}):
        return f"{start}/{_common_start(models)}*/", _TO_FOLDERS
    return f"{start}/*/*{_usual_suffix(below) or '.pt'}", "converted/{parent}/{stem}.safetensors"


def _pattern_for(paths: Sequence[str]) -> str:
    """The pattern that a shell may have expanded into these paths. A last path of another kind is a destination."""
    suffix = _usual_suffix(paths[:1]) or ""
    alike = [path.removesuffix(suffix) for path in paths if path.endswith(suffix)]
    return paths[0] if len(alike) == 1 else f"{_common_start(alike)}*{suffix}"


def _common_start(names: Sequence[str]) -> str:
    # Numbers that happen to begin alike, as in `step-1000` and `step-1500`, should not narrow the pattern.
    shared = takewhile(lambda letters: len(set(letters)) == 1, zip(*names, strict=False))
    return glob.escape("".join(letters[0] for letters in shared).rstrip("0123456789"))


def _usual_suffix(paths: Sequence[str]) -> str | None:
    suffixes = Counter(os.path.splitext(path)[1] for path in paths if file_names.has_checkpoint_suffix(path))
    return suffixes.most_common(1)[0][0] if suffixes else None
