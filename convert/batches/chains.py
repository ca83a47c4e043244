"""A job with `chain = true`: each checkpoint of a run becomes a delta from the one before.

Trainers delete old checkpoints, so an output may be the only copy of its step, and later outputs need it too. Two rules
keep every output rebuildable at every moment, whatever fails or is killed:

1. A step is written only on a base that is published, up to date and rebuildable.
2. An output gets other values only while no other output is based on it.

Writing a step again on another base leaves its values as they are, so that is always safe, and it does the rest. The
steps that need a changed one are moved to an earlier base, and back once it has been replaced. A step that fails is
passed over. A long run is cut into lanes, whose first steps start from whatever is there, and are moved at the end.

Versions only spare us the reading. Where one differs from its record, the bytes decide: an output is still ours if it
has its digest, and a step whose base has gone is based on the chain's `delta_from` if it can be rebuilt from that.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile

from weightcast.api.verify import verify
from weightcast.batches.jobs import Job
from weightcast.batches.ownership import foreign_files, not_ours, record_output, renewed
from weightcast.batches.records import JobRecord, State, StepRecord, Writing, is_intact, skipped, version_if_any
from weightcast.batches.tasks import Earlier, JobResult, Task, TaskResult
from weightcast.formats.common.errors import (
    CancelledError,
    DamagedError,
    DestinationExistsError,
    Error,
    MissingFileError,
    is_circumstantial,
)
from weightcast.formats.common.wording import listed, natural_order, quoted
from weightcast.models.file_names import SUMS_SUFFIX
from weightcast.models.open import ABSENT
from weightcast.places import place_at

# A lane's first step is written twice, which a shorter lane would not repay.
_LEAST_LANE = 4


@dataclass(eq=False)
class _Step:
    """An output and its checkpoint. The chain's `delta_from` is a step too, which has only a destination."""

    destination: str
    source: str = ""
    # None if the checkpoint has gone.
    job: Job | None = None
    # The checkpoint's version, or None if it can't be read as it was when the batch began.
    version: str | None = None
    inputs: str = ""
    record: JobRecord = field(default_factory=lambda: JobRecord(inputs=None, output={}))
    exists: bool = False
    is_intact: bool = False
    # Whether the output was written with the values that the checkpoint gives now.
    has_same_values: bool = False
    # The output is probably that of an attempt which died, and must be compared with what that would have written.
    is_unproven: bool = False
    base: "_Step | None" = None
    has_failed: bool = False
    # The last success of this run.
    result: JobResult | None = None
    is_reported: bool = False

    @property
    def is_current(self) -> bool:
        return self.is_intact and self.has_same_values

    @property
    def can_be_written(self) -> bool:
        return self.job is not None and not self.has_failed

    @property
    def is_gone(self) -> bool:
        return self.job is None and not self.is_intact

    def with_bases(self) -> Iterator["_Step"]:
        step: _Step | None = self
        while step is not None:
            yield step
            step = step.base

    def holds_back(self, other: "_Step") -> bool:
        """Whether this can't be written again and needs the other, with no step between that could be moved."""
        bases = takewhile(lambda each: not (each.can_be_written and each.has_same_values), self.with_bases())
        return not self.can_be_written and other in bases


@dataclass
class _Attempt:
    step: _Step
    base: _Step | None
    only_compares: bool
    # The outputs that it reads, which must not be replaced meanwhile.
    reads: Sequence[_Step]


class Chain:
    """Decides which steps to write next, and on which base. It records them, and gives each result to `finish`."""

    def __init__(
        self, jobs: Sequence[Job], state: State, finish: Callable[[JobResult], None], lanes: int, *, dry_run: bool
    ) -> None:
        self._state = state
        self._finish = finish
        self._dry_run = dry_run
        self._name = state.relative(jobs[0].chain)
        self._running: dict[str, _Attempt] = {}
        steps = {path: _Step(path, source) for path, source in _recorded_steps(jobs, state).items()}
        steps |= {job.destination: _Step(job.destination, job.source, job) for job in jobs}
        self._steps = sorted(steps.values(), key=lambda step: natural_order(step.source))
        self._given = self._given_base(jobs[0], steps)
        # A base may come later than its step, once the run has moved or another chain has started from it.
        bases = {self._given.destination: self._given} | steps if self._given else steps
        for step in self._steps:
            self._examine(step, bases)
        new = [step for step in self._steps if step.can_be_written and not step.exists]
        lanes = 1 if dry_run else max(1, min(lanes, len(new) // _LEAST_LANE))
        self._lane_starts = {new[number * len(new) // lanes] for number in range(1, lanes)}
        self._report_lost(jobs[0].paths_in("base"))

    def _given_base(self, job: Job, steps: Mapping[str, _Step]) -> _Step | None:
        if not (path := job.options.get("delta_from", "").rstrip("/")):
            return None
        version = version_if_any(path)
        # One that was never there is a mistake, which the steps report. One that was deleted is done without.
        was_used = any((record := self._state.get(each)) and record["output"] for each in steps)
        return _Step(
            path, version=version, exists=True, is_intact=version != ABSENT or not was_used, has_same_values=True
        )

    def _examine(self, step: _Step, bases: Mapping[str, _Step]) -> None:
        """This raises if an output can't be looked at, since nothing then tells what is safe."""
        record = step.record = self._state.get(step.destination) or step.record
        place = place_at(step.destination)
        versions = place.versions()
        if not is_intact(record, versions) and (output := renewed(place, record["output"])):
            record["output"] = output
            self._save(step)
        is_foreign = bool(foreign_files(place, versions, record["output"]))
        step.exists, step.is_intact = bool(versions), is_intact(record, versions)
        written, begun = (record["step"]["written"], record["step"]["begun"]) if "step" in record else (None, None)
        if begun and is_foreign:
            written, step.is_unproven = begun, True
        if written and step.exists and written["base"] is not None:
            step.base = self._recorded_base(self._state.absolute(written["base"]), written["base_version"], bases)
        if step.job:
            try:
                step.version, step.inputs = version_if_any(step.source), self._state.inputs_of(step.job)
                is_same = written is not None and written["inputs"] == step.inputs
                step.has_same_values = is_same and (step.is_unproven or self._state.has_same_other_inputs(record))
            except Error as error:
                self._fail(step, error)
                return
        else:
            step.has_same_values = True
        if written and step.is_unproven and not (step.job and step.has_same_values):
            # Nothing is left to compare it with, and a file appears at its destination only when it is whole.
            step.is_unproven, step.is_intact = False, True
            self._record(
                step, JobRecord(inputs=written["inputs"], output=record_output(place, with_digest=True)), written
            )
        elif step.job and not step.is_unproven and is_foreign:
            self._fail(step, _foreign(step))
        elif step.job and step.job.lacks_sums(versions):
            step.is_intact = False

    def _recorded_base(self, path: str, version: str | None, bases: Mapping[str, _Step]) -> _Step:
        if (base := bases.get(path)) and (base is not self._given or base.version == version):
            return base
        # The job need not name an earlier `delta_from` any more, and the steps can be read as long as that is there.
        exists = bool(place_at(path).versions())
        return _Step(path, exists=exists, is_intact=exists and base is None)

    def _report_lost(self, further_bases: Sequence[str]) -> None:
        """Fail each output that can be neither rebuilt nor written again. One that was removed is not missed."""
        given = self._given
        # For each such step, the file at which its chain breaks off.
        lost: dict[_Step | None, _Step] = {}
        for step in self._steps:
            gone = lost.get(step.base) or next((each for each in (step.base, step) if each and each.is_gone), None)
            if not gone or not step.exists or (given and step.destination == given.destination):
                continue
            if given and step.is_intact and _is_rebuilt_from(step.destination, [given.destination, *further_bases]):
                step.base = given
                self._record(step, step.record, self._writing(step, given) | {"inputs": step.record["inputs"]})
            elif step.job is None:
                lost[step] = gone if step.is_intact else step
                self._fail(step, _lost(step, lost[step]))

    def next_tasks(self) -> list[Task]:
        """The tasks that can begin now. Each must be given to `settle` when it has ended."""
        needed, blocked = {step.base for step in self._steps}, self._blocked()
        # `best` is the nearest step that may be a base, and `is_final` says that no nearer one is still to come.
        best = self._given if self._given and self._given.is_current else None
        rebuildable, is_final, tasks = {None, best}, True, list[Task | None]()
        for step in self._steps:
            if step.is_intact and step.base in rebuildable:
                rebuildable.add(step)
            is_sound = step.is_current and step in rebuildable
            if not step.can_be_written or step.destination in self._running:
                pass
            elif step.is_unproven or (is_final and step in blocked):
                # A checkpoint that was only touched gives the bytes that are there.
                tasks.append(self._begin(step, step.base, only_compares=True))
            elif is_sound and step.base is best:
                if is_final:
                    self._report(step)
            elif step.has_same_values or step not in needed:
                base = step.base
                is_in_the_way = base and base.can_be_written and not base.has_same_values and base not in blocked
                if is_final or is_in_the_way or (step in self._lane_starts and not step.exists):
                    tasks.append(self._begin(step, best))
            if is_sound:
                best, is_final = step, True
            elif step.can_be_written:
                is_final = False
        return list(filter(None, tasks))

    def _blocked(self) -> set[_Step]:
        """The changed steps that can't be replaced, since they are needed by one that can't be written again."""
        blocked: set[_Step] = set()
        for base in (step.base for step in self._steps if not step.can_be_written):
            while base and not base.has_same_values and base not in blocked:
                blocked.add(base)
                base = base.base
        return blocked

    def _begin(self, step: _Step, base: _Step | None, *, only_compares: bool = False) -> Task | None:
        """None says that the step must wait, since no output may be replaced while it is read."""
        assert step.job
        if any(step in attempt.reads for attempt in self._running.values()):
            return None
        options = {key: value for key, value in step.job.options.items() if key != "delta_from"}
        expected, reads = [(step.source, step.version or "")], []
        earlier: Earlier | None = Earlier()
        if base is not None and base is self._given:
            options["delta_from"], earlier = base.destination, None
            expected.append((base.destination, base.version or ""))
        elif base is not None and base.job and base.version and base.has_same_values:
            # A dry run records nothing, so the record may be that of an older output.
            recorded = {} if self._dry_run else base.record.get("other_inputs", {})
            earlier = Earlier(base.job, {self._state.absolute(path): each for path, each in recorded.items()})
            expected.append((base.source, base.version))
        elif base is not None:
            # This reads the whole chain, but is needed only for the first step after a checkpoint that has gone.
            reads = list(base.with_bases())
            if any(each.destination in self._running for each in reads):
                return None
            earlier = Earlier(outputs=[each.destination for each in reads])
        self._running[step.destination] = _Attempt(step, base, only_compares, reads)
        if not only_compares:
            self._record(step, step.record, self._written(step), begun=self._writing(step, base))
        return Task(step.job._replace(options=options), step.record["output"], expected, only_compares, earlier)

    def settle(self, found: TaskResult) -> None:
        attempt, result = self._running.pop(found.result.destination), found.result
        step, base = attempt.step, attempt.base
        if result.error is None:
            step.base, step.result, step.is_unproven = base, result, False
            step.exists = step.is_intact = step.has_same_values = True
            if base is not None and base is self._given:
                inputs = (found.other_inputs or {}).items()
                found = found._replace(other_inputs={path: each for path, each in inputs if path != base.destination})
            if found.output is not None:
                self._record(step, self._state.record_of(found, step.inputs), self._writing(step, base))
        elif result.status == "failed" and base and base.job and base.version and self._has_changed(base):
            # What the step before was made from has been deleted or changed meanwhile, so its output must serve.
            base.version = None
        elif attempt.only_compares and (result.error_type == DestinationExistsError.__name__ or not step.exists):
            needing = [each.destination for each in self._steps if each.holds_back(step)]
            reason = "its checkpoint or its options have changed"
            self._fail(step, _foreign(step) if step.is_unproven else _still_needed(step.destination, needing, reason))
        else:
            if not _is_untouched(step):
                # A worker may have died after it had published, which only the next run can tell.
                step.is_intact = False
            elif result.status == "failed" and not attempt.only_compares:
                self._record(step, step.record, self._written(step))
            step.has_failed = True
            self._report(step, None if step.result and step.is_intact else result)

    def _has_changed(self, step: _Step) -> bool:
        with suppress(Error):
            has_same_others = self._dry_run or self._state.has_same_other_inputs(step.record)
            return version_if_any(step.source) != step.version or not has_same_others
        return True

    def abandon(self) -> None:
        """Report the steps that are left when the batch ends."""
        for step in self._steps:
            if step.job and not step.is_reported:
                self._report(
                    step, None if step.is_current else JobResult.of_failure(step.job, CancelledError("cancelled"))
                )

    def _fail(self, step: _Step, error: Error) -> None:
        step.has_failed = True
        self._report(step, JobResult.of_failure(Job(step.source, step.destination, {}, ""), error))

    def _report(self, step: _Step, failure: JobResult | None = None) -> None:
        if not step.is_reported:
            step.is_reported = True
            self._finish(failure or step.result or skipped(step.source, step.destination, step.record))

    def _writing(self, step: _Step, base: _Step | None) -> Writing:
        version = base.version if base is not None and base is self._given else None
        path = None if base is None else self._state.relative(base.destination)
        return Writing(inputs=step.inputs, base=path, base_version=version)

    def _written(self, step: _Step) -> Writing | None:
        return step.record["step"]["written"] if "step" in step.record else None

    def _record(self, step: _Step, record: JobRecord, written: Writing | None, begun: Writing | None = None) -> None:
        step.record = record.copy()
        source = self._state.relative(step.source)
        step.record["step"] = StepRecord(chain=self._name, source=source, written=written, begun=begun)
        self._save(step)

    def _save(self, step: _Step) -> None:
        if not self._dry_run:
            self._state.put([(step.destination, step.record)])


def without_own_outputs(jobs: Sequence[Job], state: State) -> list[Job]:
    """A chain's pattern may also match its outputs. Once their checkpoints have gone, only the record tells that."""
    chains = {(job.place, state.relative(job.chain)) for job in jobs if job.chain}
    written = {path: step["chain"] for path, step in state.steps().items()}
    return [job for job in jobs if (job.place, written.get(job.source.removesuffix(SUMS_SUFFIX))) not in chains]


def _recorded_steps(jobs: Sequence[Job], state: State) -> dict[str, str]:
    """The source of each recorded output of this chain, or of one that is linked to it under another name."""
    recorded, name = state.steps(), state.relative(jobs[0].chain)
    neighbours: dict[str, list[str]] = {}
    for base, dependents in steps_on(state).items():
        for path in dependents if base in recorded and base != jobs[0].options.get("delta_from") else ():
            neighbours.setdefault(base, []).append(path)
            neighbours.setdefault(path, []).append(base)
    found = [*(job.destination for job in jobs), *(path for path, step in recorded.items() if step["chain"] == name)]
    for path in found:
        found += neighbours.pop(path, ())
    return {path: state.absolute(recorded[path]["source"]) for path in found if path in recorded}


def _is_untouched(step: _Step) -> bool:
    with suppress(Error):
        versions = place_at(step.destination).versions()
        return is_intact(step.record, versions) or not (versions or step.exists)
    return False


def _is_rebuilt_from(path: str, bases: Sequence[str]) -> bool:
    """A wrong base is nearly always told by its first tensors, and the right one is read whole."""
    try:
        verify(path, base=bases)
    except Error as error:
        if is_circumstantial(error):
            raise
        return False
    return True


def _lost(step: _Step, gone: _Step) -> Error:
    name = "this file" if gone is step else quoted(gone.destination)
    other_way = "" if gone is step else ", or name a whole copy of the step before this one with `delta_from`"
    return (DamagedError if gone.exists else MissingFileError)(
        f"it can't be rebuilt, since its checkpoint has gone and {name} "
        + ("is damaged or has been replaced" if gone.exists else "is missing"),
        f"Put that back as it was{other_way}. To go on without this step, move its file away.",
        path=step.destination,
    )


def _foreign(step: _Step) -> Error:
    error = not_ours(place_at(step.destination), [""])
    error.remedy = "Move it away."
    return error


def _still_needed(path: str, needing: Sequence[str], reason: str) -> DestinationExistsError:
    return DestinationExistsError(
        f"{reason}, but it is the base of {listed(needing)}, which can't be written again",
        "It was left as it is. Give the job another destination. Or convert each of those steps that you still want to "
        "a whole checkpoint, and then move their deltas away.",
        path=path,
    )


def steps_on(state: State) -> dict[str, list[str]]:
    """For each output of a chain, those that are recorded as based on it."""
    dependents: dict[str, list[str]] = {}
    for path, step in state.steps().items():
        for writing in (step["written"], step["begun"]):
            if writing and writing["base"] is not None:
                dependents.setdefault(state.absolute(writing["base"]), []).append(path)
    return dependents


def ensure_no_step_needs(job: Job, dependents: Mapping[str, list[str]]) -> None:
    """For a job that is no chain, and is about to write."""
    needing = [path for path in dependents.get(job.destination, ()) if place_at(path).versions()]
    if needing and place_at(job.destination).versions():
        raise _still_needed(job.destination, needing, "this job would replace it")
