"""Loaders take quantized experts only one by one, so each expert of a stack gets weights of its own."""

from collections.abc import Mapping

from weightcast.common.globs import Globs, keep_flags
from weightcast.families.experts import single_experts
from weightcast.families.family import Fields, family_of
from weightcast.families.model_types import Spellings
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.wording import counted, quoted
from weightcast.formats.core.roles import is_expert_stack
from weightcast.formats.core.tensor import Tensor, marked, origin_of
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext, is_kept
from weightcast.transforms.quantization.loaders import FOR_VLLM, Loaders, is_speculative, parent_of
from weightcast.transforms.quantization.scheme import patterns_for


def unstacked(model: Model, keep: Globs, loaders: Loaders, context: PlanContext) -> Mapping[str, Tensor]:
    """Stacks that will stay dense are left as they are, if the loaders take them beside single experts."""
    stacks = {name: tensor for name, tensor in model.tensors.items() if is_expert_stack(name, tensor.shape)}
    wanted = {name: tensor for name, tensor in stacks.items() if not (is_kept(tensor, keep) or is_speculative(name))}
    if not wanted:
        return model.tensors
    kept_modules = {parent_of(name) for name in stacks if name not in wanted}
    if halves := [tensor for name, tensor in wanted.items() if parent_of(name) in kept_modules]:
        raise UnsupportedError(
            "it is not kept, but another stack of its layer is, and a layer's experts must share one scheme",
            f"Add {keep_flags(patterns_for(halves, model))}, or keep neither.",
            tensor=origin_of(halves[0]).name,
        )
    if loaders.vllm and not loaders.facts.mixes_experts:
        wanted = {name: tensor for name, tensor in stacks.items() if not is_speculative(name)}
    singles = _single_experts(wanted, model, loaders)
    tensors: dict[str, Tensor] = {}
    for name, tensor in model.tensors.items():
        for each in map(_with_own_importance, singles[name]) if name in singles else (tensor,):
            if tensors.setdefault(each.name, each) is not each:
                raise UnsupportedError("this expert is stored both alone and in a stack", tensor=each.name)
    text = f"Split {counted(len(wanted), 'stack')} of experts, since loaders take quantized experts singly."
    context.note("experts-split", text)
    return tensors


def _with_own_importance(expert: Tensor) -> Tensor:
    """It still has that of its whole stack."""
    if not (importance := expert.marks.importance):
        return expert
    number = next(int(part) for part in reversed(expert.name.split(".")) if part.isdecimal())
    return marked(expert, importance=importance.of_expert(number, expert.shape[-1]))


def _single_experts(stacks: dict[str, Tensor], model: Model, loaders: Loaders) -> Mapping[str, list[Tensor]]:
    config = model.config or {}
    spellings = Spellings(config)
    unknown = [name for name in stacks if not (spellings.parts_of_stack(name) and _has_outputs_first(name, stacks))]
    if not unknown:
        return {name: spellings.unstacked(tensor) for name, tensor in stacks.items()}
    family = family_of(config)
    singles = single_experts(stacks, Fields(config, family)) if family else {}
    suits_vllm = len(singles) == len(stacks)
    if suits_vllm and not loaders.transformers:
        return singles
    flags = keep_flags(patterns_for(list(stacks.values()), model))
    limit = "transformers can't load quantized" if suits_vllm else "can't be quantized"
    if family and family.publishes_mxfp4:
        limit, other_way = "loaders take quantized only in MXFP4", "Pass --quantize mxfp4a16 for that layout. Or add"
    else:
        other_way = f"{FOR_VLLM} Or add" if suits_vllm else "Add"
    raise UnsupportedError(
        f"it holds stacked experts in the layout of {quoted(config.get('model_type'))}, which {limit}",
        f"{other_way} {flags} to quantize only the other layers.",
        tensor=origin_of(stacks[unknown[0]]).name,
    )


def _has_outputs_first(name: str, stacks: Mapping[str, Tensor]) -> bool:
    """Whether its layer's stacks have the shapes [experts, 2 * inner, hidden] and [experts, hidden, inner]."""
    inward, down = (stacks.get(f"{parent_of(name)}.{leaf}") for leaf in ("gate_up_proj", "down_proj"))
    return bool(inward and down and inward.shape == (down.shape[0], 2 * down.shape[2], down.shape[1]))
