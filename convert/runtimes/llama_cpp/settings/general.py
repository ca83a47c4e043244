"""The `general.*` keys that side files decide: how to sample, and the licence and base models on the model's card."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from weightcast.formats.common.wording import listed
from weightcast.formats.gguf.keys import fitted
from weightcast.formats.gguf.metadata import I32, U32, Array
from weightcast.models.config import Config, json_bytes
from weightcast.models.model_card import MODEL_CARD, card_entries, hub_id_of
from weightcast.models.tokenizers.settings import GENERATION_CONFIG
from weightcast.places.base import Place
from weightcast.runtimes.llama_cpp.keys import shortest_decimal
from weightcast.runtimes.llama_cpp.tokenizers.to_files import end_tokens, token_ids
from weightcast.transforms.base import PlanContext

SAMPLING_PREFIX = "general.sampling."
# Each field of the generation config, with its key and the values that mean something.
_SAMPLING: Mapping[str, tuple[str, Callable[[float], bool]]] = {
    "temperature": ("temp", lambda value: 0 <= value < 1e6),
    "top_k": ("top_k", lambda value: -1 <= value < 2**31 and value == int(value)),
    "top_p": ("top_p", lambda value: 0 <= value <= 1),
    "min_p": ("min_p", lambda value: 0 <= value <= 1),
    "repetition_penalty": ("penalty_repeat", lambda value: 0 < value < 1e6),
}
SAMPLING_KEYS = {field: SAMPLING_PREFIX + key for field, (key, _) in _SAMPLING.items()}
# The tokens that are never generated. Gemma 4's unified model would otherwise write those that end a picture.
_SUPPRESSED = "suppress_tokens"
_SUPPRESSED_KEY = f"tokenizer.ggml.{_SUPPRESSED}"
_LICENCE_KEYS = {"license": "license", "license_name": "license.name", "license_link": "license.link"}


def general_keys(files: Mapping[str, Place], generation: Mapping[str, Any], context: PlanContext) -> dict[str, Any]:
    return _sampling_keys(generation, context) | (_card_keys(files[MODEL_CARD], context) if MODEL_CARD in files else {})


def _sampling_keys(generation: Mapping[str, Any], context: PlanContext) -> dict[str, Any]:
    given = {field: value for field in _SAMPLING if (value := generation.get(field)) is not None}
    if generation.get("do_sample") is False:
        given["temperature"] = 0
    unfit = [
        field for field, value in given.items() if type(value) not in (int, float) or not _SAMPLING[field][1](value)
    ]
    if unfit:
        text = f"Left out settings of {GENERATION_CONFIG} whose values llama.cpp can't sample with: {listed(unfit, 5)}."
        context.warn("metadata-lost", text, keys=unfit)
    keys = {
        SAMPLING_KEYS[field]: int(value) if field == "top_k" else value
        for field, value in given.items()
        if field not in unfit
    }
    suppressed = {_SUPPRESSED_KEY: Array(I32, tokens)} if (tokens := _token_ids(generation.get(_SUPPRESSED))) else {}
    return {key: fitted(key, value) for key, value in keys.items()} | suppressed


def _token_ids(value: object) -> list[int]:
    return [each for each in value if type(each) is int and 0 <= each < 2**31] if isinstance(value, list) else []


def _card_keys(card: Place, context: PlanContext) -> dict[str, Any]:
    entries, unreadable = card_entries(card, (*_LICENCE_KEYS, "base_model"))
    if unreadable:
        text = f"Left out entries of {MODEL_CARD} that are neither text nor a list in YAML: {listed(unreadable, 4)}."
        context.warn("metadata-lost", text, keys=unreadable)
    keys: dict[str, Any] = {
        f"general.{key}": ", ".join(entries[name]) for name, key in _LICENCE_KEYS.items() if entries.get(name)
    }
    # A link may also name a file beside the card, which the GGUF file will not have.
    if not re.match(r"https?://", keys.get("general.license.link", "")):
        keys.pop("general.license.link", None)
    # Trainers record the base model's folder here, which must stay private.
    bases = list(dict.fromkeys(filter(None, map(hub_id_of, entries.get("base_model", ())))))
    keys |= {"general.base_model.count": U32(len(bases))} if bases else {}
    for number, base in enumerate(bases):
        owner, _, name = base.rpartition("/")
        facts = {"name": name, "organization": owner, "repo_url": f"https://huggingface.co/{base}"}
        keys |= {f"general.base_model.{number}.{key}": value for key, value in facts.items()}
    return keys


def generation_files(metadata: Mapping[str, Any], config: Config) -> dict[str, bytes]:
    """The way back. Where this file is present, transformers takes the ids of tokens from it alone."""
    settings: dict[str, Any] = {}
    for field, key in SAMPLING_KEYS.items():
        # To llama.cpp, a negative value is as zero.
        if isinstance(value := metadata.get(key), int | float) and _SAMPLING[field][1](value := max(value, 0)):
            settings[field] = shortest_decimal(value) if isinstance(value, float) else int(value)
    if settings.get("temperature") == 0:
        # transformers refuses to save settings for sampling beside this one.
        settings = {"do_sample": False} | {field: settings[field] for field in settings.keys() & {"repetition_penalty"}}
    elif settings.keys() - {"repetition_penalty"}:
        settings["do_sample"] = True
    if tokens := _token_ids(metadata.get(_SUPPRESSED_KEY)):
        settings[_SUPPRESSED] = tokens
    ends = end_tokens(metadata)
    if not settings and len(ends) < 2:
        return {}
    # A config that came with the side files may know more end tokens than the keys do.
    given = config.get("eos_token_id")
    ends = list(dict.fromkeys(ends + _token_ids(given if isinstance(given, list) else [given])))
    ids = token_ids(metadata) | ({"eos_token_id": ends if len(ends) > 1 else ends[0]} if ends else {})
    return {GENERATION_CONFIG: json_bytes(dict(sorted((ids | settings).items())))}
