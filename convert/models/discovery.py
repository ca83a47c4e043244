"""Finds the weights of a model folder: one set for each of its components."""

from collections.abc import Iterator
from typing import NamedTuple

from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import listed, quoted
from weightcast.formats.registry import formats
from weightcast.models import file_names
from weightcast.models.file_names import WeightsName


class Component(NamedTuple):
    """One set of weights in a folder."""

    # Empty for the top folder; otherwise it ends with a slash, and begins the names of the component's tensors.
    folder: str
    # The file to give to a Reader.
    entry: str
    stem: str
    # The other files that its format claims.
    files: tuple[str, ...] = ()


def find_components(
    files: list[str], variant: str | None, named: str | None = None
) -> tuple[list[Component], list[str]]:
    """Return the components, and notes on the choices that were made. `named` is the file that the config names."""
    if claim := formats.claim_on(files):
        return [Component("", claim[0], "model", claim[1])], []
    sets: dict[str, list[WeightsName]] = {}
    for path in files:
        folder, slash, file = path.rpartition("/")
        entry = file_names.parse_entry(file)
        if entry and not file_names.is_training_state(path) and not file.startswith(("consolidated", ".")):
            sets.setdefault(folder + slash, []).append(entry)
    if named is not None and variant is None:
        sets.pop(named[: named.rfind("/") + 1], None)
        entry = file_names.parse_entry(named) or WeightsName(named, "model", ".safetensors", None, False)
        sets[""] = [entry._replace(variant=None)]
    variants = sorted({entry.variant for entries in sets.values() for entry in entries if entry.variant})
    if variant is not None and variant not in variants:
        raise UnsupportedError(
            f"the folder has no weights of the variant {quoted(variant)}",
            f"Its variants are {listed(variants)}." if variants else "It has no variants, so leave out --variant.",
        )
    _ensure_shards_have_index(files, sets)
    if not sets:
        return [_lone_checkpoint(files)], []
    components = []
    notes: list[str] = []
    for folder, entries in sorted(sets.items()):
        chosen, *others = _by_preference(folder, entries, variant)
        components.append(Component(folder, chosen.file, chosen.stem))
        notes += _describe_choice(folder, chosen, others, variant)
    return components, notes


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


def _describe_choice(folder: str, chosen: WeightsName, others: list[WeightsName], variant: str | None) -> Iterator[str]:
    others = [
        other for other in others if (other.stem == file_names.ADAPTER_STEM) == (chosen.stem == file_names.ADAPTER_STEM)
    ]
    if others:
        yield f"Preferred {quoted(folder + chosen.file)} to {listed([folder + other.file for other in others])}."
    if chosen.variant != variant:
        yield f"Read {quoted(folder + chosen.file)}, which has no {quoted(variant)} variant."


def _ensure_shards_have_index(files: list[str], sets: dict[str, list[WeightsName]]) -> None:
    for path in files:
        folder, slash, file = path.rpartition("/")
        if file_names.is_shard(file) and folder + slash not in sets and not file_names.is_training_state(path):
            raise DamagedError(
                f"the folder has the shard {quoted(path)} but no index for it",
                "Download the `.index.json` too. A single shard can be converted by its own path.",
            )


def _lone_checkpoint(files: list[str]) -> Component:
    candidates = [
        file
        for file in files
        if "/" not in file and file_names.has_checkpoint_suffix(file) and not file_names.is_training_state(file)
    ]
    if len(candidates) == 1 and not candidates[0].endswith(".bin"):
        return Component("", candidates[0], "model")
    if any(file.endswith(".distcp") for file in files):
        raise DamagedError(
            "the folder is a distributed checkpoint without its hidden .metadata file",
            "Copy the folder again with its hidden files, or wait until the save has finished.",
        )
    raise UnsupportedError(
        "the folder has no weights under a usual name, such as model.safetensors or pytorch_model.bin",
        f"Name the file to read; it may be {listed(candidates)}." if candidates else "Name the file or folder to read.",
    )
