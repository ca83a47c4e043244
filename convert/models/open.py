"""Opens whatever the user names, be it a file, an index or a folder of components, as one Index."""

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property

from weightcast.formats.common.errors import MissingFileError, OptionError, located
from weightcast.formats.core.reader import Index
from weightcast.formats.core.tensor import listed_as
from weightcast.formats.io.byte_source import ByteSource
from weightcast.formats.registry import formats
from weightcast.models import file_names
from weightcast.models.config import CONFIG_NAME
from weightcast.models.discovery import Component, find_components
from weightcast.places.base import Place


class Source:
    def __init__(self, place: Place, variant: str | None = None) -> None:
        self.place = place
        self.is_folder = place.is_folder()
        self._byte_sources: list[ByteSource] = []
        notes: list[str] = []
        with located(path=place.path), ExitStack() as on_failure:
            on_failure.callback(self.close)
            if self.is_folder:
                self.folder = place
                self.components, notes = find_components(self.files, variant)
            elif variant is not None:
                raise OptionError("--variant chooses among the weights of a folder, and this is not one")
            else:
                self.folder, name = place.split()
                entry = file_names.parse_entry(name)
                self.components = [Component("", name, entry.stem if entry else "model")]
            self.indexes = [self._parse(component) for component in self.components]
            merged = _merge(self.components, self.indexes)
            self.index = replace(merged, notes=[*notes, *merged.notes])
            on_failure.pop_all()

    @property
    def is_model_folder(self) -> bool:
        """An index stands for its folder; any other file only for itself."""
        return self.is_folder or bool(self.index.shards)

    @cached_property
    def files(self) -> list[str]:
        return self.folder.files()

    def weight_files(self) -> set[str]:
        """Relative to the folder."""
        pairs = zip(self.components, self.indexes, strict=True)
        return {component.folder + file for component, index in pairs for file in (component.entry, *index.shards)}

    def ensure_unchanged(self) -> None:
        for source in self._byte_sources:
            source.ensure_unchanged()

    def close(self) -> None:
        for source in self._byte_sources:
            source.close()

    def _parse(self, component: Component) -> Index:
        place = self.folder.child(component.folder + component.entry) if self.is_folder else self.place
        self._byte_sources.append(place.open())
        return formats.parse(self._byte_sources[-1])


def source_versions(place: Place, uses_config: bool) -> dict[str, str]:
    """The versions of all that a conversion would read. An index stands for its shards and side files too."""
    versions = place.versions()
    folder, name = place.split()
    if not versions:
        raise MissingFileError("can't open: there is no such file or folder", "Check the path.", path=place.path)
    if "" in versions and (name.endswith(".json") or name == file_names.DISTRIBUTED_ENTRY):
        with closing(Source(place)) as source:
            files = {
                file for file in source.files if not file_names.has_checkpoint_suffix(file)
            } | source.weight_files()
        versions = {file: folder.child(file).versions().get("", "") for file in sorted(files)}
    elif "" in versions and uses_config:
        versions[CONFIG_NAME] = folder.child(CONFIG_NAME).versions().get("", "")
    return {file: version for file, version in versions.items() if not file.endswith(file_names.STATE_SUFFIX)}


def _merge(components: list[Component], indexes: list[Index]) -> Index:
    if len(components) == 1 and not components[0].folder:
        return indexes[0]
    pairs = list(zip(components, indexes, strict=True))
    return Index(
        "+".join(sorted({index.format for index in indexes})),
        [listed_as(tensor, part.folder + tensor.name) for part, index in pairs for tensor in index.tensors],
        {key: value for index in reversed(indexes) for key, value in index.metadata.items()},
        other_storages=[storage for index in indexes for storage in index.other_storages],
        other_values=[part.folder + name for part, index in pairs for name in index.other_values],
        classes=sorted({name for index in indexes for name in index.classes}),
        notes=[note for index in indexes for note in index.notes],
    )
