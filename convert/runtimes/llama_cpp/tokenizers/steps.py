"""The steps of tokenizer.json that surround its model. Each is understood, or refused by name.

llama.cpp has the rules that split text before byte-level BPE compiled in, and the key `pre` picks one.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from weightcast.formats.common.errors import DamagedError, UnsupportedError
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.models.tokenizers.inputs import expect, optional
from weightcast.models.tokenizers.sentencepiece import SPACE_MARK
from weightcast.runtimes.llama_cpp.tokenizers.vocabulary import unsupported

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"

# These two are what the steps Digits and ByteLevel split by.
DIGIT = r"\p{N}"
GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_SEED = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}\r\n]+|{_SPACES}"
_NOT_HAN_UPPER, _NOT_HAN_LOWER = (letters[:-1] + r"&&[^\p{Han}]]" for letters in (_UPPER, _LOWER))
KIMI_PARTS = (
    r"[\p{Han}]+",
    rf"{_LEAD}{_NOT_HAN_UPPER}*{_NOT_HAN_LOWER}+{_CONTRACTION}?",
    rf"{_LEAD}{_NOT_HAN_UPPER}+{_NOT_HAN_LOWER}*{_CONTRACTION}?",
    r"\p{N}{1,3}",
    rf"{_SIGNS}[\r\n]*",
    *_SPACES.split("|"),
)
_THOUSANDS = r"\d{1,3}(?=(?:\d{3})*\b)"
# The step Punctuation counts every sign of ASCII's as such.
_PUNCTUATION = r"[\p{P}$+<=>^`|~]+"
_GPT4O = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"
)
# DeepSeek cuts out short runs of digits, then Chinese and Japanese, and then words.
_DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)
# The rest match every character.
PARTIAL = (DIGIT, _THOUSANDS, _PUNCTUATION, "[0-9]", *_DEEPSEEK3)

# Other ways to write a part of those patterns.
_SPELLINGS = {
    "\r": r"\r",
    "\n": r"\n",
    r"\p{N}{1}": DIGIT,
    r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": _CONTRACTION,
    r"'(?i:[sdmt]|ll|ve|re)": _CONTRACTION,
}

Step = dict[str, Any]

PREPEND_MARK = {"type": "Prepend", "prepend": SPACE_MARK}
SPACES_TO_MARKS = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
MARKS_TO_SPACES = {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "}
STRIP_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
NFC = {"type": "NFC"}

# What a Sequence calls its steps, in each part of the file.
SEQUENCES = {
    "normalizer": "normalizers",
    "pre_tokenizer": "pretokenizers",
    "post_processor": "processors",
    "decoder": "decoders",
}


class Splitting(NamedTuple):
    # Each pattern in turn cuts the pieces that the one before it left.
    patterns: tuple[str, ...]
    # Whether a piece that is a token is taken whole, without trying the merges.
    ignore_merges: bool = False
    # Further names that llama.cpp has for the same rule. They are read, but not written.
    aliases: tuple[str, ...] = ()
    # The text that may get other tokens, if llama.cpp only approximates the rule.
    differs_in: str = ""
    # Another rule, if that comes nearer to these patterns than the one that llama.cpp has under this name.
    nearest: str = ""


# llama.cpp cuts words at combining marks, and knows the case only of ASCII letters.
_MARKED_WORDS = "Words with combining marks, as in Hindi and Thai, or with an accented capital inside them"
_MIXED_WORDS = _MARKED_WORDS.replace("an accented capital", "a capital")

SPLITTINGS = {
    "gpt-2": Splitting((GPT2,), aliases=("phi-2", "mpt", "olmo", "modern-bert", "roberta-bpe", "granite-docling")),
    "smollm": Splitting((DIGIT, GPT2), aliases=("starcoder", "refact", "command-r")),
    "llama-bpe": Splitting((_LLAMA3,), ignore_merges=True, aliases=("llama3", "llama-v3", "lfm2", "pixtral")),
    "dbrx": Splitting((_LLAMA3,), aliases=("smaug-bpe", "glm4", "chatglm-bpe")),
    "qwen2": Splitting((_QWEN2,), aliases=("deepseek-r1-qwen", "stablelm2")),
    "qwen35": Splitting((_QWEN35,)),
    "seed-coder": Splitting((_SEED,)),
    "deepseek-v3": Splitting(_DEEPSEEK3),
    "tekken": Splitting((_TEKKEN,), ignore_merges=True, differs_in=_MARKED_WORDS),
    "gpt-4o": Splitting((_GPT4O,), aliases=("llama4", "minimax-m2"), differs_in=_MARKED_WORDS),
    "kimi-k2": Splitting(("|".join(KIMI_PARTS),), differs_in=_MIXED_WORDS),
    "tiny_aya": Splitting((_THOUSANDS, _GPT4O), differs_in=f"{_MIXED_WORDS}, and what stands next to a number,"),
    "falcon-h1": Splitting(
        (_PUNCTUATION, _TEKKEN), differs_in=f"{_MARKED_WORDS}, and whitespace next to punctuation,", nearest="tekken"
    ),
}
# This key is weightcast's own. It names the rule that `pre` stands in for.
ORIGINAL_SPLITTING_KEY = "original_pre"


def usual_spelling(pattern: str) -> str:
    for other, usual in _SPELLINGS.items():
        pattern = pattern.replace(other, usual)
    return pattern


def splitting_for(patterns: tuple[str, ...], ignore_merges: bool) -> str | None:
    """The name of the rule with these patterns. If there are two, it is the one that treats merges alike."""
    names = [name for name, rule in SPLITTINGS.items() if rule.patterns == patterns]
    return min(names, key=lambda name: SPLITTINGS[name].ignore_merges != ignore_merges, default=None)


def splitting_named(name: str) -> Splitting | None:
    return next((rule for own, rule in SPLITTINGS.items() if name in (own, *rule.aliases)), None)


class Spacing(NamedTuple):
    """How a SentencePiece-style tokenizer treats spaces."""

    add_space_prefix: bool
    prepend_scheme: str | None
    # Whether text is cut before each space, so that no token can span one.
    splits: bool


def steps_of(document: Mapping[str, Any], part: str) -> list[Step]:
    """The steps of one part, with every Sequence flattened."""
    found, waiting = [], [] if document.get(part) is None else [document[part]]
    while waiting:
        step = expect(waiting.pop(), dict, f"a step of the {part}")
        if step.get("type") == "Sequence":
            waiting += reversed(expect(step.get(SEQUENCES[part]), list, f"the sequence of the {part}"))
        else:
            found.append(step)
    return found


def sequence(part: str, members: list[Any]) -> Step | None:
    """The reverse of `steps_of`."""
    return {"type": "Sequence", SEQUENCES[part]: members} if len(members) > 1 else next(iter(members), None)


def metaspace(scheme: str, *, splits: bool) -> Step:
    return {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": scheme, "split": splits}


def is_byte_level(document: Mapping[str, Any]) -> bool:
    return any(step.get("type") == "ByteLevel" for step in steps_of(document, "pre_tokenizer"))


def byte_level_splitting(document: Mapping[str, Any], ignore_merges: bool) -> str:
    """The name of llama.cpp's rule that splits text as these steps do."""
    for step in steps_of(document, "normalizer"):
        if step != NFC:
            raise unknown_step("normalizer", step)
    for step in steps_of(document, "decoder"):
        if step.get("type") != "ByteLevel":
            raise unknown_step("decoder", step)
    *splits, last = steps_of(document, "pre_tokenizer")
    # Falcon-H1 cuts out each digit once more at the end, where its pattern has already done so.
    if last.get("type") in ("Split", "Digits") and _pattern(last) in (DIGIT, "[0-9]"):
        patterns = tuple(map(_pattern, splits[:-1]))
        last = splits.pop() if patterns == SPLITTINGS["falcon-h1"].patterns else last
    if last.get("type") != "ByteLevel":
        raise unsupported(f"the pre_tokenizer {quoted(last.get('type'))} after 'ByteLevel'")
    if last.get("add_prefix_space"):
        raise unsupported("add_prefix_space in its 'ByteLevel' pre_tokenizer")
    patterns = (*map(_pattern, splits), *([GPT2] if last.get("use_regex", True) else []))
    if name := splitting_for(patterns, ignore_merges):
        return name
    raise unsupported(f"a splitting rule that weightcast does not know ({listed(patterns) or 'none at all'})")


def _pattern(step: Step) -> str:
    if step.get("type") == "Digits" and step.get("individual_digits"):
        return DIGIT
    if step == {"type": "Punctuation", "behavior": "Contiguous"}:
        return _PUNCTUATION
    if step.get("type") != "Split":
        raise unknown_step("pre_tokenizer", step)
    regex = expect(step.get("pattern"), dict, "the pattern of a 'Split'").get("Regex")
    if not isinstance(regex, str):
        raise unsupported("a 'Split' at a fixed text")
    pattern, behavior = usual_spelling(regex), step.get("behavior")
    # Most patterns match every character, so removing what they don't match removes nothing.
    if behavior != "Isolated" and not (behavior == "Removed" and step.get("invert") and pattern not in PARTIAL):
        raise unsupported(f"a 'Split' with the behavior {quoted(behavior)}")
    return pattern


def spacing(document: Mapping[str, Any]) -> Spacing:
    normalizers = steps_of(document, "normalizer")
    for step in normalizers:
        if step not in (NFC, PREPEND_MARK, SPACES_TO_MARKS):
            raise unknown_step("normalizer", step)
    marked, prefixes, scheme, splits = SPACES_TO_MARKS in normalizers, normalizers.count(PREPEND_MARK), None, False
    for step in steps_of(document, "pre_tokenizer"):
        if step.get("type") == "Metaspace" and step.get("replacement") == SPACE_MARK:
            marked, splits = True, splits or bool(step.get("split", True))
            # Metaspace adds nothing to text that a normaliser has already begun with a mark.
            scheme = None if prefixes else prepend_scheme(step)
        # Gemma splits at spaces when its normaliser has left none.
        elif not (marked and _splits_at_spaces(step)):
            raise unknown_step("pre_tokenizer", step)
    if not marked:
        raise unsupported(f"no step that turns bytes into characters, or spaces into '{SPACE_MARK}'")
    if prefixes > 1:
        raise unsupported("more than one 'Prepend' normalizer")
    for step in steps_of(document, "decoder"):
        if step not in (MARKS_TO_SPACES, STRIP_SPACE) and step.get("type") not in ("ByteFallback", "Fuse", "Metaspace"):
            raise unknown_step("decoder", step)
    return Spacing(bool(prefixes or scheme), scheme, splits)


def _splits_at_spaces(step: Step) -> bool:
    return step.get("type") == "Split" and step.get("pattern") == {"String": " "} and not step.get("invert")


def prepend_scheme(step: Step) -> str | None:
    scheme = "never" if step.get("add_prefix_space") is False else step.get("prepend_scheme", "always")
    if scheme not in ("never", "first", "always"):
        raise unsupported(f"the prepend_scheme {quoted(scheme)}")
    return None if scheme == "never" else str(scheme)


def frame(document: Mapping[str, Any]) -> tuple[dict[str, int], list[int]]:
    """The ids that are put before and after a text, by "bos" and "eos". Several before it are returned apart."""
    ids = framed(document, "single")
    if ids.count(None) != 1:
        raise unsupported("a post_processor that does not hold the text exactly once")
    added = [index for index in ids if index is not None]
    before, after = added[: ids.index(None)], added[ids.index(None) :]
    if len(after) > 1:
        raise unsupported(f"a post_processor that puts {counted(len(after), 'token')} after each text")
    ends = {role: found[0] for role, found in (("bos", before), ("eos", after)) if len(found) == 1}
    return ends, before if len(before) > 1 else []


def framed(document: Mapping[str, Any], template: str) -> list[int | None]:
    """The ids that the post-processor makes of a "single" text or a "pair", with None for each text."""
    results: list[list[int | None]] = []
    for step in steps_of(document, "post_processor"):
        if step.get("type") == "TemplateProcessing":
            results.append(_filled(step, template))
        elif step.get("type") in ("RobertaProcessing", "BertProcessing"):
            first, last = (_ids(expect(step.get(role), list, f"'{role}'")[1:]) for role in ("cls", "sep"))
            second = [*last * (step["type"] == "RobertaProcessing"), None, *last]
            results.append([*first, None, *last, *second * (template == "pair")])
        # After the model, ByteLevel only adjusts offsets.
        elif step.get("type") != "ByteLevel":
            raise unknown_step("post_processor", step)
    if len(framing := [ids for ids in results if any(index is not None for index in ids)] or results[:1]) > 1:
        raise unsupported("more than one post_processor that adds tokens")
    return framing[0] if framing else [None]


def _filled(step: Step, template: str) -> list[int | None]:
    known = optional(step.get("special_tokens"), dict, "'special_tokens'")
    ids: list[int | None] = []
    for item in optional(step.get(template), list, f"the template '{template}'"):
        if "Sequence" in expect(item, dict, "an item of the template"):
            ids.append(None)
            continue
        name = expect(expect(item.get("SpecialToken"), dict, "an item of the template").get("id"), str, "its id")
        if name not in known:
            raise DamagedError(f"the post_processor uses {quoted(name)}, but does not define it")
        ids += _ids(expect(known[name], dict, "a special token of the template").get("ids"))
    return ids


def _ids(values: Any) -> list[int | None]:
    return [expect(value, int, "an id of the post_processor") for value in expect(values, list, "'ids'")]


def unknown_step(part: str, step: Step) -> UnsupportedError:
    options = ", ".join(f"{quoted(key)}: {_shown(value)}" for key, value in list(step.items())[:5] if key != "type")
    return unsupported(f"the {part} {quoted(step.get('type'))}" + (f" ({options})" if options else ""))


def _shown(value: Any) -> str:
    """A pattern is an object around one text."""
    return quoted(next(iter(value.values())) if isinstance(value, dict) and len(value) == 1 else value)
