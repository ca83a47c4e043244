"""Finds a denoiser among tensors, and says which layer each of them belongs to.

Many models share most of their names with one of these families. So a denoiser is taken for one only if it has each of
the family's layers, and no other.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice

from weightcast.families.diffusion.components import Component, component_by_name
from weightcast.families.diffusion.joint import FLUX, QWEN_IMAGE, SD3
from weightcast.families.diffusion.layers import DiffusionFamily, Layer, Module, Naming, Stored
from weightcast.families.diffusion.unet import SD1, SDXL
from weightcast.families.diffusion.wan import WAN
from weightcast.families.diffusion.z_image import Z_IMAGE
from weightcast.formats.common.wording import listed, quoted
from weightcast.formats.core.roles import SCALED_FP8_MARK
from weightcast.formats.core.tensor import Tensor
from weightcast.models.config import Config

FAMILIES = (SD1, SDXL, SD3, FLUX, WAN, QWEN_IMAGE, Z_IMAGE)
CLASS_KEY = "_class_name"
# Each candidate costs a pass over all names, and a damaged file may have any number of them.
_MOST_COPIES = 8


class Denoiser:
    """The tensors under one prefix, seen as a family in one layout. Its methods take and give whole names."""

    def __init__(self, family: DiffusionFamily, naming: Naming, prefix: str, tensors: Mapping[str, Tensor]) -> None:
        self.family, self.naming, self.prefix = family, naming, prefix
        own = {name.removeprefix(prefix): each for name, each in tensors.items() if name.startswith(prefix)}
        own = {name: each for name, each in own.items() if component_by_name(name) is Component.OTHER}
        self.stored = Stored(own, naming)
        self.layers = [family.time_embedder, *family.layers(self.stored)]
        self._by_module = {name: layer for layer in self.layers for name in layer.names(naming)}

    def holds(self, name: str) -> bool:
        return name.startswith(self.prefix) and name.removeprefix(self.prefix) in self.stored.tensors

    def layer_of(self, name: str) -> Layer | None:
        """The layer of a weight, a bias, a bare parameter, or anything that quantizing has put beside a weight."""
        if not name.startswith(self.prefix):
            return None
        name = name.removeprefix(self.prefix)
        if (layer := self._by_module.get(name)) and layer.module is Module.PARAMETER:
            return layer
        # bitsandbytes names its parts after the weight, as in `weight.absmax`.
        layer = self._by_module.get(name.rpartition(".")[0]) or self._by_module.get(name.rpartition(".weight.")[0])
        return layer if layer and layer.module is not Module.PARAMETER else None

    def is_unused(self, name: str) -> bool:
        return any(re.fullmatch(pattern, name.removeprefix(self.prefix)) for pattern in self.family.unused)

    @cached_property
    def strangers(self) -> list[str]:
        """The tensors that the family does not have."""
        marks = (SCALED_FP8_MARK, *self.family.flags)
        names = (self.prefix + name for name in self.stored.tensors if name not in marks)
        return [name for name in names if not (self.layer_of(name) or self.is_unused(name))]

    @cached_property
    def absent(self) -> list[str]:
        """The family's layers of which there is no tensor at all."""
        names = self.stored.tensors
        present = {*names, *(name.rpartition(".")[0] for name in names)}
        return [self.prefix + name for name in self._by_module if name not in present]

    @property
    def is_averaged(self) -> bool:
        """Whether it is the second copy that a training checkpoint may have, of EMA weights."""
        return "ema" in re.split("[._]", self.prefix)

    @property
    def fits(self) -> bool:
        return not (self.absent or self.strangers) and self.family.has_own_shapes(self.stored)


def candidates(tensors: Mapping[str, Tensor], config: Config | None = None) -> Iterator[Denoiser]:
    """Each family and layout whose first layer is there. A config of diffusers rules out those of other classes."""
    for family in FAMILIES:
        if (config or {}).get(CLASS_KEY, family.diffusers_class) == family.diffusers_class:
            for naming in Naming:
                mark = f".{family.time_embedder.names(naming)[0]}.weight"
                for name in islice((name for name in tensors if f".{name}".endswith(mark)), _MOST_COPIES):
                    yield Denoiser(family, naming, name.removesuffix(mark[1:]), tensors)


def denoiser_in(tensors: Mapping[str, Tensor], config: Config | None = None) -> Denoiser | None:
    """Where both layouts are the same, it is said to be in the original one."""
    fitting = [each for each in candidates(tensors, config) if each.fits]
    return min(fitting, key=lambda each: each.is_averaged, default=None)


def why_unknown(tensors: Mapping[str, Tensor], config: Config | None = None) -> str:
    """A sentence for a refusal, which says how these tensors differ from the nearest family."""
    known = f"The known ones are {', '.join(family.title for family in FAMILIES[:-1])} and {FAMILIES[-1].title}."
    nearest = min(candidates(tensors, config), key=lambda each: len(each.absent) + len(each.strangers), default=None)
    if nearest is None or 2 * len(nearest.absent) > len(nearest.layers):
        kind = (config or {}).get(CLASS_KEY)
        return f"Its config is for {quoted(kind)}. {known}" if kind else known
    differences = [
        f"{verb} {listed(names)}" for verb, names in (("lacks", nearest.absent), ("has", nearest.strangers)) if names
    ]
    return f"It resembles {nearest.family.title}, but {' and '.join(differences) or 'has other shapes'}. {known}"
