"""Keeps the config and the tokenizer true to an adapter that has changed the vocabulary."""

from collections.abc import Mapping
from dataclasses import replace

from weightcast.formats.common.errors import UnsupportedError
from weightcast.formats.common.wording import quoted
from weightcast.models.config import Config, editable_copy
from weightcast.models.model import Model
from weightcast.places.base import Place
from weightcast.transforms.adapters.ties import Vocabulary
from weightcast.transforms.adapters.weights import Weights
from weightcast.transforms.base import PlanContext
from weightcast.transforms.side_files import SideFiles

_SETTINGS = "tokenizer_config.json"
_ADDED_TOKENS = "added_tokens.json"
_WHOLE_TOKENIZER = "tokenizer.json"
# Loaders let these override what the settings say, so the base's must not stay beside the adapter's settings.
_OVERRIDING = (_ADDED_TOKENS, "special_tokens_map.json", "chat_template.jinja")
_TOKENIZER_FILES = (
    *(_SETTINGS, _WHOLE_TOKENIZER, *_OVERRIDING),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.json", "vocab.txt", "merges.txt"),
)


def token_counts(vocabulary: Vocabulary, weights: Weights) -> dict[str, int]:
    """How many tokens each tensor of the vocabulary has."""
    matrices = {name: weights.tensors[name].shape[:1] for name in vocabulary[:2] if isinstance(name, str)}
    biases = {name: weights.tensors[name].shape[-1:] for name in vocabulary.biases}
    return {name: shape[0] for name, shape in (matrices | biases).items() if shape}


def new_size(before: Mapping[str, int], after: Mapping[str, int]) -> tuple[int, int] | None:
    """The old and the new size of the vocabulary, if it has changed."""
    resized = next((name for name in before if before[name] != after[name]), None)
    if resized is None:
        return None
    for name, count in after.items():
        if count != after[resized]:
            raise UnsupportedError(
                f"the adapter resizes {quoted(resized)} to {after[resized]:,} tokens, but {quoted(name)} has {count:,}",
                "Add both layers to `modules_to_save`, so that peft saves them.",
            )
    return before[resized], after[resized]


def with_size(config: Config, old: int, new: int) -> Config:
    edited, sections = editable_copy(config)
    for section in [section for section in sections if section.get("vocab_size") == old] or sections[:1]:
        section["vocab_size"] = new
    return edited


def tokenizer_in(folder: Place) -> list[str]:
    files = set(folder.files())
    return [name for name in _TOKENIZER_FILES if name in files]


def with_tokenizer(model: Model, folder: Place, names: list[str], context: PlanContext) -> Model:
    if not names:
        context.miss(folder.child(_SETTINGS))
    names = [name for name in names if not _is_excluded(model.folder + name, context)]
    stale = [*_OVERRIDING] * (_SETTINGS in names) + [_WHOLE_TOKENIZER] * (_ADDED_TOKENS in names)
    files = {path: content for path, content in model.files.items() if path.removeprefix(model.folder) not in stale}
    return replace(model, files=files | {model.folder + name: context.use(folder.child(name).path) for name in names})


def _is_excluded(path: str, context: PlanContext) -> bool:
    return any(each.exclude_files.matches(path) for each in context.applied if isinstance(each, SideFiles))
