"""Keeps an update from being rounded back onto the FP8 values that it was added to.

Those are 6% or more apart, and an update is mostly far smaller. Nearly every weight would then be what it was before.
"""

from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.core.tensor import origin_of
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext, Transform
from weightcast.transforms.merge import Merge


class KeepUpdates(Transform):
    """This runs after the cast, which may have given the merged tensors a wider type."""

    leaves_tensors_alone = True

    def apply(self, model: Model, context: PlanContext) -> Model:
        if not context.earlier(Merge).adapter:
            return model
        from weightcast.transforms.merge.operands import is_fp8_again

        for tensor in model.tensors.values():
            if is_fp8_again(tensor) and not tensor.marks.pinned and not tensor.marks.scheme:
                raise UnsupportedError(
                    f"the base is {tensor.dtype}, and rounding the result to that would erase most of the update",
                    "Add --dtype bf16. For a result in FP8, merge into the weights from before they were cast.",
                    tensor=origin_of(tensor).name,
                )
        return model
