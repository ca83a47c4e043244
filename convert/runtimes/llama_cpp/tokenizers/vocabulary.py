"""A tokenizer as GGUF holds it, whichever files it came from."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, starmap
from operator import eq
from typing import Any

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import counted, quoted
from weightcast.models.tokenizers.inputs import ensure_unicode
from weightcast.models.tokenizers.sentencepiece import CONTROL, NORMAL, SPACE_MARK, UNUSED
from weightcast.models.tokenizers.settings import AddedToken
from weightcast.models.tokenizers.vocabularies import Tokens, sorted_by_kind

PREFIX, TEMPLATE_KEY = "tokenizer.ggml.", "tokenizer.chat_template"
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
# Byte-level BPE spells a visible byte as in Latin-1, and the others in turn with the characters after that.
_HIDDEN_BYTES = (*range(33), *range(127, 161), 173)
BYTE_CHARACTERS = [chr(256 + _HIDDEN_BYTES.index(byte) if byte in _HIDDEN_BYTES else byte) for byte in range(256)]
FILLER = re.compile(r"\[PAD[0-9]+\]_*")
# The kinds of tokenizer, as the key `model` names them.
BYTE_LEVEL, SENTENCEPIECE, WORDPIECE, UNIGRAM, GEMMA4 = "gpt2", "llama", "bert", "t5", "gemma4"
# A piece of WordPiece's has this in front unless it begins a word.
CONTINUATION = "##"

_FILLER_SCORE = -10_000.0

# Gemma 4 writes its thoughts and calls between these. As control tokens, they would be hidden from its parser.
GEMMA4_SHOWN = (
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
)

JSON_REMEDY = "Put the model's tokenizer.json beside it. transformers writes that file when it saves a tokenizer."
OTHER_FORMAT_REMEDY = "Keep this model in another format, such as safetensors."


@dataclass
class Vocabulary:
    """The lists go by id. A token is None where the id is free."""

    tokens: list[str | None]
    types: list[int]
    # Byte-level BPE has merges, each `left right`, and the name of its splitting rule. SentencePiece has scores.
    merges: list[str] | None = None
    splitting: str = "default"
    scores: list[float] | None = None
    add_space_prefix: bool = False
    # When a Metaspace step puts that space: "first" or "always".
    prepend_scheme: str | None = None
    nfc: bool = False
    kind: str = BYTE_LEVEL
    # Further keys of that kind, without their prefix.
    options: dict[str, Any] = field(default_factory=dict)
    # Whether a space at the end of a text becomes a token, although runs of spaces are shortened.
    keeps_last_space: bool = False
    has_json: bool = False
    added: list[AddedToken] = field(default_factory=list)
    # The ids that are put around each text, by "bos" and "eos". This is None if only the settings can tell.
    frame: dict[str, int] | None = None
    # The ids that are put before each text if they are several, which no key can hold.
    leading: list[int] = field(default_factory=list)
    # The ids of a pair of texts, with None for each text.
    pair: list[int | None] = field(default_factory=list)
    # The special tokens that the file itself names, by role.
    roles: dict[str, int] = field(default_factory=dict)

    def extend_to(self, rows: int) -> None:
        extra = rows - len(self.tokens)
        self.tokens += [None] * extra
        self.types += [UNUSED] * extra
        if self.scores is not None:
            self.scores += [_FILLER_SCORE] * extra

    def id_of(self, text: str) -> int | None:
        try:
            return self.tokens.index(text)
        except ValueError:
            return None

    def filled_tokens(self) -> list[str]:
        """The tokens, with a filler for each free id."""
        taken = set(filter(FILLER.fullmatch, filter(None, self.tokens)))
        tokens = [_filler(index, taken) if text is None else text for index, text in enumerate(self.tokens)]
        ensure_distinct(tokens)
        joined = "".join(tokens)
        ensure_unicode(joined, "a token")
        if "\0" in joined:
            # llama.cpp reads a token only up to its first NUL, and gives an empty one a name of its own.
            ensure_distinct([cut for text in tokens if (cut := text.partition("\0")[0])])
        return tokens


def tokens_by_id(vocab: dict[str, Any], rows: int) -> tuple[list[str | None], list[int]]:
    """The tokens and types for a mapping from text to id."""
    limits.TOKENS.enforce(len(vocab))
    if set(map(type, vocab.values())) != {int} or min(vocab.values()) < 0:
        raise DamagedError("the vocabulary does not give each token a whole number from 0 as its id")
    count = max(vocab.values()) + 1
    ensure_rows(count, rows)
    tokens: list[str | None] = [None] * count
    for text, index in vocab.items():
        tokens[index] = text
    if count - tokens.count(None) < len(vocab):
        text, index = next((text, index) for text, index in vocab.items() if tokens[index] != text)
        raise DamagedError(f"the tokens {quoted(text)} and {quoted(tokens[index])} both have the id {index}")
    return tokens, [UNUSED if text is None else NORMAL for text in tokens]


def is_marker(text: str | None) -> bool:
    """Whether a token looks like `<tool>` or `[INST]`, and so is no part of ordinary text."""
    return text is not None and len(text) > 2 and text[0] + text[-1] in ("<>", "[]")


def first_spanning(tokens: Iterable[str]) -> str | None:
    """A token that a tokenizer which cuts text before each space would never find."""
    return next((text for text in tokens if SPACE_MARK in text[1:]), None)


def with_word_start(piece: str) -> str:
    """A piece of WordPiece's as llama.cpp spells it. One that continues with the mark itself has no spelling there."""
    if not piece.startswith(CONTINUATION) or piece == CONTINUATION:
        # The mark alone would match the start of every word.
        return piece and SPACE_MARK + piece
    return piece if piece.startswith(CONTINUATION + SPACE_MARK) else piece.removeprefix(CONTINUATION)


def with_continuation(text: str, kind: int) -> str:
    """The reverse of `with_word_start`. Older files leave `[CLS]` and its like unmarked, as ordinary tokens."""
    if kind != CONTROL and text.startswith(SPACE_MARK) and text != SPACE_MARK:
        return text[1:]
    is_kept = kind != NORMAL or text.startswith(CONTINUATION + SPACE_MARK) or (is_marker(text) and text[0] == "[")
    return text if is_kept or not text else CONTINUATION + text


def ensure_rows(count: int, rows: int) -> None:
    if count > rows:
        raise UnsupportedError(
            f"the tokenizer has ids up to {quoted(count - 1)}, but the embedding has only {counted(rows, 'row')}",
            "The tokenizer probably belongs to another model. Put this model's own in its place.",
        )


def has_repeats(texts: Iterable[str]) -> bool:
    # A sorted copy takes an eighth of the memory of a set.
    return any(starmap(eq, pairwise(sorted(texts))))


def ensure_distinct(tokens: Sequence[str]) -> None:
    if has_repeats(tokens):
        [(text, _)] = Counter(tokens).most_common(1)
        raise DamagedError(
            f"the token {quoted(text)} has more than one id",
            "Give one of them another text, or use the tokenizer that the model was published with.",
        )


def missing_bytes(tokens: Iterable[str | None]) -> list[str]:
    """The byte tokens that llama.cpp would look for in vain. An ASCII character may stand for its own byte."""
    absent = {*BYTE_TOKENS, *map(chr, range(128))}.difference(tokens)
    return [name for byte, name in enumerate(BYTE_TOKENS) if name in absent and (byte > 127 or chr(byte) in absent)]


def _filler(index: int, taken: set[str]) -> str:
    text = f"[PAD{index}]"
    while text in taken:
        text += "_"
    return text


def unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"the tokenizer has {what}, so llama.cpp would turn text into other tokens", OTHER_FORMAT_REMEDY
    )


def tokens_in_gguf(metadata: Mapping[str, Any]) -> Tokens | None:
    texts, kinds = metadata.get(f"{PREFIX}tokens"), metadata.get(f"{PREFIX}token_type")
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        return None
    kinds = kinds if isinstance(kinds, list) else [NORMAL] * len(texts)
    is_wordpiece = metadata.get(f"{PREFIX}model") == WORDPIECE
    return sorted_by_kind(map(with_continuation, texts, kinds) if is_wordpiece else texts, kinds)
