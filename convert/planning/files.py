"""The files of an output folder: side files, weights and their indexes, in the order in which they are written."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DestinationExistsError
from weightcast.formats.common.wording import counted, listed
from weightcast.formats.registry.record import Format
from weightcast.models import file_names
from weightcast.models.config import json_bytes
from weightcast.models.model import Model
from weightcast.places.base import Place
from weightcast.planning.weights import WeightsFile


class Copy(NamedTuple):
    """A file that is copied as it is."""

    place: Place
    size: int


Content = WeightsFile | Copy | bytes


def least_size(content: Content) -> int | None:
    return len(content) if isinstance(content, bytes) else content.size


def lay_out(weights: Sequence[Sequence[WeightsFile]], format: Format) -> dict[str, Content]:
    """`weights` has the files of each Model.

    In an object store files appear one by one, and the model must not load until it is whole. So the files that loaders
    look for come last.
    """
    side_files = {path: content for shards in weights for path, content in shards[0].model.files.items()}
    files = {path: _side_file(side_files[path]) for path in sorted(side_files)}
    for shards in reversed(weights):
        for path, content in _weights_and_index(shards, format):
            files.pop(path, None)
            files[path] = content
    if file_names.PIPELINE_ENTRY in files:
        files[file_names.PIPELINE_ENTRY] = files.pop(file_names.PIPELINE_ENTRY)
    return files


def _side_file(content: Place | bytes) -> Content:
    if isinstance(content, bytes):
        return content
    with closing(content.open()) as file:
        return Copy(content, file.size)


def _weights_and_index(shards: Sequence[WeightsFile], format: Format) -> Iterator[tuple[str, Content]]:
    model, suffix = shards[0].model, format.folder_suffix
    stem = file_names.output_stem(model.stem, format)
    named = dict(zip(file_names.shard_names(stem, suffix, len(shards)), shards, strict=True))
    yield from ((model.folder + name, shard) for name, shard in named.items())
    if len(shards) > 1:
        tensors = [(tensor, name) for name, shard in named.items() for tensor in shard.tensors]
        total_size = sum(tensor.nbytes for tensor, _ in tensors if tensor.tied_to is None)
        index = {
            "metadata": {**model.dropped_ties, "total_size": total_size},
            "weight_map": dict(sorted((tensor.name, name) for tensor, name in tensors)),
        }
        text = json_bytes(index)
        limits.INDEX_BYTES.enforce_on_output(len(text), limits.FEWER_TENSORS)
        yield model.folder + file_names.index_name(stem, suffix), text


class FolderGuard:
    """Lets --overwrite replace only files that this conversion writes, or would write with other options."""

    def __init__(self, files: Mapping[str, Content], models: Sequence[Model]) -> None:
        self._files = files
        self._stems = {model.folder: model.stem for model in models}

    def ensure_replaceable(self, existing: list[str]) -> None:
        if foreign := [path for path in existing if path not in self._files and not self._could_be_ours(path)]:
            raise DestinationExistsError(
                f"the destination holds {counted(len(foreign), 'file')} that this conversion would not write, "
                f"and --overwrite never deletes those: {listed(foreign, 5)}",
                "Move them away, or choose another folder.",
            )

    def holds_model(self, existing: list[str]) -> bool:
        return any(file_names.parse_entry(path) or path == file_names.PIPELINE_ENTRY for path in existing)

    def _could_be_ours(self, path: str) -> bool:
        folder, slash, file = path.rpartition("/")
        return folder + slash in self._stems and file_names.could_be_ours(file, self._stems[folder + slash])
