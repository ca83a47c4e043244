"""Short descriptions by which two processes or runs tell that they see the same inputs, and have made the same plan."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from typing import NamedTuple

from weightcast import __version__
from weightcast.common.globs import Globs
from weightcast.common.options import declared
from weightcast.common.reports import Strictness
from weightcast.formats.io.checksums import Checksum
from weightcast.formats.streaming.storage import Storage
from weightcast.models.open import source_versions
from weightcast.models.side_file_rules import is_loader_file
from weightcast.places import is_url
from weightcast.planning.plan import Options, Plan
from weightcast.planning.weights import WeightsFile

# These fields of a node choose among kernels that give the same bytes, so machines with different CPUs may differ.
_KERNEL_CHOICES = ("implementation", "is_native")
_PLAIN = (int, str, type(None), bytes, float, Enum)


class Fingerprint(NamedTuple):
    """All that decides the bytes of a conversion's shards, and what writing them finds."""

    version: str
    inputs: str
    # A word for each option, with its name and a digest of its value.
    options: str
    plan: str


def fingerprint(plan: Plan) -> Fingerprint:
    describer = _Describer()
    # Two files may have the same size and times, and all paths of a model on the Hub have the same version.
    places = [each.place for each in plan.inputs] + [place for place, _ in plan.other_inputs]
    paths = [each.path.rstrip("/") if is_url(each.path) else os.path.realpath(each.path) for each in places]
    inputs = paths, input_versions(plan, with_settings=True)
    # The versions are those of the files that were opened only if these have not changed since.
    for source in plan.inputs:
        source.ensure_unchanged()
    shards = {name: file_digest(each) for name, each in plan.files.items() if isinstance(each, WeightsFile)}
    planned = shards, [model.config for model in plan.models]
    options = " ".join(f"{name}={describer.digest([value])[:16]}" for name, value in _deciding(plan.options).items())
    return Fingerprint(_versions(), describer.digest(inputs), options, describer.digest(planned))


def changed_options(then: Fingerprint, now: Fingerprint) -> list[str]:
    """The flags whose values differ."""
    changed = set(now.options.split()) - set(then.options.split())
    return sorted("--" + word.partition("=")[0].replace("_", "-") for word in changed)


def _versions() -> str:
    """Any plug-in may have read an input, so all of them count."""
    from importlib.metadata import entry_points

    from weightcast.formats.registry.plugins import READER_GROUP, WRITER_GROUP

    installed = entry_points()
    packages = (each.dist for group in (READER_GROUP, WRITER_GROUP) for each in installed.select(group=group))
    return ", ".join([__version__, *sorted({f"{each.name} {each.version}" for each in packages if each})])


def _deciding(options: Options) -> dict[str, object]:
    """The values of the options that change the output. What a path leads to is an input, however it is spelled."""
    checking = {*declared([Strictness]), "verify", "checksums"}
    values: dict[str, object] = {
        name: bool(getattr(group, name)) if option.kind.is_path else getattr(group, name)
        for group in (options.opening, *options.transforms, options.writing)
        for name, option in declared([group]).items()
        if option.changes_output and name not in checking
    }
    return values | {"runtime": options.runtime, "to": options.destination.format.name}


def input_versions(plan: Plan, *, with_settings: bool = False) -> list[str]:
    """The version of the source's weights, perhaps with its config and tokenizer, and then of each further input."""
    source = plan.inputs[0]
    versions = source_versions(source.place, uses_config=with_settings)
    # Other files of the folder, such as a training run's log, may change. What they add to a shard is in its digest.
    read = source.weight_files() | {""}
    read.update(name for name in versions if with_settings and is_loader_file(name.rpartition("/")[2]))
    of_read = {name: version for name, version in versions.items() if name in read or not source.is_model_folder}
    return [_Describer().digest(of_read), *(version for _, version in plan.other_inputs)]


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
        if isinstance(value, _PLAIN):
            return repr(value)
        if (known := self._known.get(id(value))) is None:
            text = f"{type(value).__name__}({','.join(self._parts(value))})"
            known = self._known[id(value)] = value, hashlib.sha256(text.encode()).hexdigest()
        return known[1]

    def _parts(self, value: object) -> Iterable[str]:
        # The usual kinds come first, since a large model has millions of nodes.
        if isinstance(value, tuple):
            return map(self.digest, value)
        if isinstance(value, Storage):
            self._storages += 1
            checksums = [check for check in value.checks if isinstance(check, Checksum)]
            return [repr((self._storages, value.size, value.stored_size, checksums))]
        kind: type = type(value)
        if (names := _deciding_fields(kind)) is not None:
            return [self.digest(getattr(value, name)) for name in names]
        if isinstance(value, Globs | re.Pattern):
            return [repr(value.patterns if isinstance(value, Globs) else value.pattern)]
        if isinstance(value, Mapping):
            return [self.digest(each) for item in value.items() for each in item]
        if isinstance(value, Set):
            return sorted(map(self.digest, value))
        if isinstance(value, Sequence):
            return map(self.digest, value)
        # Anything else, such as a function, is known by its name or its type, and the version vouches for the rest.
        return [getattr(value, "__qualname__", "")]


@cache
def _deciding_fields(kind: type) -> list[str] | None:
    """For a dataclass. What is no part of its equality, such as a path for messages, is no part of its bytes either."""
    if not is_dataclass(kind):
        return None
    return [each.name for each in fields(kind) if each.init and each.compare and each.name not in _KERNEL_CHOICES]
