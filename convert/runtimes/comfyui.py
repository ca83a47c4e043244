"""ComfyUI, which loads one file with a denoiser's original names, and works out the config from its shapes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from weightcast.transforms.runtime import Runtime

if TYPE_CHECKING:
    from weightcast.transforms.quantization.scheme import Scheme


class ComfyUI(Runtime):
    name = "comfyui"
    runs_denoisers = True

    def takes(self, model_type: str) -> bool:
        return False

    def schemes(self) -> Mapping[str, "Scheme"]:
        from weightcast.transforms.quantization.scaled_fp8 import ScaledFp8

        return {"fp8": ScaledFp8()}


RUNTIME = ComfyUI()
