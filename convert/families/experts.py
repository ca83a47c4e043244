"""Turns stacks of experts into single ones and back, by a family's rules.

This is for the families whose experts transformers takes only in stacks, and vLLM takes quantized only singly.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

from weightcast.families.family import EXPERT, Fields
from weightcast.families.inventory import as_published
from weightcast.families.model_types import Spellings
from weightcast.families.rules import Inverse, Rule
from weightcast.formats.core.algebra import stack
from weightcast.formats.core.tensor import Tensor, renamed

_LAYER = re.compile(r".*?\.\d+\.")


def _splitting_rules(config: Fields) -> Iterator[Rule]:
    """Each leads from one stack to single experts, whichever of the two the family's makers publish."""
    for rule in config.family.in_memory(config):
        if EXPERT in rule.outputs[0]:
            yield rule
        elif EXPERT in rule.inputs[0]:
            yield Rule(rule.outputs, rule.inputs, [Inverse(each) for each in reversed(rule.operations)])


def single_experts(stacks: Mapping[str, Tensor], config: Fields) -> dict[str, list[Tensor]]:
    """The experts of each of these stacks for which the family has a rule."""
    family, singles = config.family, {}
    names = {family.usual_name(name): name for name in stacks}
    tensors = family.usual_tensors({usual: stacks[name] for usual, name in names.items()}, config)
    for rule in _splitting_rules(config):
        for usual, name in names.items():
            if usual.endswith(f".{rule.inputs[0]}") and (layer := _LAYER.match(name)):
                made = zip(rule.outputs, rule.apply([tensors[usual]]), strict=True)
                singles[name] = [expert for part, whole in made for expert in as_published(layer[0] + part, whole)]
    return singles


def with_experts_stacked(tensors: Mapping[str, Tensor], config: Fields) -> Mapping[str, Tensor]:
    """Single experts become stacks again, where transformers would not stack them as it loads."""
    if not (layers := {found[0] for name in tensors if ".experts.0." in name and (found := _LAYER.match(name))}):
        return tensors
    family = config.family
    if not (family.publishes_stacks or any(EXPERT in rule.inputs[0] for rule in family.in_memory(config))):
        return tensors
    spellings, replaced = Spellings(config.whole), dict[str, Sequence[Tensor]]()
    for rule in _splitting_rules(config):
        for layer in layers:
            if spellings.parts_of_stack(spellings.in_memory(name := layer + rule.inputs[0])) or name in tensors:
                continue
            parts = [list(_numbered(layer + part, tensors)) for part in rule.outputs]
            # What is uneven or incomplete is for the whole-model check to judge.
            if all(parts) and len({(len(part), each.shape, each.dtype) for part in parts for each in part}) == 1:
                [whole] = rule.undo([stack(each) for each in parts])
                replaced |= {each.name: [] for part in parts for each in part}
                replaced[parts[0][0].name] = [renamed(whole, name)]
    return {each.name: each for name, tensor in tensors.items() for each in replaced.get(name, [tensor])}


def _numbered(name: str, tensors: Mapping[str, Tensor]) -> Iterator[Tensor]:
    for number in range(len(tensors)):
        if (tensor := tensors.get(name.replace(EXPERT, str(number)))) is None:
            return
        yield tensor
