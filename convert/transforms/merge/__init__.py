"""Declares --average and --adapter. The code behind them is imported only when they are given."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import fsum

from weightcast.common.options import PATHS, REALS, option
from weightcast.formats.common.errors import DamagedError, OptionError
from weightcast.formats.common.remarks import Remark
from weightcast.formats.common.wording import counted
from weightcast.formats.core.tensor import origin_of
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.models.model import Model
from weightcast.transforms.base import Arithmetic, Outcome, PlanContext
from weightcast.transforms.merge.unmerged import judge_adapters_beside

# Weights such as 0.1, 0.2 and -0.3 cancel, although their sum in floats is not quite zero.
_CANCELLED = 1e-9


@dataclass(frozen=True, eq=False)
class Merge(Arithmetic):
    """The mean is taken first, and then each adapter is merged into the result of the one before."""

    average: tuple[str, ...] = option(
        PATHS, "PATH", "Take the mean of the source and this checkpoint.", reads_config=True
    )
    average_weights: tuple[float, ...] = option(
        REALS, "W,W,...", "Weights for the source and each --average. They are divided by their sum."
    )
    adapter: tuple[str, ...] = option(PATHS, "PATH", "Merge this LoRA adapter into the weights.", reads_config=True)
    adapter_scale: tuple[float, ...] = option(REALS, "X", "The strength of each --adapter, in order. The default is 1.")

    def __post_init__(self) -> None:
        scales, weights = self.adapter_scale, self.average_weights
        if scales and not self.adapter:
            raise OptionError(
                "--adapter-scale needs an --adapter to merge",
                "An adapter that stays apart gets its strength where it is loaded, as by llama.cpp's --lora-scaled.",
            )
        if scales and len(scales) != len(self.adapter):
            raise OptionError(
                f"--adapter-scale has {counted(len(scales), 'number')} for {counted(len(self.adapter), 'adapter')}",
                "Give one for each --adapter, in the same order. 1 is the strength that it was trained at.",
            )
        if weights and not self.average:
            raise OptionError("--average-weights needs an --average", "Name the other checkpoints with that.")
        if weights and len(weights) != (count := len(self.average) + 1):
            raise OptionError(
                f"--average-weights has {counted(len(weights), 'number')} for {count} checkpoints",
                "Give one for the source, and then one for each --average.",
            )
        if weights and abs(fsum(weights)) <= _CANCELLED * max(map(abs, weights)):
            raise OptionError(
                "--average-weights are divided by their sum, which is 0",
                "To add the difference of two checkpoints to the source, give 1,1,-1.",
            )

    def apply_to_all(self, models: Sequence[Model], context: PlanContext) -> Sequence[Model]:
        if self.average:
            from weightcast.transforms.merge.average import averaged

            models = averaged(models, self.average, self.average_weights, DTypeConverter(self.on_overflow), context)
        if self.adapter:
            models = self._with_adapters(models, context)
        judge_adapters_beside(models, context)
        return models

    def _with_adapters(self, models: Sequence[Model], context: PlanContext) -> Sequence[Model]:
        """Experts that their makers publish in MXFP4 are decoded for the merge, and then go back to that layout."""
        from weightcast.transforms.adapters.apply import with_adapters

        converter, scales = DTypeConverter(self.on_overflow), self.adapter_scale or [1.0] * len(self.adapter)
        if not any(model.has_pinned for model in models):
            return with_adapters(models, self.adapter, scales, converter, context)
        from weightcast.transforms.quantization import mxfp4_stacks as stacks

        packed = {model.folder: model for model in models if stacks.stays_packed(model, context)}
        models = [
            stacks.unpacked_for_merging(each, converter, context) if each.folder in packed else each for each in models
        ]
        return [
            stacks.repacked(each, packed[each.folder], converter, context) if each.folder in packed else each
            for each in with_adapters(models, self.adapter, scales, converter, context)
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
