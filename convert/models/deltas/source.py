"""A delta and its bases, opened as one source."""

from collections.abc import Hashable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from weightcast.common.globs import flags_for
from weightcast.formats.common.errors import DamagedError, Error, UnsupportedError, is_circumstantial, located
from weightcast.formats.common.remarks import Remark, note
from weightcast.formats.common.wording import byte_size, counted, listed, printable, quoted
from weightcast.formats.core.tensor import Tensor, renamed
from weightcast.formats.streaming.storage import Storage
from weightcast.formats.streaming.values import peek
from weightcast.formats.streaming.view import Whole
from weightcast.formats.ztensor.delta import FRAME_BYTES, Rebuilt, bound
from weightcast.models import file_names
from weightcast.models.config import CONFIG_NAME
from weightcast.models.deltas.carried import (
    FOLDER_KEY,
    CarriedComponent,
    CarriedFiles,
    CarriedPlace,
    read_record,
)
from weightcast.models.deltas.chain import NAME_THE_BASE, Chain, Delta, Search
from weightcast.models.discovery import Component
from weightcast.models.folder_files import FolderFiles
from weightcast.models.model import Model
from weightcast.models.open import Bases, Source, variant_in
from weightcast.models.side_file_rules import component_of
from weightcast.places import place_at
from weightcast.places.base import Place


def open_delta(file: Source, bases: Bases, *, needs_values: bool) -> Source:
    """`file` is the delta as it lies. It is closed along with the result, as are the bases that are needed."""
    opened, others, faults, descriptions = [file], [], [], dict[Hashable, Tensor]()
    with ExitStack() as resources, located(path=file.place.path):
        resources.callback(_close_all, opened)
        if len(file.models) > 1:
            raise UnsupportedError(
                "the folder's components are deltas", "Convert each one's own file, with its --base."
            )
        variant, last = read_record(file.index.metadata).variant, Delta(file, descriptions)
        for place in (each for path in dict.fromkeys(bases.paths) for each in _checkpoints_at(place_at(path))):
            try:
                opened.append(Source(place, variant_in(place, variant)))
            except Error as error:
                if is_circumstantial(error):
                    raise
                # A pattern of the shell may bring along a list of sums, or a delta that is still being copied.
                faults.append(error)
                continue
            if opened[-1].is_delta:
                others.append(Delta(opened[-1], descriptions))
                opened[-1].forget_tensors()
        wholes = [source for source in opened if not source.is_delta]
        try:
            chain = Chain([last], None, {})
            if bases.paths or needs_values:
                as_source = partial(DeltaSource, wholes=wholes, others=others)
                chain = Search([last, *others], bases).chain_to(last, wholes, as_source)
        except Error as error:
            telling = [each for each in faults if not file_names.is_sums_file(each.path or "")]
            raise (telling[0] if telling else error) from None
        source = DeltaSource(chain, wholes, others)
        needed = set(source.behind)
        opened[:] = [each for each in opened if each not in needed]
        return source


def _close_all(sources: Sequence[Source]) -> None:
    for source in sources:
        source.close()


def _checkpoints_at(place: Place) -> list[Place]:
    """A folder of zTensor files with no model of its own stands for all of them."""
    files = place.files() if place.is_folder() else []
    deltas = [file for file in files if file.endswith(".zt") and "/" not in file and not file.startswith(".")]
    is_model = CONFIG_NAME in files or any(map(file_names.parse_entry, files))
    return [place] if is_model or not deltas else list(map(place.child, deltas))


class DeltaSource(Source):
    """The whole checkpoint that a chain gives. If that was a model folder, so is this."""

    def __init__(self, chain: Chain, wholes: Sequence[Source], others: Sequence[Delta]) -> None:
        """The side files that the chain takes from its base may also lie in any of `wholes` or `others`."""
        self._chain = chain
        file, base = chain.deltas[-1].source, chain.base
        self.behind = [*(delta.source for delta in reversed(chain.deltas)), *((base, *base.behind) if base else ())]
        # The shortest chain may skip the step that changed a side file, if another step has the same weights.
        self._holders = _holders_of_files(chain.deltas[-1], [*chain.deltas, *others])
        self.behind = list(dict.fromkeys((*self.behind, *(delta.source for delta in self._holders.values()))))
        self._lenders = [each for each in dict.fromkeys((base, *wholes)) if each]
        self.place, self.variant, self._parts = file.place, None, []
        record = read_record(file.index.metadata)
        metadata = {key: value for key, value in file.index.metadata.items() if key != FOLDER_KEY}
        metadata |= record.gguf_keys(self.place.path) or {}
        notes = [*file.index.notes, _describe(chain)]
        values = chain.values()
        # A delta that serves only as a base has forgotten its own descriptors.
        own = file.index.tensors or chain.deltas[-1].described
        tensors = [replace(each, values=values[each.name], tied_to=None) for each in own if each.name in values]
        self.index = replace(file.index, tensors=tensors, metadata=metadata, notes=notes)
        self._carried = CarriedFiles(file.place, list(chain.deltas[-1].files), self._file_values)
        # For each side file that a base's folder has to give, the file that has proved right.
        self._lent: dict[str, Place] = {}
        parts = record.components
        self.is_folder = bool(parts) or file.is_folder
        self.folder = CarriedPlace(self._carried) if parts else file.folder
        self._files = FolderFiles(self.folder, list(self._carried.paths) if parts else None)
        self._weight_files = set() if parts else file.weight_files()
        parts = parts or [CarriedComponent("", file.models[0].stem, file.entry_of(file.models[0]), None)]
        self._components = [Component(each.folder, each.entry, each.stem) for each in parts]
        self.models = self._models(parts, "gguf" if record.gguf else self.index.format)

    def _models(self, parts: Sequence[CarriedComponent], format: str) -> list[Model]:
        tensors: dict[str, list[Tensor]] = {part.folder: [] for part in parts}
        for tensor in self.index.tensors:
            if (folder := component_of(tensor.name, tensors)) not in tensors:
                raise DamagedError("it belongs to none of the delta's components", tensor=tensor.name)
            tensors[folder].append(tensor)
        models = []
        for folder, stem, _, metadata in parts:
            index = replace(
                self.index, format=format, tensors=tensors[folder], metadata=metadata or self.index.metadata
            )
            own = (renamed(tensor, tensor.name.removeprefix(folder)) for tensor in index.tensors)
            place = self.folder.child(folder.rstrip("/")) if folder else self.folder
            models.append(Model({each.name: each for each in own}, index.metadata, index, place, folder, stem))
        return models

    def weight_files(self) -> set[str]:
        return self._weight_files

    def sums_files(self) -> list[str]:
        """The files behind it answer for their own sums."""
        return []

    def ensure_unchanged(self) -> None:
        if self._carried.fault:
            raise self._carried.fault
        for source in self.behind:
            source.ensure_unchanged()

    def close(self) -> None:
        _close_all(self.behind)

    def _file_values(self, path: str, resources: ExitStack) -> Rebuilt:
        """A side file comes from the latest delta that holds it whole, or else from a base's folder."""
        links: list[Rebuilt] = []
        for delta in [self._holders[path]] if path in self._holders else reversed(self._chain.deltas):
            values = delta.files.get(path)
            if values is None or (links and values.links[0].digest != links[-1].links[0].base_digest):
                break
            links.append(values)
        values = links.pop()
        while links:
            values = bound(links.pop(), values, self.place.path)
        if values.refusal() is None:
            return values
        if path not in self._lent:
            places = (lender.folder.child(lender.side_folder() + path) for lender in self._lenders)
            others = [place for place in places if place.is_file()]
            if not (right := next((place for place in others if _is_base_of(values, place)), None)):
                raise self._lacking(path, others)
            self._lent[path] = right
        return _on_file(values, self._lent[path], resources)

    def _lacking(self, path: str, others: Sequence[Place]) -> Error:
        fault = f"'{printable(others[0].path)}' is not that file" if others else "no base has that file"
        return DamagedError(
            f"it takes {quoted(path)} from the folder that it was made from, and {fault}",
            "Name that folder with --base too, or put the file back as it was. "
            f"To do without it, add {flags_for('--exclude-files', [path])}.",
            path=self.place.path,
        )


def _on_file(values: Rebuilt, place: Place, resources: ExitStack) -> Rebuilt:
    file = resources.enter_context(closing(place.open()))
    return bound(values, Whole(Storage(file, 0, file.size)), place.path)


def _is_base_of(values: Rebuilt, place: Place) -> bool:
    with ExitStack() as resources:
        try:
            for _ in peek(_on_file(values, place, resources), FRAME_BYTES):
                pass
        except DamagedError as error:
            if error.path != place.path:
                raise
            return False
    return True


def _holders_of_files(last: Delta, deltas: Sequence[Delta]) -> dict[str, Delta]:
    """For each side file of `last`, the first of the deltas that has it whole, if any has."""
    wanted = {(path, values.links[0].digest) for path, values in last.files.items()}
    return {
        path: delta
        for delta in reversed(deltas)
        for path, values in delta.files.items()
        if values.links[0].base_digest is None and (path, values.links[0].digest) in wanted
    }


def _describe(chain: Chain) -> Remark:
    first = chain.deltas[0]
    if chain.base or not first.based():
        paths = [*([chain.base.place.path] if chain.base else ()), *(delta.path for delta in chain.deltas[:-1])]
        text = (
            f"This is a delta. Its bases are {listed(paths)}." if paths else "This delta is whole, and needs no base."
        )
        return note("delta-rebuilt", text, bases=paths)
    needed = [entry for entry in first.based() if entry.described.tied_to is None]
    largest = max(needed, key=lambda entry: entry.described.nbytes).link
    return note(
        "delta-needs-base",
        f"This is a delta. It needs {counted(len(needed), 'tensor')} "
        f"({byte_size(sum(entry.described.nbytes for entry in needed))}) of another checkpoint, such as "
        f"{quoted(largest.base_name)} with the digest {largest.base_digest:016x}. {NAME_THE_BASE}",
        tensors=[entry.link.base_name for entry in needed],
    )
