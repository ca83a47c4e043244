"""A JSON index and the shards that it names, as one checkpoint. The two must agree exactly."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from weightcast.formats.common import limits
from weightcast.formats.common.errors import DamagedError, MissingFileError, UnknownFormatError, located
from weightcast.formats.common.strict_json import parse_object
from weightcast.formats.common.wording import counted, listed, quoted
from weightcast.formats.core.reader import Index, Reader, merge_indexes
from weightcast.formats.io.byte_source import ByteSource
from weightcast.formats.registry import parsing

_MISMATCH_REMEDY = "The index and the shards come from different saves. Download the whole folder again."
# These describe the old shards rather than the model.
_LAYOUT_KEYS = ("total_size", "total_parameters")


class ShardedReader(Reader):
    """Reads a file such as model.safetensors.index.json, and every shard that it names."""

    def recognises(self, head: bytes) -> bool:
        return head.decode(json.detect_encoding(head), "replace").lstrip().startswith("{")

    def parse(self, source: ByteSource) -> Index:
        limits.INDEX_BYTES.enforce(source.size)
        document = parse_object(source.read(0, source.size), "the index")
        weight_map = document.get("weight_map")
        if not isinstance(weight_map, dict):
            raise UnknownFormatError(
                "this is JSON, but has no weight_map, so it is not the index of a checkpoint",
                "Pass the model's folder, its weights file or its `.index.json`.",
            )
        limits.TENSORS.enforce(len(weight_map))
        expected: dict[str, set[str]] = {}
        for name, file in weight_map.items():
            if not isinstance(file, str):
                raise DamagedError("the index gives it no file name", tensor=name)
            expected.setdefault(file, set()).add(name)
        shards = {file: _parse_shard(shard, expected[file]) for file, shard in _open_all(source, sorted(expected))}
        merged = merge_indexes(list(shards.values())) if shards else Index("index-json", [])
        metadata, notes = _merged_metadata(document.get("metadata"), shards)
        return replace(merged, metadata=metadata, default_key=None, notes=[*notes, *merged.notes], shards=list(shards))


def _open_all(index: ByteSource, files: list[str]) -> list[tuple[str, ByteSource]]:
    opened, missing = [], []
    for file in files:
        try:
            opened.append((file, index.sibling(file)))
        except MissingFileError:
            missing.append(file)
    if missing:
        raise DamagedError(
            f"{counted(len(missing), 'shard')} of {len(files):,} {'is' if len(missing) == 1 else 'are'} missing: "
            f"{listed(missing, 10)}",
            "Finish the download, so that every file that the index names lies beside it.",
        )
    return opened


def _parse_shard(source: ByteSource, expected: set[str]) -> Index:
    with located(path=source.path):
        shard = parsing.parse(source, as_shard=True)
        names = {tensor.name for tensor in shard.tensors}
        if len(names) < len(shard.tensors):
            raise DamagedError("two tensors of this shard have one name")
        if absent := sorted(expected - names):
            raise DamagedError(
                f"the index lists {listed(absent)} in this shard, but the shard does not contain that", _MISMATCH_REMEDY
            )
        if extra := sorted(names - expected):
            raise DamagedError(
                f"this shard holds {listed(extra)}, which the index does not list in it", _MISMATCH_REMEDY
            )
        return shard


def _merged_metadata(own: object, shards: Mapping[str, Index]) -> tuple[dict[str, Any], list[str]]:
    metadata = {key: value for key, value in own.items() if key not in _LAYOUT_KEYS} if isinstance(own, dict) else {}
    conflicts = set()
    for shard in shards.values():
        conflicts |= {key for key, value in shard.metadata.items() if metadata.setdefault(key, value) != value}
    return metadata, [
        f"The shards disagree on the metadata {quoted(key)}; the first is used." for key in sorted(conflicts)
    ]
