"""The names that transformers fills from another tensor, so that a checkpoint need not store them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

_HEAD = (
    r"(^|\.)(lm_head|embed_out|proj_out|output_projection|vocab_projector|(predictions|lm_head)\.decoder)\.weight$"
    r"|^output\.weight$"
)
_EMBEDDING = (
    r"(^|\.)(embed_tokens|embed_in|wte|shared|word_embeddings|tok_embeddings|embeddings?|tokens_embed)\.weight$"
)
# These are tied whatever the config says. Each has the pattern of the name that stands for it.
_ALWAYS_TIED = {
    r"(^|\.)(encoder|decoder)\.embed_tokens\.weight$": r"(^|\.)shared\.weight$",
    r"(predictions|lm_head)\.decoder\.bias$": r"(predictions|lm_head)\.bias$",
}


def is_tied_by_config(name: str, stored: Iterable[str], config: Mapping[str, Any]) -> bool:
    """Whether a loader with this config would take the tensor of this name from one of those that are stored."""
    partners = [partner for pattern, partner in _ALWAYS_TIED.items() if re.search(pattern, name)]
    if _ties_embeddings(config):
        partners += [other for one, other in ((_HEAD, _EMBEDDING), (_EMBEDDING, _HEAD)) if re.search(one, name)]
    return bool(partners) and any(re.search(partner, each) for each in stored for partner in partners)


def _ties_embeddings(config: Mapping[str, Any]) -> bool:
    """transformers 4 left the key out of a config where it had its default, which is true."""
    text_config = config.get("text_config")
    inner = text_config.get("tie_word_embeddings", True) if isinstance(text_config, dict) else True
    return bool(config) and bool(config.get("tie_word_embeddings", inner))
