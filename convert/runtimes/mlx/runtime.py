"""mlx-lm as a runtime. Each direction of its layout is imported only when it is taken."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from weightcast.families.family import Fields, family_named, family_of
from weightcast.formats.common.errors import OptionError, UnsupportedError
from weightcast.formats.core.tensor import Tensor, origin_of
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.registry.record import Format
from weightcast.models.config import CONFIG_NAME, Config
from weightcast.models.file_names import ADAPTER_STEM
from weightcast.models.model import Model
from weightcast.runtimes.mlx.layout import MLX, is_in_mlx_lm, layout_of, placed_rules
from weightcast.transforms.base import Outcome, PlanContext
from weightcast.transforms.runtime import Change, Placed, Runtime, runtime_for, runtime_of_model

if TYPE_CHECKING:
    from weightcast.transforms.quantization.scheme import Scheme
    from weightcast.transforms.sizing.menu import TypeMenu

_TYPES = (DType.F32, DType.F16, DType.BF16, DType.U32, DType.U8)


class Mlx(Runtime):
    name = MLX
    puts_outputs_first = True
    loads_variants = False
    scaled_8_bit_scheme = "8bit"
    usual_4_bit_scheme = "4bit"

    def takes(self, model_type: str) -> bool:
        return (family := family_named(model_type)) is not None and is_in_mlx_lm(family)

    def schemes(self) -> Mapping[str, "Scheme"]:
        from weightcast.runtimes.mlx.schemes import SCHEMES

        return SCHEMES

    def type_menu(self) -> "TypeMenu":
        from weightcast.runtimes.mlx.menu import MlxMenu

        return MlxMenu()

    def lay_out(self, model: Model, context: PlanContext, *, text_only: bool) -> Sequence[Model]:
        if model.stem == ADAPTER_STEM:
            remedy = "Name its base as the source, and merge it with --adapter."
            raise UnsupportedError("this is an adapter, and --runtime mlx writes whole models", remedy)
        if not (context.output and context.output.is_folder):
            raise OptionError("mlx-lm loads only a folder", "Name a folder as the destination.")
        if model.config is None or model.folder + CONFIG_NAME not in model.files:
            remedy = "Name the model's folder as the source, or take its files with --files-from."
            raise UnsupportedError(f"mlx-lm needs a {CONFIG_NAME}, and there is none to write", remedy)
        if model.has_pinned and runtime_of_model(model) is self:
            return [model]
        if model.has_pinned:
            from weightcast.runtimes.mlx.mxfp4 import for_mlx_with_codes

            return [for_mlx_with_codes(model, model.config, context, text_only)]
        from weightcast.runtimes.mlx.to_mlx import for_mlx

        return [for_mlx(model, model.config, context, text_only)]

    def metadata_for(
        self, model: Model, kept: Mapping[str, Any], given: Mapping[str, Any], context: PlanContext
    ) -> dict[str, Any]:
        return super().metadata_for(model, kept, {"format": MLX, **given}, context)

    def weights_name(self, model: Model, format: Format, variant: str | None) -> tuple[str, str]:
        return super().weights_name(replace(model, stem="model"), format, variant)

    def ensure_loadable(self, model: Model, context: PlanContext) -> None:
        if tensor := next((each for each in model.tensors.values() if each.dtype not in _TYPES), None):
            remedy = "Pass --dtype bf16, f16 or f32, and for a smaller model add --quantize 8bit."
            raise UnsupportedError(f"mlx-lm can't compute in {tensor.dtype}", remedy, tensor=origin_of(tensor).name)

    def review(self, outcome: Outcome) -> None:
        from weightcast.runtimes.strictness import refuse_broken_tie

        refuse_broken_tie(outcome)

    def placed_rules(self, config: Config) -> Iterable[Placed]:
        family = family_of(config)
        return placed_rules(Fields(config, family)) if family and is_in_mlx_lm(family) else ()

    def changed_as_laid_out(
        self, tensors: Mapping[str, Tensor], config: Config, changes: dict[str, Change]
    ) -> dict[str, Tensor]:
        from weightcast.runtimes.mlx.changes import changed_as_laid_out

        return changed_as_laid_out(tensors, config, changes)

    def copies_tied_head(self, config: Config) -> bool:
        return (family := family_of(config)) is not None and layout_of(family).needs_head

    def reworked(self, model: Model, config: Config) -> Iterable[str]:
        from weightcast.runtimes.mlx.from_mlx import rules_to_undo

        return [name for placed in rules_to_undo(model, config) if placed.rule.operations for name in placed.names]

    def restore(self, model: Model, context: PlanContext) -> Sequence[Model]:
        if model.has_pinned:
            # Without --runtime, a quantized folder is copied, and stays one for MLX.
            if (wanted := runtime_for(context)) is self or not (context.output and context.output.runtime):
                return [model]
            raise UnsupportedError(
                f"the checkpoint is quantized for MLX, which {wanted.name} can't load", "Add --dequantize."
            )
        if model.config is None:
            return [model]
        from weightcast.runtimes.mlx.from_mlx import restored

        return [restored(model, model.config, context)]


RUNTIME = Mlx()
