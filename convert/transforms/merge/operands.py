"""What averages and adapters both ask of the tensors that they compute with."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace

from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.wording import listed
from weightcast.formats.core.roles import TIE_KEY
from weightcast.formats.core.tensor import Tensor, computed, listed_as, origin_of, readable_dtype
from weightcast.formats.dtypes.dtype import CASTABLE, DType
from weightcast.formats.ops.blockwise import Blockwise
from weightcast.formats.ops.merging.checks import Disagreement, first_of
from weightcast.models.config import CONFIG_NAME, Config, editable_copy
from weightcast.models.model import Model
from weightcast.transforms.base import Outcome, PlanContext
from weightcast.transforms.runtime import takes_side_files
from weightcast.transforms.select import Select


def ensure_numbers(tensors: Iterable[Tensor], consequence: str) -> None:
    for tensor in tensors:
        if tensor.marks.pinned or tensor.block_type:
            raise UnsupportedError(
                f"the weights are quantized, so {consequence}",
                "Add --dequantize, or use the weights from before they were quantized.",
                tensor=origin_of(tensor).name,
            )
        readable_dtype(tensor)


def written_type(tensor: Tensor) -> DType | None:
    """The type that a tensor is written in, unless the user asks for another."""
    return tensor.rounds_to or tensor.dtype


def is_fp8_again(tensor: Tensor) -> bool:
    """Whether it was computed from a tensor in FP8, and then rounded to that same type."""
    dtype = tensor.dtype
    is_fp8 = dtype is not None and dtype in CASTABLE and dtype.bits == 8
    is_computed = bool(tensor.marks.scheme) or isinstance(tensor.values, Blockwise)
    return is_fp8 and is_computed and origin_of(tensor).dtype is dtype


def warn_of_f64(tensors: Iterable[Tensor], context: PlanContext) -> None:
    """`tensors` are those that were computed."""
    if wide := [origin_of(tensor).name for tensor in tensors if tensor.rounds_to is DType.F64]:
        context.warn(
            "f64-narrowed",
            f"Merging is done in F32, so these F64 tensors lose precision: {listed(wide)}.",
            tensors=wide,
        )


def compared(copies: Sequence[Tensor], topic: str) -> Tensor:
    """The first of these tensors. `disagreeing` later tells whether the others really had the same values."""
    first = copies[0]
    values = first_of([copy.values for copy in copies], topic)
    return computed(first, values, readable_dtype(first), rounds_to=first.rounds_to)


def disagreeing(outcome: Outcome, topic: str) -> list[str]:
    """The tensors that differed from what they were compared with for this reason."""
    return [origin_of(tensor).name for tensor, each in outcome.found(Disagreement).items() if topic in each.topics]


def with_changed_config(model: Model, old: Config, new: Config, context: PlanContext) -> Model:
    if new == old:
        return model
    keys = [key for key in new if new[key] != old.get(key)]
    changes = ", ".join(
        f"{key} to {json.dumps(new[key])}" if type(new[key]) in (bool, int) or key == "eos_token_id" else key
        for key in keys
    )
    if model.config is not None and takes_side_files(context):
        context.note("config-changed", f"Changed {changes} in {CONFIG_NAME}.", file=CONFIG_NAME, keys=keys)
    elif context.output:
        context.warn(
            "config-not-written",
            f"No {CONFIG_NAME} is written, and the base model's does not fit the result. Change {changes} in it, or "
            "convert the model's folder to a folder.",
        )
    return model if model.config is None else model.with_config(new)


def without_tie(config: Config) -> Config:
    edited, sections = editable_copy(config)
    for section in sections:
        if section is edited or section is edited.get("text_config"):
            section[TIE_KEY] = False
    return edited


def count_further_names(names: list[str], context: PlanContext) -> None:
    """Add names that the source lacks to the counts of --include and --exclude, which saw only the source."""
    selection = context.earlier(Select)
    context.remarks.add_matches([*selection.include.count(names), *selection.exclude.count(names)])


def further_tensor(like: Tensor, name: str, model: Model) -> Tensor:
    """A tensor that the source lacks, which patterns and reports know by its own name."""
    return replace(like, name=name, tied_to=None, origins=(listed_as(origin_of(like), model.folder + name),))
