"""Bytes at rest: descriptors, the Readers and Writers of each format, and what they share.

The names here are for plug-ins, and are provisional: see contributing/plug-ins.md.
"""

from typing import TYPE_CHECKING

from weightcast.formats.common import lazy

if TYPE_CHECKING:
    from weightcast.formats.core.reader import Index as Index
    from weightcast.formats.core.reader import Reader as Reader
    from weightcast.formats.core.writer import Writer as Writer
    from weightcast.formats.io.byte_source import ByteSource as ByteSource
    from weightcast.formats.io.checksums import Checksum as Checksum
    from weightcast.formats.streaming.storage import Storage as Storage
else:
    _HOMES = {
        "ByteSource": "io.byte_source",
        "Checksum": "io.checksums",
        "Index": "core.reader",
        "Reader": "core.reader",
        "Storage": "streaming.storage",
        "Writer": "core.writer",
    }
    __all__ = list(_HOMES)
    __getattr__, __dir__ = lazy.exports(__name__, _HOMES)
