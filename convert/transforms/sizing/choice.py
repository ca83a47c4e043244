"""Chooses the types for --fit, and makes sure that the output stays within the size.

The size of a choice is never estimated. The rest of the plan is rehearsed with it, and every file is counted.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from weightcast.common.extras import require
from weightcast.common.globs import Globs
from weightcast.formats.common.errors import OptionError, UnsupportedError
from weightcast.formats.common.wording import byte_size, counted
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext, Rehearsal
from weightcast.transforms.quantization.scheme import ensure_dense
from weightcast.transforms.runtime import runtime_for
from weightcast.transforms.sizing import Budget
from weightcast.transforms.sizing.allocation import Offer, allocate
from weightcast.transforms.sizing.menu import Candidate, TypeMenu

# Of the matrices that differ only in their numbers, no more than this are measured. No model has as many layers.
_MOST_MEASURED_ALIKE = 256
_MOST_GROUPS_SHOWN = 24

# The name of a candidate for each tensor, whose own name begins with its component's folder.
Types = Mapping[str, str]


def fitted(
    models: Sequence[Model], budget: Budget, keep: Globs, converter: DTypeConverter, context: PlanContext
) -> Sequence[Model]:
    if (menu := runtime_for(context).type_menu()) is None:
        raise OptionError(
            f"--fit is for GGUF and MLX, since {runtime_for(context).name} takes no such mix of types",
            "End the destination with .gguf, or pass --runtime mlx. Or pass --quantize in place of --fit.",
        )
    require("tune", "numba")
    fit = _Fit(models, budget, menu, keep, converter, context)
    if budget.types is not None:
        return fit.with_types(fit.given(budget.types), context)
    assert context.rehearsal
    return fit.with_types(fit.chosen(context.rehearsal), context)


@dataclass(frozen=True)
class _Fit:
    models: Sequence[Model]
    budget: Budget
    menu: TypeMenu
    keep: Globs
    converter: DTypeConverter
    context: PlanContext

    @cached_property
    def candidates(self) -> dict[str, dict[str, Candidate]]:
        """A vision part is small, and loses much when it is quantized, so it has none."""
        found = {}
        for model in self._without_projector(self.models):
            ensure_dense(model)
            for name, candidates in self.menu.candidates(model, self.keep).items():
                found[model.folder + name] = {each.name: each for each in candidates}
        return found

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        models = self._without_projector(self.models)
        return {model.folder + name: tensor for model in models for name, tensor in model.tensors.items()}

    @cached_property
    def weights(self) -> int:
        return max(sum(tensor.size for tensor in self.tensors.values()), 1)

    @cached_property
    def limit(self) -> int:
        return self.budget.bytes_for(self.weights)

    @cached_property
    def smallest(self) -> Types:
        return {name: min(each.values(), key=lambda kind: kind.nbytes).name for name, each in self.candidates.items()}

    @staticmethod
    def _without_projector(models: Sequence[Model]) -> list[Model]:
        return [model for model in models if not model.is_projector]

    def with_types(self, types: Types, context: PlanContext) -> Sequence[Model]:
        def typed(model: Model) -> Model:
            own = {name: types[model.folder + name] for name in model.tensors if model.folder + name in types}
            return self.menu.with_types(model, own, self.keep, self.converter, context)

        return [model if model.is_projector else typed(model) for model in self.models]

    def given(self, types: Types) -> Types:
        """A type that --fit could not have chosen is passed over, and so shows as a difference."""
        chosen = {**self.smallest} | {
            name: kind for name, kind in types.items() if kind in self.candidates.get(name, ())
        }
        if (size := self._bytes_of(chosen)) > self.limit:
            cause = f"the converted matrices alone take {size:,} bytes, and --fit allows {self.limit:,}"
            raise OptionError(cause, "Pass the size that the model was converted with.")
        self.context.note("fitted", "For --fit, each tensor was given the type that it has in the converted model.")
        return chosen

    def chosen(self, rehearsal: Rehearsal) -> Types:
        """With no bytes to spare, each tensor gets its smallest type, so the least size is always reached."""

        def size_with(types: Types) -> int:
            models = self.with_types(types, trial := self.context.for_trial())
            return rehearsal.size_of(models if self.budget.nbytes else self._without_projector(models), trial)

        dense = {name: max(each.values(), key=lambda kind: kind.nbytes).name for name, each in self.candidates.items()}
        if self._bytes_of(dense) <= self.limit and (size := size_with(dense)) <= self.limit:
            self._note("Nothing had to be quantized", dense, size)
            return dense
        if (least := size_with(self.smallest)) > self.limit:
            raise self._too_small(least)
        offers, spare, step = self._offers(rehearsal), self.limit - least, 1
        # Shards and config entries come and go with the types, so the first choice may be a little too large.
        while True:
            chosen = zip(offers, allocate(list(offers.values()), spare), strict=True) if spare > 0 else ()
            types = {**self.smallest, **{name: offer.name for name, offer in chosen}}
            if (size := size_with(types)) <= self.limit:
                break
            spent = self._bytes_of(types) - self._bytes_of(self.smallest)
            spare, step = spent - max(size - self.limit, step), 8 * step
        self._describe(types, size)
        return types

    def _bytes_of(self, types: Types) -> int:
        return sum(self.candidates[name][kind].nbytes for name, kind in types.items())

    def _offers(self, rehearsal: Rehearsal) -> dict[str, list[Offer]]:
        """For each tensor that has a choice."""
        from weightcast.transforms.sizing.damage import Judge
        from weightcast.transforms.sizing.samples import Sample, judge_samples

        alike: dict[object, list[str]] = {}
        for name, candidates in self.candidates.items():
            if len(candidates) > 1:
                tensor = self.tensors[name]
                alike.setdefault((_without_numbers(name), tensor.shape, tensor.dtype), []).append(name)
        stand_ins: dict[str, Tensor] = {}
        for names in alike.values():
            stride = -(-len(names) // _MOST_MEASURED_ALIKE)
            stand_ins |= {name: self.tensors[names[at - at % stride]] for at, name in enumerate(names)}
        # In the Model's order, neighbours share the scales that were folded into them.
        measured = {each: self.candidates[name] for name, each in self.tensors.items() if stand_ins.get(name) is each}
        judge = Judge(self.tensors.values())

        def offers_for(sample: Sample) -> list[Offer]:
            return judge.offers(sample, measured[sample.tensor].values())

        offers = dict(zip(measured, judge_samples(list(measured), offers_for, rehearsal.tuning), strict=True))
        return {name: offers[tensor] for name, tensor in stand_ins.items()}

    def _too_small(self, least: int) -> UnsupportedError:
        hundredths = -(-800 * least // self.weights)
        figure = str(least) if self.budget.nbytes else f"{hundredths // 100}.{hundredths % 100:02}bpw"
        remedy = f"Pass --fit {figure} or more, and expect a poor model at the least size."
        if self.budget.nbytes and any(model.is_projector for model in self.models):
            remedy += " The vision part counts too, unless --text-only leaves it out."
        if self.keep:
            remedy += " Keeping fewer tensors also makes room."
        cause = f"the model can't be made to fit {self.limit:,} bytes, since it takes at least {least:,}"
        return UnsupportedError(f"{cause} ({byte_size(least)})", remedy)

    def _note(self, beginning: str, types: Types, size: int) -> None:
        has_projector = any(model.is_projector for model in self.models)
        part = f", {'with' if self.budget.nbytes else 'without'} the vision part" * has_projector
        text = f"{beginning}. The output takes {size:,} of {counted(self.limit, 'byte')}{part}."
        self.context.note("fitted", text, size=size, limit=self.limit, types=dict(types))

    def _describe(self, types: Types, size: int) -> None:
        known = [self.tensors[name].marks.importance for name in types]
        basis = "the weights alone"
        if any(each and each.sensitivity for each in known):
            basis = "the gradients in the importance matrix"
        elif any(each and each.columns and not each.is_guess for each in known):
            basis = "the importance matrix"
        self._note(f"Chose each tensor's type by {basis}", types, size)
        groups: dict[str, Counter[str]] = {}
        for name, kind in types.items():
            groups.setdefault(_without_numbers(name).split("*.", 1)[-1].removesuffix(".weight"), Counter())[kind] += 1
        choices = [f"{name}: {_describe_counts(counts)}" for name, counts in groups.items()]
        shown = "; ".join(choices[:_MOST_GROUPS_SHOWN]) + "; ..." * (len(choices) > _MOST_GROUPS_SHOWN)
        self.context.note("quantized", f"The types are {shown}.")


def _without_numbers(name: str) -> str:
    return re.sub(r"(?<![0-9A-Za-z])[0-9]+", "*", name)


def _describe_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {kind}" if len(counts) > 1 else kind for kind, count in counts.most_common())
