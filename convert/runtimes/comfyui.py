"""ComfyUI, which loads one file with a denoiser's original names, and works out the config from its shapes."""

from weightcast.transforms.runtime import Runtime


class ComfyUI(Runtime):
    name = "comfyui"
    runs_denoisers = True

    def takes(self, model_type: str) -> bool:
        return False


RUNTIME = ComfyUI()
