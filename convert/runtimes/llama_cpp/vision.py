"""Turns a model's vision tower and projector into the mmproj file that llama.cpp loads beside the language model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from weightcast.families.family import Block, Family, Fields, family_of
from weightcast.families.inventory import Inventory
from weightcast.families.settings import Settings, is_positive_real
from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import listed, quoted
from weightcast.formats.core.roles import Kind, is_in_a_layer
from weightcast.formats.core.tensor import Tensor, origin_of, renamed
from weightcast.formats.gguf.metadata import ARCHITECTURE_KEY, F32, U32, Array
from weightcast.models.config import CONFIG_NAME, Config, config_in
from weightcast.models.model import Model, RuntimeLayout
from weightcast.models.tokenizers.vocabularies import read_tokens
from weightcast.places.base import Place
from weightcast.runtimes.llama_cpp.keys import NOT_IN_GGUF_REMEDY, computes_otherwise
from weightcast.runtimes.llama_cpp.layout import LLAMA_CPP, PROJECTOR, as_float, placed_rules
from weightcast.runtimes.llama_cpp.settings.description import describe
from weightcast.runtimes.llama_cpp.towers import AUDIO, TEXT_WIDTH, VISION, Tower
from weightcast.transforms.base import PlanContext

PROCESSOR_CONFIG, PREPROCESSOR_CONFIG = "processor_config.json", "preprocessor_config.json"

_TYPE_KEY = "clip.projector_type"
_TEXT_ONLY_REMEDY = "To write the language model alone, add --text-only."
# llama.cpp takes quick GELU where the file has neither key. Its GELU is always the approximation by tanh.
_ACTIVATIONS = {
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu"), ("clip.use_gelu",)),
    **dict.fromkeys(("silu", "swish"), ("clip.use_silu",)),
    "quick_gelu": (),
}
_LARGEST_BYTE, _CHANNELS = 255, 3


def vision_part(model: Model, config: Config, context: PlanContext) -> Model | None:
    """None means that only the language model can be written. A warning says why, unless the user chose that."""
    family = family_of(config)
    tower = family.layout(Tower) if family else None
    if family is None or tower is None:
        return None
    if (own := _tensors_for(VISION, model, family)) is None:
        return None
    # The family may know other layouts of the config.
    text = Fields(config, family)
    with _in_tower(VISION, _TEXT_ONLY_REMEDY):
        model_type = _section_of(text, VISION).get("model_type")
        if not own:
            reason = "the checkpoint has no tensors of its vision tower"
        elif model_type and model_type not in tower.model_types:
            reason = f"a vision tower of the type {quoted(model_type)} can't be written for llama.cpp"
        elif (preprocessor := _preprocessor_in(model.readable_files(), tower, "image_processor")) is None:
            reason = f"there is no {PREPROCESSOR_CONFIG}. For an mmproj file, name a folder with one in --files-from"
        else:
            tower.check_text(text)
            fields = _fields_of(tower, text, VISION)
            metadata = _metadata_for(tower, fields, preprocessor, family.model_type, context)
            tensors = _laid_out(Inventory(own, model.unselected, fields), fields, "v.")
            for name, token in tower.token_rows.items():
                tensors[name] = _embedding_of(token, model, text)
            reason = ""
    if reason:
        names = [origin_of(tensor).name for tensor in own.values()]
        context.warn("text-only", f"Only the language model is written, since {reason}.", tensors=names)
        return None
    if tower.audio and (own := _tensors_for(AUDIO, model, family)):
        with _in_tower(AUDIO, "To write the model without it, add --exclude '*audio*'."):
            fields = _fields_of(tower.audio, text, AUDIO)
            metadata = _with_audio_keys(metadata, tower.audio, fields, model.readable_files(), context)
            tensors |= _laid_out(Inventory(own, model.unselected, fields), fields, "a.")
    return _as_model(model, tensors, metadata)


def _tensors_for(purpose: str, model: Model, family: Family) -> dict[str, Tensor] | None:
    """None means that the user has left this tower out."""
    own = {name: tensor for name, tensor in model.tensors.items() if family.why_ignored(name) == purpose}
    return None if not any(map(is_in_a_layer, own)) and purpose in map(family.why_ignored, model.unselected) else own


@contextmanager
def _in_tower(purpose: str, way_around: str) -> Iterator[None]:
    try:
        yield
    except (DamagedError, UnsupportedError) as error:
        remedy = "" if error.remedy == NOT_IN_GGUF_REMEDY else error.remedy
        cause, remedy = f"for the {purpose} tower, {error.cause}", f"{remedy} {way_around}".strip()
        raise type(error)(cause, remedy, path=error.path, tensor=error.tensor) from None


def _section_of(text: Fields, purpose: str) -> Mapping[str, Any]:
    return Settings(text.whole, CONFIG_NAME).section(f"{purpose}_config")


def _preprocessor_in(files: Mapping[str, Place], tower: Tower, kind: str) -> Settings | None:
    """transformers 5 saves the settings within those of the whole processor, and prefers them there."""
    if PROCESSOR_CONFIG in files:
        whole = Settings(config_in(files[PROCESSOR_CONFIG]) or {}, PROCESSOR_CONFIG)
        if settings := whole.section(kind):
            return Settings(_with_defaults(settings, tower), PROCESSOR_CONFIG, f"{kind}.")
    if PREPROCESSOR_CONFIG in files:
        return Settings(_with_defaults(config_in(files[PREPROCESSOR_CONFIG]) or {}, tower), PREPROCESSOR_CONFIG)
    return None


def _with_defaults(settings: Mapping[str, Any], tower: Tower) -> dict[str, Any]:
    return {**tower.preprocessor, **{name: value for name, value in settings.items() if value is not None}}


def _fields_of(tower: Tower, text: Fields, purpose: str) -> Fields:
    values = dict(_section_of(text, purpose))
    for name, default in {TEXT_WIDTH: None, **tower.shared}.items():
        section, _, field = name.rpartition(".")
        values[name] = text.get(field, default) if section else text.whole.get(field, default)
    return Fields(values, tower.family._replace(layouts=[tower.layout]))


def _metadata_for(
    tower: Tower, fields: Fields, preprocessor: Settings, model_type: str, context: PlanContext
) -> dict[str, Any]:
    flags = ["clip.has_vision_encoder"]
    if tower.activation:
        if (activation := str(fields.get(tower.activation))) not in _ACTIVATIONS:
            raise computes_otherwise(fields, tower.activation, f"knows only {', '.join(_ACTIVATIONS)}")
        flags += _ACTIVATIONS[activation]
    # The fields that are read here count as understood.
    further = {**_colour_keys(preprocessor), **tower.keys(fields, preprocessor)}
    return {
        ARCHITECTURE_KEY: PROJECTOR,
        "general.type": "mmproj",
        "general.name": f"{model_type} vision",
        "general.quantization_version": U32(2),
        _TYPE_KEY: tower.layout.name,
        **dict.fromkeys(flags, True),
        **_keys_of(VISION, fields, further, context),
    }


def _with_audio_keys(
    metadata: Mapping[str, Any], tower: Tower, fields: Fields, files: Mapping[str, Place], context: PlanContext
) -> dict[str, Any]:
    """llama.cpp would take the usual key for the projector's type as that of both towers."""
    extractor = _preprocessor_in(files, tower, "feature_extractor") or Settings(tower.preprocessor, PROCESSOR_CONFIG)
    keys = _keys_of(AUDIO, fields, {"projector_type": tower.layout.name, **tower.keys(fields, extractor)}, context)
    keys |= {"clip.has_audio_encoder": True, f"clip.{VISION}.projector_type": metadata[_TYPE_KEY]}
    return {key: value for key, value in metadata.items() if key != _TYPE_KEY} | keys


def _keys_of(purpose: str, fields: Fields, further: Mapping[str, Any], context: PlanContext) -> dict[str, Any]:
    list(fields.family.outer(fields))
    description = describe(fields)
    context.remark(description.remarks)
    return {f"clip.{purpose}.{key}": value for key, value in {**description.keys, **further}.items()}


def _colour_keys(preprocessor: Settings) -> dict[str, Array]:
    """llama.cpp always divides by 255 and then normalises, so any other scaling is folded into those two keys."""
    scale = preprocessor.real("rescale_factor", 1 / _LARGEST_BYTE) if preprocessor.get("do_rescale", True) else 1
    keys = {}
    for name, neutral in (("image_mean", 0.0), ("image_std", 1.0)):
        values = preprocessor.get(name) if preprocessor.get("do_normalize", True) else neutral
        values = values if isinstance(values, list) else [values] * _CHANNELS
        if len(values) != _CHANNELS or not all(is_positive_real(each) or each == neutral for each in values):
            raise preprocessor.invalid(name, "a positive number, or one for each of the three colours")
        if not all(each == 0 or is_positive_real(each / (scale * _LARGEST_BYTE)) for each in values):
            raise preprocessor.invalid("rescale_factor", "a number such as 1/255")
        keys[name] = Array(F32, [each / (scale * _LARGEST_BYTE) for each in values])
    return keys


def _laid_out(inventory: Inventory, fields: Fields, before_layers: str) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for placed in placed_rules(fields):
        prefix = "" if placed.block.number is None else before_layers
        tensors |= {prefix + name: tensor for name, tensor in placed.made_from(inventory).items()}
    if unknown := [origin_of(tensor).name for tensor in inventory.left.values()]:
        remedy = "If the tower runs rightly without that, leave it out with --exclude."
        raise UnsupportedError(f"{CONFIG_NAME} gives no place to {listed(unknown)}", remedy)
    return tensors


def _embedding_of(token: str, model: Model, text: Fields) -> Tensor:
    inventory = Inventory(model.tensors, model.unselected, text)
    # A tied model may have only its head.
    sides = [spec for spec in text.family.outer(text) if spec.role.kind in (Kind.EMBEDDING, Kind.HEAD)]
    stored = next((spec for spec in sides if spec.name in inventory.left), sides[0])
    embedding = as_float(inventory.take(Block(None, "", sides), stored))
    tokens = read_tokens(model.readable_files())
    if (number := tokens.id_of(token) if tokens else None) is None or not 0 <= number < embedding.shape[0]:
        raise UnsupportedError(f"llama.cpp needs the embedding of {quoted(token)}, and the model has no such token")
    return embedding[number]


def _as_model(model: Model, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> Model:
    tensors = {name: renamed(tensor, name) for name, tensor in tensors.items()}
    layout = RuntimeLayout(LLAMA_CPP, PROJECTOR)
    return replace(model, tensors=tensors, metadata=metadata, config=None, files={}, unselected={}, layout=layout)
