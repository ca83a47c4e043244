"""Every Reader and Writer. Each is imported only when it is needed, to keep start-up short."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

from weightcast.formats.common.errors import OptionError, UnknownFormatError, located
from weightcast.formats.common.wording import quoted
from weightcast.formats.core.reader import HEAD_BYTES, Index, Reader
from weightcast.formats.core.writer import Writer
from weightcast.formats.io.byte_source import ByteSource

_INDEX_READERS = ("pytorch-dcp", "index-json")

# In the order of trial. safetensors has no magic, and its length could begin like any other format's.
READERS = {
    "safetensors": "safetensors.reader:SafetensorsReader",
    "pytorch": "pytorch.zip_reader:ZipReader",
    "ztensor": "ztensor.reader:Generation2Reader",
    "ztensor-1": "ztensor.generation1_reader:Generation1Reader",
    "pytorch-legacy": "pytorch.legacy_reader:LegacyReader",
    "pytorch-dcp": "pytorch.distributed_reader:DistributedReader",
    "index-json": "registry.shard_index:ShardedReader",
}
WRITERS = {
    "safetensors": "safetensors.writer:SafetensorsWriter",
    "ztensor": "ztensor.writer:Generation2Writer",
    "pytorch": "pytorch.writer:ZipWriter",
    "ztensor-1.1": "ztensor.generation1_writer:Generation11Writer",
    "ztensor-1.2": "ztensor.generation1_writer:Generation12Writer",
}


def _load(place: str) -> Any:
    module, _, name = place.partition(":")
    return getattr(import_module(f"weightcast.formats.{module}"), name)


def parse(source: ByteSource, *, as_shard: bool = False) -> Index:
    """Choose the Reader by content: suffixes say nothing reliable. A shard may not be an index of further shards."""
    with located(path=source.path):
        head = source.read(0, min(source.size, HEAD_BYTES))
        try:
            return _parse_built_in(source, head, as_shard)
        except UnknownFormatError as refusal:
            from weightcast.formats.registry import plugins

            return plugins.parse(source, head, refusal)


def _parse_built_in(source: ByteSource, head: bytes, as_shard: bool) -> Index:
    for name, place in READERS.items():
        reader: Reader = _load(place)()
        if not (as_shard and name in _INDEX_READERS) and reader.recognises(head):
            return reader.parse(source)
    from weightcast.formats.registry.lookalikes import explain

    raise explain(head)


def writers() -> Iterator[type[Writer]]:
    """Built-in ones first, so that looking for plug-ins, which is slow, is seldom needed."""
    yield from map(_load, WRITERS.values())
    from weightcast.formats.registry import plugins

    yield from plugins.writers()


def writer_named(name: str) -> type[Writer]:
    for writer in writers():
        if writer.format.lower() == name.lower():
            return writer
    known = ", ".join(writer.format for writer in writers())
    raise OptionError(f"there is no format {quoted(name)} to write", f"Choose from {known}.{writer_faults()}")


def writer_for_path(path: str) -> type[Writer] | None:
    if "." not in path.rpartition("/")[2]:
        return None
    return next((writer for writer in writers() if path.lower().endswith(writer.suffixes)), None)


def writer_faults() -> str:
    from weightcast.formats.registry import plugins

    return plugins.describe_faults(plugins.WRITER_GROUP)
