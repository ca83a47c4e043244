"""The record of a finished shard, as --resume stores it: one JSON object, with the SHA-256 of its own contents.

It holds digests and counts, and no path or option. A record that is damaged, or of another version, is as good as none.
"""

import hashlib
import json
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

from weightcast.execution.fingerprints import Fingerprint
from weightcast.execution.storage_checks import StorageChecks
from weightcast.execution.write_file import FileResult
from weightcast.formats.streaming.findings import Findings
from weightcast.sums.hashing import PartialSum

LARGEST_RECORD = 64 << 20
_VERSION_KEY, _VERSION = "weightcast_shard_record", 1
# The module of each kind of finding that a record may hold. A shard with any other kind is not kept.
FINDINGS = {
    "Disagreement": "weightcast.formats.ops.merging.checks",
    "DisputedZeroPoints": "weightcast.transforms.dequantize.gptq",
    "Distortion": "weightcast.formats.ops.quantization.findings",
    "Losses": "weightcast.formats.ops.cast",
    "ScaleNotFinite": "weightcast.formats.ops.quantization.findings",
    "Spoiled": "weightcast.formats.ops.merging.checks",
    "Updates": "weightcast.formats.ops.merging.low_rank",
}

_fields = cache(get_type_hints)


class ShardRecord(NamedTuple):
    fingerprint: Fingerprint
    name: str
    size: int
    # Text that changes with the shard's bytes: their XXH3 on a disk, and their ETag in a store.
    seal: str
    # Empty unless the output has sums.
    sha256: str
    # By kind, and then by tensor.
    findings: Mapping[str, Mapping[str, Any]]
    checks: StorageChecks
    # How far each input file that the shard reads had been hashed, by a digest of that file's path.
    sums: Mapping[str, PartialSum]

    def result(self) -> FileResult:
        findings = Findings()
        for totals in self.findings.values():
            for tensor, finding in totals.items():
                findings.add(tensor, finding)
        return FileResult(self.size, findings, self.sha256 or None)


def by_kind(findings: Findings) -> dict[str, Mapping[str, Any]] | None:
    """The findings as a record holds them, or None if it can't."""
    if any(FINDINGS.get(kind.__name__) != kind.__module__ for kind in findings.by_kind):
        return None
    return {kind.__name__: totals for kind, totals in findings.by_kind.items()}


def render(record: ShardRecord) -> bytes:
    return sealed(_plain(record))


def sealed(shard: object) -> bytes:
    return json.dumps({_VERSION_KEY: _VERSION, "sha256": _digest(shard), "shard": shard}).encode()


def parse(data: bytes) -> ShardRecord | None:
    try:
        document = _checked(dict, json.loads(data))
        if document[_VERSION_KEY] != _VERSION or document["sha256"] != _digest(document["shard"]):
            return None
        record: ShardRecord = _typed(ShardRecord, document["shard"])
        kinds = {name: getattr(import_module(FINDINGS[name]), name) for name in record.findings}
        findings = {
            name: {tensor: _typed(kinds[name], finding) for tensor, finding in totals.items()}
            for name, totals in record.findings.items()
        }
        return record._replace(findings=findings)
    except (ValueError, KeyError, RecursionError):
        return None


def _digest(shard: object) -> str:
    return hashlib.sha256(json.dumps(shard, sort_keys=True).encode()).hexdigest()


def _plain(value: Any) -> Any:
    """A float becomes text, since JSON has no NaN."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | frozenset):
        return [_plain(item) for item in value]
    # A kernel may have given one of numpy's scalars.
    value = value.item() if hasattr(value, "item") else value
    return repr(value) if isinstance(value, float) else value


def _typed(hint: Any, value: Any) -> Any:
    """Undo `_plain`. This raises ValueError or KeyError unless the value is of that type."""
    container, inner = get_origin(hint), get_args(hint)
    if hint is Any:
        return value
    if hint is float:
        return float(_checked(str, value))
    if container in (dict, Mapping):
        return {inner[0](key): _typed(inner[1], item) for key, item in _checked(dict, value).items()}
    if container is tuple:
        return tuple(_typed(*pair) for pair in zip(inner, _checked(list, value), strict=True))
    if container in (list, frozenset):
        return container(_typed(inner[0], item) for item in _checked(list, value))
    if issubclass(hint, tuple):
        given = _checked(dict, value)
        return hint(**{name: _typed(each, given[name]) for name, each in _fields(hint).items()})
    return _checked(hint, value)


def _checked(kind: type, value: Any) -> Any:
    if type(value) is not kind or (isinstance(value, int) and value < 0):
        raise ValueError(f"This should be {kind.__name__}.")
    return value
