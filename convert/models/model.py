"""The Model, which is what transforms take and return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from weightcast.formats.core.reader import Index
from weightcast.formats.core.tensor import Marks, Tensor, with_marks
from weightcast.models.config import CONFIG_NAME, Config, json_bytes
from weightcast.places.base import InMemory, Place

ModelKey = tuple[str, bool]


class RuntimeLayout(NamedTuple):
    runtime: str
    # What that runtime calls this kind of model.
    name: str


@dataclass(frozen=True, eq=False)
class Model:
    """One set of weights with its config and side files. A diffusion pipeline has one Model for each component.

    It holds descriptors and no tensor data. A transform returns a changed copy, made with `dataclasses.replace`.
    """

    # By the names that they will be written under. `origin_of` gives the name that the user's patterns see.
    tensors: Mapping[str, Tensor]
    metadata: Mapping[str, Any]
    # What the Reader found, before any transform.
    index: Index
    # The folder that holds the weights in the source.
    place: Place
    # Where that folder lies within the source and the destination: empty for the top, or else ending with a slash.
    folder: str = ""
    # What the names of its weights files begin with.
    stem: str = "model"
    config: Config | None = None
    # The side files to write, by their paths from the top of the destination. A Place is copied as it is.
    files: Mapping[str, Place | bytes] = field(default_factory=dict)
    # The tensors that patterns left out. They still tell what kind of checkpoint this is.
    unselected: Mapping[str, Tensor] = field(default_factory=dict)
    # Set once the tensors have the names and shapes of a runtime that lays models out in its own way.
    layout: RuntimeLayout | None = None
    # The folder that --files-from names, and its listing.
    files_from: Place | None = None
    files_there: Sequence[str] = ()
    # Whether this is the vision part of the other Model in its folder, for a runtime that wants it in a file apart.
    is_projector: bool = False

    @property
    def key(self) -> ModelKey:
        """Tells it from the other Models of a conversion."""
        return self.folder, self.is_projector

    @cached_property
    def has_pinned(self) -> bool:
        """Whether the checkpoint is quantized. Leaving out the quantized tensors doesn't hide that."""
        return any(tensor.marks.pinned for tensor in (*self.tensors.values(), *self.unselected.values()))

    @cached_property
    def dropped_ties(self) -> dict[str, str]:
        """The tied tensors that are reported but not written, each with the name that stands for it."""
        return {name: tensor.owner for name, tensor in self.tensors.items() if tensor.marks.is_dropped}

    def with_marks(self, mark: str, values: Mapping[str, object]) -> "Model":
        """Set one field of `Marks` on each tensor that `values` names."""

        # Tensors that are marked alike share their marks.
        @cache
        def set_in(marks: Marks, value: Any) -> Marks:
            return marks._replace(**{mark: value})

        def changed(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {
                name: with_marks(each, set_in(each.marks, values[name])) if name in values else each
                for name, each in tensors.items()
            }

        return replace(self, tensors=changed(self.tensors), unselected=changed(self.unselected)) if values else self

    def readable_files(self) -> dict[str, Place]:
        """The side files, by their paths within this Model's folder."""
        return {
            path.removeprefix(self.folder): InMemory(path, content) if isinstance(content, bytes) else content
            for path, content in self.files.items()
        }

    def with_config(self, config: Config) -> "Model":
        """Use this config from now on. If it is no different, config.json keeps its bytes."""
        if config == self.config:
            return self
        # The user has left the file out.
        if self.config is not None and self.folder + CONFIG_NAME not in self.files:
            return replace(self, config=config)
        return replace(self, config=config, files={**self.files, self.folder + CONFIG_NAME: json_bytes(config)})
