"""Turns a model of transformers into the one that mlx-lm holds in memory, so that its `sanitize` has nothing to do."""

from collections import Counter
from dataclasses import replace

from weightcast.families.family import Family, Fields, family_of
from weightcast.families.inventory import Inventory
from weightcast.families.roles import Kind, Role, with_roles
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.tensor import Tensor, computed, origin_of, readable_dtype, renamed, with_role
from weightcast.formats.dtypes.dtype import WIDE_FLOATS, DType
from weightcast.models.config import CONFIG_NAME, Config
from weightcast.models.model import Model, RuntimeLayout
from weightcast.runtimes import strictness
from weightcast.runtimes.mlx.layout import MLX, is_in_mlx_lm, layout_of, placed_rules
from weightcast.runtimes.mlx.settings import config_for_mlx
from weightcast.transforms.base import PlanContext
from weightcast.transforms.quantization.settings import SIDE_FILE_KEYS, scheme_in
from weightcast.transforms.ties import with_ties_restored


def for_mlx(model: Model, config: Config, context: PlanContext, text_only: bool) -> Model:
    family = _family_for(config)
    if model.has_pinned or scheme_in(config, SIDE_FILE_KEYS):
        raise UnsupportedError(
            "the checkpoint is quantized, in a scheme that is not one of MLX's",
            "Add --dequantize. If you then quantize it again, the two errors will add up.",
        )
    model, fields = with_ties_restored(model), Fields(config, family)
    inventory = Inventory(with_roles(model.tensors, config), model.unselected, fields)
    is_tied = strictness.is_tied(inventory, fields)
    tensors = _laid_out(inventory, fields, is_tied)
    written, remarks = config_for_mlx(Fields(config, family), is_tied=is_tied)
    strictness.describe_ignored(inventory.ignored, [], context, text_only, "mlx-lm")
    context.remark((*remarks, *strictness.doubts_about_class(config, "mlx-lm")))
    context.note("layout-changed", f"Gave transformers' {family.model_type} the names, shapes and config of mlx-lm.")
    model = replace(model, tensors=tensors, layout=RuntimeLayout(MLX, written["model_type"]))
    return _with_types(model, layout_of(family).uncast).with_config(written)


def _family_for(config: Config) -> Family:
    if (family := family_of(config)) and is_in_mlx_lm(family):
        return family
    model_type = config.get("model_type")
    subject = (
        f"the model type {quoted(model_type)}" if model_type else f"a model whose {CONFIG_NAME} names no model_type"
    )
    around = f" around {quoted(family.wrapped_type)}" if family and family.wrapped_type else ""
    raise UnsupportedError(
        f"{subject}{around} can't be written for mlx-lm",
        "Leave out --runtime, to write it for transformers and vLLM.",
    )


def _laid_out(inventory: Inventory, config: Fields, is_tied: bool) -> dict[str, Tensor]:
    """Make each tensor that mlx-lm needs from the source's, and refuse any that is missing or left over."""
    tensors: dict[str, Tensor] = {}
    layout = layout_of(config.family)
    head = next(spec for spec in config.family.outer(config) if spec.role.kind is Kind.HEAD)
    # The embedding comes first.
    embedding: list[Tensor] = []
    for block, rule, specs, names in placed_rules(config):
        kind = specs[0].role.kind
        if is_tied and kind is Kind.EMBEDDING:
            # A checkpoint may have either side of the tie, or both.
            sides = [spec for spec in (*specs, head) if spec.name in inventory.left] or specs
            taken = embedding = [strictness.as_one(*(_as_float(inventory.take(block, spec)) for spec in sides))]
        elif is_tied and kind is Kind.HEAD:
            if not layout.needs_head:
                continue
            taken = embedding
        else:
            taken = [_as_float(inventory.take(block, spec)) for spec in specs]
        role = Role(Kind.LINEAR if kind is Kind.CONV1D else kind)
        made = zip(names, rule.apply(taken), strict=True)
        tensors |= {name: with_role(renamed(tensor, name), role) for name, tensor in made}
    strictness.ensure_all_placed(inventory, config.family)
    like = next(iter(tensors.values()))
    for _, _, (spec,), (name,) in placed_rules(config, config.unused_blocks()) if layout.needs_unused else ():
        tensors[name] = with_role(strictness.zeros(name, _final_dtype(like), spec.shape), spec.role)
    return tensors


def _as_float(tensor: Tensor) -> Tensor:
    if (dtype := readable_dtype(tensor)) not in WIDE_FLOATS:
        remedy = "If the model is quantized, add --dequantize. Otherwise, start from its float weights."
        raise UnsupportedError(f"it is {dtype}, and mlx-lm needs floats", remedy, tensor=origin_of(tensor).name)
    return tensor


def _with_types(model: Model, uncast: tuple[str, ...]) -> Model:
    """One vector in F32 would make MLX compute all that follows it in F32, so it gets the type of the matrices."""
    sizes: Counter[DType] = Counter()
    for tensor in model.tensors.values():
        sizes[_final_dtype(tensor)] += tensor.size
    usual = sizes.most_common(1)[0][0]
    kept = {name: _final_dtype(tensor) for name, tensor in model.tensors.items() if name.endswith(uncast)}
    narrowed = {
        name: computed(tensor, tensor.values, DType.F32, rounds_to=usual)
        for name, tensor in model.tensors.items()
        if name not in kept and usual.bits == 16 and _final_dtype(tensor) is DType.F32
    }
    return replace(model, tensors={**model.tensors, **narrowed}).with_marks("final_type", kept)


def _final_dtype(tensor: Tensor) -> DType:
    return tensor.rounds_to or readable_dtype(tensor)
