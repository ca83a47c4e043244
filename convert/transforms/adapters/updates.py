"""Merges low-rank updates: those of linear layers, convolutions and embeddings, and those of `target_parameters`.

The latter are mostly the stacked weights of a mixture of experts. Their keys name only the module, and not its
parameter. And the base's file often has a tensor for each expert, where the loaded model has one stack. For E experts,
expert e has A's rows from e * rank on, and B's columns e, e + E and so on. Some releases of Unsloth gave it B's columns
from e * rank on instead.
"""

import struct
from collections.abc import Sequence
from itertools import count
from math import prod
from typing import NamedTuple

from weightcast.families.factors import Product
from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.core.roles import CONV1D_LAYERS, EXPERT_STACKS, Kind
from weightcast.formats.core.tensor import Tensor, computed
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops.passthrough import Spilled
from weightcast.formats.streaming.values import Constant
from weightcast.transforms.adapters.keys import Layer
from weightcast.transforms.adapters.settings import MERGE_WITH_PEFT, Settings, misfit_of_settings
from weightcast.transforms.adapters.weights import CHECK_THE_BASE, Weights, misfit
from weightcast.transforms.merge.operands import written_type
from weightcast.transforms.merge.unmerged import PEFT_SETTINGS

_ATTENTION_WEIGHT = "in_proj_weight"
_ONE = Constant(struct.pack("<f", 1))


class _Piece(NamedTuple):
    """A tensor of the base, and the place where it begins in a stack."""

    name: str
    expert: int = 0
    row: int = 0


class _Stack(NamedTuple):
    """One parameter of the loaded model. A plain matrix has a shape of only two numbers."""

    name: str
    shape: tuple[int, ...]
    pieces: list[_Piece]


def weight_of(layer: Layer, weights: Weights) -> str | None:
    """torch's MultiheadAttention is the one layer that peft adapts whose weight has another name."""
    return weights.names.find(f"{layer.module}.weight") or weights.names.find(f"{layer.module}.{_ATTENTION_WEIGHT}")


def has_target(layer: Layer, settings: Settings, weights: Weights) -> bool:
    return bool(weight_of(layer, weights) or _stacks_of(layer.module, settings, weights))


def merge_updates(layers: Sequence[Layer], settings: Settings, weights: Weights) -> None:
    by_module: dict[str, list[Layer]] = {}
    for layer in layers:
        by_module.setdefault(layer.module, []).append(layer)
    plain = []
    for module, group in by_module.items():
        if stacks := _stacks_of(module, settings, weights):
            weights.loaded_names.update((each.name, stack.name) for stack in stacks for each in stack.pieces)
            wanted = [each for stack in stacks for each in stack.pieces if weights.to_change(each.name)]
            for layer, stack in (pairs := _paired(group, stacks) if wanted else []):
                transposed = _is_stack_transposed(layer, stack, pairs, settings, weights)
                _merge_stack(layer, stack, transposed, settings, weights)
        elif len(group) == 1 and (name := weight_of(group[0], weights)):
            weights.loaded_names[name] = f"{module}.weight"
            plain.append((group[0], name))
        else:
            raise weights.not_found([*settings.targets.parameters_of(module), f"{module}.weight"][0], group[0].a)
    _merge_layers(plain, settings, weights)


def _merge_layers(layers: Sequence[tuple[Layer, str]], settings: Settings, weights: Weights) -> None:
    """Each layer comes with the name of its weight."""
    named = []
    for layer, name in layers:
        if tensor := weights.to_change(name):
            _checked_rank(layer, settings, layer.module)
            named.append((layer, name, _is_transposed(layer, name, tensor.shape)))
    kinds = {transposed for layer, _, transposed in named if not layer.is_embedding and len(layer.a.shape) == 2}
    has_conv1d = _shows_conv1d(weights) if None in kinds else None
    for layer, name, transposed in named:
        if transposed is None:
            is_conv1d = weights.roles.of(weights.tensors[name]).kind is Kind.CONV1D
            transposed = is_conv1d or _square_is_transposed(layer, has_conv1d, kinds, settings)
        _merge_weight(layer, name, transposed, settings, weights)
    for layer, _ in layers:
        if layer.bias:
            _merge_bias(layer, layer.bias, settings, weights)


def _checked_rank(layer: Layer, settings: Settings, name: str, experts: int = 1) -> int:
    """The scale depends on the rank in the config, so that must be the rank of the factors."""
    a, b, rank = layer.a.shape, layer.b.shape, int(settings.rank.of(name))
    if len(a) > 2 and len(b) > 2 and b[1] < a[0] and a[0] % b[1] == 0:
        raise UnsupportedError(
            "it belongs to a grouped convolution, which can't be merged",
            "Load the adapter with peft, unmerged.",
            tensor=layer.b.name,
        )
    if min(len(a), len(b)) < 2 or not a[0] == b[1] == prod(b[1:]):
        raise DamagedError(f"its shape {list(b)} does not fit the other factor's {list(a)}", tensor=layer.b.name)
    if a[0] != rank * experts:
        raise misfit_of_settings(
            f"its rank is {a[0] / experts:g}, but {PEFT_SETTINGS} gives {quoted(name)} the rank {rank}", layer.a
        )
    return rank


def _is_transposed(layer: Layer, name: str, shape: tuple[int, ...]) -> bool | None:
    """Whether the weight is [inputs, outputs]. For a square linear layer the shapes don't tell, which gives None."""
    made = _made(layer)
    if len(made) == 2 and shape == made[::-1]:
        return None if shape == made and not layer.is_embedding else True
    if shape != made or layer.is_embedding:
        raise misfit(layer.a, name, shape, made[::-1] if layer.is_embedding else made)
    return False


def _shows_conv1d(weights: Weights) -> bool | None:
    """Whether the layers with GPT-2's names are Conv1D, as the bias of one that is not square shows."""
    for name, tensor in weights.tensors.items():
        module = name.removesuffix(".weight")
        if module.endswith(CONV1D_LAYERS) and len(set(tensor.shape)) == 2 == len(tensor.shape):
            if bias := weights.tensors.get(f"{module}.bias"):
                return bias.shape == tensor.shape[1:]
            # A Conv1D always has a bias.
            return False
    return None


def _square_is_transposed(layer: Layer, has_conv1d: bool | None, kinds: set[bool | None], settings: Settings) -> bool:
    """peft saves `fan_in_fan_out` as it was for the last layer that it adapted, so other evidence comes first."""
    if has_conv1d is not None:
        return has_conv1d and layer.module.endswith(CONV1D_LAYERS)
    if (not settings.fan_in_fan_out) in kinds:
        raise UnsupportedError(
            "the layer is square, and fan_in_fan_out is wrong for others, so nothing tells if its weight is transposed",
            f"If all adapted layers are of one kind, correct fan_in_fan_out in {PEFT_SETTINGS}. Otherwise: "
            + MERGE_WITH_PEFT,
            tensor=layer.a.name,
        )
    return settings.fan_in_fan_out


def _merge_weight(layer: Layer, name: str, transposed: bool, settings: Settings, weights: Weights) -> None:
    tensor, (rank, outputs), inputs = weights.tensors[name], layer.b.shape[1::-1], prod(layer.a.shape[1:])
    if transposed:
        left, right = layer.a.T, layer.b.reshape(outputs, rank).T
    else:
        left, right = layer.b.reshape(outputs, rank), layer.a.reshape(rank, inputs)
    # For these layers, peft rounds the update to the weight's type before it adds it.
    rounds_update = layer.is_embedding or layer.depth or name.endswith(_ATTENTION_WEIGHT)
    product = Product(left, right, settings.scale(layer.module))
    if magnitudes := layer.magnitudes:
        if magnitudes.size != outputs:
            raise DamagedError(f"it has {magnitudes.size:,} values for {outputs:,} outputs", tensor=magnitudes.name)
        weights.set(name, weights.with_dora(tensor, product, magnitudes, transposed))
    else:
        weights.set(name, weights.plus_product(tensor, product, written_type(tensor) if rounds_update else None))


def _merge_bias(layer: Layer, bias: Tensor, settings: Settings, weights: Weights) -> None:
    if (name := weights.names.find(f"{layer.module}.bias")) is None:
        raise UnsupportedError(
            f"the adapter has a bias (lora_bias), but {quoted(layer.module)} has none to add it to",
            "Load the adapter with peft, unmerged.",
            tensor=bias.name,
        )
    if tensor := weights.to_change(name):
        if tensor.shape != bias.shape:
            raise misfit(bias, name, tensor.shape, bias.shape)
        one = computed(bias, _ONE, DType.F32, shape=(1, 1))
        weights.set(name, weights.plus_product(tensor, Product(one, bias.reshape(1, -1), settings.scale(layer.module))))


def _stacks_of(module: str, settings: Settings, weights: Weights) -> list[_Stack]:
    return [stack for name in settings.targets.parameters_of(module) if (stack := _find_stack(name, weights))]


def _find_stack(name: str, weights: Weights) -> _Stack | None:
    if found := weights.names.find(name):
        return _Stack(name, weights.tensors[found].shape, [_Piece(found)])
    module, _, parameter = name.rpartition(".")
    for parts in EXPERT_STACKS.get(parameter, ()):
        pieces: list[_Piece] = []
        for expert in count():
            names = [found for part in parts if (found := weights.names.find(f"{module}.{expert}.{part}.weight"))]
            if len(names) < len(parts):
                break
            rows = weights.tensors[names[0]].shape[:1] or (0,)
            pieces += [_Piece(each, expert, number * rows[0]) for number, each in enumerate(names)]
        shapes = {weights.tensors[piece.name].shape for piece in pieces}
        if len(shapes) == 1 and len(shape := shapes.pop()) == 2:
            return _Stack(name, (expert, len(parts) * shape[0], shape[1]), pieces)
    return None


def _paired(layers: list[Layer], stacks: list[_Stack]) -> list[tuple[Layer, _Stack]]:
    """peft wraps a module once for each parameter, so the first parameter has the deepest key."""
    module = layers[0].module
    if len(layers) != len(stacks):
        raise UnsupportedError(
            f"the adapter has {counted(len(layers), 'update')} for {quoted(module)}, but of its target_parameters the "
            f"source has {listed([stack.name for stack in stacks])}",
            CHECK_THE_BASE,
        )
    layers, order = sorted(layers, key=lambda layer: -layer.depth), [f"{module}.{name}" for name in EXPERT_STACKS]
    if len(stacks) == 1 or all(stack.name in order for stack in stacks):
        stacks = sorted(stacks, key=lambda stack: [*order, stack.name].index(stack.name))
        return list(zip(layers, stacks, strict=True))
    fitting = [[stack for stack in stacks if sorted(stack.shape[-2:]) == sorted(_made(layer))] for layer in layers]
    if any(len(each) != 1 for each in fitting) or len({each[0].name for each in fitting}) < len(stacks):
        raise UnsupportedError(
            f"neither the keys nor the shapes tell which parameter of {quoted(module)} each update is for",
            MERGE_WITH_PEFT,
        )
    return [(layer, each[0]) for layer, each in zip(layers, fitting, strict=True)]


def _made(layer: Layer) -> tuple[int, ...]:
    """The shape of B times A."""
    return *layer.b.shape[:1], *layer.a.shape[1:]


def _is_stack_transposed(
    layer: Layer, stack: _Stack, pairs: list[tuple[Layer, _Stack]], settings: Settings, weights: Weights
) -> bool:
    """Whether each matrix of the stack gets the transpose of B times A. All stacks of a module are alike in this."""
    made = _made(layer)
    if len(stack.shape) not in (2, 3) or len(made) != 2 or stack.shape[-2:] not in (made, made[::-1]):
        raise misfit(layer.a, stack.name, stack.shape, made)
    if len(stack.shape) == 2:
        return stack.shape != made
    for other_layer, other in ((layer, stack), *pairs):
        if len(other.shape) == 3 and other.shape[1] != other.shape[2]:
            return other.shape[1:] != _made(other_layer)
    # Only square matrices are adapted. Then it depends on the release of peft, which changed this twice.
    if weights.facts.expert_axes != "either":
        if settings.peft_version < (0, 19):
            return True
        if weights.model_type:
            return (weights.facts.expert_axes == "inputs first") != (settings.peft_version < (0, 19, 1))
    raise UnsupportedError(
        f"the experts of {quoted(stack.name)} are square, and no config tells which way round they are stored",
        MERGE_WITH_PEFT,
        tensor=layer.a.name,
    )


def _merge_stack(layer: Layer, stack: _Stack, transposed: bool, settings: Settings, weights: Weights) -> None:
    def spilled(factor: Tensor) -> Tensor:
        return computed(factor, Spilled(weights.f32(factor)), DType.F32, rounds_to=factor.dtype)

    experts = prod(stack.shape[:-2])
    rank = _checked_rank(layer, settings, stack.name, experts)
    a, b = layer.a.reshape(experts, rank, -1), layer.b.reshape(-1, rank, experts).transpose(2, 0, 1)
    if min(experts, rank) > 1 and settings.packing.is_grouped(stack.name.rpartition(".")[2]):
        b = layer.b.reshape(-1, experts, rank).swapaxes(0, 1)
    left, right = (spilled(a.swapaxes(1, 2)), spilled(b.swapaxes(1, 2))) if transposed else (spilled(b), a)
    scale = settings.scale(stack.name)
    for name, expert, row in stack.pieces:
        if tensor := weights.to_change(name):
            own = slice(None) if tensor.ndim == 3 else expert
            product = Product(left[own, row : row + tensor.shape[-2]], right[own], scale)
            weights.set(name, weights.plus_product(tensor, product, written_type(tensor)))
