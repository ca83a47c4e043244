"""The libraries that load a folder of ordinary weights. They differ in the files that they look for.

transformers is the default. Another takes its place for a Model that has that library's settings.
"""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from weightcast.formats.core.roles import may_hold_denoiser
from weightcast.formats.registry.record import Format
from weightcast.models.config import CONFIG_NAME
from weightcast.models.file_names import (
    ADAPTER_STEM,
    DIFFUSERS_STEM,
    MISTRAL_FILES,
    OPEN_CLIP_FILES,
    OPEN_CLIP_SETTINGS,
)
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext
from weightcast.transforms.quantization.settings import MISTRAL_SETTINGS
from weightcast.transforms.runtime import Runtime, copies_side_files, must_suit

if TYPE_CHECKING:
    from weightcast.transforms.quantization.scheme import Scheme


class Transformers(Runtime):
    name = "transformers"
    formats = ("safetensors", "pytorch")

    def schemes(self) -> Mapping[str, "Scheme"]:
        from weightcast.transforms.quantization.quantizer import SCHEMES

        return SCHEMES

    def needs_diffusers_layout(self, model: Model, context: PlanContext) -> bool:
        """A known denoiser that borrows diffusers' config is of no use in any other layout."""
        is_lent = model.files_from and "_class_name" in (model.config or {}) and copies_side_files(context)
        if not (is_lent and may_hold_denoiser(model.tensors)) or model.has_pinned:
            return False
        from weightcast.families.diffusion.contents import Contents

        return Contents.of(model).denoiser is not None

    def lay_out(self, model: Model, context: PlanContext, *, text_only: bool) -> Sequence[Model]:
        if self.needs_diffusers_layout(model, context):
            from weightcast.transforms.denoiser_layout import in_diffusers_layout

            model = in_diffusers_layout(model, context)
        return super().lay_out(model, context, text_only=text_only)

    def for_model(self, model: Model, context: PlanContext) -> Runtime:
        return next((each for each in _LIBRARIES if each.loads(model, context.source.entry_of(model))), self)

    def weights_name(self, model: Model, format: Format, variant: str | None) -> tuple[str, str]:
        if model.stem == DIFFUSERS_STEM and model.files_from and _is_for_transformers(model):
            return format.folder_stem, format.folder_suffix
        return super().weights_name(model, format, variant)

    def ensure_loadable(self, model: Model, context: PlanContext) -> None:
        if model.config and copies_side_files(context) and must_suit("vllm", context):
            from weightcast.transforms.fitting.for_vllm import ensure_head_is_used, ensure_vllm_has

            ensure_vllm_has(model, context)
            ensure_head_is_used(model, context)


class Library(Runtime):
    """Unless it says otherwise, a library loads one file, and knows no variants."""

    loads_variants = False
    # The file that it looks for in each format, where that is not the usual one.
    files: ClassVar[Mapping[str, str]] = {}

    def loads(self, model: Model, entry: str) -> bool:
        """`entry` is the name of the source's weights file or index."""
        raise NotImplementedError

    def weights_name(self, model: Model, format: Format, variant: str | None) -> tuple[str, str]:
        if format.name in self.files and variant is None:
            return os.path.splitext(self.files[format.name])
        return super().weights_name(model, format, variant)

    def loads_shards(self, model: Model, format: Format, *, is_asked_for: bool) -> bool:
        return False


class Peft(Library):
    name = "peft"

    def loads(self, model: Model, entry: str) -> bool:
        return model.stem == ADAPTER_STEM


class Diffusers(Library):
    name = "diffusers"
    loads_variants = True

    def loads(self, model: Model, entry: str) -> bool:
        return "_class_name" in (model.config or {}) and not _is_for_transformers(model)

    def weights_name(self, model: Model, format: Format, variant: str | None) -> tuple[str, str]:
        return DIFFUSERS_STEM, format.folder_suffix

    def loads_shards(self, model: Model, format: Format, *, is_asked_for: bool) -> bool:
        """It finds the index of .bin files only with use_safetensors=False."""
        return format.name != "pytorch" or is_asked_for


class OpenClip(Library):
    name = "OpenCLIP"
    files = OPEN_CLIP_FILES

    def loads(self, model: Model, entry: str) -> bool:
        """Many repositories also have weights for transformers or timm, with a config for those."""
        return _has(model, OPEN_CLIP_SETTINGS) and (entry in self.files.values() or not _has(model, CONFIG_NAME))


class Timm(Library):
    name = "timm"

    def loads(self, model: Model, entry: str) -> bool:
        config = model.config or {}
        return "architecture" in config and ("pretrained_cfg" in config or {"num_classes", "input_size"} <= set(config))


class Mistral(Library):
    name = "Mistral's loader"
    files = MISTRAL_FILES

    def loads(self, model: Model, entry: str) -> bool:
        """Any training run may leave a params.json, so the weights must show it too: beside a config, in both ways."""
        if not _has(model, MISTRAL_SETTINGS):
            return False
        names = ("tok_embeddings.weight", ".attention.wq.weight")
        signs = entry.startswith("consolidated"), any(name.endswith(names) for name in model.tensors)
        return all(signs) if _has(model, CONFIG_NAME) else any(signs)

    def loads_shards(self, model: Model, format: Format, *, is_asked_for: bool) -> bool:
        """mistral-inference reads one file. vLLM also reads the shards that Mistral's largest models come in."""
        return format.name != "pytorch" and (is_asked_for or len(model.index.shards) > 1)


def _has(model: Model, file: str) -> bool:
    return model.folder + file in model.files


def _is_for_transformers(model: Model) -> bool:
    return not {"architectures", "transformers_version"}.isdisjoint(model.config or ())


_LIBRARIES = (Peft(), Diffusers(), OpenClip(), Timm(), Mistral())
RUNTIME = Transformers()
