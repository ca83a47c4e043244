"""The small files beside a vocabulary: which tokens were added, and which have a role."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from weightcast.formats.common.errors import DamagedError, located
from weightcast.formats.common.wording import quoted
from weightcast.models.config import CONFIG_NAME
from weightcast.models.tokenizers.inputs import ensure_unicode, expect, optional, read_object, read_text
from weightcast.places.base import Place

# Each role as transformers names it, with GGUF's key. The misspelling is GGUF's.
ROLE_KEYS = {
    "bos": "bos_token_id",
    "eos": "eos_token_id",
    "unk": "unknown_token_id",
    "pad": "padding_token_id",
    "sep": "seperator_token_id",
    "mask": "mask_token_id",
    "cls": "cls_token_id",
}
TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"

DEFAULT_TEMPLATE = "default"
TEMPLATE_FILE = "chat_template.jinja"
_NAMED_TEMPLATE = re.compile(r"additional_chat_templates/([^/]+)\.jinja")


class Settings:
    def __init__(self, files: Mapping[str, Place], config: Mapping[str, Any]) -> None:
        self.config = config
        self.tokenizer: dict[str, Any] = {}
        self.added: list[AddedToken] = []
        # The text of the token in each role.
        self.named: dict[str, str] = {}
        # Those texts, and the special ones that have no role.
        self.special: set[str] = set()
        if place := files.get(TOKENIZER_CONFIG):
            self.tokenizer = read_object(place)
            with located(path=place.path):
                self._read_names(self.tokenizer)
                entries = optional(self.tokenizer.get("added_tokens_decoder"), dict, "'added_tokens_decoder'")
                self.added = [AddedToken.parse(_number(index), entry) for index, entry in entries.items()]
        # transformers reads the two older files only where that list is absent.
        if "added_tokens_decoder" not in self.tokenizer:
            if place := files.get("special_tokens_map.json"):
                with located(path=place.path):
                    self._read_names(read_object(place))
            if place := files.get("added_tokens.json"):
                with located(path=place.path):
                    ids = read_object(place)
                    self.added = [AddedToken.parse(index, {"content": text}) for text, index in ids.items()]
        self._model_ids = {role: _ids(config, role, CONFIG_NAME) for role in ROLE_KEYS}
        self.generation = read_object(files[GENERATION_CONFIG]) if GENERATION_CONFIG in files else {}
        for role in ROLE_KEYS:
            self._model_ids[role] += _ids(self.generation, role, GENERATION_CONFIG)

    def model_ids(self, role: str) -> list[int]:
        """The ids that config.json and generation_config.json give a role."""
        return self._model_ids[role]

    def _read_names(self, document: Mapping[str, Any]) -> None:
        for role in ROLE_KEYS:
            if document.get(f"{role}_token"):
                self.named[role] = _text(document[f"{role}_token"], f"{role}_token")
        self.special.update(self.named.values())
        for key in ("additional_special_tokens", "extra_special_tokens"):
            tokens = document.get(key)
            tokens = list(tokens.values()) if isinstance(tokens, dict) else optional(tokens, list, f"'{key}'")
            self.special.update(_text(token, key) for token in tokens)


def _ids(config: Mapping[str, Any], role: str, file: str) -> list[int]:
    value = config.get(f"{role}_token_id")
    ids = [index for index in (value if isinstance(value, list) else [value]) if index is not None]
    if any(type(index) is not int for index in ids):
        raise DamagedError(f"{role}_token_id in {file} is not a whole number or a list of them", "Correct it there.")
    return ids


def _text(token: Any, key: str) -> str:
    return expect(token.get("content") if isinstance(token, dict) else token, str, f"the token in '{key}'")


def _number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise DamagedError(f"the id {quoted(text)} of an added token is not a number") from None


class AddedToken(NamedTuple):
    """A text that is cut out of the input as one token, before the rest is split."""

    id: int
    text: str
    special: bool = False
    # Whether it is looked for after the normaliser has run.
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False

    @classmethod
    def parse(cls, index: Any, entry: Any) -> "AddedToken":
        if expect(index, int, "the id of an added token") < 0:
            raise DamagedError("the id of an added token is negative")
        text = expect(expect(entry, dict, "an added token").get("content"), str, "the content of an added token")
        return cls(index, text, *(bool(entry.get(flag)) for flag in cls._fields[2:]))


def templates_in(files: Mapping[str, Place], settings: Settings) -> dict[str, str]:
    templates = {
        found[1]: read_text(place) for path, place in files.items() if (found := _NAMED_TEMPLATE.fullmatch(path))
    }
    if TEMPLATE_FILE in files:
        return templates | {DEFAULT_TEMPLATE: read_text(files[TEMPLATE_FILE])}
    place = files.get("chat_template.json")
    value = (read_object(place) if place else settings.tokenizer).get("chat_template")
    if not value:
        return templates
    with located(path=(place or files[TOKENIZER_CONFIG]).path):
        if isinstance(value, list):
            entries = [expect(entry, dict, "a named chat template") for entry in value]
            value = {expect(each.get("name"), str, "a chat template's name"): each.get("template") for each in entries}
        for name, text in (value if isinstance(value, dict) else {DEFAULT_TEMPLATE: value}).items():
            ensure_unicode(expect(text, str, "a chat template"), "a chat template")
            templates.setdefault(name, text)
    return templates
