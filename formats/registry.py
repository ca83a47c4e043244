"""Every Reader and Writer. Each is imported only when it is needed, to keep start-up short."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

from weightcast.formats.errors import OptionError, located
from weightcast.formats.reader import HEAD_BYTES, Index, Reader
from weightcast.formats.sources import ByteSource
from weightcast.formats.text import quoted
from weightcast.formats.writer import Writer

_INDEX_READERS = ("pytorch-dcp", "index-json")

# In the order of trial. safetensors has no magic, and its length could begin like any other format's.
READERS = {
    "safetensors": "safetensors:SafetensorsReader",
    "pytorch": "pytorch.zip_reader:ZipReader",
    "ztensor": "ztensor.reader:Generation2Reader",
    "ztensor-1": "ztensor.older_reader:OlderReader",
    "pytorch-legacy": "pytorch.legacy_reader:LegacyReader",
    "pytorch-dcp": "pytorch.distributed_reader:DistributedReader",
    "index-json": "sharded:ShardedReader",
}
WRITERS = {
    "safetensors": "safetensors:SafetensorsWriter",
    "ztensor": "ztensor.writer:Generation2Writer",
    "pytorch": "pytorch.writer:ZipWriter",
    "ztensor-1.1": "ztensor.older_writer:Generation11Writer",
    "ztensor-1.2": "ztensor.older_writer:Generation12Writer",
}


def _load(place: str) -> Any:
    module, _, name = place.partition(":")
    return getattr(import_module(f"weightcast.formats.{module}"), name)


def parse(source: ByteSource, *, as_shard: bool = False) -> Index:
    """Choose the Reader by content: suffixes say nothing reliable. A shard may not be an index of further shards."""
    with located(path=source.path):
        head = source.read(0, min(source.size, HEAD_BYTES))
        for name, place in READERS.items():
            reader: Reader = _load(place)()
            if not (as_shard and name in _INDEX_READERS) and reader.recognises(head):
                return reader.parse(source)
        from weightcast.formats.lookalikes import explain

        raise explain(head)


def _writers() -> Iterator[type[Writer]]:
    return (_load(place) for place in WRITERS.values())


def writer_named(name: str) -> type[Writer]:
    for writer in _writers():
        if writer.format == name.lower():
            return writer
    known = ", ".join(writer.format for writer in _writers())
    raise OptionError(f"there is no format {quoted(name)} to write", f"Choose from {known}.")


def writer_for_path(path: str) -> type[Writer] | None:
    return next((writer for writer in _writers() if path.lower().endswith(writer.suffixes)), None)
