"""BPE's merges: checking them, and turning them into SentencePiece's scores and back.

A list of merges names the pairs that may be joined, best first. SentencePiece joins any pair that spells a token, the
one with the highest score first.
"""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from itertools import count, filterfalse, groupby, repeat
from operator import itemgetter
from typing import Any, NamedTuple

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError
from weightcast.formats.common.wording import quoted
from weightcast.runtimes.llama_cpp.tokenizers.vocabulary import has_repeats

_MALFORMED = "a merge is not a pair of texts"


def checked_merges(batches: Iterable[list[Any]], vocab: Container[str]) -> list[str]:
    """The merges of a byte-level tokenizer, each as `left right`."""
    merges: list[str] = []
    for batch in batches:
        spelt = _joined(batch, " ")
        if set(map(str.count, spelt, repeat(" "))) - {1}:
            raise DamagedError(_MALFORMED)
        for text in filterfalse(vocab.__contains__, _joined(batch, "")):
            raise _no_token(text)
        merges += spelt
    if has_repeats(merges):
        # `tokenizers` ranks a repeated merge by its last place, and llama.cpp by its first.
        merges = list(dict.fromkeys(reversed(merges)))[::-1]
    return merges


class Ranking(NamedTuple):
    """What the merges of a SentencePiece-style tokenizer say of its tokens."""

    # For each id, the rank of the first merge that yields it. Other ids rank last.
    ranks: list[int]
    merge_count: int
    # By rank, the length of each merge's left part. This is much smaller than the merges themselves.
    cuts: list[int]
    # By rank, the id that each merge yields.
    ids: list[int]

    def is_merged(self, index: int) -> bool:
        return self.ranks[index] < self.merge_count


def ranking_of(batches: Iterable[list[Any]], vocab: Mapping[str, int], size: int) -> Ranking:
    ids: list[int] = []
    cuts: list[int] = []
    for batch in batches:
        try:
            ids += map(vocab.__getitem__, _joined(batch, ""))
        except KeyError as error:
            raise _no_token(error.args[0]) from None
        is_text = batch and type(batch[0]) is str
        cuts += map(str.find, batch, repeat(" ")) if is_text else map(len, map(itemgetter(0), batch))
    ranks = [len(ids)] * size
    for index, rank in zip(reversed(ids), count(len(ids) - 1, -1)):
        ranks[index] = rank
    return Ranking(ranks, len(ids), cuts, ids)


def first_left_in_two(tokens: Iterable[str], vocab: Mapping[str, int], ranking: Ranking) -> str | None:
    """A token whose own text the merges leave in two parts. Scores would join those, since they spell a token."""
    merged = len(ranking.ranks) - ranking.ranks.count(ranking.merge_count)
    # A tokenizer that came from SentencePiece lists every pair that spells a token, so only tokens that were put in
    # later need a look. One that `tokenizers` trained lists about one pair for each.
    if len(ranking.ids) >= 1.1 * merged:
        tokens = (text for text in tokens if not ranking.is_merged(vocab[text]))
    if not (suspects := [text for text in tokens if pairs_spelling(text, vocab)]):
        return None
    ranks = dict(zip(zip(ranking.ids, ranking.cuts, strict=True), count()))

    def rank_of(left: str, right: str) -> float:
        return ranks.get((vocab.get(left + right, -1), len(left)), math.inf)

    return next((text for text in suspects if len(_merged(text, rank_of)) == 2), None)


def merges_for_scores(scored: Iterable[tuple[str, float]], vocab: Container[str]) -> Iterator[tuple[str, str]]:
    """Every pair that spells one of the scored tokens, best first."""
    for _, equals in groupby(sorted(scored, key=itemgetter(1), reverse=True), key=itemgetter(1)):
        pairs = [pair for text, _ in equals for pair in pairs_spelling(text, vocab)]
        # Of equal scores SentencePiece takes the leftmost, so a run of spaces grows at its left end.
        yield from sorted(pairs, key=lambda pair: (-len(pair[0]), -len(pair[1])))


def pairs_spelling(text: str, vocab: Container[str]) -> list[tuple[str, str]]:
    limits.TOKEN_LENGTH.enforce(len(text))
    return [(text[:cut], text[cut:]) for cut in range(1, len(text)) if text[:cut] in vocab and text[cut:] in vocab]


def first_unreachable(tokens: Iterable[str], merges: Sequence[str]) -> str | None:
    """A token that the merges don't arrive at from its own characters."""
    ranks = dict(zip(merges, count()))

    def rank_of(left: str, right: str) -> float:
        return ranks.get(f"{left} {right}", math.inf)

    return next((text for text in tokens if len(_merged(text, rank_of)) > 1), None)


def _merged(text: str, rank_of: Callable[[str, str], float]) -> list[str]:
    """The parts that BPE makes of this text."""
    limits.TOKEN_LENGTH.enforce(len(text))
    parts = list(text)
    ranks = list(map(rank_of, parts, parts[1:]))
    while ranks and (best := min(ranks)) < math.inf:
        at = ranks.index(best)
        parts[at] += parts.pop(at + 1)
        del ranks[at]
        if at:
            ranks[at - 1] = rank_of(parts[at - 1], parts[at])
        if at < len(ranks):
            ranks[at] = rank_of(parts[at], parts[at + 1])
    return parts


def _joined(batch: list[Any], separator: str) -> list[str]:
    """A file has its merges either all as pairs, or all as texts with a space in the middle."""
    kinds = set(map(type, batch))
    if kinds <= {str}:
        return batch if separator else list(map(str.replace, batch, repeat(" "), repeat(""), repeat(1)))
    if kinds != {list} or set(map(len, batch)) != {2}:
        raise DamagedError(_MALFORMED)
    try:
        return list(map(separator.join, batch))
    except TypeError:
        raise DamagedError(_MALFORMED) from None


def _no_token(text: str) -> DamagedError:
    return DamagedError(f"a merge yields {quoted(text)}, which is not in the vocabulary")
