"""Reads which id each token has, to tell whether two tokenizers mean the same rows of an embedding."""

import re
import struct
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError, UnsupportedError, located
from weightcast.formats.common.wording import listed, quoted
from weightcast.formats.core.roles import TOKEN_EMBEDDINGS, is_weight_of
from weightcast.models.config import CONFIG_NAME
from weightcast.models.model import Model
from weightcast.models.tokenizers.inputs import optional, read_bytes, read_object, read_text
from weightcast.models.tokenizers.sentencepiece import NORMAL, SPACE_MARK, UNUSED, parse_model
from weightcast.models.tokenizers.settings import GENERATION_CONFIG, TOKENIZER_CONFIG, Settings
from weightcast.models.tokenizers.sliced_json import parse_tokenizer
from weightcast.places.base import Place

WHOLE_TOKENIZER = "tokenizer.json"
# In the order in which transformers prefers them.
VOCABULARY_FILES = (
    *(WHOLE_TOKENIZER, "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt"),
    *("sentencepiece.bpe.model", "tekken.json", "tiktoken.model"),
)
# What converters to GGUF put at the ids that have no token.
_FILLER = r"\[PAD\d+\]_*|<dummy\d+>"
_ID_FILES = (CONFIG_NAME, GENERATION_CONFIG, TOKENIZER_CONFIG)


class Tokens(NamedTuple):
    """Each token's id, by its text. A token is added if it is cut out of the text before the rest is split."""

    ordinary: Mapping[str, int]
    added: Mapping[str, int]

    def id_of(self, text: str) -> int | None:
        return self.added.get(text, self.ordinary.get(text))

    def missing_from(self, other: "Tokens") -> dict[int, str]:
        """The tokens that the other lacks, or has under another id. These are few where the two belong together."""
        parts = (self.added,) if self.ordinary == other.ordinary else (self.ordinary, self.added)
        differing = {index: text for part in parts for text, index in part.items() if other.id_of(text) != index}
        return {index: text for index, text in differing.items() if self.id_of(text) == index}


class Conflict(NamedTuple):
    """An id that means one token to us, and another to them."""

    id: int
    ours: str
    theirs: str

    def __str__(self) -> str:
        return f"the id {self.id} is {quoted(self.theirs)} there, and {quoted(self.ours)} in the source"


def conflicts(ours: Tokens, theirs: Tokens) -> list[Conflict]:
    one, other = ours.missing_from(theirs), theirs.missing_from(ours)
    shared = sorted(one.keys() & other.keys())
    # Files differ in whether they spell the spaces of an added token with SentencePiece's mark.
    return [Conflict(at, one[at], other[at]) for at in shared if _spaced(one[at]) != _spaced(other[at])]


def is_other_vocabulary(ours: Tokens, theirs: Tokens) -> Conflict | None:
    """A conflict between ordinary tokens. Training often gives reserved tokens new names, so those don't count."""
    ordinary = (each for each in conflicts(ours, theirs) if each.ours not in ours.added)
    return next((each for each in ordinary if each.theirs not in theirs.added and not _is_reserved(each.ours)), None)


def read_tokens(files: Mapping[str, Place]) -> Tokens | None:
    """As `read_sound_tokens`, for files that are only compared. A loader of their own may read what we can't."""
    with suppress(DamagedError):
        return read_sound_tokens(files)
    return None


def read_sound_tokens(files: Mapping[str, Place]) -> Tokens | None:
    """`files` are those of one folder, by name. The result is None if they hold no vocabulary of a known kind."""
    name = next((name for name in VOCABULARY_FILES if name in files), None)
    if name is None:
        return None
    with located(path=files[name].path):
        tokens = _read_file(name, files[name])
    if tokens is None:
        return None
    # The settings may add further tokens, or give one a new text.
    added = {token.id: token.text for token in Settings(files, {}).added}
    added |= {index: text for text, index in tokens.added.items()}
    return tokens._replace(added={text: index for index, text in added.items()})


def is_same_file(ours: Mapping[str, Place], theirs: Mapping[str, Place]) -> bool:
    """Whether both have one tokenizer.json, as the checkpoints of a run do. That is much quicker than parsing it."""
    files = [each[WHOLE_TOKENIZER] for each in (ours, theirs) if WHOLE_TOKENIZER in each]
    return len(files) == 2 and read_bytes(files[0]) == read_bytes(files[1])


def ensure_lent_vocabulary_fits(model: Model, lender: Place, embedded: Tokens | None) -> None:
    """--files-from may bring the tokenizer, or only ids and settings. `embedded` are the tokens in the weights file."""
    files = model.readable_files()
    folder = lender.child(model.folder.rstrip("/")) if model.folder else lender
    lent = {
        name: folder.child(name)
        for name in files.keys() | set(VOCABULARY_FILES)
        if model.folder + name in model.files_there
    }
    if (in_use := next((name for name in VOCABULARY_FILES if name in files), None)) is None:
        return
    is_lent = in_use in lent and files[in_use].holds(lent[in_use])
    own = {name: model.place.child(name) for name in model.place.existing_files(sorted({in_use, *_ID_FILES}))}
    borrows_ids = any(name in lent and name not in own for name in _ID_FILES)
    if not (is_lent or borrows_ids) or (not is_lent and is_same_file(own, lent)) or not (theirs := read_tokens(lent)):
        return
    if (
        fault := _fault_of_lent(theirs, embedded, model)
        if is_lent
        else (ours := read_tokens(own)) and is_other_vocabulary(ours, theirs)
    ):
        raise UnsupportedError(
            f"the folder of --files-from has another vocabulary: {fault}",
            "Name the folder of the model that these weights come from, or leave out --files-from.",
            path=lender.path,
        )


def _fault_of_lent(theirs: Tokens, ours: Tokens | None, model: Model) -> str | None:
    if ours:
        if found := conflicts(ours, theirs):
            return str(found[0])
        known = {*theirs.ordinary.values(), *theirs.added.values()}
        if lost := [text for index, text in ours.missing_from(theirs).items() if index not in known]:
            return f"it lacks the source's tokens {listed(lost)}"
    shapes = (tensor.shape for name, tensor in model.tensors.items() if is_weight_of(name, TOKEN_EMBEDDINGS))
    rows = max((shape[0] for shape in shapes if len(shape) == 2), default=None)
    if rows is not None and (count := max(theirs.ordinary.values(), default=0) + 1) > rows:
        return f"it has {count:,} tokens, but the embedding has {rows:,} rows"
    return None


def _read_file(name: str, place: Place) -> Tokens | None:
    if name == WHOLE_TOKENIZER:
        return parse_tokenizer(place, lambda document, merges: _in_document(document))
    if name == "vocab.json":
        return Tokens(_whole_numbers(read_object(place, limits.VOCABULARY_BYTES).items()), {})
    if name == "vocab.txt":
        return Tokens(_numbered(read_text(place).removesuffix("\n").split("\n")), {})
    if name in ("tokenizer.model", "spiece.model"):
        # tiktoken's files have the same name.
        with suppress(IndexError, ValueError, TypeError, struct.error):
            pieces = parse_model(bytes(read_bytes(place)))
            return sorted_by_kind(pieces.tokens, pieces.types)
    return None


def _in_document(document: dict[str, Any]) -> Tokens:
    vocab = optional(document.get("model"), dict, "'model'").get("vocab")
    if isinstance(vocab, list):
        # A unigram model lists each token with its score.
        ordinary = _numbered(entry[0] if isinstance(entry, list) and entry else None for entry in vocab)
    else:
        ordinary = _whole_numbers(optional(vocab, dict, "'vocab'").items())
    entries = [
        optional(each, dict, "an added token")
        for each in optional(document.get("added_tokens"), list, "'added_tokens'")
    ]
    return Tokens(ordinary, _whole_numbers((entry.get("content"), entry.get("id")) for entry in entries))


def sorted_by_kind(texts: Iterable[str | None], kinds: Iterable[int]) -> Tokens:
    ordinary: dict[str, int] = {}
    added: dict[str, int] = {}
    for index, (text, kind) in enumerate(zip(texts, kinds, strict=False)):
        if text is not None and (kind == NORMAL or not re.fullmatch(_FILLER, text)):
            (ordinary if kind in (NORMAL, UNUSED) else added)[text] = index
    return Tokens(ordinary, added)


def _numbered(texts: Iterable[object]) -> dict[str, int]:
    return _whole_numbers((text, index) for index, text in enumerate(texts))


def _whole_numbers(pairs: Iterable[tuple[object, object]]) -> dict[str, int]:
    return {text: index for text, index in pairs if type(text) is str and type(index) is int}


def _spaced(text: str) -> str:
    return text.replace(SPACE_MARK, " ")


def _is_reserved(text: str) -> bool:
    return bool(re.fullmatch(r"[<\[].*(unused|reserved|control|extra|special).*[>\]]", text, re.IGNORECASE))
