"""Kept files in object storage, from where the store copies them into place.

A store has no locks. A run deletes what lies under other keys as it begins, so of two runs at once with different keys
the earlier one is refused when it comes to publish. Runs with the same key write the same bytes.

A run that publishes first writes an object as its claim. It stops once the claim is another's. If it is killed, the
claim tells the next run that the copies with the key in their marks are the rest of its own work.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

from weightcast.common.stopping import side_by_side
from weightcast.formats.common.errors import DestinationExistsError, Error, FileAccessError
from weightcast.places.base import (
    KEPT_SUFFIX,
    PUBLISHING,
    RECORD_SUFFIX,
    KeptFolder,
    KeptSettings,
    Place,
    StagedFile,
    kept_name,
)
from weightcast.places.stores import prefixes
from weightcast.places.stores.bucket import Bucket, child_key
from weightcast.places.stores.prefixes import HiddenObject, Swap
from weightcast.places.stores.uploads import StagedObject
from weightcast.places.stores.writes import cleaning_up


class KeptHandle(NamedTuple):
    bucket: Bucket
    hidden_key: str
    key: str

    def stage_file(self, name: str, on_publish: Callable[[], None] | None = None, suffix: str = "") -> StagedFile:
        stored = child_key(self.hidden_key, kept_name(self.key, name) + suffix)
        return StagedObject(self.bucket, stored, overwrite=True, owner=self.key, on_publish=on_publish)


class KeptPrefix(KeptFolder):
    def __init__(
        self,
        place: Place,
        bucket: Bucket,
        key: str,
        settings: KeptSettings,
        *,
        label: str,
        ensure_replaceable: Callable[[list[str]], None],
    ) -> None:
        """`place` lists the files that this folder replaces, which lie under `key`. `label` begins its hidden name."""
        super().__init__(place.child(label + KEPT_SUFFIX), settings)
        self._place = place
        self._bucket = bucket
        self._key = key
        self._label = label
        self._inside = f"{label}{KEPT_SUFFIX}/"
        self._ensure_replaceable = ensure_replaceable
        self._handle = KeptHandle(bucket, child_key(key, label + KEPT_SUFFIX), settings.key)

    def check_destination(self, size: int) -> None:
        self._old_files()

    def _old_files(self) -> tuple[list[str], list[str]]:
        """The files at the destination, and those of them that are not ours. This raises unless they may go."""
        old = foreign = self._place.files()
        claim = self._mark_of(self._inside + PUBLISHING)
        if claim and claim.startswith(self._settings.key):
            foreign = sorted(set(old) - set(self._ours_among(old)))
        self._ensure_replaceable(foreign)
        if claim is not None and not (claim.startswith(self._settings.key) or self._settings.overwrite):
            raise DestinationExistsError(
                "another conversion is publishing here, or was killed while it did",
                "If none is running, pass --overwrite.",
                path=self._place.path,
            )
        return old, foreign

    def _ours_among(self, names: list[str]) -> list[str]:
        marks = side_by_side(self._mark_of, names)
        return [name for name, mark in zip(names, marks, strict=True) if mark and mark.startswith(self._settings.key)]

    def _mark_of(self, name: str) -> str | None:
        return self._bucket.mark_of(child_key(self._key, name))

    def begin(self) -> Self:
        return self

    def contents(self) -> dict[str, int]:
        return {name: each["size"] for name, each in self._bucket.list_below(self._handle.hidden_key).items()}

    def remove_unused(self) -> None:
        """While another run has the claim, its files may be the only whole model here, so they stay."""
        key = self._settings.key
        if others := [name for name in self.contents() if name != PUBLISHING and not name.startswith(key)]:
            claim = self._mark_of(self._inside + PUBLISHING)
            if claim is None or claim.startswith(key):
                self._bucket.delete([child_key(self._handle.hidden_key, name) for name in others])

    def handle(self) -> KeptHandle:
        return self._handle

    def stage_file(self, name: str) -> StagedFile:
        staged: StagedFile = self._handle.stage_file(name, lambda: self.take_up(name, staged.size))
        return staged

    def receive(self, name: str, size: int) -> None:
        found = self._bucket.describe(child_key(self._handle.hidden_key, kept_name(self._settings.key, name)))
        prefixes.ensure_arrived(name, size, found, self._place.path)
        self.take_up(name, size)

    def add_record(self, name: str, data: bytes) -> None:
        with self._handle.stage_file(name, suffix=RECORD_SUFFIX) as staged:
            staged.write(data)
            staged.publish()

    def ensure_whole(self) -> None:
        key, found = self._settings.key, self.contents()
        whole = {name for name, size in self._sizes.items() if found.get(kept_name(key, name)) == size}
        prefixes.ensure_among(self._sizes, whole, self._place.path)

    def publish(self) -> None:
        key = self._settings.key
        new = {name: HiddenObject(self._inside + kept_name(key, name), self._sizes[name]) for name in self._in_order()}
        swap = Swap(self._place, self._bucket, self._key, self._settings.guard, new, key)
        old, foreign = self._old_files()
        if foreign:
            swap.try_copying(self._inside)
        abandoned = prefixes.staged_folders(self._bucket, self._key, self._label)
        # Every attempt has a mark of its own, which begins with this.
        claim = f"{key}-{os.urandom(8).hex()}"
        try:
            self._claim(claim)
            # Until now, a run that began later could have deleted the files.
            self.ensure_whole()
            if foreign:
                swap.remove_entries(old)
            swap.copy_in(partial(self._is_due, claim, new, set(old) - set(foreign)))
            swap.remove_others(old)
        except BaseException as error:
            if not foreign:
                self._take_back(claim)
            elif isinstance(error, Error):
                error.remedy = f"The old folder may be partly replaced. {error.remedy}"
            else:
                error.add_note("The old folder may be partly replaced.")
            raise
        self.is_removed = prefixes.remove_folders(self._bucket, self._key, [self._inside.rstrip("/")])
        prefixes.remove_folders(self._bucket, self._key, abandoned)

    def _claim(self, claim: str) -> None:
        """Of two runs with different keys that find no claim, the store lets only one write its own."""
        name = self._inside + PUBLISHING
        overwrite = self._settings.overwrite or (self._mark_of(name) or "").startswith(self._settings.key)
        with StagedObject(self._bucket, child_key(self._key, name), overwrite=overwrite, owner=claim) as staged:
            staged.write(b"\n")
            staged.publish()

    def _holds(self, claim: str) -> bool:
        return (self._mark_of(self._inside + PUBLISHING) or "").startswith(claim)

    def _is_due(self, claim: str, new: dict[str, HiddenObject], copied: set[str], name: str) -> bool:
        """Whether this file has yet to be copied. `copied` are those that an earlier run has begun to copy."""
        if not self._holds(claim):
            raise FileAccessError(
                "another conversion has taken over publishing here", "Let that one finish.", path=self._place.path
            )
        if name not in copied:
            return True
        found, mark = self._bucket.head(child_key(self._key, name))
        return found["size"] != new[name].size or mark != self._mark_of(new[name].name)

    def _take_back(self, claim: str) -> None:
        """Empty the destination again, unless the model is whole or another run is making it so."""
        with cleaning_up() as note_progress:
            arrived = self._place.files()
            note_progress()
            if self._settings.last in arrived or not self._holds(claim):
                return
            note_progress()
            names = [*self._ours_among(arrived), self._inside + PUBLISHING]
            note_progress()
            self._bucket.delete([child_key(self._key, name) for name in names])

    def discard(self) -> None:
        """Everything stays for the next run."""
