"""Generation 2's encodings. Each is imported only when it is used, since zstandard is slow to load."""

from collections.abc import Callable

from weightcast.formats.cursors import Cursor
from weightcast.formats.session import Session
from weightcast.formats.storage import Decoder, Storage
from weightcast.formats.ztensor.frames import FrameEncoder


def _zstd_cursor(storage: Storage, session: Session) -> Cursor:
    from weightcast.formats.ztensor.zstd_frames import ZstdFrameCursor

    return ZstdFrameCursor(storage, session)


def _zstd_encoder(level: int | None) -> FrameEncoder:
    from weightcast.formats.ztensor.zstd_frames import ZstdFrameEncoder

    return ZstdFrameEncoder(level)


def _planes_cursor(storage: Storage, session: Session) -> Cursor:
    from weightcast.formats.ztensor.planes import PlanesCursor

    return PlanesCursor(storage, session)


def _planes_encoder(level: int | None) -> FrameEncoder:
    from weightcast.formats.ztensor.planes import PlanesEncoder

    return PlanesEncoder()


DECODERS: dict[str, Decoder] = {"zt.zstd-seekable/1": _zstd_cursor, "weightcast.planes/1": _planes_cursor}
ENCODERS: dict[str, Callable[[int | None], FrameEncoder]] = {"zstd": _zstd_encoder, "planes": _planes_encoder}
