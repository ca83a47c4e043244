"""What writing one file has checked of the storages behind it, for another process or a later run to take over."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from weightcast.execution.write_file import storages_of
from weightcast.formats.streaming.storage import MeasuredPart, PartChecks, Storage, can_check_in_parts
from weightcast.planning.files import Content


class StorageChecks(NamedTuple):
    """A storage is known here by its position among those of the file."""

    # The storages that have passed their checks.
    verified: list[int]
    # The storages of which the file took only parts. Only whoever sees all the files can complete their checks.
    parts: dict[int, list[MeasuredPart]]

    @classmethod
    def of(cls, content: Content, begun: Mapping[Storage, PartChecks]) -> "StorageChecks":
        storages = [(number, each) for number, each in enumerate(_storages(content)) if each.checks or each.decoder]
        return cls(
            [number for number, each in storages if each.verified],
            {number: begun[each].measured() for number, each in storages if each in begun and not each.verified},
        )

    def adopt(self, content: Content, begun: dict[Storage, PartChecks]) -> None:
        """This raises if the parts complete a checksum, and that is wrong."""
        storages = _storages(content)
        for number in self.verified:
            storages[number].verified = True
        for number, parts in self.parts.items():
            if not (storage := storages[number]).verified:
                begun.setdefault(storage, PartChecks(storage)).adopt(parts)

    def fits(self, content: Content) -> bool:
        """Whether this could be about that file."""
        storages = dict(enumerate(_storages(content)))
        return storages.keys() >= {*self.verified, *self.parts} and all(
            can_check_in_parts(storages[number]) and start + size <= storages[number].size and crc < 1 << 32
            for number, parts in self.parts.items()
            for start, size, crc in parts
        )

    def without(self, content: Content, known: defaultdict[Storage, set[MeasuredPart]]) -> "StorageChecks":
        """Leave out the parts that earlier files took, which are `known`, and add the others to those."""
        storages, new = _storages(content) if self.parts else [], {}
        for number, parts in self.parts.items():
            new[number] = [part for part in parts if part not in known[storages[number]]]
            known[storages[number]].update(parts)
        return self._replace(parts=new)


def _storages(content: Content) -> list[Storage]:
    storages = storages_of(content)
    return storages + list(dict.fromkeys(each.envelope for each in storages if each.envelope))
