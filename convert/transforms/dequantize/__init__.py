"""Makes a quantized checkpoint's weights dense, or else protects its weights and scales from being cast.

A plain cast of such a checkpoint would load without an error, and be wrong.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from weightcast.common.options import flag
from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.remarks import Remark
from weightcast.formats.common.wording import counted
from weightcast.formats.core.tensor import as_numbers, origin_of
from weightcast.formats.dtypes.converter import OverflowPolicy
from weightcast.formats.ops.quantization.findings import ScaleNotFinite
from weightcast.models.model import Model
from weightcast.transforms.base import Arithmetic, Outcome, PlanContext
from weightcast.transforms.quantization.schemes import signs_in
from weightcast.transforms.quantization.settings import scheme_in
from weightcast.transforms.runtime import runtime_for, runtime_of

# These say how the blocks were made.
_STALE_KEYS = ("general.quantization_version", "general.quantized_by", "quantize.")


@dataclass(frozen=True, eq=False)
class Dequantize(Arithmetic):
    """It judges a Model by its unselected tensors too, so that leaving the scales out can't hide them."""

    dequantize: bool = flag("Make quantized weights dense: FP8, GPTQ, AWQ, GGUF, NF4 and more.", reads_config=True)

    def apply_to_all(self, models: Sequence[Model], context: PlanContext) -> Sequence[Model]:
        if (runtime := runtime_of(context.source.index.format)) is not runtime_for(context):
            models = [runtime.with_true_shapes(model, context) for model in models]
        results = super().apply_to_all(models, context)
        if self.dequantize and all(result is model for result, model in zip(results, models, strict=True)):
            context.warn("nothing-to-dequantize", "--dequantize found no quantized weights.")
        return results

    def apply(self, model: Model, context: PlanContext) -> Model:
        if not any(tensor.block_type for tensor in model.tensors.values()):
            kept = model if self.dequantize else runtime_for(context).with_own_blocks(model, context)
            return self._apply_schemes(kept, context)
        if self.dequantize:
            return _with_blocks_decoded(model, self.on_overflow, context)
        return _with_blocks_pinned(model)

    def _apply_schemes(self, model: Model, context: PlanContext) -> Model:
        shown, is_doubtful = signs_in({**model.tensors, **model.unselected} if model.unselected else model.tensors)
        if not (shown or is_doubtful or scheme_in(model.config)):
            return model
        from weightcast.transforms.dequantize import checkpoint

        if self.dequantize:
            return checkpoint.dequantized(model, shown, self.on_overflow, context)
        return checkpoint.protected(model, shown, context)

    def review(self, outcome: Outcome) -> Iterator[Remark]:
        _refuse_scales_not_finite(outcome)
        if self.dequantize:
            from weightcast.transforms.dequantize.gptq import warnings_about_zero_points

            yield from warnings_about_zero_points(outcome)


def _refuse_scales_not_finite(outcome: Outcome) -> None:
    if names := list(dict.fromkeys(origin_of(tensor).name for tensor in outcome.found(ScaleNotFinite))):
        others = f", as in {counted(len(names) - 1, 'other tensor')}" if len(names) > 1 else ""
        raise DamagedError(
            f"one of its scales is NaN or infinite{others}, so its values can't be recovered",
            "Download the checkpoint again. If it is the same, quantize the original model anew.",
            tensor=names[0],
        )


def _with_blocks_decoded(model: Model, on_overflow: OverflowPolicy, context: PlanContext) -> Model:
    kinds = [str(tensor.block_type) for tensor in model.tensors.values() if tensor.block_type]
    saturate = on_overflow == "saturate"
    tensors = {name: as_numbers(each, saturate=saturate, checks_scales=True) for name, each in model.tensors.items()}
    context.note(
        "dequantized", f"Dequantized {counted(len(kinds), 'tensor')} from {', '.join(sorted(set(kinds)))} blocks."
    )
    metadata = {key: value for key, value in model.metadata.items() if not key.startswith(_STALE_KEYS)}
    return replace(model, tensors=tensors, metadata=metadata)


def _with_blocks_pinned(model: Model) -> Model:
    """A cast then can't pass over them in silence."""
    pinned = {
        name: UnsupportedError(
            f"its values are stored in {tensor.block_type} blocks, which a plain cast would leave as they are",
            "Pass --dequantize to decode them, or drop the cast to copy the blocks.",
        )
        for name, tensor in model.tensors.items()
        if tensor.block_type
    }
    return model.with_marks("pinned", pinned)
