"""Gives each Model its config, and chooses which of the folder's other files go with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.wording import listed, quoted
from weightcast.models import file_names
from weightcast.models.config import CONFIG_NAME, read_config
from weightcast.models.model import Model
from weightcast.places.base import Place
from weightcast.transforms.base import PlanContext, Transform


@dataclass(frozen=True, eq=False, repr=False)
class SideFiles(Transform):
    """A lone weights file stands only for itself, so it gets neither."""

    def apply_to_all(self, models: Sequence[Model], context: PlanContext) -> Sequence[Model]:
        if not context.source.is_model_folder:
            return models
        files: dict[str, dict[str, Place | bytes]] = {model.folder: {} for model in models}
        if context.output and context.output.is_folder:
            for path in _wanted_files(models, context):
                # A file that lies in no component's folder, such as a pipeline's scheduler, goes with the first Model.
                owner = max((folder for folder in files if path.startswith(folder)), default=models[0].folder)
                files[owner][path] = context.source.folder.child(path)
        elif context.output:
            context.note("Only the weights were written. Name a folder as the destination to carry the other files.")
        return [_with_files(model, files[model.folder]) for model in models]


def _with_files(model: Model, files: dict[str, Place | bytes]) -> Model:
    config = None
    if found := read_config(model.place.child(CONFIG_NAME)):
        config, files[model.folder + CONFIG_NAME] = found
    return replace(model, config=config, files=files)


def _wanted_files(models: Sequence[Model], context: PlanContext) -> list[str]:
    source = context.source
    converted = source.weight_files()
    stems = {model.folder: model.stem for model in models}
    wanted, stale, training = [], [], []
    for path in source.list_files():
        if path in converted:
            continue
        folder, slash, file = path.rpartition("/")
        # An adapter beside its base model is not another copy of the same weights.
        is_extra_adapter = (
            file.startswith(file_names.ADAPTER_STEM) and stems.get(folder + slash) != file_names.ADAPTER_STEM
        )
        if file_names.is_training_state(path) or path.endswith(file_names.STATE_SUFFIX):
            training.append(path)
        elif not source.is_folder and folder + slash not in stems and file_names.parse_entry(file):
            raise UnsupportedError(
                f"the index covers only a part of its folder, which also has {quoted(path)}", "Convert the folder."
            )
        elif file_names.is_weights(path) and not is_extra_adapter:
            stale.append(path)
        else:
            wanted.append(path)
    context.remarks.left_out_files += [*stale, *training]
    if stale:
        context.note(f"Left out other weights, which would be stale: {listed(stale, 6)}.")
    if training:
        context.note(f"Left out training state: {listed(training, 6)}.")
    for path in filter(file_names.has_checkpoint_suffix, wanted):
        context.note(f"Copied {quoted(path)} as it is, since no loader takes it for the weights.")
    return wanted
