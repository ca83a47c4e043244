"""Quantizes each Model of a folder with one preset: its layers, its config, and what the report says of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from weightcast.common.globs import Globs, shell_pattern
from weightcast.families.model_types import types_in
from weightcast.formats.common.errors import OptionError, UnsupportedError
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.core.roles import Kind
from weightcast.formats.core.tensor import Tensor, origin_of
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.models.config import CONFIG_NAME, config_dtype
from weightcast.models.model import Model
from weightcast.transforms.base import PlanContext
from weightcast.transforms.quantization import mxfp4_stacks
from weightcast.transforms.quantization.choice import Choice, Dense, choose, fused_sets, inseparable_sets, prepared
from weightcast.transforms.quantization.description import quantization_config
from weightcast.transforms.quantization.loaders import WEIGHT, Loaders
from weightcast.transforms.quantization.presets import GROUP_SIZES, PACKED_INTEGERS, PRESETS, Preset, quantized_tensors
from weightcast.transforms.quantization.scheme import Scheme, ensure_dense, has_calibration
from weightcast.transforms.quantization.weight_types import as_it_would_load, with_kept_tensors_rounded

_VLLM_GROUP_SIZES = GROUP_SIZES[:3]
_EXPLANATIONS = {
    Dense.RAGGED: "A ragged layer ends in a partial block, which a loader would misread. fp8_dynamic has no blocks.",
    Dense.REORDERED: "vLLM reorders the rows of those layers, which this scheme can't follow. fp8_dynamic can.",
    Dense.FUSED: "A partner layer stays dense because vLLM fuses it with a layer that does.",
}


@dataclass(frozen=True)
class Quantizer(Scheme):
    preset: Preset

    @property
    def name(self) -> str:
        return self.preset.name

    @property
    def is_searched(self) -> bool:
        """FP8's relative error hardly depends on the scale, so in a large block a search loses what it gains."""
        return self.preset.height == 1

    @property
    def gains_by_folding(self) -> bool:
        """A fold that evens out the weights may make the inputs less even, and some schemes round those too."""
        return not self.preset.quantizes_inputs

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
            cause = f"its {CONFIG_NAME} names no model_type, so no loader of quantized models would take it"
            raise UnsupportedError(cause, "Only models for transformers can be quantized.")
        results = [self._apply_to(model, keep, converter, context, len(models) == 1) for model in models]
        if not any(tensor.marks.scheme for model in results for tensor in model.tensors.values()):
            raise UnsupportedError(f"{self.name} would quantize nothing in any component", "Leave out --quantize.")
        return results

    def kept_along(self, model: Model, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if mxfp4_stacks.packed_stacks(model) and tensors:
            return [each for name, each in model.tensors.items() if name.endswith(mxfp4_stacks.CODES)]
        # The codes of `X.weight` are called that, or `X.weight_packed`.
        codes = {name.removesuffix("_packed"): each for name, each in model.tensors.items() if each.marks.scheme}
        sets = inseparable_sets(fused_sets({name: each for name, each in codes.items() if name.endswith(WEIGHT)}))
        wanted = set(tensors)
        return [codes[name] for names in sets if not wanted.isdisjoint(map(codes.get, names)) for name in names]

    def _apply_to(
        self, model: Model, keep: Globs, converter: DTypeConverter, context: PlanContext, is_alone: bool
    ) -> Model:
        model = with_kept_tensors_rounded(model, keep, converter)
        if self.preset == mxfp4_stacks.PRESET and (
            own := mxfp4_stacks.quantized_stacks(model, keep, converter, context)
        ):
            return own
        config = model.config or {}
        choice, loaders = Choice({}, {}, []), Loaders.of(model, self.preset, context)
        if types_in(config):
            model = prepared(model, keep, loaders, context)
            choice = choose(model, keep, loaders)
        if not choice.quantized:
            if is_alone:
                raise _nothing_to_quantize(self.name, choice)
            context.warn(
                "left-dense",
                f"Left {quoted(model.folder or '.')} dense: it has no layer that {self.name} is known to suit.",
                folder=model.folder,
            )
            return model
        for note in _describe(loaders, model, choice):
            context.note("quantized", note)
        if loaders.vllm and self.preset.format == PACKED_INTEGERS and self.preset.width not in _VLLM_GROUP_SIZES:
            text = (
                f"transformers loads groups of {self.preset.width}, but vLLM's usual kernels take only 32, 64 or 128."
            )
            context.warn("not-for-vllm", text)
        model = self._with_layers_quantized(model, choice, converter)
        return model.with_config({**config, "quantization_config": quantization_config(loaders, choice)})

    def _with_layers_quantized(self, model: Model, choice: Choice, converter: DTypeConverter) -> Model:
        loaded_as = config_dtype(model.config)
        made: dict[str, tuple[Tensor, ...]] = {}
        with_scheme = cache(lambda marks: marks._replace(scheme=self.name))
        for names in choice.fused_sets:
            fused = [as_it_would_load(model.tensors[name], loaded_as, converter) for name in names]
            for weight in fused:
                made[weight.name] = tuple(quantized_tensors(weight, fused, self.preset, with_scheme(weight.marks)))
        tensors: dict[str, Tensor] = {}
        for name, tensor in model.tensors.items():
            for each in made.pop(name, (tensor,)):
                if tensors.setdefault(each.name, each) is not each:
                    pattern = shell_pattern(origin_of(model.tensors[each.name]).name)
                    remedy = f"If it is left over from an earlier quantization, add --exclude {pattern}."
                    raise UnsupportedError(f"{self.name} needs this name for itself", remedy, tensor=each.name)
        return replace(model, tensors=tensors)


SCHEMES: Mapping[str, Scheme] = {
    "fp8": Quantizer(PRESETS["fp8_dynamic"]),
    **{name: Quantizer(preset) for name, preset in PRESETS.items()},
}


def _nothing_to_quantize(scheme: str, choice: Choice) -> UnsupportedError:
    found = f"it has only {_kinds(choice.dense)}" if choice.dense else "it has no weights of linear layers"
    remedy = "Keep fewer layers." if Dense.KEPT in choice.dense.values() else "Leave out --quantize."
    if Dense.RAGGED in choice.dense.values():
        remedy = "Pass --quantize fp8_dynamic, which has no blocks."
    return UnsupportedError(f"{scheme} would quantize nothing: {found}", remedy)


def _kinds(dense: Mapping[str, Kind | Dense]) -> str:
    kinds = []
    for kind in (*Kind, *Dense):
        if names := [name.removesuffix(WEIGHT) for name, why in dense.items() if why is kind]:
            kinds.append(counted(len(names), kind) + ("" if kind is Kind.NORM else f" ({listed(names, 2)})"))
    return ", ".join(kinds)


def _describe(loaders: Loaders, model: Model, choice: Choice) -> Iterator[str]:
    preset = loaders.preset
    share = sum(each.size for each in choice.quantized.values()) / sum(t.size for t in model.tensors.values())
    groups = f" in groups of {preset.width}" if preset.format == PACKED_INTEGERS else ""
    where = f" of {quoted(model.folder)}" if model.folder else ""
    amount = counted(len(choice.quantized), "linear layer")
    yield f"Quantized {amount}{where} to {preset.name}{groups}. They hold {share:.0%} of the parameters."
    if choice.dense:
        yield f"Left dense: {_kinds(choice.dense)}."
    yield from (text for why, text in _EXPLANATIONS.items() if why in choice.dense.values())
    if preset.method.bits == 4 and not has_calibration(choice.quantized.values()):
        yield "Four bits without calibration cost quality, so evaluate the model before you serve it."
