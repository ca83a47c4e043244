"""Settles which layers of a Model are quantized, and refuses a choice that a loader could not follow.

The rules for names are tested against the modules that transformers builds for each model type. A model with code of
its own is taken on trust.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from enum import StrEnum
from functools import cache
from typing import NamedTuple

from weightcast.common.globs import Globs, keep_flags
from weightcast.families.roles import with_roles
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.core.roles import Kind, Role, experts_of, is_expert_stack
from weightcast.formats.core.tensor import Tensor, origin_of, with_role
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext, is_kept
from weightcast.transforms.quantization.loaders import WEIGHT, Loaders, is_speculative, leaf_of, parent_of
from weightcast.transforms.quantization.scheme import patterns_for
from weightcast.transforms.quantization.stacks import unstacked
from weightcast.transforms.ties import ties_in


class Dense(StrEnum):
    """Why a linear layer stays dense, as a noun for the report. For any other weight, its kind is the reason."""

    TIED = "tied layer"
    RAGGED = "ragged layer"
    REORDERED = "reordered layer"
    FUSED = "partner layer"
    KEPT = "kept layer"


class Choice(NamedTuple):
    """A Model's weights, by name and in its order."""

    quantized: dict[str, Tensor]
    dense: dict[str, Kind | Dense]
    # The names of the quantized ones, as `fused_sets` gives them.
    fused_sets: list[list[str]]


def prepared(model: Model, keep: Globs, loaders: Loaders, context: PlanContext) -> Model:
    """The Model as `choose` needs it: with a weight for each expert, and a role for each tensor."""
    loaders.ensure_take(model)
    tensors = with_roles(unstacked(model, keep, loaders, context), model.config)
    # Kimi's linear attention has layers with the names of ordinary attention, and vLLM fuses them with its gates.
    mixers = {parent_of(name) for name in tensors if "A_log" in name and leaf_of(name) == "A_log"}
    roles = {
        name: Role(Kind.MIXER)
        for name, each in tensors.items()
        if mixers and each.role and each.role.fused and parent_of(name) in mixers
    }
    roles |= _further_layers(tensors, loaders)
    tensors |= {name: with_role(tensors[name], role) for name, role in roles.items()}
    return replace(model, tensors=tensors)


def _further_layers(names: Collection[str], loaders: Loaders) -> dict[str, Role]:
    """The weights that only the model's type shows to be linear layers, with their roles."""
    return {
        name: Role(Kind.LINEAR, fused)
        for ending, fused in loaders.facts.further_layers.items()
        for name in names
        if name.endswith(f".{ending}{WEIGHT}") and not is_speculative(name)
    }


def fused_sets(weights: Mapping[str, Tensor]) -> list[list[str]]:
    """The names in sets that vLLM joins into one matrix. A weight that stands alone is a set of one."""
    sets: dict[object, list[str]] = {}
    for name, weight in weights.items():
        key = (parent_of(name), role.fused) if (role := weight.role) and role.fused else name
        sets.setdefault(key, []).append(name)
    return list(sets.values())


def inseparable_sets(fused: Iterable[list[str]]) -> list[list[str]]:
    """The names in sets that must be all quantized or all dense: the fused ones, and each layer's experts."""
    sets: dict[str, list[str]] = {}
    for names in fused:
        sets.setdefault(experts_of(names[0]) or names[0], []).extend(names)
    return list(sets.values())


def choose(model: Model, keep: Globs, loaders: Loaders) -> Choice:
    weights = {
        name: each for name, each in model.tensors.items() if name.endswith(WEIGHT) or is_expert_stack(name, each.shape)
    }
    why_dense = cache(_why_dense)
    reasons = {
        name: Dense.KEPT if is_expert_stack(name, each.shape) else why_dense(each.role, each.shape)
        for name, each in weights.items()
    }
    linear = {name: weights[name] for name, why in reasons.items() if why is None}
    tied = {name for pair in ties_in(weights).items() for name in pair}
    fused = fused_sets(linear)
    partly_kept: list[Tensor] = []
    missed: list[Tensor] = []
    for names in inseparable_sets(fused):
        members = [weights[name] for name in names]
        unkept = [each for each in members if not is_kept(each, keep)]
        obstacles = _obstacles(members, tied, loaders)
        if not unkept:
            reasons |= dict.fromkeys(names, Dense.KEPT)
        elif any(obstacles):
            reasons |= {name: why or Dense.FUSED for name, why in zip(names, obstacles, strict=True)}
        elif len(unkept) < len(members):
            partly_kept += members
            missed += unkept
    if missed:
        raise _partly_kept(missed[0], partly_kept, model)
    quantized = {name: weight for name, weight in linear.items() if not reasons[name]}
    dense = {name: why for name, why in reasons.items() if why}
    choice = Choice(quantized, dense, [names for names in fused if names[0] in quantized])
    if choice.quantized:
        loaders.ensure_take_dense([weights[name] for name, why in choice.dense.items() if why is not Kind.TOWER])
    loaders.ensure_take_quantized(list(quantized.values()))
    return choice


def _why_dense(role: Role | None, shape: tuple[int, ...]) -> Kind | None:
    """None for a linear layer."""
    kind = role.kind if role else Kind.OTHER
    if len(shape) == 1 and kind is not Kind.TOWER:
        return Kind.NORM
    if kind in (Kind.LINEAR, Kind.EXPERT):
        return None if len(shape) == 2 and all(shape) else Kind.OTHER
    return kind


def _obstacles(members: Sequence[Tensor], tied: Collection[str], loaders: Loaders) -> list[Dense | None]:
    """For each member of an inseparable set. A loader would tie the codes of a tied weight, but not its scales."""
    # The experts of a layer have only a few forms among them.
    forms = [(leaf_of(each.name), each.shape, each.role) for each in members]
    found = {
        form: _obstacle(each, len(members) > 1, loaders)
        for form, each in dict(zip(forms, members, strict=True)).items()
    }
    return [Dense.TIED if each.name in tied else found[form] for form, each in zip(forms, members, strict=True)]


def _obstacle(weight: Tensor, has_partners: bool, loaders: Loaders) -> Dense | None:
    if loaders.is_misread(weight):
        return Dense.REORDERED
    return Dense.RAGGED if loaders.is_ragged(weight, has_partners) else None


def _partly_kept(missed: Tensor, whole_sets: Sequence[Tensor], model: Model) -> UnsupportedError:
    partner = "another expert of its layer" if experts_of(missed.name) else "a layer that vLLM fuses with it"
    return UnsupportedError(
        f"it is not kept, but {partner} is, and such a set must be all quantized or all dense",
        f"Add {keep_flags(patterns_for(whole_sets, model))}, or keep none of the set.",
        tensor=origin_of(missed).name,
    )
