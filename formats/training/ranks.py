"""The refusals that all layouts share: a rank that is missing, doubled, or from another save."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from itertools import islice
from typing import TypeVar

from weightcast.formats.common.errors import DamagedError
from weightcast.formats.common.wording import listed, quoted

_MOST_NAMED = 5

MISSING_REMEDY = "Copy the files of every rank into this folder. A run on several machines may leave some on each."
FOREIGN_REMEDY = "Keep only the files of one save in the folder, one for each rank."

_Value = TypeVar("_Value", bound=Hashable)


def ensure_all_ranks(present: Collection[int], world: Sequence[int], file_of: Callable[[int], str | None]) -> None:
    """`file_of` gives the name that a rank's file should have, if that is known."""
    missing = list(islice((rank for rank in world if rank not in present), _MOST_NAMED))
    if not missing:
        return
    more = len(world) - sum(rank in world for rank in present) - len(missing)
    ranks = ", ".join(map(str, missing)) + (f" and {more:,} more" if more else "")
    subject = f"rank {ranks} of {len(world):,} is" if len(missing) == 1 else f"ranks {ranks} of {len(world):,} are"
    files = [file for file in map(file_of, missing) if file]
    raise DamagedError(f"{subject} missing{': ' if files else ''}{listed(files, _MOST_NAMED)}", MISSING_REMEDY)


def doubled(rank: int, first: str, second: str) -> DamagedError:
    return DamagedError(f"rank {rank} is doubled: both {quoted(first)} and {quoted(second)} hold it", FOREIGN_REMEDY)


def foreign(file: str, evidence: str) -> DamagedError:
    return DamagedError(f"{quoted(file)} is from another save: {evidence}", FOREIGN_REMEDY)


def agreed(by_file: Mapping[str, _Value], subject: str, show: Callable[[_Value], str] | None = quoted) -> _Value:
    """The value that all files must share. Otherwise the first file that differs from most of them is refused."""
    if len(values := set(by_file.values())) == 1:
        return values.pop()
    [(usual, _)] = Counter(by_file.values()).most_common(1)
    witness = next(file for file, value in by_file.items() if value == usual)
    for file, value in by_file.items():
        if value != usual and show:
            raise foreign(file, f"its {subject} is {show(value)}, but that of {quoted(witness)} is {show(usual)}")
        if value != usual:
            raise foreign(file, f"it differs from {quoted(witness)} in its {subject}")
    return usual
