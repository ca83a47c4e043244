"""Declares --average and --adapter. The code behind them is imported only when they are given."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from weightcast.common.options import PATHS, option
from weightcast.formats.common.errors import DamagedError
from weightcast.formats.common.remarks import Remark
from weightcast.formats.common.wording import counted
from weightcast.formats.core.tensor import origin_of
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.models.model import Model
from weightcast.transforms.base import Arithmetic, Outcome, PlanContext
from weightcast.transforms.merge.unmerged import judge_adapters_beside


@dataclass(frozen=True, eq=False)
class Merge(Arithmetic):
    """The mean is taken first, and then each adapter is merged into the result of the one before."""

    average: tuple[str, ...] = option(
        PATHS, "PATH", "Take the mean of the source and this checkpoint.", reads_config=True
    )
    adapter: tuple[str, ...] = option(PATHS, "PATH", "Merge this LoRA adapter into the weights.", reads_config=True)

    def apply_to_all(self, models: Sequence[Model], context: PlanContext) -> Sequence[Model]:
        if self.average:
            from weightcast.transforms.merge.average import averaged

            models = averaged(models, self.average, DTypeConverter(self.on_overflow), context)
        if self.adapter:
            models = self._with_adapters(models, context)
        judge_adapters_beside(models, context)
        return models

    def _with_adapters(self, models: Sequence[Model], context: PlanContext) -> Sequence[Model]:
        """Experts that their makers publish in MXFP4 are decoded for the merge, and then go back to that layout."""
        from weightcast.transforms.adapters.apply import with_adapters

        converter = DTypeConverter(self.on_overflow)
        if not any(model.has_pinned for model in models):
            return with_adapters(models, self.adapter, converter, context)
        from weightcast.transforms.quantization import mxfp4_stacks as stacks

        packed = {model.folder: model for model in models if stacks.stays_packed(model, context)}
        models = [
            stacks.unpacked_for_merging(each, converter, context) if each.folder in packed else each for each in models
        ]
        return [
            stacks.repacked(each, packed[each.folder], converter, context) if each.folder in packed else each
            for each in with_adapters(models, self.adapter, converter, context)
        ]

    def review(self, outcome: Outcome) -> Iterable[Remark]:
        if self.average or self.adapter:
            _refuse_spoiled_values(outcome)
        if self.adapter:
            from weightcast.transforms.adapters.apply import judge_updates

            yield from judge_updates(outcome, self.adapter)
            if any(tensor.marks.scheme for model in outcome.models for tensor in model.tensors.values()):
                from weightcast.transforms.quantization.mxfp4_stacks import warnings_of_erased_updates

                yield from warnings_of_erased_updates(outcome)
        if self.average:
            from weightcast.transforms.merge.average import warnings_of_differences

            yield from warnings_of_differences(outcome)


def _refuse_spoiled_values(outcome: Outcome) -> None:
    from weightcast.formats.ops.merging.checks import Spoiled

    if spoiled := outcome.found(Spoiled):
        first, *others = spoiled
        more = f", and to {counted(len(others), 'more tensor')}" if others else ""
        raise DamagedError(
            f"a NaN or infinity in what is merged would reach this tensor{more}",
            "Training may have diverged. `weightcast inspect --stats` shows which input holds such values.",
            tensor=origin_of(first).name,
        )
