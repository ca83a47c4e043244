"""Tells a file's format by its content, since suffixes say nothing reliable, and parses its index.

Formats whose magic matches are tried first, then those that can only guess. A Reader may decline a file that it first
recognised, by raising UnknownFormatError, so that several formats can live in one kind of container. Plug-ins come
after the common formats, since finding them is slow, but before the rarer ones, which a plug-in may have read first.
"""

from collections.abc import Sequence

from weightcast.formats.common.errors import Error, UnknownFormatError, located
from weightcast.formats.core.reader import HEAD_BYTES, Index
from weightcast.formats.io.byte_source import ByteSource
from weightcast.formats.registry import formats
from weightcast.formats.registry.record import Format


def parse(source: ByteSource, *, as_shard: bool = False) -> Index:
    """A shard may not be an index of further shards."""
    with located(path=source.path):
        head = source.read(0, min(source.size, HEAD_BYTES))
        readable = [each for each in formats.BUILT_IN if each.reader and not (as_shard and each.is_index)]
        refusals: list[Error] = []
        if index := _offer([each for each in readable if not each.after_plug_ins], source, head, refusals):
            return index
        from weightcast.formats.registry import plugins

        faults: list[str] = []
        if index := plugins.offer(source, head, refusals, faults):
            return index
        if index := _offer([each for each in readable if each.after_plug_ins], source, head, refusals):
            return index
        from weightcast.formats.registry import lookalikes

        refusal = refusals[0] if refusals else lookalikes.explain(source, head)
        refusal.remedy += "".join(faults)
        raise refusal


def _offer(candidates: Sequence[Format], source: ByteSource, head: bytes, refusals: list[Error]) -> Index | None:
    """Add to `refusals` why each Reader declined the file."""
    by_magic = [each for each in candidates if head.startswith(each.magic)]
    for candidate in (*by_magic, *(each for each in candidates if not each.magic)):
        reader = candidate.load_reader()
        if reader.recognises(head):
            try:
                return reader.parse(source)
            except UnknownFormatError as declined:
                refusals.append(declined)
    return None
