"""Divides a Model's tensors among weights files, and finds what the format can't hold."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from weightcast.formats.common import limits
from weightcast.formats.common.errors import Error, UnsupportedError
from weightcast.formats.common.remarks import Remark, note, warning
from weightcast.formats.common.wording import counted, listed
from weightcast.formats.core.tensor import DENSE, Layout, Tensor, listed_as, origin_of, unreadable
from weightcast.formats.core.writer import Writer
from weightcast.models.model import Model
from weightcast.planning.destination import Destination
from weightcast.transforms.base import PlanContext
from weightcast.transforms.runtime import runtime_for, runtime_named


class WeightsFile(NamedTuple):
    """One file of tensors."""

    # For a part of a split GGUF model, this has the part's own metadata.
    model: Model
    # In the Model's order. A tensor has `tied_to` only if the format can record that.
    tensors: Sequence[Tensor]
    # The least that it will take, or None where compression decides.
    size: int | None
    # The tensors in the order of writing.
    arranged: Sequence[Tensor]
    # The Writer that arranged them. It is never started, so that the file can be written any number of times.
    template: Writer


def plan_weights(
    model: Model, destination: Destination, max_bytes: int | None, context: PlanContext
) -> list[WeightsFile]:
    """With no `max_bytes`, everything goes into one file."""
    runtime_for(context).ensure_loadable(model, context)
    tensors = [tensor for tensor in model.tensors.values() if not tensor.marks.is_dropped]
    if not destination.writer.holds_ties:
        tensors = [tensor if tensor.tied_to is None else listed_as(tensor, tensor.name) for tensor in tensors]
    # The index of a folder has this limit too, so shards are no way around it.
    limits.TENSORS.enforce_on_output(len(tensors), limits.FEWER_TENSORS)
    groups = _shards(tensors, max_bytes)
    owners = [model] * len(groups)
    if len(groups) > 1 and destination.format.self_contained:
        owners = _part_models(model, groups)
    files = []
    for owner, group in zip(owners, groups, strict=True):
        files.append(weights_file(owner, group, destination))
        if len(groups) > 1:
            files[-1].template.forget_header()
        if len(files) == 1:
            writer = files[0].template
            # The loaders of denoisers have none of llama.cpp's limits.
            is_denoiser = model.layout and runtime_named(model.layout.runtime).runs_denoisers
            doubts = [] if is_denoiser else [warning("not-for-every-reader", text) for text in writer.doubts(tensors)]
            context.remark((*describe_losses(writer, model, owner.metadata, tensors), *doubts))
    return files


def _shards(tensors: list[Tensor], max_bytes: int | None) -> list[list[Tensor]]:
    """Fill shards in the source's order. A tie goes into the shard of its first name, and takes no room."""
    if max_bytes is None:
        return [tensors]
    shards: list[list[Tensor]] = [[]]
    homes: dict[str, list[Tensor]] = {}
    owners = {tensor.tied_to for tensor in tensors}
    used = 0
    for tensor in tensors:
        if tensor.tied_to is not None:
            homes[tensor.tied_to].append(tensor)
            continue
        size = tensor.nbytes
        if used and size and used + size > max_bytes:
            shards.append([])
            used = 0
        used += size
        shards[-1].append(tensor)
        if tensor.name in owners:
            homes[tensor.name] = shards[-1]
    return shards


def weights_file(model: Model, tensors: Sequence[Tensor], destination: Destination) -> WeightsFile:
    """This refuses any tensor that can't be written."""
    return written_by(destination.writer(model.metadata, destination.compression), model, tensors)


def written_by(writer: Writer, model: Model, tensors: Sequence[Tensor]) -> WeightsFile:
    for tensor in tensors:
        if refusal := unreadable(tensor):
            raise refusal.at(tensor=origin_of(tensor).name)
        try:
            writer.check(tensor)
        except Error as error:
            raise error.at(tensor=tensor.name if error.is_about_new_name else origin_of(tensor).name) from None
    arranged = writer.arrange(tensors)
    return WeightsFile(model, tensors, writer.expected_size(arranged), arranged, writer)


def _describe_layouts(model: Model) -> Iterator[Remark]:
    layouts: dict[str, list[str]] = {}
    for origin in map(origin_of, model.tensors.values()):
        if origin.layout != DENSE:
            layouts.setdefault(origin.layout, []).append(origin.name)
    for layout, names in layouts.items():
        verb = layout.verb if isinstance(layout, Layout) else Layout.verb
        yield note(
            "layout-converted", f"{verb} {counted(len(names), f'{layout} tensor')}: {listed(names)}.", tensors=names
        )


def describe_losses(
    writer: Writer, model: Model, metadata: Mapping[str, Any], tensors: list[Tensor]
) -> Iterator[Remark]:
    yield from _describe_layouts(model)
    # `format: pt` says nothing that a PyTorch file doesn't.
    if lost := [
        key for key, value in metadata.items() if key not in writer.metadata and (key, value) != ("format", "pt")
    ]:
        yield warning(
            "metadata-lost",
            f"{writer.format} can't hold this metadata, which was not carried over: {listed(lost, 10)}.",
            keys=lost,
        )
    stripped = [
        tensor.name
        for tensor in tensors
        if tensor.attributes and not all(writer.holds_attribute(*item) for item in tensor.attributes.items())
    ]
    if stripped:
        yield warning(
            "attributes-lost",
            f"{writer.format} can't hold some attributes of {listed(stripped)}, which were not carried over.",
            tensors=stripped,
        )


def _part_models(model: Model, groups: Sequence[Sequence[Tensor]]) -> list[Model]:
    """For a format that numbers its own parts: the Model once for each, with the keys that this part gets."""
    from weightcast.formats.gguf import splits

    if len(groups) > splits.MOST_PARTS:
        raise UnsupportedError(
            f"the output would have {len(groups):,} parts, and GGUF counts only to {splits.MOST_PARTS:,}",
            "Give a larger --max-shard-size.",
        )
    total = sum(map(len, groups))
    return [
        replace(model, metadata=splits.part_metadata(model.metadata, splits.Split(number, len(groups), total)))
        for number in range(len(groups))
    ]
