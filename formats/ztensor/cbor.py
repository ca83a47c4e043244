"""CBOR for manifests. Tags stay inert, and generation 2's deterministic form is checked by encoding again."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import cbor2

from weightcast.formats.common.errors import DamagedError
from weightcast.formats.core.writer import is_unicode

DETERMINISTIC_DEPTH = 32
_LENIENT_DEPTH = 128
# What a map becomes when it is a key: cbor2's own class, or from Python 3.15 the built-in one.
_FROZEN_MAP: Any = type(cbor2.loads(b"\xa0", immutable=True))


class _InertTags(Mapping[int, Callable[[Any, bool], object]]):
    """Answers for every tag, or cbor2 would compile patterns and parse mail on a file's say-so."""

    def __getitem__(self, tag: int) -> Callable[[Any, bool], object]:
        return lambda value, immutable: cbor2.CBORTag(tag, value)

    def __iter__(self) -> Iterator[int]:
        return iter(())

    def __len__(self) -> int:
        return 0


def decode(data: bytes, *, deterministic: bool) -> object:
    try:
        value = cbor2.loads(
            data,
            semantic_decoders=_InertTags(),
            max_depth=DETERMINISTIC_DEPTH if deterministic else _LENIENT_DEPTH,
            allow_indefinite=not deterministic,
            allow_duplicate_keys=False,
        )
    except cbor2.CBORError as error:
        raise DamagedError(f"the manifest is not valid CBOR: {str(error)[:200]}") from None
    if deterministic and not (is_plain(value, DETERMINISTIC_DEPTH) and encode(value) == data):
        raise DamagedError("the manifest is not in the deterministic CBOR form that generation 2 requires")
    return value


def encode(value: object) -> bytes:
    """The deterministic form of a plain value."""
    return cbor2.dumps(value, canonical=True, encoders={dict: _encode_map, _FROZEN_MAP: _encode_map})


def _encode_map(encoder: cbor2.CBOREncoder, mapping: Mapping[object, object]) -> None:
    """cbor2 puts shorter keys first, which is the order of their bytes only among keys of one type."""
    encoder.encode_length(5, len(mapping))
    for key, value in sorted(((encoder.encode_to_bytes(key), value) for key, value in mapping.items()), key=_first):
        encoder.write(key)
        encoder.encode(value)


def _first(pair: tuple[bytes, object]) -> bytes:
    return pair[0]


def is_plain(value: object, depth: int) -> bool:
    """Whether it needs no tag, and has nothing deeper than `depth`."""
    level = [value]
    for _ in range(depth + 1):
        below: list[object] = []
        for item in level:
            if isinstance(item, str):
                if not is_unicode(item):
                    return False
            elif isinstance(item, int):
                if not -(1 << 64) <= item < 1 << 64:
                    return False
            elif type(item) in (list, tuple):
                below += item  # type: ignore[arg-type]
            elif isinstance(item, Mapping) and type(item) in (dict, _FROZEN_MAP):
                below += item
                below += item.values()
            elif not (item is None or isinstance(item, float | bytes)):
                return False
        if not below:
            return True
        level = below
    return False
