"""--resume: keeps each finished shard with a record, and goes on from those that an earlier run has kept.

A shard is reused only if its record has this conversion's fingerprint, and its bytes are as they were. The record
also holds all that writing the shard found and checked, so the run ends with the same review as an undisturbed one.

The state of a SHA-256 can't be stored. So if an input file with a sum has yet to be read further, the next run hashes
the part so far again, and thereby also learns that the kept shards were made from the right bytes.
"""

import errno
import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from itertools import compress
from typing import TYPE_CHECKING, Any

import xxhash

from weightcast.common import logs, stopping
from weightcast.engine.consumers import Hashing
from weightcast.engine.pipeline import Pipeline
from weightcast.execution import shard_record
from weightcast.execution.fingerprints import Fingerprint, changed_options, fingerprint
from weightcast.execution.shard_record import ShardRecord
from weightcast.execution.storage_checks import StorageChecks
from weightcast.execution.write_file import FileResult, ensure_reads_back, storages_of
from weightcast.formats.common.errors import DamagedError, Error, FileAccessError, is_circumstantial
from weightcast.formats.common.remarks import Remark, note
from weightcast.formats.common.wording import byte_size, counted, printable
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.core.writer import Consumer
from weightcast.formats.streaming.read_pass import Scratch
from weightcast.formats.streaming.storage import MeasuredPart, PartChecks, Storage
from weightcast.places.base import RECORD_SUFFIX, KeptSettings, Nowhere, Place, kept_name
from weightcast.planning.files import Content
from weightcast.planning.plan import Plan
from weightcast.planning.weights import WeightsFile
from weightcast.sums.hashing import PartialSum, RunningSum

if TYPE_CHECKING:
    from weightcast.sums.checks import SumChecks

# Why nothing is reused, for each field of a fingerprint.
_CHANGES = Fingerprint(
    "weightcast or a plug-in has another version now",
    "an input has changed",
    "the options have changed ({})",
    "the model's settings or side files have changed",
)
_DAMAGED = "they or their records are damaged or unfinished"


@contextmanager
def resuming(plan: Plan, checks: "SumChecks | None", size: int, remarks: list[Remark]) -> Iterator["Resumption | None"]:
    """Surround a run that has --resume, or that finds `size` bytes kept. This adds to `remarks`."""
    place, writing = plan.options.destination.place, plan.options.writing
    obstacle = _obstacle(plan) if writing.resume else None
    if obstacle:
        _say(remarks, note("not-resumed", f"--resume keeps nothing, since {obstacle}"))
    if writing.resume and not obstacle and place.kept_place():
        resumption = Resumption(plan, checks, size, remarks)
        try:
            yield resumption
        except BaseException as error:
            _tell_of_kept(
                error, place, resumption.kept_bytes(), "Run it again to go on from them, or delete that folder."
            )
            raise
        if not (writing.dry_run or resumption.folder.is_removed):
            text = f"Could not remove '{printable(resumption.folder.hidden.path)}', which is of no more use. Delete it."
            remarks.append(note("kept-shards-remain", text))
    elif size:
        if not writing.resume:
            logs.tell(f"Starting anew. With --resume, the {byte_size(size)} that an earlier run kept may be reused.")
        try:
            yield None
        except BaseException as error:
            _tell_of_kept(error, place, size, "Add --resume to go on from them, or delete that folder.")
            raise
        if writing.dry_run or place.remove_kept():
            verb = "Would remove" if writing.dry_run else "Removed"
            text = f"{verb} the {byte_size(size)} of shards that an earlier run had kept for --resume."
            remarks.append(note("not-resumed", text))
    else:
        yield None


def _obstacle(plan: Plan) -> str | None:
    if plan.guard is None:
        return "the output is a single file. Write a folder or a split GGUF model, with --max-shard-size."
    if isinstance(plan.inputs[0].place, Nowhere):
        return "nothing would tell whether a file object has changed. Pass the source's path."
    return None


def _say(remarks: list[Remark], remark: Remark) -> None:
    """The report may be hours away, so a terminal shows this at once too."""
    logs.tell(remark.text)
    remarks.append(remark)


def _tell_of_kept(error: BaseException, place: Place, size: int, advice: str) -> None:
    is_another_runs = getattr(error, "errno", None) == errno.EBUSY
    # Ctrl-C may have come just after the output was published. A store that has failed is not asked.
    is_there = size and (place.is_remote or place.kept_bytes())
    if is_there and not is_another_runs and (hidden := place.kept_place()):
        text = f"{byte_size(size)} of finished shards are kept in '{printable(hidden.path)}'. {advice}"
        if isinstance(error, Error):
            error.remedy = f"{error.remedy} {text}".lstrip()
        else:
            error.add_note(text)


class Resumption:
    """One run with --resume. Shards that share no storage may be kept by several threads at once."""

    def __init__(self, plan: Plan, checks: "SumChecks | None", kept_bytes: int, remarks: list[Remark]) -> None:
        self._plan = plan
        self._remarks = remarks
        self._shards = {name: each for name, each in plan.files.items() if isinstance(each, WeightsFile)}
        self._fingerprint = fingerprint(plan)
        self._key = _digest(repr(tuple(self._fingerprint)))
        assert plan.guard is not None
        writing = plan.options.writing
        settings = KeptSettings(self._key, plan.guard, list(plan.files)[-1], writing.overwrite, writing.fsync)
        self.folder = plan.options.destination.place.keep_folder(settings)
        # The size of each shard that this run has reused or kept, and of all else that it has left in the folder.
        self._kept: dict[str, int] = {}
        self._other_bytes = kept_bytes
        # The shards that rest on a check which spans more than themselves.
        self._sharing_checks: set[str] = set()
        self._recorded_parts: defaultdict[Storage, set[MeasuredPart]] = defaultdict(set)
        self._part_checks: dict[Storage, PartChecks] = {}
        self._checks = checks
        # Reading for a hash is no part of the progress, but can be cancelled.
        self._hashing = Pipeline(plan.options.tuning, lambda done, total: stopping.check())
        # The sums of the input files that each shard reads.
        self._sums = {name: checks.sums_of(storages_of(each)) if checks else {} for name, each in self._shards.items()}

    def kept_bytes(self) -> int:
        return sum(self._kept.values()) + self._other_bytes

    def predict(self) -> None:
        """For a dry run, which reads the records but not the shards."""
        contents = self.folder.contents()
        found = self._read_records(contents)
        self._describe(found, contents, found)

    def take_up(self, pipeline: Pipeline) -> dict[str, FileResult]:
        """Return the results of the shards that need not be written again, and take over their checks."""
        contents = self.folder.contents()
        found = self._read_records(contents)
        intact = compress(found.values(), self.folder.hidden.map(self._is_intact, found.values()))
        records = {each.name: each for each in map(self._checked, intact) if each}
        records = {name: records[name] for name in self._with_right_inputs(records)}
        self._describe(records, contents, found)
        # In a store these would stay until they are replaced, and a later run might not notice what is wrong.
        self.folder.forget(name for name in found if name not in records)
        for name, record in records.items():
            self.folder.take_up(name, record.size)
            self._note_kept(record)
        self.folder.remove_unused()
        self._other_bytes = sum(size for name, size in self.folder.contents().items() if not name.startswith(self._key))
        for name, record in records.items():
            record.checks.adopt(self._shards[name], self._part_checks)
        self._recorded_parts.update({each: set(begun.measured()) for each, begun in self._part_checks.items()})
        # What the reused shards took of a flat buffer must not be fetched again for its checksum.
        pipeline.shares_buffers = any(not storage.verified for storage in self._part_checks)
        return {name: record.result() for name, record in records.items()}

    def _recorded(self, contents: Collection[str]) -> list[str]:
        return [name for name in self._shards if kept_name(self._key, name) + RECORD_SUFFIX in contents]

    def _read_records(self, contents: Mapping[str, int]) -> dict[str, ShardRecord]:
        names = self._recorded(contents)
        records = self.folder.hidden.map(lambda name: _read_record(self.folder.record(name)), names)
        return {
            name: record
            for name, record in zip(names, records, strict=True)
            if record
            and (record.fingerprint, record.name) == (self._fingerprint, name)
            and record.size == contents.get(kept_name(self._key, name))
            and record.checks.fits(self._shards[name])
        }

    def _is_intact(self, record: ShardRecord) -> bool:
        place = self.folder.file(record.name)
        if place.is_remote:
            return place.versions().get("") == record.seal
        logs.tell("Checking the shards that an earlier run has kept.")
        with _unless_unreadable():
            return self._hash(place, xxhash.xxh3_128) == record.seal
        return False

    def _checked(self, record: ShardRecord) -> ShardRecord | None:
        """Read a shard again for --verify and --checksums, which the earlier run may not have had. None if it fails."""
        place = self.folder.file(record.name)
        with _unless_unreadable():
            if self._plan.options.writing.verify:
                with closing(place.open()) as file:
                    ensure_reads_back(file, self._shards[record.name].arranged, None, self._hashing)
            sha256 = (record.sha256 or self._hash(place, hashlib.sha256)) if self._plan.sums else ""
            return record._replace(sha256=sha256)
        return None

    def _hash(self, place: Place, algorithm: Callable[[], Any]) -> str:
        hashing = Hashing(algorithm, Consumer())
        with closing(place.open()) as file:
            self._hashing.run([Tensor.of_bytes("", Storage(file, 0, file.size))], hashing)
        return hashing.digests[""].hex()

    def _with_right_inputs(self, records: Mapping[str, ShardRecord]) -> list[str]:
        """Bring each input's sum to where it was. Return the shards whose inputs hash as they did then."""
        stages: dict[RunningSum, list[PartialSum | None]] = defaultdict(list)
        for name, record in records.items():
            for path, running in self._sums[name].items():
                stages[running].append(record.sums.get(_digest(path)))
        still_to_read = self._sums_outside(records)

        def restore(running: RunningSum) -> bool:
            known = [each for each in stages[running] if each]
            furthest = max(known, key=lambda each: (each.is_whole, each.size), default=None)
            if not furthest or (len(known) < len(stages[running]) and not furthest.is_whole):
                # The earlier run had --ignore-sums.
                running.finish(_check_for_stop, downloads=True)
            elif running in still_to_read:
                return running.restore(furthest, _check_for_stop)
            else:
                running.adopt(furthest)
            return True

        agreeing = stopping.side_by_side(restore, stages, self._hashing.threads)
        wrong = {running for running, agrees in zip(stages, agreeing, strict=True) if not agrees}
        return [name for name in records if wrong.isdisjoint(self._sums[name].values())]

    def _sums_outside(self, names: Collection[str]) -> set[RunningSum]:
        """The sums of the input files that any shard but these reads."""
        return {running for name, sums in self._sums.items() if name not in names for running in sums.values()}

    def _why_none(self, contents: Collection[str], found: Collection[str]) -> str | None:
        """The reason to give if nothing is reused, or None if nothing was kept."""
        records = [name for name in contents if name.endswith(RECORD_SUFFIX)]
        other = next((name for name in records if not name.startswith(self._key)), None)
        if not found and other and (record := _read_record(self.folder.hidden.child(other))):
            changes = zip(_CHANGES, record.fingerprint, self._fingerprint, strict=True)
            reason = next((reason for reason, then, now in changes if then != now), _DAMAGED)
            return reason.format(", ".join(changed_options(record.fingerprint, self._fingerprint)))
        return _DAMAGED if records else None

    def _describe(self, records: Mapping[str, ShardRecord], contents: Collection[str], found: Collection[str]) -> None:
        """`records` are those to reuse, of the ones that were `found` readable among the folder's `contents`."""
        is_dry = self._plan.options.writing.dry_run
        if records:
            size = byte_size(sum(each.size for each in records.values()))
            share = f"{len(records):,} of {counted(len(self._shards), 'shard')} ({size})"
            text = f"{'Would reuse up to' if is_dry else 'Reused'} {share} from an earlier run."
            if damaged := len(self._recorded(contents)) - len(records):
                text += f" Another {damaged:,} had been damaged."
            _say(self._remarks, note("resumed", text, files=list(records)))
        elif why_none := self._why_none(contents, found):
            text = f"{'Would reuse' if is_dry else 'Reused'} none of the shards that were kept, since {why_none}."
            _say(self._remarks, note("not-resumed", text))

    def files_to_write(self) -> dict[str, Content]:
        """The shards come first, so that a run leaves nothing in a store until it has kept one."""
        rest = [(name, content) for name, content in self._plan.files.items() if name not in self._kept]
        return dict(sorted(rest, key=lambda each: each[0] not in self._shards))

    def prepare(self, files: Iterable[Content], scratch: Scratch) -> None:
        """Give the scratch in which these files will be written what the reused shards would have left in it."""
        for content in files if self._part_checks else ():
            for storage in storages_of(content):
                if begun := self._part_checks.pop(storage, None):
                    scratch.part_checks[storage] = begun

    def complete_checks(self, pipeline: Pipeline) -> None:
        """Read what is left of the flat buffers that only reused shards took from."""
        with closing(Scratch(self._plan.options.scratch_dir())) as scratch:
            scratch.part_checks = self._part_checks
            pipeline.run([], Consumer(), scratch)

    def keep_own(self, name: str, result: FileResult, scratch: Scratch) -> None:
        """As `keep`, for any file that this process has written. Side files are written anew by every run."""
        if name in self._shards:
            self.keep(name, result, StorageChecks.of(self._shards[name], scratch.part_checks))

    def keep(self, name: str, result: FileResult, checks: StorageChecks) -> None:
        """Record a shard that has been added to the folder."""
        if (findings := shard_record.by_kind(result.findings)) is None:
            return
        seal = result.xxh3 or self.folder.file(name).versions().get("", "")
        checks = checks.without(self._shards[name], self._recorded_parts)
        sums = self._partial_sums(name)
        record = ShardRecord(self._fingerprint, name, result.size, seal, result.sha256 or "", findings, checks, sums)
        self.folder.add_record(name, shard_record.render(record))
        self._note_kept(record)

    def _partial_sums(self, name: str) -> dict[str, PartialSum]:
        """A file that no further shard reads is hashed to its end now, so that no later run need begin it again."""
        if not (self._checks and self._sums[name]):
            return {}
        still_to_read = self._sums_outside({name, *self._kept})
        ending = [each for each in self._sums[name].values() if not (each in still_to_read or each.digest)]
        stopping.side_by_side(
            lambda running: running.finish(_check_for_stop, downloads=False), ending, self._hashing.threads
        )
        self._checks.ensure_sound()
        return {_digest(path): running.so_far() for path, running in self._sums[name].items()}

    def _note_kept(self, record: ShardRecord) -> None:
        self._kept[record.name] = record.size
        if record.checks.parts or self._sums[record.name]:
            self._sharing_checks.add(record.name)

    @contextmanager
    def distrusting_damage(self) -> Iterator[None]:
        """If a checksum fails that spans shards, any of them may hold the wrong bytes, which a new read may mend."""
        try:
            yield
        except DamagedError as error:
            damaged = os.path.abspath(error.path or "")
            tainted = [
                name
                for name in self._sharing_checks
                if any(os.path.abspath(storage.source.path) == damaged for storage in storages_of(self._shards[name]))
            ]
            # A record that stays is refused again by the next run, which then removes it.
            with suppress(Error):
                self.folder.forget(tainted)
                self._kept = {name: size for name, size in self._kept.items() if name not in tainted}
            raise


def _check_for_stop(count: int) -> None:
    stopping.check()


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


@contextmanager
def _unless_unreadable() -> Iterator[None]:
    """A kept file that can't be read is written again. An outage says nothing about the file."""
    try:
        yield
    except (FileAccessError, DamagedError) as error:
        if is_circumstantial(error):
            raise


def _read_record(place: Place) -> ShardRecord | None:
    with _unless_unreadable(), closing(place.open()) as file:
        if file.size <= shard_record.LARGEST_RECORD:
            return shard_record.parse(bytes(file.read(0, file.size)))
    return None
