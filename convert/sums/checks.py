"""All the sums that one command checks: those in sums files, and those that the Hub keeps."""

import os
import threading
from collections.abc import Iterable, Iterator
from functools import cache

from weightcast.common import stopping
from weightcast.common.stopping import side_by_side
from weightcast.engine.pipeline import Pipeline
from weightcast.formats.common.errors import DamagedError
from weightcast.formats.common.remarks import Remark, note
from weightcast.formats.common.wording import counted, listed, printable
from weightcast.formats.io.byte_source import ByteSource
from weightcast.formats.io.local_file import FileSource
from weightcast.formats.streaming.read_pass import Follower
from weightcast.formats.streaming.storage import Storage
from weightcast.places import is_url
from weightcast.places.base import Place
from weightcast.places.siblings import PlacedSource
from weightcast.sums.hashing import ClaimedSum, RunningSum
from weightcast.sums.lists import Line

_LIST_REMEDY = (
    "Download or copy the file again. If it was changed on purpose, update or delete its line in {}, "
    "or pass --ignore-sums."
)
_HUB_REMEDY = (
    "The file was damaged on its way or in the Hub's local cache. Try again, and if it is in that cache, "
    "fetch it anew with `hf download --force-download`."
)


class SumChecks:
    """Collect the claims, `follow` the pipeline, run it, and then call `finish`."""

    def __init__(self) -> None:
        self._sums: dict[str, RunningSum] = {}
        # This is the same for each spelling of a path: a shard that is opened through its index has an absolute one.
        # Thousands of tensors ask about the same path.
        self.key = cache(lambda path: path if is_url(path) else os.path.abspath(path))
        self._latest: RunningSum | None = None

    def add_lines(self, folder: Place, list_name: str, lines: Iterable[Line]) -> None:
        maker = f"'{printable(list_name)}'"
        for name, digest in lines:
            self._add(folder.child(name), ClaimedSum(digest, maker, _LIST_REMEDY.format(maker)))

    def add_recorded(self, places: Iterable[Place]) -> None:
        for place in places:
            if digest := place.recorded_sha256():
                self._add(place, ClaimedSum(digest, "the Hub's record", _HUB_REMEDY))

    def keep_only(self, paths: Iterable[str]) -> None:
        wanted = set(map(self.key, paths))
        self._sums = {key: each for key, each in self._sums.items() if key in wanted}

    def follow(self, pipeline: Pipeline) -> None:
        """Hash what this pipeline reads from now on."""
        pipeline.follow = self._follower
        pipeline.between_units.append(lambda: self._latest.catch_up() if self._latest else None)

    def _follower(self, source: ByteSource) -> Follower | None:
        file, start = source.underlying()
        # Anything else with this path holds other bytes, such as those that a gzipped file inflates to.
        if not isinstance(file, FileSource | PlacedSource) or not (running := self._sums.get(self.key(file.path))):
            return None

        def follow(offset: int, piece: memoryview) -> None:
            # A conversion may take turns among a thousand files, which can't each keep their buffers.
            earlier, self._latest = self._latest, running
            if earlier and earlier is not running:
                earlier.rest()
            running.absorb(file, start + offset, piece)

        return follow

    def finish(self, pipeline: Pipeline, *, downloads: bool, counts_progress: bool = False) -> None:
        """Hash what no read has brought, several files at once, and raise if any file is not what is claimed."""
        self.ensure_sound()
        unfinished = [each for each in self._sums.values() if each.digest is None]
        lock = threading.Lock()

        def advance(count: int) -> None:
            stopping.check()
            with lock:
                pipeline.advance(count if counts_progress else 0)

        side_by_side(lambda each: each.finish(advance, downloads=downloads), unfinished, pipeline.threads)
        self.ensure_sound()

    def ensure_sound(self) -> None:
        """Raise if a file that has been hashed to its end is not what is claimed."""
        claims = ((each, claim) for each in self._sums.values() if each.digest for claim in reversed(each.claims))
        if broken := {each: claim for each, claim in claims if each.digest != claim.digest}:
            (first, claim), *others = broken.items()
            more = f" (the same goes for {listed([each.place.split()[1] for each, _ in others])})" if others else ""
            cause = f"SHA-256 checksum mismatch: found {first.digest}, but {claim.maker} has {claim.digest}{more}"
            raise DamagedError(cause, claim.remedy, path=first.place.path)

    def paths(self, *, checked: bool) -> tuple[str, ...]:
        return tuple(each.place.path for each in self._sums.values() if (each.digest is not None) == checked)

    def describe(self, *, dry_run: bool = False) -> Iterator[Remark]:
        """Notes on what was checked, and on what was not."""
        if done := [each for each in self._sums.values() if each.digest or dry_run]:
            makers = list(dict.fromkeys(claim.maker for each in done for claim in each.claims))
            whose = " and ".join(makers) if len(makers) <= 2 else f"{makers[0]} and {len(makers) - 1:,} more"
            files = counted(len(done), "file")
            yield note("sums-checked", f"The SHA-256 of {files} {'is on record in' if dry_run else 'matches'} {whose}.")
        if skipped := [each.place.split()[1] for each in self._sums.values() if not (each.digest or dry_run)]:
            text = f"Did not check the SHA-256 of {listed(skipped)}, since that would take a second download."
            yield note("sums-not-checked", f"{text} `weightcast verify` checks it.", files=skipped)

    def unhashed_bytes(self) -> int:
        unfinished = [each for each in self._sums.values() if each.digest is None]
        return sum(unfinished[0].place.map(RunningSum.unhashed_bytes, unfinished)) if unfinished else 0

    def covers(self, storage: Storage) -> bool:
        """Whether the storage lies in a file whose sum has been checked."""
        running = self._sums.get(self.key(storage.source.path))
        return running is not None and running.digest is not None

    def sums_of(self, storages: Iterable[Storage]) -> dict[str, RunningSum]:
        """The sums of the files in which these storages lie, by their keys."""
        keys = (self.key(storage.source.path) for storage in storages)
        return {key: self._sums[key] for key in keys if key in self._sums}

    def _add(self, place: Place, claim: ClaimedSum) -> None:
        self._sums.setdefault(self.key(place.path), RunningSum(place)).claims.append(claim)
