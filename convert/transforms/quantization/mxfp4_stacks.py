"""gpt-oss's own layout: each stack of experts in MXFP4, as `X_blocks` and `X_scales`, and all else dense.

Groups run along a matrix's inputs. A packed stack is therefore [experts, outputs, inputs], although a dense one has its
inputs first. Whatever still has the values that the source's codes stand for keeps those codes.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from weightcast.common.globs import Globs, keep_flags
from weightcast.families.family import family_of
from weightcast.formats.common.errors import UnsupportedError, located
from weightcast.formats.common.remarks import Remark, warning
from weightcast.formats.common.wording import counted, listed
from weightcast.formats.core.tensor import Tensor, computed, marked, origin_of, readable_dtype, renamed
from weightcast.formats.dtypes.blocks import MXFP4
from weightcast.formats.dtypes.converter import DTypeConverter
from weightcast.formats.dtypes.dtype import DType
from weightcast.formats.ops.merging.low_rank import Update, Updates, sampled_rows
from weightcast.formats.ops.quantization.findings import Distortion
from weightcast.formats.ops.quantization.grid import TOO_LARGE
from weightcast.formats.ops.quantization.mxfp4 import CODE_BYTES
from weightcast.formats.ops.quantization.quantize import quantized
from weightcast.formats.ops.quantization.search.parts import searched_grid
from weightcast.formats.streaming.values import Values
from weightcast.models.model import Model
from weightcast.transforms.base import Outcome, PlanContext, is_kept
from weightcast.transforms.cast import rounded
from weightcast.transforms.dequantize.four_bit_floats import decode_gpt_oss
from weightcast.transforms.dequantize.survey import Survey
from weightcast.transforms.quantization.presets import PRESETS
from weightcast.transforms.quantization.scheme import for_search, patterns_for
from weightcast.transforms.quantization.settings import scheme_in
from weightcast.transforms.runtime import runtime_for

CODES, EXPONENTS, _METHOD = "_blocks", "_scales", "mxfp4"
PRESET = PRESETS["mxfp4a16"]
# MLX calls the scheme by the name of the method.
_SCHEMES = {PRESET.name, _METHOD}
# transformers quantizes every other module.
_DENSE_MODULES = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def packed_stacks(model: Model) -> list[str]:
    """The names that the stacks have when they are dense. It is empty for a model in any other layout."""
    if not _has_this_layout(model) or scheme_in(model.config).get("quant_method", _METHOD) != _METHOD:
        return []
    stems = (name.removesuffix(CODES) for name in model.tensors if name.endswith(CODES))
    return [stem for stem in stems if stem + EXPONENTS in model.tensors and stem not in model.tensors]


def with_stacks_joined(model: Model, stacks: dict[str, Tensor]) -> Model:
    """Each of these takes the place of its codes and exponents."""
    tensors = {}
    for name, tensor in model.tensors.items():
        if (stem := name.removesuffix(CODES)) in stacks:
            tensors[stem] = renamed(stacks[stem], stem)
        elif name.removesuffix(EXPONENTS) not in stacks:
            tensors[name] = tensor
    return replace(model, tensors=tensors)


def with_stacks_parted(model: Model, parts: Mapping[str, Sequence[Tensor]]) -> Model:
    """The inverse of `with_stacks_joined`. Each stack comes with its codes and its exponents."""
    tensors: dict[str, Tensor] = {}
    for name, tensor in model.tensors.items():
        names = [name + CODES, name + EXPONENTS] if name in parts else [name]
        tensors |= {new: renamed(each, new) for new, each in zip(names, parts.get(name, [tensor]), strict=True)}
    scheme = {"modules_to_not_convert": _DENSE_MODULES, "quant_method": _METHOD}
    config = model.config if scheme_in(model.config) else {**(model.config or {}), "quantization_config": scheme}
    return replace(model, tensors=tensors).with_config(config or {})


def as_parts(stack: Tensor, codes: Values, exponents: Values) -> list[Tensor]:
    """`stack` has its outputs first."""
    groups = (*stack.shape[:-1], stack.shape[-1] // MXFP4.values)
    shapes = (*groups, CODE_BYTES), groups
    return [
        computed(stack, each, DType.U8, shape=shape) for each, shape in zip((codes, exponents), shapes, strict=True)
    ]


def stays_packed(model: Model, context: PlanContext) -> bool:
    """Whether the model has this layout, and is written for a runtime that takes it."""
    return bool(context.output and packed_stacks(model)) and not _SCHEMES.isdisjoint(runtime_for(context).schemes())


def unpacked_for_merging(model: Model, converter: DTypeConverter, context: PlanContext) -> Model:
    """`repacked` undoes this. The config stays as it is, and the other tensors are ordinary numbers."""
    survey, stacks = Survey(model, context, converter.on_overflow), {}
    for name in packed_stacks(model):
        with located(tensor=name + CODES):
            stacks[name] = decode_gpt_oss(survey, name + CODES, name + EXPONENTS, transposes=True)
    model = with_stacks_joined(model, stacks)
    return replace(model, tensors={name: marked(each, pinned=None) for name, each in model.tensors.items()})


def repacked(model: Model, before: Model, converter: DTypeConverter, context: PlanContext) -> Model:
    """`before` is what `unpacked_for_merging` was given."""
    model = _with_stacks_packed(model, packed_stacks(before), before, converter, context)
    packed = (name for name in before.tensors if name.endswith((CODES, EXPONENTS)))
    return model.with_marks("pinned", {name: before.tensors[name].marks.pinned for name in packed})


def quantized_stacks(model: Model, keep: Globs, converter: DTypeConverter, context: PlanContext) -> Model | None:
    """What --quantize makes of a dense model. It is None for another family, or if all experts are kept."""
    stacks = [tensor for tensor in model.tensors.values() if tensor.ndim == 3] if _has_this_layout(model) else []
    kept = [stack for stack in stacks if is_kept(stack, keep)]
    if len(kept) == len(stacks):
        return None
    remedy = f"To leave the experts dense and quantize the rest, add {keep_flags(patterns_for(stacks, model))}."
    if kept:
        raise UnsupportedError("only some experts are kept, but this layout has all or none in MXFP4", remedy)
    for stack in stacks:
        if stack.shape[1] % MXFP4.values or not stack.size:
            cause = f"its {stack.shape[1]:,} inputs don't fill groups of {MXFP4.values}"
            raise UnsupportedError(cause, remedy, tensor=origin_of(stack).name)
    context.note("quantized", "Wrote the model's own layout, in which the experts are MXFP4 and all else is dense.")
    source = next((each for each in context.source.models if each.folder == model.folder), model)
    source = replace(source, config=model.config)
    result = _with_stacks_packed(model, [stack.name for stack in stacks], source, converter, context)
    return result.with_marks("scheme", dict.fromkeys(result.tensors.keys() - model.tensors.keys(), PRESET.name))


def _has_this_layout(model: Model) -> bool:
    return bool((family := family_of(model.config)) and family.publishes_mxfp4)


def _with_stacks_packed(
    model: Model, names: Sequence[str], source: Model, converter: DTypeConverter, context: PlanContext
) -> Model:
    survey, packed = Survey(source, context, converter.on_overflow), packed_stacks(source)
    parts: dict[str, Sequence[Tensor]] = {}
    unchanged = 0
    for name in names:
        stack = model.tensors[name]
        dtype = stack.rounds_to or readable_dtype(stack)
        dtype = dtype if dtype in TOO_LARGE else DType.F32
        stack = rounded(stack, dtype, converter)
        stem = origin_of(stack).name.removeprefix(model.folder).removesuffix(CODES)
        earlier: list[Tensor] = []
        if stem in packed:
            pair = stem + CODES, stem + EXPONENTS
            dense, outputs_first = (decode_gpt_oss(survey, *pair, transposes=each) for each in (True, False))
            if rounded(dense, dtype, converter).values == stack.values:
                parts[name] = [source.tensors[each] for each in pair]
                unchanged += 1
                continue
            if dense.shape == stack.shape:
                earlier = [rounded(outputs_first, dtype, converter), *(source.tensors[each] for each in pair)]
        parts[name] = _quantized(stack.swapaxes(1, 2), earlier)
    if unchanged:
        context.note("blocks-kept", f"Kept {counted(unchanged, 'stack')} of experts in MXFP4, bit for bit.")
    if changed := len(parts) - unchanged:
        context.note("quantized", f"Rounded {counted(changed, 'stack')} of experts to MXFP4.")
    return with_stacks_parted(model, parts)


def _quantized(stack: Tensor, earlier: Sequence[Tensor]) -> list[Tensor]:
    """`earlier` is empty, or has the source's weights, codes and exponents."""
    grid = PRESET.grid(readable_dtype(stack), stack.shape[-1])
    if stack.marks.importance and not earlier:
        parts = as_parts(stack, *searched_grid(for_search(stack), grid, stack.name))
    else:
        parts = as_parts(stack, *quantized(stack.values, grid, stack.name, earlier=[each.values for each in earlier]))
    return [marked(each, scheme=PRESET.name) for each in parts]


def warnings_of_erased_updates(outcome: Outcome) -> Iterator[Remark]:
    """Weights that were MXFP4 go back to their old codes, unless an update moves them by half a step."""
    # A runtime may cut a stack in two, so the errors are summed for each one of the source.
    errors: defaultdict[str, float] = defaultdict(float)
    for tensor, distortion in outcome.found(Distortion).items():
        if tensor.marks.scheme in _SCHEMES:
            errors[origin_of(tensor).name] += distortion.total_squared_error
    erased = []
    for tensor, updates in outcome.found(Updates).items():
        if (origin := origin_of(tensor)).name in errors and origin.name.endswith(CODES):
            inputs, update = origin.shape[2] * MXFP4.values, reduce(Update.plus, updates.by_adapter.values())
            share = len(sampled_rows(0, inputs, inputs)) / inputs
            # The smallest updates are lost before that, in rounding to the model's type.
            if errors[origin.name] * share + update.bf16_errors > update.squares / 2 > 0:
                erased.append(origin.name)
    if erased:
        text = (
            f"The update of {listed(list(dict.fromkeys(erased)), 2)} is so small that rounding to MXFP4 erases most of "
            "it. To keep it, pass --dequantize and no --quantize, or load the adapter unmerged."
        )
        yield warning("adapter-erased", text, tensors=erased)
