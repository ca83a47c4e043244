"""`create`: collect tensors one at a time, keeping none in memory, and then convert them like any other source.

Shards, ties and an index that comes first all need the whole list of tensors. So an array goes to a scratch file until
the writer is closed, unless the destination can take it at once. A reader's descriptor stays where it is, unless that
reader is closed first.
"""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, Self

from weightcast.api.reader_files import ReaderFiles, lenders_of
from weightcast.api.saving import PendingConversion
from weightcast.common.arguments import (
    CompressionName,
    DestinationLike,
    DTypeName,
    FormatName,
    OverflowPolicy,
    PathLike,
    Paths,
    Patterns,
    Rules,
    SchemeName,
    TiePolicy,
)
from weightcast.engine.consumers import Copying
from weightcast.engine.pipeline import Pipeline, Progress
from weightcast.execution.report import ConversionReport
from weightcast.execution.write_file import HeadStart
from weightcast.formats.common import limits
from weightcast.formats.common.errors import MissingTensorError, OptionError, located
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.algebra import saturating
from weightcast.formats.core.tensor import Tensor, listed_as, unreadable
from weightcast.formats.dtypes.dtype import CASTABLE, DType
from weightcast.formats.io.local_file import ScratchFile
from weightcast.formats.ops.cast import Losses, with_losses
from weightcast.formats.streaming.storage import Storage
from weightcast.formats.streaming.values import Values
from weightcast.formats.streaming.view import Whole
from weightcast.transforms.whole_model import WholeModel
from weightcast.transforms.wrappers import WarnOfWrappers

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_TYPE_OPTIONS = ("dtype", "cast", "dequantize", "quantize", "fit")
# With these, nothing can be written until there is a plan.
_PLANNED_OPTIONS = (*_TYPE_OPTIONS, "imatrix", "tune", "runtime", "files_from", "verify", "delta_from")


class CheckpointWriter:
    """A checkpoint that is being put together. It is published when this is closed. Threads may share one."""

    def __init__(self, destination: DestinationLike, keywords: Mapping[str, Any]) -> None:
        # The program chooses each tensor and its name, so nothing is said about which to take.
        self._saving = PendingConversion(destination, keywords, without=(WholeModel, WarnOfWrappers))
        empty_plan = self._saving.check()
        target, tuning = self._saving.options.destination, self._saving.options.tuning
        self.path: str = target.place.path
        self._report: ConversionReport | None = None
        self._judge = target.writer({}, target.compression)
        self._changes_types = any(keywords.get(name) for name in _TYPE_OPTIONS)
        scratch_dir = tuning.scratch_dir or target.place.scratch_dir()
        self._pipeline = Pipeline(replace(tuning, scratch_dir=scratch_dir), cancel=keywords.get("cancel"))
        self._resources = resources = ExitStack()
        # The scratch file is made when it is first asked for.
        self._spool = cache(lambda: resources.enter_context(closing(ScratchFile(scratch_dir))))
        self._head_start: HeadStart | None = None
        is_one_plain_file = empty_plan.guard is None and not any(keywords.get(name) for name in _PLANNED_OPTIONS)
        if is_one_plain_file and target.format.is_built_in and not target.writer.index_first:
            self._head_start = self._saving.head_start(is_summed=empty_plan.sums is not None)
            self._resources.callback(self._head_start.staged.discard)
        else:
            self._spool()
        # The file keeps the order of adding, so the first descriptor makes all later arrays wait as well.
        self._has_descriptors = False
        self._tensors: dict[str, Tensor] = {}
        # The readers of each tensor whose values are still in their files.
        self._lenders: dict[str, tuple[ReaderFiles, ...]] = {}
        self._saturates = keywords.get("on_overflow") == "saturate"
        self._lock = threading.RLock()
        self._state = "open"

    @property
    def report(self) -> ConversionReport:
        """What was written, with the notes and warnings, as `convert` reports it."""
        if self._report is None:
            raise OptionError("nothing has been written yet", "Ask after the `with` block, or after `close`.")
        return self._report

    def add_tensor(self, name: str, array: "ArrayLike | Tensor") -> None:
        """Add an array of any strides, which may be changed or dropped as soon as this returns.

        In its place may stand a descriptor of an open reader, or one that is made from such descriptors. Those values
        are streamed from the readers' files and checked on the way, and descriptors that are tied there stay tied.

        An array may have any byte order, and a type of ml_dtypes. GGUF's blocks are copied as they are. A name or type
        that the format can't hold is refused at once, and the writer stays usable. An overflow or a failed checksum
        shows at the latest in `close`.

        Until then an array waits uncompressed in a scratch file. A descriptor stays in its own file, unless its reader
        is closed first. Only a single zTensor file needs no scratch space: it takes arrays at once, until it is given a
        descriptor, and unless an option such as `dtype`, `quantize`, `files_from` or `verify` needs them all first. In
        an object store, such a file can't grow beyond 167 GB.
        """
        with self._lock, located(path=self.path, tensor=name):
            self._ensure_new(name)
            read_check = self._saving.read_check
            if isinstance(array, Tensor):
                lenders = lenders_of(array)
                for lender in lenders:
                    self._saving.ensure_not_overwritten(lender.source)
                values = saturating(array.values) if self._saturates and array.origins else array.values
                self._add(replace(array, name=name, values=values, tied_to=None, origins=()), lenders)
                if read_check:
                    read_check.add(file for lender in lenders for file in lender.files_read.add_tensor(array))
                self._has_descriptors = True
                if self._head_start and len(self._tensors) == 1:
                    # Nothing has been written, and a file that begins with its plan can reserve its room.
                    self._head_start.staged.discard()
                    self._head_start = None
                return
            from weightcast.formats.core.from_numpy import describe_array

            self._check(tensor := describe_array(name, array))
            if read_check:
                read_check.add_array(array)
            with self._or_discarding():
                if self._head_start and not self._has_descriptors:
                    self._tensors[name] = self._head_start.append(tensor, self._pipeline)
                else:
                    self._tensors[name] = self._spooled(tensor)

    def add_tie(self, name: str, tied_to: str) -> None:
        """Give a further name to the tensor that was added as `tied_to`."""
        with self._lock, located(path=self.path, tensor=name):
            self._ensure_new(name)
            if tied_to not in self._tensors:
                raise MissingTensorError(f"no tensor {quoted(tied_to)} has been added to tie it to", "Add that first.")
            self._add(listed_as(self._tensors[tied_to], name), self._lenders.get(tied_to, ()))

    def close(self) -> None:
        """Write the checkpoint, and publish it."""
        with self._lock, located(path=self.path):
            if self._state == "closed":
                return
            self._ensure_open()
            try:
                sources = [lender.source for lender in self._all_lenders()]
                self._report = self._saving.run(list(self._tensors.values()), sources, self._head_start)
                self._state = "closed"
            finally:
                self.discard()

    def discard(self) -> None:
        """Give up, and leave the destination as it was."""
        with self._lock:
            self._state = "discarded" if self._state == "open" else self._state
            for lender in self._all_lenders():
                lender.release(self._take_from)
            self._tensors, self._lenders = {}, {}
            self._resources.close()

    def _add(self, tensor: Tensor, lenders: tuple[ReaderFiles, ...]) -> None:
        self._check(tensor)
        self._tensors[tensor.name] = tensor
        self._lenders[tensor.name] = lenders
        for lender in lenders:
            lender.borrowers.add(self._take_from)

    def _all_lenders(self) -> list[ReaderFiles]:
        return list(dict.fromkeys(lender for lenders in self._lenders.values() for lender in lenders))

    def _check(self, tensor: Tensor) -> None:
        """Refuse at once what the format can't hold, so that the program can go on without that tensor."""
        if refusal := unreadable(tensor):
            raise refusal
        # Only the plan can tell which type such a tensor will have.
        if self._changes_types and (tensor.block_type or tensor.dtype in CASTABLE):
            stand_in = next((dtype for dtype in CASTABLE if dtype in self._judge.dtypes), DType.F32)
            tensor = replace(tensor, dtype=stand_in, block_type=None)
        self._judge.check(tensor)

    def _spooled(self, tensor: Tensor) -> Tensor:
        """Append an array to the scratch file, and describe it there."""
        from weightcast.formats.core.from_numpy import ArrayValues

        [values] = self._locations([tensor])
        if isinstance(tensor.values, ArrayValues) and (data := tensor.values.in_memory()) is not None:
            self._spool().write(data)
        else:
            self._pipeline.run([tensor], Copying(self._spool()))
        return replace(tensor, values=values)

    def _take_from(self, lender: ReaderFiles) -> None:
        """Copy what is still needed of a reader that is about to be closed."""
        with self._lock, located(path=lender.source.place.path):
            tensors = [self._tensors[name] for name, each in self._lenders.items() if lender in each]
            if not tensors:
                return
            distinct = {tensor.values: tensor for tensor in tensors}
            with self._or_discarding():
                copies = dict(zip(distinct, self._locations(distinct.values()), strict=True))
                findings = self._pipeline.run(distinct.values(), Copying(self._spool()))
                read = {each for tensor in tensors for each in self._lenders[tensor.name]}
                for each in read:
                    each.source.ensure_unchanged()
            for tensor in tensors:
                copy, losses = copies[tensor.values], findings.get(distinct[tensor.values].name, Losses)
                self._tensors[tensor.name] = replace(tensor, values=with_losses(copy, losses) if losses else copy)
                del self._lenders[tensor.name]
            for each in read.difference(self._all_lenders()):
                each.release(self._take_from)

    def _locations(self, tensors: Iterable[Tensor]) -> Iterator[Values]:
        """Where these tensors will lie, if they are the next to be appended to the scratch file."""
        offset = self._spool().size
        for tensor in tensors:
            yield Whole(Storage(self._spool(), offset, tensor.nbytes))
            offset += tensor.nbytes

    @contextmanager
    def _or_discarding(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.discard()
            raise

    def _ensure_open(self) -> None:
        if self._state != "open":
            raise OptionError(f"the writer has been {self._state}", "Call weightcast.create again.")

    def _ensure_new(self, name: object) -> None:
        self._ensure_open()
        if not isinstance(name, str):
            raise OptionError("a tensor's name must be text")
        if name in self._tensors:
            raise OptionError("a tensor of this name has been added already")
        limits.TENSORS.enforce(len(self._tensors) + 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is None:
            self.close()
        else:
            self.discard()


def create(
    path: DestinationLike,
    *,
    allow_partial: bool = False,
    dtype: DTypeName | None = None,
    keep: Patterns = None,
    cast: Rules = None,
    on_overflow: OverflowPolicy = "error",
    dequantize: bool = False,
    quantize: SchemeName | None = None,
    group_size: int | None = None,
    imatrix: PathLike | None = None,
    tune: bool = False,
    fit: int | str | None = None,
    runtime: str | None = None,
    to: FormatName | None = None,
    compress: CompressionName | None = None,
    level: int | None = None,
    delta_from: PathLike | None = None,
    base: Paths = None,
    tied: TiePolicy = "copy",
    max_shard_size: int | str | None = None,
    save_variant: str | None = None,
    files_from: PathLike | None = None,
    exclude_files: Patterns = None,
    include_files: Patterns = None,
    text_only: bool = False,
    metadata: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    verify: bool = False,
    checksums: bool = False,
    ignore_sums: bool = False,
    strict: bool = False,
    allow: Patterns = None,
    fsync: bool = True,
    threads: int | None = None,
    chunk_bytes: int | str | None = None,
    scratch_dir: PathLike | None = None,
    progress: Progress | None = None,
    cancel: threading.Event | None = None,
) -> CheckpointWriter:
    """Start a checkpoint, to which tensors are then added one at a time with `add_tensor`.

    `path` and the keywords are as for `convert`, so this writes a file, a model folder or a file object. One thing
    differs: with `to`, a name that has no suffix is a file, unless it ends with a slash or an option needs a folder.
    The checkpoint appears when the writer is closed, or when its `with` block ends without an error.

    With `checksums`, the files that this program has read tensors from are first checked against the SHA-256 sums that
    they have, unless `ignore_sums` is set. That reads or downloads each once more, also if its reader is closed, so it
    can't show damage to the first download alone. A mismatch raises DamagedError, and a file that has changed or gone
    gives a warning or a note. Data from another process, a file object or another library is not checked.

    Read the `warnings` of the writer's `report` once it is closed, or pass `strict`.
    """
    return CheckpointWriter(path, locals())
