"""Gives each float tensor its dtype, and updates the config to match. cast_losses.py judges what the rounding lost."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from weightcast.common.arguments import Rules, as_pairs
from weightcast.common.globs import Globs
from weightcast.common.options import RULES, TEXT, option
from weightcast.formats.common.errors import Error, OptionError, UnsupportedError
from weightcast.formats.common.remarks import Remark
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.core.roles import may_hold_denoiser
from weightcast.formats.core.tensor import Tensor, computed, origin_of, origins_of, readable_dtype
from weightcast.formats.dtypes.blocks import BlockType
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import CASTABLE, DType, castable
from weightcast.formats.ops.cast import Losses, cast
from weightcast.models import file_names
from weightcast.models.config import CONFIG_NAME, Config, config_in, with_dtype
from weightcast.models.model import Model
from weightcast.transforms.base import Keeping, Outcome, PlanContext, is_kept
from weightcast.transforms.runtime import runtime_for, source_layout

_BLOCK_NAME = r"(?i)i?q\d_"


class CastRules(NamedTuple):
    """The patterns of --cast, and the type that each asks for."""

    globs: Globs
    targets: tuple[DType | BlockType, ...]

    @classmethod
    def parse(cls, given: Rules, flag: str) -> "CastRules":
        rules = as_pairs(given, flag, "GLOB=DTYPE")
        return cls(Globs([pattern for pattern, _ in rules], flag), tuple(_type_named(name) for _, name in rules))


def _parse_dtype(given: str, flag: str) -> DType:
    if re.match(_BLOCK_NAME, str(given)):
        raise OptionError(f"{quoted(given)} is a scheme of GGUF, and not a dtype", f"Pass --quantize {given} instead.")
    return castable(given)


def _type_named(name: str) -> DType | BlockType:
    from weightcast.formats.dtypes.blocks import DECODABLE, TYPES

    kind = next((each for each in TYPES.values() if str(each) == str(name).upper()), None)
    if kind in DECODABLE:
        return kind
    if (isinstance(kind, BlockType) and kind.values > 1) or re.match(_BLOCK_NAME, str(name)):
        choices = ", ".join(each.name.lower() for each in DECODABLE)
        raise OptionError(f"--cast can't make {quoted(name)} blocks", f"The block types to choose from are {choices}.")
    return castable(name)


@dataclass(frozen=True, eq=False)
class Cast(Keeping):
    """--keep beats --cast, whose first match beats what the model needs in F32, which beats --dtype.

    Only a type that the output's loader can't do without beats them all. Values computed in F32 are rounded here, and
    only here. A block type is only recorded, and `EncodeBlocks` makes the blocks.
    """

    dtype: DType | None = option(
        TEXT, "TYPE", "Cast float tensors: bf16, f16, f32, f64, f8_e4m3, f8_e5m2, ...", _parse_dtype
    )
    cast: CastRules = option(RULES, "GLOB=TYPE", "Cast tensors that match. The first rule wins.", CastRules.parse)

    def apply_to_all(self, models: Sequence[Model], context: PlanContext) -> Sequence[Model]:
        if self.keep or self.cast.globs:
            names = [each.name for model in models for tensor in model.tensors.values() for each in origins_of(tensor)]
            context.count([*self.keep.count(names), *self.cast.globs.count(names)])
        return super().apply_to_all(models, context)

    def apply(self, model: Model, context: PlanContext) -> Model:
        for tensor in model.tensors.values():
            # A cast must not pass over blocks in silence.
            refusal = tensor.block_type and tensor.marks.pinned
            if refusal and (self.dtype or self._by_rule(tensor)) and not is_kept(tensor, self.keep):
                raise refusal.at(tensor=origin_of(tensor).name)
        converter = DTypeConverter(self.on_overflow)
        has_patterns = bool(self.keep or self.cast.globs)
        targets = {
            name: self._target(tensor, tensor.dtype) if has_patterns else self.dtype or tensor.rounds_to or tensor.dtype
            for name, tensor in model.tensors.items()
            if tensor.dtype is not None and tensor.dtype in CASTABLE
        }
        targets |= dict.fromkeys(self._needed_in_f32(model, targets, context), DType.F32)
        targets |= self._spared_in_diffusion(model, targets, context)
        final = {name: kind for name, tensor in model.tensors.items() if (kind := tensor.marks.final_type)}
        targets |= {name: kind for name, kind in final.items() if name in targets and isinstance(kind, DType)}
        if self.cast.globs:
            model = model.with_marks("final_type", self._chosen_by_rules(model, context))
        tensors = dict(model.tensors)
        unscaled = []
        for name, target in targets.items():
            tensor = tensors[name]
            if tensor.dtype is not None and tensor.dtype is not target:
                if refusal := tensor.values.refusal() or tensor.marks.pinned:
                    raise refusal.at(tensor=origin_of(tensor).name)
                tensors[name] = rounded(tensor, target, converter)
                if target.bits == 8 < tensor.dtype.bits:
                    unscaled.append(name)
        if unscaled and context.output:
            text = f"Cast {counted(len(unscaled), 'tensor')} to FP8 without scales. {_about_scales(model, context)}"
            context.warn("unscaled-fp8", text)
        model = replace(model, tensors=tensors)
        if model.config is None or (overall := self._overall_dtype(model)) is None:
            return model
        if overall.bits == 8 and context.output and context.output.is_folder:
            context.note(
                "config-dtype-kept",
                f"Left the dtype in {CONFIG_NAME} as it was: no loader builds a model in {overall}.",
            )
        return model.with_config(with_dtype(model.config, overall))

    def review(self, outcome: Outcome) -> Iterator[Remark]:
        if losses := outcome.found(Losses):
            from weightcast.transforms.cast_losses import judge_losses

            yield from judge_losses(losses, self.on_overflow, outcome.scratch_dir)

    def _by_rule(self, tensor: Tensor) -> DType | BlockType | None:
        """A stack has one type, so it follows the first rule that matches any of its experts."""
        matches = (self.cast.globs.first_match(origin.name) for origin in origins_of(tensor))
        first = min((number for number in matches if number is not None), default=None)
        return None if first is None else self.cast.targets[first]

    def _target(self, tensor: Tensor, dtype: DType) -> DType:
        if is_kept(tensor, self.keep):
            # A kept tensor goes back to its stored type if it can. A dequantized one can't, and stays as computed.
            return tensor.rounds_to if tensor.rounds_to and tensor.rounds_to is origin_of(tensor).dtype else dtype
        target = self._by_rule(tensor) or self.dtype
        return target if isinstance(target, DType) else tensor.rounds_to or dtype

    def _chosen_by_rules(self, model: Model, context: PlanContext) -> dict[str, DType | BlockType]:
        chosen: dict[str, DType | BlockType] = {}
        overruled = []
        for name, tensor in model.tensors.items():
            origin = origin_of(tensor).name
            if (target := self._by_rule(tensor)) is None or is_kept(tensor, self.keep):
                continue
            if isinstance(target, BlockType) and not runtime_for(context).holds_blocks:
                raise UnsupportedError(f"only GGUF can hold {target} blocks", "End the destination with .gguf.")
            if isinstance(target, BlockType) and (refusal := tensor.values.refusal() or tensor.marks.pinned):
                raise refusal.at(tensor=origin)
            if tensor.marks.final_type not in (None, target):
                overruled.append(origin)
            elif tensor.dtype in CASTABLE:
                chosen[name] = target
        if overruled:
            amount, runtime = counted(len(overruled), "tensor"), runtime_for(context).name
            context.note(
                "kept-in-f32",
                f"--cast was not applied to {amount} that {runtime} needs in F32: {listed(overruled)}.",
                tensors=overruled,
            )
        return chosen

    def _needed_in_f32(self, model: Model, targets: Mapping[str, DType], context: PlanContext) -> list[str]:
        """The tensors that would be narrowed against transformers' advice, and that no pattern speaks of."""
        config, file = model.config, context.source.place.split()[1]
        # A file under a loader's name belongs with the config of its folder, even when it is converted alone.
        if not (config or context.source.is_model_folder or file_names.parse_entry(file) or file_names.is_shard(file)):
            return []
        narrow = (model.tensors[name] for name, target in targets.items() if target.bits <= 16)
        narrowed = [each for each in narrow if targets[each.name] is not origin_of(each).dtype]
        if not (narrowed and (config := config or config_beside(model, "which tensors should stay in F32", context))):
            return []
        from weightcast.families.model_types import KeptInF32

        kept = KeptInF32(config)
        # The patterns are for transformers' names, and would match others by chance.
        has_usual_names, had_usual_names = model.layout is None, source_layout(model) is None
        needed = [
            each
            for each in narrowed
            if (has_usual_names and kept.holds_for(each.name, targets[each.name]))
            or (had_usual_names and kept.holds_for(origin_of(each).name, targets[each.name]))
            if not is_kept(each, self.keep) and not self._by_rule(each)
        ]
        if names := [each.name for each in needed]:
            context.note(
                "kept-in-f32",
                f"Kept {counted(len(names), 'tensor')} in F32, as transformers does for {quoted(kept.model_types[0])}: "
                f"{listed([origin_of(each).name for each in needed])}. To cast those too, pass "
                f"--cast '*={targets[names[0]].lower()}'.",
                tensors=names,
            )
        return names

    def _spared_in_diffusion(
        self, model: Model, targets: Mapping[str, DType], context: PlanContext
    ) -> dict[str, DType]:
        """The tensors of a diffusion model that --dtype would harm, and that no pattern speaks of, with their types."""
        if self.dtype is None or self.dtype.bits > 16:
            return {}
        names = (model.stem, context.source.place.split()[1])
        is_from_diffusers = any(name.startswith(file_names.DIFFUSERS_STEM) for name in names)
        if not (is_from_diffusers or may_hold_denoiser(model.tensors) or may_hold_denoiser(model.unselected)):
            return {}
        from weightcast.transforms.denoiser_types import spared

        narrowed = [
            tensor
            for tensor in map(model.tensors.__getitem__, targets)
            if origin_of(tensor).dtype is not self.dtype and readable_dtype(tensor).bits > 8 and tensor.size
            if not (is_kept(tensor, self.keep) or self._by_rule(tensor) or tensor.marks.final_type)
        ]
        return spared(model, narrowed, self.dtype, context)

    def _overall_dtype(self, model: Model) -> DType | None:
        """The type that was asked for, if any tensor has it. Otherwise, after any change, that of most values."""
        sizes: Counter[DType] = Counter()
        for tensor in model.tensors.values():
            if tensor.dtype is not None and tensor.dtype in CASTABLE:
                sizes[tensor.dtype] += tensor.size
        if self.dtype in sizes:
            return self.dtype
        changed = any(tensor.dtype is not origin_of(tensor).dtype for tensor in model.tensors.values())
        return sizes.most_common(1)[0][0] if changed and sizes else None


def _about_scales(model: Model, context: PlanContext) -> str:
    """This advises a scheme only where one would take the model."""
    runtime, loss = runtime_for(context), "weights lose most of their precision."
    advice = f"For scales, pass --quantize {runtime.scaled_8_bit_scheme}"
    if not (runtime.runs_denoisers or may_hold_denoiser(model.tensors)):
        return (
            f"That is not the scaled FP8 that servers such as vLLM expect, and small {loss} "
            f"{advice} in place of the cast."
        )
    from weightcast.families.diffusion.contents import Contents

    if Contents.of(model).denoiser is None:
        return f"Small {loss}"
    return f"Small {loss} {advice}{'' if runtime.holds_blocks else ' --runtime comfyui'} in place of the cast."


def rounded(tensor: Tensor, target: DType, converter: DTypeConverter) -> Tensor:
    dtype = tensor.dtype or readable_dtype(tensor)
    return tensor if dtype is target else computed(tensor, cast(tensor.values, dtype, target, converter), target)


def config_beside(model: Model, question: str, context: PlanContext) -> Config | None:
    """The config in the folder of a file that is converted alone. Nothing else needs it, so a fault is no refusal."""
    try:
        return config_in(model.place.child(CONFIG_NAME))
    except Error as error:
        context.warn("config-unreadable", f"Can't tell {question}, since {CONFIG_NAME} can't be read: {error.cause}.")
    return None
