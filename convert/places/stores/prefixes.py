"""A folder on its way to object storage, which can't publish several objects at once.

Under an empty prefix, files go straight to their keys. No loader finds a model there until the last file arrives, and
a folder that is discarded deletes the objects that have its mark.

Under a prefix that holds anything, nothing is touched until the new folder is complete under a hidden prefix inside
it. Publishing then deletes the old files that loaders look for, so that a mixture of two models never loads, and
copies the new files into place, with those that loaders look for last. If that is interrupted, the hidden folder stays.
"""

import errno
import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

import obstore

from weightcast.common import logs
from weightcast.common.stopping import side_by_side
from weightcast.formats.common.errors import Error, FileAccessError
from weightcast.formats.common.wording import listed
from weightcast.places import retries
from weightcast.places.base import KEPT_SUFFIX, Guard, Place, StagedFile, StagedFolder
from weightcast.places.stores.bucket import Bucket, child_key
from weightcast.places.stores.clients import Purpose
from weightcast.places.stores.uploads import StagedObject, new_mark
from weightcast.places.stores.writes import cleaning_up

if TYPE_CHECKING:
    from obstore import ObjectMeta

_HIDDEN = ".weightcast-"
_HIDDEN_PATTERN = re.escape(_HIDDEN) + "[0-9a-f]{16}"
# Git and the Hub's client keep their records in the first two. As on a disk, these folders are not part of a model.
_PRIVATE = re.compile(rf"(^|/)(\.git|\.cache|(\.[^/]*)?({_HIDDEN_PATTERN}|{re.escape(KEPT_SUFFIX)}))/")
# S3 copies no larger object in one request, and obstore can't copy in parts. Such a file passes through this machine.
_LARGEST_COPY = 5 << 30
_RELAYED_BYTES = 1 << 20
# A store may say nothing while it copies, so a copy gets as much time as a large upload.
_COPYING = Purpose(sending=64 << 20)
_MOST_STARTS = 3
# A copy may stay pending for this many times the policy's patience, and for as long as its bytes need at this rate.
_PATIENCE_FACTOR = 10
_SLOWEST_BYTES_PER_SECOND = 1_000_000


def visible(objects: "dict[str, ObjectMeta]") -> "dict[str, ObjectMeta]":
    return {name: description for name, description in objects.items() if not _PRIVATE.search(name)}


@dataclass(frozen=True)
class PrefixHandle:
    """Lets any process add files to a staged folder. It pickles as a URL, a key and a mark, without credentials.

    Write a file as with the folder itself: `with handle.stage_file(name) as staged: ...; staged.publish()`. A name may
    be written again, as after a worker was killed, and the later file counts. Only the process that staged the folder
    publishes or discards it, and it must first wait for the others to stop. Under an empty prefix files are visible at
    once, so that process writes the last file itself, after its checks.
    """

    bucket: Bucket
    key: str
    owner: str

    def stage_file(self, name: str, on_publish: Callable[[], None] | None = None) -> StagedFile:
        key = child_key(self.key, name)
        return StagedObject(self.bucket, key, overwrite=False, owner=self.owner, on_publish=on_publish)


class StagedPrefix(StagedFolder):
    """A folder on its way up. `handle()` lets other processes write its files, and `files()` lists what has arrived."""

    def __init__(self, place: Place, bucket: Bucket, key: str, guard: Guard, *, label: str, replaces: bool) -> None:
        """`place` lists the files that this folder replaces, which lie under `key`. `label` begins its hidden name."""
        self._place = place
        self._bucket = bucket
        self._key = key
        self._guard = guard
        self._abandoned = staged_folders(bucket, key, label)
        owner = new_mark()
        self._hidden_name = label + _HIDDEN + owner if replaces else None
        self._handle = PrefixHandle(bucket, child_key(key, self._hidden_name) if self._hidden_name else key, owner)
        self._written_here: list[str] = []
        self._may_discard = True

    def handle(self) -> PrefixHandle:
        return self._handle

    def stage_file(self, name: str) -> StagedFile:
        return self._handle.stage_file(name, lambda: self._written_here.append(name))

    def files(self) -> list[str]:
        """The files that have arrived so far, from any process."""
        return (self._place.child(self._hidden_name) if self._hidden_name else self._place).files()

    def receive(self, name: str, size: int) -> None:
        ensure_arrived(name, size, self._bucket.describe(child_key(self._handle.key, name)), self._place.path)
        self._written_here.append(name)

    def ensure_whole(self) -> None:
        if self._written_here:
            ensure_among(self._written_here, set(self.files()), self._place.path)

    def publish(self) -> None:
        if self._hidden_name:
            self._replace(f"{self._hidden_name}/")
            self._abandoned.append(self._hidden_name)
        self._may_discard = False
        remove_folders(self._bucket, self._key, self._abandoned)

    def discard(self) -> None:
        if not self._may_discard:
            return
        self._may_discard = False
        bucket, key = self._bucket, self._handle.key
        with cleaning_up() as note_progress:
            bucket.delete([child_key(key, name) for name in reversed(self._written_here)])
            note_progress()

            def is_ours(name: str) -> bool:
                mark = bucket.mark_of(child_key(key, name)) or ""
                note_progress()
                return mark.startswith(self._handle.owner)

            # What is left was written by another process, or by a request whose reply never came, or is not ours.
            left = self.files()
            note_progress()
            verdicts = side_by_side(is_ours, left)
            bucket.delete([child_key(key, name) for name, ours in zip(left, verdicts, strict=True) if ours])

    def _replace(self, inside: str) -> None:
        """Put the files of the hidden folder `inside` in the place of the old ones."""
        found = self._bucket.list_below(self._handle.key)
        ensure_among(self._written_here, found, self._place.path)
        # The guard looks again, so that nothing is deleted that it has not seen.
        old = self._place.files()
        self._guard.ensure_replaceable(old)
        new = {name: HiddenObject(inside + name, each["size"]) for name, each in found.items()}
        swap = Swap(self._place, self._bucket, self._key, self._guard, new)
        swap.try_copying(inside)
        self._may_discard = False
        try:
            swap.remove_entries(old)
            swap.copy_in()
            swap.remove_others(old)
        except BaseException as error:
            advice = (
                "The old folder may be partly replaced. Convert again with --overwrite. "
                f"Until then the whole new folder is at {self._place.child(inside).path}"
            )
            if isinstance(error, Error):
                error.remedy = advice
            else:
                error.add_note(advice)
            raise


def ensure_arrived(name: str, size: int, found: "ObjectMeta | None", path: str) -> None:
    if found is None or found["size"] != size:
        raise FileAccessError(
            f"a worker has written {listed([name])}, but this machine does not find it in the store",
            "Give every worker the endpoint that this machine has.",
            path=path,
        )


def ensure_among(names: Iterable[str], found: Collection[str], path: str) -> None:
    if missing := [name for name in names if name not in found]:
        raise FileAccessError(
            f"files of the new folder were deleted before it was published: {listed(missing)}",
            "Let only one conversion at a time write to a prefix.",
            path=path,
        )


def staged_folders(bucket: Bucket, key: str, label: str) -> list[str]:
    """The hidden folders under `key` in which runs without --resume have staged output with this label."""
    return list(filter(re.compile(re.escape(label) + _HIDDEN_PATTERN).fullmatch, bucket.list_level(key)[1]))


def remove_folders(bucket: Bucket, key: str, folders: Iterable[str]) -> bool:
    """Delete hidden folders, and return whether that worked. A later run removes what is left."""
    with cleaning_up() as note_progress:
        for folder in folders:
            names = bucket.list_below(child_key(key, folder))
            note_progress()
            bucket.delete([child_key(key, f"{folder}/{name}") for name in names])
            note_progress()
        return True
    return False


class HiddenObject(NamedTuple):
    """Where a new file lies, relative to the folder that it is for."""

    name: str
    size: int


class Swap:
    """The steps that put hidden objects in the place of a folder's files. `new` has them by their final names."""

    def __init__(
        self,
        place: Place,
        bucket: Bucket,
        key: str,
        guard: Guard,
        new: Mapping[str, HiddenObject],
        owner: str | None = None,
    ) -> None:
        """A copy keeps its original's mark. One that has to pass through this machine gets a mark of `owner`."""
        self._place = place
        self._bucket = bucket
        self._key = key
        self._guard = guard
        self._new = new
        self._owner = owner

    def try_copying(self, inside: str) -> None:
        """A store that won't copy must show that while the old model is still whole. `inside` is a hidden folder."""
        if len(self._new) > 1 and (smallest := min(self._new.values(), key=attrgetter("size"))).size <= _LARGEST_COPY:
            self._copy(smallest, inside + _HIDDEN)
            self._delete([inside + _HIDDEN])

    def remove_entries(self, old: Iterable[str]) -> None:
        # A single file replaces its namesake in one step.
        if len(self._new) > 1:
            self._delete([name for name in old if self._is_entry(name)])

    def copy_in(self, is_due: Callable[[str], bool] = lambda name: True) -> None:
        """`is_due` is asked just before each file is copied."""

        def move_in(name: str) -> None:
            if is_due(name):
                self._copy(self._new[name], name)

        others = [name for name in self._new if not self._is_entry(name)]
        side_by_side(move_in, [name for name in others if self._new[name].size <= _LARGEST_COPY])
        # These go one at a time, since each needs the memory of a conversion.
        for name in (name for name in others if self._new[name].size > _LARGEST_COPY):
            move_in(name)
        # A pipeline's own entry file lies above those of its components.
        for name in sorted(filter(self._is_entry, self._new), key=lambda name: -name.count("/")):
            move_in(name)

    def remove_others(self, old: Iterable[str]) -> None:
        self._delete([name for name in old if name not in self._new])

    def _is_entry(self, name: str) -> bool:
        """Whether this file makes a loader find a model, in whichever subfolder it lies."""
        return self._guard.holds_model([name.rpartition("/")[2]])

    def _copy(self, source: HiddenObject, target: str) -> None:
        size, target_key = source.size, child_key(self._key, target)
        if size <= _LARGEST_COPY:
            _copy_confirmed(self._bucket, child_key(self._key, source.name), target_key, size)
            return
        with (
            closing(self._place.child(source.name).open()) as file,
            StagedObject(self._bucket, target_key, overwrite=True, owner=self._owner) as staged,
        ):
            staged.expect(size, size)
            for start in range(0, size, _RELAYED_BYTES):
                file.read_ahead(start, size)
                staged.write(file.read(start, min(_RELAYED_BYTES, size - start)))
            staged.publish()

    def _delete(self, names: list[str]) -> None:
        self._bucket.delete([child_key(self._key, name) for name in names])


def _copy_confirmed(bucket: Bucket, source: str, target: str, size: int) -> None:
    """Return only once the key `target` holds all of `source`, which has this size and is deleted next.

    Azure may accept a copy and finish it later, and obstore does not pass on that it is pending. Until then the target
    is an empty object, and it stays so if the copy fails. Asking for the copy again tells the two apart: Azure refuses
    that while one is pending, and otherwise starts anew.
    """
    policy, starts, began = retries.POLICY, 0, time.monotonic()
    allowed = _PATIENCE_FACTOR * max(policy.patience, retries.patience()) + size / _SLOWEST_BYTES_PER_SECOND
    pause, next_start = policy.first_pause, began
    while True:
        # Until the store has accepted ours, whatever is there comes from an earlier copy.
        if starts and (found := bucket.describe(target)) and found["size"] == size:
            return
        now = time.monotonic()
        if starts > _MOST_STARTS or now - began > allowed:
            cause = f"can't copy: the store has not finished the copy after {now - began:.0f} s"
            raise FileAccessError(cause, "Try again later, or write to a new prefix.", path=bucket.url_of(target))
        if now >= next_start:
            next_start = now + policy.patience if starts else now
            try:
                bucket.change("copy", target, lambda store: obstore.copy_async(store, source, target), _COPYING)
                starts, next_start = starts + 1, time.monotonic() + policy.patience
                continue
            except FileAccessError as error:
                # EBUSY says that a copy to the target is still pending.
                if error.errno != errno.EBUSY:
                    raise
        if pause == policy.longest_pause:
            logs.tell(f"{bucket.url_of(target)}: Waiting for the store to finish copying.")
        retries.pause(pause)
        pause = min(2 * pause, policy.longest_pause)
