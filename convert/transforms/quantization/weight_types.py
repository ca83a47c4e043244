"""The types that weights have by the time that they are quantized, or kept dense."""

from dataclasses import replace

from weightcast.common.globs import Globs
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.core.tensor import Tensor, origin_of, readable_dtype
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import CASTABLE, DType
from weightcast.models.model import Model
from weightcast.transforms.base import is_kept
from weightcast.transforms.cast import rounded


def with_kept_tensors_rounded(model: Model, keep: Globs, converter: DTypeConverter) -> Model:
    """A cast leaves a kept tensor in F32 if it was dequantized. Here keeping only means that it is not quantized."""
    kept = {
        name: rounded(tensor, tensor.rounds_to, converter)
        for name, tensor in model.tensors.items()
        if tensor.rounds_to and is_kept(tensor, keep)
    }
    return replace(model, tensors={**model.tensors, **kept}) if kept else model


def as_it_would_load(weight: Tensor, loaded_as: DType | None, converter: DTypeConverter) -> Tensor:
    """Scales have the weights' type, and a loader rounds them to the config's. So a wider weight is rounded first."""
    if refusal := weight.values.refusal():
        raise refusal.at(tensor=origin_of(weight).name)
    dtype = weight.dtype or readable_dtype(weight)
    if dtype not in CASTABLE or dtype.bits < 16:
        is_float = dtype in CASTABLE
        remedy = "Pass --dtype bf16 to widen it first." if is_float else "Start from the model's float weights."
        raise UnsupportedError(f"it is {dtype}, which can't be quantized", remedy, tensor=origin_of(weight).name)
    target = loaded_as if loaded_as and loaded_as.bits < dtype.bits else dtype
    return rounded(weight, DType.F32 if target is DType.F64 else target, converter)
