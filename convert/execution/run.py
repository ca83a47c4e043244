"""One conversion from start to end: plan, write each file, publish, and report."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from functools import cache, partial
from typing import TYPE_CHECKING

from weightcast.common.logs import DEBUG, INFO, log, log_remarks
from weightcast.engine.pipeline import Pipeline, Progress
from weightcast.execution.publish import Staging, check_destination, outcome, publish
from weightcast.execution.report import ConversionReport, make_report
from weightcast.execution.write_file import (
    FileResult,
    HeadStart,
    bytes_to_process,
    files_at_once,
    independent_groups,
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
        # A file that has been begun was checked then, and the room that it has taken must not be asked for again.
        if head_start is None:
            check_destination(planned)
        if options.writing.dry_run:
            results, found = dict[str, FileResult](), outcome(planned, {})
        else:
            with closing(Staging(planned, head_start.staged if head_start else None)) as staging:
                results = _write_files(planned, staging, pipeline, spreading, checks, head_start)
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


def _write_files(
    planned: Plan,
    staging: Staging,
    pipeline: Pipeline,
    spreading: "Spreading | None",
    checks: "SumChecks | None",
    head_start: HeadStart | None,
) -> dict[str, FileResult]:
    if checks:
        checks.follow(pipeline)
    pipeline.expect(sum(bytes_to_process(each, planned.options.writing.verify) for each in planned.files.values()))
    results: dict[str, FileResult] = {}

    def write(names: Iterable[str]) -> None:
        group = planned._replace(files={name: planned.files[name] for name in names})
        results.update(_write_in_turn(group, staging, pipeline, spreading, checks, head_start))

    if not spreading and (at_once := files_at_once(planned, pipeline)) > 1:
        pipeline.side_by_side([partial(write, names) for names in independent_groups(planned)], at_once)
    else:
        write(planned.files)
    if checks:
        checks.finish(pipeline, downloads=False)
    # This is the caller's last chance to cancel.
    pipeline.advance(0)
    return {name: results[name] for name in planned.files}


def _write_in_turn(
    planned: Plan,
    staging: Staging,
    pipeline: Pipeline,
    spreading: "Spreading | None",
    checks: "SumChecks | None",
    head_start: HeadStart | None,
) -> dict[str, FileResult]:
    """The files share a scratch. Other threads may write other files of the same folder meanwhile."""
    results: dict[str, FileResult] = {}
    with ExitStack() as resources:
        shards: Shards | None = None
        if spreading and staging.folder:
            shards = resources.enter_context(spreading.start(planned, staging.folder, pipeline))
        own_files = {name: each for name, each in planned.files.items() if not (shards and name in shards)}
        own, scratch = resources.enter_context(writing(planned._replace(files=own_files), pipeline))

        @cache
        def last_users() -> dict[Storage, str]:
            """The last file that reads each storage. Few conversions need to ask."""
            return {each: name for name in own_files if name not in results for each in storages_of(own_files[name])}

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
            scratch.release_unless_needed(needed_after(name))
        if shards:
            shards.complete_checks(scratch)
    return results
