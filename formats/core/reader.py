"""The base of Readers. One recognises its format and parses the index; reading and checking are not its concern."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from weightcast.formats.core.storage import Storage
from weightcast.formats.core.tensor import Tensor
from weightcast.formats.io.byte_source import ByteSource

HEAD_BYTES = 512


@dataclass(frozen=True)
class Index:
    format: str
    # In the source's order, under their full names.
    tensors: Sequence[Tensor]
    metadata: Mapping[str, Any] = field(default_factory=dict)
    # The part to take when the user names none.
    default_key: str | None = None
    # What `verify` must check beside the tensors' own storages.
    other_storages: Sequence[Storage] = ()
    # The names of values that are not tensors, and that no conversion carries.
    other_values: Sequence[str] = ()
    # The classes and functions that a pickle names.
    classes: Sequence[str] = ()
    notes: Sequence[str] = ()
    # The files of the same folder that this one is an index of.
    shards: Sequence[str] = ()


class Reader(ABC):
    @abstractmethod
    def recognises(self, head: bytes) -> bool:
        """Judge by the first HEAD_BYTES of the file, or all of a shorter one."""

    @abstractmethod
    def parse(self, source: ByteSource) -> Index: ...
