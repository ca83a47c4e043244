"""--imatrix and --tune, in three steps: before the runtime's layout, before quantizing, and after it.

The code that does the work is imported only when one of the options is given.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from weightcast.common.globs import Globs
from weightcast.common.options import PATH, flag, option
from weightcast.formats.common.errors import OptionError
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext, Transform
from weightcast.transforms.merge import Merge
from weightcast.transforms.quantization.quantize import Quantizing

# The metadata of a model with folded scales has this key. The first value says that its original alone gives them.
FOLDED_KEY = "weightcast.folded"
BY_WEIGHTS, BY_OPTIONS = "by its weights", "by its weights and options"


@dataclass(frozen=True, eq=False)
class Tune(Quantizing):
    """Opens the importance matrix and folds scales, while the tensors still have their family's names."""

    imatrix: str | None = option(PATH, "FILE", "Weigh rounding errors by this importance matrix.")
    tune: bool = flag("Lose less in quantizing: search for scales, and rebalance neighbouring layers.")

    @property
    def is_tuning(self) -> bool:
        return bool(self.tune or self.fit)

    def apply_to_all(self, models: Sequence[Model], context: PlanContext) -> Sequence[Model]:
        if context.earlier(Merge).adapter and any(FOLDED_KEY in model.metadata for model in models):
            text = "The base was tuned, so only an adapter that was trained on it fits, and none for its original."
            context.warn("tuned", f"{text} Merge such an adapter into the original, and tune in the same command.")
        if self.imatrix is None and not self.is_tuning:
            return models
        if self.quantize and not self.quantize.is_searched:
            raise OptionError(
                f"{self.quantize.name} has so few scales that neither --imatrix nor --tune can improve it",
                "Leave them out, or pass --quantize fp8_dynamic.",
            )
        from weightcast.transforms.tuning.tuner import Tuner

        context.tuner = tuner = Tuner(models, self.imatrix, context)
        if self.is_tuning and self.quantize and not self.quantize.gains_by_folding:
            context.note("not-folded", f"Folded nothing, since {self.quantize.name} would not gain by it.")
        elif self.is_tuning and not self._has_room_for(models):
            return [_recorded(*tuner.folded(model, self.keep)) for model in models]
        return models

    def _has_room_for(self, models: Sequence[Model]) -> bool:
        """Whether --fit leaves the weights about as they are, so that folding would only round them again."""
        tensors = [tensor for model in models for tensor in model.tensors.values()]
        room = self.fit.bytes_for(sum(each.size for each in tensors)) if self.fit else -1
        return room >= sum(each.nbytes for each in tensors)


def _recorded(model: Model, has_changed: bool, is_by_weights: bool) -> Model:
    # A model that is folded a second time has other scales than its original gives.
    record = {FOLDED_KEY: BY_WEIGHTS if is_by_weights and FOLDED_KEY not in model.metadata else BY_OPTIONS}
    return replace(model, metadata={**model.metadata, **record}) if has_changed else model


class FoldAgain(Transform):
    """For `diff`, which is to compare values with those of a model that was folded by its weights."""

    remarks_on_files = True

    def apply_to_all(self, models: Sequence[Model], context: PlanContext) -> Sequence[Model]:
        from weightcast.transforms.tuning.tuner import Tuner

        tuner = Tuner(models, None, context)
        return [_recorded(*tuner.folded(model, Globs((), "--keep"))) for model in models]


class MarkImportance(Transform):
    """Each matrix gets `marks.importance`, which makes a scheme search for its scales."""

    needs_output = True

    def apply(self, model: Model, context: PlanContext) -> Model:
        return context.tuner.marked(model) if context.tuner else model


class RecordTuning(Transform):
    """Only now is it known which tensors are quantized, whichever option chose them."""

    needs_output = True

    def apply_to_all(self, models: Sequence[Model], context: PlanContext) -> Sequence[Model]:
        return context.tuner.recorded(models, context) if context.tuner else models
