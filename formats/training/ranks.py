"""What all layouts share: one rank's file, and the refusals of a rank that is missing, doubled or from another save."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from itertools import islice
from typing import TypeVar

from weightcast.formats.common.errors import DamagedError, located
from weightcast.formats.common.wording import listed, quoted
from weightcast.formats.containers.zip import LOCAL_MAGIC
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.io.byte_source import ByteSource
from weightcast.formats.io.checksums import Checksum
from weightcast.formats.pytorch.rebuild import Rebuilder
from weightcast.formats.pytorch.zip_reader import LastPickle, Records, open_archive
from weightcast.formats.streaming.storage import Storage
from weightcast.formats.streaming.view import View


class SavedFile:
    """One file that torch.save wrote, as its object tree.

    Its pickle takes far more memory than its descriptors do, so keep only those.
    """

    def __init__(self, source: ByteSource, last_pickle: LastPickle | None = None) -> None:
        if not is_zip(source):
            raise DamagedError(
                "this rank's file is not in the zip format of torch.save",
                "Copy it again. Inspecting the file by itself shows what it is instead.",
            )
        [graph, *_], other_storages, big_endian = Records(open_archive(source), last_pickle).load_graphs()
        self.root = graph.pickle.root
        self.classes = graph.pickle.names
        # Everything in the file that has a checksum, for `verify`.
        self.storages = [*graph.storages.values(), *other_storages]
        self.rebuilder = Rebuilder(graph.storages, big_endian)

    def tensor(self, node: object, name: str = "") -> Tensor:
        with located(tensor=name or None):
            return self.rebuilder.tensor_or_array(node, name)


def is_zip(source: ByteSource) -> bool:
    return source.read(0, min(source.size, len(LOCAL_MAGIC))) == LOCAL_MAGIC


def fingerprint(tensor: Tensor) -> int | None:
    """The stored CRC of exactly this tensor's bytes, if there is one. It compares files without reading their data."""
    view = tensor.values
    if isinstance(view, View) and not view.axes and view.size == view.storage.size:
        return crc_of(view.storage)
    return None


def crc_of(storage: Storage) -> int | None:
    return next((check.expected for check in storage.checks if isinstance(check, Checksum)), None)


def differ(tensors: Iterable[Tensor]) -> bool:
    """Whether their checksums prove that these are not all copies of one tensor."""
    return len(set(map(fingerprint, tensors)) - {None}) > 1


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
    file, value = next(item for item in by_file.items() if item[1] != usual)
    if show:
        raise foreign(file, f"its {subject} is {show(value)}, but that of {quoted(witness)} is {show(usual)}")
    raise foreign(file, f"it differs from {quoted(witness)} in its {subject}")
