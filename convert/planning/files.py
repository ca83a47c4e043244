"""The files of an output folder: side files, weights and their indexes, in the order in which they are written."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from json.encoder import encode_basestring
from typing import NamedTuple

from weightcast.common.globs import flags_for
from weightcast.formats.common import limits
from weightcast.formats.common.errors import DestinationExistsError, UnsupportedError
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.io.byte_source import ByteSource
from weightcast.formats.registry import formats
from weightcast.formats.registry.record import Format
from weightcast.models import file_names
from weightcast.models.config import json_bytes, with_weights_file
from weightcast.models.model import Model
from weightcast.places.base import PROJECTOR_PREFIX, Place
from weightcast.planning.destination import DEFAULT_SHARD_BYTES, Destination, OutputOptions
from weightcast.planning.weights import WeightsFile, plan_weights
from weightcast.transforms.base import PlanContext
from weightcast.transforms.runtime import Runtime, runtime_for

_ENTRIES_PER_PART = 512


class Copy(NamedTuple):
    """A file that is copied as it is."""

    place: Place
    size: int
    # Whoever writes the plan may open the file early, to fetch it ahead.
    opened: ByteSource | None = None


class ShardIndex:
    """The JSON that names each tensor's shard, as `json_bytes` would give it. It is too large to be held for long."""

    def __init__(self, shards: Mapping[str, WeightsFile], dropped_ties: Mapping[str, str]) -> None:
        self._shards = shards
        total_size = sum(each.nbytes for shard in shards.values() for each in shard.tensors if each.tied_to is None)
        self._frame = json_bytes({"metadata": {**dropped_ties, "total_size": total_size}, "weight_map": {}})
        self.size = sum(map(len, self.parts(order=list)))

    def parts(self, order: Callable[[Iterable[str]], list[str]] = sorted) -> Iterator[bytes]:
        files = {encode_basestring(file): shard for file, shard in self._shards.items()}
        homes = {tensor.name: file for file, shard in files.items() for tensor in shard.tensors}
        names, (before, _, after) = order(homes), self._frame.rpartition(b"{}")
        yield before
        for first in range(0, len(names), _ENTRIES_PER_PART):
            some = names[first : first + _ENTRIES_PER_PART]
            entries = ",".join([f"\n    {encode_basestring(name)}: {homes[name]}" for name in some])
            yield (b"," if first else b"{") + entries.encode(errors="backslashreplace")
        yield b"\n  }" + after


Content = WeightsFile | Copy | ShardIndex | bytes


def least_size(content: Content) -> int | None:
    return len(content) if isinstance(content, bytes) else content.size


def lay_out(
    models: Sequence[Model], destination: Destination, writing: OutputOptions, context: PlanContext
) -> tuple[dict[str, Content], "OutputGuard"]:
    """In an object store files appear one by one, and the model must not load until it is whole. So the files that
    loaders look for come last.
    """
    side_files: dict[str, Place | bytes] = {}
    written: dict[str, Content] = {}
    projectors = [model for model in models if model.is_projector]
    models = [model for model in models if not model.is_projector]
    namings = {model.folder: _Naming(model, destination.format, writing, context) for model in models}
    for model, naming in zip(models, namings.values(), strict=True):
        own = naming.files(plan_weights(model, destination, naming.shard_bytes(), context))
        if model.config is not None:
            model = model.with_config(with_weights_file(model.config, list(own)[-1].removeprefix(model.folder)))
        naming.ensure_no_rival(own)
        beside = [each for each in projectors if each.folder == model.folder]
        own = projector_files(beside, model.folder + naming.whole_name(), destination, context) | own
        side_files = {**model.files, **side_files}
        written = own | written
    paths = [path for path in sorted(side_files) if path not in written]
    contents = models[0].place.map(_side_file, [side_files[path] for path in paths])
    files = dict(zip(paths, contents, strict=True)) | written
    if file_names.PIPELINE_ENTRY in files:
        files[file_names.PIPELINE_ENTRY] = files.pop(file_names.PIPELINE_ENTRY)

    def could_be_ours(path: str) -> bool:
        folder, slash, file = path.rpartition("/")
        naming = namings.get(folder + slash)
        return path in files or path == file_names.SUMS_NAME or bool(naming and naming.could_be_ours(file))

    return files, OutputGuard(could_be_ours)


def _side_file(content: Place | bytes) -> Content:
    if isinstance(content, bytes):
        return content
    with closing(content.open()) as file:
        return Copy(content, file.size)


def projector_files(
    projectors: Sequence[Model], beside: str, destination: Destination, context: PlanContext
) -> dict[str, Content]:
    """The file for the vision part, if there is one, of the model at this path. It is never split."""
    folder, slash, name = beside.rpartition("/")
    files: dict[str, Content] = {}
    for projector in projectors:
        files[path := folder + slash + PROJECTOR_PREFIX + name] = plan_weights(projector, destination, None, context)[0]
        context.note(
            "vision-part", f"The vision part is in {quoted(path)}. Give it to llama.cpp with --mmproj.", file=path
        )
    return files


def numbered_parts(
    parts: Sequence[WeightsFile], stem: str, suffix: str, variant: str | None = None
) -> dict[str, Content]:
    """Files that need no index. A loader opens the first, which therefore comes last."""
    first, *others = zip(file_names.shard_names(stem, suffix, len(parts), variant), parts, strict=True)
    return dict([*others, first])


class _Naming:
    """The names of one Model's weights files, which are those that its runtime looks for."""

    def __init__(self, model: Model, format: Format, writing: OutputOptions, context: PlanContext) -> None:
        self._model = model
        self._format = format
        self._writing = writing
        self._variant = writing.save_variant
        self._context = context
        self._runtime = runtime_for(context).for_model(model, context)

    def shard_bytes(self) -> int | None:
        runtime, asked = self._runtime, self._writing.max_shard_size
        if self._variant and not runtime.loads_variants:
            text = f"{runtime.name} doesn't look for variants, so it won't find the weights under this name."
            self._context.warn("variant-not-loaded", text, runtime=runtime.name)
        max_bytes = asked or DEFAULT_SHARD_BYTES
        if runtime.loads_shards(self._model, self._format, is_asked_for=bool(asked)):
            return max_bytes
        if sum(tensor.nbytes for tensor in self._model.tensors.values()) > max_bytes:
            text = f"Wrote the weights as one file, since {runtime.name} can't load shards."
            self._context.note("not-sharded", text, runtime=runtime.name)
        return None

    def files(self, shards: Sequence[WeightsFile]) -> dict[str, Content]:
        """The file that a loader opens comes last."""
        model = self._model
        stem, suffix = self._runtime.weights_name(model, self._format, self._variant)
        if self._format.self_contained or len(shards) == 1:
            return numbered_parts(shards, model.folder + stem, suffix, self._variant)
        named = dict(zip(file_names.shard_names(stem, suffix, len(shards), self._variant), shards, strict=True))
        index = ShardIndex(named, model.dropped_ties)
        limits.INDEX_BYTES.enforce_on_output(index.size, limits.FEWER_TENSORS)
        files: dict[str, Content] = {**named, file_names.index_name(stem, suffix, self._variant): index}
        return {model.folder + name: content for name, content in files.items()}

    def whole_name(self) -> str:
        """The name that the weights would have as one file."""
        return file_names.shard_names(
            *self._runtime.weights_name(self._model, self._format, self._variant), 1, self._variant
        )[0]

    def could_be_ours(self, file: str) -> bool:
        """Whether a conversion to this variant, with other options, could have written weights under this name.

        People keep a self-contained file beside the weights that it was made from, so only its own format claims one.
        """
        file = file.removeprefix(PROJECTOR_PREFIX) if self._format.self_contained else file
        return any(
            file_names.is_named(file, *runtime.weights_name(self._model, each, self._variant), self._variant)
            for each in formats.writable()
            if each.folder_suffix and each.reader and (each == self._format or not each.self_contained)
            # Without its side files, the Model would get the plain names.
            for runtime in (self._runtime, Runtime())
        )

    def ensure_no_rival(self, own: Mapping[str, Content]) -> None:
        """Refuse a copied file that a loader would take in place of the converted weights, or mix with them."""
        rivals, rank = [], file_names.preference(self._format.folder_suffix)
        for path in self._model.files:
            entry = file_names.parse_entry(file := path.removeprefix(self._model.folder))
            if path in own or (entry and file_names.preference(entry.suffix) <= rank and self.could_be_ours(file)):
                rivals.append(path)
        if rivals:
            raise UnsupportedError(
                f"a loader could take a copy of {listed(rivals)} in place of the converted weights",
                f"Add {flags_for('--exclude-files', rivals)} to leave that out.",
            )


class OutputGuard(NamedTuple):
    """Lets --overwrite replace only files that this conversion writes, or would write with other options."""

    could_be_ours: Callable[[str], bool]

    def ensure_replaceable(self, existing: list[str]) -> None:
        if foreign := [path for path in existing if not self.could_be_ours(path)]:
            raise DestinationExistsError(
                f"the destination holds {counted(len(foreign), 'file')} that this conversion would not write, "
                f"and --overwrite never deletes those: {listed(foreign, 5)}",
                "Move them away, or choose another folder.",
            )

    def holds_model(self, existing: list[str]) -> bool:
        from weightcast.formats.gguf.splits import is_entry

        return any(
            file_names.parse_entry(path) or is_entry(path) or path in file_names.OTHER_ENTRIES for path in existing
        )
