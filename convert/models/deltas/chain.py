"""Puts deltas that were given in any order into a chain, and finds the whole checkpoint at its start.

A delta's index has the digests of what it needs and of what it gives, so the links are joined without reading. A whole
checkpoint has no such digests. Two small tensors of it are hashed, and more only where that leaves a choice.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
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
from weightcast.models.deltas.carried import FILE_PREFIX
from weightcast.models.deltas.matching import BaseTensors, values_like
from weightcast.models.open import Bases, Source

NAME_THE_BASE = "Name the checkpoint that it was made from with --base, and likewise every delta in between."


def rebuilt(tensor: Tensor) -> Rebuilt:
    assert isinstance(tensor.values, Rebuilt)
    return tensor.values


def _link(tensor: Tensor) -> Link:
    return rebuilt(tensor).links[0]


class Delta:
    """One delta's file, as yet without a base."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.path = source.place.path
        self.tensors = [tensor for tensor in source.index.tensors if not tensor.name.startswith(FILE_PREFIX)]
        self.files = {
            each.name.removeprefix(FILE_PREFIX): rebuilt(each)
            for each in source.index.tensors
            if each.name.startswith(FILE_PREFIX)
        }
        # Those that need a base, with their ties marked, since a base may have only one name of a tie.
        self.based: list[Tensor] = []
        owners: dict[Rebuilt, str] = {}
        for tensor in (each for each in self.tensors if _link(each).base_digest is not None):
            owner = owners.setdefault(rebuilt(tensor), tensor.name)
            self.based.append(listed_as(tensor, tensor.name, None if owner == tensor.name else owner))
        self.gives = frozenset(_link(tensor).digest for tensor in self.tensors)

    def needs(self) -> frozenset[int | None]:
        return frozenset(_link(tensor).base_digest for tensor in self.based)

    def most_telling_first(self) -> list[Tensor]:
        """A tensor that this step has changed tells its base from the later checkpoints."""
        return sorted(self.based, key=lambda each: (_link(each).digest == _link(each).base_digest, each.nbytes))

    def sample(self) -> list[Tensor]:
        """A small vector often stays the same for many steps, so a matrix is taken too."""
        tensors = self.most_telling_first()
        return tensors[:1] + [tensor for tensor in tensors if tensor.ndim > 1][:1]


class Chain(NamedTuple):
    """Deltas from the earliest to the one that is read, with the checkpoint that the earliest was made from."""

    deltas: list[Delta]
    base: Source | None
    # The base's tensors, by the names of the earliest delta.
    pairing: Mapping[str, Tensor]

    def tensors(self) -> list[Tensor]:
        """Those of the last delta, with their values."""
        first, *later = self.deltas
        values = {tensor.name: rebuilt(tensor) for tensor in first.tensors}
        for tensor in first.based if self.base else ():
            assert self.base
            with located(tensor=tensor.name):
                base = values_like(self.pairing[tensor.owner], tensor)
                values[tensor.name] = bound(rebuilt(tensor), base, self.base.place.path)
        for before, delta in zip(self.deltas, later, strict=False):
            by_digest = {each.links[-1].digest: each for each in values.values()}
            by_type = {(each.links[-1].digest, each.kind): each for each in values.values()}
            values = {tensor.name: rebuilt(tensor) for tensor in delta.tensors}
            for tensor in delta.based:
                digest = _link(tensor).base_digest or 0
                base = by_type.get((digest, rebuilt(tensor).kind)) or by_digest[digest]
                values[tensor.name] = bound(rebuilt(tensor), base, before.path)
        return [replace(tensor, values=values[tensor.name]) for tensor in self.deltas[-1].tensors]


class _FrameDigests(Consumer):
    def __init__(self) -> None:
        self.digests: list[int] = []

    def frame_bytes(self, tensor: Tensor) -> int:
        return FRAME_BYTES

    def prepare(self, tensor: Tensor, data: memoryview, work: Work) -> int:
        return xxh3_64_intdigest(data)

    def write(self, tensor: Tensor, data: memoryview, prepared: Any) -> None:
        self.digests.append(prepared)


class _Start(NamedTuple):
    """A whole checkpoint that has every tensor which a delta needs, though perhaps with other values."""

    delta: Delta
    base: Source
    pairing: Mapping[str, Tensor]


class Search:
    """The search for the chain that leads to one delta."""

    def __init__(self, last: Delta, others: Sequence[Delta], bases: Bases) -> None:
        self._bases = bases
        # Every delta that leads to the last, the nearest first, each with the one that follows it.
        self.reached: dict[Delta, Delta | None] = {last: None}
        self.unreached = list(others)
        self._digests: dict[Values, int] = {}
        self._faults: dict[tuple[Delta, Source], Error] = {}
        queue = [last]
        for delta in queue:
            needs = delta.needs()
            if earlier := [each for each in self.unreached if needs <= each.gives]:
                self.unreached = [each for each in self.unreached if each not in earlier]
                self.reached |= dict.fromkeys(earlier, delta)
                queue += earlier

    def from_one_of(self, bases: Sequence[Source], *, is_last_resort: bool) -> Chain | None:
        if whole := next((delta for delta in self.reached if not delta.based), None):
            return Chain(self._from(whole), None, {})
        starts = [start for base in bases for start in self._likely_starts(base)]
        starts.sort(key=lambda start: len(self._from(start.delta)))
        for start in starts:
            # The only choice that is left needs no test, since its values are checked as they are read.
            if (is_last_resort and start is starts[-1]) or self._has_values(start, start.delta.most_telling_first()):
                return Chain(self._from(start.delta), start.base, start.pairing)
        return None

    def refusal(self, bases: Sequence[Source]) -> Error:
        """Why no chain starts at any of these."""
        earliest = list(self.reached)[-1]
        if len(bases) == 1:
            return self._faults[earliest, bases[0]]
        paths = listed([base.place.path for base in bases])
        fault = f"it was made from none of {paths}" if bases else "the checkpoint that it was made from is not given"
        return OptionError(f"this is a delta, and {fault}", NAME_THE_BASE, path=earliest.path)

    def _from(self, first: Delta) -> list[Delta]:
        deltas = [first]
        while following := self.reached[deltas[-1]]:
            deltas.append(following)
        return deltas

    def _likely_starts(self, base: Source) -> Iterator[_Start]:
        tensors = BaseTensors(base, self._bases)
        for delta in self.reached:
            wanted = delta.based
            spellings = [_link(each).base_name for each in wanted], [each.name for each in wanted]
            pairings = list(tensors.pairings(wanted, *spellings))
            best = max(pairings, key=len, default={})
            if lacking := next((each for each in wanted if each.owner not in best), None):
                self._blame(delta, base, lacking, "it lacks this tensor, or has another shape or type")
            for pairing in (each for each in pairings if not lacking and len(each) == len(best)):
                if self._has_values(start := _Start(delta, base, pairing), delta.sample()):
                    yield start

    def _has_values(self, start: _Start, tensors: Sequence[Tensor]) -> bool:
        for tensor in tensors:
            other = start.pairing[tensor.owner]
            values = values_like(other, tensor)
            if values not in self._digests:
                # A flat buffer's checksum would take a read of all its tensors.
                pipeline, frames = Pipeline(from_keywords(Tuning, {}), verify=False), _FrameDigests()
                with located(path=start.base.place.path):
                    pipeline.run([replace(tensor, name=other.name, values=values, tied_to=None)], frames)
                self._digests[values] = digest_of_frames(frames.digests)
            if self._digests[values] != _link(tensor).base_digest:
                self._blame(start.delta, start.base, other, "it has other values")
                return False
        return True

    def _blame(self, delta: Delta, base: Source, tensor: Tensor, fault: str) -> None:
        self._faults[delta, base] = DamagedError(
            f"this is not the checkpoint that the delta '{printable(delta.path)}' was made from: {fault}",
            f"{NAME_THE_BASE} If this is that checkpoint, it is damaged: download or copy it again.",
            path=base.place.path,
            tensor=tensor.name,
        )
