"""The way back, from a dense folder of mlx-lm to one of transformers. It undoes the rules of `to_mlx`."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from weightcast.families.family import Family, Fields, family_named, family_of
from weightcast.families.inventory import as_published, blanks, with_shape
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.wording import listed, quoted
from weightcast.formats.core.roles import is_in_a_tower
from weightcast.formats.core.tensor import Tensor, with_role
from weightcast.models.config import CONFIG_NAME, Config
from weightcast.models.model import Model
from weightcast.runtimes import strictness
from weightcast.runtimes.mlx.layout import MLX, Placed, is_convolution, is_in_mlx_lm, layout_of, placed_rules
from weightcast.runtimes.mlx.steps import PICTURE_ROPE_FIELDS
from weightcast.transforms.base import PlanContext


def rules_to_undo(model: Model, config: Config) -> list[Placed]:
    """As mlx-lm does, this tells by the convolutions whether the norms and multipliers are still transformers'."""
    if not ((family := family_of(config)) and is_in_mlx_lm(family)):
        return []
    fields, stored = Fields(config, family), {**model.tensors, **model.unselected}
    # A damaged config may claim any number of layers, but each real one has a tensor.
    rules = list(placed_rules(fields, islice(fields.blocks(), len(stored) + 2)))
    for _, _, (spec, *_), (name, *_) in rules:
        is_telling = is_convolution(spec.role.kind, spec.shape) and spec.shape[-1] > 1
        if is_telling and (name not in stored or stored[name].shape == spec.shape):
            return []
    return rules


def restored(model: Model, config: Config, context: PlanContext) -> Model:
    """Tensors that lack mlx-lm's names stay as they are, for the whole-model check to judge."""
    if not ((family := family_of(config)) and is_in_mlx_lm(family)):
        _judge_unknown(model, config, context)
        return model
    model = replace(model, metadata={**model.metadata, "format": "pt"})
    stored, left = model.tensors, dict(model.tensors)
    tensors: dict[str, Tensor] = {}
    for block, rule, specs, names in rules_to_undo(model, config):
        if all(name in left for name in names):
            shapes = zip(names, rule.apply(blanks(specs)), strict=True)
            made = rule.undo([with_shape(left.pop(name), blank.shape, CONFIG_NAME) for name, blank in shapes])
            for spec, tensor in zip(specs, made, strict=True):
                tensors |= {
                    each.name: each for each in as_published(block.prefix + spec.name, with_role(tensor, spec.role))
                }
    if not tensors:
        return model
    fields = Fields(config, family)
    for placed in placed_rules(fields, islice(fields.unused_blocks(), len(stored))):
        left.pop(placed.names[0], None)
    if family.section is not None:
        # mlx-lm drops the towers, and mlx-vlm lays them out in a way of its own.
        towers = [left.pop(name) for name in list(left) if is_in_a_tower(name)]
        strictness.describe_ignored({"vision or audio": towers}, [], context, False, "mlx-lm")
        model = model.with_config(_language_config(fields))
    context.remarks.withdraw("mlx-layout")
    if any(name not in stored or stored[name].shape != tensor.shape for name, tensor in tensors.items()):
        context.note("layout-changed", f"Gave mlx-lm's {family.model_type} the names and shapes of transformers.")
    return replace(model, tensors=tensors | left)


def _judge_unknown(model: Model, config: Config, context: PlanContext) -> None:
    """Stacks and convolutions are what mlx-lm rearranges in every family, and it may have shifted norms too."""
    moved = [name for name, tensor in model.tensors.items() if name.endswith(".weight") and tensor.ndim > 2]
    if not (moved and context.output) or context.output.runtime == MLX:
        return
    cause = f"MLX keeps {listed(moved)} in its own arrangement"
    if context.output.runtime:
        raise UnsupportedError(
            f"{cause}, which weightcast can't undo for the model type {quoted(config.get('model_type'))}",
            "Start from the model that it was made from. Or leave out --runtime, and the result stays one for MLX.",
        )
    if not context.remarks.has("mlx-layout"):
        context.warn("mlx-layout", f"{cause}, so the result is a model for MLX, which transformers may not load.")


def _language_config(fields: Fields) -> Config:
    """That of the language model alone, since transformers would make up the towers that a config describes."""
    wrapper: Family = fields.family
    family = family_named(wrapper.wrapped_type or layout_of(wrapper).wrappers[wrapper.model_type])
    assert family
    config = {name: fields.whole[name] for name in ("dtype", "torch_dtype") if name in fields.whole}
    config |= {name: value for name, value in fields.config.items() if name != "auto_map"}
    config |= {name: _for_text(rope) for name in ("rope_scaling", "rope_parameters") if (rope := fields.section(name))}
    # The wrapper's defaults may not be those of the language model's own class.
    given = {wrapper.aliases.get(name, name) for name in config}
    differing = (name for name, value in wrapper.defaults.items() if value != family.defaults.get(name))
    config |= {name: wrapper.defaults[name] for name in differing if name not in given}
    return config | {"model_type": family.model_type, "architectures": [family.model_class]}


def _for_text(rope: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in rope.items() if name not in PICTURE_ROPE_FIELDS}
    return {name: "default" if value == "mrope" else value for name, value in kept.items()}
