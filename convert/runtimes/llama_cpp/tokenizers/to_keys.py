"""Turns a tokenizer's files into GGUF's `tokenizer.*` keys."""

import re
from collections.abc import Mapping
from typing import Any

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError, UnsupportedError, located
from weightcast.formats.common.wording import listed, quoted
from weightcast.formats.gguf.metadata import F32, I32, Array
from weightcast.models.tokenizers.sentencepiece import NORMAL
from weightcast.models.tokenizers.settings import DEFAULT_TEMPLATE, Settings, templates_in
from weightcast.places.base import Place
from weightcast.runtimes.llama_cpp.tokenizers.added_tokens import (
    fitting_name,
    judge_matching,
    overlay_added_tokens,
    special_keys,
)
from weightcast.runtimes.llama_cpp.tokenizers.from_files import (
    add_class_defaults,
    from_sentencepiece,
    from_shifted_sentencepiece,
    from_tokenizer_json,
    from_vocab_and_merges,
    from_word_list,
)
from weightcast.runtimes.llama_cpp.tokenizers.ranked import from_tekken, from_tiktoken
from weightcast.runtimes.llama_cpp.tokenizers.steps import ORIGINAL_SPLITTING_KEY, SPLITTINGS
from weightcast.runtimes.llama_cpp.tokenizers.vocabulary import (
    GEMMA4,
    PREFIX,
    SENTENCEPIECE,
    TEMPLATE_KEY,
    WORDPIECE,
    Vocabulary,
    missing_bytes,
    unsupported,
    with_word_start,
)
from weightcast.transforms.base import PlanContext


def tokenizer_keys(
    files: Mapping[str, Place], settings: Settings, rows: int, context: PlanContext, name: str = ""
) -> dict[str, Any]:
    """`files` are the model's side files by relative path, and `rows` is the number of the embedding's rows.

    `name` is the file's `general.name`, by which llama.cpp recognises Phi-3's tokenizer. If it would mislead llama.cpp,
    the keys include a better one.
    """
    limits.TOKENS.enforce(rows)
    vocabulary, place = _read_vocabulary(files, settings, rows, context)
    templates = _template_keys(files, settings)
    with located(path=place.path):
        add_class_defaults(vocabulary, settings)
        vocabulary.extend_to(rows)
        added = overlay_added_tokens(vocabulary, settings, context)
        fitting = fitting_name(name, vocabulary, added)
        judge_matching(vocabulary, added, fitting, context)
        special = special_keys(vocabulary, settings, templates.get(TEMPLATE_KEY, ""), context)
        keys = _vocabulary_keys(vocabulary, context) | special
    renamed = {} if fitting == name else {"general.name": fitting}
    return {PREFIX + key: value for key, value in keys.items()} | templates | renamed


def _read_vocabulary(
    files: Mapping[str, Place], settings: Settings, rows: int, context: PlanContext
) -> tuple[Vocabulary, Place]:
    """The files are tried in the order in which transformers prefers them."""
    if place := files.get("tokenizer.json"):
        vocabulary = from_tokenizer_json(place, rows, context)
        if settings.tokenizer.get("add_prefix_space") not in (None, vocabulary.add_space_prefix):
            context.warn(
                "tokenizer-files-disagree",
                "tokenizer_config.json and tokenizer.json disagree on add_prefix_space. The latter was followed, so "
                f"llama.cpp puts {'a' if vocabulary.add_space_prefix else 'no'} space before each text, but "
                "transformers may follow the former.",
            )
        return vocabulary, place
    if place := files.get("tokenizer.model"):
        return from_sentencepiece(place, settings, rows), place
    if (place := files.get("vocab.json")) and "merges.txt" in files:
        return from_vocab_and_merges(place, files["merges.txt"], settings, rows), place
    if place := files.get("vocab.txt"):
        return from_word_list(place, settings, rows), place
    if place := files.get("sentencepiece.bpe.model"):
        return from_shifted_sentencepiece(place, settings, rows), place
    if place := files.get("tekken.json"):
        return from_tekken(place, rows), place
    if place := files.get("tiktoken.model"):
        return from_tiktoken(place, files, rows), place
    raise UnsupportedError(
        "llama.cpp needs a tokenizer, but the model has no tokenizer.json, tokenizer.model, vocab.json with "
        "merges.txt, or other vocabulary that weightcast reads",
        "Name a folder that has the model's tokenizer with --files-from.",
    )


def _vocabulary_keys(vocabulary: Vocabulary, context: PlanContext) -> dict[str, Any]:
    if vocabulary.kind == WORDPIECE:
        pieces = zip(vocabulary.tokens, vocabulary.types, strict=True)
        vocabulary.tokens = [with_word_start(text or "") if kind == NORMAL else text for text, kind in pieces]
        context.note(
            "splitting-approximated",
            "llama.cpp only approximates BERT's normaliser. Korean, words with combining marks, as in Hindi and Thai, "
            "and words of over 100 characters may get other tokens.",
        )
    keys: dict[str, Any] = {
        "model": vocabulary.kind,
        "pre": vocabulary.splitting,
        "tokens": Array(str, vocabulary.filled_tokens()),
        "token_type": Array(I32, vocabulary.types),
        **vocabulary.options,
    }
    if vocabulary.merges is not None:
        keys["merges"] = Array(str, vocabulary.merges)
    if vocabulary.kind in (SENTENCEPIECE, GEMMA4) and (missing := missing_bytes(vocabulary.tokens)):
        raise unsupported(f"no token for the bytes {listed(missing)}")
    if vocabulary.kind == GEMMA4:
        keys |= {"pre": GEMMA4, "add_space_prefix": False}
    if vocabulary.keeps_last_space:
        context.note(
            "token-matching",
            "llama.cpp drops whitespace at the end of a text and before a special token, but the tokenizer makes a "
            "token of it. Other text gets the same tokens.",
        )
    if vocabulary.scores is not None:
        keys |= {"scores": Array(F32, vocabulary.scores), "add_space_prefix": vocabulary.add_space_prefix}
    if (rule := SPLITTINGS.get(vocabulary.splitting)) and rule.differs_in:
        keys |= {"pre": rule.nearest, ORIGINAL_SPLITTING_KEY: vocabulary.splitting} if rule.nearest else {}
        context.note(
            "splitting-approximated",
            f"llama.cpp only approximates the splitting rule '{vocabulary.splitting}'. {rule.differs_in} may get "
            "other tokens.",
        )
    # The next two keys are llama.cpp's own, but build 9222 does not apply them. They serve the way back.
    if vocabulary.nfc:
        keys["normalizer.nfc"] = True
        context.note(
            "tokenizer-nfc",
            "The tokenizer joins letters and their combining accents (NFC), but llama.cpp does not. Text that is "
            "already in that form, as most is, gets the same tokens.",
        )
    if vocabulary.prepend_scheme:
        keys["metaspace.prepend_scheme"] = vocabulary.prepend_scheme
        where = " and after each special token" * (vocabulary.prepend_scheme == "first")
        context.note(
            "tokenizer-leading-space",
            f"llama.cpp puts a space before text that already begins with one{where}, but the tokenizer does not. "
            "Other text gets the same tokens.",
        )
    return keys


def _template_keys(files: Mapping[str, Place], settings: Settings) -> dict[str, Any]:
    """Chat templates are copied as text, and never evaluated."""
    templates = templates_in(files, settings)
    keys: dict[str, Any] = {TEMPLATE_KEY: templates.pop(DEFAULT_TEMPLATE)} if DEFAULT_TEMPLATE in templates else {}
    names = Array(str)
    for name, text in sorted(templates.items()):
        names.append(re.sub(r"[^A-Za-z0-9_-]", "_", name)[:100] or "_")
        if keys.setdefault(f"{TEMPLATE_KEY}.{names[-1]}", text) != text:
            raise DamagedError(f"two chat templates would be named {quoted(names[-1])}", "Rename one of them.")
    return keys | ({f"{TEMPLATE_KEY}s": names} if names else {})
