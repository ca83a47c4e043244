"""Runs windows of tokens through a network, and sums what each of its matrices sees.

Stacked experts are no modules, so hooks on modules would miss them. Instead every product is watched, and a matrix is
known by its address.

Some windows are also run backwards, with labels that are drawn from the model's own predictions. The square of a
weight's gradient then estimates its Fisher information F, and small errors e in the weights give a KL divergence of
half the sum of F * e**2. Only the sums of that by row and by column are kept, so no matrix keeps a gradient.
"""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from weightcast.calibration.matrix import Figures
from weightcast.common import stopping
from weightcast.engine.pipeline import Progress
from weightcast.formats.common.errors import OutOfMemoryError, UnsupportedError

# A run backwards costs three times as much, and its figures settle sooner.
_GRADIENT_SHARE, _LEAST_GRADIENT_TOKENS = 0.25, 4096
# The rows of a gradient that exist at a time.
_ROWS = 4096
_PRODUCTS = {"matmul": (0, 1), "__matmul__": (0, 1), "mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "linear": (0, 1)}


class Recording(NamedTuple):
    # By transformers' name for each parameter.
    figures: Mapping[str, Figures]
    gradient_tokens: int


class _Sums:
    """Those of one parameter, with a row for each matrix in it."""

    def __init__(self, parameter: torch.Tensor, inputs_axis: int, shape: Sequence[int]) -> None:
        self.inputs_axis = inputs_axis
        matrices, (rows, columns) = math.prod(parameter.shape[:-2]), shape
        zeros = partial(torch.zeros, device=parameter.device, dtype=torch.float32)
        self.counts = torch.zeros(matrices, dtype=torch.int64)
        self.squares, self.by_column = zeros(matrices, columns), zeros(matrices, columns)
        self.by_row = zeros(matrices, rows)
        stack = parameter.reshape(matrices, *parameter.shape[-2:]).movedim(inputs_axis, -1)
        self.powers = torch.stack([torch.cat([_powers(part) for part in each.split(_ROWS)]) for each in stack])
        self.is_embedding = False

    def add_inputs(self, matrix: int, inputs: torch.Tensor) -> None:
        self.counts[matrix] += len(inputs)
        self.squares[matrix] += inputs.float().square().sum(0)

    def add_product(self, matrix: int, inputs: torch.Tensor, gradient: torch.Tensor) -> None:
        gradient = gradient.reshape(len(inputs), -1)
        for start in range(0, gradient.shape[1], _ROWS):
            rows = slice(start, start + _ROWS)
            self._add_gradient(matrix, rows, gradient[:, rows].T @ inputs)

    def add_lookup(self, tokens: torch.Tensor, gradient: torch.Tensor) -> None:
        rows, positions = tokens.flatten().unique(return_inverse=True)
        gradient = gradient.flatten(0, -2).float()
        self._add_gradient(0, rows, gradient.new_zeros(len(rows), gradient.shape[1]).index_add_(0, positions, gradient))

    def _add_gradient(self, matrix: int, rows: slice | torch.Tensor, gradient: torch.Tensor) -> None:
        """A row's rounding errors grow with its weights, so it counts by their mean square."""
        information, powers = gradient.float().square_(), self.powers[matrix, rows]
        self.by_column[matrix] += powers @ information
        self.by_row[matrix, rows] += powers * information.sum(1)

    def figures(self, shape: Sequence[int], gradient_tokens: int) -> Figures:
        squares, counts, powers = self.squares.cpu(), self.counts.float()[:, None], self.powers.cpu()
        by_row, by_column = self.by_row.cpu() / gradient_tokens, self.by_column.cpu()
        shares = (by_column / by_column.sum(1, keepdim=True)).nan_to_num()
        if self.is_embedding:
            # A lookup has no inputs, so only the gradients tell which of its columns matter.
            counts = torch.full_like(counts, gradient_tokens)
            squares = shares * shares.shape[1] * gradient_tokens
        arrays = (each.numpy() for each in (counts, squares, shares, by_row, powers))
        return Figures(tuple(shape), self.inputs_axis, *arrays)


def _powers(rows: torch.Tensor) -> torch.Tensor:
    return rows.float().square().mean(1)


class _Watcher(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.sums: dict[int, _Sums] = {}
        self._matrices = {
            matrix.data_ptr(): (parameter, number)
            for parameter in network.parameters()
            if parameter.ndim in (2, 3)
            for number, matrix in enumerate(parameter if parameter.ndim == 3 else [parameter])
        }

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        hooks: list[Callable[[torch.Tensor], None]] = []
        if name == "embedding" and (found := self._sums_of(args[1])):
            found[0].is_embedding = True
            # The gradients flow back as far as this, although no weight asks for one.
            result.requires_grad_(torch.is_grad_enabled())
            hooks = [partial(found[0].add_lookup, args[0])]
        elif name in _PRODUCTS and len(args) > _PRODUCTS[name][1]:
            inputs, weight = (args[position].detach() for position in _PRODUCTS[name])
            if weight.ndim > 1:
                hooks = list(self._products(inputs, weight if name == "linear" else weight.mT))
        if not (hooks and result.requires_grad):
            return result
        for hook in hooks:
            result.register_hook(hook)
        # A change in place could lose the hooks.
        return result.clone()

    def _products(self, inputs: torch.Tensor, weight: torch.Tensor) -> Iterator[Callable[[torch.Tensor], None]]:
        """Count the inputs, and yield what takes the gradient of the product. `weight` has its outputs first."""
        if weight.ndim == 2 and (found := self._sums_of(weight)):
            sums, matrix = found
            sums.add_inputs(matrix, inputs := inputs.reshape(-1, inputs.shape[-1]))
            yield partial(sums.add_product, matrix, inputs)
        elif weight.ndim == inputs.ndim == 3 and (found := self._sums_of(weight[0])):
            # Llama 4 gives every expert every token, as zeros where the router did not choose it.
            sums, seen = found[0], inputs.any(-1)
            for matrix, rows in enumerate(seen):
                sums.add_inputs(matrix, inputs[matrix, rows])

            def add_products(gradient: torch.Tensor) -> None:
                for matrix in seen.any(-1).nonzero().flatten().tolist():
                    sums.add_product(matrix, inputs[matrix, seen[matrix]], gradient[matrix, seen[matrix]])

            yield add_products

    def _sums_of(self, weight: torch.Tensor) -> tuple[_Sums, int] | None:
        parameter, matrix = self._matrices.get(weight.data_ptr(), (None, 0))
        if parameter is None or sorted(weight.shape) != sorted(parameter.shape[-2:]):
            return None
        if id(parameter) not in self.sums:
            is_as_stored = (weight.shape, weight.stride()) == (parameter.shape[-2:], parameter.stride()[-2:])
            self.sums[id(parameter)] = _Sums(parameter, -1 if is_as_stored else -2, weight.shape)
        return self.sums[id(parameter)], matrix


def record(network: Any, windows: Sequence[Sequence[int]], progress: Progress | None) -> Recording:
    watcher, generator = _Watcher(network), torch.Generator().manual_seed(0)
    total, done, gradient_tokens = sum(map(len, windows)), 0, 0
    if (highest := max(map(max, windows))) >= (rows := len(network.get_input_embeddings().weight)):
        cause = f"the tokenizer gives the token {highest:,}, but the embedding has only {rows:,} rows"
        raise UnsupportedError(cause, "Use the tokenizer that belongs to the model.")
    report = progress or (lambda done, total: None)
    report(done, total)
    for window in random.Random(0).sample(windows, len(windows)):
        stopping.check()
        # These come at even steps, so that the bar tells the time that is left.
        goes_back = gradient_tokens <= done * max(_GRADIENT_SHARE, _LEAST_GRADIENT_TOKENS / total)
        try:
            _run(network, window, watcher, generator if goes_back else None)
        except torch.OutOfMemoryError as error:
            raise OutOfMemoryError("the device is full", "Pass a shorter --window, or --device cpu.") from error
        gradient_tokens += len(window) * goes_back
        report(done := done + len(window), total)
    figures = {
        name: sums.figures(each.shape, gradient_tokens)
        if (sums := watcher.sums.get(id(each)))
        else Figures.unseen(tuple(each.shape))
        for name, each in network.state_dict(keep_vars=True).items()
    }
    return Recording(figures, gradient_tokens)


def _run(network: Any, window: Sequence[int], watcher: _Watcher, generator: torch.Generator | None) -> None:
    """With a generator for the labels, the window is also run backwards."""
    tokens = torch.tensor([window], device=network.device)
    with torch.set_grad_enabled(generator is not None), watcher:
        logits = network(input_ids=tokens, use_cache=False).logits[0]
    if generator is None:
        return
    chances = logits.detach().softmax(-1, dtype=torch.float32)
    draws = torch.rand(len(window), 1, generator=generator).to(chances.device)
    labels = torch.searchsorted(chances.cumsum(-1), draws).clamp(max=chances.shape[1] - 1)
    # This is the gradient of the cross entropy.
    logits.backward(chances.scatter_add_(1, labels, -torch.ones_like(draws)).to(logits.dtype))
