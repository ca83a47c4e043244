"""Turns a model of transformers into the one that llama.cpp runs: its tensors, its settings and its tokenizer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from weightcast.families.family import Family, Fields
from weightcast.families.inventory import Inventory
from weightcast.families.roles import Kind, with_roles
from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.core.tensor import Tensor, readable_dtype, renamed
from weightcast.formats.gguf.metadata import ARCHITECTURE_KEY, U32
from weightcast.models.config import Config
from weightcast.models.model import Model, RuntimeLayout
from weightcast.models.tokenizers.settings import Settings
from weightcast.runtimes import strictness
from weightcast.runtimes.llama_cpp.catalog import family_for
from weightcast.runtimes.llama_cpp.language.speculative import HEAD_COUNT_KEY, head_for_llama_cpp
from weightcast.runtimes.llama_cpp.layout import (
    EMBEDDING,
    HEAD,
    LLAMA_CPP,
    as_float,
    layout_of,
    placed_rules,
    vector,
)
from weightcast.runtimes.llama_cpp.settings.description import describe
from weightcast.runtimes.llama_cpp.settings.general import general_keys
from weightcast.runtimes.llama_cpp.tokenizers.to_keys import tokenizer_keys
from weightcast.transforms.base import PlanContext
from weightcast.transforms.quantization.settings import SIDE_FILE_KEYS, scheme_in
from weightcast.transforms.ties import with_ties_restored


def for_llama_cpp(model: Model, config: Config, context: PlanContext, text_only: bool) -> list[Model]:
    """The language model, and after it any vision part."""
    family = family_for(config)
    if model.has_pinned or scheme_in(config, SIDE_FILE_KEYS):
        raise UnsupportedError(
            "the checkpoint is quantized, in a scheme that llama.cpp can't read",
            "Add --dequantize. If you then quantize it again, the two errors will add up.",
        )
    model = with_ties_restored(model)
    fields, architecture = Fields(config, family), layout_of(family).name
    description = describe(fields)
    inventory = Inventory(with_roles(model.tensors, model.config), model.unselected, fields)
    tensors, in_keys = _laid_out(inventory, fields), _in_keys(inventory, fields)
    strictness.ensure_all_placed(inventory, family)
    if head := head_for_llama_cpp(inventory, fields):
        description.keys |= {"block_count": U32(description.keys["block_count"] + 1), HEAD_COUNT_KEY: U32(1)}
    tensors |= head | {name: vector(name, values) for name, values in description.vectors.items()}
    tensors |= _fillers(fields, tensors[EMBEDDING])
    has_towers = family.section or not inventory.ignored.keys() <= strictness.NOT_MISSED.keys()
    projectors = _projectors(model, config, context) if has_towers and not text_only else []
    strictness.describe_ignored(
        inventory.ignored, projectors, context, text_only or context.remarks.has("text-only"), LLAMA_CPP
    )
    settings = {f"{architecture}.{key}": value for key, value in (description.keys | description.recorded).items()}
    metadata = _metadata_for(model, fields, tensors, settings | in_keys, context)
    context.remark((*description.remarks, *strictness.doubts_about_class(config, LLAMA_CPP)))
    context.note(
        "layout-changed",
        f"Turned transformers' {family.model_type} into llama.cpp's {architecture}, with the config and "
        "the tokenizer inside.",
    )
    # Weights that once were a GGUF file may still have its settings, which must not mix with those of the config.
    stale = (architecture + ".", "tokenizer.", *metadata)
    carried = {key: value for key, value in model.metadata.items() if not str(key).startswith(stale)}
    layout = RuntimeLayout(LLAMA_CPP, architecture)
    return [replace(model, tensors=tensors, metadata=metadata | carried, layout=layout), *projectors]


def _metadata_for(
    model: Model, config: Fields, tensors: Mapping[str, Tensor], settings: Mapping[str, Any], context: PlanContext
) -> dict[str, Any]:
    files, name = model.readable_files(), _name_for(config.family, tensors)
    tokenizer = Settings(files, config.config)
    return {
        ARCHITECTURE_KEY: layout_of(config.family).name,
        "general.type": "model",
        # This is not the folder's name, so that the bytes don't depend on where the source lies.
        "general.name": name,
        **general_keys(files, tokenizer.generation, context),
        "general.quantization_version": U32(2),
        **settings,
        **tokenizer_keys(files, tokenizer, tensors[EMBEDDING].shape[0], context, name),
    }


def _projectors(model: Model, config: Config, context: PlanContext) -> list[Model]:
    from weightcast.runtimes.llama_cpp.vision import vision_part

    part = vision_part(model, config, context) if context.output and context.output.takes_projector else None
    return [replace(part, is_projector=True)] if part else []


def _name_for(family: Family, tensors: Mapping[str, Tensor]) -> str:
    """A folder's name would make the bytes depend on where the source lies."""
    count = sum(tensor.size for tensor in tensors.values())
    unit, step = next(each for each in (("B", 1e9), ("M", 1e6), ("K", 1e3), ("", 1)) if count >= 0.9995 * each[1])
    return f"{family.model_type} {count / step:.3g}{unit}"


def _laid_out(inventory: Inventory, config: Fields) -> dict[str, Tensor]:
    """Make each tensor that the architecture needs from the source's, and refuse any that is missing."""
    tensors: dict[str, Tensor] = {}
    head = next((spec for spec in config.family.outer(config) if spec.role.kind is Kind.HEAD), None)
    is_tied = strictness.is_tied(inventory, config)
    for placed in placed_rules(config):
        if is_tied and head and placed.names == [EMBEDDING]:
            # GGUF shows a tie by having no head. A checkpoint may have either side of it, or both.
            sides = [spec for spec in (*placed.specs, head) if spec.name in inventory.left] or placed.specs
            [embedding] = placed.rule.apply(
                [strictness.as_one(*(as_float(inventory.take(placed.block, each)) for each in sides))]
            )
            tensors[EMBEDDING] = renamed(embedding, EMBEDDING)
        elif not (is_tied and placed.names == [HEAD]):
            first = inventory.left.get(placed.block.prefix + placed.specs[0].name)
            tensors |= (placed.for_blocks() if first and first.block_type else placed).made_from(inventory)
    if layout_of(config.family).needs_head:
        tensors.setdefault(HEAD, renamed(tensors[EMBEDDING], HEAD))
    return tensors


def _in_keys(inventory: Inventory, config: Fields) -> dict[str, Any]:
    if not list(layout_of(config.family).in_keys(config)):
        return {}
    from weightcast.runtimes.llama_cpp.language.in_keys import keys_from_tensors

    return keys_from_tensors(inventory, config)


def _fillers(config: Fields, embedding: Tensor) -> dict[str, Tensor]:
    fillers = layout_of(config.family).fillers
    dtype = fillers.dtype or embedding.rounds_to or readable_dtype(embedding)
    placed = placed_rules(config, fillers.blocks(config))
    return {name: strictness.zeros(name, dtype, shape) for each in placed for name, shape in each.shapes().items()}
