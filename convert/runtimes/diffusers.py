"""diffusers as the runtime that was asked for. It loads a denoiser in its own layout, from a folder with a config."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from weightcast.formats.core.roles import may_hold_denoiser
from weightcast.models.file_names import ADAPTER_STEM
from weightcast.models.model import Model
from weightcast.runtimes.libraries import Transformers
from weightcast.transforms.base import PlanContext

if TYPE_CHECKING:
    from weightcast.transforms.quantization.scheme import Scheme


class DiffusersFolder(Transformers):
    """A pipeline also has components of transformers, so each component still gets the loader that suits it."""

    name = "diffusers"
    runs_denoisers = True

    def takes(self, model_type: str) -> bool:
        return False

    def schemes(self) -> Mapping[str, "Scheme"]:
        return {}

    def needs_diffusers_layout(self, model: Model, context: PlanContext) -> bool:
        """A component with a config of its own is ready, unless a denoiser there has the original names."""
        from weightcast.families.diffusion.contents import Contents
        from weightcast.families.diffusion.layers import Naming

        if model.stem == ADAPTER_STEM:
            return False
        if model.config is None or (model.files_from and may_hold_denoiser(model.tensors)):
            return True
        denoiser = Contents.of(model).denoiser
        return bool(denoiser and (denoiser.naming is Naming.ORIGINAL or denoiser.prefix) and not model.has_pinned)


RUNTIME = DiffusersFolder()
