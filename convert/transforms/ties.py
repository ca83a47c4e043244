"""Finds the tensors that are one and the same, and settles what to do where the format can't say so."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

from weightcast.common.options import choice
from weightcast.formats.common.wording import byte_size, counted, listed
from weightcast.formats.core.tensor import Tensor, listed_as, renamed
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext, Transform


@dataclass(frozen=True, eq=False)
class Ties(Transform):
    """This runs after every transform that changes values, since two tensors stay tied only if both change alike."""

    leaves_tensors_alone = True

    tied: str = choice(
        "tie policy",
        ("copy", "first"),
        "In safetensors and GGUF, write each name of a shared tensor, or only the first.",
    )

    def apply(self, model: Model, context: PlanContext) -> Model:
        if context.output and (recorded := recorded_ties(model)):
            writer = context.output.writer({}, None)
            if not all(writer.holds_metadata(*record) for record in recorded.items()):
                model = with_ties_restored(model)
                text = f"Wrote {listed(list(recorded))}, which the source records only in its metadata, as a tie."
                context.note("ties-restored", text, tensors=list(recorded))
        model = replace(model, tensors=with_ties(model.tensors))
        tied = [tensor for tensor in model.tensors.values() if tensor.tied_to is not None]
        # A runtime with a layout of its own needs each tensor under its own name.
        if not tied or context.output is None or context.output.writer.holds_ties or model.layout:
            return model
        amount, size = counted(len(tied), "tied tensor"), byte_size(sum(tensor.nbytes for tensor in tied))
        names = listed([tensor.name for tensor in tied])
        if self.tied == "copy":
            context.note("ties-copied", f"Wrote {amount} as a copy: {names}. --tied first would save {size}.")
            return model
        context.note("ties-recorded", f"Left out {amount} ({size}), recorded in the metadata: {names}.")
        dropped = {tensor.name: tensor.owner for tensor in tied}
        earlier = {name: dropped.get(owner, owner) for name, owner in recorded_ties(model).items()}
        model = model.with_marks("is_dropped", dict.fromkeys(dropped, True))
        return replace(model, metadata={**model.metadata, **earlier, **dropped})


def possible_ties(model: Model) -> dict[str, str]:
    """The metadata whose key is no tensor's name, and whose value is one."""
    return {
        name: owner
        for name, owner in model.metadata.items()
        if isinstance(name, str) and isinstance(owner, str) and owner in model.tensors and name not in model.tensors
    }


def recorded_ties(model: Model) -> dict[str, str]:
    """The names that safetensors' `save_model` or `--tied first` left out, each with the tensor that stands for it.

    Other metadata may have a tensor's name as its value too, so the key must look like a name of the same kind.
    """
    return {
        name: owner
        for name, owner in possible_ties(model).items()
        if " " not in name and (("." in name and "." in owner) or name.rpartition(".")[2] == owner.rpartition(".")[2])
    }


def with_ties_restored(model: Model) -> Model:
    """The Model with a tensor in place of each record."""
    recorded = recorded_ties(model)
    tensors = {name: renamed(model.tensors[owner], name) for name, owner in recorded.items()}
    metadata = {key: value for key, value in model.metadata.items() if key not in recorded}
    return replace(model, tensors={**model.tensors, **tensors}, metadata=metadata)


def with_ties(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    ties = {name: listed_as(tensors[name], name, first) for name, first in ties_in(tensors).items()}
    return {**tensors, **ties}


def ties_in(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """For each tensor that repeats an earlier one, the name of the first. Empty tensors are never tied."""
    # Most models have no ties, and a set of their nodes shows that in a fraction of the time and memory.
    if len({tensor.values for tensor in tensors.values()}) == len(tensors):
        return {}
    firsts: dict[Hashable, str] = {}
    return {
        name: first
        for name, tensor in tensors.items()
        if 0 not in tensor.shape and (first := firsts.setdefault(tie_key(tensor), name)) != name
    }


def tie_key(tensor: Tensor) -> Hashable:
    """Equal for tensors that are tied, or will be."""
    return tensor.values, tensor.dtype, tensor.block_type, tensor.shape
