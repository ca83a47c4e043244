"""Shares a number of bytes among tensors, so that the sum of their damage is least."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import fsum
from typing import NamedTuple

# A tensor that can take more than this part of the room is too coarse a step for a greedy choice.
_LARGE_SHARE = 0.02


class Offer(NamedTuple):
    nbytes: int
    damage: float
    name: str


class _Step(NamedTuple):
    """From one offer of a tensor to a larger one. The step that gains most for each byte sorts first."""

    slope: float
    tensor: int
    start: Offer
    end: Offer

    @classmethod
    def of(cls, tensor: int, start: Offer, end: Offer) -> "_Step":
        return cls((end.damage - start.damage) / (end.nbytes - start.nbytes), tensor, start, end)


def allocate(offers: Sequence[Sequence[Offer]], spare: int) -> list[Offer]:
    """One offer for each tensor. Together they take at most `spare` bytes more than the smallest do."""
    ladders = [list(_worthwhile(each)) for each in offers]
    steps = sorted(_Step.of(number, *pair) for number, each in enumerate(ladders) for pair in pairwise(_hull(each)))
    smallest = [ladder[0] for ladder in ladders]
    room = spare + sum(offer.nbytes for offer in smallest)
    choices = [_climbed(ladders, steps, smallest, spare)]
    by_size = sorted(range(len(ladders)), key=lambda number: -smallest[number].nbytes)
    # These are the embedding and the head, in most models.
    for number in by_size[:2]:
        ladder = ladders[number]
        if ladder[-1].nbytes > _LARGE_SHARE * room:
            others = [step for step in steps if step.tensor != number]
            for offer in ladder:
                if (left := spare - offer.nbytes + ladder[0].nbytes) >= 0:
                    choices.append(
                        _climbed(ladders, others, [*smallest[:number], offer, *smallest[number + 1 :]], left)
                    )
    return min(choices, key=lambda choice: fsum(offer.damage for offer in choice))


def _worthwhile(offers: Sequence[Offer]) -> Iterator[Offer]:
    """From the smallest up, each that does less damage than all before it."""
    last = None
    for offer in sorted(offers):
        if last is None or offer.damage < last.damage:
            yield (last := offer)


def _hull(ladder: Sequence[Offer]) -> list[Offer]:
    """The offers between which each step gains less for a byte than the step before."""
    hull: list[Offer] = []
    for offer in ladder:
        while len(hull) > 1 and _Step.of(0, hull[-1], offer).slope <= _Step.of(0, *hull[-2:]).slope:
            hull.pop()
        hull.append(offer)
    return hull


def _climbed(
    ladders: Sequence[Sequence[Offer]], steps: Sequence[_Step], start: Sequence[Offer], spare: int
) -> list[Offer]:
    """Take the best steps that fit, and then spend what is left on any smaller ones."""
    choice = list(start)
    for _, tensor, before, after in steps:
        if choice[tensor] is before and after.nbytes - before.nbytes <= spare:
            choice[tensor], spare = after, spare - after.nbytes + before.nbytes
    small_steps = sorted(
        _Step.of(tensor, choice[tensor], offer)
        for tensor, ladder in enumerate(ladders)
        for offer in ladder
        if 0 < offer.nbytes - choice[tensor].nbytes <= spare
    )
    for _, tensor, _, after in small_steps:
        if 0 < (more := after.nbytes - choice[tensor].nbytes) <= spare:
            choice[tensor], spare = after, spare - more
    return choice
