"""`verify`: check a checkpoint's structure and every checksum that it stores or that lies beside it."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from weightcast.api.selected import open_selected
from weightcast.common.arguments import PathLike, Paths, SourceLike
from weightcast.common.globs import shell_pattern, shell_word
from weightcast.common.reports import Report, checked_and_unchecked_bytes, remark_fields
from weightcast.common.stopping import cancellable
from weightcast.engine.pipeline import Pipeline, Progress, load_remote_indexes
from weightcast.formats.common.errors import DamagedError, UnsupportedError, explaining_shortages, located
from weightcast.formats.common.remarks import Remark, note, warning
from weightcast.formats.common.wording import counted, listed, printable
from weightcast.formats.core.tensor import DENSE, Tensor
from weightcast.formats.core.writer import Consumer
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.gguf.splits import set_of
from weightcast.formats.streaming.cursor import pieces
from weightcast.formats.streaming.read_pass import ReadPass, Scratch
from weightcast.formats.streaming.storage import Storage
from weightcast.formats.streaming.view import View
from weightcast.models.config import CONFIG_NAME
from weightcast.models.file_names import SUMS_NAME, SUMS_SUFFIX, is_sums_file, parse_entry
from weightcast.models.open import SUMS_IGNORED, Source
from weightcast.models.side_file_rules import LeftOut, reason_to_leave_out
from weightcast.sums.checks import SumChecks
from weightcast.sums.lists import Listed, lacking, may_name, read_list
from weightcast.transforms.base import Remarks


@dataclass(frozen=True)
class VerificationReport(Report):
    """What `verify` checked."""

    path: str
    format: str
    tensor_count: int
    # Tensor data that matched a stored checksum.
    checked_bytes: int
    # Tensor data without a checksum.
    unchecked_bytes: int
    algorithms: tuple[str, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    # The files that matched a SHA-256 sum.
    sums_checked: tuple[str, ...] = ()
    remarks: tuple[Remark, ...] = ()


def verify(
    path: SourceLike,
    *,
    variant: str | None = None,
    base: Paths = None,
    ignore_sums: bool = False,
    threads: int | None = None,
    chunk_bytes: int | str | None = None,
    scratch_dir: PathLike | None = None,
    progress: Progress | None = None,
    cancel: threading.Event | None = None,
) -> VerificationReport:
    """Check the structure of a checkpoint or a model folder, and every checksum that it stores.

    This covers the whole source, also the parts that a conversion would leave out. The first fault raises DamagedError.
    Whole files are checked against SHA256SUMS, NAME.sha256 and the Hub's own sums, unless `ignore_sums` is set.
    A list of sums is itself a fault if it can't be read, names a file that is missing, or omits the weights.
    The report says how much of the data has no checksum. The keywords are as for `convert`.

    A folder's lists are every SHA256SUMS and *.sha256 in it, at any depth, and a file that SHA256SUMS omits gives a
    warning. They may be in the forms of sha256sum, BSD or OpenSSL. A remote file with both a sum and checksums of its
    own may be downloaded twice. With `ignore_sums`, the checksums inside a file are still checked.
    """
    pipeline = Pipeline.of(**locals())
    with (
        cancellable(cancel),
        _without_exclude(),
        open_selected(path, {"variant": variant, "base": base, "all": True}) as selected,
        located(path=selected.source.place.path),
    ):
        source, remarks, tensors = selected.source, selected.remarks, selected.tensors().values()
        if (partial := source.index.partial) and partial.lacks_files:
            raise DamagedError(f"this is {partial.what}", partial.remedy)
        load_remote_indexes(tensors)
        owners: dict[Storage, str] = {}
        for tensor in tensors:
            with located(tensor=tensor.name):
                for storage in tensor.values.find_storages():
                    owners.setdefault(storage, tensor.name)
        sums = None if ignore_sums else _all_sums(source, owners, remarks)
        everything = dict.fromkeys(source.index.other_storages, "") | owners
        checks = [_check(name, storage) for storage, name in everything.items() if _has_checks(storage)]
        lacks_base = remarks.has("delta-needs-base")
        # A delta has digests of the values that it gives.
        digested = [each for each in tensors if each.tied_to is None] if source.is_delta else []
        rebuilt = [each for each in digested if not each.values.refusal()]
        checks += rebuilt
        # The sums take what they can from the reads of the other checks.
        to_hash = sums.unhashed_bytes() if sums else 0
        pipeline.expect(sum(check.nbytes for check in checks) + to_hash)
        if sums:
            sums.follow(pipeline)
        pipeline.run(checks, Consumer())
        if sums:
            pipeline.advance(to_hash - sums.unhashed_bytes())
            sums.finish(pipeline, downloads=True, counts_progress=True)
        with closing(Scratch(pipeline.scratch_dir)) as scratch, explaining_shortages():
            for tensor in (each for each in tensors if each.layout != DENSE):
                with located(tensor=tensor.name):
                    tensor.values.validate(ReadPass(pipeline.chunk_bytes, pipeline.threads, scratch, cancel, True))
        _check_carried_files(source, lacks_base, pipeline)
        source.ensure_unchanged()
        checked, unchecked = checked_and_unchecked_bytes(owners, sums.covers if sums else None)
        if digested:
            checked = sum(each.nbytes for each in rebuilt)
            unchecked = sum(each.nbytes for each in digested) - checked
        summed = sums.paths(checked=True) if sums else ()
        stored = {storage.checksum for storage in (everything if source.is_delta else owners) if storage.checksum}
        algorithms = tuple(sorted(stored | {"sha256"} if summed else stored))
        notes = [*source.index.notes, *(sums.describe() if sums else ())]
        notes += [SUMS_IGNORED] * ignore_sums
        if lacks_base:
            text = "The delta's own bytes are sound, but without --base the values that it gives were not checked."
            notes.append(warning("delta-needs-base", text))
        elif opaque := [tensor.name for tensor in tensors if tensor.values.refusal()]:
            text = f"weightcast can't interpret {counted(len(opaque), 'tensor')}: {listed(opaque)}."
            notes.append(note("opaque-tensors", text, tensors=opaque))
        found = len(tensors), checked, unchecked, algorithms
        remarked = remark_fields((*notes, *(each for each in remarks.all() if each.level == "warning")))
        return VerificationReport(source.place.path, source.index.format, *found, sums_checked=summed, **remarked)


@contextmanager
def _without_exclude() -> Iterator[None]:
    """A remedy that names --exclude is of no use here, since this command has no such option."""
    try:
        yield
    except UnsupportedError as error:
        if "--exclude" in error.remedy and error.tensor is not None and error.path is not None:
            command = (
                f"weightcast inspect {shell_word(error.path)} --all --hash --exclude {shell_pattern(error.tensor)}"
            )
            error.remedy = f"To check the other tensors, run `{command}`."
        raise


def _has_checks(storage: Storage) -> bool:
    """An offset that is still to be found counts too, since finding it checks the header in front of the data."""
    return not storage.verified or storage.envelope is not None or callable(storage.offset)


def _check(name: str, storage: Storage) -> Tensor:
    """With no checksum to verify, an empty view still has the header checked, and reads nothing else."""
    if storage.verified and storage.envelope is None:
        return Tensor(name, DType.U8, (0,), (1,), View(storage, 0, 0))
    return Tensor.of_bytes(name, storage)


def _check_carried_files(source: Source, lacks_base: bool, pipeline: Pipeline) -> None:
    """A side file inside a delta is checked as it is read."""
    if source.is_delta and source.is_folder and not lacks_base:
        for name in source.list_files():
            with closing(source.folder.child(name).open()) as file:
                for start, length in pieces(file.size, pipeline.chunk_bytes):
                    file.read(start, length)
                    pipeline.advance(0)


def _all_sums(source: Source, storages: Iterable[Storage], said: Remarks) -> SumChecks | None:
    """The sums of the source, or of a delta and each of its bases."""
    checks = None
    for each in source.behind or [source]:
        if (sums_files := each.sums_files()) or each.place.records_sums:
            checks = checks or SumChecks()
            _find_sums(checks, each, sums_files, storages, said)
    return checks


def _find_sums(
    checks: SumChecks, source: Source, sums_files: list[str], storages: Iterable[Storage], said: Remarks
) -> None:
    """A folder answers for all that its lists name, and a file only for itself. `storages` are the tensors'."""
    files = set(source.list_files()) if source.is_folder else source.weight_files()
    lists: dict[str, Listed] = {}
    for name in sums_files:
        lists[name], remarks = read_list(source.folder, name, files, is_listing=source.is_folder)
        said.records += (replace(each, level="warning") for each in remarks)
        if lists[name].absent and source.is_folder:
            raise lacking(source.folder, name, lists[name].absent)
        checks.add_lines(source.folder, name, lists[name].present)
    # Other copies of the weights on the Hub are not the model that was named, and would have to be downloaded.
    stems, weights = {model.folder: model.stem for model in source.models}, source.weight_files()
    reasons = {name: None if name in weights else reason_to_leave_out(name, stems) for name in sorted(files)}
    checks.add_recorded(source.folder.child(name) for name, reason in reasons.items() if reason is None)
    covered = {line.name for each in lists.values() for line in each.present}
    unlisted = [name for name in reasons if name not in covered]
    holding = {checks.key(storage.source.path) for storage in storages}
    places = {name: source.folder.child(name) for name in unlisted}
    unchecked = [name for name, at in places.items() if checks.key(at.path) in holding and not at.recorded_sha256()]
    for name, found in lists.items():
        omitted = [each for each in unchecked if may_name(name, each, files)]
        if omitted and _is_meant_for_weights(source, name, found):
            raise DamagedError(
                f"this list has no sum for the weights in {listed(omitted, 5)}",
                "Download or copy the list again. If it never had their sums, add them, or pass --ignore-sums.",
                path=source.folder.child(name).path,
            )
    ordinary = [name for name in unlisted if reasons[name] not in (LeftOut.CLUTTER, LeftOut.HASHES)]
    names = [name for name in ordinary if not is_sums_file(name)] if source.is_folder else unchecked
    if names and SUMS_NAME in lists:
        path = printable(source.folder.child(SUMS_NAME).path)
        text = f"'{path}' has no sum for {counted(len(names), 'file')}: {listed(names, 5)}."
        said.records.append(warning("files-without-sums", text, files=names))


def _is_meant_for_weights(source: Source, list_name: str, found: Listed) -> bool:
    """A list may be just for a tokenizer, and a lone file may lie beside the SHA256SUMS of other downloads."""
    if source.is_folder and not list_name.endswith(SUMS_SUFFIX):
        return True
    subject = list_name.removesuffix(SUMS_SUFFIX)
    names = {*(line.name for line in found.present), *found.absent}
    # The parts of a split NAME.gguf keep their sums in NAME.gguf.sha256, and a whole NAME.gguf may lie beside them.
    if not names or any(set_of(name)[0] != subject for name in names):
        names.add(subject)
    is_loaded_from_folder = source.is_folder or parse_entry(source.place.split()[1]) is not None
    return not names.isdisjoint(source.weight_files()) or (CONFIG_NAME in names and is_loaded_from_folder)
