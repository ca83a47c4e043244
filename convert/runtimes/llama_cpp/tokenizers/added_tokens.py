"""Lays the added tokens over a vocabulary, and judges those that llama.cpp would match differently.

Among them are the special tokens, which begin a text, end it and pad it.
"""

import re
from collections.abc import Collection, Iterable
from typing import Any

from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.gguf.metadata import I32, U32, Array
from weightcast.models.tokenizers.sentencepiece import BYTE, CONTROL, NORMAL, SPACE_MARK, UNKNOWN, USER_DEFINED
from weightcast.models.tokenizers.settings import ROLE_KEYS, AddedToken, Settings
from weightcast.runtimes.llama_cpp.tokenizers.unigram import SHORTENS_KEY
from weightcast.runtimes.llama_cpp.tokenizers.vocabulary import (
    GEMMA4,
    GEMMA4_SHOWN,
    OTHER_FORMAT_REMEDY,
    SENTENCEPIECE,
    UNIGRAM,
    WORDPIECE,
    Vocabulary,
    is_marker,
    unsupported,
)
from weightcast.runtimes.llama_cpp.tokenizers.wordpiece import LOWERCASE_KEY
from weightcast.transforms.base import PlanContext

_ADDED_SCORE = -1_000.0
# The first releases of Llama mark these as normalised.
_LLAMA_MARKERS = ("<unk>", "<s>", "</s>")
# Only a text for training has these in it.
_MASKS = ("<mask>", "[MASK]")
# No key says that a token swallows the whitespace after it. Instead, in a model whose name has this in it,
# llama.cpp lets all special tokens do so but three. It fails to load if one of those three, or `</s>`, is missing.
_PHI3_NAME = re.compile(r"(phi)-?3", re.IGNORECASE)
_PHI3_KEEPING_SPACES = ("<unk>", "<s>", "<|endoftext|>")

# llama.cpp stops at these texts of its own accord.
TURN_ENDS = ("<|eot_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<turn|>")
_MESSAGE_END = "<|eom_id|>"
# gpt-oss ends a turn with one of these. Where a vocabulary has both, llama.cpp goes on after <|end|>.
HARMONY_ENDS = ("<|return|>", "<|call|>")
# Gemma 4 stops at this for a tool's answer.
CALL_END = "<|tool_response>"
_KNOWN_ENDS = (*TURN_ENDS, _MESSAGE_END, "<|endoftext|>", "<|end_of_text|>")
# It knows these too, but other loaders may not, so they get a key if one is free.
_LESS_KNOWN_ENDS = (*HARMONY_ENDS, CALL_END, "<eos>", "</s>", "[EOS]", "[EOT]", "<end_of_utterance>")
# Beside eos, it stops at the tokens in these two keys.
STOP_KEYS = ("eot_token_id", "eom_token_id")
# Ollama's own engine reads neither of those keys, and knows no end token by its text. It takes them all from this one.
ALL_ENDS_KEY = "eos_token_ids"


def swallows_spaces(text: str, model_name: str) -> bool:
    """Whether llama.cpp drops the whitespace after this added token."""
    return text not in _PHI3_KEEPING_SPACES and _PHI3_NAME.search(model_name) is not None


def fitting_name(name: str, vocabulary: Vocabulary, added: Collection[AddedToken]) -> str:
    """A name that mentions Phi-3 only if llama.cpp's treatment of that model suits the tokenizer."""
    strips = [token.rstrip for token in added if token.text not in _PHI3_KEEPING_SPACES]
    needed = (*_PHI3_KEEPING_SPACES, "</s>")
    if 2 * sum(strips) <= len(strips) or any(vocabulary.id_of(text) is None for text in needed):
        return _PHI3_NAME.sub(r"\1", name)
    return name if _PHI3_NAME.search(name) else f"{name} (Phi-3 tokenizer)".lstrip()


def overlay_added_tokens(vocabulary: Vocabulary, settings: Settings, context: PlanContext) -> list[AddedToken]:
    """Returns the tokens that were laid over. The vocabulary must already have an entry for each row."""
    rows, has_json = len(vocabulary.tokens), vocabulary.has_json
    added: dict[int, AddedToken] = {}
    for token in vocabulary.added:
        if added.setdefault(token.id, token).text != token.text:
            raise DamagedError(
                f"the tokens {quoted(added[token.id].text)} and {quoted(token.text)} both have the id {token.id}"
            )
    listed_texts, disputed = {token.text for token in vocabulary.added}, []
    for token in settings.added:
        own = added[token.id].text if token.id in added else vocabulary.tokens[token.id] if token.id < rows else None
        if has_json and own != token.text and (own is not None or token.text in listed_texts):
            disputed.append(token.text)
        # Here the settings may also rename a piece of tokenizer.model.
        elif not _is_marked_piece(token, own):
            added.setdefault(token.id, token)
    if disputed:
        context.warn(
            "token-ids-disputed",
            f"The tokenizer's files disagree on the ids of {listed(disputed)}. tokenizer.json was followed.",
            tokens=disputed,
        )
    if beyond := [token for token in added.values() if token.id >= rows]:
        _judge_beyond(beyond, settings, context)
    kept = [token for token in added.values() if token.id < rows]
    for token in kept:
        _overlay(vocabulary, token, token.special or token.text in settings.special)
    return kept


def _judge_beyond(tokens: list[AddedToken], settings: Settings, context: PlanContext) -> None:
    """Gemma 3 1B has the token for images, but no row for it. A token with a role is one that the model would need."""
    if words := _words(tokens):
        raise UnsupportedError(
            f"the embedding has no row for the added tokens {listed(words)}, so llama.cpp would spell them with others",
            "Use the tokenizer that the model was trained with.",
        )
    texts = [token.text for token in tokens]
    is_unused = all(token.special and token.text not in settings.named.values() for token in tokens)
    (context.note if is_unused else context.warn)(
        "tokens-left-out",
        f"Left out {counted(len(texts), 'added token')} for which the embedding has no row: {listed(texts)}.",
        tokens=texts,
    )


def _words(tokens: Iterable[AddedToken]) -> list[str]:
    """The added tokens that plain text may hold."""
    return [token.text for token in tokens if not token.special and not is_marker(token.text)]


def _is_marked_piece(token: AddedToken, own: str | None) -> bool:
    """Whether this only repeats a piece with spaces, which the vocabulary already spells as llama.cpp needs it."""
    return not token.special and SPACE_MARK in token.text and own in (token.text, token.text.replace(SPACE_MARK, " "))


def _overlay(vocabulary: Vocabulary, token: AddedToken, special: bool) -> None:
    is_new = vocabulary.tokens[token.id] != token.text
    vocabulary.tokens[token.id] = token.text
    if is_new or vocabulary.types[token.id] not in (UNKNOWN, CONTROL, BYTE):
        vocabulary.types[token.id] = CONTROL if special else USER_DEFINED
    if vocabulary.scores is not None:
        if is_new:
            vocabulary.scores[token.id] = _ADDED_SCORE
        if token.normalized and not special:
            # The tokenizer looks for it once the spaces are marked, and llama.cpp before that.
            vocabulary.tokens[token.id] = token.text.replace(SPACE_MARK, " ")


def judge_matching(vocabulary: Vocabulary, added: Collection[AddedToken], name: str, context: PlanContext) -> None:
    """A word that llama.cpp would find differently is refused, and a marker is only warned of."""

    def judge(tokens: Iterable[AddedToken], difference: str, *, is_usual: bool = False) -> None:
        if words := _words(tokens := list(tokens)):
            raise UnsupportedError(
                f"{difference.format(listed(words))}, so plain text would get other tokens", OTHER_FORMAT_REMEDY
            )
        if texts := [token.text for token in tokens]:
            remark = context.note if is_usual else context.warn
            remark("token-matching", difference.format(listed(texts)) + ".", tokens=texts)

    spaced = [] if vocabulary.kind == WORDPIECE or vocabulary.options.get(SHORTENS_KEY) else added
    judge(
        (token for token in spaced if token.lstrip),
        "llama.cpp keeps the whitespace before {}, which the tokenizer drops",
        is_usual=all(token.text in _MASKS for token in spaced if token.lstrip),
    )
    judge(
        (token for token in spaced if token.rstrip and not swallows_spaces(token.text, name)),
        "llama.cpp keeps the whitespace after {}, which the tokenizer drops",
    )
    judge(
        (token for token in added if not token.rstrip and swallows_spaces(token.text, name)),
        "llama.cpp drops the whitespace after {}, which the tokenizer keeps",
    )
    judge(
        (token for token in added if token.single_word),
        "llama.cpp also finds {} inside a word, where the tokenizer does not",
    )
    if vocabulary.kind == WORDPIECE and LOWERCASE_KEY not in vocabulary.options:
        cased = [token for token in added if token.normalized and token.text.lower() != token.text.upper()]
        judge(
            cased,
            "llama.cpp finds {} only as written, but the tokenizer also with other capitals",
            is_usual=all(token.special for token in cased),
        )
    # A normaliser that prepends a mark to the text prepends one to these tokens too.
    if vocabulary.kind == SENTENCEPIECE and vocabulary.add_space_prefix and vocabulary.prepend_scheme is None:
        normalized = [token for token in vocabulary.added if token.normalized]
        judge(
            normalized,
            "llama.cpp finds {} anywhere, but the tokenizer only after a space or at the start",
            is_usual=all(token.text in _LLAMA_MARKERS for token in normalized),
        )


def special_keys(vocabulary: Vocabulary, settings: Settings, template: str, context: PlanContext) -> dict[str, Any]:
    """The keys without their prefix. The tokens that they name become control tokens. `template` is that of a chat."""
    roles = _roles(vocabulary, settings, context)
    stops = [roles["eos"]] if "eos" in roles else []
    frame = _frame(vocabulary, settings, roles, template, context)
    if vocabulary.leading:
        _judge_leading(vocabulary, template, context)
    if vocabulary.kind == GEMMA4 and "bos" not in frame:
        frame = frame | {"bos": roles["bos"]}
        context.note(
            "tokenizer-leading-tokens",
            f"llama.cpp puts {quoted(vocabulary.tokens[roles['bos']])} before each text, as Gemma 4 needs it. The "
            "tokenizer leaves that to the chat template, so a chat gets the same tokens.",
        )
    roles |= frame
    separates = _separates_twice(vocabulary, settings)
    if vocabulary.kind == WORDPIECE and len(frame) < 2:
        raise unsupported("a WordPiece model, but no post_processor that puts a token at each end of a text")
    if separates or vocabulary.kind == WORDPIECE:
        roles["sep"] = frame["eos"]
    # These models have their own token for unknown text, whichever the settings name.
    if vocabulary.kind in (WORDPIECE, UNIGRAM) and "unk" in vocabulary.roles:
        roles["unk"] = vocabulary.roles["unk"]
    # For byte-level BPE, llama.cpp's choice is never right, and loadable.py refuses unless --metadata gives the id.
    if "eos" not in roles and vocabulary.scores is not None:
        context.warn(
            "no-end-token",
            "No file names the token that ends a text, so llama.cpp will stop at a token of its own choice.",
        )
    ids = {ROLE_KEYS[role]: index for role, index in roles.items()}
    stops += [index for index in settings.model_ids("eos") if _exists(vocabulary, index)]
    ids |= _stop_keys(vocabulary, [index for index in dict.fromkeys(stops) if index != roles["eos"]], context)
    special = {*ids.values(), *stops}
    for index, text in enumerate(vocabulary.tokens):
        # Some models pad with an ordinary token such as "!", which llama.cpp would no longer print.
        if (text in settings.special or index in special) and vocabulary.types[index] == NORMAL and is_marker(text):
            vocabulary.types[index] = CONTROL
        if vocabulary.kind == GEMMA4 and text in GEMMA4_SHOWN:
            vocabulary.types[index] = USER_DEFINED
    keys: dict[str, Any] = {key: U32(index) for key, index in ids.items()}
    if "eos" in roles and len(ends := list(dict.fromkeys([roles["eos"], *stops]))) > 1:
        keys[ALL_ENDS_KEY] = Array(I32, ends)
    keys |= {"add_bos_token": "bos" in frame, "add_eos_token": "eos" in frame}
    return keys | ({"add_sep_token": separates} if separates or vocabulary.kind == WORDPIECE else {})


def _judge_leading(vocabulary: Vocabulary, template: str, context: PlanContext) -> None:
    """GLM-4 begins each text with two tokens, and so does its chat template. llama.cpp can add only one."""
    texts = [vocabulary.tokens[index] if _exists(vocabulary, index) else None for index in vocabulary.leading]
    if not all(text and text in template for text in texts):
        raise unsupported(f"a post_processor that puts {counted(len(texts), 'token')} before each text")
    context.note(
        "tokenizer-leading-tokens",
        f"llama.cpp can't put {quoted(''.join(map(str, texts)))} before each text, as the tokenizer does. The chat "
        "template has those tokens, but any other prompt must begin with them.",
    )


def _separates_twice(vocabulary: Vocabulary, settings: Settings) -> bool:
    """To rank a pair of texts, llama.cpp ends each with eos, and may put sep between them, as RoBERTa does."""
    if vocabulary.frame is None or len(vocabulary.frame) < 2:
        return False
    first, last = vocabulary.frame["bos"], vocabulary.frame["eos"]
    if vocabulary.pair == [first, None, last, last, None, last]:
        return True
    is_ranker = "ForSequenceClassification" in str(settings.config.get("architectures"))
    if is_ranker and "sep" in settings.named and vocabulary.pair != [first, None, last, None, last]:
        raise unsupported("a template for pairs of texts that is neither BERT's nor RoBERTa's")
    return False


def _roles(vocabulary: Vocabulary, settings: Settings, context: PlanContext) -> dict[str, int]:
    roles = {}
    for role in ROLE_KEYS:
        text = settings.named.get(role)
        named = None if text is None else vocabulary.id_of(text)
        if text is not None and named is None and role in ("bos", "eos"):
            context.warn(
                "special-token-unknown", f"The {role}_token {quoted(text)} is not in the vocabulary.", token=text
            )
        # A config may hold the defaults of its class, which need not fit the vocabulary.
        candidates = [named, *settings.model_ids(role), vocabulary.roles.get(role)]
        if found := [index for index in candidates if index is not None and _exists(vocabulary, index)]:
            roles[role] = found[0]
    return roles


def _frame(
    vocabulary: Vocabulary, settings: Settings, roles: dict[str, int], template: str, context: PlanContext
) -> dict[str, int]:
    """The tokens that are put around each text."""
    flags = {role: settings.tokenizer.get(f"add_{role}_token") for role in ("bos", "eos")}
    if vocabulary.frame is None:
        if flags["bos"] is None:
            flags["bos"] = vocabulary.scores is not None
        return {role: roles[role] for role, flag in flags.items() if flag and role in roles}
    for role, flag in flags.items():
        index = vocabulary.frame.get(role)
        if index is not None and not _exists(vocabulary, index):
            raise DamagedError(f"the tokenizer adds the id {quoted(index)} to each text, but no token has it")
        if vocabulary.has_json and flag is not None and bool(flag) != (index is not None):
            # DeepSeek's files disagree in this way, but its chats get the token from their template.
            is_usual = role == "bos" and flag and "bos_token" in template
            (context.note if is_usual else context.warn)(
                "tokenizer-files-disagree",
                f"tokenizer_config.json and tokenizer.json disagree on add_{role}_token. The latter was followed, as "
                f"in transformers 5, so that token is {'not ' * (index is None)}added to each text.",
            )
        if index is not None and role in settings.named and roles.get(role, index) != index:
            # Qwen3-Embedding ends each text with another token than a turn, but its template names neither by role.
            (context.warn if not template or f"{role}_token" in template else context.note)(
                "special-token-replaced",
                f"The tokenizer adds {quoted(vocabulary.tokens[index])} to each text, so in llama.cpp that token "
                f"replaces {quoted(settings.named[role])} as the {role}_token, also in a chat template.",
            )
    return vocabulary.frame


def _stop_keys(vocabulary: Vocabulary, stops: list[int], context: PlanContext) -> dict[str, int]:
    """A model may list any number of tokens that end generation, but GGUF has only two keys for them beside eos."""
    turn_key, message_key = STOP_KEYS
    texts = {index: str(vocabulary.tokens[index]) for index in stops}
    keys: dict[str, int] = {}
    for index, text in texts.items():
        if text in (*TURN_ENDS, _MESSAGE_END):
            keys.setdefault(message_key if text == _MESSAGE_END else turn_key, index)
    unknown = [index for index in stops if texts[index] not in _KNOWN_ENDS]
    if len(unknown) > len(STOP_KEYS):
        unknown = [index for index in unknown if texts[index] not in _LESS_KNOWN_ENDS]
    # A free key is used first. A token that loses its key is still known by its text.
    keys |= zip(sorted(STOP_KEYS, key=keys.__contains__), unknown, strict=False)
    if lost := [texts[index] for index in unknown[len(STOP_KEYS) :]]:
        context.warn(
            "end-tokens-lost",
            f"GGUF has no key left for the end tokens {listed(lost)}, so llama.cpp will not stop at them.",
            tokens=lost,
        )
    return keys


def _exists(vocabulary: Vocabulary, index: int) -> bool:
    return 0 <= index < len(vocabulary.tokens) and vocabulary.tokens[index] is not None
