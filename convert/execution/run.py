"""One conversion from start to end: plan, write each file, publish, and report."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

from weightcast.common.logs import DEBUG, INFO, log, log_remarks
from weightcast.engine.pipeline import Pipeline, Progress
from weightcast.execution.file_groups import files_at_once, independent_groups
from weightcast.execution.publish import Staging, check_destination, outcome, publish
from weightcast.execution.report import ConversionReport, make_report
from weightcast.execution.slices import FirstSlices
from weightcast.execution.write_file import (
    FileResult,
    HeadStart,
    bytes_to_process,
    storages_of,
    write_file,
    writing,
)
from weightcast.formats.common.remarks import Remark
from weightcast.formats.common.wording import counted
from weightcast.formats.streaming.storage import Storage
from weightcast.models.file_names import is_sums_file
from weightcast.models.open import SUMS_IGNORED, SumsOption
from weightcast.planning.plan import ConsumedInputs, Options, Plan, plan
from weightcast.planning.weights import WeightsFile

if TYPE_CHECKING:
    from weightcast.execution.resume import Resumption
    from weightcast.execution.spread import Shards, Spreading
    from weightcast.sums.checks import SumChecks


def run_conversion(
    options: Options,
    progress: Progress | None = None,
    cancel: threading.Event | None = None,
    spreading: "Spreading | None" = None,
    head_start: HeadStart | None = None,
) -> ConversionReport:
    started = time.perf_counter()
    pipeline = Pipeline(options.tuning, progress, cancel)
    if not options.writing.dry_run:
        options.destination.place.recover()
    with plan(options) as planned:
        if spreading:
            spreading.check(planned)
        log(DEBUG, "Planned %s for %s.", counted(len(planned.files), "file"), options.destination.place.path)
        written_as = options.destination.format.name, planned.guard is not None
        consumed = ConsumedInputs(planned.inputs, planned.models, planned.files, *written_as, options.transforms)
        checks, remarks = input_checks(consumed, options.checking)
        options.writing.refuse_warnings(dict.fromkeys((*planned.remarks.all(), *remarks)))
        with _resuming(planned, checks, remarks) as resumption:
            kept = resumption.folder if resumption else None
            # A file that has been begun was checked then, and the room that it has taken must not be asked for again.
            if head_start is None:
                check_destination(planned, kept)
            if options.writing.dry_run:
                results, found = dict[str, FileResult](), outcome(planned, {})
                if resumption:
                    resumption.predict()
            else:
                with closing(Staging(planned, head_start.staged if head_start else None, kept)) as staging:
                    results = _FileWriting(staging, pipeline, spreading, checks, head_start, resumption).run(planned)
                    found, late = publish(planned, results, staging)
                remarks += late
        report = make_report(planned, results, found, remarks, time.perf_counter() - started, checks)
    log_remarks(report.remarks)
    if not report.dry_run:
        log(INFO, "Published %s (%s) after %s s.", report.destination, report.format, f"{report.seconds:.2f}")
    return report


def input_checks(consumed: ConsumedInputs, checking: SumsOption) -> tuple["SumChecks | None", list[Remark]]:
    """The SHA-256 sums that the inputs have, and remarks on them. Most have none, and are spared the imports."""
    if checking.ignore_sums:
        return None, [SUMS_IGNORED]
    lender = consumed.models[0].files_from
    own = [source.sums_files() for source in consumed.inputs]
    lent = list(filter(is_sums_file, consumed.models[0].files_there))
    folders = [source.folder for source in consumed.inputs] + ([lender] if lender else [])
    if not (lent or any(own) or any(folder.records_sums for folder in folders)):
        return None, []
    from weightcast.execution.input_sums import find_checks

    return find_checks(consumed, own, lent)


def _resuming(
    planned: Plan, checks: "SumChecks | None", remarks: list[Remark]
) -> AbstractContextManager["Resumption | None"]:
    """Most runs neither resume nor find kept shards, and are spared the imports."""
    place = planned.options.destination.place
    # Writing a single object needs no permission to list.
    kept_bytes = place.kept_bytes() if planned.guard or not place.is_remote else 0
    if not (kept_bytes or planned.options.writing.resume):
        return nullcontext()
    from weightcast.execution.resume import resuming

    return resuming(planned, checks, kept_bytes, remarks)


class _FileWriting(NamedTuple):
    """All that takes part in writing a plan's files."""

    staging: Staging
    pipeline: Pipeline
    spreading: "Spreading | None"
    checks: "SumChecks | None"
    head_start: HeadStart | None
    resumption: "Resumption | None"

    def run(self, planned: Plan) -> dict[str, FileResult]:
        pipeline, checks, resumption = self.pipeline, self.checks, self.resumption
        if checks:
            checks.follow(pipeline)
        sizes = {name: bytes_to_process(each, planned.options.writing.verify) for name, each in planned.files.items()}
        pipeline.expect(sum(sizes.values()))
        with resumption.distrusting_damage() if resumption else nullcontext():
            results, rest = {}, planned
            if resumption:
                results = resumption.take_up(pipeline)
                pipeline.advance(sum(map(sizes.__getitem__, results)))
                rest = planned._replace(files=resumption.files_to_write())
            slices = FirstSlices(planned.files if results or self.spreading else {})

            def write(names: Iterable[str]) -> None:
                group = rest._replace(files={name: rest.files[name] for name in names})
                results.update(self._write_in_turn(group, slices))

            if not self.spreading and (at_once := files_at_once(rest, pipeline)) > 1:
                pipeline.side_by_side([partial(write, names) for names in independent_groups(rest)], at_once)
            else:
                write(rest.files)
            if resumption:
                resumption.complete_checks(pipeline)
            if checks:
                checks.finish(pipeline, downloads=False)
        # This is the caller's last chance to cancel.
        pipeline.advance(0)
        return {name: results[name] for name in planned.files}

    def _write_in_turn(self, planned: Plan, slices: FirstSlices) -> dict[str, FileResult]:
        """The files share a scratch. Other threads may write other files of the same folder meanwhile."""
        staging, pipeline, spreading, checks, head_start, resumption = self
        results: dict[str, FileResult] = {}
        with ExitStack() as resources:
            shards: Shards | None = None
            if spreading and staging.folder:
                keep = resumption.keep if resumption else None
                shards = resources.enter_context(spreading.start(planned, staging.folder, pipeline, keep))
            own_files = {name: each for name, each in planned.files.items() if not (shards and name in shards)}
            own, scratch = resources.enter_context(writing(planned._replace(files=own_files), pipeline))
            scratch.sliced_elsewhere = slices.outside(own_files)
            if resumption:
                resumption.prepare(planned.files.values(), scratch)

            @cache
            def last_users() -> dict[Storage, str]:
                """The last file that reads each storage. Few conversions need to ask."""
                unwritten = (name for name in own_files if name not in results)
                return {each: name for name in unwritten for each in storages_of(own_files[name])}

            def needed_after(current: str) -> Iterator[Storage]:
                yield from (each for each, name in last_users().items() if name != current and name not in results)

            for name in planned.files:
                if shards and name in shards:
                    results[name] = shards.collect(name, scratch)
                    continue
                scratch.needed_later = partial(needed_after, name)
                with staging.stage(name) as staged:
                    if head_start and isinstance(content := own.files[name], WeightsFile):
                        results[name] = head_start.finish(content.tensors, pipeline, scratch)
                    else:
                        results[name] = write_file(own, name, staged, pipeline, scratch)
                log(DEBUG, "Wrote %s, of %s.", name, counted(results[name].size, "byte"))
                if checks:
                    checks.ensure_sound()
                if resumption:
                    resumption.keep_own(name, results[name], scratch)
                scratch.release_unless_needed(needed_after(name))
            if shards:
                shards.complete_checks(scratch)
        return results
