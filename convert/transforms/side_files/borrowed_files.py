"""--files-from: another folder lends the config, the tokenizer and the other side files that the source lacks."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from weightcast.common.globs import shell_pattern
from weightcast.formats.common.errors import OptionError
from weightcast.formats.common.wording import listed, quoted
from weightcast.formats.dtypes.dtype import WIDE_FLOATS, DType
from weightcast.models import file_names
from weightcast.models.config import CONFIG_NAME, QUANTIZATION_KEYS, Config, config_or_empty, read_config, with_dtype
from weightcast.models.model import Model
from weightcast.models.side_file_rules import is_tokenizer_file
from weightcast.places import place_at
from weightcast.places.base import Place
from weightcast.transforms.base import PlanContext
from weightcast.transforms.quantization.settings import MISTRAL_SETTINGS, MODELOPT_SETTINGS, scheme_in, without_scheme
from weightcast.transforms.runtime import source_layout
from weightcast.transforms.side_files.file_choice import FileChoice

# Dense models have tensors of these types too, such as positions and masks.
_NEVER_PACKED = (*WIDE_FLOATS, DType.I64, DType.BOOL)
_VOCABULARIES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.json", "vocab.txt")
_SETTINGS = ("generation_config.json", "preprocessor_config.json", "processor_config.json", "adapter_config.json")
# A config of a model has one of these keys. That of a training run, which may have the same name, has none.
_MODEL_KEYS = frozenset({"model_type", "architectures", "architecture", "_class_name", *QUANTIZATION_KEYS})


class Lender:
    """The folder that --files-from names. The source's own files win over those of this folder."""

    def __init__(self, path: str, models: Sequence[Model], context: PlanContext) -> None:
        place = place_at(path)
        if not place.is_folder():
            # A path that leads nowhere gets the usual error, with its advice.
            place.open().close()
            raise OptionError(
                "--files-from takes a folder, and this is not one",
                "Name the folder that holds the config and the tokenizer.",
                path=place.path,
            )
        self._place = context.use(place)
        self._models = models
        self._context = context
        source = context.source
        self._paths = place.files()
        if place.holds(source.place) and not source.place.holds(place):
            self._paths = [path for path in self._paths if not source.place.holds(place.child(path))]
        self._is_adapter = all(model.stem == file_names.ADAPTER_STEM for model in models)
        self._beside = [] if source.is_model_folder else self._find_files_beside()
        own = source.list_files() if source.is_model_folder else self._beside
        self._own = {path.removeprefix(source.side_folder()) for path in own}

    def choose_files(self, choice: FileChoice) -> dict[str, Place]:
        """The files to copy, other than those of a source that is a folder."""
        source = self._context.source
        offered = [path for path in self._paths if path not in self._own and self._fits(path)]
        weights = {path for path in self._paths if _is_weights(path)}
        beside = choice.choose(source.folder, self._beside, (), " from beside the source")
        borrowed = choice.choose(self._place, offered, weights, f" from {quoted(self._place.path)}")
        overridden = [path for path in self._paths if path in self._own and path not in weights]
        if overridden and not (self._place.holds(source.folder) and source.folder.holds(self._place)):
            self._context.note(
                "own-files-preferred",
                f"Preferred the source's own {listed(overridden, 6)} to what --files-from has.",
                files=overridden,
            )
        self._warn_of_missing_components(offered, borrowed)
        return {path: source.folder.child(path) for path in beside} | {
            path: self._place.child(path) for path in borrowed
        }

    def lend_config(self, model: Model) -> Model:
        if model.stem == file_names.ADAPTER_STEM:
            return model
        model = replace(model, files_from=self._place, files_there=self._paths)
        if model.config is not None:
            return model
        path = model.folder + CONFIG_NAME
        is_own = path in self._beside
        found = read_config((self._context.source.folder if is_own else self._place).child(path))
        if found is None:
            # A file in a runtime's own layout has its settings inside.
            if {MISTRAL_SETTINGS, file_names.OPEN_CLIP_SETTINGS}.isdisjoint(self._paths) and not source_layout(model):
                self._context.warn(
                    "no-config", f"Neither the source nor {quoted(self._place.path)} has {quoted(path)}."
                )
            return model
        model = replace(model, config=found[0], files={**model.files, path: found[1]})
        return model.with_config(self._fitted(found[0], model, is_own))

    def _fitted(self, config: Config, model: Model, is_own: bool) -> Config:
        """The config, changed to describe these weights rather than those that it was saved with."""
        sizes: Counter[DType | None] = Counter()
        for tensor in (*model.tensors.values(), *model.unselected.values()):
            sizes[tensor.dtype] += tensor.size
        if scheme_in(config):
            if is_own or any(dtype not in _NEVER_PACKED for dtype in sizes):
                return config
            self._context.note(
                "scheme-removed", f"Removed the quantization scheme from {CONFIG_NAME}, since these weights are dense."
            )
            config = without_scheme(config)
        # Among quantized weights, the type of the scales says nothing of the model's.
        most = max(sizes, key=sizes.__getitem__, default=None)
        return with_dtype(config, most) if most in WIDE_FLOATS else config

    def _fits(self, path: str) -> bool:
        """Some files would make a loader ignore the source's own, or take its weights for something else."""
        folder, slash, file = path.rpartition("/")
        if file.startswith("adapter_"):
            return self._is_adapter and not file.startswith(file_names.ADAPTER_STEM)
        if file == CONFIG_NAME:
            return not self._is_adapter
        if file == MODELOPT_SETTINGS:
            return any(each.dtype not in _NEVER_PACKED for model in self._models for each in model.tensors.values())
        if file == "tokenizer.json":
            return not any(folder + slash + name in self._own for name in _VOCABULARIES)
        if file in ("chat_template.jinja", "chat_template.json"):
            settings = folder + slash + "tokenizer_config.json"
            return settings not in self._own or "chat_template" not in self._own_settings(settings)
        return True

    def _find_files_beside(self) -> list[str]:
        """A lone file may lie anywhere, so only those of its neighbours count that have a loader's names."""
        folder = self._context.source.folder
        offered = (path for path in self._paths if "/" not in path and is_tokenizer_file(path))
        names = {*file_names.TOKENIZER_FILES, *_VOCABULARIES, *offered, *_SETTINGS}
        if not self._is_adapter:
            names.remove("adapter_config.json")
            names |= {CONFIG_NAME} if _MODEL_KEYS & self._own_settings(CONFIG_NAME).keys() else set()
        return folder.existing_files(sorted(names))

    def _own_settings(self, path: str) -> Mapping[str, object]:
        source = self._context.source
        return config_or_empty(source.folder.child(source.side_folder() + path))

    def _warn_of_missing_components(self, offered: Sequence[str], borrowed: Sequence[str]) -> None:
        """A component whose config was copied can't be loaded without its weights."""
        configured = {path.removesuffix(CONFIG_NAME) for path in borrowed if path.endswith("/" + CONFIG_NAME)}
        present = _folders_with_weights(borrowed) | {model.folder for model in self._models}
        for folder in sorted((configured & _folders_with_weights(offered)) - present):
            self._context.warn(
                "component-missing",
                f"{quoted(self._place.path)} has weights in {quoted(folder)} too, which the source lacks. "
                f"To copy them as they are, add --include-files {shell_pattern(folder)}.",
                folder=folder,
            )


def _folders_with_weights(paths: Sequence[str]) -> set[str]:
    split = (path.rpartition("/") for path in paths)
    return {folder + slash for folder, slash, file in split if file_names.parse_entry(file)}


def _is_weights(path: str) -> bool:
    """Any checkpoint there is the other model's, whatever its name. Tokenizers also use the suffix `.bin`."""
    is_named = file_names.is_weights(path) or path in file_names.OPEN_CLIP_FILES.values()
    return is_named or (file_names.has_checkpoint_suffix(path) and not path.endswith(".bin"))
