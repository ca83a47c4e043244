"""Stages a plan's files, and makes them visible once every check has passed."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from weightcast.engine.pipeline import Pipeline
from weightcast.execution.write_file import FileResult
from weightcast.formats.common.errors import Error, located
from weightcast.formats.common.remarks import Remark
from weightcast.formats.streaming.findings import Findings
from weightcast.models.model import ModelKey
from weightcast.places.base import KeptFolder, StagedFile, StagedFolder
from weightcast.planning.files import least_size
from weightcast.planning.plan import Plan
from weightcast.planning.weights import WeightsFile
from weightcast.transforms.base import Outcome


def check_destination(plan: Plan, kept: KeptFolder | None = None) -> None:
    """Raise what staging and publishing would, as far as can be told without writing."""
    place, overwrite = plan.options.destination.place, plan.options.writing.overwrite
    size = sum(least_size(content) or 0 for content in plan.files.values())
    with located(path=place.path):
        if kept:
            kept.check_destination(size)
        elif plan.guard:
            place.check_folder_destination(size, plan.guard, overwrite=overwrite)
        else:
            place.check_file_destination(size, overwrite=overwrite)
    # A NAME.sha256 that is only about NAME goes with that file. Any other needs --overwrite.
    if (sums := plan.sums) and sums.beside:
        is_own = any(old.is_own for old in sums.old)
        if sums.name or is_own:
            sums.beside.check_file_destination(sums.size, overwrite=overwrite or is_own)


class Staging:
    """The output while no loader can see it. Closing this discards it, unless it has been published.

    In an object store a folder's files appear one by one, and the last one makes the model loadable. So the last file
    is held back until `publish`, unless the folder is a kept one, which hides them all.
    """

    def __init__(self, plan: Plan, begun: StagedFile | None = None, kept: KeptFolder | None = None) -> None:
        self._begun = begun
        self._place, writing = plan.options.destination.place, plan.options.writing
        self._manner = {"overwrite": writing.overwrite, "fsync": writing.fsync}
        self._last_name = None if kept else next(reversed(list(plan.files)))
        self.last_file: StagedFile | None = None
        self._cleanup = ExitStack()
        self.folder: StagedFolder | None = None
        if plan.guard:
            self.folder = kept.begin() if kept else self._place.stage_folder(plan.guard, **self._manner)
            # `enter_context` imports a module in Python 3.15, and so fails once the descriptors have run out.
            self._cleanup.callback(self.folder.discard)

    @contextmanager
    def stage(self, name: str) -> Iterator[StagedFile]:
        staged = self.folder.stage_file(name) if self.folder else self._begun or self._place.stage_file(**self._manner)
        if name == self._last_name:
            self._cleanup.callback(staged.discard)
            self.last_file = staged
            yield staged
        else:
            with staged:
                yield staged
                staged.publish()

    def publish(self) -> None:
        with located(path=self._place.path):
            if self.folder is not None:
                self.folder.ensure_whole()
            for staged in (self.last_file, self.folder):
                if staged is not None:
                    staged.publish()

    def close(self) -> None:
        self._cleanup.close()


def _reviewed(plan: Plan, found: Outcome) -> list[Remark]:
    def review(outcome: Outcome) -> list[Remark]:
        return [each for transform in plan.options.transforms for each in transform.review(outcome)]

    try:
        return review(found)
    except Error as error:
        refusal = error
    from weightcast.execution.joined import taken_apart

    # This raises the same refusal, but names the very expert where that is about a stack.
    review(taken_apart(found, review, Pipeline(plan.options.tuning)))
    raise refusal


def publish(plan: Plan, results: Mapping[str, FileResult], staging: Staging) -> tuple[Outcome, list[Remark]]:
    """Publish the output, unless an input has changed or a transform refuses what it found.

    Return what the nodes found, and the remarks that only the data or the destination could show.
    """
    if missing := [name for name in plan.files if name not in results]:
        raise AssertionError(f"The files {missing} of the plan have not been written.")
    for source in plan.inputs:
        source.ensure_unchanged()
    found = outcome(plan, results)
    warnings = _reviewed(plan, found)
    place, writing = plan.options.destination.place, plan.options.writing
    if plan.sums is None:
        writing.refuse_warnings(warnings)
        staging.publish()
        return found, warnings
    from weightcast.sums.lists import render
    from weightcast.sums.output import describe_stale, publish_with_sums

    digests = {name: str(result.sha256) for name, result in results.items()}
    warnings += describe_stale(plan.sums, digests)
    writing.refuse_warnings(warnings)
    with located(path=place.path):
        if plan.sums.beside and staging.last_file:
            manner = {"checksums": writing.checksums, "overwrite": writing.overwrite}
            return found, [*publish_with_sums(staging.last_file, place, plan.sums.beside, digests, **manner), *warnings]
        if plan.sums.name:
            with staging.stage(plan.sums.name) as staged:
                staged.write(render(digests))
    staging.publish()
    return found, warnings


def outcome(plan: Plan, results: Mapping[str, FileResult]) -> Outcome:
    """This moves the findings out of the results."""
    findings: dict[ModelKey, Findings] = {}
    for name, result in results.items():
        if isinstance(content := plan.files[name], WeightsFile):
            findings.setdefault(content.model.key, Findings()).update(result.findings)
            result.findings.by_kind.clear()
    return Outcome(plan.models, findings, plan.options.scratch_dir())
