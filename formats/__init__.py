"""Bytes at rest: descriptors, the Readers and Writers of each format, and what they share.

The names here are for plug-ins, and are provisional: see docs/plug-ins.md.
"""

from typing import TYPE_CHECKING

from weightcast.formats import lazy

if TYPE_CHECKING:
    from weightcast.formats.checksums import Checksum as Checksum
    from weightcast.formats.reader import Index as Index
    from weightcast.formats.reader import Reader as Reader
    from weightcast.formats.sources import ByteSource as ByteSource
    from weightcast.formats.storage import Storage as Storage
    from weightcast.formats.writer import Writer as Writer
else:
    _HOMES = {
        "ByteSource": "sources",
        "Checksum": "checksums",
        "Index": "reader",
        "Reader": "reader",
        "Storage": "storage",
        "Writer": "writer",
    }
    __all__ = list(_HOMES)
    __getattr__, __dir__ = lazy.exports(__name__, _HOMES)
