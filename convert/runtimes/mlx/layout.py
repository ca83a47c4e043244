"""Which tensors of an MLX folder a family's tensors become, and what mlx-lm does with each when it quantizes."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from weightcast.families.family import EXPERT, Block, Family, Fields, Spec, family_of
from weightcast.families.rules import Rule, Swap
from weightcast.formats.core.roles import Kind
from weightcast.models.model import Model
from weightcast.runtimes.mlx.record import MlxLayout

MLX, TEXT = "mlx", "text_config"

_PARTS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_USUAL_NAMES = {
    rf"\.experts\.{re.escape(EXPERT)}\.({ours}|{old})\.": f".switch_mlp.{ours}." for ours, old in _PARTS.items()
}


class Width(NamedTuple):
    """Affine codes of this many bits, with a scale for each group."""

    bits: int
    group_size: int


class Placed(NamedTuple):
    """A rule in its block, with the tensors that it takes and the whole names of those that it makes."""

    block: Block
    rule: Rule
    specs: Sequence[Spec]
    names: Sequence[str]


def is_in_mlx_lm(family: Family) -> bool:
    layout = family.layout(MlxLayout)
    return layout is not None and (family.section is None or family.model_type in layout.wrappers)


def layout_of(family: Family) -> MlxLayout:
    """mlx-lm must have the family."""
    layout = family.layout(MlxLayout)
    assert layout
    return layout


def wrapper_of(family: Family) -> str | None:
    """The model type with towers as which mlx-lm knows this family, if it does."""
    layout = layout_of(family)
    if family.section is not None:
        return family.model_type
    wrappers = (wrapper for wrapper, inner in layout.wrappers.items() if inner == family.model_type)
    return next(wrappers) if layout.needs_wrapper else None


def is_convolution(role_kind: Kind, shape: Sequence[int]) -> bool:
    return role_kind is Kind.MIXER and len(shape) == 3


def placed_rules(config: Fields, blocks: Iterable[Block] | None = None) -> Iterator[Placed]:
    """One for each tensor of the family, in order."""
    layout = layout_of(config.family)
    prefix = layout.prefix if wrapper_of(config.family) else ""
    renamings = [(re.compile(pattern), new) for pattern, new in (_USUAL_NAMES | dict(layout.names)).items()]

    def whole_name(name: str) -> str:
        for pattern, new in renamings:
            name = pattern.sub(new, name)
        return prefix + name

    for block in config.blocks() if blocks is None else blocks:
        specs = {spec.name: spec for spec in block.specs}
        rules = {name: rule for rule in layout.rules(config, block.number) for name in rule.inputs}
        for name, spec in specs.items():
            # MLX has the channels of a convolution last.
            usual = Rule(name, operations=[Swap(1, 2)] if is_convolution(spec.role.kind, spec.shape) else [])
            if (rule := rules.get(name, usual)).inputs[0] == name:
                names = [whole_name(block.prefix + each) for each in rule.outputs or [name]]
                yield Placed(block, rule, [specs[each] for each in rule.inputs], names)


def bits_for(model: Model, name: str) -> Width | bool:
    """What mlx-lm does with a tensor of a Model that is laid out: True for the scheme's width, and False for none.

    It also leaves a tensor dense if the scheme's group size does not divide its rows, which is for the scheme to see.
    """
    family, tensor, module = family_of(model.config), model.tensors[name], name.removesuffix(".weight")
    assert family
    assert tensor.role
    layout = layout_of(family)
    if module == name or tensor.ndim < 2 or is_convolution(tensor.role.kind, tensor.shape):
        return False
    if module.endswith(layout.dense):
        return False
    return Width(8, 64) if module.endswith(layout.wide) else True
