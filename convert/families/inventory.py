"""Finds each tensor that a family asks for among those of a Model, however the checkpoint spells or stacks it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from math import prod

from weightcast.common.globs import shell_pattern
from weightcast.families.family import EXPERT, SPECULATIVE, UNUSED, Block, Fields, Spec
from weightcast.families.roles import Kind
from weightcast.families.rules import Rule
from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.algebra import stack
from weightcast.formats.core.tensor import Tensor, origin_of, renamed
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.io.byte_source import MemorySource
from weightcast.formats.streaming.storage import Storage
from weightcast.models.config import CONFIG_NAME


class Inventory:
    """The tensors under their usual names. Each is taken once, and `left` then has those that the family lacks."""

    def __init__(self, tensors: Mapping[str, Tensor], unselected: Collection[str], config: Fields) -> None:
        self._config = config
        self._unselected = unselected
        self.left: dict[str, Tensor] = {}
        # The tensors that the family allows but does not describe, by what they serve.
        self.ignored: dict[str, list[Tensor]] = {}
        speculative = config.family.speculative_layers(tensors)
        for name, tensor in tensors.items():
            if purpose := SPECULATIVE if name.startswith(speculative) else config.family.why_ignored(name):
                self.ignored.setdefault(purpose, []).append(tensor)
            elif self.left.setdefault(usual := config.family.usual_name(name), tensor) is not tensor:
                raise _under_two_names(usual, tensor)
        for name in sorted(config.unused_among(self.left)):
            self.ignored.setdefault(UNUSED, []).append(self.left.pop(name))
        self.left = config.family.usual_tensors(self.left, config)

    def take(self, block: Block, spec: Spec) -> Tensor:
        """Experts come as one stack. A tensor that is missing or has another shape is refused."""
        name = block.prefix + spec.name
        if name not in self.left:
            self._unpack(block, spec)
        return self._take_stacked(name, spec.shape, spec)

    def _take_stacked(self, name: str, shape: tuple[int, ...], spec: Spec) -> Tensor:
        if EXPERT not in name or name in self.left:
            return self._take(name, shape, spec)
        return stack([self._take(name.replace(EXPERT, str(each)), shape[1:], spec) for each in range(shape[0])])

    def _unpack(self, block: Block, spec: Spec) -> None:
        """Make the tensor from those that transformers holds in memory, if the checkpoint has these instead."""
        for rule, held in specs_in_memory(self._config, block):
            firsts = (block.prefix + each.name.replace(EXPERT, "0") for each in held)
            if spec.name in rule.outputs and all(name in self.left for name in firsts):
                made = rule.apply([self._take_stacked(block.prefix + each.name, each.shape, spec) for each in held])
                self.left |= {block.prefix + name: tensor for name, tensor in zip(rule.outputs, made, strict=True)}

    def _take(self, name: str, shape: tuple[int, ...], spec: Spec) -> Tensor:
        if name not in self.left:
            raise self._missing(name, spec)
        return with_shape(self.left.pop(name), shape, CONFIG_NAME)

    def _missing(self, name: str, spec: Spec) -> UnsupportedError:
        remedy = "The weights and the config must belong to the same model, and none of its tensors may be left out."
        short = name.partition(".")[2]
        if wrapped := next((each for each in self.left if each.endswith("." + name)), None):
            remedy = f"It is there under a prefix. Add --strip-prefix {shell_pattern(wrapped.removesuffix(name))}."
        elif name in self._unselected or any(each.endswith(short) for each in self._unselected if short != "weight"):
            remedy = "Change --include or --exclude so that it is selected."
        elif spec.role.kind is Kind.HEAD:
            remedy = f"If the model uses its embedding as its head, set tie_word_embeddings to true in {CONFIG_NAME}."
        model_type = quoted(self._config.family.model_type)
        return UnsupportedError(f"a {model_type} model of this config needs {quoted(name)}", remedy)


def specs_in_memory(config: Fields, block: Block) -> Iterator[tuple[Rule, list[Spec]]]:
    """Each rule from transformers' own layout that fits this block, with the tensors that it takes."""
    specs = {spec.name: spec for spec in block.specs}
    for rule in config.family.in_memory(config):
        if all(name in specs for name in rule.outputs):
            made = [specs[name] for name in rule.outputs]
            held = zip(rule.inputs, rule.undo(blanks(made)), strict=True)
            yield rule, [Spec(name, tensor.shape, made[0].role) for name, tensor in held]


def in_published_layout(tensors: Mapping[str, Tensor], config: Fields) -> Mapping[str, Tensor]:
    """Each layer that is laid out as transformers holds it in memory becomes what the family's makers publish.

    Other layers stay as they are, and so does the part of each name that stands before the layer's number.
    """
    family = config.family
    endings = tuple(name for rule in family.in_memory(config) for name in rule.inputs if not family.publishes_stacks)
    held = {family.usual_name(name): tensor for name, tensor in tensors.items() if name.endswith(endings)}
    replaced: dict[str, list[Tensor]] = {}
    # The usual prefix of each layer that changes, by the one that it has here.
    prefixes: dict[str, str] = {}
    for block in islice(config.blocks(), len(tensors) + 1 if held else 0):
        for rule, specs in specs_in_memory(config, block):
            taken = [held[name] for spec in specs if (name := block.prefix + spec.name) in held]
            if [each.shape for each in taken] == [spec.shape for spec in specs]:
                prefixes[prefix := taken[0].name.removesuffix(specs[0].name)] = block.prefix
                made = zip(rule.outputs, rule.apply(taken), strict=True)
                replaced |= {each.name: [] for each in taken}
                replaced[taken[0].name] = [each for name, whole in made for each in as_published(prefix + name, whole)]
    if not replaced:
        return tensors
    result: dict[str, Tensor] = {}
    starts = tuple(prefixes)
    for name, tensor in tensors.items():
        if name not in replaced and name.startswith(starts):
            prefix = next(each for each in starts if name.startswith(each))
            tensor = renamed(tensor, prefix + family.usual_name(name).removeprefix(prefixes[prefix]))
        for each in replaced.get(name, [tensor]):
            if result.setdefault(each.name, each) is not each:
                raise _under_two_names(each.name, tensor)
    return result


def _under_two_names(name: str, tensor: Tensor) -> UnsupportedError:
    remedy = f"Leave one out, such as with --exclude {shell_pattern(origin_of(tensor).name)}."
    return UnsupportedError("the checkpoint has this tensor under two names", remedy, tensor=name)


def as_published(name: str, tensor: Tensor) -> list[Tensor]:
    """A spec's tensor under its whole name. A stack of experts is taken apart."""
    if EXPERT not in name:
        return [renamed(tensor, name)]
    return [renamed(tensor[number], name.replace(EXPERT, str(number))) for number in range(tensor.shape[0])]


def with_shape(tensor: Tensor, shape: tuple[int, ...], settings: str) -> Tensor:
    """The tensor, which must have this shape. `settings` says where that comes from."""
    if tensor.shape != shape:
        raise DamagedError(
            f"its shape is {list(tensor.shape)}, but {settings} gives {list(shape)}",
            "The weights and the settings must belong to the same model.",
            tensor=origin_of(tensor).name,
        )
    return tensor


def blanks(specs: Sequence[Spec]) -> list[Tensor]:
    """Tensors that are never read. A rule that is applied to them tells the shapes of its results."""
    storages = (Storage(MemorySource(b"", ""), 0, DType.F32.nbytes(prod(spec.shape))) for spec in specs)
    return [
        Tensor.contiguous(spec.name, DType.F32, spec.shape, each) for spec, each in zip(specs, storages, strict=True)
    ]
