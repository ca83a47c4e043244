"""Reads a vocabulary from tokenizer.json, from SentencePiece's file, or from vocab.json or vocab.txt."""

import re
import string
import struct
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from typing import Any

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError, UnsupportedError, located
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.models.tokenizers.inputs import expect, optional, read_bytes, read_object, read_text
from weightcast.models.tokenizers.sentencepiece import (
    BYTE,
    CONTROL,
    DENORMALIZER,
    NORMAL,
    NORMALIZER,
    SPACE_MARK,
    TRAINER,
    UNKNOWN,
    USER_DEFINED,
    parse_model,
)
from weightcast.models.tokenizers.settings import AddedToken, Settings
from weightcast.models.tokenizers.sliced_json import parse_tokenizer
from weightcast.places.base import Place
from weightcast.runtimes.llama_cpp.tokenizers import steps
from weightcast.runtimes.llama_cpp.tokenizers.merges import (
    checked_merges,
    first_left_in_two,
    first_unreachable,
    ranking_of,
)
from weightcast.runtimes.llama_cpp.tokenizers.steps import SPLITTINGS
from weightcast.runtimes.llama_cpp.tokenizers.unigram import read_unigram, scored_ids, set_options
from weightcast.runtimes.llama_cpp.tokenizers.vocabulary import (
    BYTE_CHARACTERS,
    BYTE_TOKENS,
    GEMMA4,
    JSON_REMEDY,
    SENTENCEPIECE,
    UNIGRAM,
    Vocabulary,
    ensure_rows,
    first_spanning,
    tokens_by_id,
    unsupported,
)
from weightcast.runtimes.llama_cpp.tokenizers.wordpiece import read_wordpiece, wordpiece_parts
from weightcast.transforms.base import PlanContext

# Any other option of the model, such as dropout or end_of_word_suffix, must be off.
_KNOWN_OPTIONS = {
    "BPE": ("merges", "unk_token", "fuse_unk", "byte_fallback", "ignore_merges"),
    "WordPiece": ("unk_token", "continuing_subword_prefix", "max_input_chars_per_word"),
    "Unigram": ("unk_id",),
}
# The oldest files don't name their model's type, but each type has a field of its own.
_OWN_FIELDS = {"merges": "BPE", "max_input_chars_per_word": "WordPiece", "unk_id": "Unigram"}

# The other files leave much to the tokenizer's class. Where none is named, the model's type has a usual one.
_BERT, _ROBERTA, _XLM_ROBERTA = "BertTokenizer", "RobertaTokenizer", "XLMRobertaTokenizer"
_USUAL_CLASSES = {
    "gpt2": "GPT2Tokenizer",
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _XLM_ROBERTA,
}
_CLASS_SPLITTINGS = {"GPT2Tokenizer": "gpt-2", _ROBERTA: "gpt-2", "Qwen2Tokenizer": "qwen2"}
_BERT_TOKENS = {role: f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_ROBERTA_TOKENS = {"bos": "<s>", "cls": "<s>", "eos": "</s>", "sep": "</s>"} | {
    role: f"<{role}>" for role in ("unk", "pad", "mask")
}
_CLASS_TOKENS = {_BERT: _BERT_TOKENS, _ROBERTA: _ROBERTA_TOKENS, _XLM_ROBERTA: _ROBERTA_TOKENS}
# Gemma 4's chat has these, and no older tokenizer does.
_GEMMA4_TOKENS = ("<bos>", "<|turn>", "<turn|>")
_SPACE_AND_LINE_FEED = "ĠĊ"
_SIGN, _OTHER = f"[{re.escape(string.punctuation)}]", f"[A-Za-z{_SPACE_AND_LINE_FEED}]"
_ACROSS_PUNCTUATION = re.compile(f"{_SIGN} {_OTHER}|{_OTHER} {_SIGN}")

# The numbers of the fields, in the trainer and in the normaliser.
_MODEL_TYPE, _SPACE_AS_SUFFIX, _BYTE_FALLBACK = 3, 24, 35
_NAME, _CHARACTER_MAP, _ADD_DUMMY_PREFIX, _REMOVE_EXTRA_SPACES, _ESCAPE_SPACES = 1, 2, 3, 4, 5
# The trainer's field for each special token, and the id that it has by default.
_ROLES = {"unk": (40, 0), "bos": (41, 1), "eos": (42, 2), "pad": (43, -1)}
_MODEL_TYPES = {1: "unigram", 2: "BPE", 3: "word", 4: "character"}


def from_tokenizer_json(place: Place, rows: int, context: PlanContext) -> Vocabulary:
    with located(path=place.path):
        return parse_tokenizer(place, partial(_vocabulary, rows=rows, context=context))


def from_vocab_and_merges(vocab_file: Place, merges_file: Place, settings: Settings, rows: int) -> Vocabulary:
    splitting = _CLASS_SPLITTINGS[_known_class(settings, _CLASS_SPLITTINGS, "vocab.json", vocab_file)]
    if settings.tokenizer.get("add_prefix_space"):
        raise unsupported("add_prefix_space in its tokenizer_config.json").at(path=vocab_file.path)
    vocab = read_object(vocab_file, limits.VOCABULARY_BYTES)
    with located(path=vocab_file.path):
        tokens, types = tokens_by_id(vocab, rows)
    with located(path=merges_file.path):
        lines = read_text(merges_file, limits.VOCABULARY_BYTES).split("\n")
        merges = checked_merges([[line for line in lines if line and not line.startswith("#version")]], vocab)
    return Vocabulary(tokens, types, merges, splitting, nfc=splitting == "qwen2")


def from_word_list(place: Place, settings: Settings, rows: int) -> Vocabulary:
    _known_class(settings, [_BERT], "vocab.txt", place)
    option = settings.tokenizer.get
    with located(path=place.path):
        lines = read_text(place, limits.VOCABULARY_BYTES).split("\n")
        # A blank line takes up an id, but no word can match it or a space at the end of a line.
        vocab = {text: index for index, line in enumerate(lines) if (text := line.rstrip(" \t"))}
        unknown = (_BERT_TOKENS | settings.named)["unk"]
        normalizer = option("do_lower_case", True), option("strip_accents"), option("tokenize_chinese_chars", True)
        return read_wordpiece(wordpiece_parts(vocab, unknown, *normalizer), vocab, rows)


def _class_of(settings: Settings) -> str:
    named = settings.tokenizer.get("tokenizer_class") or settings.config.get("tokenizer_class")
    model_type = str(settings.config.get("model_type"))
    return str(named).removesuffix("Fast") if named else _USUAL_CLASSES.get(model_type, model_type)


def _known_class(settings: Settings, known: Container[str], file_name: str, place: Place) -> str:
    if (name := _class_of(settings)) not in known:
        raise UnsupportedError(
            f"there is no tokenizer.json, and {file_name} does not say how {quoted(name)} splits text",
            JSON_REMEDY,
            path=place.path,
        )
    return name


def add_class_defaults(vocabulary: Vocabulary, settings: Settings) -> None:
    """The classes of encoders have special tokens that no file needs to name, and put two of them around each text."""
    name = _class_of(settings)
    if name not in _CLASS_TOKENS:
        return
    added = {token.text: token.id for token in (*settings.added, *vocabulary.added)}
    ids = {}
    for role, text in (_CLASS_TOKENS[name] | settings.named).items():
        if (index := added.get(text, vocabulary.id_of(text))) is not None:
            settings.named[role], ids[role] = text, index
            settings.special.add(text)
    if vocabulary.has_json:
        return
    if "cls" not in ids or "sep" not in ids:
        raise DamagedError(f"the vocabulary lacks the cls_token or the sep_token, which {name} adds to each text")
    if name == _BERT and "added_tokens_decoder" not in settings.tokenizer:
        # added_tokens.json has no flags, and transformers looks for its words after it has lowered their case.
        settings.added = [token._replace(normalized=token.text not in settings.special) for token in settings.added]
    vocabulary.frame = {"bos": ids["cls"], "eos": ids["sep"]}
    vocabulary.pair = [ids["cls"], None, *[ids["sep"]] * (1 if name == _BERT else 2), None, ids["sep"]]


def _vocabulary(document: dict[str, Any], batches: Iterable[list[Any]], rows: int, context: PlanContext) -> Vocabulary:
    model = expect(document.get("model"), dict, "'model'")
    kind = model.get("type", next((kind for field, kind in _OWN_FIELDS.items() if field in model), None))
    if not isinstance(kind, str) or kind not in _KNOWN_OPTIONS:
        raise unsupported(f"a model of the type {quoted(kind)}")
    for option, value in model.items():
        if value and option not in ("type", "vocab", *_KNOWN_OPTIONS[kind]):
            raise unsupported(f"the option {quoted(option)}")
    if kind == "Unigram":
        vocab, scores = scored_ids(model)
        vocabulary, size = read_unigram(document, vocab, scores, rows), len(scores)
    else:
        size = len(vocab := expect(model.get("vocab"), dict, "'vocab'"))
        vocabulary = Vocabulary(*tokens_by_id(vocab, rows)) if kind == "BPE" else read_wordpiece(document, vocab, rows)
    vocabulary.has_json, vocabulary.pair = True, steps.framed(document, "pair")
    vocabulary.frame, vocabulary.leading = steps.frame(document)
    vocabulary.nfc = steps.NFC in steps.steps_of(document, "normalizer")
    entries = optional(document.get("added_tokens"), list, "'added_tokens'")
    vocabulary.added = [AddedToken.parse(expect(each, dict, "an added token").get("id"), each) for each in entries]
    _check_added_ids(vocabulary, vocab, size, rows)
    if kind != "BPE":
        return vocabulary
    if (unknown := optional(model.get("unk_token"), str, "'unk_token'")) in vocab:
        vocabulary.roles["unk"] = vocab[unknown]
    (_read_byte_level if steps.is_byte_level(document) else _read_scored)(vocabulary, document, batches, context)
    return vocabulary


def _check_added_ids(vocabulary: Vocabulary, vocab: dict[str, int], following: int, rows: int) -> None:
    """`tokenizers` takes no notice of an added token's id. It looks the text up, or else takes the next number."""
    owners: dict[int, str] = {}
    for token in vocabulary.added:
        if owners.get(token.id) == token.text:
            continue
        if token.text in vocab:
            if vocab[token.text] != token.id:
                raise DamagedError(f"the token {quoted(token.text)} has the ids {vocab[token.text]} and {token.id}")
            continue
        other = vocabulary.tokens[token.id] if token.id < len(vocabulary.tokens) else None
        if (other := other or owners.setdefault(token.id, token.text)) != token.text:
            raise DamagedError(
                f"the tokens {quoted(other)} and {quoted(token.text)} both have the id {token.id}",
                "To rename a token, change it in both 'vocab' and 'added_tokens'.",
            )
        if token.id != following and min(token.id, following) < rows:
            raise UnsupportedError(
                f"the added token {quoted(token.text)} has the id {token.id}, but transformers closes the gap before "
                f"it and gives it {following}, so llama.cpp would use another row of the embedding",
                f"If the model was trained with transformers, give it the id {following} in the tokenizer's files. "
                "Otherwise, fill the gap with further added tokens.",
            )
        following += 1


def _read_byte_level(
    vocabulary: Vocabulary, document: dict[str, Any], batches: Iterable[list[Any]], context: PlanContext
) -> None:
    model = document["model"]
    ignore_merges = bool(model.get("ignore_merges"))
    vocabulary.splitting = steps.byte_level_splitting(document, ignore_merges)
    vocabulary.merges = checked_merges(batches, model["vocab"])
    rule = SPLITTINGS[vocabulary.splitting]
    # The rule that stands in for Falcon-H1's does not cut at punctuation, so it must find nothing to join there.
    if rule.nearest and (merge := next(filter(_ACROSS_PUNCTUATION.search, vocabulary.merges), None)):
        raise unsupported(f"a pre_tokenizer that splits at punctuation, but also the merge {quoted(merge)}")
    # Taking a token whole changes nothing as long as the merges would arrive at it too.
    if SPLITTINGS[rule.nearest or vocabulary.splitting].ignore_merges != ignore_merges and (
        token := first_unreachable(_ordinary_tokens(vocabulary), vocabulary.merges)
    ):
        raise unsupported(
            f"ignore_merges {'on' if ignore_merges else 'off'}, unlike llama.cpp's rule '{vocabulary.splitting}', "
            f"and merges that don't arrive at {quoted(token)}"
        )
    missing = [char for char in sorted(BYTE_CHARACTERS) if char not in model["vocab"]]
    if missing and (model.get("unk_token") or model.get("byte_fallback")):
        if letters := [char for char in missing if char.isascii() or char in _SPACE_AND_LINE_FEED]:
            raise unsupported(f"no token for {listed(letters)}, and a substitute that llama.cpp leaves out")
        context.warn(
            "bytes-without-tokens",
            f"The vocabulary has no token for {counted(len(missing), 'byte')}. llama.cpp leaves such bytes out of a "
            "text, where the tokenizer puts a substitute.",
        )


def _read_scored(
    vocabulary: Vocabulary, document: dict[str, Any], batches: Iterable[list[Any]], context: PlanContext
) -> None:
    model, spacing = document["model"], steps.spacing(document)
    vocab = model["vocab"]
    if not model.get("byte_fallback"):
        raise unsupported("neither a 'ByteLevel' pre_tokenizer nor byte_fallback")
    if model.get("ignore_merges"):
        raise unsupported("ignore_merges without a 'ByteLevel' pre_tokenizer")
    vocabulary.kind = SENTENCEPIECE
    vocabulary.add_space_prefix, vocabulary.prepend_scheme = spacing.add_space_prefix, spacing.prepend_scheme
    for name in filter(vocab.__contains__, BYTE_TOKENS):
        vocabulary.types[vocab[name]] = BYTE
    if "unk" in vocabulary.roles:
        vocabulary.types[vocabulary.roles["unk"]] = UNKNOWN
    if spacing.splits and (token := first_spanning(_ordinary_tokens(vocabulary))):
        raise unsupported(f"a 'Metaspace' that splits at spaces, but also the token {quoted(token)}")
    if _suits_gemma4(vocabulary, vocab):
        vocabulary.kind, vocabulary.merges = GEMMA4, checked_merges(batches, vocab)
        vocabulary.roles["bos"] = vocab["<bos>"]
        _drop_marked_pieces(vocabulary, lambda token: token.text in vocab)
        return
    ranking = ranking_of(batches, vocab, len(vocabulary.tokens))
    vocabulary.scores = [-float(rank) for rank in ranking.ranks]
    _drop_marked_pieces(vocabulary, lambda token: token.text in vocab and ranking.is_merged(token.id))
    if token := first_left_in_two(_ordinary_tokens(vocabulary), vocab, ranking):
        raise unsupported(f"merges that leave {quoted(token)} in two parts, which llama.cpp joins")


def _suits_gemma4(vocabulary: Vocabulary, vocab: dict[str, int]) -> bool:
    """Loaders of Gemma 4 expect merges. With those, llama.cpp adds no space, and cuts text at each line feed."""
    if vocabulary.add_space_prefix or not all(text in vocab for text in _GEMMA4_TOKENS):
        return False
    return not any(" " in text or ("\n" in text and text.strip("\n")) for text in _ordinary_tokens(vocabulary))


def _drop_marked_pieces(vocabulary: Vocabulary, is_piece: Callable[[AddedToken], bool]) -> None:
    """Gemma lists its runs of spaces as added tokens, but only the merges ever find them.

    llama.cpp would print the marks of an added token as they are.
    """
    vocabulary.added = [
        token
        for token in vocabulary.added
        if token.special or token.normalized or not (SPACE_MARK in token.text and is_piece(token))
    ]


def _ordinary_tokens(vocabulary: Vocabulary) -> Iterator[str]:
    added = {token.text for token in vocabulary.added}
    pairs = zip(vocabulary.tokens, vocabulary.types, strict=True)
    return (text for text, kind in pairs if text and kind == NORMAL and text not in added)


def from_sentencepiece(place: Place, settings: Settings, rows: int) -> Vocabulary:
    with located(path=place.path):
        try:
            tokens, types, scores, parts = parse_model(bytes(read_bytes(place)))
        except (IndexError, ValueError, TypeError, struct.error):
            raise DamagedError(
                "this is not a whole SentencePiece model",
                "Download it again. If it is of another kind, put the model's tokenizer.json beside it.",
            ) from None
        vocabulary = Vocabulary(tokens, types, scores=scores, kind=SENTENCEPIECE)
        trainer, normalizer = parts[TRAINER], parts[NORMALIZER]
        _check_options(trainer, normalizer, parts[DENORMALIZER])
        ensure_rows(len(vocabulary.tokens), rows)
        prefix = settings.tokenizer.get("add_prefix_space")
        vocabulary.add_space_prefix = bool(normalizer.get(_ADD_DUMMY_PREFIX, True) if prefix is None else prefix)
        if _is_unigram(trainer):
            if not isinstance(character_map := normalizer.get(_CHARACTER_MAP, b""), bytes):
                raise DamagedError("the character map is only a number")
            vocabulary.kind, shortens = UNIGRAM, bool(normalizer.get(_REMOVE_EXTRA_SPACES, True))
            set_options(vocabulary, character_map, shortens=shortens, adds_space=vocabulary.add_space_prefix)
    if vocabulary.add_space_prefix and settings.tokenizer.get("legacy") is False:
        # transformers then puts no space after a special token, unlike SentencePiece and llama.cpp.
        vocabulary.prepend_scheme = "first"
    for role, (number, default) in _ROLES.items():
        if isinstance(index := trainer.get(number, default), int) and 0 <= index < len(vocabulary.tokens):
            vocabulary.roles[role] = index
    for index, kind in enumerate(vocabulary.types):
        # llama.cpp looks for these before it marks the spaces.
        if kind == USER_DEFINED and (text := vocabulary.tokens[index]):
            vocabulary.tokens[index] = text.replace(SPACE_MARK, " ")
    return vocabulary


def from_shifted_sentencepiece(place: Place, settings: Settings, rows: int) -> Vocabulary:
    """XLM-R has four special tokens where its file has three, so the other ids are one higher. The mask comes last."""
    _known_class(settings, [_XLM_ROBERTA], "sentencepiece.bpe.model", place)
    vocabulary, named = from_sentencepiece(place, settings, rows), _ROBERTA_TOKENS | settings.named
    with located(path=place.path):
        if vocabulary.kind != UNIGRAM or vocabulary.scores is None:
            raise unsupported(f"a BPE model, which {_XLM_ROBERTA} takes for a unigram model")
        vocabulary.tokens[:3] = [named[role] for role in ("bos", "pad", "eos", "unk")]
        vocabulary.types[:3], vocabulary.scores[:3] = [CONTROL, CONTROL, CONTROL, UNKNOWN], [0.0] * 4
        ensure_rows(len(vocabulary.tokens), rows)
    vocabulary.roles = {"unk": 3}
    vocabulary.added = [AddedToken(len(vocabulary.tokens), named["mask"], special=True)]
    return vocabulary


def _is_unigram(trainer: dict[int, Any]) -> bool:
    if (kind := _MODEL_TYPES.get(trainer.get(_MODEL_TYPE, 1), "unknown")) not in ("BPE", "unigram"):
        raise unsupported(f"a model of the type '{kind}'")
    return kind == "unigram"


def _check_options(trainer: dict[int, Any], normalizer: dict[int, Any], denormalizer: dict[int, Any]) -> None:
    is_unigram = _is_unigram(trainer)
    # llama.cpp's BPE always falls back on bytes, and its unigram model never does.
    if bool(trainer.get(_BYTE_FALLBACK)) == is_unigram:
        raise unsupported("byte_fallback in a model of the type 'unigram'" if is_unigram else "no byte_fallback")
    if trainer.get(_SPACE_AS_SUFFIX):
        raise unsupported("the option 'treat_whitespace_as_suffix'")
    if not normalizer.get(_ESCAPE_SPACES, True):
        raise unsupported("the option 'escape_whitespaces' off")
    if not is_unigram and normalizer.get(_REMOVE_EXTRA_SPACES, True):
        raise unsupported("the option 'remove_extra_whitespaces', which shortens each run of spaces")
    for part, spec in (("normalizer", {} if is_unigram else normalizer), ("denormalizer", denormalizer)):
        if spec.get(_CHARACTER_MAP):
            name = spec.get(_NAME)
            raise unsupported(f"the {part} {quoted(name.decode(errors='replace') if isinstance(name, bytes) else '')}")
