"""BERT's tokenizer, in both directions.

llama.cpp has its steps compiled in. It marks the pieces that begin a word, where BERT marks those that continue one.
"""

from collections.abc import Mapping
from typing import Any

from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.models.tokenizers.inputs import expect
from weightcast.runtimes.llama_cpp.tokenizers import steps
from weightcast.runtimes.llama_cpp.tokenizers.vocabulary import (
    CONTINUATION,
    PREFIX,
    WORDPIECE,
    Vocabulary,
    tokens_by_id,
    unsupported,
)

# Build 9222 takes no notice of these keys, and does both.
LOWERCASE_KEY, STRIP_ACCENTS_KEY = "normalizer.lowercase", "normalizer.strip_accents"
_PRE_TOKENIZER = {"type": "BertPreTokenizer"}
_LONGEST_WORD = 100


def read_wordpiece(document: Mapping[str, Any], vocab: dict[str, int], rows: int) -> Vocabulary:
    model = document["model"]
    if (prefix := model.get("continuing_subword_prefix", CONTINUATION)) != CONTINUATION:
        raise unsupported(f"the continuing_subword_prefix {quoted(prefix)}")
    if expect(model.get("max_input_chars_per_word", _LONGEST_WORD), int, "max_input_chars_per_word") < _LONGEST_WORD:
        raise unsupported(f"a max_input_chars_per_word below {_LONGEST_WORD}")
    _only_step(document, "pre_tokenizer", _PRE_TOKENIZER["type"])
    normalizer = _only_step(document, "normalizer", "BertNormalizer")
    for option in ("clean_text", "handle_chinese_chars"):
        if not normalizer.get(option, True):
            raise unsupported(f"the option '{option}' off")
    lowercase, strip_accents = bool(normalizer.get("lowercase", True)), normalizer.get("strip_accents")
    vocabulary = Vocabulary(*tokens_by_id(vocab, rows), kind=WORDPIECE)
    if not lowercase:
        vocabulary.options[LOWERCASE_KEY] = False
    if strip_accents is not None and bool(strip_accents) != lowercase:
        vocabulary.options[STRIP_ACCENTS_KEY] = not lowercase
    if (unknown := expect(model.get("unk_token"), str, "'unk_token'")) not in vocab:
        raise DamagedError(f"the unk_token {quoted(unknown)} is not in the vocabulary")
    vocabulary.roles["unk"] = vocab[unknown]
    return vocabulary


def _only_step(document: Mapping[str, Any], part: str, kind: str) -> steps.Step:
    found = steps.steps_of(document, part)
    for step in found:
        if step.get("type") != kind:
            raise steps.unknown_step(part, step)
    if len(found) != 1:
        raise unsupported(f"a WordPiece model without exactly one '{kind}'")
    return found[0]


def wordpiece_parts(
    vocab: dict[str, int], unknown: str | None, lowercase: Any, strip_accents: Any, splits_chinese: Any = True
) -> dict[str, Any]:
    """The parts of tokenizer.json."""
    options = {"handle_chinese_chars": splits_chinese, "strip_accents": strip_accents, "lowercase": lowercase}
    model = {"unk_token": unknown, "continuing_subword_prefix": CONTINUATION, "max_input_chars_per_word": _LONGEST_WORD}
    return {
        "normalizer": {"type": "BertNormalizer", "clean_text": True, **options},
        "pre_tokenizer": _PRE_TOKENIZER,
        "decoder": {"type": "WordPiece", "prefix": CONTINUATION, "cleanup": True},
        "model": {"type": "WordPiece", **model, "vocab": vocab},
    }


def ensure_newer_build_meant(metadata: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Nothing in a file can stop an older build from loading it, so `given`, from --metadata, must confirm the key."""
    for key, kept in ((LOWERCASE_KEY, "capitals"), (STRIP_ACCENTS_KEY, "accents")):
        if metadata.get(PREFIX + key) is False and PREFIX + key not in given:
            raise UnsupportedError(
                f"the tokenizer keeps {kept}, but llama.cpp's build 9222 removes them from each text, and so would "
                "compute other results",
                f"For a newer build, which has the key '{PREFIX}{key}', add --metadata {PREFIX}{key}=false.",
            )
