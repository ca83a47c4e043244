"""The plan for one component: each tensor's name, dtype and ties, and the file that it goes to.

It reads no tensor data, and finds every error that needs none.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from weightcast.formats.common.errors import Error, OptionError
from weightcast.formats.common.wording import byte_size, counted, listed, quoted
from weightcast.formats.core.tensor import DENSE, Tensor, listed_as, readable_dtype
from weightcast.formats.core.writer import Compression, Writer
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.strides import dense_strides
from weightcast.formats.ops.cast import cast
from weightcast.models.config import Config
from weightcast.planning.options import Recipe
from weightcast.transforms.quantization.fp8 import COMFY_METADATA, Quantisation
from weightcast.transforms.rename import COLLISION_REMEDY
from weightcast.transforms.select import by_name

_WRAPPER_PREFIXES = ("module.", "_orig_mod.")


class Step(NamedTuple):
    # As selected, before renaming.
    source: Tensor
    output: Tensor


class Shard(NamedTuple):
    writer: Writer
    # In the writer's order.
    tensors: Sequence[Tensor]
    size: int | None


@dataclass
class Plan:
    steps: list[Step] = field(default_factory=list)
    shards: list[Shard] = field(default_factory=list)
    # Each name that `--tied first` leaves out, with the name that stands for it.
    dropped_ties: dict[str, str] = field(default_factory=dict)
    dequantised: bool = False
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def make_plan(
    recipe: Recipe,
    tensors: Iterable[Tensor],
    prefix: str,
    quantisation: Quantisation,
    config: Config | None,
    metadata: Mapping[str, Any],
    *,
    sharded: bool,
) -> Plan:
    """`prefix` is the component's folder, which patterns see but the written names lack."""
    plan = Plan(dequantised=recipe.dequantize and quantisation.is_scaled)
    if recipe.dequantize:
        quantisation.ensure_not_packed()
    steps, removed = [], []
    for tensor in tensors:
        if plan.dequantised and quantisation.is_auxiliary(tensor.name):
            removed.append(tensor.name)
            continue
        try:
            steps.append(_step(recipe, tensor, quantisation, config))
        except Error as error:
            raise error.at(tensor=tensor.name) from None
    names = [recipe.renaming.apply(step.source.name.removeprefix(prefix)) for step in steps]
    outputs = by_name(zip(names, (step.output for step in steps), strict=True), COLLISION_REMEDY)
    plan.steps = [Step(step.source, output) for step, output in zip(steps, outputs.values(), strict=True)]
    written = _settle_ties(recipe, list(outputs.values()), plan)
    if plan.dequantised:
        metadata = {key: value for key, value in metadata.items() if key != COMFY_METADATA}
        plan.notes.append(f"Applied the FP8 scales, and removed {counted(len(removed), 'tensor')}: {listed(removed)}.")
    elif orphans := quantisation.without_their_scales({step.source.name for step in steps}):
        plan.warnings.append(f"The scales of {listed(orphans)} were left out, and the weights mean nothing alone.")
    if quantisation.guessed_blocks:
        plan.warnings.append("No config.json gives the size of the FP8 blocks, so the usual 128 by 128 was assumed.")
    metadata = {**metadata, **plan.dropped_ties, **recipe.metadata}
    plan.shards = [
        _shard(recipe, group, metadata) for group in _groups(written, recipe.shard_bytes if sharded else None)
    ]
    plan.notes += _describe_sources(plan.steps)
    plan.warnings += _describe_losses(plan.shards[0].writer, metadata, written)
    return plan


def _step(recipe: Recipe, tensor: Tensor, quantisation: Quantisation, config: Config | None) -> Step:
    dtype, values = readable_dtype(tensor), tensor.values
    fallback = dtype
    if recipe.dequantize and quantisation.has_scale(tensor.name):
        dtype, values = DType.F32, quantisation.dequantised(tensor.name, recipe.casting.converter)
        fallback = (config and config.dtype) or dtype
    elif recipe.dequantize:
        quantisation.ensure_not_orphaned(tensor.name)
    target = recipe.casting.target(tensor.name, dtype) or fallback
    if target is not dtype:
        quantisation.ensure_castable(tensor.name, dequantising=recipe.dequantize)
        values = cast(values, dtype, target, recipe.casting.converter)
    if values is tensor.values:
        return Step(tensor, tensor)
    output = Tensor(tensor.name, target, tensor.shape, dense_strides(tensor.shape), values, DENSE, tensor.attributes)
    return Step(tensor, output)


def _settle_ties(recipe: Recipe, outputs: list[Tensor], plan: Plan) -> list[Tensor]:
    tied = [tensor for tensor in outputs if tensor.tied_to is not None]
    if recipe.writer.holds_ties or not tied:
        return outputs
    names, size = listed([tensor.name for tensor in tied]), byte_size(sum(tensor.nbytes for tensor in tied))
    if recipe.tied == "copy":
        plan.notes.append(
            f"Wrote {counted(len(tied), 'tied tensor')} as a copy: {names}. --tied first would save {size}."
        )
        return [listed_as(tensor, tensor.name) for tensor in outputs]
    plan.dropped_ties = {tensor.name: tensor.owner for tensor in tied}
    plan.notes.append(f"Left out {counted(len(tied), 'tied tensor')} ({size}), recorded in the metadata: {names}.")
    return [tensor for tensor in outputs if tensor.tied_to is None]


def _groups(tensors: list[Tensor], max_bytes: int | None) -> list[list[Tensor]]:
    """Fill shards in source order. A tie goes with its first name, and takes no room."""
    if max_bytes is None:
        return [tensors]
    groups: list[list[Tensor]] = [[]]
    homes: dict[str, list[Tensor]] = {}
    used = 0
    for tensor in tensors:
        if tensor.tied_to is None:
            if used and used + tensor.nbytes > max_bytes and tensor.nbytes:
                groups.append([])
                used = 0
            used += tensor.nbytes
            homes[tensor.name] = groups[-1]
        homes[tensor.owner].append(tensor)
    return groups


def _shard(recipe: Recipe, tensors: list[Tensor], metadata: Mapping[str, Any]) -> Shard:
    writer = new_writer(recipe.writer, metadata, recipe.compression, required=recipe.metadata)
    for tensor in tensors:
        try:
            writer.check(tensor)
        except Error as error:
            raise error.at(tensor=tensor.name) from None
    arranged = writer.arrange(tensors)
    return Shard(writer, arranged, writer.expected_size(arranged))


def new_writer(
    kind: type[Writer], metadata: Mapping[str, Any], compression: Compression | None, required: Iterable[str]
) -> Writer:
    writer = kind(metadata, compression)
    if lost := [key for key in required if key not in writer.metadata]:
        raise OptionError(
            f"{kind.format} can't hold the metadata {listed(lost)}", "Give it as text, or write another format."
        )
    return writer


def _describe_sources(steps: list[Step]) -> Iterator[str]:
    layouts: dict[str, list[str]] = {}
    for step in steps:
        if step.source.layout != DENSE:
            layouts.setdefault(step.source.layout, []).append(step.source.name)
    for layout, names in layouts.items():
        verb = "Densified" if "sparse" in layout else "Dequantised" if "quantised" in layout else "Copied the bits of"
        yield f"{verb} {counted(len(names), f'{layout} tensor')}: {listed(names)}."
    for prefix in _WRAPPER_PREFIXES:
        if steps and all(step.output.name.startswith(prefix) for step in steps):
            yield f"Every name begins with {quoted(prefix)}, which --strip-prefix {prefix} would remove."


def _describe_losses(writer: Writer, metadata: Mapping[str, Any], tensors: list[Tensor]) -> Iterator[str]:
    # `format: pt` says nothing that a PyTorch file doesn't.
    if lost := [
        key for key, value in metadata.items() if key not in writer.metadata and (key, value) != ("format", "pt")
    ]:
        yield f"{writer.format} can't hold this metadata, which was not carried over: {listed(lost, 10)}."
    stripped = [
        tensor.name
        for tensor in tensors
        if tensor.attributes and not all(writer.holds_attribute(*item) for item in tensor.attributes.items())
    ]
    if stripped:
        yield f"{writer.format} can't hold some attributes of {listed(stripped)}, which were not carried over."
