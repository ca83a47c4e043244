"""The files of an output folder: shards, indexes, updated configs and copies of everything else that belongs."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field

from weightcast.formats.common.errors import DestinationExistsError, UnsupportedError
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.dtypes.dtype import CASTABLE, DType
from weightcast.models import file_names
from weightcast.models.config import CONFIG_NAME, Config, json_bytes
from weightcast.models.discovery import Component
from weightcast.models.open import Source
from weightcast.places.base import Place
from weightcast.planning.options import Recipe
from weightcast.planning.plan import Plan, Shard


@dataclass(frozen=True)
class Copy:
    source: Place
    size: int


Content = Shard | Copy | bytes


@dataclass
class Layout:
    # In the order of writing. Where files appear one by one, a model must not load until it is whole.
    files: dict[str, Content] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The stem of the weights in each component's folder.
    stems: dict[str, str] = field(default_factory=dict)

    def ensure_replaceable(self, existing: list[str]) -> None:
        """Refuse to replace a folder that holds anything but what we write."""
        if foreign := [path for path in existing if path not in self.files and not self._could_be_ours(path)]:
            raise DestinationExistsError(
                f"the destination holds {counted(len(foreign), 'file')} that this conversion would not write, "
                f"and --overwrite never deletes those: {listed(foreign, 5)}",
                "Move them away, or choose another folder.",
            )

    def holds_model(self, existing: list[str]) -> bool:
        return any(file_names.parse_entry(path) or path == file_names.PIPELINE_ENTRY for path in existing)

    def _could_be_ours(self, path: str) -> bool:
        folder, slash, file = path.rpartition("/")
        return folder + slash in self.stems and file_names.could_be_ours(file, self.stems[folder + slash])


def lay_out(source: Source, recipe: Recipe, parts: list[tuple[Component, Config | None, Plan]]) -> Layout:
    layout = Layout()
    if source.is_model_folder:
        _add_side_files(layout, source)
    for component, config, plan in reversed(parts):
        if config is not None and source.is_model_folder:
            dtype = _config_dtype(recipe, plan)
            layout.files[component.folder + CONFIG_NAME] = config.updated(dtype, plan.dequantised)
            if dtype is not None and dtype.bits == 8:
                layout.notes.append(f"Left the dtype in {CONFIG_NAME} as it was: no loader builds a model in {dtype}.")
        for name, content in _weight_files(component, recipe, plan):
            layout.files.pop(component.folder + name, None)
            layout.files[component.folder + name] = content
        layout.stems[component.folder] = component.stem
    if file_names.PIPELINE_ENTRY in layout.files:
        layout.files[file_names.PIPELINE_ENTRY] = layout.files.pop(file_names.PIPELINE_ENTRY)
    return layout


def _weight_files(component: Component, recipe: Recipe, plan: Plan) -> Iterator[tuple[str, Content]]:
    suffix = recipe.writer.suffixes[0] if recipe.writer.suffixes else f".{recipe.writer.format}"
    stem = file_names.output_stem(component.stem, suffix)
    shards = dict(zip(file_names.shard_names(stem, suffix, len(plan.shards)), plan.shards, strict=True))
    yield from shards.items()
    if len(shards) > 1:
        tensors = [(tensor, file) for file, shard in shards.items() for tensor in shard.tensors]
        total_size = sum(tensor.nbytes for tensor, _ in tensors if tensor.tied_to is None)
        index = {
            "metadata": {**plan.dropped_ties, "total_size": total_size},
            "weight_map": dict(sorted((tensor.name, file) for tensor, file in tensors)),
        }
        yield file_names.index_name(stem, suffix), json_bytes(index)


def _config_dtype(recipe: Recipe, plan: Plan) -> DType | None:
    """The type asked for, if any tensor has it; else, after any cast, that of most of the values."""
    sizes: Counter[DType] = Counter()
    for step in plan.steps:
        if step.output.dtype is not None and step.output.dtype in CASTABLE:
            sizes[step.output.dtype] += step.output.size
    if recipe.casting.dtype in sizes:
        return recipe.casting.dtype
    changed = any(step.output.dtype is not step.source.dtype for step in plan.steps)
    return sizes.most_common(1)[0][0] if changed else None


def _add_side_files(layout: Layout, source: Source) -> None:
    converted = source.weight_files()
    stems = {component.folder: component.stem for component in source.components}
    stale, training, suspects = [], [], []
    for path in source.files:
        if path in converted or (path.endswith(".distcp") and file_names.DISTRIBUTED_ENTRY in converted):
            continue
        folder, slash, file = path.rpartition("/")
        if file_names.is_training_state(path) or path.endswith(file_names.STATE_SUFFIX):
            training.append(path)
        elif file_names.parse_entry(file) and folder + slash not in stems and not source.is_folder:
            raise UnsupportedError(
                f"the index covers only a part of its folder, which also has {quoted(path)}", "Convert the folder."
            )
        # An adapter beside its base model is not another copy of the same weights.
        elif file_names.is_weights(path) and not (
            file.startswith(file_names.ADAPTER_STEM) and stems.get(folder + slash) != file_names.ADAPTER_STEM
        ):
            stale.append(path)
        else:
            place = source.folder.child(path)
            with closing(place.open()) as opened:
                layout.files[path] = Copy(place, opened.size)
            if file_names.has_checkpoint_suffix(path):
                suspects.append(path)
    layout.left_out = [*stale, *training]
    if stale:
        layout.notes.append(f"Left out other weights, which would be stale: {listed(stale, 6)}.")
    if training:
        layout.notes.append(f"Left out training state: {listed(training, 6)}.")
    layout.notes += [f"Copied {quoted(path)} as it is, since no loader takes it for the weights." for path in suspects]
