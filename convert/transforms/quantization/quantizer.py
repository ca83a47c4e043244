"""Quantises each Model of a folder with one preset: its layers, its config, and what the report says of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from weightcast.common.globs import Globs, shell_pattern
from weightcast.families.model_types import types_in
from weightcast.formats.common.errors import OptionError, UnsupportedError
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.core.roles import Kind
from weightcast.formats.core.tensor import Tensor, origin_of, readable_dtype
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import CASTABLE, DType
from weightcast.models.config import CONFIG_NAME, config_dtype
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext, is_kept
from weightcast.transforms.cast import rounded
from weightcast.transforms.quantization import mxfp4_stacks
from weightcast.transforms.quantization.choice import (
    WEIGHT,
    Choice,
    Dense,
    choose,
    fused_sets,
    inseparable_sets,
    prepared,
)
from weightcast.transforms.quantization.description import quantization_config
from weightcast.transforms.quantization.presets import GROUP_SIZES, PACKED_INTEGERS, PRESETS, Preset, quantized_tensors
from weightcast.transforms.quantization.scheme import Scheme, ensure_dense

_VLLM_GROUP_SIZES = GROUP_SIZES[:3]


@dataclass(frozen=True)
class Quantizer(Scheme):
    preset: Preset

    @property
    def name(self) -> str:
        return self.preset.name

    def with_group_size(self, group_size: int) -> Scheme:
        if self.preset.format != PACKED_INTEGERS:
            return self if group_size == self.preset.width else super().with_group_size(group_size)
        # Each group must fill whole words.
        if group_size % min(GROUP_SIZES):
            raise OptionError(
                f"the group size must be a multiple of {min(GROUP_SIZES)}, and {group_size:,} is not",
                "Pass --group-size 128, or 64 or 32 for a smaller error.",
            )
        return Quantizer(self.preset._replace(width=group_size))

    def apply(
        self, models: Sequence[Model], keep: Globs, converter: DTypeConverter, context: PlanContext
    ) -> Sequence[Model]:
        if context.output and not context.output.is_folder:
            raise UnsupportedError(
                f"{self.name} weights mean nothing without a {CONFIG_NAME}, which one file can't hold",
                "Name a folder as the destination.",
            )
        if self.preset == mxfp4_stacks.PRESET and all(map(mxfp4_stacks.packed_stacks, models)):
            context.note("blocks-kept", "The experts are in MXFP4 already, and the model's own layout has no more.")
            return models
        for model in models:
            ensure_dense(model)
        if all(model.config is None for model in models):
            raise UnsupportedError(
                f"the source has no {CONFIG_NAME}, in which a loader must be told the scheme",
                "Convert the model's whole folder, or name a folder that has its config with --files-from.",
            )
        if not any(types_in(model.config) for model in models):
            cause = f"its {CONFIG_NAME} names no model_type, so no loader of quantised models would take it"
            raise UnsupportedError(cause, "Only models for transformers can be quantised.")
        results = [self._apply_to(model, keep, converter, context, len(models) == 1) for model in models]
        if not any(tensor.marks.scheme for model in results for tensor in model.tensors.values()):
            raise UnsupportedError(f"{self.name} would quantise nothing in any component", "Leave out --quantize.")
        return results

    def kept_along(self, model: Model, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if mxfp4_stacks.packed_stacks(model) and tensors:
            return [each for name, each in model.tensors.items() if name.endswith(mxfp4_stacks.CODES)]
        # The codes of `X.weight` are called that, or `X.weight_packed`.
        codes = {name.removesuffix("_packed"): each for name, each in model.tensors.items() if each.marks.scheme}
        sets = inseparable_sets({name: each for name, each in codes.items() if name.endswith(WEIGHT)})
        wanted = set(tensors)
        return [codes[name] for names in sets if not wanted.isdisjoint(map(codes.get, names)) for name in names]

    def _apply_to(
        self, model: Model, keep: Globs, converter: DTypeConverter, context: PlanContext, is_alone: bool
    ) -> Model:
        model = _with_kept_tensors_rounded(model, keep, converter)
        if self.preset == mxfp4_stacks.PRESET and (
            own := mxfp4_stacks.quantized_stacks(model, keep, converter, context)
        ):
            return own
        config = model.config or {}
        choice = Choice({}, {})
        if types_in(config):
            model = prepared(model, keep, self.preset, context)
            choice = choose(model, keep, self.preset)
        if not choice.quantized:
            if is_alone:
                raise _nothing_to_quantize(self.name, choice)
            context.warn(
                "left-dense",
                f"Left {quoted(model.folder or '.')} dense: it has no layer that {self.name} is known to suit.",
                folder=model.folder,
            )
            return model
        for note in _describe(self.preset, model, choice):
            context.note("quantized", note)
        for warning in _doubts_about_vllm(self.preset, choice):
            context.warn("not-for-vllm", warning)
        model = self._with_layers_quantized(model, choice, converter)
        return model.with_config({**config, "quantization_config": quantization_config(self.preset, choice)})

    def _with_layers_quantized(self, model: Model, choice: Choice, converter: DTypeConverter) -> Model:
        loaded_as = config_dtype(model.config)
        made: dict[str, list[Tensor]] = {}
        for names in fused_sets(choice.quantized):
            fused = [_as_it_would_load(model.tensors[name], loaded_as, converter) for name in names]
            made |= {weight.name: list(quantized_tensors(weight, fused, self.preset)) for weight in fused}
        tensors: dict[str, Tensor] = {}
        for name, tensor in model.tensors.items():
            for each in made.get(name, (tensor,)):
                if tensors.setdefault(each.name, each) is not each:
                    pattern = shell_pattern(origin_of(model.tensors[each.name]).name)
                    remedy = f"If it is left over from an earlier quantisation, add --exclude {pattern}."
                    raise UnsupportedError(f"{self.name} needs this name for itself", remedy, tensor=each.name)
        quantized = {each.name: self.name for parts in made.values() for each in parts}
        return replace(model, tensors=tensors).with_marks("scheme", quantized)


SCHEMES: Mapping[str, Scheme] = {
    "fp8": Quantizer(PRESETS["fp8_dynamic"]),
    **{name: Quantizer(preset) for name, preset in PRESETS.items()},
}


def _nothing_to_quantize(scheme: str, choice: Choice) -> UnsupportedError:
    found = f"it has only {_kinds(choice.dense)}" if choice.dense else "it has no weights of linear layers"
    remedy = "Keep fewer layers." if Dense.KEPT in choice.dense.values() else "Leave out --quantize."
    if Dense.RAGGED in choice.dense.values():
        remedy = "Pass --quantize fp8_block, which allows partial blocks."
    return UnsupportedError(f"{scheme} would quantise nothing: {found}", remedy)


def _with_kept_tensors_rounded(model: Model, keep: Globs, converter: DTypeConverter) -> Model:
    """A cast leaves a kept tensor in F32 if it was dequantised. Here keeping only means that it is not quantised."""
    kept = {
        name: rounded(tensor, tensor.rounds_to, converter)
        for name, tensor in model.tensors.items()
        if tensor.rounds_to and is_kept(tensor, keep)
    }
    return replace(model, tensors={**model.tensors, **kept})


def _as_it_would_load(weight: Tensor, loaded_as: DType | None, converter: DTypeConverter) -> Tensor:
    """Scales have the weights' type, and a loader rounds them to the config's. So a wider weight is rounded first."""
    if refusal := weight.values.refusal():
        raise refusal.at(tensor=origin_of(weight).name)
    dtype = readable_dtype(weight)
    if dtype not in CASTABLE or dtype.bits < 16:
        is_float = dtype in CASTABLE
        remedy = "Pass --dtype bf16 to widen it first." if is_float else "Start from the model's float weights."
        raise UnsupportedError(f"it is {dtype}, which can't be quantised", remedy, tensor=origin_of(weight).name)
    target = loaded_as if loaded_as and loaded_as.bits < dtype.bits else dtype
    return rounded(weight, DType.F32 if target is DType.F64 else target, converter)


def _kinds(dense: Mapping[str, Kind | Dense]) -> str:
    kinds = []
    for kind in (*Kind, *Dense):
        if names := [name.removesuffix(WEIGHT) for name, why in dense.items() if why is kind]:
            kinds.append(counted(len(names), kind) + ("" if kind is Kind.NORM else f" ({listed(names, 2)})"))
    return ", ".join(kinds)


def _describe(preset: Preset, model: Model, choice: Choice) -> Iterator[str]:
    share = sum(each.size for each in choice.quantized.values()) / sum(t.size for t in model.tensors.values())
    groups = f" in groups of {preset.width}" if preset.format == PACKED_INTEGERS else ""
    where = f" of {quoted(model.folder)}" if model.folder else ""
    amount = counted(len(choice.quantized), "linear layer")
    yield f"Quantised {amount}{where} to {preset.name}{groups}. They hold {share:.0%} of the parameters."
    if choice.dense:
        yield f"Left dense: {_kinds(choice.dense)}."
    if preset.method.bits == 4:
        yield "Four bits without calibration cost quality, so evaluate the model before you serve it."


def _place_when_fused(weight: Tensor) -> int:
    leaf = weight.name.removesuffix(WEIGHT).rpartition(".")[2]
    return [*(weight.role.fused if weight.role else ()), leaf].index(leaf)


def _doubts_about_vllm(preset: Preset, choice: Choice) -> Iterator[str]:
    if preset.format == PACKED_INTEGERS and preset.width not in _VLLM_GROUP_SIZES:
        yield f"transformers loads groups of {preset.width}, but vLLM's usual kernels take only 32, 64 or 128."
    if preset.height > 1:
        # The blocks of a fused matrix must not straddle two of its parts.
        sets = ([choice.quantized[name] for name in names] for names in fused_sets(choice.quantized))
        earlier = (weight for weights in sets for weight in sorted(weights, key=_place_when_fused)[:-1])
        if ragged := [weight.name for weight in earlier if weight.shape[0] % preset.height]:
            yield (
                f"vLLM can't fuse {listed(ragged)} with the next layer, since the rows don't fill whole blocks. "
                "transformers loads the model, and --quantize fp8_dynamic suits both."
            )
