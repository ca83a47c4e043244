"""Compares a model's tensors with its config. Only names, types and shapes are looked at.

A loader fills a tensor that it doesn't find with random values, and only logs that. A family knows each tensor that
must be there. Of any other model only the layers and the vocabulary are judged, and only where the config leaves no
doubt about them.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import Literal, NamedTuple

from weightcast.families.family import EXPERT, Fields, family_of
from weightcast.families.inventory import specs_in_memory
from weightcast.families.model_types import facts_of, is_tied
from weightcast.formats.common.errors import DamagedError
from weightcast.formats.core.roles import TOKEN_EMBEDDINGS, Kind, is_in_a_layer, is_in_a_tower, is_weight_of
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.dtypes.dtype import CASTABLE, WIDE_FLOATS
from weightcast.models.config import Config, sections

Tensors = Mapping[str, Tensor]

# A damaged config may claim any number of layers or experts.
MOST_MISFITS = 20_000

_GENERATOR = "ForCausalLM|LMHeadModel|ForConditionalGeneration"
_CLASS = rf"(?:FSDP)?(\w+?)(?:Text)?(?:{_GENERATOR}|Model|For(?:Sequence|Token)Classification)"
_OTHER_HEADS = ("score.", "classifier.", "value_head.")
_LAYER = re.compile(r"((?:[^.]+\.)*?(?:layers?|h|blocks?)\.)(\d{1,9})\.")
_LAYER_COUNT = re.compile(r"(.*_)?(layers?|blocks|depth)")
# A speculative head may be stored as further layers, which loaders pass over.
_SPECULATIVE_COUNT = re.compile(r"num_nextn_predict_layers|num_mtp_(layers|modules)|mtp_num_(hidden_)?layers")
_SPECULATIVE_PARTS = (".eh_proj.", ".enorm.")
_BESIDE_CODES = re.compile(r"bias|.*(scale|zero).*|g_idx|weight_shape")


class Misfit(NamedTuple):
    fault: Literal["missing", "shape", "surplus"]
    # That of a tensor, or the prefix of a whole layer.
    name: str
    # For a wrong shape, what it is and what it should be.
    detail: str = ""


def described_by(config: Config, names: Collection[str]) -> Fields | None:
    """The config as its family reads it. This is None if the family is unknown, or the model is of another class."""
    family = family_of(config)
    # EAGLE's draft heads have the config of the model that they serve, and only a part of its tensors.
    if family is None or "fc.weight" in names or "model.fc.weight" in names:
        return None
    if name := _class_of(config):
        name = next((name.removesuffix(task) + "Model" for task in family.tasks if name.endswith(task)), name)
        found, usual = re.fullmatch(_CLASS, name), re.fullmatch(_CLASS, family.model_class or "")
        if not found or _plain(found[1]) not in (_plain(family.model_type), usual and _plain(usual[1])):
            return None
    with suppress(DamagedError):
        fields = Fields(config, family)
        # transformers always saves the number of layers, or else a list of them. Otherwise this config is not whole.
        if family.layers_field in (*fields.unread(), *family.fallbacks):
            # A field that makes no sense may be meant for code that we don't know.
            list(chain(islice(fields.blocks(), 2), family.in_memory(fields)))
            return fields
    return None


def has_own_code(config: Config) -> bool:
    """Code that transformers has since adopted does not count."""
    classes = config.get("auto_map")
    if not (isinstance(classes, dict) and any(key.startswith("AutoModel") for key in classes)):
        return False
    family = family_of(config)
    return not (family and any(str(each).rpartition("--")[2] == family.adopted_code for each in classes.values()))


def misfits_in_family(
    tensors: Tensors, config: Fields, *, is_quantized: bool, is_lent: bool, needs_head: bool
) -> Iterator[Misfit]:
    """`is_lent` says that the config was not saved with these weights."""
    family = config.family
    found = family.usual_tensors({family.usual_name(name): tensor for name, tensor in tensors.items()}, config)
    # Each scheme has its own names for a layer's codes, so there it is enough that the layer has some.
    packed = _modules_with_codes(found) if is_quantized else set()
    outer = {spec.role.kind: spec.name for spec in family.outer(config)}
    embedding, head = outer.get(Kind.EMBEDDING), outer.get(Kind.HEAD)
    optional = (
        {head} if config.is_tied or not needs_head or _is_headless(tensors, config, embedding, is_lent) else set()
    )
    if config.is_tied and head in found:
        optional.add(embedding)
    is_classifier = needs_head and _class_of(config.config).endswith("Classification")
    if is_classifier and not any(name.startswith(_OTHER_HEADS) for name in found):
        yield Misfit("missing", "classifier.*" if family.tasks else "score.weight")
    # Training often freezes the tower. A folder that was published without it is served for text alone.
    if is_lent and family.section and _lacks_tower(tensors, config.whole.get("vision_config", {})):
        yield Misfit("missing", "the vision tower")
    left = dict(found)
    for name, shape in _expected(config, found, packed):
        if (tensor := left.pop(name, None)) is None:
            if name not in optional and name.rpartition(".")[0] not in packed:
                yield Misfit("missing", name)
        # bitsandbytes may keep its codes in one column of floats.
        elif tensor.shape != shape and not (packed and (tensor.dtype not in CASTABLE or 1 in tensor.shape)):
            yield _wrong_shape(tensor, list(shape))
    layer = re.compile(rf"({re.escape(family.layer_prefix)})(\d{{1,9}})\.")
    count = config.count(family.layers_field)
    for prefix, layers in _layer_lists(left, layer).items():
        for number in _surplus(layers, count, config.config):
            if not all(map(family.why_ignored, layers[number])):
                yield Misfit("surplus", f"{prefix}{number}.*")
        # A loader passes over a bias or a norm that a kindred family's config lacks, and then computes another model.
        if is_lent and not is_quantized and not has_own_code(config.config):
            names = (name for number in layers if number < count for name in layers[number])
            unused = config.unused_among(found)
            names = (name for name in names if name.endswith(("_proj.bias", "norm.weight")) and name not in unused)
            yield from (Misfit("surplus", name) for name in names)


def misfits_in_any_model(tensors: Tensors, config: Config, *, is_quantized: bool) -> Iterator[Misfit]:
    text = _text_section(config)
    size, count = text.get("vocab_size"), text.get("num_hidden_layers", text.get("n_layer", text.get("num_layers")))
    # A model that was found by a search may have layers with no tensors, and a draft head has no vocabulary.
    if type(size) is not int or "block_configs" in text or "fc.weight" in tensors:
        return
    vocabulary = vocabulary_tensors(tensors, config, None)
    for tensor in vocabulary:
        # A few embeddings have rows beyond the vocabulary, such as for a picture's token.
        if tensor.ndim != 2 or tensor.shape[0] < size:
            yield _wrong_shape(tensor, f"{size:,} rows")
    lists = {
        prefix: each
        for prefix, each in _layer_lists(tensors, _LAYER).items()
        if not is_in_a_tower(prefix) and "mtp" not in prefix
    }
    model_type = config.get("model_type")
    # transformers joins or shares the layers of a few models as it loads them.
    if type(count) is not int or len(lists) != 1 or not model_type or facts_of(str(model_type)).is_rearranged:
        return
    ((prefix, layers),) = lists.items()
    parts = (each for each in sections(config) if each is not config.get("vision_config"))
    counts = [value for each in parts for key, value in each.items() if _LAYER_COUNT.fullmatch(key)]
    # The layers may be those of another part, such as a lone decoder.
    if max(layers) + 1 == count or max(layers) + 1 not in counts:
        yield from (Misfit("missing", f"{prefix}{number}.*") for number in range(count) if number not in layers)
        yield from (Misfit("surplus", f"{prefix}{number}.*") for number in _surplus(layers, count, text))
    if _class_of(config).endswith("ForCausalLM") and not (is_quantized or has_own_code(config)):
        matrices = [each for each in tensors.values() if each.ndim > 1 and max(each.shape) >= size]
        if not matrices:
            yield Misfit("missing", "the embedding")
        elif matrices == vocabulary[:1] and is_tied(config) is False and "." in prefix[:-1]:
            yield Misfit(
                "missing", "lm_head.weight" if is_weight_of(matrices[0].name, TOKEN_EMBEDDINGS) else "the embedding"
            )


def lost_scales(tensors: Tensors) -> Iterator[Misfit]:
    """Whatever the scheme, a layer's codes need a scale if other codes of their type have one."""
    scaled = {module for module, _, leaf in (name.rpartition(".") for name in tensors) if "scale" in leaf}
    codes = {
        name.rpartition(".")[0]: each.dtype
        for name, each in tensors.items()
        if each.dtype not in WIDE_FLOATS and each.ndim == 2 and name.endswith(("weight", "_packed"))
        if is_in_a_layer(name)
    }
    types = {codes[module] for module in scaled & codes.keys()}
    return (Misfit("missing", f"{each}.*scale*") for each in codes if codes[each] in types and each not in scaled)


def vocabulary_tensors(tensors: Tensors, config: Config, fields: Fields | None) -> list[Tensor]:
    """The embedding and the head. There are none where the config's vocab_size may not be their number of rows."""
    if fields is not None:
        names = [spec.name for spec in fields.family.outer(fields) if spec.role.kind in (Kind.EMBEDDING, Kind.HEAD)]
        endings = tuple(".".join(name.split(".")[-2:]) for name in names)
        return [
            each for name, each in tensors.items() if name.endswith(endings) and fields.family.usual_name(name) in names
        ]
    settings = [(key, value) for each in sections(config) for key, value in each.items() if "vocab" in key]
    settings = [each for each in settings if each[0] != "type_vocab_size"]
    if has_own_code(config) or not settings or any(each != ("vocab_size", settings[0][1]) for each in settings):
        return []
    return [
        tensor
        for name, tensor in tensors.items()
        if not is_in_a_layer(name) and not is_in_a_tower(name)
        if is_weight_of(name, (*TOKEN_EMBEDDINGS, "lm_head", "embed_out"))
    ]


def vocabulary_size(config: Config, fields: Fields | None) -> object:
    return fields.get("vocab_size") if fields else _text_section(config).get("vocab_size")


def _plain(name: str) -> str:
    return name.lower().replace("_", "")


def _text_section(config: Config) -> Config:
    return inner if isinstance(inner := config.get("text_config"), dict) else config


def _class_of(config: Config) -> str:
    classes = config.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else ""


def _lacks_tower(tensors: Tensors, section: object) -> bool:
    """A null section means that the model has no tower. A tower whose section counts no layers may have none."""
    names = list(filter(is_in_a_tower, tensors))
    is_shallow = isinstance(section, dict) and section and not any(map(_LAYER_COUNT.fullmatch, section))
    return section is not None and not (names if is_shallow else any(map(is_in_a_layer, names)))


def _is_headless(tensors: Tensors, config: Fields, embedding: str | None, is_lent: bool) -> bool:
    """Embedders and reward models often keep the class of the generator that they were made from in their config."""
    name = _class_of(config.config)
    if config.family.tasks or (name and not re.search(_GENERATOR, name)):
        return True
    is_trunk = embedding is not None and embedding.partition(".")[2] in tensors
    return not (is_lent and name) and (is_trunk or any(each.startswith(_OTHER_HEADS) for each in tensors))


def _expected(config: Fields, found: Tensors, packed: set[str]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The name and shape of each tensor, with each layer's experts in the layout that the model has for them."""
    for block in config.blocks():
        specs = list(block.specs)
        for rule, stacks in specs_in_memory(config, block):
            firsts = [block.prefix + name.replace(EXPERT, "0") for name in rule.inputs]
            if any(
                name in found or (name.endswith(".weight") and name.rpartition(".")[0] in packed) for name in firsts
            ):
                specs = [spec for spec in specs if spec.name not in rule.outputs] + stacks
        for name, shape in ((block.prefix + spec.name, spec.shape) for spec in specs):
            if EXPERT not in name:
                yield name, shape
            # Some schemes stack the experts, under names of their own.
            elif (experts := name.partition("." + EXPERT)[0]) not in packed or f"{experts}.0" in packed:
                yield from ((name.replace(EXPERT, str(number)), shape[1:]) for number in range(shape[0]))


def _modules_with_codes(names: Collection[str]) -> set[str]:
    """A scheme may put a layer's codes into a module within that layer."""
    modules: set[str] = set()
    for module, _, leaf in (name.rpartition(".") for name in names):
        while module and module not in modules and not _BESIDE_CODES.fullmatch(leaf):
            modules.add(module)
            module = module.rpartition(".")[0]
    return modules


def _wrong_shape(tensor: Tensor, expected: object) -> Misfit:
    return Misfit("shape", tensor.name, f"is {list(tensor.shape)}, where the config gives {expected}")


def _layer_lists(names: Collection[str], layer: re.Pattern[str]) -> dict[str, dict[int, list[str]]]:
    """The names in each numbered layer, by what stands before the number."""
    lists: dict[str, dict[int, list[str]]] = {}
    for found in filter(None, map(layer.match, names)):
        lists.setdefault(found[1], {}).setdefault(int(found[2]), []).append(found.string)
    return lists


def _surplus(layers: Mapping[int, list[str]], count: int, config: Config) -> Iterator[int]:
    count += max((n for key, n in config.items() if _SPECULATIVE_COUNT.fullmatch(key) and type(n) is int), default=0)
    for number, names in sorted(layers.items()):
        if number >= count and not any(part in name for name in names for part in _SPECULATIVE_PARTS):
            yield number
