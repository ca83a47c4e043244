"""Finds the weights of a model folder: one set for each of its components."""

import re
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from weightcast.formats.common.errors import DamagedError, Error, UnsupportedError
from weightcast.formats.common.remarks import Remark, note
from weightcast.formats.common.wording import in_natural_order, listed, printable, quoted
from weightcast.formats.core.reader import Claim, FolderReader, Partial
from weightcast.formats.gguf import splits
from weightcast.formats.gguf.metadata import SUFFIX
from weightcast.formats.registry import formats, parsing
from weightcast.models import file_names
from weightcast.models.config import named_weights
from weightcast.models.file_names import WeightsName
from weightcast.models.folder_files import FolderFiles
from weightcast.models.partial import find_partial
from weightcast.places.base import PROJECTOR_PREFIX

_ACCELERATE_FULL_STATE = "pytorch_model_fsdp.bin"
# Mistral's own weights are taken only where the folder has none for transformers.
_MISTRAL_INDEX = "consolidated.safetensors.index.json"
_ONE_OF_SEVERAL = r"-\d+-of-0*([2-9]|[1-9]\d+)\.\w+$"
# verl may also export the same weights to these subfolders. They are not components of the model.
_VERL_EXPORTS = {"huggingface/", "lora_adapter/"}
# A single file that someone has made from the training checkpoint beside it.
_EXPORT = r"(?i)(?!.*(optim|config|args|rank)).*(model|weights|merged|final|consolidated|fp32)"

_MOST_NAMED = 30

_MOST_TRIED = 12
# verl keeps its weights in `global_step_N/actor`, and accelerate in `checkpoints/checkpoint_N`.
_DEEPEST_SAVE = 2


class Component(NamedTuple):
    """One set of weights in a folder."""

    # Empty for the top folder; otherwise it ends with a slash, and begins the names of the component's tensors.
    folder: str
    # The file to give to a Reader.
    entry: str
    stem: str
    # The other files that its format claims.
    files: tuple[str, ...] = ()
    # For a training checkpoint, which has no entry file: what joins its files, and what it has claimed.
    joining: tuple[FolderReader, Claim] | None = None


def find_components(folder: FolderFiles, variant: str | None) -> tuple[list[Component], list[Remark]]:
    """Return the components, and notes on the choices that were made."""
    components, notes = search(folder, variant)
    if components:
        return components, notes
    # A GGUF file is usually made from the other weights beside it, and is taken only where there are none.
    candidates = _lone_candidates(folder.files)
    if not candidates and (file := _only_gguf_model(folder)):
        return [Component("", file, "model")], [note("weights-chosen", f"Read {quoted(file)}.", file=file)]
    raise _no_weights(folder, candidates)


def training_component(folder: FolderFiles) -> Component | None:
    """The checkpoint that training has left as many files, if the folder has one."""
    for reader in (each.load_folder_reader() for each in formats.with_folder_readers(folder.files)):
        if claim := reader.claim(folder):
            return Component("", claim.files[0], "model", claim.files, (reader, claim))
    return None


def search(listing: FolderFiles, variant: str | None) -> tuple[list[Component], list[Remark]]:
    """As `find_components`, but it may find none. Weights that are ready to load beat a training checkpoint."""
    files = listing.files
    if formats.DCP_INDEX in files:
        parts = tuple(file for file in files if file.endswith(".distcp"))
        return [Component("", formats.DCP_INDEX, "model", parts)], []
    sets: dict[str, list[WeightsName]] = {}
    for path in files:
        folder, slash, file = path.rpartition("/")
        entry = file_names.parse_entry(file)
        if entry and not file_names.is_training_state(path) and not file.startswith(("consolidated", ".")):
            sets.setdefault(folder + slash, []).append(entry)
    if variant is None and (named := named_weights(listing.place, files)) is not None:
        sets.pop(named[: named.rfind("/") + 1], None)
        entry = file_names.parse_entry(named) or WeightsName(named, "model", ".safetensors", None, False)
        sets[""] = [entry._replace(variant=None)]
    variants = sorted({entry.variant for entries in sets.values() for entry in entries if entry.variant})
    if variant is not None and variant not in variants:
        raise UnsupportedError(
            f"the folder has no weights of the variant {quoted(variant)}",
            f"Its variants are {listed(variants)}." if variants else "It has no variants, so leave out --variant.",
        )
    if variant is None and "" not in sets and (found := _training_or_its_export(listing, sets)):
        return found
    _ensure_shards_have_index(files, sets)
    if not sets:
        lone = _lone_checkpoint(listing)
        return [lone] if lone else [], []
    components = []
    notes: list[Remark] = []
    for folder, entries in sorted(sets.items()):
        chosen, *others = _by_preference(folder, entries, variant)
        components.append(Component(folder, chosen.file, chosen.stem))
        notes += _describe_choice(folder, chosen, others, variant)
    return components, notes


def _training_or_its_export(
    listing: FolderFiles, sets: dict[str, list[WeightsName]]
) -> tuple[list[Component], list[Remark]] | None:
    training = training_component(listing)
    if training is None or training.joining is None:
        return None
    claim = training.joining[1]
    claimed = {*claim.files, *claim.training_state}
    if {folder for folder, entries in sets.items() if folder + entries[0].file not in claimed} - _VERL_EXPORTS:
        return None
    exported = [file for file in _lone_candidates(listing.files) if file not in claimed and re.match(_EXPORT, file)]
    if len(exported) != 1 or exported[0].endswith(".bin"):
        return [training], list(claim.notes)
    preference = note(
        "weights-chosen",
        f"Preferred {quoted(exported[0])} to the training checkpoint of {quoted(training.entry)}.",
        file=exported[0],
    )
    return [Component("", exported[0], "model")], [preference]


def _by_preference(folder: str, entries: list[WeightsName], variant: str | None) -> list[WeightsName]:
    """A component may lack the variant that its pipeline has. A single file beats an index, as it does for loaders."""
    usable = [entry for entry in entries if entry.variant == variant]
    usable = usable or [entry for entry in entries if entry.variant is None]
    if not usable:
        variants = sorted({entry.variant or "" for entry in entries})
        raise UnsupportedError(
            f"{quoted(folder) if folder else 'the folder'} has weights only in variants: {listed(variants)}",
            f"Choose one, as in --variant {variants[0]}.",
        )
    return sorted(
        usable,
        key=lambda entry: (
            entry.stem == file_names.ADAPTER_STEM or entry.stem not in file_names.STEMS,
            file_names.preference(entry.suffix),
            entry.is_index,
        ),
    )


def _describe_choice(
    folder: str, chosen: WeightsName, others: list[WeightsName], variant: str | None
) -> Iterator[Remark]:
    others = [
        other for other in others if (other.stem == file_names.ADAPTER_STEM) == (chosen.stem == file_names.ADAPTER_STEM)
    ]
    if others:
        yield note(
            "weights-chosen",
            f"Preferred {quoted(folder + chosen.file)} to {listed([folder + other.file for other in others])}.",
            file=folder + chosen.file,
        )
    if chosen.variant != variant:
        yield note(
            "variant-absent",
            f"Read {quoted(folder + chosen.file)}, which has no {quoted(variant)} variant.",
            file=folder + chosen.file,
        )


def _ensure_shards_have_index(files: list[str], sets: dict[str, list[WeightsName]]) -> None:
    for path in files:
        folder, slash, file = path.rpartition("/")
        if file_names.is_shard(file) and folder + slash not in sets and not file_names.is_training_state(path):
            raise DamagedError(
                f"the folder has the shard {quoted(path)} but no index for it",
                "Download the `.index.json` too. A single shard can be converted by its own path.",
            )


def _lone_candidates(files: list[str]) -> list[str]:
    return [
        file
        for file in files
        if "/" not in file and file_names.has_checkpoint_suffix(file) and not file_names.is_training_state(file)
    ]


def _lone_checkpoint(folder: FolderFiles) -> Component | None:
    candidates = _lone_candidates(folder.files)
    if _ACCELERATE_FULL_STATE in folder.files:
        return Component("", _ACCELERATE_FULL_STATE, "model")
    # One shard that is left of several is not the model, and only the index can tell.
    if _MISTRAL_INDEX in folder.files and candidates != ["consolidated.safetensors"]:
        return Component("", _MISTRAL_INDEX, "consolidated")
    if len(candidates) == 1 and re.search(_ONE_OF_SEVERAL, candidates[0]):
        raise DamagedError(
            f"the folder has the shard {quoted(candidates[0])} but not the others",
            "Download them too, with their `.index.json`. A single shard can be converted by its own path.",
        )
    if len(candidates) == 1 and (
        not candidates[0].endswith(".bin") or candidates[0] in file_names.OPEN_CLIP_FILES.values()
    ):
        return Component("", candidates[0], "model")
    return None


def _has_whole_weights(folder: FolderFiles) -> bool:
    try:
        components, _ = search(folder, None)
    except Error:
        return False
    entries = [each.folder + each.entry for each in components if not each.joining]
    return bool(components) and not any(_partial_in(folder, entry) for entry in entries)


def _only_gguf_model(folder: FolderFiles) -> str | None:
    """A file of the folder's one GGUF model. Repositories often have a file for each mix, and none is the default."""
    first_parts: dict[tuple[str, ...], str] = {}
    for path in folder.files:
        is_hidden = any(name.startswith(".") for name in path.split("/"))
        if path.lower().endswith(SUFFIX) and not is_hidden and not file_names.is_training_state(path):
            first_parts.setdefault(splits.set_of(path), path)
    models = in_natural_order(first_parts.values())
    models = [path for path in models if not path.rpartition("/")[2].startswith(PROJECTOR_PREFIX)] or models
    if len(models) > 1:
        raise UnsupportedError(
            f"the folder has {len(models):,} GGUF models: {listed(models, _MOST_NAMED)}",
            f"Name the one to read, as in '{printable(folder.path_of(models[0]))}'.",
        )
    return models[0] if models else None


def _no_weights(folder: FolderFiles, candidates: list[str]) -> Error:
    """Suggest what to convert instead. `candidates` are the files at the top that have a checkpoint's suffix.

    A suggestion is checked first, so that it never points to a piece of a model or to another folder without weights.
    """
    if any(path.endswith(".distcp") and "/" not in path for path in folder.files):
        return _lacks_metadata("the folder")
    partials = {file: _partial_in(folder, file) for file in candidates[:_MOST_TRIED]}
    whole = [file for file, partial in partials.items() if partial is None]
    if not whole and (save := _latest_save(folder)):
        return UnsupportedError(
            "the folder has no weights of its own, only in folders below it",
            f"Name the one to read. The last is '{printable(folder.path_of(save))}'.",
        )
    for file, partial in partials.items():
        if partial and not whole:
            remedy = partial.remedy or "Put the files of all ranks into one folder, or save the model again, gathered."
            return UnsupportedError(f"the folder has no whole model: {quoted(file)} is {partial.what}", remedy)
    if data := [path for path in folder.files if path.endswith(".distcp")]:
        saves = {path.rpartition("/")[0] for path in folder.files if path.endswith(".metadata")}
        if lacking := sorted({path.rpartition("/")[0] for path in data} - saves):
            return _lacks_metadata(quoted(lacking[0]))
    # Such files may as well be datasets, so they are only suggested.
    suffixes = tuple(
        suffix for each in formats.BUILT_IN if not each.writer or each.self_contained for suffix in each.suffixes
    )
    whole += [
        file
        for file in folder.files
        if "/" not in file and file.endswith(suffixes) and not file_names.is_training_state(file)
    ]
    return UnsupportedError(
        "the folder has no weights under a usual name, such as model.safetensors or pytorch_model.bin",
        f"Name the file to read; it may be {listed(whole)}." if whole else "Name the file or folder to read.",
    )


def _lacks_metadata(subject: str) -> Error:
    return DamagedError(
        f"{subject} is a distributed checkpoint without its hidden .metadata file",
        "Copy the folder again with its hidden files, or wait until the save has finished.",
    )


def _partial_in(folder: FolderFiles, file: str) -> Partial | None:
    """What kind of piece this file of the folder is, if it is one."""
    try:
        index = parsing.parse(folder.open(file))
    except Error:
        # Naming the file then gives the user its own error.
        return None
    weights = [tensor for tensor in index.tensors if tensor.name.startswith(index.default_key or "")]
    home, _, name = file.rpartition("/")
    return find_partial(folder.place.child(home) if home else folder.place, name, index, weights)


def _latest_save(folder: FolderFiles) -> str | None:
    for depth in range(1, _DEEPEST_SAVE + 1):
        below = {"/".join(parts[:depth]) for path in folder.files if len(parts := path.split("/")) > depth}
        # The highest number comes first. Equal numbers stay in alphabetical order, with `actor` before `critic`.
        saves = sorted((name for name in sorted(below) if "optim" not in name), key=_numbers_in, reverse=True)
        for name in saves[:_MOST_TRIED]:
            with closing(folder.subfolder(name)) as inner:
                if _has_whole_weights(inner):
                    return name
    return None


def _numbers_in(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"[0-9]{1,18}", name)]
