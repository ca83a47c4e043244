"""ComfyUI, which loads one file with a denoiser's original names, and works out the config from its shapes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from weightcast.formats.common.errors import OptionError
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.roles import may_hold_denoiser
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext
from weightcast.transforms.runtime import Runtime

if TYPE_CHECKING:
    from weightcast.transforms.quantization.scheme import Scheme


class ComfyUI(Runtime):
    name = "comfyui"
    runs_denoisers = True
    loads_folders = False

    def takes(self, model_type: str) -> bool:
        return False

    def schemes(self) -> Mapping[str, "Scheme"]:
        from weightcast.transforms.quantization.scaled_fp8 import ScaledFp8

        return {"fp8": ScaledFp8()}

    def joined(self, models: Sequence[Model]) -> Sequence[Model]:
        if len(models) > 1:
            folders = [model.folder for model in models if may_hold_denoiser(model.tensors)] or [models[0].folder]
            raise OptionError(
                "ComfyUI loads each component of a pipeline from a file of its own",
                f"Name one component's folder as the source, such as {quoted(folders[0])}, and a file as the result.",
            )
        return models

    def lay_out(self, model: Model, context: PlanContext, *, text_only: bool) -> Sequence[Model]:
        from weightcast.transforms.denoiser_layout import in_original_layout, is_meant_as_denoiser

        if context.output and context.output.is_folder:
            raise OptionError("ComfyUI loads one file, and this is a folder", "End the destination with .safetensors.")
        if is_meant_as_denoiser(model, context):
            model = in_original_layout(model, context)
        else:
            context.note("unknown-architecture", "This holds no denoiser of a known family, so it keeps its names.")
        return super().lay_out(model, context, text_only=text_only)


RUNTIME = ComfyUI()
