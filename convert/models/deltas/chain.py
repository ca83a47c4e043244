"""Puts deltas that were given in any order into a chain, and finds the whole checkpoint at its start.

A delta's index has the digests of what it needs and of what it gives, so the links are joined without reading. A whole
checkpoint has no such digests. Two small tensors of it are hashed, and more only where that leaves a choice.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from weightcast.common.options import from_keywords
from weightcast.engine.pipeline import Pipeline, Tuning
from weightcast.formats.common.errors import DamagedError, Error, OptionError, located
from weightcast.formats.common.wording import listed, printable
from weightcast.formats.core.tensor import Tensor, listed_as
from weightcast.formats.core.writer import Consumer
from weightcast.formats.streaming.cursor import Work
from weightcast.formats.streaming.values import Values
from weightcast.formats.ztensor.delta import FRAME_BYTES, Link, Rebuilt, bound, digest_of_frames
from weightcast.models.config import CONFIG_NAME
from weightcast.models.deltas.carried import FILE_PREFIX
from weightcast.models.deltas.matching import BaseTensors, values_like
from weightcast.models.open import Bases, Source

NAME_THE_BASE = "Name the checkpoint that it was made from with --base, and likewise every delta in between."
_ADD_THE_LINK = "A delta in between may be missing: add the step just before this one to the bases."


def rebuilt(tensor: Tensor) -> Rebuilt:
    assert isinstance(tensor.values, Rebuilt)
    return tensor.values


class Entry(NamedTuple):
    """One tensor of a delta."""

    # Only for its name, type, shape and tie. It is that of the first delta which has such a tensor.
    described: Tensor
    link: Link

    def values(self) -> Rebuilt:
        like = rebuilt(self.described)
        return Rebuilt(like.size, like.kind, (self.link,))


class Delta:
    """One delta's file, as yet without a base. A long chain has many, so they share their `descriptions`."""

    def __init__(self, source: Source, descriptions: dict[Hashable, Tensor]) -> None:
        self.source = source
        self.path = source.place.path
        self.files: dict[str, Rebuilt] = {}
        self.described: list[Tensor] = []
        self.links: list[Link] = []
        owners: dict[Rebuilt, str] = {}
        for tensor in source.index.tensors:
            values = rebuilt(tensor)
            if tensor.name.startswith(FILE_PREFIX):
                self.files[tensor.name.removeprefix(FILE_PREFIX)] = values
                continue
            # A base may have only one name of a tie.
            owner = owners.setdefault(values, tensor.name)
            if (key := (tensor.name, owner, values.kind, tensor.shape)) not in descriptions:
                descriptions[key] = listed_as(tensor, tensor.name, None if owner == tensor.name else owner)
            self.described.append(descriptions[key])
            self.links += values.links

    def entries(self) -> Iterator[Entry]:
        return map(Entry, self.described, self.links)

    def based(self) -> list[Entry]:
        return [entry for entry in self.entries() if entry.link.base_digest is not None]

    def follows(self, other: "Delta") -> bool:
        return {entry.link.base_digest for entry in self.based()} <= {link.digest for link in other.links}

    def is_laid_out_like(self, other: "Delta") -> bool:
        """Whether the other has what this needs with no cast and no other name, so that digests tell if it follows."""
        theirs = {(tensor.name, rebuilt(tensor).kind, tensor.shape) for tensor in other.described}
        return all((link.base_name, rebuilt(tensor).kind, tensor.shape) in theirs for tensor, link in self.based())

    def most_telling_first(self) -> list[Entry]:
        """A tensor that this step has changed tells its base from the later checkpoints."""
        return sorted(self.based(), key=lambda each: (each.link.digest == each.link.base_digest, each.described.nbytes))

    def sample(self) -> list[Entry]:
        """A small vector often stays the same for many steps, so a matrix is taken too."""
        entries = self.most_telling_first()
        return entries[:1] + [entry for entry in entries if entry.described.ndim > 1][:1]


class Chain(NamedTuple):
    """Deltas from the earliest to the one that is read, with the checkpoint that the earliest was made from."""

    deltas: list[Delta]
    base: Source | None
    # The base's tensors, by the names of the earliest delta.
    pairing: Mapping[str, Tensor]

    def values(self) -> dict[str, Rebuilt]:
        """Those of the last delta's tensors, by their names."""
        first = self.deltas[0]
        values = {entry.described.name: entry.values() for entry in first.entries()}
        if self.base:
            for tensor, _ in first.based():
                with located(tensor=tensor.name):
                    base = values_like(self.pairing[tensor.owner], tensor)
                    values[tensor.name] = bound(values[tensor.name], base, self.base.place.path)
        for before, delta in pairwise(self.deltas):
            by_digest = {each.links[-1].digest: each for each in values.values()}
            # Zeros have the same digest in several types, and only links of one type join into a flat chain.
            by_type = {(each.links[-1].digest, each.kind): each for each in values.values()}
            values = {entry.described.name: entry.values() for entry in delta.entries()}
            for tensor, link in delta.based():
                own, digest = values[tensor.name], link.base_digest or 0
                values[tensor.name] = bound(own, by_type.get((digest, own.kind)) or by_digest[digest], before.path)
        return values


class _FrameDigests(Consumer):
    def __init__(self) -> None:
        self.digests: list[int] = []

    def frame_bytes(self, tensor: Tensor) -> int:
        return FRAME_BYTES

    def prepare(self, tensor: Tensor, data: memoryview, work: Work) -> int:
        return xxh3_64_intdigest(data)

    def write(self, tensor: Tensor, data: memoryview, prepared: Any) -> None:
        self.digests.append(prepared)


def digest_as(other: Tensor, tensor: Tensor) -> int:
    """The digest that a delta would record for the other's values, in the type of `tensor`."""
    # A flat buffer's checksum would take a read of all its tensors.
    pipeline, frames = Pipeline(from_keywords(Tuning, {}), verify=False), _FrameDigests()
    pipeline.run([replace(tensor, name=other.name, values=values_like(other, tensor), tied_to=None)], frames)
    return digest_of_frames(frames.digests)


class _Start(NamedTuple):
    """A whole checkpoint that has every tensor which a delta needs, though perhaps with other values."""

    delta: Delta
    base: Source
    pairing: Mapping[str, Tensor]


# Every delta that leads to one, the nearest first, each with the one that follows it.
_Leading = dict[Delta, Delta | None]


def _deltas_from(first: Delta, leading: _Leading) -> list[Delta]:
    deltas = [first]
    while following := leading[deltas[-1]]:
        deltas.append(following)
    return deltas


def _possibly_earlier(deltas: Sequence[Delta]) -> dict[Delta, list[Delta]]:
    """For each delta, those that give the most telling of the tensors that it needs."""
    needed = {delta: entry.link.base_digest for delta in deltas for entry in delta.most_telling_first()[:1]}
    givers: dict[int | None, list[Delta]] = {digest: [] for digest in needed.values()}
    for delta in deltas:
        for digest in givers.keys() & (link.digest for link in delta.links):
            givers[digest].append(delta)
    return {delta: givers.get(needed.get(delta), []) for delta in deltas}


class Search:
    """The search among some deltas for the chain that leads to one of them."""

    def __init__(self, deltas: Sequence[Delta], bases: Bases) -> None:
        self._deltas = deltas
        self._has_bases = bool(bases.paths)
        self._may_precede = _possibly_earlier(deltas)
        self._tensors_of = cache(lambda base: BaseTensors(base, bases))
        self._starts = cache(self._likely_starts)
        self._follows = cache(Delta.follows)
        self._digests: dict[Values, int] = {}
        self._faults: dict[tuple[Delta, Source], Error] = {}

    def chain_to(self, last: Delta, wholes: Sequence[Source], as_source: Callable[[Chain], Source]) -> Chain:
        leading = self._leading_to(last)
        earliest, others = list(leading)[-1], [each for each in self._deltas if each not in leading]
        # Where a step has changed the types or the layout, digests can't show that two deltas belong together.
        may_follow_other = not all(map(earliest.is_laid_out_like, others))
        if chain := self._from_one_of(wholes, leading, is_last_resort=not may_follow_other):
            return chain
        for base in self._rebuilt_from(wholes, others, as_source) if may_follow_other else ():
            if chain := self._from_one_of([base], leading):
                return chain
        if len(wholes) == 1:
            raise self._faults[earliest, wholes[0]]
        if not self._has_bases:
            cause = "this is a delta, and the checkpoint that it was made from is not given"
            raise OptionError(cause, NAME_THE_BASE, path=earliest.path)
        paths = listed([base.place.path for base in wholes]) or "the bases"
        remedy = f"{_ADD_THE_LINK} If this is the first delta, add the whole checkpoint that it was made from."
        cause = f"the chain breaks off at this delta, which was made from none of {paths}"
        raise OptionError(cause, remedy, path=earliest.path)

    def _leading_to(self, last: Delta) -> _Leading:
        leading: _Leading = {last: None}
        queue = [last]
        for delta in queue:
            earlier = [each for each in self._may_precede[delta] if each not in leading and self._follows(delta, each)]
            leading |= dict.fromkeys(earlier, delta)
            queue += earlier
        return leading

    def _from_one_of(self, bases: Sequence[Source], leading: _Leading, *, is_last_resort: bool = False) -> Chain | None:
        if whole := next((delta for delta in leading if not delta.based()), None):
            return Chain(_deltas_from(whole, leading), None, {})
        starts = [start for base in bases for delta in leading for start in self._starts(delta, base)]
        starts.sort(key=lambda start: len(_deltas_from(start.delta, leading)))
        for start in starts:
            # The only choice that is left needs no test, since its values are checked as they are read.
            if (is_last_resort and start is starts[-1]) or self._has_values(start, start.delta.most_telling_first()):
                return Chain(_deltas_from(start.delta, leading), start.base, start.pairing)
        return None

    def _rebuilt_from(
        self, wholes: Sequence[Source], deltas: Sequence[Delta], as_source: Callable[[Chain], Source]
    ) -> Iterator[Source]:
        """Each of the deltas that can be rebuilt, also by way of the others. The end of a long chain is likeliest."""
        waiting = {delta: self._leading_to(delta) for delta in deltas}
        queue = [wholes]
        for bases in queue:
            for delta in sorted(waiting, key=lambda each: -len(waiting[each])):
                if chain := self._from_one_of(bases, waiting[delta]):
                    del waiting[delta]
                    queue.append([source := as_source(chain)])
                    yield source

    def _likely_starts(self, delta: Delta, base: Source) -> list[_Start]:
        based = delta.based()
        wanted = [entry.described for entry in based]
        spellings = [entry.link.base_name for entry in based], [each.name for each in wanted]
        pairings = self._tensors_of(base).pairings(wanted, delta.files.get(CONFIG_NAME), *spellings)
        best = max(pairings, key=len, default={})
        if lacking := next((each for each in wanted if each.owner not in best), None):
            self._blame(delta, base, lacking, "lacks this tensor, or has another shape or type")
            return []
        starts = (_Start(delta, base, pairing) for pairing in pairings if len(pairing) == len(best))
        return [start for start in starts if self._has_values(start, delta.sample())]

    def _has_values(self, start: _Start, entries: Sequence[Entry]) -> bool:
        for tensor, link in entries:
            other = start.pairing[tensor.owner]
            values = values_like(other, tensor)
            if values not in self._digests:
                with located(path=start.base.place.path):
                    self._digests[values] = digest_as(other, tensor)
            if self._digests[values] != link.base_digest:
                self._blame(start.delta, start.base, other, "has other values")
                return False
        return True

    def _blame(self, delta: Delta, base: Source, tensor: Tensor, fault: str) -> None:
        self._faults[delta, base] = DamagedError(
            f"the chain breaks off at this delta, since '{printable(base.place.path)}' {fault}",
            f"{_ADD_THE_LINK} If none is missing, that checkpoint is the wrong one, or is damaged.",
            path=delta.path,
            tensor=tensor.name,
        )
