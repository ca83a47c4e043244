"""Opens whatever the user names, be it a file, an index or a folder of components."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from weightcast.common.logs import INFO, log
from weightcast.common.options import PATHS, TEXT, flag, option
from weightcast.formats.common.errors import (
    DamagedError,
    MissingFileError,
    OptionError,
    UnknownFormatError,
    UnsupportedError,
    located,
)
from weightcast.formats.common.remarks import Remark, note
from weightcast.formats.common.wording import counted, printable
from weightcast.formats.core.reader import Index, merge_indexes
from weightcast.formats.core.roles import has_wrapped_layers
from weightcast.formats.core.tensor import Tensor, listed_as, renamed
from weightcast.formats.gguf import splits
from weightcast.formats.registry import formats, parsing
from weightcast.formats.streaming.values import Unreadable
from weightcast.models import file_names
from weightcast.models.config import CONFIG_NAME
from weightcast.models.discovery import Component, find_components, training_component
from weightcast.models.folder_files import FolderFiles
from weightcast.models.model import Model
from weightcast.places.base import PROJECTOR_PREFIX, Nowhere, Place

# The layout of what stands in for two tensors that have one name.
AMBIGUOUS = "ambiguous"
# The version of a file that was looked for, and is not there.
ABSENT = "absent"
SUMS_IGNORED = note("sums-ignored", "Because of --ignore-sums, no SHA-256 sums of whole files were looked for.")

GIVEN_PATH = "<tensors>"
GIVEN_FORMAT = "memory"
_DELTA_FORMAT = "ztensor-delta"

# This many remote parts are opened side by side. A name may claim far more parts than there are.
_MOST_OPENED_EARLY = 256


@dataclass(frozen=True, eq=False)
class OpeningOptions:
    """The options that say how to open a source."""

    variant: str | None = option(TEXT, "NAME", "Take this variant of a folder's weights, such as fp16.")
    base: tuple[str, ...] = option(PATHS, "PATH", "What a delta was made from: a checkpoint, and any deltas between.")


@dataclass(frozen=True, eq=False)
class SumsOption:
    """The options that say what a source is checked against."""

    ignore_sums: bool = flag("Don't check whole files against SHA-256 sums.", changes_output=False)


class Bases(NamedTuple):
    """What --base names, for any input of a command that turns out to be a delta."""

    paths: Sequence[str]
    # A base's tensors as a model folder with this config has them. llama.cpp and training lay them out otherwise.
    as_published: Callable[["Source", bytes | None], Sequence[Tensor]]


NO_BASES = Bases((), lambda base, config: ())


class Source:
    """The open files behind one path that the user gave. Opening it reads only their indexes."""

    # Whether a conversion with no tensors is what the user means.
    may_be_empty = False
    # For a delta that has been opened with its bases: its own file, and then the bases that it reads.
    behind: Sequence["Source"] = ()

    def __init__(self, place: Place, variant: str | None = None) -> None:
        self.place = place
        self.variant = variant
        self.is_folder = place.is_folder()
        self.folder = place if self.is_folder else place.split()[0]
        self._files = FolderFiles(self.folder)
        # The files of a split GGUF model.
        self._parts: list[str] = []
        with located(path=place.path), ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._components, notes = self._find_components(variant)
            # One Model for each component, with all of its tensors, and as yet with no config or side files.
            self.models = [self._open_model(component) for component in self._components]
            merged = merge_indexes([model.index for model in self.models])
            # All components together. There, each name begins with its component's folder.
            self.index = replace(merged, notes=[*notes, *merged.notes])
            on_failure.pop_all()
        self._log_opening()

    def _log_opening(self) -> None:
        index = self.index
        log(INFO, "Opened %s (%s), with %s.", self.place.path, index.format, counted(len(index.tensors), "tensor"))

    @property
    def is_model_folder(self) -> bool:
        """An index stands for its whole folder. Any other file stands only for itself."""
        return self.is_folder or bool(self.index.shards)

    @property
    def is_delta(self) -> bool:
        return self.index.format == _DELTA_FORMAT

    def list_files(self) -> list[str]:
        """Every file below the folder. It is listed only once."""
        return self._files.files

    @property
    def is_listed(self) -> bool:
        """Whether `list_files` costs nothing more. The folder of a lone file may be vast, or not ours to list."""
        return self._files.is_listed

    def sums_files(self) -> list[str]:
        """The files of the folder that may hold SHA-256 sums of this source."""
        if self.is_listed and self.is_model_folder:
            return list(filter(file_names.is_sums_file, self.list_files()))
        subjects = sorted(self.weight_files())
        if self._parts:
            subjects.append(splits.set_of(self._parts[0])[0])
        # A vision part has its sum in the list of its model.
        subjects += [name.removeprefix(PROJECTOR_PREFIX) for name in subjects if name.endswith(".gguf")]
        names = [file_names.SUMS_NAME, *(name + file_names.SUMS_SUFFIX for name in dict.fromkeys(subjects))]
        return self.folder.existing_files(names)

    def entry_of(self, model: Model) -> str:
        """The file that was opened for this Model's component, relative to that component's folder.

        It is empty for a component that a transform has made.
        """
        return next((part.entry for part in self._components if part.folder == model.folder), "")

    @property
    def is_training_checkpoint(self) -> bool:
        return any(part.joining for part in self._components)

    def training_state(self) -> set[str]:
        """What training saved along with the weights that were joined, such as the optimizer's own rank files."""
        return {file for part in self._components if part.joining for file in part.joining[1].training_state}

    def side_folder(self) -> str:
        """The subfolder, with its slash, whose files belong at the top of a model folder. Usually there is none."""
        return next((part.joining[1].side_folder for part in self._components if part.joining), "")

    def weight_files(self) -> set[str]:
        """The files that hold or index the tensors, relative to the folder."""
        pairs = zip(self._components, self.models, strict=True)
        files = {part.folder + file for part, model in pairs for file in (part.entry, *part.files, *model.index.shards)}
        return files.union(self._parts)

    def forget_tensors(self) -> None:
        """Free the descriptors of a source that is kept open only for its files."""
        self.index = replace(self.index, tensors=())
        self.models = [replace(model, tensors={}, index=replace(model.index, tensors=())) for model in self.models]

    def ensure_unchanged(self) -> None:
        for file in self._files.opened():
            file.ensure_unchanged()

    def close(self) -> None:
        self._files.close()

    def _find_components(self, variant: str | None) -> tuple[list[Component], list[Remark]]:
        if self.is_folder:
            return find_components(self._files, variant)
        if variant is not None:
            raise OptionError("--variant chooses among the weights of a folder, and this is not one")
        name = self.place.split()[1]
        if _is_rank_metadata(name) and name in self.list_files() and (whole := training_component(self._files)):
            return [whole], []
        entry = file_names.parse_entry(name)
        return [Component("", name, entry.stem if entry else "model")], []

    def _open_model(self, component: Component) -> Model:
        folder = component.folder
        index = self._parse(component)
        tensors = index.tensors
        if folder:
            index = _inside(folder, index)
            tensors = [renamed(tensor, tensor.name.removeprefix(folder)) for tensor in index.tensors]
        home = (folder or self.side_folder()).rstrip("/")
        place = self.folder.child(home) if home else self.folder
        may_be_adapter = component.joining or (self.is_folder and f"{folder}adapter_config.json" in self.list_files())
        stem = file_names.ADAPTER_STEM if may_be_adapter and _is_saved_adapter(index) else component.stem
        return Model(_by_name(tensors), index.metadata, index, place, folder, stem)

    def _parse(self, component: Component) -> Index:
        if component.joining:
            reader, claim = component.joining
            return reader.parse(self._files, claim)
        file = self._files.open(component.folder + component.entry, None if self.is_folder else self.place)
        try:
            index = parsing.parse(file)
        except DamagedError:
            if component.entry.endswith(".distcp"):
                raise UnsupportedError(
                    "this is one rank's data file of a distributed checkpoint, which needs its metadata",
                    f"Convert the folder '{printable(self.folder.path)}' to get the whole model.",
                ) from None
            raise
        if index.format == "gguf" and index.partial:
            index, self._parts = _with_other_parts(self._files, component.folder + component.entry, index)
        return index


def variant_in(place: Place, variant: str | None) -> str | None:
    """The source's variant, if this other checkpoint has that too."""
    if variant is None or not place.is_folder():
        return None
    return variant if any(f".{variant}." in file or f".{variant}-" in file for file in place.files()) else None


def _is_rank_metadata(name: str) -> bool:
    """Such a file stands for its whole distributed checkpoint, as `.metadata` does."""
    return name.startswith("__") and name.endswith(".metadata")


def _is_saved_adapter(index: Index) -> bool:
    """With FSDP, the Trainer saves only a PEFT model's adapter, under the names that peft loads."""
    names = [tensor.name for tensor in index.tensors]
    return not has_wrapped_layers(names) and any("base_model." in name and ".lora_A." in name for name in names)


def _inside(folder: str, index: Index) -> Index:
    return replace(
        index,
        tensors=[listed_as(tensor, folder + tensor.name) for tensor in index.tensors],
        other_values=[folder + name for name in index.other_values],
        default_key=None,
        partial=index.partial and index.partial._replace(tensors=frozenset()),
    )


def _by_name(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    """A name that two tensors share is refused only if it is selected, so the rest of the file stays usable."""
    by_name = {tensor.name: tensor for tensor in tensors}
    if len(by_name) < len(tensors):
        for name, count in Counter(tensor.name for tensor in tensors).items():
            if count > 1:
                by_name[name] = replace(by_name[name], values=Unreadable(name_collision()), layout=AMBIGUOUS)
    return by_name


def name_collision() -> UnsupportedError:
    return UnsupportedError(
        "two tensors collide on this name",
        "Leave both out with --exclude, or rename one and save the checkpoint again.",
    )


def source_versions(place: Place, uses_config: bool) -> dict[str, str]:
    """The versions of all that a conversion would read. An index stands for its shards and side files too."""
    versions = place.versions()
    folder, name = place.split()
    if not versions:
        raise MissingFileError("can't open: there is no such file or folder", "Check the path.", path=place.path)
    if "" in versions and (file_names.may_be_index(name) or _is_rank_metadata(name) or name == formats.DCP_INDEX):
        # A JSON file that turns out to be no index, such as modules.json, stands only for itself.
        with suppress(UnknownFormatError), closing(Source(place)) as source:
            side_files = {file for file in source.list_files() if not file_names.has_checkpoint_suffix(file)}
            files = side_files | source.weight_files()
            versions = {file: folder.child(file).versions().get("", "") for file in sorted(files)}
    elif "" in versions and uses_config:
        versions[CONFIG_NAME] = folder.child(CONFIG_NAME).versions().get("", "")
    if "" in versions and name.lower().endswith(".gguf"):
        versions |= {
            part: folder.child(part).versions().get("", "") for part in splits.part_names(name) if part != name
        }
    if "" in versions and name == "data.pkl":
        # An unzipped PyTorch checkpoint has its data in the folder beside this file.
        versions |= {f"data/{file}": version for file, version in folder.child("data").versions().items()}
    return {file: version for file, version in versions.items() if not file.endswith(file_names.STATE_SUFFIX)}


def version_digest(place: Place) -> str:
    """Text that changes whenever a file of this input does."""
    import hashlib

    return hashlib.sha256(json.dumps(source_versions(place, uses_config=True)).encode()).hexdigest()


class GivenSource(Source):
    """Tensors that a program has passed. `lenders` are the open sources that some of them are read from."""

    def __init__(self, index: Index, lenders: Sequence[Source] = ()) -> None:
        self._given = index
        self._lenders = lenders
        self.may_be_empty = not index.tensors
        super().__init__(Nowhere(GIVEN_PATH))

    def ensure_unchanged(self) -> None:
        for lender in self._lenders:
            lender.ensure_unchanged()

    def _log_opening(self) -> None:
        """No file has been opened."""

    def _parse(self, component: Component) -> Index:
        return self._given


def _with_other_parts(folder: FolderFiles, file: str, index: Index) -> tuple[Index, list[str]]:
    """The whole model of which this file is a part, and all of its files."""

    def parse(name: str) -> Index | None:
        try:
            part = folder.open(name)
        except MissingFileError:
            return None
        return parsing.parse(part, as_shard=True)

    early = splits.part_names(file)[:_MOST_OPENED_EARLY] if folder.place.is_remote and index.partial else []
    parts = dict(zip(early, folder.place.map(parse, early), strict=True))
    return splits.join(file, index, lambda name: parts[name] if name in parts else parse(name))
