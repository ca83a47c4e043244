"""Clears up after a run that was killed, or whose disk failed, while it wrote to a local destination.

Where the system cannot exchange two folders atomically, the old folder is renamed to a backup name, and then the new
one is renamed into its place. A run that dies between the two renames leaves only the backup. A run that dies after
them leaves the new folder and a backup that is no longer needed.

The parts of a split model, or a file and its sums, are replaced together, but no system moves several files in one
step. So the moves go through `.NAME.weightcast-replacing`, whose contents tell a later run how far they got:

    new/          the new files that have not been moved in yet
    old/          the old files that have been moved away
    order.json    the names of all new files, in the order in which they are moved in

The entry is the file that a loader opens. Until it has arrived, recovery undoes the moves, and from then on it finishes
them. The old files leave before any new one comes, so a mix of two models never loads, and no sums are ever false.

A first part is moved in last. An entry that is the whole model, NAME itself, comes first. It takes the place of an old
NAME in one step, so that the model is never missing. Only its vision part comes before it, and the old NAME then leaves
first, so that no model ever lies beside the vision part of another.

Whoever calls `replace` or `recover` must hold the destination's turn.
"""

import json
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress

from weightcast.formats.common.errors import DestinationExistsError, Error, access_error, accessing, destination_exists
from weightcast.formats.common.wording import listed
from weightcast.formats.io.local_file import sync, sync_folder
from weightcast.places.base import PROJECTOR_PREFIX
from weightcast.places.local import hidden_names
from weightcast.places.local.hidden_names import making_parents, nearest_folder
from weightcast.places.local.modes import keep_modes_inside


def backup_path(path: str) -> str:
    return hidden_names.path_beside(os.path.realpath(path), "previous")


def awaits_restoring(path: str) -> bool:
    """Whether `recover` would move a backup to this path."""
    return not os.path.exists(os.path.realpath(path)) and os.path.isdir(backup_path(path))


def recover(path: str) -> None:
    """Undo or finish an interrupted replacement, and free the room that abandoned output takes."""
    recover_folder(path)
    with accessing("restore", path):
        if _has_moves(path):
            # Taking the turn waits for a run that is still alive, and recovers after one that is not.
            with taking_turns(path):
                pass
    if os.path.lexists(hidden_names.path_beside(path, hidden_names.PUBLISHING)):
        with suppress(OSError), hidden_names.taking_turns(path):
            pass
    for folder, name in staging_sites(path):
        hidden_names.remove_abandoned(folder, name)


def staging_sites(path: str) -> set[tuple[str, str]]:
    """A file is staged beside a link that it replaces, and a folder beside the link's target."""
    paths = path.rstrip("/"), os.path.realpath(path)
    return {(os.path.realpath(nearest_folder(each)), os.path.basename(each)) for each in paths}


@contextmanager
def taking_turns(path: str) -> Iterator[list[str]]:
    """Let one run at a time publish several files for this destination. Give the folders that were made above it."""
    with making_parents(path) as made, hidden_names.taking_turns(path):
        Moves(path).recover()
        yield made


def names_after_recovery(path: str, present: Collection[str]) -> Collection[str]:
    """The files that would lie beside this destination after `recover`, given those that do now."""
    with accessing("restore", path):
        return Moves(path).after_recovery(present) if _has_moves(path) else present


def _has_moves(path: str) -> bool:
    return hidden_names.is_real_folder(hidden_names.path_beside(path, hidden_names.REPLACING))


def recover_folder(path: str) -> None:
    """Restore the backup if the new folder never arrived, or delete the backup if it did."""
    with accessing("restore", path):
        if awaits_restoring(path):
            # Another run may restore the backup, or publish its own folder, at the same moment.
            try:
                os.rename(backup_path(path), os.path.realpath(path))
            except OSError:
                if awaits_restoring(path):
                    raise
        elif os.path.isdir(path) and os.path.isdir(backup_path(path)):
            hidden_names.remove_at_once(backup_path(path), os.path.basename(os.path.realpath(path)))


class Moves:
    """The moves that publish the output for the destination `path`, whether they are to come or were interrupted."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._folder, self._name = os.path.dirname(path) or ".", os.path.basename(path)
        self._projector = PROJECTOR_PREFIX + self._name
        self._hidden = hidden_names.path_beside(path, hidden_names.REPLACING)
        self._new, self._old = os.path.join(self._hidden, "new"), os.path.join(self._hidden, "old")
        self._order_path = os.path.join(self._hidden, "order.json")

    def replace(self, old: list[str], names: Sequence[str], gather: Callable[[str], None], *, fsync: bool) -> None:
        """Put the files `names` in the place of `old`. `gather` makes the folder that it is given, with those files."""
        order = sorted(names, key=lambda name: (name != self._projector, name != self._name))
        is_in_place = self._name in old and order[0] == self._name
        os.mkdir(self._hidden, 0o700)
        try:
            os.mkdir(self._old)
            gather(self._new)
            keep_modes_inside(self._new, self._folder, old)
            self._write_order(order, fsync)
            for name in self._entry_first(old):
                if not (is_in_place and name == self._name):
                    _move(name, self._folder, self._old)
            for name in order:
                # Only runs that write several files take turns, so another may have taken the name.
                if name not in old and os.path.lexists(self._shown(name)):
                    raise destination_exists(self._shown(name))
                _move(name, self._new, self._folder)
            if fsync:
                sync_folder(self._folder)
        except BaseException as error:
            outcome = self._settle(is_in_place)
            if outcome and isinstance(error, OSError):
                failure = error if isinstance(error, Error) else access_error(error, "write", self._path)
                failure.remedy = f"{failure.remedy} {outcome}"
                raise failure from error.__cause__
            raise
        self._remove()

    def recover(self) -> None:
        """Finish or undo the moves of a run that was killed, or whose disk failed."""
        if hidden_names.is_real_folder(self._hidden):
            if self._has_entry_arrived():
                self._finish()
            else:
                self._ensure_undisturbed()
                self._undo()

    def after_recovery(self, present: Collection[str]) -> set[str]:
        """The names that the folder would have after `recover`, given those that it has now. This changes nothing."""
        if self._has_entry_arrived():
            return {*present, *self._still_to_finish()}
        self._ensure_undisturbed()
        return {*present} - {*self._arrived()} | {*_listing(self._old)}

    def _settle(self, is_in_place: bool) -> str:
        """Clear up after a failure. Return what the user must know if the destination is not as it was."""
        later = "The next conversion to this destination"
        with suppress(OSError):
            if not (is_in_place and self._has_entry_arrived()):
                self._undo()
                return ""
        with suppress(OSError):
            if not self._has_entry_arrived():
                return f"Any files that were moved away are safe in '{self._old}'. {later} puts them back."
            with suppress(OSError):
                self._finish()
            if self._still_to_finish():
                return f"The output was published whole, but without its sums. {later} adds them."
            return "The output was published whole."
        return f"Leave '{self._hidden}' as it is. {later} recovers the model from it."

    def _undo(self) -> None:
        for name in reversed(self._arrived()):
            with suppress(FileNotFoundError):
                _move(name, self._folder, self._new)
        for name in reversed(self._entry_first(_listing(self._old))):
            self._ensure_free([name])
            _move(name, self._old, self._folder)
        self._remove_once_durable()

    def _entry_first(self, names: list[str]) -> list[str]:
        """A first part sorts before the others."""
        return sorted(names, key=lambda name: (name == self._projector, name))

    def _finish(self) -> None:
        for name in self._still_to_finish():
            _move(name, self._new, self._folder)
        self._remove_once_durable()

    def _still_to_finish(self) -> list[str]:
        """Sums are of no use if somebody has since deleted their file, or written others."""
        if not os.path.lexists(self._shown(self._name)):
            return []
        return [name for name in _listing(self._new) if not os.path.lexists(self._shown(name))]

    def _ensure_undisturbed(self) -> None:
        """Undoing must not remove or replace a model that somebody has put there since."""
        arrived = self._arrived()
        waiting = _listing(self._new) if arrived else []
        self._ensure_free(sorted({*_listing(self._old), *waiting} - {*arrived}))

    def _ensure_free(self, names: list[str]) -> None:
        if taken := [name for name in names if os.path.lexists(self._shown(name))]:
            raise DestinationExistsError(
                f"an interrupted conversion left files in '{self._hidden}', and something else has written "
                f"{listed(taken)} since",
                "To keep what is here now, delete that folder. To get the earlier files back, move the new ones away.",
                path=self._path,
            )

    def _has_entry_arrived(self) -> bool:
        order = self._read_order()
        return bool(order) and (self._name if self._name in order else order[-1]) in self._arrived()

    def _arrived(self) -> list[str]:
        waiting = set(_listing(self._new))
        return [name for name in self._read_order() if name not in waiting]

    def _write_order(self, order: list[str], fsync: bool) -> None:
        with open(self._order_path, "x") as file:
            json.dump(order, file)
            file.flush()
            if fsync:
                sync(file.fileno())
                for folder in (self._new, self._hidden, self._folder):
                    sync_folder(folder)

    def _read_order(self) -> list[str]:
        """No file is moved before this list is whole, so one that is missing or cut short counts as empty."""
        with suppress(FileNotFoundError, ValueError, RecursionError), open(self._order_path, "rb") as file:
            order = json.load(file)
            beginnings = os.path.splitext(self._name)[0], self._projector
            # The folder may have come with a download, and must not reach any file but those of this destination.
            if isinstance(order, list) and all(_is_file_name(name) and name.startswith(beginnings) for name in order):
                return order
        return []

    def _remove_once_durable(self) -> None:
        sync_folder(self._folder)
        self._remove()

    def _remove(self) -> None:
        hidden_names.remove_at_once(self._hidden, self._name)

    def _shown(self, name: str) -> str:
        return os.path.join(os.path.dirname(self._path), name)


def _move(name: str, source: str, target: str) -> None:
    os.rename(os.path.join(source, name), os.path.join(target, name))


def _listing(folder: str) -> list[str]:
    return sorted(os.listdir(folder)) if hidden_names.is_real_folder(folder) else []


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and name not in ("", ".", "..") and not {"/", "\0"} & set(name)
