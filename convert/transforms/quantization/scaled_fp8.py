"""ComfyUI's scaled FP8: one scale for each linear layer of a denoiser, and one mark for them all.

This is the oldest of its three spellings. New versions translate it, and old ones would ignore the others' scales.

ComfyUI 0.3.65 holds every linear layer in the type of the mark, and so rounds the dense ones to FP8. A mark in BF16
would avoid that, but the model would then take as much memory as in BF16.
"""

from collections.abc import Sequence
from dataclasses import replace

from weightcast.common.globs import Globs, shell_pattern
from weightcast.families.diffusion.contents import Contents
from weightcast.families.diffusion.denoiser import why_unknown
from weightcast.formats.common.errors import OptionError, UnsupportedError
from weightcast.formats.common.wording import counted
from weightcast.formats.core.roles import SCALED_FP8_MARK
from weightcast.formats.core.tensor import Tensor, computed, origin_of, readable_dtype, renamed
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import WIDE_FLOATS, DType
from weightcast.formats.ops.quantization.tensor_scale import fp8_with_one_scale
from weightcast.formats.streaming.values import Constant
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext, is_kept
from weightcast.transforms.cast import Cast, rounded
from weightcast.transforms.quantization.comfyui import LAYERS_KEY
from weightcast.transforms.quantization.scheme import Scheme, ensure_dense
from weightcast.transforms.quantization.weight_types import as_it_would_load, with_kept_tensors_rounded

# A mark of two elements asks for products in full precision. An empty one would let a GPU round the inputs to FP8
# too, for which there are no measured scales.
_MARK_LENGTH = 2


class ScaledFp8(Scheme):
    name = "fp8"
    gains_by_folding = False
    suits_denoisers = True

    def apply(
        self, models: Sequence[Model], keep: Globs, converter: DTypeConverter, context: PlanContext
    ) -> Sequence[Model]:
        contents = [Contents.of(model) for model in models]
        if not any(each.denoiser for each in contents):
            raise unknown_denoiser(models[0])
        return [
            self._quantized(model, each, keep, converter, context) if each.denoiser else model
            for model, each in zip(models, contents, strict=True)
        ]

    def _quantized(
        self, model: Model, contents: Contents, keep: Globs, converter: DTypeConverter, context: PlanContext
    ) -> Model:
        assert contents.denoiser
        ensure_dense(model)
        if context.tuner:
            raise OptionError("ComfyUI's FP8 has no scales to search for", "Leave out --tune and --imatrix.")
        model = with_kept_tensors_rounded(model, keep, converter)
        has_own_type = context.earlier(Cast).dtype is not None
        tensors: dict[str, Tensor] = {}
        scales: dict[str, Tensor] = {}
        for name, tensor in model.tensors.items():
            is_settled = tensor.marks.final_type or is_kept(tensor, keep)
            if contents.role_of(name).is_plain_linear and tensor.ndim == 2 and tensor.size and not is_settled:
                tensors[name], scales[name] = _codes_and_scale(as_it_would_load(tensor, None, converter))
                tensors[scales[name].name] = _ensure_free(scales[name], model)
            elif tensor.dtype is DType.F32 and origin_of(tensor).dtype not in WIDE_FLOATS and not has_own_type:
                # It was dequantized, and F32 would make the result larger than the model that it came from.
                tensors[name] = tensor if tensor.marks.final_type else rounded(tensor, DType.BF16, converter)
            else:
                tensors[name] = tensor
        if not scales:
            cause = "fp8 would quantize nothing: no linear layer is left that --keep and --cast don't match"
            raise UnsupportedError(cause, "Leave out --quantize, or keep fewer tensors.")
        share = sum(tensors[name].size for name in scales) / sum(each.size for each in model.tensors.values())
        context.note(
            "quantized",
            f"Quantized {counted(len(scales), 'linear layer')} of {contents.denoiser.family.title} to ComfyUI's "
            f"scaled FP8. They hold {share:.0%} of the parameters.",
        )
        mark = contents.denoiser.prefix + SCALED_FP8_MARK
        tensors[mark] = Tensor(mark, DType.F8_E4M3, (_MARK_LENGTH,), (1,), Constant(bytes(_MARK_LENGTH), mark))
        # Where this key is left over, ComfyUI does not look for the mark.
        metadata = {key: value for key, value in model.metadata.items() if key != LAYERS_KEY}
        made = [*scales, *(scale.name for scale in scales.values())]
        return replace(model, tensors=tensors, metadata=metadata).with_marks("scheme", dict.fromkeys(made, self.name))


def unknown_denoiser(model: Model) -> UnsupportedError:
    return UnsupportedError(
        "it is not a denoiser that weightcast knows, so it can't tell which layers may be quantized",
        f"{why_unknown(model.tensors, model.config)} "
        "Leave out --quantize. ComfyUI can round any model to FP8 as it loads it, with its setting weight_dtype.",
    )


def _codes_and_scale(weight: Tensor) -> tuple[Tensor, Tensor]:
    dtype = readable_dtype(weight)
    codes, scale = fp8_with_one_scale(weight.values, dtype, weight.name)
    name = weight.name.removesuffix("weight") + "scale_weight"
    # The codes also report what was lost in rounding the weights to this type.
    made = computed(weight, codes, DType.F8_E4M3, rounds_to=dtype)
    return made, renamed(computed(weight, scale, DType.F32, shape=()), name)


def _ensure_free(scale: Tensor, model: Model) -> Tensor:
    if (other := model.tensors.get(scale.name)) is not None:
        pattern = shell_pattern(origin_of(other).name)
        remedy = f"If it is left over from an earlier quantization, add --exclude {pattern}."
        raise UnsupportedError("fp8 needs this name for itself", remedy, tensor=scale.name)
    return scale
