"""Rebuilds a tokenizer's files from GGUF's `tokenizer.*` keys, so that they give the ids that llama.cpp gives."""

import math
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.formats.gguf.metadata import ARCHITECTURE_KEY
from weightcast.models.config import json_bytes
from weightcast.models.tokenizers.inputs import ensure_unicode
from weightcast.models.tokenizers.sentencepiece import CONTROL, NORMAL, UNKNOWN, USER_DEFINED
from weightcast.models.tokenizers.settings import ROLE_KEYS, TEMPLATE_FILE, TOKENIZER_CONFIG
from weightcast.models.tokenizers.sliced_json import encode_tokenizer
from weightcast.runtimes.llama_cpp.settings.attention import FULL_LENGTH_KEY
from weightcast.runtimes.llama_cpp.tokenizers import steps
from weightcast.runtimes.llama_cpp.tokenizers.added_tokens import (
    ALL_ENDS_KEY,
    CALL_END,
    HARMONY_ENDS,
    STOP_KEYS,
    TURN_ENDS,
    swallows_spaces,
)
from weightcast.runtimes.llama_cpp.tokenizers.merges import merges_for_scores
from weightcast.runtimes.llama_cpp.tokenizers.steps import DIGIT, GPT2, ORIGINAL_SPLITTING_KEY, splitting_named
from weightcast.runtimes.llama_cpp.tokenizers.unigram import unigram_parts
from weightcast.runtimes.llama_cpp.tokenizers.vocabulary import (
    BYTE_LEVEL,
    FILLER,
    GEMMA4,
    GEMMA4_SHOWN,
    PREFIX,
    SENTENCEPIECE,
    TEMPLATE_KEY,
    UNIGRAM,
    WORDPIECE,
    ensure_distinct,
    with_continuation,
)
from weightcast.runtimes.llama_cpp.tokenizers.wordpiece import LOWERCASE_KEY, STRIP_ACCENTS_KEY, wordpiece_parts
from weightcast.transforms.base import PlanContext

_REMEDY = "Name a folder that has the model's tokenizer with --files-from."
# A template's name becomes part of a path.
_TEMPLATE_NAME = re.compile(r"[A-Za-z0-9_-]{1,100}")
# For each kind of tokenizer, the ids that llama.cpp takes where the keys are absent.
_DEFAULT_IDS = {
    BYTE_LEVEL: {},
    GEMMA4: {},
    SENTENCEPIECE: {"unk": 0, "bos": 1, "eos": 2},
    WORDPIECE: {"pad": 0, "unk": 100, "bos": 101, "sep": 102},
    UNIGRAM: {"pad": 0, "eos": 1, "unk": 2},
}
# With these splitting rules, it puts bos before each text unless a key says otherwise.
_ADDING_BOS = ("llama-bpe", "llama3", "llama-v3", "lfm2", "pixtral", "falcon-h1", "tekken")


def token_ids(metadata: Mapping[str, Any]) -> dict[str, int]:
    """The ids that config.json names."""
    roles = _roles(metadata)
    return {f"{role}_token_id": roles[role] for role in ("bos", "eos", "pad") if role in roles}


def end_tokens(metadata: Mapping[str, Any]) -> list[int]:
    """The ids of all the tokens at which llama.cpp or Ollama stops, beginning with the usual one."""
    roles = _roles(metadata)
    try:
        tokens, types = _tokens(metadata, roles)
    except DamagedError:
        # The tokenizer may come from other files.
        tokens, types = [], []
    stops = [roles.get("eos"), *(_token_id(metadata, key) for key in STOP_KEYS)]
    if isinstance(all_ends := metadata.get(PREFIX + ALL_ENDS_KEY), list):
        stops += [int(index) for index in all_ends if isinstance(index, int) and 0 <= index < len(tokens)]
    ends = HARMONY_ENDS if all(text in tokens for text in HARMONY_ENDS) else (*TURN_ENDS, CALL_END)
    stops += [index for text in ends if text in tokens and types[index := tokens.index(text)] != NORMAL]
    return [each for each in dict.fromkeys(stops) if each is not None]


def tokenizer_files(metadata: Mapping[str, Any], context: PlanContext) -> dict[str, bytes]:
    with _rebuilding():
        document = _document(metadata, context)
        return {"tokenizer.json": encode_tokenizer(document)} | _settings_files(metadata, context)


def settings_files(metadata: Mapping[str, Any], context: PlanContext) -> dict[str, bytes]:
    """All the files but tokenizer.json. They need no knowledge of how text is split."""
    with _rebuilding():
        return _settings_files(metadata, context)


@contextmanager
def _rebuilding() -> Iterator[None]:
    try:
        yield
    except (DamagedError, UnsupportedError) as error:
        raise type(error)(f"the tokenizer can't be rebuilt: {error.cause}", _REMEDY) from None


def _document(metadata: Mapping[str, Any], context: PlanContext) -> dict[str, Any]:
    kind, roles = metadata.get(f"{PREFIX}model"), _roles(metadata)
    if str(kind) not in _DEFAULT_IDS:
        raise UnsupportedError("the file has none" if kind is None else f"it is of the kind {quoted(kind)}")
    tokens, types = _tokens(metadata, roles)
    ensure_distinct(tokens)
    vocab = {text: index for index, text in enumerate(tokens)}
    unknown = tokens[roles["unk"]] if "unk" in roles else None
    if kind == BYTE_LEVEL:
        parts = _byte_level(metadata, vocab)
    elif kind in (SENTENCEPIECE, GEMMA4):
        parts = _sentencepiece(metadata, vocab, types, context)
        parts["model"]["unk_token"] = unknown
    elif unknown is None:
        raise DamagedError("no token stands for unknown text")
    elif kind == UNIGRAM:
        parts = unigram_parts(metadata, tokens, _scores(metadata, len(tokens)), roles["unk"])
    else:
        lowercase = bool(metadata.get(PREFIX + LOWERCASE_KEY, True))
        strip_accents = bool(metadata.get(PREFIX + STRIP_ACCENTS_KEY, lowercase))
        parts = wordpiece_parts(vocab, unknown, lowercase, None if strip_accents == lowercase else strip_accents)
    frame = {role: tokens[roles[role]] for role, is_added in _framing(metadata, roles).items() if is_added}
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": _added_tokens(
            tokens, types, str(metadata.get("general.name")), GEMMA4_SHOWN * (kind == GEMMA4)
        ),
        "post_processor": _post_processor(frame, _second_text(metadata, frame, roles, tokens), vocab),
        **parts,
    }


def _settings_files(metadata: Mapping[str, Any], context: PlanContext) -> dict[str, bytes]:
    roles = _roles(metadata)
    tokens, _ = _tokens(metadata, roles)
    settings = {
        # Any other class would put its own steps in the place of those in tokenizer.json.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", *["token_type_ids"] * _has_text_types(metadata), "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **{f"{role}_token": tokens[index] for role, index in roles.items()},
        **{f"add_{role}_token": is_added for role, is_added in _framing(metadata, roles).items()},
    }
    architecture = metadata.get(ARCHITECTURE_KEY)
    length = metadata.get(f"{architecture}.{FULL_LENGTH_KEY}", metadata.get(f"{architecture}.context_length"))
    settings |= {"model_max_length": int(length)} if isinstance(length, int) else {}
    return {TOKENIZER_CONFIG: json_bytes(settings)} | _template_files(metadata, context)


def _framing(metadata: Mapping[str, Any], roles: Mapping[str, int]) -> dict[str, bool]:
    """Whether llama.cpp puts "bos" before each text, and "eos" after it."""
    kind = metadata.get(f"{PREFIX}model")
    adds_bos = kind == SENTENCEPIECE or metadata.get(f"{PREFIX}pre") in _ADDING_BOS
    always = {WORDPIECE: ("bos", "eos"), GEMMA4: ("bos",)}.get(str(kind), ())
    return {
        role: bool(role in always or metadata.get(f"{PREFIX}add_{role}_token", default)) and role in roles
        for role, default in (("bos", adds_bos), ("eos", kind == UNIGRAM))
    }


def _second_text(
    metadata: Mapping[str, Any], frame: Mapping[str, str], roles: Mapping[str, int], tokens: list[str]
) -> tuple[str | None, int]:
    """The token that begins the second text of a pair, and that text's type. An encoder does not repeat bos."""
    if "sep" not in roles or len(frame) < 2:
        return frame.get("bos"), 1
    return tokens[roles["sep"]] if _separates_twice(metadata) else None, int(_has_text_types(metadata))


def _separates_twice(metadata: Mapping[str, Any]) -> bool:
    """In older files with WordPiece, sep stands in for an eos that is not added."""
    if metadata.get(f"{PREFIX}model") == WORDPIECE and not metadata.get(f"{PREFIX}add_eos_token"):
        return False
    return bool(metadata.get(f"{PREFIX}add_sep_token", metadata.get(f"{PREFIX}pre") == "roberta-bpe"))


def _has_text_types(metadata: Mapping[str, Any]) -> bool:
    """Whether the model is told which text of a pair each token belongs to, as BERT is."""
    return metadata.get(f"{PREFIX}model") == WORDPIECE and not _separates_twice(metadata)


def _roles(metadata: Mapping[str, Any]) -> dict[str, int]:
    kind = str(metadata.get(f"{PREFIX}model"))
    found = {role: _token_id(metadata, key, _DEFAULT_IDS.get(kind, {}).get(role)) for role, key in ROLE_KEYS.items()}
    if kind == WORDPIECE:
        found |= {"cls": found["bos"], "eos": found["sep"]}
    return {role: index for role, index in found.items() if index is not None}


def _token_id(metadata: Mapping[str, Any], key: str, default: int | None = None) -> int | None:
    """Like llama.cpp, this takes no notice of an id that no token has."""
    index, tokens = metadata.get(PREFIX + key, default), metadata.get(f"{PREFIX}tokens")
    return int(index) if isinstance(index, int) and isinstance(tokens, list) and 0 <= index < len(tokens) else None


def _array(metadata: Mapping[str, Any], key: str, kind: type, length: int | None = None) -> list[Any]:
    values = metadata.get(PREFIX + key)
    if not isinstance(values, list) or not all(issubclass(each, kind) for each in set(map(type, values))):
        raise DamagedError(f"{PREFIX}{key} is missing, or has the wrong type")
    if length is not None and len(values) < length:
        raise DamagedError(f"{PREFIX}{key} has fewer entries than there are tokens")
    return values[:length]


def _tokens(metadata: Mapping[str, Any], roles: Mapping[str, int]) -> tuple[list[str], list[int]]:
    """The tokens and their types, without the filler at the end."""
    tokens = _array(metadata, "tokens", str)
    limits.TOKENS.enforce(len(tokens))
    last_named = max(roles.values(), default=0)
    while len(tokens) > last_named + 1 and FILLER.fullmatch(tokens[-1]):
        tokens.pop()
    ensure_unicode("".join(tokens), "a token")
    typed = f"{PREFIX}token_type" in metadata
    types = _array(metadata, "token_type", int, len(tokens)) if typed else [NORMAL] * len(tokens)
    if metadata.get(f"{PREFIX}model") == WORDPIECE:
        tokens = list(map(with_continuation, tokens, types))
    return tokens, types


def _scores(metadata: Mapping[str, Any], length: int) -> list[float]:
    scores = _array(metadata, "scores", float, length)
    if any(map(math.isnan, scores)):
        raise DamagedError("a token's score is not a number")
    return scores


def _added_tokens(tokens: list[str], types: list[int], name: str, shown: Container[str]) -> list[dict[str, Any]]:
    """The `shown` tokens are special, although they are no control tokens."""
    plain = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
    return [
        {
            "id": index,
            "content": text,
            **plain,
            "rstrip": swallows_spaces(text, name),
            "special": kind != USER_DEFINED or text in shown,
        }
        for index, (text, kind) in enumerate(zip(tokens, types, strict=True))
        if text and kind in (UNKNOWN, CONTROL, USER_DEFINED)
    ]


def _byte_level(metadata: Mapping[str, Any], vocab: dict[str, int]) -> dict[str, Any]:
    name = metadata.get(f"{PREFIX}pre")
    original = splitting_named(str(metadata.get(PREFIX + ORIGINAL_SPLITTING_KEY)))
    rule = original if original and original.nearest == name else splitting_named(str(name))
    if rule is None:
        raise UnsupportedError(
            "the file does not say how text is split" if name is None else f"its splitting rule is {quoted(name)}"
        )
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    splits = [_split(pattern) for pattern in rule.patterns if pattern != GPT2]
    return {
        "normalizer": steps.sequence("normalizer", _nfc(metadata)),
        "pre_tokenizer": steps.sequence("pre_tokenizer", [*splits, byte_level | {"use_regex": GPT2 in rule.patterns}]),
        "decoder": byte_level | {"use_regex": True},
        "model": _model(vocab, _merges(metadata, vocab), ignore_merges=rule.ignore_merges),
    }


def _merges(metadata: Mapping[str, Any], vocab: dict[str, int]) -> list[str]:
    # llama.cpp ranks a repeated merge by its first place.
    merges = list(dict.fromkeys(_array(metadata, "merges", str)))
    for merge in merges:
        left, _, right = merge.partition(" ")
        if " " in right or left not in vocab or right not in vocab or left + right not in vocab:
            raise DamagedError(f"the merge {quoted(merge)} does not join two tokens into a third")
    return merges


def _split(pattern: str) -> steps.Step:
    if pattern == DIGIT:
        return {"type": "Digits", "individual_digits": True}
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _merges_by_score(
    metadata: Mapping[str, Any], vocab: dict[str, int], types: list[int], context: PlanContext
) -> Iterator[tuple[str, str]]:
    scores = _scores(metadata, len(vocab))
    scored = [(text, scores[index]) for text, index in vocab.items() if types[index] == NORMAL]
    if len({score for _, score in scored}) == 1:
        context.warn(
            "merges-guessed",
            "All tokens have the same score, so their merges were ranked by id, which may not be the original order. "
            "--files-from takes the original tokenizer instead.",
        )
        scored = [(text, -float(vocab[text])) for text, _ in scored]
    return merges_for_scores(scored, vocab)


def _sentencepiece(
    metadata: Mapping[str, Any], vocab: dict[str, int], types: list[int], context: PlanContext
) -> dict[str, Any]:
    has_scores = metadata[f"{PREFIX}model"] == SENTENCEPIECE
    merges = _merges_by_score(metadata, vocab, types, context) if has_scores else _merges(metadata, vocab)
    adds_space = has_scores and bool(metadata.get(f"{PREFIX}add_space_prefix", True))
    scheme = metadata.get(f"{PREFIX}metaspace.prepend_scheme")
    normalizers, pre_tokenizer = _nfc(metadata), None
    if adds_space and scheme in ("first", "always"):
        pre_tokenizer = steps.metaspace(scheme, splits=False)
    else:
        normalizers += [*[steps.PREPEND_MARK] * adds_space, steps.SPACES_TO_MARKS]
    decoders = [steps.MARKS_TO_SPACES, {"type": "ByteFallback"}, {"type": "Fuse"}, *[steps.STRIP_SPACE] * adds_space]
    return {
        "normalizer": steps.sequence("normalizer", normalizers),
        "pre_tokenizer": pre_tokenizer,
        "decoder": steps.sequence("decoder", decoders),
        "model": _model(vocab, merges, byte_fallback=True, fuse_unk=True),
    }


def _nfc(metadata: Mapping[str, Any]) -> list[steps.Step]:
    return [steps.NFC] if metadata.get(f"{PREFIX}normalizer.nfc") else []


def _model(vocab: dict[str, int], merges: Iterable[Any], **options: bool) -> dict[str, Any]:
    absent = dict.fromkeys(("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix"))
    off = dict.fromkeys(("fuse_unk", "byte_fallback", "ignore_merges"), False)
    return {"type": "BPE", **absent, **off, **options, "vocab": vocab, "merges": merges}


def _post_processor(frame: Mapping[str, str], second: tuple[str | None, int], vocab: Mapping[str, int]) -> steps.Step:
    def framed(name: str, first: str | None, type_id: int) -> list[steps.Step]:
        before, after = (
            [{"SpecialToken": {"id": text, "type_id": type_id}}] * (text is not None)
            for text in (first, frame.get("eos"))
        )
        return [*before, {"Sequence": {"id": name, "type_id": type_id}}, *after]

    single, used = framed("A", frame.get("bos"), 0), (*frame.values(), second[0])
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": single + framed("B", *second),
        "special_tokens": {
            text: {"id": text, "ids": [vocab[text]], "tokens": [text]} for text in used if text is not None
        },
    }


def _template_files(metadata: Mapping[str, Any], context: PlanContext) -> dict[str, bytes]:
    files = {}
    for key, text in metadata.items():
        if key != TEMPLATE_KEY and not key.startswith(f"{TEMPLATE_KEY}."):
            continue
        name = key[len(TEMPLATE_KEY) + 1 :]
        if not isinstance(text, str) or (key != TEMPLATE_KEY and not _TEMPLATE_NAME.fullmatch(name)):
            context.warn(
                "chat-template-left-out",
                f"Left out the chat template {quoted(key)}, which is not a text with a plain name.",
                name=key,
            )
        else:
            files[f"additional_chat_templates/{name}.jinja" if name else TEMPLATE_FILE] = text.encode(errors="replace")
    return files
