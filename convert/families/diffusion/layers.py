"""What a diffusion family is made of: its layers, each with its names in both layouts and the rule between them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from weightcast.families.rules import Inverse, Operation, Reverse, Rule, Split
from weightcast.formats.core.tensor import Tensor
from weightcast.models.config import Config

# The value of an assumed field where the usual one does not fit the shapes.
UNTOLD = "untold"


class Naming(StrEnum):
    """The two layouts of a denoiser."""

    ORIGINAL = "the original layout"
    DIFFUSERS = "diffusers' layout"

    @property
    def other(self) -> "Naming":
        return Naming.DIFFUSERS if self is Naming.ORIGINAL else Naming.ORIGINAL


class Module(StrEnum):
    """The class of a layer. A loader can unpack quantized weights only in some of these."""

    LINEAR = "linear layer"
    CONV2D = "2-D convolution"
    CONV3D = "3-D convolution"
    EMBEDDING = "embedding"
    # A LayerNorm or a GroupNorm.
    NORM = "norm"
    RMS_NORM = "RMS norm"
    # A tensor that lies in no layer of its own.
    PARAMETER = "bare parameter"


class Layer(NamedTuple):
    """One module of the original layout, and those that diffusers makes of it. Names are without a file's prefix."""

    original: str
    diffusers: tuple[str, ...]
    module: Module = Module.LINEAR
    # Whether rounding it coarsely costs too much, as for input and output layers, embedders and modulation.
    stays_dense: bool = False
    # From the original's weight or bias to those of diffusers. They only ever move rows.
    operations: Sequence[Operation] = ()
    has_bias: bool = True
    # What the original layout calls the weight. Some files have `weight` in its place.
    weight_name: str = "weight"

    def names(self, naming: Naming) -> tuple[str, ...]:
        return (self.original,) if naming is Naming.ORIGINAL else self.diffusers

    def rules(self) -> list[Rule]:
        """For its weight and then any bias. Each takes the original tensor, and makes those of diffusers."""
        if self.module is Module.PARAMETER:
            return [Rule(self.original, self.diffusers, self.operations)]
        endings = [(self.weight_name, "weight"), ("bias", "bias")][: 1 + self.has_bias]
        return [
            Rule(f"{self.original}.{own}", [f"{name}.{usual}" for name in self.diffusers], self.operations)
            for own, usual in endings
        ]

    def within(self, original: str, diffusers: str) -> "Layer":
        names = tuple(diffusers + name for name in self.diffusers)
        return self._replace(original=original + self.original, diffusers=names)


class Stored:
    """A file's tensors, without their prefix, as a family looks at them. It gives each name in both layouts."""

    def __init__(self, tensors: Mapping[str, Tensor], naming: Naming) -> None:
        self.tensors, self.naming = tensors, naming

    def _chosen(self, original: str, diffusers: str | None) -> str:
        return original if self.naming is Naming.ORIGINAL or diffusers is None else diffusers

    def has(self, original: str, diffusers: str | None = None) -> bool:
        return self._chosen(original, diffusers) in self.tensors

    def length(self, axis: int, original: str, diffusers: str | None = None) -> int:
        """This is 0 if there is no such tensor, or no such axis."""
        tensor = self.tensors.get(self._chosen(original, diffusers))
        return tensor.shape[axis] if tensor is not None and axis < tensor.ndim else 0

    def count(self, original: str, diffusers: str | None = None) -> int:
        """How many numbered blocks follow this start. It is never less than 1, since no family does without them."""
        numbered = re.compile(re.escape(self._chosen(original, diffusers)) + r"\.([0-9]+)\.")
        return len({found[1] for name in self.tensors if (found := numbered.match(name))}) or 1

    def blocks(self, original: str, diffusers: str) -> Iterator[tuple[str, str]]:
        """The starts of the names in each of those blocks."""
        return ((f"{original}.{each}.", f"{diffusers}.{each}.") for each in range(self.count(original, diffusers)))


class DiffusionFamily(NamedTuple):
    name: str
    title: str
    # What ComfyUI-GGUF wants as the file's architecture.
    gguf_architecture: str
    diffusers_class: str
    # Its first layer embeds the timestep, and tells where the denoiser lies in a file.
    time_embedder: Layer
    # The other layers that these tensors should have.
    layers: Callable[[Stored], Iterable[Layer]]
    # The fields of diffusers' config that the tensors prove.
    measured: Callable[[Stored], dict[str, Any]]
    # The fields that no shape proves, as every published model has them and as ComfyUI takes them to be.
    assumed: Callable[[Stored], dict[str, Any]]
    # The fields that don't change what the model computes, such as the usual size of a picture.
    advisory: Mapping[str, Any] = {}
    # Turns configs that mean the same into one form.
    comparable: Callable[[Config], Config] = lambda config: config
    # Whether tensors with its names also have its shapes, and not those of another model.
    has_own_shapes: Callable[[Stored], bool] = lambda stored: True
    # The tensors that some files have, though no loader uses them.
    unused: tuple[str, ...] = ()
    # The empty tensors by which the original layout says that a field of diffusers' config is true.
    flags: Mapping[str, str] = {}
    # What its names must begin with in a GGUF file, for diffusers to find them.
    gguf_prefix: str = ""


def exact_count(width: int, part: int) -> int | str:
    """How many heads or groups there are in a width."""
    return width // part if part and width % part == 0 else UNTOLD


def linear(original: str, diffusers: str | None = None, *, has_bias: bool = True) -> Layer:
    return Layer(original, (diffusers or original,), has_bias=has_bias)


def dense(original: str, diffusers: str | None = None, module: Module = Module.LINEAR) -> Layer:
    has_bias = module not in (Module.RMS_NORM, Module.EMBEDDING, Module.PARAMETER)
    return Layer(original, (diffusers or original,), module, stays_dense=True, has_bias=has_bias)


def rms_norm(original: str, diffusers: str | None = None) -> Layer:
    return dense(original, diffusers, Module.RMS_NORM)


def parameter(original: str, diffusers: str | None = None) -> Layer:
    return dense(original, diffusers, Module.PARAMETER)


def fused(original: str, rows: Mapping[str, int], *, has_bias: bool = True) -> Layer:
    """One matrix, of which diffusers makes several with these numbers of rows."""
    return Layer(original, tuple(rows), operations=[Split(0, list(rows.values()))], has_bias=has_bias)


def shift_and_scale(original: str, diffusers: str, width: int) -> Layer:
    """A modulation that gives the shift first in the original layout, and the scale first in that of diffusers."""
    halves = Split(0, [width, width])
    return dense(original, diffusers)._replace(operations=[halves, Reverse(), Inverse(halves)])


def within(starts: tuple[str, str], layers: Iterable[Layer]) -> Iterator[Layer]:
    return (layer.within(*starts) for layer in layers)
