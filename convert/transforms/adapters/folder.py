"""Opens an adapter's weights and settings, and accounts for the other weights that its run has saved in its folder.

Each such file is applied, carried or refused.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from weightcast.common.globs import flags_for, shell_pattern
from weightcast.formats.common.errors import Error, UnsupportedError, is_circumstantial, located
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.core.roles import may_hold_denoiser
from weightcast.formats.core.tensor import Tensor, listed_as, renamed
from weightcast.models import file_names
from weightcast.models.config import CONFIG_NAME, Config, config_in
from weightcast.models.file_names import MODULES_NAME
from weightcast.models.model import Model
from weightcast.models.module_list import module_list
from weightcast.models.open import Source
from weightcast.models.side_file_rules import LeftOut, reason_to_leave_out
from weightcast.places import place_at
from weightcast.places.base import Place
from weightcast.transforms.adapters.diffusion_keys import (
    SETTINGS_KEY,
    Patch,
    has_diffusion_marks,
    module_of,
    read_patches,
    settings_in,
    stands_alone,
)
from weightcast.transforms.adapters.keys import VALUE_HEAD, Contents, Whole, is_factor, sort_keys, whole_of
from weightcast.transforms.adapters.mlx_lm import Trained, is_mlx_lms, is_mlx_weights, mlx_weights_in, read_trained
from weightcast.transforms.adapters.settings import Settings, parse_settings
from weightcast.transforms.adapters.updates import weight_of
from weightcast.transforms.adapters.weights import Weights
from weightcast.transforms.base import PlanContext
from weightcast.transforms.merge.unmerged import PEFT_SETTINGS, VERL_SETTINGS
from weightcast.transforms.runtime import copies_side_files, source_layout, takes_side_files
from weightcast.transforms.select import Select
from weightcast.transforms.side_files import SideFiles

VERL_ADAPTER_FOLDER = "lora_adapter"

_DIFFUSERS_FILES = ("pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin")
# The folders that verl and the Trainer's FSDP put the weights in. The rest of the run lies in the folder above.
_INNER_FOLDER = rf"{VERL_ADAPTER_FOLDER}|pytorch_model_fsdp(_\d+)?"
_EMBEDDER_SETTINGS = (MODULES_NAME, "config_sentence_transformers.json", "sentence_bert_config.json")
# LLaMA-Factory looks for a reward model's head under this name.
_VALUE_HEAD_FILE = r"value_head\.\w+"
# verl saves the position of its data loader so.
_DATA_LOADER = r"data(_\d+)?\.pt"


class Adapter(NamedTuple):
    # The folder that holds its settings, and every file below that.
    folder: Place
    files: Sequence[str]
    weights: Source
    settings: Settings
    contents: Contents
    # What an adapter of mlx-lm holds. Its settings and contents, which are in peft's terms, are then empty.
    trained: Trained | None = None
    # The same for the LoRA file of a diffusion model.
    patches: Sequence[Patch] = ()


def open_adapter(path: str, context: PlanContext) -> Adapter:
    """`path` names the adapter's folder, or its weights or config there.

    Only the files that are read count as inputs. A run's folder holds much else, and may hold the destination too.
    """
    place = place_at(path)
    if place.is_folder() or place.split()[1] in (PEFT_SETTINGS, VERL_SETTINGS):
        place = _weights_in(place if place.is_folder() else place.split()[0])
    source = context.open(place.path)
    if source_layout(source.models[0]):
        cause = "it is laid out for llama.cpp, and only peft's own adapter can be merged"
        raise UnsupportedError(cause, "Name the folder that it was made from.", path=place.path)
    prefix = "" if source.index.default_key is None else f"{source.index.default_key}."
    stored = source.models[0].tensors
    tensors = {key.removeprefix(prefix): each for key, each in stored.items() if key.startswith(prefix)}
    file = source.folder.child(PEFT_SETTINGS)
    if file.is_file() and is_mlx_lms(config := config_in(context.use(file)) or {}):
        with located(path=place.path):
            trained = read_trained(tensors, config)
        # A run of mlx-lm saves nothing else, but for earlier states of the adapter.
        return _lone(source)._replace(trained=trained)
    if _is_diffusion_lora(source, tensors, context):
        with located(path=place.path):
            settings = settings_in(source.models[0].metadata)
        if not settings and (has_peft_name(source) or any(map(is_factor, tensors))) and file.is_file():
            with located(path=file.path):
                settings = {"": parse_settings(config_in(context.use(file)) or {})}
        return diffusion_lora(source, tensors, settings, context)
    return adapter_of(source, tensors, context)


def _lone(source: Source) -> Adapter:
    return Adapter(source.folder, (), source, parse_settings({"peft_type": "LORA"}), Contents([], [], []))


def has_peft_name(source: Source) -> bool:
    return source.place.split()[1].startswith(file_names.ADAPTER_STEM)


def _is_diffusion_lora(source: Source, tensors: Mapping[str, Tensor], context: PlanContext) -> bool:
    """Keys such as `transformer.h.0.lora_A.weight` may be peft's too, whose strength only its config tells."""
    if SETTINGS_KEY in source.models[0].metadata or has_diffusion_marks(tensors):
        return True
    if source.is_folder or source.folder.existing_files([PEFT_SETTINGS, VERL_SETTINGS]):
        return False
    if any(key.startswith(("unet.", "text_encoder", "transformer.transformer_blocks.")) for key in tensors):
        return True
    if has_peft_name(source) and any(key.startswith("base_model.") for key in tensors):
        return False
    return any(may_hold_denoiser(model.tensors) for model in context.source.models)


def diffusion_lora(
    source: Source, tensors: Mapping[str, Tensor], settings: Mapping[str, Settings], context: PlanContext
) -> Adapter:
    """--exclude also sees these keys. It never takes a factor or an alpha from a layer that stays."""
    exclude = context.earlier(Select).exclude
    context.remarks.add_matches(exclude.count(tensors))
    staying = {module_of(key) for key in tensors if not exclude.matches(key)} if exclude else None
    kept = {
        key: tensor
        for key, tensor in tensors.items()
        if not exclude.matches(key) or (staying and module_of(key) in staying and not stands_alone(key))
    }
    if left_out := [key for key in tensors if key not in kept]:
        text = f"Left out {counted(len(left_out), 'tensor')} of {source.place.path} by pattern: {listed(left_out, 2)}."
        context.note("adapter-keys-left-out", text, tensors=left_out)
    if not kept:
        raise UnsupportedError(
            "no tensor of the adapter is left to merge", "Check the file, and any --exclude.", path=source.place.path
        )
    with located(path=source.place.path):
        return _lone(source)._replace(patches=read_patches(kept, settings))


def adapter_of(source: Source, tensors: Mapping[str, Tensor], context: PlanContext) -> Adapter:
    with located(path=source.place.path):
        if has_diffusion_marks(tensors):
            raise UnsupportedError(
                "it is in the layout of kohya, diffusers or LyCORIS, and not in peft's",
                "Merge it into its base, with --adapter.",
            )
        file, config = _find_settings(source.folder, context)
    with located(path=file.path):
        settings = parse_settings(config)
    folder = source.folder if source.folder.split()[1] == VERL_ADAPTER_FOLDER else file.split()[0]
    with located(path=source.place.path):
        return Adapter(folder, folder.files(), source, settings, sort_keys(tensors, settings))


def without_adapter(models: Sequence[Model], folder: Place, context: PlanContext) -> list[Model]:
    """The adapter may lie in the source's folder. If it were copied too, a loader would apply it a second time."""
    source = context.source.folder
    if not context.source.is_model_folder or not source.holds(folder):
        return list(models)
    kept = [model for model in models if model.stem != file_names.ADAPTER_STEM or not folder.holds(model.place)]
    if not kept:
        return list(models)
    dropped = [model for model in models if model not in kept]
    # A file outside all components goes with the first Model, whichever that is.
    strays = {
        path: each for model in dropped for path, each in model.files.items() if not path.startswith(model.folder)
    }
    results = []
    for model in kept:
        files = {**model.files, **(strays if model is kept[0] else {})}
        for path in list(files):
            name = path.rpartition("/")[2]
            is_adapters = name == PEFT_SETTINGS or name.startswith(file_names.ADAPTER_STEM) or is_mlx_weights(name)
            if name == VERL_SETTINGS or (is_adapters and folder.child(name).holds(source.child(path))):
                del files[path]
                context.remarks.leave_out_file(path)
        results.append(replace(model, files=files))
    return results


def without_file(model: Model, lora: Place, context: PlanContext) -> Model:
    """A LoRA that came with the merged pipeline would invite a second use."""
    merged = [path for path, each in model.files.items() if isinstance(each, Place) and lora.holds(each)]
    for path in merged:
        context.remarks.leave_out_file(path)
    return replace(model, files={path: each for path, each in model.files.items() if path not in merged})


def _find_settings(folder: Place, context: PlanContext) -> tuple[Place, Config]:
    """verl records the rank and alpha in a file of its own, and has long exported adapters with an alpha of 0."""
    above, name = folder.split()
    folders = (folder, above) if re.fullmatch(_INNER_FOLDER, name) else (folder,)
    own, verls = (
        next((each.child(file) for each in folders if each.child(file).is_file()), None)
        for file in (PEFT_SETTINGS, VERL_SETTINGS)
    )
    config = (own and config_in(context.use(own))) or {}
    if own and (config.get("lora_alpha") != 0 or not verls):
        return own, config
    if verls is None:
        raise UnsupportedError(
            f"there is no {PEFT_SETTINGS} beside it, and only that tells how strongly to apply an adapter",
            "Name the folder that peft's `save_pretrained` or mlx-lm wrote.",
        )
    recorded = config_in(context.use(verls)) or {}
    if missing := [key for key in ("r", "lora_alpha") if key not in recorded]:
        raise UnsupportedError(f"it lacks {listed(missing)}", "Add the values of training there.", path=verls.path)
    context.note("adapter-settings", f"Took the adapter's rank and lora_alpha from {verls.path}.", file=verls.path)
    return own or verls, {"peft_type": "LORA", **config, **recorded}


def _weights_in(folder: Place) -> Place:
    """A file, or else the folder itself, where that holds the adapter as a training checkpoint."""
    files = folder.files()
    parsed = {file: file_names.parse_entry(file.rpartition("/")[2]) for file in files}
    entries = {file: entry for file, entry in parsed.items() if entry and entry.stem == file_names.ADAPTER_STEM}
    for prefix in ("", f"{VERL_ADAPTER_FOLDER}/"):
        if own := [entry for file, entry in entries.items() if file == prefix + entry.file]:
            best = min(own, key=lambda each: (bool(each.variant), file_names.preference(each.suffix)))
            return folder.child(prefix + best.file)
    if of_diffusers := [file for file in _DIFFUSERS_FILES if file in files]:
        return folder.child(of_diffusers[0])
    if of_mlx := mlx_weights_in(folder, files):
        return of_mlx
    has_settings = PEFT_SETTINGS in files or VERL_SETTINGS in files or re.fullmatch(_INNER_FOLDER, folder.split()[1])
    below = sorted({file.rpartition("/")[0] for file in entries})
    has_weights = any(file_names.has_checkpoint_suffix(file) or ".distcp" in file for file in files)
    if has_settings and has_weights and not below:
        return folder
    below = below or [file for file in files if file.endswith(".safetensors") and not file_names.is_weights(file)]
    raise UnsupportedError(
        "the folder has no adapter_model.safetensors or adapter_model.bin",
        f"Name one of the adapters inside it: {listed(below, 6)}." if below else "Name the folder that peft wrote.",
        path=folder.path,
    )


def further_weights(adapter: Adapter, weights: Weights, context: PlanContext) -> tuple[list[Whole], list[str]]:
    """The tensors that take the place of the base's, and the files that go into the output as they are."""
    wholes: list[Whole] = []
    carried, patterns = [], context.earlier(SideFiles)
    context.remarks.add_matches(patterns.count(adapter.files))
    for path in _other_checkpoints(adapter, context):
        if patterns.excludes(path):
            context.remarks.left_out_files.append(path)
        elif re.fullmatch(_VALUE_HEAD_FILE, path) or patterns.includes(path):
            carried.append(path)
        elif _is_part_of_the_model(path, adapter, weights, context):
            tensors = context.open(adapter.folder.child(path).path).models[0].tensors
            wholes.extend(whole_of(key, tensor, adapter.settings) for key, tensor in tensors.items())
            text = f"Took the tensors of {quoted(path)}, which the run saved beside its adapter."
            context.note("adapter-files-taken", text, files=[path])
    return wholes, carried


def with_carried(model: Model, paths: Sequence[str], adapter: Adapter, context: PlanContext) -> Model:
    if not paths or not _can_carry(paths, adapter, context):
        return model
    context.note("adapter-files-taken", f"Copied {listed(paths)} from beside the adapter.", files=list(paths))
    files = {model.folder + path: context.use(adapter.folder.child(path)) for path in paths}
    return replace(model, files={**model.files, **files})


def with_modules(models: Sequence[Model], owner: str, adapter: Adapter, context: PlanContext) -> list[Model]:
    """sentence-transformers trains and saves the modules after the transformer whole, so they replace the base's."""
    patterns = context.earlier(SideFiles)
    if (
        MODULES_NAME not in adapter.files
        or patterns.excludes(MODULES_NAME)
        or adapter.folder.holds(context.source.folder)
    ):
        return list(models)
    folders = tuple(_module_folders(adapter))
    paths = [
        path
        for path in adapter.files
        if path in _EMBEDDER_SETTINGS or (path.startswith(folders) and not patterns.excludes(path))
        if reason_to_leave_out(path, {}) in (None, LeftOut.WEIGHTS)
    ]
    entries = [path for path in paths if file_names.parse_entry(path.rpartition("/")[2])]
    if entries and not takes_side_files(context) and context.output:
        _can_carry(entries, adapter, context)
    # The transformer's own folder is no module here, so the Model that took the adapter always stays.
    others = [model for model in models if model.folder == owner or not re.match(r"\d+_", model.folder)]
    added = {path.rpartition("/")[0]: path for path in sorted(entries, key=lambda path: path.endswith(".safetensors"))}
    modules = [_component(path, adapter, context) for path in added.values()]
    if takes_side_files(context):
        files = {path: context.use(adapter.folder.child(path)) for path in paths if path not in entries}
        kept = {path: each for path, each in others[0].files.items() if not re.match(r"\d+_[^/]*/", path)}
        others[0] = replace(others[0], files=kept | files)
        text = f"Took the run's sentence-transformers modules, in place of the base's: {listed(folders, 6)}."
        context.note("adapter-files-taken", text, files=paths)
    return [*others, *modules]


def _module_folders(adapter: Adapter) -> list[str]:
    if MODULES_NAME not in adapter.files:
        return []
    return [folder for _, folder in module_list(adapter.folder.child(MODULES_NAME)) if folder]


def _component(path: str, adapter: Adapter, context: PlanContext) -> Model:
    folder = path.rpartition("/")[0] + "/"
    model = context.open(adapter.folder.child(path).path).models[0]
    tensors = {name: renamed(listed_as(tensor, folder + name), name) for name, tensor in model.tensors.items()}
    return replace(model, tensors=tensors, folder=folder, config=config_in(model.place.child(CONFIG_NAME)))


def _can_carry(paths: Sequence[str], adapter: Adapter, context: PlanContext) -> bool:
    if copies_side_files(context):
        return True
    cause = f"the run also trained {listed(paths)}"
    if context.output is None:
        context.warn("adapter-files-left-out", f"In {adapter.folder.path}, {cause}, which is not loaded.", files=paths)
        return False
    raise UnsupportedError(
        f"{cause}, which only a model folder can hold",
        f"Name a folder as the destination, or add {flags_for('--exclude-files', paths)} to do without that.",
        path=adapter.folder.path,
    )


def _other_checkpoints(adapter: Adapter, context: PlanContext) -> list[str]:
    """A subfolder with a config is a model or an adapter of its own, such as an earlier merge."""
    settings = (f"/{CONFIG_NAME}", f"/{PEFT_SETTINGS}")
    apart = (
        *(path.rpartition("/")[0] + "/" for path in adapter.files if path.endswith(settings)),
        *_module_folders(adapter),
    )
    is_beside_base = adapter.weights is not context.source and adapter.folder.holds(context.source.folder)
    is_in_source = context.source.is_model_folder and is_beside_base
    known = {
        source.folder.child(file).path
        for source in context.opened
        for file in (*source.weight_files(), *source.training_state())
    }
    return [
        path
        for path in adapter.files
        if file_names.has_checkpoint_suffix(path)
        # A GGUF file is an export, and never a part of the model that was trained.
        and not path.lower().endswith(".gguf")
        and not path.startswith(apart)
        and not re.fullmatch(_DATA_LOADER, path)
        if reason_to_leave_out(path, {}) in (None, *[LeftOut.WEIGHTS] * (not is_in_source))
        if (place := adapter.folder.child(path)).path not in known and not place.holds(context.source.place)
    ]


def _is_part_of_the_model(path: str, adapter: Adapter, weights: Weights, context: PlanContext) -> bool:
    """False for a file that has no bearing on the merge. One that may have, and can't be placed, is refused."""
    try:
        with closing(Source(adapter.folder.child(path))) as source:
            tensors = source.models[0].tensors
    except Error as error:
        if is_circumstantial(error):
            raise
        raise _unplaced(path, f"it can't be read: {error.cause}", adapter) from None
    names = [whole_of(key, tensor, adapter.settings).name for key, tensor in tensors.items()]
    found = {name: weights.names.find(name) for name in names}
    is_whole_model = file_names.is_shard(path.rpartition("/")[2]) or _is_most(set(found.values()), adapter, weights)
    if any(map(is_factor, tensors)) or (is_whole_model and not file_names.is_weights(path)):
        text = f"Left out {quoted(path)} beside the adapter, which is another save of the adapter or of the model."
        context.note("adapter-files-left-out", text, files=[path])
        return False
    if is_whole_model:
        cause = "it is a whole model or a shard of one, which may be the base or may have the adapter merged already"
        raise _unplaced(path, cause, adapter, "If it is the base, name the adapter's folder as the source too. ")
    if unknown := [name for name in names if not found[name] and not name.startswith((VALUE_HEAD, "lm_head."))]:
        carry = f"To copy it as it is, add --include-files {shell_pattern(path)}. "
        raise _unplaced(path, f"the source has no place for its {listed(unknown)}", adapter, carry)
    return bool(names)


def _is_most(names: set[str | None], adapter: Adapter, weights: Weights) -> bool:
    """Whether these are most of the adapted weights, or of all weights for an adapter of only experts or embeddings."""
    adapted = {weight_of(layer, weights) for layer in adapter.contents.layers if not layer.is_embedding}
    sizes = {name: weights.tensors[name].size for name in set(filter(None, adapted)) or weights.tensors}
    return 2 * sum(size for name, size in sizes.items() if name in names) > sum(sizes.values())


def _unplaced(path: str, why: str, adapter: Adapter, advice: str = "") -> UnsupportedError:
    shard = re.fullmatch(r"(.+-)\d+-of-\d+\.[^/]+", path)
    pattern = shell_pattern(shard[1], "*-of-*") if shard else shell_pattern(path)
    return UnsupportedError(
        f"the run also saved {quoted(path)}, and {why}",
        f"{advice}If the model does not need it, add --exclude-files {pattern} or move it away.",
        path=adapter.folder.path,
    )
