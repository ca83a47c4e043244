"""Edits the metadata: drops what the user doesn't want and what is no longer true, and adds the user's own."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from weightcast.common.arguments import Rules, as_pairs
from weightcast.common.globs import Globs
from weightcast.common.options import RULES, TEXTS, option
from weightcast.formats.common.errors import OptionError, UnsupportedError
from weightcast.formats.common.wording import listed, quoted
from weightcast.formats.core.tensor import Tensor, listed_as, origin_of, renamed
from weightcast.formats.core.writer import Writer
from weightcast.models.model import Model
from weightcast.transforms.base import Output, PlanContext, Transform
from weightcast.transforms.quantization.comfyui import (
    LAYERS_KEY,
    SHAPE_PREFIX,
    listed_layers,
    unmarked_layers,
    with_layers,
)
from weightcast.transforms.runtime import runtime_for
from weightcast.transforms.ties import recorded_ties

# Keys such as `ss_sd_model_hash` are not among these: they identify the model that this one was trained on.
_DATA_HASH = r"sshs_(model|legacy)_hash|modelspec\.hash_\w+"

# Gives a tensor's new name, or None if it is left out.
NewName = Callable[[str], str | None]


def is_data_hash(key: object) -> bool:
    """Whether this key of the metadata holds a hash of its own file's tensor data."""
    return isinstance(key, str) and bool(re.fullmatch(_DATA_HASH, key))


def _parse(given: Rules, flag: str) -> dict[str, str]:
    return dict(as_pairs(given, flag, "KEY=VALUE", split_at_last=False))


@dataclass(frozen=True, eq=False)
class EditMetadata(Transform):
    """The source's metadata is carried as far as the format allows, but the user's must all fit."""

    needs_output = True
    remarks_on_files = True

    drop_metadata: Globs = option(TEXTS, "GLOB", "Leave out the source's metadata keys that match.", Globs)
    metadata: Mapping[str, Any] = option(RULES, "KEY=VALUE", "Add to the metadata.", _parse)

    def apply_to_all(self, models: Sequence[Model], context: PlanContext) -> Sequence[Model]:
        context.count(
            self.drop_metadata.count([str(key) for model in models if not model.is_projector for key in model.metadata])
        )
        return super().apply_to_all(models, context)

    def apply(self, model: Model, context: PlanContext) -> Model:
        # A vision part has only the keys that its runtime needs, and the user's are meant for the language model.
        if model.is_projector:
            return model
        unwanted = [key for key in model.metadata if self.drop_metadata.matches(str(key))]
        if unwanted and (needed := _needed_keys(model).intersection(unwanted).difference(self.metadata)):
            unwanted = [key for key in unwanted if key not in needed]
            if spared := sorted(needed.difference(model.dropped_ties)):
                text = f"Kept the metadata that is a part of the model: {listed(spared)}."
                context.note("metadata-kept", text, keys=spared)
        if unwanted:
            context.note("metadata-left-out", f"Left out metadata: {listed(unwanted, 6)}.", keys=unwanted)
        stale = [key for key in model.metadata if is_data_hash(key) and key not in unwanted]
        if stale and context.output and not _keeps_data(model, context.output):
            context.note(
                "metadata-left-out",
                f"Left out hashes of the source's data, which would no longer match: {listed(stale)}.",
                keys=stale,
            )
            unwanted += stale
        dropped = set(unwanted)
        kept = {key: value for key, value in model.metadata.items() if key not in dropped}
        if context.output is None:
            return replace(model, metadata={**kept, **self.metadata})
        metadata = runtime_for(context).metadata_for(model, kept, self.metadata, context)
        ensure_held(context.output.writer, {key: metadata[key] for key in self.metadata})
        _ensure_layers_held(replace(model, metadata=kept), context.output.writer)
        return replace(model, metadata=metadata)


def _needed_keys(model: Model) -> set[str]:
    """The keys that are the only trace of a tied name, a true shape, or the layers that ComfyUI must scale."""
    needed = {*model.dropped_ties, *recorded_ties(model)}
    needed |= {key for name in model.tensors if (key := SHAPE_PREFIX + name) in model.metadata}
    return needed | {LAYERS_KEY} if unmarked_layers(model) else needed


def _ensure_layers_held(model: Model, writer: type[Writer]) -> None:
    if unmarked_layers(model) and not writer({}, None).holds_metadata(LAYERS_KEY, model.metadata[LAYERS_KEY]):
        raise UnsupportedError(
            f"{writer.format} can't hold the metadata {LAYERS_KEY}, without which ComfyUI ignores the weights' scales",
            "Write safetensors, or add --dequantize.",
        )


def _keeps_data(model: Model, output: Output) -> bool:
    """Whether one file will hold the same bytes of tensor data as the source's one file, in the same order."""
    tensors = [tensor for name, tensor in model.tensors.items() if name not in model.dropped_ties]
    is_split = output.max_shard_bytes is not None and sum(each.nbytes for each in tensors) > output.max_shard_bytes
    if is_split or len(model.index.shards) > 1 or any(each.dtype not in output.writer.dtypes for each in tensors):
        return False
    stored = sorted(model.index.tensors, key=_position)
    written = output.writer({}, None).arrange(tensors)
    return [each.values for each in written if each.nbytes] == [each.values for each in stored if each.nbytes]


def _position(tensor: Tensor) -> int:
    return min((storage.find_offset() for storage in tensor.values.find_storages()), default=0)


def ensure_held(writer: type[Writer], given: Mapping[str, Any]) -> None:
    """Refuse the user's own metadata where the format can't hold it."""
    held = writer(given, None).metadata if given else {}
    # `format: pt` says nothing that a PyTorch file doesn't, and comes with nearly every safetensors file's metadata.
    if lost := [key for key, value in given.items() if key not in held and (key, value) != ("format", "pt")]:
        holds_text = any(writer({}, None).holds_metadata(key, "") for key in lost)
        remedy = "Give it as text" if holds_text else "Leave it out"
        raise OptionError(
            f"{writer.format} can't hold the metadata {listed(lost)}", f"{remedy}, or write another format."
        )


def with_references_followed(before: Model, after: Model, new_name: NewName, context: PlanContext) -> Model:
    """Keep the metadata that names tensors true. `after` has the tensors of `before` under their new names."""
    ties = recorded_ties(before)
    entries: list[tuple[str, Any]] = []
    restored = {}
    for key, value in _with_layers_followed(before, new_name).items():
        if key in ties:
            name, owner = new_name(key), new_name(value)
            if name is None or name == owner:
                continue
            if name in after.tensors:
                cause = f"the metadata ties this name to {quoted(value)}, but another tensor would get it"
                raise UnsupportedError(cause, "Change the options so that the names stay apart.", tensor=name)
            if owner is None:
                restored[name] = renamed(listed_as(origin_of(before.tensors[value]), before.folder + name), name)
            else:
                entries.append((name, owner))
        elif isinstance(key, str) and key.startswith(SHAPE_PREFIX) and key[len(SHAPE_PREFIX) :] in before.tensors:
            if (name := new_name(key.removeprefix(SHAPE_PREFIX))) is not None:
                entries.append((SHAPE_PREFIX + name, value))
        else:
            entries.append((key, value))
    if restored:
        text = f"Took {listed(list(restored))}, which the metadata ties to a tensor that is left out."
        context.note("ties-restored", text, tensors=list(restored))
    return replace(after, tensors={**after.tensors, **restored}, metadata=dict(entries))


def _with_layers_followed(model: Model, new_name: NewName) -> Mapping[str, Any]:
    """An entry that names no tensor stays, since its layer may lie in another shard, or the renaming may mend it."""
    old, new = listed_layers(model.metadata), {}
    for layer, settings in old.items():
        if f"{layer}.weight" not in model.tensors:
            new[layer] = settings
        elif (name := new_name(f"{layer}.weight")) is not None:
            new[name.removesuffix(".weight")] = settings
    return model.metadata if new == old else with_layers(model.metadata, new)
