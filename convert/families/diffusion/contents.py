"""A diffusion checkpoint as its components, with the role of each tensor."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from weightcast.families.diffusion.components import Component, component_and_start
from weightcast.families.diffusion.denoiser import CLASS_KEY, denoiser_in
from weightcast.families.diffusion.layers import Module
from weightcast.formats.core.roles import is_in_a_layer
from weightcast.formats.core.tensor import Tensor
from weightcast.models.config import Config
from weightcast.models.model import Model

# Where an all-in-one checkpoint has its denoiser, whatever the family.
USUAL_PREFIX = "model.diffusion_model."
# What the names of diffusers' classes for a VAE begin with.
VAE_CLASSES = ("Autoencoder", "AsymmetricAutoencoder", "VQModel")


class DiffusionRole(NamedTuple):
    component: Component
    # The class of its layer. It is known only within the denoiser of a known family.
    module: Module | None = None
    # Whether it must have 16 bits or more, and no blocks. Every bias and norm must.
    stays_dense: bool = True

    @property
    def stays_f32(self) -> bool:
        return self.component is Component.SCHEDULE

    @property
    def is_plain_linear(self) -> bool:
        """Whether it is the weight of a denoiser's Linear that may be quantized."""
        return self.module is Module.LINEAR and not self.stays_dense


class Contents:
    """Tensors of which `may_hold_denoiser` holds, or a component of a pipeline. `denoiser` is None if it is unknown."""

    def __init__(self, tensors: Mapping[str, Tensor], config: Config | None = None) -> None:
        self.denoiser = denoiser_in(tensors, config)
        self._tensors = tensors
        self._is_vae = str((config or {}).get(CLASS_KEY)).startswith(VAE_CLASSES)
        # A checkpoint that is taken whole has all its components under a key such as `state_dict`.
        self._outer = next((name.partition(USUAL_PREFIX)[0] for name in tensors if USUAL_PREFIX in name), "")

    @classmethod
    def of(cls, model: Model) -> "Contents":
        """Where patterns have left out some of the denoiser's tensors, those still tell the family."""
        contents = cls({**model.unselected, **model.tensors}, model.config)
        if model.unselected:
            contents.denoiser = denoiser_in(model.tensors, model.config) or contents.denoiser
        return contents

    def component_of(self, name: str) -> tuple[Component, str]:
        """The component, and the start that its names share."""
        if self.denoiser and self.denoiser.holds(name):
            return Component.DENOISER, self.denoiser.prefix
        if self._is_vae:
            return Component.VAE, ""
        if name.startswith(self._outer + USUAL_PREFIX) and self.denoiser is None:
            return Component.DENOISER, self._outer + USUAL_PREFIX
        component, start = component_and_start(name.removeprefix(self._outer))
        if component is Component.OTHER and self.denoiser:
            # ComfyUI may save its schedule among the denoiser's own tensors.
            component = component_and_start(name.removeprefix(self.denoiser.prefix))[0]
        return component, start and self._outer + start

    def components(self, names: Iterable[str]) -> dict[tuple[Component, str], list[str]]:
        """These names, by what `component_of` gives."""
        groups: dict[tuple[Component, str], list[str]] = {}
        for name in names:
            groups.setdefault(self.component_of(name), []).append(name)
        return dict(sorted(groups.items(), key=lambda group: (list(Component).index(group[0][0]), group[0][1])))

    def role_of(self, name: str) -> DiffusionRole:
        component, _ = self.component_of(name)
        if self.denoiser and component is Component.DENOISER and (layer := self.denoiser.layer_of(name)):
            return DiffusionRole(component, layer.module, layer.stays_dense or not name.endswith(".weight"))
        is_matrix = self._tensors[name].ndim > 1
        if component is Component.TEXT_ENCODER:
            inner = name.removeprefix(self.component_of(name)[1])
            is_inner = is_in_a_layer(inner) and not re.search("embed|relative_attention_bias", inner)
            return DiffusionRole(component, stays_dense=not (is_matrix and is_inner))
        return DiffusionRole(component)
