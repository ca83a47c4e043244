"""What a transform is, and what it may ask of the plan that it is a part of.

A transform is a frozen dataclass whose fields are its options. It takes a Model and returns another. It reads no tensor
data: it only builds values that say how the data will be computed. Every transform runs in every conversion, so one
whose options are not given returns the Model as it is.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Protocol, TypeVar

from weightcast.common.arguments import PathLike
from weightcast.common.globs import Globs, PatternCount, unmatched_warnings
from weightcast.common.options import TEXTS, choice, from_keywords, option
from weightcast.engine.pipeline import Tuning
from weightcast.formats.common.remarks import Code, Remark, note, warning
from weightcast.formats.common.wording import counted, listed
from weightcast.formats.core.tensor import Tensor, origins_of
from weightcast.formats.core.writer import Writer
from weightcast.formats.dtypes.converter import OVERFLOW_POLICIES, OverflowPolicy
from weightcast.formats.streaming.findings import Finding, Findings
from weightcast.models.deltas import open_source
from weightcast.models.model import Model, ModelKey
from weightcast.models.open import ABSENT, NO_BASES, Bases, Source, version_digest
from weightcast.places import place_at
from weightcast.places.base import Place

_MOST_COPIES_SHOWN = 40

_Kind = TypeVar("_Kind", bound=Finding)
_Step = TypeVar("_Step", bound="Transform")


class Output(NamedTuple):
    """What a conversion writes."""

    writer: type[Writer]
    is_folder: bool
    # The most tensor data that one file of a folder may hold.
    max_shard_bytes: int | None = None
    # Whether a vision part can go into a file of its own beside the model.
    takes_projector: bool = False
    # The name that was given to --runtime.
    runtime: str | None = None


class Rehearsal(NamedTuple):
    """What a conversion lends to a transform that has to try out its choices."""

    # The bytes of all files that would be written, if the transform returned these Models. It takes a trial context.
    size_of: Callable[[Sequence[Model], "PlanContext"], int]
    # For reading samples.
    tuning: Tuning


class Remarks:
    """What the transforms have to tell the user. It ends up in the report."""

    def __init__(self) -> None:
        self.records: list[Remark] = []
        self.patterns: list[PatternCount] = []
        # The part of a nested checkpoint that was taken.
        self.key: str | None = None
        self.left_out: list[str] = []
        self.left_out_files: list[str] = []
        # The files that are copied, by the words that say where they come from.
        self._copies: dict[str, list[str]] = {}

    def note_copies(self, paths: Sequence[str], origin: str) -> None:
        self._copies[origin] = list(paths)
        self.records.append(_copies_note(paths, origin))

    def leave_out_file(self, path: str) -> None:
        """A later transform has dropped a file, which the notes must then not call copied."""
        self.left_out_files.append(path)
        self.records = [
            each for each in self.records if (each.code, each.fields.get("file")) != ("checkpoint-copied", path)
        ]
        for origin, paths in self._copies.items():
            if path in paths and (copied := _copies_note(paths, origin)) in self.records:
                paths.remove(path)
                at = self.records.index(copied)
                self.records[at : at + 1] = [_copies_note(paths, origin)] if paths else []

    def all(self) -> tuple[Remark, ...]:
        """Each remark once, the warnings about patterns that matched nothing included."""
        return tuple(dict.fromkeys((*unmatched_warnings(self.patterns), *self.records)))

    def add_matches(self, counts: Iterable[PatternCount]) -> None:
        """The patterns were counted against the source alone, and a further input may have more for them."""
        more = {(count.option, count.pattern): count.matches for count in counts}
        self.patterns = [
            replace(each, matches=each.matches + more.get((each.option, each.pattern), 0)) for each in self.patterns
        ]

    def has(self, code: Code) -> bool:
        return any(each.code == code for each in self.records)

    def withdraw(self, code: Code) -> None:
        self.records = [each for each in self.records if each.code != code]


def _copies_note(paths: Sequence[str], origin: str) -> Remark:
    return note(
        "files-copied",
        f"Copied {counted(len(paths), 'file')}{origin}: {listed(paths, _MOST_COPIES_SHOWN)}.",
        files=list(paths),
    )


class Weigher(Protocol):
    """What the first step of --imatrix and --tune leaves to the later ones."""

    def marked(self, model: Model) -> Model: ...

    def recorded(self, models: Sequence[Model], context: "PlanContext") -> Sequence[Model]: ...


class PlanContext:
    """The surroundings of the transforms: the source, the kind of output, further inputs and the report."""

    def __init__(self, source: Source, *, publishes: bool, delivers: bool, bases: Bases = NO_BASES) -> None:
        self.source = source
        self.bases = bases
        # Whether the result is written out. `diff` has an output too, but converts only in memory.
        self.publishes = publishes
        # Whether the result will be used as a model, from a file or in memory, and is not only looked at.
        self.delivers = delivers
        # None where nothing is written, as for `open` and `inspect`.
        self.output: Output | None = None
        # Only a conversion has one.
        self.rehearsal: Rehearsal | None = None
        self.remarks = Remarks()
        self.opened: list[Source] = [source, *source.behind]
        # Each further input, with its version from before it was read.
        self.other_inputs: list[tuple[Place, str]] = []
        # The transforms that have run, so that a later one can treat a further input as they treated the source.
        self.applied: list[Transform] = []
        self.tuner: Weigher | None = None

    def earlier(self, kind: type[_Step]) -> _Step:
        """The transform of this kind that has run, with its options. One that has not run has its defaults."""
        return next((each for each in self.applied if isinstance(each, kind)), None) or from_keywords(kind, {})

    def for_trial(self) -> "PlanContext":
        """A copy in which steps can run without leaving a trace in the report."""
        trial = copy(self)
        trial.remarks, trial.applied, trial.other_inputs = Remarks(), list(self.applied), list(self.other_inputs)
        return trial

    def open(self, path: PathLike, variant: str | None = None) -> Source:
        """Open further weights, such as an adapter.

        They are closed with the plan. The destination may not overlap them, a change to them while they are read is
        refused, and a batch redoes its job once they have changed.
        """
        source = open_source(self.use(path), variant, self.bases)
        self.opened += source, *source.behind
        self.use_bases(source)
        for transform in self.applied:
            transform.admit(source, self)
        return source

    def use_bases(self, source: Source) -> None:
        for base in source.behind[1:]:
            self.use(base.place)

    def use(self, path: PathLike | Place) -> Place:
        """As `open`, for a further file or folder that need not hold weights."""
        place = place_at(path)
        self.other_inputs.append((place, version_digest(place)))
        self.warn_if_cached(place)
        return place

    def warn_if_cached(self, place: Place) -> None:
        for text in place.warnings():
            self.warn("read-from-cache", text)

    def miss(self, place: Place) -> None:
        """Record that a file would have been used if it were there. A batch redoes its job once it appears."""
        self.other_inputs.append((place, ABSENT))

    def note(self, code: Code, text: str, **fields: object) -> None:
        """Say what was done, where the user might not expect it."""
        self.remarks.records.append(note(code, text, **fields))

    def warn(self, code: Code, text: str, **fields: object) -> None:
        """Say that the result may not be what the user wants."""
        self.remarks.records.append(warning(code, text, **fields))

    def remark(self, remarks: Iterable[Remark]) -> None:
        self.remarks.records += remarks

    def count(self, counts: Iterable[PatternCount]) -> None:
        """Report how often an option's patterns matched, over all Models. One that never did becomes a warning."""
        self.remarks.patterns += counts


class Outcome(NamedTuple):
    """The Models as they were written, and what their nodes found on the way."""

    models: Sequence[Model]
    findings: Mapping[ModelKey, Findings]
    # For a review that has to look at some values again.
    scratch_dir: str | None = None

    def found(self, kind: type[_Kind]) -> dict[Tensor, _Kind]:
        """The tensors that have a finding of this kind. A tie has that of the tensor that it is tied to."""
        return {
            tensor: finding
            for model in self.models
            if (findings := self.findings.get(model.key)) and (totals := findings.of_kind(kind))
            for tensor in model.tensors.values()
            if (finding := totals.get(tensor.owner)) is not None
        }


@dataclass(frozen=True, eq=False)
class Transform:
    """The base of transforms. A subclass overrides `apply`, or `apply_to_all` if it needs all components at once."""

    # Whether it is only for a file that is written. Loading into memory leaves it out.
    needs_output: ClassVar[bool] = False
    # Whether it only advises, or decides how names are stored. A comparison leaves it out.
    leaves_tensors_alone: ClassVar[bool] = False
    # Whether its remarks tell of the files that a conversion writes. A comparison does not repeat those.
    remarks_on_files: ClassVar[bool] = False

    def apply(self, model: Model, context: PlanContext) -> Model:
        return model

    def apply_to_all(self, models: Sequence[Model], context: PlanContext) -> Sequence[Model]:
        return [self.apply(model, context) for model in models]

    def admit(self, source: Source, context: PlanContext) -> None:
        """Judge the further weights that a later transform has opened. Raise to refuse them."""

    def review(self, outcome: Outcome) -> Iterable[Remark]:
        """Judge what only the data could show, after every checksum has passed and before anything is published.

        Return warnings, or raise to refuse the conversion.
        """
        return ()


@dataclass(frozen=True, eq=False)
class Arithmetic(Transform):
    """The base of transforms whose results may overflow, which all follow one policy."""

    on_overflow: OverflowPolicy = choice(
        "overflow policy", OVERFLOW_POLICIES, "Refuse a value that is too large, clamp it, or give inf or NaN."
    )


@dataclass(frozen=True, eq=False)
class Keeping(Arithmetic):
    """The base of transforms that lose precision, from which the same patterns protect a tensor."""

    keep: Globs = option(TEXTS, "GLOB", "Don't cast or quantize tensors that match.", Globs)


def is_kept(tensor: Tensor, keep: Globs) -> bool:
    """A stack has one type, so to keep one of its experts is to keep them all."""
    return bool(keep.patterns) and any(keep.matches(origin.name) for origin in origins_of(tensor))
