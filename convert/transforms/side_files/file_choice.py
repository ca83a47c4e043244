"""Chooses the side files to copy, by the default rules and the user's patterns, and reports the choice."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing

from weightcast.common.globs import Globs, shell_pattern
from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import listed, quoted
from weightcast.formats.registry import parsing
from weightcast.models import file_names
from weightcast.models.side_file_rules import LeftOut, is_tokenizer_file, reason_to_leave_out
from weightcast.places.base import Place
from weightcast.transforms.base import PlanContext
from weightcast.transforms.runtime import copies_side_files, runtime_for

_MOST_LEFT_OUT_SHOWN = 10
# A model is of no use without these, so a stale hash in one is only reported.
_NEEDED_ENDINGS = (".md", "config.json", file_names.PIPELINE_ENTRY)
_OPTIMIZER_STATE = r"(^|\.)(exp_avg(_sq)?|momentum_buffer|param_groups|optimizer(_states?|_state_dict)?\.state)(\.|$)"

_TEXT_FILE = r"[^.]+|.*\.(json|jsonl|txt|md|csv|tsv|ya?ml|toml|xml)"
_LARGEST_BYTES = 1 << 20
# An MD5, SHA-256 or SHA-512. A commit's 40 digits don't count, and neither does a part of a URL.
_DIGEST = rb"(?<![0-9a-fA-F/])(?:[0-9a-fA-F]{32}|[0-9a-fA-F]{64}|[0-9a-fA-F]{128})(?![0-9a-fA-F/])"
_NEAR_BYTES = 200


class FileChoice:
    """--exclude-files beats --include-files, which beats the default rules. A pattern may also name a whole folder."""

    def __init__(self, include: Globs, exclude: Globs, stems: Mapping[str, str], context: PlanContext) -> None:
        self._include = include
        self._exclude = exclude
        self._stems = stems
        self._context = context
        self.seen: list[str] = []
        self._training_state = context.source.training_state()

    def default_reason(self, path: str) -> LeftOut | None:
        reason = LeftOut.TRAINING if path in self._training_state else reason_to_leave_out(path, self._stems)
        return None if reason is LeftOut.WEIGHTS and runtime_for(self._context).loads_beside(path) else reason

    def is_excluded(self, path: str) -> bool:
        return matches_file(self._exclude, path)

    def choose(self, folder: Place, paths: Sequence[str], weights: Collection[str], origin: str = "") -> list[str]:
        """`weights` are the files of the folder that hold its model. `origin` says which folder this is, in notes."""
        self.seen += paths
        if not copies_side_files(self._context):
            # These files are only there to be read, so nothing is reported of them.
            return [path for path in paths if path not in weights and not self.is_excluded(path)]
        wanted = []
        left_out: dict[str, list[str]] = {}
        found = folder.map(lambda path: self._reason_in_content(folder.child(path), path, weights), paths)
        for path, in_content in zip(paths, found, strict=True):
            if why := self._why_not(path, weights, in_content):
                left_out.setdefault(why, []).append(path)
            else:
                wanted.append(path)
        if wanted:
            self._context.remarks.note_copies(wanted, origin)
        for why, group in left_out.items():
            self._context.remarks.left_out_files += group
            lead = f"Of the files{origin}, left out" if origin else "Left out"
            self._context.note(
                "files-left-out",
                f"{lead} {why}: {listed(summarized(group, paths), _MOST_LEFT_OUT_SHOWN)}.",
                files=group,
            )
        for path in wanted:
            if file_names.has_checkpoint_suffix(path) and not matches_file(self._include, path):
                self._context.note(
                    "checkpoint-copied",
                    f"Copied {quoted(path)} as it is, since no loader takes it for the weights.",
                    file=path,
                )
        return wanted

    def _reason_in_content(self, place: Place, path: str, weights: Collection[str]) -> LeftOut | None:
        """Only a file whose fate depends on that is read."""
        is_settled = self.is_excluded(path) or matches_file(self._include, path) or path in weights
        if is_settled or self.default_reason(path):
            return None
        if file_names.has_checkpoint_suffix(path):
            return LeftOut.TRAINING if _holds_optimizer(place) else None
        return LeftOut.HASHES if _holds_hash_of(place, weights) else None

    def _why_not(self, path: str, weights: Collection[str], in_content: LeftOut | None) -> str | None:
        if self.is_excluded(path):
            return "files by pattern"
        reason = LeftOut.WEIGHTS if path in weights else self.default_reason(path)
        if matches_file(self._include, path):
            if reason is LeftOut.HASHES and file_names.is_sums_file(path):
                # These would make the output fail its own verification.
                return LeftOut.HASHES.value
            if reason is LeftOut.SECRETS and path not in self._include.patterns:
                self._context.warn(
                    "secret-copied",
                    f"{quoted(path)} may hold secrets, and a pattern copied it. "
                    f"To leave it out, add --exclude-files {shell_pattern(path)}.",
                    file=path,
                )
            return None
        if in_content:
            if not path.endswith(_NEEDED_ENDINGS):
                return in_content.value
            self._context.warn(
                "stale-hash", f"{quoted(path)} gives a hash of the old weights. Update it in the output.", file=path
            )
        return reason.value if reason else None


def _holds_optimizer(place: Place) -> bool:
    """A training checkpoint can have any name, and so can a head that a loader needs. Only the index tells which."""
    with closing(place.open()) as file:
        try:
            index = parsing.parse(file)
        except (DamagedError, UnsupportedError):
            return False
    names = (*(tensor.name for tensor in index.tensors), *index.other_values)
    return any(re.search(_OPTIMIZER_STATE, name) for name in names)


def matches_file(globs: Globs, path: str) -> bool:
    if not globs:
        return False
    return globs.matches(path) or any(globs.matches(folder) or globs.matches(folder[:-1]) for folder in _folders(path))


def _folders(path: str) -> list[str]:
    """The folders that hold a file, from the outermost. Each ends with a slash."""
    return [path[: index + 1] for index, char in enumerate(path) if char == "/"]


def summarized(group: Sequence[str], everything: Sequence[str]) -> list[str]:
    """The paths of the group, with one name for each folder that lies wholly in it."""
    members = set(group)
    shared = {folder for path in everything if path not in members for folder in _folders(path)}
    return list(dict.fromkeys(next((each for each in _folders(path) if each not in shared), path) for path in group))


def _holds_hash_of(place: Place, weights: Collection[str]) -> bool:
    """Whether this is a small text file that has a digest near the name of one of the weights files."""
    name = place.split()[1]
    if not weights or is_tokenizer_file(name) or not re.fullmatch(_TEXT_FILE, name):
        return False
    with closing(place.open()) as file:
        text = file.read(0, file.size) if file.size <= _LARGEST_BYTES else b""
    names = [path.rpartition("/")[2].encode(errors="surrogateescape") for path in weights]
    present = [name for name in names if name in text]
    digests = re.finditer(_DIGEST, text) if present else ()
    surroundings = (text[max(0, each.start() - _NEAR_BYTES) : each.end() + _NEAR_BYTES] for each in digests)
    return any(name in around for around in surroundings for name in present)
