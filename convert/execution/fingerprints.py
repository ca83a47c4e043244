"""Short descriptions by which two processes tell that they see the same inputs, and have made the same plan."""

import hashlib
from collections.abc import Mapping, Sequence, Set
from dataclasses import fields, is_dataclass
from enum import Enum

from weightcast.formats.io.checksums import Checksum
from weightcast.formats.streaming.storage import Storage
from weightcast.models.open import source_versions
from weightcast.planning.plan import Plan
from weightcast.planning.weights import WeightsFile

# These fields of a node choose among kernels that give the same bytes, so machines with different CPUs may differ.
_KERNEL_CHOICES = ("implementation", "is_native")


def input_versions(plan: Plan) -> list[str]:
    """The version of the source's weights, and then of each further input."""
    source = plan.inputs[0]
    versions = source_versions(source.place, uses_config=False)
    # Other files of the folder, such as a training run's log, may change. What they add to a shard is in its digest.
    weights = source.weight_files() | {""}
    of_weights = {name: version for name, version in versions.items() if name in weights or not source.is_folder}
    return [_Describer().digest(of_weights), *(version for _, version in plan.other_inputs)]


def file_digest(content: WeightsFile) -> str:
    """This covers the file's metadata and tensors, and how each tensor's values are computed from which storages."""
    tensors = [
        (each.name, each.dtype, each.block_type, each.shape, each.tied_to, each.attributes, each.values)
        for each in content.tensors
    ]
    return _Describer().digest((content.model.metadata, content.size, tensors))


class _Describer:
    """Describes a tree of nodes without anything that differs between processes, such as addresses or paths."""

    def __init__(self) -> None:
        # By identity. Each object is kept, so that no other can take its address.
        self._known: dict[int, tuple[object, str]] = {}
        self._storages = 0

    def digest(self, value: object) -> str:
        if value is None or isinstance(value, str | bytes | int | float | Enum):
            return repr(value)
        if id(value) not in self._known:
            text = f"{type(value).__name__}({','.join(self._parts(value))})"
            self._known[id(value)] = value, hashlib.sha256(text.encode()).hexdigest()
        return self._known[id(value)][1]

    def _parts(self, value: object) -> list[str]:
        if isinstance(value, Storage):
            self._storages += 1
            checksums = [check for check in value.checks if isinstance(check, Checksum)]
            return [repr((self._storages, value.size, value.stored_size, checksums))]
        if isinstance(value, Mapping):
            return [self.digest(each) for item in value.items() for each in item]
        if isinstance(value, Set):
            return sorted(map(self.digest, value))
        if isinstance(value, Sequence):
            return list(map(self.digest, value))
        if is_dataclass(value):
            # What is no part of a node's equality, such as a path for messages, is no part of its bytes either.
            given = (each.name for each in fields(value) if each.init and each.compare)
            names = [name for name in given if name not in _KERNEL_CHOICES]
            return [self.digest(getattr(value, name)) for name in names]
        # Anything else, such as a function, is known by its name or its type, and the version vouches for the rest.
        return [getattr(value, "__qualname__", "")]
