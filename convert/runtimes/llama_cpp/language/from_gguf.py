"""Turns the model in a GGUF file back into one that transformers loads."""

import struct
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

from weightcast.families.family import SPECULATIVE, Family, Fields
from weightcast.families.inventory import as_published, with_shape
from weightcast.families.settings import is_positive_real
from weightcast.formats.common.errors import DamagedError, Error, UnsupportedError
from weightcast.formats.common.wording import listed, quoted
from weightcast.formats.core.tensor import Tensor, origin_of, readable_dtype
from weightcast.formats.dtypes.blocks import MXFP4
from weightcast.formats.dtypes.dtype import DType
from weightcast.models.config import CONFIG_NAME, Config, json_bytes, with_dtype
from weightcast.models.model import Model
from weightcast.models.tokenizers.settings import TOKENIZER_CONFIG
from weightcast.runtimes.llama_cpp.catalog import family_as_run, family_in_file
from weightcast.runtimes.llama_cpp.keys import SINGLE_FILE_REMEDY, Keys
from weightcast.runtimes.llama_cpp.language.in_keys import tensors_from_keys
from weightcast.runtimes.llama_cpp.language.mxfp4 import with_experts_as_published
from weightcast.runtimes.llama_cpp.language.speculative import HEAD_COUNT_KEY, placed_head
from weightcast.runtimes.llama_cpp.layout import EMBEDDING, HEAD, Placed, as_float, layout_of, placed_rules
from weightcast.runtimes.llama_cpp.settings.description import config_from, describe, first_difference
from weightcast.runtimes.llama_cpp.settings.general import SAMPLING_KEYS, generation_files
from weightcast.runtimes.llama_cpp.tokenizers.to_files import settings_files, token_ids, tokenizer_files
from weightcast.runtimes.llama_cpp.tokenizers.vocabulary import PREFIX
from weightcast.runtimes.strictness import note_left_out
from weightcast.transforms.base import PlanContext
from weightcast.transforms.dequantize.parts import read_descriptor
from weightcast.transforms.quantization.settings import as_dequantized

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "sentencepiece.bpe.model")
# These describe the file, or have moved to the config and the tokenizer's files.
_SPENT_KEYS = (
    *("tokenizer.", "quantize.", "split.", *SAMPLING_KEYS.values()),
    *(f"general.{key}" for key in ("architecture", "type", "file_type", "quantization_version", "alignment")),
    "general.base_model.count",
)


def for_transformers(model: Model, architecture: object, context: PlanContext) -> Model:
    family = family_in_file(architecture, model.metadata)
    left, keeps_blocks = dict(model.tensors), _keeps_blocks(model.tensors, family)
    # The side files may have been lent by a quantized copy of the model, and these weights are dense.
    model = as_dequantized(model, context)
    heads: dict[str, Tensor] = {}
    rebuilt = _config_of(model, left, heads, family)
    # A config that is kept decides the layout too, such as the order of DeepSeek's rotated rows.
    kept = model.config if model.config is not None and _fits(model.config, rebuilt, family, context) else None
    fields = Fields(kept or rebuilt, family_as_run(kept) or family)
    tensors = _as_published(left, fields, keeps_blocks, context)
    tensors |= {tensor.name: tensor for tensor in tensors_from_keys(model.metadata, fields)}
    if head := _speculative_head(heads, fields, context):
        tensors |= head
        rebuilt[layout_of(family).speculative.field] = 1
    dtype = _usual_dtype(tensors)
    config = dict(with_dtype(kept, dtype)) if kept else _completed(rebuilt, model.metadata, dtype, context)
    own_files = _missing_files(model, context) | generation_files(model.metadata, config)
    files = {model.folder + name: data for name, data in own_files.items()} | dict(model.files)
    files[model.folder + CONFIG_NAME] = json_bytes(config)
    context.note("layout-changed", f"Turned llama.cpp's {architecture} into transformers' {config['model_type']}.")
    metadata = _remaining_metadata(model.metadata, fields, context)
    model = replace(model, tensors=tensors, metadata=metadata, config=config, files=files)
    return with_experts_as_published(model, context) if keeps_blocks else model


def _keeps_blocks(tensors: Mapping[str, Tensor], family: Family) -> bool:
    """Whether the experts stay in MXFP4. Any other blocks are refused."""
    experts = {name: tensor.block_type for name, tensor in tensors.items() if name.endswith("_exps.weight")}
    keeps_blocks = family.publishes_mxfp4 and set(experts.values()) == {MXFP4}
    for name, tensor in tensors.items():
        if not (keeps_blocks and name in experts):
            readable_dtype(tensor)
    return keeps_blocks


def _as_published(
    left: dict[str, Tensor], fields: Fields, keeps_blocks: bool, context: PlanContext
) -> dict[str, Tensor]:
    """Takes all of `left`, and refuses a tensor that has no place."""
    placed = (each for each in placed_rules(fields) if not (fields.is_tied and each.names == [HEAD]))
    placed = (each.for_blocks() if keeps_blocks else each for each in placed)
    tensors = {tensor.name: tensor for each in placed for tensor in _undone(each, left)}
    for each in placed_rules(fields, [*fields.unused_blocks(), *layout_of(fields.family).fillers.blocks(fields)]):
        context.remarks.left_out += [name for name in each.names if left.pop(name, None) is not None]
    if left:
        cause = f"transformers has no place for {listed(list(left))} in a {quoted(fields.family.model_type)} model"
        raise UnsupportedError(cause, SINGLE_FILE_REMEDY)
    return tensors


def _completed(config: Config, metadata: Mapping[str, Any], dtype: DType, context: PlanContext) -> dict[str, Any]:
    if "attn_factor" in (config.get("rope_scaling") or {}):
        context.warn(
            "rope-factor-ignored",
            f"llama.cpp ignores the file's yarn_attn_factor, and transformers will ignore the 'attn_factor' in "
            f"{CONFIG_NAME}. If the model's own config calls it 'attention_factor', give it that name.",
        )
    whole = {**token_ids(metadata), **config, "dtype": dtype.numpy_name, "torch_dtype": dtype.numpy_name}
    return dict(sorted(whole.items()))


def _missing_files(model: Model, context: PlanContext) -> dict[str, bytes]:
    """The tokenizer's files that have to be rebuilt from the keys."""
    given = {path.removeprefix(model.folder) for path in model.files}
    if given.isdisjoint(_VOCABULARIES):
        return tokenizer_files(model.metadata, context)
    if "tokenizer.json" in given and TOKENIZER_CONFIG not in given and f"{PREFIX}tokens" in model.metadata:
        # Without its settings, the tokenizer would have no end token and no chat template.
        context.note(
            "tokenizer-copied", f"Kept the copied tokenizer.json, and rebuilt {TOKENIZER_CONFIG} from the GGUF file."
        )
        return settings_files(model.metadata, context)
    context.note("tokenizer-copied", "Took the tokenizer from the copied files, and not from the GGUF file.")
    return {}


def _remaining_metadata(metadata: Mapping[str, Any], fields: Fields, context: PlanContext) -> dict[str, str]:
    layout = layout_of(fields.family)
    spent = (*_SPENT_KEYS, f"{layout.name}.", *(each.key for each in layout.in_keys(fields)))
    left = {key: value for key, value in metadata.items() if not key.startswith(spent)}
    if lost := [key for key, value in left.items() if type(value) is not str]:
        context.note("metadata-left-out", f"Left out metadata that is not text: {listed(lost, 6)}.", keys=lost)
    return {key: value for key, value in left.items() if type(value) is str}


def _config_of(model: Model, left: dict[str, Tensor], heads: dict[str, Tensor], family: Family) -> dict[str, Any]:
    """Takes the tensors that stand for settings out of `left`, and moves those of speculative heads to `heads`."""

    def read_vector(name: str, length: int) -> Sequence[float] | None:
        if left.pop(name, None) is None and name not in model.unselected:
            return None
        stored = next(tensor for tensor in model.index.tensors if tensor.name == name)
        if stored.dtype is DType.F32 and stored.shape == (length,):
            values = struct.unpack(f"<{length}f", read_descriptor(stored))
            if all(map(is_positive_real, values)):
                return values
        raise DamagedError(f"it must hold {length} positive F32 values", tensor=name)

    layout = layout_of(family)
    rows = _take(EMBEDDING, dict(left)).shape[:1]
    keys = Keys({f"{layout.name}.vocab_size": sum(rows), **model.metadata}, layout.name, {*left, *model.unselected})
    if keys.count("block_count") > len(left):
        raise DamagedError(f"{keys.describe('block_count')}, but it has only {len(left):,} tensors")
    # llama.cpp's script writes speculative heads as further layers.
    layers = range(keys.count("block_count"))
    speculative = tuple(f"blk.{number}." for number in layers[::-1][: keys.count_or_zero(HEAD_COUNT_KEY)])
    heads |= {name: left.pop(name) for name in list(left) if name.startswith(speculative)}
    keys.replace("block_count", len(layers) - len(speculative))
    config = config_from(keys, read_vector, family)
    in_layers = {name.split(".", 2)[-1] for name in left}
    config |= {name: not in_layers.isdisjoint(shown) for name, shown in layout.switches.items()}
    # Leaving the head out must not pass for a tie.
    config["tie_word_embeddings"] = HEAD not in left and HEAD not in model.unselected
    return config


def _speculative_head(left: dict[str, Tensor], fields: Fields, context: PlanContext) -> dict[str, Tensor]:
    """The first head, if the family describes it and it is whole. Whatever else is in `left` is left out."""
    tensors, rest = {}, dict(left)
    with suppress(Error):
        tensors, left = {tensor.name: tensor for each in placed_head(fields) for tensor in _undone(each, rest)}, rest
    note_left_out(list(left), f"for {SPECULATIVE}", context)
    return tensors


def _undone(placed: Placed, left: dict[str, Tensor]) -> Iterator[Tensor]:
    stored = [take_shaped(name, shape, left) for name, shape in placed.shapes().items()]
    for spec, tensor in zip(placed.specs, placed.rule.undo(stored), strict=True):
        yield from as_published(placed.block.prefix + spec.name, tensor)


def take_shaped(name: str, shape: tuple[int, ...], left: dict[str, Tensor]) -> Tensor:
    tensor = as_float(_take(name, left))
    # llama-quantize drops leading axes of length one.
    if tensor.size == prod(shape) and (tensor.size == 1 or tensor.shape == shape[-tensor.ndim :]):
        tensor = tensor.reshape(shape)
    return with_shape(tensor, shape, "the file's metadata")


def _take(name: str, left: dict[str, Tensor]) -> Tensor:
    if name not in left:
        raise UnsupportedError(f"a model folder needs {quoted(name)}, which is missing or left out", SINGLE_FILE_REMEDY)
    return left.pop(name)


def _usual_dtype(tensors: Mapping[str, Tensor]) -> DType:
    """That of the matrices, since GGUF has the vectors in F32 whatever the model's type."""
    sizes: Counter[DType] = Counter()
    for tensor in tensors.values():
        if len(origin_of(tensor).shape) > 1 and not tensor.block_type:
            sizes[tensor.rounds_to or readable_dtype(tensor)] += tensor.size
    return sizes.most_common(1)[0][0]


def _fits(given: Config, rebuilt: Config, family: Family, context: PlanContext) -> bool:
    """A config that came with the side files knows more than the keys, such as that a model is Mistral."""
    other, layout = family_as_run(given), layout_of(family)
    fault: str | None = "model_type"
    if other and layout_of(other).name == layout.name and other.section is None:
        theirs, ours = Fields(given, other), Fields(rebuilt, family)
        switches = ["tie_word_embeddings", *layout.switches]
        try:
            fault = first_difference(describe(theirs), describe(ours))
            fault = fault or next((name for name in switches if bool(theirs.get(name)) != ours.get(name)), None)
        except Error as error:
            context.warn(
                "config-rebuilt", f"Rebuilt {CONFIG_NAME} from the GGUF file, and left out the other: {error.cause}."
            )
            return False
    if fault:
        context.warn(
            "config-rebuilt",
            f"Rebuilt {CONFIG_NAME} from the GGUF file, and left out the other, which differs in {fault}.",
        )
    return not fault
