"""Tells a file's format by its content, since suffixes say nothing reliable, and parses its index.

Formats whose magic matches are tried first, then those that can only guess, then plug-ins. A Reader may decline a file
that it first recognised, by raising UnknownFormatError, so that several formats can live in one kind of container.
"""

from weightcast.formats.common.errors import Error, UnknownFormatError, located
from weightcast.formats.core.reader import HEAD_BYTES, Index
from weightcast.formats.io.byte_source import ByteSource
from weightcast.formats.registry import formats


def parse(source: ByteSource, *, as_shard: bool = False) -> Index:
    """A shard may not be an index of further shards."""
    with located(path=source.path):
        head = source.read(0, min(source.size, HEAD_BYTES))
        readable = [each for each in formats.BUILT_IN if each.reader and not (as_shard and each.is_index)]
        by_magic = [each for each in readable if head.startswith(each.magic)]
        refusal: Error | None = None
        for candidate in (*by_magic, *(each for each in readable if not each.magic)):
            reader = candidate.load_reader()
            if reader.recognises(head):
                try:
                    return reader.parse(source)
                except UnknownFormatError as declined:
                    refusal = refusal or declined
        from weightcast.formats.registry import lookalikes, plugins

        return plugins.parse(source, head, refusal or lookalikes.explain(head))
