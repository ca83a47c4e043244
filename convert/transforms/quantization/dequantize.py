"""Applies a quantised checkpoint's scales, or else protects its weights and scales from being cast.

A plain cast of such a checkpoint would load without an error, and be wrong.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from weightcast.common.options import flag
from weightcast.formats.common.errors import Error, located
from weightcast.formats.common.wording import counted, listed
from weightcast.formats.core.tensor import Tensor, computed, origin_of
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import DType
from weightcast.models.config import CONFIG_NAME, config_dtype, read_config
from weightcast.models.model import Model
from weightcast.transforms.base import Arithmetic, PlanContext
from weightcast.transforms.quantization.fp8 import COMFY_METADATA, ScaledWeights, may_need_config
from weightcast.transforms.quantization.packed import refusal_if_packed
from weightcast.transforms.quantization.settings import as_dequantized, scheme_in, scheme_in_side_files


@dataclass(frozen=True, eq=False, repr=False)
class Dequantize(Arithmetic):
    """It judges a Model by its unselected tensors too, so that leaving the scales out can't hide them."""

    dequantize: bool = flag("Apply the scales of an FP8 checkpoint, and remove them.", reads_config=True)

    def apply_to_all(self, models: Sequence[Model], context: PlanContext) -> Sequence[Model]:
        results = super().apply_to_all(models, context)
        if self.dequantize and all(result is model for result, model in zip(results, models, strict=True)):
            context.warn("--dequantize found no scaled FP8 weights.")
        return results

    def apply(self, model: Model, context: PlanContext) -> Model:
        tensors = {**model.tensors, **model.unselected}
        config = model.config
        scheme = scheme_in(config)
        if not scheme and may_need_config(tensors):
            try:
                if config is None and not context.source.is_model_folder:
                    config, _ = read_config(model.place.child(CONFIG_NAME)) or (None, b"")
                scheme = scheme_in(config) or scheme_in_side_files(model.place)
            except Error as unreadable:
                # That file may have nothing to do with these weights, and a change of format does not need it.
                return self._refuse_changes(model, unreadable)
        if refusal := refusal_if_packed(tensors, scheme):
            return self._refuse_changes(model, refusal)
        weights = ScaledWeights(tensors, scheme)
        if not self.dequantize:
            if orphans := [origin_of(tensors[name]).name for name in weights.without_their_scales(model.tensors)]:
                context.warn(f"The scales of {listed(orphans)} were left out, and the weights mean nothing alone.")
            return replace(model, pinned=weights.refusals_to_cast())
        for name, error in weights.refusals_to_dequantize().items():
            if name in model.tensors:
                raise error.at(tensor=origin_of(tensors[name]).name)
        return self._apply_scales(model, weights, config_dtype(config), context) if weights.scale_names else model

    def _refuse_changes(self, model: Model, refusal: Error) -> Model:
        if self.dequantize:
            raise refusal
        return replace(model, pinned=dict.fromkeys(model.tensors, refusal))

    def _apply_scales(self, model: Model, weights: ScaledWeights, dtype: DType | None, context: PlanContext) -> Model:
        converter = DTypeConverter(self.on_overflow)
        tensors: dict[str, Tensor] = {}
        removed = []
        for name, tensor in model.tensors.items():
            if name in weights.auxiliaries:
                removed.append(origin_of(tensor).name)
            elif name in weights.scale_names:
                with located(tensor=origin_of(tensor).name):
                    values = weights.dequantized(name, converter)
                    if weights.has_guessed_blocks(name):
                        context.warn(
                            "No config.json gives the size of the FP8 blocks, so the usual 128 by 128 was assumed."
                        )
                tensors[name] = computed(tensor, values, DType.F32, rounds_to=dtype)
            else:
                tensors[name] = tensor
        context.note(f"Applied the FP8 scales, and removed {counted(len(removed), 'tensor')}: {listed(removed)}.")
        metadata = {key: value for key, value in model.metadata.items() if key != COMFY_METADATA}
        return as_dequantized(replace(model, tensors=tensors, metadata=metadata), context)
