"""Gives each Model its config, and chooses which of the folder's other files go with it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from weightcast.common.globs import Globs, PatternCount, shell_word
from weightcast.common.options import PATH, TEXTS, option
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.models import file_names
from weightcast.models.config import CONFIG_NAME, read_config
from weightcast.models.folder_files import file_exists
from weightcast.models.model import Model
from weightcast.models.open import Source
from weightcast.models.side_file_rules import LeftOut, component_of
from weightcast.places.base import Place
from weightcast.transforms.base import PlanContext, Transform
from weightcast.transforms.runtime import copies_side_files, runtime_for, takes_side_files
from weightcast.transforms.side_files.borrowed_files import Lender
from weightcast.transforms.side_files.file_choice import FileChoice, matches_file
from weightcast.transforms.side_files.local_paths import without_local_paths


@dataclass(frozen=True, eq=False)
class SideFiles(Transform):
    """A lone weights file stands only for itself, so it gets neither, unless --files-from asks for them."""

    remarks_on_files = True

    files_from: str | None = option(
        PATH, "FOLDER", "Take the config, tokenizer and other side files from there.", reads_config=True
    )
    exclude_files: Globs = option(TEXTS, "GLOB", "Leave out side files that match.", Globs)
    include_files: Globs = option(TEXTS, "GLOB", "Copy side files that are left out by default, such as logs.", Globs)

    def includes(self, path: str) -> bool:
        return matches_file(self.include_files, path)

    def excludes(self, path: str) -> bool:
        return matches_file(self.exclude_files, path)

    def count(self, paths: Sequence[str]) -> Iterator[PatternCount]:
        for globs in (self.include_files, self.exclude_files):
            for pattern in globs.patterns:
                single = Globs([pattern], globs.option)
                yield PatternCount(globs.option, pattern, sum(matches_file(single, path) for path in paths))

    def apply_to_all(self, models: Sequence[Model], context: PlanContext) -> Sequence[Model]:
        source, output = context.source, context.output
        has_options = self.files_from is not None or self.include_files or self.exclude_files
        if not (has_options or source.is_model_folder or source.is_training_checkpoint):
            return models
        takes_files = takes_side_files(context)
        stems = {model.folder: model.stem for model in models}
        choice = FileChoice(self.include_files, self.exclude_files, stems, context)
        files: dict[str, Place] = {}
        configs = {model.folder: model.place.child(CONFIG_NAME) for model in models if source.is_model_folder}
        if source.is_model_folder and takes_files:
            chosen = choice.choose(source.folder, _other_files(source, stems, choice), source.weight_files())
            files = {path.removeprefix(source.side_folder()): source.folder.child(path) for path in chosen}
        elif output and not takes_files and (source.is_model_folder or self.files_from):
            remark = context.warn if self.files_from else context.note
            advice = " Name a folder as the destination to carry the other files."
            remark("weights-only", "Only the weights were written." + advice * runtime_for(context).loads_folders)
        models = [_with_config(model, configs.get(model.folder)) for model in models]
        if self.files_from is not None:
            lender = Lender(self.files_from, models, context)
            if takes_files:
                files |= lender.choose_files(choice)
            models = [lender.lend_config(model) for model in models]
        elif takes_files and source.is_training_checkpoint and _lacks_config(models[0]):
            context.note("no-config", _describe_missing_config(source))
        context.count(self.count(choice.seen))
        models = _with_files(models, files, choice)
        if copies_side_files(context) and not context.publishes:
            # `diff` takes a folder's files from this transform alone, and must see them as a conversion writes them.
            return [without_local_paths(model, context) for model in models]
        return models


def _other_files(source: Source, stems: Mapping[str, str], choice: FileChoice) -> list[str]:
    converted = source.weight_files()
    paths = [path for path in source.list_files() if path not in converted]
    for path in paths if not source.is_folder else ():
        folder, slash, file = path.rpartition("/")
        is_component = file_names.parse_entry(file) and choice.default_reason(path) in (None, LeftOut.WEIGHTS)
        if is_component and folder + slash not in stems:
            raise UnsupportedError(
                f"the index covers only a part of its folder, which also has {quoted(path)}", "Convert the folder."
            )
    return paths


def _lacks_config(model: Model) -> bool:
    return model.config is None and model.stem != file_names.ADAPTER_STEM


def _describe_missing_config(source: Source) -> str:
    """Training often saves the config one folder above the ranks' files, or not at all."""
    above = source.folder.split()[0]
    if source.folder.split()[1] not in (".", "..") and file_exists(above.child(CONFIG_NAME)):
        return f"The {CONFIG_NAME} lies in the folder above. To take it, add --files-from {shell_word(above.path)}."
    return f"There is no {CONFIG_NAME}. --files-from adds the config and tokenizer of the model that was trained."


def _with_config(model: Model, place: Place | None) -> Model:
    if place is None or (found := read_config(place)) is None:
        return model
    return replace(model, config=found[0], files={model.folder + CONFIG_NAME: found[1]})


def _with_files(models: Sequence[Model], files: Mapping[str, Place], choice: FileChoice) -> list[Model]:
    owned: dict[str, dict[str, Place | bytes]] = {model.folder: {} for model in models}
    for path, place in files.items():
        # A file that lies in no component's folder, such as a pipeline's scheduler, goes with the first Model.
        owned.get(component_of(path, owned), owned[models[0].folder])[path] = place
    for model in models:
        owned[model.folder] |= {path: data for path, data in model.files.items() if not choice.is_excluded(path)}
    return [replace(model, files=owned[model.folder]) for model in models]
