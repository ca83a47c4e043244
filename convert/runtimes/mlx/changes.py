"""Changes a model of transformers as if it were laid out for mlx-lm, which is how an adapter of mlx-lm describes it.

A tensor that is to change goes through its rule, and comes back under the names and in the stacks that the source has.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice

from weightcast.families.family import EXPERT, Block, Fields, Spec, family_of
from weightcast.families.inventory import specs_in_memory, with_shape
from weightcast.families.rules import Rule
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.algebra import stack
from weightcast.formats.core.tensor import Tensor, with_role
from weightcast.models.config import CONFIG_NAME, Config
from weightcast.runtimes.mlx.layout import is_in_mlx_lm, placed_rules
from weightcast.transforms.runtime import Change

_Changes = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def changed_as_laid_out(tensors: Mapping[str, Tensor], config: Config, changes: dict[str, Change]) -> dict[str, Tensor]:
    """As `Runtime.changed_as_laid_out`."""
    if not ((family := family_of(config)) and is_in_mlx_lm(family)):
        model_type = config.get("model_type")
        subject = f"the model type {quoted(model_type)}" if model_type else f"a model without a {CONFIG_NAME}"
        raise UnsupportedError(
            f"mlx-lm trained the adapter, and weightcast doesn't know how mlx-lm lays out {subject}",
            "Name a folder that `mlx_lm.convert` wrote as the source.",
        )
    fields = Fields(config, family)
    source = _Source(tensors, fields)
    # A damaged config may claim any number of layers, but each real one has a tensor.
    for block, rule, specs, names in placed_rules(fields, islice(fields.blocks(), len(tensors) + 2)):
        if not changes.keys().isdisjoint(names):
            source.change(block, specs, partial(_through, rule, names, changes))
    return source.changed


def _through(rule: Rule, names: Sequence[str], changes: dict[str, Change], taken: Sequence[Tensor]) -> Sequence[Tensor]:
    made = zip(names, rule.apply(taken), strict=True)
    return rule.undo([changes.pop(name)(tensor) if name in changes else tensor for name, tensor in made])


class _Source:
    def __init__(self, tensors: Mapping[str, Tensor], config: Fields) -> None:
        self._tensors, self._config = tensors, config
        self._spellings = {config.family.usual_name(name): name for name in tensors}
        usual = config.family.usual_tensors({usual: tensors[name] for usual, name in self._spellings.items()}, config)
        # Some makers publish their stacks of experts transposed, and the family turns those round.
        self._transposed = {name for each, name in self._spellings.items() if usual[each] is not tensors[name]}
        self.changed: dict[str, Tensor] = {}

    def change(self, block: Block, specs: Sequence[Spec], change: _Changes) -> None:
        """Nothing happens if the source lacks one of these tensors."""
        if self._change_stored(block, specs, change):
            return
        # The checkpoint may instead have what transformers holds in memory, such as one stack of gates and ups.
        for rule, held in specs_in_memory(self._config, block):
            if all(spec.name in rule.outputs for spec in specs):
                places = [list(rule.outputs).index(spec.name) for spec in specs]
                if self._change_stored(block, held, partial(_within, rule, places, change)):
                    return

    def _change_stored(self, block: Block, specs: Sequence[Spec], change: _Changes) -> bool:
        found = [self._names_of(block.prefix + spec.name, spec) for spec in specs]
        if not all(found):
            return False
        taken = [self._take(names, spec) for names, spec in zip(found, specs, strict=True)]
        for names, spec, tensor in zip(found, specs, change(taken), strict=True):
            for number, name in enumerate(names):
                self.changed[name] = self._turned(name, tensor[number] if EXPERT in spec.name else tensor)
        return True

    def _names_of(self, name: str, spec: Spec) -> list[str]:
        """The source's names, which are one for each expert. There are none unless it has them all."""
        count = min(spec.shape[0], len(self._tensors) + 1) if EXPERT in name else 1
        usual = [name.replace(EXPERT, str(number)) for number in range(count)]
        return [self._spellings[each] for each in usual] if all(each in self._spellings for each in usual) else []

    def _take(self, names: Sequence[str], spec: Spec) -> Tensor:
        shape = spec.shape[1:] if EXPERT in spec.name else spec.shape
        current = (self._turned(name, self.changed.get(name, self._tensors[name])) for name in names)
        parts = [with_shape(tensor, shape, CONFIG_NAME) for tensor in current]
        return with_role(stack(parts) if EXPERT in spec.name else parts[0], spec.role)

    def _turned(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.swapaxes(1, 2) if name in self._transposed else tensor


def _within(rule: Rule, places: Sequence[int], change: _Changes, held: Sequence[Tensor]) -> Sequence[Tensor]:
    made = list(rule.apply(held))
    for place, tensor in zip(places, change([made[place] for place in places]), strict=True):
        made[place] = tensor
    return rule.undo(made)
